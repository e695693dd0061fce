"""Samples that carry labels: columns are matched by name, and a series' times are checked."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask.errors import listing

Names = list[Any] | None

# Months, and days across a clock change, differ by less than this share of a step.
_UNEVEN = 0.15


def column_names(values: Any) -> Names:
    """The names of a DataFrame's or a DataArray's columns, unless they are only numbered."""
    if isinstance(values, xr.DataArray) and values.ndim == 2:
        columns = values.get_index(values.dims[1])
    else:
        columns = values.columns if isinstance(values, pd.DataFrame) else None
    return None if columns is None or isinstance(columns, pd.RangeIndex) else list(columns)


def in_order(values: Any, names: Names, name: str) -> Any:
    """The sample with its columns in the order of `names`, if both have names."""
    own = column_names(values)
    if own is None or names is None or own == names:
        return values
    order = column_order(own, names, name)
    return values.iloc[:, order] if isinstance(values, pd.DataFrame) else values[:, order]


def column_order(own: list[Any], names: list[Any], name: str) -> list[int]:
    """Where each of `names` is among a sample's `own`."""
    if set(own) != set(names) or not len(own) == len(names) == len(set(own)):
        raise ValueError(
            f"{name} has the columns {listing(own)} where {listing(names)} are expected. Rename "
            "them, or pass .to_numpy() to go by position."
        )
    return [own.index(one) for one in names]


def one_row(values: Any, names: Names, name: str) -> np.ndarray:
    """A single instance as a row. The index of a Series names its columns."""
    if isinstance(values, xr.DataArray) and values.ndim == 1:
        values = values.to_series()
    if isinstance(values, pd.Series):
        values = values.to_frame().T
    return np.reshape(np.asarray(in_order(values, names, name)), (1, -1))


def row_times(values: Any) -> pd.DatetimeIndex | None:
    """The times of the rows, if they have any."""
    if isinstance(values, xr.DataArray):
        index = values.get_index(values.dims[0]) if values.ndim else None
    else:
        index = getattr(values, "index", None)
    return index if isinstance(index, pd.DatetimeIndex) else None


def check_steps(times: pd.DatetimeIndex | None, name: str, moves: Any = slice(None)) -> None:
    """Require equal steps forward in time: from each row in `moves` to the next."""
    if times is None or not len(rows := np.arange(len(times) - 1)[moves]):
        return
    steps = np.diff(times.asi8.astype(float))[rows]
    if (odd := (steps <= 0) | (steps > (1 + _UNEVEN) * steps[steps > 0].min(initial=np.inf))).any():
        row = rows[odd][0]
        raise ValueError(
            f"The rows of {name} must be equal steps forward in time, but {times[row]} is followed "
            f"by {times[row + 1]}. Sort them, and make each missing step a row of NaN, as "
            '.sort_index().asfreq("h") does.'
        )

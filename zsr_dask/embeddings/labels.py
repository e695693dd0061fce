"""Samples that carry labels: columns are matched by name, and a series' times are checked."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._checks import listing

Names = list[Any] | None

# Months, and days across a clock change, differ by less than this share of a step.
_UNEVEN = 0.15


def column_names(values: Any) -> Names:
    """The labels of a DataFrame's or a DataArray's columns, unless they are positions or times."""
    if isinstance(values, xr.DataArray) and values.ndim == 2:
        columns = values.get_index(values.dims[1])
    else:
        columns = values.columns if isinstance(values, pd.DataFrame) else None
    unnamed = columns is None or isinstance(columns, pd.RangeIndex | pd.DatetimeIndex)
    return None if unnamed else list(columns)


def as_frame(values: Any) -> Any:
    """A DataArray with named columns as a DataFrame, the kind whose names scikit-learn checks."""
    return (
        values.to_pandas() if isinstance(values, xr.DataArray) and column_names(values) else values
    )


def in_order(values: Any, names: Names, name: str | None = None) -> Any:
    """The sample with its columns in the order of `names`. See `column_order`."""
    if (order := column_order(column_names(values), names, name)) is None:
        return values
    return values.iloc[:, order] if isinstance(values, pd.DataFrame) else values[:, order]


def column_order(own: Names, names: Names, name: str | None = None) -> list[int] | None:
    """Where each of `names` is among a sample's `own`, or None to go by position.

    Other names may be other stations, which is what a comparison is for. They are refused only
    if the sample is given a `name` for the error, and has several columns to mix up.
    """
    if own is None or names is None or own == names:
        return None
    if set(own) == set(names) and len(own) == len(names) == len(set(own)):
        return [own.index(one) for one in names]
    if name and len(names) > 1:
        raise other_columns(own, names, name)
    return None


def other_columns(own: list[Any], names: list[Any], name: str) -> ValueError:
    return ValueError(
        f"{name} has the columns {listing(own)} where {listing(names)} are expected. Rename them, "
        "or pass .to_numpy() to go by position."
    )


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
    index = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    return index if isinstance(index, pd.DatetimeIndex) else None


def time_step(times: pd.DatetimeIndex | None, name: str, moves: Any = slice(None)) -> float | None:
    """The seconds from each row in `moves` to the next, which must be equal and positive."""
    if times is None or not len(rows := np.arange(len(times) - 1)[moves]):
        return None
    steps = np.diff(times.as_unit("us").asi8 / 1e6)[rows]
    least = steps[steps > 0].min(initial=np.inf)
    # A frequency such as business days makes uneven steps on purpose.
    if (odd := (steps <= 0) | (times.freq is None) & (steps > (1 + _UNEVEN) * least)).any():
        row = rows[odd][0]
        raise ValueError(
            f"The rows of {name} must be equal steps forward in time, but {times[row]} is followed "
            f"by {times[row + 1]}. Sort them, and make each missing step a row of NaN, as "
            ".sort_index().asfreq(step) does. Or pass .to_numpy() to go by position."
        )
    return float(least)


def check_step(step: float | None, trained: float | None) -> None:
    """Refuse a series whose step is not near that of training."""
    if step and trained and not 1 / 1.5 < step / trained < 1.5:
        raise ValueError(
            f"The observations are {pd.Timedelta(seconds=step)} apart, and training's were "
            f"{pd.Timedelta(seconds=trained)}. Give training's step, with NaN for each gap."
        )

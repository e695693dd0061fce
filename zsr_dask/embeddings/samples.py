"""Checks of the samples that users give: their shapes, gaps, column names and times."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted, validate_data

from zsr_dask._checks import listing, warn
from zsr_dask.data.plausible import find_codes, is_customary

# An exact form holds a few square matrices of this many rows, at 200 MB each.
EXACT_ROWS = 5000
Names = list[Any] | None
# Months, and days across a clock change, differ by less than this share of a step.
_UNEVEN = 0.15


def as_sample(values: Any, name: str, width: int | None = None) -> np.ndarray:
    """Finite floats in rows and columns, `width` of them if that is given. A vector is a column.

    >>> as_sample([1, 2], "X")
    array([[1.],
           [2.]])
    """
    try:
        if np.iscomplexobj(values := np.asarray(values)):
            raise TypeError("it is complex")
        sample = np.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be real numbers in rows and columns ({error}).") from None
    sample = sample[:, None] if sample.ndim == 1 else sample
    check_shape(sample.shape, name, width)
    if not np.isfinite(sample).all():
        bad = np.flatnonzero(~np.isfinite(sample).all(axis=1))
        raise ValueError(
            f"{name} has NaN or infinity in {len(bad):,} of its rows, first in row {bad[0]}. "
            "Drop or fill those rows."
        )
    return sample


def as_readings(values: Any, name: str, width: int | None = None) -> np.ndarray:
    """As `as_sample`, but a code for a gap, such as -999, is refused as NaN is."""
    sample = as_sample(values, name, width)
    for row, column in np.argwhere(is_code(sample))[:1]:
        raise ValueError(
            f"{name} holds {sample[row, column]:g} in column {column}, which looks like a code for "
            "a gap. Drop or fill such rows. If it is a true value, give it in other units."
        )
    return sample


def is_code(sample: np.ndarray, seen: np.ndarray | None = None) -> np.ndarray:
    """Marks the values that are codes for a gap. `seen` has other rows of the same variables.

    >>> is_code(np.array([[12.0, 999.0], [-999.0, 1002.0]])).tolist()
    [[False, False], [True, False]]
    """
    marks = np.zeros(sample.shape, bool)
    ends = np.array([np.fmin.reduce(sample), np.fmax.reduce(sample)])
    for column in np.flatnonzero((is_customary(ends) & (np.abs(ends) > 200)).any(axis=0)):
        values = (
            sample[:, column] if seen is None else np.append(sample[:, column], seen[:, column])
        )
        # Arrays do not say what they measure, and 99 or 999 may well be a reading.
        codes = [code for code in find_codes(values) if not -200 <= code < 1000]
        marks[:, column] = np.isin(sample[:, column], codes)
    return marks


def random_rows(rows: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """The numbers of up to `count` of so many rows, at random but in order."""
    return np.sort(rng.choice(rows, min(count, rows), replace=False))


def check_shape(shape: tuple[int, ...], name: str, width: int | None = None) -> None:
    if len(shape) != 2:
        raise ValueError(f"{name} must be a vector or (rows, columns), not of shape {shape}.")
    if 0 in shape:
        raise ValueError(
            f"{name} is empty: its shape is {shape}. Give at least one row and column."
        )
    if width is not None and shape[1] != width:
        hint = " Give a single row as [row], or frame.iloc[[i]]." if shape == (width, 1) else ""
        raise ValueError(
            f"{name} has {shape[1]} columns where {width} are expected. Give every sample the same "
            f"columns, with one row per instance.{hint}"
        )


def as_weights(weights: ArrayLike | None, rows: int) -> np.ndarray:
    """One finite weight for each row, of either sign. None gives each row 1 / rows."""
    if weights is None:
        return np.full(rows, 1 / rows)
    column = as_sample(weights, "weights")
    if column.shape != (rows, 1):
        raise ValueError(f"Give one weight for each of the {rows:,} rows, not {np.shape(weights)}.")
    return column[:, 0]


def check_paired(**samples: Any) -> None:
    """Require the same number of rows in each sample."""
    if len({len(sample) for sample in samples.values()}) > 1:
        counts = ", ".join(f"{name} has {len(sample):,}" for name, sample in samples.items())
        raise ValueError(f"The samples' rows are paired, so their numbers must agree: {counts}.")


def check_varying(sample: np.ndarray, name: str) -> None:
    """Refuse constant columns, which have no scale and tell nothing."""
    if len(constant := np.flatnonzero((sample == sample[0]).all(axis=0))):
        raise ValueError(
            f"Column {listing(constant)} of {name} is constant, so it tells nothing. Leave it out."
        )


def check_exact(rows: int, what: str, limit: int = EXACT_ROWS) -> None:
    """Refuse an exact form past its row limit, before its matrices are made."""
    if rows > limit:
        raise ValueError(
            f"The exact form of {what} takes at most {limit:,} rows, not {rows:,}. "
            "Use the low-rank form, by giving n_components, such as 200."
        )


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
        raise ValueError(
            f"{name} has the columns {listing(own)} where {listing(names)} are expected. Rename "
            "them, or pass .to_numpy() to go by position."
        )
    return None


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


def with_gaps(values: Any, name: str, width: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The sample as `as_sample` checks it, with 0 in its gaps, and a mask of the known values."""
    values = np.ma.filled(values.astype(float), np.nan) if np.ma.isMA(values) else values
    missing = pd.isna(cells := np.asarray(values))
    if cells.dtype.kind == "f" and np.isinf(cells).any():
        row = np.argwhere(np.isinf(np.atleast_1d(cells)))[0, 0]
        raise ValueError(f"{name} has infinity, first in row {row}. Make it NaN.")
    sample = as_sample(np.where(missing, 0, cells) if missing.any() else cells, name, width)
    return sample, ~np.reshape(missing, sample.shape)


def training_rows(estimator: Any, X: Any) -> np.ndarray:
    """X as floats. Its width and its columns' names are noted on the estimator."""
    rows = validate_data(estimator, as_frame(X), dtype=float, ensure_min_samples=2)
    check_varying(as_readings(rows, "X"), "X")
    return rows


def new_rows(estimator: Any, X: Any) -> np.ndarray:
    """X as floats, with the columns that the estimator was fitted to."""
    check_is_fitted(estimator)
    X = as_in_training(estimator, X, "X")
    return as_readings(validate_data(estimator, X, dtype=float, reset=False), "X")


def as_in_training(estimator: Any, values: Any, name: str) -> Any:
    """The sample with its named columns in the order of the estimator's training."""
    known = getattr(estimator, "feature_names_in_", None)
    return in_order(as_frame(values), None if known is None else list(known), name)


def as_labels(values: Any, name: str, rows: np.ndarray) -> np.ndarray:
    """The number of each row's label, from 0."""
    labels = np.asarray(values)
    if labels.ndim != 1 or any(label is None or label != label for label in labels.tolist()):
        raise ValueError(f"{name} must be a vector of labels, with none missing or NaN.")
    check_paired(**{"X": rows, name: labels})
    return np.unique(labels.astype(str) if labels.dtype == object else labels, False, True)[1]


def without_codes(
    sample: np.ndarray, known: np.ndarray, name: str, seen: np.ndarray | None = None
) -> np.ndarray:
    """The mask of known values from `with_gaps`, less any codes for a gap, such as -999.

    `seen` has other rows of the same variables, which show what their values are like.
    """
    coded = is_code(np.where(known, sample, np.nan), seen)
    if coded.any():
        codes = listing(f"{code:g}" for code in np.unique(sample[coded]))
        warn(f"{coded.sum():,} values of {name} are {codes}, a code for a gap. They count as NaN.")
    return known & ~coded

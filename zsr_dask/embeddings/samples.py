"""Checks of the samples that users give. A sample has one row per instance."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zsr_dask._checks import listing

# An exact form holds a few square matrices of this many rows, at 200 MB each.
EXACT_ROWS = 5000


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

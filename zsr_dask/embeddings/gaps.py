"""Samples in which NaN marks a missing value."""

from typing import Any

import numpy as np
import pandas as pd

from zsr_dask.embeddings.samples import as_sample


def with_gaps(values: Any, name: str, width: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The sample as `as_sample` checks it, with 0 in its gaps, and a mask of the known values."""
    values = np.ma.filled(values.astype(float), np.nan) if np.ma.isMA(values) else values
    missing = pd.isna(cells := np.asarray(values))
    if cells.dtype.kind == "f" and np.isinf(cells).any():
        row = np.argwhere(np.isinf(np.atleast_1d(cells)))[0, 0]
        raise ValueError(f"{name} has infinity, first in row {row}. Make it NaN.")
    sample = as_sample(np.where(missing, 0, cells) if missing.any() else cells, name, width)
    return sample, ~np.reshape(missing, sample.shape)

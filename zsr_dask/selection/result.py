"""What a cross-validation found."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask.data.problem import Problem
from zsr_dask.models.estimator import Estimator
from zsr_dask.selection.folds import Fold
from zsr_dask.selection.setup import Setup


@dataclass(frozen=True, repr=False)
class CrossValidationResult:
    """What `cross_validate` found.

    Attributes
    ----------
    folds : DataFrame with a row per outer fold: its chosen parameters, scores and sizes
    tuning : DataFrame with a row per outer fold and grid point: its mean inner scores, or `error`
    models : list of each outer fold's fitted model
    """

    folds: pd.DataFrame
    tuning: pd.DataFrame
    models: list[Estimator]
    _setup: Setup
    _folds: list[Fold]

    @property
    def _problem(self) -> Problem:
        return self._setup.problem

    @property
    def relative_mse(self) -> float:
        """The mean over the outer folds, in per cent of a constant's error: 100 is no skill."""
        return float(self.folds["relative_mse"].mean(skipna=False))

    @cached_property
    def predictions(self) -> xr.DataArray:
        """Lazy out-of-fold predictions over (target, time): NaN outside the folds' test blocks."""
        data = self._problem.data
        total: Any = 0
        count: Any = 0
        for model, fold in zip(self.models, self._folds, strict=True):
            predicted = model._state.predict(data, warn=False, lazy=True)
            at = [fold.test_targets, fold.test_times]
            targets, times = (
                da.from_array(np.isin(np.arange(size), own), chunks)
                for size, own, chunks in zip(
                    predicted.shape, at, predicted.data.chunks, strict=True
                )
            )
            tested = targets[:, None] & times
            total, count = total + da.where(tested, predicted.data, 0), count + tested
        return predicted.copy(data=total / da.where(count > 0, count, np.nan))

    def __repr__(self) -> str:
        return f"Relative MSE {self.relative_mse:.1f}% (100% is no skill)\n{self.folds}"

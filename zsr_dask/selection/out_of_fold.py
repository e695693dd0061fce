"""What each fold's model says about its own test block."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from zsr_dask.cluster.runner import Runner
from zsr_dask.data.fold import Fold
from zsr_dask.data.problem import Problem
from zsr_dask.data.scanning import sample_features
from zsr_dask.models.estimator import Estimator


def fold_predictions(problem: Problem, model: Estimator) -> xr.DataArray:
    """Lazy predictions over the whole problem, of which only the test block is to be used."""
    return model._state.predict(problem.data, warn=False, lazy=True)


def out_of_fold(folds: Sequence[Fold], arrays: Sequence[xr.DataArray]) -> xr.DataArray:
    """Each fold's lazy array inside its test block, averaged where blocks meet, and else NaN.

    A target is `applicable` if it was so in every fold that tested it.
    """
    total: Any = 0
    count: Any = 0
    applicable = np.ones(arrays[0].sizes["target"], bool)
    for fold, array in zip(folds, arrays, strict=True):
        applicable[fold.test_targets] &= array["applicable"].values[fold.test_targets]
        at_targets = np.isin(np.arange(array.shape[0]), fold.test_targets)
        at_times = da.from_array(np.isin(np.arange(array.shape[1]), fold.test_times), -1)
        tested = da.from_array(at_targets, array.data.chunks[:1])[:, None] & at_times
        total, count = total + da.where(tested, _only(array.data, at_targets), 0), count + tested
    merged = array.copy(data=total / da.where(count > 0, count, np.nan))
    return merged.assign_coords(applicable=("target", applicable))


def _only(values: da.Array, targets: np.ndarray) -> da.Array:
    """The array with zeros in place of the chunks that hold none of these targets."""
    held = np.logical_or.reduceat(targets, np.cumsum([0, *values.chunks[0][:-1]]))
    both = da.concatenate([values, da.zeros_like(values)])
    return both.blocks[(np.arange(len(held)) + len(held) * ~held).tolist()]


def held_out_sample(
    problem: Problem, fold: Fold, model: Estimator, count: int, runner: Runner
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Of the test targets that have rows: their side information, and some rows with y last."""
    trained = model._state
    test = problem._as(trained.inputs, runner)._within(fold.test_targets, fold.test_times)
    samples = sample_features(test, count, runner, output=True)
    present = np.flatnonzero([len(rows) for rows in samples])
    return trained.encoder.encode(test._side, present), [samples[n] for n in present]

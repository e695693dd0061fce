"""What each fold's model says about its own test block."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from distributed import Client

from zsr_dask._checks import check_level
from zsr_dask.cluster.executor import open_executor
from zsr_dask.data.problem import Fold, Problem
from zsr_dask.training.calibration import held_out_errors
from zsr_dask.training.estimator import Estimator


def fold_predictions(problem: Problem, model: Estimator) -> xr.DataArray:
    """Lazy predictions over the whole problem, of which only the test block is to be used."""
    return model._state.at(problem.data, held_out=True).predict()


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


def out_of_fold_intervals(
    problem: Problem,
    folds: Sequence[Fold],
    models: list[Estimator],
    level: float,
    client: Client | None = None,
) -> xr.Dataset:
    """Lazy `prediction`, `lower` and `upper` in the test blocks.

    A model that has no distribution is calibrated inside its own training block, and keeps that.
    """
    check_level(level)
    each = []
    with open_executor(client) as executor:
        for fold, model in zip(folds, models, strict=True):
            if not model._state.predictor.has_distribution(None):
                calibration = held_out_errors(problem, fold, model, None, executor)
                model._adopt(replace(model._state, calibration=calibration))
            each.append(model._state.at(problem.data, held_out=True).intervals(level))
    merged = {name: out_of_fold(folds, [one[name] for one in each]) for name in each[0]}
    return xr.Dataset(merged, attrs=each[0].attrs)

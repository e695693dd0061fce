"""Calibrating prediction intervals on held-out targets."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr
from distributed import Client
from sklearn.base import clone

from zsr_dask._checks import check_level, listing
from zsr_dask.cluster.runner import Runner, open_runner
from zsr_dask.data.fold import Fold
from zsr_dask.data.problem import Problem
from zsr_dask.models.estimator import Estimator
from zsr_dask.models.intervals import Calibration
from zsr_dask.models.reading import posed
from zsr_dask.selection.folds import Splitter, ZeroShotKFold, check_splitter
from zsr_dask.selection.grid import Grid
from zsr_dask.selection.nesting import Plan, run_plans
from zsr_dask.selection.out_of_fold import fold_predictions, held_out_sample, out_of_fold
from zsr_dask.selection.time_blocks import time_blocks

# Rows of one station are nearly copies, so more than this would sharpen no quantile.
_ROWS = 100_000
_FOLDS = 6


def calibrate(
    model: Estimator, problem: Problem, cv: Splitter | None = None, client: Client | None = None
) -> Estimator:
    """A copy of a fitted model that also has `predict_interval`.

    The model's parameters are refitted on each fold, and the errors at the held-out targets and
    times set the intervals. The predictions do not change.

    Parameters
    ----------
    problem : the problem that the model was trained on
    cv : by default up to six zero-shot folds. Use `SpatialKFold` for sites far from any station.
    """
    check_splitter("cv", cv)
    if hasattr(model, "outputs_"):
        each = [calibrate(one, problem, cv, client) for one in model.outputs_.values()]
        return clone(model)._adopt_all(each)
    trained = model._state
    problem = posed(problem, [model._as_trained()])
    labels = problem.targets.astype(str)
    features = [own for one in trained.inputs.features for own in (one, *one.replaces)]
    same = {*problem._plain().feature_names} <= {name for one in features for name in one.names}
    same &= problem._inputs.side == trained.inputs.side and trained.inputs.y in problem._outputs
    same &= len(problem._inputs.features) <= len(features)
    same &= len(problem._inputs.learned_side) == len(trained.inputs.learned_side)
    if not same or not labels.isin(trained.targets).any():
        raise ValueError(
            f"Calibrate on the problem that the model was trained on: {trained.inputs.y!r} at "
            f"{listing(trained.targets, 3)}, from {listing(trained.inputs.feature_names, 30)}."
        )
    block = Fold.training(np.arange(len(labels)), np.arange(len(problem.time)))
    with open_runner(client) as runner:
        calibration = _calibration(problem._for(str(trained.inputs.y)), block, model, cv, runner)
    return clone(model)._adopt(replace(trained, calibration=calibration))


def out_of_fold_intervals(
    problem: Problem,
    folds: Sequence[Fold],
    models: list[Estimator],
    level: float,
    client: Client | None = None,
) -> xr.Dataset:
    """Lazy `prediction`, `lower` and `upper` in the test blocks.

    Each model is calibrated inside its own training block, and keeps that for later calls.
    """
    check_level(level)
    each = []
    with open_runner(client) as runner:
        for fold, model in zip(folds, models, strict=True):
            if (calibration := model._state.calibration) is None:
                calibration = _calibration(problem, fold, model, None, runner)
                model._adopt(replace(model._state, calibration=calibration))
            each.append(calibration.around(fold_predictions(problem, model), level))
    merged = {name: out_of_fold(folds, [one[name] for one in each]) for name in each[0]}
    return xr.Dataset(merged, attrs=each[0].attrs)


def _calibration(
    problem: Problem, block: Fold, model: Estimator, cv: Splitter | None, runner: Runner
) -> Calibration:
    """From folds inside a training block."""
    trained = np.flatnonzero(problem.targets.astype(str).isin(model._state.targets))
    if len(trained) < 2:
        raise ValueError("Intervals need 2 training targets or more, so as to hold one out.")
    splitter = cv or _default_folds(problem, len(trained), block.train_times)
    folds = splitter._split(problem, trained, block.train_times)
    plans = [Plan(f"calibration fold {n}", f, [], False, narrow=True) for n, f in enumerate(folds)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* folds were left out")
        found = run_plans(
            problem, Grid(model._as_trained(), None), lambda _: plans, runner, None, False
        )
    held_out = defaultdict(list)
    for finding in found[str(problem._inputs.y)]:
        side, samples = held_out_sample(
            problem, finding.fold, finding.model, _ROWS // len(plans), runner
        )
        for number, (target, rows) in enumerate(zip(finding.test.targets, samples, strict=True)):
            predicted = finding.model._state.fit.predict(
                rows[:, :-1], side, np.full(len(rows), number)
            )
            held_out[target].append((predicted, rows[:, -1]))
    return Calibration.of([tuple(np.hstack(parts)) for parts in held_out.values()])


def _default_folds(problem: Problem, targets: int, times: np.ndarray) -> Splitter:
    """Many folds, so that each model is nearly the whole one, in weeks if there are enough."""
    folds = min(targets, _FOLDS)
    for length in None, "1D":
        if len(np.unique(time_blocks(problem.time, length)[times])) >= folds:
            return ZeroShotKFold(folds, length)
        if problem.time.dtype.kind != "M":
            break
    return ZeroShotKFold(2, 1)

"""Calibrating prediction intervals on held-out targets."""

import warnings
from dataclasses import replace

import numpy as np
import xarray as xr
from distributed import Client
from sklearn.base import clone

from zsr_dask._checks import listing
from zsr_dask.cluster.executor import Executor, open_executor
from zsr_dask.data.features import hours_of
from zsr_dask.data.loading import sample_features
from zsr_dask.data.network import SPREAD_COLUMN
from zsr_dask.data.problem import Fold, Problem, as_seen_by
from zsr_dask.solvers.blocks import join
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.folds import Splitter, ZeroShotKFold, check_splitter, time_blocks
from zsr_dask.training.options import posed
from zsr_dask.training.predictor import Calibration, Rows
from zsr_dask.training.search import Plan, SearchStrategy, run_plans

# Rows of one station are nearly copies, so more than this would sharpen no quantile.
_ROWS = 100_000
_FOLDS = 6


def calibrate(
    model: Estimator, problem: Problem, cv: Splitter | None = None, client: Client | None = None
) -> Estimator:
    """Give a fitted model intervals and exceedance chances, from its errors at held-out stations.

    The model's parameters are refitted on each fold, and the errors at the held-out targets and
    times set the intervals. The predictions do not change.

    Parameters
    ----------
    model : any fitted model
    problem : the problem that the model was trained on
    cv : by default up to six zero-shot folds. Use `SpatialKFold` for sites far from any station.
    client : the cluster; by default the current client, or else this process

    Returns
    -------
    A copy of the model, with `predict_interval`, `exceedance` and `quantile` at each time.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> data = zsr.synthetic_network(n_targets=6, days=14)
    >>> problem = zsr.Problem(data, "NO2", ["wind_speed"], ["traffic"])
    >>> list(calibrate(zsr.MPLC(loss="squared").fit(problem), problem).predict_interval(data))
    ['prediction', 'lower', 'upper']
    """
    check_splitter("cv", cv)
    if hasattr(model, "outputs_"):
        each = [calibrate(one, problem, cv, client) for one in model.outputs_.values()]
        return clone(model)._adopt_all(each)
    trained = model._state
    problem = posed(problem, [model._as_trained()])
    labels = problem.targets.astype(str)
    features = [own for one in trained.inputs.features for own in (one, *one.replaces)]
    same = {*problem._plain.feature_names} <= {name for one in features for name in one.names}
    same &= problem._inputs.side == trained.inputs.side and trained.inputs.y in problem._outputs
    same &= len(problem._inputs.features) <= len(features)
    same &= len(problem._inputs.learned_side) == len(trained.inputs.learned_side)
    if not same or not labels.isin(trained.targets).any():
        raise ValueError(
            f"Calibrate on the problem that the model was trained on: {trained.inputs.y!r} at "
            f"{listing(trained.targets, 3)}, from {listing(trained.inputs.feature_names, 30)}."
        )
    block = Fold.everything(problem)
    with open_executor(client) as executor:
        calibration = held_out_errors(
            problem._part(str(trained.inputs.y)), block, model, cv, executor
        )
    return clone(model)._adopt(replace(trained, calibration=calibration))


def held_out_errors(
    problem: Problem, block: Fold, model: Estimator, cv: Splitter | None, executor: Executor
) -> Calibration:
    """The quantiles of the model's errors on folds inside its training block."""
    trained = np.flatnonzero(problem.targets.astype(str).isin(model._state.targets))
    if (places := len(np.unique(problem._places[trained]))) < 2:
        raise ValueError("Intervals need 2 training targets or more, so as to hold one out.")
    problem = posed(problem, [model._as_trained()])
    splitter = cv or _default_folds(problem, places, block.train_times)
    folds = splitter._split(problem, trained, block.train_times)
    plans = [Plan(f"calibration fold {n}", f, [], False, narrow=True) for n, f in enumerate(folds)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* folds were left out")
        found = run_plans(
            problem, SearchStrategy(model._as_trained(), None), lambda _: plans, executor
        )
    names, parts = model._state.inputs.extra_names, []
    column = names.index(SPREAD_COLUMN) if SPREAD_COLUMN in names else None
    for result in found[str(problem._inputs.y)]:
        rows, y = held_out_sample(problem, result.fold, result.model, _ROWS // len(plans), executor)
        predicted = result.model._state.fit.mean(rows)
        spread = np.ones(len(y)) if rows.extra is None or column is None else rows.extra[column]
        parts.append((predicted, spread, rows.sites.labels[rows.targets], y))
    predicted, spread, targets, y = join(parts)
    least = 0.0 if y.min() >= 0 or model._state.floor == 0 else None
    errors = (y - predicted) / spread
    return Calibration.of(predicted, errors, targets, least, y == least).in_units_of(column, spread)


def held_out_sample(
    problem: Problem,
    fold: Fold,
    model: Estimator,
    count: int,
    executor: Executor,
    weather: xr.Dataset | None = None,
) -> tuple[Rows, np.ndarray]:
    """About `count` rows of a fold's test block as its model sees them, and their outputs.

    `weather` has variables at the test targets, to use in place of their own.
    """
    state = model._state
    test = as_seen_by(state.inputs, problem, executor, fold.test_targets)
    if weather is not None:
        test.data = test.data.assign(weather.data_vars)
    test = test._part(targets=np.arange(len(fold.test_targets)), times=fold.test_times)
    samples = sample_features(test, count, executor, output=True, extra=True, times=True)
    present = np.flatnonzero([len(sample) for sample in samples])
    side = state.encoder.encode(test._side, np.arange(len(samples)))
    sites, features = state.inputs.sites(test.data, side)[present], len(state.inputs.feature_names)
    targets = np.repeat(np.arange(len(present)), [len(samples[n]) for n in present])
    values = np.vstack(samples)
    extra = values[:, features:-2].T if state.inputs.extra_names else None
    y, times = values[:, -2], values[:, -1].astype(int)
    return Rows(values[:, :features], sites, targets, extra, times, hours_of(test.time)[times]), y


def _default_folds(problem: Problem, targets: int, times: np.ndarray) -> Splitter:
    """Many folds, so that each model is nearly the whole one, in weeks if there are enough."""
    folds = min(targets, _FOLDS)
    if problem._inputs.timeless:
        return ZeroShotKFold(folds)
    for length in None, "1D":
        if len(np.unique(time_blocks(problem.time, length)[times])) >= folds:
            return ZeroShotKFold(folds, length)
        if problem.time.dtype.kind != "M":
            break
    return ZeroShotKFold(2, 1)

"""A finished search or cross-validation, and what each fold's model says about its test block."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from distributed import Client
from sklearn.base import clone

from zsr_dask._checks import check_level
from zsr_dask.analysis.borrowing import with_borrowed
from zsr_dask.analysis.record import NotSavedError, Record, Setup
from zsr_dask.analysis.scores import Columns, scan
from zsr_dask.cluster.executor import open_executor
from zsr_dask.data.periods import PERIODS, Periods
from zsr_dask.data.problem import Fold, Problem
from zsr_dask.data.sites import DIMS
from zsr_dask.solvers.blocks import BLOCK_ROWS
from zsr_dask.training.calibration import held_out_errors
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitted import SiteColumns, SiteData
from zsr_dask.training.predictor import Distribution, Predictor

# The level of prediction intervals, unless another is asked for.
LEVEL = 0.9
# Values in one chunk of a lazy array.
_CHUNK_VALUES = 2**18
# Up to this many values stay in memory once made, so that later passes need not make them.
_MOST_KEPT = 2**24
# A calibration that folds share rests on at least this many stations.
_LEAST_SHARED = 8


@dataclass(frozen=True, repr=False, kw_only=True)
class Run:
    """What a search and a cross-validation both have: their arguments, and a table of tuning."""

    tuning: pd.DataFrame
    _setup: Setup

    @property
    def _record(self) -> Record:
        return self._setup.record

    @property
    def _timeless(self) -> bool:
        """Whether each site has one value, which then stands for any period."""
        return self._record.inputs.timeless


@dataclass(frozen=True, repr=False, kw_only=True)
class SearchRun(Run):
    """A finished search. Users get it as a `SearchResult`."""

    best_params: dict[str, Any]
    on_edge: list[str]
    _best_model: Estimator | None

    @property
    def best_model(self) -> Estimator:
        """The chosen grid point, refitted on everything."""
        if self._best_model is None:
            raise NotSavedError(
                "This result was saved without its model, since files hold data, never code. "
                "Fit the regressor again with result.best_params."
            )
        return self._best_model


@dataclass(frozen=True, repr=False, kw_only=True)
class CrossValidationRun(Run):
    """A finished cross-validation. Users get it as a `CrossValidationResult`."""

    folds: pd.DataFrame
    models: list[Estimator]
    _folds: list[Fold]
    # The small tables that passes over the rows have given. They are saved with the result.
    _summaries: dict[str, pd.DataFrame] = field(default_factory=dict)
    # Larger things that were costly to make. They are never saved.
    _kept: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def relative_mse(self) -> float:
        """The mean over the outer folds, in per cent of a constant's error: 100 is no skill."""
        return float(self.folds["relative_mse"].mean(skipna=False))

    @property
    def predictions(self) -> xr.DataArray:
        """Lazy out-of-fold predictions over (target, time): NaN outside the folds' test blocks.

        With one value for each site, they are over `target` alone.
        """
        return self._predictions.isel(time=0, drop=True) if self._timeless else self._predictions

    @cached_property
    def _predictions(self) -> xr.DataArray:
        return out_of_fold_predictions(self)

    def _summary(self, key: str, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """A small table, which is computed once and saved with the result under `key`."""
        if key not in self._summaries:
            self._summaries[key] = compute()
        return self._summaries[key].copy()

    def _problem(self, client: Client | None = None) -> Problem:
        """The problem, for work that needs the models too."""
        if not self.models:
            raise NotSavedError(
                "This needs the fitted models, which could not be saved: files hold data, never "
                "code such as scikit-learn's. Run cross_validate again."
            )
        return self._setup.problem(client)

    def _periods(self, period: str | None, min_coverage: float | None = None) -> Periods:
        """The record's periods. A year needs its data capture only of the share that was tested."""
        time, zone = pd.Index(self._record.time), self._record.timezone
        period = None if self._timeless else period
        tested = tested_times(self) if period == "year" else None
        return Periods(period, time, zone, min_coverage=min_coverage, tested=tested)

    def _pairs(self, client: Client | None, level: float | None = None) -> xr.Dataset:
        """The out-of-fold predictions as `predicted`, beside the readings as `observed`.

        With a `level` they have their `lower` and `upper` too, from the same pass.
        """
        if "pairs" not in self._kept or level not in (None, self._kept["level"]):
            observed = self._problem(client).data[self._record.output].transpose(*DIMS).variable
            if level is None:
                pairs = self._predictions.to_dataset(name="predicted")
            else:
                bounds = out_of_fold_intervals(self, level, None, client)
                pairs = bounds.rename(prediction="predicted")
            pairs = pairs.assign(observed=observed)
            if observed.size * len(pairs) <= _MOST_KEPT:
                batches = scan(pairs, _unchanged, client)
                pairs = pairs.copy(data={k: np.vstack([b[k] for b in batches]) for k in batches[0]})
            elif level is not None:
                # Each later pass works its values out again, and most need no intervals.
                return pairs
            self._kept.update(pairs=pairs, level=level)
        return self._kept["pairs"][["predicted", "observed"] + ["lower", "upper"] * bool(level)]


def _unchanged(start: int, columns: Columns) -> Columns:
    return columns


def distinct_times(times: Sequence[np.ndarray], count: int) -> tuple[list[np.ndarray], list[int]]:
    """A mask over `count` times for each different set of positions, and the number of each set.

    However many folds there are, they share a few sets of times.

    >>> distinct_times([np.array([0]), np.array([1]), np.array([0])], 2)
    ([array([ True, False]), array([False,  True])], [0, 1, 0])
    """
    sets = {own.tobytes(): own for own in times}
    numbers = {content: number for number, content in enumerate(sets)}
    masks = [np.bincount(own, minlength=count) > 0 for own in sets.values()]
    return masks, [numbers[own.tobytes()] for own in times]


def tested_times(run: CrossValidationRun) -> tuple[np.ndarray, np.ndarray]:
    """Masks over (pattern, time) of the times that any fold tests, and each station's pattern."""
    masks, mask_of = distinct_times([fold.test_times for fold in run._folds], len(run._record.time))
    member = np.zeros((len(run._record.targets), len(masks)), bool)
    for fold, number in zip(run._folds, mask_of, strict=True):
        member[fold.test_targets, number] = True
    patterns, pattern = np.unique(member, axis=0, return_inverse=True)
    return patterns @ np.array(masks), pattern.ravel()


# From a fold's number, its model at its test stations, and a mask of its test times, to a lazy
# array over (station, period, part).
FoldValues = Callable[[int, SiteData, np.ndarray], da.Array]


def out_of_fold(
    run: CrossValidationRun,
    models: Sequence[Estimator],
    values: FoldValues,
    periods: Periods,
    parts: Sequence[str],
    target: int | None = None,
) -> xr.DataArray:
    """Each fold's `values` at its own test stations and times, lazily, over (target, time, part).

    Where several folds test a station in one period, each counts by its times in that period. A
    station is `applicable` if it was so in every fold that tested it. `target` is the position of
    the one station that is wanted, if not all are.
    """
    problem = run._setup.problem()
    data, readings = _inputs_and_readings(problem, models[0])
    wanted = np.arange(len(problem.targets)) if target is None else np.array([target])
    masks, mask_of = distinct_times([fold.test_times for fold in run._folds], len(problem.time))
    counts = [np.bincount(periods.codes[mask], minlength=len(periods)) for mask in masks]
    applicable, blocks = np.ones(len(wanted), bool), []
    for number, (fold, model) in enumerate(zip(run._folds, models, strict=True)):
        own = fold.test_targets[fold.test_targets == target if target is not None else ...]
        if own.size:
            tested = with_borrowed(data, run._record.borrowed, fold.train_targets, own)
            sites = model._state.at(tested, readings, held_out=True)
            rows, times = wanted.searchsorted(own), mask_of[number]
            applicable[rows] &= sites.applicable
            blocks.append((values(number, sites, masks[times]), rows, counts[times]))
    if not blocks:
        raise ValueError(f"No fold tests {problem.targets[target]!r}.")
    merged = _merged(blocks, (len(wanted), len(periods), len(parts)))
    every = replace(sites, data=data if target is None else sites.data, applicable=applicable)
    return every.as_output(every.labelled(merged, periods, part=list(parts)))


def _inputs_and_readings(
    problem: Problem, model: Estimator
) -> tuple[xr.Dataset, xr.Dataset | None]:
    """The variables that a model like this reads, and the network's readings if it reads those."""
    inputs, data = model._state.inputs, problem.data
    series = {name for name, variable in data.items() if "time" in variable.dims}
    # Chunked here, the readings are hashed once, and not again for each fold.
    readings = data.drop_vars(series - {inputs.y}).chunk() if inputs.network else None
    if not inputs.learned_side:
        data = data.drop_vars(series - {*inputs.sources, *problem._plain._inputs.sources})
    return data, readings


def _merged(
    blocks: Sequence[tuple[da.Array, np.ndarray, np.ndarray]], shape: tuple[int, int, int]
) -> da.Array:
    """The weighted mean of arrays that each hold some rows, and have a weight for each period.

    A task needs only the chunks that hold its own rows, so the graph grows with the stations, and
    not with the stations times the folds.
    """
    size, name = max(1, _CHUNK_VALUES // shape[1]), f"out-of-fold-{uuid4().hex}"
    pieces, keys = defaultdict(list), defaultdict(list)
    for array, rows, weights in blocks:
        for number, own in enumerate(np.split(rows, np.cumsum(array.chunks[0])[:-1])):
            for chunk in np.unique(own // size).tolist():
                inside = own // size == chunk
                pieces[chunk].append((inside, own[inside] % size, weights))
                keys[chunk].append(TaskRef((array.name, number, 0, 0)))
    lengths = [min(size, shape[0] - start) for start in range(0, shape[0], size)]
    tasks: dict[Any, Any] = {}
    for chunk, length in enumerate(lengths):
        key, merge = (name, chunk, 0, 0), partial(_merge, (length, *shape[1:]), pieces[chunk])
        tasks[key] = Task(key, merge, *keys[chunk])
    arrays: list[Any] = [array for array, _, _ in blocks]
    graph = HighLevelGraph.from_collections(name, tasks, arrays)
    return da.Array(graph, name, (tuple(lengths), shape[1:2], shape[2:]), meta=np.empty((0, 0, 0)))


def _merge(
    shape: tuple[int, ...], pieces: Sequence[tuple[np.ndarray, ...]], *chunks: np.ndarray
) -> np.ndarray:
    total, weight = np.zeros(shape), np.zeros(shape)
    for (inside, rows, counts), chunk in zip(pieces, chunks, strict=True):
        values = chunk[inside]
        present = ~np.isnan(values)
        total[rows] += np.where(present, values, 0) * counts[:, None]
        weight[rows] += present * counts[:, None]
    return total / np.where(weight > 0, weight, np.nan)


def out_of_fold_predictions(run: CrossValidationRun, target: int | None = None) -> xr.DataArray:
    """Lazy predictions at every station, or at the one in this position."""

    def means(number: int, sites: SiteData, tested: np.ndarray) -> da.Array:
        return sites.map(partial(_means, sites.model.fit, tested), len(tested))[:, :, None]

    run._problem()
    found = out_of_fold(run, run.models, means, run._periods(None), ["prediction"], target)
    return found.isel(part=0, drop=True)


def _means(predictor: Predictor, tested: np.ndarray, given: SiteColumns) -> np.ndarray:
    means = np.full((len(given.sites), given.steps), np.nan)
    rows = given.rows(slice(None), counted=tested)
    for start in range(0, len(rows), BLOCK_ROWS):
        block = rows[start : start + BLOCK_ROWS]
        means[block.targets, block.times] = predictor.mean(block)
    return means


def fold_periods(run: CrossValidationRun, period: str | None) -> Periods:
    """The periods as one fold sees them. Data capture is judged later, over all folds together."""
    period = None if run._timeless else period
    time, least = pd.Index(run._record.time), None if period == "max8h" else 0
    return Periods(period, time, run._record.timezone, min_coverage=least)


def has_own_distribution(run: CrossValidationRun, period: str | None) -> bool:
    """Whether each fold's model has a distribution of this period that is not from calibration."""
    period = None if fold_periods(run, period).are_times else period
    return bool(run.models) and all(one._state.fit.has_distribution(period) for one in run.models)


def out_of_fold_intervals(
    run: CrossValidationRun,
    level: float,
    period: str | None,
    client: Client | None,
    target: int | None = None,
) -> xr.Dataset:
    """Lazy `prediction`, `lower` and `upper`, of each period's times that were tested.

    A period is NaN only if it has no such time. `with_capture` applies the law's rule.
    """
    check_level(level)
    run._problem(client)
    periods = fold_periods(run, period)
    if periods.are_times:
        calibrate_folds(run, client)
    elif not has_own_distribution(run, period):
        raise ValueError(
            f"This model has no intervals for the {PERIODS[str(period)]}, since it does not know "
            "how the errors of a site's hours go together. Use AutoDSIL, or DSIL without a "
            "side_scale."
        )

    def bounds(number: int, sites: SiteData, tested: np.ndarray) -> da.Array:
        return sites.read(partial(interval, level), periods, (len(periods), 3), tested)

    parts = ["prediction", "lower", "upper"]
    found = out_of_fold(run, run.models, bounds, periods, parts, target)
    attrs = {key: value for key, value in found.attrs.items() if key != "units"}
    each = {name: found.sel(part=name, drop=True) for name in parts}
    return xr.Dataset(each, attrs={"level": level, **attrs})


def interval(level: float, distribution: Distribution) -> np.ndarray:
    """Each period's mean, and the ends of an interval that holds it, as three columns."""
    mean = distribution.mean
    low, high = distribution.quantile((1 + np.array([-level, level])) / 2).T
    return np.column_stack([mean, np.minimum(low, mean), np.maximum(high, mean)])


def with_capture(run: CrossValidationRun, values: xr.Dataset, period: str | None) -> xr.Dataset:
    """The values of periods, made NaN where too few times have an out-of-fold prediction."""
    if (periods := run._periods(period)).are_times:
        return values
    series = run._predictions.data
    numbers = da.arange(len(series), chunks=series.chunks[:1])[:, None]
    chunks = series.chunks[0], (len(periods),)
    means = da.map_blocks(
        partial(_period_values, periods), series, numbers, chunks=chunks, meta=np.empty((0, 0))
    )
    return values.where(xr.Variable(DIMS, ~da.isnan(means)))


def _period_values(periods: Periods, series: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return periods.values(series, int(numbers[0, 0]))


def calibrate_folds(run: CrossValidationRun, client: Client | None) -> None:
    """Give each model that has no distribution one, from errors inside its own training block.

    Folds that differ by only a few stations, as when one is left out at a time, share the
    calibration on the stations that they all train on.
    """
    problem = run._problem(client)
    groups: dict[Any, list[tuple[Any, set[str], list[Estimator]]]] = defaultdict(list)
    _, times = distinct_times([fold.train_times for fold in run._folds], len(problem.time))
    for fold, model, number in zip(run._folds, run.models, times, strict=True):
        if not model._state.predictor.has_distribution(None):
            trained, alike = set(model._state.targets), groups[number, model._identity()]
            if alike and len(alike[-1][1] & trained) >= max(0.6 * len(trained), _LEAST_SHARED):
                alike[-1][1].intersection_update(trained)
                alike[-1][2].append(model)
            else:
                alike.append((fold, trained, [model]))
    with open_executor(client) as executor:
        for fold, common, models in (group for alike in groups.values() for group in alike):
            state = replace(models[0]._state, targets=tuple(common))
            shared = clone(models[0])._adopt(state)
            calibration = held_out_errors(problem, fold, shared, None, executor)
            for model in models:
                model._adopt(replace(model._state, calibration=calibration))

"""The rows of a problem: reading them once, and the training and test sets that folds make."""

import logging
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from operator import add
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._checks import warn
from zsr_dask.cluster.checkpoint import Checkpoint, digest
from zsr_dask.cluster.executor import Executor, LocalExecutor, progress_bar
from zsr_dask.cluster.passes import Batch, BatchCache
from zsr_dask.data.features import RunningMeans, Variable
from zsr_dask.data.learned import SampleWeights, Weigher
from zsr_dask.data.loading import Source, TimeAxis, problem_batches, scan_variables
from zsr_dask.data.plausible import (
    NOT_CODES,
    Extremes,
    Limits,
    cell_extremes,
    code_error,
    is_customary,
    pooled_extremes,
)
from zsr_dask.data.problem import Fold, Inputs, Problem, as_seen_by, learn_inputs
from zsr_dask.data.sites import DIMS, SideEncoder, Sites
from zsr_dask.kernels.features import Scaling
from zsr_dask.solvers.blocks import Arrays, Cells, Moments, RowBlock, join, measure

logger = logging.getLogger(__name__)


class TimeGroups:
    """The coarsest grouping of `count` times in which each given set is some whole groups."""

    def __init__(self, count: int, sets: Sequence[np.ndarray] = ()) -> None:
        labels = np.zeros(count, np.int64)
        for start in range(0, len(sets), 30):
            for times in sets[start : start + 30]:
                labels *= 2
                labels[times] += 1
            labels = pd.factorize(labels)[0]
        self.labels = labels.astype(np.int32)
        self._sizes = np.bincount(labels)

    def mask(self, times: np.ndarray) -> np.ndarray | None:
        """The groups that make up these times, or None if the times cut through a group."""
        counts = np.bincount(self.labels[times], minlength=len(self._sizes))
        mask = counts > 0
        return mask if (counts[mask] == self._sizes[mask]).all() else None


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The training or the test side of a fold. It describes the rows, and holds none of them.

    Attributes
    ----------
    moments : each target's count of rows, and the mean and scatter of its features and output
    sites : the targets' labels and encoded side information. Every one of them has rows
    places : a number for each target, which instruments at one place share
    targets : their positions in the problem
    cells : which of the cached rows these are
    extremes : of each feature and the output: the least value, the least that is not isolated, the
        greatest that is not isolated, and the greatest
    checked : false for plain rows, which get the raw method, with no floor, limit or refusal
    limits : the range of training's features, and the floor of its output
    weighers : the fitted sample weights that its candidates asked for
    """

    moments: Moments
    sites: Sites
    places: np.ndarray
    targets: np.ndarray
    cells: Cells
    extremes: np.ndarray
    encoder: SideEncoder
    inputs: Inputs
    time: TimeAxis
    checked: bool
    limits: Limits
    weighers: dict[SampleWeights, Weigher] = field(default_factory=dict)

    @property
    def side(self) -> np.ndarray:
        """The encoded side information, with a row for each target."""
        return self.sites.side

    @property
    def rows(self) -> int:
        return int(self.moments.rows.sum())

    @property
    def n_features(self) -> int:
        return self.moments.mean.shape[1] - 1

    @cached_property
    def total(self) -> Moments:
        """The moments of all its rows together."""
        return self.moments.total()

    @cached_property
    def _standard(self) -> Scaling:
        total = self.total
        return Scaling.standard(total.mean[0], total.scatter[0].diagonal() / total.weight[0])

    def x_scaling(self, standardize: bool = True) -> Scaling:
        """Features are standardised over the rows, with their weights."""
        if not standardize:
            return Scaling.none(self.n_features)
        return Scaling(self._standard.center[:-1], self._standard.scale[:-1])

    def y_scale(self, standardize: bool = True) -> float:
        """The unit of C and ε. The output's mean needs no care: the constant term is free."""
        return float(self._standard.scale[-1]) if standardize else 1.0

    def side_scaling(self, standardize: bool = True) -> Scaling:
        """Side information is standardised over the targets."""
        return Scaling.of(self.side) if standardize else Scaling.none(self.side.shape[1])


@dataclass(frozen=True, eq=False)
class _Series:
    """One output under one set of inputs.

    `numbers` has each target's number in the blocks and moments. It differs from the target's
    position when several outputs, or several folds' learned features, are read together.
    """

    problem: Problem
    numbers: np.ndarray


class RowSource:
    """Loads a problem's rows, computes each cell's moments, and makes the sets of each fold.

    Parameters
    ----------
    folds : every fold that will be asked for, so that the time groups can tell them apart
    keep : whether the rows will be read again, and so are worth caching
    checked : whether to refuse codes for a gap, and say why most rows are incomplete
    """

    def __init__(
        self,
        problem: Problem,
        folds: Sequence[Fold],
        executor: Executor,
        *,
        keep: bool = True,
        checked: bool = True,
        checkpoint: Checkpoint | None = None,
        progress: bool = False,
    ) -> None:
        self.problem, self.executor = problem, executor
        self.checkpoint, self.progress, self._keep = checkpoint, progress, keep
        self._groups = TimeGroups(len(problem.time), _time_sets(folds))
        self._time, self._checked = TimeAxis.of(problem.time), checked
        # What is learned in each fold is left out for now, since that needs the folds' stations.
        plain, count = problem._plain, len(problem._outputs)
        if plain is not problem:
            plain = _without_running_means(plain)
        self._read(self._batches(plain), keep and plain is problem)
        self._folds_before = 0
        self.n_rows = int(self._moments.rows.sum())
        numbers = count * np.arange(len(plain.targets))
        self._series = {
            output: _Series(plain._part(output), numbers + number)
            for number, output in enumerate(plain._outputs)
        }
        for output in problem._outputs:
            self._check(output)
        logger.info(
            "%s rows at %d targets; %s left out for a missing output or feature.",
            f"{self.n_rows:,}",
            max(len(self.stations(output)) for output in problem._outputs),
            f"{count * len(plain.targets) * len(plain.time) - self.n_rows:,}",
        )

    def _batches(self, problem: Problem) -> list[Batch]:
        return problem_batches(problem, self._groups.labels, self.executor)

    def _read(self, batches: list[Batch], keep: bool) -> None:
        """The first pass: each cell's moments and extremes."""
        self.cache, checkpoint = BatchCache(self.executor, batches), self.checkpoint
        if keep:
            self.cache.keep()
        grouping = digest(self._groups.labels) if checkpoint else ""
        keys = [f"cells-{digest(grouping, batch.targets)}" for batch in batches]
        found = [checkpoint and checkpoint.get(key) for key in keys]
        missing = [number for number, own in enumerate(found) if own is None]
        handles = self.cache.submit(summarise, missing)
        with progress_bar("Reading", len(missing), self.progress) as advance:
            for position, arrays in self.executor.completed(handles):
                found[missing[position]] = arrays
                if checkpoint:
                    checkpoint.put(keys[missing[position]], arrays)
                advance(1)
        if not any(found):
            raise _no_rows(self.problem._plain, self.problem._outputs[0], self.executor)
        *fields, self._extremes = join(arrays for arrays in found if arrays)
        self._moments = Moments(*fields)
        self._pooled: dict[bytes, Moments] = {}

    def _check(self, output: str) -> None:
        """Refuse an output without rows and codes for a gap. Warn if most rows are incomplete."""
        series = self._series[output]
        own, problem = np.isin(self._moments.targets, series.numbers), series.problem
        if not own.any():
            raise _no_rows(problem, output, self.executor)
        if not self._checked:
            return
        # Block values are kept less an origin, which leaves its rounding in them.
        suspect = is_customary(self._extremes[own][:, [0, -1]].astype(np.float32)).any(axis=(0, 1))
        names = np.array([*problem.feature_names, output])[suspect]
        features = [one for one in problem._inputs.features if {*one.names} & {*names}]
        read = {*(name for one in features for name in one.sources), *{output} & {*names}}
        _refuse_codes(problem, sorted(read), self.executor)
        rows = int(self._moments.rows[own].sum())
        if 2 * rows < len(problem.targets) * len(problem.time) and problem._inputs.sources:
            readings = _count_gaps(problem, output, [], self.executor)[0]
            if 2 * rows < readings:
                warn(
                    f"Only {rows:,} of the {readings:,} readings of {output!r} have every feature. "
                    + _why_incomplete(problem, output, self.executor)
                )

    def stations(self, output: str) -> np.ndarray:
        """The positions of the targets that have a complete row."""
        return np.flatnonzero(np.isin(self._series[output].numbers, self._moments.targets))

    def tells_apart(self, folds: Sequence[Fold]) -> bool:
        """Whether these folds too are made of whole time groups."""
        return all(self._groups.mask(times) is not None for times in _time_sets(folds))

    def count(self, output: str, targets: np.ndarray, times: np.ndarray) -> int:
        """How many complete rows these targets have at these times."""
        return int(self._moments.rows[self._covered(self._series[output], targets, times)[1]].sum())

    def for_round(self, folds_before: int, progress: bool) -> "RowSource":
        """A copy for one round of plans, so that what `split` reads for them is freed after it."""
        rows = copy(self)
        rows._folds_before, rows.progress, rows._pooled = folds_before, progress, {}
        return rows

    def split(
        self, folds: Sequence[tuple[str, Fold]], weights: Collection[SampleWeights] = ()
    ) -> list[tuple[TrainingSet, TrainingSet]]:
        """The training set and the test set of each output's fold. Call it once on each source."""
        each = [self._series[output] for output, _ in folds]
        if self.problem._learned:
            each = self._learn(folds)
        sets = []
        for series, (_, fold) in zip(each, folds, strict=True):
            train = self._fold_side(series, fold.train_targets, fold.train_times, None)
            if weights:
                train = replace(train, weighers=self._weighers(weights, train, fold))
            sets.append((train, self._fold_side(series, fold.test_targets, fold.test_times, train)))
        return sets

    def _learn(self, folds: Sequence[tuple[str, Fold]]) -> list[_Series]:
        """Fit what is learned to each training set, and read the columns that it makes."""
        m, batches, each = len(self.problem.targets), [], []
        for number, (output, fold) in enumerate(folds, len(self._series) + self._folds_before):
            problem = self.problem._part(output)
            trained = self._fold_side(
                self._series[output], fold.train_targets, fold.train_times, None
            )
            inputs = learn_inputs(problem, trained.targets, fold.train_times, self.executor)
            seen = as_seen_by(inputs, problem, self.executor)
            batches += problem_batches(seen, self._groups.labels, self.executor, number * m, fold)
            each.append(_Series(seen, number * m + np.arange(m)))
        self._read(batches, self._keep)
        return each

    def _covered(
        self, series: _Series, targets: np.ndarray, times: np.ndarray
    ) -> tuple[Cells, np.ndarray]:
        """The cells of these targets at these times, and a mask of them among all the moments."""
        groups = self._groups.mask(times)
        assert groups is not None, "the time groups were not made for these times"
        cells = Cells(series.numbers[targets], groups)
        return cells, cells.covers(self._moments.targets, self._moments.groups)

    def _fold_side(
        self, series: _Series, targets: np.ndarray, times: np.ndarray, train: TrainingSet | None
    ) -> TrainingSet:
        """The set of these targets at these times.

        A test set is given its `train`, whose encoding and limits it uses. A training set is given
        None, and learns its own.
        """
        (cells, kept), problem = self._covered(series, targets, times), series.problem
        # Folds share a few sets of times, so each target's cells are pooled once for each set.
        if (key := cells.groups.tobytes()) not in self._pooled:
            every = Cells(np.unique(self._moments.targets), cells.groups)
            self._pooled[key] = self._moments.of(every)
        moments = self._pooled[key].of(cells)
        targets = np.searchsorted(series.numbers, moments.targets)
        extremes = pooled_extremes(self._extremes[kept])
        encoder = (
            train.encoder if train else SideEncoder.learn(problem._side, targets, self._checked)
        )
        if not (train or len(targets)):
            raise _no_rows(problem, str(problem._inputs.y), self.executor)
        everywhere = problem._inputs.sites(problem.data, np.empty((len(problem.targets), 0)))
        dated = not train and problem.time.dtype.kind == "M"
        years = np.ptp(problem.time.to_numpy()[times]) / np.timedelta64(365, "D") if dated else 0
        return TrainingSet(
            moments,
            replace(everywhere[targets], side=encoder.encode(problem._side, targets)),
            self.problem._places[targets],
            targets,
            Cells(moments.targets, cells.groups),
            extremes,
            encoder,
            problem._inputs,
            self._time,
            self._checked,
            train.limits if train else Limits.of(extremes, moments.total(), problem._inputs, years),
        )

    def _weighers(
        self, weights: Collection[SampleWeights], train: TrainingSet, fold: Fold
    ) -> dict[SampleWeights, Weigher]:
        """Weights towards the fold's test rows, or for a final model towards the new sites."""
        plain = self.problem._plain._part(str(train.inputs.y))
        sites = plain._new_sites
        if fold.test_targets.size:
            sites = plain._part(targets=fold.test_targets, times=fold.test_times)
        # The model's own features, but for the readings, which a new site may not have yet.
        features = tuple(one for one in train.inputs.features if not one.uses_readings)
        training = plain._part(targets=train.targets, times=fold.train_times)
        training = training._with_inputs(features=features)
        sites = sites and sites._with_inputs(features=features)
        names, rows = train.inputs.feature_names, train.moments.rows
        return {one: one.learn(training, rows, sites, names, self.executor) for one in weights}


class PlainRows(RowSource):
    """scikit-learn's plain rows. `names` has those of the features, then of the side columns."""

    def __init__(self, names: list[str], side: np.ndarray, blocks: list[RowBlock]) -> None:
        count, self._blocks = len(names) - side.shape[1], blocks
        # The problem only lends the rows their names and their targets, so one time is enough.
        data = xr.Dataset({"y": (DIMS, np.zeros((len(side), 1)))})
        features, described = tuple(map(Variable, names[:count])), tuple(names[count:])
        problem = Problem(data, "y")._with_inputs(features=features, side=described)
        problem._side = dict(zip(described, side.T, strict=True))
        problem._places = np.arange(len(side))
        super().__init__(problem, [], LocalExecutor(), checked=False)

    def _batches(self, problem: Problem) -> list[Batch]:
        nbytes = sum(block.values.nbytes for block in self._blocks)
        return [Batch(self._blocks.copy, range(len(problem.targets)), nbytes, True)]


def _without_running_means(problem: Problem) -> Problem:
    """A quicker problem with the same complete rows: a feature's running mean has no other gaps."""
    features = problem._inputs.features
    read = [one.name if isinstance(one, Variable) else one for one in features]
    needed = (
        one
        for one in features
        if not isinstance(one, RunningMeans) or any(own not in read for own in one.variables)
    )
    return problem._with_inputs(features=tuple(needed))


def _time_sets(folds: Sequence[Fold]) -> list[np.ndarray]:
    return [times for fold in folds for times in (fold.train_times, fold.test_times)]


def summarise(blocks: Sequence[RowBlock]) -> Arrays:
    """The fields of each cell's `Moments`, and then its extremes."""
    if not blocks:
        return ()
    parts = [Moments(*measure([block])) for block in blocks]
    return join((*own, cell_extremes(block, own)) for block, own in zip(blocks, parts, strict=True))


def _refuse_codes(problem: Problem, names: Sequence[str], executor: Executor) -> None:
    """Refuse a code for a gap, such as -999, in these variables or in the side information."""
    numeric = [name for name in names if problem.data[name].dtype.kind in "iuf"]
    batches = scan_variables(problem, numeric, _value_extremes, executor) if numeric else []
    found = {name: reduce(add, (batch[name] for batch in batches)) for name in numeric}
    for name, values in problem._side.items():
        # Stations are few, so only a code that no description could hold is refused.
        if values.dtype.kind == "f" and np.isin(values, [-999, -9999, -99999]).any():
            found[name] = Extremes.of(values)
    for name, extremes in found.items():
        for code in extremes.codes(problem.data[name].attrs.get(NOT_CODES, ())):
            raise code_error(name, code)


def _value_extremes(source: Source, *needs: Any) -> dict[str, Extremes]:
    return {name: Extremes.of(values) for name, values in source.read(*needs).items()}


def _count_gaps(problem: Problem, y: str, names: Sequence[str], executor: Executor) -> np.ndarray:
    """The number of readings of the output, and then how many of those each variable lacks."""
    return np.sum(
        scan_variables(problem, [y, *names], partial(_gaps_in, y, names), executor), axis=0
    )


def _gaps_in(y: str, names: Sequence[str], source: Source, *needs: Any) -> list[int]:
    columns = source.read(*needs)
    read = ~pd.isna(columns[y])
    return [read.sum(), *((read & pd.isna(columns[name])).sum() for name in names)]


def _why_incomplete(problem: Problem, y: str, executor: Executor) -> str:
    """A sentence on which variable is most often missing where there is a reading."""
    readings, *gaps = _count_gaps(problem, y, names := problem._inputs.sources, executor)
    if not readings:
        return f"{y!r} itself is always missing. Leave it out of y."
    if not any(gaps):
        return "Lags reach back to hours that the data lacks. Use shorter ones."
    worst = int(np.argmax(gaps))
    return (
        f"{names[worst]!r} is missing for {gaps[worst] / readings:.0%} of the readings: fill it "
        "in, or leave it out of features."
    )


def _no_rows(problem: Problem, y: str, executor: Executor) -> ValueError:
    return ValueError(
        f"No row has both {y!r} and every feature. {_why_incomplete(problem, y, executor)}"
    )

"""`ConditionalDSIL`: the whole distribution of the output at a site that has no monitor.

Training takes two passes. The first draws a pilot sample of each period's rows, on which the kernel
and λ are tuned. The second sums all rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from zsr_dask._checks import check_choice, check_number, listed, too_large
from zsr_dask.cluster.passes import FAN_IN
from zsr_dask.data.loading import TimeAxis, plain_blocks
from zsr_dask.data.periods import Periods, lacks
from zsr_dask.data.rows import TrainingSet
from zsr_dask.embeddings.distributions import (
    ATOMS,
    ConditionalWeights,
    ProductKernel,
    Sums,
    choose_atoms,
    cuts_of,
    searches_bandwidth,
    with_landmarks,
)
from zsr_dask.kernels.features import FeatureMap, Scaling, thinning, with_constant
from zsr_dask.kernels.functions import KERNELS
from zsr_dask.models.conditional_fit import EACH_TIME, SERVED, ConditionalFit, Layout
from zsr_dask.solvers.blocks import (
    Arrays,
    Moments,
    Pass,
    Program,
    RowBlock,
    add,
    by_target,
    join,
    measure,
    on_changed,
    run_program,
)
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitting import FitTask
from zsr_dask.training.folds import deal, time_blocks
from zsr_dask.training.kernels import FeatureKernel, SideKernel
from zsr_dask.training.predictor import Outcome, Predictor

_PILOT_ROWS, _SEARCH_RANK = 12_000, 128
# The rows and landmarks of the mean at each time, in a fit that is only for days.
_QUICK_ROWS, _QUICK_RANK = 3000, 32
# Fewer periods than this say nothing of a distribution.
_LEAST_PERIODS = 10
_NEAR_TIE = 0.002
# The groups of places and of times in tuning. With fewer groups of places, the luck of the deal
# decides how far side information is trusted. The last step, for λ alone, needs fewer.
_SEARCH_GROUPS, _FINAL_GROUPS, _LEAST_BLOCKS = (8, 3), (3, 3), 24
# The values to try for each setting, and the position to start from. Widths multiply the median.
_CANDIDATES = {
    "side_scale": ([0.0, 0.03, 0.1, 0.3, 1.0, 3.0], 2),
    "relevance": ([0.0, 0.7, 1.4], 1),
    "width": ([0.125, 0.25, 0.5, 1.0, 2.0, 4.0], 3),
}


class ConditionalDSIL(Estimator):
    """The chance of exceeding a limit, and quantiles, at a site that has no monitor.

    It is a conditional embedding with DSIL's kernel (1 + k_x(x, x′))(1 + k_s(s, s′)). One fit
    serves any threshold, and `predict` gives the mean at each time. A parameter left at None is
    chosen for each period, by the Brier score at held-out stations and times.

    Parameters
    ----------
    regularization : float or None
        The λ of (K + λI)⁻¹. Larger draws every site towards the distribution of all readings.
    n_components : int
        The number of training rows that approximate the kernel. More is more accurate and slower.
    periods : "hour", "day", "max8h", a list of them, or None
        What to fit: hourly values, daily means, or daily maximum 8-hour means. None is all three,
        and one is quicker. Without "hour", `predict` rests on a sample of 3,000 rows.
    kernel_x, kernel_s : {"rbf", "laplacian", "matern", "poly", "linear", "delta"}
        The kernels on the features and on the side information. None for `kernel_s` chooses
        between "linear" and "rbf".
    bandwidth_x, relevance, side_scale : float or None
        As in `DSIL`.
    weights : None, "targets" or `KMM`
        As in `DSIL`. A day has the mean weight of its hours.
    floor : float or None
        The least prediction and quantile. None is 0 for an output that is never negative.
    max_rows : int or None
        Fit each period to about this many of its rows, weighted to stand for all.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> data = zsr.synthetic_network(n_targets=6, days=30)
    >>> problem = zsr.Problem(data, "NO2", ["wind_speed"], ["traffic"])
    >>> model = zsr.ConditionalDSIL(n_components=20, periods="day").fit(problem)
    >>> model.exceedance(data, [40, 60], period="day").dims
    ('target', 'time', 'threshold')
    """

    _has_own_kernel, kriged_offset = True, False

    def __init__(
        self,
        regularization: float | None = None,
        n_components: int = 512,
        *,
        periods: str | Sequence[str] | None = None,
        kernel_x: str = "rbf",
        kernel_s: str | None = None,
        bandwidth_x: float | None = None,
        relevance: Any = None,
        side_scale: float | None = None,
        weights: Any = None,
        floor: float | None = None,
        max_rows: int | None = None,
    ) -> None:
        self.regularization = regularization
        self.n_components = n_components
        self.periods = periods
        self.kernel_x = kernel_x
        self.kernel_s = kernel_s
        self.bandwidth_x = bandwidth_x
        self.relevance = relevance
        self.side_scale = side_scale
        self.weights = weights
        self.floor = floor
        self.max_rows = max_rows

    @property
    def best_params_(self) -> pd.DataFrame:
        """The parameters that were used, with a row for each period that the model serves."""
        embeddings = self._state.fit.innermost.embeddings
        choices = {period: embeddings[period].choice for period in SERVED if period in embeddings}
        return pd.DataFrame.from_dict(choices, orient="index").rename_axis("period")

    @property
    def _asked(self) -> tuple[str, ...]:
        return tuple(one for one in SERVED if self.periods is None or one in listed(self.periods))

    def _fit_rows(self, X: Any, y: Any, sample_weight: Any) -> Self:
        raise TypeError(
            "ConditionalDSIL takes a Problem. For plain rows, use "
            "zsr_dask.embeddings.ConditionalEmbedding(n_side=...)."
        )

    def _check_params(self) -> None:
        # The base class checks the options that it shares, but knows no relevance of None.
        shared = "kernel_x", "bandwidth_x", "n_components", "weights", "floor", "max_rows"
        Estimator(**{name: getattr(self, name) for name in shared})._check_params()
        if self.kernel_s is not None:
            check_choice("kernel_s", self.kernel_s, KERNELS)
        for name in "regularization", "relevance", "side_scale":
            if (value := getattr(self, name)) is not None:
                check_number(name, value, zero=name != "regularization")
        for period in listed(self.periods):
            check_choice("period", period, SERVED)
        if not self._asked:
            raise ValueError("periods is empty. Name at least one, or leave it out for all three.")

    def _complexity(self) -> tuple[float, ...]:
        return self.kernel_x != "linear", self.n_components, -(self.regularization or 0)

    def _task(self, train: TrainingSet, memory_limit: int) -> FitTask:
        width = min(self.n_components, train.rows) + 1
        # One task tunes on nine cells, and another adds up a few batches' sums of each period.
        needed = 8 * width * max(32 * width, 4 * (FAN_IN + 2) * (width + ATOMS))
        if needed > memory_limit:
            problem = too_large(f"n_components={self.n_components:,}", needed, memory_limit)
            raise ValueError(f"{problem} Use a smaller n_components.")
        if self.periods is not None:
            for why in filter(None, (lacks(p, Layout.of(train).clock.gap) for p in self._asked)):
                raise ValueError(why)
        why = "its sums take time linear in the rows"
        return FitTask(train, (self,), memory_limit, "embedding", why, id(self))

    def _train_clean(self, task: FitTask, start: Predictor | None) -> Program[list[Outcome]]:
        # Only the weights are left to the base class. Its subsample would leave no day complete,
        # and its floor would not reach the quantiles.
        weighting = replace(self._preparation(task.train), share=1.0)
        program = _train(self, task.train)
        return [(yield from on_changed(weighting, program) if weighting else program)]


class _PeriodRows(NamedTuple):
    """Complete rows of one period. `times` are positions on the time axis."""

    targets: np.ndarray
    times: np.ndarray
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray) -> "_PeriodRows":
        return _PeriodRows(*(part[rows] for part in self))


@dataclass(frozen=True)
class _RowMaker:
    """Makes each period's rows from the training hours, so no day holds an hour of another fold.

    `ranks` gives each target's place among the sorted labels. Samples go by it, so that the order
    of the targets changes nothing.
    """

    layout: Layout
    timezone: str | None
    side: np.ndarray
    ranks: np.ndarray
    time: TimeAxis

    def of(self, blocks: Sequence[RowBlock], period: str) -> Iterator[_PeriodRows]:
        """The rows of each target in turn."""
        axis, step = self.time.values, self.layout.clock.gap
        for own in by_target(blocks):
            parts = ((one.times, one.features(), one.y, one.weights()) for one in own)
            times, x, y, weights = join(parts)
            order = np.argsort(axis[times], kind="stable")
            times, x, y, weights = times[order], x[order], y[order], weights[order]
            name = None if period == EACH_TIME else period
            periods = Periods(name, pd.Index(axis[times]), self.timezone, step=step)
            x, y = self.layout.describe(x.T, periods), periods.values(y[None])[0]
            first, codes = np.unique(periods.codes, return_index=True, return_inverse=True)[1:]
            weights = np.bincount(codes, weights) / np.bincount(codes)
            rows = _PeriodRows(np.full(len(y), own[0].targets[0]), times[first], x, y, weights)
            yield rows.take(~np.isnan(x).any(axis=1) & ~np.isnan(y))

    def thinned(self, rows: _PeriodRows, share: float) -> _PeriodRows:
        """About this share of one target's rows, evenly spread."""
        # Each target starts elsewhere, or all would give the same hours.
        numbers = np.arange(len(rows.y)) + 1009 * self.ranks[rows.targets]
        return rows if share >= 1 else rows.take(thinning(numbers, share))

    def columns(self, rows: _PeriodRows) -> np.ndarray:
        """The features, and then the side information."""
        return np.hstack([rows.x, self.side[rows.targets]])


class _Budget(NamedTuple):
    """A period's rows, the shares of them to tune on and to fit to, and the most landmarks."""

    rows: float
    pilot: float
    fitted: float
    rank: int


class _Tuned(NamedTuple):
    features: FeatureMap
    atoms: np.ndarray
    choice: dict[str, Any]


def _train(model: ConditionalDSIL, train: TrainingSet) -> Program[ConditionalFit]:
    layout, ranks = Layout.of(train), train.sites.labels.argsort().argsort()
    maker = _RowMaker(layout, train.inputs.local_zone, train.side, ranks, train.time)
    budgets = _budgets(model, layout, train.rows)
    floor = train.limits.floor if model.floor is None else model.floor
    tune = partial(_tune_each, model, train, maker, budgets, floor)
    tuned = yield Pass(partial(_pilot, maker, budgets), tune)
    embeddings = yield Pass(partial(_sums, maker, budgets, tuned), partial(_solve, tuned), add)
    return ConditionalFit(layout, embeddings, True, floor, model._asked)


def _budgets(model: ConditionalDSIL, layout: Layout, rows: int) -> dict[str, _Budget]:
    """The embeddings to fit. The first is of each time, which `predict` needs."""
    hourly, fine = "hour" in model._asked, layout.clock.is_under_an_hour
    periods = [EACH_TIME] if fine or not hourly else []
    periods += [period for period in model._asked if not lacks(period, layout.clock.gap)]
    budgets = {}
    for period in periods:
        seconds = {EACH_TIME: 0, "hour": 3600}.get(period, 24 * 3600)
        count = rows / max(1, seconds / (layout.clock.step or np.inf))
        most, rank = model.max_rows or np.inf, model.n_components
        if period == EACH_TIME and not hourly:
            most, rank = min(most, _QUICK_ROWS), min(rank, _QUICK_RANK)
        most = max(most, 2 * _LEAST_PERIODS)
        budgets[period] = _Budget(
            count, min(1, min(most, _PILOT_ROWS) / count), min(1, most / count), rank
        )
    return budgets


def _pilot(maker: _RowMaker, budgets: dict[str, _Budget], blocks: Sequence[RowBlock]) -> Arrays:
    """For each period in turn, the fields of a sample of rows and each target's extreme outputs."""

    def sample(rows: _PeriodRows, share: float) -> Arrays:
        extremes = [rows.y.min(), rows.y.max()] if len(rows.y) else []
        return *maker.thinned(rows, share), np.array(extremes)

    return tuple(
        part
        for period, budget in budgets.items()
        for part in join(sample(rows, budget.pilot) for rows in maker.of(blocks, period))
    )


def _tune_each(
    model: ConditionalDSIL,
    train: TrainingSet,
    maker: _RowMaker,
    budgets: dict[str, _Budget],
    floor: float | None,
    *parts: np.ndarray,
) -> dict[str, _Tuned]:
    tuned, size = {}, len(parts) // len(budgets)
    for number, (period, budget) in enumerate(budgets.items()):
        *fields, extremes = parts[number * size : (number + 1) * size]
        pilot = _PeriodRows(*fields)
        if number == 0 or len(pilot.y) >= _LEAST_PERIODS:
            pilot = pilot.take(np.argsort(maker.ranks[pilot.targets], kind="stable"))
            features, choice = _tune(model, train, maker, pilot, budget)
            values = np.append(pilot.y, [extremes.min(), extremes.max()])
            atoms = choose_atoms(values if floor is None else np.maximum(values, floor), ATOMS)
            tuned[period] = _Tuned(features, atoms, choice)
    return tuned


def _sums(
    maker: _RowMaker,
    budgets: dict[str, _Budget],
    tuned: dict[str, _Tuned],
    blocks: Sequence[RowBlock],
) -> Arrays:
    """The batch's total for each period, so that memory does not grow with the targets."""
    totals = np.empty(len(tuned), object)
    for number, (period, (features, atoms, choice)) in enumerate(tuned.items()):
        count, _, share, _ = budgets[period]
        rows = _PeriodRows(*join(maker.thinned(own, share) for own in maker.of(blocks, period)))
        options = {"weights": rows.weights / share, "least_ridge": choice["regularization"] / count}
        totals[number] = Sums.of(features, maker.columns(rows), rows.y, atoms=atoms, **options)
    return (totals,)


def _solve(tuned: dict[str, _Tuned], totals: np.ndarray) -> dict[str, ConditionalWeights]:
    return {period: sums.solve(*tuned[period]) for period, sums in zip(tuned, totals, strict=True)}


class _Setting(NamedTuple):
    kernel_s: str
    side_scale: float
    relevance: float
    width: float


def _tune(
    model: ConditionalDSIL,
    train: TrainingSet,
    maker: _RowMaker,
    pilot: _PeriodRows,
    budget: _Budget,
) -> tuple[FeatureMap, dict[str, Any]]:
    """The feature map and the parameters with the best Brier score on zero-shot folds."""
    blocks = plain_blocks(pilot.x, pilot.y, maker.ranks[pilot.targets], None)
    sample = replace(train, moments=Moments(*measure(blocks)))
    rows, n_side = maker.columns(pilot), train.side.shape[1]
    cells, trains = _zero_shot_cells(train, maker.ranks, pilot, _SEARCH_GROUPS)
    summed = partial(Sums.of, rows=rows, y=pilot.y, cuts=cuts_of(pilot.y), weights=pilot.weights)
    # λ stands beside a sum over rows, so a sample needs a smaller one.
    given = model.regularization and model.regularization * budget.pilot

    @cache
    def on_features(relevance: float) -> FeatureMap:
        kernel = FeatureKernel(model.kernel_x, model.bandwidth_x, relevance, 1, True)
        return run_program(kernel.fit(sample), [blocks])[0]

    @cache
    def on_side(name: str) -> FeatureMap:
        return SideKernel(name, None, 1, True).fit(train)[0]

    def features_of(setting: _Setting, rank: int) -> FeatureMap:
        of_x, of_s = on_features(setting.relevance), on_side(setting.kernel_s)
        kernel = replace(of_x.kernel, bandwidth=of_x.kernel.bandwidth * setting.width)
        if n_side:
            weight = setting.side_scale**2
            kernel = ProductKernel(kernel.name, kernel.bandwidth, n_side, of_s.kernel, weight)
        scaling = Scaling(np.append(of_x.center, of_s.center), np.append(of_x.scale, of_s.scale))
        # Every setting gets the same landmarks, or chance would decide between them.
        some = slice(None) if kernel.name == "linear" else order[:rank]
        return with_landmarks(scaling, kernel, scaling.scaled(rows[some]), rank, 0)

    @cache
    def trial(setting: _Setting) -> tuple[float, float]:
        features = features_of(setting, min(budget.rank, _SEARCH_RANK))
        sums = summed(features, folds=cells, n_splits=len(trains))
        return sums.cross_validate(given, trains)

    order = np.random.default_rng(0).permutation(len(rows))
    chosen = _search(model, bool(np.ptp(train.side, axis=0).any()), lambda one: trial(one)[1])
    features, penalty = features_of(chosen, budget.rank), trial(chosen)[0]
    if not given:
        folds = _zero_shot_cells(train, maker.ranks, pilot, _FINAL_GROUPS)
        penalty = _refined_penalty(penalty, features(rows), pilot, *folds)
    choice = chosen._asdict() | {"bandwidth_x": features.kernel.bandwidth}
    del choice["width"]
    return features, choice | {"regularization": penalty / budget.pilot}


def _refined_penalty(
    start: float, z: np.ndarray, pilot: _PeriodRows, cells: np.ndarray, trains: np.ndarray
) -> float:
    """The best λ near `start` for the final features z, scored on probabilities clipped to [0, 1].

    The search scores raw ones, and so asks for more smoothing than the predictions need.
    """
    steps, roots = pilot.y[:, None] <= cuts_of(pilot.y), np.sqrt(pilot.weights)[:, None]
    members = [cells == cell for cell in range(len(trains))]
    parts = [(with_constant(z[own]), steps[own], roots[own]) for own in members]
    weighted = ((root * x, root * y) for x, y, root in parts)
    grams, products = map(np.array, zip(*((x.T @ x, x.T @ y) for x, y in weighted), strict=True))
    ridge = np.diag(np.append(0, np.ones(z.shape[1])))

    @cache
    def loss(power: int) -> float:
        total = 0.0
        for (x, y, root), train in zip(parts, trains, strict=True):
            if len(x) and (gram := grams[train].sum(axis=0))[0, 0]:
                coef = np.linalg.solve(
                    gram + start * 3.0**power * ridge, products[train].sum(axis=0)
                )
                total += np.sum((root * ((x @ coef).clip(0, 1) - y)) ** 2)
        # A few stations cannot show a small gain, so near ties go to the smoother fit.
        return total * (1 - _NEAR_TIE * power)

    power = 0
    for step in -1, 1:
        while abs(power + step) <= 4 and loss(power + step) < loss(power):
            power += step
    return start * 3.0**power


def _search(model: ConditionalDSIL, differ: bool, loss: Callable[[_Setting], float]) -> _Setting:
    """Settle what the model left open, one at a time. `differ` says that the targets' sides do."""
    fixed: dict[str, Any] = {
        "side_scale": model.side_scale if differ else 0.0,
        "relevance": 0.0 if model.kernel_x in ("linear", "delta") else model.relevance,
        "width": None if searches_bandwidth(model.kernel_x, model.bandwidth_x) else 1.0,
    }

    def descend(setting: _Setting, name: str) -> _Setting:
        values, at = _CANDIDATES[name]
        for step in (1, -1) if fixed[name] is None else ():
            while 0 <= at + step < len(values):
                changed: dict[str, Any] = {name: values[at + step]}
                if loss(setting._replace(**changed)) >= loss(setting):
                    break
                setting, at = setting._replace(**changed), at + step
        return setting

    start = {k: own[at] if fixed[k] is None else fixed[k] for k, (own, at) in _CANDIDATES.items()}
    kernels = [model.kernel_s] if model.kernel_s else ["linear", "rbf"][: 1 + differ]
    setting = min((descend(_Setting(name, **start), "side_scale") for name in kernels), key=loss)
    return descend(descend(setting, "relevance"), "width")


def _zero_shot_cells(
    train: TrainingSet, ranks: np.ndarray, pilot: _PeriodRows, groups: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cell, and for each cell those that share neither its places nor its times."""
    rng, axis = np.random.default_rng(0), pd.Index(train.time.values)
    places = pd.Series(ranks).groupby(train.places).transform("min").to_numpy()
    blocks = time_blocks(axis, None)
    if axis.dtype.kind != "M" or len(np.unique(blocks[pilot.times])) < _LEAST_BLOCKS:
        steps = np.ptp(axis.argsort().argsort()[pilot.times])
        blocks = time_blocks(axis, max(1, int(steps) // _LEAST_BLOCKS))
    where = deal(places, pilot.targets, groups[0], rng)
    when = deal(blocks, pilot.times, groups[1], rng)
    cell_where, cell_when = np.divmod(np.arange((where.max() + 1) * groups[1]), groups[1])
    # A lone place, or a lone time, cannot be held out.
    trains = (cell_where[:, None] != cell_where) | (where.max() == 0)
    trains &= (cell_when[:, None] != cell_when) | (when.max() == 0)
    return where * groups[1] + when, trains

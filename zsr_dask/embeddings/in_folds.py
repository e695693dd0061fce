"""MeanEmbedder, BAHSIC, DICA and KMM as parts of a model, fitted afresh to each training set."""

from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.linalg import hadamard

from zsr_dask._archive import archived
from zsr_dask._checks import check_count, listing
from zsr_dask.cluster.executor import Executor
from zsr_dask.data.features import Columns, Feature
from zsr_dask.data.learned import (
    LearnedFeature,
    LearnedSide,
    SampleWeights,
    SideMap,
    Weigher,
    in_fold,
)
from zsr_dask.data.loading import sample_features, scan_features
from zsr_dask.data.problem import Problem
from zsr_dask.data.sites import SideEncoder
from zsr_dask.embeddings.bags import MeanEmbedder, label_order, sample_size
from zsr_dask.embeddings.dependence import BAHSIC
from zsr_dask.embeddings.dica import DICA, Projection
from zsr_dask.embeddings.options import Options
from zsr_dask.embeddings.shifts import KMM, Weighting
from zsr_dask.kernels.features import FeatureMap

# The rows that are drawn from a training set. An exact form takes fewer, since its time is cubic.
_ROWS, _EXACT_ROWS = 5000, 1500
_SEASONS, _LEAST_OVERLAP = 24, 0.7
# Models standardise each column, which would raise a faint component to the rank of the first.
_EXPLAINED, _MOST_COLUMNS = 0.95, 8
# Training's times are cut into this many spans. A few stamps may be absent from a site's record.
_SPANS, _ABSENT = 24, 0.005
# Each target's embedding needs rows of its own, or chance would pass for its difference.
_TARGET_ROWS, _MOST_ROWS = 500, 50_000
# A target whose rows all weighed nothing would have no mean.
_LEAST_WEIGHT = 1e-3


@dataclass(frozen=True, repr=False)
class FoldTool:
    """An unfitted estimator of the class `kind`, as plain values that a file can hold.

    `params` leaves out defaults, so a later release may add one and still resume a search.
    """

    params: tuple[tuple[str, Any], ...]
    kind: ClassVar[Any]

    @classmethod
    def of(cls, estimator: Any) -> Self:
        if type(estimator) is not cls.kind:
            raise ValueError(
                f"A {type(estimator).__name__} cannot be fitted inside a fold, since files hold "
                f"data, never code. Use {cls.kind.__name__} itself."
            )
        Options.of(estimator)
        defaults = signature(cls.kind).parameters
        given = (
            (name, value.item() if isinstance(value, np.generic) else value)
            for name, value in sorted(estimator.get_params().items())
        )
        return cls(tuple(pair for pair in given if pair[1] != defaults[pair[0]].default))

    def estimator(self) -> Any:
        """A fresh, unfitted estimator."""
        return self.kind(**dict(self.params))

    def sampled_rows(self, wanted: int = _ROWS) -> int:
        """How many rows to draw from a training set, to fit the estimator to."""
        return _EXACT_ROWS if Options.of(self.estimator()).exact else max(wanted, _ROWS)

    def __repr__(self) -> str:
        return f"{self.kind.__name__}({', '.join(f'{k}={v!r}' for k, v in self.params)})"


def own_features(problem: Problem) -> tuple[Feature, ...]:
    """The features that can differ between targets. The calendar would only tell their periods."""
    variables, features = problem.data.variables, problem._plain._inputs.features
    return tuple(f for f in features if any("target" in variables[n].dims for n in f.sources))


def varying(rows: np.ndarray, tool: str) -> np.ndarray:
    """The columns that are not constant. A fold may well have no rain, which is no mistake."""
    if not len(columns := np.flatnonzero(np.ptp(rows, axis=0))):
        raise ValueError(f"{tool} needs a feature that varies in training. List one in features.")
    return columns


def _sample_by_label(
    problem: Problem, count: int, executor: Executor, output: bool, seed: int
) -> list[np.ndarray]:
    """`sample_features`, with the targets in the order of their labels."""
    parts = sample_features(problem, count, executor, output, seed)
    return [parts[number] for number in label_order(problem.targets)]


def rows_by_season(problem: Problem, executor: Executor) -> np.ndarray:
    """Each target's complete rows in each half month, or in each 24th of a plain index."""
    time = problem.time
    if isinstance(time, pd.DatetimeIndex):
        season = (time.day_of_year.to_numpy() - 1) * _SEASONS // 366
    else:
        season = np.argsort(np.argsort(time)) * _SEASONS // len(time)
    return np.array(scan_features(problem, partial(_count, season), executor, times=True))


def _count(season: np.ndarray, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    return np.bincount(season[times], minlength=_SEASONS)


def covers_other_seasons(counts: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Which records are spread over the seasons unlike the usual one. Scattered gaps are harmless.

    >>> covers_other_seasons(np.array([[5, 5], [9, 1], [0, 0]]), np.array([20, 20])).tolist()
    [False, True, False]
    """
    rows = counts.sum(axis=1)
    overlap = np.minimum(counts / np.maximum(rows, 1)[:, None], usual / usual.sum()).sum(axis=1)
    return (overlap < _LEAST_OVERLAP) & (rows > 0)


def weather_map(problem: Problem, options: Options, executor: Executor) -> FeatureMap:
    """The feature map of the targets' pooled feature rows."""
    rows = np.vstack(_sample_by_label(problem, sample_size(options), executor, False, options.seed))
    if not len(rows):
        raise ValueError(f"No row has all of {listing(problem.feature_names)}.")
    return executor.gather([executor.submit(options.space, rows, True)])[0]


def weather_embeddings(problem: Problem, space: FeatureMap, executor: Executor) -> np.ndarray:
    """Each target's embedding, from one pass. It is NaN for a target with no complete row."""
    return np.array(scan_features(problem, partial(_mean, space), executor))


def _mean(space: FeatureMap, rows: np.ndarray) -> np.ndarray:
    return space.sums(rows, np.zeros(len(rows), int), 1)[0] / (len(rows) or np.nan)


@archived("EmbeddedSide")
@dataclass(frozen=True, repr=False)
class EmbeddedSide(FoldTool, LearnedSide):
    """A `MeanEmbedder` in `side`: it describes each target by its own weather."""

    kind = MeanEmbedder

    def check(self, problem: Problem) -> None:
        if not own_features(problem):
            raise ValueError(
                "MeanEmbedder describes a target by its own features, and these are the same at "
                "every target. List one that is over (target, time), or leave MeanEmbedder out."
            )
        if Options.of(self.estimator()).exact:
            raise ValueError("MeanEmbedder has no exact form. Give n_components, such as 200.")
        if taken := [name for name in problem._side if name.startswith("embedding_")]:
            raise ValueError(f"MeanEmbedder makes columns such as {taken[0]!r}. Rename yours.")

    def learn(self, training: Problem, executor: Executor) -> SideMap:
        # Over all times, as any other target will be described. This problem has no output.
        own = Problem(training.data, None, own_features(training))
        space, times = (
            weather_map(own, Options.of(self.estimator()), executor),
            own.time.sort_values(),
        )
        sums = _sums_by_span(own, space, times, executor)[label_order(own.targets), :-1]
        pooled = sums.sum(axis=0)
        counts = pooled[:, -1:]
        center = pooled[:, :-1].sum(axis=0) / counts.sum()
        usual = np.where(counts > 0, pooled[:, :-1] / counts.clip(1), center)
        vectors = _anomalies(sums, usual)
        _, sizes, axes = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
        variances = sizes[sizes > 1e-9 * np.sqrt(len(vectors)) * np.linalg.norm(center)] ** 2
        enough = np.searchsorted(variances.cumsum(), _EXPLAINED * variances.sum()) + 1
        axes = axes[: min(len(variances), enough, _MOST_COLUMNS)]
        axes *= np.sign([axis[np.abs(axis).argmax()] for axis in axes])[:, None]
        fitted = own._inputs.features, space, vectors.mean(axis=0), axes.T
        return WeatherComponents(*fitted, times.to_numpy(), usual)


@archived("Climate")
@dataclass(frozen=True)
class WeatherComponents(SideMap):
    """Describes a site by its weather at training's `times`, whichever others are asked for.

    `usual` is the stations' mean embedding in each span of those times. A site's anomaly from it,
    less `center`, is projected on the principal `axes`. So a record that covers only some seasons
    is held against the same seasons.
    """

    features: tuple[Feature, ...]
    space: FeatureMap
    center: np.ndarray
    axes: np.ndarray
    times: np.ndarray
    usual: np.ndarray

    def describe(self, data: xr.Dataset, executor: Executor) -> dict[str, np.ndarray]:
        sums = self._sums(Problem(data, None, self.features), pd.Index(self.times), executor)
        return principal_components(_anomalies(sums, self.usual) - self.center, self.axes)

    def _sums(self, sites: Problem, times: pd.Index, executor: Executor) -> np.ndarray:
        needs = (
            "MeanEmbedder describes a site by its weather at the times of training, from "
            f"{times[0]} to {times[-1]}."
        )
        remedy = (
            "Give the weather of that period together with any other hours, and select times after "
            "predicting. Or train without MeanEmbedder."
        )
        if (absent := np.mean(~times.isin(sites.time))) > _ABSENT:
            raise ValueError(f"{needs} The data lacks {absent:.0%} of them. {remedy}")
        sums = _sums_by_span(sites, self.space, times, executor)
        inside, outside = sums[:, :-1, -1].sum(axis=1), sums[:, -1, -1]
        if (lacking := (inside == 0) & (outside > 0)).any():
            raise ValueError(f"{needs} {listing(sites.targets[lacking])} has none then. {remedy}")
        return sums[:, :-1]


def principal_components(centred: np.ndarray, axes: np.ndarray) -> dict[str, np.ndarray]:
    """The targets' centred embeddings along each axis, as variables of side information."""
    # A target with no complete row gets no prediction, so the average will do for it.
    columns = np.nan_to_num(centred) @ axes
    return {f"embedding_{number}": column for number, column in enumerate(columns.T)}


def _sums_by_span(
    problem: Problem, space: FeatureMap, times: pd.Index, executor: Executor
) -> np.ndarray:
    """Σ z and then the number of rows, over (target, span of the sorted `times`, column).

    An extra, last span counts the rows at other times.
    """
    count, position = min(_SPANS, len(times)), times.get_indexer(problem.time)
    span = np.where(position < 0, count, position * count // len(times)).astype(np.int8)
    scan = partial(_span_sums, space, span, count)
    return np.array(scan_features(problem, scan, executor, times=True))


def _span_sums(
    space: FeatureMap, span: np.ndarray, count: int, rows: np.ndarray, times: np.ndarray
) -> np.ndarray:
    inside = (own := span[times]) < count
    sums = space.sums(rows[inside], own[inside], count + 1)
    return np.column_stack([sums, np.bincount(own, minlength=count + 1)])


def _anomalies(sums: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Each target's mean of z less the `usual` z of its span. It is NaN for one with no row."""
    counts = sums[:, :, -1]
    rows = counts.sum(axis=1, keepdims=True)
    return (sums[:, :, :-1].sum(axis=1) - counts @ usual) / np.where(rows > 0, rows, np.nan)


in_fold.register(MeanEmbedder, EmbeddedSide.of)


@archived("SelectedSide")
@dataclass(frozen=True, repr=False)
class SelectedSide(FoldTool, LearnedSide):
    """A `BAHSIC` in `side`: it chooses among the variables listed beside it."""

    kind = BAHSIC

    def _wanted(self, listed: int) -> int:
        wanted = self.estimator().n_features_to_select
        return check_count("n_features_to_select", -(-listed // 2) if wanted is None else wanted, 1)

    def check(self, problem: Problem) -> None:
        if not (listed := len(problem._side)) or self._wanted(listed) > listed:
            raise ValueError(
                f"{self} chooses among the variables in side, and there are {listed}. List more "
                "beside it, or keep fewer."
            )

    def learn(self, training: Problem, executor: Executor) -> SideMap:
        table, m = training._side, len(training.targets)
        by_label = label_order(training.targets)
        if m < 4:
            raise ValueError(
                f"BAHSIC needs 4 training targets or more, and a training set has {m}. Use more "
                "folds, fewer levels of them, or more targets."
            )
        encoder = SideEncoder.learn(table, np.arange(m))
        owners = np.array([n for n, known in encoder.categories.items() for _ in known or [n]])
        side = encoder.encode(table, by_label)
        varies, order = np.ptp(side, axis=0) > 0, []
        if varies.any():
            moments = np.array(scan_features(training, _moments, executor, output=True))
            task = executor.submit(self._ranking, side[:, varies], moments[by_label])
            # A text variable ranks as its best category does.
            order = owners[varies][np.argsort(executor.gather([task])[0])].tolist()
        kept = list(dict.fromkeys(order))[: self._wanted(len(table))]
        return DroppedSide(tuple(name for name in table if name not in kept))

    def _ranking(self, side: np.ndarray, moments: np.ndarray) -> np.ndarray:
        selector = self.estimator().set_params(n_features_to_select=1)
        return selector.fit(side, _evened(departures(moments))).ranking_


@archived("Shortlist")
@dataclass(frozen=True)
class DroppedSide(SideMap):
    """The side information that BAHSIC dropped."""

    names: tuple[str, ...]

    @property
    def dropped(self) -> tuple[str, ...]:
        return self.names

    def describe(self, data: xr.Dataset, executor: Executor) -> dict[str, np.ndarray]:
        return {}


def _moments(rows: np.ndarray) -> np.ndarray:
    """The means of the features and the output, above their covariances."""
    centered = rows - (mean := rows.mean(axis=0))
    return np.vstack([mean, centered.T @ centered / len(rows)])


def departures(moments: np.ndarray) -> np.ndarray:
    """How each target departs from one linear model of them all, in level and in every slope.

    A row is the mean of residual × (1, whitened features). Its length is about the RMS gap between
    the target's own line and the common one, and a short record cannot blow it up.
    """
    means = moments[:, 0] - moments[:, 0].mean(axis=0)
    products = moments[:, 1:] + means[:, :, None] * means[:, None, :]
    pooled = products.mean(axis=0)
    spread = np.sqrt(pooled.diagonal()[:-1])
    scale = np.where(spread > 1e-12 * np.abs(moments[0, 0, :-1]), spread, np.inf)
    values, axes = np.linalg.eigh(pooled[:-1, :-1] / np.outer(scale, scale))
    whiten = axes[:, values > 1e-9] / np.sqrt(values[values > 1e-9]) / scale[:, None]
    residual = np.append(-whiten @ whiten.T @ pooled[:-1, -1], 1)
    return np.column_stack([means @ residual, products[:, :-1] @ residual @ whiten])


def _evened(rows: np.ndarray) -> np.ndarray:
    """The rows turned so that all columns vary alike.

    BAHSIC standardises its outputs, which would make a slope that is only noise count as much as
    the level. After this turn, standardising keeps the distances.
    """
    left, sizes, _ = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
    return left * sizes @ hadamard(1 << (len(sizes) - 1).bit_length())[: len(sizes)]


in_fold.register(BAHSIC, SelectedSide.of)


def _component_names(count: int) -> tuple[str, ...]:
    return tuple(f"dica_{number}" for number in range(count))


@archived("InvariantFeatures")
@dataclass(frozen=True, repr=False)
class InvariantFeatures(FoldTool, LearnedFeature):
    """A `DICA` in `features`: its components replace those that differ between targets."""

    kind = DICA

    @property
    def sources(self) -> tuple[str, ...]:
        return ()

    @property
    def names(self) -> tuple[str, ...]:
        return _component_names(check_count("n_dimensions", self.estimator().n_dimensions, 1))

    def check(self, problem: Problem) -> None:
        if not own_features(problem):
            raise ValueError(
                "DICA makes its components from the features that differ between targets. List "
                "one that is over (target, time), or leave DICA out."
            )

    def learn(self, training: Problem, executor: Executor) -> Feature:
        if (m := len(training.targets)) < 2:
            raise ValueError(
                "DICA needs 2 training targets or more, and a training set has 1. Use more folds, "
                "fewer levels of them, or more targets."
            )
        training = training._with_inputs(features=own_features(training))
        count = self.sampled_rows(min(_TARGET_ROWS * m, _MOST_ROWS))
        parts = _sample_by_label(training, count, executor, True, self.estimator().seed)
        rows, groups = np.vstack(parts), np.repeat(np.arange(m), list(map(len, parts)))
        columns = varying(rows[:, :-1], "DICA")
        task = executor.submit(self._projection, rows[:, columns], rows[:, -1], groups)
        used = tuple(training.feature_names[column] for column in columns)
        return InvariantComponents(training._inputs.features, used, executor.gather([task])[0])

    def _projection(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> Projection:
        return self.estimator().fit(x, y, groups).projection_


@archived("Invariants")
@dataclass(frozen=True)
class InvariantComponents(Feature):
    """The `projection` of some `columns` that other `features` make."""

    features: tuple[Feature, ...]
    columns: tuple[str, ...]
    projection: Projection

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(name for feature in self.features for name in feature.sources)

    @property
    def names(self) -> tuple[str, ...]:
        return _component_names(len(self.projection.offset))

    @property
    def directions(self) -> tuple[str, ...]:
        return tuple(name for feature in self.features for name in feature.directions)

    @property
    def replaces(self) -> tuple[Feature, ...]:
        return self.features

    @property
    def label(self) -> str:
        return "DICA"

    def derive(self, columns: Columns, time: pd.Index) -> list[np.ndarray]:
        made: dict[str, np.ndarray] = {}
        for feature in self.features:
            made.update(zip(feature.names, feature.derive(columns, time), strict=True))
        shape = np.broadcast_shapes((1, len(time)), *(made[name].shape for name in self.columns))
        components = np.full((len(self.names), *shape), np.nan)
        for target in range(shape[0]):
            rows = np.column_stack([np.broadcast_to(made[n], shape)[target] for n in self.columns])
            if (complete := ~np.isnan(rows).any(axis=1)).any():
                components[:, target, complete] = self.projection(rows[complete]).T
        return list(components)


in_fold.register(DICA, InvariantFeatures.of)


# A model's file holds its parameters, and so the KMM among them.
archived("KMM")(KMM)


@dataclass(frozen=True)
class KMMWeigher(Weigher):
    """A weight for each row of a model's features, from those in `columns`."""

    weighting: Weighting
    columns: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(self.weighting(x[:, self.columns]), _LEAST_WEIGHT)

    @property
    def identity(self) -> np.ndarray:
        return self.weighting.coefficients


@dataclass(frozen=True, repr=False)
class KMMWeights(FoldTool, SampleWeights):
    """A `KMM` in a model's `weights`: it favours the rows that resemble the new sites' weather."""

    kind = KMM

    @classmethod
    def of(cls, estimator: Any) -> Self:
        estimator._check()
        return super().of(estimator)

    def learn(
        self,
        training: Problem,
        rows: np.ndarray,
        sites: Problem | None,
        names: list[str],
        executor: Executor,
    ) -> Weigher:
        if sites is None:
            raise ValueError(
                "weights=KMM() needs the weather of the sites that you will predict. Pass "
                "Problem(..., new_sites=data), or name new_sites in the experiment. For plain "
                "rows, pass sample_weight=KMM().fit(X, X_test).weights_ instead."
            )
        if not training.feature_names:
            raise ValueError("KMM matches the features, and the problem has none. List some.")
        count, seed = self.sampled_rows(), self.estimator().seed
        goal = np.vstack(_sample_by_label(sites, count, executor, False, seed))
        if not len(goal):
            raise ValueError(
                f"KMM has nothing to match: no row of {listing(sites.targets, 3)} is complete."
            )
        # The fit counts every row once, so each target gives its share of the sample.
        rows = rows[label_order(training.targets)]
        shares, rng = np.ceil(count * rows / rows.sum()).astype(int), np.random.default_rng(seed)
        parts = _sample_by_label(training, shares.max() * len(rows), executor, True, seed)
        x = np.vstack([rng.permutation(p)[:n, :-1] for p, n in zip(parts, shares, strict=True)])
        places = np.array([names.index(name) for name in training.feature_names])
        return executor.gather([executor.submit(self._match, x, goal, places)])[0]

    def _match(self, x: np.ndarray, goal: np.ndarray, places: np.ndarray) -> KMMWeigher:
        columns = varying(x, "KMM")
        matcher = self.estimator().fit(x[:, columns], goal[:, columns])
        return KMMWeigher(matcher.weighting_, places[columns])


in_fold.register(KMM, KMMWeights.of)

"""DICA inside a fold: components of the features that are alike at every training target."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from zsr_dask._archive import archived
from zsr_dask._checks import check_count
from zsr_dask.cluster.executor import Executor
from zsr_dask.data.features import Columns, Feature
from zsr_dask.data.loading import sample_features
from zsr_dask.data.problem import LearnedFeature, Problem, in_fold
from zsr_dask.embeddings.dica import DICA, Projection
from zsr_dask.embeddings.recipes import Recipe, own_features, varying

# Each target's embedding needs rows of its own, or chance would pass for its difference.
_TARGET_ROWS, _MOST_ROWS = 500, 50_000


def _names(count: int) -> tuple[str, ...]:
    return tuple(f"dica_{number}" for number in range(count))


@archived("InvariantFeatures")
@dataclass(frozen=True, repr=False)
class InvariantFeatures(Recipe, LearnedFeature):
    """What a `DICA` stands for in `features`. It replaces those that differ between targets."""

    kind = DICA

    @property
    def sources(self) -> tuple[str, ...]:
        return ()

    @property
    def names(self) -> tuple[str, ...]:
        return _names(check_count("n_dimensions", self.estimator().n_dimensions, 1))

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
        parts = sample_features(training, count, executor, True, self.estimator().seed)
        rows, groups = np.vstack(parts), np.repeat(np.arange(m), list(map(len, parts)))
        columns = varying(rows[:, :-1], "DICA")
        task = executor.submit(self._projection, rows[:, columns], rows[:, -1], groups)
        used = tuple(training.feature_names[column] for column in columns)
        return Invariants(training._inputs.features, used, executor.gather([task])[0])

    def _projection(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> Projection:
        return self.estimator().fit(x, y, groups).projection_


@archived("Invariants")
@dataclass(frozen=True)
class Invariants(Feature):
    """The `projection` of some `columns` that other `features` make."""

    features: tuple[Feature, ...]
    columns: tuple[str, ...]
    projection: Projection

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(name for feature in self.features for name in feature.sources)

    @property
    def names(self) -> tuple[str, ...]:
        return _names(len(self.projection.offset))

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

"""Fitting a model's kernels to a training set: scales, bandwidths and landmarks."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from zsr_dask._archive import archived
from zsr_dask.data.rows import TrainingSet
from zsr_dask.kernels.features import FeatureMap, Nystroem, distinct_sample, strips
from zsr_dask.kernels.functions import MEDIAN_ROWS, Kernel
from zsr_dask.solvers.blocks import Arrays, Pass, Program, RowBlock
from zsr_dask.training.predictor import Predictor, Rows

_PILOT_ROWS, _PILOT_LANDMARKS = 10_000, 200


@dataclass(frozen=True)
class FeatureKernel:
    """The parameters of the kernel on x, as a model has them."""

    name: str
    bandwidth: float | None
    relevance: float
    n_components: int
    standardize: bool

    def fit(self, train: TrainingSet) -> Program[tuple[FeatureMap, np.ndarray]]:
        """A map that has no landmarks yet, and scaled rows to take them from."""
        scaling, unit = train.x_scaling(self.standardize), train.x_scaling(True)
        if self.name == "linear" or not train.n_features:
            return FeatureMap(scaling.center, scaling.scale, Kernel("linear")), np.empty((0, 0))
        count, scale = max(self.n_components, MEDIAN_ROWS), scaling.scale
        sample = yield _sampling(unit.center, unit.scale, count)
        if self.relevance:
            y_mean = train.total.mean[0, -1]
            center, spread = (
                np.append(unit.center, y_mean),
                np.append(unit.scale, train.y_scale(True)),
            )
            pilot = yield _sampling(center, spread, _PILOT_ROWS)
            stretch = influence(pilot[:, :-1], pilot[:, -1], sample[:MEDIAN_ROWS]) ** self.relevance
            scale = unit.scale / stretch * np.sqrt(np.mean(stretch**2))
        sample = (sample * unit.scale + (unit.center - scaling.center)) / scale
        kernel = Kernel.on(sample[:MEDIAN_ROWS], self.name, self.bandwidth)
        return FeatureMap(scaling.center, scale, kernel), sample[: self.n_components]


def _sampling(center: np.ndarray, scale: np.ndarray, count: int) -> Pass:
    """A pass for standardised rows. They include the output if `center` does."""
    return Pass(partial(_sample, center, scale, count), partial(distinct_sample, count=count))


def _sample(
    center: np.ndarray, scale: np.ndarray, count: int, blocks: Sequence[RowBlock]
) -> Arrays:
    parts = []
    for block in blocks:
        rows = np.column_stack([block.features(), block.y])[:, : len(center)]
        parts.append(distinct_sample((rows - center) / scale, count))
    return (distinct_sample(np.vstack(parts), count),)


def influence(x: np.ndarray, y: np.ndarray, points: np.ndarray) -> np.ndarray:
    """How steeply a quick fit moves along each feature, as a share of the steepest.

    Stretching the features by this is one step of the recursive feature machine of Radhakrishnan
    and others (2024), kept to the diagonal.
    """
    features = Nystroem.at(Kernel.on(points, "rbf"), points[:_PILOT_LANDMARKS])
    z = features(x)
    coef = features.whitening @ np.linalg.solve(z.T @ z + np.eye(features.width), z.T @ y)
    terms = features.kernel(points, features.landmarks) * coef
    slopes = terms @ features.landmarks - terms.sum(axis=1, keepdims=True) * points
    steepness = np.sqrt(np.mean(slopes**2, axis=0))
    if not steepness.any():
        return np.ones(x.shape[1])
    return np.maximum(steepness / steepness.max(), 0.01)


@dataclass(frozen=True)
class SideKernel:
    """The parameters of the kernel on s, which is scale² k(s, s′)."""

    name: str
    bandwidth: float | None
    scale: float
    standardize: bool

    def fit(self, train: TrainingSet) -> tuple[FeatureMap, np.ndarray]:
        """A map that has no landmarks yet, and the targets' scaled side information."""
        scaling = train.side_scaling(self.standardize)
        side = (train.side - scaling.center) / scaling.scale
        # Sorted, so that the order of the targets changes no bandwidth.
        name = self.name if side.shape[1] else "linear"
        kernel = Kernel.on(np.unique(side, axis=0), name, self.bandwidth)
        return FeatureMap(scaling.center, scaling.scale, kernel), side


@archived("Mapped")
@dataclass(frozen=True)
class Mapped(Predictor):
    """A predictor that was fitted to a kernel's features in place of the features themselves."""

    fit: Predictor
    features: FeatureMap
    converged: bool

    @property
    def inner(self) -> Predictor:
        return self.fit

    @property
    def family(self) -> Hashable:
        return self.fit.family, id(self.features)

    def mean(self, rows: Rows) -> np.ndarray:
        return self.means([self], rows)[:, 0]

    def means(self, family: Sequence[Self], rows: Rows) -> np.ndarray:
        fits, means = [one.fit for one in family], np.empty((len(rows), len(family)))
        for strip in strips(len(rows), 16):
            part = rows[strip]
            means[strip] = self.fit.means(fits, replace(part, x=self.features(part.x)))
        return means

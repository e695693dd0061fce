"""BAHSIC inside a fold: which side information goes with how the training targets differ."""

from dataclasses import dataclass

import numpy as np
import xarray as xr
from scipy.linalg import hadamard

from zsr_dask._archive import archived
from zsr_dask._checks import check_count
from zsr_dask.cluster.executor import Executor
from zsr_dask.data.loading import scan_features
from zsr_dask.data.problem import LearnedSide, Problem, SideMap, in_fold
from zsr_dask.data.sites import SideEncoder
from zsr_dask.embeddings.bahsic import BAHSIC
from zsr_dask.embeddings.recipes import Recipe


@archived("SelectedSide")
@dataclass(frozen=True, repr=False)
class SelectedSide(Recipe, LearnedSide):
    """What a `BAHSIC` stands for in `side`. It chooses among the variables listed beside it."""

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
        if m < 4:
            raise ValueError(
                f"BAHSIC needs 4 training targets or more, and a training set has {m}. Use more "
                "folds, fewer levels of them, or more targets."
            )
        encoder = SideEncoder.learn(table, np.arange(m))
        owners = np.array([n for n, known in encoder.categories.items() for _ in known or [n]])
        side = encoder.encode(table, np.arange(m))
        varies, order = np.ptp(side, axis=0) > 0, []
        if varies.any():
            moments = np.array(scan_features(training, _moments, executor, output=True))
            task = executor.submit(self._ranking, side[:, varies], moments)
            # A text variable ranks as its best category does.
            order = owners[varies][np.argsort(executor.gather([task])[0])].tolist()
        kept = list(dict.fromkeys(order))[: self._wanted(len(table))]
        return Shortlist(tuple(name for name in table if name not in kept))

    def _ranking(self, side: np.ndarray, moments: np.ndarray) -> np.ndarray:
        selector = self.estimator().set_params(n_features_to_select=1)
        return selector.fit(side, _evened(departures(moments))).ranking_


@archived("Shortlist")
@dataclass(frozen=True)
class Shortlist(SideMap):
    """The side information that a training block did without."""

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

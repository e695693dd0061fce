"""The distribution of a target's own features, as its side information."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._archive import archived
from zsr_dask._checks import listing, warn
from zsr_dask.cluster.executor import Executor
from zsr_dask.data.features import Feature
from zsr_dask.data.loading import sample_features, scan_features
from zsr_dask.data.problem import LearnedSide, Problem, SideMap, in_fold
from zsr_dask.embeddings.bags import sample_size
from zsr_dask.embeddings.embedders import MeanEmbedder
from zsr_dask.embeddings.recipes import Recipe, own_features
from zsr_dask.embeddings.seasons import lopsided, seasons
from zsr_dask.embeddings.spaces import Options
from zsr_dask.kernels.features import FeatureMap

# Models standardise each column, which would raise a faint component to the rank of the first.
_EXPLAINED, _MOST_COLUMNS = 0.95, 8


def climate_space(problem: Problem, options: Options, executor: Executor) -> FeatureMap:
    """The space of the targets' pooled feature rows."""
    rows = np.vstack(sample_features(problem, sample_size(options), executor, seed=options.seed))
    if not len(rows):
        raise ValueError(f"No row has all of {listing(problem.feature_names)}.")
    return executor.gather([executor.submit(options.space, rows, True)])[0]


def climates(problem: Problem, space: FeatureMap, executor: Executor) -> np.ndarray:
    """Each target's embedding, from one pass. It is NaN for a target with no complete row."""
    return np.array(scan_features(problem, partial(_mean, space), executor))


def _mean(space: FeatureMap, rows: np.ndarray) -> np.ndarray:
    return space.sums(rows, np.zeros(len(rows), int), 1)[0] / (len(rows) or np.nan)


@archived("EmbeddedSide")
@dataclass(frozen=True, repr=False)
class EmbeddedSide(Recipe, LearnedSide):
    """What a `MeanEmbedder` stands for in `side`."""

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
        space = climate_space(own, Options.of(self.estimator()), executor)
        vectors = climates(own, space, executor)
        center = vectors.mean(axis=0)
        _, sizes, axes = np.linalg.svd(vectors - center, full_matrices=False)
        variances = sizes[sizes > 1e-9 * np.linalg.norm(vectors)] ** 2
        enough = np.searchsorted(variances.cumsum(), _EXPLAINED * variances.sum()) + 1
        axes = axes[: min(len(variances), enough, _MOST_COLUMNS)]
        axes *= np.sign([axis[np.abs(axis).argmax()] for axis in axes])[:, None]
        usual = seasons(own, executor).sum(axis=0) if own.time.dtype.kind == "M" else None
        return Climate(own._inputs.features, space, center, axes.T, usual)


@archived("Climate")
@dataclass(frozen=True)
class Climate(SideMap):
    """The leading components of the training targets' embeddings, and their rows in each season."""

    features: tuple[Feature, ...]
    space: FeatureMap
    center: np.ndarray
    axes: np.ndarray
    seasons: np.ndarray | None

    def describe(self, data: xr.Dataset, executor: Executor) -> dict[str, np.ndarray]:
        own = Problem(data, None, self.features)
        if own.time.dtype.kind == "M" and self.seasons is not None:
            _warn_of_seasons(own.targets[lopsided(seasons(own, executor), self.seasons)])
        # A target with no complete row gets no prediction, so the average will do for it.
        columns = np.nan_to_num(climates(own, self.space, executor) - self.center) @ self.axes
        return {f"embedding_{number}": column for number, column in enumerate(columns.T)}


def _warn_of_seasons(sites: pd.Index) -> None:
    if len(sites):
        warn(
            f"The model describes each site by its weather, which at {listing(sites)} is from "
            "another part of the year than training's. It will take the season for the site's "
            "climate. Predict over a period like training's, and select times after."
        )


in_fold.register(MeanEmbedder, EmbeddedSide.of)

"""KMM inside a fold: weights under which training resembles the sites to be predicted."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from zsr_dask._archive import archived
from zsr_dask._checks import listing
from zsr_dask.cluster.runner import Runner
from zsr_dask.data.problem import Problem
from zsr_dask.data.scanning import sample_features
from zsr_dask.embeddings.matching import KMM, Weighting
from zsr_dask.embeddings.recipes import Recipe, varying

# A target whose rows all weighed nothing would have no mean.
_LEAST_WEIGHT = 1e-3

# A model's file holds its parameters, and so the KMM among them.
archived("KMM")(KMM)


@dataclass(frozen=True)
class Aim:
    """A weight for each row of a model's features, from those in `columns`."""

    weighting: Weighting
    columns: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(self.weighting(x[:, self.columns]), _LEAST_WEIGHT)


@dataclass(frozen=True, repr=False)
class Matching(Recipe):
    """What a `KMM` stands for in a model's `weights`."""

    kind = KMM

    def _aim(self, x: np.ndarray, goal: np.ndarray, places: np.ndarray) -> Aim:
        columns = varying(x, "KMM")
        matcher = self.estimator().fit(x[:, columns], goal[:, columns])
        return Aim(matcher.weighting_, places[columns])


def aims(
    matchings: Collection[Matching],
    training: Problem,
    rows: np.ndarray,
    sites: Problem,
    names: list[str],
    runner: Runner,
) -> dict[Matching, Aim]:
    """Each matching's weights, for a model whose feature columns are `names`.

    `rows` counts each training target's rows. Of `sites`, only the features are read.
    """
    if not training.feature_names:
        raise ValueError("KMM matches the features, and the problem has none. List some.")
    places, tasks = np.array([names.index(name) for name in training.feature_names]), []
    for matching in matchings:
        count, seed = matching.sampled_rows(), matching.estimator().seed
        goal = np.vstack(sample_features(sites, count, runner, seed=seed))
        if not len(goal):
            raise ValueError(
                f"KMM has nothing to aim at: no row of {listing(sites.targets, 3)} has every "
                "feature."
            )
        # The fit counts every row once, so each target gives its share of the sample.
        shares, rng = np.ceil(count * rows / rows.sum()).astype(int), np.random.default_rng(seed)
        parts = sample_features(training, shares.max() * len(rows), runner, True, seed)
        x = np.vstack([rng.permutation(p)[:n, :-1] for p, n in zip(parts, shares, strict=True)])
        tasks.append(runner.submit(matching._aim, x, goal, places))
    return dict(zip(matchings, runner.gather(tasks), strict=True))

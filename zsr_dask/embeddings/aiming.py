"""KMM inside a fold: weights under which training resembles the sites to be predicted."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from zsr_dask._archive import archived
from zsr_dask._checks import listing
from zsr_dask.cluster.executor import Executor
from zsr_dask.data.loading import sample_features
from zsr_dask.data.problem import Problem, SampleWeights, Weigher, in_fold
from zsr_dask.embeddings.matching import KMM, Weighting
from zsr_dask.embeddings.recipes import Recipe, varying

# A target whose rows all weighed nothing would have no mean.
_LEAST_WEIGHT = 1e-3

# A model's file holds its parameters, and so the KMM among them.
archived("KMM")(KMM)


@dataclass(frozen=True)
class Aim(Weigher):
    """A weight for each row of a model's features, from those in `columns`."""

    weighting: Weighting
    columns: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(self.weighting(x[:, self.columns]), _LEAST_WEIGHT)

    @property
    def identity(self) -> np.ndarray:
        return self.weighting.coefficients


@dataclass(frozen=True, repr=False)
class Matching(Recipe, SampleWeights):
    """What a `KMM` stands for in a model's `weights`."""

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
                "Problem(..., new_sites=data), or name new_sites in the experiment. For plain rows, "
                "pass sample_weight=KMM().fit(X, X_test).weights_ instead."
            )
        if not training.feature_names:
            raise ValueError("KMM matches the features, and the problem has none. List some.")
        count, seed = self.sampled_rows(), self.estimator().seed
        goal = np.vstack(sample_features(sites, count, executor, seed=seed))
        if not len(goal):
            raise ValueError(
                f"KMM has nothing to match: no row of {listing(sites.targets, 3)} has every feature."
            )
        # The fit counts every row once, so each target gives its share of the sample.
        shares, rng = np.ceil(count * rows / rows.sum()).astype(int), np.random.default_rng(seed)
        parts = sample_features(training, shares.max() * len(rows), executor, True, seed)
        x = np.vstack([rng.permutation(p)[:n, :-1] for p, n in zip(parts, shares, strict=True)])
        places = np.array([names.index(name) for name in training.feature_names])
        return executor.gather([executor.submit(self._aim, x, goal, places)])[0]

    def _aim(self, x: np.ndarray, goal: np.ndarray, places: np.ndarray) -> Aim:
        columns = varying(x, "KMM")
        matcher = self.estimator().fit(x[:, columns], goal[:, columns])
        return Aim(matcher.weighting_, places[columns])


in_fold.register(KMM, Matching.of)

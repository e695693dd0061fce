"""Folds of neighbouring targets, for how a model does far from any monitor."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.cluster import KMeans

from zsr_dask._checks import check_choice, check_number
from zsr_dask.data.globe import check_coordinates, distances, positions
from zsr_dask.data.problem import Problem
from zsr_dask.selection.folds import Sides, ZeroShotKFold


@dataclass(frozen=True, kw_only=True)
class SpatialKFold(ZeroShotKFold):
    """As `ZeroShotKFold`, but each group of targets is a cluster of neighbours, by k-means.

    Parameters
    ----------
    coordinates : names of variables over `target`
        They need not be side information.
    buffer : float
        Targets nearer than this to a test target are left out of that fold's training.
    geographic : bool
        If true the coordinates are longitude and latitude in degrees, and `buffer` is in km along
        the Earth. If not they are plane coordinates, and `buffer` is in their unit.
    """

    coordinates: Sequence[str] = ("lon", "lat")
    buffer: float = 0.0
    geographic: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("buffer", self.buffer, zero=True)
        check_choice("value of geographic", self.geographic, [True, False])
        check_coordinates(self.coordinates, self.geographic)

    def _target_sides(
        self, problem: Problem, targets: np.ndarray, rng: np.random.Generator
    ) -> list[Sides]:
        points = positions(problem.data.isel(target=targets), self.coordinates, self.geographic)
        # Sorted, so that the order of a Dataset's targets changes no fold.
        places, place = np.unique(points, axis=0, return_inverse=True)
        if len(places) < (k := self.n_splits):
            raise ValueError(
                f"{k} spatial folds need targets with readings at {k} different places, and there "
                f"are {len(places)}. Use fewer folds."
            )
        means = KMeans(k, n_init=10, random_state=int(rng.integers(2**31)))
        cluster = means.fit_predict(places)[place.ravel()]
        sides = []
        for tested in cluster == np.arange(k)[:, None]:
            distance = distances(points, points[tested], self.geographic).min(axis=1)
            if not (trained := ~tested & (distance >= self.buffer)).any():
                raise ValueError(
                    f"A buffer of {self.buffer:g} leaves a fold no target to train on: the "
                    f"furthest is {distance.max():.3g} away. Use a smaller buffer or more folds."
                )
            sides.append((targets[trained], targets[tested]))
        return sides

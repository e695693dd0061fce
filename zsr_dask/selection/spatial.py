"""Folds of neighbouring targets, for how a model does far from any monitor."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from sklearn.cluster import KMeans

from zsr_dask.data.problem import Problem
from zsr_dask.data.side import read_side
from zsr_dask.models.parameters import check_choice, check_number
from zsr_dask.selection.folds import Sides, ZeroShotKFold

_EARTH_RADIUS_KM = 6371.0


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
        names = self.coordinates
        if isinstance(names, str) or not names or (self.geographic and len(names) != 2):
            raise ValueError(f"coordinates must be names such as ('lon', 'lat'), not {names!r}.")

    def _target_sides(
        self, problem: Problem, targets: np.ndarray, rng: np.random.Generator
    ) -> list[Sides]:
        points = self._points(problem, targets)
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
            distance = KDTree(points[tested]).query(points)[0]
            if self.geographic:
                distance = 2 * _EARTH_RADIUS_KM * np.arcsin(np.minimum(distance / 2, 1))
            if not (trained := ~tested & (distance >= self.buffer)).any():
                raise ValueError(
                    f"A buffer of {self.buffer:g} leaves a fold no target to train on: the "
                    f"furthest is {distance.max():.3g} away. Use a smaller buffer or more folds."
                )
            sides.append((targets[trained], targets[tested]))
        return sides

    def _points(self, problem: Problem, targets: np.ndarray) -> np.ndarray:
        """Positions in the plane, or on the unit sphere, which has no seam at 180°."""
        table = read_side(problem.data, self.coordinates)
        points = np.column_stack([table[name][targets] for name in self.coordinates])
        if points.dtype.kind != "f":
            raise ValueError(f"The coordinates {tuple(self.coordinates)} must hold numbers.")
        if not self.geographic:
            return points
        if (np.abs(points) > [360, 90]).any():
            raise ValueError(
                f"{tuple(self.coordinates)} are not longitude and latitude in degrees. Name them "
                "in that order, or pass geographic=False for plane coordinates."
            )
        lon, lat = np.radians(points).T
        return np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])

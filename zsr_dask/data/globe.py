"""Positions on the Earth, and the distances between them."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from scipy.spatial.distance import cdist

from zsr_dask.data.side import read_side

_EARTH_RADIUS_KM = 6371.0


def check_coordinates(names: Sequence[str], geographic: bool = True) -> None:
    if isinstance(names, str) or not names or (geographic and len(names) != 2):
        raise ValueError(f"coordinates must be names such as ('lon', 'lat'), not {names!r}.")


def positions(data: xr.Dataset, coordinates: Sequence[str], geographic: bool = True) -> np.ndarray:
    """Each target's position in the plane, or on the unit sphere, which has no seam at 180°."""
    table = read_side(data, coordinates)
    points = np.column_stack([table[name] for name in coordinates])
    if points.dtype.kind != "f":
        raise ValueError(f"The coordinates {tuple(coordinates)} must hold numbers.")
    if not geographic:
        return points
    if (np.abs(points) > [360, 90]).any():
        raise ValueError(
            f"{tuple(coordinates)} are not longitude and latitude in degrees. Name them "
            "in that order, or pass geographic=False for plane coordinates."
        )
    lon, lat = np.radians(points).T
    return np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


def distances(a: np.ndarray, b: np.ndarray, geographic: bool = True) -> np.ndarray:
    """Between two sets of `positions`: in km along the Earth, or in the plane's unit."""
    straight = cdist(a, b)
    return 2 * _EARTH_RADIUS_KM * np.arcsin(np.minimum(straight / 2, 1)) if geographic else straight

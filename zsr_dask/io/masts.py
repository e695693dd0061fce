"""Weather at sites, from the masts of other stations."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from scipy.ndimage import maximum_filter1d, uniform_filter1d
from scipy.spatial import KDTree

from zsr_dask._checks import check_count
from zsr_dask.data.compass import is_direction, to_bearing, to_degrees, to_vectors
from zsr_dask.data.plausible import NOT_CODES, find_codes
from zsr_dask.data.problem import as_grid
from zsr_dask.data.sites import DIMS, distances, positions
from zsr_dask.io.grid import weighted_means
from zsr_dask.io.sites import read_sites
from zsr_dask.io.store.schema import CLOCK

# A mast is checked against this many of the nearest others.
_BUDDIES = 7
# A value is faulty if it lies outside theirs by this many times their range.
_MARGIN = 1.5
# The time steps for which a value must stand still to count as stuck.
_DAY = 25
# A site further than this from every mast, and than the network is wide, is a mistake.
_FAR_KM = 200
# The values of all masts that one task checks, and those of some sites that one task makes.
_CHECKED, _MADE = 2**22, 2**18


def sample_stations(
    weather: xr.Dataset,
    sites: Any,
    *,
    site_column: str = "station",
    coordinates: Sequence[str] | None = None,
    crs: Any = None,
    encoding: str | None = None,
    n_neighbors: int = 8,
) -> xr.Dataset:
    """The weather at some sites, from that at other stations, as a lazy Dataset.

    Each value is a mean of the nearest stations that measure the variable, weighted by inverse
    squared distance. Directions are taken round the circle. A station is left out while it has a
    gap, is stuck, or is far from all its neighbours' values, which takes three stations to tell.

    Parameters
    ----------
    weather
        A Dataset over (target, time), such as an open store, with the stations' `lon` and `lat`.
    sites, site_column, coordinates, crs, encoding
        The sites, as a table, a GIS layer or a Dataset, and how `read_sites` is to read them.
    n_neighbors
        How many stations a site draws on.

    Returns
    -------
    xarray.Dataset
        Each of the weather's variables that has time, with its units. The stations' side
        information is left out: merge the result with the sites' own. Each has the attribute
        `borrowed`, for which a model widens its intervals.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> masts = zsr.synthetic_network(n_targets=6, days=2)[["temperature", "lon", "lat"]]
    >>> cells = zsr.grid_sites((-3.8, 40.3, -3.6, 40.5), resolution=0.1)
    >>> cells.merge(sample_stations(masts, cells)).temperature.shape
    (4, 48)
    """
    check_count("n_neighbors", n_neighbors, least=1)
    weather = as_grid(weather)
    wanted = read_sites(
        sites, site_column=site_column, coordinates=coordinates, crs=crs, encoding=encoding, side=[]
    )
    labels = np.array([str(label) for label in wanted["target"].values], object)
    kept = {key: weather.attrs[key] for key in ("timezone", CLOCK) if key in weather.attrs}
    sampled = xr.Dataset(coords={"target": labels, "time": weather["time"]}, attrs=kept)
    series = {name: one.variable for name, one in weather.data_vars.items() if "time" in one.dims}
    named = coordinates if coordinates and set(coordinates) <= set(weather.variables) else None
    # The stations may be in the sites' projection, unless they have degrees of their own.
    stations = read_sites(weather, coordinates=named, need_positions=False)
    if "lon" not in stations.variables or "lat" not in stations.variables:
        stations = read_sites(weather, coordinates=named, crs=crs)
    masts = positions(stations, ("lon", "lat"))
    places = positions(wanted, ("lon", "lat"))
    _check_reach(masts, places, labels)
    for name, variable in series.items():
        if not set(variable.dims) <= set(DIMS):
            raise ValueError(f"{name!r} is over {variable.dims}. Reduce it to (target, time).")
        shared = variable.dims == ("time",)
        sampled[name] = variable if shared else _sample(name, variable, masts, places, n_neighbors)
    return sampled


def _check_reach(masts: np.ndarray, places: np.ndarray, labels: np.ndarray) -> None:
    furthest = KDTree(masts).query(places)[0].argmax()
    away = distances(places[[furthest]], masts).min()
    width = distances(masts.min(axis=0)[None], masts.max(axis=0)[None]).item()
    if away > max(_FAR_KM, width):
        raise ValueError(
            f"{labels[furthest]!r} is {away:,.0f} km from the nearest weather station. Check that "
            "lon and lat are not swapped, and their signs."
        )


def _sample(
    name: Any, variable: xr.Variable, masts: np.ndarray, places: np.ndarray, count: int
) -> xr.Variable:
    circular = is_direction(str(name), variable.attrs)
    if variable.dtype.kind not in "biuf" and not circular:
        raise ValueError(f"{name!r} does not hold numbers. Leave it out of the weather.")
    steps = variable.sizes["time"]
    # Even spans, since a short one would have too few times to show what is usual.
    span = -(-steps // -(-steps // max(_CHECKED // len(masts), 30 * _DAY)))
    series = variable.transpose(*DIMS).chunk({"target": -1, "time": span}).data
    real = tuple(np.ravel(variable.attrs.get(NOT_CODES, ())))
    meta = np.empty((0, 0))
    sound = series.map_blocks(_without_faults, masts=masts, circular=circular, real=real, meta=meta)
    values = da.blockwise(
        _interpolate,
        "st",
        *(sound, "mt"),
        *(da.from_array(masts, -1), "mx"),
        *(da.from_array(places, (max(1, _MADE // steps), -1)), "sx"),
        count=count,
        circular=circular,
        concatenate=True,
        meta=meta,
    )
    return xr.Variable(DIMS, values, variable.attrs | {"borrowed": 1})


def _interpolate(
    values: np.ndarray, masts: np.ndarray, places: np.ndarray, count: int, circular: bool
) -> np.ndarray:
    working = np.flatnonzero(~np.isnan(values).all(axis=1))
    if not len(working):
        return np.full((len(places), values.shape[1]), np.nan)
    ranks = range(1, min(count + 1, len(working)) + 1)
    away, nearest = KDTree(masts[working]).query(places, list(ranks))
    away = np.maximum(away, 1e-12)
    # Franke and Little's weights fade out towards the first mast that is not used, so that a map
    # has no seam where one mast takes over from another.
    edge = 1.001 * away[:, -1:] if len(working) > count else np.inf
    weights = (1 / away - 1 / edge)[:, :count] ** 2
    used, columns = np.unique(working[nearest[:, :count]], return_inverse=True)
    points = to_vectors(values[used]) if circular else values[used]
    means = weighted_means(points, columns.reshape(weights.shape).T, weights.T)
    return to_bearing(means) if circular else means


def _without_faults(
    values: np.ndarray, masts: np.ndarray, circular: bool, real: Sequence[float]
) -> np.ndarray:
    """One variable over (mast, time), with NaN for codes and for what the other masts belie."""
    values = np.array(to_degrees(values) if circular else values, float)
    values[~np.isfinite(values) | np.isin(values, find_codes(values, real))] = np.nan
    if circular:
        values[np.abs(values) > 360] = np.nan
    working = np.flatnonzero(~np.isnan(values).all(axis=1))
    if len(working) < 3:
        return values
    sound, tree = values.copy(), KDTree(masts[working])
    for mast in working:
        away, near = tree.query(masts[mast], min(_BUDDIES + 1, len(working)))
        away, buddies = away[working[near] != mast], working[near][working[near] != mast]
        # Weather differs more at a mast that is further from the others than they are apart.
        width = np.linalg.norm(np.ptp(masts[buddies], axis=0))
        margin = _MARGIN * np.clip(away[0] / max(width, 1e-12), 1, 1e3)
        own, others = values[mast], values[buddies]
        faulty = _is_stuck(own, others) | _stands_apart(own, others, margin, circular)
        sound[mast, faulty] = np.nan
    return sound


def _mostly(marked: np.ndarray) -> np.ndarray:
    """Whether most of the day around each time is marked."""
    return uniform_filter1d(marked.astype(float), _DAY) > 0.5


def _is_stuck(own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The times in runs of one value that last a day, while the others keep changing."""
    runs = np.append(0, own[1:] != own[:-1]).cumsum()
    change = np.diff(others, prepend=others[:, :1])
    moving = 2 * (np.abs(change) > 0).sum(axis=0) > (~np.isnan(change)).sum(axis=0)
    lengths = np.bincount(runs)
    return ((lengths >= _DAY - 1) & (2 * np.bincount(runs, moving) > lengths))[runs]


def _stands_apart(own: np.ndarray, others: np.ndarray, margin: float, circular: bool) -> np.ndarray:
    """The times at which a mast is far outside the range of the others.

    A broken mast among the others only widens their range, so it never gets a sound one left out.
    """
    if circular:
        middle = np.degrees(np.angle(np.nansum(to_vectors(others), axis=0)))
        own, others = ((degrees - middle + 180) % 360 - 180 for degrees in (own, others))
    low, high = np.fmin.reduce(others), np.fmax.reduce(others)
    count = (~np.isnan(others)).sum(axis=0)
    judged = (count >= 2) & ~np.isnan(own)
    if not judged.any():
        return judged
    # A few masts often agree by chance, and all do to the last digit in still weather.
    usual = np.quantile((high - low)[judged], 0.9)
    beyond = np.maximum(own - high, low - own)
    # The range of fewer values is narrower, by about this much.
    fewer = np.sqrt((_BUDDIES - 1) / np.maximum(count - 1, 1))
    apart = judged & (beyond > margin * fewer * np.maximum(high - low, usual))
    if circular:
        # Light winds blow every way, so a vane that has turned shows only over many hours.
        opposed = 2 * (np.abs((others - own + 180) % 360 - 180) > 90).sum(axis=0) > count
        return apart | _mostly(judged & opposed)
    if 2 * np.count_nonzero(others == 0) < count.sum():
        return apart
    # Mostly zero, as rain is. A shower may fall on one mast, but it ends, and is like others.
    lasting = maximum_filter1d(_mostly(apart), _DAY)
    heaviest = np.nanmax(high) or np.inf
    return apart & (lasting | (own < 0) | (own > 10 * heaviest))

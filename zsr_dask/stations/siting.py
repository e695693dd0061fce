"""Where to put the next monitors, and what is lost by closing one.

Both read the posterior that `update` conditions, so nothing is trained here. A new monitor shows
its own site's level, and through the process that of the sites that are near it or like it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial import KDTree

from zsr_dask._checks import check_count, listing
from zsr_dask.cluster.executor import one_blas_thread
from zsr_dask.data.network import Network
from zsr_dask.data.problem import as_grid
from zsr_dask.data.sites import Sites, one_place_distance, read_side
from zsr_dask.kernels.features import strips
from zsr_dask.stations.effect import Effect, EffectFit, effect_of
from zsr_dask.stations.process import Process
from zsr_dask.training.fitted import FittedModel

# The most covariances between candidates to hold. Beyond it, some candidates stand for them all.
_ENTRIES, _MOST_CANDIDATES = 2**23, 100_000
# A closed station is estimated from this many others, which screen off the rest.
_NEIGHBOURS = 100


class _Field(NamedTuple):
    """One part of some sites' errors. `between` takes two arrays of the sites' numbers."""

    variance: np.ndarray
    between: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def covariance(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """As `between`, but with its own variance where a site meets itself."""
        values = np.empty((len(rows), len(columns)))
        for strip in strips(len(rows), 8 * len(columns)):
            own = rows[strip, None]
            values[strip] = np.where(
                own == columns, self.variance[own], self.between(own[:, 0], columns)
            )
        return values


def _running(model: FittedModel, readings: xr.Dataset | None) -> np.ndarray:
    """The stations that have readings, in the order of their labels."""
    if readings is None:
        return np.sort(model.targets)
    if (network := model.inputs.network) is None:
        raise ValueError("The model was not trained with NetworkReadings: leave readings out.")
    readings = as_grid(readings)
    rows, series = network._found(readings, readings)
    labels = np.array(network.targets)[(rows >= 0) & series.notnull().any("time").values[rows]]
    if not len(labels := np.intersect1d(labels, model.targets)):
        raise ValueError(f"The readings have no value of {network.y!r} at any station.")
    return labels


def rank_sites(
    model: FittedModel, data: xr.Dataset, n: int, readings: xr.Dataset | None, weights: str | None
) -> pd.DataFrame:
    """The table of `StationEffect.rank_sites`, for one output."""
    effect, n = effect_of(model), check_count("n", n, least=1)
    if not 0 < (count := data.sizes.get("target", 0)) <= _MOST_CANDIDATES:
        raise ValueError(f"Give from 1 to {_MOST_CANDIDATES:,} candidates, not {count:,}.")
    coordinates = model.inputs.coordinates(data)[0]
    if coordinates and (lost := np.all([data[name] == 0 for name in coordinates], axis=0)).any():
        raise ValueError(
            f"The candidates {listing(data.get_index('target')[lost])} are at (0, 0), as addresses "
            "that were not found are. Give their positions, or leave them out."
        )
    # By name, so that their order changes nothing.
    data = data.isel(target=np.argsort(data.get_index("target").astype(str)))
    sites, measured = model.describe(data), effect.places.measured
    numbers = measured.find(sites)
    stations = measured.sites[: measured.stations]
    stations = stations[np.isin(stations.labels, _running(model, readings))]
    located = np.vstack([sites.located, stations.located])
    near = one_place_distance(located[np.isfinite(located).all(axis=1)], 1e-3)
    taken = _beside(sites.located, stations.located, near)
    taken |= np.isin(sites.labels, stations.labels) & (numbers >= 0)
    # Copies of a candidate are one place, which has the weight of them all.
    copies = pd.DataFrame(np.hstack([sites.located, sites.side]))
    place = copies.groupby(list(copies)).ngroup().fillna(-1 - copies.index.to_series())
    care = pd.Series(_care(data, weights)).groupby(place).transform("sum" if weights else "max")
    free = np.flatnonzero(~taken & ~place.duplicated())
    sites, numbers, care = sites[free], numbers[free], care.to_numpy()[free]
    with one_blas_thread():
        table = _pick(effect, sites, numbers, care, n, near) if len(free) else pd.DataFrame()
    if len(table) < n:
        raise ValueError(
            f"n is {n}, but there are {len(table)} candidates that are apart from each other and "
            "from the stations. Ask for fewer, or add candidates."
        )
    picked = data.isel(target=free[table.index])
    table = table.set_index(picked.get_index("target"))
    table["applicable"] = model.applicability(picked)["applicable"].to_numpy()
    return table.assign(**{name: picked[name].values for name in coordinates})


def _care(data: xr.Dataset, weights: str | None) -> np.ndarray:
    """How much each candidate's uncertainty counts."""
    if weights is None:
        return np.ones(data.sizes["target"])
    values = read_side(data, [weights])[weights]
    if values.dtype.kind != "f" or values.min() < 0 or not values.any():
        raise ValueError(f"The weights {weights!r} must be numbers of 0 or more, and not all 0.")
    return values


def _beside(located: np.ndarray, others: np.ndarray, near: float) -> np.ndarray:
    """Which sites are within `near` of any of some others. One with no position is not."""
    known, beside = np.isfinite(located).all(axis=1), np.zeros(len(located), bool)
    if len(others := others[np.isfinite(others).all(axis=1)]):
        beside[known] = KDTree(others).query(located[known])[0] <= near
    return beside


def _pick(
    effect: Effect, sites: Sites, numbers: np.ndarray, care: np.ndarray, n: int, near: float
) -> pd.DataFrame:
    """Take the site that removes most variance, condition on it, and go on. Indexed by number."""
    process, everywhere = effect.places.levels, np.arange(count := len(sites))
    level, variance = effect.places.level(sites, numbers)
    # The variance of a site's long-term mean, for each unit of its level's.
    means = effect.at_level(np.full(count, effect.usual), level, variance)
    units = effect.deviation(means, variance) ** 2 / variance.clip(1e-100)
    deviation, care = np.sqrt(variance), care * units / (care.sum() or 1)
    correlation = process.correlation(effect.places.points(sites, numbers))
    field = _Field(
        variance.copy(), lambda a, b: correlation(a, b) * np.outer(deviation[a], deviation[b])
    )
    # A new monitor's record is as long as a station's.
    noise = np.median(process.noise[process.points.sites < effect.places.measured.stations])

    # The candidates that stand for all are drawn in proportion to what they count for.
    draws = min(count, _ENTRIES // count)
    some, stands_for = everywhere, care
    if draws < count:
        drawn = np.searchsorted(care.cumsum(), (np.arange(draws) + 0.5) / draws * care.sum())
        some, times = np.unique(drawn.clip(max=count - 1), return_counts=True)
        stands_for = times * care.sum() / draws
    covariance, factors = field.covariance(everywhere, some), np.empty((count, 0))
    total, allowed = max(care @ variance, 1e-100), np.ones(count, bool)
    rows: dict[int, tuple[float, float, float]] = {}
    while allowed.any() and len(rows) < n:
        covariance[some, np.arange(len(some))] = 0
        gains = (care * variance**2 + covariance**2 @ stands_for) / (variance + noise + 1e-100)
        best = int(np.where(allowed, gains, -np.inf).argmax())
        column = field.covariance(everywhere, everywhere[[best]])[:, 0] - factors @ factors[best]
        column /= np.sqrt(variance[best] + noise + 1e-100)
        covariance -= np.outer(column, column[some])
        factors, removed = np.column_stack([factors, column]), np.minimum(column**2, variance)
        variance = variance - removed
        rows[best] = (
            care @ removed / total,
            np.sqrt(units[best] * removed[best]),
            np.sqrt(care @ variance),
        )
        allowed &= ~_beside(sites.located, sites.located[[best]], near) & (everywhere != best)
    return pd.DataFrame.from_dict(rows, "index", columns=["reduction", "uncertainty", "remaining"])


def _hourly(network: Network, places: np.ndarray, side: np.ndarray) -> _Field:
    """The covariance of one hour's readings, before any is seen."""
    assert network.kriging
    return _Field(
        np.full(len(places), network.kriging.covariance.variance),
        lambda a, b: network.covariance((places[a], side[a]), (places[b], side[b])),
    )


def _bordered(covariance: np.ndarray) -> np.ndarray:
    """Ordinary kriging's matrix, whose last row makes the weights sum to 1."""
    system = np.pad(covariance, (0, 1), constant_values=1)
    system[-1, -1] = 0
    return system


def redundancy(model: FittedModel, readings: xr.Dataset | None) -> pd.DataFrame:
    """The table of `StationEffect.redundancy`, for one output."""
    effect, labels = effect_of(model), _running(model, readings)
    if len(labels) < 2:
        raise ValueError(f"Only {labels[0]} has readings, so no station could stand in for it.")
    numbers, levels = pd.Index(model.targets).get_indexer(labels), effect.places.levels
    with one_blas_thread():
        # Tubes and campaigns help to estimate a station's level, but only a station stands in.
        others = np.flatnonzero(levels.points.sites >= len(model.targets))
        estimates, values, stand_in = _without_each(levels, numbers, others)
        estimate, mean = (
            effect.at_level(np.array(effect.usual), level[:, 0], np.zeros(1))
            for level in (estimates, values)
        )
        squares = (estimate - mean) ** 2
        if isinstance(effect, EffectFit) and effect.shapes.process:
            estimates, values, _ = _without_each(effect.shapes.process, numbers, others[:0])
            squares += ((estimates - values) ** 2).sum(axis=1) * (
                mean / effect.usual if effect.ratio else 1
            ) ** 2
        if (network := model.inputs.network) and network.kriging:
            rows, kriging = pd.Index(network.targets).get_indexer(labels), network.kriging
            hourly = _hourly(network, network.places[rows], kriging.side[rows])
            near, weights, left = _left_out(hourly, len(labels))
            stand_in = near[np.arange(len(near)), weights.argmax(axis=1)]
            squares += left * kriging.adjustment[rows, 1] ** 2
    columns = {"loss": np.sqrt(squares), "bias": estimate - mean, "stand_in": labels[stand_in]}
    return pd.DataFrame(columns, pd.Index(labels, name="target")).sort_values("loss", kind="stable")


def _without_each(
    process: Process, stations: np.ndarray, others: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each station's values as the rest would give them and as they are, and who counts most.

    `others` are further rows of the process that may help.
    """
    by_noise = np.argsort(process.noise + process.shared_errors.any(axis=1), kind="stable")
    sites, first = np.unique(process.points.sites[by_noise], return_index=True)
    rows = np.append(by_noise[first][np.searchsorted(sites, stations)], others)
    points, shared = process.points[rows], process.shared_errors[rows]
    mass = (process.weights * process.scales).sum(axis=1)
    draws = np.argsort(-mass, kind="stable")[:: max(len(mass) * len(rows) // 2000, 1)]
    covariance, mass = process.covariance[draws], mass[draws] / mass[draws].sum()

    def between(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.tensordot(mass, covariance(points[a], points[b]), 1) + shared[a] @ shared[b].T

    variance = mass @ covariance.diagonal(points) * (1 + 1e-8) + (shared**2).sum(axis=1)
    near, weights, _ = _left_out(_Field(variance + process.noise[rows], between), len(stations))
    values = process.values[rows]
    most = np.where(near < len(stations), weights, -np.inf).argmax(axis=1)
    stand_in = near[np.arange(len(near)), most].clip(max=len(stations) - 1)
    return np.einsum("sn,snq->sq", weights, values[near]), values[: len(stations)], stand_in


def _left_out(field: _Field, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Krige each of the first sites from those most like it: their numbers and weights, and the
    variance."""
    sites = np.arange(len(field.variance))
    size = min(len(sites) - 1, _NEIGHBOURS)
    near, weights, left = np.empty((count, size), int), np.empty((count, size)), np.empty(count)
    for strip in strips(count, 8 * len(sites)):
        stations = sites[:count][strip]
        for station, to_all in zip(stations, field.between(stations, sites), strict=True):
            to_all[station] = -np.inf
            others = near[station] = np.sort(np.argpartition(-to_all, size - 1)[:size])
            unit = field.variance[station]
            wanted = np.append(to_all[others] / unit, 1)
            solved = np.linalg.solve(_bordered(field.covariance(others, others) / unit), wanted)
            weights[station], left[station] = solved[:-1], unit * max(1 - solved @ wanted, 0)
    return near, weights, left

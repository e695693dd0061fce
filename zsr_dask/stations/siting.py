"""Where to put the next monitors, and what is lost by closing one.

A site's error that a monitor can remove has two independent parts: the station effect, which stays
from hour to hour, and with the network's readings each hour's kriging error. The fitted model has
the covariance of both between any sites, so nothing is trained here.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial import KDTree

from zsr_dask._checks import check_count
from zsr_dask.cluster.executor import one_blas_thread
from zsr_dask.data.network import Network
from zsr_dask.data.problem import as_grid, with_targets
from zsr_dask.data.sites import Sites, usual_coordinates
from zsr_dask.kernels.features import strips
from zsr_dask.stations.effect import EffectFit
from zsr_dask.training.fitted import FittedModel

# The most covariances between candidates to hold. Beyond it, some candidates stand for them all.
_ENTRIES, _MOST_CANDIDATES = 2**23, 100_000
# Candidates are kriged from at most this many stations, those nearest to any of them.
_MOST_STATIONS = 2000
# A closed station is estimated from this many others, which screen off the rest.
_NEIGHBOURS = 100
NO_EFFECT = (
    "Planning a network needs a model with a station effect. Fit AutoDSIL(), or DSIL without a "
    "side_scale, to a Problem that has stations at two places or more."
)


class _Field(NamedTuple):
    """One part of some sites' errors. `between` takes two arrays of the sites' numbers."""

    variance: np.ndarray
    between: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def covariance(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """As `between`, but with its own variance where a site meets itself."""
        values = np.empty((len(rows), len(columns)))
        for strip in strips(len(rows), len(columns)):
            own = rows[strip, None]
            values[strip] = np.where(
                own == columns, self.variance[own], self.between(own[:, 0], columns)
            )
        return values


def _effect_of(model: FittedModel) -> EffectFit:
    if effect := model.fit.find(EffectFit):
        return effect
    raise ValueError(NO_EFFECT)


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
    model: FittedModel, data: xr.Dataset, n: int, readings: xr.Dataset | None
) -> pd.DataFrame:
    """The table of `StationEffect.rank_sites`, for one output."""
    effect, n = _effect_of(model), check_count("n", n, least=1)
    if not isinstance(data, xr.Dataset) or "target" not in (data := with_targets(data)).dims:
        raise TypeError(
            "The candidates must be a Dataset with their side information over 'target'. For a "
            "table indexed by their names, pass table.rename_axis('target').to_xarray()."
        )
    if not 0 < (count := data.sizes["target"]) <= _MOST_CANDIDATES:
        raise ValueError(f"Give from 1 to {_MOST_CANDIDATES:,} candidates, not {count:,}.")
    running, sites = _running(model, readings), model.describe(data)
    free = _free(data, sites, np.isin(sites.labels, running) & (effect.known.find(sites) >= 0))
    if n > len(free):
        raise ValueError(
            f"n is {n}, but there are {len(free)} candidates that differ and are not stations "
            "already. Ask for fewer, or add candidates."
        )
    with one_blas_thread():
        fields = [_effect_left(effect, sites[free])]
        if network := model.inputs.network:
            at = sites.positions[free], network.side_of(data)[free]
            fields.append(_kriging_left(network, running, *at))
        table = _pick(fields, n)
    picked = data.isel(target=free[table.index])
    table = table.set_index(picked.get_index("target"))
    table["applicable"] = model.applicability(picked)["applicable"].to_numpy()
    return table.assign(**{name: picked[name].values for name in usual_coordinates(data)[0]})


def _free(data: xr.Dataset, sites: Sites, taken: np.ndarray) -> np.ndarray:
    """The candidates that are not `taken`, each place once, and by label so that no order rules."""
    order = np.lexsort([sites.labels, ~taken])
    where = np.column_stack([sites.positions, *(data[name] for name in usual_coordinates(data)[0])])
    if where.shape[1]:
        order = order[~pd.DataFrame(np.hstack([where, sites.side])[order]).duplicated().to_numpy()]
    return order[~taken[order]]


def _effect_left(effect: EffectFit, sites: Sites) -> _Field:
    """The station effect's posterior. The basis is whitened, so its coefficients' variances add."""
    points, process, known = effect.description(sites), effect.process, effect.known.find(sites)
    parts = (process.variance(points[strip]) for strip in strips(len(points), len(process.points)))
    new = np.concatenate([part @ effect.signal for part in parts]).clip(1e-100)
    # A site that has had readings, as in a campaign, has that much less to tell.
    variance = np.where(known >= 0, np.einsum("tii->t", effect.known.covariance)[known], new)
    scale = np.sqrt(variance.clip(0) / new)

    def between(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        values = process.covariance(points[rows], points[columns], effect.signal)
        return values * np.outer(scale[rows], scale[columns])

    return _Field(variance, between)


def _hourly(network: Network, places: np.ndarray, side: np.ndarray) -> _Field:
    """The covariance of one hour's readings, before any is seen."""
    assert network.kriging
    return _Field(
        np.full(len(places), network.kriging.covariance.variance),
        lambda a, b: network.covariance((places[a], side[a]), (places[b], side[b])),
    )


def _kriging_left(
    network: Network, running: np.ndarray, places: np.ndarray, side: np.ndarray
) -> _Field:
    """The errors of ordinary kriging from the running stations, at some sites."""
    assert network.kriging
    used = pd.Index(network.targets).get_indexer(running)
    away = KDTree(places).query(network.places[used])[0]
    used = used[np.argsort(away, kind="stable")[:_MOST_STATIONS]]
    both = np.vstack([places, network.places[used]]), np.vstack([side, network.kriging.side[used]])
    prior, stations = _hourly(network, *both), len(places) + np.arange(len(used))
    inverse = np.linalg.inv(_bordered(prior.covariance(stations, stations)))

    def to_stations(rows: np.ndarray) -> np.ndarray:
        return np.column_stack([prior.between(rows, stations), np.ones(len(rows))])

    def between(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        explained = np.linalg.multi_dot([to_stations(rows), inverse, to_stations(columns).T])
        return prior.between(rows, columns) - explained

    sites = np.arange(len(places))
    parts = (to_stations(sites[strip]) for strip in strips(len(sites), len(used)))
    explained = np.concatenate([((k @ inverse) * k).sum(axis=1) for k in parts])
    return _Field(prior.variance[sites] - explained, between)


def _bordered(covariance: np.ndarray) -> np.ndarray:
    """Ordinary kriging's matrix, whose last row makes the weights sum to 1."""
    system = np.pad(covariance, (0, 1), constant_values=1)
    system[-1, -1] = 0
    return system


def _pick(fields: Sequence[_Field], n: int) -> pd.DataFrame:
    """Take the site that removes most variance, condition on it, and go on. Indexed by number."""
    sites = np.arange(count := len(fields[0].variance))
    some = np.linspace(0, count - 1, min(count, _ENTRIES // count)).round().astype(int)
    stands_for = (count - 1) / (len(some) - np.isin(sites, some)).clip(1)
    variance = np.array([field.variance for field in fields]).clip(0)
    covariances = [field.covariance(sites, some) for field in fields]
    # Each field's covariance is its first one, less the product of these columns.
    factors = [np.empty((count, 0)) for _ in fields]
    total = max(variance.sum(), 1e-100)
    rows: dict[Any, Any] = {}
    for _ in range(n):
        gains = variance.sum(axis=0)
        for own, covariance in zip(variance, covariances, strict=True):
            covariance[some, np.arange(len(some))] = 0
            squares = np.einsum("ij,ij->i", covariance, covariance)
            gains += stands_for * squares / own.clip(1e-12 * total)
        gains[list(rows)] = -np.inf
        best, before = int(gains.argmax()), variance.copy()
        for number, (field, own) in enumerate(zip(fields, variance, strict=True)):
            earlier = factors[number]
            column = field.covariance(sites, sites[[best]])[:, 0] - earlier @ earlier[best]
            column /= np.sqrt(max(own[best], 1e-12 * total))
            covariances[number] -= np.outer(column, column[some])
            factors[number] = np.column_stack([earlier, column])
            own[:] = (own - column**2).clip(0)
        removed, left = (before - variance).sum(), variance.sum()
        rows[best] = removed / total, np.sqrt(before[:, best].sum()), np.sqrt(left / count)
    return pd.DataFrame.from_dict(rows, "index", columns=["reduction", "uncertainty", "remaining"])


def redundancy(model: FittedModel, readings: xr.Dataset | None) -> pd.DataFrame:
    """The table of `StationEffect.redundancy`, for one output."""
    effect, labels = _effect_of(model), _running(model, readings)
    if len(labels) < 2:
        raise ValueError(f"Only {labels[0]} has readings, so no station could stand in for it.")
    assert model.places is not None
    rows, places = effect.known.rows(labels.tolist()), pd.Series(model.places, model.targets)
    values, level = effect.known.mean[rows], np.arange(len(effect.signal)) == 0
    field = partial(_effect_prior, effect, rows, places[labels].to_numpy())
    with one_blas_thread():
        # The level is apart, since what explains it need not explain the response to the weather.
        near, weights, _ = _left_out(field(level))
        bias = (weights * values[near, 0]).sum(axis=1) - values[:, 0]
        others, theirs, _ = _left_out(field(~level))
        errors = (np.einsum("tn,tnc->tc", theirs, values[others]) - values)[:, 1:]
        squares = bias**2 + (errors**2).sum(axis=1)
        if (network := model.inputs.network) and network.kriging:
            own, kriging = pd.Index(network.targets).get_indexer(labels), network.kriging
            near, weights, left = _left_out(
                _hourly(network, network.places[own], kriging.side[own])
            )
            squares += left * kriging.adjustment[own, 1] ** 2
    stand_in = labels[near[np.arange(len(near)), weights.argmax(axis=1)]]
    columns = {"loss": np.sqrt(squares), "bias": bias, "stand_in": stand_in}
    return pd.DataFrame(columns, pd.Index(labels, name="target")).sort_values("loss", kind="stable")


def _effect_prior(
    effect: EffectFit, rows: np.ndarray, places: np.ndarray, counted: np.ndarray
) -> _Field:
    """The prior covariance of known sites' `counted` coefficients, averaged over the models."""
    process, points = effect.process, effect.description.points(effect.known.descriptions[rows])
    masses = [((one.weights * one.scale) @ counted, one.shares) for one in process._posteriors]
    each = zip(process.kernels, process.columns, masses, strict=True)
    terms = [(kernel, points[:, mask], mass @ shares) for kernel, mask, (mass, shares) in each]
    own = sum(mass @ (1 - shares) for mass, shares in masses) + 1e-100

    def between(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        described = sum(weight * kernel(at[a], at[b]) for kernel, at, weight in terms)
        return described + own * (places[a, None] == places[b])

    variance = own + sum(weight * kernel.diagonal(at) for kernel, at, weight in terms)
    noise = np.einsum("tii,i->t", effect.known.covariance[rows], counted.astype(float))
    return _Field(variance * (1 + 1e-9) + noise.clip(0), between)


def _left_out(field: _Field) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Krige each station from those most like it: their numbers and weights, and the variance."""
    stations = np.arange(len(field.variance))
    size = min(len(stations) - 1, _NEIGHBOURS)
    near, weights = np.empty((len(stations), size), int), np.empty((len(stations), size))
    left = np.empty(len(stations))
    for strip in strips(len(stations), len(stations)):
        for station, to_all in zip(
            stations[strip], field.between(stations[strip], stations), strict=True
        ):
            to_all[station] = -np.inf
            own = near[station] = np.sort(np.argpartition(-to_all, size - 1)[:size])
            unit = field.variance[station]
            wanted = np.append(to_all[own] / unit, 1)
            solved = np.linalg.solve(_bordered(field.covariance(own, own) / unit), wanted)
            weights[station], left[station] = solved[:-1], unit * max(1 - solved @ wanted, 0)
    return near, weights, left

"""Zones' means, the people above a limit, and the area that each station represents."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from zsr_dask._checks import check_number, warn
from zsr_dask.data.law import find_pollutant, stated_units
from zsr_dask.data.periods import YEAR_COVERAGE, Periods, Thresholds, limits_of
from zsr_dask.data.problem import as_grid
from zsr_dask.data.sites import EARTH_RADIUS_KM, find_variable, read_side
from zsr_dask.stations.drawing import (
    Draws,
    check_memory,
    each_tile,
    whole_periods,
    with_current_effect,
)
from zsr_dask.stations.effect import effect_of
from zsr_dask.stations.lattice import PeriodMeans
from zsr_dask.training.fitted import site_coordinates
from zsr_dask.training.supplying import readings_in
from zsr_dask.training.tiles import Tiles

OVERALL = "overall"
# The draws behind an interval. Chance then moves a 90% bound by about 6% of the half-width.
DRAWS = 500
# The least half-width of a station's band, in the law's units. docs/exposure.md has the source.
_LEAST_TOLERANCE = {"NO2": 2.0, "PM10": 2.0, "O3": 2.0, "SO2": 2.0, "PM2.5": 1.0}
_LEAST_TOLERANCE |= {"CO": 0.025, "benzene": 0.34, "benzo[a]pyrene": 0.1}
# Beyond this many pairs of a station and a cell, which represents which is left lazy.
_MOST_PAIRS = 2**26
_NO_YEAR = (
    f"No site has an annual mean, which needs weather for {YEAR_COVERAGE:.0%} of a calendar year. "
    "Give a whole year of weather."
)


def _areas(sites: xr.Dataset) -> np.ndarray:
    """Each cell's area in km², or 1 for each of some sites that are not the cells of a grid."""
    from zsr_dask.io.cells import Cells
    from zsr_dask.io.gis import WGS84, read_crs

    if (cells := Cells.named(sites)) is None:
        return np.ones(sites.sizes["target"])
    if cells.crs == WGS84:
        km = EARTH_RADIUS_KM * np.pi / 180
        return cells.width * cells.height * km**2 * np.cos(np.radians(cells.centres[1][cells.rows]))
    km = read_crs(cells.crs).axis_info[0].unit_conversion_factor / 1000
    return np.full(len(cells.rows), cells.width * cells.height * km**2)


def _weights(sites: xr.Dataset, name: str | None) -> np.ndarray:
    if name is None:
        return _areas(sites)
    values = read_side(sites, [name])[name]
    if values.dtype.kind != "f" or values.min() < 0 or not values.any():
        raise ValueError(f"The weights {name!r} must be numbers of 0 or more, and not all 0.")
    return values


def _zone_of_each(sites: xr.Dataset, name: str | None) -> np.ndarray:
    if name is None:
        return np.full(sites.sizes["target"], None)
    if (variable := find_variable(sites, name)).dims != ("target",):
        raise ValueError(f"A site lies in one zone, but {name!r} is over {variable.dims}.")
    return variable.values


def _zones(zones: np.ndarray) -> tuple[np.ndarray, list[Any]]:
    """Each zone by number, and the zones' names. None has the next number."""
    numbers, names = pd.factorize(zones)
    if any(isinstance(one, str) for one in names):
        # "Camden " and "camden" are one zone, which keeps its first spelling.
        spelt = pd.Series(names).astype(str).str.strip()
        names = spelt.groupby(spelt.str.casefold()).transform("first").where(spelt != "")
    order, names = pd.factorize(names, sort=True)
    numbers = np.append(order, -1)[numbers]
    if OVERALL in (names := names.tolist()):
        raise ValueError(f"The last row is named {OVERALL!r}, so rename that zone.")
    return np.where(numbers < 0, len(names), numbers), names


def _weights_by_zone(
    sites: xr.Dataset, weights: str | pd.Series | None, zones: str | None
) -> tuple[csr_array, list[Any]]:
    """The weights over (site, zone), and the zones' names.

    A last row has the weights of places that are not among the sites, and a last column those in
    no zone.
    """
    count = sites.sizes["target"]
    if isinstance(weights, pd.Series):
        if zones is not None or weights.index.nlevels != 2 or not (weights >= 0).all():
            raise ValueError(
                "A Series of weights has numbers of 0 or more, by site and zone, as "
                "count_in_cells gives with zones=. It takes no other zones."
            )
        labels, of_each = (weights.index.get_level_values(level) for level in (0, 1))
        site = sites.get_index("target").astype(str).get_indexer(labels.astype(str)) % (count + 1)
        amounts, (zone, names) = weights.to_numpy(float), _zones(of_each.to_numpy())
    else:
        site, amounts = np.arange(count), _weights(sites, weights)
        zone, names = _zones(_zone_of_each(sites, zones))
    by_zone = csr_array((amounts, (site, zone)), (count + 1, len(names) + 1))
    by_zone.eliminate_zeros()
    return by_zone, names


def _hashes(labels: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(labels.astype(object), categorize=False)


class _Sums(NamedTuple):
    """A tile's weighted sums.

    Attributes
    ----------
    zones : the numbers of the zones that it touches
    expected, drawn : over (zone, year, sum), and that with a last axis of draws. The first sum is
        of the values, and the others are of the weight above each threshold
    valued : over (site, year), which sites have an annual mean
    """

    zones: np.ndarray
    expected: np.ndarray
    drawn: np.ndarray
    valued: np.ndarray


@dataclass(frozen=True)
class _Summing:
    """Reduces a tile to its `_Sums`. It finds its sites among all by the hashes of their names."""

    draws: Draws
    thresholds: np.ndarray
    hashes: np.ndarray
    weights: csr_array

    def __call__(self, means: PeriodMeans) -> _Sums:
        numbers = self.hashes.searchsorted(_hashes(means.sites.labels))
        weights, valued = self.weights[numbers], ~np.isnan(means.mean)
        zones = np.unique(weights.indices)
        weights = weights[:, zones]
        years = valued.shape[1]
        expected = np.zeros((len(zones), years, 1 + len(self.thresholds)))
        drawn = np.zeros((*expected.shape, len(self.draws.network)))
        wanted = np.flatnonzero((np.diff(weights.indptr) > 0) & valued.any(axis=1))
        for rows, distribution, values in self.draws.at(means, wanted):
            adding = weights[rows].T
            each = np.column_stack([distribution.mean, distribution.exceedance(self.thresholds)])
            expected += (adding @ np.nan_to_num(each).reshape(len(rows), -1)).reshape(
                expected.shape
            )
            for year in range(years):
                counted = adding[:, valued[rows, year]]
                annual = values[valued[rows, year], year]
                drawn[:, year, 0] += counted @ annual
                for number, threshold in enumerate(self.thresholds, 1):
                    drawn[:, year, number] += counted @ (annual > threshold)
        return _Sums(zones, expected, drawn, valued)


def thresholds_by_output(outputs: list[str], given: Thresholds) -> dict[str, np.ndarray | None]:
    """The thresholds of the outputs that have any, with no dimension if each has one number."""
    if given is None:
        return dict.fromkeys(outputs)
    limits = limits_of(outputs, given, "year")
    if not limits or not all(limits.values()):
        raise ValueError("The list of thresholds is empty. Give one, or leave it out.")
    each = given.values() if isinstance(given, Mapping) else [given]
    shape = () if all(isinstance(one, Real) for one in each) else (-1,)
    return {y: np.reshape([one.threshold for one in limits[y]], shape) for y in limits}


def exposure(
    tiles: Tiles,
    weights: str | pd.Series | None,
    zones: str | None,
    thresholds: np.ndarray | None,
    level: float,
    seed: int,
) -> pd.DataFrame:
    """What `StationEffect.exposure` returns for one output."""
    tiles = with_current_effect(tiles)
    if not (labels := tiles.data.get_index("target").astype(str)).is_unique:
        raise ValueError("Two sites have the same name. Give each its own.")
    by_zone, names = _weights_by_zone(tiles.data, weights, zones)
    years, limits = _years(tiles), np.ravel([] if thresholds is None else thresholds)
    shape = len(names) + 1, len(years), 1 + len(limits)
    check_memory(DRAWS * int(np.prod(shape)), f"{len(names):,} zones", "Ask for fewer at a time.")
    order = np.argsort(hashes := _hashes(labels.to_numpy()))
    draws = Draws.of(effect_of(tiles.model), years, DRAWS, seed, in_time=False)
    summing = _Summing(draws, limits, hashes[order], by_zone[order])

    expected, drawn = np.zeros(shape), np.zeros((*shape, DRAWS))
    weight = by_zone.sum(axis=1)
    valued, applicable = np.zeros((len(weight), len(years)), bool), np.zeros(len(weight), bool)
    for piece in each_tile(tiles, "year", summing):
        sums = piece.result
        expected[sums.zones] += sums.expected
        drawn[sums.zones] += sums.drawn
        valued[piece.numbers], applicable[piece.numbers] = sums.valued, piece.applicable
    if not (whole := valued.any(axis=0)).any():
        raise ValueError(_NO_YEAR)
    if lost := weight @ ~valued[:, whole].all(axis=1):
        warn(
            f"Sites with a weight of {lost:,.6g}, of {weight.sum():,.9g} in all, have no annual "
            "mean. They count as unjudged, and in no other figure."
        )
    judged = valued & applicable[:, None]
    counted, unjudged = (by_zone.T @ marks.astype(float) for marks in (valued, ~judged))
    # The last row has held the sites that are in no zone, and now takes all the others too.
    for totals in expected, drawn, counted, unjudged:
        totals[-1] = totals.sum(axis=0)

    ends = np.quantile(drawn, [(1 - level) / 2, (1 + level) / 2], axis=3)
    # The mean of a skewed distribution can lie outside its narrower intervals.
    figures = np.array([expected, np.minimum(ends[0], expected), np.maximum(ends[1], expected)])
    figures[..., 0] /= np.where(counted > 0, counted, np.nan)
    index, tables = pd.Index([*names, OVERALL], name=zones or "zone"), {}
    for year in np.flatnonzero(whole).tolist():
        means = pd.DataFrame(figures[:, :, year, 0].T, index, ["prediction", "lower", "upper"])
        by_limit = {}
        for number, limit in enumerate(limits.tolist(), 1):
            above, lower, upper = figures[:, :, year, number]
            by_limit[limit] = means.assign(above=above, above_lower=lower, above_upper=upper)
        parts = {
            key: part.assign(unjudged=unjudged[:, year])
            for key, part in (by_limit or {0: means}).items()
        }
        several = thresholds is not None and thresholds.ndim
        table = pd.concat(parts, names=["threshold"]) if several else parts.popitem()[1]
        tables[_year_number(years, year)] = table
    table = pd.concat(tables, names=["year"]) if len(tables) > 1 else table
    inputs = tiles.model.inputs
    table.attrs = {"level": level, "units": inputs.units.get(str(inputs.y), "")}
    table.attrs["years"] = [year for year in tables if year is not None]
    return table


def _years(tiles: Tiles) -> Periods:
    """The calendar years of the sites' weather. Times that hold no whole one are refused."""
    years = tiles.sample.periods("year")
    if not whole_periods(years):
        raise ValueError(_NO_YEAR)
    return years


def _year_number(years: Periods, position: int) -> int | None:
    return None if years.are_times else pd.Timestamp(years.dates[position]).year


def _means_and_responses(means: PeriodMeans) -> np.ndarray:
    return np.stack([means.mean, means.response], axis=1)


def representativeness(
    tiles: Tiles, weights: str | None, tolerance: float, least: float | None
) -> xr.Dataset:
    """What `StationEffect.representativeness` returns."""
    stores = tiles.readings, tiles.weather
    readings = next((s for s in stores if readings_in(s, [tiles.model.inputs.y])), None)
    if tiles.model.inputs.network is None:
        tiles = replace(tiles, readings=None)
    tiles = with_current_effect(tiles)
    check_number("tolerance", tolerance, zero=True)
    check_number("least", least := _least_tolerance(tiles) if least is None else least, zero=True)
    weights = weights or ("people" if "people" in tiles.data.variables else None)
    amounts = {"area": _areas(tiles.data)}
    if weights:
        amounts["people"] = _weights(tiles.data, weights)

    years = _years(tiles)
    values, applicable = np.full((len(tiles), 2, len(years)), np.nan), np.zeros(len(tiles), bool)
    for piece in each_tile(tiles, "year", _means_and_responses):
        values[piece.numbers], applicable[piece.numbers] = piece.result, piece.applicable
    if np.isnan(values[:, 0]).all():
        raise ValueError(_NO_YEAR)
    year = np.flatnonzero(~np.isnan(values[:, 0]).all(axis=0))[-1]
    annual, response = values[..., year].T
    means = _modelled_means(tiles, response)
    if readings is not None and not years.are_times:
        means = _measured_means(means, readings, tiles, years.dates[year])

    half = np.maximum(tolerance * means.abs(), least)
    lower, upper, order = (means - half).to_numpy(), (means + half).to_numpy(), np.argsort(annual)
    first, stop = annual[order].searchsorted(lower), annual[order].searchsorted(upper, "right")
    opened, closed = (np.bincount(ends, minlength=len(tiles) + 1) for ends in (first, stop))
    unrepresented = np.empty(len(tiles), bool)
    unrepresented[order] = (opened - closed).cumsum()[:-1] == 0

    bands = {"mean": means.to_numpy(), "lower": lower, "upper": upper}
    result = xr.Dataset(
        {name: ("station", column) for name, column in bands.items()},
        {"station": means.index.to_numpy(), **site_coordinates(tiles.data, applicable)},
        {"tolerance": tolerance, "least": least},
    )
    for name, amount in amounts.items():
        running = np.append(0, amount[order].cumsum())
        result[name] = "station", running[stop] - running[first]
        result[f"unrepresented_{name}"] = amount @ unrepresented
    result["prediction"], result["unrepresented"] = ("target", annual), ("target", unrepresented)
    cells = result["prediction"].variable
    if len(means) * len(tiles) > _MOST_PAIRS:
        cells = cells.chunk(max(_MOST_PAIRS // len(means), 1))
    result["represents"] = (result["lower"].variable <= cells) & (result["upper"].variable >= cells)
    return result if years.are_times else result.assign_attrs(year=_year_number(years, year))


def _least_tolerance(tiles: Tiles) -> float:
    """The draft's least tolerance in the output's units, or 0 for an output that it lacks."""
    name = str(tiles.model.inputs.y)
    if (pollutant := find_pollutant(name)) is None or pollutant.name not in _LEAST_TOLERANCE:
        return 0.0
    units = stated_units(name, tiles.model.inputs.units.get(name))
    if pollutant.needs_units and not units:
        raise ValueError(
            f"The model does not know the units of {name}. Give least=, the narrowest tolerance "
            f"in those units: the draft has {_LEAST_TOLERANCE[pollutant.name]:g} {pollutant.units}."
        )
    return _LEAST_TOLERANCE[pollutant.name] / pollutant.factor(units)


def _modelled_means(tiles: Tiles, response: np.ndarray) -> pd.Series:
    """Each station's annual mean, from its own level and the nearest cell's shared response."""
    effect, cells = effect_of(tiles.model), np.flatnonzero(~np.isnan(response))
    numbers = np.arange(effect.places.measured.stations)
    stations, beside = effect.places.measured.sites[numbers], response[cells].mean()
    if np.isfinite(stations.located).all() and tiles.located.any():
        tree = KDTree(tiles.located[cells], balanced_tree=False)
        beside = response[cells[tree.query(stations.located)[1]]]
    means = effect.at_level(beside, *effect.places.level(stations, numbers))
    return pd.Series(effect.floored(means), stations.labels.astype(object))


def _measured_means(
    modelled: pd.Series, readings: xr.Dataset, tiles: Tiles, start: np.datetime64
) -> pd.Series:
    """The means that the stations measured in the year, where they have its data capture.

    A station whose record has no reading in that year was closed, and is left out.
    """
    series = as_grid(readings)[str(tiles.model.inputs.y)].transpose("target", "time")
    series = series.assign_coords(target=series.get_index("target").astype(str))
    series = series.isel(target=series.get_index("target").isin(modelled.index))
    years = Periods("year", series.get_index("time"), tiles.sample.timezone)
    if start not in years.dates:
        return modelled
    series = series.isel(time=years.dates[years.codes] == start)
    year, values = Periods("year", series.get_index("time"), years.timezone), series.values
    measured = pd.Series(year.means(values.astype(float))[:, 0], series.get_index("target"))
    closed = measured.index[np.isnan(values).all(axis=1)]
    return measured.reindex(modelled.index).fillna(modelled).drop(closed)

"""Annual means, campaigns and gaps on real networks, with the network's readings."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.linear_model import RidgeCV

import zsr_dask as zsr
from benchmarks.common import Figures
from benchmarks.networks import Network, beijing, on_real_data, taiwan
from zsr_dask.data.periods import Periods

_FOLDS = 6


def _each_case(folder: Path, measure: Callable[[Network, str], Figures]) -> Figures:
    island, city = taiwan(), beijing(folder)
    cases = {"Taiwan NO2": (island, "NO2"), "Taiwan PM2.5": (island, "PM25")}
    cases["Beijing NO2"] = city, "NO2"
    table = pd.DataFrame({name: measure(*case) for name, case in cases.items()})
    return {"table": table.round(3).to_string().splitlines()}


def _held_out(network: Network, y: str) -> Iterator[tuple[Any, xr.Dataset, xr.Dataset]]:
    """For each fold of stations: the model, its training stations, and the others."""
    folds = np.arange(network.data.sizes["target"]) % _FOLDS
    for fold in range(_FOLDS):
        problem = network.problem(y, zsr.NetworkReadings(), stations=folds != fold)
        model = zsr.AutoDSIL().fit(problem, progress=False)
        yield model, problem.data, network.data.isel(target=folds == fold)


def _means(data: xr.Dataset, y: str, period: str = "year") -> np.ndarray:
    periods = Periods(period, data.get_index("time"), data.attrs.get("timezone"))
    return periods.values(data[y].transpose("target", "time").to_numpy())


def _annual(model: Any, sites: xr.Dataset, y: str, stations: xr.Dataset) -> dict[str, np.ndarray]:
    found = model.predict_interval(sites.drop_vars(y), period="year", readings=stations)
    return {str(name): own.to_numpy() for name, own in found.items()} | {"true": _means(sites, y)}


def _stacked(parts: list[dict[str, np.ndarray]]) -> pd.DataFrame:
    return pd.concat(pd.DataFrame({k: v.ravel() for k, v in own.items()}) for own in parts).dropna()


def _rmse(table: pd.DataFrame, column: str = "prediction") -> float:
    return float(np.sqrt(np.mean((table[column] - table["true"]) ** 2)))


def _covered(table: pd.DataFrame) -> float:
    return 100 * float(table["true"].between(table["lower"], table["upper"]).mean())


def _annual_means(network: Network, y: str) -> Figures:
    median, parts = np.nanmedian(_means(network.data, y)), []
    for model, stations, sites in _held_out(network, y):
        known = pd.DataFrame(_means(stations, y))
        kinds = known.groupby(stations["setting"].to_numpy()).mean()
        rival = kinds.reindex(sites["setting"].to_numpy()).fillna(known.mean()).to_numpy()
        chance = model.exceedance(sites.drop_vars(y), median, "year", readings=stations).to_numpy()
        parts.append(_annual(model, sites, y, stations) | {"rival": rival, "chance": chance})
    table = _stacked(parts)
    above = table["true"] > median
    return {
        "station-years": len(table),
        "RMSE": _rmse(table),
        "RMSE of the same kind's mean": _rmse(table, "rival"),
        "covered": _covered(table),
        "width": (table["upper"] - table["lower"]).mean(),
        "Brier score": np.mean((table["chance"] - above) ** 2),
        "Brier score of the base rate": above.var(ddof=0),
    }


def _campaigns(network: Network, y: str) -> Figures:
    rng, time = np.random.default_rng(0), network.data.get_index("time")
    years = Periods("year", time, network.data.attrs.get("timezone"))
    first, second = np.flatnonzero(np.bincount(years.codes) > 8000)[:2]
    hours = np.flatnonzero(years.codes == first)
    edges = pd.date_range(time[hours[0]], time[hours[-1]], 13).round("h")
    parts: dict[str, list[dict[str, np.ndarray]]] = {}
    tube_errors = np.random.default_rng(1)

    def add(name: str, found: dict[str, np.ndarray], year: int = first) -> None:
        parts.setdefault(name, []).append({key: own[:, year] for key, own in found.items()})

    for model, stations, sites in _held_out(network, y):
        add("none", _annual(model, sites, y, stations))
        usual = stations[y].mean("target")
        for start in rng.choice(hours[:-336], 6):
            during = xr.DataArray((time >= time[start]) & (time < time[start + 336]), dims="time")
            seen = sites[y].where(during)
            updated = model.update(sites.assign({y: seen}), readings=stations)
            ratio = seen.mean("time") / usual.where(seen.notnull()).mean("time")
            scaled = ratio.to_numpy()[:, None] * np.nanmean(_means(stations, y), axis=0)
            add("two weeks", _annual(updated, sites, y, stations) | {"scaled": scaled})
        tubes = pd.concat(
            sites[y]
            .sel(time=slice(start, end))
            .mean("time")
            .to_dataframe()
            .assign(start=start, end=end)
            for start, end in pairwise(edges)
        )
        found = _annual(model.update(sites, tubes, readings=stations), sites, y, stations)
        add("twelve months", found)
        add("twelve months, the year after", found, second)
        tubes[y] *= tube_errors.normal(1, 0.1, len(tubes))
        updated = model.update(sites, tubes, readings=stations)
        add("twelve months, each 10% off", _annual(updated, sites, y, stations))
    figures = {}
    for name, table in ((name, _stacked(own)) for name, own in parts.items()):
        figures |= {f"{name}: RMSE": _rmse(table), f"{name}: covered": _covered(table)}
        if "scaled" in table:
            figures[f"{name}: RMSE when scaled by the network"] = _rmse(table, "scaled")
    return figures


def _gaps(network: Network, y: str) -> Figures:
    rng, data = np.random.default_rng(0), network.data.isel(time=slice(2 * 8760))
    true = data[y].transpose("target", "time").to_numpy()
    long, short = np.zeros((2, *true.shape), bool)
    for station in range(len(true)):
        for mask, length, count in (long, 21 * 24, 1), (short, 3, 60):
            for start in rng.integers(true.shape[1] - length, size=count):
                mask[station, start : start + length] = True
    left = np.where(long | short, np.nan, true)
    data = data.assign({y: data[y].transpose("target", "time").copy(data=left)})
    problem = replace(network, data=data).problem(y, zsr.NetworkReadings())
    found = zsr.AutoDSIL().fit(problem, progress=False).fill(data)
    table = pd.DataFrame(left.T)
    others = table.T.fillna(table.mean(axis=1)).T.fillna(table.mean()).to_numpy()
    ridge = np.empty(true.shape)
    for station, seen in enumerate(~np.isnan(left)):
        x = np.delete(others, station, axis=1)
        ridge[station] = RidgeCV(np.logspace(0, 6, 7)).fit(x[seen], left[station, seen]).predict(x)
    columns = {name: found[name].to_numpy() for name in ("prediction", "lower", "upper")}
    columns |= {"true": true, "ridge": ridge, "line": table.interpolate().to_numpy().T}
    weeks, hours = (
        _stacked([{k: v[own] for k, v in columns.items()}]) for own in (long, short & ~long)
    )
    return {
        "three weeks: RMSE": _rmse(weeks),
        "three weeks: RMSE of ridge regression": _rmse(weeks, "ridge"),
        "three weeks: covered": _covered(weeks),
        "three hours: RMSE": _rmse(hours),
        "three hours: RMSE of a straight line": _rmse(hours, "line"),
        "three hours: covered": _covered(hours),
    }


@on_real_data
def annual_means(folder: Path) -> Figures:
    """Held-out stations' annual means, their 90% intervals, and chances of passing the median."""
    return _each_case(folder, _annual_means)


@on_real_data
def campaigns(folder: Path) -> Figures:
    """The first whole year's mean, after two weeks' readings or twelve monthly means."""
    return _each_case(folder, _campaigns)


@on_real_data
def gaps(folder: Path) -> Figures:
    """Filling one outage of three weeks, and sixty of three hours, at every station."""
    return _each_case(folder, _gaps)

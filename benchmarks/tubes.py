"""What tubes and short campaigns teach a model of a real network, and what that costs."""

import time
import tracemalloc
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import zsr_dask as zsr
from benchmarks.common import Figures
from benchmarks.networks import load, on_real_data, taiwan
from benchmarks.places import annual, covered, london_problem, london_stations, rmse


def _monthly(sites: xr.Dataset) -> pd.DataFrame:
    """Each site's mean NO2 in each month that has three quarters of its hours."""
    months, hours = sites["NO2"].resample(time="MS"), sites["time"].resample(time="MS").count()
    table = months.mean().where(months.count() > 0.75 * hours).to_series().dropna().reset_index()
    start = table.pop("time").dt.tz_localize("UTC")
    return table.assign(start=start, end=start + pd.offsets.MonthBegin())


def _taiwan(year: str) -> tuple[xr.Dataset, Any]:
    network = taiwan()
    features = [*network.weather, zsr.Calendar(), zsr.NetworkReadings()]
    data = network.data.sel(time=slice(f"{int(year) - 1}-12-31T16", f"{year}-12-31T15"))
    data = data.isel(target=data["NO2"].notnull().mean("time").to_numpy() > 0.85)
    return data, lambda stations: zsr.Problem(stations, "NO2", features, network.side)


def _with_biased_tubes(data: xr.Dataset, problem: Any, tubed: int) -> Figures:
    parts: dict[str, list[pd.DataFrame]] = {"without": [], "neither": [], "tubes": []}
    for seed in range(6):
        rng = np.random.default_rng(seed)
        order = rng.permutation(data.sizes["target"])
        stations, sites, others = (data.isel(target=n) for n in np.split(order, [10, 10 + tubed]))
        hung = data.isel(target=order[7 : 10 + tubed])
        means = _monthly(hung)
        means["NO2"] *= 1.2 * rng.normal(1, 0.07, len(means))
        model = zsr.AutoDSIL().fit(problem(stations), progress=False)
        updated = model.update(hung.drop_vars("NO2"), means, readings=stations)
        parts["without"].append(annual(model, others, readings=stations))
        parts["neither"].append(annual(updated, others, readings=stations))
        parts["tubes"].append(annual(updated, sites, readings=stations))
    without, neither, tubes = map(pd.concat, parts.values())
    biases = [part["prediction"].mean() / part["true"].mean() - 1 for part in parts["tubes"]]
    return {
        "RMSE at sites with neither": np.mean([rmse(part) for part in parts["neither"]]),
        "the same without the tubes": np.mean([rmse(part) for part in parts["without"]]),
        "covered there": covered(neither),
        "covered there without the tubes": covered(without),
        "RMSE at the tubes": rmse(tubes),
        "mean bias there, in per cent": 100 * np.mean(biases),
        "greatest bias": 100 * np.abs(biases).max(),
        "covered at the tubes": covered(tubes),
    }


@on_real_data
def taiwan_tubes(folder: Path) -> Figures:
    """Ten monitors, and tubes at three of them and 40 other sites, 20% high with 7% of noise."""
    return _with_biased_tubes(*_taiwan("2019"), tubed=40)


@on_real_data
def taiwan_tubes_all(folder: Path) -> Figures:
    """As taiwan_tubes with no weather, so that the stations that have no mast take part too."""
    data = load("taiwan").sortby("target").sel(time=slice("2018-12-31T16", "2019-12-31T15"))
    data = data.isel(target=data["NO2"].notnull().mean("time").to_numpy() > 0.85)
    inputs = [zsr.Calendar(), zsr.NetworkReadings()], ["lon", "lat", "setting"]
    return _with_biased_tubes(data, lambda stations: zsr.Problem(stations, "NO2", *inputs), 40)


@on_real_data
def london_tubes(folder: Path) -> Figures:
    """As taiwan_tubes, with tubes at 32 other sites."""
    return _with_biased_tubes(london_stations("2023"), london_problem, tubed=32)


@on_real_data
def seasons(folder: Path) -> Figures:
    """Taiwan's annual NO2 after four weeks' readings, at every fourth station in turn."""
    (data, problem), parts = _taiwan("2018"), {}
    folds = np.arange(data.sizes["target"]) % 4
    for fold in range(4):
        stations, sites = data.isel(target=folds != fold), data.isel(target=folds == fold)
        model = zsr.AutoDSIL().fit(problem(stations), progress=False)
        for month in "01", "04", "07", "10":
            weeks = sites.sel(time=slice(f"2018-{month}-03", f"2018-{month}-30"))
            found = annual(model.update(weeks, readings=stations), sites, readings=stations)
            parts.setdefault(month, []).append(found)
    tables = {month: pd.concat(found) for month, found in parts.items()}
    return {
        f"month {m}": f"RMSE {rmse(t):.2f}, covered {covered(t):.0f}%" for m, t in tables.items()
    }


@on_real_data
def against_a_refit(folder: Path) -> Figures:
    """How far `update` with 30 sites' exact monthly means is from a fit to those sites too."""
    (data, problem), figures = _taiwan("2019"), {}
    for label in "with the network's readings", "from weather alone":
        shares = []
        for seed in range(2):
            order = np.random.default_rng(seed).permutation(data.sizes["target"])
            stations, sites, others = (data.isel(target=n) for n in np.split(order, [15, 45]))
            both = data.isel(target=order[:45])
            problems = [problem(part) for part in (stations, both)]
            readings = [{"readings": part} for part in (stations, both)]
            if label == "from weather alone":
                features = [*taiwan().weather, zsr.Calendar()]
                problems = [zsr.Problem(p.data, "NO2", features, taiwan().side) for p in problems]
                readings = [{}, {}]
            model, refit = (zsr.AutoDSIL().fit(one, progress=False) for one in problems)
            updated = model.update(sites.drop_vars("NO2"), _monthly(sites), **readings[0])
            ours, theirs = (
                annual(updated, others, **readings[0]),
                annual(refit, others, **readings[1]),
            )
            apart = (ours["prediction"] - theirs["prediction"]).abs()
            shares.append((2 * apart / (theirs["upper"] - theirs["lower"])).mean())
        figures[f"{label}: the mean difference over the half-width"] = np.mean(shares)
    return figures


def many_means(folder: Path) -> Figures:
    """The time and memory of `update`, for ever more days at one site and ever more tubes."""
    figures = {}

    def measure(label: str, model: Any, sites: xr.Dataset, means: pd.DataFrame) -> None:
        start = time.process_time()
        model.update(sites, means)
        seconds = time.process_time() - start
        tracemalloc.start()
        model.update(sites, means)
        figures[label] = f"{seconds:.2f} s, {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB"
        tracemalloc.stop()

    data = zsr.synthetic_network(n_targets=11, days=1100)
    side = ["traffic", "lon", "lat"]
    problem = zsr.Problem(data.isel(target=slice(10)), "NO2", ["wind_speed", zsr.Calendar()], side)
    model = zsr.DSIL(loss="squared").fit(problem, progress=False)
    for days in 110, 110, 1100:
        site = data.isel(target=[10], time=slice(24 * days))
        means = site["NO2"].resample(time="1D").mean().to_series().dropna().reset_index()
        start = means.pop("time").dt.tz_localize("UTC")
        measure(
            f"{days} daily means",
            model,
            site,
            means.assign(start=start, end=start + pd.Timedelta("1D")),
        )
    tubes = zsr.synthetic_network(n_targets=2000, days=365)[["NO2", "wind_speed", *side]]
    tubes = tubes.assign_coords(target=[f"tube {number}" for number in range(2000)])
    for count in 200, 2000:
        sites = tubes.isel(target=slice(count))
        measure(f"{count} tubes of twelve months", model, sites, _monthly(sites))
    return figures

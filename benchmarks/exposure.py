"""Whether the intervals of zones and the chances of a breach hold, and what exposure costs."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial.distance import cdist

import zsr_dask as zsr
from benchmarks.common import Figures, clocks, cluster, worker_megabytes
from benchmarks.layers import LONDON, city_layers
from benchmarks.networks import DATA, on_real_data
from benchmarks.places import london_problem, london_stations
from zsr_dask.data.sites import in_km


def _inside(table: pd.DataFrame, true: pd.Series, prefix: str = "") -> pd.Series:
    return true.between(*(table[prefix + end][true.index] for end in ("lower", "upper")))


@on_real_data
def ghent_fifths(folder: Path) -> Figures:
    """Train on a fifth of Ghent's tubes, and take the others as the people, in squares of 2 km."""
    table = pd.read_csv(DATA / "tables" / "ghent.csv")
    side = [name for name in table if name not in ("NO2", "site", "fold")]
    km = 111.2 * np.array([table["lon"] * np.cos(np.radians(table["lat"].mean())), table["lat"]])
    table["square"] = [f"{east:.0f} {north:.0f}" for east, north in (km // 2).T]
    fifth = np.random.default_rng(0).permutation(len(table)) % 5
    covered, counts = [], []
    for number in range(5):
        known, people = table[fifth == number], table[fifth != number]
        model = zsr.AutoDSIL().fit(zsr.Problem(known, "NO2", side=side), progress=False)
        zones = model.exposure(people.drop(columns="NO2"), zones="square", threshold=30)
        squares = people.groupby("square")["NO2"]
        covered.append(_inside(zones, squares.mean()[squares.size() >= 5]))
        overall = zones.loc["overall", ["above_lower", "above", "above_upper"]].round()
        counts.append({**overall, "true": (people["NO2"] > 30).sum()})
    above = pd.DataFrame(counts)
    return {
        "squares": sum(map(len, covered)),
        "means covered": 100 * pd.concat(covered).mean(),
        "counts above 30 inside their interval": int(_inside(above, above["true"], "above_").sum()),
        "table": above.to_string().splitlines(),
    }


def _drawn_town(count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Sites in nine zones, whose levels are a Gaussian process with the model's kinds of term."""
    traffic, green, east, north = rng.uniform(size=(4, count))
    sites = pd.DataFrame(
        {"traffic": traffic, "green": green, "lon": east / 4, "lat": 50 + north / 6}
    )
    described = ((sites - sites.mean()) / sites.std())[["traffic", "green"]].to_numpy() / np.sqrt(2)
    km = cdist(*[in_km(sites[["lon", "lat"]].to_numpy(), True)] * 2)
    apart = np.sqrt(3) * cdist(described, described) / 2
    terms = [described @ described.T, (1 + apart) * np.exp(-apart), np.exp(-km / 14)]
    terms += [np.exp(-km / 0.75), np.eye(count)]
    variances = 0.09 * np.array([0.3, 0.2, 0.3, 0.05, 0.12]) * rng.lognormal(size=5)
    levels = np.linalg.cholesky(np.tensordot(variances, terms, 1)) @ rng.standard_normal(count)
    zone = (3 * east).astype(int) + 3 * (3 * north).astype(int)
    return sites.assign(NO2=20 * np.exp(levels), zone=zone, people=rng.poisson(50, count))


def drawn_zones(folder: Path, towns: int = 60) -> Figures:
    """The share of 90% intervals that hold the truth, in towns of 40 stations and 900 cells."""
    rows = []
    for seed in range(towns):
        sites = _drawn_town(940, np.random.default_rng(seed))
        stations, cells = sites[:40], sites[40:]
        problem = zsr.Problem(stations, "NO2", side=["traffic", "green", "lon", "lat"])
        model, limit = zsr.AutoDSIL().fit(problem, progress=False), stations["NO2"].median()
        table = model.exposure(cells.drop(columns="NO2"), "people", "zone", limit, seed=seed)
        parts = {"people": 1, "total": cells["NO2"], "above": cells["NO2"] > limit}
        sums = pd.DataFrame(parts).mul(cells["people"], axis=0).groupby(cells["zone"]).sum()
        sums.loc["overall"] = sums.sum()
        means = _inside(table, sums["total"] / sums["people"])
        rows.append(pd.DataFrame({"mean": means, "above": _inside(table, sums["above"], "above_")}))
    inside = 100 * pd.concat(rows)
    shares = {"zones": inside.drop("overall").mean(), "towns": inside.loc["overall"].mean()}
    return {"table": pd.DataFrame(shares).round(1).to_string().splitlines()}


@on_real_data
def breach_chances(folder: Path) -> Figures:
    """London's NO2 in 2023, with every eighth station held out in turn and its weather borrowed.

    The base rate is the share of the other stations that breached the same limit.
    """
    data, parts, groups = london_stations("2023"), [], []
    keys, folds = ["standard", "period"], np.arange(data.sizes["target"]) % 8
    verdicts = zsr.compliance(data["NO2"], timezone=data.attrs.get("timezone", "UTC"))
    verdicts = verdicts[verdicts["verdict"] != "unknown"]
    verdicts = verdicts.assign(true=verdicts["verdict"] == "exceeded")
    for fold in range(8):
        stations, sites = data.isel(target=folds != fold), data.isel(target=folds == fold)
        model = zsr.AutoDSIL().fit(london_problem(stations), progress=False)
        chances = model.compliance(sites.drop_dims("time"), weather=stations)
        held = verdicts["target"].isin(sites["target"].values)
        base = verdicts[~held].groupby(keys)["true"].mean().rename("base").reset_index()
        table = verdicts[held].merge(chances[["target", "year", *keys, "chance"]])
        parts.append(table.merge(base).dropna(subset="chance"))
        together = model.exposure(sites.drop_dims("time"), weather=stations).loc["overall"]
        groups.append(together["lower"] <= sites["NO2"].mean("time").mean() <= together["upper"])
    table = pd.concat(parts)
    scores = pd.DataFrame({"breached": table["true"]})
    for name in "chance", "base":
        scores[f"Brier of {name}"] = (table[name] - table["true"]) ** 2
    by_limit = scores.groupby([table[key].to_numpy() for key in keys]).mean()
    return {
        "stations": table["target"].nunique(),
        **scores.mean().round(4),
        "of 8 groups' means, inside their interval": int(np.sum(groups)),
        "table": by_limit.round(4).to_string().splitlines(),
    }


@on_real_data
def exposure_cost(folder: Path, side: float = 40) -> Figures:
    """Exposure over London's million cells, against their map, on two 2 GB workers."""
    stations, layers = london_stations("2023"), city_layers("london")
    stations = stations.drop_vars(
        [name for name in stations if stations[name].ndim == 1 and name not in ("lon", "lat")]
    )
    stations = stations.assign(zsr.describe_sites(stations, layers, progress=False))
    model = zsr.AutoDSIL().fit(london_problem(stations), progress=False)
    census = LONDON / "census.gpkg"
    cells = zsr.grid_sites(census, side, crs="EPSG:3035")
    people = zsr.count_in_cells(cells, zsr.Layer(census, weight="people"))
    (borough,) = zsr.describe_sites(
        cells, zsr.Layer(census, value="borough"), progress=False
    ).values()
    cells = xr.merge([cells, {"people": people.variable, "borough": borough.variable}])
    options, tables = {"weather": stations, "progress": False}, []
    exposure = partial(model.exposure, cells, "people", "borough", 20, **options)
    with cluster(2, "2GB") as client, client.as_current():
        workers = set(client.nthreads())
        of_map = clocks(lambda: model.predict_interval(cells, 0.9, "year", **options), client)
        of_exposure = clocks(lambda: tables.append(exposure()), client)
        assert set(client.nthreads()) == workers, "A worker was restarted."
        megabytes = worker_megabytes(client)
    return {
        "cells": cells.sizes["target"],
        "people": round(people.sum().item()),
        "seconds of the map, by the clock and of processors": np.round(of_map).tolist(),
        "exposure over the map, by the same": np.divide(of_exposure, of_map).round(2).tolist(),
        "peak megabytes of a worker": round(megabytes),
        "overall": tables[0].loc["overall"].round(1).to_dict(),
    }


BENCHMARKS = [ghent_fifths, drawn_zones, breach_chances, exposure_cost]

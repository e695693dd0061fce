"""Sites' levels on real data: tables of one value for each site, London, and all of Flanders."""

import time
import tracemalloc
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import zsr_dask as zsr
from benchmarks.common import Figures
from benchmarks.layers import described_tubes
from benchmarks.networks import DATA, on_real_data

_TABLES = {"ghent": "NO2", "bradford": "NO2", "spain": "PM25"}
_LONDON_WEATHER = ["temp", "rain", zsr.Wind("wind_speed", "wind_dir"), zsr.Calendar()]


def rmse(table: pd.DataFrame) -> float:
    return float(np.sqrt(np.mean((table["prediction"] - table["true"]) ** 2)))


def covered(table: pd.DataFrame) -> float:
    return 100 * float(table["true"].between(table["lower"], table["upper"]).mean())


def held_out_sites(table: pd.DataFrame, y: str) -> pd.DataFrame:
    """Each site's interval from the other folds. Every column but `site` and `fold` is an input."""
    side, parts = [name for name in table if name not in (y, "site", "fold")], []
    for _, test in table.groupby("fold"):
        model = zsr.AutoDSIL().fit(
            zsr.Problem(table.drop(test.index), y, side=side), progress=False
        )
        found = model.predict_interval(test.drop(columns=y)).to_dataframe()
        parts.append(found.assign(true=test[y].to_numpy()))
    return pd.concat(parts)


@on_real_data
def tables(folder: Path) -> Figures:
    """The pooled RMSE of three tables on their own folds, beside untuned LightGBM."""
    from lightgbm import LGBMRegressor
    from sklearn.model_selection import PredefinedSplit, cross_val_predict

    rows = {}
    for name, y in _TABLES.items():
        table, start = pd.read_csv(DATA / "tables" / f"{name}.csv"), time.process_time()
        found, middle = held_out_sites(table, y), time.process_time()
        trees, x = LGBMRegressor(n_jobs=1, verbose=-1), table.drop(columns=[y, "site", "fold"])
        peer = cross_val_predict(trees, x, table[y], cv=PredefinedSplit(table["fold"]))
        highest = found[found["prediction"] > found["prediction"].quantile(0.75)]
        rows[name] = {
            "RMSE": rmse(found),
            "seconds": middle - start,
            "LightGBM": float(np.sqrt(np.mean((peer - table[y]) ** 2))),
            "LightGBM seconds": time.process_time() - middle,
            "covered": covered(found),
            "highest quarter covered": covered(highest),
        }
    return {"table": pd.DataFrame(rows).T.round(3).to_string().splitlines()}


@on_real_data
def from_layers(folder: Path) -> Figures:
    """As tables, with Ghent's and Bradford's tubes described from raw layers at default scales."""
    figures = {}
    for city in "ghent", "bradford":
        data, descriptors = described_tubes(city)
        columns = ["NO2", "fold", "lon", "lat", *descriptors]
        found = held_out_sites(data[columns].to_dataframe()[columns], "NO2")
        figures |= {f"{city}: RMSE": rmse(found), f"{city}: covered": covered(found)}
    return figures


def london_stations(*years: str) -> xr.Dataset:
    """The stations that have three quarters of their NO2 in each of these years."""
    data = xr.load_dataset(DATA / "cities" / "london" / "readings.nc").drop_vars("name")
    shares = [data["NO2"].sel(time=year).notnull().mean("time") for year in years]
    return data.isel(target=np.min(shares, axis=0) > 0.75).sel(time=slice(years[0], years[-1]))


def london_problem(stations: xr.Dataset) -> zsr.Problem:
    """With the network's readings, and all the side information."""
    side = [str(name) for name, variable in stations.items() if variable.dims == ("target",)]
    return zsr.Problem(stations, "NO2", [*_LONDON_WEATHER, zsr.NetworkReadings()], side)


def annual(model: Any, sites: xr.Dataset, y: str = "NO2", **options: Any) -> pd.DataFrame:
    """For sites whose record is one year: the 90% interval of its mean, and the truth."""
    found = model.predict_interval(sites.drop_vars(y), period="year", **options)
    found = found.isel(time=int(found["prediction"].count("target").argmax("time")))
    return found.assign(true=sites[y].mean("time")).to_dataframe().dropna(subset="prediction")


@on_real_data
def london(folder: Path) -> Figures:
    """Annual means of NO2 in 2023, with every eighth station held out in turn."""
    data, parts = london_stations("2023"), []
    folds = np.arange(data.sizes["target"]) % 8
    for fold in range(8):
        stations, sites = data.isel(target=folds != fold), data.isel(target=folds == fold)
        model = zsr.AutoDSIL().fit(london_problem(stations), progress=False)
        parts.append(annual(model, sites, readings=stations))
    table = pd.concat(parts).join(data["setting"].to_series())
    background = table[table["setting"].isin(["Urban Background", "Suburban"])]
    roadside = table[table["setting"] == "Roadside"]
    widths = [(part["upper"] - part["lower"]).mean() for part in (background, roadside)]
    return {
        "stations": len(table),
        "RMSE": rmse(table),
        "RMSE at background and suburban sites": rmse(background),
        "their width over that of roadsides": widths[0] / widths[1],
        "covered": covered(table),
        "roadsides covered": covered(roadside),
    }


@on_real_data
def london_later(folder: Path) -> Figures:
    """The stations' means of 2024 from weather alone, after training up to August 2023."""
    data = london_stations("2022", "2023", "2024")
    early = data.sel(time=slice(None, "2023-08"))
    problem = zsr.Problem(early, "NO2", _LONDON_WEATHER, ["lon", "lat", "setting"])
    table = annual(zsr.AutoDSIL().fit(problem, progress=False), data.sel(time="2024"))
    return {
        "stations": len(table),
        "covered": covered(table),
        "width over the mean": ((table["upper"] - table["lower"]) / table["true"]).mean(),
        "predicted over measured": table["prediction"].mean() / table["true"].mean(),
    }


@on_real_data
def flanders(folder: Path) -> Figures:
    """Fitting ever more of Flanders' tubes from their positions, and predicting 1,000 others."""
    table = pd.read_csv(DATA / "cities" / "ghent" / "flanders_tubes.csv").sample(
        frac=1, random_state=0
    )
    test, figures = table[-1000:], {}

    def run(count: int) -> xr.Dataset:
        problem = zsr.Problem(table[:count], "no2", side=["lon", "lat", "campaign"])
        return zsr.AutoDSIL().fit(problem, progress=False).predict_interval(test)

    for count in 179, 1789, len(table) - 1000, len(table):
        start = time.process_time()
        found = run(count).to_dataframe().assign(true=test["no2"].to_numpy())
        figures[f"{count} sites: seconds"] = time.process_time() - start
        if count < len(table):
            figures |= {
                f"{count} sites: RMSE": rmse(found),
                f"{count} sites: covered": covered(found),
            }
    tracemalloc.start()
    run(len(table))
    figures["most MB allocated"] = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return figures

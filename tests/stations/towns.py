"""Made-up networks of daily readings, whose truth is known."""

import numpy as np
import pandas as pd
import xarray as xr

import zsr_dask as zsr


def town(sites, days=365, seed=0, own=0.1, slope=0.8, fall=0.0):
    """NO2 from traffic, a factor of each site's own, the season, the wind and a yearly fall."""
    rng, time = np.random.default_rng(seed), pd.date_range("2018", periods=days)
    traffic, east, north = rng.uniform(size=(3, sites))
    level = slope * (traffic - 0.5) + own * rng.normal(size=sites)
    wind, years = rng.normal(size=days), np.arange(days) / 365.25
    shared = 0.2 * np.cos(2 * np.pi * years) - 0.3 * wind - fall * years
    no2 = 30 * np.exp(level[:, None] + shared + 0.15 * rng.normal(size=(sites, days)))
    described = {"traffic": traffic, "lon": east / 4, "lat": 50 + north / 6}
    return xr.Dataset(
        {"NO2": (("target", "time"), no2), "wind": ("time", wind)}
        | {name: ("target", values) for name, values in described.items()},
        {"target": [f"s{number:03}" for number in range(sites)], "time": time},
        {"timezone": "UTC"},
    )


def split(data, count):
    return data.isel(target=slice(count)), data.isel(target=slice(count, None))


def fit(stations, side=("traffic",), *features, y="NO2"):
    problem = zsr.Problem(stations, y, ["wind", zsr.Calendar(), *features], side)
    return zsr.AutoDSIL(budget=1, n_components=20).fit(problem, progress=False)


def annual(model, sites, **options):
    """For sites whose record is one year: the 90% interval, the truth, and whether it is inside."""
    found = model.predict_interval(sites.drop_vars("NO2"), period="year", **options).isel(time=0)
    table = found.assign(true=sites.NO2.mean("time")).to_dataframe()
    return table.assign(inside=table.true.between(table.lower, table.upper))


def monthly(sites, factor=1.0):
    table = (factor * sites.NO2).resample(time="MS").mean().rename("NO2").to_series().reset_index()
    start = table.pop("time")
    return table.assign(start=start, end=start + pd.offsets.MonthBegin())

"""Assess NO2 in Beijing: from the stations' files to a report, a table of sites and a map.

Usage: python examples/beijing.py FOLDER

FOLDER holds the twelve PRSA_Data_*.csv files of "Beijing Multi-Site Air Quality" by Song Xi Chen
and co-workers (CC BY 4.0). Download and unzip them from the UCI Machine Learning Repository:
https://archive.ics.uci.edu/dataset/501

The stations' positions and settings are from the KDD Cup 2018 station list. Put them in
FOLDER/stations.csv, a row per station, under the header: station,lon,lat,setting

It writes beijing.zarr, report.html, no2.zsr, sites.csv and no2-2016.tif in the current folder, and
needs the `maps` extra.
"""

import sys
from pathlib import Path

import pandas as pd
import xarray as xr
from dask.distributed import Client

import zsr_dask as zsr

WEATHER = ["TEMP", "PRES", "DEWP", "RAIN"]
# Two made-up places that have never had a monitor.
SITES = pd.DataFrame(
    {"lon": [116.38, 116.50], "lat": [39.91, 40.18], "setting": ["urban", "suburban"]},
    pd.Index(["Central school", "Northern clinic"], name="target"),
)


def read(folder: Path) -> xr.Dataset:
    zsr.ingest(
        str(folder / "PRSA_*.csv"),
        "beijing.zarr",
        sites=folder / "stations.csv",
        target="station",
        time=["year", "month", "day", "hour"],
        timezone="Asia/Shanghai",
        units={"NO2": "µg/m³"},
        append=True,  # so that running this again changes nothing
    )
    return zsr.open_store("beijing.zarr")


def with_weather(sites: xr.Dataset, stations: xr.Dataset) -> xr.Dataset:
    """The sites with the nearest masts' weather in 2016, Beijing time."""
    masts = stations[[*WEATHER, "WSPM", "wd", "lon", "lat"]]
    year = masts.sel(time=slice("2015-12-31 16:00", "2016-12-31 15:00"))
    return zsr.sample_stations(year, sites).merge(sites)


def main(folder: Path) -> None:
    stations = read(folder)
    print(zsr.check_stations(zsr.Problem(stations, "NO2")).query("suspect"))

    features = [*WEATHER, zsr.Wind("WSPM", "wd"), zsr.Calendar(), zsr.NetworkReadings()]
    problem = zsr.Problem(stations, "NO2", features, side=["lon", "lat", "setting"])
    # With all_pairs every hour is predicted, so the annual means that are scored are true ones.
    result = zsr.cross_validate(zsr.AutoDSIL(), problem, cv=zsr.ZeroShotKFold(all_pairs=True))
    print(result)
    sites = with_weather(SITES.to_xarray(), stations)
    result.report("report.html", new_sites=sites, threshold=40, period="year")

    model = zsr.AutoDSIL().fit(problem)
    model.save("no2.zsr")
    year = model.predict_interval(sites, 0.9, "year", readings=stations)
    year["above_40"] = model.exceedance(sites, 40, "year", readings=stations)
    zsr.write_predictions(year, "sites.csv", overwrite=True)
    print(pd.read_csv("sites.csv").round(2).to_string(index=False))

    # Nothing here says which cells are built up, so the map's model goes by position alone.
    model = zsr.AutoDSIL().fit(zsr.Problem(stations, "NO2", features, side=["lon", "lat"]))
    cells = with_weather(zsr.grid_sites((116.1, 39.8, 116.7, 40.4), resolution=0.05), stations)
    year = model.predict_interval(cells, 0.9, "year", readings=stations)
    zsr.write_predictions(year, "no2-2016.tif", overwrite=True)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not (Path(sys.argv[1]) / "stations.csv").is_file():
        sys.exit(__doc__)
    with Client(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"):
        main(Path(sys.argv[1]))

"""What filter_after_monitor.py and fill_gaps.py share: their data, a rival and their scores."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.metrics.pairwise import haversine_distances

import zsr_dask as zsr


def load(usage: str, n_targets: int, days: int) -> xr.Dataset:
    """Beijing, if the command line names its folder, or else a synthetic network of this size."""
    if len(sys.argv) == 1:
        print("Synthetic data: none of it was measured.")
        return zsr.synthetic_network(n_targets, days)
    if len(sys.argv) != 2 or not ((folder := Path(sys.argv[1])) / "stations.csv").is_file():
        sys.exit(usage)
    with TemporaryDirectory() as scratch:
        zsr.ingest(
            str(folder / "PRSA_*.csv"),
            store := Path(scratch) / "beijing.zarr",
            sites=folder / "stations.csv",
            target="station",
            time=["year", "month", "day", "hour"],
            timezone="Asia/Shanghai",
        )
        data = zsr.open_store(store).load()
    return data.rename(WSPM="wind_speed", wd="wind_direction")


def kilometres(data: xr.Dataset) -> pd.DataFrame:
    """The distance between each two stations."""
    points, stations = np.radians(np.column_stack([data.lat, data.lon])), data.get_index("target")
    return pd.DataFrame(6371 * haversine_distances(points), stations, stations)


def inverse_distance(readings: pd.DataFrame, km: pd.DataFrame) -> pd.DataFrame:
    """For each station and hour, the mean of the other stations' readings, weighted by 1 / km²."""
    weights = (km.where(km > 0) ** -2).fillna(0)
    return (readings.fillna(0) @ weights) / (readings.notna().astype(float) @ weights)


def report(trials: list[pd.DataFrame]) -> pd.Series:
    """Print each method's error, on the hours that have a `truth` and an answer from them all."""
    table = pd.concat(trials).dropna()
    truth = table.pop("truth").to_numpy()
    rmse = np.sqrt((table.sub(truth, axis=0) ** 2).mean()).sort_values()
    print(f"RMSE of NO2 in µg/m³, on {len(table):,} hidden readings, best first:")
    print(rmse.round(2).to_string())
    return rmse

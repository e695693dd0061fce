"""The real networks that benchmarks use, with their folds. Needs ZSR_DATA: see CONTRIBUTING.md."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from threadpoolctl import threadpool_limits

import zsr_dask as zsr
from benchmarks.common import Figures

DATA = Path(os.environ.get("ZSR_DATA", "."))
Benchmark = Callable[[Path], Figures]


@dataclass(frozen=True)
class Network:
    """A network's data, in memory, with the roles of its variables."""

    data: xr.Dataset
    outputs: list[str]
    weather: list[Any]
    side: list[str]

    def problem(self, y: str, *more: Any, stations: Any = slice(None)) -> zsr.Problem:
        data = self.data.isel(target=stations)
        return zsr.Problem(data, y, [*self.weather, zsr.Calendar(), *more], self.side)

    @property
    def folds(self) -> zsr.PredefinedFolds:
        """A station's place in alphabetical order and a week's number, each modulo 3."""
        stations, hours = (np.arange(self.data.sizes[dim]) for dim in ("target", "time"))
        return zsr.PredefinedFolds(stations % 3, hours // 168 % 3)


def on_real_data(benchmark: Benchmark) -> Benchmark:
    """Run a benchmark on one thread, or skip it if the data is absent."""

    @wraps(benchmark)
    def run(folder: Path) -> Figures:
        if not (DATA / "networks").is_dir():
            return {"skipped": "the real data is absent: set ZSR_DATA"}
        with threadpool_limits(1):
            return benchmark(folder)

    return run


def load(name: str) -> xr.Dataset:
    return xr.load_dataset(DATA / "networks" / f"{name}.nc")


def beijing(folder: Path) -> Network:
    if not (store := folder / "beijing.zarr").exists():
        zsr.ingest(
            str(DATA / "beijing" / "PRSA_*.csv"),
            store,
            sites=DATA / "beijing" / "stations.csv",
            time=["year", "month", "day", "hour"],
            timezone="Asia/Shanghai",
        )
    return Network(
        zsr.open_store(store).sortby("target").compute(),
        ["NO2", "PM2.5", "PM10", "O3", "SO2", "CO"],
        ["TEMP", "PRES", "DEWP", "RAIN", zsr.Wind("WSPM", "wd")],
        ["lon", "lat", "setting"],
    )


def taiwan() -> Network:
    """The 66 stations that have weather."""
    data = load("taiwan").sortby("target")
    return Network(
        data.isel(target=data["wind_speed"].notnull().mean("time").to_numpy() > 0.5),
        ["NO2", "PM25", "O3"],
        ["temp", "rh", "rain", zsr.Wind("wind_speed", "wind_dir")],
        ["lon", "lat", "setting"],
    )

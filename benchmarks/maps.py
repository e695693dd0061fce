"""A year's map, from a store of stations to a GeoTIFF, and what each format costs."""

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import dask.array as da
import numpy as np
import psutil
import rasterio
from distributed import Client

import zsr_dask as zsr
from benchmarks.common import Figures, cluster, peak_megabytes, worker_megabytes
from zsr_dask.cli import app

FEATURES = ["temperature", "rain", zsr.Wind("wind_speed", "wind_direction"), zsr.Calendar()]


def _processor_seconds(client: Client) -> float:
    workers = client.run(lambda: sum(psutil.Process().cpu_times()[:2]))
    return time.process_time() + sum(workers.values())


def annual_map(folder: Path) -> Figures:
    """AutoDSIL's annual means and intervals at 1,000 and 10,000 cells, on two 2 GB workers."""
    store, model, path = (str(folder / f"map{ending}") for ending in ("-air.zarr", ".zsr", ".tif"))
    stations = zsr.synthetic_network(n_targets=40, days=365)
    if not Path(store).exists():
        zsr.write_store(stations, store)
    features = [*FEATURES, zsr.NetworkReadings()]
    zsr.AutoDSIL().fit(zsr.Problem(stations, "NO2", features, ["lon", "lat", "setting"])).save(
        model
    )
    seconds, megabytes = [], []
    for north in 40.2, 40.65:
        with cluster(2, "2GB") as client:
            words = ["predict", model, path, "--overwrite", "--weather", store]
            words += ["--grid", f"-3.95,40.15,-3.45,{north}", "--resolution", "0.005"]
            words += ["--side", "setting=urban", "--period", "year", "--level", "0.9"]
            workers, start = set(client.nthreads()), _processor_seconds(client)
            app([*words, "--scheduler", client.scheduler.address], standalone_mode=False)
            seconds.append(_processor_seconds(client) - start)
            megabytes.append(worker_megabytes(client))
            assert set(client.nthreads()) == workers, "A worker was restarted."
    with rasterio.open(path) as file:
        cells = int(np.isfinite(file.read(1)).sum())
    return {
        "cells with an annual mean": cells,
        "processor seconds": round(seconds[1]),
        "processor time for ten times the cells": round(seconds[1] / seconds[0], 1),
        "peak megabytes of a worker": round(megabytes[1]),
        "worker memory for ten times the cells": round(megabytes[1] / megabytes[0], 2),
        "peak megabytes of the command, with the scheduler": round(peak_megabytes()),
    }


def _write_cells(path: Path, rows: int) -> tuple[float, float]:
    """The processor seconds, and the megabytes beyond the cells' own, that writing a map takes."""
    cells = zsr.grid_sites((4e6, 3e6, 4.02e6, 3e6 + 20 * rows), 20, crs="EPSG:3035")
    values = da.random.default_rng(0).random((cells.sizes["target"], 4), chunks=(2**14, 4))
    names = ["prediction", "lower", "upper", "probability"]
    cells = cells.set_coords(["lon", "lat"])
    cells = cells.assign({name: ("target", values[:, at]) for at, name in enumerate(names)})
    zsr.write_predictions(cells.isel(target=slice(9)), path, overwrite=True)  # Loads libraries.
    held, start = psutil.Process().memory_info().rss / 1e6, time.process_time()
    zsr.write_predictions(cells, path, overwrite=True)
    return time.process_time() - start, peak_megabytes() - held


def map_files(folder: Path) -> Figures:
    """A lazy map of four variables in each format, at 250,000 cells and at a million."""
    figures = {}
    for ending in "tif", "nc", "zarr", "parquet", "gpkg", "csv":
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            small, large = pool.map(_write_cells, [folder / f"cells.{ending}"] * 2, [250, 1000])
        figures[f"{ending}: processor seconds"] = [round(small[0], 1), round(large[0], 1)]
        figures[f"{ending}: further megabytes"] = [round(small[1]), round(large[1])]
    return figures

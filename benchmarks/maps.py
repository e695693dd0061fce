"""Street maps of Ghent and London, and what each format costs."""

import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import dask.array as da
import geopandas as gpd
import numpy as np
import psutil
import rasterio
import shapely
import xarray as xr
from distributed import Client
from rasterio.transform import rowcol

import zsr_dask as zsr
from benchmarks.common import Figures, cluster, peak_megabytes, worker_megabytes
from benchmarks.layers import ABSENT, CITIES, GHENT, GROUPS, LONDON, city_layers
from benchmarks.places import london_problem, london_stations
from zsr_dask.cli import app
from zsr_dask.io.cells import site_positions
from zsr_dask.training.supplying import with_layers, with_weather


def _processor_seconds(client: Client) -> float:
    workers = client.run(lambda: sum(psutil.Process().cpu_times()[:2]))
    return time.process_time() + sum(workers.values())


def ghent_map(folder: Path, metres: float = 10) -> Figures:
    """Ghent at 10 m, from a model of its tubes and layers to a GeoTIFF, on two 2 GB workers."""
    if not CITIES.exists():
        return ABSENT
    model, path, start = folder / "ghent.zsr", folder / "ghent.tif", time.process_time()
    tubes = zsr.read_sites(GHENT / "tubes.csv")[["NO2", "lon", "lat"]]
    tubes["NO2"].attrs["units"] = "µg/m³"
    layers = [replace(layer, groups=GROUPS[layer.classes]) for layer in city_layers("ghent")]
    tubes = tubes.assign(described := zsr.describe_sites(tubes, layers))
    side = ["lon", "lat", *(name for name in described if np.ptp(described[name].values))]
    zsr.AutoDSIL().fit(zsr.Problem(tubes, "NO2", side=side)).save(model)
    figures: Figures = {"processor seconds to describe and fit": round(time.process_time() - start)}
    with cluster(2, "2GB") as client:
        words = ["predict", model, path, "--overwrite", "--grid", GHENT / "boundary.geojson"]
        words += ["--crs", "EPSG:3035", "--resolution", metres, "--level", 0.9, "--threshold", 40]
        workers, start, clock = set(client.nthreads()), _processor_seconds(client), time.time()
        app([*map(str, words), "--scheduler", client.scheduler.address], standalone_mode=False)
        figures["seconds to map"] = round(time.time() - clock)
        figures["processor seconds to map"] = round(_processor_seconds(client) - start)
        figures["peak megabytes of a worker"] = round(worker_megabytes(client))
        assert set(client.nthreads()) == workers, "A worker was restarted."
    figures["peak megabytes of the command, with the scheduler"] = round(peak_megabytes())
    cells = _draw(path, folder / "ghent.png")
    return figures | {"cells": cells, "descriptors": len(side) - 2}


def _draw(path: Path, picture: Path) -> int:
    """Plot a GeoTIFF of NO2 with its 90% interval, and count its cells."""
    with rasterio.open(path) as file:
        cells = zsr.grid_sites(GHENT / "boundary.geojson", file.res[0], crs=file.crs.to_epsg())
        points = gpd.points_from_xy(*site_positions(cells), crs=4326).to_crs(file.crs)
        pixels = np.array(rowcol(file.transform, points.x, points.y))
        # The map leaves out the cells that a layer does not cover.
        inside = (pixels >= 0).all(axis=0) & (pixels[0] < file.height) & (pixels[1] < file.width)
        cells, pixels = cells.isel(target=inside), tuple(pixels[:, inside])
        for band, name in enumerate(["prediction", "lower", "upper"], 1):
            cells[name] = "target", file.read(band)[pixels], {"units": "µg/m³"}
    cells = cells.set_coords(["lon", "lat"]).dropna("target").assign_attrs(level=0.9, output="NO2")
    zsr.plot_map(cells).savefig(picture, dpi=110)
    return cells.sizes["target"]


def _london() -> tuple[zsr.AutoDSIL, xr.Dataset]:
    """A model of 2023 with the network's readings and London's layers, and its stations."""
    stations = london_stations("2023")
    stations = stations[["lon", "lat", *(name for name in stations if stations[name].ndim == 2)]]
    census, traffic = city_layers("london")
    areas = gpd.read_file(census.source).to_crs(4326).union_all()
    stations = stations.isel(target=shapely.contains_xy(areas, *site_positions(stations)))
    traffic = replace(traffic, bounds=areas.bounds)
    stations = stations.assign(zsr.describe_sites(stations, [census, traffic]))
    return zsr.AutoDSIL().fit(london_problem(stations), progress=False), stations


def _by_hours(model: zsr.AutoDSIL, cells: xr.Dataset, stations: xr.Dataset) -> xr.Dataset:
    """200 of the cells at random, with their own descriptors and hours of weather."""
    cells = cells.isel(target=np.random.default_rng(1).choice(cells.sizes["target"], 200, False))
    inputs = model._state.inputs
    return with_weather(with_layers(cells, inputs), stations, inputs)


def london_map(folder: Path, sides: tuple[float, float] = (125, 39.5)) -> Figures:
    """London's annual mean, interval and chance at 100,000 cells and a million, on two workers."""
    if not CITIES.exists():
        return ABSENT
    (model, stations), figures = _london(), {}
    for side in sides:
        cells = zsr.grid_sites(LONDON / "census.gpkg", side, crs="EPSG:3035")
        with cluster(2, "2GB") as client:
            workers, start = set(client.nthreads()), _processor_seconds(client)
            fast = model.predict_interval(cells, 0.9, "year", threshold=20, weather=stations)
            zsr.write_predictions(fast, folder / "london.tif", overwrite=True)
            seconds, megabytes = _processor_seconds(client) - start, worker_megabytes(client)
            assert set(client.nthreads()) == workers, "A worker was restarted."
        figures[f"{fast.sizes['target']:,} cells"] = {
            "processor seconds": round(seconds),
            "peak megabytes of a worker": round(megabytes),
        }
    some, start = _by_hours(model, cells, stations), time.process_time()
    exact = model.predict_interval(some, 0.9, "year", threshold=20, readings=stations)
    exact = exact.compute(scheduler="sync")
    hourly = (time.process_time() - start) / exact.sizes["target"]
    errors = abs(fast.sel(target=exact["target"]) - exact)
    shares = errors[["prediction", "lower", "upper"]] / ((exact["upper"] - exact["lower"]) / 2)
    return figures | {
        "processor seconds for a cell, hour by hour": round(hourly, 3),
        "times as fast for each cell": round(hourly * fast.sizes["target"] / seconds),
        "worst of 200 cells, in half-widths": round(float(shares.to_dataarray().max()), 4),
        "worst error of a chance": round(float(errors["probability"].max()), 4),
    }


def london_days(folder: Path, side: float = 250) -> Figures:
    """London's expected days above 50 µg/m³ at 25,000 cells, in one process."""
    if not CITIES.exists():
        return ABSENT
    model, stations = _london()
    cells = zsr.grid_sites(LONDON / "census.gpkg", side, crs="EPSG:3035")
    start = time.process_time()
    fast = model.expected_exceedances(cells, 50, "day", weather=stations)
    seconds = time.process_time() - start
    some, start = _by_hours(model, cells, stations), time.process_time()
    exact = model.expected_exceedances(some, 50, "day", level=0.9, readings=stations)
    exact = exact.compute(scheduler="sync")
    hourly = (time.process_time() - start) / exact.sizes["target"]
    errors = abs(fast.sel(target=exact["target"]) - exact["prediction"])
    shares = errors / ((exact["upper"] - exact["lower"]) / 2)
    return {
        "cells": fast.sizes["target"],
        "processor seconds": round(seconds),
        "times as fast for each cell": round(hourly * fast.sizes["target"] / seconds),
        "worst of 200 cells, in days": round(float(errors.max()), 2),
        "worst of 200 cells, in half-widths": round(float(shares.max()), 3),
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

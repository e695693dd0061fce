"""Describing sites from the GIS layers of three cities, and bringing people to cells."""

import time
from dataclasses import replace
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import xarray as xr

import zsr_dask as zsr
from benchmarks.common import Figures, clocks, cluster, peak_megabytes, worker_megabytes
from benchmarks.networks import DATA

CITIES = DATA / "cities"
GHENT, BRADFORD, LONDON = (CITIES / city for city in ("ghent", "bradford", "london"))
ABSENT = {"skipped": "ZSR_DATA has no folder cities"}
# Classes joined as a user might, by each city's column of roads and of CORINE's land cover.
GROUPS = {
    "functional_roadclass": {
        "motorway": [0],
        "major": [1, 2],
        "middle": [3, 4, 5],
        "local": range(6, 11),
    },
    True: {
        "dense": [1],
        "open": [2],
        "industry": [3],
        "transport": [4, 6],
        "port": [5],
        "green": [10, 11],
        "farm": range(12, 23),
        "nature": range(23, 40),
        "water": range(40, 45),
    },
    "TYPE": {
        "major": ["motorway", "motorway_link", "trunk", "trunk_link", "primary", "primary_link"],
        "middle": ["secondary", "tertiary"],
        "local": ["residential", "unclassified"],
    },
    "CODE_00n": {
        "dense": [111],
        "open": [112],
        "industry": range(121, 134),
        "green": [141, 142],
        "rural": range(211, 524),
    },
}


def city_layers(city: str) -> list[zsr.Layer]:
    """A city's raw layers, with every class apart and the default scales."""
    return {
        "ghent": [
            zsr.Layer(GHENT / "roads.geojson.zip", "functional_roadclass"),
            zsr.Layer(GHENT / "corine.tif", classes=True),
        ],
        "bradford": [
            zsr.Layer(BRADFORD / "RoadsOSM_routed.shp", "TYPE", name="roads"),
            zsr.Layer(BRADFORD / "RoadsOSM_routed.shp", weight="ALLMV", name="roads"),
            zsr.Layer(BRADFORD / "Corine.shp", "CODE_00n"),
            zsr.Layer(BRADFORD / "postcode.shp", weight="POPULATION"),
        ],
        "london": [
            zsr.Layer(LONDON / "census.gpkg", weight="people", value="laei"),
            zsr.Layer(LONDON / "traffic_counts.csv", weight="all_motor_vehicles", crs=27700),
        ],
    }[city]


def described_tubes(city: str, grouped: bool = False) -> tuple[xr.Dataset, list[str]]:
    """Ghent's or Bradford's tubes with `NO2` and `fold`, and the descriptors that vary."""
    table = pd.read_csv(DATA / "tables" / f"{city}.csv", dtype={"site": str})
    tubes = table.set_index("site").rename_axis("target")[["NO2", "lon", "lat", "fold"]].to_xarray()
    layers = city_layers(city)
    if grouped:
        layers = [replace(layer, groups=GROUPS.get(layer.classes)) for layer in layers]
    described = zsr.describe_sites(tubes, layers)
    return tubes.assign(described), [name for name in described if np.ptp(described[name].values)]


def layer_circles(folder: Path) -> Figures:
    """Bradford's circles against those of Morley and Gulliver: the median difference in %."""
    if not CITIES.exists():
        return ABSENT
    theirs = pd.read_csv(BRADFORD / "bradford_NO2_trainingset.csv")
    points = gpd.points_from_xy(theirs.X_COORD, theirs.Y_COORD, crs=27700)
    roads, radii = BRADFORD / "RoadsOSM_routed.shp", [25, 50, 100, 300, 500, 1000]
    layers = {
        "ROADLENGTH": zsr.Layer(roads, radii=radii),
        "TRAFLOAD": zsr.Layer(roads, weight="ALLMV", radii=radii),
        "POP": zsr.Layer(BRADFORD / "postcode.shp", weight="POPULATION", radii=[*radii[2:], 5000]),
    }
    figures = {}
    for name, layer in layers.items():
        ours = zsr.describe_sites(gpd.GeoDataFrame(geometry=points), layer).values()
        figures[name] = {
            radius: round(100 * float(abs(own.values / theirs[f"{name}_{radius}"] - 1).median()), 1)
            for radius, own in zip(layer.radii, ours, strict=True)
        }
    return figures


def layer_cells(folder: Path) -> Figures:
    """A million cells on two 2 GB workers, and five of them described alone."""
    if not CITIES.exists():
        return ABSENT
    figures = {}
    for city, area, side in [
        ("ghent", GHENT / "boundary.geojson", 10),
        ("london", LONDON / "census.gpkg", 40),
    ]:
        cells, layers = zsr.grid_sites(area, side, crs="EPSG:3035"), city_layers(city)
        with cluster(2, "2GB") as client:
            start = time.process_time() + sum(client.run(time.process_time).values())
            among = zsr.describe_sites(cells, layers, client=client, progress=False)
            seconds = time.process_time() + sum(client.run(time.process_time).values()) - start
            megabytes = worker_megabytes(client)
        filled = np.flatnonzero(np.all([one.notnull() for one in among.values()], axis=0))
        spread = np.array([np.nanstd(one.values) or 1 for one in among.values()])
        differences = [
            zsr.describe_sites(cells.isel(target=[at]), layers).to_dataarray().values[:, 0]
            - among.isel(target=at).to_dataarray().values
            for at in np.random.default_rng(0).choice(filled, 5)
        ]
        figures[city] = {
            "cells": cells.sizes["target"],
            "descriptors": len(among),
            "processor seconds": round(seconds),
            "peak megabytes of a worker": round(megabytes),
            "largest difference alone, in spreads": float(np.max(np.abs(differences) / spread)),
        }
    return figures


def layer_region(folder: Path) -> Figures:
    """Land cover around the 17,886 tubes of Flanders, in one process."""
    if not CITIES.exists():
        return ABSENT
    table = pd.read_csv(GHENT / "flanders_tubes.csv")[["lon", "lat"]]
    tubes, cover = table.rename_axis("target").to_xarray(), city_layers("ghent")[1]
    seconds = clocks(lambda: zsr.describe_sites(tubes, cover, progress=False))[1]
    return {"processor seconds": round(seconds), "peak megabytes": round(peak_megabytes())}


def layer_people(folder: Path) -> Figures:
    """The people in London's cells, of the 9,002,488 in its census areas."""
    if not CITIES.exists():
        return ABSENT
    figures, census = {}, zsr.Layer(LONDON / "census.gpkg", weight="people")
    for side, crs in (1000, 27700), (0.005, 4326), (40, 3035):
        cells, start = zsr.grid_sites(census.source, side, crs=crs), time.process_time()
        figures[f"{cells.sizes['target']:,} cells"] = {
            "people": round(zsr.count_in_cells(cells, census).sum().item()),
            "processor seconds": round(time.process_time() - start),
        }
    return figures

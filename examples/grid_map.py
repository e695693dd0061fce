"""Map annual mean NO2, with its interval, over cells that have no monitor. The data is synthetic.

Usage: python examples/grid_map.py [METRES]

It writes terrain.tif, no2-map.tif and no2-map.png in the current folder, and needs the `maps`
extra. Only a few hundred cells are worked out hour by hour.
"""

import sys

import numpy as np
import xarray as xr
from dask.distributed import Client
from scipy.interpolate import RBFInterpolator

import zsr_dask as zsr

AREA, PROJECTION = (-4.1, 40.1, -3.3, 40.7), "EPSG:25830"
WEATHER = ["temperature", "rain", "wind_speed"]
SIDE = ["traffic", "elevation"]


def make_terrain(stations: xr.Dataset, cells: xr.Dataset) -> None:
    """Stands in for your own rasters of traffic and height."""
    known, wanted = (np.column_stack([one.lon, one.lat]) for one in (stations, cells))
    values = RBFInterpolator(known, stations[SIDE].to_dataarray().T, kernel="linear")(wanted)
    cells = cells.assign({name: ("target", values[:, n]) for n, name in enumerate(SIDE)})
    # A mountain, higher than any station, for the model to say that it cannot speak for.
    cells["elevation"] += 900 * np.exp(
        -((cells.lon + 3.53) ** 2 + (cells.lat - 40.29) ** 2) / 0.003
    )
    zsr.write_predictions(cells, "terrain.tif", overwrite=True)


def main(resolution: float = 2000) -> xr.Dataset:
    stations = zsr.synthetic_network(n_targets=24, days=365)
    model = zsr.AutoDSIL().fit(zsr.Problem(stations, "NO2", [*WEATHER, zsr.Calendar()], SIDE))
    cells = zsr.grid_sites(AREA, resolution, crs=PROJECTION)
    make_terrain(stations, cells)

    cells = cells.merge(zsr.sample_grid("terrain.tif", cells))
    year = model.predict_interval(cells, 0.9, period="year", weather=stations).isel(time=0)
    print(f"{int(year.applicable.sum()):,} of {year.sizes['target']:,} cells are like a station")

    zsr.write_predictions(year, "no2-map.tif", overwrite=True)
    figure = zsr.plot_map(year, stations, measured="NO2")
    figure.suptitle("Synthetic NO2")
    figure.savefig("no2-map.png", dpi=100)
    return year


if __name__ == "__main__":
    with Client(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"):
        main(*map(float, sys.argv[1:2]))

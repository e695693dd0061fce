"""Map mean NO2 over a grid of 10,000 sites that have no monitor. All the data is synthetic.

Usage: python examples/grid_map.py [DAYS]

It writes no2-map.png in the current folder. The hourly predictions are never held together: each
task makes a few sites' and keeps their means.
"""

import sys

import numpy as np
import xarray as xr
from dask.distributed import Client
from matplotlib.figure import Figure
from scipy.interpolate import RBFInterpolator
from scipy.spatial import KDTree

import zsr_dask as zsr

WEATHER = ["temperature", "rain", "wind_speed"]
SIDE = ["traffic", "elevation"]


def cells(stations: xr.Dataset, count: int) -> xr.Dataset:
    """A square of `count` × `count` sites over the stations."""
    lon, lat = (np.linspace(axis.min(), axis.max(), count) for axis in places(stations).T)
    lon, lat = (axis.ravel() for axis in np.meshgrid(lon, lat))
    names = [f"cell-{number}" for number in range(count**2)]
    return xr.Dataset({"lon": ("target", lon), "lat": ("target", lat)}, {"target": names})


def places(sites: xr.Dataset) -> np.ndarray:
    return np.column_stack([sites.lon, sites.lat])


def gridded_weather(stations: xr.Dataset) -> xr.Dataset:
    """Stands in for a coarse reanalysis, which you would open with `xr.open_zarr`."""
    points = cells(stations, 4)
    nearest = KDTree(places(stations)).query(places(points))[1]
    weather = stations[WEATHER].isel(target=nearest).drop_vars("target")
    weather = weather.assign_coords(lon=points.lon.variable, lat=points.lat.variable)
    return weather.set_index(target=["lat", "lon"]).unstack().chunk()


def described(sites: xr.Dataset, stations: xr.Dataset) -> xr.Dataset:
    """Stands in for maps of traffic and terrain."""
    smooth = RBFInterpolator(places(stations), stations[SIDE].to_dataarray().T, kernel="linear")
    values = smooth(places(sites))
    sites = sites.assign({name: ("target", values[:, n]) for n, name in enumerate(SIDE)})
    # A mountain, higher than any station, for the model to say that it cannot speak for.
    peak = np.exp(-((sites.lon + 3.53) ** 2 + (sites.lat - 40.29) ** 2) / 0.003)
    return sites.assign(elevation=sites.elevation + 900 * peak)


def draw(sites: xr.Dataset, mean: xr.DataArray, stations: xr.Dataset) -> None:
    count = int(np.sqrt(mean.size))
    lon, lat, values, applicable = (
        one.values.reshape(count, count) for one in (sites.lon, sites.lat, mean, mean.applicable)
    )
    figure = Figure(figsize=(6.4, 5.2), layout="constrained")
    ax = figure.subplots()
    mesh = ax.pcolormesh(lon, lat, values, cmap="YlOrRd")
    ax.contourf(lon, lat, applicable, [-0.5, 0.5], colors="none", hatches=["//"])
    observed = stations.NO2.mean("time")
    ax.scatter(*places(stations).T, c=observed, cmap=mesh.cmap, norm=mesh.norm, edgecolors="k")
    ax.set(xlabel="Longitude", ylabel="Latitude")
    ax.set_title("Synthetic NO2. Dots are monitors; hatched sites are unlike them all", size=10)
    figure.colorbar(mesh, label="Mean NO2 (µg/m³)")
    figure.savefig("no2-map.png", dpi=110)


def main(days: int = 180) -> xr.DataArray:
    stations = zsr.synthetic_network(n_targets=40, days=days)
    problem = zsr.Problem(stations, "NO2", [*WEATHER, zsr.Calendar()], SIDE)
    model = zsr.DSIL(C=0.01, loss="squared", output_transform="log").fit(problem)

    sites = described(cells(stations, 100), stations)
    sites = sites.merge(zsr.sample_grid(gridded_weather(stations), sites))
    predictions = model.predict(sites.assign_attrs(timezone=stations.timezone))
    print(f"{predictions.size:,} lazy predictions in {predictions.data.npartitions} chunks")

    mean = predictions.mean("time").compute()
    print(f"{int(mean.applicable.sum()):,} of {mean.size:,} sites are like a monitored one")
    draw(sites, mean, stations)
    return mean


if __name__ == "__main__":
    with Client(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"):
        main(*map(int, sys.argv[1:2]))

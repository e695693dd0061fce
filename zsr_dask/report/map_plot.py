"""A map of predictions, with their uncertainty and the stations."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask._checks import listing, unknown_name
from zsr_dask.cluster.executor import current_client
from zsr_dask.data.periods import PERIODS, Periods
from zsr_dask.data.problem import as_grid
from zsr_dask.io.cells import Cells, site_positions
from zsr_dask.io.gis import WGS84, read_crs, transform
from zsr_dask.io.maps import time_labels
from zsr_dask.io.parts import as_dataset, is_chance
from zsr_dask.io.sites import read_sites
from zsr_dask.report import style
from zsr_dask.report.page import written
from zsr_dask.report.style import Axes, Figure

# The colours leave out this share of the values at either end, so that a few do not flatten them.
_EXTREME = 0.002


def plot_map(
    predictions: xr.DataArray | xr.Dataset,
    stations: Any = None,
    *,
    variable: str | None = None,
    time: str | None = None,
    measured: str | None = None,
    figure: Figure | None = None,
    client: Client | None = None,
) -> Figure:
    """Draw predictions as a map, and beside it the width of their interval and any chances.

    A grid's cells are drawn in its projection, and other sites as dots. Those outside the area of
    applicability are hatched or crossed.

    Parameters
    ----------
    predictions : values over `target` and perhaps `time`, as `write_predictions` takes them
    stations : the stations to mark, as anything that `read_sites` reads, such as their store
    variable : the variable to draw; by default `prediction`, or else the first
    time : which of several times to draw, such as "2024", "2024-03" or "2024-03-31T18:00" in UTC
    measured : the stations' variable to colour them by; by default the output, if they have it
    figure : the matplotlib figure to draw on; by default a new one
    client : the cluster; by default the current client, or else this process

    Returns
    -------
    The figure.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> cells = zsr.grid_sites((4, 51, 5, 52), resolution=0.25)
    >>> plot_map(cells.assign(NO2=20 + cells.lon)).axes[0].get_title()
    'NO2'
    """
    data = as_dataset(predictions)
    name = _variable(data, variable)
    ends = ["lower", "upper"] if name == "prediction" else [f"{name}_lower", f"{name}_upper"]
    ends = ends if set(ends) <= set(data.data_vars) else []
    chances = [other for other in data.data_vars if is_chance(other) and other != name]
    chances = [c for c in chances if name == "prediction" or str(c).startswith(f"{name}_")]
    kept = {name, *ends, *chances, "applicable"}
    unused = [key for key in data.variables if key not in kept and data[key].ndim == 2]
    scheduler = current_client(client) or "sync"
    data, when = _at_one_time(data.drop_vars(unused), name, time, scheduler)

    output = str(data.attrs.get("output", "") if name == "prediction" else name)
    units = style.text(written(str(data[name].attrs.get("units", ""))))
    panels = [(data[name], _title(data, name, output, when), units, "YlOrRd")]
    if ends:
        level = f"{100 * data.attrs['level']:g}% " if "level" in data.attrs else ""
        width = data[ends[1]] - data[ends[0]]
        panels.append((width, f"Width of the {level}interval", units, "Purples"))
    panels += [(data[chance], _title(data, chance, "", ""), "", "Blues") for chance in chances]

    cells = _grid(data)
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(5 * len(panels), 5.6), layout="constrained")
    axes = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    drawn = []
    for ax, (values, title, label, colours) in zip(axes, panels, strict=True):
        drawn.append(_draw(ax, data, cells, values, colours))
        ax.set_title(title, size="medium")
        extend = "neither" if is_chance(values.name) else "both"
        figure.colorbar(drawn[-1], ax=ax, label=label, location="bottom", extend=extend, shrink=0.8)
    notes = []
    if stations is not None:
        stations = read_sites(stations, side=[measured or output or "lon"])
        if measured and measured not in stations:
            raise unknown_name("variable", measured, stations.data_vars)
        readings = _measured(stations, measured or output, data, scheduler)
        _mark_stations(axes, stations, cells, None if is_chance(name) else readings, drawn[0])
        notes.append("Circles with a rim are stations.")
    if "applicable" in data.variables and not data["applicable"].all():
        notes.append(f"{'Hatched cells' if cells else 'Crossed sites'} are unlike every station.")
    if notes:
        figure.supxlabel(" ".join(notes), size="small")
    _label(axes, data, cells)
    return figure


def _variable(data: xr.Dataset, name: str | None) -> str:
    choices = [
        str(key)
        for key, array in data.data_vars.items()
        if key not in ("lon", "lat", "applicable") and array.dtype.kind in "biuf"
    ]
    name = name or ("prediction" if "prediction" in choices or not choices else choices[0])
    if name not in choices:
        raise unknown_name("variable", name, choices)
    return name


def _at_one_time(
    data: xr.Dataset, name: str, time: str | None, scheduler: Any
) -> tuple[xr.Dataset, str]:
    """The values at one time, in memory, and that time in words."""
    if "time" not in data.dims:
        return data.compute(scheduler=scheduler), ""
    labels = pd.Index(time_labels(data)).str.strip()
    if time is not None:
        steps = np.flatnonzero(labels.str.startswith(str(time).replace(" ", "T")))
    elif data.attrs.get("period") in ("month", "year") and len(labels) <= 3:
        # A month or year of weather in UTC holds a few hours of another local one, which is empty.
        data = data.compute(scheduler=scheduler)
        steps = np.flatnonzero(data[name].count("target"))
    else:
        steps = np.arange(len(labels))
    if len(steps) != 1:
        raise ValueError(
            f"A map shows one time that has values. Pick one of {listing(labels, 4)} with time=, "
            "or predict means over a period."
        )
    return data.isel(time=steps[0]).compute(scheduler=scheduler), labels[steps[0]]


def _title(data: xr.Dataset, name: Any, output: str, when: str) -> str:
    if is_chance(name):
        title = str(data[name].attrs.get("long_name", "Chance of exceeding the limit"))
    elif (period := data.attrs.get("period", "hour")) != "hour" and when:
        title = PERIODS.get(period, "").capitalize() + (f" of {output}" if output else "")
    else:
        title = output or "Prediction"
    return style.text(f"{title}, {when}" if when else title, 70)


def _grid(data: xr.Dataset) -> Cells | None:
    try:
        return Cells.find(data)
    except ValueError:
        return None


def _draw(ax: Axes, data: xr.Dataset, cells: Cells | None, array: xr.DataArray, cmap: str) -> Any:
    """Draw one variable, and return what its colour bar is made from."""
    values = array.values.astype(float)
    known = values[np.isfinite(values)]
    whole = is_chance(array.name) or not known.size
    low, high = (0, 1) if whole else np.quantile(known, [_EXTREME, 1 - _EXTREME])
    colours: dict[str, Any] = {"cmap": cmap, "vmin": low, "vmax": high}
    outside = np.zeros(len(values), bool)
    if "applicable" in data.variables:
        outside = data["applicable"].values == 0
    if cells is None:
        x, y = site_positions(data)
        dots = ax.scatter(x, y, np.clip(8000 / len(x), 2, 40), values, linewidths=0, **colours)
        ax.scatter(x[outside], y[outside], 12, style.OBSERVED, marker="x", linewidths=0.6)
        return dots
    (height, width), image = cells.shape, np.full(cells.shape, np.nan, "f4")
    image[cells.rows, cells.columns] = values
    east, south = cells.west + width * cells.width, cells.north - height * cells.height
    drawn = ax.imshow(image, extent=(cells.west, east, south, cells.north), **colours)
    if outside.any():
        # With a rim of empty cells, an outline closes at the map's edge.
        marked = np.zeros((height + 2, width + 2), "f4")
        marked[cells.rows + 1, cells.columns + 1] = outside
        x = cells.west + cells.width * np.arange(-0.5, width + 1)
        y = cells.north - cells.height * np.arange(-0.5, height + 1)
        ax.contourf(x, y, marked, [0.5, 1.5], colors="none", hatches=["////"])
    ax.set(xlim=(cells.west, east), ylim=(south, cells.north))
    return drawn


def _measured(
    stations: xr.Dataset, name: str, shown: xr.Dataset, scheduler: Any
) -> np.ndarray | None:
    """What each station measured in the period that is shown, if it says."""
    if name not in stations or stations[name].dtype.kind not in "iuf":
        return None
    if "time" not in stations[name].dims or "time" not in shown.coords:
        means = stations[name].mean(set(stations[name].dims) - {"target"})
        return means.compute(scheduler=scheduler).values
    series = as_grid(stations)[name].transpose("target", "time")
    periods = Periods(
        shown.attrs.get("period"), series.get_index("time"), shown.attrs.get("timezone")
    )
    if not (same := np.flatnonzero(periods.begin == shown["time"].values)).size:
        return None
    return periods.values(series.compute(scheduler=scheduler).values)[:, same[0]]


def _mark_stations(
    axes: Any, stations: xr.Dataset, cells: Cells | None, values: np.ndarray | None, drawn: Any
) -> None:
    x, y = site_positions(stations)
    if cells and cells.crs != WGS84:
        x, y = transform(x, y, WGS84, cells.crs)
    elif cells:
        x = cells.west + (x - cells.west) % 360
    size = np.clip(4000 / len(x), 5, 36)
    rim = {"edgecolors": style.OBSERVED, "linewidths": size**0.5 / 7, "zorder": 3}
    for ax in axes:
        ax.scatter(x, y, size, facecolors="none", **rim)
    if values is not None:
        axes[0].scatter(x, y, size, values, cmap=drawn.cmap, norm=drawn.norm, **rim)


def _label(axes: Any, data: xr.Dataset, cells: Cells | None) -> None:
    if cells and cells.crs != WGS84:
        units = read_crs(cells.crs).axis_info[0].unit_name.replace("metre", "m")
        names, aspect = (f"Easting ({units}, {cells.crs})", f"Northing ({units})"), 1.0
    else:
        latitude = np.clip(site_positions(data)[1].mean(), -80, 80)
        names, aspect = ("Longitude (°E)", "Latitude (°N)"), 1 / np.cos(np.radians(latitude))
    axes[0].set_ylabel(names[1])
    for ax in axes:
        ax.set(xlabel=names[0], aspect=aspect)
        ax.ticklabel_format(style="plain", useOffset=False)
        ax.locator_params(nbins=4)
        ax.grid(False)

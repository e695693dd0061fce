"""What the commands make of the options that name sites, their weather, and a span of dates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import typer
import xarray as xr

from zsr_dask._checks import listing, unknown_name
from zsr_dask._files import filesystem
from zsr_dask.data.periods import (
    PERIODS,
    Periods,
    Thresholds,
    limits_of,
    local_time,
    standard_offset,
    step_of,
)
from zsr_dask.data.problem import Inputs
from zsr_dask.io import rasters
from zsr_dask.io import sites as site_files
from zsr_dask.io.cells import grid_sites
from zsr_dask.io.grid import open_netcdf, sample_grid
from zsr_dask.io.ingest.sheet import fold, short_forms
from zsr_dask.io.store import open_store
from zsr_dask.training import supplying
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.outputs import named_by_limit, together

_GRIDS = (*rasters.ENDINGS, ".nc")


def _inputs(model: Estimator) -> list[Inputs]:
    return [one._state.inputs for one in model._each_output]


def outputs(model: Estimator) -> list[str]:
    """The names of a model's outputs."""
    return [str(inputs.y) for inputs in _inputs(model)]


def _read_by(model: Estimator) -> list[str]:
    """The variables that a model reads of a site."""
    names: list[str] = []
    for inputs in _inputs(model):
        names += [*inputs.side, *inputs.sources]
        names += inputs.network.coordinates if inputs.network else []
    return list(dict.fromkeys(names))


def is_table(path: str) -> bool:
    """Whether a path is a site table's, and not a store's."""
    files, name = filesystem(path)
    if path.lower().endswith(".csv") and not files.exists(name):
        raise FileNotFoundError(f"There is no file {path}.")
    return bool(files.isfile(name))


def read_sites(
    path: str,
    column: str,
    model: Estimator,
    crs: str | None = None,
    encoding: str | None = None,
    measured: Sequence[str] = (),
) -> xr.Dataset:
    """A store, or the columns of a site table or a layer that the model reads.

    `measured` are outputs to read too, where the table has them.
    """
    side = [*_read_by(model), *measured]
    sites = site_files.read_sites(
        path,
        site_column=column,
        crs=crs,
        encoding=encoding,
        side=side,
        need_positions=bool({"lon", "lat"} & set(side)) and is_table(path),
    )
    for y in (y for y in measured if y not in sites):
        for name in sites.data_vars:
            if fold(y) in short_forms(str(name)):
                sites = sites.rename({name: y})
                break
    return sites


def read_grid(area: str, resolution: float, crs: str | None = None) -> xr.Dataset:
    """The cells that --grid, --resolution and --crs describe."""
    files, name = filesystem(area)
    if files.exists(name):
        return grid_sites(area, resolution, crs=crs)
    try:
        west, south, east, north = map(float, area.split(","))
    except ValueError:
        raise ValueError(
            "--grid takes WEST,SOUTH,EAST,NORTH, as 4.7,52.2,5.1,52.5, or a file of polygons. "
            f"{area!r} is neither."
        ) from None
    return grid_sites((west, south, east, north), resolution, crs=crs)


def with_side(
    sites: xr.Dataset, side: list[str], classes: list[str], model: Estimator, is_map: bool
) -> xr.Dataset:
    """The sites with what --side and --classes add, all spelt as the model knows it."""
    known, sampled = {fold(name): name for name in _read_by(model)}, []
    for text, method in [*((t, "linear") for t in side), *((t, "nearest") for t in classes)]:
        name, _, value = (part.strip() for part in text.partition("="))
        if not value:
            raise ValueError(f"Give side information as NAME=FILE or NAME=VALUE, not {text!r}.")
        if fold(name) not in known:
            raise unknown_name("side information", name, known.values())
        name = known[fold(name)]
        if value.lower().endswith(_GRIDS):
            sites[name] = _band(name, value, sites, method, name in _categories(model))
            sampled.append(name)
        else:
            sites[name] = "target", np.full(sites.sizes["target"], _constant(name, value, model))
    if is_map and (empty := sites.sizes["target"] - len(sites.dropna("target").target)):
        if empty == sites.sizes["target"]:
            raise ValueError(f"No cell of the grid has a value of {listing(sampled)}.")
        typer.echo(f"Left out {empty:,} cells that lack one of {listing(sampled)}.")
        sites = sites.dropna("target")
    return _as_trained(sites, model)


def _band(name: str, path: str, sites: xr.Dataset, method: Any, classes: bool) -> xr.Variable:
    found = sample_grid(path, site_files.read_sites(sites), method=method, classes=classes)
    bands = [key for key in found if len(found) == 1 or fold(key) == fold(name)]
    if not bands:
        raise ValueError(f"{path}: {unknown_name('band', name, found)}")
    return found.variables[bands[0]].compute(scheduler="sync")


def _categories(model: Estimator) -> set[str]:
    encoders = (one._state.encoder for one in model._each_output)
    return {name for one in encoders for name, known in one.categories.items() if known}


def _constant(name: str, text: str, model: Estimator) -> str | float:
    try:
        return text if name in _categories(model) else float(text)
    except ValueError:
        raise ValueError(f"{name!r} needs a number, a .tif or a .nc file, not {text!r}.") from None


def _as_trained(sites: xr.Dataset, model: Estimator) -> xr.Dataset:
    """The sites under the model's names, with its categories as text even if they are numbered."""
    given = {fold(name): name for name in sites.data_vars}
    for name in set(_read_by(model)) - set(sites.variables):
        same = next((names for names in site_files.DEGREES if fold(name) in names), [])
        if spelt := next((given[key] for key in [fold(name), *same] if key in given), None):
            sites[name] = sites[spelt]
    for name in _categories(model) & set(sites.variables):
        if sites[name].dtype.kind in "fiu":
            sites[name] = "target", site_files.as_categories(sites[name].values)
    return sites


def open_stores(
    sites: xr.Dataset, weather: str | None, readings: str | None, model: Estimator
) -> dict[str, Any]:
    """The `weather` and `readings` that a model's methods take, from the options of those names."""
    masts, network = (_open(path) if path else None for path in (weather, readings))
    if masts is None and "time" not in sites.dims and not is_timeless(model):
        if network is None:
            raise ValueError("These sites have no weather. Name a store of it with --weather.")
        masts = network
    return {"weather": masts, "readings": network}


def with_stores(
    sites: xr.Dataset,
    weather: str | None,
    readings: str | None,
    model: Estimator,
    history: bool = False,
) -> tuple[xr.Dataset, xr.Dataset | None]:
    """The sites with the weather that they lack, and the network's readings if there are any."""
    masts, network = open_stores(sites, weather, readings, model).values()
    if masts is None:
        return sites, network
    if network is None:
        network = supplying.readings_in(masts, outputs(model))
    return with_weather(sites, masts, model, history), network


def is_timeless(model: Estimator) -> bool:
    """Whether a model has one value for each site."""
    return _inputs(model)[0].timeless


def read_layers(given: list[str] | None) -> dict[str, str]:
    """The API's `layers` for the options --layer."""
    for text in (text for text in given or () if "=" not in text):
        raise ValueError(f"Give a layer that has moved as NAME=FILE, not {text!r}.")
    return {name.strip(): path.strip() for name, path in (t.split("=", 1) for t in given or ())}


def size(sites: xr.Dataset, network: xr.Dataset | None) -> int:
    """About how many bytes predicting at these sites works through."""
    # A site with no time costs about as much as a hundred hours do.
    values = 8 * sites.sizes["target"] * sites.sizes.get("time", 100)
    return max(sites.nbytes, values) + (0 if network is None else network.nbytes)


def _open(path: str) -> xr.Dataset:
    """A store, or a NetCDF file of stations or of a grid, which may be zipped."""
    if path.lower().endswith((".nc", ".zip")):
        return open_netcdf(Path(path).expanduser())
    return open_store(path)


def with_weather(
    sites: xr.Dataset,
    weather: xr.Dataset,
    model: Estimator,
    history: bool = False,
    accumulated: str | None = None,
) -> xr.Dataset:
    """The sites with the weather that any of the model's outputs lacks."""
    for inputs in _inputs(model):
        supplying.check_weather(weather, inputs)
        sites = supplying.with_weather(sites, weather, inputs, accumulated, history)
    return sites


@dataclass(frozen=True)
class Span:
    """The local standard times from `start` up to `stop`. None leaves an end open."""

    start: pd.Timestamp | None
    stop: pd.Timestamp | None

    @classmethod
    def read(cls, start: str | None, end: str | None) -> "Span":
        """The span that --start and --end name. It includes the whole of each.

        >>> Span.read("2021", "2021-03").stop
        Timestamp('2021-04-01 00:00:00')
        """
        first = None if start is None else _period("--start", start).start_time
        stop = None if end is None else (_period("--end", end) + 1).start_time
        if first is not None and stop is not None and stop <= first:
            raise ValueError(f"--end {end} comes before --start {start}.")
        return cls(first, stop)

    def _holds(self, local: pd.DatetimeIndex, lead: float = 0) -> np.ndarray:
        inside = np.ones(len(local), bool)
        if self.start is not None:
            inside &= local >= self.start - pd.Timedelta(hours=lead)
        return inside if self.stop is None else inside & (local < self.stop)

    def with_times(
        self, sites: xr.Dataset, weather: xr.Dataset | None, model: Estimator, accumulated: Any
    ) -> xr.Dataset:
        """The sites with the times to predict: their own, or else the weather's."""
        if weather is not None:
            first = with_weather(sites.isel(target=[0]), weather, model, accumulated=accumulated)
            sites = sites.assign_coords(time=first["time"]).assign_attrs(first.attrs)
        return self._with_history(sites, model)

    def _with_history(self, sites: xr.Dataset, model: Estimator) -> xr.Dataset:
        """The sites in the span, and in as much time before it as the model looks back on."""
        if self == Span(None, None):
            return sites
        local = _local(sites, _zone(sites, model))
        if not self._holds(local).any():
            raise ValueError(
                f"The weather runs from {local.min():%Y-%m-%d} to {local.max():%Y-%m-%d}, and has "
                "no time between --start and --end."
            )
        if any(map(supplying.describing_weather, _inputs(model))):
            return sites  # It describes a site by all its weather.
        lead = max(map(supplying.looks_back, _inputs(model)))
        return sites.isel(time=_as_slice(self._holds(local, lead)))

    def marks(self, sites: xr.Dataset, model: Estimator) -> np.ndarray:
        """Which of the sites' times are in the span."""
        if self == Span(None, None):
            return np.ones(sites.sizes["time"], bool)
        return self._holds(_local(sites, _zone(sites, model)))

    def count(self, sites: xr.Dataset, model: Estimator, period: str | None) -> int:
        """About how many times or periods the results will have."""
        time = sites.get_index("time")[self.marks(sites, model)]
        return len(
            Periods(period, time, _zone(sites, model), step=step_of(sites.get_index("time")))
        )

    def check(self, sites: xr.Dataset, model: Estimator, period: str | None) -> None:
        """Refuse dates that hold no whole period, before any work."""
        time, zone = sites.get_index("time"), _zone(sites, model)
        if not (periods := Periods(period, time, zone)).are_times and period != "hour":
            coords = {"time": periods.begin, "date": ("time", periods.dates)}
            self.of(xr.Dataset(coords=coords, attrs={"timezone": zone}), time, period)

    def of(self, found: xr.Dataset, time: pd.Index, period: str | None) -> xr.Dataset:
        """The results that begin in the span, less months and years that `time` hardly covers."""
        zone, kept = found.attrs.get("timezone"), np.ones(found.sizes["time"], bool)
        if self != Span(None, None):
            kept &= self._holds(_local(found, zone))
        if period in ("month", "year"):
            kept &= ~np.isnan(Periods(period, time, zone).values(np.ones((1, len(time))))[0])
        if not kept.any():
            raise ValueError(
                f"The weather and the dates hold no whole {period}, so there is no "
                f"{PERIODS[period or 'hour']}. Choose other dates, or a shorter --period."
            )
        return found.isel(time=_as_slice(kept))


def _zone(sites: xr.Dataset, model: Estimator) -> str | None:
    return sites.attrs.get("timezone") or _inputs(model)[0].local_zone


def _as_slice(kept: np.ndarray) -> slice | np.ndarray:
    """A slice where one will do, since Dask takes it in far fewer tasks."""
    at = np.flatnonzero(kept)
    return slice(at[0], at[-1] + 1) if at[-1] - at[0] + 1 == len(at) else at


def _period(option: str, text: str) -> pd.Period:
    try:
        if re.fullmatch(r"\d{4}(-\d\d?(-\d\d?([ T]\d\d?:\d\d)?)?)?", text.strip()):
            return pd.Period(text.strip())
    except ValueError:
        pass
    raise ValueError(
        f"{option} takes a year, a month, a day or a time, as 2024, 2024-03, 2024-03-31 or "
        f"2024-03-31T18:00, not {text!r}."
    )


def _local(data: xr.Dataset, zone: str | None) -> pd.DatetimeIndex:
    """When each value begins, in local standard time."""
    time = data.get_index("time")
    if "date" in data.coords:
        return pd.DatetimeIndex(data["date"].values)
    clock = local_time(time, zone)
    # Daily values are stamped with the clocks' midnight, summer or winter.
    daily = step_of(time) > pd.Timedelta("22h")
    return clock if daily else pd.DatetimeIndex(time + standard_offset(time, zone))


def variable_count(
    model: Estimator, level: float | None, thresholds: Thresholds, period: str | None
) -> int:
    """How many variables these options ask for."""
    names = outputs(model)
    if thresholds is None:
        return len(names) * (3 if level else 1)
    limits = limits_of(names, thresholds, str(period))
    return sum(map(len, limits.values())) + (3 * len(names) if level else 0)


def values(
    model: Estimator,
    sites: xr.Dataset,
    level: float | None,
    thresholds: Thresholds,
    period: str | None,
    given: dict[str, Any],
) -> xr.Dataset:
    """What the options ask for, in one pass. A chance has a name such as NO2_above_200."""
    names = outputs(model)
    if level is not None:
        found = model.predict_interval(sites, level, period, threshold=thresholds, **given)
        if "probability" not in found:
            return found
        chances = named_by_limit(names[0], found["probability"])
        return found.drop_dims("threshold").assign(chances)
    if thresholds is not None:
        models, chances = dict(zip(names, model._each_output, strict=True)), {}
        for y, limits in limits_of(names, thresholds, str(period)).items():
            passed = [limit.threshold for limit in limits]
            chances |= named_by_limit(y, models[y].exceedance(sites, passed, str(period), **given))
        return together(chances).assign_attrs({} if is_timeless(model) else {"period": period})
    means = model.predict(sites, period=period, **given)
    if isinstance(means, xr.Dataset):
        return means
    return means.to_dataset().assign_attrs({k: v for k, v in means.attrs.items() if k != "units"})

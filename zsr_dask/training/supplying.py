"""Giving sites what a model reads and they lack: descriptors from layers, and weather."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
import xarray as xr

from zsr_dask._checks import warn
from zsr_dask.data.features import Lags
from zsr_dask.data.problem import Inputs

if TYPE_CHECKING:
    from zsr_dask.io.layers import RecordedLayers

# After this many half-lives, a running mean has forgotten all but a thousandth.
_HALF_LIVES = 10

# The readers of files are imported where they are used, since a worker that only fits needs none.


def missing_layers(
    inputs: Inputs, sites: xr.Dataset, moved: Mapping[str, Any] | None = None
) -> "RecordedLayers | None":
    """The layers that gave the stations whichever descriptors these sites lack, if any did."""
    records = {name: text for name, text in inputs.layers.items() if name not in sites.variables}
    if not records:
        return None
    from zsr_dask.io.layers import RecordedLayers

    return RecordedLayers.read(records, sites, moved)


def with_layers(
    sites: xr.Dataset, inputs: Inputs, moved: Mapping[str, Any] | None = None, progress: bool = True
) -> xr.Dataset:
    """The sites, described as the stations were. Cells beyond a layer are left out."""
    if (layers := missing_layers(inputs, sites, moved)) is None:
        return sites
    described, covered = layers.added_to(sites, progress=progress)
    check_covered(len(covered), sites.sizes["target"])
    return described


def check_covered(covered: int, total: int) -> None:
    """Say how many cells the layers leave out, and refuse if that is all of them."""
    if not covered:
        raise ValueError("The model's layers cover none of these cells. Check the map's area.")
    if covered < total:
        warn(f"Left out {total - covered:,} cells that the model's layers do not cover.")


def looks_back(inputs: Inputs) -> float:
    """The hours of earlier weather that bear on a prediction."""
    back = [0.0]
    for feature in inputs.features:
        if isinstance(feature, Lags):
            back += map(float, [*feature.lags, *feature.windows])
        back += [_HALF_LIVES * hours for hours in getattr(feature, "half_lives", ())]
    return max(back)


def describing_weather(inputs: Inputs) -> list[str]:
    """The weather from which side information is made, as by `MeanEmbedder`."""
    features = [one for fitted in inputs.learned_side for one in getattr(fitted, "features", ())]
    return [name for feature in features for name in feature.sources]


def readings_in(weather: xr.Dataset | None, outputs: Sequence[str | None]) -> xr.Dataset | None:
    """The weather itself, if it is the stations' store and so has their readings too."""
    if weather is None or "target" not in weather.dims:
        return None
    return weather if any(y in weather.data_vars for y in outputs) else None


def check_weather(weather: Any, inputs: Inputs) -> None:
    if weather is None:
        return
    if not isinstance(weather, xr.Dataset):
        raise TypeError(
            f"weather is a Dataset of stations or of a grid, not a {type(weather).__name__}. Open "
            "it with zsr.open_store or xarray.open_dataset."
        )
    if inputs.timeless:
        raise ValueError("The model has one value for each site, so it takes no weather.")


def with_weather(
    sites: xr.Dataset,
    weather: xr.Dataset,
    inputs: Inputs,
    accumulated: str | Mapping[str, str] | None = None,
    history: bool = False,
) -> xr.Dataset:
    """The sites with the weather that they lack, lazily, from some stations or from a grid.

    The sites' own weather and times come first. With `history`, they gain the times before their
    own that the model looks back on.
    """
    from zsr_dask.io.grid import sample_grid
    from zsr_dask.io.masts import sample_stations
    from zsr_dask.io.sites import read_sites
    from zsr_dask.io.store.schema import CLOCK

    wanted = [
        name
        for name in [*inputs.sources, *inputs.side, *describing_weather(inputs)]
        if name not in sites
    ]
    if "target" in weather.dims:
        unused = [k for k, one in weather.items() if "time" in one.dims and k not in wanted]
        sampled = sample_stations(weather.drop_vars(unused), read_sites(sites))
    else:
        sampled = sample_grid(weather, read_sites(sites), accumulated=accumulated)
    if "time" not in sampled.dims:
        raise ValueError("The weather has no variable that changes with time.")
    if "time" in sites.dims:
        asked, known = sites.get_index("time"), sampled.get_index("time")
        if not asked.isin(known).any():
            raise ValueError("The weather covers none of the sites' own times.")
        if history and (lead := looks_back(inputs)):
            earlier = (known < asked.min()) & (known >= asked.min() - pd.Timedelta(hours=lead))
            sites = sites.reindex(time=known[earlier].append(asked))
        sampled = sampled.reindex(time=sites["time"])
    else:
        sites = sites.assign_coords(time=sampled["time"])
    sites = sites.assign({name: sampled.variables[name] for name in wanted if name in sampled})
    attrs = sampled.attrs | sites.attrs
    if attrs.get(CLOCK) == "UTC" and inputs.local_zone:
        attrs = {"timezone": inputs.local_zone} | attrs
    return sites.assign_attrs(attrs)

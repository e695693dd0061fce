"""From the sites and the tables that `update` is given to each output's new measurements."""

import os
from typing import TypeAlias

import pandas as pd
import xarray as xr

from zsr_dask._checks import check_share, listing
from zsr_dask.data.problem import SiteInput, as_dataset
from zsr_dask.stations import updating
from zsr_dask.stations.effect import effect_of
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitted import FittedModel
from zsr_dask.training.supplying import check_weather, readings_in, with_layers, with_weather

MeansInput: TypeAlias = pd.DataFrame | str | os.PathLike[str]


def supplied(
    sites: xr.Dataset, model: FittedModel, weather: xr.Dataset | None, history: bool = False
) -> xr.Dataset:
    """The sites with the descriptors and the weather that they lack."""
    check_weather(weather, model.inputs)
    sites = with_layers(sites, model.inputs)
    return sites if weather is None else with_weather(sites, weather, model.inputs, history=history)


def new_measurements(
    model: Estimator,
    data: SiteInput | None,
    means: MeansInput | None,
    readings: xr.Dataset | None,
    weather: xr.Dataset | None,
    uncertainty: float,
    dayfirst: bool | None,
    encoding: str,
) -> dict[str, updating.Taught]:
    """The new measurements of each output that has any."""
    check_share("uncertainty", uncertainty)
    states = {str(one._state.inputs.y): one._state for one in model._each_output}
    sites, table = None if data is None else as_dataset(data), None
    if means is not None:
        sites, table = _read_means(states, sites, means, dayfirst, encoding)
    if sites is None:
        raise ValueError("Give the sites' side information: as data, or in the table of means.")
    outputs = [y for y in states if y in (sites if table is None else table)] or list(states)
    for y in outputs:
        sites = supplied(sites, states[y], weather, history=True)
    readings = readings_in(weather, outputs) if readings is None else readings
    taught = {y: updating.teach(states[y], sites, table, readings, uncertainty) for y in outputs}
    if not any(taught.values()):
        raise ValueError(
            f"There is no new reading of {listing(outputs)} to learn from: the model knows "
            "these sites' readings at these times already, or they have none. To correct a "
            "campaign, update the original model. To add to the stations' records, refit."
        )
    return {y: measurements for y, measurements in taught.items() if measurements}


def _read_means(
    states: dict[str, FittedModel],
    sites: xr.Dataset | None,
    means: MeansInput,
    dayfirst: bool | None,
    encoding: str,
) -> tuple[xr.Dataset | None, pd.DataFrame]:
    """The sites, with any side information that only the table has, and the table's means."""
    # Imported here, since the readers of files are no use to a worker that only fits.
    from zsr_dask.io.ingest.means import read_means

    if not isinstance(means, pd.DataFrame | str | os.PathLike):
        raise TypeError(f"means is a DataFrame or a path, not a {type(means).__name__}.")
    inputs = next(iter(states.values())).inputs
    coordinates = inputs.network.coordinates if inputs.network else ("lon", "lat")
    needed = [name for name in {*inputs.side, *coordinates} if sites is None or name not in sites]
    read = read_means(
        means,
        {y: state.inputs.units.get(y, "") for y, state in states.items()},
        timezone=(sites is not None and sites.attrs.get("timezone")) or inputs.local_zone or "UTC",
        amounts=[y for y, state in states.items() if effect_of(state).ratio],
        describe=sorted(needed),
        dayfirst=dayfirst,
        encoding=encoding,
    )
    if read.sites is None or sites is None:
        return read.sites if sites is None else sites, read.table
    if "target" in sites.dims:
        sites = sites.assign_coords(target=sites.get_index("target").astype(str))
    return sites.merge(read.sites, join="inner"), read.table

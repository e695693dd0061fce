"""What `zsr predict` makes of the options that name a limit."""

from collections import defaultdict
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import typer
import xarray as xr
from distributed import Client

from zsr_dask._archive import write_whole
from zsr_dask.cli.tables import print_table
from zsr_dask.data.periods import Thresholds, counted_in, limits_of
from zsr_dask.io.export import as_text
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitted import expected_count
from zsr_dask.training.outputs import together

SHOWN_SITES = 20
# Up to this many probabilities are held at once, so that counting need not work them out again.
_HELD = 2**23


def read_thresholds(given: list[str] | None) -> Thresholds:
    """The API's `threshold` for these options.

    >>> read_thresholds(["NO2=100", "NO2 = 200"])
    {'NO2': [100.0, 200.0]}
    """
    found = defaultdict(list)
    for text in given or ():
        name, _, value = text.rpartition("=")
        try:
            found[name.strip()].append(float(value))
        except ValueError:
            raise ValueError(
                f"--threshold takes a plain number, as 12.5 or NO2=200, not {text!r}."
            ) from None
    if "" in found and len(found) > 1:
        raise ValueError("Name the output in every --threshold, or in none.")
    return found.get("") or dict(found) or None


def chances(
    model: Estimator,
    sites: xr.Dataset,
    threshold: Thresholds,
    period: str,
    readings: xr.Dataset | None,
    client: Client | None,
) -> xr.Dataset:
    """A variable for each limit, such as NO2_above_200. Days also have their local `date`."""
    models: dict[str, Any] = {str(one._state.inputs.y): one for one in model._each_output}
    parts: dict[str, xr.DataArray] = {}
    for y, limits in limits_of(list(models), threshold, period).items():
        values = [limit.threshold for limit in limits]
        own = models[y].exceedance(sites, values, period, readings=readings)
        parts |= {_name(y, v): own.sel(threshold=v, drop=True) for v in values}
    found = together(parts).assign_attrs(period=period)
    if len(parts) * found.sizes["target"] * found.sizes["time"] <= _HELD:
        found = found.compute(scheduler=client)
    return found


def count_bounds(
    model: Estimator,
    sites: xr.Dataset,
    threshold: Thresholds,
    period: str,
    level: float,
    readings: xr.Dataset | None,
    counted: np.ndarray,
) -> dict[str, xr.Variable]:
    """The intervals of the counts in the times marked in `counted`, if the model can give them."""
    states = {str(one._state.inputs.y): one._state for one in model._each_output}
    bounds = {}
    for y, limits in limits_of(list(states), threshold, period).items():
        if states[y].fit.has_distribution("year"):
            values = np.array([limit.threshold for limit in limits], float)
            found = states[y].at(sites, readings).counts(values, period, level, counted)
            for value, end in product(values, ("lower", "upper")):
                bounds[f"{_name(y, value)}_{end}"] = found[end].sel(threshold=value).variable
    return bounds


def _name(y: str, threshold: float) -> str:
    return f"{y}_above_{threshold:.15g}"


def tell_counts(
    found: xr.Dataset, bounds: dict[str, xr.Variable], path: str | None, client: Client | None
) -> None:
    """Print the first sites' expected numbers of exceedances, and write all to any CSV file."""
    wanted = found if path else found.isel(target=slice(SHOWN_SITES))
    counts, sizes = xr.Dataset(), xr.Dataset()
    for name, own in wanted.items():
        count = expected_count(own)
        counts[name] = count.drop_vars("n")
        # With network readings, each output has its own gaps.
        sizes[f"n_{str(name).rpartition('_above_')[0]}"] = count["n"].variable
    if len(sizes) == 1:
        sizes = sizes.rename(dict.fromkeys(sizes, "n"))
    table: pd.DataFrame = (
        counts.assign(sizes).assign(bounds).compute(scheduler=client).to_dataframe()
    )
    table = table[[*sizes, *wanted, *bounds, "applicable"]].reset_index()
    typer.echo(f"\nExpected exceedances in n {counted_in(found.attrs['period'])}:")
    print_table(table.head(SHOWN_SITES).round(1).astype(dict.fromkeys(wanted, str)))
    if path:
        table = table.assign(target=table["target"].map(as_text)).rename(columns=as_text)
        write_whole(path, table.to_csv(index=False).encode())
        typer.echo(f"Wrote these for every site to {path}.")
    elif (more := found.sizes["target"] - SHOWN_SITES) > 0:
        typer.echo(f"And {more:,} more sites: --counts writes them all.")

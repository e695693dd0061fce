"""What `zsr predict` makes of the options that name a limit."""

from collections import defaultdict
from itertools import product
from typing import Any

import numpy as np
import typer
import xarray as xr
from distributed import Client

from zsr_dask._archive import write_whole
from zsr_dask.cli.tables import print_table
from zsr_dask.data.periods import Thresholds, counted_in, limits_of
from zsr_dask.io.export import as_text, write_predictions
from zsr_dask.io.parts import is_chance
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitted import expected_count
from zsr_dask.training.outputs import named_by_limit, together

SHOWN_SITES = 20
# Up to this many probabilities are held at once, so that counting need not work them out again.
HELD = 2**23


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


def counts_of_chances(found: xr.Dataset) -> xr.Dataset:
    """The expected count for each variable of chances, and of how many periods it is."""
    counts = xr.Dataset(attrs={"period": found.attrs["period"]})
    for name in filter(is_chance, found):
        count = expected_count(found[name])
        # With network readings, each output has its own gaps.
        counts[f"n_{str(name).rpartition('_above_')[0]}"] = count["n"].variable
        counts[name] = count.drop_vars("n")
    return counts


def counts_of_model(
    model: Estimator,
    sites: xr.Dataset,
    threshold: Thresholds,
    period: str,
    level: float | None,
    counted: np.ndarray,
    given: dict[str, Any],
) -> xr.Dataset:
    """As `counts_of_chances` in the times marked in `counted`, with intervals if there can be."""
    models = {str(one._state.inputs.y): one for one in model._each_output}
    parts: dict[str, xr.DataArray] = {}
    for y, limits in limits_of(list(models), threshold, period).items():
        passed = np.array([limit.threshold for limit in limits], float)
        possible = level if models[y]._state.fit.has_distribution("year") else None
        found = models[y]._at(sites, True, **given).counts(passed, period, possible, counted)
        found = found.reset_coords("n")
        parts[f"n_{y}"] = found["n"]
        parts |= named_by_limit(y, found["prediction"])
        for value, end in product(passed, ("lower", "upper") if possible else ()):
            ((name, bound),) = named_by_limit(y, found[end].sel(threshold=[value])).items()
            parts[f"{name}_{end}"] = bound
    return together(parts).assign_attrs(period=period)


def tell_counts(
    counts: xr.Dataset, sites: int, path: str | None, client: Client | None, overwrite: bool
) -> None:
    """Print the first of so many sites' expected numbers of exceedances, and write any file."""
    counts, periods = counts.compute(scheduler=client), counted_in(counts.attrs["period"])
    expected = [str(name) for name in counts if is_chance(name)]
    bounds = [name for name in counts if str(name).rpartition("_")[0] in expected]
    sizes = [name for name in counts if name not in (*expected, *bounds)]
    if len(sizes) == 1:
        counts, sizes = counts.rename({sizes[0]: "n"}), ["n"]
    table = counts.to_dataframe()[[*sizes, *expected, *bounds, "applicable"]].reset_index()
    typer.echo(f"\nExpected exceedances in n {periods}:")
    print_table(table.head(SHOWN_SITES).round(1).astype(dict.fromkeys(expected, str)))
    if path is None:
        if sites > SHOWN_SITES:
            typer.echo(f"And {sites - SHOWN_SITES:,} more sites: --counts writes them all.")
        return
    if path.lower().endswith(".csv"):
        table = table.assign(target=table["target"].map(as_text)).rename(columns=as_text)
        write_whole(path, table.to_csv(index=False).encode())
    else:
        # The writers take a name such as NO2_above_200 for that of a chance.
        names = {name: str(name).replace("_above_", f"_{periods}_over_") for name in counts}
        counts = counts[[*expected, *bounds, *sizes]].rename(names)
        write_predictions(counts, path, overwrite=overwrite, client=client)
    typer.echo(f"Wrote these for every site to {path}.")

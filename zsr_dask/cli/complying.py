"""The command that holds the monitors' readings, or a model's sites, to their limits."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from zsr_dask.cli.exposing import CellOptions, SiteOptions
from zsr_dask.cli.options import Overwrite, check_output, grouped

if TYPE_CHECKING:
    import pandas as pd

    from zsr_dask.data.law import LimitChoice

_FOR_A_MODEL = "weather", "readings", "accumulated", "side", "layer", "crs", "encoding"
_ONE_VARIABLE = "With --pollutant or limits of your own, name the one variable to judge."


def read_limits(given: list[str] | None) -> "LimitChoice":
    """The API's `limits` for these options.

    >>> read_limits(["day=50:35"]), read_limits(["who"])
    ([{'period': 'day', 'threshold': 50.0, 'allowed': 35}], 'who')
    """
    if not given or (len(given) == 1 and given[0].isalpha()):
        return given[0] if given else "EU"
    rows = []
    for text in given:
        if not (
            match := re.fullmatch(r"(\w+)=(-?\d+\.?\d*|-?\.\d+)(?::(\d+))?", "".join(text.split()))
        ):
            raise ValueError(
                f"--limits takes EU or WHO by itself, or limits such as year=40 and day=50:35, "
                f"where 35 days may be above 50. {text!r} is none of those."
            )
        period, threshold, allowed = match.groups("0")
        rows.append(
            {"period": period.lower(), "threshold": float(threshold), "allowed": int(allowed)}
        )
    return rows


@grouped
def compliance(
    store: Annotated[
        str,
        typer.Argument(
            help="A store of the stations' readings. With --model, a file or store of sites."
        ),
    ],
    variables: Annotated[
        list[str] | None,
        typer.Argument(help="What to judge, such as NO2. By default, every pollutant with limits."),
    ] = None,
    limits: Annotated[
        list[str] | None,
        typer.Option(
            help="EU (the default), WHO, or your own, such as year=40, or day=50:35 to allow 35 "
            "days. Your own may be repeated."
        ),
    ] = None,
    pollutant: Annotated[
        str | None, typer.Option(help="Which pollutant the variable is, if its name does not say.")
    ] = None,
    units: Annotated[
        str | None, typer.Option(help="The units, such as ppb, where the store has none.")
    ] = None,
    year: Annotated[int | None, typer.Option(help="The one year to judge.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A saved model, to give each site's chance of a breach.")
    ] = None,
    *,
    options: SiteOptions,
    table: Annotated[str | None, typer.Option(help="Write every row to this .csv.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Say which monitors met each limit in each year, or with --model which other sites did."""
    import pandas as pd

    from zsr_dask.cli.tables import print_table, write_table
    from zsr_dask.stations.breaches import EXCEEDED, MET, UNKNOWN

    if table:
        check_output(table, overwrite, (".csv",))
    chosen = read_limits(limits)
    if model:
        tables = _of_model(model, store, options, variables, chosen, pollutant, units, year)
    elif any(getattr(options, name) for name in _FOR_A_MODEL):
        raise ValueError("Weather and the options of a site table are for a model. Give --model.")
    else:
        tables = _of_monitors(store, options, variables, chosen, pollutant, units)
    if year:
        tables = {name: rows[rows["year"] == year] for name, rows in tables.items()}
        if all(rows.empty for rows in tables.values()):
            raise ValueError(f"The readings have no time in {year}.")
    for name, rows in tables.items():
        limit = ["year", "standard", "period", "threshold", "allowed"]
        sites = pd.DataFrame({word: rows["verdict"] == word for word in (MET, EXCEEDED, UNKNOWN)})
        unit = rows.attrs["units"]
        typer.echo(f"{name}{unit and f' in {unit}'}: {'sites' if model else 'stations'} by verdict")
        counts = sites.groupby([rows[key] for key in limit], sort=False, dropna=False).sum()
        counts = counts.reset_index().dropna(axis=1)
        print_table(counts.assign(threshold=counts["threshold"].map("{:g}".format)))
        typer.echo()
    each = (rows.assign(output=name, units=rows.attrs["units"]) for name, rows in tables.items())
    every = pd.concat(each, ignore_index=True)
    if len(breaches := every[every["verdict"] == EXCEEDED]) and not table:
        if pd.isna(last := breaches["year"].max()):
            typer.echo("Exceeded:")
        else:
            typer.echo(f"Exceeded in {last} (--table writes every year):")
            breaches = breaches[breaches["year"] == last]
        shown = ["output", "target", "standard", "period", "threshold", "allowed", "statistic"]
        breaches = breaches.filter([*shown, "chance"])
        print_table(breaches.assign(threshold=breaches["threshold"].map("{:g}".format)))
    write_table(every[["output", *every.columns.drop("output")]], table)


def _of_monitors(
    store: str,
    options: SiteOptions,
    variables: list[str] | None,
    chosen: "LimitChoice",
    pollutant: str | None,
    units: str | None,
) -> dict[str, "pd.DataFrame"]:
    """The rows of each variable of a store."""
    from zsr_dask.analysis.compliance import compliance as judge
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.data.law import pollutants_in
    from zsr_dask.data.sites import find_variable
    from zsr_dask.io.store import open_store

    data = open_store(store)
    if (pollutant or not isinstance(chosen, str)) and len(variables or ()) != 1:
        raise ValueError(_ONE_VARIABLE)
    names = variables or pollutants_in((name for name in data if data[name].ndim == 2), str(chosen))
    if not names:
        raise ValueError(f"No variable in {store} is named as a pollutant. Name the one to judge.")
    nbytes, tables = sum(find_variable(data, name).nbytes for name in names), {}
    with connect_for(nbytes, options.scheduler, options.workers) as client:
        for name in names:
            stated, zone = data[name].attrs.get("units") or units, data.attrs.get("timezone")
            tables[name] = judge(
                data[name], chosen, pollutant=pollutant, units=stated, timezone=zone, client=client
            )
    return tables


def _of_model(
    model: str,
    store: str,
    options: SiteOptions,
    variables: list[str] | None,
    chosen: "LimitChoice",
    pollutant: str | None,
    units: str | None,
    year: int | None,
) -> dict[str, "pd.DataFrame"]:
    """The rows of each output of a model."""
    from zsr_dask._checks import check_choice
    from zsr_dask.cli.predicting import outputs
    from zsr_dask.data.law import pollutants_in

    # Ozone's count is a mean over a year and the two before it.
    opened = options.opened(model, store, CellOptions(), year and year - 2, year, None, [])
    with opened as (fitted, sites, given):
        models, tables = dict(zip(outputs(fitted), fitted._each_output, strict=True)), {}
        if (pollutant or not isinstance(chosen, str)) and len(variables or models) != 1:
            raise ValueError(_ONE_VARIABLE)
        lawful = pollutants_in(models, chosen) if isinstance(chosen, str) else []
        for name in variables or lawful or models:
            check_choice("output", name, models)
            stated = models[name]._state.inputs.units.get(name) or units
            tables[name] = models[name].compliance(
                sites, chosen, pollutant=pollutant, units=stated, **given
            )
    return tables

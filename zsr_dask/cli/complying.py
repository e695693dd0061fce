"""The command that holds the monitors' readings to their limits."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from zsr_dask.cli.options import Overwrite, Scheduler, Workers, check_output

if TYPE_CHECKING:
    from zsr_dask.data.law import LimitChoice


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


def compliance(
    store: Annotated[str, typer.Argument(help="A store of the stations' readings.")],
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
    table: Annotated[str | None, typer.Option(help="Write every row to this .csv.")] = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Say which monitors met each limit and which exceeded it, year by year."""
    import pandas as pd

    from zsr_dask.analysis.compliance import EXCEEDED, MET, UNKNOWN
    from zsr_dask.analysis.compliance import compliance as judge
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.cli.tables import print_table, write_table
    from zsr_dask.data.law import pollutants_in
    from zsr_dask.data.sites import find_variable
    from zsr_dask.io.store import open_store

    if table:
        check_output(table, overwrite, (".csv",))
    chosen, data = read_limits(limits), open_store(store)
    if (pollutant or not isinstance(chosen, str)) and len(variables or ()) != 1:
        raise ValueError("With --pollutant or limits of your own, name the one variable to judge.")
    names = variables or pollutants_in((name for name in data if data[name].ndim == 2), str(chosen))
    if not names:
        raise ValueError(f"No variable in {store} is named as a pollutant. Name the one to judge.")
    nbytes, tables = sum(find_variable(data, name).nbytes for name in names), []
    with connect_for(nbytes, scheduler, workers) as client:
        for name in names:
            stated, zone = data[name].attrs.get("units") or units, data.attrs.get("timezone")
            rows = judge(
                data[name], chosen, pollutant=pollutant, units=stated, timezone=zone, client=client
            )
            tables.append(rows.assign(output=name, units=rows.attrs["units"]))
    for name, rows in zip(names, tables, strict=True):
        limit = ["year", "standard", "period", "threshold", "allowed"]
        stations = pd.DataFrame(
            {word: rows["verdict"] == word for word in (MET, EXCEEDED, UNKNOWN)}
        )
        typer.echo(
            f"{name}{f' in {unit}' if (unit := rows.attrs['units']) else ''}: stations by verdict"
        )
        counts = stations.groupby([rows[key] for key in limit], sort=False).sum().reset_index()
        print_table(counts.assign(threshold=counts["threshold"].map("{:g}".format)))
        typer.echo()
    every = pd.concat(tables, ignore_index=True)
    if len(breaches := every[every["verdict"] == EXCEEDED]) and not table:
        latest = breaches[breaches["year"] == breaches["year"].max()]
        typer.echo(f"Exceeded in {latest['year'].iloc[0]} (--table writes every year):")
        shown = ["output", "target", "standard", "period", "threshold", "allowed", "statistic"]
        print_table(latest[shown].assign(threshold=latest["threshold"].map("{:g}".format)))
    write_table(every[["output", *every.columns.drop("output")]], table)

"""The command that writes a report."""

from pathlib import Path
from typing import Annotated, Any

import typer

from zsr_dask.cli.options import (
    CheckpointFolder,
    Crs,
    Encoding,
    Overwrite,
    Period,
    Scheduler,
    SiteColumn,
    Threshold,
    Workers,
    check_output,
)


def report(
    source: Annotated[
        str, typer.Argument(help="An experiment's .toml file, or what `zsr evaluate --save` wrote.")
    ],
    output: Annotated[str, typer.Argument(help="The .html file to write.")] = "report.html",
    store: Annotated[
        str | None, typer.Option(help="A saved result's store, if it is no longer where it was.")
    ] = None,
    level: Annotated[float, typer.Option(help="The level of the prediction intervals.")] = 0.9,
    coordinates: Annotated[
        tuple[str, str] | None, typer.Option(help="The map's two variables, if not lon and lat.")
    ] = None,
    new_sites: Annotated[
        str | None,
        typer.Option(
            help="Sites to hold to their limits: a store, or a table. A table's sites get the "
            "stations' weather."
        ),
    ] = None,
    tubes: Annotated[
        str | None,
        typer.Option(help="A table of means, to show their worth and to predict new sites with."),
    ] = None,
    tube_sites: Annotated[
        str | None, typer.Option(help="The tubes' site table, unless --tubes describes them.")
    ] = None,
    dayfirst: Annotated[
        bool | None, typer.Option("--dayfirst/--monthfirst", help="Order in the tubes' 01/02/2020.")
    ] = None,
    site_column: SiteColumn = "station",
    crs: Crs = None,
    encoding: Encoding = None,
    threshold: Threshold = None,
    period: Period = "hour",
    units: Annotated[
        str | None, typer.Option(help="The output's units, such as ppb, if the store has none.")
    ] = None,
    overwrite: Overwrite = False,
    checkpoint: CheckpointFolder = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Write the page for the person who decides, from a saved result or an experiment."""
    from zsr_dask._checks import check_level
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.cli.exceeding import read_thresholds
    from zsr_dask.cli.experiment import read_experiment, run_experiment
    from zsr_dask.cli.predicting import is_table
    from zsr_dask.data.periods import limits_of
    from zsr_dask.evaluation.results import load_result
    from zsr_dask.io.store import open_store

    check_level(level)
    check_output(output, overwrite, (".html", ".htm"))
    for table in filter(None, [tubes, tube_sites]):
        is_table(table)  # A misspelt file is refused before the experiment runs.
    given, thresholds = None, read_thresholds(threshold)
    if not source.lower().endswith(".toml"):
        result = load_result(source, open_store(store) if store else None)
        record = result._runs()[0]._record
        nbytes = 8 * len(record.targets) * len(record.time) * (1 + len(record.inputs.sources))
    elif store:
        raise ValueError(f"--store is for a saved result. {source} names its own store.")
    else:
        given = read_experiment(Path(source), checkpoint)
        nbytes = given.nbytes
        # A mistaken limit is refused before the experiment runs.
        limits_of(given.problem._outputs, thresholds, period)
    sites = open_store(new_sites) if new_sites and not is_table(new_sites) else None
    with connect_for(nbytes + (sites.nbytes if sites else 0), scheduler, workers) as client:
        if given:
            result = run_experiment(given, client)
        reading = site_column, crs, encoding
        if new_sites and sites is None:
            sites = _from_table(new_sites, *reading, result, client)
        described = tube_sites and _from_table(tube_sites, *reading, result, client)
        result.report(
            output,
            level=level,
            coordinates=coordinates,
            new_sites=sites,
            threshold=thresholds,
            period=period,
            units=units,
            tubes=tubes,
            tube_sites=described if tube_sites else None,
            dayfirst=dayfirst,
            encoding=encoding or "utf-8",
            client=client,
        )
    typer.echo(f"Wrote {output}.")


def _from_table(
    path: str, column: str, crs: str | None, encoding: str | None, result: Any, client: Any
) -> Any:
    """A table's sites, with the weather of the stations that the result was made from."""
    from zsr_dask.cli.predicting import read_sites, with_side, with_weather

    first = result._runs()[0]
    searched = hasattr(first, "best_params")
    stations = (first._setup.problem if searched else first._problem)(client).data
    model = first.best_model if searched else first.models[0]
    sites = with_side(read_sites(path, column, model, crs, encoding), [], [], model, is_map=False)
    return sites if first._timeless else with_weather(sites, stations, model)

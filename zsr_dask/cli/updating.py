"""The commands that use a site's own readings: to update a model, and to fill gaps."""

from typing import Annotated

import typer

from zsr_dask.cli.options import (
    Crs,
    Encoding,
    Overwrite,
    Scheduler,
    SiteColumn,
    Workers,
    check_output,
)


def update(
    model: Annotated[str, typer.Argument(help="An AutoDSIL or DSIL that `zsr fit` saved.")],
    sites: Annotated[
        str,
        typer.Argument(help="A store of the campaign's readings or, with --means, a site table."),
    ],
    updated: Annotated[str, typer.Argument(help="Where to save the updated model.")],
    means: Annotated[
        str | None,
        typer.Option(help="A table of means, with the columns target, start, end and the output."),
    ] = None,
    weather: Annotated[
        str | None, typer.Option(help="A store of stations' weather, or a grid's .nc file.")
    ] = None,
    readings: Annotated[
        str | None, typer.Option(help="The network's store, if --weather is not it.")
    ] = None,
    site_column: SiteColumn = "station",
    dayfirst: Annotated[
        bool | None, typer.Option("--dayfirst/--monthfirst", help="Order in 01/02/2020.")
    ] = None,
    crs: Crs = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Teach a model a short campaign at new sites, or the means that diffusion tubes give."""
    from zsr_dask.cli import predicting
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.models.saving import load_model
    from zsr_dask.stations.effect import NO_EFFECT

    check_output(updated, overwrite)
    if not hasattr(fitted := load_model(model), "update"):
        raise ValueError(NO_EFFECT)
    data = predicting.read_sites(sites, site_column, fitted, crs, encoding)
    data = predicting.with_side(data, [], [], fitted, is_map=False)
    data, network = predicting.with_stores(data, weather, readings, fitted, history=True)
    with connect_for(predicting.size(data, network), scheduler, workers):
        taught = fitted.update(
            data, means, readings=network, dayfirst=dayfirst, encoding=encoding or "utf-8"
        )
    taught.save(updated)
    typer.echo(f"Saved {updated}, which knows these sites by their names and side information.")


def fill(
    model: Annotated[str, typer.Argument(help="An AutoDSIL or DSIL that `zsr fit` saved.")],
    store: Annotated[str, typer.Argument(help="A store of the stations' readings and weather.")],
    output: Annotated[str, typer.Argument(help="What to write: .csv, .parquet, .nc or .zarr.")],
    level: Annotated[float, typer.Option(help="The level of the intervals.")] = 0.9,
    readings: Annotated[
        str | None, typer.Option(help="The network's store, if STORE is only a part of it.")
    ] = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Write the stations' records with their gaps filled. The store stays as it is."""
    from zsr_dask.cli import predicting
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.io.export import write_predictions
    from zsr_dask.io.store import open_store
    from zsr_dask.models.saving import load_model

    check_output(output, overwrite, (".csv", ".parquet", ".nc", ".zarr"))
    if not hasattr(fitted := load_model(model), "fill"):
        raise ValueError(f"A {type(fitted).__name__} fills no gaps. Fit AutoDSIL or DSIL.")
    data, network = open_store(store), open_store(readings) if readings else None
    with connect_for(predicting.size(data, network), scheduler, workers) as client:
        filled = fitted.fill(data, level, readings=network)
        write_predictions(filled, output, overwrite=overwrite, client=client)
    typer.echo(f"Wrote {', '.join(map(str, filled))} at {len(data.target):,} stations to {output}.")

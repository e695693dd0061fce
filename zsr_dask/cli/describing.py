"""The command that describes sites from GIS layers."""

from typing import Annotated, Any

import typer

from zsr_dask.cli.options import (
    ExperimentFile,
    Overwrite,
    Scheduler,
    Workers,
    check_output,
)

# With fewer sites, starting workers takes about as long as they would save.
_MANY_SITES = 100_000


def describe(
    experiment: ExperimentFile,
    table: Annotated[
        str, typer.Argument(help="What to write: .csv, or any format that `zsr predict` writes.")
    ],
    sites: Annotated[
        str | None,
        typer.Option(
            help="A site table, a GIS file or a store. By default the experiment's store."
        ),
    ] = None,
    site_column: Annotated[
        str | None, typer.Option(help="The site table's column of names.")
    ] = None,
    crs: Annotated[
        str | None, typer.Option(help="The projection of the sites' eastings, such as EPSG:27700.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The site table's encoding, such as cp1252.")
    ] = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Write what the experiment's GIS layers hold around each station, or around other sites."""
    from contextlib import nullcontext

    from zsr_dask.cli.connect import connect
    from zsr_dask.cli.experiment import (
        _ASSESSMENT_KEYS,
        _KEYS,
        _READING,
        _named,
        _reading,
        read_layers,
    )
    from zsr_dask.cli.predicting import is_table
    from zsr_dask.io.export import ENDINGS, write_predictions
    from zsr_dask.io.layers import describe_sites
    from zsr_dask.io.sites import read_sites

    layers, store = read_layers(experiment)
    check_output(table, overwrite, ENDINGS)
    if (source := sites or store) is None:
        raise ValueError(f"{experiment} names no store. Give the sites to describe with --sites.")
    options = {"site_column": site_column, "crs": crs, "encoding": encoding}
    how: dict[str, Any] = {key: value for key, value in options.items() if value}
    # The experiment's settings are those of its own table, and an option outranks them.
    if not sites and is_table(source):
        with _reading(experiment) as document:
            given = _named("setting", document, [*_KEYS, *_ASSESSMENT_KEYS])
        how = {key: given[key] for key in _READING if key in given} | how
    places = read_sites(source, **how, side=[])
    count = places.sizes["target"]
    on_workers = scheduler or workers or count > _MANY_SITES
    with connect(scheduler, workers) if on_workers else nullcontext() as client:
        described = describe_sites(places, layers, client=client)
    positions = {name: ("target", places[name].values) for name in ("lon", "lat")}
    write_predictions(described.assign_coords(positions), table, overwrite=overwrite)
    typer.echo(f"Wrote {len(described):,} descriptors of {count:,} sites to {table}.")

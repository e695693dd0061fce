"""The commands that inspect a store."""

from typing import Annotated

import typer

from zsr_dask.cli.options import Scheduler, Workers

Store = Annotated[str, typer.Argument(help="The store: a folder or an s3:// URL.")]


def info(store: Store) -> None:
    """Show a store's stations, its span, and the coverage of each variable."""
    from zsr_dask._checks import listing
    from zsr_dask.io.store import describe_store, open_store

    data = open_store(store)
    time = data.get_index("time")
    zone = " UTC" if time.dtype.kind == "M" else ""
    side = [name for name, array in data.data_vars.items() if array.dims == ("target",)]
    typer.echo(f"Stations: {data.sizes['target']:,} ({listing(data['target'].values, most=20)})")
    typer.echo(f"Span: {time[0]} to {time[-1]}{zone}, {len(time):,} steps")
    typer.echo(f"Time zone: {data.attrs.get('timezone', 'unknown')}")
    typer.echo(f"Side information: {listing(side, most=30) or 'none'}\n")
    table = describe_store(store).rename(columns={"targets": "stations"})
    typer.echo(table.to_string(formatters={"readings": "{:,}".format, "coverage": "{:.1%}".format}))


def verify(store: Store, scheduler: Scheduler = None, workers: Workers = None) -> None:
    """Read a whole store, and list its missing or damaged chunks. Exits with 1 if it has any."""
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.io.store import open_store, verify_store

    with connect_for(open_store(store).nbytes, scheduler, workers) as client:
        faults = verify_store(store, client=client)
    if faults.empty:
        typer.echo("Every chunk is present and sound.")
        return
    for fault in faults.itertuples():
        typer.echo(f"{fault.variable} {fault.target} {fault.start} to {fault.end}: {fault.fault}")
    typer.echo(f"Missing or damaged chunks: {len(faults)}. Restore a copy, or ingest a new store.")
    raise typer.Exit(1)

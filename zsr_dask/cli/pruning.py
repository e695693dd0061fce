"""`zsr prune`: freeing the space of old versions and of killed writes."""

from typing import Annotated

import typer


def prune(
    store: Annotated[
        str, typer.Argument(help="A store, or a folder of outputs: a local path or an s3:// URL.")
    ],
    keep: Annotated[
        str | None,
        typer.Option(help="Spare the versions that jobs opened within this time, such as 7d."),
    ] = None,
) -> None:
    """Delete a store's old versions, and stale .partial files in it and beside it."""
    from zsr_dask.io.store import prune_store

    typer.echo(prune_store(store, keep))

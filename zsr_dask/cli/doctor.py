"""`zsr doctor`: whether a cluster can run an experiment."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from zsr_dask.cli.options import CheckpointFolder, Scheduler, Workers


def doctor(
    experiment: Annotated[
        Path | None,
        typer.Argument(
            help="Also check the store and the memory of this experiment or assessment."
        ),
    ] = None,
    output: Annotated[
        str | None, typer.Option(help="Also check that this folder or s3:// URL is writable.")
    ] = None,
    assess: Annotated[
        bool, typer.Option("--assess", help="The file is an assessment's, so it needs no features.")
    ] = False,
    checkpoint: CheckpointFolder = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Check a cluster before a long run. Exits with 1 if a check fails."""
    from zsr_dask.cli import checks
    from zsr_dask.cli.connect import connect
    from zsr_dask.cli.exits import CHECK_FAILED, UNREACHABLE, explain
    from zsr_dask.cli.experiment import read_either

    given = read_either(experiment, assess, checkpoint) if experiment else None
    with connect(scheduler, workers) as client:

        def passes(name: str, check: Callable[..., str], *args: Any) -> bool:
            try:
                typer.echo(f"ok    {name}: {check(client, *args)}")
            except Exception as error:
                explained = explain(error)
                if explained is None or explained[0] == UNREACHABLE:
                    raise
                typer.echo(f"FAIL  {name}: {explained[1]}")
                return False
            return True

        # The other checks run this package's code on the workers.
        if not (passes("cluster", checks.cluster) and passes("versions", checks.versions)):
            raise typer.Exit(CHECK_FAILED)
        folders = {"output": output, "checkpoint": given and given.checkpoint}
        results = [passes(name, checks.writable, url) for name, url in folders.items() if url]
        if given:
            readable = passes("store", checks.readable, given.problem)
            results.append(readable and passes("memory", checks.memory, given))
    if not all(results):
        raise typer.Exit(CHECK_FAILED)

"""The cluster that a command runs on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from distributed import Client, LocalCluster

Scheduler = Annotated[
    str | None,
    typer.Option(help="Address of a Dask scheduler. Without it a local cluster starts."),
]
Workers = Annotated[
    int | None,
    typer.Option(min=1, help="Worker processes of the local cluster. One per core by default."),
]


@contextmanager
def connect(scheduler: str | None, workers: int | None) -> Iterator[Client]:
    """A client of the named scheduler, or of a new local cluster."""
    if scheduler is not None:
        with Client(scheduler, timeout=10) as client:
            yield client
        return
    # A Dask port runs any code sent to it, so every listener stays on loopback.
    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client

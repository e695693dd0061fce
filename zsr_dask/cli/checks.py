"""The checks of `zsr doctor`. Each returns what it found, or raises what is wrong."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import cloudpickle
from dask.utils import format_bytes
from distributed import Client

from zsr_dask import __version__
from zsr_dask._checks import listing
from zsr_dask._files import filesystem, names_in
from zsr_dask.cli.exits import explain
from zsr_dask.cli.experiment import Experiment
from zsr_dask.cluster.executor import check_versions, check_visible, least_memory, open_executor
from zsr_dask.data.loading import problem_batches
from zsr_dask.data.problem import Fold, Problem
from zsr_dask.data.rows import RowSource, TimeGroups
from zsr_dask.io.layer_files import Shapes
from zsr_dask.io.layers import RecordedLayers
from zsr_dask.io.store.repository import is_remote, locate
from zsr_dask.training.fitting import plan_task
from zsr_dask.training.options import posed, sample_weights
from zsr_dask.training.search import SearchStrategy, describe

# For a map, a worker holds about this many bytes for each measured site, and for each shape and
# point of the layers, which it has as they came, unpacked, and projected.
_SITE_BYTES, _SHAPE_BYTES, _POINT_BYTES = 32_000, 1_200, 100
_ANSWER_SECONDS = 60


def cluster(client: Client) -> str:
    threads = client.nthreads()
    address = client.scheduler.address
    if not threads:
        raise ValueError(f"{address} answers, but has no workers. Look at the workers' logs.")
    channel = "mutual TLS" if address.startswith("tls://") else "not encrypted"
    return f"{address} ({channel}), workers: {len(threads)}, threads: {sum(threads.values())}"


def versions(client: Client) -> str:
    check_versions(client)
    return f"zsr-dask {__version__} and matching libraries everywhere"


def readable(client: Client, problem: Problem) -> str:
    if (location := problem.data.encoding.get("source")) is None:
        return "the table is read here, and sent to the workers"
    check_visible(client, location)
    # One value will do, and the same tasks read it as read the rows.
    output = problem.data.variables[problem._outputs[0]]
    first = cloudpickle.dumps(output[(slice(1),) * output.ndim])
    _on_every_worker(client, f"read {location}", _read, first)
    return f"every worker reads {location}"


def writable(client: Client, folder: str) -> str:
    location = locate(folder)
    if is_remote(location):
        # Some servers make a missing bucket at the first write, which would hide a misspelling.
        names_in(location)
    else:
        # Write beside a folder that is yet to be made, so as to leave nothing behind.
        location = str(next(p for p in [Path(location), *Path(location).parents] if p.exists()))
    with _probe(location) as name:
        _on_every_worker(client, f"write to {folder}", _write_beside, location, name)
    return f"this process and every worker write to {folder}"


def memory(client: Client, experiment: Experiment) -> str:
    """Reads the rows once: what a solver needs depends on how many are complete."""
    grid = SearchStrategy(experiment.model, experiment.grid)
    problem = posed(experiment.problem, grid.candidates)
    groups, threads = TimeGroups(len(problem.time)).labels, max(client.nthreads().values())
    with open_executor(client) as runner:
        sizes = [batch.nbytes for batch in problem_batches(problem, groups, runner)]
        has, needs = runner.capacity.memory, least_memory(threads, max(sizes), _map_bytes(problem))
        # Rounded up, so that workers of the size that is printed pass.
        figure = f"worker needs about {math.ceil(needs / 2**20)} MiB to fit and to map"
        if needs > has:
            raise ValueError(
                f"A {figure}, and the smallest has {format_bytes(has)}. Give each worker more "
                "memory or fewer threads."
            )
        rows = RowSource(problem, [], runner, keep=False)
        whole = [(problem._outputs[0], Fold.everything(problem))]
        ((everything, _),) = rows.split(whole, sample_weights(grid.candidates))
        for position in grid.usable:
            if isinstance(route := plan_task(rows, everything, grid.models[position]), Exception):
                point = grid.points[position]
                raise ValueError(f"With {describe(point)}: {route}" if point else str(route))
    return (
        f"{rows.n_rows:,} rows take {format_bytes(sum(sizes))}; a {figure}, and has "
        f"{format_bytes(has)}; the solver fits"
    )


def _map_bytes(problem: Problem) -> int:
    """What a worker holds of a map's model and layers, whichever tile it is on."""
    nbytes = _SITE_BYTES * len(problem.targets)
    if problem._inputs.layers:
        for plan in RecordedLayers.read(problem._inputs.layers, problem.data).plans:
            if isinstance(plan.content, Shapes):
                points = plan.content.shapes.count_coordinates()
                nbytes += _SHAPE_BYTES * len(points) + _POINT_BYTES * int(points.sum())
    return nbytes


def _on_every_worker(
    client: Client, action: str, function: Callable[..., None], *args: Any
) -> None:
    faults = {a: fault for a, fault in client.run(_attempt, function, *args).items() if fault}
    if faults:
        cause = next(iter(faults.values()))
        raise ValueError(f"Workers {listing(faults, most=3)} cannot {action}: {cause}")


async def _attempt(function: Callable[..., None], *args: Any) -> str | None:
    """Why it failed, if it did. In a thread, so that the worker goes on answering its probes."""
    try:
        await asyncio.wait_for(asyncio.to_thread(function, *args), _ANSWER_SECONDS)
    except TimeoutError:
        return f"no answer in {_ANSWER_SECONDS} s. Check the workers' network."
    except Exception as error:
        explained = explain(error)
        return explained[1] if explained else repr(error)
    return None


def _read(variable: bytes) -> None:
    # Unpacked here, so that a failure to open its file is reported like any other.
    cloudpickle.loads(variable).compute(scheduler="sync")


@contextmanager
def _probe(folder: str) -> Iterator[str]:
    """The name of a small file that is in the folder for the time being."""
    name = f".zsr-doctor-{uuid4().hex}"
    files, path = filesystem(f"{folder}/{name}")
    files.pipe_file(path, b"zsr doctor")
    try:
        yield name
    finally:
        files.rm_file(path)


def _write_beside(folder: str, name: str) -> None:
    files, path = filesystem(f"{folder}/{name}")
    with _probe(folder):
        if not files.exists(path):
            raise ValueError("it is not shared. Use S3, or a file system that they all mount.")

"""One interface for running tasks, on a Dask cluster or in this process."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from uuid import uuid4
from weakref import WeakSet

import dask
from distributed import Client, Future, as_completed, get_worker
from distributed.system import MEMORY_LIMIT

from zsr_dask.cluster.memory import reuse_freed_pages
from zsr_dask.cluster.preflight import check_versions
from zsr_dask.cluster.threads import one_blas_thread

logger = logging.getLogger(__name__)

# A task's result to come. It may be an argument of another task, alone or in a list.
Handle = Any


@dataclass(frozen=True)
class Capacity:
    """What the workers offer: their number, their threads in all, and the least memory of one."""

    workers: int
    threads: int
    memory: int


class Runner(ABC):
    """Runs tasks. Get one from `open_runner`."""

    capacity: Capacity

    @abstractmethod
    def submit(self, function: Callable[..., Any], *args: Any, group: str | None = None) -> Handle:
        """Schedule `function(*args)`. The tasks of one group are spread over the workers."""

    @abstractmethod
    def submit_graph(self, graph: Mapping[Any, Any], keys: list[Any]) -> list[Handle]:
        """Schedule some keys of a Dask graph."""

    @abstractmethod
    def completed(self, handles: Sequence[Handle]) -> Iterator[tuple[int, Any]]:
        """Yield each task's position and result as it finishes, or raise its exception."""

    def gather(self, handles: Sequence[Handle]) -> list[Any]:
        """The results of the tasks, in order."""
        results = dict(self.completed(handles))
        return [results[position] for position in range(len(handles))]


def _run(function: Callable[..., Any], *args: Any) -> Any:
    reuse_freed_pages()
    with one_blas_thread():
        return function(*args)


class _Deferred:
    """A local task. It runs when first asked for, so that progress can be shown between tasks."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call: tuple[Any, ...] = (function, *args)

    def result(self) -> Any:
        if self._call:
            self._value = _run(*map(_resolve, self._call))
            self._call = ()
        return self._value


def _resolve(argument: Any) -> Any:
    if isinstance(argument, list):
        return [item.result() if isinstance(item, _Deferred) else item for item in argument]
    return argument.result() if isinstance(argument, _Deferred) else argument


class LocalRunner(Runner):
    """Runs tasks one after another in this process."""

    capacity = Capacity(workers=1, threads=1, memory=MEMORY_LIMIT)

    def submit(self, function: Callable[..., Any], *args: Any, group: str | None = None) -> Handle:
        return _Deferred(function, *args)

    def submit_graph(self, graph: Mapping[Any, Any], keys: list[Any]) -> list[Handle]:
        return list(dask.get(graph, keys))

    def completed(self, handles: Sequence[Handle]) -> Iterator[tuple[int, Any]]:
        return enumerate(handle.result() for handle in handles)


class ClusterRunner(Runner):
    """Runs tasks on a cluster. Nothing is scattered, so Dask can redo what a lost worker held."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._futures: WeakSet[Future] = WeakSet()
        if not client.nthreads():
            logger.warning("The cluster has no workers yet: waiting for one.")
            client.wait_for_workers(1)
        check_versions(client)
        workers = client.scheduler_info(n_workers=-1)["workers"]
        self.capacity = Capacity(
            workers=len(workers),
            threads=sum(worker["nthreads"] for worker in workers.values()),
            memory=min(worker["memory_limit"] or MEMORY_LIMIT for worker in workers.values()),
        )

    def submit(self, function: Callable[..., Any], *args: Any, group: str | None = None) -> Handle:
        # Dask queues the tasks of a large group and hands each to the next free worker. Naming
        # workers instead would strand the tasks once all of those workers had gone.
        name, token = function.__name__.strip("_"), uuid4().hex
        key = f"{name}-{token}" if group is None else (f"{name}-{group}", token)
        future = self.client.submit(_run, function, *args, key=key)
        self._futures.add(future)
        return future

    def submit_graph(self, graph: Mapping[Any, Any], keys: list[Any]) -> list[Handle]:
        return list(self.client.get(graph, keys, sync=False))

    def completed(self, handles: Sequence[Handle]) -> Iterator[tuple[int, Any]]:
        positions = {future.key: position for position, future in enumerate(handles)}
        for futures in as_completed(handles, loop=self.client.loop).batches():
            for future, result in zip(futures, self.client.gather(futures), strict=True):
                yield positions[future.key], result

    def cancel(self) -> None:
        """Cancel every task of this runner that is still wanted."""
        if self.client.status == "running":
            self.client.cancel(list(self._futures))


def current_client(client: Client | None) -> Client | None:
    """The given client, else the current one, else None."""
    if client is not None:
        if not isinstance(client, Client):
            raise TypeError(
                f"client must be a dask.distributed.Client, not {client!r}. "
                "For an address or a cluster, pass Client(that)."
            )
        return client
    try:
        get_worker()
    except ValueError:
        pass
    else:
        return None  # A task that waits for other tasks can deadlock its cluster.
    try:
        return Client.current()
    except ValueError:
        return None


@contextmanager
def open_runner(client: Client | None) -> Iterator[Runner]:
    """A runner on `current_client(client)`. An error or Ctrl-C cancels its tasks."""
    client = current_client(client)
    if client is None:
        yield LocalRunner()
        return
    runner = ClusterRunner(client)
    try:
        yield runner
    except BaseException:
        runner.cancel()
        raise

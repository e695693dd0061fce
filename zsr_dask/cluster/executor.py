"""Running tasks on a Dask cluster or in this process, with their memory, threads and progress."""

import ctypes
import logging
import os
import platform
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from html import escape
from importlib import import_module
from threading import Condition, Lock
from typing import Any
from uuid import uuid4
from weakref import WeakSet

import dask
from distributed import Client, Future, as_completed, get_worker
from distributed.system import MEMORY_LIMIT
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from threadpoolctl import ThreadpoolController

from zsr_dask._checks import SHARE_THE_DATA, listing

_changed = Condition()
_reserved = 0


@contextmanager
def reserve(nbytes: int, room: int) -> Iterator[None]:
    """Wait until `nbytes` more fit in this process's `room`, and hold them."""
    global _reserved
    with _changed:
        _changed.wait_for(lambda: _reserved == 0 or _reserved + nbytes <= room)
        _reserved += nbytes
    try:
        yield
    finally:
        with _changed:
            _reserved -= nbytes
            _changed.notify_all()


@cache
def reuse_freed_pages() -> None:
    """Let glibc keep about one batch of freed memory, on a worker with Dask's default setting.

    That setting returns every array to the system at once, and faulting the pages back in then
    takes 40% of each pass. Any other value of it is the user's choice, and stands.
    """
    if platform.libc_ver()[0] == "glibc" and os.environ.get("MALLOC_TRIM_THRESHOLD_") == "65536":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, mebibytes in (trim_threshold, 128), (top_pad, 64), (mmap_threshold, 16):
            ctypes.CDLL(None).mallopt(option, mebibytes * 2**20)


_lock = Lock()
_limit = ExitStack()
_holders = 0


@cache
def _controller() -> ThreadpoolController:
    # Finding the loaded libraries takes milliseconds, too long to repeat in every task.
    import_module("scipy.linalg")  # It has a BLAS of its own, which a later task may load.
    return ThreadpoolController().select(user_api="blas")


def _give_up_control() -> None:
    # In threadpoolctl 3.8, the thread that sets OpenBLAS's limit is the only one heard until it
    # leaves a `with` block of limits. The first task in and the last out may be on two threads.
    with _controller().limit():
        pass


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is per process, so the last task out restores it.

    Every numerical task runs inside this, so it is also where a worker gets `reuse_freed_pages`.
    """
    global _holders
    reuse_freed_pages()
    with _lock:
        if _holders == 0:
            _limit.callback(_controller().limit(limits=1).restore_original_limits)
            _give_up_control()
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _limit.close()
                _give_up_control()


# Tasks carry objects of these packages, which another release may misread.
_PACKAGES = ["zsr_dask", "dask", "distributed", "numpy", "pandas", "scipy", "sklearn", "xarray"]


def _release(package: str, version: str | None) -> list[str]:
    parts = str(version).split(".")
    return parts if package == "zsr_dask" else parts[:2]


def check_versions(client: Client) -> None:
    """Refuse a cluster with another zsr-dask, or another minor release of what it builds on."""
    packages = _PACKAGES

    # Nested, so that it travels by value to a worker that lacks this package.
    def versions() -> dict[str, str]:
        found = {"python": platform.python_version()}
        for package in packages:
            with suppress(ImportError):
                found[package] = import_module(package).__version__
        return found

    ours, others = versions(), {"the scheduler": client.run_on_scheduler(versions)}
    workers = client.run(versions, on_error="ignore")
    others |= {f"worker {address}": theirs for address, theirs in workers.items()}
    differences = {
        package: f"{package} is {version} here but {theirs.get(package, 'not installed')} on {name}"
        for name, theirs in others.items()
        for package, version in ours.items()
        if _release(package, theirs.get(package)) != _release(package, version)
    }
    if differences:
        raise ValueError(
            f"The client and the cluster run different versions: {'; '.join(differences.values())}."
            " Install the same versions everywhere and restart the cluster."
        )


def check_visible(client: Client, path: str) -> None:
    """Refuse a local path that exists here but not on every worker."""
    if not os.path.exists(path):  # noqa: PTH110 (it may be a URL)
        return
    found = client.run(os.path.exists, path, on_error="ignore")
    if blind := [address for address, seen in found.items() if not seen]:
        raise ValueError(f"Workers {listing(blind, most=3)} cannot see {path}. {SHARE_THE_DATA}")


logger = logging.getLogger(__name__)
progress_log = logging.getLogger("zsr_dask.cluster.progress")

# A task's result to come. It may be an argument of another task, alone or in a list.
Handle = Any

# What a worker holds before any work: the libraries, and freed memory that it keeps for reuse.
_IDLE_BYTES = 550 * 2**20
# What a thread works in. AutoDSIL's subsample and a map's tiles are sized to fit it, and a batch of
# rows is held this many times over: as raw columns, as features, as blocks and as a pass sees it.
_THREAD_BYTES, _BATCH_COPIES = 300 * 2**20, 4
# Shares of a worker's memory. Dask kills it at 95%. Some data is kept however small it is.
_USABLE, LEAST_SPARE = 0.9, 0.1


def least_memory(threads: float, batch: int = 0, held: int = 0) -> int:
    """The bytes that a worker needs, for batches of rows of this size or to hold a model."""
    working = _IDLE_BYTES + held + threads * max(_THREAD_BYTES, _BATCH_COPIES * batch)
    return int(working / (_USABLE - LEAST_SPARE))


@dataclass(frozen=True)
class Capacity:
    """What the workers offer: their number, their threads in all, and the least memory of one."""

    workers: int
    threads: int
    memory: int

    def spare(self, batch: int = 0) -> int:
        """The bytes in which a worker can keep data, while it works on batches of this size."""
        beyond = max(self.memory - least_memory(self.threads / self.workers, batch), 0)
        return int(_USABLE * beyond + LEAST_SPARE * (self.memory - beyond))


class Executor(ABC):
    """Runs tasks. Get one from `open_executor`."""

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


class LocalExecutor(Executor):
    """Runs tasks one after another in this process."""

    capacity = Capacity(workers=1, threads=1, memory=MEMORY_LIMIT)

    def submit(self, function: Callable[..., Any], *args: Any, group: str | None = None) -> Handle:
        return _Deferred(function, *args)

    def submit_graph(self, graph: Mapping[Any, Any], keys: list[Any]) -> list[Handle]:
        return list(dask.get(graph, keys))

    def completed(self, handles: Sequence[Handle]) -> Iterator[tuple[int, Any]]:
        return enumerate(handle.result() for handle in handles)


class ClusterExecutor(Executor):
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
        """Cancel every task of this executor that is still wanted."""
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
def open_executor(client: Client | None) -> Iterator[Executor]:
    """An executor on `current_client(client)`. An error or Ctrl-C cancels its tasks."""
    client = current_client(client)
    if client is None:
        yield LocalExecutor()
        return
    executor = ClusterExecutor(client)
    try:
        yield executor
    except BaseException:
        executor.cancel()
        raise


Advance = Callable[[int], None]


@contextmanager
def progress_bar(label: str, total: int, show: bool = True) -> Iterator[Advance]:
    """Yield a function to call with the number of steps just finished."""
    console = Console(stderr=True)
    if not show or total == 0:
        yield lambda steps: None
    elif console.is_jupyter:
        yield _throttled(total, 0.2, _notebook_bar(label, total))
    elif console.is_terminal:
        columns = TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn()
        with Progress(*columns, TimeElapsedColumn(), console=console, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total)
            yield lambda steps: bar.advance(task, steps)
    else:
        yield _throttled(total, 10, lambda done: progress_log.info("%s: %d/%d", label, done, total))


def _notebook_bar(label: str, total: int) -> Callable[[int], None]:
    # Plain HTML, because rich's live display needs ipywidgets, which many notebooks lack.
    from IPython.display import display

    def content(done: int) -> dict[str, str]:
        bar = f'<progress value="{done}" max="{total}"></progress>'
        return {
            "text/html": f"{escape(label)} {bar} {done}/{total}",
            "text/plain": f"{label} {done}/{total}",
        }

    handle = display(content(0), raw=True, display_id=True)
    return lambda done: handle.update(content(done), raw=True)


def _throttled(total: int, seconds: float, report: Callable[[int], None]) -> Advance:
    done, last = 0, time.monotonic()

    def advance(steps: int) -> None:
        nonlocal done, last
        done += steps
        if done == total or time.monotonic() - last >= seconds:
            report(done)
            last = time.monotonic()

    return advance

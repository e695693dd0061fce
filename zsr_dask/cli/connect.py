"""The cluster that a command runs on."""

import asyncio
import logging
import multiprocessing
import signal
import ssl
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import dask
from dask.utils import parse_timedelta
from distributed import Client, LocalCluster, Security, Worker
from distributed.comm.core import CommClosedError

logger = logging.getLogger(__name__)

# Below this, starting the workers takes about as long as they would save.
_SMALL_BYTES = 64 * 10**6
_TLS_SETTINGS = "DASK_DISTRIBUTED__COMM__TLS__CA_FILE, ...__CLIENT__CERT and ...__CLIENT__KEY"


@contextmanager
def connect_for(nbytes: int, scheduler: str | None, workers: int | None) -> Iterator[Client | None]:
    """`connect` for work on this much data. Small data gets no cluster unless one is asked for."""
    if nbytes < _SMALL_BYTES and scheduler is None and workers is None:
        logger.info("The data is small, so no cluster starts. --workers starts one.")
        yield None
        return
    with connect(scheduler, workers) as client:
        yield client


@contextmanager
def connect(scheduler: str | None, workers: int | None) -> Iterator[Client]:
    """A client of the named scheduler, or of a new local cluster."""
    _hide_lost_connections()
    if scheduler is not None:
        seconds = parse_timedelta(dask.config.get("zsr.connect-timeout", "10s"))
        with _remote_client(scheduler, seconds) as client:
            if workers:
                _await_workers(client, workers, seconds)
            try:
                yield client
            except Exception as error:
                # A lost scheduler surfaces as any of several errors, by what was under way.
                if client.status != "running":
                    raise CommClosedError from error
                raise
        return
    with ExitStack() as running:
        with _ctrl_c_put_off():
            # A Dask port runs any code sent to it, so every listener stays on loopback.
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                silence_logs=logging.ERROR,
                preload=[*dask.config.get("distributed.worker.preload"), __name__],
            )
            client = running.enter_context(Client(running.enter_context(cluster)))
        yield client


def dask_setup(worker: Worker) -> None:
    """Prepare a local worker. A terminal sends it Ctrl-C too, but the command will close it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _hide_lost_connections()


@contextmanager
def _ctrl_c_put_off() -> Iterator[None]:
    """Act on Ctrl-C only afterwards, and keep it from the processes that start meanwhile.

    A cluster that is half started cannot close without tracebacks.
    """
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield
        return
    # The first lock starts multiprocessing's resource tracker, which unblocks the signal.
    multiprocessing.get_context("spawn").Lock()
    pressed: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        signal.signal(signal.SIGINT, handler)
    if pressed:
        signal.raise_signal(signal.SIGINT)


def _hide_lost_connections() -> None:
    # Dask's threads log a lost connection with tracebacks, even after the client has closed.
    for name in "client", "batched", "core", "utils", "worker":
        logging.getLogger(f"distributed.{name}").addFilter(_is_no_lost_connection)


def _is_no_lost_connection(record: logging.LogRecord) -> bool:
    """False for Dask's own account of a lost connection, which the command reports in one line."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, OSError | asyncio.CancelledError)


def _remote_client(address: str, seconds: float) -> Client:
    if address.startswith("tls://"):
        _check_certificate(address)
    logger.info("Connecting to the scheduler at %s, for up to %g s.", address, seconds)
    try:
        return Client(address, timeout=seconds)
    except (CommClosedError, ssl.SSLError) as error:
        raise PermissionError(
            f"The scheduler at {address} did not accept the connection ({error}). If it uses TLS, "
            f"begin the address with tls:// and give its own certificates in {_TLS_SETTINGS}."
        ) from None
    except OSError as error:
        raise ConnectionError(
            f"No scheduler answered at {address} within {seconds:g} s. Check the address, that "
            "the scheduler is running, and that no network policy or firewall is in the way."
        ) from error


def _check_certificate(address: str) -> None:
    try:
        if Security().get_connection_args("client")["ssl_context"] is not None:
            return
        why = "none is configured"
    except OSError as error:
        why = f"its files cannot be used ({error})"
    raise ValueError(
        f"{address} needs a client certificate, and {why}. Name the files in {_TLS_SETTINGS}."
    )


def _await_workers(client: Client, count: int, seconds: float) -> None:
    """The cache is sized for the workers present at the start, so let them all arrive."""
    if (present := len(client.nthreads())) < count:
        logger.warning("Waiting up to %g s for %d workers: %d so far.", seconds, count, present)
    try:
        client.wait_for_workers(count, timeout=seconds)
    except TimeoutError:
        if not (present := len(client.nthreads())):
            raise ConnectionError(
                f"No worker joined the scheduler within {seconds:g} s. Look at the workers' "
                "logs, and at whether the machines have room for them."
            ) from None
        logger.warning("Only %d of %d workers have joined: going on with those.", present, count)

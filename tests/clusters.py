"""Clusters of real worker processes that are quick to start and cheap to leave idle."""

import multiprocessing
import multiprocessing.forkserver
from contextlib import contextmanager
from functools import cache

import dask
from distributed import Client, LocalCluster
from distributed.cli import dask_worker

# At Dask's own rates of self-inspection, each idle process takes a twentieth of a core.
QUIET = {
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
    "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "1s",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}


@cache
def _start_method():
    """Where it can be, the package is imported once, by a process that forks the workers."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return "spawn"
    multiprocessing.set_forkserver_preload(["zsr_dask"])
    multiprocessing.forkserver.ensure_running()
    return "forkserver"


@contextmanager
def local_client(**options):
    """A client of a new cluster on loopback. Its workers get later variables only by `env=`.

    It is not the default client, so `client=None` still means no cluster.
    """
    options = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"} | options
    with dask.config.set({"distributed.worker.multiprocessing-method": _start_method()}):
        cluster = LocalCluster(host="127.0.0.1", **options)
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


def start_worker(address):
    """A worker process that no nanny restarts."""
    process = multiprocessing.get_context(_start_method()).Process(target=_work, args=[address])
    process.start()
    return process


def _work(address):
    loopback = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    dask_worker.main([address, "--no-nanny", "--nthreads=1", *loopback])

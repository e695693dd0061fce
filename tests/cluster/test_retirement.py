"""A worker with the chart's preload always ends on SIGTERM, whatever its scheduler is doing."""

import signal
from contextlib import ExitStack

import pytest
from distributed import Client, fire_and_forget

from tests.deploy.image import PROGRAMS, container_env
from tests.deploy.programs import Process, free_ports

pytestmark = pytest.mark.system


@pytest.fixture
def cluster(tmp_path):
    """The scheduler's address, its process and its worker's."""
    (port,) = free_ports(1)
    address = f"tcp://127.0.0.1:{port}"
    with ExitStack() as stack:

        def start(name, *words):
            local = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
            env = container_env(tmp_path) | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "3s"}
            command = [*PROGRAMS["dask"], name, *words, *local]
            return stack.enter_context(Process(command, tmp_path / name, cwd=tmp_path, env=env))

        scheduler = start("scheduler", f"--port={port}")
        worker = start("worker", address, "--no-nanny", "--preload=zsr_dask.cluster.retirement")
        worker.until(lambda: "Registered to" in worker.log)
        yield address, scheduler, worker


def test_sigterm_while_it_closes_for_want_of_a_scheduler(cluster, tmp_path):
    address, scheduler, worker = cluster

    def hold(flag):
        import time

        flag.touch()
        while flag.exists():
            time.sleep(0.05)

    # A running task keeps the worker in the middle of closing.
    with Client(address, set_as_default=False) as client:
        fire_and_forget(client.submit(hold, flag := tmp_path / "running"))
        worker.until(flag.exists)
    scheduler.terminate()
    worker.until(lambda: "Stopping worker" in worker.log)
    worker.terminate()
    worker.until(lambda: "SIGTERM" in worker.log)
    flag.unlink()
    worker.finish()


def test_a_second_sigterm_does_not_wait_for_a_silent_scheduler(cluster):
    _, scheduler, worker = cluster
    scheduler.send_signal(signal.SIGSTOP)
    worker.terminate()
    worker.until(lambda: "SIGTERM" in worker.log)
    worker.terminate()
    worker.finish(128 + signal.SIGTERM)

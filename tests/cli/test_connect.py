"""How the command reaches a cluster, and what it says and returns when it cannot."""

import os
import signal
import socket
import subprocess
import sys
import time

import dask
import psutil
import pytest
from distributed import KilledWorker

import zsr_dask as zsr
from tests.clusters import local_client
from zsr_dask.cli.connect import _await_workers, connect
from zsr_dask.cli.exits import explain


def _outcome(scheduler, workers=None, seconds=1):
    with (
        dask.config.set({"zsr.connect-timeout": seconds}),
        pytest.raises((OSError, ValueError)) as caught,
        connect(scheduler, workers),
    ):
        pass
    return explain(caught.value)


@pytest.mark.cluster
def test_the_local_cluster_listens_on_loopback_only():
    def listening(pids):
        sockets = [c for pid in pids for c in psutil.Process(pid).net_connections()]
        return {c.laddr for c in sockets if c.status == psutil.CONN_LISTEN}

    before = listening([os.getpid()])
    with connect(None, 1) as client:
        opened = listening([os.getpid(), *client.run(os.getpid).values()]) - before
    assert len(opened) >= 4
    assert {address.ip for address in opened} == {"127.0.0.1"}


def test_an_absent_scheduler_is_worth_a_retry():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        code, message = _outcome(f"tcp://127.0.0.1:{silent.getsockname()[1]}")
    assert code == 3
    assert "No scheduler answered" in message


def test_tls_without_a_certificate_says_where_to_name_one(client, tmp_path):
    address = client.scheduler.address.replace("tcp", "tls")
    code, message = _outcome(address)
    assert code == 2
    assert "none is configured" in message
    files = {
        f"distributed.comm.tls.{key}": str(tmp_path / "no") for key in ["ca-file", "client.cert"]
    }
    with dask.config.set(files):
        assert "cannot be used" in _outcome(address)[1]


def test_too_few_workers_are_a_warning_and_none_an_error(client, caplog, monkeypatch):
    def impatiently(client, count, seconds):
        # One setting limits connecting, which a busy machine slows, and this wait, which is futile.
        assert seconds == 60
        _await_workers(client, count, 0.2)

    monkeypatch.setattr("zsr_dask.cli.connect._await_workers", impatiently)
    with dask.config.set({"zsr.connect-timeout": 60}), connect(client.scheduler.address, 3):
        assert "Only 2 of 3 workers" in caplog.text
    with local_client(n_workers=0) as empty:
        code, message = _outcome(empty.scheduler.address, 1, seconds=60)
    assert code == 3
    assert "No worker joined" in message


@pytest.mark.cluster
def test_a_task_that_kills_its_workers_points_to_memory():
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        local_client(n_workers=1) as own,
        connect(own.scheduler.address, None) as client,
        pytest.raises(KilledWorker) as caught,
    ):
        client.submit(os._exit, 1).result()
    code, message = explain(caught.value)
    assert code == 4
    assert "more memory" in message


@pytest.mark.parametrize(("status", "code"), [(503, 3), (429, 3), (403, 2)])
def test_a_busy_s3_is_worth_a_retry_and_a_refusal_is_not(status, code):
    errors = pytest.importorskip("botocore.exceptions")
    error = OSError("from s3fs")
    error.__cause__ = errors.ClientError({"ResponseMetadata": {"HTTPStatusCode": status}}, "Put")
    assert explain(error)[0] == code


def test_a_bug_keeps_its_traceback():
    assert explain(KeyError("bug")) is None


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
@pytest.mark.system
def test_sigterm_ends_the_command_with_143():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(300)
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        env = os.environ | {"DASK_SCHEDULER_ADDRESS": address, "DASK_ZSR__CONNECT_TIMEOUT": "5m"}
        command = subprocess.Popen([sys.executable, "-m", "zsr_dask", "doctor"], env=env)
        try:
            with silent.accept()[0]:
                command.send_signal(signal.SIGTERM)
                assert command.wait(300) == 143
        finally:
            command.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no process groups")
@pytest.mark.system
def test_ctrl_c_while_local_workers_start_prints_no_traceback():
    program = (
        "import signal, time; from zsr_dask.cli.connect import connect\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "try:\n"
        "    with connect(None, 1): time.sleep(300)\n"
        "except KeyboardInterrupt: print('interrupted')"
    )
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
    with psutil.Popen([sys.executable, "-c", program], text=True, **options) as command:
        try:
            # One child is multiprocessing's resource tracker.
            while len(command.children()) < 2:
                assert command.poll() is None
                time.sleep(0.02)
            os.killpg(command.pid, signal.SIGINT)
            printed = command.communicate(timeout=300)[0]
        finally:
            if command.poll() is None:
                os.killpg(command.pid, signal.SIGKILL)
    assert "interrupted" in printed
    assert "Traceback" not in printed


@pytest.mark.system
def test_any_name_is_printed_through_a_pipe_with_a_windows_code_page(small_network, tmp_path):
    zsr.write_store(small_network.isel(target=[0]).assign_coords(target=["Łódź"]), tmp_path / "s")
    words = [sys.executable, "-m", "zsr_dask", "info", tmp_path / "s"]
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert "Łódź" in subprocess.check_output(words, env=env, encoding="utf-8")

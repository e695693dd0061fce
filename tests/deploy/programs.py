"""FoldResult, starting and waiting for the programs that the S3 and deployment tests run."""

import os
import shutil
import socket
import subprocess
import time
from itertools import count, islice
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
# Only a hang reaches this, however busy the machine is.
PATIENCE = 300
# Below the ports that the system hands out, so that none is taken before its server starts.
# The xdist workers of one run have a parent in common, and each takes a range of its own.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = count(20_000 + 500 * ((os.getppid() + _WORKER) % 24))


def absent(what):
    """CI installs everything, so there an absence is a failure."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(what)


def program(name):
    return shutil.which(name) or absent(
        f"{name} is not on PATH: .ci/servers or .ci/debian installs it"
    )


def free_ports(number):
    return list(islice(filter(_is_free, _PORTS), number))


def _is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


class Process(subprocess.Popen):
    """A process with its output in a file. As a context manager it is killed on the way out."""

    def __init__(self, command, log, **options):
        self._log = log
        with log.open("w") as output:
            super().__init__(command, stdout=output, stderr=output, **options)

    def __exit__(self, *_):
        self.kill()
        self.wait()

    @property
    def log(self):
        return self._log.read_text()

    def finish(self, code=0):
        assert self.wait(PATIENCE) == code, self.log
        return self.log

    def until(self, condition):
        """Wait, while this process lives, for a condition to be true rather than an OSError."""
        deadline = time.monotonic() + PATIENCE
        while self.poll() is None and time.monotonic() < deadline:
            try:
                if result := condition():
                    return result
            except OSError:
                pass
            time.sleep(0.05)
        pytest.fail(f"{self.args[:4]} ended or hung (exit code {self.poll()}):\n{self.log[-4000:]}")


def listening(pid):
    """The addresses that a process and its children listen on."""
    parent = psutil.Process(pid)
    return {
        connection.laddr
        for process in [parent, *parent.children(recursive=True)]
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }

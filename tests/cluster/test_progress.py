import logging
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from traitlets.config import Config

from zsr_dask.cluster.executor import progress_bar

ROOT = Path(__file__).parents[2]
SEARCH = """
import zsr_dask as zsr
from tests.oracles import network
found = zsr.search(zsr.DSIL(), zsr.Problem.from_arrays(*network()), {"C": [1e-3, 1]})
"""


@pytest.mark.system
def test_a_terminal_gets_a_bar():
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen([sys.executable, "-c", SEARCH], cwd=ROOT, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how a terminal ends on Linux
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert all(text in shown.decode() for text in ["Tuning", "━━━", "6/6"])


@pytest.mark.system
def test_a_notebook_gets_a_bar(tmp_path_factory):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SEARCH)])
    # Jupyter picks its TCP ports well before it binds them, and another test may take one.
    sockets = {"transport": "ipc", "ip": str(tmp_path_factory.mktemp("k") / "s")}
    config = Config(KernelManager=sockets if sys.platform == "linux" else {})
    resources = {"metadata": {"path": ROOT}}
    NotebookClient(notebook, timeout=120, resources=resources, config=config).execute()
    shown = [output.get("data", {}).get("text/html") for output in notebook.cells[0].outputs]
    assert 'Tuning <progress value="6" max="6"></progress> 6/6' in shown


def test_a_log_gets_lines(caplog):
    with caplog.at_level(logging.INFO, "zsr_dask"), progress_bar("Tuning", 3) as advance:
        advance(1)
        advance(2)
    assert caplog.messages[-1] == "Tuning: 3/3"

"""The order of writes and syncs, as the operating system sees it."""

import re
import subprocess
import sys

import pytest

from tests.deploy.programs import ROOT, program

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(sys.platform != "linux", reason="needs strace"),
]

SCRIPT = """
import os, sys
import zsr_dask as zsr
from zsr_dask._archive import write_archive

os.chdir(sys.argv[1])
data = zsr.synthetic_network(n_targets=2, days=30)[["NO2"]]
for name, write in {
    "create": lambda: zsr.write_store(data.isel(time=slice(-1)), "new/store"),
    "append": lambda: zsr.write_store(data, "new/store", append=True),
    "model": lambda: write_archive("out/model.zsr", "model", 1),
    "csv": lambda: zsr.write_predictions(data, "p.csv"),
    "zarr": lambda: zsr.write_predictions(data, "p.zarr"),
    "overwrite": lambda: zsr.write_predictions(data, "p.zarr", overwrite=True),
}.items():
    os.symlink("begin", name)
    write()
"""


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    """For each write, its calls in order: ("sync", path), or ("name", path, earlier path)."""
    folder = tmp_path_factory.mktemp("traced").resolve()
    calls = "trace=fsync,?symlink,symlinkat,?rename,renameat,renameat2,?link,linkat,?mkdir,mkdirat"
    strace = [program("strace"), "-fyz", "--seccomp-bpf", "-e", calls, "-o", folder / "trace"]
    subprocess.run([*strace, sys.executable, "-c", SCRIPT, folder], cwd=ROOT, check=True)
    found, events = {}, []
    for line in (folder / "trace").read_text().splitlines():
        paths = re.findall(r'"([^"]*)"', line) or re.findall(r"<(/[^>]*)>", line)
        if marker := re.search(r'"begin", .*"(\w+)"', line):
            found[marker[1]] = events = []
        elif paths and paths[-1].startswith(str(folder)):
            events.append(("sync", paths[0]) if "fsync" in line else ("name", paths[-1], paths[0]))
    return found


def unsynced(events):
    """The files and folders that a power cut after these calls could leave incomplete."""
    waiting, synced = set(), set()
    for kind, path, *earlier in events:
        if kind == "sync":
            waiting.discard(path)
            synced.add(path)
        else:
            waiting |= {path.rpartition("/")[0]} | (set() if earlier[0] in synced else {path})
    return waiting


@pytest.mark.parametrize("write", ["create", "append"])
def test_a_commit_points_only_at_what_is_synced_and_is_then_synced(traces, write):
    events = traces[write]
    commit = max(n for n, event in enumerate(events) if event[0] == "name")
    assert events[commit][1].endswith("/refs/branch.main/ref.json")
    assert {"manifests", "snapshots"} <= {e[1].split("/")[-2] for e in events[:commit]}
    assert unsynced(events[:commit]) == unsynced(events) == set()


@pytest.mark.parametrize("write", ["model", "csv", "zarr", "overwrite"])
def test_an_output_takes_its_name_once_it_is_synced(traces, write):
    events = traces[write]
    rename = max(n for n, event in enumerate(events) if event[0] == "name")
    _, final, draft = events[rename]
    assert draft.startswith(final)
    assert ("sync", draft) in events[:rename]
    assert not [path for path in unsynced(events[:rename]) if path.startswith(draft)]
    assert unsynced(events) == set()

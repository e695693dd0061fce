"""Full disks, buckets in other regions, and drafts that are still being written."""

import errno
import os
import subprocess
import sys
import threading

import fsspec
import icechunk
import pytest

import zsr_dask as zsr
from zsr_dask import _files
from zsr_dask.io.ingest import staging
from zsr_dask.io.store.repository import attempt

FULL = """
import resource, sys, zsr_dask as zsr
store, data = sys.argv[1], zsr.open_store(sys.argv[1]).compute()
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
for action in (
    lambda: zsr.write_store(data * 2, store, True, on_conflict="replace"),
    lambda: zsr.write_predictions(data.NO2, store + ".csv"),
    lambda: zsr.prune_store(store),
):
    try:
        action()
    except OSError as error:
        print(error)
"""


@pytest.mark.system
def test_a_full_disk_is_named_and_prune_frees_what_it_can(network, store, load):
    for factor in 3, 1:
        zsr.write_store(network[["NO2"]] * factor, store, append=True, on_conflict="replace")
    (left := store / "staging" / "killed" / "0").parent.mkdir(parents=True)
    left.write_bytes(bytes(4096))
    ran = subprocess.run([sys.executable, "-c", FULL, store], capture_output=True, text=True)
    *writes, prune = ran.stdout.splitlines()
    assert ["not enough free space" in line for line in writes] == [True, True], ran.stderr
    assert ("needs about" in prune, left.exists()) == (True, False)
    assert zsr.prune_store(store).versions == 1
    assert load(store).NO2.equals(network.NO2)


def test_a_full_disk_is_not_blamed_on_the_file_being_read(read, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(staging, "_put", full)
    with pytest.raises(OSError, match="not enough free space"):
        read("station,time,NO2\na,2024-01-01,1\n")


def test_prune_spares_a_draft_for_as_long_as_its_job_lives(tmp_path):
    with _files.replacing(tmp_path / "map.csv") as file:
        for draft in tmp_path.iterdir():
            os.utime(draft, (1e9, 1e9))
        names = [draft.name for draft in tmp_path.iterdir()]
        assert zsr.prune_store(tmp_path).partial_files == 0
        file.write(b"done")
    for name in names:  # What the job would have left, had it been killed.
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (1e9, 1e9))
    assert zsr.prune_store(tmp_path).partial_files == 1
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"done"]


def test_a_draft_on_s3_is_kept_young(monkeypatch):
    files, renewed = fsspec.filesystem("memory", skip_instance_cache=True), threading.Event()
    write = files.pipe_file
    monkeypatch.setattr(files, "pipe_file", lambda *put: (write(*put), renewed.set()))
    monkeypatch.setattr(_files, "filesystem", lambda url: (files, url.removeprefix("s3:/")))
    monkeypatch.setattr(_files, "_RENEWAL", 0.001)
    with _files.drafting("s3://drafts/map.zarr") as draft:
        assert renewed.wait(30)
        assert files.find("/drafts") == [draft[4:].replace(".partial", ".lock.partial")]
    assert not files.find("/drafts")


def test_a_region_that_cannot_be_followed_is_named():
    def redirected():
        error = getattr(icechunk, "StorageError", icechunk.IcechunkError)
        raise error('object store error code: "PermanentRedirect", message: "Elsewhere"')

    with pytest.raises(PermissionError, match="AWS_REGION"):
        attempt("s3://air/city.zarr", redirected)

"""Killed writers and rival writers, on a disk and on S3."""

import json
import os
import subprocess
import sys
from pathlib import Path

import cloudpickle
import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from zsr_dask.io.export import write_predictions
from zsr_dask.io.ingest import ingest
from zsr_dask.io.store import open_store, verify_store, write_store

pytest_plugins = ["tests.s3_server"]

# Imports once and forks for each request, so that a kill lands in the write and not in start-up.
KILLER = """
import gc, json, os, signal, sys, time
from zsr_dask.io.ingest import ingest

for request in sys.stdin:
    path, store, delay = json.loads(request)
    if store.startswith("s3://"):
        import s3fs
    gc.freeze()  # or each child would copy every page in its first collection
    start = time.monotonic()
    if (child := os.fork()) == 0:
        ingest(path, store, append=True)
        os._exit(0)
    if delay is not None:
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
    status = os.waitpid(child, 0)[1]
    print(json.dumps([os.waitstatus_to_exitcode(status), time.monotonic() - start]), flush=True)
"""


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.system)])
def location(request, store):
    return str(store) if request.param == "disk" else request.getfixturevalue("s3").url()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
@pytest.mark.system
def test_an_append_killed_at_any_moment_loses_nothing(location, tmp_path, load):
    moments = 6 if location.startswith("s3://") else 20
    hours = pd.date_range("2020-01-01", periods=24 * (moments + 2), freq="h", unit="ns")
    values = np.random.default_rng(0).random((2, len(hours)))
    whole = xr.DataArray(values, {"target": ["a", "b"], "time": hours}, name="NO2")

    def days(count):
        return whole[:, : 24 * count]

    def append(day, delay):
        path = tmp_path / f"{day}.csv"
        days(day + 1)[:, -24:].rename(target="station").to_dataframe().to_csv(path)
        print(json.dumps([str(path), location, delay]), file=killer.stdin, flush=True)
        return json.loads(killer.stdout.readline())

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    root = Path(__file__).parents[3]
    with subprocess.Popen([sys.executable, "-c", KILLER], cwd=root, **pipes) as killer:
        append(0, None)
        status, seconds = append(1, None)
        assert status == 0
        interrupted = 0
        for moment, day in enumerate(range(2, moments + 2)):
            # The writing comes late, so most moments do too.
            append(day, seconds * ((moment + 1) / moments) ** 0.5)
            found = load(location).NO2
            interrupted += found.equals(days(day))
            assert found.equals(days(day)) or found.equals(days(day + 1))
            if not interrupted:  # The machine was busier when the append was timed.
                seconds /= 2
            ingest(tmp_path / f"{day}.csv", location, append=True)
    assert interrupted
    xr.testing.assert_equal(load(location).NO2, whole)
    assert verify_store(location).empty
    files, path = fsspec.url_to_fs(location, use_listings_cache=False)
    assert files.du(f"{path}/staging") == 0


def test_a_first_write_that_was_killed_can_be_run_again(location, network, load):
    with fsspec.open(f"{location}/snapshots/1CECHNKREP0F1RSTCMT0", "wb") as first:
        first.write(b"unfinished")
    with pytest.raises(FileNotFoundError, match="no store"):
        open_store(location)
    write_store(network, location)
    xr.testing.assert_identical(load(location), network)


def test_of_two_writers_one_is_refused(location, network, load):
    write_store(network[["NO2"]], location)
    refused = []

    def attempt(name, data):
        try:
            write_store(data.to_dataset(name=name), location, append=True)
        except ValueError as error:
            refused.append((name, str(error)))

    def interrupt(block):
        attempt("second", network.TEMP)
        return block

    lazy = network.TEMP.chunk().data.map_blocks(interrupt, meta=network.TEMP.values)
    attempt("first", network.TEMP.copy(data=lazy))
    ((loser, message),) = refused
    (winner,) = {"first", "second"} - {loser}
    assert "Another writer" in message
    xr.testing.assert_equal(load(location), network[["NO2", "TEMP"]].rename(TEMP=winner))


def test_files_store_and_predictions_on_s3(s3, s3_client, network, load, monkeypatch):
    folder, sent, submit = s3.url(), [], s3_client.submit

    def record(*args, **kwargs):
        sent.append(cloudpickle.dumps(args))
        return submit(*args, **kwargs)

    monkeypatch.setattr(s3_client, "submit", record)
    write_predictions(network.NO2, f"{folder}/files/no2.csv")
    options = {"target": "target", "units": {"NO2": "µg/m3"}, "timezone": network.timezone}
    ingest(f"{folder}/files/*.csv", f"{folder}/store", client=s3_client, **options)
    write_store(network.chunk(target=1), f"{folder}/store", append=True, client=s3_client)
    data = open_store(f"{folder}/store")
    xr.testing.assert_identical(data.compute(scheduler=s3_client), network)
    assert verify_store(f"{folder}/store", client=s3_client).empty
    for _ in range(2):
        write_predictions(data.NO2, f"{folder}/out.zarr", overwrite=True, client=s3_client)
    xr.testing.assert_identical(load(f"{folder}/out.zarr").NO2, network.NO2)

    files, path = fsspec.url_to_fs(folder, use_listings_cache=False)
    assert len(sent) > 3
    for content in [*sent, *files.cat(files.find(path)).values()]:
        assert s3.env["AWS_SECRET_ACCESS_KEY"].encode() not in content


def test_wrong_credentials_and_a_missing_bucket(s3, network, monkeypatch):
    with pytest.raises(FileNotFoundError, match="no store"):
        open_store(s3.url())
    with pytest.raises(ValueError, match="bucket's name"):
        write_store(network, "s3://no-such-bucket/store")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    with pytest.raises(ValueError, match="AWS_") as caught:
        open_store(s3.url())
    assert "a-wrong-secret" not in str(caught.value)

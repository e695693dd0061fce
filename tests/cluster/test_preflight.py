import os

import pytest

import zsr_dask as zsr
from tests.networks import no2_problem


def test_another_version_on_a_worker_is_named(small_network, client):
    def set_version(version):
        import zsr_dask

        zsr_dask.__version__ = version

    address = min(client.nthreads())
    client.run(set_version, "0.0.7", workers=[address])
    try:
        with pytest.raises(ValueError, match=f"zsr_dask is .* here but 0.0.7 on worker {address}"):
            zsr.DSIL().fit(no2_problem(small_network), client=client)
    finally:
        client.run(set_version, zsr.__version__)


def test_a_store_that_workers_cannot_see_is_named(small_store, client, monkeypatch):
    # Workers keep their own folder, so this relative path is visible only here.
    data = zsr.open_store(small_store)
    monkeypatch.chdir(small_store.parent)
    data.encoding["source"] = os.path.relpath(small_store)
    with pytest.raises(ValueError, match=r"cannot see network\.zarr"):
        zsr.DSIL().fit(no2_problem(data), client=client)

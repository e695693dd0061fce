import os
import re

import pytest
from typer.testing import CliRunner

import zsr_dask as zsr
from tests.clusters import local_client
from zsr_dask.cli import app

pytest_plugins = ["tests.s3_server"]


@pytest.fixture
def experiment(small_store, tmp_path):
    def write(more="", store=None):
        roles = 'y = "NO2"\nfeatures = ["temperature"]\nside = ["traffic"]'
        path = tmp_path / "no2.toml"
        path.write_text(f'store = "{store or small_store.as_posix()}"\n{roles}\n{more}')
        return path

    return write


def doctor(client, *words):
    """The exit code, and each check's verdict and finding."""
    words = ["doctor", *map(str, words), "--scheduler", client.scheduler.address]
    run = CliRunner().invoke(app, words, catch_exceptions=False)
    lines = re.findall(r"^(ok|FAIL) +(\w+): (.*)", run.stdout, re.MULTILINE)
    return run.exit_code, {name: f"{verdict} {found}" for verdict, name, found in lines}


def test_a_healthy_cluster_passes_and_nothing_is_left(client, experiment, tmp_path):
    path = experiment('checkpoint = "work"')
    code, found = doctor(client, path, "--output", tmp_path / "not" / "yet")
    assert code == 0
    assert list(found) == ["cluster", "versions", "output", "checkpoint", "store", "memory"]
    assert "(not encrypted), workers: 2" in found["cluster"]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.cluster
def test_no_workers():
    with local_client(n_workers=0) as client:
        code, found = doctor(client)
    assert code == 1
    assert re.match("FAIL .* has no workers", found["cluster"])


def test_another_version_stops_the_other_checks(client, experiment, monkeypatch):
    monkeypatch.setattr("zsr_dask.__version__", "9.9")
    code, found = doctor(client, experiment())
    assert (code, list(found)) == (1, ["cluster", "versions"])
    assert re.match(r"FAIL .*zsr_dask is 9\.9 here", found["versions"])


def test_a_solver_that_does_not_fit(client, experiment):
    code, found = doctor(client, experiment('[grid]\nsolver = ["structured", "gram"]'))
    assert code == 1
    assert re.match("FAIL With solver=.*gram.*: The Gram matrix .* needs", found["memory"])


@pytest.mark.cluster
def test_workers_too_small_to_read(experiment):
    with local_client(n_workers=1, memory_limit="500MiB") as client:
        code, found = doctor(client, experiment())
    assert code == 1
    assert re.match(r"FAIL A worker needs about .* has 500\.00 MiB", found["memory"])


def needed_mebibytes(client, *words):
    code, found = doctor(client, *words)
    assert code == 0
    return int(re.search(r"needs about (\d+) MiB", found["memory"])[1])


def test_an_assessment_needs_only_its_store_and_its_layers_count(client, tmp_path):
    city, path = zsr.synthetic_city(n_stations=4), tmp_path / "city.toml"
    zsr.write_store(city.readings.isel(time=slice(48)), tmp_path / "readings.zarr")
    city.roads.loc[city.roads.index.repeat(100)].to_file(tmp_path / "roads.gpkg")
    path.write_text('store = "readings.zarr"\n')
    alone = needed_mebibytes(client, path, "--assess")
    with pytest.raises(ValueError, match="y is missing"):
        doctor(client, path)
    path.write_text('store = "readings.zarr"\nresolution = 50\n[[layers]]\nsource = "roads.gpkg"')
    assert needed_mebibytes(client, path) > alone > 1000


def test_the_readings_may_be_a_netcdf_file(client, experiment, small_network, tmp_path):
    small_network.isel(time=slice(48)).to_netcdf(path := tmp_path / "readings.nc")
    code, found = doctor(client, experiment(store=path.as_posix()))
    assert (code, found["store"]) == (0, f"ok every worker reads {path}")


def test_an_output_that_is_a_file(client, experiment):
    code, found = doctor(client, "--output", experiment())
    assert (code, found["output"][:4]) == (1, "FAIL")


def test_an_output_in_a_missing_bucket(s3_client):
    code, found = doctor(s3_client, "--output", "s3://misspelt/out")
    assert code == 1
    assert re.match("FAIL .*bucket does not exist", found["output"])


def test_the_one_worker_with_wrong_credentials_is_named(s3, experiment, small_network):
    zsr.write_store(small_network, store := s3.url("store"))
    with local_client(n_workers=2, env=s3.env) as client:
        bad, good = client.nthreads()
        client.run(lambda: os.environ.update(AWS_SECRET_ACCESS_KEY="mistyped"), workers=[bad])
        code, found = doctor(client, experiment(store=store), "--output", s3.url())
    assert code == 1
    assert found["store"].startswith(f"FAIL Workers '{bad}' cannot read {store}")
    assert found["output"].startswith(f"FAIL Workers '{bad}' cannot write")
    assert good not in found["store"] + found["output"]

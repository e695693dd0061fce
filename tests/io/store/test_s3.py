"""S3 servers that are busy, silent, elsewhere for the workers, or signed by a private authority."""

import os
import signal
import subprocess
import sys
import time
from itertools import count
from uuid import uuid4

import dask
import numpy as np
import pytest
import xarray as xr

import zsr_dask as zsr
from tests.deploy.programs import PATIENCE, Process, program
from tests.s3_proxy import SILENCE, Proxy
from zsr_dask._archive import read_archive, write_archive
from zsr_dask._files import filesystem, s3_settings
from zsr_dask.cli.exits import explain

pytest_plugins = ["tests.s3_server"]
pytestmark = pytest.mark.system


@pytest.fixture
def proxy(s3, monkeypatch):
    with Proxy(s3.env["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture(scope="module")
def data():
    return zsr.synthetic_network(n_targets=2, days=20)[["NO2"]]


@pytest.fixture
def stored(s3, data):
    zsr.write_store(data, url := s3.url("store"))
    return url


def outcome(action):
    with pytest.raises((OSError, ValueError)) as caught:
        action()
    return explain(caught.value)


@pytest.mark.parametrize(
    ("fault", "code"), [(429, None), (502, None), (503, "SlowDown"), (504, "Odd"), (SILENCE, None)]
)
def test_a_server_that_stays_busy_is_worth_a_retry_and_is_not_damage(
    stored, proxy, data, fault, code
):
    opened, proxy.code = zsr.open_store(stored), code
    for fails, action in [
        (lambda method, path: True, lambda: zsr.open_store(stored)),
        (lambda method, path: "/chunks/" in path, opened.compute),
        (lambda method, path: method == "PUT", lambda: write_archive(f"{stored}.zsr", "model", 1)),
        (
            lambda method, path: method == "PUT",
            lambda: zsr.write_store(data.rename(NO2="O3"), stored, append=True),
        ),
    ]:
        proxy.fault = lambda *request, fails=fails: fault if fails(*request) else None
        with dask.config.set({"zsr.s3-timeout": 0.6}):
            exit_code, message = outcome(action)
        assert (exit_code, "damaged" in message) == (3, False), message


def test_a_refusal_and_a_lost_chunk_are_not_worth_a_retry(stored, proxy):
    opened = zsr.open_store(stored)
    for status, proxy.code, advice in (403, "AccessDenied", "AWS_"), (404, "NoSuchKey", "verify"):
        proxy.fault = lambda method, path, status=status: status if "/chunks/" in path else None
        exit_code, message = outcome(opened.compute)
        assert (exit_code, advice in message) == (2, True), message


def test_work_goes_on_when_every_kind_of_request_fails_for_a_while(s3, proxy, data, load):
    first = {}

    def fault(method, path):
        kind = method, path.partition("?")[0].split("/")[4:5] == ["chunks"], "/refs/" in path
        return 503 if time.monotonic() < first.setdefault(kind, time.monotonic()) + 0.7 else None

    proxy.fault, url = fault, s3.url("store")
    zsr.write_store(data, url)
    xr.testing.assert_equal(load(url), data)
    first.clear()
    write_archive(f"{url}.zsr", "model", 7)
    assert read_archive(f"{url}.zsr", "model") == 7


def test_a_new_store_is_made_though_its_branch_is_refused_at_first(s3, proxy, data, load):
    tries, url = count(), s3.url("store")
    proxy.fault = lambda *to: (
        503 if to[0] == "PUT" and "/refs/" in to[1] and next(tries) < 12 else None
    )
    zsr.write_store(data, url)
    xr.testing.assert_equal(load(url), data)


def test_a_commit_whose_answer_is_lost_is_not_blamed_on_another_writer(stored, proxy, data, load):
    commits = count()
    proxy.fault = lambda *to: (
        -503 if to[0] == "PUT" and "/refs/" in to[1] and not next(commits) else None
    )
    zsr.write_store(data.rename(NO2="O3"), stored, append=True)
    assert list(load(stored)) == ["NO2", "O3"]


def test_workers_write_to_their_own_endpoint(s3, s3_client, proxy, data, load):
    url = s3.url("store")
    zsr.write_store(data.chunk(target=1), url, client=s3_client)
    chunks = [path for method, path, _ in proxy.requests if method == "PUT" and "/chunks/" in path]
    files, path = filesystem(url)
    assert len(files.find(f"{path}/chunks")) - len(chunks) == data.sizes["target"]
    xr.testing.assert_equal(load(url), data)


def test_settings_come_from_the_aws_config_file(stored, proxy, tmp_path, monkeypatch):
    # The endpoint's variable stays, so that a fault here cannot send a request anywhere else.
    (tmp_path / "config").write_text(
        "[default]\nregion = eu-south-2\nendpoint_url = http://[::1]\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in "AWS_REGION", "AWS_DEFAULT_REGION":
        monkeypatch.delenv(name)
    zsr.open_store(stored)
    assert {signature.split("/")[2] for _, _, signature in proxy.requests} == {"eu-south-2"}
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert s3_settings().endpoint == "http://[::1]"


def test_a_bucket_is_followed_to_its_region(s3, proxy, data, load):
    proxy.region, url = "eu-west-1", s3.url("store")
    zsr.write_store(data, url)
    xr.testing.assert_equal(load(url), data)


def test_pruning_spares_a_write_that_is_under_way(stored, data, load):
    time.sleep(1.1)  # S3 gives times in whole seconds.
    zsr.write_store(data + 1, stored, append=True, on_conflict="replace")
    files, path = filesystem(stored)
    chunks, pruned = len(files.find(f"{path}/chunks")), []

    def prune_before_the_last_target(block, block_id):
        if block_id[0]:
            time.sleep(1.1)
            pruned.append(zsr.prune_store(stored))
        return block

    lazy = data.NO2.chunk(target=1).data.map_blocks(prune_before_the_last_target, meta=np.eye(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("zsr_dask.cluster.passes.BATCH_BYTES", 1)
        zsr.write_store(data.NO2.copy(data=lazy).to_dataset(name="O3"), stored, append=True)
    assert pruned[0].versions == 1
    assert len(files.find(f"{path}/chunks")) == chunks
    xr.testing.assert_equal(load(stored).O3, data.NO2)


def test_predictions_are_replaced_through_a_busy_server(s3, proxy, data, load):
    requests = count()
    proxy.fault = lambda *_: 503 if next(requests) % 20 == 0 else None
    folder, values = s3.url(), data.NO2[:, :3]
    for factor in 1, np.array([[2], [np.nan]]), np.array([[np.nan], [3]]):
        zsr.write_predictions(values * factor, f"{folder}/p.zarr", overwrite=True)
        xr.testing.assert_equal(load(f"{folder}/p.zarr").NO2, values * factor)
    zsr.write_predictions(values, f"{folder}/p.csv")
    files, path = filesystem(folder)
    assert files.cat_file(f"{path}/p.csv").count(b"\n") == 7
    assert not [name for name in files.find(path) if "partial" in name]


def command(folder, *words, **env):
    words = [sys.executable, "-m", "zsr_dask", *words]
    return Process(words, folder / f"{uuid4().hex}.log", env=os.environ | env)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_the_command_leaves_a_silent_server_and_heeds_sigterm(stored, proxy, tmp_path):
    # The listing is answered, so that it is Icechunk that waits.
    proxy.fault = lambda method, path: None if "list-type" in path else SILENCE
    with command(tmp_path, "info", stored, DASK_ZSR__S3_TIMEOUT="1h") as waiting:
        waiting.until(lambda: len(proxy.requests) > 1)
        waiting.send_signal(signal.SIGTERM)
        waiting.finish(143)
    with command(tmp_path, "info", stored, DASK_ZSR__S3_TIMEOUT="2s") as impatient:
        assert "did not answer" in impatient.finish(3)


def test_one_variable_names_a_private_authority(s3, stored, tmp_path, monkeypatch):
    def openssl(name, subject, *more):
        words = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-noenc", *more]
        words += ["-subj", f"/CN={subject}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run(words, cwd=tmp_path, check=True, capture_output=True, timeout=PATIENCE)

    openssl("ca", "authority", "-addext", "keyUsage=keyCertSign")
    leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    openssl("s3", "s3", "-CA", "ca.crt", "-CAkey", "ca.key", *leaf)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with Proxy(s3.env["AWS_ENDPOINT_URL"], (tmp_path / "s3.crt", tmp_path / "s3.key")) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        exit_code, message = outcome(lambda: zsr.open_store(stored))
        assert (exit_code, "AWS_CA_BUNDLE" in message) == (2, True), message
        for name in "AWS_CA_BUNDLE", "SSL_CERT_FILE":
            with command(tmp_path, "info", stored, **{name: str(tmp_path / "ca.crt")}) as info:
                assert "Stations: 2" in info.finish()

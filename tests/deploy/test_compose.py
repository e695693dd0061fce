"""The Compose file, as Compose itself reads it, with its services run as processes."""

import json
import re
import subprocess
from contextlib import ExitStack

import pytest

import zsr_dask as zsr
from tests.deploy.image import PROGRAMS, container_env
from tests.deploy.programs import ROOT, Process, free_ports, listening, program

pytestmark = pytest.mark.system


def _config(home, **env):
    words = ["--file", ROOT / "deploy" / "compose.yaml", "--profile", "run", "config"]
    return subprocess.run(
        [program("docker-compose"), *words, "--format", "json"],
        env={"HOME": str(home), **env},
        capture_output=True,
        text=True,
    )


@pytest.fixture
def services(tmp_path):
    run = _config(tmp_path, ZSR_FOLDER=str(tmp_path), ZSR_WORKERS="1")
    assert (run.returncode, run.stderr) == (0, "")
    return json.loads(run.stdout)["services"]


def test_the_data_folder_must_be_named(tmp_path):
    assert "set ZSR_FOLDER" in _config(tmp_path).stderr


def test_ports_are_published_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_the_services_make_a_healthy_cluster(services, small_network, tmp_path):
    program("openssl")
    zsr.write_store(small_network, tmp_path / "air.zarr")
    (tmp_path / "no2.toml").write_text('store = "air.zarr"\ny = "NO2"\nfeatures = ["rain"]')
    comm, dashboard = free_ports(2)
    places = {
        "/var/tmp": tmp_path,
        "0.0.0.0": "127.0.0.1",
        "//scheduler": "//127.0.0.1",
        "8786": comm,
        "8787": dashboard,
    }

    def placed(text):
        return re.sub("|".join(map(re.escape, places)), lambda found: str(places[found[0]]), text)

    def start(name, *more):
        service = services[name]
        first, *words = map(placed, [*(service["entrypoint"] or []), *service["command"], *more])
        env = {key: placed(value) for key, value in service["environment"].items() if value}
        return Process(
            PROGRAMS.get(first, [first]) + words,
            tmp_path / f"{name}.log",
            cwd=tmp_path,
            env=container_env(tmp_path) | env,
        )

    start("certificate").finish()
    key = (tmp_path / "tls.key").read_text()
    start("certificate").finish()
    assert (tmp_path / "tls.key").read_text() == key
    with ExitStack() as stack:
        stack.enter_context(start("scheduler"))
        worker = stack.enter_context(start("worker"))
        worker.until(lambda: "Registered to" in worker.log)
        assert {address.ip for address in listening(worker.pid)} == {"127.0.0.1"}
        log = stack.enter_context(start("zsr", "no2.toml", "--output", "out")).finish()
    assert "(mutual TLS), workers: 1" in log
    assert re.findall(r"^ok +(\w+)", log, re.MULTILINE)[2:] == ["output", "store", "memory"]

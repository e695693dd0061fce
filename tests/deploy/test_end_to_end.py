"""The chart's pods as processes: over mutual TLS, against real S3, with no folder in common."""

import json
import re
import signal
import socket
import ssl
from importlib.util import find_spec
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import xarray as xr
from distributed import Client, Security

import zsr_dask as zsr
from tests.deploy.chart import one, render
from tests.deploy.pods import LOOPBACK, Node
from tests.deploy.programs import PATIENCE, absent, free_ports, listening, program
from tests.deploy.recorder import Recorder, recorded

pytestmark = pytest.mark.system

pytest_plugins = ["tests.s3_server"]

GRID = {"C": [1e-4, 1e-3, 1e-2, 1e-1]}
ROLES = {"y": "NO2", "features": ["temperature", "wind_speed"], "side": ["traffic", "setting"]}
FITS = 3 * 3 * len(GRID["C"])
DAYS = 84


def _publish(network, url):
    rows = network[["NO2", *ROLES["features"]]].to_dataframe().rename_axis(["station", "time"])
    rows.to_csv(url)


def _locally(folder, site):
    """The problem from the same files, with no cluster and no store on S3."""
    zsr.ingest(f"{site.root}/new/*.csv", folder / "local.zarr", **site.ingest)
    return zsr.Problem(zsr.open_store(folder / "local.zarr"), **ROLES)


@pytest.fixture(scope="module")
def site(request, tmp_path_factory):
    """Files on S3, the chart rendered for them, and its scheduler and two workers running."""
    program("helm"), program("weed")
    find_spec("prometheus_client") or absent("the cluster extra is not installed")
    s3 = request.getfixturevalue("s3")
    root, network = s3.url(), zsr.synthetic_network(n_targets=9, days=DAYS + 7)
    _publish(network.isel(time=slice(24 * DAYS)), f"{root}/new/first.csv")
    network[ROLES["side"]].to_dataframe().rename_axis("station").to_csv(f"{root}/sites.csv")
    ingest = {"sites": f"{root}/sites.csv", "timezone": "UTC"}
    settings = (
        {"store": f"{root}/store", "checkpoint": "/dev/null/unused"} | ROLES | {"grid.C": GRID["C"]}
    )
    values = {
        "s3": {"endpoint": s3.env["AWS_ENDPOINT_URL"], "secretName": "keys"},
        "env": {"AWS_EC2_METADATA_DISABLED": "true"},
        "worker": {"cpu": 0.5, "memory": "2Gi"},
        "job": {
            "experiment": "".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()),
            "output": f"{root}/out",
            "ingest": [
                f"{root}/new/*.csv",
                f"{root}/store",
                *(f"--{name}={value}" for name, value in ingest.items()),
            ],
            "schedule": "@daily",
        },
    }
    manifests = render(values)
    with Node(tmp_path_factory.mktemp("node")) as node:

        def pod(kind, name="", **job):
            own = manifests
            if job:
                own = render(values | {"job": values["job"] | job})
                one(own, "Secret")["data"] = one(manifests, "Secret")["data"]
            return node.pod(own, kind, name, {"keys": s3.env})

        scheduler = pod("Deployment", "scheduler")
        workers = [pod("Deployment", "worker") for _ in range(2)]
        for server in scheduler, *workers:
            server.start()
        for server in scheduler, *workers:
            server.probe("readinessProbe")
        # As the deployment page tells a data scientist to connect.
        tls = scheduler.folder / "tls"
        security = Security(
            tls_ca_file=str(tls / "ca.crt"),
            tls_client_cert=str(tls / "tls.crt"),
            tls_client_key=str(tls / "tls.key"),
        )
        address = f"tls://{node.services['air-scheduler:8786']}"
        with Client(address, security=security, set_as_default=False) as client:
            client.register_plugin(Recorder())
            scheduler.process.until(lambda: len(client.nthreads()) == 2)
            yield SimpleNamespace(**locals())


def _files():
    return fsspec.filesystem("s3", use_listings_cache=False)


def _fits(output):
    return sum("/fit-" in name for name in _files().find(f"{output}/checkpoints"))


def _held_in_mid_run(pod, output, env=None):
    """Evaluate until one more fit is saved, and then hold the process still."""
    before, process = _fits(output), pod.start("evaluate", env)

    def held():
        # Stopped while S3 is asked, so that a slow answer cannot let the run finish.
        process.send_signal(signal.SIGSTOP)
        return _fits(output) > before or process.send_signal(signal.SIGCONT)

    process.until(held)
    return process


@pytest.fixture(scope="module")
def trained(site):
    """The Job, killed while it tunes, started again, and then losing a worker while it tunes."""

    def evaluating(pod):
        assert list(pod.steps) == ["ingest", "doctor", "evaluate", "fit"]
        pod.start("ingest").finish()
        pod.start("doctor").finish()
        return _held_in_mid_run(pod, f"{site.root}/out")

    first = evaluating(site.pod("Job"))
    first.kill()
    first.finish(-signal.SIGKILL)
    kept = _fits(f"{site.root}/out")

    second = evaluating(job := site.pod("Job"))
    leaving = site.workers.pop(0)
    only_copy = site.client.scatter("only copy", workers=[leaving.folder.name])
    leaving.process.terminate()
    leaving.process.finish()
    site.workers.append(replacement := site.pod("Deployment", "worker"))
    replacement.start()
    unfinished = not _files().exists(f"{site.root}/out/predictions.zarr")
    second.send_signal(signal.SIGCONT)
    log = second.finish()
    job.start("fit").finish()
    return SimpleNamespace(**locals())


def test_scores_and_model_equal_a_local_runs_despite_the_kill_and_the_sigterm(
    site, trained, tmp_path
):
    problem = _locally(tmp_path, site)
    local = zsr.cross_validate(zsr.DSIL(), problem, GRID)
    assert f"unmonitored sites: {local.relative_mse:.1f}%" in trained.log
    written = xr.open_zarr(f"{site.root}/out/predictions.zarr", consolidated=False)
    np.testing.assert_allclose(written.NO2, local.predictions, rtol=1e-8)
    _assert_same_model(site, problem)


def _assert_same_model(site, problem):
    local = zsr.search(zsr.DSIL(), problem, GRID).best_model
    saved = zsr.load_model(f"{site.root}/out/model.zsr")
    assert (saved.C, saved.n_rows_) == (local.C, local.n_rows_)
    np.testing.assert_allclose(saved.predict(problem), local.predict(problem), rtol=1e-8)


def test_the_restarted_job_does_only_what_was_left_and_logs_plain_lines(trained):
    assert "Resuming from s3://" in trained.log
    assert 0 < trained.kept < FITS
    # A write that the kill cut short may have landed after the count.
    assert FITS - trained.kept - int(re.findall(r"Tuning: \d+/(\d+)", trained.log)[-1]) in (0, 1)
    assert not re.search("[\x1b\r]", trained.log)


def test_a_worker_hands_over_its_results_on_sigterm(trained):
    assert trained.unfinished
    assert trained.only_copy.result() == "only copy"


def test_the_cron_job_appends_and_refits(site, trained, tmp_path):
    _publish(site.network.isel(time=slice(24 * DAYS, None)), f"{site.root}/new/second.csv")
    pod = site.pod("CronJob")
    for step in pod.steps:
        pod.start(step).finish()
    assert zsr.open_store(f"{site.root}/store").sizes["time"] == 24 * (DAYS + 7)
    _assert_same_model(site, _locally(tmp_path, site))


def test_no_credential_is_in_a_task_a_log_or_a_file(site, trained):
    files = _files()
    places = {
        "tasks": site.client.run_on_scheduler(recorded),
        "logs": [process.log.encode() for process in site.node.processes],
        "files": list(files.cat(files.find(f"{site.root}/out")).values()),
    }
    assert any(site.root.encode() in task for task in places["tasks"])
    key = (site.tls / "tls.key").read_text().splitlines()[1]
    for secret in site.s3.env["AWS_SECRET_ACCESS_KEY"], site.s3.env["AWS_ACCESS_KEY_ID"], key:
        assert [name for name, own in places.items() if secret.encode() in b"".join(own)] == []


def test_threads_memory_and_spill_follow_the_pod(site):
    def settings(dask_worker):
        memory = dask_worker.memory_manager
        return dask_worker.state.nthreads, memory.memory_limit, memory.max_spill

    assert set(site.client.run(settings).values()) == {(1, 2 * 2**30, 18_000 * 2**20)}
    assert all(any((pod.folder / "spill").iterdir()) for pod in site.workers)


def test_probes_and_metrics_answer(site):
    for pod in site.scheduler, *site.workers:
        assert pod.probe("livenessProbe") == "ok"
        port = int(pod.template["metadata"]["annotations"]["prometheus.io/port"])
        assert re.search(r"^dask_(scheduler|worker)_\w+", pod.get(port, "/metrics"), re.MULTILINE)
        # Anything else would be a port that the manifests and the network policy do not know.
        assert listening(pod.process.pid) == {(LOOPBACK, port) for port in pod.ports.values()}
    with pytest.raises(OSError, match="404"):
        site.scheduler.get("http-dashboard", "/api/v1/adaptive_target")


def test_the_operators_scheduler_tells_it_how_many_workers_to_run(site):
    manifests = render({"operator": {"enabled": True}})
    scheduler = one(manifests, "DaskCluster")["spec"]["scheduler"]
    manifests.append({"kind": "Job", "metadata": {"name": ""}, "spec": {"template": scheduler}})
    with (pod := site.node.pod(manifests, "Job")).start():
        pod.probe("readinessProbe")
        assert json.loads(pod.get("http-dashboard", "/api/v1/adaptive_target")) == {"workers": 0}


def test_helm_test_runs_a_job_on_the_workers(site):
    assert "Workers: 2 of 2" in site.pod("Pod").start().finish()


def test_a_job_says_that_it_waits_for_workers_and_ctrl_c_ends_it_quietly(site, trained):
    pod = site.pod("Job")
    pod.steps["doctor"]["args"][0] = "--workers=3"
    process = pod.start("doctor")
    process.until(lambda: "Waiting up to 300 s for 3 workers" in process.log)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.finish(130)


def test_a_client_without_a_certificate_is_refused_everywhere(site):
    def greeting(port, with_certificate):
        context = ssl.create_default_context(cafile=site.tls / "ca.crt")
        if with_certificate:
            context.load_cert_chain(site.tls / "tls.crt", site.tls / "tls.key")
        with (
            socket.create_connection((LOOPBACK, port), timeout=60) as plain,
            context.wrap_socket(plain, server_hostname="air-scheduler") as connection,
        ):
            try:
                return connection.recv(1)
            except (ssl.SSLError, ConnectionResetError):
                return b""

    for pod in site.scheduler, *site.workers:
        assert greeting(pod.ports["tcp-comm"], with_certificate=True)
        assert not greeting(pod.ports["tcp-comm"], with_certificate=False)


def test_another_releases_certificate_is_refused(site, trained):
    other = site.node.pod(render(site.values), "Job", secrets={"keys": site.s3.env})
    env = {"DASK_DISTRIBUTED__COMM__TLS__CA_FILE": str(site.tls / "ca.crt")}
    _assert_explained(other.start("doctor", env).finish(2), "did not accept the connection")


def _assert_explained(log, message):
    assert re.search(message, log), log
    assert "Traceback" not in log


@pytest.mark.parametrize("first", ["ingest", "doctor"])
def test_wrong_credentials(site, trained, first):
    log = site.pod("Job").start(first, {"AWS_SECRET_ACCESS_KEY": "mistyped"}).finish(2)
    _assert_explained(log, r"signature .* does not match.*AWS_\*")
    assert "mistyped" not in log


def test_a_missing_bucket(site, trained):
    pod = site.pod("Job", experiment=site.values["job"]["experiment"].replace("://", "://no-"))
    _assert_explained(pod.start("doctor").finish(2), "s3://no-.*bucket does not exist")


def test_s3_being_down_is_worth_a_retry(site):
    nowhere = f"http://{LOOPBACK}:{free_ports(1)[0]}"
    env = {"AWS_ENDPOINT_URL": nowhere, "DASK_ZSR__S3_TIMEOUT": "1s"}
    _assert_explained(site.pod("Job").start("doctor", env).finish(3), "Cannot use s3://")


def test_losing_the_scheduler_is_worth_a_retry(site, trained):
    """Last, since it ends the cluster."""
    site.client.close()
    output = f"{site.root}/lost"
    process = _held_in_mid_run(
        site.pod("Job", output=output), output, {"DASK_ZSR__CONNECT_TIMEOUT": "30s"}
    )
    site.scheduler.process.kill()
    site.scheduler.process.wait()
    process.send_signal(signal.SIGCONT)
    _assert_explained(process.finish(3), "Error: The connection to the cluster was lost")
    # Ending is what makes the kubelet start them again, for the next scheduler.
    for worker in site.workers:
        worker.process.wait(PATIENCE)

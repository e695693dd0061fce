import re

import pytest
import yaml

from tests.deploy.chart import (
    CHART,
    FULL,
    JOB,
    MODES,
    MONITORING,
    containers,
    helm,
    one,
    pod_template,
    render,
)
from tests.deploy.pods import expand
from tests.deploy.programs import ROOT
from zsr_dask import __version__

pytestmark = pytest.mark.system


@pytest.mark.parametrize("values", [{}, *MODES.values()], ids=["defaults", *MODES])
def test_lint(values):
    run = helm("lint", "--strict", CHART, values=values)
    assert run.returncode == 0, run.stdout


def test_the_deployment_pages_values_render():
    page = (ROOT / "docs" / "deployment.md").read_text()
    values = {}
    for block in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL):
        values |= yaml.safe_load(block)
    values["job"]["experiment"] = re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]
    assert {"Job", "CronJob", "DaskAutoscaler"} <= {m["kind"] for m in render(values)}


def test_the_default_image_is_this_release():
    (container,) = containers(pod_template(one(render(), "Deployment", "worker")))
    assert container["image"].endswith(f":{__version__}")
    assert f"image: zsr-dask:{__version__}\n" in (ROOT / "deploy" / "compose.yaml").read_text()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {"repository": ""}}, "Set image.repository"),
        ({"worker": {"replica": 3}}, "'replica' not allowed"),
        ({"worker": {"memory": "8GB"}}, "/worker/memory"),
        ({"worker": {"cpu": 0}}, "/worker/cpu"),
        ({"operator": {"minWorkers": 0}}, "/operator/minWorkers"),
        ({"operator": {"minWorkers": 11}}, "must not be more than"),
        ({"s3": {"endpoint": "minio:9000"}}, "/s3/endpoint"),
        ({"env": {"AWS_SECRET_ACCESS_KEY": "x"}}, "s3.secretName"),
        ({"tls": {"secretName": "own", "certManager": True}}, "not both"),
        ({"job": JOB | {"output": ""}}, "Set job.output"),
        ({"job": JOB | {"output": "/data"}}, "/job/output"),
        ({"job": JOB | {"experiment": "no2.toml"}}, "--set-file"),
        ({"job": JOB | {"experiment": 'store = "no2.zarr"'}}, "s3:// URL"),
        ({"job": {"schedule": "@daily"}}, "no experiment"),
        ({"podMonitor": {"enabled": True}}, "networkPolicy.monitoring"),
    ],
)
def test_bad_values_are_explained(values, message):
    run = helm("template", "air", CHART, values=values)
    assert run.returncode == 1
    assert message in run.stderr


def test_users_text_stays_text():
    text = "$(AWS_SECRET_ACCESS_KEY) $$ {{ .Release.Name }} `id`; \"é\" 'b': \\d #\n---\n"
    job = JOB | {"experiment": JOB["experiment"] + text, "ingest": [text, "007"]}
    manifests = render({"job": job, "env": {"NOTE": text}})
    assert one(manifests, "ConfigMap")["data"]["experiment.toml"] == job["experiment"]
    ingest = containers(pod_template(one(manifests, "Job")))[0]
    known = {"AWS_SECRET_ACCESS_KEY": "expanded"}
    assert [expand(word, known) for word in ingest["args"][-2:]] == job["ingest"]
    assert [expand(v["value"], known) for v in ingest["env"] if v["name"] == "NOTE"] == [text]


def test_by_default_only_the_releases_own_pods_get_in():
    policy = one(render(), "NetworkPolicy")["spec"]
    (rule,) = policy["ingress"]
    assert rule["from"] == [{"podSelector": policy["podSelector"]}]


@pytest.mark.parametrize("mode", MODES)
def test_no_rule_is_open_to_everyone(mode):
    for values in MODES[mode], MODES[mode] | {"networkPolicy": {}}:
        policies = [m["spec"] for m in render(values) if m["kind"] == "NetworkPolicy"]
        rules = [rule for policy in policies for rule in policy["ingress"]]
        assert rules
        assert all(rule["from"] and rule["ports"] for rule in rules)


def test_the_scheduler_has_no_access_to_s3():
    template = pod_template(one(render(FULL), "Deployment", "scheduler"))
    assert "serviceAccountName" not in template["spec"]
    assert "AWS_" not in str(template)


@pytest.mark.parametrize("workload", [("Deployment", "worker"), ("Job",), ("CronJob",)])
def test_a_private_authority_reaches_every_container_that_uses_s3(workload):
    template = pod_template(one(render(FULL), *workload))
    volumes = {v.get("configMap", {}).get("name"): v["name"] for v in template["spec"]["volumes"]}
    for container in containers(template):
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        env = {variable["name"]: variable.get("value") for variable in container["env"]}
        assert env["AWS_CA_BUNDLE"] == env["SSL_CERT_FILE"] == f"{mounts[volumes['s3-ca']]}/ca.crt"


def test_evaluation_can_be_left_out():
    job = one(render({"job": JOB | {"evaluate": False}}), "Job")
    assert [step["name"] for step in containers(pod_template(job))] == ["doctor", "fit"]


@pytest.mark.parametrize("kind", ["Job", "CronJob"])
def test_an_assessment_takes_the_place_of_evaluating_and_fitting(kind):
    job = JOB | {"assess": True, "schedule": "@yearly"}
    doctor, assess = containers(pod_template(one(render({"job": job}), kind)))
    assert (doctor["name"], assess["name"]) == ("doctor", "assess")
    assert "--assess" in doctor["args"]
    assert assess["args"][-1] == job["output"].rstrip("/")


def _mounted_secret(manifests):
    volumes = pod_template(one(manifests, "Deployment", "worker"))["spec"]["volumes"]
    return next(volume["secret"]["secretName"] for volume in volumes if "secret" in volume)


def test_a_secret_of_ones_own():
    manifests = render({"tls": {"secretName": "own"}})
    assert _mounted_secret(manifests) == "own"
    assert "Secret" not in {manifest["kind"] for manifest in manifests}


def test_cert_manager_issues_the_mounted_secret_from_the_releases_own_authority():
    manifests = render({"tls": {"certManager": True}})
    leaf, authority = (one(manifests, "Certificate", name)["spec"] for name in ["-tls", "-ca"])
    assert leaf["secretName"] == _mounted_secret(manifests)
    assert {"server auth", "client auth"} <= set(leaf["usages"])
    issuer = one(manifests, "Issuer", leaf["issuerRef"]["name"])["spec"]
    assert issuer["ca"]["secretName"] == authority["secretName"]
    assert "selfSigned" in one(manifests, "Issuer", authority["issuerRef"]["name"])["spec"]


def test_the_pod_monitor_finds_both_components():
    monitor = {"enabled": True, "labels": {"release": "prometheus"}}
    manifests = render({"podMonitor": monitor, "networkPolicy": {"monitoring": MONITORING}})
    found = one(manifests, "PodMonitor")
    assert found["metadata"]["labels"]["release"] == "prometheus"
    for name in "scheduler", "worker":
        pod = pod_template(one(manifests, "Deployment", name))
        assert found["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        ports = {port["name"] for port in containers(pod)[0]["ports"]}
        assert found["spec"]["podMetricsEndpoints"][0]["port"] in ports

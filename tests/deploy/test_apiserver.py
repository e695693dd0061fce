"""The chart against a real Kubernetes API, in namespaces that enforce "restricted"."""

import json
from importlib.util import find_spec
from pathlib import Path
from uuid import uuid4

import pytest
import yaml

from tests.deploy.apiserver import Refused, api_server
from tests.deploy.chart import CHART, MODES, helm, one, pod_template, render
from tests.deploy.programs import absent

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    package = find_spec("dask_kubernetes") or absent("the dev extra has the operator's CRDs")
    crds = sorted(Path(package.origin).parent.glob("operator/deployment/helm/*/crds/*.yaml"))
    with api_server(tmp_path_factory.mktemp("kube")) as (server, api):
        for path in crds:
            try:
                api.create(yaml.load(path.read_text(), yaml.CSafeLoader))
            except Refused as warning:
                # The operator's CRDs name a format that Kubernetes does not know.
                if "unrecognized format" not in str(warning):
                    raise
        group = "/apis/kubernetes.dask.org/v1"
        for path in crds:
            server.until(lambda name=path.stem: name.encode() in (api.answers(group) or b""))
        yield api


@pytest.fixture
def namespace(api):
    name = f"test-{uuid4().hex[:8]}"
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ["enforce", "warn"]}
    api.create(_object("Namespace", name, labels=labels))
    api.create(_object("ServiceAccount", "default"), name)
    return name


def _object(kind, name, **metadata):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, **metadata}}


def _pod(workload):
    template = pod_template(workload)
    return _object("Pod", uuid4().hex, labels=template["metadata"]["labels"]) | {
        "spec": template["spec"]
    }


def _made_by_the_operator(cluster, namespace):
    from dask_kubernetes.operator.controller import controller
    from dask_kubernetes.operator.validation import validate_cluster_name

    name = cluster["metadata"]["name"]
    validate_cluster_name(name)
    scheduler, worker = cluster["spec"]["scheduler"], cluster["spec"]["worker"]
    return [
        controller.build_scheduler_deployment_spec(
            name, scheduler["spec"], **scheduler["metadata"]
        ),
        controller.build_scheduler_service_spec(
            name, scheduler["service"], **scheduler["metadata"]
        ),
        controller.build_default_worker_group_spec(name, worker, **worker["metadata"]),
        controller.build_worker_deployment_spec(
            f"{name}-default", namespace, name, "0123456789", worker["spec"], **worker["metadata"]
        ),
    ]


@pytest.mark.parametrize("mode", MODES)
def test_every_object_and_every_pod_is_accepted(api, namespace, mode):
    made = [api.create(manifest, namespace) for manifest in render(MODES[mode], namespace)]
    if mode == "operator":
        cluster = one(made, "DaskCluster")
        assert one(made, "DaskAutoscaler")["spec"]["cluster"] == cluster["metadata"]["name"]
        made += [api.create(m, namespace) for m in _made_by_the_operator(cluster, namespace)]
    workloads = [m for m in made if m["kind"] in ("Deployment", "Job", "CronJob")]
    pods = [api.create(_pod(workload), namespace) for workload in workloads]

    def selected(labels):
        found = [pod["metadata"]["labels"] for pod in pods]
        return sorted(
            own["app.kubernetes.io/component"] for own in found if labels.items() <= own.items()
        )

    policy = one(made, "NetworkPolicy", "air-pods")["spec"]["podSelector"]["matchLabels"]
    assert selected(policy) == ["job", "job", "scheduler", "worker"]
    services = [m["spec"] for m in made if m["kind"] == "Service"]
    assert {(s["type"], *selected(s["selector"])) for s in services} == {("ClusterIP", "scheduler")}


def test_broken_manifests_are_rejected(api, namespace):
    manifests = render(MODES["deployments"], namespace)
    api.create(one(manifests, "ServiceAccount"), namespace)
    misspelt = one(manifests, "Deployment", "scheduler")
    misspelt["spec"]["replica"] = 1
    with pytest.raises(Refused, match=r"unknown field.*spec\.replica"):
        api.create(misspelt, namespace)

    as_root = one(manifests, "Deployment", "worker")
    del pod_template(as_root)["spec"]["securityContext"]["runAsNonRoot"]
    with pytest.raises(Refused, match=r"would violate PodSecurity.*runAsNonRoot"):
        api.create(as_root, namespace)
    with pytest.raises(Refused, match=r"forbidden: violates PodSecurity.*runAsNonRoot"):
        api.create(_pod(as_root), namespace)

    cluster = one(render(MODES["operator"], namespace), "DaskCluster")
    cluster["spec"]["worker"]["spec"]["containers"][0]["argz"] = []
    with pytest.raises(Refused, match=r"unknown field.*argz"):
        api.create(cluster, namespace)


@pytest.mark.parametrize("mode", MODES)
def test_an_upgrade_keeps_the_keys_and_replaces_what_cannot_change(api, namespace, mode):
    def install(values):
        words = ["upgrade", "--install", "air", CHART, "--namespace", namespace]
        run = helm(*words, values=values, kubeconfig=api.kubeconfig)
        assert (run.returncode, run.stderr) == (0, "")
        scope = f"namespaces/{namespace}"
        keys = json.loads(api.request(f"/api/v1/{scope}/secrets/air-tls"))["data"]
        paths = [f"batch/v1/{scope}/jobs", f"kubernetes.dask.org/v1/{scope}/daskclusters"]
        items = [item for p in paths for item in json.loads(api.request(f"/apis/{p}"))["items"]]
        return keys, {item["metadata"]["name"] for item in items}

    keys, names = install(MODES[mode])
    assert len(names) == (2 if mode == "operator" else 1)
    assert install(MODES[mode]) == (keys, names)
    later_keys, later = install(MODES[mode] | {"image": {"repository": "newer"}})
    assert (later_keys, len(later), later & names) == (keys, len(names), set())

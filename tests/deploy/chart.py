"""Running Helm on the chart."""

import json
import os
import subprocess
from tempfile import TemporaryDirectory

import yaml

from tests.deploy.programs import ROOT, program

CHART = ROOT / "deploy" / "chart"
IMAGE = {"image": {"repository": "registry.example.org/zsr-dask"}}
JOB = {"experiment": 'store = "s3://air/no2.zarr"\n', "output": "s3://air/out"}
MONITORING = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "metrics"}}}]
# Every value that needs no custom resource of a third party.
FULL = {
    "image": IMAGE["image"] | {"tag": "1.0", "pullSecrets": ["registry"]},
    "s3": {"endpoint": "https://s3.example.org", "secretName": "keys", "caConfigMap": "s3-ca"},
    "serviceAccount": {"annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/air"}},
    "worker": {"cpu": 1.5},
    "job": JOB | {"ingest": ["s3://air/new/*.csv", "s3://air/no2.zarr"], "schedule": "0 3 * * *"},
    "networkPolicy": {
        "clients": [{"podSelector": {"matchLabels": {"app": "jupyter"}}}],
        "monitoring": MONITORING,
    },
    "env": {"DASK_ZSR__CACHE_LIMIT": "1GiB"},
    "nodeSelector": {"pool": "batch"},
    "tolerations": [{"key": "batch", "operator": "Exists"}],
}
MODES = {"deployments": FULL, "operator": FULL | {"operator": {"enabled": True}}}


def helm(*words, values=None, kubeconfig=os.devnull):
    """Helm, kept away from the user's own clusters and settings."""
    with TemporaryDirectory() as home:
        return subprocess.run(
            [program("helm"), *map(str, words), "--values", "-"],
            input=json.dumps(IMAGE | (values or {})),
            env={"HOME": home, "KUBECONFIG": str(kubeconfig)},
            capture_output=True,
            text=True,
        )


def render(values=None, namespace="default"):
    run = helm("template", "air", CHART, "--namespace", namespace, values=values)
    assert run.returncode == 0, run.stderr
    return [document for document in yaml.safe_load_all(run.stdout) if document]


def one(manifests, kind, name=""):
    (found,) = [m for m in manifests if m["kind"] == kind and name in m["metadata"]["name"]]
    return found


def pod_template(manifest):
    if manifest["kind"] == "Pod":
        return manifest
    spec = manifest["spec"]
    return (spec["jobTemplate"]["spec"] if "jobTemplate" in spec else spec)["template"]


def containers(template):
    return [*template["spec"].get("initContainers", []), *template["spec"]["containers"]]

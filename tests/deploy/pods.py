"""A stand-in for the kubelet: it runs the containers of rendered manifests as processes.

Commands, arguments and variables are the manifests'. Only places differ: each pod has a folder of
its own for its volumes, and free ports on loopback for its address.
"""

import math
import re
from base64 import b64decode
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp
from urllib.request import ProxyHandler, build_opener

from dask.utils import parse_bytes

from tests.deploy.chart import containers, one, pod_template
from tests.deploy.image import PROGRAMS, container_env
from tests.deploy.programs import Process, free_ports

LOOPBACK = "127.0.0.1"


def expand(text, env):
    """Kubernetes' rule: $(NAME) is a variable if there is one, and $$ is $."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", text)


class Node(ExitStack):
    """Runs pods, and kills what is left of them on the way out."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.services, self.processes = folder, {}, []

    def pod(self, manifests, kind, name="", secrets=None):
        """A pod of one workload. `secrets` are those that the user would have made."""
        template = pod_template(one(manifests, kind, name))
        pod = Pod(self, template, _files(manifests) | (secrets or {}))
        service = one(manifests, "Service", "air-scheduler")
        if service["spec"]["selector"].items() <= template["metadata"]["labels"].items():
            for port in service["spec"]["ports"]:
                address = f"{service['metadata']['name']}:{port['port']}"
                self.services[address] = f"{LOOPBACK}:{pod.ports[port['targetPort']]}"
        return pod


def _files(manifests):
    """The content of each Secret and ConfigMap."""
    return {
        m["metadata"]["name"]: {
            key: b64decode(value).decode() if m["kind"] == "Secret" else value
            for key, value in m["data"].items()
        }
        for m in manifests
        if m["kind"] in ("Secret", "ConfigMap")
    }


class Pod:
    def __init__(self, node, template, files):
        self.node, self.template, self._files = node, template, files
        self.steps = {container["name"]: container for container in containers(template)}
        self._main = template["spec"]["containers"][0]
        self.folder = Path(mkdtemp(prefix=f"{self._main['name']}-", dir=node.folder))
        declared = self._main.get("ports", [])
        free = free_ports(len(declared))
        self.ports = {p[key]: n for p, n in zip(declared, free, strict=True) for key in _PORT_KEYS}
        for volume in template["spec"]["volumes"]:
            (self.folder / volume["name"]).mkdir()
            source = volume.get("secret") or volume.get("configMap")
            content = files[source.get("secretName") or source["name"]] if source else {}
            for name, text in content.items():
                (self.folder / volume["name"] / name).write_text(text)

    def start(self, step=None, env=None):
        """Start a container, by default the main one. `env` alters its variables."""
        container = self.steps[step] if step else self._main
        given = {}
        for variable in container["env"]:
            if "value" in variable:
                given[variable["name"]] = expand(variable["value"], given)
            elif (value := self._looked_up(container, variable["valueFrom"])) is not None:
                given[variable["name"]] = value
        name, *words = [expand(w, given) for w in container["command"] + container["args"]]
        placed = {key: self._placed(container, value) for key, value in given.items()}
        self.process = Process(
            PROGRAMS[name] + [self._placed(container, word) for word in words],
            self.folder / f"{container['name']}.log",
            cwd=self.folder / "tmp",
            env=container_env(self.folder / "tmp") | placed | (env or {}),
        )
        self.node.processes.append(self.node.enter_context(self.process))
        return self.process

    def get(self, port, path):
        url = f"http://{LOOPBACK}:{self.ports[port]}{path}"
        with build_opener(ProxyHandler({})).open(url, timeout=60) as reply:
            return reply.read().decode()

    def probe(self, kind):
        request = self._main[kind]["httpGet"]
        return self.process.until(lambda: self.get(request["port"], request["path"]))

    def _looked_up(self, container, source):
        if field := source.get("fieldRef"):
            return {"metadata.name": self.folder.name, "status.podIP": LOOPBACK}[field["fieldPath"]]
        if secret := source.get("secretKeyRef"):
            content = self._files[secret["name"]]
            return content.get(secret["key"]) if secret["optional"] else content[secret["key"]]
        bound, resource = source["resourceFieldRef"]["resource"].split(".")
        amount = container["resources"][bound][resource]
        return str(math.ceil(float(amount)) if resource == "cpu" else parse_bytes(amount))

    def _placed(self, container, text):
        for mount in container["volumeMounts"]:
            here = str(self.folder / mount["name"])
            text, found = re.subn(rf"(^|=){mount['mountPath']}\b", rf"\g<1>{here}", text)
            if found:
                return text
        for service, address in self.node.services.items():
            if service in text:
                return text.replace(service, address)
        text = re.sub(r"(?<=[:=])\d+$", lambda m: str(self.ports.get(int(m[0]), m[0])), text)
        return text.replace("0.0.0.0", LOOPBACK)


_PORT_KEYS = ["name", "containerPort"]

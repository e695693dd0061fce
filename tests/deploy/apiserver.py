"""A real kube-apiserver over etcd, on loopback. It has no nodes, so no pod ever starts."""

import json
import ssl
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from tests.deploy.programs import Process, free_ports, program


class Refused(Exception):
    """An error, or a warning: a pod template that breaks Pod Security gets only that."""


@dataclass(frozen=True)
class Api:
    url: str
    token: str
    folder: Path

    @property
    def kubeconfig(self):
        return self.folder / "kubeconfig"

    def request(self, path, body=None):
        trust = ssl.create_default_context(cafile=self.folder / "apiserver.crt")
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        request = Request(self.url + path, body and json.dumps(body).encode(), headers)
        try:
            with build_opener(ProxyHandler({}), HTTPSHandler(context=trust)).open(request) as reply:
                if warnings := reply.headers.get_all("Warning"):
                    raise Refused(*warnings)
                return reply.read()
        except HTTPError as error:
            raise Refused(error.read().decode()) from None

    def answers(self, path):
        try:
            return self.request(path)
        except Refused:
            return None

    def create(self, manifest, namespace=None):
        version, kind = manifest["apiVersion"], manifest["kind"].lower()
        group = "/api/v1" if version == "v1" else f"/apis/{version}"
        scope = f"/namespaces/{namespace}" if namespace else ""
        plural = kind[:-1] + "ies" if kind.endswith("y") else kind + "s"
        return json.loads(self.request(f"{group}{scope}/{plural}?fieldValidation=Strict", manifest))


@contextmanager
def api_server(folder):
    """Yield the server's process and its API."""
    etcd, apiserver = program("etcd"), program("kube-apiserver")
    port, *etcd_ports = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{number}" for number in etcd_ports)
    api = Api(f"https://127.0.0.1:{port}", token_hex(16), folder)
    (folder / "tokens.csv").write_text(f"{api.token},admin,admin,system:masters\n")
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "accounts.key"], check=True)
    cluster = {"server": api.url, "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": api.token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    api.kubeconfig.touch(0o600)
    api.kubeconfig.write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))
    store = [
        etcd,
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    ]
    serve = [
        apiserver,
        f"--etcd-servers={clients}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        # The reconciler would insist on an address that other machines can reach.
        "--endpoint-reconciler-type=none",
        "--cert-dir=.",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--service-account-issuer=https://127.0.0.1",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
    ]
    with Process(store, folder / "etcd.log", cwd=folder, env={}) as database:
        database.until(lambda: "ready to serve client requests" in database.log)
        with Process(serve, folder / "apiserver.log", cwd=folder, env={}) as server:
            server.until(lambda: api.answers("/readyz"))
            yield server, api

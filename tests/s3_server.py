"""A pytest plugin: a real S3 server (SeaweedFS) on loopback."""

import json
import os
import socket
from dataclasses import dataclass
from importlib.util import find_spec
from uuid import uuid4

import fsspec
import pytest

from tests.deploy.programs import Process, absent, free_ports, program

BUCKET, KEY, SECRET = "zsr-tests", "test-key", "test-secret-not-for-logs"


@dataclass(frozen=True)
class S3:
    env: dict[str, str]

    def url(self, name=""):
        """A URL that nothing has used yet."""
        return f"s3://{BUCKET}/{uuid4().hex}/{name}".rstrip("/")


def _writable(port):
    # Asked first, because s3fs would spend seconds on retries.
    socket.create_connection(("127.0.0.1", port), timeout=1).close()
    files = fsspec.filesystem("s3", skip_instance_cache=True)
    files.makedirs(BUCKET, exist_ok=True)
    files.pipe(f"{BUCKET}/ready", b"." * 4096)
    return True


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The server. From then on the AWS_* variables of this process point at it."""
    weed = program("weed")
    find_spec("s3fs") or absent("the s3 extra is not installed")
    folder = tmp_path_factory.mktemp("s3")
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ["master", "volume", "filer", "s3"]
        for kind in ["", ".grpc"]
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [weed, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    command += ["-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=30", "-volume.minFreeSpace=0"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        with Process(command, folder / "log", cwd=folder) as server:
            for name, value in env.items():
                patch.setenv(name, value)
            server.until(lambda: _writable(ports["s3.port"]))
            yield S3(env)


@pytest.fixture(scope="session")
def s3_client(s3, client):
    """The tests' cluster, whose workers may have started before the server did."""
    env = s3.env
    client.run(lambda: os.environ.update(env))
    return client

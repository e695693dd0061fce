"""A pytest plugin: a real S3 server (SeaweedFS) on loopback."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass
from uuid import uuid4

import pytest

BUCKET, KEY, SECRET = "zsr-tests", "test-key", "test-secret-not-for-logs"


@dataclass(frozen=True)
class S3:
    env: dict[str, str]

    def url(self, name=""):
        """A URL that nothing has used yet."""
        return f"s3://{BUCKET}/{uuid4().hex}/{name}".rstrip("/")


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


def _wait_until_writable(s3fs, server, port, log):
    files = s3fs.S3FileSystem(skip_instance_cache=True)
    deadline = time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection(("127.0.0.1", port), timeout=1).close()
            files.makedirs(BUCKET, exist_ok=True)
            files.pipe(f"{BUCKET}/ready", b"." * 4096)
        except OSError:
            time.sleep(0.2)
        else:
            return
    pytest.fail(f"The S3 server did not start:\n{log.read_text()[-2000:]}")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The server. From then on the AWS_* variables of this process point at it."""
    weed = shutil.which("weed")
    if weed is None:
        pytest.skip("no S3 server: put SeaweedFS's `weed` on PATH")
    s3fs = pytest.importorskip("s3fs")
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
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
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
    log = folder / "log"
    with pytest.MonkeyPatch.context() as patch, log.open("w") as output:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        server = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
        try:
            for name, value in env.items():
                patch.setenv(name, value)
            _wait_until_writable(s3fs, server, ports["s3.port"], log)
            yield S3(env)
        finally:
            server.kill()
            server.wait()


@pytest.fixture(scope="session")
def s3_client(s3, client):
    """The tests' cluster, whose workers may have started before the server did."""
    env = s3.env
    client.run(lambda: os.environ.update(env))
    return client

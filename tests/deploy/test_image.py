"""The Dockerfile's own lines, run in a folder rather than a container."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.image import image_env, stages
from tests.deploy.programs import ROOT

pytestmark = pytest.mark.system

VENV = "/opt/zsr"


def test_the_image_runs_as_a_numbered_user_and_takes_only_the_environment():
    final = dict(stages()[-1])
    assert int(final["USER"]) > 0
    assert final["COPY"] == f"--from=build {VENV} {VENV}"


def test_the_build_context_has_what_is_copied_and_no_more():
    copied = {name for kind, rest in stages()[0] if kind == "COPY" for name in rest.split()[:-1]}
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in lines
    assert {line[1:] for line in lines if line.startswith("!")} == copied


@pytest.mark.skipif(
    os.environ.get("CI") != "true", reason="it downloads the image's packages: set CI=true"
)
def test_the_install_steps_give_a_zsr_that_passes_the_demo(tmp_path):
    (source := tmp_path / "src").mkdir()
    venv, base = tmp_path / "venv", Path(sys._base_executable).resolve()
    # The user's settings stay, since they say where pip finds packages.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "DASK", "AWS"))}
    for instruction, rest in stages()[0]:
        if instruction == "COPY":
            *names, target = rest.split()
            for name in names:
                copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
                copy(ROOT / name, source / target)
        elif instruction == "RUN":
            line = re.sub("^python ", f"{base} ", rest).replace(VENV, str(venv))
            # Compiling every module ahead would double the test's time.
            subprocess.run(line, shell=True, cwd=source, env=env | {"PIP_COMPILE": "0"}, check=True)
    shutil.rmtree(source)

    def run(*words):
        own = image_env() | {"PATH": f"{venv}/bin:{os.defpath}", "HOME": str(tmp_path)}
        done = subprocess.run(words, cwd=tmp_path, env=env | own, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def pins(text):
        found = re.findall(r"^([\w.-]+)==(\S+)", text, re.MULTILINE)
        return {(re.sub("[_.]", "-", name.lower()), version) for name, version in found}

    installed = pins(run("pip", "freeze"))
    assert installed <= pins((ROOT / "constraints.txt").read_text())
    assert {"bokeh", "geopandas", "prometheus-client", "rasterio", "s3fs"} <= dict(installed).keys()
    assert (venv / "bin" / "dask").exists()
    error = re.search(r"off by about ([\d.]+)", run("zsr", "demo", str(tmp_path / "demo")))
    assert 0 < float(error[1]) < 5

"""Reading the Dockerfile, and standing in for its image."""

import os
import shlex
import sys

from tests.clusters import QUIET
from tests.deploy.programs import ROOT

# The image's programs, as this checkout has them.
PROGRAMS = {"dask": [sys.executable, "-m", "dask"], "zsr": [sys.executable, "-m", "zsr_dask"]}
PROGRAMS["python"] = [sys.executable]


def stages():
    """Each stage as a list of (instruction, the rest of its line)."""
    found = []
    for line in (ROOT / "deploy" / "Dockerfile").read_text().splitlines():
        instruction, _, rest = line.partition(" ")
        if instruction == "FROM":
            found.append([])
        if found and instruction.isupper():
            found[-1].append((instruction, rest))
    return found


def image_env():
    lines = [rest for instruction, rest in stages()[-1] if instruction == "ENV"]
    return dict(pair.split("=", 1) for line in lines for pair in shlex.split(line))


def container_env(home):
    """What a container starts with. Nothing of the user's Dask or AWS settings gets in."""
    machine = {k: v for k, v in os.environ.items() if k.startswith(("OPENBLAS_", "LD_"))}
    local = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), "HOME": home, "TMPDIR": home}
    return machine | QUIET | image_env() | {name: str(value) for name, value in local.items()}

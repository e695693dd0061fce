import os
import re
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


@pytest.mark.system
def test_the_demo_runs_from_the_wheel_alone(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    assert "zsr = zsr_dask.cli:main" in next(site.glob("*/entry_points.txt")).read_text()

    run = subprocess.run(
        [sys.executable, "-m", "zsr_dask", "demo", "kept", "--workers", "2"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Synthetic" in run.stdout
    assert 0 < float(re.search(r"off by about ([\d.]+)", run.stdout)[1]) < 5
    assert "Old Town" in (tmp_path / "kept" / "assessment" / "report.html").read_text("utf-8")

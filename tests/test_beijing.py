import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio

import zsr_dask as zsr


@pytest.fixture(scope="module")
def example(real_data, tmp_path_factory):
    """The folder in which the example has run, and what it printed."""
    folder, script = tmp_path_factory.mktemp("beijing"), Path(__file__).parents[1] / "examples"
    command = [sys.executable, script / "beijing.py", real_data / "beijing"]
    return folder, subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)


def test_the_example_leaves_a_report_and_a_map_that_is_highest_in_the_centre(example):
    folder, run = example
    assert "Central school" in run.stdout
    assert "Northern clinic" in (folder / "report.html").read_text("utf-8")
    with rasterio.open(folder / "no2-2016.tif") as file:
        centre, north = (bands[0] for bands in file.sample([(116.39, 39.93), (116.23, 40.33)]))
    # The stations nearest to these read 51 and 25 that year.
    assert 45 < centre < 65
    assert 25 < north < centre - 5


def test_tuning_side_scale_reaches_the_reference(example):
    features = ["TEMP", "PRES", "DEWP", "RAIN", zsr.Wind("WSPM", "wd"), zsr.Calendar()]
    data = zsr.open_store(example[0] / "beijing.zarr").sortby("target")
    problem = zsr.Problem(data, "NO2", features, ["lon", "lat", "setting"])
    grid = {"C": np.logspace(-3, 3, 7), "side_scale": [0, 0.01, 0.03, 0.1, 0.3, 1]}
    cv = zsr.PredefinedFolds(np.arange(12) % 3, np.arange(35_064) // 168 % 3)
    assert zsr.cross_validate(zsr.DSIL(loss="squared"), problem, grid, cv).relative_mse <= 64


def test_the_embeddings_example_finds_the_stations_that_share_a_weather_record(example, capsys):
    script = runpy.run_path(Path(__file__).parents[1] / "examples" / "beijing_embeddings.py")
    data = zsr.open_store(example[0] / "beijing.zarr")
    stations = ["Changping", "Dingling", "Dongsi", "Wanliu"]
    script["main"](data.sel(target=stations).isel(time=slice(None, None, 23)).compute())
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert ["Changping", "Dingling", "0.000"] in rows

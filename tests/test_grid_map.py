import runpy
from pathlib import Path

import numpy as np
import pytest

import zsr_dask as zsr


@pytest.mark.docs
def test_the_map_follows_the_monitors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "grid_map.py")
    with pytest.warns(match="Outside the area"):
        year = example["main"](6000)
    assert year.target.values[0].startswith("CRS25830RES6000m")
    assert Path("no2-map.png").read_bytes().startswith(b"\x89PNG")

    stations = zsr.synthetic_network(n_targets=24, days=365)
    mapped = zsr.sample_grid("no2-map.tif", stations)
    assert np.corrcoef(stations.NO2.mean("time"), mapped["prediction 2021"])[0, 1] > 0.7

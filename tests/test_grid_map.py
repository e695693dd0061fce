import runpy
from pathlib import Path

import dask
import numpy as np
import pytest

import zsr_dask as zsr


def test_the_map_of_ten_thousand_sites_follows_the_monitors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "grid_map.py")
    graphs = []

    def scheduler(graph, keys, **options):
        graphs.append(len(graph.__dask_graph__()))
        return dask.get(graph, keys, **options)

    with dask.config.set(scheduler=scheduler), pytest.warns(match="Outside the area"):
        mean = example["main"](7)
    assert len(graphs) == 1
    assert graphs[0] < 200
    assert mean.shape == (10_000,)
    assert Path("no2-map.png").read_bytes().startswith(b"\x89PNG")

    stations = zsr.synthetic_network(n_targets=40, days=7)
    cells = example["places"](example["cells"](stations, 100))
    nearest = [np.hypot(*(cells - place).T).argmin() for place in example["places"](stations)]
    assert np.corrcoef(stations.NO2.mean("time"), mean[nearest])[0, 1] > 0.7

"""Maps in tiles: layers that the model remembers, and resuming."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
import xarray as xr
from typer.testing import CliRunner

import zsr_dask as zsr
from zsr_dask.cli import app
from zsr_dask.training import tiles

pytestmark = pytest.mark.filterwarnings("ignore:Outside the area")
AREA = (4.0, 51.0, 4.02, 51.02)


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    """A folder with a layer of roads, and a model of tubes that it described."""
    folder, rng = tmp_path_factory.mktemp("town"), np.random.default_rng(0)
    ends = [[AREA[:2], AREA[2:]], [(4.0, 51.015), (4.02, 51.012)]]
    gpd.GeoSeries(shapely.linestrings(ends), crs=4326).to_file(folder / "roads.gpkg")
    tubes = zsr.read_sites(
        pd.DataFrame(rng.uniform(AREA[:2], AREA[2:], (25, 2)), None, ["lon", "lat"])
    )
    layer = zsr.Layer(folder / "roads.gpkg", scales=[150])
    tubes = tubes.assign(zsr.describe_sites(tubes, layer))
    tubes["NO2"] = 20 + tubes.roads_150m.variable / 20 + rng.normal(size=25)
    model = zsr.AutoDSIL().fit(zsr.Problem(tubes, "NO2", side=["roads_150m"]), progress=False)
    model.save(folder / "model.zsr")
    return folder, layer, zsr.load_model(folder / "model.zsr")


def test_tiles_are_described_as_the_stations_were_and_resume(town, tmp_path, monkeypatch):
    _, layer, model = town
    cells = zsr.grid_sites((4.0, 51.0, 4.028, 51.02), 0.004)
    described = cells.assign(zsr.describe_sites(cells, layer)).dropna("target")
    expected = model.predict_interval(described, threshold=25)
    monkeypatch.setattr(tiles, "TILE", 12)
    tile, calls = tiles._tile, []

    def dying(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return tile(*arguments)

    monkeypatch.setattr(tiles, "_tile", dying)
    with pytest.raises(KeyboardInterrupt):
        model.predict_interval(cells, threshold=25, checkpoint=tmp_path)
    with pytest.warns(UserWarning, match="Left out 10 cells"):
        resumed = model.predict_interval(cells, threshold=25, checkpoint=tmp_path)
    xr.testing.assert_allclose(resumed, expected, atol=1e-3)
    assert len(calls) == 4
    with pytest.warns(UserWarning, match="Left out"):
        other = model.predict_interval(cells, 0.5, threshold=25, checkpoint=tmp_path)
    assert (other.upper < resumed.upper).all()


def test_a_layer_may_move_but_not_change(town):
    folder, _, model = town
    site = gpd.GeoDataFrame(geometry=[shapely.Point(4.01, 51.01)], crs=4326).to_crs(3035)
    roads = gpd.read_file(folder / "roads.gpkg")
    assert model.predict(site, layers={"roads": roads}) == model.predict(site)
    with pytest.raises(ValueError, match="has changed"):
        model.predict(site, layers={"roads": roads[:1]})


def test_the_command_maps_a_model_with_no_time(town, tmp_path):
    folder, _, model = town
    words = ["predict", str(folder / "model.zsr"), str(tmp_path / "map.tif"), "--level", "0.9"]
    words += ["--grid", "4,51,4.02,51.02", "--resolution", "0.005", "--threshold", "25"]
    CliRunner().invoke(app, words, catch_exceptions=False)
    chances = model.exceedance(zsr.grid_sites(AREA, 0.005), 25)
    with rasterio.open(tmp_path / "map.tif") as file:
        assert file.descriptions[3] == "NO2_above_25"
        np.testing.assert_allclose(file.read(4).ravel(), chances, atol=1e-6)

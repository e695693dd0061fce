"""Commands on tables with one value for each site."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import zsr_dask as zsr
from zsr_dask.cli import app


def run(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_update_reads_the_outputs_column(tmp_path):
    lon, lat, traffic = np.random.default_rng(0).random((3, 14))
    sites = pd.DataFrame(
        {"lon": lon, "lat": lat, "traffic": traffic, "NO2": 20 + 9 * traffic + lat}
    )
    sites.index = pd.Index(list("abcdefghijklmn"), name="site")
    model = zsr.DSIL().fit(zsr.Problem(sites[:12], "NO2", side=["lon", "lat", "traffic"]))
    model.save(tmp_path / "a.zsr")
    expected = model.update(sites[12:]).predict(sites).values
    for name in "NO2", "no2 (ug/m3)":
        sites[12:].rename(columns={"NO2": name}).to_csv(tmp_path / "more.csv")
        run("update", tmp_path / "a.zsr", tmp_path / "more.csv", tmp_path / "b.zsr", "--overwrite")
        np.testing.assert_allclose(zsr.load_model(tmp_path / "b.zsr").predict(sites), expected)


def test_describe_reads_the_table_as_the_experiment_says(tmp_path):
    pytest.importorskip("geopandas")
    (tmp_path / "sites.csv").write_text("label,x,y\nCafé,4321000,3210000\n", "cp1252")
    (tmp_path / "shops.csv").write_text("lon,lat\n10,52\n9,51\n11,53\n")
    (tmp_path / "a.toml").write_text(
        "store = 'sites.csv'\ncrs = 'EPSG:3035'\nencoding = 'cp1252'\nsite_column = 'label'\n"
        "[[layers]]\nsource = 'shops.csv'\nradii = [10]\n"
    )
    run("describe", tmp_path / "a.toml", tmp_path / "out.csv")
    described = pd.read_csv(tmp_path / "out.csv")
    assert described[["target", "shops_within_10m"]].to_numpy().tolist() == [["Café", 1]]

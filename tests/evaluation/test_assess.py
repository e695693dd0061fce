"""The whole assessment. A table of sites keeps it quick, and the docs run one with hours."""

import logging
import re
import sys
from pathlib import Path

import fsspec
import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from typer.testing import CliRunner

import zsr_dask as zsr
from zsr_dask.cli import app
from zsr_dask.cli.experiment import read_assessment
from zsr_dask.evaluation.assessing import _whole_stations
from zsr_dask.evaluation.steps import Steps
from zsr_dask.io import layers

pytest_plugins = ["tests.s3_server"]

FILE = """
store = "tubes.csv"
units = "ug m-3"
resolution = 1000
people = { source = "census.gpkg", weight = "people" }
zones = { source = "census.gpkg", value = "district" }
sites = "schools.csv"
cv = { n_splits = 2 }
"""


def census(people):
    halves = shapely.box([440_000, 444_000], 4_470_000, [444_000, 448_000], 4_476_000)
    columns = {"district": ["<West>", "=East"], "people": people}
    return geopandas.GeoDataFrame(columns, geometry=halves, crs=25830)


@pytest.fixture
def town(tmp_path, monkeypatch):
    """NO2 rises from 10 in the west to 34 in the east."""
    monkeypatch.chdir(tmp_path)
    east, north = np.random.default_rng(0).random((2, 14))
    points = geopandas.GeoSeries.from_xy(440_000 + 8000 * east, 4_470_000 + 6000 * north, crs=25830)
    points = points.to_crs(4326)
    tubes = pd.DataFrame({"lon": points.x, "lat": points.y, "NO2": 10 + 24 * east})
    tubes = tubes.set_axis(pd.Index([f"T{number}" for number in range(14)], name="site"))
    tubes.to_csv("tubes.csv")
    schools = tubes[:2].drop(columns="NO2").set_axis(pd.Index(["Alder", "Birch"], name="site"))
    (schools + 0.001).to_csv("schools.csv")
    census([1000, 3000]).to_file("census.gpkg")
    Path("town.toml").write_text(FILE)
    return tubes


def steps_taken(caplog, folder="out"):
    caplog.clear()
    with caplog.at_level(logging.INFO, "zsr_dask.evaluation.steps"):
        CliRunner().invoke(app, ["assess", "town.toml", folder], catch_exceptions=False)
    return {text.removesuffix("...") for text in caplog.messages if text.endswith("...")}


def test_the_job_resumes_and_redoes_what_a_changed_file_outdates(
    town, caplog, monkeypatch, unrendered
):
    with monkeypatch.context() as patch:
        patch.setattr(zsr.AutoDSIL, "exposure", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            steps_taken(caplog)
    taken = steps_taken(caplog)
    assert {"Adding up exposure", "Validating"} <= taken
    assert not {"Fitting", "Mapping"} & taken

    with rasterio.open("out/NO2/map.tif") as file:
        means = file.read(1)
    exposure = pd.read_csv("out/NO2/exposure.csv").query("threshold == 20").set_index("zone")
    assert set(exposure.index) == {"<West>", "'=East", "overall"}
    west, east = means[:, :4].mean(), means[:, 4:].mean()
    assert exposure.prediction["overall"] == pytest.approx((west + 3 * east) / 4, rel=1e-3)
    # The truth is above 20 in all the east, and in the last of the west's four columns.
    assert exposure.above_lower["overall"] <= 3250 <= exposure.above_upper["overall"]
    page = Path("out/report.html").read_text("utf-8")
    titles = re.findall("<h2>(.*?)</h2>", page)
    assert titles[:3] == ["In brief", "Districts", "Sites of interest"]
    assert f"<strong>{(town.NO2 > 20).sum()} of 14</strong> monitors breach" in page
    assert "&lt;West&gt;" in page
    assert "ug m-3" not in page
    assert not steps_taken(caplog)
    assert Path("out/report.html").read_text("utf-8") == page

    census([1000, 0]).to_file("census.gpkg")
    Path("town.toml").write_text(FILE.replace('sites = "schools.csv"', ""))
    taken = steps_taken(caplog)
    assert {"Counting people", "Adding up exposure", "Writing the report"} <= taken
    assert not {"Fitting", "Mapping", "Validating"} & taken
    overall = pd.read_csv("out/NO2/exposure.csv").iloc[-1]
    assert overall.prediction == pytest.approx(west, rel=1e-3)
    assert not Path("out/NO2/sites.csv").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("assume = { road = 1 }", "side information 'road'"),
        ('side = ["fold"]', "cells have no 'fold'"),
        ('model = { type = "MPLC" }', "Use AutoDSIL"),
        ('assume = "urban"', "assume names each value"),
        ('year = "last"', "year is a number"),
    ],
)
def test_a_mistaken_setting_is_refused_before_anything_is_written(town, setting, message):
    town.assign(fold=np.arange(14)).to_csv("tubes.csv")
    Path("town.toml").write_text(f"{FILE}{setting}")
    problem, settings = read_assessment(Path("town.toml"))
    with pytest.raises(ValueError, match=message):
        zsr.assess(problem, "out", **settings)
    assert not Path("out").exists()


def test_districts_keep_their_own_people_however_small_or_far_they_are(town, unrendered):
    """Tiny lies inside one cell, and Far beyond the layer of roads. `zone` is a descriptor too."""
    edges = np.array([[0, 0, 4300, 6000], [4300, 0, 4400, 100], [4400, 0, 8000, 6000]])
    boxes = shapely.box(*(np.r_[edges, [[9000, 0, 11_000, 6000]]] + [440_000, 4_470_000] * 2).T)
    people = pd.Series({"West": 1000, "Tiny": 5000, "East": 500, "Far": 9000})
    columns = {"district": people.index, "people": people.to_numpy()}
    geopandas.GeoDataFrame(columns, geometry=boxes, crs=25830).to_file("census.gpkg")
    census([1, 2]).to_file("roads.gpkg")
    roads = zsr.Layer("roads.gpkg", value="people")
    tubes = zsr.read_sites(town.reset_index().assign(zone=["urban", "rural"] * 7))
    tubes = tubes.merge(described := zsr.describe_sites(tubes, roads))
    assessment = zsr.assess(
        zsr.Problem(tubes, "NO2", side=["lon", "lat", "zone", *described]),
        "out",
        resolution=1000,
        people=zsr.Layer("census.gpkg", weight="people"),
        zones=zsr.Layer("census.gpkg", value="district"),
        assume={"zone": "urban"},
        limits=[{"period": "year", "threshold": 0.001}],
        cv=zsr.ZeroShotKFold(2),
    )
    found = assessment.exposure
    np.testing.assert_allclose(found.above[people.index], [1000, 5000, 500, 0], rtol=1e-6)
    assert found.unjudged["Far"] == pytest.approx(9000)
    assert found.unjudged["Tiny"] == 0


def test_a_rerun_warns_again_and_deletes_only_what_it_wrote(town, monkeypatch):
    def assess(outputs):
        problem = zsr.Problem(town.assign(A=town.NO2, B=town.NO2), outputs, side=["lon", "lat"])
        given = {"people": zsr.Layer("census.gpkg", weight="people"), "zones": zones}
        with pytest.warns(UserWarning, match="hold 1,000 of the 4,000"):
            zsr.assess(problem, "out", area=census([1, 1])[:1], resolution=2000, **given, cv=cv)

    zones, cv, read = zsr.Layer("census.gpkg", value="district"), zsr.ZeroShotKFold(2), []
    reader = layers.read_frame
    monkeypatch.setattr(layers, "read_frame", lambda *given: read.append(1) or reader(*given))
    monkeypatch.setattr("zsr_dask.evaluation.assessing._page", lambda *_: b"")
    assess(["A", "B"])
    assert len(read) == 2
    Path("out/A/sites.csv").write_text("mine")
    assess(["B"])
    assert [path.name for path in Path("out/A").iterdir()] == ["sites.csv"]
    with pytest.raises(FileExistsError, match=r"A/sites\.csv"):
        zsr.assess(zsr.Problem(town.assign(A=town.NO2), "A"), "out")
    Steps("out", Path("out/work/assessment.txt").read_text().splitlines()[1:]).make_way([])
    assert {path.name for path in Path("out").iterdir()} == {"A", "work"}


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_nothing_is_deleted_through_a_link_or_for_being_listed(tmp_path):
    folder, archive = tmp_path / "out", tmp_path / "archive"
    listed = ["moved/map.tif", "thesis", "notes.txt", "B/map.tif", "C/map.tif"]
    Steps(str(folder), []).make_way(listed)
    kept = [archive / "map.tif", folder / "notes.txt", folder / "work/notes.txt"]
    kept += [folder / "thesis/one.txt", folder / "B/map.tif/one.txt"]
    for path in *kept, folder / "C/map.tif":
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_text("mine")
    (folder / "moved").symlink_to(archive)
    (steps := Steps(str(folder), ["A/map.tif"])).make_way(["A/map.tif"])
    steps.forget_unused()
    assert all(path.exists() for path in kept)
    assert not (folder / "C").exists()


def test_the_default_folds_count_only_stations_with_readings():
    data = zsr.synthetic_network(5, 2)
    data["NO2"][0] = np.nan
    assert _whole_stations(None, zsr.Problem(data, "NO2", ["rain"])).n_splits == 4


def test_files_that_no_assessment_wrote_are_kept(town, caplog):
    Path("report.html").write_text("mine")
    with pytest.raises(FileExistsError, match=r"report\.html"):
        steps_taken(caplog, ".")


def test_a_record_with_no_whole_year_is_refused(tmp_path):
    with pytest.raises(ValueError, match="85% of a calendar year"):
        zsr.assess(zsr.Problem(zsr.synthetic_network(3, 20), "NO2", ["rain"]), tmp_path)


def test_a_problem_leaves_out_the_periods_of_faults():
    data = zsr.synthetic_network(3, 4)
    faults = pd.DataFrame({"target": ["synthetic-001"], "since": ["2021-01-03"], "until": [None]})
    expected = data.NO2.copy()
    expected[1, 48:] = np.nan
    np.testing.assert_array_equal(zsr.Problem(data, "NO2", without=faults).data.NO2, expected)


def test_the_layers_and_the_folder_may_be_on_s3(town, s3, caplog, unrendered):
    census([1000, 3000]).to_file("census.shp")
    grid = {
        "crs": "EPSG:25830",
        "transform": rasterio.Affine(1000, 0, 439_000, 0, -1000, 4_477_000),
    }
    with rasterio.open("slope.tif", "w", "GTiff", 10, 8, 1, dtype="float32", **grid) as file:
        file.write(np.tile(np.arange(10, dtype="float32"), (8, 1)), 1)
    files, remote = fsspec.filesystem("s3", skip_instance_cache=True), s3.url()
    for path in Path().iterdir():
        files.put_file(str(path), f"{remote}/{path.name}")
        path.unlink()
    text = f'{FILE}area = "census.shp"\n[[layers]]\nsource = "slope.tif"\nvalue = true\n'
    text = re.sub(r'"(\w+\.[a-z]+)"', rf'"{remote}/\1"', text.replace("gpkg", "shp"))
    Path("town.toml").write_text(text)
    assert "Mapping" in steps_taken(caplog, f"{remote}/out")
    assert b"&lt;West&gt;" in files.cat_file(f"{remote}/out/report.html")
    assert not steps_taken(caplog, f"{remote}/out")
    model = zsr.load_model(f"{remote}/out/NO2/model.zsr")
    assert np.corrcoef(model.predict(town[["lon", "lat"]]), town.NO2)[0, 1] > 0.9

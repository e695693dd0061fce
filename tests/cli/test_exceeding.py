import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from typer.testing import CliRunner

import zsr_dask as zsr
from tests.models.test_conditional_dsil import FIXED, network, posed
from zsr_dask.cli import app

MODEL = zsr.ConditionalDSIL(n_components=15, **FIXED)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exceeding")
    data = network(4, 40).assign_coords(target=["=1+1", "b", "c", "d"])
    zsr.write_store(data, folder / "data.zarr")
    problem = posed(zsr.open_store(folder / "data.zarr"))
    MODEL.fit(problem).save(folder / "model.zsr")
    zsr.DSIL(loss="squared", side_scale=1).fit(problem).save(folder / "plain.zsr")
    cv = zsr.ZeroShotKFold(2, time_block="4D")
    zsr.cross_validate(MODEL, problem, cv=cv).save(folder / "result.zsr")
    return folder


@pytest.fixture
def command(client, folder, monkeypatch):
    monkeypatch.chdir(folder)

    def run(words):
        words = [*words.split(), "--scheduler", client.scheduler.address]
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout

    return run


def test_predict_writes_the_apis_chances_and_counts(command):
    limits = "--threshold 50 --threshold 62.5 --period day"
    assert "Expected exceedances in n days" in command(
        f"predict model.zsr data.zarr p.csv {limits} --counts n.csv"
    )
    model, data = zsr.load_model("model.zsr"), zsr.open_store("data.zarr")
    chances, counts = pd.read_csv("p.csv"), pd.read_csv("n.csv")
    for threshold in 50, 62.5:
        expected = model.exceedance(data, threshold, "day").values
        np.testing.assert_allclose(chances[f"NO2_above_{threshold}"], expected.ravel(), atol=1e-6)
        np.testing.assert_allclose(counts[f"NO2_above_{threshold}"], np.nansum(expected, axis=1))
    assert counts["target"][0] == "'=1+1"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plain.zsr data.zarr x.csv --threshold 50", "fit --intervals"),
        ("model.zsr data.zarr x.csv --threshold 50ppb", "plain number"),
        ("model.zsr data.zarr x.csv --threshold O3=50", "'O3'"),
        ("model.zsr data.zarr x.csv --threshold 50 --period month", "Use AutoDSIL"),
        ("model.zsr data.zarr x.csv --counts n2.csv", "--threshold"),
    ],
)
def test_a_mistaken_limit_is_explained(command, folder, words, message):
    with pytest.raises(ValueError, match=message):
        command(f"predict {words}")
    assert not (folder / "x.csv").exists()


def test_the_report_gives_the_scores(command, folder, unrendered):
    command("report result.zsr r.html --threshold 55 --period day")
    overall = zsr.load_result("result.zsr").exceedance_scores(55, "day").loc["overall"]
    page = (folder / "r.html").read_text("utf-8")
    assert f"the Brier score is {overall.skill:.0%} better" in page
    assert "Reliability: daily mean above 55" in page


def test_the_reliability_diagram_adds_up_to_the_scores(folder):
    result = zsr.load_result(folder / "result.zsr")
    ax = zsr.plot_reliability(result, 55, ax=Figure().subplots())
    points = np.vstack([line.get_xydata() for line in ax.lines[1:]])
    shares = np.array([bar.get_height() for bar in ax.patches]) / 100
    overall = result.exceedance_scores(55).loc["overall"]
    np.testing.assert_allclose(
        shares @ points[np.argsort(points[:, 0])] * overall.n / 100,
        overall[["expected", "observed"]],
    )


def test_a_search_has_no_held_out_exceedances(tmp_path):
    found = zsr.search(zsr.DSIL(loss="squared"), posed(network(4, 40)), {"C": [1]})
    with pytest.raises(ValueError, match="cross_validate"):
        found.report(tmp_path / "r.html", threshold=50)


def test_counts_alone_need_no_file_of_chances(command):
    command("predict model.zsr data.zarr --threshold 50 --period day --counts days.nc")
    model, data = zsr.load_model("model.zsr"), zsr.open_store("data.zarr")
    expected = model.exceedance(data, 50, "day").sum("time")
    np.testing.assert_allclose(xr.load_dataset("days.nc")["NO2_days_over_50"], expected)

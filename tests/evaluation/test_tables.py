"""Validating, reporting on and commanding a model of one value for each site."""

import re
from html import unescape

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from typer.testing import CliRunner

import zsr_dask as zsr
from zsr_dask.analysis.remoteness import error_far_away
from zsr_dask.cli import app

CV = zsr.PredefinedFolds("fold")


def sites(count, seed, prefix):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.uniform(size=(count, 3)), columns=["lon", "lat", "traffic"])
    no2 = 25 * np.exp(table.traffic + rng.normal(0, 0.1, count))
    return table.assign(site=[f"{prefix}{n}" for n in range(count)], NO2=no2, fold=table.index % 2)


def text_of(path):
    return unescape(" ".join(re.sub("<.*?>", " ", path.read_text("utf-8")).split()))


@pytest.fixture(scope="module")
def table():
    return sites(24, 0, "S")


@pytest.fixture(scope="module")
def result(table):
    return zsr.cross_validate(zsr.AutoDSIL(), zsr.Problem(table, "NO2", side=["traffic"]), cv=CV)


def test_held_out_values_are_those_of_a_fit_to_the_other_fold(table, result):
    problem = zsr.Problem(table[table.fold == 1], "NO2", side=["traffic"])
    model, tested = zsr.AutoDSIL().fit(problem), table[table.fold == 0]
    bounds, errors = result.intervals(period="year"), result.predictions.values - table.NO2
    assert result.predictions.dims == bounds.lower.dims == ("target",)
    np.testing.assert_allclose(bounds.upper[::2], model.predict_interval(tested).upper, rtol=1e-5)
    assert result.scores("year").RMSE["overall"] == pytest.approx(np.sqrt((errors**2).mean()))
    constant = table.groupby("fold").NO2.mean()[1 - table.fold].to_numpy()
    assert result.relative_mse == pytest.approx(
        100 * errors @ errors / sum((constant - table.NO2) ** 2)
    )
    assert result.exceedance_scores(40).observed["overall"] == (table.NO2 > 40).sum()
    allowed = np.hypot(1, 1.4) * 0.3 * table.NO2.clip(20)
    quality = result.quality_indicator(units="µg/m³")
    np.testing.assert_allclose(quality.stations.annual, errors.abs() / allowed)
    with pytest.raises(ValueError, match="one value for each site"):
        zsr.plot_series(result, "S0")


def test_a_saved_result_holds_its_table(result, tmp_path):
    result.save(tmp_path / "result.zsr")
    loaded = zsr.load_result(tmp_path / "result.zsr")
    np.testing.assert_allclose(loaded.intervals(0.5).lower, result.intervals(0.5).lower)


def test_the_report_counts_misses_and_judges_no_unlike_site(table, result, tmp_path, unrendered):
    new = sites(2, 1, "N").assign(traffic=[0.4, -3]).drop(columns="NO2")
    result.report(tmp_path / "report.html", new_sites=new, threshold=1000)
    page = text_of(tmp_path / "report.html")
    assert "1 new site is below it; N1 cannot be judged" in page
    assert "0 of 1 new sites that can be judged" in page
    assert re.search(r"more of traffic, NO2 is [\d.]+% higher", page)
    assert not re.search(r"\bnan\b", page)
    result.report(tmp_path / "report.html", threshold=40)
    above = table.NO2 > 40
    missed = (above & (result.predictions.values <= 40)).sum()
    told = (
        f"Of {above.sum()} measured annual means above the limit of 40, the model missed {missed}."
    )
    assert told in text_of(tmp_path / "report.html")


def test_clustered_sites_are_held_out_town_by_town(table):
    towns = np.array([[0, 0], [1, 0], [0, 1], [1, 1], [0.5, 0.5], [0.5, 1.2]]).repeat(4, axis=0)
    clustered = table.assign(lon=towns[:, 0] + table.lon / 50, lat=towns[:, 1] + table.lat / 50)
    grid = table.assign(lon=table.index % 6 / 5, lat=table.index // 6 / 5)
    far, even = (
        error_far_away(zsr.cross_validate(LinearRegression(), problem, cv=CV), None)
        for problem in (zsr.Problem(data, "NO2", side=["traffic"]) for data in (clustered, grid))
    )
    assert even is None
    assert far["near"] < 3 < 20 < far["far"]


def test_the_commands_take_a_table_and_tubes(table, result, tmp_path, monkeypatch, unrendered):
    def run(command):
        outcome = CliRunner().invoke(app, command.split(), catch_exceptions=False)
        assert outcome.exit_code == 0, outcome.output
        return outcome.output

    monkeypatch.chdir(tmp_path)
    table.rename(columns=str.upper).to_csv("sites.csv", sep=";", index=False)
    (tmp_path / "no2.toml").write_text(
        'store = "sites.csv"\ny = "NO2"\nside = ["traf*"]\n'
        '[cv]\ntype = "PredefinedFolds"\ntarget_fold = "fold"\n'
    )
    tubes = pd.concat([sites(3, 2, "T"), table[:2].assign(site=["A", "B"])]).drop(columns="fold")
    tubes.assign(NO2=1.3 * tubes.NO2).to_csv("tubes.csv", index=False)
    sites(5, 3, "C").assign(People=[0, 0, 0, 9, 1]).to_csv("new.csv", index=False)

    assert f"{result.relative_mse:.1f}%" in run(
        "evaluate no2.toml --predictions p.csv --save r.zsr"
    )
    assert len(pd.read_csv("p.csv")) == len(table)
    run("fit no2.toml no2.zsr")
    told = run("update no2.zsr taught.zsr --means tubes.csv --uncertainty 0.02 --cross-validate")
    assert "too high, by those at 2 stations" in told
    assert "RMSE without" in told
    assert "The bias of each table" in run("summary taught.zsr")
    assert "reduction" in run("rank-sites no2.zsr new.csv -n 1 --weights people")
    run("report r.zsr --tubes tubes.csv --new-sites new.csv")
    page = text_of(tmp_path / "report.html")
    highest = (
        zsr.load_model("taught.zsr")
        .predict(pd.read_csv("new.csv").rename(columns={"traffic": "TRAFFIC"}))
        .max()
    )
    assert "too high, by those at 2 stations" in page
    assert float(re.findall(r"highest annual mean: ([\d.]*\d)", page)[0]) == pytest.approx(
        float(highest), rel=0.02
    )

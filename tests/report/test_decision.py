"""The opening of the report, against annual means worked out with pandas."""

import re
from html import unescape

import numpy as np
import pandas as pd
import pytest

import zsr_dask as zsr
from zsr_dask.analysis.assessment import annual_intervals, annual_means, site_means
from zsr_dask.analysis.importance import permutation_importance

MODEL = zsr.DSIL(loss="squared", side_scale=0.3)
CV = zsr.ZeroShotKFold(3, all_pairs=True)
NAMES = ["Harbour", "Old Town", "Park", "Ring Road", "School", "Zoo", "Mill", "Airport", "Docks"]


def words(result, folder, **options):
    """The page's text, section by section."""
    result.report(folder / "report.html", **options)
    sections = re.findall(
        r"<h2>(.*?)</h2>(.*?)</section>", (folder / "report.html").read_text("utf-8"), re.S
    )
    return {
        title: unescape(" ".join(re.sub("<.*?>", " ", body).split())) for title, body in sections
    }


@pytest.fixture(scope="module")
def city():
    """A year of daily means at nine stations, and at two new sites."""
    hourly = zsr.synthetic_network(n_targets=11, days=365)[["NO2", "wind_speed", "traffic"]]
    daily = hourly[["NO2", "wind_speed"]].coarsen(time=24, coord_func="min").mean()
    daily = daily.assign_coords(time=pd.date_range("2021", periods=365)).assign_attrs(
        timezone="UTC"
    )
    daily = daily.rename(NO2="PM10").assign(
        traffic=hourly.traffic,
        kind=("target", ["Road", "park", "road "] * 3 + ["road"] * 2),
        name=("target", [*NAMES, "Planned school", "Planned flats"]),
    )
    daily["PM10"] = daily.PM10.fillna(daily.PM10.mean("time"))
    return daily.isel(target=slice(9)), daily.isel(target=slice(9, None)).drop_vars("PM10")


def posed(data):
    return zsr.Problem(data, "PM10", ["wind_speed"], ["traffic"])


@pytest.fixture(scope="module")
def result(city):
    return zsr.cross_validate(MODEL, posed(city[0]), cv=CV)


def test_the_rival_is_the_mean_of_training_stations_of_the_same_kind(city, result):
    data, table = city[0], annual_means(result, None)
    kinds = data.kind.to_series().str.strip().str.lower().to_numpy()
    rival = np.full(data.PM10.shape, np.nan)
    for fold in CV.split(posed(data)):
        for target in fold.test_targets:
            alike = [other for other in fold.train_targets if kinds[other] == kinds[target]]
            donors = data.PM10.values[alike or fold.train_targets]
            rival[target, fold.test_times] = donors[:, fold.test_times].mean()
    np.testing.assert_allclose(table.rival, rival.mean(axis=1))
    np.testing.assert_allclose(table.observed, data.PM10.mean("time"))
    np.testing.assert_allclose(table.predicted, result.predictions.mean("time"))


def test_it_opens_with_annual_means_the_objective_and_new_sites(city, result, tmp_path, unrendered):
    page = words(result, tmp_path, new_sites=city[1])
    assert list(page)[:3] == ["Verdict", "Quality objective", "New sites"]
    table, quality = annual_means(result, None), result.quality_indicator()
    rival = np.sqrt(((table.rival - table.observed) ** 2).mean())
    for expected in [
        f"annual mean is off by about {result.scores('year').RMSE['overall']:.3g} ",
        f"the {rival:.3g} of taking the mean of other stations of the same kind",
        f"{quality.annual:.2f} annual MQI",
        "the EU's limit of 40 µg/m³",
    ]:
        assert expected in page["Verdict"]
    assert "correlation" not in page["Verdict"]
    assert all(name in page["Verdict"] for name in NAMES)
    assert "Planned school" in page["New sites"]
    assert not [
        title for title, text in page.items() if "synthetic-" in text and title != "Settings"
    ]
    assert "Annual means, by station" not in page["Scores"]
    assert not [title for title, text in page.items() if re.search(r"\bnan\b", text)]


def test_new_sites_are_held_to_the_users_limit(city, result, tmp_path, unrendered):
    means = MODEL.fit(posed(city[0])).predict(city[1]).mean("time").values
    found = site_means(result, city[1], 0.9, [means[0]], None)
    np.testing.assert_allclose(found.prediction, means)
    assert found[means[0]].iloc[0] == pytest.approx(0.5)
    for limit, told in (1000, "2 new sites are below it"), (-1000, "are above it"):
        page = words(result, tmp_path, new_sites=city[1], threshold=limit, period="year")
        assert told in page["Verdict"]
        assert "EU's limit" not in page["Verdict"]


def test_a_model_with_a_station_effect_gives_its_own_annual_intervals(city, tmp_path, unrendered):
    result = zsr.cross_validate(zsr.DSIL(loss="squared"), posed(city[0]))
    table, bounds = annual_intervals(result, 0.8, None), result.intervals(0.8, "year").compute()
    np.testing.assert_allclose(table[["lower", "upper"]], np.c_[bounds.lower, bounds.upper])
    inside = table.observed.between(table.lower, table.upper).mean()
    assert f"The 80% intervals hold {inside:.0%}" in words(result, tmp_path, level=0.8)["Verdict"]

    expected = zsr.DSIL(loss="squared").fit(posed(city[0])).exceedance(city[1], 35, "year")
    np.testing.assert_allclose(site_means(result, city[1], 0.8, [35], None)[35], expected[:, 0])


def test_a_constituent_has_its_own_limit_and_stations_left_out_are_counted(
    city, tmp_path, unrendered
):
    benzo = (city[0].PM10 / 10).assign_attrs(units="ng/m3")
    benzo[0, :120] = np.nan
    data = city[0].assign({"BaP in PM10": benzo})
    result = zsr.cross_validate(MODEL, zsr.Problem(data, "BaP in PM10", ["wind_speed"]), cv=CV)
    page = words(result, tmp_path, new_sites=city[1])
    assert re.findall("Against the EU's (.*?):", page["Verdict"]) == ["limit of 1 ng/m³"]
    assert "1 station had no year with 85% of the readings" in page["Verdict"]
    assert "left out for having under 75% of 2021: 'Harbour'" in page["Quality objective"]


def test_a_record_without_a_summer_gets_no_annual_verdict(city, tmp_path, unrendered):
    data = city[0].assign(PM10=city[0].PM10.where(city[0].time.dt.season != "JJA"))
    page = words(zsr.cross_validate(MODEL, posed(data), cv=CV), tmp_path)
    assert "the mean over the record is off" in page["Verdict"]
    assert "annual MQI" not in page["Quality objective"]
    assert "Annual means" not in page["Scores"]


def test_auto_dsils_report_credits_the_network_and_plots_no_false_grid(tmp_path, unrendered):
    # Each station reads one shared series, at a level that rises towards the east.
    data, rng = zsr.synthetic_network(n_targets=12, days=21), np.random.default_rng(0)
    level = 10 * (data.lon - data.lon.mean()) / data.lon.std()
    data["NO2"] = level + 0 * data.rain + rng.normal(100, 10, 504) + rng.normal(size=(12, 504))
    problem = zsr.Problem(data, "NO2", ["rain", zsr.NetworkReadings()], ["lon", "lat"])
    result = zsr.cross_validate(zsr.AutoDSIL(budget=4), problem)
    # Scrambling the shared series adds twice its variance to the error.
    first = permutation_importance(problem, result._folds[:1], result.models[:1])
    rise = first.importance / 100 * result.folds["mse"][0]
    assert rise["NetworkReadings"] == pytest.approx(200, rel=0.5)
    assert rise["lon"] != 0
    result.report(tmp_path / "report.html")
    plots = re.findall("<h3>(.*?)</h3>", (tmp_path / "report.html").read_text("utf-8"))
    assert "kernel_x" in plots
    assert not {"C", "bandwidth_x"} & {*plots}
    assert max(map(len, repr(result).splitlines()[2:6])) <= 110

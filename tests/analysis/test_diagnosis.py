import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist, pdist
from typer.testing import CliRunner

import zsr_dask as zsr
from zsr_dask import embeddings as emb
from zsr_dask.cli import app

SIDE = ["traffic", "elevation", "setting"]


@pytest.fixture(scope="module")
def data(small_network):
    return small_network.isel(time=slice(240))


def posed(data, side=SIDE):
    return zsr.Problem(data, "NO2", ["temperature", "wind_speed", zsr.Calendar()], side)


@pytest.fixture(scope="module")
def sites(data):
    """Four copies of one station: as it is, hotter, far busier, and in an unknown setting."""
    sites = data.isel(target=[2] * 4).drop_vars("NO2").copy(deep=True)
    sites.temperature[1] += 8
    sites.traffic[2], sites.setting[3] = 200, "coastal"
    return sites.assign_coords(target=["twin", "<b>hot</b>", "$busy$", "coastal"])


@pytest.fixture(scope="module")
def found(data, sites):
    return zsr.diagnose(posed(data), sites)


def test_it_says_who_resembles_whom_and_why_not(found):
    assert found.table["outside"].tolist() == [False, True, True, True]
    assert found.table.loc["twin"].tolist() == [False, 0, "synthetic-002", 0, "synthetic-002"]
    for words in [
        "3 of 4 new sites lie outside all of the 9 stations.",
        "'twin' resembles 'synthetic-002'",
        "'<b>hot</b>' is unlike every station in its weather,",
        "'$busy$' is unlike every station in its description,",
        "No station has 'traffic' as high as 200",
        "No station has 'setting' = 'coastal'",
    ]:
        assert words in str(found)


def test_the_description_is_judged_as_the_model_judges_it(data, sites):
    for side in SIDE, [*SIDE, "lon", emb.BAHSIC(2)]:
        problem = posed(data, side)
        expected = zsr.DSIL(loss="squared", side_scale=1).fit(problem).applicability(sites)
        table = zsr.diagnose(problem, sites).table
        np.testing.assert_allclose(table.description, expected.dissimilarity / expected.threshold)
        assert table["nearest in description"].iloc[2] == expected.nearest.iloc[2]


def test_the_weather_is_the_mmd_in_the_shared_hours():
    x = np.random.default_rng(0).normal(np.arange(5)[:, None, None] / 3, size=(5, 60, 2))
    data = zsr.Problem.from_arrays(x, np.empty((5, 0))).data
    problem = zsr.Problem(data.isel(target=slice(4)), features=["x0", "x1"])
    found = zsr.diagnose(problem, data.isel(target=[4], time=slice(20, None)))
    x = x[:, 20:] / x[:4, 20:].std(axis=(0, 1))
    width = np.median(pdist(np.vstack(x[:4])))
    gram = np.array([[np.exp(-((cdist(a, b) / width) ** 2) / 2).mean() for a in x] for b in x])
    mmd = np.sqrt((gram.diagonal() + gram.diagonal()[:, None] - 2 * gram).clip(0))
    np.testing.assert_allclose(found.distances["weather"].iloc[0], mmd[4, :4], rtol=1e-3)
    nearest = np.sort(mmd[:4, :4])[:, 1]
    low, high = np.quantile(nearest, [0.25, 0.75])
    limit = min(nearest.max(), high + 1.5 * (high - low))
    assert found.limits == {"weather": pytest.approx(limit, rel=1e-3)}


def test_another_year_is_compared_with_its_own_season():
    rng, time = np.random.default_rng(0), pd.date_range("2020", "2023", freq="12h")
    shared = 10 * np.cos(2 * np.pi * time.day_of_year.to_numpy() / 365) + rng.normal(size=len(time))
    warmth = shared + 0.1 * rng.normal(size=(4, len(time)))
    data = xr.Dataset({"warmth": (("target", "time"), warmth)}, {"time": time})
    problem = zsr.Problem(data.sel(time=slice("2021")), features="warmth")
    summer = data.isel(target=[0]).sel(time=slice("2022-06", "2022-08"))
    found = zsr.diagnose(problem, summer)
    assert "same days of other years" in str(found)
    assert not found.table.outside.item()
    assert zsr.diagnose(problem, summer + 3).table.outside.item()


def test_a_target_without_readings_is_no_station_and_a_short_record_is_named(data):
    data = data.copy(deep=True)
    data.NO2[:2], data.temperature[1, 60:] = np.nan, np.nan
    found = zsr.diagnose(posed(data), data.isel(target=[0, 1]))
    assert list(found.distances["weather"]) == list(data.target[2:])
    assert str(found).count("weather in only 25% of") == 1


def test_the_plot_shows_the_distances(found):
    ax = zsr.plot_diagnosis(found, "twin", ax=Figure().subplots())
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert names[0] == "synthetic-002"
    for aspect, limit in found.limits.items():
        (line,) = (line for line in ax.lines if line.get_label() == aspect.capitalize())
        expected = found.distances[aspect].loc["twin", names] / limit
        np.testing.assert_allclose(line.get_xdata(), expected, rtol=1e-6)
    ax = zsr.plot_diagnosis(found, ax=Figure().subplots())
    assert [ax.get_yticklabels()[n].get_text() for n in (0, -1)] == ["coastal", "twin"]
    with pytest.raises(ValueError, match="Did you mean 'twin'"):
        zsr.plot_diagnosis(found, "twins")


def test_bad_input_is_explained(data, sites, monkeypatch):
    for problem, new, message in [
        (posed(data), sites.drop_vars("traffic"), "At the new sites.*'traffic'"),
        (posed(data), sites.assign(elevation=sites.elevation.assign_attrs(units="ft")), "'ft'"),
        (posed(data), sites.assign(wind_speed=sites.wind_speed * np.nan), "No hour at 'twin'"),
        (posed(data.isel(target=[0])), sites, "takes 2 or more"),
        (zsr.Problem(data, "NO2", zsr.Calendar()), sites, "Nothing tells these targets apart"),
    ]:
        with pytest.raises(ValueError, match=message):
            zsr.diagnose(problem, new)
    monkeypatch.setattr("zsr_dask.analysis.diagnosis._MOST_PAIRS", 35)
    with pytest.raises(ValueError, match="36 pairs"):
        zsr.diagnose(posed(data), sites)


def test_the_command_prints_draws_and_reports_the_same(
    client, data, sites, found, tmp_path, monkeypatch, unrendered
):
    monkeypatch.chdir(tmp_path)
    zsr.write_store(data, "known.zarr")
    zsr.write_store(sites, "new.zarr")
    (tmp_path / "e.toml").write_text(
        f"""store = "known.zarr"
        y = "NO2"
        features = ["temperature", "wind_speed"]
        side = {SIDE}
        model.loss = "squared"
        cv = {{ n_splits = 2, time_block = "1D" }}
        """
    )
    words = "diagnose e.toml new.zarr --plot new.png --report r.html --scheduler"
    run = CliRunner().invoke(
        app, [*words.split(), client.scheduler.address], catch_exceptions=False
    )
    assert " ".join(str(found).split()) in " ".join(run.stdout.split())
    assert (tmp_path / "new.png").exists()
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "3 of 4 new sites lie outside" in page
    assert "&lt;b&gt;hot" in page
    assert "<b>" not in page


def seasonal(offsets):
    rng, time = np.random.default_rng(0), pd.date_range("2021", "2021-06", freq="6h")
    shared = np.linspace(0, 20, len(time)) + rng.normal(size=len(time))
    warmth = shared + np.array(offsets)[:, None]
    return xr.Dataset({"warmth": (("target", "time"), warmth)}, {"time": time})


def test_a_station_of_one_season_neither_resembles_a_site_nor_sets_the_limit():
    data, hot = seasonal([0, 0.5, 1, 1.5]), seasonal([8])
    data.warmth[0, :450] = np.nan
    found = zsr.diagnose(zsr.Problem(data, features="warmth"), hot)
    without = zsr.diagnose(zsr.Problem(data.isel(target=slice(1, None)), features="warmth"), hot)
    assert found.table.outside.item()
    assert found.table["nearest in weather"].item() == 3
    assert found.table.weather.item() == pytest.approx(without.table.weather.item(), rel=0.05)
    assert "weather in only part of that period" in str(found)


def test_stations_that_share_their_weather_do_not_set_a_limit_of_zero():
    problem = zsr.Problem(seasonal([0, 0, 1, 1, 2, 2]), features="warmth")
    assert zsr.diagnose(problem, seasonal([0.1, 9])).table.outside.tolist() == [False, True]
    alone = zsr.diagnose(zsr.Problem(seasonal([0, 0]), features="warmth"), seasonal([0, 1])).table
    assert alone.outside.tolist() == [False, True]
    assert alone["nearest in weather"].notna().all()

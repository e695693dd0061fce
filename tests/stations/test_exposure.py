"""Joint draws, and the exposure, chances of a breach and stations' areas that follow from them."""

from dataclasses import replace

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import zsr_dask as zsr
from tests.stations.oracle import dense, kernel
from tests.stations.towns import fit, split, town
from zsr_dask.cli import app
from zsr_dask.stations.pathwise import Departures

pytestmark = pytest.mark.filterwarnings("ignore:Outside the area")
SIDE = ["traffic", "lon", "lat"]


@pytest.fixture(scope="module")
def data():
    data = town(18, days=730)
    return data.assign(NO2=data.NO2.assign_attrs(units="ug/m3"))


@pytest.fixture(scope="module")
def stations(data):
    return split(data, 14)[0].sel(time="2018")


@pytest.fixture(scope="module")
def model(stations):
    return fit(stations, SIDE)


@pytest.fixture(scope="module")
def timeless(stations):
    table = stations[SIDE].assign(NO2=stations.NO2.mean("time", keep_attrs=True))
    return zsr.AutoDSIL().fit(zsr.Problem(table, "NO2", side=SIDE), progress=False)


@pytest.fixture(scope="module")
def weather(data):
    return split(data, 14)[0].assign(wind=data.wind.broadcast_like(data.NO2[:14]))


@pytest.fixture(scope="module")
def cells():
    cells, rng = zsr.grid_sites((0, 50, 0.25, 50.16), 0.01), np.random.default_rng(0)
    columns = {"traffic": rng.uniform(size=400), "people": rng.poisson(2, 400)}
    columns["borough"] = np.where(cells.lon < 0.1, "West", np.where(cells.lon < 0.2, "East", ""))
    return cells.assign({name: ("target", values) for name, values in columns.items()})


@pytest.mark.parametrize(
    ("period", "time"),
    [("year", slice(None)), ("month", slice(59)), ("day", slice(2))],
)
def test_draws_have_the_quantiles_of_new_and_of_measured_sites(model, data, period, time):
    sites = data.drop_vars("NO2").isel(target=[0, 14, 15], time=time)
    drawn = model.draw(sites, 2000, period)
    assert drawn.dims == ("draw", "target", "time")
    ends = model.quantile(sites, [0.05, 0.95], period)
    below = (drawn < ends).mean("draw")
    assert (abs(below - ends.q) < 0.02).all()


def test_sites_share_the_doubt_of_a_later_year(model, data):
    drawn = np.log(model.draw(data.drop_vars("NO2").isel(target=[0, 1]), 1000))
    trained, later = (np.corrcoef(drawn[..., year].T)[0, 1] for year in (0, 1))
    assert later > max(trained, 0) + 0.4


def test_a_sites_level_lasts_from_month_to_month(model, data):
    site = data.drop_vars("NO2").isel(target=[15], time=slice(59))
    assert 0.5 < np.corrcoef(model.draw(site, 500, "month")[:, 0].T)[0, 1] < 1


def test_draws_go_together_as_in_a_dense_process(timeless, cells, stations):
    sites, state = cells.isel(target=[0, 1, 30, 200, 399]), timeless._state
    places = state.unlimited.places
    mean, covariance = dense(places.levels, places.points(state.describe(sites), np.full(5, -1)))
    levels = np.log(timeless.draw(sites, 5000) / stations.NO2.mean("time").median()).values
    deviation = np.sqrt(covariance.diagonal())
    assert (abs(levels.mean(axis=0) - mean) < 0.06 * deviation).all()
    assert (abs(np.cov(levels.T) - covariance) < 0.15 * np.outer(deviation, deviation)).all()


def test_passing_errors_are_shared_as_departures_from_the_network(timeless, cells):
    places, sites = timeless._state.unlimited.places, cells.isel(target=[0, 1, 30, 200, 399])
    points = places.points(timeless._state.describe(sites), np.full(5, -1))
    drawn = Departures(places.levels, 3000, 0).at(points, 2, np.random.default_rng(0))
    covariance, network = places.levels.covariance, places.levels.points
    mean = replace(covariance, parameters=covariance.parameters.mean(axis=0, keepdims=True))
    cross = kernel(mean, 0, points, network).mean(axis=1)
    expected = kernel(mean, 0, points, points) - cross - cross[:, None]
    expected += kernel(mean, 0, network, network).mean()
    expected /= np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    np.testing.assert_allclose(
        np.cov(drawn.reshape(10, -1)), np.kron(np.eye(2), expected), atol=0.2
    )


def test_a_seed_names_the_draws(timeless, cells):
    first, again, other = (timeless.draw(cells, 3, seed=seed) for seed in (1, 1, 2))
    xr.testing.assert_identical(first, again)
    assert (first != other).all()


@pytest.mark.parametrize("timed", [False, True])
def test_exposure_sums_the_map_and_its_draws(model, timeless, cells, weather, timed, monkeypatch):
    model, options = (model, {"weather": weather.sel(time="2019")}) if timed else (timeless, {})
    year = model.predict_interval(cells, period="year", threshold=30, **options).squeeze()
    drawn = model.draw(cells, 1500, **options).squeeze()
    assert abs(((year.lower < drawn) & (drawn < year.upper)).mean("draw") - 0.9).max() < 0.04
    monkeypatch.setattr("zsr_dask.training.tiles.TILE", 150)
    table = model.exposure(cells, "people", "borough", 30, **options)
    assert table.index.tolist() == ["East", "West", "overall"]
    for zone, row in table.iterrows():
        people = cells.people * ((cells.borough == zone) | (zone == "overall"))
        assert row.prediction == pytest.approx(year.prediction.weighted(people).mean().item())
        assert row.above == pytest.approx((year.probability * people).sum().item())
        assert row.unjudged == people[~year.applicable].sum()
        sums = {
            "": drawn.weighted(people).mean("target"),
            "above_": ((drawn > 30) * people).sum("target"),
        }
        for prefix, values in sums.items():
            ends = values.quantile([0.05, 0.95]).values
            bounds = row[[f"{prefix}lower", f"{prefix}upper"]]
            np.testing.assert_allclose(bounds, ends, atol=0.15 * np.ptp(ends))


def test_years_and_thresholds_each_get_their_rows(model, cells, weather):
    few = cells.isel(target=slice(6))
    table = model.exposure(few, threshold=[0, 1000], weather=weather)
    assert table.index.names == ["year", "threshold", "zone"]
    # With no weights it is area: a cell of 0.01° is 1.112 km by 0.7125 km here.
    np.testing.assert_allclose(table.above, [6 * 1.112 * 0.7125, 0] * 2, atol=0.005)
    assert table.loc[2019].upper.iloc[0] > table.loc[2019].lower.iloc[0]


def test_a_zone_is_one_however_it_is_spelt(timeless, cells):
    few = cells.isel(target=slice(5)).assign(people=("target", [1, 2, 4, 8, 16]))
    for zones, expected in [
        (["Soho", "soho ", None, " ", "Bow"], {"Bow": 16, "Soho": 3}),
        ([10, 9, np.nan, 9, 10], {9: 10, 10: 17}),
    ]:
        table = timeless.exposure(few.assign(zone=("target", zones)), "people", "zone", 0)
        assert list(table.above.items()) == [*expected.items(), ("overall", 31)]


def test_several_outputs_each_get_their_rows(stations, cells):
    means = stations.NO2.mean("time", keep_attrs=True)
    table, few = stations[SIDE].assign(NO2=means, PM10=means / 2), cells.isel(target=slice(3))
    both = zsr.AutoDSIL().fit(zsr.Problem(table, ["NO2", "PM10"], side=SIDE), progress=False)
    rows = both.exposure(few, threshold={"NO2": 30, "PM10": 15})
    assert rows.above["NO2", "overall"] == pytest.approx(rows.above["PM10", "overall"], 0.02)
    assert both.compliance(few).output.value_counts().to_dict() == {"NO2": 15, "PM10": 12}
    drawn = both.draw(few, 300)
    assert abs(xr.corr(drawn.NO2, drawn.PM10, "draw")).max() < 0.2


def test_workers_give_the_same_exposure(timeless, cells, client, monkeypatch):
    monkeypatch.setattr("zsr_dask.training.tiles.TILE", 150)
    here = timeless.exposure(cells, "people", "borough", 30)
    with client.as_current():
        pd.testing.assert_frame_equal(timeless.exposure(cells, "people", "borough", 30), here)


def test_people_with_no_value_are_unjudged(model, data):
    sites = data.drop_vars("NO2").isel(target=[0, 1]).sel(time="2018")
    sites = sites.assign(wind=sites.wind.where(sites.target == "s000"), people=("target", [3, 7]))
    with pytest.warns(UserWarning, match="weight of 7, of 10"):
        overall = model.exposure(sites, "people", threshold=0).loc["overall"]
    assert (overall.above, overall.above_upper, overall.unjudged) == (3, 3, 7)
    assert overall.prediction == pytest.approx(model.predict(sites, period="year")[0].item())


def test_what_cannot_be_summed_is_refused(model, timeless, cells, weather):
    with pytest.raises(ValueError, match="whole year"):
        model.exposure(cells, weather=weather.isel(time=slice(90)))
    with pytest.raises(ValueError, match="0 or more"):
        timeless.exposure(cells.assign(people=-cells.people), "people")
    with pytest.raises(ValueError, match="rename that zone"):
        timeless.exposure(
            cells.assign(borough=cells.borough.where(False, "overall")), None, "borough"
        )
    with pytest.raises(ValueError, match="same name"):
        timeless.exposure(cells.isel(target=[0, 0]))
    with pytest.raises(ValueError, match="memory"):
        timeless.draw(cells, 10**10)


def test_a_models_compliance_has_the_monitors_rows(model, data):
    sites = split(data, 14)[1]
    true, table = zsr.compliance(sites.NO2), model.compliance(sites.drop_vars("NO2"))
    assert list(table) == [*true, "chance", "applicable"]
    limits = ["target", "year", "standard", "period", "threshold", "allowed", "capture"]
    pd.testing.assert_frame_equal(table[limits], true[limits], check_dtype=False)
    assert ((table.verdict == "unknown") == (table.period == "hour")).all()
    annual = table.query("threshold == 40").chance
    np.testing.assert_allclose(annual, model.exceedance(sites, 40, "year").values.ravel())
    days = model.exceedance(sites, 50, "day").groupby("time.year").sum().transpose("target", ...)
    np.testing.assert_allclose(table.query("period == 'day'")["count"], days.values.ravel())


def test_the_chance_of_a_count_is_that_of_its_interval(model, data):
    site = data.isel(target=[15]).sel(time="2018")
    bounds = model.expected_exceedances(site, 40, "day", level=0.8)
    limits = [
        {"period": "day", "threshold": 40, "allowed": int(bounds[end].item())}
        for end in ("lower", "upper")
    ]
    table = model.compliance(site, limits)
    np.testing.assert_allclose(table.chance, [0.9, 0.1], atol=0.03)
    assert table.verdict.tolist() == ["exceeded", "met"]


def test_part_of_a_year_can_only_show_a_breach(model, data):
    limits = [{"period": "day", "threshold": value, "allowed": 18} for value in (5, 500)]
    table = model.compliance(data.isel(target=[15], time=slice(60)), limits)
    assert table.verdict.tolist() == ["exceeded", "unknown"]


def test_ozone_is_judged_over_years_and_over_its_season(model, data):
    site, how = data.isel(target=[0]), {"pollutant": "O3 MDA8", "units": "ppb"}
    for limits in "EU", "WHO":
        table, true = model.compliance(site, limits, **how), zsr.compliance(site.NO2, limits, **how)
        np.testing.assert_allclose(table.statistic, true.statistic, rtol=0.1, atol=8)
    counts = model.compliance(site, **how).query("allowed == 18")
    assert counts.statistic.iloc[1] == pytest.approx(counts["count"].mean())


def test_one_value_for_each_site_is_an_annual_mean(timeless, cells):
    table = timeless.compliance(cells).query("threshold == 20")
    np.testing.assert_allclose(table.chance, timeless.exceedance(cells, 20))
    assert table.year.isna().all()


@settings(max_examples=4, deadline=None, derandomize=True)
@given(tolerance=st.floats(0, 0.3), least=st.floats(0, 3))
def test_a_station_represents_the_cells_in_its_band(timeless, cells, stations, tolerance, least):
    areas = timeless.representativeness(cells, tolerance=tolerance, least=least)
    measured = stations.NO2.mean("time").values[:, None]
    np.testing.assert_allclose(areas["mean"], measured[:, 0], rtol=1e-4)
    means = areas["mean"].values[:, None]
    near = abs(timeless.predict(cells).values - means) <= np.maximum(tolerance * means, least)
    np.testing.assert_array_equal(areas.represents, near)
    np.testing.assert_array_equal(areas.people, near @ cells.people.values)
    np.testing.assert_array_equal(areas.unrepresented, ~near.any(axis=0))
    assert areas.unrepresented_people == cells.people[~near.any(axis=0)].sum()


def test_a_station_counts_with_what_it_measured_in_the_last_year(model, cells, weather):
    few = cells.isel(target=slice(4))
    closed = weather.assign(
        NO2=weather.NO2.where((weather.target != "s000") | (weather.time.dt.year < 2019))
    )
    areas = model.representativeness(few, weather=closed)
    assert (areas.year, areas.least) == (2019, 2)
    np.testing.assert_allclose(areas["mean"], weather.NO2[1:].sel(time="2019").mean("time"))
    modelled = model.representativeness(few, weather=weather.sel(time="2018").drop_vars("NO2"))
    np.testing.assert_allclose(modelled["mean"], weather.NO2.sel(time="2018").mean("time"), 0.02)


def test_the_commands_give_the_same(model, timeless, cells, weather, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(words):
        return CliRunner().invoke(app, words.split(), catch_exceptions=False).stdout

    model.save("days.zsr")
    timeless.save("tubes.zsr")
    weather.to_netcdf("air.nc")
    few = cells.isel(target=[0, 1, 15]).assign(borough=("target", ["=West", "=West", "East"]))
    few.to_dataframe().rename(columns=str.title).to_csv("sites.csv")
    zones = {"name": ["All"], "heads": [900]}
    gpd.GeoDataFrame(zones, geometry=[shapely.box(0, 50, 0.2, 50.1)], crs=4326).to_file("z.gpkg")

    timed, columns = "days.zsr sites.csv --weather air.nc", "--weights people --zones borough"
    run(f"exposure {timed} --year 2019 {columns} --threshold 30 --table e.csv")
    written = pd.read_csv("e.csv")
    expected = model.exposure(few, "people", "borough", 30, weather=weather).loc[2019]
    np.testing.assert_allclose(
        written[["prediction", "above"]], expected[["prediction", "above"]], 1e-3
    )
    assert written.borough[0] == "'=West"

    grid = "tubes.zsr --grid z.gpkg --side traffic=0.5 --weights heads --weights-from z.gpkg"
    run(f"exposure {grid} --zones name --zones-from z.gpkg --threshold 0 --table g.csv")
    assert pd.read_csv("g.csv", index_col="name").above.to_dict() == pytest.approx(
        {"All": 900, "overall": 900}
    )
    run(f"representativeness {grid} --table r.csv --map r.tif")
    assert pd.read_csv("r.csv").people.max() == pytest.approx(900)
    assert "no station" in run("representativeness tubes.zsr sites.csv")

    run(f"draw {timed} d.csv -n 3 --start 2019")
    assert pd.read_csv("d.csv").filter(like="NO2").size == 3 * 3

    run("compliance sites.csv --model days.zsr --weather air.nc --year 2019 --table c.csv")
    expected = model.compliance(few, weather=weather).query("year == 2019")
    np.testing.assert_allclose(pd.read_csv("c.csv").chance, expected.chance, atol=1e-3)
    assert "chance" in run("compliance sites.csv --model tubes.zsr")

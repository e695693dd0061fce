"""Tubes and sensors inform every site, and each has errors of its own."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

import zsr_dask as zsr
from tests.stations.towns import annual, fit, monthly, split, town
from zsr_dask.stations.effect import effect_of
from zsr_dask.stations.errors import Persistence

pytestmark = pytest.mark.filterwarnings("ignore:Outside the area")
SIDE = ["traffic", "lon", "lat"]
DATA = town(46, own=0.08)
STATIONS, OTHERS = split(DATA, 4)
TUBED, UNMEASURED = split(OTHERS, 24)
BARE = TUBED.drop_vars("NO2")


@pytest.fixture(scope="module")
def model():
    return fit(STATIONS, SIDE)


@pytest.fixture(scope="module")
def updated(model):
    return model.update(BARE, monthly(TUBED))


def error(table):
    return np.sqrt(np.mean(np.log(table.prediction / table.true) ** 2))


@settings(max_examples=10)
@given(st.lists(st.integers(0, 200), min_size=4, max_size=4))
def test_spans_go_together_as_the_means_of_their_hours_do(numbers):
    lasting = Persistence(np.array([0.01, 8, 300]), np.array([0.2, 0.5, 0.3]), 1.0)
    start, end = np.array(numbers[:2], float), np.add(numbers[:2], numbers[2:]) + 48.0
    hours = [np.arange(*span) for span in zip(start, end, strict=True)]
    expected = [[lasting.correlation(a[:, None] - b).mean() for b in hours] for a in hours]
    np.testing.assert_allclose(lasting.between(start, end, start, end), expected, atol=1e-3)


def test_tubes_inform_other_sites_as_a_refit_with_them_would(updated):
    ours, theirs = (
        annual(m, UNMEASURED) for m in (updated, fit(DATA.isel(target=slice(28)), SIDE))
    )
    assert (
        abs(ours.prediction - theirs.prediction) / (theirs.upper - theirs.lower) * 2
    ).mean() < 0.1


def test_a_measured_year_is_predicted_at_what_was_measured(updated):
    table = annual(updated, TUBED.isel(target=slice(4)))
    np.testing.assert_allclose(table[["lower", "upper"]], table[["true", "true"]], rtol=0.01)


def test_a_tube_informs_the_address_next_door(model):
    site = TUBED.isel(target=[0])
    door = site.assign(lon=site.lon + 1e-4).assign_coords(target=["next door"])
    after = annual(model.update(site, monthly(site, 1.6)), door).prediction.item()
    assert after > 1.35 * site.NO2.mean()


def test_the_order_of_updates_does_not_matter(model):
    tubes, week = split(TUBED, 3)[0], TUBED.isel(target=[2, 3], time=slice(180, 187))
    first = model.update(tubes, monthly(tubes)).update(week)
    second = model.update(week).update(tubes, monthly(tubes))
    at = OTHERS.isel(target=[2, 3, 30])
    pd.testing.assert_frame_equal(annual(first, at), annual(second, at), rtol=1e-6)


@pytest.mark.parametrize("readings", [None, STATIONS])
@pytest.mark.parametrize("names", [["s002", "s003"], ["A", "B"]])
def test_tubes_at_stations_reveal_their_tables_bias(model, readings, names):
    hung = DATA.isel(target=slice(2, 16))
    hung = hung.assign_coords(target=[*names, *hung.target.values[2:]])
    corrected = model.update(hung.drop_vars("NO2"), monthly(hung, 1.2), readings=readings)
    bias = corrected.summary().biases.iloc[0]
    assert bias.lower < 20 < bias.upper < bias.lower + 20
    assert bias.at_stations == 2
    table = annual(corrected, TUBED.isel(target=slice(6)))
    assert error(table) < 0.04
    assert table.inside.all()


def test_without_any_they_are_taken_as_corrected(updated):
    assert updated.summary().biases.iloc[0].tolist() == [24, 0, 0, 0, 0]


@pytest.mark.parametrize("kind", ["tubes", "sensors"])
def test_an_instruments_gain_does_not_average_away(model, kind):
    off = TUBED.assign(NO2=TUBED.NO2 * np.random.default_rng(0).normal(1, 0.1, (24, 1)))
    if kind == "tubes":
        told = model.update(BARE, monthly(off).assign(**{"uncertainty (%)": 10}))
    else:
        told = model.update(off, uncertainty=0.1)
    table = annual(told, TUBED)
    assert table.inside.mean() >= 0.8
    assert error(table) < 0.08


def test_flat_months_do_not_flatten_the_days(model):
    sites = TUBED.isel(target=slice(3))
    tubes = monthly(sites).assign(NO2=lambda table: table.groupby("target").NO2.transform("mean"))
    spread = [
        m.predict(sites).resample(time="MS").std() / m.predict(sites).mean("time")
        for m in (model, model.update(sites, tubes))
    ]
    assert spread[1].mean() == pytest.approx(spread[0].mean().item(), rel=0.1)


def test_a_summer_says_less_about_the_year_where_stations_differ_in_their_seasons():
    amplitudes = np.random.default_rng(0).normal(0, 0.2, (46, 1))
    data = DATA.assign(NO2=DATA.NO2 * np.exp(amplitudes * np.cos(np.arange(365) * 2 * np.pi / 365)))
    stations, sites = split(data, 22)
    model = fit(stations)
    assert annual(model.update(sites.sel(time="2018-07")), sites).inside.mean() >= 0.8
    lost = (stations.target < "s008") & (stations.time.dt.month != 7)
    left = stations.assign(NO2=stations.NO2.where(~lost))
    found = fit(left).fill(left.isel(target=slice(8)), readings=left)
    assert ((found.lower <= data.NO2) & (found.upper >= data.NO2)).where(lost).mean() >= 0.8


def test_tubes_of_a_year_with_no_weather_are_set_beside_the_network(model):
    earlier = DATA.assign(NO2=1.5 * DATA.NO2).assign_coords(
        time=DATA.time - np.timedelta64(365, "D")
    )
    sites = TUBED.isel(target=slice(5))
    tubes = earlier.NO2.sel(target=sites.target).mean("time").to_dataframe().assign(year=2017)
    told = model.update(sites, tubes.reset_index(), readings=earlier.sel(target=STATIONS.target))
    assert error(annual(told, sites)) < 0.03


def test_held_out_tubes_of_a_later_year_are_predicted_at_that_years_level(model):
    sites = TUBED.isel(target=slice(6))
    later = sites.assign_coords(time=sites.time + np.timedelta64(365, "D"))
    found = model.cross_validate_means(later, monthly(later, 0.8)).loc["overall"]
    assert abs(found.prediction - found.observed) < abs(found.without - found.observed) / 3


def test_a_table_may_describe_its_sites_even_as_a_kind_that_no_station_is():
    data = DATA.assign(setting=("target", ["a", "b"] * 12 + ["kerb"] * 22))
    data = data.assign(NO2=data.NO2 * xr.where(data.setting == "kerb", 2, 1))
    model, kerbs = fit(split(data, 8)[0], ["traffic", "setting"]), data.isel(target=slice(24, 34))
    tubes = monthly(kerbs).join(kerbs[["traffic", "setting"]].to_dataframe(), on="target")
    told, others = model.update(data[["wind"]], tubes), data.isel(target=slice(34, None))
    assert error(annual(told, others)) < 0.15
    assert told.applicability(others).applicable.mean() > 0.7


def test_holding_out_tubes_shows_what_the_others_are_worth(model):
    sites = TUBED.isel(target=slice(8))
    found = model.cross_validate_means(sites, monthly(sites))
    np.testing.assert_allclose(found.observed[:-1], sites.NO2.mean("time"), rtol=1e-3)
    np.testing.assert_allclose(found.without[:-1], annual(model, sites).prediction, rtol=0.01)
    others = sites.isel(target=slice(1, None))
    expected = annual(model.update(others, monthly(others)), sites.isel(target=[0])).prediction
    assert found.prediction.iloc[0] == pytest.approx(expected.item(), rel=0.01)
    errors = (found.prediction - found.observed)[:-1]
    assert found.RMSE["overall"] == pytest.approx(np.sqrt(np.mean(errors**2)))


def test_a_model_with_no_time_learns_from_more_values():
    table = DATA.drop_vars("wind").mean("time").to_dataframe()
    few, all_of_them = (
        zsr.AutoDSIL().fit(zsr.Problem(table[:n], "NO2", side=SIDE)) for n in (4, 30)
    )
    for told in few.update(table[4:30]), few.update(means=table[4:30].reset_index()):
        xr.testing.assert_allclose(told.predict(table), all_of_them.predict(table), rtol=1e-3)


@pytest.mark.parametrize("first", ["readings", "months", "year"])
def test_measurements_that_contradict_each_other_are_both_doubted(model, first):
    sites = TUBED.isel(target=slice(2))
    year = sites.NO2.mean("time").to_dataframe().reset_index().assign(year=2018)
    told = model.update(sites, {"readings": None, "months": monthly(sites), "year": year}[first])
    table = annual(told.update(sites, monthly(sites, 1.3)), sites)
    assert (table.prediction / table.true).between(0.97, 1.33).all()
    assert (table.upper / table.lower > 1.15).all()


def test_a_stations_name_is_enough_for_its_tubes(model):
    sites = TUBED.isel(target=slice(2))
    tubes = monthly(DATA.isel(target=[0, 1, 4, 5]), 1.2)
    assert model.update(sites, tubes, readings=STATIONS).summary().biases.bias[0] > 18
    with pytest.raises(ValueError, match="'s000', 's001' have nothing to be compared with"):
        model.update(sites.drop_vars("NO2"), tubes)


def test_tubes_carry_on_the_record_of_a_station_that_closed():
    running = (STATIONS.target != "s000") | (STATIONS.time.dt.month < 7)
    stations = STATIONS.assign(NO2=STATIONS.NO2.where(running))
    model, later = fit(stations), STATIONS.isel(target=[0], time=slice(181, None))
    tubes = monthly(later, 1.15)
    for sites, readings in (later.drop_vars("NO2"), None), (BARE, stations):
        told = model.update(sites, tubes, readings=readings)
        assert told.predict(later).mean().item() == pytest.approx(tubes.NO2.mean(), rel=0.05)


@pytest.mark.parametrize("readings", [None, STATIONS])
def test_a_table_that_has_grown_teaches_what_it_would_have_at_once(model, readings, tmp_path):
    hung = DATA.isel(target=slice(2, 8))
    hung = hung.assign_coords(target=["A", *hung.target.values[1:]])
    sites, tubes = hung.drop_vars("NO2"), monthly(hung, 1.2)
    tubes["NO2"] *= np.random.default_rng(0).normal(1, 0.07, len(tubes))
    earlier = tubes[(tubes.start < "2018-07") & (tubes.target != "s007")]
    model.update(sites, earlier, readings=readings).save(tmp_path / "model.zsr")
    tubes.to_csv(tmp_path / "tubes.csv", index=False, float_format="%.8g")
    grown = zsr.load_model(tmp_path / "model.zsr").update(sites, tubes, readings=readings)
    at_once, at = model.update(sites, tubes, readings=readings), OTHERS.isel(target=[0, 3, 30])
    biases, expected = at_once.summary().biases, annual(at_once, at)
    for told in grown, grown.update(sites, tmp_path / "tubes.csv"):
        pd.testing.assert_frame_equal(told.summary().biases, biases, rtol=1e-3)
        pd.testing.assert_frame_equal(annual(told, at), expected, rtol=1e-3)


def test_a_table_may_come_again_rounded_or_with_more_replicates(model):
    hung, rng = TUBED.isel(target=slice(3)), np.random.default_rng(0)
    sites, exact, at = hung.drop_vars("NO2"), monthly(hung), hung.isel(target=[0])
    first, second = (exact.assign(NO2=exact.NO2 * rng.normal(1, 0.07, len(exact))) for _ in "ab")
    told, both = model.update(sites, first), pd.concat([first, second])
    rounded = told.update(sites, first.round({"NO2": 1}))
    pd.testing.assert_frame_equal(annual(rounded, at), annual(told, at))
    grown, at_once = told.update(sites, both), model.update(sites, both)
    pd.testing.assert_frame_equal(annual(grown, at), annual(at_once, at), rtol=1e-3)


def test_new_tubes_at_a_station_are_not_left_out_in_silence(model):
    hung = DATA.isel(target=slice(2, 5))
    sites, tubes = hung.isel(target=[2]).drop_vars("NO2"), monthly(hung, 1.2)
    told = model.update(sites, tubes[tubes.start < "2018-07"], readings=STATIONS)
    with pytest.warns(UserWarning, match="'s002'.*left out"):
        told.update(sites, tubes)


def test_a_table_that_agrees_with_another_by_chance_keeps_its_own_bias(updated):
    site = TUBED.isel(target=[0])
    tubes = monthly(site).assign(NO2=lambda table: table.NO2 * [1, *[1.1] * 11])
    assert len(updated.update(site, tubes).summary().biases) == 2


def test_a_site_whose_means_are_all_left_out_stays_a_new_one(model):
    sites = TUBED.isel(target=slice(2))
    tubes = monthly(sites)
    tubes.loc[tubes.target == "s004", ["start", "end"]] += pd.Timedelta("730D")
    for _ in range(2):
        with pytest.warns(UserWarning, match="left out.*s004"):
            model = model.update(sites.drop_vars("NO2"), tubes)
    table = annual(model, sites)
    assert (table.upper / table.lower > 1.1).tolist() == [True, False]


def test_a_campaigns_seasons_are_those_of_a_dense_regression_on_its_readings():
    rng, angle = np.random.default_rng(0), np.arange(365) * 2 * np.pi / 365
    seasons = rng.normal(0, 0.6, (46, 2)) @ [np.sin(angle), np.cos(angle)]
    passing = lfilter([1], [1, -0.8], rng.normal(size=(46, 365)))
    values = 2 * DATA.wind.values + rng.normal(10, 3, (46, 1)) + seasons + passing
    stations, sites = split(DATA.assign(temperature=(DATA.NO2.dims, values)), 20)
    model, site = fit(stations, y="temperature"), sites.isel(target=[0])
    effect, given, parts = effect_of(model._state), model._state.at(site, None), []

    def keep_parts(columns):
        rows = model._state.fit.clipped(columns.rows(slice(1)))
        parts.extend([*effect.parts(rows, effect.trend), rows.clock])
        return np.zeros((1, 1))

    given.map(keep_parts, 1)
    response, basis, clock = parts
    (usual,), (prior,) = effect.shapes.at(given.sites, np.array([-1]))
    deviation = np.median(effect.places.evidence.measurements.deviation)
    errors = deviation**2 * effect.persistence.correlation(clock[:, None] - clock)
    design = np.column_stack([np.ones(365), basis])
    weighted = np.linalg.solve(errors, design).T
    precision = weighted @ design + np.pad(np.linalg.inv(prior), (1, 0))
    surprise = site.temperature.values[0] - response - basis @ usual
    expected = np.linalg.solve(precision, weighted @ surprise)[1:3]
    found = effect_of(model.update(site)._state).posterior(given.sites).shape[0] - usual
    assert np.linalg.norm(found[:2] - expected) < 0.07 * np.linalg.norm(expected)


def test_three_dry_days_make_no_desert():
    rain = (2 * DATA.wind.values - 1 + np.random.default_rng(0).normal(size=(46, 365))).clip(0) ** 2
    stations, sites = split(DATA.assign(NO2=(DATA.NO2.dims, rain)), 8)
    model, site = fit(stations), sites.isel(target=[0])
    dry = site.isel(time=np.sort(DATA.wind.values.argsort()[:3]))
    columns = ["prediction", "lower", "upper"]
    before, after = (annual(m, site)[columns] for m in (model, model.update(dry)))
    np.testing.assert_allclose(after, before, rtol=0.2)

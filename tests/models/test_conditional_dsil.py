from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.spatial.distance import cdist
from scipy.stats import norm

import zsr_dask as zsr
from tests.networks import no_computing
from tests.oracles import daily_values

SAMPLE = Path(__file__).parents[1] / "samples" / "conditional-1.zsr"
PERIODS, ZONE = ["hour", "day", "max8h"], "Asia/Shanghai"
FIXED = {"bandwidth_x": 1.5, "regularization": 0.3, "relevance": 0, "side_scale": 0.5}


def network(m, days, seed=0):
    """NO2 is 50 + 10 wind + 8 traffic, and noise of deviation 5. The wind changes mostly by day."""
    rng, grid = np.random.default_rng(seed), ("target", "time")
    wind = rng.uniform(-1, 1, (m, days)).repeat(24, 1) + rng.uniform(-0.3, 0.3, (m, 24 * days))
    traffic = np.linspace(-1, 1, m)
    no2 = 50 + 10 * wind + 8 * traffic[:, None] + 5 * rng.normal(size=wind.shape)
    time = pd.date_range("2021-01-01 16:00", periods=24 * days, freq="h")
    return xr.Dataset(
        {"wind": (grid, wind), "NO2": (grid, no2), "traffic": ("target", traffic)},
        {"target": [f"t{number}" for number in range(m)], "time": time},
        {"timezone": ZONE},
    )


def posed(data, y="NO2"):
    return zsr.Problem(data, y, ["wind"], ["traffic"])


@pytest.fixture(scope="module")
def model():
    return zsr.ConditionalDSIL(n_components=40).fit(posed(network(6, 60)))


@pytest.fixture(scope="module")
def sites():
    return network(5, 30, seed=1).isel(target=[1, 2, 3])


def table(data, period):
    """A row for each site and period: what describes it, its traffic, and its output."""
    parts = []
    for _, site in data.groupby("target"):
        own = site.squeeze("target")[["wind", "NO2"]].reset_coords(drop=True).to_dataframe()
        own = own.dropna().reindex(own.index)
        columns = [own.wind, own.NO2]
        if period != "hour":
            wanted = [("wind", "day"), ("wind", period), ("NO2", period)]
            columns = [daily_values(own[name], ZONE, by) for name, by in dict.fromkeys(wanted)]
        rows = pd.concat(columns, axis=1).dropna().to_numpy()
        parts.append(np.insert(rows, -1, site.traffic.item(), axis=1))
    return np.vstack(parts)


@pytest.mark.parametrize(("period", "days"), [("hour", 2), ("day", 12), ("max8h", 12)])
def test_at_full_rank_it_is_the_textbook_embedding(period, days):
    data, new = network(3, days), network(4, 3, seed=1).isel(target=[1, 2])
    data["NO2"] = data.NO2.where(np.random.default_rng(0).random(data.NO2.shape) > 0.1)
    train, test = table(data, period), table(new, period)
    fitted = zsr.ConditionalDSIL(n_components=150, kernel_s="linear", **FIXED).fit(posed(data))

    def kernel(a, b):
        spread = np.append(train[:, :-2].std(axis=0), data.traffic.std() / FIXED["side_scale"])
        a, b = a[:, :-1] / spread, b[:, :-1] / spread
        on_x = np.exp(-cdist(a[:, :-1], b[:, :-1], "sqeuclidean") / (2 * FIXED["bandwidth_x"] ** 2))
        return (1 + on_x) * (1 + np.outer(a[:, -1], b[:, -1]))

    n, gram = len(train), kernel(train, train)
    center = np.eye(n) - 1 / n
    inverse = np.linalg.inv(center @ gram @ center + FIXED["regularization"] * np.eye(n))
    weights = 1 / n + (kernel(test, train) - gram.mean(axis=0)) @ center @ inverse
    order = np.argsort(train[:, -1])
    cdf = np.sort(weights[:, order].cumsum(axis=1).clip(0, 1), axis=1)
    thresholds = np.array([42.0, 50, 58])
    expected = 1 - cdf[:, np.searchsorted(train[order, -1], thresholds) - 1]

    found = fitted.exceedance(new, thresholds, period).values.reshape(-1, 3)
    np.testing.assert_allclose(found[~np.isnan(found[:, 0])], expected, atol=1e-5)
    if period == "hour":
        np.testing.assert_allclose(fitted.predict(new).values.ravel(), weights @ train[:, -1], 1e-5)


def test_it_finds_the_true_distribution_at_new_sites(model, sites):
    mean = 50 + 10 * sites.wind + 8 * sites.traffic
    error = model.exceedance(sites, 55) - norm.sf(55, mean, 5)
    assert abs(error).mean() < 0.03
    assert abs(model.quantile(sites, 0.9) - norm.ppf(0.9, mean, 5)).mean() < 1
    daily = norm.sf(55, mean.values.reshape(3, -1, 24).mean(axis=2), 5 / 24**0.5)
    assert abs(model.exceedance(sites, 55, "day") - daily).mean() < 0.07
    assert (model.best_params_.side_scale > 0).all()


def test_tuning_distrusts_a_description_that_only_names_the_stations():
    data, rng = network(9, 20), np.random.default_rng(0)
    names = [f"noise{number}" for number in range(8)]
    data = data.assign({name: ("target", rng.normal(size=9)) for name in names})
    problem = zsr.Problem(data, "NO2", ["wind"], names)
    # Rows held out at random would reward it: eight columns fit nine stations' levels exactly.
    chosen = zsr.ConditionalDSIL(n_components=40).fit(problem).best_params_
    assert chosen.side_scale["hour"] < 0.3


@pytest.mark.parametrize("period", PERIODS)
def test_probabilities_are_valid_and_fall_even_far_from_training(model, sites, period):
    wild = sites.assign(wind=5 * sites.wind, traffic=20 * sites.traffic)
    with pytest.warns(UserWarning, match="area of applicability"):
        chances = model.exceedance(wild, np.linspace(-50, 150, 41), period).dropna("time")
    assert (chances.diff("threshold") <= 0).all()
    assert (chances[..., 0] == 1).all()
    assert (chances[..., -1] == 0).all()


def test_days_are_local_and_need_most_of_their_hours(model, sites):
    gappy = sites.copy(deep=True)
    gappy.wind[0, 24:30] = gappy.wind[1, 24:31] = gappy.wind[2] = np.nan
    chances = model.exceedance(gappy, 50, "day")
    assert chances.time[1] == np.datetime64("2021-01-02T16")
    assert chances.date[1] == np.datetime64("2021-01-03")
    counts = model.expected_exceedances(gappy, [50, 60], "day")
    assert counts.n.values.tolist() == [30, 29, 0]
    np.testing.assert_allclose(counts[:, 0], [*np.nansum(chances[:2], axis=1), np.nan])


@pytest.mark.parametrize("period", PERIODS)
def test_lazy_sites_give_lazy_answers(model, sites, period):
    lazy = sites.drop_vars("NO2").chunk(target=1, time=100).assign(traffic=sites.traffic)
    with no_computing():
        chances = model.exceedance(lazy, [45, 55], period)
        count = model.expected_exceedances(lazy, 55, period)
    xr.testing.assert_allclose(chances.compute(), model.exceedance(sites, [45, 55], period))
    np.testing.assert_allclose(count, chances.sel(threshold=55).sum("time"))


def test_a_cluster_and_many_batches_give_the_same_answer(
    model, sites, client, tmp_path, monkeypatch
):
    zsr.write_store(network(6, 60), tmp_path / "network.zarr")
    problem = posed(zsr.open_store(tmp_path / "network.zarr"))
    monkeypatch.setattr("zsr_dask.data.loading._LEAST_BYTES", 1)
    monkeypatch.setattr("zsr_dask.cluster.passes.FAN_IN", 2)
    with dask.config.set({"zsr.cache-limit": 0}):
        spread = zsr.ConditionalDSIL(n_components=40).fit(problem, client=client)
    for period in PERIODS:
        found = spread.exceedance(sites.chunk(), 55, period).compute(scheduler=client)
        xr.testing.assert_allclose(found, model.exceedance(sites, 55, period), atol=1e-6)


def test_no_held_out_reading_reaches_a_fold_even_inside_a_day():
    data = network(4, 40)
    # The folds' times change five hours into a local day, so days and windows straddle them.
    cv = zsr.PredefinedFolds(np.arange(4) % 2, (np.arange(960) + 67) // 72 % 2)
    fold = cv.split(posed(data))[0]
    spoiled = data.copy(deep=True)
    spoiled.NO2[fold.test_targets] += 1000
    spoiled.NO2[:, fold.test_times] += 1000
    clean, other = (
        zsr.cross_validate(zsr.ConditionalDSIL(n_components=10), posed(own), cv=cv).models[0]
        for own in (data, spoiled)
    )
    for period in PERIODS:
        found = (one.quantile(data.isel(target=[1]), [0.5, 1], period) for one in (clean, other))
        xr.testing.assert_identical(*found)


def test_the_order_of_the_stations_changes_nothing(sites):
    data = network(5, 120)
    first, second = (
        zsr.ConditionalDSIL(n_components=12, max_rows=500).fit(posed(data.isel(target=order)))
        for order in ([0, 1, 2, 3, 4], [3, 0, 4, 2, 1])
    )
    for period in PERIODS:
        found = (one.exceedance(sites, 55, period) for one in (first, second))
        xr.testing.assert_allclose(*found, atol=1e-6)


def test_tuning_keeps_two_instruments_at_one_place_together():
    data, rng = network(9, 10), np.random.default_rng(0)
    data = data.assign({name: ("target", rng.normal(size=9)) for name in ["lon", "lat", *"abcdef"]})
    twins = xr.concat([data, data.assign_coords(target=[f"u{n}" for n in range(9)])], "target")
    model = zsr.ConditionalDSIL(n_components=40, periods="hour", kernel_s="linear")
    # Apart, each would vouch for a description that only names its twin.
    assert (
        model.fit(zsr.Problem(twins, "NO2", "wind", [*"abcdef"])).best_params_.side_scale.item()
        < 0.3
    )


@pytest.mark.parametrize("period", PERIODS)
def test_one_period_is_fitted_as_among_all(model, sites, period):
    alone = zsr.ConditionalDSIL(n_components=40, periods=period).fit(posed(network(6, 60)))
    xr.testing.assert_allclose(*(one.exceedance(sites, 55, period) for one in (alone, model)))
    assert alone.best_params_.index.tolist() == [period]
    assert abs(alone.predict(sites) - 50 - 10 * sites.wind - 8 * sites.traffic).mean() < 1.5
    for other in {*PERIODS} - {period}:
        with pytest.raises(ValueError, match="periods="):
            alone.exceedance(sites, 55, other)


def test_an_hour_of_quarter_hourly_data_is_their_mean():
    data = network(4, 120).assign_coords(time=pd.date_range("2021", periods=2880, freq="15min"))
    data["NO2"] = data.NO2 - 8 * data.traffic
    model = zsr.ConditionalDSIL(n_components=30, periods="hour").fit(posed(data))
    site = data.isel(target=[1])
    hours = model.quantile(site, [0.16, 0.84], "hour")
    assert hours.sizes["time"] == model.expected_exceedances(site, 0).item() == 720
    # The mean of four readings has half the deviation of one, which is 5.
    assert hours.diff("q").mean() == pytest.approx(5, rel=0.25)
    each = model.predict_interval(site, 0.68)
    assert (each.upper - each.lower).mean() == pytest.approx(10, rel=0.15)


@pytest.mark.parametrize(("floor", "least"), [(None, 0), (3, 3)])
def test_nothing_is_predicted_below_the_floor(sites, floor, least):
    data = network(4, 15)
    # An instrument's noise takes a few readings just below 0.
    data["NO2"] = (data.NO2 - 52).clip(-0.1)
    model = zsr.ConditionalDSIL(n_components=30, floor=floor, **FIXED).fit(posed(data))
    assert model.predict(sites).min() == least
    for period in PERIODS:
        found = model.predict_interval(sites, period=period)
        assert min(found.prediction.min(), found.lower.min()) == least
        assert model.exceedance(sites, least - 0.05, period).min() == 1


@pytest.mark.parametrize("period", ["hour", "day"])
def test_weights_count_each_station_equally(period):
    data = network(2, 60).assign(wind=lambda own: 0 * own.wind)
    data["NO2"] = 0 * data.NO2 + [[10], [20]]
    data.NO2[1, 480:] = np.nan
    for options, share in [({}, 0.25), ({"weights": "targets"}, 0.5), ({"max_rows": 60}, 0.25)]:
        model = zsr.ConditionalDSIL(1, 5, periods=period, side_scale=0, **options)
        chance = model.fit(posed(data)).exceedance(data, 15, period)
        np.testing.assert_allclose(chance, share, atol=0.03 if "max_rows" in options else 1e-9)


def test_saving_keeps_every_period(model, sites, tmp_path):
    model.save(tmp_path / "no2.zsr")
    loaded = zsr.load_model(tmp_path / "no2.zsr")
    pd.testing.assert_frame_equal(loaded.best_params_, model.best_params_)
    for period in PERIODS:
        xr.testing.assert_identical(*(one.exceedance(sites, 55, period) for one in (loaded, model)))


def test_the_sample_of_format_1_still_loads():
    """It was trained on `network(4, 30)` with NO2 rounded to tens."""
    time = pd.date_range("2024-01-01 16:00", periods=48, freq="h")
    site = xr.Dataset(
        {"wind": ("time", np.linspace(-0.5, 0.5, 48)), "traffic": ("target", [0.2])},
        {"target": ["new"], "time": time},
        {"timezone": ZONE},
    )
    found = [zsr.load_model(SAMPLE).exceedance(site, 54, period)[0, -1] for period in PERIODS]
    np.testing.assert_allclose(found, [0.5919324, 0.5224969, 0.6611924], atol=1e-6)


def test_each_output_has_its_own_distribution(sites):
    data = network(3, 5).assign(O3=lambda own: 200 - own.NO2)
    both = zsr.ConditionalDSIL(n_components=10, **FIXED).fit(posed(data, ["NO2", "O3"]))
    medians = both.quantile(sites, 0.5)
    assert abs(medians.NO2 + medians.O3 - 200).mean() < 1
    assert both.outputs_["O3"].exceedance(sites, 100).min() == 1
    with pytest.raises(ValueError, match=r"outputs_\['NO2'\]"):
        both.exceedance(sites, 100)


def test_what_cannot_be_answered_is_refused(model, sites):
    small = zsr.ConditionalDSIL(n_components=5)
    with pytest.raises(ValueError, match="period"):
        model.exceedance(sites, 50, "week")
    with pytest.raises(ValueError, match="threshold must be"):
        model.exceedance(sites, np.nan)
    with pytest.raises(ValueError, match="every 3 hours, and training had one every 1"):
        model.exceedance(sites.isel(time=slice(None, None, 3)), 50, "day")
    with pytest.raises(ValueError, match="too few days"):
        small.fit(posed(network(2, 3))).exceedance(sites, 50, "day")
    undated = network(2, 3).drop_vars("time")
    with pytest.raises(ValueError, match="needs dates"):
        small.fit(posed(undated)).exceedance(undated, 50, "max8h")
    for periods in "week", [], "day":
        with pytest.raises(ValueError, match=r"period|needs dates"):
            zsr.ConditionalDSIL(periods=periods).fit(posed(undated))
    with pytest.raises(ValueError, match="regularization"):
        zsr.ConditionalDSIL(regularization=0).fit(posed(undated))
    with pytest.raises(ValueError, match="smaller n_components"):
        zsr.ConditionalDSIL(n_components=10**6).fit(posed(network(6, 1000)))
    with pytest.raises(TypeError, match="takes a Problem"):
        small.fit(np.ones((4, 2)), np.ones(4))

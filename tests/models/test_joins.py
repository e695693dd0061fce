"""Embeddings, BAHSIC, DICA and KMM, as a model fits them inside each fold."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression

import zsr_dask as zsr
from benchmarks import planted
from zsr_dask import embeddings as emb
from zsr_dask._archive import read_archive
from zsr_dask.data.problem import with_features
from zsr_dask.embeddings.in_folds import departures

SAMPLE = Path(__file__).parents[1] / "samples" / "joins-1.zsr"
SMALL = {"n_components": 20}
WEATHER = ["temperature", zsr.Wind("wind_speed", "wind_direction")]
PLAIN = zsr.DSIL(C=10, loss="squared")
MATCHED = zsr.DSIL(loss="squared", side_scale=1.0, weights=emb.KMM(**SMALL))
CV = zsr.ZeroShotKFold(3, "1D")


@pytest.fixture(scope="module")
def data(small_network):
    return small_network.isel(time=slice(0, 432, 2))


def joined(data, y="NO2", **more):
    features = [*WEATHER, zsr.Calendar(), emb.DICA(3, **SMALL)]
    side = ["traffic", "elevation", "setting", "lon", emb.BAHSIC(2), emb.MeanEmbedder(**SMALL)]
    return zsr.Problem(data, y, features, side, **more)


def arrays(seed=0):
    """Six targets with their own climates, and so few rows that every sample holds them all."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(6, 30, 2)) + rng.normal(size=(6, 1, 2))
    y = x[..., 0] ** 2 + x[..., 1] + 0.1 * rng.normal(size=(6, 30))
    return x, y, zsr.Problem.from_arrays(x, np.empty((6, 0)), y).data


def test_the_embedding_is_kernel_pca_of_the_training_targets():
    x, _, data = arrays()
    side = emb.MeanEmbedder(bandwidth=1.5)
    model = PLAIN.fit(zsr.Problem(data.isel(target=slice(5)), "y", ["x0", "x1"], side))
    # Every training row is a landmark, so the inner products with those targets are exact.
    rows = (x - x[:5].mean(axis=(0, 1))) / x[:5].std(axis=(0, 1))
    gram = np.array([[np.exp(-(cdist(a, b) ** 2) / 4.5).mean() for b in rows[:5]] for a in rows])
    vectors = np.linalg.solve(np.linalg.cholesky(gram[:5]), gram.T).T
    expected = PCA(0.95).fit(vectors[:5]).transform(vectors)
    found = model._state.describe(data.drop_vars("y")).side
    np.testing.assert_allclose(found * np.sign(found[0] * expected[0]), expected, atol=1e-3)
    assert model.side_names_ == [f"embedding_{n}" for n in range(expected.shape[1])]


def test_dica_stands_in_for_the_targets_own_features():
    x, y, data = arrays()
    data = data.assign(shared=("time", shared := np.arange(30.0) % 7))
    problem = zsr.Problem(data.isel(target=slice(5)), "y", ["x0", "shared", "x1", emb.DICA(2)])
    model = zsr.DSIL(C=1e9, loss="squared", side_scale=1).fit(problem)
    dica = emb.DICA(2).fit(np.vstack(x[:5]), y[:5].ravel(), np.repeat(np.arange(5), 30))
    rows = [np.c_[shared, dica.transform(own)] for own in x]
    expected = LinearRegression().fit(np.vstack(rows[:5]), y[:5].ravel()).predict(rows[5])
    np.testing.assert_allclose(model.predict(data)[5], expected, atol=1e-6)
    assert list(model.coef_.columns) == ["constant", "shared", "dica_0", "dica_1"]


@pytest.mark.parametrize("loss", ["squared", "epsilon_insensitive"])
def test_kmm_gives_the_fit_with_its_sample_weights(loss):
    x, y, data = arrays()
    kmm, new = emb.KMM(kernel="linear"), data.isel(target=[5]).drop_vars("y")
    problem = zsr.Problem(data.isel(target=slice(5)), "y", ["x0", "x1"], new_sites=new)
    weights = kmm.fit(np.vstack(x[:5]), x[5]).weights_.clip(1e-3)
    assert weights.std() > 0.5
    expected = zsr.DSIL(loss=loss).fit(np.vstack(x[:5]), y[:5].ravel(), weights).predict(x[5])
    found = zsr.DSIL(loss=loss, side_scale=1, weights=kmm).fit(problem).predict(new)[0]
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_fold_aims_at_its_own_test_block(data):
    result = zsr.cross_validate(MATCHED, zsr.Problem(data, "NO2", WEATHER, "traffic"), cv=CV)
    fold = result._folds[1]
    train = data.isel(target=fold.train_targets, time=fold.train_times)
    test = data.isel(target=fold.test_targets, time=fold.test_times)
    alone = MATCHED.fit(zsr.Problem(train, "NO2", WEATHER, "traffic", new_sites=test))
    np.testing.assert_allclose(result.models[1].coef_, alone.coef_, rtol=1e-6)


def test_departures_are_the_residuals_moments():
    x, y, _ = arrays()
    rows = np.dstack([x, y])
    moments = np.array([np.vstack([r.mean(axis=0), np.cov(r.T, bias=True)]) for r in rows])
    pooled = np.vstack(x)
    residual = y - LinearRegression().fit(pooled, y.ravel()).predict(pooled).reshape(y.shape)
    white = np.linalg.solve(np.linalg.cholesky(np.cov(pooled.T, bias=True)), pooled.T).T
    white = (white - white.mean(axis=0)).reshape(x.shape)
    expected = np.c_[residual.mean(axis=1), (residual[..., None] * white).mean(axis=1)]
    found = departures(moments)
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=1e-9)


def test_bahsic_keeps_the_three_that_matter_and_a_new_site_needs_no_other():
    data, matter = planted.described_network(0)
    names = [f"s{number}" for number in range(20)]
    model = PLAIN.fit(zsr.Problem(data, "y", ["x0", "x1"], [*names, emb.BAHSIC(3)]))
    assert model.side_names_ == matter
    expected = zsr.DSIL(C=10, loss="squared").fit(zsr.Problem(data, "y", ["x0", "x1"], matter))
    sites = data[["x0", "x1", *matter]].isel(target=slice(3))
    xr.testing.assert_allclose(model.predict(sites), expected.predict(sites))


def test_with_no_description_embeddings_beat_ignoring_the_site():
    found = planted.undescribed_sites(0)
    assert found["with embeddings"] < 0.5 * found["ignoring the site"]


@pytest.mark.system
def test_no_test_output_reaches_its_fold(data):
    def run(data):
        problem = joined(data.isel(target=[*range(9), *range(3)]).assign_coords(target=range(12)))
        cv = zsr.PredefinedFolds(np.arange(12) % 3, np.arange(216) // 12 % 3)
        return zsr.cross_validate(
            MATCHED, problem, {"C": [0.01, 1]}, cv, zsr.ZeroShotKFold(2, "1D")
        )

    before, changed = run(data), data.copy(deep=True)
    fold = before._folds[0]
    # Its test targets at all times, with new gaps, and every target at its test times.
    changed.NO2[::3] = np.random.default_rng(0).choice([np.nan, 0, 900], changed.NO2[::3].shape)
    changed.NO2[:, fold.test_times] *= -2
    after, block = run(changed), np.ix_(fold.test_targets, fold.test_times)
    assert np.isfinite(before.predictions.values[block]).mean() > 0.95
    np.testing.assert_array_equal(after.predictions.values[block], before.predictions.values[block])
    pd.testing.assert_frame_equal(after.tuning.iloc[:2], before.tuning.iloc[:2])
    assert not after.models[1].coef_.equals(before.models[1].coef_)


def test_a_cluster_a_checkpoint_and_a_saved_search_give_the_same(data, client, tmp_path):
    zsr.write_store(data, tmp_path / "store")
    site, grid = data.isel(target=[8]).drop_vars("NO2"), {"weights": [None, emb.KMM(**SMALL)]}
    here = zsr.search(PLAIN, joined(data.isel(target=slice(8)), new_sites=site), grid, CV)
    lazy = zsr.open_store(tmp_path / "store")
    problem = joined(lazy.isel(target=slice(8)), new_sites=lazy.isel(target=[8]))
    for _ in range(2):
        there = zsr.search(PLAIN, problem, grid, CV, client, checkpoint=tmp_path / "resume")
        np.testing.assert_allclose(there.tuning["mse"], here.tuning["mse"], rtol=1e-6)
    there.save(tmp_path / "search.zsr")
    loaded = zsr.load_result(tmp_path / "search.zsr").best_model
    xr.testing.assert_allclose(loaded.predict(site), here.best_model.predict(site))


def test_a_checkpoint_is_not_resumed_for_other_new_sites(data, tmp_path):
    def coef(target, **more):
        problem = zsr.Problem(data, "NO2", WEATHER, new_sites=data.isel(target=[target]))
        return zsr.search(MATCHED, problem, {"C": [1]}, CV, **more).best_model.coef_

    first, second = (coef(target, checkpoint=tmp_path) for target in (0, 1))
    assert not first.equals(second)
    pd.testing.assert_frame_equal(second, coef(1))


def test_several_outputs_network_readings_and_intervals_survive_saving(data, tmp_path):
    site = data.isel(target=[8]).drop_vars(["NO2", "rain"])
    problem = joined(data.isel(target=slice(8)), ["NO2", "rain"], new_sites=site)
    problem = with_features(problem, [zsr.NetworkReadings()])
    model = zsr.calibrate(MATCHED.fit(problem), problem, zsr.ZeroShotKFold(2, "1D"))
    model.save(tmp_path / "m.zsr")
    loaded = zsr.load_model(tmp_path / "m.zsr")
    found, expected = (one.predict_interval(site, readings=data) for one in (loaded, model))
    xr.testing.assert_identical(found, expected)
    assert found.NO2_upper.notnull().mean() > 0.95
    assert loaded.weights.get_params() == MATCHED.weights.get_params()


@pytest.mark.system
def test_a_saved_result_reports_on_the_joins(data, tmp_path, unrendered):
    grid = {"weights": [None, emb.KMM(**SMALL)]}
    problem = zsr.Problem(data, "NO2", [*WEATHER, emb.DICA(**SMALL)], emb.MeanEmbedder(**SMALL))
    zsr.cross_validate(PLAIN, problem, grid, *[zsr.ZeroShotKFold(2, "1D")] * 2).save(tmp_path / "r")
    result = zsr.load_result(tmp_path / "r", data)
    assert {"DICA", "embedding_0"} <= set(result.importance().index)
    result.report(tmp_path / "report.html")
    assert "KMM(n_components=20)" in (tmp_path / "report.html").read_text("utf-8")


def test_format_1_still_loads():
    """The sample learned y = 2·x + 3·s + (the site's mean x), with a useless `t` beside s."""
    x = 1 + np.linspace(-1, 1, 21)
    site = xr.Dataset({"x": (("target", "time"), [x]), "s": ("target", [0.5])})
    model = zsr.load_model(SAMPLE)
    np.testing.assert_allclose(model.predict(site)[0], 2 * x + 1.5 + 1, atol=0.01)
    assert (model.side_names_, model.weights.max_weight) == (["s", "embedding_0"], 5)


def test_weights_of_format_1_still_load():
    weighting = read_archive(SAMPLE.with_name("weighting-1.zsr"), "weighting")
    expected = [0.8875350323301711, 1.9314290954344608, 1.9100195263682247]
    np.testing.assert_allclose(weighting(np.sin(np.arange(3.0))[:, None]), expected, rtol=1e-12)


def test_a_site_is_described_by_the_training_period_whatever_else_is_asked_for(data):
    early, later = data.isel(time=slice(100)), data.isel(time=slice(100, None))
    model = PLAIN.fit(zsr.Problem(early, "NO2", WEATHER, emb.MeanEmbedder(**SMALL)))
    whole = model.predict(data)
    for times in slice(100), slice(130), slice(None, None, -1):
        part = model.predict(data.isel(time=times))
        xr.testing.assert_allclose(part, whole.sel(time=part.time))
    for sites in later, later.reindex(time=data.time), data.isel(time=slice(10, None)):
        with pytest.raises(ValueError, match="MeanEmbedder describes a site by its weather at"):
            model.predict(sites)


def test_a_station_that_ran_in_one_season_is_not_taken_for_another_climate():
    rng, season = np.random.default_rng(0), 3 * np.sin(np.linspace(0, 2 * np.pi, 960))
    x = season + np.array([-1, -0.5, 0, 0.5, 1, 0])[:, None] + rng.normal(size=(6, 960))
    x[5, 480:] = np.nan
    data = zsr.Problem.from_arrays(x[..., None], np.empty((6, 0)), x).data
    side = PLAIN.fit(zsr.Problem(data, "y", "x0", emb.MeanEmbedder(**SMALL)))._state.side
    assert cdist(side[5:, :1], side[:5, :1]).argmin() == 2


@pytest.mark.parametrize("tool", ["KMM", "DICA", "BAHSIC", "MeanEmbedder"])
def test_the_order_of_the_stations_changes_nothing(small_network, tool):
    def predicted(order):
        stations, new = small_network.isel(target=order[2:]), small_network.isel(target=order[:2])
        features = [*WEATHER, *[emb.DICA(2, **SMALL)] * (tool == "DICA")]
        learned = {"BAHSIC": [emb.BAHSIC(1)], "MeanEmbedder": [emb.MeanEmbedder(**SMALL)]}
        side = ["traffic", "elevation", *learned.get(tool, [])]
        model = zsr.DSIL(
            loss="squared", side_scale=1.0, weights=MATCHED.weights if tool == "KMM" else None
        )
        problem = zsr.Problem(stations, "NO2", features, side, new_sites=new)
        return model.fit(problem).predict(new).sortby("target")

    xr.testing.assert_allclose(predicted(list(range(9))), predicted([1, 0, 5, 8, 2, 7, 3, 6, 4]))


def test_sites_with_one_climate_get_no_embedding(data):
    same = data.assign(wind_speed=data.wind_speed[0].drop_vars("target").broadcast_like(data.NO2))
    model = PLAIN.fit(zsr.Problem(same, "NO2", "wind_speed", emb.MeanEmbedder(**SMALL)))
    assert model.side_names_ == []
    assert model.predict(same).notnull().all()


@pytest.mark.parametrize(
    ("features", "side", "targets", "message"),
    [
        ([zsr.Calendar()], [emb.MeanEmbedder()], 9, "same at every target"),
        (WEATHER, [emb.MeanEmbedder(n_components=None)], 9, "no exact form"),
        (WEATHER, [emb.MeanEmbedder(kernel="rfb")], 9, "rbf"),
        (WEATHER, [emb.MeanEmbedder(), emb.MeanEmbedder(seed=1)], 9, "one of each kind"),
        (WEATHER, ["traffic", emb.BAHSIC(2)], 9, "there are 1"),
        (WEATHER, ["traffic", "lon", emb.BAHSIC(1)], 3, "4 training targets"),
        ([zsr.Calendar(), emb.DICA()], [], 9, "differ between targets"),
        ([*WEATHER, emb.DICA()], [], 1, "2 training targets"),
    ],
)
def test_a_join_that_cannot_work_is_explained(data, features, side, targets, message):
    with pytest.raises(ValueError, match=message):
        PLAIN.fit(zsr.Problem(data.isel(target=slice(targets)), "NO2", features, side))


def test_kmm_says_what_it_lacks(data):
    def fit(sites):
        MATCHED.fit(zsr.Problem(data, "NO2", WEATHER, new_sites=sites))

    for sites, message in [
        (None, "needs the weather of the sites"),
        (data.drop_vars("temperature"), "At the new sites.*temperature"),
        (data.assign(temperature=data.temperature * np.nan), "nothing to match"),
        (data.assign(temperature=data.temperature.assign_attrs(units="K")), "degC"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(sites)

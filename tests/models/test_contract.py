"""What every model promises. A new model joins `MODELS`, and must pass all of this."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

import zsr_dask as zsr
from tests.networks import no_computing

MODELS = {
    "DSIL": zsr.DSIL(),
    "the paper's DSIL": zsr.DSIL(loss="squared", side_scale=1.0),
    "AutoDSIL": zsr.AutoDSIL(budget=2, n_components=30),
    "ConditionalDSIL": zsr.ConditionalDSIL(n_components=30),
    "Baseline": zsr.Baseline("quadratic", loss="squared"),
    "SimilarityRegressor": zsr.SimilarityRegressor(loss="squared"),
    "MPLC": zsr.MPLC(loss="squared"),
    "StationEffect": zsr.StationEffect(zsr.MPLC(loss="squared")),
    "IDW": zsr.IDW(),
    "SklearnRegressor": zsr.SklearnRegressor(Ridge()),
}
OUTPUTS, CV = ["NO2", "O3"], zsr.ZeroShotKFold(2, "1D")
every_model = pytest.mark.parametrize("name", MODELS)


def network():
    """Eight stations and a site, under much the same weather. O3 has gaps of its own."""
    rng, grid = np.random.default_rng(0), ("target", "time")
    wind = 3 + np.sin(np.arange(96) / 3) + 0.1 * rng.normal(size=(9, 96))
    traffic = np.array([3.0, 9, 1, 7, 5, 2, 8, 6, 4.5])
    no2 = 60 - 10 * wind + 0.5 * traffic[:, None] + rng.normal(size=wind.shape)
    ozone = 12 * wind - 0.5 * traffic[:, None] + rng.normal(size=wind.shape)
    ozone[2, 20:50] = wind[8, 5] = np.nan
    lon, lat = rng.uniform(0, 0.3, (2, 9))
    return xr.Dataset(
        {"wind": (grid, wind), "NO2": (grid, no2, {"units": "ppb"}), "O3": (grid, ozone)}
        | {"traffic": ("target", traffic), "lon": ("target", lon), "lat": ("target", 40 + lat)},
        {"target": list("abcdefghz"), "time": pd.date_range("2024", periods=96, freq="h")},
    )


STATIONS, TRUTH = network().drop_sel(target="z"), network().sel(target=["z"])
SITE = TRUTH.drop_vars(OUTPUTS)


def problem(y="NO2", data=STATIONS):
    return zsr.Problem(data, y, ["wind"], ["traffic"])


def predict(model, site=SITE):
    return model.predict(site, readings=STATIONS if isinstance(model, zsr.IDW) else None)


def fitted(name, y="NO2"):
    return _fitted(name, y)  # A cache would take the default and "NO2" for different calls.


@cache
def _fitted(name, y):
    outputs = OUTPUTS if y == "both" else y
    return clone(MODELS[name]).fit(problem(outputs), progress=False)


@cache
def validated(name):
    return zsr.cross_validate(MODELS[name], problem(), cv=CV, progress=False)


def test_no_model_is_left_out():
    exported = (getattr(zsr, name) for name in dir(zsr))
    models = {one for one in exported if isinstance(one, type) and issubclass(one, zsr.Estimator)}
    assert models - {zsr.Estimator} == set(map(type, MODELS.values()))


@every_model
def test_it_learns_and_predicts_a_new_site(name):
    found = predict(fitted(name))
    assert (found.name, found.dims, found.units) == ("NO2", ("target", "time"), "ppb")
    np.testing.assert_array_equal(found.isnull(), SITE.wind.isnull())
    assert ((found - TRUTH.NO2) ** 2).mean() < 0.2 * TRUTH.NO2.var()
    assert found.applicable.all()
    assert fitted(name).get_params(deep=False).keys() == MODELS[name].get_params(deep=False).keys()
    with pytest.raises(NotFittedError):
        predict(clone(fitted(name)))


@every_model
def test_lazy_sites_get_the_same_predictions_lazily(name):
    with no_computing():
        lazy = predict(fitted(name), SITE.assign(wind=SITE.wind.chunk(time=40)))
    xr.testing.assert_allclose(lazy.compute(scheduler="sync"), predict(fitted(name)))


@every_model
def test_a_fold_scores_its_own_predictions_and_never_sees_its_test_readings(name):
    result = validated(name)
    errors = (result.predictions - STATIONS.NO2) ** 2
    pooled = np.average(result.folds.mse, weights=result.folds.test_rows)
    assert pooled == pytest.approx(float(errors.mean()), rel=1e-6)
    assert pooled < 0.3 * STATIONS.NO2.var()

    fold, changed = CV.split(problem())[0], STATIONS.copy(deep=True)
    changed.NO2[fold.test_targets] *= 1.5
    after = zsr.cross_validate(MODELS[name], problem(data=changed), cv=CV, progress=False)
    block = {"target": fold.test_targets, "time": fold.test_times}
    np.testing.assert_allclose(after.predictions[block], result.predictions[block], equal_nan=False)


@every_model
def test_each_of_several_outputs_is_as_it_would_be_alone(name):
    both = predict(fitted(name, "both"))
    assert list(both) == OUTPUTS
    for y in OUTPUTS:
        np.testing.assert_allclose(both[y], predict(fitted(name, y)), rtol=1e-6)


@every_model
@pytest.mark.parametrize("y", ["NO2", "both"])
def test_it_is_saved_whole_or_refused_if_it_holds_code(name, y, tmp_path):
    model, path = fitted(name, y), tmp_path / "model.zsr"
    if isinstance(model, zsr.SklearnRegressor):
        with pytest.raises(ValueError, match="never code"):
            model.save(path)
        assert not path.exists()
        return
    model.save(path)
    loaded = zsr.load_model(path)
    assert (type(loaded), repr(loaded.get_params())) == (type(model), repr(model.get_params()))
    xr.testing.assert_identical(predict(loaded), predict(model))


@every_model
def test_a_cluster_gives_the_same_result(name, client):
    lazy = problem(data=STATIONS.chunk(target=3))
    model = clone(MODELS[name]).fit(lazy, client=client, progress=False)
    np.testing.assert_allclose(predict(model), predict(fitted(name)), rtol=1e-5)
    result = zsr.cross_validate(MODELS[name], lazy, cv=CV, client=client, progress=False)
    np.testing.assert_allclose(result.folds.mse, validated(name).folds.mse, rtol=1e-5)

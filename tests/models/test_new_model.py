"""The model in `Estimator`'s docstring gets all that the docstring promises, with no other edit."""

import doctest

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import norm
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

import zsr_dask as zsr

EXAMPLES = [one.source for one in doctest.DocTestParser().get_examples(zsr.Estimator.__doc__)]
SOURCE = "".join(one for one in EXAMPLES if one.startswith(("import", "from", "@", "class")))
# As in a script or a notebook, so that workers are sent the classes themselves.
exec(SOURCE, script := {"__name__": "__main__", "np": np})
NearestStation = script["NearestStation"]

RNG = np.random.default_rng(0)
X, NOISE = RNG.uniform(-2, 2, (12, 200, 2)), RNG.normal(size=(12, 200))
# Three kinds of station, each with its own level.
S = np.arange(12.0)[:, None] % 3 + RNG.normal(0, 0.01, (12, 1))
LINE = 10 + 2 * X[..., 0] - X[..., 1] + 3 * S.round()
SITES = zsr.Problem.from_arrays(X[9:], S[9:])


def stations(Y):
    return zsr.Problem.from_arrays(X[:9], S[:9], Y[:9])


def predicted(Y, **params):
    return NearestStation(**params).fit(stations(Y)).predict(SITES).values


def test_it_is_at_most_forty_lines():
    assert 15 < len(SOURCE.splitlines()) <= 40


def test_it_is_a_ridge_regression_within_stations_plus_the_nearest_ones_level():
    Y, scale = LINE + NOISE, StandardScaler().fit(np.vstack(X[:9])).scale_
    within = np.vstack(X[:9] - X[:9].mean(axis=1, keepdims=True)) / scale
    slopes = Ridge(50).fit(within, (Y[:9] - Y[:9].mean(axis=1)[:, None]).ravel()).coef_ / scale
    levels = (Y[:9] - X[:9] @ slopes).mean(axis=1)[abs(S[9:] - S[:9].T).argmin(axis=1)]
    np.testing.assert_allclose(predicted(Y, penalty=50), X[9:] @ slopes + levels[:, None])


def test_folds_and_search():
    problem, grid = stations(LINE + NOISE), {"penalty": [1e6, 1, 1e4]}
    cv = zsr.PredefinedFolds(np.arange(9) // 3, np.arange(200) % 3)
    result = zsr.cross_validate(NearestStation(), problem, cv=cv)
    assert result.folds.mse.tolist() == pytest.approx([1, 1, 1], abs=0.25)
    assert zsr.search(NearestStation(), problem, grid, cv).best_params == {"penalty": 1}
    nested = zsr.cross_validate(NearestStation(), problem, grid, cv, zsr.LeaveOneTargetOut())
    np.testing.assert_allclose(nested.predictions, result.predictions)


def test_a_cluster(client):
    problem, grid = stations(LINE + NOISE), {"penalty": [1, 1e4]}
    lazy = zsr.Problem(problem.data.chunk(target=2), "y", problem.feature_names, ["s0"])
    model = NearestStation(kernel_x="rbf", n_components=20, output_transform="sqrt")
    here, there = zsr.search(model, problem, grid), zsr.search(model, lazy, grid, client=client)
    np.testing.assert_allclose(there.tuning.mse, here.tuning.mse, rtol=1e-6)
    found = there.best_model.predict(lazy).compute(scheduler=client)
    xr.testing.assert_allclose(found, here.best_model.predict(problem))


@pytest.mark.parametrize("transform", ["log", "sqrt"])
def test_a_transform_recovers_the_mean(transform):
    if transform == "log":
        Y, mean = np.exp(0.2 * LINE + 0.3 * NOISE), np.exp(0.2 * LINE + 0.045)
    else:
        Y, mean = (LINE + NOISE) ** 2, LINE**2 + 1
    errors = [np.abs(predicted(Y, output_transform=t) / mean[9:] - 1) for t in (transform, None)]
    assert errors[0].mean() < min(0.03, 0.3 * errors[1].mean())


def test_the_floor():
    Y = np.maximum(LINE - 12, 0)
    free = predicted(Y, floor=-np.inf)
    assert free.min() < -1
    np.testing.assert_allclose(predicted(Y), np.maximum(free, 0))
    np.testing.assert_allclose(predicted(Y, floor=2), np.maximum(free, 2))


def test_nonlinear_features():
    Y = LINE + 3 * np.sin(2 * X[..., 0])
    linear = predicted(Y)
    curved = predicted(Y, kernel_x="rbf", bandwidth_x=1, n_components=40, penalty=1e-3)
    assert np.mean((curved - Y[9:]) ** 2) < 0.05 * np.mean((linear - Y[9:]) ** 2)


def test_intervals_and_exceedance_chances():
    hours = pd.date_range("2024", periods=200, freq="h")
    data = zsr.Problem.from_arrays(X, S, LINE + NOISE).data.assign_coords(time=hours)
    problem, new = zsr.Problem(data.isel(target=slice(9)), "y", ["x0", "x1"], ["s0"]), data.y[9:]
    model = zsr.calibrate(NearestStation().fit(problem), problem)
    sites = data.isel(target=slice(9, None)).drop_vars("y")
    found = model.predict_interval(sites, 0.9)
    assert ((found.lower <= new) & (new <= found.upper)).mean() == pytest.approx(0.9, abs=0.04)
    chance = model.exceedance(sites, 14)
    assert np.abs(chance - norm.sf(14, LINE[9:])).mean() < 0.02

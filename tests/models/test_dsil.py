import logging

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import zsr_dask as zsr
from tests.networks import no2_problem
from tests.oracles import flat, libsvm, network, phi


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("loss", ["epsilon_insensitive", "squared"])
@pytest.mark.parametrize("solver", ["structured", "gram"])
def test_worked_example(solver, loss, standardize):
    problem = zsr.Problem.from_arrays([[0], [2]], [[0], [2]], [[1, 3], [3, 9]])
    model = zsr.DSIL(1e6, 0, loss, solver, standardize, side_scale=1).fit(problem)
    assert model.predict(zsr.Problem.from_arrays([[3]], [[2]])).item() == pytest.approx(
        12, abs=1e-4
    )
    assert model.predict([[3, 2]]) == pytest.approx([12], abs=1e-4)
    assert model.solver_ == solver


@pytest.mark.parametrize("solver", ["structured", "gram"])
@pytest.mark.parametrize("C", [1e-3, 1])
def test_is_libsvm_on_standardised_data(solver, C):
    X, S, Y = network()
    X, S, Y = 900 + 30 * X, 5 + S / 10, 40 + 20 * Y
    model = zsr.DSIL(C, solver=solver, side_scale=0.5).fit(zsr.Problem.from_arrays(X, S, Y))
    x, s, y = ((part - part.mean(axis=0)) / part.std(axis=0) for part in flat(X, S, Y))
    expected = Y.mean() + Y.std() * phi(x, s / 2) @ libsvm(x, s / 2, y, C, 0.1)
    found = model.predict(zsr.Problem.from_arrays(X, S))
    np.testing.assert_allclose(found.values.ravel(), expected, atol=2e-3)


def test_coefficients_are_named_and_in_the_datas_units(small_network):
    problem = zsr.Problem(small_network, "NO2", ["temperature", "rain"], ["traffic", "setting"])
    model = zsr.DSIL(side_scale=1).fit(problem)
    site = small_network.isel(target=4)
    side = ["constant", "traffic", f"setting={site.setting.item()}"]
    line = np.array([1, site.traffic, 1]) @ model.coef_.loc[side]
    own = model.target_coefficients().loc["synthetic-004"]
    np.testing.assert_allclose(own, line)
    expected = own["constant"] + own["temperature"] * site.temperature + own["rain"] * site.rain
    np.testing.assert_allclose(model.predict(site)[0], expected)
    np.testing.assert_allclose(model.target_coefficients(site), [own])
    pd.testing.assert_frame_equal(model.target_coefficients(problem), model.target_coefficients())


def test_with_a_station_effect_each_sites_coefficients_still_give_its_predictions(small_network):
    stations, site = small_network.isel(target=slice(8)), small_network.isel(target=8)
    problem = zsr.Problem(stations, "NO2", ["temperature", "rain"], ["traffic", "setting"])
    model = zsr.DSIL(loss="squared", floor=-np.inf).fit(problem)
    own = model.target_coefficients(site).iloc[0]
    expected = own["constant"] + own["temperature"] * site.temperature + own["rain"] * site.rain
    usual = site.rain <= stations.rain.max()
    np.testing.assert_allclose(model.predict(site)[0, usual], expected[usual])
    assert model.coef_.loc["traffic", "constant"] > 0


@parametrize_with_checks([zsr.DSIL(), zsr.DSIL(loss="squared")])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_in_a_pipeline_and_a_grid_search():
    x, s, y = flat(*network(12, 30, noise=0.05))
    pipeline = make_pipeline(StandardScaler(), zsr.DSIL(n_side=2))
    found = GridSearchCV(pipeline, {"dsil__C": [1e-5, 1]}, cv=GroupKFold(3))
    found.fit(np.c_[x, s], y, groups=np.repeat(range(12), 30))
    assert found.best_params_ == {"dsil__C": 1}
    assert found.best_score_ > 0.95


def test_plain_rows_in_any_order_equal_a_problem():
    X, S, Y = network()
    x, s, y = flat(X, S, Y)
    order = np.random.default_rng(0).permutation(len(y))
    from_rows = zsr.DSIL(n_side=2).fit(np.c_[x, s][order], y[order])
    model = zsr.DSIL(side_scale=1).fit(zsr.Problem.from_arrays(X, S, Y))
    pd.testing.assert_frame_equal(from_rows.coef_, model.coef_, atol=1e-7)
    frame = pd.DataFrame(np.c_[s, x], columns=["s0", "s1", "x0", "x1", "x2"])
    np.testing.assert_allclose(model.predict(frame), model.predict(np.c_[x, s]))
    with pytest.raises(ValueError, match="no column 'x2'"):
        model.predict(frame.rename(columns={"x2": "other"}))


@pytest.mark.parametrize(
    ("shape", "solver"), [((4, 50, 3, 2), "structured"), ((6, 5, 300, 9), "gram")]
)
def test_auto_picks_a_solver_and_says_why(shape, solver, caplog):
    with caplog.at_level(logging.INFO, "zsr_dask"):
        model = zsr.DSIL(side_scale=1).fit(zsr.Problem.from_arrays(*network(*shape)))
    assert model.solver_ == solver
    assert f"Using the {solver} solver: " in caplog.text


def test_libsvm_stopping_early_warns_on_the_client(client):
    with pytest.warns(ConvergenceWarning, match="before it converged"):
        zsr.DSIL(solver="gram", max_iter=3).fit(zsr.Problem.from_arrays(*network()), client)


def test_a_gram_too_large_for_a_worker_is_refused(small_network, client):
    with pytest.raises(ValueError, match=r'needs 2\.\d+ GiB.*room for 1\.\d+ GiB.*"structured"'):
        zsr.DSIL(solver="gram").fit(no2_problem(small_network), client=client)


@pytest.mark.parametrize(
    "params",
    [{"C": 0}, {"C": "1"}, {"C": np.nan}, {"epsilon": -1}, {"loss": "square"}, {"solver": None}],
)
def test_bad_parameters_are_named(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        zsr.DSIL(**params).fit(zsr.Problem.from_arrays(*network()))


def test_predicting_needs_a_fit(small_network):
    with pytest.raises(NotFittedError):
        zsr.DSIL().predict(small_network)

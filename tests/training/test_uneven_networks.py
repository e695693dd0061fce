"""Comparisons on networks and settings that are less tidy than the paper's."""

import numpy as np
import pytest
from sklearn.ensemble import AdaBoostRegressor, HistGradientBoostingRegressor
from sklearn.tree import DecisionTreeRegressor

import zsr_dask as zsr
from tests.oracles import flat, network


def test_leaving_out_a_station_that_started_late():
    X, S, Y = network(5, 40)
    Y[0, :20] = np.nan
    problem, cv = zsr.Problem.from_arrays(X, S, Y), zsr.LeaveOneTargetOut(forward=True)
    with pytest.warns(UserWarning, match="1 of 5 folds were left out: '0'"):
        assert len(zsr.cross_validate(zsr.DSIL(loss="squared"), problem, cv=cv).folds) == 4


def test_a_grid_that_replaces_a_given_value_says_so():
    models = {"no side": zsr.DSIL(loss="squared", side_scale=0)}
    with pytest.warns(UserWarning, match="replaces the 'side_scale' that no side was given"):
        zsr.compare(models, zsr.Problem.from_arrays(*network()), {"side_scale": [0, 1]})


def test_a_column_that_is_constant_in_training_has_no_say_in_any_units():
    X, S, Y = network()

    def predicted(unit):
        model = zsr.SimilarityRegressor(loss="squared")
        model.fit(zsr.Problem.from_arrays(X, np.c_[S, np.full(6, unit)], Y))
        return model.predict(zsr.Problem.from_arrays(X[0], [[0, 0, 1.1 * unit]]))

    np.testing.assert_allclose(predicted(1), predicted(1000))


def test_a_tree_sees_the_readings_as_they_were_written(monkeypatch):
    monkeypatch.setattr("zsr_dask.data.loading.BLOCK_ROWS", 100)
    X, S, Y = network(n=100)
    x, s, y = flat(X := X.round(1), S, Y)
    trees, problem = HistGradientBoostingRegressor(max_iter=5), zsr.Problem.from_arrays(X, S, Y)
    found = zsr.SklearnRegressor(trees).fit(problem).predict(problem).values.ravel()
    np.testing.assert_allclose(found, trees.fit(np.c_[x, s], y).predict(np.c_[x, s]))


def test_a_grid_over_a_meta_regressors_estimator_keeps_it_and_repeats():
    grid = {"estimator": [DecisionTreeRegressor(max_depth=depth) for depth in (1, 2)]}
    problem = zsr.Problem.from_arrays(*network())
    first, second = (zsr.search(AdaBoostRegressor(n_estimators=3), problem, grid) for _ in "12")
    assert isinstance(first.best_model.estimator_, AdaBoostRegressor)
    np.testing.assert_array_equal(first.tuning.mse, second.tuning.mse)


def test_a_gap_may_be_a_numpy_duration(small_network):
    problem = zsr.Problem(small_network, "NO2")
    ours, spelt = (zsr.ZeroShotKFold(gap=g).split(problem) for g in (np.timedelta64(2, "D"), "2D"))
    np.testing.assert_array_equal(ours[0].train_times, spelt[0].train_times)

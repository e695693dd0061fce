import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zsr_dask as zsr
from tests.networks import no2_problem, no_computing
from tests.oracles import network, standardised_ridge

GRID = {"C": [1e-3, 1e-1, 10]}
MODELS = [zsr.DSIL(side_scale=1.0, **own) for own in ({}, {"loss": "squared"}, {"solver": "gram"})]


def test_matches_nested_loops_in_numpy():
    X, S, Y = network(12, 36, noise=1)
    # Bounded, so that no test row lies beyond training's range and is clipped.
    X = np.tanh(2 * X)
    Y[np.random.default_rng(0).random(Y.shape) < 0.2] = np.nan
    outer, inner = (np.arange(12) % 3, np.arange(36) % 3), (np.arange(12) // 6, np.arange(36) // 18)
    grid = {"C": [1e-3, 0.03, 1], "side_scale": [0, 1]}
    folds = [zsr.PredefinedFolds(*outer), zsr.PredefinedFolds(*inner)]
    result = zsr.cross_validate(MODELS[1], zsr.Problem.from_arrays(X, S, Y), grid, *folds)

    def errors(train, test, point):
        predict = standardised_ridge(X[np.ix_(*train)], S[train[0]], Y[np.ix_(*train)], *point)
        return Y[np.ix_(*test)] - predict(X[np.ix_(*test)], S[test[0]])

    def inner_mse(train, point):
        halves = [[t & (f == j) for t, f in zip(train, inner, strict=True)] for j in range(2)]
        return np.mean([np.nanmean(errors(*both, point) ** 2) for both in (halves, halves[::-1])])

    relative = []
    for j, row in result.folds.iterrows():
        train, test = [f != j for f in outer], [f == j for f in outer]
        scores = {(C, s): inner_mse(train, (C, s)) for C in grid["C"] for s in grid["side_scale"]}
        np.testing.assert_allclose(result.tuning.query("fold == @j").mse, list(scores.values()))
        best = min(scores, key=scores.get)
        assert (row.C, row.side_scale) == best
        error, truth = errors(train, test, best), Y[np.ix_(*test)]
        constant = np.nanmean(Y[np.ix_(*train)], axis=1).mean()
        baseline = np.nanmean((truth - constant) ** 2, axis=1).sum()
        relative.append(100 * np.nanmean(error**2, axis=1).sum() / baseline)
        np.testing.assert_allclose(truth - result.predictions.values[np.ix_(*test)], error)
        assert row.test_rows == np.isfinite(truth).sum()
    np.testing.assert_allclose(result.folds.relative_mse, relative)
    assert result.relative_mse == pytest.approx(np.mean(relative))


def for_model(model, data):
    """Few enough rows for LIBSVM, or enough for the structured solver to make passes."""
    return data.isel(time=slice(None, None, 61)) if model.solver == "gram" else data


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_outputs_outside_a_training_block_change_nothing_in_its_model(small_network, model):
    data, grid = for_model(model, small_network), {"C": [1e-3, 1e-2, 1e-1]}
    before = zsr.cross_validate(model, no2_problem(data), grid)
    fold = zsr.ZeroShotKFold().split(no2_problem(data))[1]
    rng, training = np.random.default_rng(0), np.ix_(fold.train_targets, fold.train_times)
    spoiled = np.where(
        rng.random(data.NO2.shape) < 0.3, np.nan, rng.normal(1e4, 1e3, data.NO2.shape)
    )
    spoiled[training] = data.NO2.values[training]
    after = zsr.cross_validate(model, no2_problem(data.assign(NO2=(data.NO2.dims, spoiled))), grid)
    assert after.folds.mse[1] > 100 * before.folds.mse[1]
    assert after.folds.C[1] == before.folds.C[1]
    tunings = [result.tuning.query("fold == 1") for result in (before, after)]
    pd.testing.assert_frame_equal(*tunings, check_exact=True)
    pd.testing.assert_frame_equal(before.models[1].coef_, after.models[1].coef_, check_exact=True)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_a_cluster_gives_the_same_result(small_store, model, client):
    problem = no2_problem(for_model(model, zsr.open_store(small_store)))
    here, there = (
        zsr.cross_validate(model, problem, {"C": [1e-3, 0.1]}, client=where)
        for where in (None, client)
    )
    pd.testing.assert_frame_equal(here.folds, there.folds, rtol=1e-9)
    pd.testing.assert_frame_equal(here.tuning, there.tuning, rtol=1e-9)
    with no_computing():
        lazy = there.predictions
    xr.testing.assert_allclose(lazy.compute(scheduler=client), here.predictions.compute())
    assert 0.3 < here.predictions.notnull().mean() < 0.37


@pytest.mark.parametrize("m", [3, 4, 5])
def test_few_targets_nest(m):
    result = zsr.cross_validate(zsr.DSIL(), zsr.Problem.from_arrays(*network(m)), GRID)
    assert result.folds.test_targets.sum() == m
    assert np.isfinite(result.tuning.mse).all()


def test_too_few_targets_to_nest_are_told_what_is_needed():
    problem = zsr.Problem.from_arrays(*network(4))
    with pytest.raises(ValueError, match=r"training set of fold 0.*3 targets.*there are 2"):
        zsr.cross_validate(zsr.DSIL(), problem, GRID, inner_cv=zsr.ZeroShotKFold(3))


def test_without_a_grid_nothing_is_tuned():
    problem = zsr.Problem.from_arrays(*network(2))
    result = zsr.cross_validate(zsr.DSIL(C=5), problem, cv=zsr.ZeroShotKFold(2))
    assert [model.C for model in result.models] == [5, 5]


def test_targets_without_readings_join_no_fold():
    X, S, Y = network(9)
    Y[4:] = np.nan
    result = zsr.cross_validate(zsr.DSIL(), zsr.Problem.from_arrays(X, S, Y), GRID)
    assert sorted(result.folds.test_targets) == [1, 1, 2]


def test_an_empty_fold_is_named():
    X, S, Y = network(4, 4)
    with pytest.raises(ValueError, match="fold 2 is empty"):
        zsr.cross_validate(
            zsr.DSIL(),
            zsr.Problem.from_arrays(X, S, Y),
            cv=zsr.PredefinedFolds([0, 0, 1, 2], [0, 1] * 2),
        )
    Y[2:, 2:] = np.nan
    cv = zsr.PredefinedFolds([0, 0, 1, 1], [0, 0, 1, 1])
    with pytest.raises(ValueError, match="training block of fold 0 is empty"):
        zsr.cross_validate(zsr.DSIL(), zsr.Problem.from_arrays(X, S, Y), cv=cv)


@pytest.mark.filterwarnings("error")
def test_an_unseen_category_is_counted_quietly(small_network):
    data = small_network.assign(setting=("target", ["harbour", *["urban", "rural"] * 4]))
    result = zsr.cross_validate(MODELS[1], no2_problem(data))
    assert result.folds.unseen_categories.sum() == 1
    assert result.predictions[0].notnull().any()


def test_a_default_inner_fold_with_no_rows_is_passed_over():
    X, S, Y = network(6, 18)
    problem, cv = zsr.Problem.from_arrays(X, S, Y), zsr.ZeroShotKFold()
    outer = cv.split(problem)[0]
    inner = cv._split(problem, outer.train_targets, outer.train_times)[0]
    Y[np.ix_(inner.test_targets, inner.test_times)] = np.nan
    problem = zsr.Problem.from_arrays(X, S, Y)
    with pytest.warns(UserWarning, match="Tuning on 2 of 3 folds.*inner fold 0 of fold 0"):
        assert zsr.cross_validate(zsr.DSIL(), problem, GRID).tuning.mse.notna().all()
    with pytest.raises(ValueError, match="inner fold 0 of fold 0 is empty"):
        zsr.cross_validate(zsr.DSIL(), problem, GRID, inner_cv=cv)


@pytest.mark.parametrize("more", [[], [zsr.NetworkReadings()]])
def test_folds_in_rounds_give_what_they_give_all_at_once(more, monkeypatch, tmp_path):
    data = zsr.synthetic_network(n_targets=5, days=21)
    problem = zsr.Problem(data, "NO2", ["wind_speed", *more], ["traffic"])
    model, cv = zsr.DSIL(loss="squared", side_scale=0.3), zsr.LeaveOneTargetOut()
    found = []
    for size in 99, 1, 1:
        for name in "_ROUND", "_ROUND_IF_LEARNED":
            monkeypatch.setattr(f"zsr_dask.training.search.{name}", size)
        found.append(zsr.cross_validate(model, problem, cv=cv, checkpoint=tmp_path / str(size)))
    for other in found[1:]:
        pd.testing.assert_frame_equal(other.folds, found[0].folds)

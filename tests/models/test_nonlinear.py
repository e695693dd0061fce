import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from sklearn.svm import SVR

import zsr_dask as zsr
from tests import oracles
from tests.kernels.test_functions import ORACLES
from tests.networks import no2_problem

KERNELS = ["linear", "rbf", "laplacian", "matern", "poly"]


def curved(m=6, n=20, seed=0):
    X, S, Y = oracles.network(m, n, seed=seed)
    return X, S, Y + np.sin(2 * X[..., 0]) * np.cos(S[:, :1])


def product_kernel(kernel_x, kernel_s, a, b):
    return (1 + ORACLES[kernel_x](a[0], b[0], 1.5)) * (1 + 0.25 * ORACLES[kernel_s](a[1], b[1], 2))


@settings(max_examples=30)
@given(
    st.sampled_from(KERNELS),
    st.sampled_from(KERNELS),
    st.sampled_from(["squared", "epsilon_insensitive"]),
    st.integers(0, 99),
)
def test_both_solvers_match_the_exact_kernel_when_every_row_is_a_landmark(
    kernel_x, kernel_s, loss, seed
):
    train, new = curved(4, 12, seed), curved(3, 5, seed + 1)
    (*rows, y), (*asked, _) = oracles.flat(*train), oracles.flat(*new)
    K, k = (product_kernel(kernel_x, kernel_s, a, rows) for a in (rows, asked))
    if loss == "squared":
        constant, alpha = oracles.kernel_ridge(K, y, 0.7)
        expected = k @ alpha + constant
    else:
        expected = SVR(kernel="precomputed", C=0.7, tol=1e-9).fit(K, y).predict(k)
    for solver in "gram", "structured":
        model = zsr.DSIL(0.7, 0.1, loss, solver, False, 0.5, tol=1e-9, n_components=48)
        model.set_params(kernel_x=kernel_x, kernel_s=kernel_s, bandwidth_x=1.5, bandwidth_s=2)
        found = model.fit(zsr.Problem.from_arrays(*train)).predict(
            zsr.Problem.from_arrays(*new[:2])
        )
        assert model.solver_ == solver
        np.testing.assert_allclose(
            found.values.ravel(), expected, atol=1e-8 if loss == "squared" else 2e-4
        )


def test_default_bandwidths_are_median_distances_of_standardised_values():
    X, S, Y = curved()
    problem = zsr.Problem.from_arrays(X * [1, 100, 0.01] + 1e3, S * 50, Y)
    x = X.reshape(-1, 3)
    model = zsr.DSIL(loss="squared", kernel_x="rbf", kernel_s="matern", side_scale=1)
    found = model.set_params(solver="structured").fit(problem).predict(problem)
    model.set_params(
        solver="gram",
        bandwidth_x=np.median(pdist(x / x.std(axis=0))),
        bandwidth_s=np.median(pdist(S / S.std(axis=0))),
    )
    np.testing.assert_allclose(found, model.fit(problem).predict(problem), atol=1e-6)
    with pytest.raises(AttributeError, match="Only linear kernels"):
        model.coef_  # noqa: B018


def test_a_station_effect_takes_a_bandwidth_of_one_as_it_does_any_other():
    X, S, Y = curved(12)
    problem, new = zsr.Problem.from_arrays(X[:9], S[:9], Y[:9]), zsr.Problem.from_arrays(X, S)
    one, nearly, median = (
        zsr.DSIL(loss="squared", kernel_s="rbf", bandwidth_s=width).fit(problem).predict(new)
        for width in (1, 1 + 1e-9, None)
    )
    np.testing.assert_allclose(one, nearly, atol=1e-5)
    assert abs(one - median).max() > 0.01


@pytest.mark.parametrize("C", [1e-4, 1, 1e3])
def test_conjugate_gradients_match_the_factorisation(C, monkeypatch):
    X, S, Y = curved(8, 400)
    Y[0, 40:] = np.nan
    problem = zsr.Problem.from_arrays(X + S[:, None, :1], S, Y)
    model = zsr.DSIL(C, loss="squared", kernel_x="matern", kernel_s="rbf", n_components=60)
    found = model.set_params(side_scale=1).fit(problem).predict(problem)
    objective = model.objective_
    assert model.n_iter_ > 1
    assert model.duality_gap_ < 1e-6 * objective
    monkeypatch.setattr("zsr_dask.models.nonlinear.factorises", lambda *_: True)
    np.testing.assert_allclose(found, model.fit(problem).predict(problem), atol=1e-4)
    assert model.n_iter_ == 1
    assert objective == pytest.approx(model.objective_, rel=1e-8)


def test_landmarks_and_relevance_lower_the_error_of_a_curved_signal():
    X, S, _ = oracles.network(6, 400, a_x=10)
    problem = zsr.Problem.from_arrays(X, S, np.sin(2 * X[..., 0]) * X[..., 1])

    def error(**params):
        return zsr.cross_validate(zsr.DSIL(10, loss="squared", **params), problem).relative_mse

    errors = [error(kernel_x="rbf", side_scale=0, relevance=power) for power in (0, 1)]
    assert errors[1] < 0.7 * errors[0]
    assert errors[1] < 0.7 * error(side_scale=0)


def test_weights_count_each_target_equally():
    X, S, Y = curved(4, 30)
    Y[0, 5:], Y[1, 20:] = np.nan, np.nan
    x, s, y = oracles.flat(X, S, Y)
    known, counts = ~np.isnan(y), np.isfinite(Y).sum(axis=1)
    w = oracles.ridge(x[known], s[known], y[known], 1, np.repeat(counts.mean() / counts, counts))
    model = zsr.DSIL(loss="squared", standardize=False, weights="targets")
    np.testing.assert_allclose(model.fit(zsr.Problem.from_arrays(X, S, Y)).coef_.values.ravel(), w)


@pytest.mark.parametrize("loss", ["squared", "epsilon_insensitive"])
@pytest.mark.parametrize("transform", ["log", "sqrt"])
def test_a_transform_recovers_the_conditional_mean(transform, loss):
    X, S, signal = oracles.network(5, 4000, noise=0)
    noise = np.random.default_rng(1).normal(size=signal.shape)
    if transform == "log":
        Y, mean = np.exp(0.4 * signal + 0.6 * noise), np.exp(0.4 * signal + 0.18)
    else:
        Y, mean = (7 + signal + 1.5 * noise) ** 2, (7 + signal) ** 2 + 2.25
    problem = zsr.Problem.from_arrays(X, S, Y)
    model = zsr.DSIL(loss=loss, output_transform=transform, side_scale=1)
    found = model.fit(problem).predict(problem).values
    assert found.mean() == pytest.approx(Y.mean(), rel=1e-9)
    assert np.median(np.abs(found / mean - 1)) < 0.02
    with_effect = model.set_params(side_scale=None).fit(problem).predict(problem).values
    assert with_effect.mean() == pytest.approx(Y.mean(), rel=1e-3)


def test_the_floor_holds_in_predictions_and_in_scores():
    X, S, Y = curved()
    problem = zsr.Problem.from_arrays(X, S, np.maximum(Y, 0))
    automatic, given = (zsr.DSIL(floor=f).fit(problem).predict(problem) for f in (None, 0))
    np.testing.assert_array_equal(automatic, given)
    plain, floored = (
        zsr.cross_validate(zsr.DSIL(side_scale=1, floor=floor), problem) for floor in (-np.inf, 0)
    )
    assert plain.predictions.min() < 0
    np.testing.assert_allclose(floored.predictions, np.maximum(plain.predictions, 0), atol=1e-12)
    squares = ((floored.predictions - problem.data.y) ** 2).mean()
    assert np.average(floored.folds.mse, weights=floored.folds.test_rows) == pytest.approx(squares)


def test_a_share_of_the_rows_stands_for_all_of_them():
    problem = zsr.Problem.from_arrays(*oracles.network(5, 5000, noise=0.05))
    whole, part = (zsr.DSIL(2e-5, loss="squared", max_rows=n).fit(problem) for n in (None, 5000))
    np.testing.assert_allclose(part.coef_, whole.coef_, atol=0.02)
    assert not np.array_equal(part.coef_, whole.coef_)


def test_every_option_gives_one_result_anywhere_and_survives_saving(small_store, client, tmp_path):
    problem = no2_problem(zsr.open_store(small_store))
    model = zsr.DSIL(loss="squared", kernel_x="matern", n_components=40, relevance=0.5, floor=0)
    model.set_params(weights="targets", output_transform="log")
    grid = {"C": [0.01, 1], "kernel_s": ["linear", "rbf"]}
    local = zsr.search(model, problem, grid)
    spread = zsr.search(model, problem, grid, client=client, checkpoint=tmp_path / "kept")
    np.testing.assert_allclose(spread.tuning.mse, local.tuning.mse, rtol=1e-6)
    alone = zsr.search(model.set_params(C=1, kernel_s="rbf"), problem)
    assert alone.tuning.mse[0] == pytest.approx(local.tuning.mse[3], rel=1e-6)
    local.best_model.save(tmp_path / "m.zsr")
    expected = local.best_model.predict(problem)
    np.testing.assert_array_equal(zsr.load_model(tmp_path / "m.zsr").predict(problem), expected)


def test_plain_rows_may_each_have_their_own_side_information():
    rows = np.random.default_rng(0).normal(size=(300, 3))
    y = np.sin(rows[:, 0]) * np.cos(rows[:, 2])
    model = zsr.DSIL(100, 0.01, n_side=1, kernel_x="rbf", kernel_s="rbf").fit(rows[:250], y[:250])
    assert model.score(rows[250:], y[250:]) > 0.95


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"kernel_x": "RBF"}, "Did you mean 'rbf'"),
        ({"bandwidth_s": 0}, "above 0"),
        ({"floor": True}, "such as 0"),
        ({"weights": "rows"}, "'targets'"),
        ({"output_transform": "log"}, "mostly above 0"),
    ],
)
def test_bad_options_are_named(params, message):
    X, S, Y = curved()
    with pytest.raises(ValueError, match=message):
        zsr.DSIL(**params).fit(zsr.Problem.from_arrays(X, S, Y - 9))

"""Each rival against a few lines of plain scikit-learn."""

from pathlib import Path

import dask
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.metrics import pairwise_distances
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from sklearn.utils.estimator_checks import check_estimator

import zsr_dask as zsr
from zsr_dask.cluster.executor import Capacity, LocalExecutor

RIVALS = ["BL_L", "BL_Q", "SR_E", "SR_M", "MPLC"]
LOSSES = ["squared", "epsilon_insensitive"]
SAMPLES = Path(__file__).parents[1] / "samples"


def arrays(m=6, n=25, a_x=3, a_s=2, seed=0, shared=False):
    rng = np.random.default_rng(seed)
    X, S = rng.normal(1, 2, (1 if shared else m, n, a_x)), rng.normal(-1, 1.5, (m, a_s))
    X = np.broadcast_to(X, (m, n, a_x))
    slopes = 1 + S @ rng.normal(size=(a_s, a_x)) / 2
    return X, S, 5 + np.einsum("tij,tj->ti", X, slopes) + rng.normal(size=(m, n))


def concatenated(X, S):
    return np.hstack([X.reshape(-1, X.shape[2]), np.repeat(S, X.shape[1], axis=0)])


def oracle(name, loss, standardize, X, S, Y, X2, S2, C=0.5):
    def linear(x, y, scaled=False):
        svr = SVR(kernel="linear", C=C, epsilon=0.1, tol=1e-9)
        unit = (scaled and y.std()) or 1
        fitted = (Ridge(1 / (2 * C)) if loss == "squared" else svr).fit(x, y / unit)
        return unit * np.append(fitted.intercept_, fitted.coef_)

    def with_one(x):
        return np.insert(x, 0, 1, axis=-1)

    unit = Y.std() if standardize else 1
    if standardize:
        x, s = StandardScaler().fit(np.vstack(X)), StandardScaler().fit(S)
        X, X2 = (X - x.mean_) / x.scale_, (X2 - x.mean_) / x.scale_
        S, S2, Y = s.transform(S), s.transform(S2), Y / unit
    if name.startswith("BL"):
        a, b = concatenated(X, S), concatenated(X2, S2)
        if name == "BL_Q":  # Inner products of these are (a·b + ½)², less a constant.
            a, b = (np.hstack([z, [np.outer(row, row).ravel() for row in z]]) for z in (a, b))
        return unit * (with_one(b) @ linear(a, Y.ravel())).reshape(len(S2), -1)
    lines = np.array([linear(x, y) for x, y in zip(X, Y, strict=True)])
    if name == "MPLC":
        lines = with_one(S2) @ np.array([linear(S, p, standardize) for p in lines.T]).T
    else:
        weights = 1 / pairwise_distances(S2, S, "l2" if name == "SR_E" else "l1")
        lines = weights @ lines / weights.sum(axis=1, keepdims=True)
    return unit * np.einsum("tij,tj->ti", with_one(X2), lines)


def check(name, loss, standardize, X, S, Y, C=0.5, atol=2e-3, **params):
    X2, S2, _ = arrays(3, 4, X.shape[2], S.shape[1], seed=999)
    model = zsr.paper_models(C=C, loss=loss, standardize=standardize, tol=1e-8)[name]
    model.set_params(**params).fit(zsr.Problem.from_arrays(X, S, Y))
    expected = oracle(name, loss, standardize, X, S, Y, X2, S2, C)
    # LIBSVM keeps its kernel in single precision.
    tolerance = {"atol": 1e-7} if loss == "squared" else {"atol": atol, "rtol": 1e-4}
    assert_allclose(model.predict(zsr.Problem.from_arrays(X2, S2)), expected, **tolerance)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", RIVALS)
def test_matches_scikit_learn(name, loss, standardize):
    check(name, loss, standardize, *arrays(), C=0.1)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", ["BL_L", "BL_Q"])
def test_baselines_on_the_gram_solver(name, loss):
    check(name, loss, True, *arrays(), C=0.1, solver="gram")


@settings(max_examples=30)
@given(
    st.sampled_from(RIVALS),
    st.booleans(),
    st.tuples(st.integers(1, 7), st.integers(2, 12), st.integers(1, 5), st.integers(1, 6)),
    st.integers(0, 100),
)
def test_any_shape_matches(name, standardize, shape, seed):
    check(name, "squared", standardize, *arrays(*shape, seed))


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("loss", LOSSES)
def test_quadratic_baseline_with_many_features(loss, shared):
    check("BL_Q", loss, True, *arrays(5, 70, 25, shared=shared), C=0.01)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", RIVALS)
def test_twin_targets_break_nothing(name, loss):
    X, S, Y = arrays()
    S[1] = S[0]
    check(name, loss, True, X, S, Y, C=0.1)


def test_products_too_many_for_a_worker_are_refused(monkeypatch):
    monkeypatch.setattr(LocalExecutor, "capacity", Capacity(1, 1, memory=250 * 2**20))
    with pytest.raises(ValueError, match="products of 40 features at 20 targets need"):
        zsr.Baseline("quadratic").fit(zsr.Problem.from_arrays(*arrays(20, 100, 40)))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("name", ["BL_L", "BL_Q", "SR_E", "MPLC", "wrapped"])
def test_scikit_learns_own_checks(name):
    models = zsr.paper_models(loss="squared") | {"wrapped": zsr.SklearnRegressor(Ridge())}
    assert "passed" in {result["status"] for result in check_estimator(models[name])}


def test_coinciding_targets_share_all_the_weight():
    X, S, Y = arrays(shared=True)
    S[1] = S[0]
    model = zsr.SimilarityRegressor(loss="squared", standardize=False)
    problem = zsr.Problem.from_arrays(X, S, Y)
    twins = [Ridge(0.5).fit(X[0], Y[t]).predict(X[0]) for t in (0, 1)]
    assert_allclose(model.fit(problem).predict(problem)[0], np.mean(twins, axis=0))


def test_the_papers_worked_example():
    problem = zsr.Problem.from_arrays([[0], [2]], [[0], [2]], [[1, 3], [3, 9]])
    x, s = np.arange(4.0), np.arange(3.0)[:, None]
    expected = {
        "linear": 2 * x + 2 * s,
        "quadratic": 1 + 0.2 * (x + s) + x * s + 0.4 * (x**2 + s**2),
    }
    for kernel, values in expected.items():
        model = zsr.Baseline(kernel, C=1e7, loss="squared", standardize=False).fit(problem)
        assert_allclose(model.predict(zsr.Problem.from_arrays(x[:, None], s)), values, atol=1e-5)


@pytest.mark.parametrize("name", RIVALS)
def test_no_side_information_or_no_features(name):
    X, S, Y = arrays()
    for x, s in (X, S[:, :0]), (X[..., :0], S):
        rows = concatenated(x, s) if x.size else np.repeat(s, Y.shape[1], axis=0)
        model = zsr.paper_models(n_side=s.shape[1])[name].fit(rows, Y.ravel())
        assert np.mean((model.predict(rows) - Y.ravel()) ** 2) < 1.05 * Y.var()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", RIVALS)
def test_a_weight_counts_as_copies_of_a_row(name, loss):
    X, S, Y = arrays()
    rows, y, copies = concatenated(X, S), Y.ravel(), np.arange(Y.size) % 3 + 1
    model = zsr.paper_models(loss=loss, n_side=2)[name]
    repeated = clone(model).fit(rows.repeat(copies, axis=0), y.repeat(copies))
    assert_allclose(model.fit(rows, y, copies).predict(rows), repeated.predict(rows), atol=1e-4)


@pytest.mark.parametrize("name", RIVALS)
def test_passes_over_long_targets_find_the_minimum(name, client):
    """Copies of rows at C are the rows once at a larger C, which needs no passes."""
    X, S, Y = arrays(3, 400, 2, 1)
    copies = 130  # Enough for a target to span two blocks.
    model = zsr.paper_models(C=0.01, n_side=1, tol=1e-9)[name]
    rows = concatenated(X, S)
    expected = clone(model).fit(rows, Y.ravel(), copies).predict(rows)
    long = zsr.Problem.from_arrays(np.tile(X, (1, copies, 1)), S, np.tile(Y, copies))
    assert_allclose(model.fit(long, client=client).predict(rows), expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*grid's edge")
@pytest.mark.parametrize("name", RIVALS)
def test_a_fit_spread_over_workers_equals_a_local_one(name, client, tmp_path):
    problem = zsr.Problem.from_arrays(*arrays(n=60))
    model, grid = zsr.paper_models()[name], {"C": [0.01, 1]}
    local = zsr.search(model, problem, grid)
    lazy = zsr.Problem(problem.data.chunk(target=2), "y", problem.feature_names, ["s0", "s1"])
    with dask.config.set({"zsr.cache-limit": "0B"}):
        for _ in "run", "resume":
            spread = zsr.search(model, lazy, grid, client=client, checkpoint=tmp_path)
            assert_allclose(spread.tuning["mse"], local.tuning["mse"], rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*grid's edge")
@pytest.mark.parametrize("name", RIVALS)
def test_a_path_scores_as_its_points_do_alone(name):
    """Without noise, the larger C share a solution, and the path solves for it once."""
    problem = zsr.artificial_problem("R", 6, 1, n_instances=30, n_features=2)
    model, grid = zsr.paper_models()[name], {"C": [0.01, 10, 100], "epsilon": [0.05, 0.2]}
    cv = zsr.ZeroShotKFold(2)
    for point in zsr.search(model, problem, grid, cv).tuning.itertuples():
        alone = zsr.cross_validate(
            model.set_params(C=point.C, epsilon=point.epsilon), problem, cv=cv
        )
        assert point.relative_mse == pytest.approx(alone.relative_mse, rel=1e-3)


@pytest.mark.parametrize("name", RIVALS)
def test_saved_models_predict_as_before(name, tmp_path):
    problem = zsr.Problem.from_arrays(*arrays())
    model = zsr.paper_models(loss="squared")[name].fit(problem)
    model.save(tmp_path / "model.zsr")
    for path in tmp_path / "model.zsr", SAMPLES / f"{name.lower()}-0.1.zsr":
        loaded = zsr.load_model(path)
        assert loaded.get_params() == model.get_params()
        assert_allclose(loaded.predict(problem), model.predict(problem), atol=1e-9)


@pytest.mark.parametrize("name", RIVALS)
def test_stopping_early_warns(name):
    with pytest.warns(ConvergenceWarning):
        zsr.paper_models(max_iter=1)[name].fit(zsr.Problem.from_arrays(*arrays()))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (zsr.Baseline("poly"), "no kernel 'poly'"),
        (zsr.Baseline(coef0=-1), "coef0 must be"),
        (zsr.SimilarityRegressor("manhatan"), "Did you mean 'manhattan'"),
        (zsr.MPLC(C=0), "C must be"),
    ],
)
def test_bad_parameters(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(zsr.Problem.from_arrays(*arrays()))

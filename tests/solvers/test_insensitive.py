import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from sklearn.exceptions import ConvergenceWarning

import zsr_dask as zsr
from tests.oracles import flat, libsvm, network, objective, phi
from zsr_dask.data.loading import plain_blocks
from zsr_dask.kernels.features import Scaling
from zsr_dask.solvers import insensitive

pytestmark = pytest.mark.filterwarnings("ignore:Solver terminated early", "error:The solver")


def fit(x, s, y, weight=None, **params):
    model = zsr.DSIL(solver="structured", standardize=False, n_side=s.shape[1], **params)
    return model.fit(np.c_[x, s], y, sample_weight=weight)


def assert_no_worse_than_libsvm(x, s, y, C, epsilon, weight=None):
    model = fit(x, s, y, weight, C=C, epsilon=epsilon)
    data = x, s, y, C, epsilon, 1.0 if weight is None else weight
    ours = objective(model.coef_.to_numpy().ravel(), *data)
    theirs = objective(libsvm(x, s, y, C, epsilon, weight), *data)
    assert ours <= theirs * (1 + 1e-6) + 1e-9
    assert model.objective_ == pytest.approx(ours, rel=1e-6, abs=1e-9)
    assert model.objective_ - model.duality_gap_ <= theirs * (1 + 1e-9) + 1e-9


@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(1, 6), st.integers(1, 15), st.integers(1, 4), st.integers(0, 7)),
    noise=st.sampled_from([0, 0.05, 1]),
    C=st.sampled_from([1e-3, 0.1, 1, 30, 1e3]),
    epsilon=st.sampled_from([0, 0.1, 1]),
    weighted=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_objective_is_no_worse_than_libsvm(shape, noise, C, epsilon, weighted, seed):
    x, s, y = flat(*network(*shape, noise, seed))
    weight = np.random.default_rng(seed).uniform(0.1, 3, len(y)) if weighted else None
    assert_no_worse_than_libsvm(x, s, y, C, epsilon, weight)


def hard_case(name, n):
    shapes = {"few rows": (4, 3, 6, 5), "one target": (1, 6 * n, 3, 2), "own s": (6 * n, 1, 3, 2)}
    X, S, Y = network(*shapes.get(name, (6, n, 3, 2)), noise=0 if name == "noise-free" else 0.3)
    if name == "constant columns":
        X[..., 0], S[:, 0] = 4, -2
    if name == "duplicate columns":
        X[..., 0], S[:, 0] = X[..., 1], S[:, 1]
    if name == "rare feature":
        X[..., 0] = np.where(X[..., 0] > 2, 5 * X[..., 0], 0)
    Y = {"constant y": 0 * Y + 3, "ties": np.maximum(Y.round(), 0), "skewed": np.exp(Y)}.get(
        name, Y
    )
    return flat(X, S, Y)


HARD = ["noise-free", "few rows", "one target", "own s", "constant columns", "duplicate columns"]
HARD += ["rare feature", "constant y", "ties", "skewed"]


@pytest.mark.parametrize(("C", "epsilon"), [(1e-3, 0.1), (1, 0.1), (1e3, 0)])
@pytest.mark.parametrize("name", HARD)
def test_hard_cases(name, C, epsilon):
    assert_no_worse_than_libsvm(*hard_case(name, 15), C, epsilon)


@pytest.mark.parametrize(("C", "epsilon"), [(1e-3, 0.1), (1, 1.0), (1e3, 0)])
@pytest.mark.parametrize("name", [name for name in HARD if name not in ("few rows", "own s")])
def test_passes_reach_the_optimum_of_all_rows(name, C, epsilon, monkeypatch):
    """Past LIBSVM's reach the oracle is the interior point method, which is checked above."""
    x, s, y = hard_case(name, 1500)
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y)) if C == 1 else None
    data = x, s, y, C, epsilon, 1.0 if weight is None else weight
    by_passes = fit(x, s, y, weight, C=C, epsilon=epsilon)
    monkeypatch.setattr(insensitive, "_FEW_ROWS", len(y))
    exact = objective(fit(x, s, y, weight, C=C, epsilon=epsilon).coef_.to_numpy().ravel(), *data)
    ours = objective(by_passes.coef_.to_numpy().ravel(), *data)
    assert ours <= exact * (1 + 1e-6) + 1e-6
    assert by_passes.objective_ - by_passes.duality_gap_ <= exact * (1 + 1e-9) + 1e-6


@pytest.mark.parametrize(
    ("name", "n", "C"), [("plain", 15, 1e-3), ("ties", 15, 0.03), ("noise-free", 4000, 1e-3)]
)
def test_rounding_in_the_rows_is_not_magnified(name, n, C):
    x, s, y = hard_case(name, n)
    expected, rng = fit(x, s, y, C=C).coef_, np.random.default_rng(0)
    for _ in range(3):
        found = fit(x * (1 + 2e-16 * rng.normal(size=x.shape)), s, y, C=C).coef_
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-13)


def test_passes_match_a_linear_program_when_the_norm_is_negligible():
    x, s, y = flat(*network(4, 1500, 2, 1))
    features = phi(x, s)
    least_loss = -linprog(-y, A_eq=features.T, b_eq=np.zeros(6), bounds=(-1, 1)).fun
    residual = y - fit(x, s, y, C=1e3, epsilon=0).predict(np.c_[x, s])
    assert np.abs(residual).sum() == pytest.approx(least_loss, rel=1e-6)


@pytest.mark.parametrize("n", [2, 2000])
def test_constant_is_the_middle_of_its_interval(n):
    x, s, y = flat(*network(4, n))
    model = fit(x, s, y, epsilon=50)
    np.testing.assert_allclose(model.predict(np.c_[x, s]), (y.min() + y.max()) / 2, atol=1e-5)


@pytest.mark.parametrize("n", [20, 2000])
def test_stopping_early_warns_and_reports_a_true_gap(n):
    x, s, y = flat(*network(4, n))
    with pytest.warns(ConvergenceWarning, match="before it converged"):
        early = fit(x, s, y, max_iter=1)
    best = fit(x, s, y).objective_
    assert early.objective_ - early.duality_gap_ <= best < early.objective_


def test_slopes_along_a_step_match_the_definition():
    rng = np.random.default_rng(0)
    x, _, y = flat(*network(3, 200))
    targets, weight = np.repeat(range(3), 200), rng.uniform(0.5, 2, 600)
    lines, step = rng.normal(size=(2, 3, 4))
    blocks, scaling = plain_blocks(x, y, targets, weight), Scaling(np.zeros(3), np.ones(3))
    (found,) = insensitive.slopes_along(scaling, lines, step, 0.1, 0.3, blocks)

    def along(lines):
        return np.einsum("ij,ij->i", lines[targets], np.c_[np.ones(600), x])

    residual = y - along(lines) - insensitive.LENGTHS[:, None] * along(step)
    alpha = np.sign(residual) * np.clip((np.abs(residual) - 0.1) / 0.3, 0, 1)
    np.testing.assert_allclose(found[0], -alpha @ (weight * along(step)), atol=1e-8)

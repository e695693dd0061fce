import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zsr_dask as zsr
from tests.oracles import flat, network, phi, ridge, standardised_ridge


@settings(max_examples=50)
@given(
    shape=st.tuples(st.integers(1, 12), st.integers(1, 15), st.integers(1, 4), st.integers(0, 7)),
    C=st.sampled_from([1e-3, 1, 1e3]),
    solver=st.sampled_from(["structured", "gram"]),
    weighted=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_matches_ridge_on_phi(shape, C, solver, weighted, seed):
    x, s, y = flat(*network(*shape, seed=seed))
    weight = np.random.default_rng(seed).uniform(0.1, 3, len(y)) if weighted else np.ones(len(y))
    model = zsr.DSIL(C, loss="squared", solver=solver, standardize=False, n_side=shape[3])
    model.fit(np.c_[x, s], y, sample_weight=weight if weighted else None)
    w = ridge(x, s, y, C, weight)
    np.testing.assert_allclose(model.coef_.to_numpy().ravel(), w, atol=1e-7)
    expected = 0.5 * w[1:] @ w[1:] + C * weight @ (y - phi(x, s) @ w) ** 2
    assert model.objective_ == pytest.approx(expected, rel=1e-6, abs=1e-9)
    assert model.duality_gap_ <= 1e-8 * max(expected, 1)


@pytest.mark.parametrize("side_scale", [0, 0.3, 1])
@pytest.mark.parametrize("n", [40, 50_000])
def test_standardises_over_rows_and_targets_in_awkward_units(n, side_scale):
    X, S, Y = network(5, n)
    X[..., 0], S[:, 0], Y = 1e9 + X[..., 0], 116 + S[:, 0] / 100, 1e4 + 50 * Y
    Y[0, : n // 2] = np.nan
    model = zsr.DSIL(0.01, loss="squared", side_scale=side_scale)
    found = model.fit(zsr.Problem.from_arrays(X, S, Y)).predict(
        zsr.Problem.from_arrays(X, S + 0.01)
    )
    np.testing.assert_allclose(
        found, standardised_ridge(X, S, Y, 0.01, side_scale)(X, S + 0.01), 1e-6
    )

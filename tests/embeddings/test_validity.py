import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from zsr_dask.embeddings.distributions import choose_atoms, quantiles, shares, valid_cdf


@settings(max_examples=30)
@given(st.integers(0, 1000), st.floats(0, 2))
def test_making_a_cdf_valid_never_adds_error(seed, noise):
    rng = np.random.default_rng(seed)
    true = rng.dirichlet(np.ones(8), 5).cumsum(axis=1)
    raw = true + noise * rng.normal(size=true.shape)
    cdf = valid_cdf(raw)
    assert (np.diff(cdf, prepend=0, append=1) >= 0).all()
    assert (np.linalg.norm(cdf - true, axis=1) <= np.linalg.norm(raw - true, axis=1) + 1e-12).all()


def test_quantiles_skip_atoms_with_no_probability():
    cdf = np.array([[0, 0.5, 0.5, 1, 1]])
    assert quantiles(cdf, np.arange(5), np.array([0, 0.5, 0.6, 1])).tolist() == [[1, 1, 3, 3]]


@settings(max_examples=30)
@given(st.integers(0, 1000), st.integers(2, 80))
def test_atoms_keep_every_value_as_a_mean(seed, count):
    values = np.random.default_rng(seed).lognormal(size=100).round(1)
    atoms = choose_atoms(values, count)
    assert len(atoms) <= count
    assert np.allclose(shares(values, atoms) @ atoms, values)

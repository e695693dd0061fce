import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import pairwise

from zsr_dask.kernels.features import Fourier, Nystroem, distinct_sample
from zsr_dask.kernels.functions import Kernel

ORACLES = {
    "linear": lambda a, b, s: a @ b.T,
    "rbf": lambda a, b, s: pairwise.rbf_kernel(a, b, 0.5 / s**2),
    "laplacian": lambda a, b, s: pairwise.laplacian_kernel(a, b, 1 / s),
    "matern": lambda a, b, s: Matern(s, nu=1.5)(a, b),
    "poly": lambda a, b, s: pairwise.polynomial_kernel(a, b, 3, 1 / s**2, 1),
    "delta": lambda a, b, s: (a[:, None] == b).all(axis=2),
}
ROWS = np.random.default_rng(0).normal(size=(200, 3))


@given(st.sampled_from(list(ORACLES)), st.floats(0.3, 5), st.integers(0, 99))
def test_kernels_match_scikit_learn(name, bandwidth, seed):
    rows = np.random.default_rng(seed).normal(size=(9, 4))
    kernel, expected = Kernel(name, bandwidth), ORACLES[name](rows, rows[:5], bandwidth)
    np.testing.assert_allclose(kernel(rows, rows[:5]), expected, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(kernel.diagonal(rows[:5]), expected.diagonal(), rtol=1e-9)


def test_distances_keep_their_digits_far_from_the_origin():
    found = Kernel("rbf")(ROWS + 1e7, ROWS + 1e7)
    np.testing.assert_allclose(found, Kernel("rbf")(ROWS, ROWS), atol=1e-7)


def test_the_default_bandwidth_is_the_median_distance_of_distinct_rows():
    assert Kernel.on(np.repeat(ROWS, 2, axis=0), "rbf").bandwidth == np.median(pdist(ROWS))
    assert Kernel.on(np.ones((5, 2)), "rbf").bandwidth == 1


@pytest.mark.parametrize("name", ORACLES)
def test_every_row_as_a_landmark_gives_the_kernel(name):
    kernel, rows = Kernel(name, 2.0), np.vstack([ROWS, ROWS[:9]])
    for features in Nystroem.at(kernel, rows), Nystroem.pivoted(kernel, rows, len(rows)):
        np.testing.assert_allclose(features(rows) @ features(rows).T, kernel(rows, rows), atol=1e-8)


@pytest.mark.parametrize("name", ["rbf", "laplacian", "matern"])
def test_feature_maps_converge(name):
    kernel = Kernel(name, 2.0)
    for make, widths in [
        (lambda width: Fourier.draw(kernel, 3, width, 0), (40, 10_000)),
        (lambda width: Nystroem.pivoted(kernel, ROWS, width), (5, 150)),
    ]:
        few, many = (
            np.abs((z := make(width)(ROWS)) @ z.T - kernel(ROWS, ROWS)).mean() for width in widths
        )
        assert many < min(few / 5, 0.02)


def test_a_sample_ignores_order_and_repeats_and_is_even():
    rows = np.random.default_rng(1).normal(size=(4000, 2)).round(2)
    sample = distinct_sample(rows, 1000)
    np.testing.assert_array_equal(distinct_sample(np.tile(rows[::-1], (9, 1)), 1000), sample)
    np.testing.assert_allclose([sample.mean(), sample.std()], [0, 1], atol=0.08)
    assert len(distinct_sample(rows, 9999)) == len(np.unique(rows, axis=0))


@pytest.mark.parametrize("name", ["rbf", "matern"])
@given(start=st.integers(0, 199), count=st.integers(1, 200))
def test_single_precision_is_close_and_the_same_whatever_rows_come_with_a_row(name, start, count):
    landmarks, coef = np.random.default_rng(1).normal(size=(2, 701, 3))
    kernel, part = Kernel(name, 2.0), slice(start, start + count)
    found = kernel.times_in_single(ROWS[part], landmarks, coef[:, 0])
    whole = kernel.times_in_single(ROWS, landmarks, coef[:, 0])
    np.testing.assert_allclose(found, whole[part], rtol=0, atol=1e-12)
    exact = ORACLES[name](ROWS[part], landmarks, 2.0) @ coef[:, 0]
    np.testing.assert_allclose(found, exact, rtol=0, atol=1e-4)

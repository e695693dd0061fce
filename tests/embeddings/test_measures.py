import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel

from zsr_dask import embeddings as emb
from zsr_dask.embeddings.options import APPROXIMATIONS

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(150, 2)), RNG.normal(0.5, size=(120, 2))
PAIRED = X[:, :1] ** 2 + RNG.normal(size=(150, 1))


def rbf(a, b=None):
    return rbf_kernel(a, b, gamma=0.5)


@settings(max_examples=15)
@given(st.integers(2, 40), st.integers(2, 40), st.integers(1, 3), st.sampled_from([None, 80]))
def test_mmd_equals_its_definition(n, m, width, rank):
    x, y = np.split(np.random.default_rng(n * m).normal(size=(n + m, width)), [n])
    xx, yy, xy = (laplacian_kernel(a, b, gamma=0.5) for a, b in [(x, x), (y, y), (x, y)])
    options = {"kernel": "laplacian", "bandwidth": 2, "n_components": rank}
    assert emb.mmd_squared(x, y, **options) == pytest.approx(xx.mean() + yy.mean() - 2 * xy.mean())
    unbiased = (xx.sum() - n) / (n * n - n) + (yy.sum() - m) / (m * m - m) - 2 * xy.mean()
    assert emb.mmd_squared(x, y, unbiased=True, **options) == pytest.approx(unbiased)


def test_mmd_of_long_samples_nears_the_closed_form_for_gaussians():
    x, y = np.random.default_rng(0).normal([[0], [1]], size=(2, 4200))
    closed = 2 / np.sqrt(3) * (1 - np.exp(-1 / 6))
    assert emb.mmd_matrix(emb.Gaussians([0, 1], [1, 1]), bandwidth=1)[0][1] ** 2 == pytest.approx(
        closed
    )
    exact = emb.mmd_squared(x, y, bandwidth=1)
    assert exact == pytest.approx(closed, rel=0.1)
    assert emb.mmd_squared(x, y, bandwidth=1, n_components=60) == pytest.approx(exact, rel=1e-4)


@settings(max_examples=15)
@given(st.integers(4, 40), st.sampled_from([None, 40]))
def test_hsic_equals_its_definition(n, rank):
    x, y = X[:n], PAIRED[:n]
    K, L, H = rbf(x), rbf(y), np.eye(n) - 1 / n
    options = {"bandwidth": 1, "n_components": rank}
    assert emb.hsic(x, y, **options) == pytest.approx(np.trace(K @ H @ L @ H) / n**2)
    K, L = K - np.eye(n), L - np.eye(n)
    total = np.trace(K @ L) + K.sum() * L.sum() / (n - 1) / (n - 2) - 2 * (K @ L).sum() / (n - 2)
    assert emb.hsic(x, y, unbiased=True, **options) == pytest.approx(total / n / (n - 3))


@pytest.mark.parametrize("rank", [None, 200])
def test_hsic_of_three_variables_compares_their_table_with_its_margins(rank):
    a, b = np.random.default_rng(0).integers(2, size=(2, 100))
    table = np.histogramdd((a, b, a ^ b), bins=2)[0] / 100
    margins = np.einsum("i,j,k", table.sum((1, 2)), table.sum((0, 2)), table.sum((0, 1)))
    found = emb.hsic(a, b, a ^ b, kernel="delta", n_components=rank)
    assert found == pytest.approx(((table - margins) ** 2).sum())


@pytest.mark.parametrize("approximation", APPROXIMATIONS)
@pytest.mark.parametrize(("measure", "other"), [(emb.mmd_squared, Y), (emb.hsic, PAIRED)])
def test_low_rank_measures_converge(measure, other, approximation):
    most, near = (2000, 0.1) if approximation == "fourier" else (150, 1e-6)
    coarse, fine = (
        abs(measure(X, other, n_components=r, approximation=approximation) / measure(X, other) - 1)
        for r in (2, most)
    )
    assert fine < near < coarse


def test_a_chosen_bandwidth_makes_units_irrelevant():
    assert emb.mmd_squared(X * [1, 1e4] + 7, Y * [1, 1e4] + 7) == pytest.approx(
        emb.mmd_squared(X, Y)
    )
    assert emb.hsic(X * [1, 1e4], PAIRED - 1e3) == pytest.approx(emb.hsic(X, PAIRED))


@pytest.mark.parametrize("rank", [None, 300])
def test_the_matrix_and_the_variance_come_from_the_mean_kernels(rank):
    bags = {"a": X[:50], "b": Y, "c": X[50:] * 2}
    gram = np.array([[rbf(p, q).mean() for q in bags.values()] for p in bags.values()])
    matrix = emb.mmd_matrix(bags, bandwidth=1, n_components=rank)
    assert list(matrix.index) == list(matrix.columns) == list(bags)
    assert matrix.values**2 == pytest.approx(gram.diagonal() + gram.diagonal()[:, None] - 2 * gram)
    variance = emb.distributional_variance(bags, bandwidth=1, n_components=rank)
    assert variance == pytest.approx(gram.trace() / 3 - gram.sum() / 9)


def test_gaussians_agree_with_large_samples_of_them():
    means, covariances = [[0, 0], [1, -1]], [[[1, 0.8], [0.8, 1]], [[0.3, 0], [0, 2]]]
    rng = np.random.default_rng(0)
    drawn = [rng.multivariate_normal(*one, 30_000) for one in zip(means, covariances, strict=True)]
    closed = emb.mmd_matrix(emb.Gaussians(means, covariances), bandwidth=1.5)[0][1]
    assert emb.mmd_matrix(drawn, bandwidth=1.5)[0][1] == pytest.approx(closed, rel=0.02)


def test_dask_arrays_give_what_numpy_arrays_give():
    x, y, paired = (da.from_array(a, (n, 1)) for a, n in [(X, 16), (Y, 70), (PAIRED, 70)])
    for options in {}, {"n_components": 20, "unbiased": True}:
        assert emb.mmd_squared(x, y, **options) == pytest.approx(emb.mmd_squared(X, Y, **options))
    embedder = emb.MeanEmbedder(n_components=20)
    assert embedder.fit_transform([x, Y]) == pytest.approx(embedder.fit_transform([X, Y]))
    masked = embedder.transform([y[y[:, 0] > 0]])
    assert masked == pytest.approx(embedder.transform([Y[Y[:, 0] > 0]]))
    joint = emb.JointEmbedder(bandwidth=1).fit([x], [paired])
    assert (joint.transform([x], [paired]) ** 2).sum() == pytest.approx(
        (rbf(X) * rbf(PAIRED)).mean()
    )
    centered = joint.transform([x], [paired], centered=True)
    assert (centered**2).sum() == pytest.approx(emb.hsic(x, paired, bandwidth=1))


def never_read(rows):
    return da.zeros((rows, 2)).map_blocks(lambda block: 1 / 0, meta=np.empty((0, 0)))


@pytest.mark.parametrize("measure", [emb.mmd_squared, emb.mmd_test, emb.hsic, emb.hsic_test])
@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.empty((0, 2)), {}, "X is empty"),
        (np.where(X > 2, np.nan, X), {}, "X has NaN"),
        (da.from_array(np.where(X > 2, np.inf, X), 50), {}, "X has NaN or infinity"),
        (X * [1, 0], {}, "Column '1' of .* is constant"),
        (X, {"kernel": "gauss"}, "no kernel 'gauss'"),
        (X, {"bandwidth": 0}, "bandwidth must be"),
        (X, {"n_components": 10**6}, "at most 5,000"),
        (never_read(10**7), {"n_components": None}, "exact form .* at most .* n_components"),
    ],
)
def test_bad_samples_are_refused(measure, x, options, message):
    with pytest.raises(ValueError, match=message):
        measure(x, x, **options)


def test_mismatched_samples_are_refused():
    with pytest.raises(ValueError, match="Y has 1 columns where 2"):
        emb.mmd_squared(X, PAIRED)
    with pytest.raises(ValueError, match="X has 150, Y has 120"):
        emb.hsic(X, Y)
    with pytest.raises(ValueError, match=r"For one sample X, give \[X\]"):
        emb.mmd_matrix(X)
    with pytest.raises(ValueError, match="at most 1,000,000 rows"):
        emb.hsic_test(never_read(10**7), never_read(10**7))

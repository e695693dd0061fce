from functools import partial
from itertools import combinations

import dask.array as da
import numpy as np
import pytest
from scipy.signal import lfilter

from zsr_dask import embeddings as emb

TESTS = [emb.mmd_test, emb.hsic_test]
X, NOISE = np.random.default_rng(0).normal(size=(2, 203, 2))


def rejections(run, memory, block_size, trials=100):
    noise = np.random.default_rng(0).normal(size=(trials, 2, 400))
    series = lfilter([1], [1, -memory], noise)[..., 100:]
    options = {"n_permutations": 99, "bandwidth": 2, "n_components": 8}
    return sum(run(x, y, block_size, **options).pvalue <= 0.05 for x, y in series) / trials


@pytest.mark.parametrize("run", TESTS)
def test_true_nulls_are_seldom_rejected_if_series_move_in_blocks(run):
    assert 0.01 <= rejections(run, 0, None) <= 0.1
    assert rejections(run, 0.9, 30) <= 0.12
    assert rejections(run, 0.9, 1, trials=20) >= 0.3


def three_way(x, y, block_size, **options):
    noise = np.random.default_rng(0).normal(size=len(x))
    return emb.dhsic_test([noise, x, y], block_size, **options)


@pytest.mark.parametrize("run", [*TESTS, partial(emb.mmd_test, paired=True), three_way])
def test_series_need_no_block_size(run):
    assert rejections(run, 0.9, None, trials=50) <= 0.14


@pytest.mark.parametrize("run", TESTS)
def test_chosen_blocks_cost_independent_rows_no_power(run):
    pairs = np.random.default_rng(0).normal(size=(40, 2, 200))
    pairs[:, 1] += 0.3 * (1 if run is emb.mmd_test else pairs[:, 0] ** 2)
    options = {"n_permutations": 99, "n_components": 8}
    chosen, rows = (
        sum(run(x, y, size, **options).pvalue <= 0.05 for x, y in pairs) for size in (None, 1)
    )
    assert chosen >= rows - 2 >= 20


@pytest.mark.parametrize("block_size", [None, 10])
@pytest.mark.parametrize("rank", [None, 100])
def test_planted_differences_are_found(block_size, rank):
    options = {"n_components": rank, "approximation": "cholesky", "n_permutations": 199}
    wider, bent = 1.6 * NOISE[:150], X[:, 0] ** 2 + 0.5 * NOISE[:, 0]
    result = emb.mmd_test(X, wider, block_size, **options)
    assert result.pvalue == 1 / 200
    assert result.statistic == pytest.approx(emb.mmd_squared(X, wider), rel=1e-4)
    result = emb.hsic_test(X, bent, block_size, **options)
    assert result.pvalue == 1 / 200
    assert result.statistic == pytest.approx(emb.hsic(X, bent), rel=1e-4)


def test_the_mmd_pvalue_is_that_of_all_deals():
    pooled = np.array([0.1, 0.9, 0.4, 1.3, 0.8, 2.0, 1.1, 1.6, 0.7])
    gaps = [
        abs(pooled[list(x)].mean() - np.delete(pooled, x).mean()) for x in combinations(range(9), 4)
    ]
    result = emb.mmd_test(pooled[:4], pooled[4:], kernel="linear", n_permutations=20_000)
    assert result.pvalue == pytest.approx(np.mean(np.array(gaps) >= gaps[0] - 1e-9), abs=0.01)


@pytest.mark.parametrize("block_size", [None, 20])
def test_the_fast_hsic_test_equals_reordering_gram_matrices(block_size):
    fast, naive = (
        emb.hsic_test(X, NOISE, block_size, n_components=rank, n_permutations=200)
        for rank in (203, None)
    )
    assert fast == pytest.approx(naive)
    assert 0.05 < fast.pvalue < 1


@pytest.mark.parametrize("rank", [None, 50])
def test_three_variables_can_depend_though_no_two_do(rank):
    a, b, free = X[:, 0], X[:, 1], NOISE[:, 0]
    c, options = np.sign(a * b) * np.abs(free), {"n_components": rank, "n_permutations": 99}
    assert emb.dhsic_test([a, c], **options).pvalue > 0.05
    assert emb.dhsic_test([a, b, free], **options).pvalue > 0.05
    result = emb.dhsic_test([a, b, c], **options)
    assert result.pvalue == 0.01
    assert result.statistic == pytest.approx(emb.hsic(a, b, c), rel=0.2 if rank else 1e-9)


@pytest.mark.parametrize("block_size", [None, 24])
def test_long_samples_give_one_answer_however_they_are_chunked(block_size):
    x, y = np.random.default_rng(0).normal(size=(2, 3000))
    options = {"n_permutations": 200, "bandwidth": 1}
    chunked = emb.mmd_test(da.from_array(x, 700), y, block_size, **options)
    assert chunked == pytest.approx(emb.mmd_test(x, y, block_size, **options))
    assert chunked.pvalue != emb.mmd_test(x, y, block_size, seed=1, **options).pvalue


def test_sorting_independent_rows_costs_no_power():
    x, y = np.sort(np.random.default_rng(0).normal([[0], [0.1]], size=(2, 10_000)))
    assert emb.mmd_test(x, y, n_permutations=200).pvalue < 0.01


def test_pairing_shows_a_difference_that_a_shared_season_hides():
    season = 10 * np.sin(np.linspace(0, 8 * np.pi, 203))
    x, y = season + X[:, 0], season + NOISE[:, 0]
    assert emb.mmd_test(x, y + 1, 10).pvalue > 0.5
    assert emb.mmd_test(x, y + 1, 10, paired=True).pvalue < 0.01
    assert emb.mmd_test(x, y, 10, paired=True).pvalue > 0.05
    assert 0.01 <= rejections(partial(emb.mmd_test, paired=True), 0.9, 20) <= 0.1
    with pytest.raises(ValueError, match="as many rows"):
        emb.mmd_test(x, y[1:], paired=True)


def test_a_sample_does_not_differ_from_itself():
    assert emb.mmd_test(X, X) == pytest.approx((0, 1))
    assert emb.mmd_test(X, X, 10, paired=True) == pytest.approx((0, 1))


@pytest.mark.parametrize("run", TESTS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 0}, "block_size must be a whole number"),
        ({"block_size": 150}, "203 rows hold 1 of 150"),
        ({"n_permutations": 10**9}, "at most 100,000"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_options_are_refused(run, options, message):
    with pytest.raises(ValueError, match=message):
        run(X, NOISE, **options)

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.utils.estimator_checks import check_estimator

from zsr_dask.embeddings import ConditionalEmbedding
from zsr_dask.embeddings.conditional import Pilot, _choose_features
from zsr_dask.embeddings.distributions import Sums


def spread(X):
    return 0.3 + 0.2 * np.abs(X[:, 1])


def draw(rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (rows, 2))
    return X, np.sin(2 * X[:, 0]) + spread(X) * rng.normal(size=rows)


def weights(gram, between, ridge):
    """Kernel ridge weights with an intercept, from the bordered system."""
    ones = np.ones((len(gram), 1))
    system = np.block([[gram + ridge * np.eye(len(gram)), ones], [ones.T, np.zeros((1, 1))]])
    return np.linalg.solve(system, np.vstack([between, np.ones(between.shape[1])]))[:-1].T


@pytest.fixture(scope="module")
def model():
    return ConditionalEmbedding().fit(*draw(3000))


@pytest.mark.system
def test_defaults_recover_a_known_distribution(model):
    X, y = draw(1000, seed=1)
    mean = np.sin(2 * X[:, 0])
    assert np.abs(model.exceedance(X, 0.5) - norm.sf(0.5, mean, spread(X))).mean() < 0.04
    assert np.abs(model.predict(X) - mean).mean() < 0.06
    assert np.abs(model.expect(X, np.square) - mean**2 - spread(X) ** 2).mean() < 0.1
    low, high = model.quantile(X, [0.1, 0.9]).T
    assert np.mean((low < y) & (y <= high)) == pytest.approx(0.8, abs=0.04)


def test_samples_quantiles_and_probabilities_agree(model):
    X = draw(5, seed=2)[0]
    drawn = model.sample(X, 20_000)
    assert np.mean(drawn > 0.2, axis=1) == pytest.approx(model.exceedance(X, 0.2), abs=0.015)
    for row, median in zip(X, model.quantile(X, 0.5), strict=True):
        before, after = model.exceedance([row], [median - 1e-9, median])[0]
        assert before > 0.5 >= after


@settings(max_examples=25)
@given(st.lists(st.floats(allow_nan=False), min_size=2, max_size=5), st.floats(0.1, 30))
def test_probabilities_are_valid_across_calls(model, thresholds, reach):
    X = draw(10)[0] * reach
    chances = np.array([model.exceedance(X, t) for t in [-np.inf, *sorted(thresholds), np.inf]])
    assert (chances[0] == 1).all()
    assert (chances[-1] == 0).all()
    assert (np.diff(chances, axis=0) <= 0).all()


@pytest.mark.parametrize("n_components", [None, 20])
def test_the_delta_kernel_gives_frequencies(n_components):
    rng = np.random.default_rng(0)
    x = rng.integers(4, size=400)
    y = rng.binomial(5, (x + 1) / 6)
    model = ConditionalEmbedding("delta", None, 1e-8, n_components).fit(x[:, None], y)
    table = [[np.mean(y[x == value] > t) for t in (0, 2, 2.5)] for value in range(4)]
    assert np.allclose(model.exceedance(np.arange(4)[:, None], [0, 2, 2.5]), table, 0, 1e-6)
    assert model.exceedance([[9]], 2) == pytest.approx(np.mean(table, axis=0)[1])


@pytest.mark.parametrize(("n_components", "tolerance"), [(None, 1e-6), (100, 1e-3)])
def test_the_weights_are_those_of_kernel_ridge(n_components, tolerance):
    (X, y), new = draw(600), draw(20, seed=1)[0]
    model = ConditionalEmbedding("rbf", 1.5, 0.5, n_components, standardize=False).fit(X, y)
    beta = weights(rbf_kernel(X, gamma=1 / 4.5), rbf_kernel(X, new, gamma=1 / 4.5), 0.5)
    moments = model.expect(new, lambda y: np.column_stack([y, np.cos(y)]))
    assert np.allclose(moments, beta @ np.column_stack([y, np.cos(y)]), 0, tolerance)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("side_scale", [0, 0.5])
def test_side_information_enters_by_the_product_kernel(kernel, side_scale):
    rng = np.random.default_rng(0)
    (x, y), sites = draw(130), rng.normal(3, 2, (6, 2))
    s = np.vstack([sites[rng.integers(6, size=120)], rng.normal(3, 2, (10, 2))])
    model = ConditionalEmbedding(kernel, 1.0, 0.3, n_side=2, side_scale=side_scale)
    predicted = model.fit(np.hstack([x, s])[:120], y[:120]).predict(np.hstack([x, s])[120:])
    x = (x - x[:120].mean(0)) / x[:120].std(0)
    s = side_scale * (s - sites.mean(0)) / sites.std(0)
    gram = (1 + (x @ x.T if kernel == "linear" else rbf_kernel(x, gamma=0.5))) * (1 + s @ s.T)
    assert np.allclose(predicted, weights(gram[:120, :120], gram[:120, 120:], 0.3) @ y[:120])


def test_cross_validation_from_sums_is_that_of_refitting():
    (X, y), folds = draw(90), np.arange(90) // 10 % 3
    model = ConditionalEmbedding(bandwidth=1.0, standardize=False)
    features, cuts, _ = _choose_features(model, Pilot.of(X, y, folds, 0, 90))
    sums, steps = Sums.of(features, X, y, cuts=cuts, folds=folds, n_splits=3), y[:, None] <= cuts
    gram = rbf_kernel(X, gamma=0.5)

    def refitted(ridge):
        loss = 0
        for test in (folds == fold for fold in range(3)):
            beta = weights(gram[~test][:, ~test], gram[~test][:, test], ridge)
            loss += np.sum((steps[test] - beta @ steps[~test]) ** 2)
            loss -= np.sum((steps[test] - steps[~test].mean(axis=0)) ** 2)
        return loss / steps.size

    best, loss = sums.cross_validate()
    assert loss == pytest.approx(refitted(best))
    assert loss < min(refitted(best / 3), refitted(best * 3))


def test_blocks_and_groups_keep_repeated_rows_from_leaking():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 3)).repeat(10, axis=0), rng.normal(size=40).repeat(10)
    by_row, by_block = (ConditionalEmbedding(block_size=size).fit(X, y) for size in (1, 10))
    by_group = ConditionalEmbedding().fit(X, y, groups=[f"day {n // 10:02}" for n in range(400)])
    assert by_group.regularization_ == by_block.regularization_ > 1e4 * by_row.regularization_


@pytest.mark.parametrize("on_workers", [False, pytest.param(True, marks=pytest.mark.cluster)])
def test_dask_arrays_give_the_same_answers_lazily(on_workers, request):
    client = request.getfixturevalue("client") if on_workers else None
    X, y = draw(9000)
    groups = np.arange(9000) // 168 if on_workers else None
    eager = ConditionalEmbedding(n_components=30).fit(X, y, groups)
    lazy = ConditionalEmbedding(n_components=30).fit(
        da.from_array(X, ((700, 0, 2300, 1000, 1000, 4000), 1)),
        da.from_array(y, 4000),
        None if groups is None else da.from_array(groups, 5000),
        client=client,
    )
    new = da.from_array(X[:50], (20, 1))
    for ask, argument in [("exceedance", 0.3), ("quantile", [0.2, 0.7]), ("sample", 3)]:
        answer = getattr(lazy, ask)(new, argument)
        assert isinstance(answer, da.Array)
        assert np.allclose(answer.compute(), getattr(eager, ask)(X[:50], argument), 0, 1e-7)


def test_constant_data_gives_the_marginal():
    model = ConditionalEmbedding().fit(np.ones((20, 2)), np.arange(20))
    assert model.exceedance([[1, 1]], 14) == pytest.approx(0.25)
    model = ConditionalEmbedding().fit(draw(20)[0], np.full(20, 3))
    assert model.exceedance([[1, 1]], [2, 3]).tolist() == [[1, 0]]


def test_it_follows_scikit_learn():
    check_estimator(ConditionalEmbedding(bandwidth=4.0, n_components=40), on_skip=None)
    X, y = draw(30)
    model = ConditionalEmbedding().fit(frame := pd.DataFrame(X, columns=["a", "b"]), y)
    with pytest.raises(ValueError, match="has the columns 'a', 'c'"):
        model.exceedance(frame.rename(columns={"b": "c"}), 0)


def test_bad_input_is_refused(model):
    X, y = draw(30)
    lazy, fit = da.from_array(X, 10), ConditionalEmbedding().fit
    exact = ConditionalEmbedding(n_components=None)
    for call, message in [
        (lambda: exact.fit(da.zeros((10**9, 2)), da.zeros(10**9)), "3,000 rows.*low-rank"),
        (lambda: ConditionalEmbedding(n_side=2).fit(X, y), "n_side"),
        (lambda: ConditionalEmbedding(regularization=0).fit(X, y), "regularization"),
        (lambda: ConditionalEmbedding(block_size=30).fit(X, y), "two folds"),
        (lambda: ConditionalEmbedding(block_size=3).fit(X, y, y > 0), "only one"),
        (lambda: fit(X, y, np.zeros(30)), "two folds"),
        (lambda: fit(lazy, y[:20]), "paired"),
        (lambda: fit(lazy[lazy[:, 0] > 0], y), "compute_chunk_sizes"),
        (lambda: fit(lazy, np.append(y[1:], np.nan)), "y from row 20 has NaN"),
        (lambda: model.exceedance(X, np.nan), "threshold"),
        (lambda: model.exceedance(lazy[:, :1], 0), "columns"),
        (lambda: model.quantile(X, 50), "from 0 to 1"),
        (lambda: model.expect(X, np.mean), "for each"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

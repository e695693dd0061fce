import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics.pairwise import rbf_kernel

from zsr_dask.embeddings import (
    Embedding,
    JointEmbedding,
    bayes_rule,
    chain_rule,
    mmd_squared,
    sum_rule,
)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from([None, 10]), st.booleans())
def test_the_delta_kernel_gives_the_elementary_rules(seed, n_components, weighted):
    rng = np.random.default_rng(seed)
    counts, prior = rng.integers(1, 15, (4, 3)), rng.dirichlet(np.ones(3))
    cells = np.indices(counts.shape).reshape(2, -1)
    x, y = cells if weighted else cells.repeat(counts.ravel(), axis=1)
    weights = counts.ravel() / counts.sum() if weighted else None
    joint = JointEmbedding(Embedding(x, kernel="delta"), Embedding(y, kernel="delta"), weights)
    arguments = joint, Embedding([0, 1, 2], prior, "delta")
    options = {"regularization": 1e-8, "n_components": n_components}

    table = counts / counts.sum(axis=0) * prior
    assert np.allclose(sum_rule(*arguments, **options)(range(4)), table.sum(axis=1), 0, 1e-6)
    assert np.allclose(chain_rule(*arguments, **options)(*cells), table.ravel(), 0, 1e-6)
    posterior = bayes_rule(*arguments, 2, **options)(range(3))
    assert np.allclose(posterior, table[2] / table[2].sum(), 0, 1e-6)


@pytest.mark.filterwarnings("ignore:The result's weights sum")
def test_the_weights_are_those_of_the_gram_matrices():
    rng = np.random.default_rng(0)
    x, y, points = rng.normal(size=(60, 2)), rng.normal(size=(60, 3)), rng.normal(size=(7, 3))
    a, observed = rng.normal(size=7), rng.normal(size=(1, 2))
    joint = JointEmbedding(Embedding(x, bandwidth=0.5**0.5), Embedding(y, bandwidth=0.5**0.5))
    prior = Embedding(points, a)
    operator = np.linalg.solve(rbf_kernel(y, y, 1) + 0.1 * np.eye(60), rbf_kernel(y, points, 1))
    assert np.allclose(sum_rule(joint, prior).weights, operator @ a)
    assert np.allclose(chain_rule(joint, prior).weights, (operator * a).ravel())
    D = np.diag(operator @ a)
    DK = D @ rbf_kernel(x, x, 1)
    expected = DK @ np.linalg.solve(DK @ DK + 0.01 * np.eye(60), D @ rbf_kernel(x, observed, 1))
    posterior = bayes_rule(joint, prior, observed, bayes_regularization=0.01)
    assert np.allclose(posterior.weights, expected[:, 0])


@pytest.mark.parametrize("observed", [-0.5, 1.0, 2.0])
def test_bayes_rule_nears_the_conjugate_posterior(observed):
    rng = np.random.default_rng(0)
    y = rng.normal(0, 2, 20_000)
    joint = JointEmbedding(Embedding(y + rng.normal(size=len(y))), Embedding(y))
    posterior = bayes_rule(joint, Embedding(rng.normal(1, 1, 5000)), observed, n_components=30)
    mean = posterior.expect()[0]
    assert mean == pytest.approx((1 + observed) / 2, abs=0.06)
    assert posterior.expect(lambda y: (y - mean) ** 2)[0] == pytest.approx(0.5, abs=0.06)


def test_expectations_do_not_depend_on_where_a_units_zero_is():
    rng = np.random.default_rng(0)
    y, noise, points = rng.normal(0, 2, 800), rng.normal(size=800), rng.normal(1, 1, 300)

    def means(zero):
        both = (
            JointEmbedding(Embedding(y + noise + zero), Embedding(y + zero)),
            Embedding(points + zero),
        )
        results = sum_rule(*both), chain_rule(*both).x, bayes_rule(*both, 5 + zero)
        return np.concatenate([one.expect() for one in results]) - zero

    assert means(1013) == pytest.approx(means(0), abs=1e-4)
    assert means(1013) == pytest.approx([1, 1, 3], abs=0.25)


@pytest.mark.filterwarnings("error")
def test_a_difference_of_priors_gives_a_difference_of_means():
    y = np.random.default_rng(0).normal(size=300)
    change = Embedding([1, 0], [1, -1])
    found = sum_rule(JointEmbedding(Embedding(2 * y), Embedding(y)), change).expect()
    assert found == pytest.approx(2, abs=0.05)


def test_other_stations_and_times_are_compared_by_position():
    hours = pd.date_range("2020", periods=40, freq="h")
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), hours, list("abc"))
    array = xr.DataArray(table)
    for first, second in (array[:, :2], array[:, 1:]), (array.T[:, :9], array.T[:, 9:18]):
        assert mmd_squared(first, second) == pytest.approx(mmd_squared(first.values, second.values))
    assert mmd_squared(array, array[:, ::-1]) < 1e-12
    a, b = (Embedding(table[[name]], bandwidth=1) for name in "ab")
    assert a.distance(b) == pytest.approx(a.distance(Embedding(table.b, bandwidth=1)))
    posterior = bayes_rule(JointEmbedding(a, b), a, table.a[:1])
    assert np.allclose(
        posterior.weights, bayes_rule(JointEmbedding(a, b), a, table.a.iloc[0]).weights
    )


def test_the_linear_kernel_gives_ridge_regression():
    y = np.random.default_rng(0).normal(size=50)
    joint = JointEmbedding(Embedding(3 * y), Embedding(y, kernel="linear"))
    assert sum_rule(joint, Embedding([2])).expect() == pytest.approx(6 * y @ y / (y @ y + 0.1))


def test_what_the_pairs_do_not_cover_gives_a_warning_and_no_number():
    near = Embedding(np.linspace(0, 1, 50))
    with pytest.warns(UserWarning, match="cover the prior"):
        assert np.isnan(sum_rule(JointEmbedding(near, near), Embedding([50])).expect())
    with pytest.warns(UserWarning, match="cover the observation"):
        assert np.isnan(bayes_rule(JointEmbedding(near, near), near, 50).expect())


def test_columns_are_matched_by_name():
    rng = np.random.default_rng(0)
    y = pd.DataFrame(rng.normal(size=(200, 2)), columns=["a", "b"])
    x, points = y + rng.normal(size=y.shape), y[:30] / 2 + [1, 0]
    joint = JointEmbedding(Embedding(x), Embedding(y))
    plain, turned = (
        Embedding(points.to_numpy()),
        Embedding(points[["b", "a"]], kernel=joint.y.kernel),
    )
    assert np.allclose(sum_rule(joint, turned).weights, sum_rule(joint, plain).weights)
    assert np.allclose(chain_rule(joint, turned).y.points, chain_rule(joint, plain).y.points)
    posterior = bayes_rule(joint, turned, pd.Series({"b": 0, "a": 2}))
    assert np.allclose(posterior.weights, bayes_rule(joint, plain, [2, 0]).weights)
    assert np.allclose(posterior(y[["b", "a"]]), posterior(y.to_numpy()))
    assert turned.distance(Embedding(points, kernel=turned.kernel)) < 1e-6
    with pytest.raises(ValueError, match="The prior has the columns 'c', 'b'"):
        sum_rule(joint, Embedding(points.rename(columns={"a": "c"})))


def test_a_joint_keeps_the_weights_of_its_parts():
    weighted, equal = Embedding([0, 10], [0.9, 0.1]), Embedding([0, 20])
    for other in equal, Embedding([0, 20], [0.9, 0.1]):
        assert JointEmbedding(other, weighted).x.expect() == pytest.approx(2)
    with pytest.raises(ValueError, match="different weights"):
        JointEmbedding(weighted, Embedding([0, 20], [0.2, 0.8]))


def test_bad_input_is_refused():
    long, short = Embedding(np.arange(6000), bandwidth=1), Embedding([0, 1])
    joint = JointEmbedding(short, short)
    for call, message in [
        (lambda: sum_rule(JointEmbedding(long, long), short), "low-rank"),
        (lambda: chain_rule(JointEmbedding(long, long), long, n_components=5), "fewer points"),
        (lambda: sum_rule(joint, Embedding([[0, 1]])), "columns"),
        (lambda: sum_rule(joint, short, regularization=-1), "regularization"),
        (lambda: bayes_rule(joint, short, [0, 1]), "columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="JointEmbedding"):
        sum_rule(short, joint)
    with pytest.raises(TypeError, match="two embeddings"):
        JointEmbedding([0, 1], [0, 1])

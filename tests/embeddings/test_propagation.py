import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning

from zsr_dask.embeddings import BeliefPropagation

RING = [(0, 1), (1, 2), (2, 3), (3, 0)]


def symbols(rng, nodes):
    return np.where(
        rng.random((400, nodes)) < 0.5, *(rng.integers(3, size=(400, k)) for k in (1, nodes))
    )


def tables(X, edges):
    singles = [np.bincount(column) / len(X) for column in X.T]
    pairs = {(a, b): pd.crosstab(X[:, a], X[:, b], normalize=True).values for a, b in edges}
    return singles, {(a, b): p / np.outer(singles[a], singles[b]) for (a, b), p in pairs.items()}


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(2, 6))
def test_a_forest_gives_the_enumerated_marginals(seed, nodes):
    rng = np.random.default_rng(seed)
    X, order = symbols(rng, nodes), rng.permutation(nodes)
    edges = [(order[rng.integers(k)], order[k]) for k in range(1, nodes) if k != 4 or seed % 2]
    singles, ratios = tables(X, edges)
    states = np.indices([3] * nodes).reshape(nodes, -1)
    joint = np.prod([singles[a][states[a]] for a in range(nodes)], axis=0)
    joint *= np.prod([ratios[a, b][states[a], states[b]] for a, b in edges], axis=0)

    evidence = np.where(rng.random((6, nodes)) < 0.6, np.nan, X[:6])
    beliefs = BeliefPropagation(edges, "delta", regularization=1e-8).fit(X).infer(evidence)
    assert (beliefs.converged, beliefs.n_iter) == (True, 1)
    for row, node in np.argwhere(np.isnan(evidence)):
        agrees = ((evidence[row] == states.T) | np.isnan(evidence[row])).all(axis=1)
        marginal = np.bincount(states[node], joint * agrees) / joint[agrees].sum()
        assert np.allclose(beliefs.marginal(node).loc[row], marginal, 0, 1e-6)
        assert beliefs.mean[row, node] == pytest.approx(marginal @ [0, 1, 2], abs=1e-6)


@pytest.mark.parametrize("damping", [0, 0.6])
@pytest.mark.parametrize("reweight", [False, True])
def test_loops_reach_the_fixed_point_of_the_textbook_updates(damping, reweight):
    X, edges = symbols(np.random.default_rng(0), 5), [*RING, (0, 4)]
    singles, ratios = tables(X, edges)
    singles[0] = singles[0] * ratios.pop((0, 4))[:, 2]
    ratios |= {(b, a): ratio.T for (a, b), ratio in ratios.items()}
    power, sent = 0.75 if reweight else 1, dict.fromkeys(ratios, np.ones(3))

    def belief(node):
        product = singles[node] * np.prod([m**power for (_, b), m in sent.items() if b == node], 0)
        return product / product.sum()

    for _ in range(100):
        sent = {(a, b): belief(a) / sent[b, a] @ ratio for (a, b), ratio in ratios.items()}
        sent = {edge: message / message.sum() for edge, message in sent.items()}
    model = BeliefPropagation(edges, "delta", 1, 1e-8, reweight=reweight, damping=damping, tol=1e-9)
    beliefs = model.fit(X).infer([[np.nan] * 4 + [2]])
    assert beliefs.converged
    assert beliefs.changes[-1] <= 1e-9 < beliefs.changes[-2]
    for node in range(4):
        assert np.allclose(beliefs.marginal(node), belief(node), 0, 1e-6)
    with pytest.warns(ConvergenceWarning, match="after 2 sweeps"):
        assert not model.set_params(max_iter=2).infer([[np.nan] * 4 + [2]]).converged


@pytest.mark.parametrize(("edges", "most"), [(RING[:3], 1.05), ([*RING, (0, 2), (1, 3)], 1.15)])
def test_gaussian_gaps_are_filled_nearly_as_well_as_can_be(edges, most):
    rng = np.random.default_rng(0)
    covariance = 0.9 ** np.abs(np.subtract.outer(range(4), range(4)))
    X, new = np.split(rng.multivariate_normal(np.zeros(4), covariance, 3500), [3000])
    X[rng.random(X.shape) < 0.2] = np.nan
    best = new[:, ::3] @ np.linalg.solve(covariance[::3, ::3], covariance[::3, 1:3])
    filled = BeliefPropagation(edges).fit(X).infer(new * [1, np.nan, np.nan, 1]).mean
    assert np.array_equal(filled[:, ::3], new[:, ::3])
    assert np.linalg.norm(filled - new) < most * np.linalg.norm(best - new[:, 1:3])


@pytest.mark.parametrize("slope", [1, -3])
def test_a_monitor_that_ran_in_one_season_biases_no_belief(slope):
    rng = np.random.default_rng(0)
    a, errors = rng.normal(size=4000), 0.2 * rng.normal(size=(2, 4000))
    X = np.column_stack([a, np.where(a < 0, slope * (a + errors[0]), np.nan), a + errors.sum(0)])
    with pytest.warns(UserWarning, match="records of '1' miss conditions"):
        model = BeliefPropagation([(0, 1), (1, 2)]).fit(X)
    levels, gaps = np.array([-2, -1, -0.5, 1]), np.full(4, np.nan)
    beside = model.infer(np.column_stack([gaps, slope * levels, gaps])).mean[:, 0]
    assert beside == pytest.approx(levels / 1.04, abs=0.15)
    through = model.infer(np.column_stack([gaps, gaps, levels])).mean[:, 0]
    assert through == pytest.approx(levels / 1.08, abs=0.15)
    record_low = model.infer([[np.nan, slope * -9, np.nan]]).mean[0, 0]
    assert record_low < -2


@pytest.mark.filterwarnings("error")
def test_gaps_at_random_raise_no_warning():
    X = np.random.default_rng(0).normal(size=(300, 4))
    assert BeliefPropagation(RING).fit(np.where(X[::-1] > 0, X, np.nan)).nodes_ == [0, 1, 2, 3]


def test_a_data_array_is_matched_by_name():
    frame = pd.DataFrame({"a": [0, 0, 1, 1], "b": [5, 5, 7, 7]})
    model = BeliefPropagation([("a", "b")], "delta", regularization=1e-8).fit(xr.DataArray(frame))
    filled = model.infer(xr.DataArray(pd.DataFrame({"b": [np.nan], "a": 1}))).mean
    assert filled.loc[0, "b"] == pytest.approx(7)


def test_frames_are_matched_by_name():
    frame = pd.DataFrame({"a": [0, 0, 1, 1], "b": [5, 5, 7, 7], "alone": [1, 2, 3, None]})
    model = BeliefPropagation([("a", "b"), ("b", "a")], "delta", regularization=1e-8).fit(frame)
    beliefs = model.infer(pd.DataFrame({"alone": pd.NA, "b": np.nan, "a": 1}, ["noon"]))
    assert beliefs.mean.loc["noon"].to_dict() == pytest.approx({"alone": 2, "b": 7, "a": 1})
    assert beliefs.marginal("b").loc["noon", 7] == pytest.approx(1)


def test_bad_input_is_refused():
    X, edge = np.array([[0, 1.0], [1, 0], [2, 1]]), [(0, 1)]
    model = BeliefPropagation(edge, "delta").fit(X)
    for call, message in [
        (lambda: BeliefPropagation([(0, 2)]).fit(X), "no node '2'"),
        (lambda: BeliefPropagation([(0, 0)]).fit(X), "two different"),
        (lambda: BeliefPropagation([]).fit(X), "no edges"),
        (lambda: BeliefPropagation(edge, damping=1).fit(X), "below 1"),
        (lambda: BeliefPropagation(edge).fit(X * [1, np.nan]), "no value of '1'"),
        (lambda: BeliefPropagation(edge).fit([[0, np.nan], [np.nan, 0]]), "No row has both"),
        (lambda: BeliefPropagation(edge, "delta", n_components=2).fit(X), "raise n_components"),
        (lambda: model.infer([[0.5, np.nan]]), "never saw"),
        (lambda: model.infer(pd.DataFrame({"a": [0], 1: [0]})), "columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

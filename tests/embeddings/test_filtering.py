import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.systems import LINEAR, NON_LINEAR, rmse_ratio, simulate
from zsr_dask.embeddings import KernelFilter


@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([None, 10]), st.sampled_from([None, 1]))
def test_the_delta_kernel_gives_the_forward_algorithm(seed, n_components, start):
    rng = np.random.default_rng(seed)
    x = np.cumsum(rng.choice(3, 300, p=[0.7, 0.2, 0.1])) % 3.0
    o = (x + rng.choice(4, 300, p=[0.5, 0.3, 0.1, 0.1])) % 4
    seen = np.where(rng.random(40) < 0.2, np.nan, o[:40])
    x[rng.random(300) < 0.05], o[rng.random(300) < 0.05] = np.nan, np.nan
    moves = pd.crosstab(x[:-1], x[1:], normalize="index").to_numpy()
    emissions = pd.crosstab(x, o, normalize="index")
    belief = pd.Series(x).value_counts(True).sort_index().values if start is None else moves[start]
    expected = []
    for symbol in seen:
        belief = belief if np.isnan(symbol) else belief * emissions[symbol].values
        expected.append(belief / belief.sum())
        belief = expected[-1] @ moves
    model = KernelFilter("delta", None, 1e-8, n_components).fit(x, o)
    assert np.allclose(
        model.predict(seen, lambda x: x[:, None] == [0, 1, 2], start), expected, 0, 1e-6
    )


@pytest.mark.parametrize("name", list(LINEAR)[:3])
def test_it_is_near_the_kalman_filter_on_linear_systems(name):
    assert rmse_ratio(name, 1500, 500) < 1.15


@pytest.mark.parametrize("name", NON_LINEAR)
def test_it_beats_a_fitted_linear_filter_on_non_linear_systems(name):
    assert rmse_ratio(name, 1500, 500) < 1


def test_long_gaps_and_wild_readings_leave_it_sound():
    x, o = simulate("one state, noisy sensor", 500, 0)
    model = KernelFilter().fit(1e6 + 1e3 * x, 1e-9 * o)
    seen = 1e-9 * np.array([2, 1e6, 2, *[np.nan] * 500])
    means = model.predict(seen)
    assert np.allclose(means, model.predict(np.where(seen > 1e-6, np.nan, seen)))
    assert means[2, 0] > 1e6 + 500
    assert means[-1, 0] == pytest.approx(1e6 + 1e3 * x.mean(), abs=50)
    chances = model.predict(1e-9 * o[:100], lambda x: x[:, 0] > 1e6)
    assert 0 <= chances.min() < 0.05
    assert 0.95 < chances.max() <= 1


def test_bad_input_is_refused():
    x = np.arange(10.0)
    for call, message in [
        (lambda: KernelFilter().fit(x, x[1:]), "paired"),
        (lambda: KernelFilter().fit(np.where(x % 2, x, np.nan), x), "0 states with a next"),
        (lambda: KernelFilter().fit(x, np.append(x[1:], np.inf)), "infinity"),
        (lambda: KernelFilter(n_components=None).fit(range(6000), range(6000)), "low-rank"),
        (lambda: KernelFilter().fit(x, x).predict([[1, 2]]), "columns"),
        (lambda: KernelFilter("linear").fit(x, x), "a mean alone"),
        (lambda: KernelFilter().predict(x), "not fitted"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

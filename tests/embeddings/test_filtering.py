import numpy as np
import pandas as pd
import pytest
import xarray as xr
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
    with pytest.warns(UserWarning, match="1 of 3 observations are unlike any"):
        means = model.predict(seen)
    assert np.allclose(means, model.predict(np.where(seen > 1e-6, np.nan, seen)))
    assert means[2, 0] > 1e6 + 500
    assert means[-1, 0] == pytest.approx(1e6 + 1e3 * x.mean(), abs=50)
    chances = model.predict(1e-9 * o[:100], lambda x: x[:, 0] > 1e6)
    assert 0 <= chances.min() < 0.05
    assert 0.95 < chances.max() <= 1


@pytest.fixture
def run():
    """States and observations of two columns each, over hours."""
    rng, hours = np.random.default_rng(0), pd.date_range("2020", periods=200, freq="h")
    states = pd.DataFrame(rng.normal(size=(200, 2)), hours, ["u", "v"])
    return states, (states + rng.normal(size=(200, 2))).set_axis([28079004, 28079008], axis=1)


@pytest.mark.parametrize("form", [pd.DataFrame, xr.DataArray])
def test_columns_are_matched_by_name(run, form):
    states, seen = run
    model = KernelFilter(n_components=20).fit(form(states), form(seen))
    found = model.predict(form(seen.iloc[:9, ::-1]), start=pd.Series({"v": -1, "u": 2}))
    assert np.array_equal(found, model.predict(seen[:9].to_numpy(), start=[2, -1]))
    with pytest.raises(ValueError, match="has the columns 'u', 'v'"):
        model.predict(form(states))


def test_times_must_agree_and_go_forward_in_equal_steps(run):
    (states, seen), model = run, KernelFilter(n_components=20)
    for call, message in [
        (lambda: model.fit(states, seen.shift(freq="8h")), "different times"),
        (lambda: model.fit(states, seen[::-1]), "different times"),
        (lambda: model.fit(states[::-1], seen[::-1]), "equal steps"),
        (lambda: model.fit(states, seen).predict(seen.to_period()[::-1]), "equal steps"),
        (lambda: model.fit(states, seen).predict(seen.resample("D").mean()), "1 days .* apart"),
        (lambda: model.fit(states, seen).predict(seen.iloc[[0, 1, 3]]), "01:00:00 is followed by"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("step", ["MS", "D"])
def test_months_clock_changes_and_joined_runs_are_equal_steps(run, step):
    times = pd.date_range("2000", periods=300, freq=step, tz="Europe/Madrid").delete(range(9, 109))
    states, seen = (one.set_axis(times) for one in run)
    states.iloc[9] = np.nan
    labelled = KernelFilter(n_components=20).fit(states, seen.tz_convert("UTC"))
    plain = KernelFilter(n_components=20).fit(states.to_numpy(), seen.to_numpy())
    assert np.allclose(labelled.predict(seen[9:]), plain.predict(seen[9:].to_numpy()))


def test_business_days_are_equal_steps(run):
    states, seen = (one.set_axis(pd.bdate_range("2020", periods=200)) for one in run)
    model = KernelFilter(n_components=20).fit(states, seen)
    assert np.allclose(model.predict(seen[:9]), model.predict(seen[:9].to_numpy()))


def test_an_observation_that_lacks_a_column_still_counts(run):
    (states, seen), model = run, KernelFilter(n_components=20)
    expected = model.fit(states, seen.iloc[:, :1]).predict(seen.iloc[:30, :1])
    np.testing.assert_allclose(model.fit(*run).predict(seen[:30] * [1, np.nan]), expected)


def test_a_code_for_a_gap_is_a_gap():
    x, o = simulate("one state, noisy sensor", 300, 0)
    x[::31], o[::17] = np.nan, np.nan
    expected = KernelFilter(n_components=20).fit(x, o).predict(o[:40])
    x, o = (np.nan_to_num(one, nan=-999) for one in (x, o))
    with pytest.warns(UserWarning, match="-999"):
        np.testing.assert_allclose(
            KernelFilter(n_components=20).fit(x, o).predict(o[:40]), expected
        )


def test_an_episode_worse_than_any_in_training_is_followed_to_the_top():
    x, o = simulate("one state, sharp sensor", 500, 0)
    seen = np.array([o.min(), o.min(), *[5 * o.max()] * 3])
    with pytest.warns(UserWarning, match="3 of 5 observations lie far outside"):
        means = KernelFilter().fit(x, o).predict(seen)
    assert (means[2:] > np.quantile(x, 0.97)).all()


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

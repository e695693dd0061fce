import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from zsr_dask.data.plausible import Extremes, find_codes, is_customary

RNG = np.random.default_rng(0)
COLUMNS = {
    "NO2": RNG.gamma(2, 20, 2000).round(1) - 3,
    "CO": RNG.lognormal(6.5, 0.8, 2000).round(-2) + 100,
    "cold": RNG.normal(-25, 10, 2000).round(1),
    "rain": np.where(RNG.random(2000) < 0.9, 0, RNG.lognormal(0, 1.2, 2000)).round(1),
    "few": np.array([5, 300, 20.0]),
    "none": np.array([np.nan]),
}


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("code", [-99, np.float32(-99.9), -200, -999, -9999, 99999, 9.96921e36])
@pytest.mark.parametrize("count", [1, 5000])
def test_a_far_code_is_found_however_frequent(name, code, count):
    assert find_codes(np.append(COLUMNS[name], [code] * count)) == [float(code)]


@pytest.mark.parametrize(
    "values",
    [
        [1000.2, 999.6, 999, 999.9],
        [999, 999],
        [*RNG.lognormal(4, 0.8, 2000).clip(max=700).round(), 999],
        [*RNG.normal(0, 80, 2000).round(), -99, -200],
        [-200, -130, -60, 20, 300],
        [-420, -200, -30, 800],
        [-99, -101, -95, -99.9],
        [0, 0, 0.2, 14, 99],
        np.arange(10_000),
    ],
)
def test_a_value_among_or_near_the_others_is_a_reading(values):
    assert find_codes(values) == []


def test_several_codes_a_stray_value_and_a_known_reading():
    values = [*COLUMNS["NO2"], *[-999] * 100, -9999, -749.25, 9999]
    assert find_codes(values) == [-9999, -999, 9999]
    assert find_codes([1, 2, -999, -9999, 9999], readings=[9999]) == [-9999, -999]


@given(st.lists(st.sampled_from([-999, -200, -99, 999]) | st.integers(-300, 1100)), st.integers(0))
def test_the_parts_add_up_to_the_whole(values, cut):
    cut %= len(values) + 1
    assert (Extremes.of(values[:cut]) + Extremes.of(values[cut:])).codes() == find_codes(values)


@pytest.mark.parametrize("decimals", [0, 1, 8])
def test_the_extremes_of_many_values_are_their_tails_and_their_codes(decimals):
    values = np.random.default_rng(0).normal(900, 200, 20_000).round(decimals)
    values[:7] = 999, 999, -9999, 1e20, np.nan, np.inf, 9999
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    others = distinct[~is_customary(distinct)]
    wanted = is_customary(distinct) | (distinct <= others[9]) | (distinct >= others[-10])
    found = Extremes.of(values)
    np.testing.assert_array_equal([found.values, found.counts], [distinct[wanted], counts[wanted]])

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.oracles import daily_values
from zsr_dask.data.periods import Periods

# Clocks that change at 02:00, at midnight in both directions, and a zone off the whole hour.
CHANGES = [
    ("Europe/Madrid", "2021-03-25"),
    ("Europe/Madrid", "2021-10-28"),
    ("America/Sao_Paulo", "2017-10-12"),
    ("America/Sao_Paulo", "2018-02-15"),
    ("Asia/Kolkata", "2021-01-01"),
]
STANDARD = {"Europe/Madrid": "+01:00", "America/Sao_Paulo": "-03:00", "Asia/Kolkata": "+05:30"}


@settings(max_examples=25)
@given(st.sampled_from(CHANGES), st.sampled_from([0, 0.1, 0.25]), st.integers(0, 1000))
def test_days_match_pandas_with_gaps_in_the_values_and_the_axis(change, gaps, seed):
    (zone, start), rng = change, np.random.default_rng(seed)
    series = pd.Series(rng.gamma(2, 20, 170), pd.date_range(start, periods=170, freq="h"))
    series = series.mask(rng.random(170) < gaps / 2).sample(frac=1 - gaps / 2, random_state=seed)
    for period in "day", "max8h":
        days = Periods(period, series.index, zone, step=pd.Timedelta("1h"))
        dates = pd.DatetimeIndex(days.dates).date
        expected = daily_values(series, STANDARD[zone], period).reindex(dates)
        np.testing.assert_allclose(days.values(series.to_numpy()[None])[0], expected)


@pytest.mark.parametrize("period", ["day", "max8h"])
def test_a_mean_at_the_limit_is_not_above_it(period):
    time = pd.date_range("2021-01-01", periods=72, freq="h")
    readings = np.r_[np.full(24, 1e6 / 3), np.full(48, 120.0)]
    assert Periods(period, time, None).values(readings[None])[0, -1] == 120

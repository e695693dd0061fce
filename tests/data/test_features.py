import numpy as np
import pandas as pd
import pytest

import zsr_dask as zsr


@pytest.mark.parametrize(
    "direction", [[0, 90, 225, np.nan, np.nan], ["n", "E", " SW", "calm", None]]
)
def test_wind_components_point_where_it_blows(direction):
    columns = {"speed": np.array([2, 2, 2, 0, 2.0]), "from": np.array(direction)}
    _, u, v = zsr.Wind("speed", "from").derive(columns, pd.RangeIndex(5))
    np.testing.assert_allclose(u, [0, -2, 2**0.5, 0, np.nan], atol=1e-6)
    np.testing.assert_allclose(v, [-2, 0, 2**0.5, 0, np.nan], atol=1e-6)


@pytest.mark.parametrize("zone", ["Europe/Madrid", "Asia/Kolkata", "America/Denver"])
def test_calendar_follows_the_local_clock_through_its_changes(zone):
    time = pd.date_range("1969-12-01", "2021-12-31", freq="173h", tz="UTC")
    local = time.tz_convert(zone)
    hour = 2 * np.pi * (local.hour + local.minute / 60) / 24
    day = 2 * np.pi * local.day_of_year / 365.25
    expected = [np.sin(hour), np.cos(hour), np.sin(day), np.cos(day), local.day_of_week >= 5]
    np.testing.assert_allclose(zsr.Calendar().derive({}, local), expected, atol=1e-12)
    np.testing.assert_allclose(zsr.Calendar(zone).derive({}, time), expected, atol=1e-12)


def test_an_unsigned_speed_keeps_its_components_signs():
    columns = {"speed": np.array([3], "u1"), "from": np.array([90], "u2")}
    assert zsr.Wind("speed", "from").derive(columns, pd.RangeIndex(1))[1] == -3


@pytest.mark.parametrize("seed", range(3))
def test_running_means_match_pandas_across_gaps_and_in_any_order(seed):
    rng = np.random.default_rng(seed)
    time = pd.date_range("2021", periods=300, freq="h")[rng.random(300) < 0.8]
    values = np.where(rng.random((2, len(time))) < 0.2, np.nan, rng.normal(size=(2, len(time))))
    values[:, 0], order = 1, rng.permutation(len(time))
    found = zsr.RunningMeans("x", [5]).derive({"x": values[:, order]}, time[order])[0]
    expected = pd.DataFrame(values.T).ewm(halflife="5h", times=time).mean()
    np.testing.assert_allclose(found, expected.to_numpy().T[:, order])

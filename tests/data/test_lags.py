import json
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import zsr_dask as zsr
from zsr_dask._archive import read_archive, write_archive


@given(st.integers(0, 99), st.integers(1, 5), st.integers(1, 9), st.sampled_from(["h", "30min"]))
def test_lags_and_means_match_pandas_across_holes_and_gaps(seed, lag, window, step):
    rng = np.random.default_rng(seed)
    time = pd.date_range("2021-03-27", periods=80, freq=step, tz="UTC").tz_convert("Europe/Madrid")
    time = time[rng.random(80) > 0.1]
    series = pd.Series(
        np.where(rng.random(len(time)) < 0.2, np.nan, rng.normal(size=len(time))), time
    )
    mixed = series.sample(frac=1, random_state=0)
    found = zsr.Lags("a", [lag], [f"{window}h"]).derive({"a": mixed.to_numpy()[None]}, mixed.index)
    least = -(-window * (1 if step == "h" else 2) // 2)
    expected = series.shift(freq=f"{lag}h"), series.rolling(f"{window}h", min_periods=least).mean()
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours[0], theirs.reindex(mixed.index), atol=1e-12)


def test_a_model_derives_its_lags_from_raw_columns(small_network, tmp_path):
    data = small_network.assign(y=3 * small_network.rain.shift(time=2))
    lags = zsr.Lags(["rain", zsr.Wind("wind_speed", "wind_direction")], lags=2, windows=[])
    zsr.DSIL(1e3, loss="squared").fit(zsr.Problem(data, "y", [lags])).save(tmp_path / "m.zsr")
    found = zsr.load_model(tmp_path / "m.zsr").predict(small_network.chunk(time=100))
    np.testing.assert_allclose(found, data.y, atol=1e-5)


@pytest.mark.parametrize("lags", [[0], [-1], ["soon"], [True]])
def test_a_lag_looks_back(lags):
    with pytest.raises(ValueError, match="hours above 0"):
        zsr.Lags("a", lags)


def test_the_output_cannot_be_lagged(small_network):
    with pytest.raises(ValueError, match="cannot be a feature"):
        zsr.Problem(small_network, "NO2", [zsr.Lags("NO2")])


def test_the_defaults_apply_only_when_nothing_is_asked_for():
    assert zsr.Lags("a").names == ("a_lag_1", "a_mean_24")
    assert zsr.Lags("a", lags=[2]).names == ("a_lag_2",)
    assert zsr.Lags("a", windows=["7D"]).names == ("a_mean_168",)


def mean_of_two(lags, values):
    time = pd.date_range("2021", periods=len(values), freq="h")
    return lags.derive({lags.sources[0]: np.array([values])}, time)[0][0].tolist()


def test_a_direction_is_averaged_round_the_circle():
    assert mean_of_two(zsr.Lags("wd", windows=2), [350, 30, 990]) == [350, 10, 30]
    assert mean_of_two(zsr.Lags("wd", windows=2), ["NW", "NE"]) == [315, 0]


def test_saved_lags_remember_their_directions(tmp_path):
    data = xr.Dataset({"a": ("time", [0], {"standard_name": "wind_from_direction"})})
    write_archive(tmp_path / "new", "model", zsr.Lags("a", windows=2).for_data(data))
    loaded = read_archive(tmp_path / "new", "model").for_data(data.drop_attrs())
    assert mean_of_two(loaded, [350, 30]) == [350, 10]


def test_lags_saved_before_directions_give_what_they_gave(tmp_path):
    lags = {"class": "Lags", "map": {"variables": ["wd"], "lags": [], "windows": [2]}}
    with ZipFile(tmp_path / "old", "w") as archive:
        archive.writestr("index.json", json.dumps({"kind": "model", "format": 1, "content": lags}))
    loaded = read_archive(tmp_path / "old", "model").for_data(xr.Dataset({"wd": ("time", [0])}))
    assert mean_of_two(loaded, [350, 30]) == [350, 190]

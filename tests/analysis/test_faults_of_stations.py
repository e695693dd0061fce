import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter
from typer.testing import CliRunner

import zsr_dask as zsr
from benchmarks.faults import planted
from zsr_dask.cli import app


def network(m=6, days=365, seed=0):
    """Daily readings with shared weather and seasons, and 6% of noise. There are no positions."""
    rng = np.random.default_rng(seed)
    shared, *own = lfilter([1], [1, -0.5], rng.normal(size=(m + 1, days)))
    logs = 0.3 * shared + 0.3 * np.cos(np.arange(days) / 58.1) + 0.05 * np.array(own)
    no2 = rng.uniform(10, 50, (m, 1)) * np.exp(logs)
    no2[rng.random(no2.shape) < 0.03] = np.nan
    time = pd.date_range("2021", periods=days)
    return xr.Dataset(
        {"NO2": (("target", "time"), no2)}, {"target": [*"abcdefghij"[:m]], "time": time}
    )


def check(data, **options):
    return zsr.check_stations(zsr.Problem(data, "NO2"), **options)


def faults(found):
    return found.fault[found.suspect].to_dict()


def days_off(found, day):
    return abs((found - pd.Timestamp("2021")).days - day)


@settings(max_examples=8)
@given(
    st.integers(3, 8), st.integers(40, 320), st.sampled_from([0.1, 0.7, 1.4, 5]), st.integers(0, 99)
)
def test_a_step_is_found_with_its_date_and_size(m, day, gain, seed):
    data = network(m, seed=seed)
    data.NO2[1, day:] *= gain
    found = check(data)
    assert faults(found) == {"b": "step"}
    assert days_off(found.since["b"], day) <= 3
    assert pd.isna(found.until["b"])
    assert 1 + found.change["b"] == pytest.approx(gain, rel=0.15, abs=0.06)


def test_several_faults_at_once_are_told_apart():
    data = network(9, 730)
    data.NO2[0, 400:] *= 0.7
    data.NO2[1, 400:] *= 0.7
    data.NO2[2, 300:] *= np.linspace(1, 1.5, 430)
    data.NO2[3, 100:250] *= 1.4
    found = check(data)
    assert faults(found) == {"a": "step", "b": "step", "c": "drift", "d": "step"}
    np.testing.assert_allclose(found.change[:4], [-0.3, -0.3, 0.5, 0.4], atol=0.08)
    assert days_off(found.since["c"], 300) < 45
    assert days_off(found.until["d"], 250) <= 3
    assert found.loc["e":, ["since", "change"]].isna().all(axis=None)
    assert faults(check(data, min_change=0.7)) == {}
    reordered = check(data.isel(target=[4, 2, 8, 0, 1, 7, 3, 6, 5], time=slice(None, None, -1)))
    pd.testing.assert_frame_equal(reordered.sort_index(), found)


@pytest.mark.parametrize("days", [200, 365, 1100])
def test_seasons_and_what_the_whole_network_does_are_no_faults(days):
    angle, named = 2 * np.pi * np.arange(days) / 365.25, []
    for seed in range(4):
        data = network(6, days, seed)
        data.NO2[0] *= 1 + 0.4 * np.sin(angle)
        data.NO2[1] *= 1 + 0.3 * np.cos(angle)
        if days > 730:
            data.NO2[2] *= np.where(np.cos(angle) > 0.5, 1.5, 1)  # A heating season.
        data.NO2[:, days // 2 :] *= 0.6
        data.NO2[3, : days // 3] = np.nan
        named += faults(check(data))
    # Under a year, two peers' seasons can pass for a small step at a third station: 1 of these 24.
    assert len(named) <= (days < 365)
    assert not {"a", "b"} & {*named}


def test_a_sound_twin_is_not_blamed():
    data = network(5)
    data.NO2[0] = data.NO2[1] * np.random.default_rng(0).normal(1, 0.005, 365)
    data.NO2[1, 180:] *= 0.7
    assert faults(check(data)) == {"b": "step"}


def test_stuck_values_are_found_to_the_hour(small_network):
    data = small_network.copy(deep=True)
    data.NO2[0, 500:600], data.NO2[1, -300:], data.NO2[2] = 31.0, 0.0, 12.0
    found = zsr.check_stations(zsr.Problem(data, ["NO2", "rain"], ["wind_speed"]))
    # Weeks without rain are long runs too.
    assert not found.stuck["rain"].any()
    found = found.loc["NO2"]
    assert found.fault.tolist() == ["stuck"] * 3 + ["none"] * 6
    assert found.stuck[:3].tolist() == [100, 300, data.sizes["time"]]
    assert found.since[:3].tolist() == list(data.time.values[[500, -300, 0]])
    assert (found.until.iloc[0], found.change.iloc[1]) == (data.time.values[599], -1)


def test_an_output_of_either_sign_changes_by_an_offset():
    data = network()
    data["NO2"] = 10 * np.log(data.NO2 / data.NO2.mean("time"))
    data.NO2[4, 200:] += 2
    found = check(data)
    assert faults(found) == {"e": "step"}
    assert found.change["e"] * data.NO2.std() == pytest.approx(2, rel=0.2)


@pytest.mark.parametrize("flicker", [[0, 0.1], [0, 0.1, 0, -0.1]])
@pytest.mark.parametrize("digits", [1, 8])
def test_a_monitor_that_moves_only_in_its_last_digit_is_stuck(small_network, flicker, digits):
    data = small_network[["NO2"]].round(digits).copy(deep=True)
    data.NO2[2, 100:200] = 33 + np.resize(flicker, 100)
    found = check(data)
    assert found.fault.tolist() == ["none"] * 2 + ["stuck"] + ["none"] * 6
    assert found.stuck.iloc[2] == pytest.approx(100, abs=2)


@pytest.mark.parametrize(
    ("name", "units", "gain", "zero"),
    [
        ("T", "K", 1, 273.15),
        ("T", "degF", 1.8, 32),
        ("y", "hPa", 1, [[1000], [900]] * 3),
        ("y", "", 1, 500),
    ],
)
def test_a_shift_is_the_same_fault_in_any_units(name, units, gain, zero):
    celsius = 10 * np.log(network(days=200).NO2 / 25)
    celsius[1, 100:] += 3
    expected = zsr.check_stations(
        zsr.Problem(celsius.to_dataset(name="temperature"), "temperature")
    )
    other = (gain * celsius + np.array(zero)).assign_attrs(units=units).to_dataset(name=name)
    assert faults(expected) == {"b": "step"}
    pd.testing.assert_frame_equal(zsr.check_stations(zsr.Problem(other, name)), expected, atol=1e-4)


def test_a_direction_is_refused():
    with pytest.raises(ValueError, match="is a direction"):
        zsr.check_stations(zsr.Problem(network().rename(NO2="wind_dir"), "wind_dir"))


def test_monthly_means_and_a_station_that_reports_less_often(small_network):
    monthly = network(days=1461).resample(time="MS").mean().transpose("target", "time")
    monthly.NO2[2, 30:] *= 0.7
    assert check(monthly).since.dropna().to_dict() == {"c": pd.Timestamp("2023-07")}
    data = small_network.copy(deep=True)
    data.NO2[0] *= np.where(np.arange(2016) % 3, np.nan, np.where(np.arange(2016) < 999, 1, 0.6))
    assert faults(check(data)) == {"synthetic-000": "step"}


def test_a_station_with_too_few_days_is_not_called_sound():
    data = network()
    data.NO2[0], data.NO2[1, 10:] = np.nan, np.nan
    with pytest.warns(UserWarning, match="'a', 'b' shares too few days"):
        assert check(data).fault.tolist() == ["unchecked"] * 2 + ["none"] * 4
    with pytest.warns(UserWarning, match="too few days"):
        assert (check(network(days=1)).fault == "unchecked").all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: check(data.isel(target=[0, 1])), "takes 3 stations"),
        (lambda data: check(data.drop_vars("time")), "needs dates"),
        (lambda data: check(data.fillna(-999)), "code for a gap"),
        (lambda data: check(data, min_change=-1), "min_change"),
        (lambda data: zsr.check_stations(zsr.Problem(data)), "no output"),
        (zsr.check_stations, "Expected a Problem"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(network())


def test_the_command_reads_a_store_on_a_cluster(client, tmp_path):
    data = network().assign_coords(target=["=1+1", *"bcdef"])
    data.NO2[0, 181:] *= 0.7
    zsr.write_store(data, store := tmp_path / "network.zarr")
    options = ["--table", str(tmp_path / "faults.csv"), "--scheduler", client.scheduler.address]
    run = CliRunner().invoke(app, ["check-stations", str(store), "NO2", *options])
    assert "NO2: 1 of 6 stations checked are suspect" in run.output
    assert "2021-07-01" in run.output
    written = pd.read_csv(tmp_path / "faults.csv")
    assert not written.target[0].startswith("=")
    np.testing.assert_allclose(written.change, check(data).change, rtol=1e-4)


@pytest.mark.system
def test_a_gain_of_seven_tenths_is_found_in_taiwan(real_data):
    found = planted(xr.load_dataset(real_data / "networks" / "taiwan.nc").NO2, "gain of 0.7")
    assert found["named"] >= 90
    assert found["others named"] <= 10

"""`compliance`, against counts and means from plain pandas."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import zsr_dask as zsr
from tests.oracles import daily_values
from zsr_dask.cli import app

DAYS = pd.date_range("2023", periods=365)


def series(values, name="PM10", time=DAYS, **attrs):
    values = np.atleast_2d(values).astype(float)
    return xr.DataArray(
        values, {"time": time}, ("target", "time"), name, {"units": "ug/m3"} | attrs
    )


def verdicts(readings, standard, period, limits="EU"):
    table = zsr.compliance(readings, limits)
    return table.verdict[(table.standard == standard) & (table.period == period)].tolist()


def assert_as_pandas(readings, offset="0h"):
    """Each row's count and mean, and its verdict wherever the station has 85% of the year."""
    table, frame = zsr.compliance(readings), readings.astype(float).to_pandas().T
    frame.index += pd.Timedelta(offset)
    hourly = frame.index[1] - frame.index[0] < pd.Timedelta("1D")
    days = frame.resample("D").mean().where(frame.resample("D").count() >= (18 if hourly else 1))
    for (year, period, threshold, allowed), rows in table.groupby(
        ["year", "period", "threshold", "allowed"]
    ):
        values = (days if period == "day" else frame).loc[str(year), rows.target]
        mean = frame.loc[str(year), rows.target].mean()
        count = (values.round(5) > threshold).sum().where(values.count() > 0)
        np.testing.assert_allclose(rows["mean"], mean)
        if period != "year":
            np.testing.assert_array_equal(rows["count"], count)
        due = pd.Timestamp(year, 12, 31).day_of_year * (24 if hourly and period != "day" else 1)
        enough = (values.count() >= 0.85 * due).to_numpy()
        above = (mean > threshold if period == "year" else count > allowed).to_numpy()
        assert rows.verdict[enough].tolist() == np.where(above, "exceeded", "met")[enough].tolist()
    return table


@settings(max_examples=3)
@given(st.integers(0, 99))
def test_it_equals_pandas(seed):
    rng, time = np.random.default_rng(seed), pd.date_range("2023", "2025", freq="h")[:-1]
    values = rng.gamma(1.5, rng.uniform(8, 30, (4, 1)), (4, len(time)))
    values[rng.random(values.shape) < rng.uniform(0, 0.2, (4, 1))] = np.nan
    table = assert_as_pandas(series(values, "NO2", time, timezone="Europe/Madrid"), "1h")
    assert len(table) == 4 * 2 * 5


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("cities/london/readings.nc", "NO2"),
        ("cities/london/readings.nc", "PM10"),
        ("networks/germany.nc", "PM10"),
    ],
)
def test_it_equals_pandas_on_real_networks(real_data, file, name):
    data = xr.load_dataset(real_data / file).transpose("target", "time")
    assert_as_pandas(data[name].assign_attrs(data.attrs))


def test_gaps_leave_a_verdict_open_only_if_they_could_change_it():
    values = np.full((5, 365), 10.0)
    values[0, :35] = values[1, :36] = values[2, :36] = 51
    values[2:4, 100:] = values[4] = np.nan
    expected = ["met", "exceeded", "exceeded", "unknown", "unknown"]
    assert verdicts(series(values), "EU until 2030", "day") == expected
    half = series(np.where(DAYS.month < 7, [[70], [90]], np.nan))
    assert verdicts(half, "EU until 2030", "year") == ["unknown", "exceeded"]
    assert (
        verdicts(half, "own", "day", {"period": "day", "threshold": 80, "allowed": 200})[0] == "met"
    )


def test_a_value_at_a_limit_meets_it():
    assert verdicts(series(np.full(365, 3.4), "C6H6").astype("f4"), "EU from 2030", "year") == [
        "met"
    ]


def test_a_samplers_count_stands_for_the_whole_year():
    values = np.full((2, 365), np.nan)
    values[:, ::3] = 10
    values[0, :33:3] = values[1, :36:3] = 60
    for readings in series(values), series(values).dropna("time"):
        assert verdicts(readings, "EU until 2030", "day") == ["met", "exceeded"]
        assert verdicts(readings, "EU until 2030", "year") == ["met", "met"]


def test_daily_means_say_nothing_of_hours_and_other_units_are_converted():
    table = zsr.compliance(series(np.full(365, 15), "NO2", units="ppb"))
    assert table.verdict.tolist() == ["met", "unknown", "exceeded", "met", "unknown"]
    assert (table["mean"][0], table.attrs["units"]) == (pytest.approx(28.7, abs=0.05), "µg/m³")


def test_ozones_target_is_a_mean_of_three_years():
    time = pd.date_range("2021", "2024-12-31")
    counts = time.year.map({2021: 40, 2022: 20, 2023: 12, 2024: 30})
    table = zsr.compliance(series(np.where(time.day_of_year <= counts, 130, 50), "O3 MDA8", time))
    now = table[table.allowed == 25]
    np.testing.assert_allclose(now.statistic, [40, 30, 24, 62 / 3])
    assert now.verdict.tolist() == ["exceeded", "exceeded", "met", "met"]


def test_the_whos_ozone_season_is_the_highest_six_months():
    time = pd.date_range("2023", periods=8760, freq="h")
    values = np.random.default_rng(0).gamma(9, 4 + 2 * time.month.isin(range(3, 9)))
    peaks = daily_values(pd.Series(values, time), "UTC", "max8h")
    with pytest.warns(UserWarning, match="midnight UTC"):
        season, daily = zsr.compliance(series(values, "O3", time), "WHO").statistic
    assert season == pytest.approx(
        peaks[pd.DatetimeIndex(peaks.index).month.isin(range(3, 9))].mean()
    )
    assert daily == (peaks > 100).sum()


@pytest.mark.parametrize(
    ("readings", "message"),
    [
        (series(np.ones(365), "EC in PM10"), "not one of them"),
        (series(np.ones(365), "O3"), "O3 MDA8"),
        (series(np.ones(365)).drop_vars("time"), "plain index"),
        (series(np.resize([20, 30, -999], 365)), "code for a gap"),
        (series(np.resize([20, np.inf], 365)), "infinite"),
    ],
)
def test_bad_input_is_refused(readings, message):
    with pytest.raises(ValueError, match=message):
        zsr.compliance(readings)


def test_the_command_writes_the_table(tmp_path):
    readings = series(np.outer([15, 45], np.ones(365))).assign_coords(target=["a", "=b"])
    zsr.write_store(xr.Dataset({"PM10": readings, "rain": readings}), store := tmp_path / "s.zarr")

    def run(*words):
        return CliRunner().invoke(app, ["compliance", *map(str, [store, *words])])

    assert "Exceeded in 2023" in run().stdout
    run("rain", "--limits", "year=40", "--limits", "day=10:365", "--table", tmp_path / "t.csv")
    table = pd.read_csv(tmp_path / "t.csv")
    assert table.verdict.tolist() == ["met", "met", "exceeded", "met"]
    assert table.target[2] == "'=b"
    assert str(run("rain").exception).endswith("as in --pollutant NO2.")
    assert "none of those" in str(run("PM10", "--limits", "day=12,5").exception)

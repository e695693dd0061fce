"""Times and units that must mean the same thing in every file, and in the store."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from zsr_dask.io.ingest import ingest
from zsr_dask.io.store import write_store


def rows(start="2021-03-13", freq="h", tz=None, station="a", **columns):
    time = pd.date_range(start, periods=len(next(iter(columns.values()))), freq=freq, tz=tz)
    return pd.DataFrame({"station": station, "time": time, **columns})


def stamps(data):
    return [str(stamp)[5:16] for stamp in data.dropna("time").get_index("time")]


@pytest.mark.parametrize(
    ("column", "cells", "options", "expected"),
    [
        ("tz_cd", ["EDT", "EST"], {}, ["05:30", "06:30"]),
        ("tz_cd", ["CDT", "CST"], {"timezone": "America/New_York"}, ["06:30", "07:30"]),
        ("Time Zone", ["America/New_York"] * 2, {}, ["05:30", "06:30"]),
        ("zone", ["EDT", "EST"], {}, ["05:30", "06:30"]),
        ("utc_offset", ["-4", "-05:00"], {}, ["05:30", "06:30"]),
        ("timezone", ["UTC", "UTC-1"], {"timezone": "Asia/Tokyo"}, ["01:30", "02:30"]),
        ("tz", ["IST", "UTC+04:30"], {"timezone": "Asia/Kolkata"}, ["20:00", "21:00"]),
    ],
)
def test_a_column_of_zones_is_honoured(read, column, cells, options, expected):
    table = rows(flow=[1, 2]).assign(time="2021-11-07 01:30", **{column: cells})
    data = read(table.to_csv(index=False), **options)
    assert ([stamp[-5:] for stamp in stamps(data)], list(data)) == (expected, ["flow"])
    assert data.flow.values.tolist() == [[1, 2]]


def test_other_zones_and_wave_periods_are_readings(read):
    assert list(read(rows(Tz=[3.5, 6.2], zone=[1, 2]))) == ["Tz", "zone"]


def test_a_reanalysiss_total_in_a_station_file_needs_its_period(read, tmp_path):
    data = rows(tp=[1.0, 2]).set_index(["station", "time"]).to_xarray()
    data.assign(tp=data.tp.assign_attrs(GRIB_stepType="accum")).to_netcdf(tmp_path / "a.nc")
    with pytest.raises(ValueError, match="hour_ending=True"):
        read(tmp_path / "a.nc")
    assert stamps(read(tmp_path / "a.nc", hour_ending=True))[0] == "03-12 23:00"


def test_a_short_name_that_several_zones_share_is_refused(read):
    with pytest.raises(ValueError, match=r"column 'tz'.*'CST'.*timezone="):
        read(table := rows(flow=[1]).assign(tz="CST"))
    assert stamps(read(table, clock="Asia/Shanghai")) == ["03-12 16:00"]


@pytest.mark.parametrize(
    "header", ["time (UTC+8),NO2", '"time, GMT+08:00",NO2', "time,NO2\nUTC+8,"]
)
def test_an_offset_in_the_header_is_honoured(read, header):
    time = header.partition(",NO2")[0].strip('"')
    assert stamps(read(f"{header}\n2021-03-13 09:00,1\n", shared=True, time=time)) == [
        "03-13 01:00"
    ]


def test_a_forecast_is_stored_at_the_time_that_it_is_for(read, tmp_path):
    table = rows(t2m=[1.0, 2])
    table = table.assign(valid_time=table.time + pd.Timedelta("24h"))
    assert stamps(read(table.to_csv(index=False))) == ["03-14 00:00", "03-14 01:00"]
    assert stamps(read(table.to_csv(index=False), time="time"))[0] == "03-13 00:00"
    steps = ("step", [6, 7], {"units": "hours", "standard_name": "forecast_period"})
    coords = {"station": ["a"], "time": table.time[:1].values, "step": steps}
    xr.Dataset({"t2m": (tuple(coords), [[[1.0, 2]]])}, coords).to_netcdf(tmp_path / "a.nc")
    assert stamps(data := read(tmp_path / "a.nc")) == ["03-13 06:00", "03-13 07:00"]
    assert list(data) == ["t2m"]


@pytest.mark.parametrize("ending", [False, True])
def test_time_bounds_move_means_and_leave_instants(read, tmp_path, ending):
    data = rows(rain=[1.0, 2], T=[5.0, 6]).set_index(["station", "time"]).to_xarray()
    data["bounds"] = ("time", "nv"), np.c_[data.time - np.timedelta64(1, "h"), data.time]
    data.time.attrs["bounds"], data["T"].attrs["cell_methods"] = "bounds", "time: point"
    data.to_netcdf(tmp_path / "a.nc", encoding={"time": {"units": "hours since 2021-01-01"}})
    found = read(tmp_path / "a.nc", hour_ending=ending)
    assert (stamps(found.rain)[0], stamps(found["T"])[0]) == ("03-12 23:00", "03-13 00:00")


def test_the_skipped_hour_suggests_both_causes(read):
    with pytest.raises(ValueError, match=r"hour_ending=True.*clock="):
        read(rows("2021-03-28 02:00", NO2=[1]), timezone="Europe/Madrid")


@pytest.mark.parametrize("together", [False, True])
def test_weather_in_utc_meets_readings_in_a_half_hour_zone(store, load, together):
    readings = rows("2021-03-13 06:00", NO2=[1, 2, 3])
    weather = rows(tz="UTC", T=[0, 10, 20, 30], wd=[350, 10, 30, 50])
    for files in [[readings, weather]] if together else [readings, weather]:
        ingest(files, store, timezone="Asia/Kolkata", append=True)
    data = load(store)[["NO2", "T", "wd"]].to_array()[:, 0]
    np.testing.assert_allclose(data, [[1, 2, 3], [5, 15, 25], [0, 20, 40]])


def test_readings_are_never_interpolated_to_the_weather(store):
    ingest(rows(tz="UTC", T=[0, 10, 20]), store)
    with pytest.raises(ValueError, match=r"no row would have both.*readings first"):
        ingest(rows(NO2=[1, 2, 3]), store, timezone="Asia/Kolkata", append=True)


@pytest.mark.parametrize(
    ("daily", "options"),
    [
        ("station,time,NO2\nb,2021-03-13,5\n", {}),
        (rows("2021-03-13 12:00", "3D", station="b", NO2=[1, 2, 3]).to_csv(index=False), {}),
        (rows(station="b", NO2=[1, *[None] * 23] * 5).to_csv(index=False), {}),
        (rows(station="b", NO2=range(24)).to_csv(index=False), {"step": "1D"}),
    ],
    ids=["a date", "noon", "hourly rows", "averaged"],
)
def test_daily_values_do_not_join_an_hourly_variable(file, store, daily, options):
    ingest(rows(NO2=[1, 2, 3]), store)
    with pytest.raises(ValueError, match=r"one value a day.*several a day in the store"):
        ingest(file(daily), store, append=True, **options)
    ingest(file(daily), store, append=True, variables={"NO2": "daily"}, **options)


def test_hours_join_a_daily_variable_once_they_are_averaged(store, load):
    ingest(rows(freq="D", NO2=[1, 2, 3]), store)
    hourly = rows("2021-03-16", NO2=[4] * 24)
    with pytest.raises(ValueError, match="one value a day in the store"):
        ingest(hourly, store, append=True)
    ingest(hourly, store, append=True, step="1D")
    assert load(store).NO2.values.tolist() == [[1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("zone", "expected"),
    [
        ("UTC", ["10-31 01:00", "10-31 02:00", "10-31 03:00"]),
        ("Europe/Madrid", ["10-30 23:00", "10-31 00:00", "10-31 02:00"]),
    ],
)
def test_a_store_with_no_zone_waits_to_be_told_it(store, load, zone, expected):
    ingest(rows("2021-10-31 01:00", NO2=[1, 2]), store)
    ingest(rows("2021-10-31 03:00", NO2=[3]), store, append=True)
    weather = rows("2021-10-31", tz="UTC", T=[5.0, 6])
    dataset = weather.set_index("time")[["T"]].to_xarray()
    for join in [
        lambda: ingest(weather, store, append=True),
        lambda: ingest(rows(T=[1]), store, timezone="UTC", append=True),
        lambda: write_store(dataset, store, append=True),
    ]:
        with pytest.raises(ValueError, match=r"gave no time zone.*ingest\(\[\]"):
            join()
    ingest([], store, timezone=zone, append=True)
    ingest(weather, store, append=True)
    data = load(store)
    assert (stamps(data.NO2), data.attrs) == (expected, {"timezone": zone})
    assert data.NO2.dropna("time").values.tolist() == [[1, 2, 3]]


def test_stamps_in_no_zone_do_not_join_utc(read, store):
    weather, readings = rows(tz="UTC", T=[5, 6]), rows(NO2=[1, 2])
    with pytest.raises(ValueError, match=r"hours apart.*timezone="):
        read(weather, readings)
    ingest(weather, store)
    with pytest.raises(ValueError, match=r"hours apart.*timezone="):
        ingest(readings, store, append=True)


def test_units_label_only_the_readings_that_the_user_vouches_for(read, store, load):
    bare, labelled = rows(NO2=[22]), rows("2021-03-14", **{"NO2 (ppb)": [12]})
    with pytest.raises(ValueError, match=r"has no units.*units=\{'NO2': 'ppb'\}"):
        read(bare, labelled)
    assert read(bare, labelled, units={"NO2": "ppb"}).NO2.count() == 2
    ingest(bare, store, sites=pd.DataFrame({"station": ["a"], "height": [12]}))
    with pytest.raises(ValueError, match=r"has no units.*ingest\(\[\]"):
        ingest(labelled, store, append=True)
    ingest([], store, units={"no2": "ppb", "height": "m"}, append=True)
    ingest(labelled, store, append=True)
    assert (load(store).NO2.units, load(store).height.units) == ("ppb", "m")

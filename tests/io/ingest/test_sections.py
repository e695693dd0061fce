"""An Open-Meteo download with several tables gives what its hourly table gives alone."""

import datetime as dt

import openpyxl
import pytest
import xarray as xr

from zsr_dask.io.ingest import files

pytestmark = pytest.mark.filterwarnings("ignore:.*were left out")

TITLE = """\
latitude,longitude,elevation,utc_offset_seconds,timezone,timezone_abbreviation
52.52,13.42,38.0,3600,Europe/Berlin,GMT+1
"""
CURRENT = "time,temperature_2m (°C),rain (mm)\n2024-01-01T01:00,9.5,9.0\n"
QUARTERS = "time,is_day ()\n" + "".join(
    f"2024-01-0{day}T{hour:02}:{minute:02},0\n"
    for day in (1, 2, 3)
    for hour in range(24)
    for minute in (0, 15, 30, 45)
)
HOURS = """\
time,temperature_2m (°C),rain (mm)
2024-01-01T00:00,1.5,0.10
2024-01-01T01:00,2.5,0.20
2024-01-01T02:00,NaN,0.30
"""
ONE_DAY = """\
time,temperature_2m_max (°C),sunrise (iso8601),rain_sum (mm)
2024-01-01,7.5,2024-01-01T08:17,0.60
"""
DAYS = ONE_DAY + "2024-01-02,8.5,2024-01-02T08:17,0.00\n"


def download(*tables):
    return "\n".join([TITLE, *tables])


def readings(array):
    return {str(time)[:16]: value for time, value in array.squeeze().to_series().dropna().items()}


def check_hours(data):
    assert set(data.data_vars) == {"temperature_2m", "rain", "latitude", "longitude", "elevation"}
    assert readings(data.temperature_2m) == {"2023-12-31 23:00": 1.5, "2024-01-01 00:00": 2.5}
    rain = {"2023-12-31 22:00": 0.1, "2023-12-31 23:00": 0.2, "2024-01-01 00:00": 0.3}
    assert (readings(data.rain), data.target.item()) == (rain, "52.52N13.42E38m")


@pytest.mark.parametrize(
    ("tables", "dropped"),
    [
        ([HOURS, DAYS], {"daily": 2}),
        ([CURRENT, HOURS], {"current": 1}),
        ([CURRENT, QUARTERS, HOURS, ONE_DAY], {"current": 1, "15-minute": 288, "daily": 1}),
    ],
)
def test_the_hourly_table_is_read_and_the_others_are_counted(read, tables, dropped):
    check_hours(read(download(*tables), source="open-meteo"))
    reasons = {f"in a table of {kind} values": rows for kind, rows in dropped.items()}
    assert (read.summary.rows_dropped, read.summary.rows_kept) == (reasons, 3)
    assert len(read.summary.warnings) == len(dropped)


@pytest.mark.parametrize("characters", [1, 30, 2**22])
def test_the_summary_names_what_was_left_out(read, monkeypatch, characters):
    alone = read(download(HOURS), shared=True)
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", characters)
    xr.testing.assert_identical(read(download(HOURS, DAYS), shared=True), alone)
    left_out = "line 9: the daily values of 'temperature_2m_max', 'sunrise', 'rain_sum' were left"
    assert left_out in str(read.summary)


def test_an_error_names_the_line_in_the_file(read):
    with pytest.raises(ValueError, match=r"line 9, column 'temperature_2m .*'warm' is not"):
        read(download(CURRENT, HOURS.replace("2.5", "warm"), DAYS), source="open-meteo")


def test_with_no_hourly_table_the_daily_one_is_read(read):
    data = read(download(CURRENT, DAYS), source="open-meteo")
    assert readings(data.rain_sum) == {"2023-12-31 23:00": 0.6, "2024-01-01 23:00": 0}
    assert "rain" not in data


def test_several_locations_in_unix_time(read):
    text = """\
location_id,latitude,longitude,elevation,utc_offset_seconds,timezone,timezone_abbreviation
0,51.5,0.5,9,0,GMT,GMT
1,52.5,0.5,9,0,GMT,GMT

location_id,time,cloud_cover (%)
0,1704068100,90
1,1704068100,91

location_id,time,cloud_cover (%)
0,1704067200,1
0,1704070800,2
1,1704067200,3
1,1704070800,4

location_id,time,rain_sum (mm)
0,1704067200,5
1,1704067200,6
"""
    data = read(text, source="open-meteo")
    assert (data.cloud_cover.values.tolist(), "rain_sum" in data) == ([[1, 2], [3, 4]], False)


def test_a_workbook(read, tmp_path):
    book = openpyxl.Workbook()
    for line in download(CURRENT, HOURS, DAYS).splitlines():
        cells = line.split(",")
        book.active.append([dt.datetime.fromisoformat(c) if c[:4] == "2024" else c for c in cells])
    book.save(tmp_path / "a.xlsx")
    check_hours(read(tmp_path / "a.xlsx", source="open-meteo"))
    assert "row 12: the daily values" in str(read.summary)

"""What a file states in its title and its header counts."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from zsr_dask.io.ingest import ingest
from zsr_dask.io.ingest.sheet import split_units
from zsr_dask.io.ingest.times import date_format
from zsr_dask.io.store import write_store
from zsr_dask.io.store.schema import DAY, HOUR, is_daily

PLACE = "latitude,longitude,elevation,utc_offset_seconds,timezone,timezone_abbreviation\n"
NEW_YORK = f"{PLACE}40.71,-73.99,51.0,-14400,America/New_York,GMT-4\n\n"
HOURS = """\
time,temperature_2m (°C),rain (inch),is_day ()
2024-01-01T00:00,1.5,0.1,0
2024-01-01T01:00,2.5,0.2,0
"""
DAYS = "time,rain_sum (mm),sunshine_duration (s),a,b\n2024-01-01,1,2,3,4\n2024-01-02,1,2,3,4\n"


def readings(array):
    return {str(time)[:16]: value for time, value in array.squeeze().to_series().dropna().items()}


def first_stamp(data):
    return str(data.get_index("time")[0])[:16]


def test_open_meteo_keeps_one_offset_and_its_totals_end_their_hour(read):
    data = read(NEW_YORK + HOURS, source="open-meteo")
    assert readings(data.temperature_2m) == {"2024-01-01 04:00": 1.5, "2024-01-01 05:00": 2.5}
    assert readings(data.rain) == {"2024-01-01 03:00": 0.1, "2024-01-01 04:00": 0.2}
    assert (data.target.item(), data.longitude.item()) == ("40.71N73.99W51m", -73.99)
    assert (data.timezone, data.rain.units, "is_day" in data) == ("America/New_York", "inch", True)


def test_open_meteos_locations_each_have_their_own_offset(read):
    text = (
        f"location_id,{PLACE}0,51.5,0.5,9,0,GMT,GMT\n1,27.7,85.3,NaN,20700,Asia/Kathmandu,+0545\n"
    )
    text += "\nlocation_id,time,cloud_cover (%)\n0,2024-01-01T00:00,1\n1,2024-01-01T05:45,2\n"
    data = read(text, source="open-meteo")
    assert (first_stamp(data), "location_id" in data) == ("2024-01-01 00:00", False)
    assert readings(data.cloud_cover) == {"27.70N85.30E": 2, "51.50N0.50E9m": 1}


def test_open_meteos_days_are_the_stations_days(read):
    assert first_stamp(read(NEW_YORK + DAYS, source="open-meteo")) == "2024-01-01 05:00"
    unix = DAYS.replace("2024-01-01", "1704081600").replace("2024-01-02", "1704168000")
    assert first_stamp(read(NEW_YORK + unix, source="open-meteo")) == "2024-01-01 05:00"
    with pytest.raises(ValueError, match="days are in UTC-4, so they begin 12 hours from"):
        read(NEW_YORK + DAYS, source="open-meteo", timezone="Asia/Shanghai")


def test_a_station_keeps_its_position_when_it_gets_open_meteos_weather(file, store, load):
    rows = file("station,time,NO2,latitude\nA,2024-01-01 00:00,7,40.75\n")
    ingest(rows, store, side="latitude", timezone="America/New_York")
    ingest(file(NEW_YORK + HOURS), store, source="open-meteo", target_name="a", append=True)
    data = load(store).sel(target="A", time="2024-01-01 05:00")
    assert (data.NO2, data.temperature_2m, data.latitude) == (7, 2.5, 40.75)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HOURS, "has lost the rows above"),
        (f"{NEW_YORK}{HOURS}\n{HOURS.replace('rain', 'snow')}", "line 8 begins a table"),
        (f"{NEW_YORK}{DAYS}\n{NEW_YORK.replace('40.71', '42.65')}{HOURS}", "line 9"),
    ],
)
def test_open_meteo_is_refused_where_it_would_be_misread(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text, source="open-meteo", target_name="A")


@pytest.mark.parametrize(
    ("title", "hour"),
    [
        ("# UTC offset: -3", 15),
        ("Time zone,UTC+1", 11),
        ("All Data GMT hour beginning", 12),
        ("Downloaded at 09:00 UTC", 10),
        ("All times are GMT/BST", 10),
    ],
)
def test_a_title_states_the_clock(read, title, hour):
    text = f"{title}\nstation,time,NO2\nA,2024-07-01 12:00,1\n"
    assert first_stamp(read(text, timezone="Europe/Rome")) == f"2024-07-01 {hour}:00"


def test_a_short_name_in_the_title_needs_the_clock_and_the_clock_outranks_the_title(read):
    text = "Time zone: CET\nstation,time,NO2\nA,2024-07-01 12:00,1\n"
    with pytest.raises(ValueError, match="says CET"):
        read(text, timezone="Europe/Rome")
    assert first_stamp(read(text.replace("CET", "UTC+5"), clock="UTC")) == "2024-07-01 12:00"


@pytest.mark.parametrize(
    ("header", "date"),
    [
        ("Date (YYMMDD)", "50302"),
        ("Date [yy/mm/dd]", "05/03/02"),
        ("Date (MM/DD/YYYY)", "03/02/2005"),
        ("Date (TT.MM.JJ)", "2.3.05"),
        ("Date (DDMMYYYY)", "02032005"),
        ("Date (DD/MM/YYYY)", "20050302"),
    ],
)
def test_a_header_spells_the_order_of_a_date(read, header, date):
    data = read(f"{header},NO2\n{date},1\n", time="Date", target_name="A")
    assert first_stamp(data) == "2005-03-02 00:00"


def test_dates_that_were_saved_anew_are_not_read_by_their_old_header(read):
    options = {"time": "Date", "target_name": "A"}
    assert first_stamp(read("Date (MM/DD/YYYY),NO2\n13/02/2005,1\n", **options))[5:10] == "02-13"
    with pytest.raises(ValueError, match="dayfirst"):
        read("Date (YYYY-MM-DD),NO2\n02/03/05,1\n", **options)
    assert date_format("Add mm/day") is None


def test_units_stand_in_any_brackets_and_other_words_stay_in_the_name():
    headers = [
        "NO2 {ppb}",
        "NO2（pphm）",
        "Flow [cfs]",
        "Sun (s)",
        "Wait [min]",
        "PM [ugm-3 (BAM)]",
    ]
    assert [split_units(header)[1] for header in headers] == [
        *["ppb", "pphm", "cfs", "s", "min", "ugm-3 (BAM)"]
    ]
    for header in "Temp (min)", "NO2 (1)", "NO2 (Site-2)", "Pollutant(s)", "NO2 [north]":
        assert split_units(header) == (header, None)


def test_a_column_adds_to_a_stored_variable_that_has_its_units_in_its_name(file, store, load):
    coords = {"target": ["A"], "time": [pd.Timestamp("2024")]}
    write_store(xr.Dataset({"rain (inch)": (("target", "time"), [[1.0]])}, coords), store)
    text = "station,time,rain (inch)\nA,2024-01-01 01:00,2\n"
    ingest(file(text), store, append=True, clock="UTC")
    assert load(store).to_array().values.tolist() == [[[1, 2]]]
    with pytest.raises(ValueError, match="in 'mm', but the store has it in 'inch'"):
        ingest(file(text.replace("inch", "mm")), store, append=True, clock="UTC")


def test_bilingual_columns_go_by_either_name(read):
    text = "Units // Unités, ppb\n\nPollutant//Polluant,NAPS ID//Identifiant SNPA,City//Ville,"
    text += "Date//Date,H01//H01,H02//H02\nNO2,060101,Ottawa,2023-07-01,5,6\n"
    data = read(text, hours="H??", target="NAPS ID", time="Date", variable="Polluant", side="City")
    assert readings(data.NO2) == {"2023-07-01 01:00": 5, "2023-07-01 02:00": 6}
    assert (data.NO2.units, data.City.item()) == ("ppb", "Ottawa")


def test_a_wide_header_gives_its_station_its_variable_and_its_units(read):
    text = "time,RANDWICK NO2 monthly average [pphm],RANDWICK OZONE 1h average [pphm],"
    text += "RANDWICK OZONE 4h rolling average [pphm],ST MARYS NO2 monthly average [pphm]\n"
    text += "2024-01-01,1,2,3,4\n"
    data = read(text, wide="NO2")
    assert (readings(data.NO2), data.NO2.units) == ({"RANDWICK": 1, "ST MARYS": 4}, "pphm")
    assert read(text, wide="ozone").ozone.item() == 2
    assert read(text, wide="NO2", variables="St Marys").NO2.item() == 4
    with pytest.raises(ValueError, match="no variable 'O3'"):
        read(text, wide="O3")
    assert read("time,Mount Wind,Bay\n2024-01-01,1,2\n", wide="wind").sizes["target"] == 2


def test_a_downloads_sub_folders_are_read_and_its_documents_are_not(read, tmp_path):
    for name in "a.csv", "MT/2023/b.csv", "MT/c.log", "README.txt", "__MACOSX/d.csv", ".old/e.csv":
        (path := tmp_path / "download" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"station,time,NO2\n{path.stem},2024-01-01,1\n")
    assert read(tmp_path / "download").target.values.tolist() == ["a", "b"]
    assert read(tmp_path / "download" / "M*").target.values.tolist() == ["b"]


@pytest.mark.parametrize("hours", [[8, 8, 9, 9, 8, 8], [8] * 6])
def test_a_nearly_empty_hourly_file_is_hourly(read, hours):
    time = pd.date_range("2023-01-01", periods=480, freq="h")
    full = pd.DataFrame({"station": "A", "time": time, "NO2": 5.0})
    sparse = full.assign(station="B", NO2=np.nan)
    sparse.loc[24 * np.array([1, 2, 5, 7, 8, 15]) + hours, "NO2"] = 7
    assert read(full, sparse).NO2.sel(target="B").count() == 6


def test_only_the_clocks_changing_moves_a_daily_stamp():
    days = np.arange(300) * DAY
    assert is_daily(days + HOUR * ((days > 80 * DAY) & (days < 290 * DAY)))
    assert is_daily(days[:6] + HOUR * np.array([0, 0, 1, 1, 0, 0])) is None

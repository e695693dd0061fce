"""Files that look ordinary, and would be stored wrongly if they were read at face value."""

import pandas as pd
import pytest

from zsr_dask.io.ingest import ingest
from zsr_dask.io.ingest.summary import IngestWarning

ONE, TWO = "2021-03-13 01:00", "2021-03-13 02:00"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (f"time,A,B\n{ONE},1,2\ntime,B,A\n{TWO},2,1\n", {"wide": "NO2"}, "3.*another header"),
        (f"station,time,NO2\na,{ONE},1\nstation,time,O3\na,{TWO},2\n", {}, "3.*another header"),
        (f"station,time,NO2\n,,ppb\na,{ONE},1\n,,ug/m3\na,{TWO},2\n", {}, "4.*'ug/m3' after"),
        (
            f"Station: A\ntime,NO2\n{ONE},1\nStation: B\ntime,NO2\n{TWO},2\n",
            {"target_pattern": "Station: (.+)"},
            "4.*another station, 'B'",
        ),
    ],
)
def test_a_second_table_is_not_read_under_the_first_ones_heading(read, text, options, message):
    with pytest.raises(ValueError, match=f"line {message}"):
        read(text, **options)


def test_a_second_table_with_the_same_heading_is_read(read):
    top = "Station: A\ntime,NO2\n,ppb\n"
    data = read(f"{top}{ONE},1\n{top}{TWO},2\n", target_pattern="Station: (.+)")
    assert data.NO2.values.tolist() == [[1, 2]]


@pytest.mark.parametrize("mark", "/.-")
def test_a_two_digit_year_in_front_is_not_taken_for_a_day(read, mark):
    rows = "".join(f"a,21{mark}03{mark}{day:02} 00:00,1\n" for day in range(1, 20))
    with pytest.raises(ValueError, match=r"line 2.*may begin with the year"):
        read(f"station,time,NO2\n{rows}")


def test_an_hour_is_not_added_to_a_full_stamp(read):
    rows = "".join(f"a,2021-03-13 0{hour}:00,{hour},1\n" for hour in range(5))
    with pytest.raises(ValueError, match="'datetime' already holds the time of day"):
        read(f"station,datetime,hour,NO2\n{rows}", time=["datetime", "hour"])


@pytest.mark.parametrize("name", ["wind_deg", "DD", "direction", "Dir"])
def test_directions_under_other_names_average_across_north(read, name):
    text = f"station,time,{name}\na,2021-03-13 01:00,350\na,2021-03-13 01:30,30\n"
    assert read(text, step="1h")[name].item() == pytest.approx(10)


def test_a_category_called_average_is_no_footer(read):
    sites = "traffic,station,lat\nhigh,a,3\naverage,b,4\nAverage,,3.5\n"
    data = read(f"station,time,NO2\na,{ONE},1\n", sites=sites)
    assert data.traffic.values.tolist() == ["high", "average"]


def test_a_dataframe_keeps_its_zone(read):
    time = pd.date_range(ONE, periods=2, freq="h", tz="Asia/Tokyo")
    data = read(pd.DataFrame({"station": "a", "time": time, "NO2": [1, 2]}))
    assert (data.timezone, data.time[0].dt.hour) == ("Asia/Tokyo", 16)


def test_appends_that_change_the_stores_meaning_say_so(file, store):
    ingest(file(f"station,time,P (hPa)\na,{ONE},1\na,{TWO},2\n"), store, timezone="UTC")
    with pytest.raises(ValueError, match=r"'inHg'.*'hPa'"):
        ingest(file(f"station,time,P (inHg)\nb,{ONE},1\n"), store, append=True)
    finer = "".join(f"a,2021-03-13 01:{minute}0,1\n" for minute in range(6))
    with pytest.warns(IngestWarning, match="step is now 10 minutes"):
        ingest(file(f"station,time,T\n{finer}"), store, append=True)


@pytest.mark.parametrize("cell", ["(3.7)", "3.7-", "3.7 W", "3.7°W", "637 m"])
def test_marked_numbers_do_not_become_categories(read, cell):
    with pytest.raises(ValueError, match="Write plain numbers"):
        read(f"station,time,NO2\na,{ONE},1\n", sites=f"station,x\na,{cell}\nb,{cell}\n")


def test_a_stray_full_stop_makes_no_new_category(read):
    sites = "station,setting\na,urban.\nb,Urban\nc,ind.\n"
    found = read(f"station,time,NO2\na,{ONE},1\n", sites=sites).setting
    assert found.values.tolist() == ["urban", "urban", "ind."]

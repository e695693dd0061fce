"""Title rows above the header, and further header rows below it."""

import numpy as np
import pytest

# Each of the many cases writes a store.
pytestmark = pytest.mark.system

ROWS = "2021-03-13 01:00,1,2\n2021-03-13 02:00,3,4\n"


@pytest.mark.parametrize(
    ("title", "pattern"),
    [
        ("Site Name,Alder Road,Birch Park", r"Site Name\W+(.+)"),
        ("Site Name,Alder Road,Birch Park", r"Site Name (\w+ \w+)"),
        ("Report\nSite Name,Alder Road,Birch Park", r"Report\n(.+)"),
        (",Station: Alder Road,Station: Birch Park", "Station: (.+)"),
    ],
)
def test_two_stations_with_one_pollutant_stay_two(read, title, pattern):
    data = read(f"{title}\ntime,NO2,NO2\n{ROWS}", target_pattern=pattern)
    assert data.target.values.tolist() == ["Alder Road", "Birch Park"]
    assert data.NO2.values.tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize(
    "title",
    [
        "Site Name,Alder Road",
        "Site Name: Alder Road,,",
        "Station:,Alder Road,Latitude,51",
        "Alder Road",
    ],
)
def test_a_label_is_no_part_of_a_name(read, title):
    data = read(f"Report\n{title}\ntime,NO2,O3\n{ROWS}", target_pattern=r"Report\n(.+)")
    assert (data.target.values.tolist(), list(data)) == (["Alder Road"], ["NO2", "O3"])


@pytest.mark.parametrize(
    ("second", "units"),
    [
        ("20d,14n,14n", None),
        ("16,8,8", None),
        ("quantity,PM2.5,Ozone", None),
        ("height,2,10", None),
        ("period,hour,hour", None),
        ("Zeit,Stickstoffdioxid,Ozon", None),
        ("时间,二氧化氮 (μg/m3),臭氧 (μg/m3)", "μg/m3"),
        ("period,1g,1g\nJednostka,ug/m3,ug/m3\ncode,A-NO2-1g,A-O3-1g", "ug/m3"),
        (",cfs,m", "cfs"),
        ("units,bushels,pecks", "bushels"),
    ],
)
def test_a_second_header_row_gives_only_real_units(read, second, units):
    data = read(f"time,NO2,O3\n{second}\n{ROWS}", target_name="a")
    assert (data.NO2.attrs.get("units"), data.NO2.values.tolist()) == (units, [[1, 3]])


@pytest.mark.parametrize(
    ("second", "units"),
    [
        ("15s,16s,8n,10s", None),
        ("12,8,6,10", None),
        ("Messpunkt,Länge,Höhe,Lage", None),
        ("站名,经度,海拔,类型", None),
        ("text,degrees_east,m,text", "m"),
        ("Station name,Longitude,Height (m),Kind of site", "m"),
    ],
)
def test_a_second_header_row_is_no_site(read, second, units):
    sites = f"station,lon,height,setting\n{second}\na,4.5,12,urban\nb,5.5,30,rural\n"
    data = read(f"time,NO2,O3\n{ROWS}", target_name="a", sites=sites)
    assert (data.target.values.tolist(), data.height.attrs.get("units")) == (["a", "b"], units)
    np.testing.assert_array_equal(data.height, [12, 30])


def test_a_first_site_with_a_fault_is_not_taken_for_a_header(read):
    with pytest.raises(ValueError, match=r"'3.2W' is not a number"):
        read(f"time,NO2,O3\n{ROWS}", target_name="a", sites="station,lon\nc,3.2W\na,4\nb,5\n")


def test_a_first_reading_with_a_bad_time_is_no_header(read):
    with pytest.raises(ValueError, match="line 2, column 'time'"):
        read("station,time,NO2\na,unknown,5\na,2021-03-13 01:00,1\n")


def test_commas_in_a_name_do_not_make_stations(read):
    text = f"Station: Camden, London, UK\ntime,NO2,O3\n{ROWS}"
    assert read(text, target_pattern="Station: (.+)").target.item() == "Camden London UK"


def test_the_word_for_units_under_a_column_of_units_is_no_label(read):
    text = (
        "station,time,item,value,unit\n測站,時間,測項,數值,單位\n7.0,2021-03-13 01:00,NO2,2,ppb\n"
    )
    data = read(text, variable="item", value="value")
    assert (data.NO2.units, data.target.item()) == ("ppb", "7")

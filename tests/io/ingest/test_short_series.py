"""Series whose stamps say little of their step or their clock: days, lone readings, headers."""

import numpy as np
import pandas as pd
import pytest

from zsr_dask.io.ingest import ingest

NEW_YORK = {"timezone": "America/New_York"}


def table(stamps, header="time"):
    return f"station,{header},NO2\n" + "".join(f"A,{at},{n}\n" for n, at in enumerate(stamps, 1))


@pytest.mark.parametrize(
    "stamps",
    [
        ["2021-03-13 24:00", "2021-03-14 24:00", "2021-03-15 24:00", "2021-03-16 24:00"],
        [f"2021-03-{day}T00:00-0{4 + (day < 15)}:00" for day in range(14, 20)],
    ],
)
def test_a_daily_value_stamped_at_its_end_belongs_to_its_day(read, stamps):
    found = read(table(stamps), hour_ending=True, **NEW_YORK)
    days = pd.date_range("2021-03-13", periods=len(stamps), tz="America/New_York")
    assert list(found.get_index("time")) == list(days.tz_convert(None))
    assert found.NO2[0].values.tolist() == list(range(1, len(stamps) + 1))


def test_days_that_end_at_an_unknown_midnight_need_the_zone(read):
    with pytest.raises(ValueError, match="timezone="):
        read(table(f"2021-07-0{day}T00:00-04:00" for day in range(1, 5)), hour_ending=True)


def test_standard_time_in_a_header_is_not_taken_for_summer_time(read):
    text = table(["2021-07-01 01:00", "2021-07-01 02:00"], "time (EST)")
    options = NEW_YORK | {"time": "time (EST)"}
    with pytest.raises(ValueError, match=r"says EST.*clock='Etc/GMT\+5'"):
        read(text, **options)
    assert read(text, clock="Etc/GMT+5", **options).get_index("time")[0].hour == 6
    assert read(text.replace("-07-", "-01-"), **options).get_index("time")[0].hour == 6


def test_a_lone_reading_within_an_hour_is_not_its_mean(file, store, load):
    minutes = pd.date_range("2021-01-01", periods=12, freq="10min")
    for stamps in minutes, ["2021-01-01 02:20"]:
        ingest(file(table(stamps)), store, step="1h", append=True)
    np.testing.assert_array_equal(load(store).NO2[0].dropna("time"), [3.5, 9.5])


def test_a_lone_hour_does_not_join_daily_values(file, store, load):
    ingest(file(table(pd.date_range("2021-01-01", periods=10).date)), store)
    with pytest.raises(ValueError, match="one value a day in the store"):
        ingest(file(table(["2021-01-11 05:00"])), store, append=True)
    ingest(file(table(["2021-01-11"])), store, append=True)
    assert load(store).NO2.count() == 11


def test_a_point_among_semicolons_may_group_thousands_but_not_degrees(read):
    text = table(["2021-01-01 01:00"])
    with pytest.raises(ValueError, match="decimal="):
        read(text, sites="station;traffic\nA;12.500\nB;8.200\n")
    assert read(text, sites="station;lat\nA;40.416\nB;40.201\n").lat[0] == 40.416


def test_a_full_row_is_a_site_though_its_name_begins_as_a_note(read):
    sites = "station,height,setting\nA,3,urban\nEnd of Pier,5,rural\nB,2,urban\nEnd of file\n"
    found = read(table(["2021-01-01 01:00"]), sites=sites)
    assert sorted(found.target.values) == ["A", "B", "End of Pier"]

import numpy as np
import pandas as pd
import pytest

from zsr_dask.io.ingest import ingest
from zsr_dask.io.ingest.summary import IngestWarning

READINGS = "station,time,NO2\n007,2021-01-01,1\nnorth road,2021-01-01,2\n"
HEADER = "station,lon,height,setting,opened\n"
ROWS = """\
North Road,116.397,1250,urban,2001-03-15
007,-3.217,35,urban,2010-11-02
Unmonitored,116.221,,rural,
"""
SITES = HEADER + ROWS
VARIANTS = {
    "clean": SITES,
    "decimal commas": SITES.replace(",", ";").replace(".", ","),
    "tabs": SITES.replace(",", "\t"),
    "title and footer": f"Station list\nstation,all\n\n{SITES}\nSource: agency, 2020\nThe end\n",
    "empty rows": SITES.replace("\n", "\n,,,,\n\n"),
    "letter case": SITES.replace("station", " STATION ").replace("urban", "Urban ", 1),
    "date spelling": SITES.replace("2001-03-15", "15.03.2001").replace("2010-11-02", "2.11.2010"),
    "units row": HEADER + ",degrees_east,m,,\n" + ROWS,
    "gaps in words": SITES.replace(",,", ",n/a,"),
    "listed twice": SITES + ROWS,
    "another key": SITES.replace("station", "Site"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_same_side_information(read, name):
    data = read(READINGS, sites=VARIANTS[name])
    assert data.target.values.tolist() == ["007", "North Road", "Unmonitored"]
    np.testing.assert_array_equal(data.NO2[:, 0], [1, 2, np.nan])
    np.testing.assert_array_equal(data.lon, [-3.217, 116.397, 116.221])
    np.testing.assert_array_equal(data.height, [35, 1250, np.nan])
    assert data.setting.values.tolist() == ["urban", "urban", "rural"]
    assert data.opened.values[:2].tolist() == ["2010-11-02", "2001-03-15"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("North Road", "North Rd", "no row for 'north road'. Did you mean 'North Rd'"),
        ("007", "7", "no row for '007'.*leading zeros"),
        ("-3.217", "3.2W", "line 3, column 'lon': '3.2W' is not a number"),
        ("-3.217", "-3,217", "line 3.*has no header"),
        ("Unmonitored", "007", "'007' has two values of 'lon'.*line 3.*line 4"),
        ("Unmonitored", "", "line 4, column 'station' is empty"),
        ("station", "Messstelle", "site_column="),
    ],
)
def test_a_fault_is_named(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(READINGS, sites=SITES.replace(old, new))


def test_a_dataframe_with_its_own_key_and_chosen_columns(read):
    sites = pd.DataFrame({"key": ["007", "North Road"], "lon": [1, 2], "notes": ["x", 3]})
    data = read(READINGS, sites=sites, site_column="key", side="lon")
    assert (list(data.data_vars), data.lon.values.tolist()) == (["NO2", "lon"], [1, 2])


def test_names_and_categories_that_look_like_notes_or_units(read):
    data = read(READINGS, sites="station,zone\n007,C\nNorth Road,M\nLeeds: Centre,K\n#4,C\n")
    assert data.zone.to_series().to_dict() == {
        "#4": "C",
        "007": "C",
        "Leeds: Centre": "K",
        "North Road": "M",
    }


def test_a_site_named_like_a_note_is_kept_and_one_commented_out_is_not(read):
    more = "*Elm,1,2,,\nNewly Created Park,3,4,,\n#Old,5,6,,\n* closed in,2020,,,\n"
    data = read(READINGS, sites=SITES + more)
    assert data.lon.drop_sel(target=["007", "North Road", "Unmonitored"]).to_series().to_dict() == {
        "*Elm": 1,
        "Newly Created Park": 3,
    }


def test_sites_can_be_described_later(file, store, load):
    ingest(file(READINGS), store, sites=file(SITES))
    with pytest.warns(IngestWarning, match="'new' came with no side information"):
        ingest(file("station,time,NO2\nnew,2021-01-01,3\n"), store, append=True)
    ingest([], store, sites=file("station,setting\nNEW,RURAL\n"), append=True)
    assert load(store).setting.sel(target="new") == "rural"


def test_a_first_site_with_a_gap_in_words_is_no_second_header(read):
    data = read(READINGS, sites="station,height,kind\n007,not measured,road\nNorth Road,3,park\n")
    np.testing.assert_array_equal(data.height, [np.nan, 3])
    assert data.kind.values.tolist() == ["road", "park"]

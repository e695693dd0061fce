"""Tube tables as councils keep them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zsr_dask.io.ingest import means as module
from zsr_dask.io.ingest.means import read_means
from zsr_dask.io.ingest.summary import IngestWarning

NO2 = {"NO2": "µg/m³"}
CLEAN = "target,start,end,NO2\nA,2021-01-01,2021-02-01,41.5\nA,2021-02-01,2021-03-01,7\n"
EXPECTED = [["A", "2021-01-01", "2021-02-01", "41.5"], ["A", "2021-02-01", "2021-03-01", "7.0"]]
ONE = "site,start,end,{}\nA,2021-01-06,2021-02-03,{}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, outputs=NO2, **options):
        (path := tmp_path / "tubes.csv").write_text(text, "utf-8")
        return read_means(path, outputs, **{"amounts": ["NO2"]} | options)

    return read


def rows(means):
    return means.table.iloc[:, :4].astype(str).to_numpy().tolist()


@pytest.mark.parametrize(
    "text",
    [
        "Tubes\n\nSite;Start;End;no2\nA;1 Jan 2021;1 Feb 2021;41,5\n;;;\nA;1 Feb 2021;1 Mar 2021;7",
        "station\tend\tstart\tNO2\n\t\t\tug/m3\nA\t2021/2/1\t2021/1/1\t41.5\nA\t44256\t44228\t7\nEnd",
        CLEAN.replace("-01,", "-01T02:00+02:00,") + "C,2021-03-01,2021-04-01,NA\n",
        CLEAN + "Average,,,24.25\n",
        CLEAN.replace("41.5\n", "41.5\ntarget,start,end,NO2\n"),
        CLEAN.replace("target,start,end,NO2", "Site ID,Start Date,End Date,NO₂ (µg m-3)"),
        CLEAN.replace("target,start,end,NO2", "tube_id,DateOn,DateOff,Concentration ugm3"),
        "Site ID,Jan 2021,Feb-21,Mar 2021\nA,41.5,7,Lost\nMax,41.5,7,\n",
        "site,NO2_2021_01,NO2_2021_02,PM10_2021_01\nA,41.5,7,20\n",
        "site,01/01/2021,01/02/2021\nA,41.5,7\n",
        "site,Year,January,February,Annual mean\nA,2021,41.5,7,24\n",
        "NO2 in 2021 (µg/m3)\nDownloaded 2023\nDT ID,Jan,Feb,2021,Capture (%)\nA,41.5,7,24,17\n",
        ",2020,2021,\nsite,Dec,Jan,Feb\nA,-,41.5,7\nNotes: raw, unadjusted\n",
        "site,year,month,NO2\nA,2021,1,41.5\nA,2021,Feb,7\n",
        "site,month,NO2\nA,2021-01-01,41.5\nA,Feb 2021,7\n",
        "site,period,pollutant,value,unit\nA,2021-01,NO2,41.5,ug/m3\nA,2021-02,no2,7,\n"
        "A,2021-02,NOx as NO2,9,ppb\nA,2021-02,O3,9,ppb\n",
    ],
)
def test_a_table_may_be_written_in_any_usual_way(read, text):
    assert rows(read(text)) == EXPECTED


def test_the_ends_settle_the_order_of_day_and_month(read):
    found = read("site,start,end,NO2\nA,01/02/2021,28/02/2021,7\n")
    assert rows(found) == [["A", "2021-02-01", "2021-02-28", "7.0"]]


@pytest.mark.parametrize(
    "text",
    [
        "site,2021\nA,30\n",
        "site,year,NO2\nA,2021,30\n",
        "Site ID,Valid Data Capture 2021 (%),Population 2011,NO2 annual mean 2021\nA,92,800,30\n",
    ],
)
def test_a_year_is_that_calendar_year(read, text):
    assert rows(read(text)) == [["A", "2021-01-01", "2022-01-01", "30.0"]]


@settings(max_examples=10)
@given(
    st.integers(1990, 2040),
    st.sampled_from(["%b %Y", "%B-%y", "%Y-%m", "%m/%Y", "%Y-%m-%d", "NO2 %b%Y"]),
    st.sampled_from(["UTC", "Europe/London", "Asia/Kolkata", "America/Denver"]),
)
def test_columns_of_months_are_the_local_months(year, spelling, zone):
    edges = pd.date_range(f"{year}-09", periods=7, freq="MS", tz=zone)
    wide = pd.DataFrame([["A", *range(6)]], columns=["site", *edges[:-1].strftime(spelling)])
    table = read_means(wide, NO2, timezone=zone).table
    assert table.start.tolist() == edges[:-1].tz_convert(None).tolist()
    assert table.end.tolist() == edges[1:].tz_convert(None).tolist()
    assert table.NO2.tolist() == list(range(6))


@pytest.mark.parametrize(
    ("text", "start"),
    [
        (ONE.format("NO2", 30), "2021-01-05 16:00"),
        ("site,year,month,day,NO2\nA,2021,1,6,30\nA,2021,1,7,31", "2021-01-05 16:00"),
        ("site,date,NO2\nA,2021-01-06,30\nA,2021-01-07,31", "2021-01-05 16:00"),
        ("site,start,end,NO2\nA,2021-01-06T00:00Z,2021-01-07T00:00Z,30", "2021-01-06 00:00"),
        ("site,start,end,NO2\nA,2021-01-06 16:00,2021-01-07 16:00,30", "2021-01-06 16:00"),
        (
            "site,Date On,Time On,Date Off,Time Off,NO2\nA,2021-01-06,10:30,2021-02-03,9:00,30",
            "2021-01-06 02:30",
        ),
    ],
)
def test_bare_dates_are_local_days(read, text, start):
    assert read(text, timezone="Asia/Shanghai").table.start[0] == pd.Timestamp(start)


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("NO2 a,NO2 b,NO2 c", "30,30,60"),
        ("NO2,NO2,NO2", "30,30,60"),
        ("NO2,NO2.1,NO2.2", "30,30,60"),
        ("NO2,NO2_2,NO2_3", "30,30,60"),
        ("Tube 1 µgm-3,Tube 2 µgm-3,Tube 3 µgm-3,Mean", "30,30,60,40"),
    ],
)
def test_replicates_may_be_columns(read, names, cells):
    assert read(ONE.format(names, cells)).table.NO2.tolist() == [30, 30, 60]


def test_replicate_rows_all_count_but_a_second_files_copies_do_not(tmp_path):
    lines = "".join(f"A,2021-01-01,2021-01-31,{value}\n" for value in (30, 30, 60))
    for name, more in [("a", ""), ("b", "a,2021-02-01,2021-02-28,5")]:
        (tmp_path / f"{name}.csv").write_text("target,start,end,NO2\n" + lines + more)
    table = read_means(str(tmp_path / "*.csv"), NO2).table
    assert (table.NO2.tolist(), table.table.tolist()) == ([30, 30, 60, 5], [0, 0, 0, 1])
    assert set(table.target) == {"A"}


@pytest.mark.parametrize(
    ("name", "cell", "relative", "absolute"),
    [
        ("uncertainty", "3", np.nan, 3),
        ("Std. Error (µg/m3)", "3", np.nan, 3),
        ("+/-", "±3", np.nan, 3),
        ("Uncertainty (95%)", "3", np.nan, 1.5),
        ("uncertainty %", "25", 0.25, np.nan),
        ("NO2_unc_pct", "25", 0.25, np.nan),
        ("Uncertainty", "25%", 0.25, np.nan),
        ("relative uncertainty", "0.25", 0.25, np.nan),
        ("Expanded uncertainty [%]", "25", 0.125, np.nan),
        ("O3,O3 uncertainty", "50,3", np.nan, np.nan),
    ],
)
def test_an_uncertainty_however_it_is_spelt(read, name, cell, relative, absolute):
    table = read(ONE.format(f"NO2,{name}", f"30,{cell}")).table
    np.testing.assert_equal(table.iloc[0, 3:6].tolist(), [30, relative, absolute])


def test_each_output_keeps_its_own_uncertainty_and_sign(read):
    table = read(ONE.format("NO2,T,NO2 error,T error", "30,-2,3,1"), NO2 | {"T": ""}).table
    expected = [[30, np.nan, 3], [np.nan, -2, 1]]
    np.testing.assert_equal(table[["NO2", "T", "absolute_error"]].to_numpy(), expected)


def test_a_table_with_no_dates_describes_its_sites(read):
    text = "code,no2,Longitude (WGS84),LAT,Site Type,fold\n7,30,-1.5,53,Kerb,1\n8,20,-1.6,54,kerb,2"
    found = read(text, describe=["lon", "lat", "site_type", "traffic"])
    assert found.table[["start", "end"]].isna().all(axis=None)
    assert found.sites.to_dataframe().reset_index().to_dict("list") == {
        "target": ["7", "8"],
        "lon": [-1.5, -1.6],
        "lat": [53, 54],
        "site_type": ["kerb", "kerb"],
    }
    assert read(text, describe=["traffic"]).sites is None


def test_defras_monthly_sheet(read):
    text = (
        "Table B.1 - NO2 2021 Diffusion Tube Results (µg/m3)\n"
        "DT ID,X OS Grid Ref (Easting),Y OS Grid Ref (Northing),Jan,Feb,Annual Mean: Raw Data,"
        "Annual Mean: Annualised and Bias Adjusted (0.84),Comment\n"
        "A,416000,433000,41.5,7,24.3,20.4,Moved in May\n"
    )
    with pytest.warns(IngestWarning, match="Bias Adjusted"):
        found = read(text, describe=["easting", "northing"])
    assert rows(found) == EXPECTED
    assert (found.sites.easting.item(), found.sites.northing.item()) == (416000, 433000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ONE.format("NO2", -1), "line 2, column 'NO2': '-1' is not a mean of NO2"),
        (ONE.format("NO2,Units", "30,ppb"), "'ppb'"),
        (ONE.format("NO2 ppb", 30), "'ppb'"),
        (ONE.format("NO2", "41,5"), "'5' has no header"),
        (ONE.format("NO2,uncertainty (ppb)", "30,2"), "'ppb'"),
        (ONE.format("NO2,uncertainty class", "30,2"), "'uncertainty class'"),
        (ONE.format("NO2 raw,NO2 adjusted", "30,25"), "Keep the one"),
        (ONE.format("PM10", 30), "no column"),
        ("Results in ppb\nsite,2021\nA,30\n", "'ppb'"),
        ("site,2020,2021\n,ppb,ppb\nA,30,31\n", "'ppb'"),
        ("SO2 tubes\nsite,2021\nA,30\n", "one of 'NO2'"),
        ("site,Jan,Feb\nA,30,31\n", "which year"),
        ("2021/22\nsite,Jan,Feb\nA,30,31\n", "which year"),
        ("2021\nsite,Nov,Dec,Jan\nA,30,31,32\n", "another year"),
        ("site,Jan 2021,Feb 2021 provisional\nA,30,31\n", "provisional"),
        ("site,2021-01-06,2021-02-03\nA,30,31\n", "when their periods end"),
        ("2021\nsite,6 Jan,3 Feb\nA,30,31\n", "'6 Jan'"),
        ("site,2021\nA,<1\nB,3\n", "'<1' is not a number"),
        ("site,2020,2021\nA,30,31\nB,9999,28\n", "code for a gap"),
        ("site,2021\nA,30\n,31\n", "site's name"),
        ("site,year,NO2\nA,2021/22,30\n", "calendar year"),
        ("site,date,NO2\nA,2021-01-01,30\nA,2021-02-01,30\n", "how long"),
        ("site,year,quarter,NO2\nA,2021,1,30\n", "'quarter'"),
        ("site,start,NO2\nA,2021-01-01,30\n", "both ends"),
        ("site,start,end,NO2\nA,2021-01-01,2021-01-01,30\n", "end after it starts"),
        ("site,start,end,NO2\n", "no row with a value"),
    ],
)
def test_what_could_be_misread_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_the_limit_counts_every_column_of_means(read, monkeypatch):
    monkeypatch.setattr(module, "MAX_ROWS", 3)
    with pytest.raises(ValueError, match="more than 3 means"):
        read("site,2020,2021\nA,1,2\nB,3,4\n")


def test_a_workbook_has_a_sheet_for_each_year_and_others(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "tubes.xlsx") as book:
        for name, column in [("2020", "Dec"), ("2021", "Jan"), ("Sites", "height")]:
            pd.DataFrame({"Site": ["A"], column: 30}).to_excel(book, sheet_name=name, index=False)
    with pytest.warns(IngestWarning, match="'Sites'"):
        table = read_means(path, NO2).table
    assert table.start.astype(str).tolist() == ["2020-12-01", "2021-01-01"]


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        ("Valid", "N", "Y"),
        ("Data valid? (Y/N)", "no", ""),
        ("is_valid", "FALSE", "TRUE"),
        ("NO2 validity", "0", "1"),
        ("QA/QC", "Fail", "Pass"),
        ("Excluded", "Y", "N"),
        ("Flag", "Invalid: spider", ""),
        ("Status", "rejected", "active"),
    ],
)
def test_a_mean_marked_as_not_valid_is_left_out(read, name, bad, good):
    with pytest.warns(IngestWarning, match="not valid are left out: 1"):
        means = read(f"site,year,month,NO2,{name}\nA,2021,1,-4,{bad}\nA,2021,2,7,{good}\n")
    assert rows(means) == EXPECTED[1:]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("site,Jan 2021,Flag,Feb 2021,Flag\nA,1,bad,2,ok\n", [2]),
        ("site,Jan 2021,Feb 2021,Feb 2021 valid\nA,1,2,N\n", [1]),
        ("site,year,NO2 1,NO2 2,Valid 1,Valid 2\nA,2021,1,2,Y,N\n", [1]),
        ("site,year,NO2,PM10 valid,Valid\nA,2021,1,N,Y\nB,2021,2,Y,N\n", [1]),
        ("site,year,NO2,Data capture (%)\nA,2021,1,25\nB,2021,2,75\nC,2021,3,\n", [2, 3]),
        ("site;year;NO2;Coverage\nA;2021;1;74,9 %\nB;2021;2;92%\n", [2]),
        ("site,NO2,data_capture\nA,1,0.25\nB,2,1\n", [2]),
        ("site,2021,Months of data\nA,1,8\nB,2,9\n", [2]),
        ("site,Capture for monitoring period (%),Capture 2021 (%),2020,2021\nA,50,25,1,2\n", [1]),
        ("site,year,NO2,Capture,Annualised\nA,2021,1,25,Y\nB,2021,2,25,N\n", [1]),
        ("Means are not annualised\nsite,2021,Capture\nA,1,25\nB,2,90\n", [2]),
    ],
)
def test_flags_and_data_capture_apply_to_their_own_means(read, text, kept):
    with pytest.warns(IngestWarning, match="left out.*: 1"):
        assert read(text).table.NO2.tolist() == kept


@pytest.mark.parametrize(
    "text",
    [
        "site,year,NO2 annualised,Data capture (%)\nA,2021,30,25\n",
        "Annualised means\nsite,2021,Data capture (%)\nA,30,25\n",
        "site,2021,Data capture (%)\nA,30,25\nShort records have been annualised.\n",
        "site,year,month,NO2,Annual data capture (%)\nA,2021,1,30,25\n",
    ],
)
def test_a_low_capture_is_no_fault_in_an_annualised_or_monthly_mean(read, text):
    assert read(text).table.NO2.tolist() == [30]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("site,year,NO2,Data capture (%)\nA,2021,40,25\n", "can be used.*under 75%"),
        ("site,year,NO2,Data capture (%)\nA,2021,40,low\n", "'low' is not a data capture"),
        ("site,year,NO2,Flag\nA,2021,40,N\n", "whether the mean is valid"),
        ("site,2010-11,2011-12\nA,40,33\n", "financial years"),
        ("site,NO2 2019/20\nA,40\n", "financial years"),
        ("site,2018,2019-2020\nA,40,33\n", "financial years"),
        ("site,period,NO2\nA,2010-11,40\nA,2011-12,33\n", "financial years"),
        ("site,Financial year,NO2\nA,2019,40\n", "financial years"),
    ],
)
def test_unclear_flags_and_periods_are_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_among_months_a_financial_years_spelling_is_a_month(read):
    assert read("site,2010-10,2010-11\nA,1,2\n").table.start.dt.month.tolist() == [10, 11]


@pytest.mark.parametrize("last", ["C,2021,3,tall", "A,2020,3,5"])
def test_errors_about_a_description_advise_no_argument(read, last):
    with pytest.raises(ValueError, match="height") as error:
        read(f"site,year,NO2,height\nA,2021,1,2\nB,2021,2,3\n{last}\n", describe=["height"])
    assert "=" not in str(error.value)

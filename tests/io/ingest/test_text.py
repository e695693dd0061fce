"""Files as they are saved and typed give the store that a clean one gives, or name the cause."""

import numpy as np
import pytest
import xarray as xr

from zsr_dask.io.ingest import files, ingest
from zsr_dask.io.ingest.summary import IngestWarning

# Each of the many cases writes a store.
pytestmark = [
    pytest.mark.system,
    pytest.mark.filterwarnings("error::zsr_dask.io.ingest.summary.IngestWarning"),
]

HEADER = "station,time,NO2,PRES\n"
ROWS = """\
007,2021-03-13 00:00,12.5,1013.25
007,2021-03-13 01:00,,998.5
Écija Sur,2021-03-13 00:00,-0.5,1001
Écija Sur,2021-03-13 01:00,7.125,999.9
"""
CLEAN = HEADER + ROWS
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "grouped thousands": EUROPEAN.replace("1013", "1.013").replace("1001", "1.001"),
    "spaced thousands": EUROPEAN.replace("1013", "1\xa0013"),
    "quoted thousands": CLEAN.replace("1013.25", '"1,013.25"').replace("1001", '"1,001"'),
    "byte-order mark": "\ufeff" + CLEAN.replace("station", '"station"').replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r").encode(),
    "titles": 'sep=,\nReport, by "station" and time\ntime,2021-03-14\n\n' + CLEAN,
    "footers": CLEAN + "\nMean,,6.4,1003\nSource: the agency, its staff, and others, 2021, v2\n",
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "repeated header": CLEAN.replace("Écija", HEADER + "Écija", 1),
    "comment": CLEAN.replace("Écija", "# moved, 2021, 3\nÉcija", 1),
    "spaces": CLEAN.replace(",", " , ").replace("Écija Sur", ' "Écija  Sur"'),
    "letter case": CLEAN.replace("station,time", "STATION,Time").replace("1\nÉcija", "1\nÉCIJA"),
    "trailing separators": HEADER + ROWS.replace("\n", ",\n"),
    "one trailing separator": CLEAN.replace("1013.25", "1013.25,"),
    "index column": "".join(f"{n or ''},{row}\n" for n, row in enumerate(CLEAN.splitlines())),
    "commented header": "# Hourly data\n# " + CLEAN,
    "single quotes": CLEAN.replace("station", "'station'").replace("007", "'007'"),
    "code kept as text": CLEAN.replace("007", '="007"'),
    "no data": CLEAN.replace(",,", ", No Data ,"),
    "typographic minus": CLEAN.replace("-0.5", "−0.5"),
    "exact duplicates": CLEAN + ROWS,
    "newest first": HEADER + "\n".join(reversed(ROWS.splitlines())),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_same_store(read, name):
    data = read(VARIANTS[name])
    assert list(data.data_vars) == ["NO2", "PRES"]
    assert data.target.values.tolist() == ["007", "Écija Sur"]
    np.testing.assert_array_equal(data.time, np.array(["2021-03-13T00", "2021-03-13T01"], "M8[h]"))
    np.testing.assert_array_equal(data.NO2, [[12.5, np.nan], [-0.5, 7.125]])
    np.testing.assert_array_equal(data.PRES, [[1013.25, 998.5], [1001, 999.9]])


@pytest.mark.parametrize("name", ["decimal commas", "footers", "empty rows", "repeated header"])
def test_the_size_of_a_block_does_not_matter(read, name, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", 5)
    xr.testing.assert_identical(read(VARIANTS[name]), read(CLEAN))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_an_argument(read, encoding):
    with pytest.raises(ValueError, match=r"line \d is not utf-8 text.*encoding="):
        read(CLEAN.encode(encoding))
    xr.testing.assert_identical(read(CLEAN.encode(encoding), encoding=encoding), read(CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("7.125", "Calib", r"file0.csv, line 5, column 'NO2': 'Calib' is not a number.*missing="),
        ("7.125", "<5", "line 5, column 'NO2': '<5'"),
        ("7.125", "E", "line 5, column 'NO2': 'E'"),
        ("7.125", "inf", "line 5, column 'NO2': 'inf'"),
        ("7.125", "7,125", "line 5.*has no header"),
        ("998.5", '"998.5', "line 3: a quotation mark"),
        ("007,2021-03-13 01", ",2021-03-13 01", "line 3, column 'station' is empty"),
        ("2021-03-13 01:00,7", ",7", "line 5, column 'time': cannot read ''"),
        ("13 01:00,7", "32 01:00,7", "line 5, column 'time': cannot read '2021-03-32 01:00'"),
        ("station", "statoin", "no column 'station'. Did you mean 'statoin'"),
        ("PRES", "NO2", "Several columns are named 'NO2'"),
        (ROWS, "", "no readings"),
        (CLEAN, "\n", "is empty"),
    ],
)
def test_a_fault_is_named_with_its_place(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(CLEAN.replace(old, new))


def test_lines_are_counted_through_cells_that_span_them(read):
    text = 'station,time,note,NO2\na,2021-01-01,"two\nlines",1\n\na,2021-01-02,,x\n'
    with pytest.raises(ValueError, match="line 5, column 'NO2'"):
        read(text)


@pytest.mark.parametrize(("separator", "cell"), [("\t", "1,234"), (";", "1.234"), (";", "1,234")])
def test_an_ambiguous_number_needs_the_decimal_mark(read, separator, cell):
    text = f"station|time|CO\na|2021-01-01|{cell}\na|2021-01-02|900\n".replace("|", separator)
    with pytest.raises(ValueError, match=r"line 2, column 'CO'.*decimal="):
        read(text)
    assert read(text, decimal=cell[1]).CO[0, 0] == 1.234
    assert read(text, decimal=".,".replace(cell[1], "")).CO[0, 0] == 1234


def test_a_short_row_is_reported(read):
    with pytest.warns(IngestWarning, match="line 5 has fewer cells"):
        assert read(CLEAN.replace(",999.9\n", "")).PRES.count() == 3


def test_text_is_passed_over_only_if_no_file_has_numbers_there(read):
    words, numbers = (
        f"station,time,NO2,x\na,2021-01-0{n},1,{x}\n" for n, x in [(1, "off"), (2, 5)]
    )
    assert list(read(words).data_vars) == ["NO2"]
    assert read.summary.text_columns == ["x"]
    with pytest.raises(ValueError, match="line 2, column 'x': 'off' is not a number"):
        read(words, numbers)


def test_text_under_a_stored_variable_is_refused(file, store):
    ingest(file(CLEAN), store)
    with pytest.raises(ValueError, match="'Calib' is not a number"):
        ingest(file(HEADER + "007,2021-03-14,Calib,1000\n"), store, append=True)


def test_numbers_with_a_suffix_are_reported(read):
    with pytest.warns(IngestWarning, match="'45%' is not a number.*not stored"):
        read("station,time,NO2,RH\na,2021-01-01,1,45%\na,2021-01-02,2,50%\n")


def test_a_last_row_with_a_strange_date_is_no_footer(read):
    with pytest.raises(ValueError, match="line 3, column 'time'"):
        read("time,station,NO2\nFeb 28 2021,a,1\nMrz 1 2021,a,2\n")


def test_names_that_only_look_alike_stay_apart(read):
    data = read("No,station,time,NO\n1,7,2021-01-01,5\n2,007,2021-01-01,6\n3,NA,2021-01-01,7\n")
    assert data.target.values.tolist() == ["007", "7", "NA"]
    assert (data.No.values.ravel().tolist(), data.NO.values.ravel().tolist()) == (
        [2, 1, 3],
        [6, 5, 7],
    )


def test_the_summary_accounts_for_every_row(read):
    more = "\n007,2021-03-13 02:00,NA,-\n007,2021-03-13 00:00,12.5,\nEnd of report\n"
    read(HEADER + ",UTC,ppb,hPa\n" + ROWS + more)
    assert str(read.summary).splitlines()[1:] == [
        "Rows: 9 read, 5 kept, 4 dropped "
        "(1 empty, 1 units row, 1 note or footer, 1 no valid reading)",
        "Readings: 7 added, 1 dropped (1 exact duplicate)",
    ]


def test_a_file_that_is_no_table_is_refused(read):
    with pytest.raises(ValueError, match="is it a table"):
        read(b"x" * 2**21)

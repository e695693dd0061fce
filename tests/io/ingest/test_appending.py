import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from zsr_dask.io.ingest import ingest
from zsr_dask.io.store import transaction, verify_store
from zsr_dask.io.store.reading import find_snapshot

CELLS = st.dictionaries(
    st.tuples(st.sampled_from(["b", "a", "007", "a longer name"]), st.integers(0, 60)),
    # Two readings, and the append that each comes in.
    st.tuples(*[st.none() | st.floats(-50, 50)] * 2, *[st.integers(0, 3)] * 2),
    min_size=4,
    max_size=25,
)


@settings(max_examples=10)
@given(cells=CELLS, daily=st.booleans())
def test_any_split_in_any_order_gives_the_same_store(load, cells, daily):
    # Both spans cross a clock change.
    steps = pd.date_range("2021-10-30", periods=61, freq="D" if daily else "h", tz="Europe/Madrid")
    rows = pd.DataFrame(
        [(station, steps[step], *rest) for (station, step), rest in cells.items()],
        columns=["station", "time", "NO2", "O3", "NO2 part", "O3 part"],
    )
    options = {"timezone": "Europe/Madrid", "append": True}
    short = patch.multiple(transaction, SHORTEST_CHUNK=16, LONGEST_CHUNK=16)
    with tempfile.TemporaryDirectory() as root, short:
        path, whole, split = (Path(root, name) for name in ["rows.csv", "whole", "split"])
        rows.iloc[:, :4].to_csv(path, index=False)
        ingest(path, whole, **options)
        for number in range(4):
            names = [name for name in ["NO2", "O3"] if (rows[f"{name} part"] == number).any()]
            part = {name: rows[name].where(rows[f"{name} part"] == number) for name in names}
            mine = (rows[["NO2 part", "O3 part"]] == number).any(axis=1)
            if names:
                rows[["station", "time"]].assign(**part)[mine].to_csv(path, index=False)
                ingest(path, split, **options)
        found = load(split)
        xr.testing.assert_identical(found, load(whole))
        assert verify_store(split).empty
    for (station, step), (no2, *_) in cells.items():
        stored = found.NO2.sel(target=station, time=steps[step].tz_convert(None))
        np.testing.assert_equal(float(stored), np.nan if no2 is None else no2)


ROWS = "station,time,NO2\na,2021-01-01 00:00,1\na,2021-01-01 01:00,2\n"


def test_repeating_an_ingest_changes_nothing(file, store):
    ingest(file(ROWS), store)
    version = find_snapshot(str(store)).id
    summary = ingest(file(ROWS.replace("NO2", "no2").replace("\na", "\nA")), store, append=True)
    assert (summary.readings_added, summary.readings_dropped) == (0, {"already stored": 2})
    assert find_snapshot(str(store)).id == version
    with pytest.raises(FileExistsError):
        ingest(file(ROWS), store)


def test_a_correction_is_an_explicit_choice(file, store, load):
    ingest(file(ROWS), store)
    ratified = file(ROWS.replace(",2\n", ",2.5\n"), "ratified.csv")
    with pytest.raises(ValueError, match=r"ratified.csv, line 3.*stored as 2.0 and given as 2.5"):
        ingest(ratified, store, append=True)
    assert load(store).NO2[0, 1] == 2
    assert ingest(ratified, store, append=True, on_conflict="replace").readings_replaced == 1
    assert load(store).NO2[0, 1] == 2.5


@pytest.mark.parametrize(("rule", "expected"), [("first", 2), ("last", 5), ("mean", 3.5)])
def test_conflicting_duplicates_need_a_rule(read, rule, expected):
    other = "station,time,NO2\na,2021-01-01 00:00,\na,2021-01-01 01:00,5\n"
    with pytest.raises(ValueError, match=r"2 \(.*file0.csv, line 3\) and 5 \(.*file1.csv, line 3"):
        read(ROWS, other)
    assert read(ROWS, other, duplicates=rule).NO2[0].values.tolist() == [1, expected]


def test_one_bad_file_spoils_nothing(file, store, load):
    ingest(file(ROWS), store)
    before = load(store)
    good, bad = file(ROWS.replace("01-01", "01-02")), file(ROWS.replace("2021", "2099"))
    with pytest.raises(ValueError, match="mistyped"):
        ingest([good, bad], store, append=True)
    xr.testing.assert_identical(load(store), before)
    assert not any((store / "staging").iterdir())


def test_a_cluster_gives_the_same_store_and_the_same_errors(read, client):
    files = [ROWS.replace("\na", f"\n{name}") for name in "cab"]
    xr.testing.assert_identical(read(*files, client=client), read(*files))
    with pytest.raises(ValueError, match="line 3, column 'NO2'"):
        read(*files, ROWS.replace(",2\n", ",x\n"), client=client)


@pytest.mark.parametrize("other", ["NO2", "O3"])
def test_a_conflict_names_the_file_and_line_of_its_own_station(tmp_path, other):
    def write(station, variable, value):
        text = f"station,time,{variable}\n{station},2021-01-01 00:00,1\n"
        (tmp_path / f"{station}.csv").write_text(f"{text}{station},2021-01-01 01:00,{value}\n")

    write("A", "NO2", 2), write("B", other, 2)
    ingest(tmp_path / "*.csv", tmp_path / "store", timezone="UTC")
    write("A", "NO2", 3)
    with pytest.raises(ValueError, match=r"A\.csv, line 3: New readings of 'NO2' at 'A'"):
        ingest(tmp_path / "*.csv", tmp_path / "store", append=True)

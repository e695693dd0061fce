"""Readings that an agency takes back when it ratifies them."""

import numpy as np
import pandas as pd
import pytest

from zsr_dask.io.ingest import ingest
from zsr_dask.io.ingest.summary import IngestWarning

NAN = np.nan
OPTIONS = {"flag": "flag", "valid": "V", "timezone": "UTC", "append": True}


def rows(values, flags="V", first="2024-01-01 00:00", every="h", station="a"):
    time = pd.date_range(first, periods=len(values), freq=every)
    return pd.DataFrame({"station": station, "time": time, "NO2": values, "flag": flags})


def test_a_flag_withdraws_a_reading_and_a_gap_does_not(store, load):
    ingest(rows([1, 950, 3, 4, 5]), store, **OPTIONS)
    ratified = rows([1, 950, NAN, NAN, NAN], ["V", "N", "N", "", "V"])
    with pytest.raises(ValueError, match=r"row 1: .* stored as 950.0 and is now flagged"):
        ingest(ratified, store, **OPTIONS)
    with pytest.warns(IngestWarning, match="kept, though now flagged invalid: 2"):
        ingest(ratified, store, on_conflict="keep", **OPTIONS)
    assert load(store).NO2.count() == 5
    assert "2 removed" in str(ingest(ratified, store, on_conflict="replace", **OPTIONS))
    np.testing.assert_array_equal(load(store).NO2, [[1, NAN, NAN, 4, 5]])
    assert ingest(ratified, store, **OPTIONS).readings_removed == 0


def test_a_second_instruments_valid_reading_outranks_a_flag(store):
    ingest(rows([1, 2]), store, **OPTIONS)
    assert ingest([rows([7, 8], "N"), rows([1, 2])], store, **OPTIONS).readings_removed == 0


def test_flags_withdraw_the_mean_that_they_leave_too_thin(store, load):
    ingest(rows([8] * 8, every="15min"), store, step="1h", **OPTIONS)
    ratified = rows([8] * 8, list("VVVNVVNN"), every="15min")
    ingest(ratified, store, step="1h", on_conflict="replace", **OPTIONS)
    np.testing.assert_array_equal(load(store).NO2, [[8, NAN]])


def test_files_replace_their_own_spans_and_nothing_between_them(store, load):
    ingest([rows([9] * 8).assign(O3=1), rows([9] * 8, station="b")], store, **OPTIONS)
    early, late = rows([1, 2, 3]).drop(index=1), rows([NAN, 7], first="2024-01-01 05:00")
    summary = ingest([early, late], store, on_conflict="replace-span", **OPTIONS)
    data = load(store)
    np.testing.assert_array_equal(data.NO2, [[1, NAN, 3, 9, 9, NAN, 7, 9], [9] * 8])
    assert (summary.readings_replaced, summary.readings_removed, data.O3.count()) == (3, 2, 8)

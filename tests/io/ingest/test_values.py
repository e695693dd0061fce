"""Gaps, codes, corrections, duplicates and directions."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

from zsr_dask.cli import app
from zsr_dask.io.ingest import ingest

GAP = np.nan


def rows(start="2021-03-13", freq="h", station="a", **columns):
    time = pd.date_range(start, periods=len(next(iter(columns.values()))), freq=freq)
    return pd.DataFrame({"station": station, "time": time, **columns})


def long(frame):
    return frame.melt(["station", "time"]).to_csv(index=False)


def test_every_row_counts_in_a_mean_but_not_its_copy_in_another_file(read):
    first, second = (
        rows(rain=rain).assign(time="2021-03-13 01:00") for rain in ([0, 0, 0, 9], [0, 6])
    )
    assert read(first, duplicates="mean").rain.item() == 2.25
    assert read.summary.readings_dropped == {"merged into a mean": 3}
    assert read(first, first.copy(), second, duplicates="mean").rain.item() == 3


def test_negative_codes_are_gaps_and_are_counted(read):
    data = read(rows(NO2=[20, -999, -999, -99, 31], flux=[-200, -160, -20, 90, 300]))
    np.testing.assert_array_equal(data.NO2[0], [20, GAP, GAP, GAP, 31])
    assert data.flux.count() == 5
    assert read.summary.readings_dropped == {"coded -999": 2, "coded -99": 1}


def test_a_code_is_judged_against_all_the_files_and_before_any_mean(read):
    assert read(rows(PM=[20, 999]), rows(station="b", PM=[870, 400])).PM.max() == 999
    assert read(rows(freq="15min", NO2=[1, 2, -999, 3]), step="1h").NO2.item() == 2


def test_a_code_in_a_small_append_is_judged_against_the_store_too(store, load):
    ingest(rows(NO2=[20, 45, 31], PM=[20, 870, 400], flux=[-160, -80, 90]), store)
    with pytest.raises(ValueError, match="'NO2' is 999, far above"):
        ingest(rows("2021-03-14", NO2=[999] * 3), store, append=True)
    ingest(rows("2021-03-14", NO2=[-99, 20], PM=[999, 20], flux=[-99, GAP]), store, append=True)
    np.testing.assert_array_equal(load(store).to_array()[:, 0, -2], [GAP, 999, -99])


def test_a_high_code_is_settled_either_way(read, store, load):
    table = rows(NO2=[20, 9999, 31])
    with pytest.raises(ValueError, match=r"row 1: 'NO2' is 9999.*missing=.*valid_range="):
        read(table)
    assert read(table, missing={"NO2": [9999]}).NO2.count() == 2
    ingest(table, store, valid_range={"NO2": (None, 10_000)})
    ingest(rows("2021-03-14", NO2=[9999, -999, 5]), store, append=True)
    assert (load(store).NO2.not_codes, load(store).NO2.count()) == ([9999], 5)


def test_a_negative_code_within_a_stated_range_is_a_reading(read):
    assert read(rows(flux=[-200, 10, 12]), valid_range={"flux": (-500, 900)}).flux.count() == 3


@pytest.mark.parametrize("layout", ["tidy", "long"])
def test_corrections_go_by_the_variable_in_any_layout(read, layout):
    table = rows(a=["NR", "< 5", 999, "off"], b=[999, 1001, 1500, "NR"], c=[-1, 2, "-", 3])
    text, options = table.to_csv(index=False), {}
    if layout == "long":
        text, options = long(table), {"variable": "variable", "value": "value"}
    data = read(
        text,
        missing={"A": [999, "off"]},
        replace={"NR": 0, "<5": 2.5, "b": {"nr": None}, "c": {-1: 0, "-": 0}},
        valid_range={"b": (900, 1100)},
        **options,
    )
    expected = [[0, 2.5, GAP, GAP], [999, 1001, GAP, GAP], [0, 2, 0, 3]]
    np.testing.assert_array_equal(data.to_array()[:, 0], expected)
    assert read.summary.readings_dropped == {"outside the valid range": 1}


def test_a_gap_in_one_column_outranks_a_replacement_in_all(read):
    data = read(rows(rain=["NR"], RH=["NR"]), missing={"RH": "NR"}, replace={"NR": 0})
    np.testing.assert_array_equal(data.to_array()[:, 0, 0], [0, GAP])


def test_lists_of_numbers_on_the_command_line(file, store, load):
    def run(*options):
        return CliRunner().invoke(app, ["ingest", str(path), str(store), *options])

    table = rows(NO2=[88, 77, 66, "<0,5", 5, 6, 7], kind=[1, 1, 1, 1, 2, 3, 1])
    path = file(table.to_csv(index=False))
    for options in ["--missing", "NO2=88,77"], ["--skip", "kind=2,3"]:
        assert "one number or several" in str((result := run(*options)).exception) + result.output
    assert run("--missing", "NO2=88, 77", "--missing", "<0,5,x,66", "--skip", "kind=2, 3").output
    assert load(store).NO2.to_series().dropna().tolist() == [7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"missing": {"NO3": 1}}, "In missing=.*Did you mean 'NO2'"),
        ({"directions": "wd"}, "In directions="),
        ({"valid_range": (0, 100)}, "lowest and the highest"),
        ({"valid_range": {"NO2": (9, 1)}}, "lowest and the highest"),
        ({"replace": {"NR": "zero"}}, "number that each word"),
        ({"skip": {"kind": "day"}}, "no column 'kind'"),
    ],
)
def test_a_slip_in_a_correction_is_named(read, options, message):
    with pytest.raises(ValueError, match=message):
        read(rows(NO2=[1]), **options)


@pytest.mark.parametrize(
    ("attrs", "encoding"),
    [
        ({"valid_min": 0.0, "valid_max": 100.1}, {"dtype": "f4"}),
        (
            {"valid_range": np.int16([0, 1001])},
            {"dtype": "i2", "scale_factor": 0.1, "_FillValue": -99},
        ),
    ],
)
def test_a_netcdf_files_own_range(read, tmp_path, attrs, encoding):
    data = rows(RH=[-3, 0, 100.1, 100.3]).set_index(["station", "time"]).to_xarray()
    data.RH.attrs = attrs
    data.to_netcdf(tmp_path / "a.nc", encoding={"RH": encoding})
    assert read(tmp_path / "a.nc").RH[0].notnull().values.tolist() == [False, True, True, False]


def test_a_direction_is_recorded_so_that_later_files_need_not_say(store, load):
    ingest(rows(theta=[990, 360]), store, directions="theta")
    ingest(rows("2021-03-13 02:00", "30min", theta=[350, 30]), store, step="1h", append=True)
    twice = rows(theta=[340, 350]).assign(time="2021-03-13 03:00")
    ingest(twice, store, duplicates="mean", append=True)
    np.testing.assert_allclose(load(store).theta[0], [GAP, 360, 10, 345])
    assert load(store).theta.is_direction == 1


def test_a_direction_by_its_cf_name_or_in_tens_of_degrees(read, tmp_path):
    data = rows(freq="30min", x=[350, 30]).set_index(["station", "time"]).to_xarray()
    data.x.attrs = {"standard_name": "wind_from_direction"}
    data.to_netcdf(tmp_path / "a.nc")
    assert read(tmp_path / "a.nc", step="1h").x.item() == 10
    found = read(rows(freq="30min", **{"Wind Dir (10s deg)": [35, 3]}), step="1h")["Wind Dir"]
    xr.testing.assert_equal(found, xr.full_like(found, 10))
    assert found.units == "degree"


def test_a_direction_in_other_units_is_never_taken_for_degrees(store, load):
    ingest(rows(wd=[35, 3], theta=[1, 2]), store, units={"wd": "10s deg"})
    with pytest.raises(ValueError, match="came in '10s deg'"):
        ingest(rows("2021-03-13 02:00", wd=[9]), store, append=True)
    ingest(rows("2021-03-13 02:00", wd=[9]), store, append=True, units={"wd": "10s deg"})
    assert load(store).wd[0].values.tolist() == [350, 30, 90]
    with pytest.raises(ValueError, match="cannot convert its 'theta'"):
        ingest([], store, append=True, units={"theta": "rad"}, directions="theta")


def test_a_correction_without_files_is_refused(store):
    ingest(rows(NO2=[88, 3]), store)
    with pytest.raises(ValueError, match="and not a store"):
        ingest([], store, append=True, missing={"NO2": 88})


def test_radiation_named_like_a_direction_is_not_erased(read):
    table = rows(DIR=range(0, 900, 20))
    with pytest.raises(ValueError, match=r"directions=\{'DIR': False\}"):
        read(table)
    assert read(table, directions={"DIR": False}).DIR.count() == 45


def test_codes_and_corrections_in_a_site_table(read):
    sites = "station,lon,height,depth\na,-99,-999,9999\nb,3.5,-12,NR\nc,4,30,4\n"
    with pytest.raises(ValueError, match="line 2, column 'depth': 'depth' is 9999"):
        read(rows(NO2=[1]), sites=sites, replace={"NR": 0})
    data = read(rows(NO2=[1]), sites=sites, replace={"NR": 0}, missing={"depth": 9999})
    expected = [[-99, 3.5, 4], [GAP, -12, 30], [GAP, 0, 4]]
    np.testing.assert_array_equal(data[["lon", "height", "depth"]].to_array(), expected)

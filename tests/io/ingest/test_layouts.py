"""One small network in every layout and kind of file."""

import datetime as dt
import gzip
import zipfile

import fsspec
import numpy as np
import openpyxl
import pandas as pd
import pytest
import xarray as xr

from zsr_dask.io.ingest import ingest
from zsr_dask.io.ingest.summary import IngestWarning

HOURS = pd.date_range("2021-03-13 23:00", periods=2, freq="h")
TIDY = pd.DataFrame(
    {"station": ["007", "007", "b", "b"], "time": [*HOURS] * 2, "NO2": [1.125, np.nan, 3, 4]}
)
CSV = TIDY.to_csv(index=False)


def check(data, units=None):
    assert data.target.values.tolist() == ["007", "b"]
    np.testing.assert_array_equal(data.time, HOURS)
    np.testing.assert_array_equal(data.NO2, [[1.125, np.nan], [3, 4]])
    assert data.NO2.attrs.get("units") == units


LONG = """\
site,utc,parameter,value,unit,validity,lat
b,2021-03-14T00:00Z,no2,4,ug/m3,1,51.5
b,2021-03-14T00:00Z,o3,0.03,ppm,1,51.5
007,2021-03-14T00:00Z,no2,fault,,-1,40
007,2021-03-13T23:00Z,no2,1.125,µg/m³,2,40
b,2021-03-13T23:00Z,NO2,3,ug/m3,1,51.50
"""
AS_LONG = {"target": "site", "time": "utc", "variable": "parameter", "value": "value"}
AS_LONG |= {"flag": "validity", "valid": [1, 2]}


def test_long(read):
    data = read(LONG, **AS_LONG, side="lat")
    check(data.rename(no2="NO2"), "ug/m3")
    assert (data.o3.units, data.lat.values.tolist()) == ("ppm", [40, 51.5])
    data = read(LONG, **AS_LONG, variables={"no2": "NO2"})
    check(data, "ug/m3")
    assert list(data.data_vars) == ["NO2"]


def test_a_flag_that_is_not_applied_is_reported(read):
    with pytest.warns(IngestWarning, match="'validity' looks like a validity flag"):
        read(LONG, **AS_LONG | {"flag": None, "valid": None}, missing="fault")


def test_flags_that_never_match_are_reported(read):
    with pytest.warns(IngestWarning, match="No reading is flagged 'V'"):
        assert read(LONG, **AS_LONG | {"valid": "V"}).no2.count() == 0


def test_wide_as_pandas_writes_it(read):
    frame = TIDY.pivot(index="time", columns="station", values="NO2").rename_axis(None)
    check(read(frame, wide="NO2"))
    check(read(frame.to_csv(), wide="NO2", time=""))


def test_wide(read):
    text = "time,b,007,day\n2021-03-13 23:00,3,1.125,Sat\n2021-03-14 00:00,4,,Sun\n"
    check(read(text, wide="NO2", units={"NO2": "ppb"}), "ppb")


def test_wide_with_a_column_of_variables(read):
    text = "date,hour,type,b,007\n20210313,23,NO2,3,1.125\n20210313,23,O3,8,9\n20210314,0,NO2,4,\n"
    check(data := read(text, time=["date", "hour"], wide="type"))
    assert data.O3[:, 0].values.tolist() == [9, 8]


def test_wide_columns_can_be_picked(read):
    text = "time,Mobile unit,007,mean\n2021-03-13 23:00,3,1.125,2\n2021-03-14 00:00,4,,4\n"
    check(read(text, wide="NO2", variables={"mobile unit": "b", "007": "007"}))


def test_a_row_per_day(read):
    text = "id;code;Y;M;D;H23;V23;H24;V24\n007;8;2021;3;13;01,125;V;000;N\nb;8;2021;3;13;3;v;4;V\n"
    options = {"target": "id", "time": ["Y", "M", "D"], "hours": "H??", "flag": "V??", "valid": "V"}
    check(read(text, **options, variable="code", variables={8: "NO2"}))
    assert read.summary.readings_dropped == {"flagged invalid": 1}
    check(read(text, **options, variables="NO2"))
    with pytest.warns(IngestWarning, match="'V23' looks like a validity flag"):
        read(text, **options | {"flag": None, "valid": None}, variable="code")


def test_a_file_per_station(read, file):
    paths = [
        file(
            f"Site: {name}\n" + rows.drop(columns="station").to_csv(index=False), f"air_{name}.csv"
        )
        for name, rows in TIDY.groupby("station")
    ]
    check(read(*paths, target_pattern="air_(.+)"))
    check(read(*paths, target_pattern="Site: (.+)"))
    assert read(paths[1], target_name="x").target.values.tolist() == ["x"]
    with pytest.raises(ValueError, match="matches neither"):
        read(*paths, target_pattern="water_(.+)")


def test_flags_and_units_beside_each_column(read):
    text = "station,time,NO2,status,unit,O3,status,unit\na,2021-01-01,1,R,ppb,2,X,ppm\n"
    data = read(text + "a,2021-01-02,3,X,ppb,4,R,ppm\n", flag="status", valid="R")
    np.testing.assert_array_equal(data.to_array()[:, 0], [[1, np.nan], [np.nan, 4]])
    assert (data.NO2.units, data.O3.units) == ("ppb", "ppm")
    assert read(text).O3.units == "ppm"
    data = read("station,time,NO2,O3,NO2_qc\na,2021-01-01,1,2,bad\n", flag="*_qc", valid="ok")
    np.testing.assert_array_equal(data.to_array().squeeze(), [np.nan, 2])


def test_units_in_the_header_or_below_it(read):
    check(read(CSV.replace("NO2", "NO2 (µg/m3)")), "µg/m3")
    check(read(CSV.replace("NO2", "NO2\n,UTC,[ppb]")), "ppb")
    check(read(CSV.replace("NO2", "NO2\n,,Nitrogen dioxide\n,,ppb\n,,Avg")), "ppb")


def test_other_units_are_an_error_that_names_both(read, file, store):
    with pytest.raises(ValueError, match=r"'ug/m3' \(.*line 2.*'ppb' \(.*line 5"):
        read(LONG.replace("µg/m³", "ppb"), **AS_LONG)
    with pytest.raises(ValueError, match=r"'ppb'.*'ug/m3'"):
        read(LONG, **AS_LONG, units={"no2": "ppb"})
    ingest(file(CSV), store, units={"NO2": "ug/m3"})
    with pytest.raises(ValueError, match="is in 'ppb', but the store has it in 'ug/m3'"):
        ingest(file(CSV.replace("NO2", "no2 [ppb]")), store, append=True)


def test_weather_from_other_files_or_shared_by_all(file, store, load):
    ingest([file(CSV), file("time,Station,TEMP\n2021-03-14,B,5\n")], store)
    ingest(file("time,sun\n2021-03-14,0.5\n"), store, shared=True, append=True)
    check(data := load(store))
    np.testing.assert_array_equal(data.TEMP, [[np.nan, np.nan], [np.nan, 5]])
    np.testing.assert_array_equal(data.sun, [np.nan, 0.5])


def test_compressed_files_folders_and_urls(read, file, tmp_path):
    check(read(file(gzip.compress(CSV.encode()), "a [1].CSV.GZ")))
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("__MACOSX/._b.csv", b"\0")
        archive.writestr("README.txt", "Hourly data\n")
        for name, rows in TIDY.groupby("station"):
            archive.writestr(f"data/{name}.csv", rows.drop(columns="station").to_csv(index=False))
    with pytest.warns(IngestWarning, match="README.txt"):
        check(read(tmp_path / "all.zip", target_pattern=".+"))
    fsspec.filesystem("memory").pipe("/network/a.csv", CSV.encode())
    check(read("memory://network/*.csv"))
    check(read("memory://network"))
    with pytest.raises(FileNotFoundError, match="No file matches"):
        read(tmp_path / "*.tsv")


@pytest.mark.parametrize("name", ["a.csv.gz", "a.zip", "a.xlsx", "a.parquet", "a.nc"])
def test_a_broken_file_is_named(read, file, name):
    with pytest.raises(ValueError, match=f"Cannot read .*{name}"):
        read(file(gzip.compress(CSV.encode())[:-20], name))


def test_dataframes_and_parquet(read, tmp_path):
    check(read(TIDY))
    local = TIDY.time.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    typed = TIDY.assign(time=local).astype({"station": "category"}).set_index("time")
    check(read(typed))
    check(read(TIDY.assign(NO2=[1.125, "No data", "3", 4])))
    typed.to_parquet(tmp_path / "a.parquet")
    check(read(tmp_path / "a.parquet", timezone="Europe/Madrid"))


def test_excel(read, tmp_path):
    book, day = openpyxl.Workbook(), dt.date(2021, 3, 13)
    for name, values in [("007", [1.125, "n/a"]), ("b", ["3,0", 4])]:
        sheet = book.create_sheet(name)
        for row in [["Hourly report"], [], ["Date", "Hour", "NO2"]]:
            sheet.append(row)
        sheet.append([day, dt.time(23), values[0]])
        sheet.append([day, dt.timedelta(hours=24), values[1]])
    book.save(tmp_path / "a.xlsx")
    check(read(tmp_path / "a.xlsx", time=["date", "hour"], target_pattern=".+"))
    sheet["C5"] = "oops"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="sheet 'b', row 5, column 'NO2'"):
        read(tmp_path / "a.xlsx", time=["date", "hour"], target_pattern=".+")


@pytest.mark.parametrize("form", ["orthogonal", "incomplete", "contiguous", "indexed", "single"])
def test_cf_netcdf(read, tmp_path, form):
    values, units = TIDY.NO2.to_numpy(), {"units": "ppb"}
    data = xr.Dataset(
        {"id": ("n", ["007", "b"], {"cf_role": "timeseries_id"}), "lat": ("n", [4, 5])}
    )
    if form in ("orthogonal", "single"):
        data = data.assign(NO2=(("t", "n"), values.reshape(2, 2).T, units), t=HOURS)
    elif form == "incomplete":
        stamps = TIDY.time.where(TIDY.NO2.notna()).to_numpy().reshape(2, 2)
        data = data.assign(
            NO2=(("n", "obs"), values.reshape(2, 2), units), t=(("n", "obs"), stamps)
        )
    else:
        data = data.assign(NO2=("obs", values, units), t=("obs", TIDY.time.to_numpy()))
        data["layout"] = {
            "contiguous": ("n", [2, 2], {"sample_dimension": "obs"}),
            "indexed": ("obs", [0, 0, 1, 1], {"instance_dimension": "n"}),
        }[form]
    for number, part in enumerate([data.isel(n=0), data.isel(n=1)] if form == "single" else [data]):
        part.to_netcdf(tmp_path / f"{number}.nc", engine="scipy" if number else "h5netcdf")
    check(found := read(tmp_path / "*.nc", timezone="Asia/Tokyo"), "ppb")
    assert (list(found.data_vars), found.lat.values.tolist()) == (["NO2", "lat"], [4, 5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variable": "NO2"}, "both variable= and value="),
        ({"flag": "status"}, "flag= and valid="),
        ({"wide": "NO2", "shared": True}, "only one of"),
        ({"timezone": "Europe/Madird"}, "Did you mean 'Europe/Madrid'"),
        ({"step": "7min"}, "divide a day"),
        ({"duplicates": "max"}, "'first', 'last', 'mean'"),
        ({"encoding": "klingon"}, "no encoding"),
        ({"variables": ["NO2", "NO3"]}, "no variable 'NO3'"),
        ({"units": {"O3": "ppb"}}, "no variable 'O3'"),
    ],
)
def test_bad_arguments(read, options, message):
    with pytest.raises(ValueError, match=message):
        read(CSV, **options)

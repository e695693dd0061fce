from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from zsr_dask.io import export
from zsr_dask.io.export import as_text, from_text, write_predictions
from zsr_dask.io.store import open_store, write_store


def test_csv_says_utc_and_reads_back(network, tmp_path, read, monkeypatch):
    monkeypatch.setattr(export, "_CSV_ROWS", 50)
    write_predictions(network.NO2.chunk(time=7), tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines[:2] == ["target,time,NO2", f"'007,2020-01-01T00:00:00Z,{network.NO2.values[0, 0]}"]
    xr.testing.assert_equal(read(tmp_path / "out.csv", target="target").NO2, network.NO2)


@pytest.mark.parametrize("label", ["007", "1e5", "=1+1", "-x", "@a", "3-4", "MAR1", "TRUE", "'a"])
def test_what_a_spreadsheet_would_change_is_marked_as_text(label):
    assert as_text(label) == f"'{label}"
    assert from_text(as_text(label)) == label


@pytest.mark.parametrize("label", ["Dongsi", "s12", "Marylebone Road", "5th Avenue", "E"])
def test_ordinary_names_are_left_alone(label):
    assert as_text(label) == label


def test_zarr_from_a_cluster_opens_in_xarray(network, store, tmp_path, client):
    write_store(network, store)
    write_predictions(open_store(store)[["NO2", "TEMP"]], tmp_path / "out.zarr", client=client)
    found = xr.open_zarr(tmp_path / "out.zarr", consolidated=False).compute()
    xr.testing.assert_identical(found, network[["NO2", "TEMP"]].assign_attrs(zsr_format=1))


def test_time_may_be_a_plain_index(tmp_path):
    write_predictions(xr.DataArray(np.eye(2), dims=("time", "target")), tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").time.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("name", ["out.csv", "out.zarr"])
def test_old_output_is_replaced_only_on_request_and_on_success(network, tmp_path, name):
    def fail(block):
        raise ZeroDivisionError

    def first():
        path = tmp_path / name
        return pd.read_csv(path).NO2[0] if name == "out.csv" else open_store(path).NO2.values[0, 0]

    ones = xr.ones_like(network.NO2)
    write_predictions(ones, tmp_path / name)
    with pytest.raises(FileExistsError, match="already exists"):
        write_predictions(ones * 2, tmp_path / name)
    broken = ones.copy(data=ones.chunk().data.map_blocks(fail, meta=ones.values))
    with pytest.raises(ZeroDivisionError):
        write_predictions(broken, tmp_path / name, overwrite=True)
    assert first() == 1
    write_predictions(ones * 2, tmp_path / name, overwrite=True)
    assert first() == 2
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_store_is_never_overwritten(network, tmp_path):
    write_store(network, tmp_path / "data.zarr")
    with pytest.raises(FileExistsError, match="is a store"):
        write_predictions(network.NO2, tmp_path / "data.zarr", overwrite=True)


def test_an_unknown_ending_is_refused(network, tmp_path):
    with pytest.raises(ValueError, match=r"\.csv or \.zarr"):
        write_predictions(network.NO2, tmp_path / "out.xlsx")


@pytest.fixture
def flagged(network):
    """Predictions with every kind of coordinate."""
    flags = {
        "applicable": ("target", [True, False, True]),
        "lon": network.lon,
        "setting": ("target", np.array(['a,"b"', "=1", None], object)),
        "extreme": (network.NO2 > 60).chunk(target=1),
        "night": network.time.dt.hour < 6,
        "level": 0.9,
    }
    return network.NO2.assign_coords(flags)


def test_csv_keeps_the_coordinates(flagged, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_CSV_ROWS", 80)
    write_predictions(flagged.rename("NO2, µg"), tmp_path / "out.csv")
    found = pd.read_csv(tmp_path / "out.csv")
    expected = flagged.drop_vars("level").to_dataframe("NO2, µg").reset_index()
    assert list(found)[:3] == ["target", "time", "NO2, µg"]
    same = ["NO2, µg", "applicable", "lon", "extreme", "night"]
    pd.testing.assert_frame_equal(found[same], expected[same], rtol=1e-14)
    assert found.setting[::40].fillna("").tolist() == ['a,"b"', "'=1", ""]
    assert len(found.columns) == 8


def test_zarr_keeps_the_coordinates(flagged, tmp_path):
    flagged = flagged.drop_vars("setting")
    write_predictions(flagged, tmp_path / "out.zarr")
    for found in (
        xr.open_zarr(tmp_path / "out.zarr", consolidated=False),
        open_store(tmp_path / "out.zarr"),
    ):
        xr.testing.assert_equal(found.NO2.compute(), flagged.compute())


@pytest.mark.filterwarnings("ignore:Object at")
@pytest.mark.parametrize("names", [["NO2"], ["NO2", "TEMP"]])
def test_where_folders_cannot_be_swapped_every_step_shows_old_or_new(
    network, tmp_path, monkeypatch, names
):
    path, seen = tmp_path / "out.zarr", []
    old = network[names].isel(time=slice(3))
    new = (old + 1).where(old.target != "b")
    write_predictions(old, path)

    def look():
        found = open_store(path).compute(scheduler="sync")
        assert found.equals(old) or found.equals(new)
        seen.append(found.equals(new))
        listed = xr.open_zarr(path, consolidated=False, chunks=None)
        assert len(names) > 1 or "NO2" in listed
        assert any(
            all(np.array_equal(listed[name], one[name], equal_nan=True) for name in listed)
            for one in (old, new)
        )

    def one_by_one(function, items):
        for item in items:
            function(item)
            if not isinstance(item, Path) and "/c" not in item:
                look()

    monkeypatch.setattr(export, "exchange", lambda *paths: False)
    for module in "io.export", "_files":
        monkeypatch.setattr(f"zsr_dask.{module}.in_parallel", one_by_one)
    write_predictions(new, path, overwrite=True)
    assert seen == sorted(seen)
    assert seen[-1]
    assert not list(path.glob("*/c/0/0"))
    assert [entry.name for entry in tmp_path.iterdir()] == ["out.zarr"]
    xr.testing.assert_equal(xr.open_zarr(path, consolidated=False), new)

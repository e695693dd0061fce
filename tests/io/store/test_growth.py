"""Small appends, the space that they take, and pruning."""

import os
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

import icechunk
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import zsr_dask as zsr
from zsr_dask.cli import app
from zsr_dask.io.store import transaction
from zsr_dask.io.store.repository import claim


def size(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def years():
    return zsr.synthetic_network(n_targets=3, days=731)[["NO2", "temperature"]].drop_attrs()


# First hour, hours, stride, targets, and the rule for conflicts.
APPEND = st.tuples(
    st.integers(0, 59),
    st.sampled_from([1, 2, 5, 30]),
    st.sampled_from([1, 3]),
    st.sets(st.sampled_from("abc"), min_size=1),
    st.sampled_from(["keep", "replace", "replace-span"]),
)


@pytest.mark.system
@settings(max_examples=12)
@given(st.lists(APPEND, min_size=4, max_size=6), st.integers(0, 99))
def test_any_appends_give_what_xarray_combines(appends, seed):
    rng, expected = np.random.default_rng(seed), None
    small = {"SHORTEST_CHUNK": 24, "LONGEST_CHUNK": 24, "FEW": 3, "RECENT_CHUNK": (1, 2, 5)}
    with tempfile.TemporaryDirectory() as store, patch.multiple(transaction, **small):
        for first, hours, stride, targets, rule in [(10, 30, 1, "ab", "keep"), *appends]:
            time = first + stride * np.arange(hours)
            values = rng.random((len(targets) + 1, hours))
            values[values < 0.1] = np.nan
            new = xr.Dataset(
                {"y": (("target", "time"), values[1:]), "sun": ("time", values[0].astype("f4"))},
                {"target": np.array(sorted(targets), object), "time": time},
            )
            zsr.write_store(new, store, append=True, on_conflict=rule)
            if rule == "replace-span":
                outside = (expected.time < time[0]) | (expected.time > time[-1])
                expected["y"] = expected.y.where(outside | ~expected.target.isin(new.target))
                expected["sun"] = expected.sun.where(outside)
            pair = (expected, new) if rule == "keep" else (new, expected)
            expected = new if expected is None else pair[0].combine_first(pair[1])
        found = zsr.open_store(store)
        xr.testing.assert_equal(found.compute(scheduler="sync"), expected)
        xr.testing.assert_equal(found.y[:, 7:19].compute(scheduler="sync"), expected.y[:, 7:19])
        assert zsr.describe_store(store).readings.y == expected.y.count()


@pytest.mark.parametrize("hour", [-1, 0, 5000], ids=["later", "earlier", "corrected"])
def test_one_hour_does_not_copy_years(years, store, load, hour):
    zsr.write_store(years.isel(time=slice(1, -1)), store)
    before, new = size(store), years.isel(time=[hour]) + 1
    zsr.write_store(new, store, append=True, on_conflict="replace")
    assert size(store) < 1.03 * before
    xr.testing.assert_equal(load(store), new.combine_first(years.isel(time=slice(1, -1))))


def test_a_withdrawn_reading_does_not_come_back_from_under_its_correction(
    network, store, load, short_chunks, few_readings
):
    data = network[["NO2"]].isel(target=[0])
    zsr.write_store(data, store)
    zsr.write_store(data.isel(time=[3]) + 1, store, append=True, on_conflict="replace")
    data.NO2[0, 3:32] = np.nan  # A part of one chunk, and the whole of the next.
    zsr.write_store(data.isel(time=[3, 31]), store, append=True, on_conflict="replace-span")
    xr.testing.assert_equal(load(store), data)


def stored_array(store, path):
    storage = icechunk.local_filesystem_storage(str(store))
    session = icechunk.Repository.open(storage).readonly_session("main")
    return zarr.open_array(session.store, path=path)


@pytest.mark.parametrize(
    "stops", [(1000, 1200, 1400), (2000, 2400, 2600)], ids=["within a chunk", "in the next chunk"]
)
def test_recent_readings_join_their_chunk_once_there_are_enough(
    years, store, load, monkeypatch, stops
):
    monkeypatch.setattr(transaction, "SHORTEST_CHUNK", 2000)
    for stop, apart in zip(stops, [False, True, False], strict=True):
        zsr.write_store(years.isel(time=slice(stop)), store, append=True)
        assert np.isfinite(stored_array(store, "_zsr/recent")[...]).any() == apart
        xr.testing.assert_equal(load(store), years.isel(time=slice(stop)))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_zarr_reads_the_chunks_and_finds_none_of_gaps(store, monkeypatch, dtype):
    monkeypatch.setattr(transaction, "SHORTEST_CHUNK", 4)
    monkeypatch.setattr(transaction, "LONGEST_CHUNK", 4)
    values = np.arange(20, dtype=dtype).reshape(2, 10)
    values[0, 3:8] = np.nan
    coords = {"target": ["a", "b"], "time": range(10)}
    zsr.write_store(xr.Dataset({"y": (("target", "time"), values)}, coords), store)
    array = stored_array(store, "y")
    np.testing.assert_array_equal(array[...], values, strict=True)
    assert array.nchunks_initialized == 5


def test_lost_recent_readings_are_missed_even_if_they_were_corrections(years, store, load):
    zsr.write_store(years.isel(time=slice(1000)), store)
    zsr.write_store(years.isel(time=[5]) + 1, store, append=True, on_conflict="replace")
    repository = icechunk.Repository.open(icechunk.local_filesystem_storage(str(store)))
    session = repository.writable_session("main")
    zarr.open_array(session.store, path="_zsr/recent")[1, 2] = np.nan
    session.commit("By another program")
    faults = zsr.verify_store(store)
    assert faults[["variable", "target"]].to_numpy().tolist() == [["temperature", "synthetic-002"]]
    with pytest.raises(ValueError, match="missing some of its recent readings"):
        load(store)


def test_pruning_frees_old_versions_and_spares_the_newest(years, store, tmp_path):
    zsr.write_store(years * 2, store)
    old = zsr.open_store(store)
    zsr.write_store(years.isel(time=slice(-1)), store, append=True, on_conflict="replace")
    zsr.write_store(years.isel(time=[-1]), store, append=True, on_conflict="replace")
    newest, before = zsr.open_store(store), size(store)

    assert zsr.prune_store(store, keep="1h").versions == 0
    xr.testing.assert_equal(old.compute(), years * 2)
    with claim(str(store)), pytest.raises(ValueError, match="Another writer"):
        zsr.prune_store(store)
    pruned = zsr.prune_store(store)
    assert pruned.versions == 2
    assert pruned.bytes == pytest.approx(before - size(store), abs=100)
    zsr.write_store(years, tmp_path / "fresh")
    assert size(store) < 1.05 * size(tmp_path / "fresh")
    xr.testing.assert_equal(newest.compute(), years)
    with pytest.raises(FileNotFoundError, match="has since been pruned"):
        old.compute()


def test_keep_spares_the_version_that_was_newest_back_then(network, store):
    for factor in 1, 2:
        zsr.write_store(network[["NO2"]] * factor, store, append=True, on_conflict="replace")
    opened, then = zsr.open_store(store), datetime.now(UTC)
    zsr.write_store(network[["NO2"]] * 3, store, append=True, on_conflict="replace")
    with patch("zsr_dask.io.store.upkeep.datetime", wraps=datetime) as clock:
        clock.now = lambda zone: then + timedelta(days=7)
        assert zsr.prune_store(store, keep="7d").versions == 1
    xr.testing.assert_equal(opened.NO2.compute(), network.NO2 * 2)


def test_keep_spares_a_version_that_was_rolled_back(network, store):
    for factor in 1, 2:
        zsr.write_store(network[["NO2"]] * factor, store, append=True, on_conflict="replace")
    opened = zsr.open_store(store)
    repository = icechunk.Repository.open(icechunk.local_filesystem_storage(str(store)))
    repository.reset_branch("main", list(repository.ancestry(branch="main"))[1].id)
    assert zsr.prune_store(store, keep="30minutes").bytes == 0
    xr.testing.assert_equal(opened.NO2.compute(), network.NO2 * 2)
    assert zsr.prune_store(store).bytes > 0


def test_only_our_stale_partial_files_are_pruned(network, store, tmp_path):
    zsr.write_store(network, store)
    stale = ["model.zsr.0123abcd.partial", "p.zarr.0123abcd.partial/NO2/c/0", "store/staging/x/0"]
    kept = ["notes.partial", "out/fit.zsr.0123abcd.partial", "q.zarr.0123abcd.partial/zarr.json"]
    young = ["new.csv.0123abcd.partial", "q.zarr.0123abcd.partial/NO2/c/0"]
    for name in stale + kept + young:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
        if name not in young:
            os.utime(tmp_path / name, (1e9, 1e9))
    assert "partial files deleted: 2" in CliRunner().invoke(app, ["prune", str(store)]).output
    assert [name for name in stale + kept + young if (tmp_path / name).exists()] == kept + young
    assert zsr.prune_store(tmp_path / "out").partial_files == 1


@pytest.mark.parametrize("keep", ["7", "soon", "-1d", "3 fortnights", "3m", "3M", 7])
def test_an_unclear_keep_is_refused(store, keep):
    with pytest.raises(ValueError, match="such as '12h'"):
        zsr.prune_store(store, keep)

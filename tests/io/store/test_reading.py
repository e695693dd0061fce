import pickle
import shutil
from pathlib import Path

import dask
import icechunk
import numpy as np
import pytest
import xarray as xr
import zarr

from tests.pages import ROOT, blocks
from zsr_dask.io.export import write_predictions
from zsr_dask.io.store import describe_store, open_store, prune_store, verify_store, write_store


def recipe(word):
    """The block of Python in docs/store.md that has this word."""
    return next(block for block in blocks("docs/store.md") if word in block)


def edit(store, change):
    repository = icechunk.Repository.open(icechunk.local_filesystem_storage(str(store)))
    session = repository.writable_session("main")
    change(zarr.open_group(session.store))
    session.commit("By another program")


def test_opening_computes_nothing_and_names_are_stable(network, store):
    write_store(network, store)
    with dask.config.set(scheduler=lambda *args, **kwargs: pytest.fail("computed")):
        data = open_store(store)
    assert data.NO2.chunks == ((1, 1, 1), (40,))
    assert isinstance(data.lon.data, np.ndarray)
    assert data.encoding["source"] == str(store)
    assert data.NO2.data.name == open_store(store).NO2.data.name
    assert len(pickle.dumps(data.NO2.data)) < 5000


@pytest.mark.parametrize("time", [7, slice(15, 33), slice(None, None, -3), slice(3, 3), [30, 2]])
def test_any_selection(network, store, short_chunks, time):
    write_store(network, store)
    picked = {"time": time, "target": [2, 0]}
    xr.testing.assert_identical(open_store(store).isel(picked).compute(), network.isel(picked))


def test_an_open_dataset_does_not_change(network, store):
    write_store(network, store)
    before = open_store(store)
    write_store(network[["NO2"]] + 1, store, append=True, on_conflict="replace")
    xr.testing.assert_identical(before.compute(), network)
    assert open_store(store).NO2.data.name != before.NO2.data.name


def test_the_recipe_works_without_this_package(network, tmp_path, monkeypatch, few_readings):
    monkeypatch.chdir(tmp_path)
    write_store(network.isel(target=[1, 2], time=slice(1, 39)), "network.zarr")
    write_store(network, "network.zarr", append=True)
    names = {}
    exec(recipe("icechunk.Repository"), names)
    found = names["data"].compute()
    assert names["recent"].count() > 0
    xr.testing.assert_equal(found.drop_vars("setting"), network.drop_vars("setting"))
    assert found.setting.values.tolist() == ["urban", "rural", ""]


def test_a_store_of_format_1_still_opens_and_grows(network, store, load, few_readings):
    shutil.copytree(ROOT / "tests/samples/store-format-1", store)
    data = load(store)
    assert data.NO2.values.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert data.setting.values.tolist() == ["urban", "rural"]
    assert (data.timezone, str(data.time.values[2])[:16]) == ("Europe/Madrid", "2019-12-31T23:00")
    assert verify_store(store).empty
    for hours in slice(1), slice(None):
        write_store(network.isel(time=hours), store, append=True)
        xr.testing.assert_equal(load(store).NO2[:, 3:], network.NO2[:, hours])
    assert load(store).NO2[:2, :3].values.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert verify_store(store).empty


def test_a_store_of_format_2_still_opens_and_grows(network, store, load):
    shutil.copytree(ROOT / "tests/samples/store-format-2", store)
    expected = np.arange(2 * 302.0).reshape(2, 302)
    expected[1, 7] = -1
    np.testing.assert_array_equal(load(store).NO2, expected)
    write_store(network, store, append=True)
    np.testing.assert_array_equal(load(store).NO2[:2, :302], expected)
    assert verify_store(store).empty


def test_a_store_in_icechunks_format_2_is_used_or_explained(network, store, load):
    shutil.copytree(ROOT / "tests/samples/store-icechunk-2", store)
    if icechunk.__version__.startswith("1."):
        for use in [open_store, lambda path: write_store(network, path, append=True)]:
            with pytest.raises(ValueError, match=r"Icechunk's format 2.*Python 3\.12"):
                use(store)
        return
    write_store(network, store, append=True)
    assert prune_store(store).versions == 1
    assert load(store).NO2[:2, :3].values.tolist() == [[1, 2, 3], [4, 5, 6]]
    xr.testing.assert_equal(load(store).NO2[:, 3:], network.NO2)


def test_a_new_store_has_the_format_that_icechunk_1_reads(network, store):
    write_store(network, store)
    assert (store / "refs").is_dir()
    assert not (store / "repo").exists()


def test_a_newer_format_is_refused(network, store):
    write_store(network, store)
    edit(store, lambda group: group.attrs.update(zsr_format=3))
    for use in [open_store, lambda path: write_store(network, path, append=True)]:
        with pytest.raises(ValueError, match=r"has format 3.*Upgrade"):
            use(store)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_plain_zarr_folder_opens(network, store, load, zarr_format):
    network = network.assign(setting=network.setting.fillna("park"))
    network.transpose().to_zarr(store, consolidated=False, zarr_format=zarr_format)
    xr.testing.assert_identical(load(store), network)
    assert describe_store(store).readings.to_dict() == {"NO2": 90, "TEMP": 120, "sun": 40}
    with pytest.raises(FileExistsError, match="plain zarr folder"):
        write_store(network, store, append=True)


@pytest.mark.parametrize(
    ("zarr_format", "packing", "lost"),
    [
        (3, {"dtype": "int16", "scale_factor": 0.1, "_FillValue": -9999}, "NO2/c/0/0"),
        (3, {"dtype": "int16", "_FillValue": -9999, "shards": (1, 40)}, "NO2/c/0/0"),
        (3, {"_FillValue": -9999.0, "fill_value": 0.0}, "NO2/c/0/0"),
        (2, {"_FillValue": None}, "NO2/0.0"),
        (3, {}, "time/c/0"),
        (3, {}, "target/c/0"),
    ],
)
def test_a_lost_chunk_of_plain_zarr_is_never_made_up(
    network, store, load, zarr_format, packing, lost
):
    encoding = {"NO2": packing | {"chunks": (1, 40)}}
    network[["NO2"]].to_zarr(store, consolidated=False, zarr_format=zarr_format, encoding=encoding)
    xr.testing.assert_allclose(load(store).NO2, network.NO2, atol=0.5)
    (store / lost).unlink()
    with pytest.raises(ValueError, match=f"the chunk {lost} is not there"):
        load(store)


def test_a_lost_chunk_of_predictions_reads_as_gaps_or_is_an_error(network, store, load):
    write_predictions(network.NO2, store := store.with_suffix(".zarr"))
    (store / "NO2/c/0/0").unlink()
    assert load(store).NO2.count("time").values.tolist() == [0, 10, 40]
    write_predictions(xr.zeros_like(network.NO2, int), store := store.with_name("counts.zarr"))
    assert not load(store).NO2.any()
    (store / "NO2/c/0/0").unlink()
    with pytest.raises(ValueError, match="is not there"):
        load(store)


def test_what_is_no_store_is_named_and_not_created(tmp_path, file):
    for path in [tmp_path / "absent", tmp_path, file("a,b\n")]:
        with pytest.raises(FileNotFoundError, match="There is no store at"):
            open_store(path)
    assert not (tmp_path / "absent").exists()


def test_a_store_that_has_lost_its_branch_is_damaged_and_not_absent(network, store):
    write_store(network, store)
    (store / "refs/branch.main/ref.json").unlink()
    for action in open_store, prune_store, lambda at: write_store(network, at, append=True):
        with pytest.raises(ValueError, match=r"is damaged.*Restore a copy"):
            action(store)


def test_a_process_that_cannot_see_the_store_says_so(network, store):
    write_store(network, store)
    sent = pickle.dumps(open_store(store).NO2.data)
    store.rename(store.with_name("elsewhere"))
    array = pickle.loads(sent)
    with pytest.raises(FileNotFoundError, match="cannot see the store"):
        array.compute()
    assert not store.exists()


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("harm", [Path.unlink, flip, lambda path: path.write_bytes(b"x" * 9)])
def test_a_harmed_chunk_is_found_and_never_read_as_gaps(network, store, harm):
    write_store(network[["NO2"]].isel(target=[0]), store)
    assert verify_store(store).empty
    harm(max((store / "chunks").iterdir(), key=lambda path: path.stat().st_size))
    faults = verify_store(store)
    assert faults[["variable", "target"]].to_numpy().tolist() == [["NO2", "007"]]
    assert faults.end[0] == network.time.values[-1]
    with pytest.raises(ValueError, match="a chunk of 'NO2' at '007'"):
        open_store(store).NO2.compute()
    with pytest.raises(ValueError, match="a chunk of 'NO2' at '007'"):
        write_store(network, store, append=True)


def test_a_chunk_that_another_program_removed_is_missed(network, store):
    write_store(network, store)
    edit(store, lambda group: group["TEMP"].set_basic_selection((2, ...), np.nan))
    assert verify_store(store)[["target", "fault"]].to_numpy().tolist() == [["c", "missing"]]
    with pytest.raises(ValueError, match="is missing"):
        open_store(store).TEMP.compute()


@pytest.mark.parametrize("part", ["manifests", "snapshots"])
def test_damaged_bookkeeping_is_an_error(network, store, load, part):
    write_store(network, store)
    for path in (store / part).iterdir():
        path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(ValueError, match="damaged"):
        load(store)

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import get_worker

from zsr_dask.cluster import passes
from zsr_dask.io.store import describe_store, open_store, verify_store, write_store
from zsr_dask.io.store.reading import find_snapshot


@pytest.fixture(autouse=True)
def _several_chunks(short_chunks):
    pass


def test_everything_comes_back(network, store, load):
    write_store(network, store)
    found = load(store)
    xr.testing.assert_identical(found, network)
    assert found.TEMP.dtype == "f4"
    assert describe_store(store).loc["NO2"].tolist() == ["µg/m3", 3, 90, 0.75]


@pytest.mark.parametrize("chunks", [{"target": 1}, {"time": 9}, "persisted"])
def test_lazy_data_is_written_by_the_workers(network, store, load, client, chunks, monkeypatch):
    monkeypatch.setattr(passes, "BATCH_BYTES", 1)
    lazy = network.chunk({"target": 2} if chunks == "persisted" else chunks)
    lazy = client.persist(lazy) if chunks == "persisted" else lazy
    # Anywhere but on a worker, get_worker raises.
    checked = lazy.NO2.data.map_blocks(lambda part: get_worker() and part, meta=network.NO2.values)
    lazy["NO2"].data = checked
    write_store(lazy, store, client=client)
    xr.testing.assert_identical(load(store), network)


def test_a_shared_step_is_computed_once(network, store, load, monkeypatch):
    monkeypatch.setattr(passes, "BATCH_BYTES", 1)
    calls = []
    values = network.NO2.values
    whole = da.ones((3, 40), chunks=-1).map_blocks(lambda _: calls.append(1) or values, meta=values)
    write_store(network.assign(NO2=network.NO2.copy(data=whole)), store)
    xr.testing.assert_identical(load(store), network)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "first",
    [
        {"time": slice(0, 20)},
        {"time": slice(25, None)},
        {"time": slice(None, None, 4)},
        {"target": [0, 2]},
    ],
    ids=["later", "earlier", "finer", "new station"],
)
def test_appending_aligns_on_labels(network, store, load, first):
    write_store(network.isel(first).drop_vars(["TEMP", "lon"]), store)
    write_store(network[["TEMP"]].isel(target=[2]), store, append=True)
    xr.testing.assert_equal(load(store).NO2.sel(network.isel(first).coords), network.NO2[first])
    backwards = slice(None, None, -1)
    write_store(network.isel(target=backwards, time=backwards), store, append=True)
    xr.testing.assert_identical(load(store), network)
    assert verify_store(store).empty


def test_finer_stamps_and_longer_names_are_kept_whole(network, store, load):
    write_store(network.assign_coords(target=np.array(["a", "b", "c"])), store)
    when, name = pd.Timestamp("2020-01-03 00:00:01"), "a much longer name, " * 9
    more = xr.Dataset({"NO2": (("target", "time"), [[5]])}, {"target": [name], "time": [when]})
    write_store(more, store, append=True)
    assert load(store).NO2.sel(target=name, time=when) == 5


def test_an_unsorted_order_of_targets_is_kept(network, store, load):
    write_store(network.isel(target=[2, 0]), store)
    write_store(network, store, append=True)
    xr.testing.assert_identical(load(store), network.isel(target=[2, 0, 1]))


def test_zone_aware_times_are_stored_in_utc(network, store, load):
    local = network.get_index("time").tz_localize("UTC").tz_convert("Europe/Madrid")
    write_store(network.assign_coords(time=local).drop_attrs(deep=False), store)
    xr.testing.assert_identical(load(store), network)


def test_plain_indexes_whole_numbers_and_compass_points(store, load):
    dims = ("target", "time")
    write_store(xr.Dataset({"n": (dims, [[1, 2]]), "wd": (dims, [["E", "calm"]])}), store)
    found = load(store)
    assert (found.target.values.tolist(), found.time.values.tolist()) == (["0"], [0, 1])
    np.testing.assert_array_equal(found.to_array(), [[[1, 2]], [[90, np.nan]]])


def test_repeats_and_gaps_change_nothing(network, store):
    write_store(network, store)
    version = find_snapshot(str(store)).id
    write_store(open_store(store), store, append=True)
    write_store(network[["NO2"]].astype("f4"), store, append=True)
    write_store(network[["NO2"]] * np.nan, store, append=True, on_conflict="replace")
    assert find_snapshot(str(store)).id == version


@pytest.mark.parametrize("name", ["NO2", "sun", "lon"])
def test_corrections_are_an_explicit_choice(network, store, load, name):
    write_store(network, store)
    changed = network.assign({name: network[name].copy(data=network[name] + 1)})
    with pytest.raises(ValueError, match=f"'{name}'.* stored as .* given as .*on_conflict"):
        write_store(changed, store, append=True)
    write_store(changed, store, append=True, on_conflict="keep")
    xr.testing.assert_identical(load(store), network)
    write_store(changed, store, append=True, on_conflict="replace")
    xr.testing.assert_identical(load(store), changed)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.assign(NO2=d.NO2.assign_attrs(units="ppb")), "'ppb'.*'µg/m3'"),
        (lambda d: d.assign(new=d.NO2 * np.inf), "'new' holds infinite"),
        (lambda d: d.assign(sun=d.NO2), "'sun' over"),
        (lambda d: d[["NO2"]].rename(NO2="lon"), "both side information"),
        (lambda d: d.assign(lon=d.setting), "'lon' is text"),
        (lambda d: d.rename(NO2="a/b"), "named 'a/b'"),
        (lambda d: d.isel(target=[1, 1]), "'target' repeats 'b'"),
        (lambda d: d.isel(time=[1, 1]), "'time' repeats"),
        (lambda d: d.rename(target="station"), "dimensions 'target' and 'time'"),
        (lambda d: d.drop_vars("time"), "plain index"),
    ],
)
def test_a_refused_append_loses_nothing(network, store, load, spoil, message):
    write_store(network, store)
    with pytest.raises(ValueError, match=message):
        write_store(spoil(network), store, append=True)
    xr.testing.assert_identical(load(store), network)


def test_nothing_that_exists_is_written_over(network, store, file):
    write_store(network, store)
    with pytest.raises(FileExistsError, match="append=True"):
        write_store(network, store)
    notes = file("notes\n")
    for path in [notes, notes.parent]:
        with pytest.raises(FileExistsError, match="not a store"):
            write_store(network, path, append=True)
    assert notes.read_text() == "notes\n"


def test_a_failed_first_write_leaves_nothing(network, store):
    with pytest.raises(ValueError, match="infinite"):
        write_store(network.assign(NO2=network.NO2 * np.inf), store)
    assert not store.exists()


def series(name, values, start="2020-01-01", freq="h", **attrs):
    time = pd.date_range(start, periods=len(values), freq=freq)
    return xr.Dataset({name: ("time", np.array(values, float), attrs)}, {"time": time})


def test_a_shared_series_or_side_information_can_come_alone(network, store, load):
    write_store(network.drop_vars(["sun", "lon"]), store)
    write_store(network[["sun"]], store, append=True)
    write_store(network[["lon"]], store, append=True)
    xr.testing.assert_identical(load(store), network)


@pytest.mark.parametrize("steps", [("h", "D"), ("3D", "h")])
def test_days_and_hours_do_not_share_a_variable(store, steps):
    write_store(series("NO2", [1, 2, 3], freq=steps[0]), store)
    with pytest.raises(ValueError, match="one value a day"):
        write_store(series("NO2", [1, 2, 3], "2021", steps[1]), store, append=True)


@pytest.mark.parametrize("minutes", [30, 15])
def test_weather_is_interpolated_to_hours_that_begin_elsewhere(store, load, minutes):
    write_store(series("NO2", [1, 2, 3], f"2020-01-01 00:{minutes}"), store)
    weather = series("t2m", [0, 60, 120, 180]).merge(series("wd", [350, 10, 350, 10]))
    for _ in range(2):
        write_store(weather.chunk(time=2), store, append=True)
    assert load(store).t2m.values.tolist() == [minutes, minutes + 60, minutes + 120]
    assert np.cos(np.radians(load(store).wd)).min() > 0.99
    with pytest.raises(ValueError, match="no row would have both"):
        write_store(series("NO2", [1, 2, 3], "2021"), store, append=True)


def test_new_units_do_not_label_stored_readings(store, load):
    write_store(series("NO2", [22]).merge(series("O3", [np.nan])), store)
    with pytest.raises(ValueError, match=r"no units.*units=\{'NO2': 'ppm'\}"):
        write_store(series("NO2", [0.01], "2021", units="ppm"), store, append=True)
    write_store(series("O3", [0.01], "2021", units="ppm"), store, append=True)
    assert load(store).O3.units == "ppm"


def test_a_code_is_no_direction_and_radiation_is_no_code(store, load):
    write_store(series("wd", [360, 990]), store)
    np.testing.assert_array_equal(load(store).wd, [360, np.nan])
    with pytest.raises(ValueError, match="is_direction=0"):
        write_store(series("DIR", range(0, 900, 20)), store, append=True)
    write_store(series("DIR", range(0, 900, 20), is_direction=0), store, append=True)
    assert load(store).DIR.max() == 880

import logging
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import dask
import numpy as np
import pandas as pd
import pytest
from dask.sizeof import sizeof
from distributed.protocol.pickle import dumps
from hypothesis import given
from hypothesis import strategies as st

import zsr_dask as zsr
from tests.networks import no2_problem
from zsr_dask.cluster import executor as memory
from zsr_dask.cluster.executor import Capacity, LocalExecutor, least_memory, open_executor
from zsr_dask.data.loading import _Loader, problem_batches


def test_spreading_is_chosen_logged_and_gives_the_same_fit(small_store, client, caplog):
    problem = no2_problem(zsr.open_store(small_store))
    with caplog.at_level(logging.INFO, "zsr_dask"):
        whole = zsr.DSIL().fit(problem, client=client)
        assert "a whole fit in each task" in caplog.text
        with dask.config.set({"zsr.cache-limit": 0}):
            spread = zsr.DSIL().fit(problem, client=client)
        assert "Spreading each fit" in caplog.text
    pd.testing.assert_frame_equal(whole.coef_, spread.coef_, rtol=1e-12)


def test_the_size_of_batches_changes_small_fits_only_by_rounding(small_network, monkeypatch):
    def errors():
        return zsr.search(zsr.DSIL(), no2_problem(small_network), {"C": [1e-3, 1e-1]}).tuning.mse

    expected = errors()
    monkeypatch.setattr("zsr_dask.data.loading._LEAST_BYTES", 2**23)
    np.testing.assert_allclose(errors(), expected, rtol=1e-13)


def test_one_reading_of_a_batch_serves_every_fold_and_path(small_network, monkeypatch):
    loads, load = [], _Loader.__call__
    monkeypatch.setattr(_Loader, "__call__", lambda self: loads.append(1) or load(self))

    def count(grid, cache):
        loads.clear()
        with dask.config.set({"zsr.cache-limit": cache}):
            zsr.search(zsr.DSIL(), no2_problem(small_network.chunk(target=1)), grid)
        return len(loads)

    assert count({"C": [0.01, 1]}, "1GB") == 5
    assert count({"side_scale": [0.5, 0.7, 1, 1.5, 2, 3]}, 0) < 2 * count(None, 0)


@given(st.integers(1, 16), st.integers(0, 2**28), st.floats(1, 20))
def test_kept_data_leaves_a_worker_room_to_work(threads, batch, times_the_least):
    least = least_memory(threads, batch)
    capacity = Capacity(3, 3 * threads, int(times_the_least * least))
    assert 0.8 * least + capacity.spare(batch) == pytest.approx(0.9 * capacity.memory)


def test_a_batch_weighs_what_it_was_expected_to(small_network):
    problem = zsr.Problem(small_network.fillna(20), "NO2", [zsr.RunningMeans("wind_speed")])
    groups = np.zeros(len(problem.time), int)
    for batch in problem_batches(problem, groups, LocalExecutor()):
        assert sum(map(sizeof, batch.load(*batch.needs))) == pytest.approx(batch.nbytes, rel=0.01)


def test_no_rows_travel_in_tasks_or_to_the_client(client, tmp_path, monkeypatch):
    sizes, submit, gather = [], client.submit, client.gather

    def measured(value):
        sizes.append(len(dumps(value)))
        return value

    monkeypatch.setattr(client, "submit", lambda *a, **k: submit(*measured(a), **k))
    monkeypatch.setattr(client, "gather", lambda *a, **k: measured(gather(*a, **k)))

    def largest(model, store):
        sizes.clear()
        with dask.config.set({"zsr.cache-limit": 0}):
            zsr.search(model, no2_problem(zsr.open_store(tmp_path / store)), client=client)
        return max(sizes)

    data = zsr.synthetic_network(6, 3000)
    zsr.write_store(data, tmp_path / "longer.zarr")
    zsr.write_store(data := data.isel(time=slice(1500 * 24)), tmp_path / "long.zarr")
    assert largest(zsr.DSIL(side_scale=1.0), "long.zarr") < data.NO2[0].nbytes / 2
    # A station effect holds tables of its errors' quantiles, with a limit to their size.
    model = zsr.DSIL(loss="squared")
    assert largest(model, "longer.zarr") < 1.25 * largest(model, "long.zarr")


def test_the_current_client_is_the_default(client):
    with open_executor(None) as executor:
        assert executor.capacity.workers == 1
    with client.as_current(), open_executor(None) as executor:
        assert executor.capacity.workers == 2


def test_large_matrices_wait_for_room():
    pair = Barrier(2, timeout=60)

    def hold(_):
        with memory.reserve(40, room=100):
            pair.wait()
            return memory._reserved

    with ThreadPoolExecutor(6) as pool:
        assert max(pool.map(hold, range(6))) == 80


@pytest.mark.parametrize("model", [zsr.DSIL(), zsr.DSIL(loss="squared", solver="gram")], ids=repr)
def test_inputs_are_never_written_to(small_network, model):
    data = small_network.isel(time=slice(100)).copy(deep=True)
    for variable in data.data_vars.values():
        variable.values.flags.writeable = False
    assert np.isfinite(model.fit(no2_problem(data)).predict(data)).any()

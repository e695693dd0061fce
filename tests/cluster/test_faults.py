import signal
import time

import dask
import pandas as pd
import pytest

import zsr_dask as zsr
from tests.clusters import local_client, start_worker
from tests.networks import no2_problem

pytestmark = pytest.mark.cluster

GRID = {"C": [1e-3, 1e-2, 1e-1, 1]}
# A cache of 600 kB holds some batches and not others, so each fit is spread over the workers.
# Spread fits go in step, so there a second C is enough for work to be left after the first fit.
PLACEMENTS = pytest.mark.parametrize(
    ("cache", "grid"),
    [(None, GRID), ("600kB", {"C": [1e-3, 1]})],
    ids=["whole fits", "spread fits"],
)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Fleet:
    """Worker processes that no nanny restarts."""

    def __init__(self, client):
        self.client, self.processes = client, []

    def grow_to(self, count):
        while len(self.processes) < count:
            self.processes.append(start_worker(self.client.scheduler.address))
        wait_until(lambda: len(self.client.nthreads()) == count)

    def shrink_to(self, count):
        while len(self.processes) > count:
            self.processes[0].kill()
            self.processes.pop(0).join()
        wait_until(lambda: len(self.client.nthreads()) == count)


@pytest.fixture(scope="module")
def fleet():
    with local_client(n_workers=0) as client:
        yield (fleet := Fleet(client))
        fleet.shrink_to(0)


@pytest.fixture
def run(small_store):
    def run(client, grid, cache=None):
        with dask.config.set({"zsr.cache-limit": cache}):
            found = zsr.search(
                zsr.DSIL(), no2_problem(zsr.open_store(small_store)), grid, client=client
            )
        return pd.concat([found.tuning.mse, found.best_model.coef_.stack()])

    return run


@PLACEMENTS
@pytest.mark.parametrize(
    "sizes", [(2, 1, 1), (1, 1, 2), (2, 0, 1)], ids=["killed", "joined", "to zero and back"]
)
def test_workers_that_come_and_go_change_nothing(run, fleet, after_fits, cache, grid, sizes):
    expected = run(None, grid)
    fleet.grow_to(max(sizes[0], len(fleet.processes)))
    fleet.shrink_to(sizes[0])
    before = set(fleet.client.nthreads())
    after_fits(1, lambda: (fleet.shrink_to(sizes[1]), fleet.grow_to(sizes[2])))
    pd.testing.assert_series_equal(run(fleet.client, grid, cache), expected, rtol=1e-12)
    assert set(fleet.client.nthreads()) != before


@PLACEMENTS
def test_ctrl_c_cancels_the_tasks(run, client, after_fits, cache, grid):
    after_fits(1, lambda: signal.default_int_handler(signal.SIGINT, None))
    before = set(client.cluster.scheduler.tasks)
    # Holding the traceback keeps every future alive, as an interactive session does.
    with pytest.raises(KeyboardInterrupt) as held:
        run(client, grid, cache)
    wait_until(lambda: set(client.cluster.scheduler.tasks) <= before)
    assert held.tb is not None

"""Large networks, read from a store by worker processes."""

import logging
from collections.abc import Callable
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import dask
import psutil
from distributed import Client
from threadpoolctl import threadpool_limits

import zsr_dask as zsr
from benchmarks.common import (
    C_GRID,
    TEN_YEARS,
    Figures,
    arrays,
    clocks,
    cluster,
    country,
    one_pass,
    peak_megabytes,
    pin_to,
    stored,
    timed,
    worker_megabytes,
)


class _PassCounter(logging.Handler):
    passes = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.passes += 1


def _cost(client: Client, work: Callable[[], Any]) -> tuple[Figures, Any]:
    """The seconds, passes after the first reading, and tasks of some work; and its result."""
    logger, counter = logging.getLogger("zsr_dask.cluster.passes"), _PassCounter()
    logger.setLevel(logging.DEBUG)
    logger.addHandler(counter)
    before = client.cluster.scheduler.n_tasks
    seconds, result = timed(work)
    logger.removeHandler(counter)
    tasks = client.cluster.scheduler.n_tasks - before
    return {"seconds": seconds, "passes": counter.passes, "tasks": tasks}, result


def _fit(client: Client, problem: zsr.Problem) -> Figures:
    cost, model = _cost(client, lambda: zsr.DSIL(side_scale=1.0).fit(problem, client=client))
    return cost | {"relative gap": model.duality_gap_ / model.objective_}


def _nested(client: Client, problem: zsr.Problem) -> Figures:
    model = zsr.DSIL(loss="squared", side_scale=1.0)
    cost, result = _cost(
        client, lambda: zsr.cross_validate(model, problem, {"C": C_GRID}, client=client)
    )
    return cost | {"relative MSE": result.relative_mse}


def rows(folder: Path) -> Figures:
    """An ε-insensitive fit to 2 and to 20 million rows, with 20 MB of cache on each worker."""
    table = []
    for m in 23, 230:
        problem = stored(folder, m, TEN_YEARS)
        with cluster(2) as client, dask.config.set({"zsr.cache-limit": "20MB"}):
            cost = _fit(client, problem)
            table.append({"rows": m * TEN_YEARS, **cost, "worker MB": worker_megabytes(client)})
    small, large = table
    ratios = {f"{name} ratio": large[name] / small[name] for name in ("seconds", "worker MB")}
    return {"table": table, **ratios}


def _passes(core: int, start: Any) -> float:
    pin_to(core)
    X = arrays(20, 50_000)[0]
    with threadpool_limits(1):
        start.wait()
        return timed(lambda: [one_pass(X) for _ in range(40)])[0]


def _numpy_gain() -> float:
    """The work that two independent NumPy processes do, over what one does in the same time."""
    seconds = []
    for count in 1, 2:
        # New processes each time, since one that is pinned cannot move to another core.
        with get_context("spawn").Manager() as shared, get_context("spawn").Pool(count) as pool:
            start = shared.Barrier(count)
            seconds.append(max(pool.starmap(_passes, [(n, start) for n in range(count)], 1)))
    return 2 * seconds[0] / seconds[1]


def workers(folder: Path) -> Figures:
    """A fit to 20 million rows, all cached, on one worker and on two, each with its own core."""
    problem, figures = stored(folder, 230, TEN_YEARS), {}
    for count in 1, 2:
        with cluster(count, "10GB", pin=True) as client:
            figures[f"seconds on {count}"] = _fit(client, problem)["seconds"]
    ours, plain = figures["seconds on 1"] / figures["seconds on 2"], _numpy_gain()
    return figures | {"speed-up": ours, "NumPy's speed-up": plain, "ratio": ours / plain}


def _both(problem: zsr.Problem, memory: str) -> Figures:
    with cluster(2, memory) as client:
        started = {process.pid for process in psutil.Process().children()}
        return {
            "nested squared": _nested(client, problem),
            "one fit": _fit(client, problem),
            "worker MB": worker_megabytes(client),
            "workers restarted": len({p.pid for p in psutil.Process().children()} - started),
            "client and scheduler MB": peak_megabytes(),
        }


def national(folder: Path) -> Figures:
    """100 million rows, 1,140 targets for ten years, on two workers of 2 GB."""
    return _both(stored(folder, 1140, TEN_YEARS), "2GB")


def rich(folder: Path) -> Figures:
    """500 targets of 10,000 rows, with a_x = 20 and a_s = 200, on two workers of 4 GB."""
    return _both(stored(folder, 500, 10_000, a_x=20, a_s=200), "4GB")


def _automatic(folder: Path, stations: int, days: int) -> Figures:
    data = zsr.open_store(country(folder, stations, days))
    weather = ["temperature", "rain", zsr.Wind("wind_speed", "wind_direction")]
    features = [*weather, zsr.Calendar(), zsr.NetworkReadings()]
    problem = zsr.Problem(data, "NO2", features, ["lon", "lat", "elevation", "traffic", "setting"])
    model = zsr.AutoDSIL()
    site = data.isel(target=[0]).drop_vars("NO2").assign_coords(target=["new"])
    with cluster(2, "2GB") as client:
        seconds, used = clocks(lambda: model.fit(problem, client=client, progress=False), client)
        memory = worker_megabytes(client)
    intervals = timed(lambda: model.predict_interval(site, readings=data).compute())[0]
    read = timed(data.compute, 2)[0]
    return {
        "stations": stations,
        "days": days,
        "seconds": seconds,
        "processor seconds": used,
        "worker MB": memory,
        "read seconds": read,
        "fit / read": seconds / read,
        "seconds for a site's intervals": intervals,
    }


def automatic(folder: Path) -> Figures:
    """AutoDSIL with the network's readings on two workers of 2 GB, up to 44 million rows."""
    table = [_automatic(folder, *size) for size in [(1000, 1826), (1000, 183), (100, 1826)]]
    ratios = {
        f"{name}, ten times the {what}": table[0][name] / smaller[name]
        for what, smaller in zip(["hours", "stations"], table[1:], strict=True)
        for name in ("seconds", "worker MB")
    }
    return {"table": table, **ratios}


def automatic_dense(folder: Path) -> Figures:
    """The same for a month of 10,000 stations."""
    return _automatic(folder, 10_000, 30)

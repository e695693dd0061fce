"""Large networks, read from a store by worker processes."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask
import psutil
from distributed import Client

import zsr_dask as zsr
from benchmarks.common import (
    C_GRID,
    Figures,
    cluster,
    peak_megabytes,
    stored,
    timed,
    worker_megabytes,
)

TEN_YEARS = 87_720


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
    cost, model = _cost(client, lambda: zsr.DSIL().fit(problem, client=client))
    return cost | {"relative gap": model.duality_gap_ / model.objective_}


def _nested(client: Client, problem: zsr.Problem) -> Figures:
    model = zsr.DSIL(loss="squared")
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


def workers(folder: Path) -> Figures:
    """The fit to 20 million rows on one worker and on two, each with one core of its own."""
    problem, table = stored(folder, 230, TEN_YEARS), []
    for memory in "2GB", "10GB":
        row: Figures = {"memory of each": memory}
        for count in 1, 2:
            with cluster(count, memory, pin=True) as client:
                row[f"seconds on {count}"] = _fit(client, problem)["seconds"]
        table.append(row | {"ratio": row["seconds on 1"] / row["seconds on 2"]})
    return {"table": table}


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

"""The work of the speed benchmarks, without their peers, in this checkout and in a release."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
from threadpoolctl import threadpool_limits

import zsr_dask as zsr
from benchmarks import networks
from benchmarks.checkouts import Side, against_release, compare
from benchmarks.common import C_GRID, TEN_YEARS, Figures, arrays, clocks, cluster, stored

Seconds = tuple[float, float]


def _on_one_thread(work: Callable[[], Any]) -> Seconds:
    with threadpool_limits(1):
        return clocks(work)


def _on_two_workers(memory: str, work: Callable[..., Any]) -> Seconds:
    with cluster(2, memory) as client:
        return clocks(partial(work, client=client), client)


def _in_memory(m: int, n: int, grid: list[float], folder: Path) -> Seconds:
    data = arrays(m, n)
    models = [zsr.DSIL(C, side_scale=1.0, solver="structured", standardize=False) for C in grid]
    return _on_one_thread(lambda: [one.fit(zsr.Problem.from_arrays(*data)) for one in models])


def _search(problem: zsr.Problem, loss: str, **client: Any) -> None:
    zsr.cross_validate(zsr.DSIL(loss=loss, side_scale=1.0), problem, {"C": C_GRID}, **client)


def _grid_search(folder: Path) -> Seconds:
    return _on_one_thread(partial(_search, networks.beijing(folder).problem("NO2"), "squared"))


def _beijing(folder: Path) -> Seconds:
    network = replace(networks.beijing(folder), data=zsr.open_store(folder / "beijing.zarr"))
    return _on_two_workers("auto", partial(_search, network.problem("NO2"), "epsilon_insensitive"))


def _gram(rows: int) -> Any:
    rng = np.random.default_rng(0)
    return zsr.gram(rng.normal(size=(rows, 12)), rng.normal(size=(rows, 16)))


def _gram_build(folder: Path) -> Seconds:
    return _on_one_thread(lambda: _gram(10_000).compute(scheduler="sync"))


def _gram_stream(folder: Path) -> Seconds:
    product = _gram(60_000) @ np.ones(60_000)
    return _on_two_workers("1GB", lambda client: client.compute(product).result())


def _fit(size: tuple[int, ...], memory: str, cache: str | None, folder: Path) -> Seconds:
    with dask.config.set({"zsr.cache-limit": cache}):
        return _on_two_workers(memory, partial(zsr.DSIL(side_scale=1.0).fit, stored(folder, *size)))


def _nested(size: tuple[int, ...], memory: str, folder: Path) -> Seconds:
    return _on_two_workers(memory, partial(_search, stored(folder, *size), "squared"))


def _table(sides: list[Side], jobs: dict[str, tuple[Callable[[Path], Seconds], int]]) -> Figures:
    table = [
        compare(name, [(pool, job, folder) for pool, folder in sides], repeats)
        for name, (job, repeats) in jobs.items()
    ]
    return {"table": table, "worst ratio": max(row["ratio"] for row in table)}


@against_release
def release(*sides: Side) -> Figures:
    """Our time over the release's, in the benchmarks that take seconds."""
    jobs = {
        "libsvm": (partial(_in_memory, 20, 400, [1]), 7),
        "liblinear": (partial(_in_memory, 20, 10_000, C_GRID), 3),
        "numpy_pass": (partial(_in_memory, 40, 50_000, [1]), 3),
        "gram_build": (_gram_build, 3),
        "rows, 2 million": (partial(_fit, (23, TEN_YEARS), "auto", "20MB"), 1),
    }
    if (networks.DATA / "beijing").is_dir():
        jobs |= {"grid_search": (_grid_search, 5), "beijing": (_beijing, 1)}
    return _table(list(sides), jobs)


@against_release
def release_large(*sides: Side) -> Figures:
    """Our time over the release's, in the benchmarks that take minutes."""
    long, wide = (230, TEN_YEARS), (500, 10_000, 20, 200)
    jobs = {
        "gram_stream": _gram_stream,
        "rows, 20 million": partial(_fit, long, "auto", "20MB"),
        "workers": partial(_fit, long, "10GB", None),
        "rich, the search": partial(_nested, wide, "4GB"),
        "rich, one fit": partial(_fit, wide, "4GB", None),
    }
    return _table(list(sides), {name: (job, 1) for name, job in jobs.items()})

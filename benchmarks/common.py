"""Made-up networks, clusters, clocks and memory readings for the benchmarks."""

import logging
import os
import resource
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import psutil
import xarray as xr
from distributed import Client

import zsr_dask as zsr

Figures = dict[str, Any]
C_GRID = [1e-3, 1e-2, 1e-1, 1, 10, 100, 1000]
TEN_YEARS, REGION = 87_720, 100
# From standard normal numbers: skewed, as pollution's noise is, or with heavy tails.
NOISES = {
    "skewed": lambda normal, rng: 0.7 * np.exp(0.5 * normal),
    "Student's t": lambda normal, rng: 0.5 * normal / np.sqrt(rng.chisquare(4, len(normal)) / 4),
}


def _lines(m: int, a_x: int, a_s: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    side = rng.normal(size=(m, a_s))
    coef = rng.normal(size=(a_s + 1, a_x + 1)) / np.sqrt((a_x + 1) * (a_s + 1))
    return side, np.column_stack([np.ones(m), side]) @ coef


def _series(line: np.ndarray, n: int, seed: int, dtype: str, noise: str = "skewed") -> np.ndarray:
    """One target's features, then its output."""
    rng = np.random.default_rng([1, seed])
    values = rng.standard_normal((len(line), n), dtype)
    values[-1] = line[0] + line[1:] @ values[:-1] + NOISES[noise](values[-1], rng)
    return values


def arrays(
    m: int, n: int, a_x: int = 12, a_s: int = 16, noise: str = "skewed"
) -> tuple[np.ndarray, ...]:
    """X (m, n, a_x), S and Y of a bilinear network, all near unit scale."""
    side, lines = _lines(m, a_x, a_s)
    values = np.stack([_series(line, n, seed, "f8", noise) for seed, line in enumerate(lines)])
    return np.ascontiguousarray(values[:, :-1].swapaxes(1, 2)), side, values[:, -1].copy()


def one_pass(X: np.ndarray) -> list[np.ndarray]:
    """X̃ᵀX̃ of each target, in plain NumPy."""
    return [(x := np.column_stack([np.ones(len(rows)), rows])).T @ x for rows in X]


def stored(folder: Path, m: int, n: int, a_x: int = 12, a_s: int = 16) -> zsr.Problem:
    """The same kind of network, hourly and in single precision, from a store that is made once."""
    path = folder / f"network-{m}x{n}-{a_x}-{a_s}.zarr"
    features, names = [f"x{i}" for i in range(a_x)], [f"s{i}" for i in range(a_s)]
    if not path.exists():
        side, lines = _lines(m, a_x, a_s)
        tasks = [dask.delayed(_series)(line, n, seed, "f4") for seed, line in enumerate(lines)]
        values = da.stack([da.from_delayed(task, (a_x + 1, n), "f4") for task in tasks])
        data = xr.Dataset(
            {name: (("target", "time"), values[:, i]) for i, name in enumerate([*features, "y"])}
            | {name: ("target", side[:, i]) for i, name in enumerate(names)},
            {
                "target": [f"t{number:04}" for number in range(m)],
                "time": pd.date_range("2010-01-01", periods=n, freq="h"),
            },
        )
        with cluster(2) as client:
            zsr.write_store(data, path.with_suffix(".new"), append=True, client=client)
        path.with_suffix(".new").rename(path)
    return zsr.Problem(zsr.open_store(path), "y", features, names)


def _region(number: int, days: int) -> xr.Dataset:
    data = zsr.synthetic_network(REGION, days, seed=number)
    data["lon"] += 0.8 * (number % 10)
    data["lat"] += 0.6 * (number // 10)
    return data.assign_coords(target=[f"{number:02}-{own:02}" for own in range(REGION)])


def country(folder: Path, stations: int, days: int) -> Path:
    """A store of adjoining synthetic networks, each with its own weather. It is made once."""
    path = folder / f"country-{stations}x{days}.zarr"
    if not path.exists():
        shutil.rmtree(new := path.with_suffix(".new"), ignore_errors=True)
        regions = (_region(number, days) for number in range(stations // REGION))
        single = [
            one.map(lambda v: v.astype("f4") if v.ndim == 2 else v, keep_attrs=True)
            for one in regions
        ]
        zsr.write_store(xr.concat(single, "target"), new, progress=False)
        new.rename(path)
    return path


def pin_to(core: int) -> None:
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, {cores[core % len(cores)]})


@contextmanager
def cluster(
    workers: int, memory: str = "auto", pin: bool = False, threads: int = 1
) -> Iterator[Client]:
    """Worker processes. Pinning keeps a lone worker's I/O threads off the other cores."""

    def import_all() -> None:
        # The package loads its parts when they are first used, which no timing should include.
        for name in zsr.__all__:
            getattr(zsr, name)

    with Client(
        n_workers=workers,
        threads_per_worker=threads,
        memory_limit=memory,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.ERROR,
        set_as_default=False,
    ) as client:
        import_all()
        client.run(import_all)
        for core, address in enumerate(client.nthreads() if pin else ()):
            client.run(pin_to, core, workers=[address])
        yield client


def timed(function: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The least seconds of some runs, and the last result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def clocks(function: Callable[[], Any], client: Client | None = None) -> tuple[float, float]:
    """The seconds of one run: by the clock, and of processor time here and on any workers."""

    def used() -> float:
        return time.process_time() + (sum(client.run(time.process_time).values()) if client else 0)

    before = used()
    return timed(function)[0], used() - before


def peak_megabytes() -> float:
    """The most memory that this process has held."""
    if sys.platform == "linux":  # There `ru_maxrss` is inherited from the parent.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def worker_megabytes(client: Client) -> float:
    return max(client.run(peak_megabytes).values())

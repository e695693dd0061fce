"""The store's speed and growth against another checkout: `python benchmarks/store.py CHECKOUT`.

Each checkout runs in a process of its own, with no cluster, and the two take turns. Set ZSR_DATA
to ingest the Beijing files rather than made-up ones of the same size.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from uuid import uuid4

STORED_HOURS = 730 * 24
# Ten of the other checkout's appends stand for all: a thousand may take 5 GB.
OTHER_APPENDS = 10


def use(checkout: str) -> None:
    sys.path.insert(0, checkout)
    warnings.simplefilter("ignore")


@cache
def network() -> Any:
    import zsr_dask as zsr

    return zsr.synthetic_network(n_targets=12, days=830)


def timed(job: str, store: Path, argument: Any = None) -> tuple[float, float]:
    """The seconds that a job takes: by the clock, and of processor time."""
    import zsr_dask as zsr

    if job == "ingest":
        shutil.rmtree(store, ignore_errors=True)
    if job == "read":  # Under a new name, so that nothing of it is cached.
        store = Path(shutil.copytree(store, store.with_name(uuid4().hex)))
    part = network().isel(time=argument) if job == "write" else None
    start = time.perf_counter(), time.process_time()
    if job == "ingest":
        when = ["year", "month", "day", "hour"]
        zsr.ingest(argument, store, time=when, timezone="Asia/Shanghai", progress=False)
    elif job == "write":
        zsr.write_store(part, store, append=True, progress=False)
    elif job == "prune":
        zsr.prune_store(store)
    else:
        zsr.open_store(store).compute(scheduler="sync")
    seconds = time.perf_counter() - start[0], time.process_time() - start[1]
    if job == "read":
        shutil.rmtree(store)
    return seconds


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def compare(label: str, calls: list[tuple[Any, ...]], repeats: int = 7) -> None:
    """Print the first call's least time over the second's."""
    runs = [[pool.submit(timed, *job).result() for pool, *job in calls] for _ in range(repeats)]
    ours, theirs = ([min(run[side][clock] for run in runs) for clock in (0, 1)] for side in (0, 1))
    print(
        f"{label}: {ours[0] / theirs[0]:.2f} by the clock ({ours[0]:.3f} s), "
        f"{ours[1] / theirs[1]:.2f} in processor time",
        flush=True,
    )


def speed(ours: Any, theirs: Any, root: Path) -> None:
    from benchmarks.ingest import network as beijing
    from benchmarks.ingest import write_files

    data = Path(os.environ["ZSR_DATA"], "beijing") if "ZSR_DATA" in os.environ else None
    files, new, old = write_files(beijing(data), root / "files", 1), root / "new", root / "old"
    compare("ingest Beijing", [(ours, "ingest", new, files), (theirs, "ingest", old, files)], 3)
    compare("read Beijing", [(ours, "read", new), (theirs, "read", old)])
    compare("read Beijing from the other's store", [(ours, "read", old), (theirs, "read", old)])
    for days in 84, 730:
        new, old = root / f"new-{days}", root / f"old-{days}"
        for pool, store in (ours, new), (theirs, old):
            pool.submit(timed, "write", store, slice(24 * days)).result()
        compare(f"read {days} days", [(ours, "read", new), (theirs, "read", old)], 15)


def growth(ours: Any, theirs: Any, root: Path, appends: int) -> None:
    added, seconds = {}, []
    for pool, name, count in (theirs, "other", OTHER_APPENDS), (ours, "live", appends):
        pool.submit(timed, "write", root / name, slice(STORED_HOURS)).result()
        before = size(root / name)
        hours = range(STORED_HOURS, STORED_HOURS + count)
        seconds = [pool.submit(timed, "write", root / name, [hour]).result() for hour in hours]
        added[name] = (size(root / name) - before) / count
    print(f"an hourly append adds {added['live'] / 1e3:.0f} kB, and in the other checkout")
    print(f"{added['other'] / 1e3:.0f} kB: 1/{added['other'] / added['live']:.0f}")
    for clock, name in enumerate(["by the clock", "in processor time"]):
        first, last = (statistics.median(s[clock] for s in p) for p in (seconds[:9], seconds[-9:]))
        print(f"last appends / first: {last / first:.2f} {name} ({first:.3f} s at first)")
    for pool, name in (ours, "fresh"), (theirs, "other-fresh"):
        pool.submit(timed, "write", root / name, slice(STORED_HOURS + appends)).result()
    ours.submit(timed, "prune", root / "live").result()
    print(f"pruned / fresh copy: {size(root / 'live') / size(root / 'fresh'):.3f}")
    reads = [(ours, "read", root / "live"), (theirs, "read", root / "other-fresh")]
    compare("read after the appends", reads, 15)


def csv(root: Path) -> None:
    """Seven million predictions, against pyarrow's writer on a table that is ready."""
    import numpy as np
    import pandas as pd
    import pyarrow as pa
    import pyarrow.csv
    import xarray as xr

    import zsr_dask as zsr

    values = xr.DataArray(
        np.random.default_rng(0).gamma(2, 20, (800, 8760)),
        {
            "target": [f"{number:04}" for number in range(800)],
            "time": pd.date_range("2021", periods=8760, freq="h"),
        },
        name="NO2",
    )
    table = pa.Table.from_pandas(values.to_dataframe().reset_index())
    seconds = []
    for write in (
        lambda: zsr.write_predictions(values, root / "ours.csv"),
        lambda: pyarrow.csv.write_csv(table, root / "pyarrow.csv"),
    ):
        start = time.perf_counter(), time.process_time()
        write()
        seconds.append(np.subtract((time.perf_counter(), time.process_time()), start))
    clock, processor = seconds[0] / seconds[1]
    print(f"CSV / pyarrow: {clock:.2f} by the clock ({seconds[0][0]:.1f} s), {processor:.2f} in")
    print("processor time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="another checkout, such as the last release's")
    parser.add_argument("parts", nargs="*", default=["speed", "growth", "csv"])
    parser.add_argument("--appends", type=int, default=1000)
    arguments, here = parser.parse_args(), str(Path(__file__).parents[1])
    use(here)
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), use, [here]) as ours,
        ProcessPoolExecutor(1, get_context("spawn"), use, [str(arguments.checkout)]) as theirs,
    ):
        if "speed" in arguments.parts:
            speed(ours, theirs, Path(folder))
        if "growth" in arguments.parts:
            growth(ours, theirs, Path(folder), arguments.appends)
        if "csv" in arguments.parts:
            csv(Path(folder))


if __name__ == "__main__":
    main()

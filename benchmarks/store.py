"""The store's speed and growth against a release, and the cost of reading and writing files."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import xarray as xr
from threadpoolctl import threadpool_limits

import zsr_dask as zsr
from benchmarks.checkouts import Side, against_release, compare
from benchmarks.common import TEN_YEARS, Figures, clocks, stored, timed

_STORED_HOURS, _APPENDS = 730 * 24, 1000
# Ten of the release's appends stand for all: a thousand may take 5 GB.
_RELEASE_APPENDS = 10


@cache
def _network() -> xr.Dataset:
    return zsr.synthetic_network(n_targets=12, days=830)


def _ingest(files: Path, store: Path, base: Path | None = None) -> tuple[float, float]:
    """Into a new store, or onto a copy of `base`."""
    shutil.rmtree(store, ignore_errors=True)
    if base:
        shutil.copytree(base, store)
    options: Any = {"time": ["year", "month", "day", "hour"], "timezone": "Asia/Shanghai"}
    return clocks(partial(zsr.ingest, files, store, append=bool(base), progress=False, **options))


def _write(times: Any, store: Path) -> tuple[float, float]:
    part = _network().isel(time=times)
    return clocks(partial(zsr.write_store, part, store, append=True, progress=False))


def _read(store: Path) -> tuple[float, float]:
    # Under a new name, so that nothing of it is cached.
    copy = shutil.copytree(store, store.with_name(uuid4().hex))
    seconds = clocks(lambda: zsr.open_store(copy).compute(scheduler="sync"))
    shutil.rmtree(copy)
    return seconds


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@against_release
def store_speed(here: Side, release: Side) -> Figures:
    """Ingesting and reading with no cluster, over the release's time."""
    # The release loads this file too, and lacks what that one imports.
    from benchmarks.ingest import network, write_files

    (ours, folder), (theirs, _) = here, release
    data = Path(os.environ["ZSR_DATA"], "beijing") if "ZSR_DATA" in os.environ else None
    with tempfile.TemporaryDirectory(dir=folder) as root:
        files = write_files(network(data), Path(root, "files"), 1)
        new, old = Path(root, "new"), Path(root, "old")
        table = [
            compare("ingest", [(ours, _ingest, files, new), (theirs, _ingest, files, old)], 3),
            compare("read", [(ours, _read, new), (theirs, _read, old)], 7),
            compare("read the release's store", [(ours, _read, old), (theirs, _read, old)], 7),
        ]
        for days in 84, 730:
            new, old = Path(root, f"new-{days}"), Path(root, f"old-{days}")
            for pool, store in (ours, new), (theirs, old):
                pool.submit(_write, slice(24 * days), store).result()
            table.append(
                compare(f"read {days} days", [(ours, _read, new), (theirs, _read, old)], 9)
            )
    return {"table": table}


def _fit(folder: Path, cache: str | None) -> tuple[float, float]:
    with dask.config.set({"zsr.cache-limit": cache}), threadpool_limits(1):
        return clocks(partial(zsr.DSIL(side_scale=1.0).fit, stored(folder, 8, TEN_YEARS)))


@against_release
def store_passes(*sides: Side) -> Figures:
    """A fit of 700,000 rows in one process, which reads them once or at every pass."""
    table = [
        compare(label, [(pool, _fit, folder, cache) for pool, folder in sides], 3)
        for label, cache in [("read at every pass", "1MB"), ("read once", None)]
    ]
    return {"table": table}


@against_release
def store_append(here: Side, release: Side) -> Figures:
    """Ingesting four years of 24 stations, and then a month more, over the release's time."""
    from benchmarks.ingest import network, write_files

    (ours, folder), (theirs, _) = here, release
    frames = network(Path(os.environ["ZSR_DATA"], "beijing") if "ZSR_DATA" in os.environ else None)
    month = [frame.query("year == 2017 and month == 2").assign(month=3) for frame in frames]
    with tempfile.TemporaryDirectory(dir=folder) as root:
        years = write_files(frames, Path(root, "years"), 2)
        more = write_files(month, Path(root, "month"), 2)
        new, old, copy = (Path(root, name) for name in ("new", "old", "copy"))
        whole = [(ours, _ingest, years, new), (theirs, _ingest, years, old)]
        append = [(ours, _ingest, more, copy, new), (theirs, _ingest, more, copy, old)]
        return {"table": [compare("the whole", whole, 2), compare("a month more", append, 4)]}


@against_release
def store_growth(here: Side, release: Side) -> Figures:
    """1,000 hourly appends to two years of 12 stations: their bytes and time, and pruning."""
    (ours, folder), (theirs, _) = here, release
    with tempfile.TemporaryDirectory(dir=folder) as root:
        other, live, fresh, old = (Path(root, name) for name in ("other", "live", "fresh", "old"))
        added, seconds = {}, []
        for pool, store, count in (theirs, other, _RELEASE_APPENDS), (ours, live, _APPENDS):
            pool.submit(_write, slice(_STORED_HOURS), store).result()
            before, hours = _size(store), range(_STORED_HOURS, _STORED_HOURS + count)
            seconds = [pool.submit(_write, [hour], store).result() for hour in hours]
            added[store] = (_size(store) - before) / count
        figures = {"kB an append": added[live] / 1e3, "the release's kB": added[other] / 1e3}
        for clock, name in enumerate(["by the clock", "in processor time"]):
            first, last = (
                statistics.median(one[clock] for one in end) for end in (seconds[:9], seconds[-9:])
            )
            figures[f"last appends / first, {name}"] = last / first
        for pool, store in (ours, fresh), (theirs, old):
            pool.submit(_write, slice(_STORED_HOURS + _APPENDS), store).result()
        zsr.prune_store(live)
        read = compare("read after the appends", [(ours, _read, live), (theirs, _read, old)], 9)
        return figures | {"pruned / fresh copy": _size(live) / _size(fresh), "table": [read]}


def ingest(folder: Path) -> Figures:
    """Ingesting Beijing against pandas, ten times its stations, and a month more."""
    from benchmarks.ingest import main

    return main()


def csv(folder: Path) -> Figures:
    """Seven million predictions as CSV, against pyarrow's writer on a table that is ready."""
    values = xr.DataArray(
        np.random.default_rng(0).gamma(2, 20, (800, 8760)),
        {
            "target": [f"{number:04}" for number in range(800)],
            "time": pd.date_range("2021", periods=8760, freq="h"),
        },
        name="NO2",
    )
    table = pa.Table.from_pandas(values.to_dataframe().reset_index())
    with tempfile.TemporaryDirectory(dir=folder) as root:
        ours = clocks(partial(zsr.write_predictions, values, Path(root, "ours.csv")))
        peer = clocks(partial(pyarrow.csv.write_csv, table, Path(root, "pyarrow.csv")))
    return {"seconds": ours[0], "ratio": ours[0] / peer[0], "in processor time": ours[1] / peer[1]}


def startup(folder: Path) -> Figures:
    """`zsr --help` against an import of xarray, each in a new process."""
    commands = (
        [Path(sys.executable).with_name("zsr"), "--help"],
        [sys.executable, "-c", "import xarray"],
    )
    run = partial(subprocess.run, check=True, capture_output=True)
    ours, peer = np.min(
        [[timed(partial(run, one))[0] for one in commands] for _ in range(5)], axis=0
    )
    return {"seconds": ours, "xarray seconds": peer, "ratio": ours / peer}

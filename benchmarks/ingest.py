"""What ingesting and appending cost: `python benchmarks/ingest.py BEIJING_FOLDER`.

Times are taken with no cluster. Without the folder, a network of the same size is made up.
"""

import os
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from distributed import Client

from zsr_dask.data.compass import POINTS
from zsr_dask.io.ingest import ingest

PARTS = ["year", "month", "day", "hour"]
OPTIONS = {"time": PARTS, "timezone": "Asia/Shanghai", "progress": False}


def network(folder: Path | None) -> list[pd.DataFrame]:
    if folder is not None and (paths := sorted(folder.glob("PRSA_*.csv"))):
        return [pd.read_csv(path) for path in paths]
    print("The Beijing files were not found: using made-up ones of the same size.")
    rng, hours = np.random.default_rng(0), pd.date_range("2013-03-01", periods=35_064, freq="h")
    return [
        pd.DataFrame(
            {part: getattr(hours, part) for part in PARTS}
            | {f"v{n}": rng.gamma(2, 20, len(hours)).round(1) for n in range(12)}
            | {"wd": rng.choice(list(POINTS), len(hours)), "station": f"s{station}"}
        )
        for station in range(12)
    ]


def write_files(frames: list[pd.DataFrame], folder: Path, copies: int) -> Path:
    """A file for each station, with each frame serving as several stations."""
    folder.mkdir()
    for number, frame in enumerate(frames):
        text = frame.assign(station="@").to_csv(index=False, na_rep="NA", float_format="%.10g")
        for copy in range(copies):
            (folder / f"{number}-{copy}.csv").write_text(text.replace("@", f"s{number}-{copy}"))
    return folder


def with_pandas(folder: Path, store: Path) -> None:
    rows = pd.concat([pd.read_csv(path) for path in sorted(folder.iterdir())])
    rows["time"] = pd.to_datetime(rows[PARTS])
    rows["wd"] = rows["wd"].map(POINTS)
    data = rows.drop(columns=PARTS).set_index(["station", "time"]).to_xarray()
    chunks = {name: {"chunks": (1, data.sizes["time"])} for name in data.data_vars}
    data.to_zarr(store, encoding=chunks, consolidated=False)


def fastest(run: Callable[[], object], prepare: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        prepare()
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _peak_bytes() -> int:
    status = Path("/proc/self/status")
    if not status.exists():
        return psutil.Process().memory_info().rss
    return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])


def peak_memory(folder: Path, store: Path) -> int:
    """The most memory that a new worker ever holds, in bytes."""
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, threads_per_worker=1, **loopback) as client:
        ingest(folder, store, client=client, **OPTIONS)
        return max(client.run(_peak_bytes).values())


def measure(frames: list[pd.DataFrame], root: Path) -> dict[str, float]:
    last = [frame[(frame.year == 2017) & (frame.month == 2)] for frame in frames]
    month = [frame.assign(year=2017, month=3) for frame in last]
    small, large = write_files(frames, root / "small", 1), write_files(frames, root / "large", 10)
    new = write_files(month, root / "month", 10)
    store, whole = root / "store", root / "whole"

    def clear() -> None:
        shutil.rmtree(store, ignore_errors=True)

    def restore() -> None:
        clear()
        shutil.copytree(whole, store)

    rivals = [lambda: with_pandas(small, store), lambda: ingest(small, store, **OPTIONS)]
    # In turn, so that a busy moment does not fall on one of them only.
    pandas, once = np.min([[fastest(run, clear, 1) for run in rivals] for _ in range(5)], axis=0)
    tenfold = fastest(lambda: ingest(large, store, **OPTIONS), clear, 2)
    store.rename(whole)
    append = fastest(lambda: ingest(new, store, append=True, **OPTIONS), restore, 3)
    memory = [peak_memory(folder, root / f"{folder.name}.zarr") for folder in (small, large)]
    print(f"pandas and to_zarr {pandas:.2f} s, ingest {once:.2f} s, ten times the stations")
    print(f"{tenfold:.2f} s, a month more {append:.2f} s")
    print(f"peak worker memory {memory[0] / 1e6:.0f} MB, then {memory[1] / 1e6:.0f} MB")
    return {
        "ingest / (read_csv + to_zarr)": once / pandas,
        "time for ten times the data": tenfold / once,
        "worker memory for ten times the data": memory[1] / memory[0],
        "append a month / write the whole": append / tenfold,
    }


def main(folder: Path | None = None) -> dict[str, float]:
    if folder is None and "ZSR_DATA" in os.environ:
        folder = Path(os.environ["ZSR_DATA"], "beijing")
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        ratios = measure(network(folder), Path(root))
    for name, ratio in ratios.items():
        print(f"{name}: {ratio:.2f}")
    return ratios


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else None)

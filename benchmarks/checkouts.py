"""Timing this checkout against another, which ZSR_RELEASE names. Each has a process of its own.

This file must not import zsr_dask: a process loads it before choosing its checkout.
"""

import os
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import wraps
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any

# A checkout's process, and a folder for its stores, which the other may be unable to read.
Side = tuple[ProcessPoolExecutor, Path]


def _use(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    warnings.simplefilter("ignore")
    if Path(import_module("zsr_dask").__path__[0]).parent != checkout:
        raise ValueError(f"{checkout} is not a checkout of zsr-dask.")


def against_release(benchmark: Callable[[Side, Side], Any]) -> Callable[[Path], Any]:
    """Call a benchmark with this checkout's side and the other's, or skip it if there is none."""

    @wraps(benchmark)
    def run(folder: Path) -> Any:
        if "ZSR_RELEASE" not in os.environ:
            return {"skipped": "set ZSR_RELEASE to a checkout of the release to compare with"}
        here, other = Path(__file__).parents[1], Path(os.environ["ZSR_RELEASE"])
        (folder / "release").mkdir(exist_ok=True)
        with (
            ProcessPoolExecutor(1, get_context("spawn"), _use, [here.resolve()]) as ours,
            ProcessPoolExecutor(1, get_context("spawn"), _use, [other.resolve()]) as theirs,
        ):
            return benchmark((ours, folder), (theirs, folder / "release"))

    return run


def compare(label: str, calls: list[tuple[Any, ...]], repeats: int) -> dict[str, Any]:
    """The first call's least time over the second's. They take turns.

    A call is a process, a function and its arguments. The function returns its seconds by the
    clock and of processor time.
    """
    runs = [[pool.submit(*job).result() for pool, *job in calls] for _ in range(repeats)]
    ours, theirs = ([min(run[side][clock] for run in runs) for clock in (0, 1)] for side in (0, 1))
    return {
        "what": label,
        "seconds": ours[0],
        "the release's": theirs[0],
        "ratio": ours[0] / theirs[0],
        "in processor time": ours[1] / theirs[1],
    }

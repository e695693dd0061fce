"""AutoDSIL against LightGBM and interpolation on Beijing, and the coverage of its intervals."""

import time
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from threadpoolctl import threadpool_limits

import zsr_dask as zsr
from benchmarks.beijing import FEATURES, SIDE, _problem, outer_folds
from benchmarks.common import Figures

POLLUTANTS = ["NO2", "PM2.5", "PM10", "O3", "SO2", "CO"]
# Six candidates on four inner folds, as AutoDSIL has six kernels.
BOOSTING = {"num_leaves": [7, 15, 31], "n_estimators": [100, 250]}


def _evaluate(name: str, data: xr.Dataset, y: str, features: list[Any]) -> tuple[Any, Figures]:
    from lightgbm import LGBMRegressor

    model, grid = {
        "AutoDSIL": (zsr.AutoDSIL(), None),
        "LightGBM": (LGBMRegressor(learning_rate=0.05, n_jobs=1, verbose=-1), BOOSTING),
        "IDW": (zsr.IDW(), None),
    }[name]
    cv = outer_folds(data)
    problem, start = zsr.Problem(data, y, features, SIDE), time.process_time()
    result = zsr.cross_validate(model, problem, grid, cv, zsr.ZeroShotKFold(4), progress=False)
    return result, {name: result.relative_mse, f"{name} seconds": time.process_time() - start}


def _coverage(result: Any, observed: xr.DataArray) -> Figures:
    intervals = result.intervals(0.9).compute()
    tested = intervals.prediction.notnull() & observed.notnull()
    inside = (intervals.lower <= observed) & (observed <= intervals.upper)
    by_station = (100 * inside.sum("time") / tested.sum("time")).to_series()
    return {
        "covered": 100 * float(inside.sum() / tested.sum()),
        "worst": by_station.min(),
        "at": by_station.idxmin(),
    }


def _compare(folder: Path, features: list[Any], peers: list[str], intervals: bool) -> Figures:
    if (problem := _problem(folder, in_memory=True)) is None:
        return {"skipped": "the Beijing data is absent: set ZSR_DATA"}
    rows = {}
    for y in POLLUTANTS:
        result, rows[y] = _evaluate("AutoDSIL", problem.data, y, features)
        for peer in peers:
            rows[y] |= _evaluate(peer, problem.data, y, features)[1]
        if intervals:
            rows[y] |= _coverage(result, problem.data[y])
        print(y, rows[y], flush=True)
    table = pd.DataFrame(rows.values(), list(rows))
    table.loc["mean"] = mean = table.mean(numeric_only=True)
    ratios = {f"ratio to {peer}": mean["AutoDSIL"] / mean[peer] for peer in peers}
    return {"table": table.round(2).to_string().splitlines()} | ratios


@threadpool_limits.wrap(limits=1)
def boosting(folder: Path) -> Figures:
    """Relative MSE from weather alone, processor time on one thread, and 90% intervals."""
    return _compare(folder, FEATURES, ["LightGBM"], intervals=True)


@threadpool_limits.wrap(limits=1)
def network_readings(folder: Path) -> Figures:
    """Relative MSE given the training stations' readings of the same hour, and processor time."""
    return _compare(folder, [*FEATURES, zsr.NetworkReadings()], ["IDW", "LightGBM"], False)

"""What checking a model costs: leaving each station out, scoring, and writing the report."""

import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import zsr_dask as zsr
from benchmarks.common import (
    TEN_YEARS,
    Figures,
    cluster,
    peak_megabytes,
    stored,
    timed,
    worker_megabytes,
)
from benchmarks.networks import on_real_data, taiwan

PAPER = zsr.DSIL(loss="squared", side_scale=1.0)


def reporting(folder: Path) -> Figures:
    """Scores, then the report, of 100 million rows with a_x = 2, on two workers of 2 GB."""
    problem = stored(folder, 1140, TEN_YEARS, a_x=2, a_s=4)
    with cluster(2, "2GB") as client:
        result = zsr.cross_validate(PAPER, problem, client=client)
        figures = {"client and scheduler MB before": peak_megabytes()}
        figures["scores seconds"] = timed(lambda: result.scores(client=client))[0]
        figures["report seconds"] = timed(
            lambda: result.report(folder / "report.html", client=client)
        )[0]
        figures["worker MB"] = worker_megabytes(client)
    return figures | {"client and scheduler MB": peak_megabytes()}


def _processor_seconds(function: Callable[[], Any]) -> tuple[float, Any]:
    start, result = time.process_time(), function()
    return time.process_time() - start, result


def _each_left_out(model: zsr.Estimator, problem: zsr.Problem) -> zsr.CrossValidationResult:
    result = zsr.cross_validate(model, problem, cv=zsr.LeaveOneTargetOut(), progress=False)
    result.scores()
    return result


def leave_one_out(folder: Path) -> Figures:
    """Each of 30, then 300 stations of twelve weeks left out in turn, with scores, on one core."""
    features = ["temperature", "rain", zsr.Wind("wind_speed", "wind_direction"), zsr.Calendar()]
    figures, before = {}, {}
    for count in 30, 300:
        data = zsr.synthetic_network(n_targets=count, days=84)
        problem = zsr.Problem(data, "NO2", features, ["traffic", "elevation", "setting"])
        run = partial(_each_left_out, PAPER, problem)
        figures[f"seconds at {count}"] = min(_processor_seconds(run)[0] for _ in range(2))
        figures[f"process MB at {count}"] = peak_megabytes()
        before[count] = run, data.nbytes
    # Tracing is slow and takes memory itself, so it comes after everything else.
    for count, (run, size) in before.items():
        tracemalloc.start()
        run()
        figures[f"allocated over the data's size at {count}"] = (
            tracemalloc.get_traced_memory()[1] / size
        )
        tracemalloc.stop()
    for name in "seconds", "process MB":
        figures[f"{name}, ratio"] = figures[f"{name} at 300"] / figures[f"{name} at 30"]
    return figures


@on_real_data
def leave_one_out_auto(folder: Path) -> Figures:
    """AutoDSIL with each of Taiwan's 66 stations left out in turn, against one fit, on one core."""
    problem = taiwan().problem("NO2")
    once = _processor_seconds(lambda: zsr.AutoDSIL().fit(problem, progress=False))[0]
    seconds, result = _processor_seconds(partial(_each_left_out, zsr.AutoDSIL(), problem))
    return {
        "seconds": seconds,
        "in fits": seconds / once,
        "relative MSE": result.relative_mse,
        "process MB": peak_megabytes(),
    }


@on_real_data
def report_cost(folder: Path) -> Figures:
    """Calibration and the report over the cross-validation before them: Taiwan's NO2, one core."""
    figures = {}
    for name, model, network in [
        ("AutoDSIL", zsr.AutoDSIL(), False),
        ("AutoDSIL with the network's readings", zsr.AutoDSIL(), True),
        ("DSIL, curved", zsr.DSIL(loss="squared", side_scale=0.1, kernel_x="matern"), False),
    ]:
        problem = taiwan().problem("NO2", *[zsr.NetworkReadings()] * network)
        validate = partial(zsr.cross_validate, model, problem, progress=False)
        first, result = _processor_seconds(validate)
        second = _processor_seconds(partial(result.report, folder / "report.html"))[0]
        figures[f"{name}: seconds to cross-validate, and to report"] = first, second
        figures[f"{name}: ratio"] = second / first
    return figures

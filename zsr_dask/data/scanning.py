"""Reading each target's feature rows on the workers, whether or not it has an output."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from zsr_dask.cluster.runner import Runner
from zsr_dask.data.inputs import over_grid
from zsr_dask.data.loading import Source, sources
from zsr_dask.data.problem import Problem
from zsr_dask.data.time_groups import Runs

_LEAD = "zsr_time_step"

# Takes one target's complete rows, as (row, column) in the order of time. There may be none.
TargetScan = Callable[[np.ndarray], Any]


def scan_features(
    problem: Problem, function: TargetScan, runner: Runner, output: bool = False
) -> list[Any]:
    """The function's result for each target, in one pass. `output` adds y as a last column."""
    problem = problem._plain()
    inputs = problem._inputs
    names = [*inputs.sources, *([str(inputs.y)] if output else [])]
    variables = {name: over_grid(problem.data.variables[name]) for name in names}
    scan = _Scan(
        function, Runs.marking(problem._times, len(problem.time)), inputs.y if output else None
    )
    handles = [
        runner.submit(_scan, scan, one, *needs)
        for one, needs in sources(problem, variables, runner)
    ]
    return [result for batch in runner.gather(handles) for result in batch]


@dataclass(frozen=True)
class _Scan:
    function: TargetScan
    times: Runs
    output: str | None


def _scan(scan: _Scan, source: Source, *needs: Any) -> list[Any]:
    columns, features = source(*needs)
    counted = scan.times.expand()
    shape, results = (len(source.targets), len(counted)), []
    wanted = [*features, *([columns[scan.output]] if scan.output else [])]
    for target in range(shape[0]):
        rows = np.empty((len(counted), len(wanted)))
        for number, column in enumerate(wanted):
            rows[:, number] = np.broadcast_to(column, shape)[target]
        results.append(scan.function(rows[counted & ~np.isnan(rows).any(axis=1)]))
    return results


def led_by(values: np.ndarray, problem: Problem) -> Problem:
    """The problem with a first feature that has this value at each time, to tell rows' times by."""
    inputs = problem._inputs
    led = Problem(
        problem.data.assign({_LEAD: ("time", values)}), inputs.y, [_LEAD, *inputs.features]
    )
    led._times = problem._times
    return led


def sample_features(
    problem: Problem, count: int, runner: Runner, output: bool = False, seed: int = 0
) -> list[np.ndarray]:
    """About `count` complete rows in all, at random: an equal share from each target."""
    share = -(-count // len(problem.targets))
    return scan_features(problem, partial(_sample, share, seed), runner, output)


def _sample(count: int, seed: int, rows: np.ndarray) -> np.ndarray:
    # Seeded by the features too, or targets with equally many rows would give the same hours.
    rng = np.random.default_rng([seed, *rows[:8, :1].astype(np.float32).view(np.uint32).ravel()])
    return rows[np.sort(rng.choice(len(rows), min(count, len(rows)), replace=False))]

"""Choosing parameters on zero-shot folds, and refitting on everything."""

from typing import Any

import numpy as np
from distributed import Client

from zsr_dask._archive import PathLike
from zsr_dask._checks import warn
from zsr_dask.cluster.executor import open_executor
from zsr_dask.data.problem import Problem
from zsr_dask.models.wrapper import as_estimator
from zsr_dask.selection.outputs import ByOutput
from zsr_dask.selection.search_result import SearchResult
from zsr_dask.selection.setup import Setup
from zsr_dask.training.estimator import Estimator, posed
from zsr_dask.training.folds import Fold, Splitter, ZeroShotKFold, check_splitter
from zsr_dask.training.search import GridSpec, Plan, SearchStrategy, describe, run_plans


def search(
    model: Estimator,
    problem: Problem,
    grid: GridSpec = None,
    cv: Splitter | None = None,
    client: Client | None = None,
    *,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Any:
    """Choose the grid point with the lowest MSE on zero-shot folds, and refit it on everything.

    Ties go to the simpler model. The winner's score is optimistic, since it was chosen for it:
    `cross_validate` gives the honest figure. It returns a `SearchResult`, or for a problem with a
    list of outputs a `ByOutput` of them.

    Parameters
    ----------
    grid : dict of lists, or a list of those
    cv : folds; by default `ZeroShotKFold(3)`, or 2 folds for two targets
    client : the cluster; by default the current client, or else this process
    checkpoint : a folder or s3:// URL that keeps finished work, so that the call can resume
    progress : whether to show progress bars
    """
    points = SearchStrategy(as_estimator(model), grid)
    check_splitter("cv", cv)
    given, problem = problem, posed(problem, points.candidates)

    def planner(targets: np.ndarray) -> list[Plan]:
        times = np.arange(len(problem.time))
        if points.models[0]._tunes_itself:
            folds = []
        elif cv is None:
            folds = ZeroShotKFold()._inner_split(problem, targets, times)
        else:
            folds = cv._split(problem, targets, times)
        everything = Fold.training(np.arange(len(problem.targets)), times)
        return [Plan("the search", everything, folds, optional=cv is None)]

    with open_executor(client) as executor:
        findings = run_plans(problem, points, planner, executor, checkpoint, progress)
    results = {}
    for output, (found,) in findings.items():
        if found.on_edge:
            edge = describe({name: found.params[name] for name in found.on_edge})
            whose = f"For {output}, the" if problem._several else "The"
            warn(f"{whose} best {edge} is on the grid's edge. A wider grid may do better.")
        setup = Setup(model, given._part(output), grid, cv)
        results[output] = SearchResult(
            found.model, found.params, found.on_edge, found.tuning, setup
        )
    return ByOutput(results) if problem._several else results[output]

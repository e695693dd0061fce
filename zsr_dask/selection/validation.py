"""Nested cross-validation: how well a site without a monitor can be predicted."""

from typing import Any

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask._archive import PathLike
from zsr_dask._checks import listing, warn
from zsr_dask.cluster.executor import open_executor
from zsr_dask.data.problem import Problem
from zsr_dask.models.wrapper import as_estimator
from zsr_dask.selection.outputs import ByOutput
from zsr_dask.selection.result import CrossValidationResult
from zsr_dask.selection.setup import Setup
from zsr_dask.training.estimator import Estimator, posed
from zsr_dask.training.folds import Fold, Splitter, ZeroShotKFold, check_splitter
from zsr_dask.training.search import FoldResult, GridSpec, Plan, SearchStrategy, run_plans


def cross_validate(
    model: Estimator,
    problem: Problem,
    grid: GridSpec = None,
    cv: Splitter | None = None,
    inner_cv: Splitter | None = None,
    client: Client | None = None,
    *,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Any:
    """Score a model at targets and times that neither its training nor its tuning saw.

    It returns a `CrossValidationResult`, or for a problem with a list of outputs a `ByOutput`.

    Parameters
    ----------
    grid : dict of lists, a list of those, or None for no tuning
    cv : the outer folds; by default `ZeroShotKFold(3)`
    inner_cv : the folds to tune on inside each training set; by default 3 folds like the outer
        ones, or 2 where a training set has two targets
    client, checkpoint, progress : as for `search`
    """
    points = SearchStrategy(as_estimator(model), grid)
    check_splitter("cv", cv)
    check_splitter("inner_cv", inner_cv)
    given, problem = problem, posed(problem, points.candidates)
    outer = cv or ZeroShotKFold()

    def tune_on(fold: Fold, name: str) -> list[Fold]:
        training = problem, fold.train_targets, fold.train_times
        try:
            if inner_cv is None:
                return outer._inner_split(*training)
            return inner_cv._split(*training)
        except ValueError as error:
            raise ValueError(
                f"Cannot tune inside the training set of {name}. {error} "
                "inner_cv sets these folds, and grid=None needs none."
            ) from None

    def planner(targets: np.ndarray) -> list[Plan]:
        plans = []
        for number, fold in enumerate(outer._split(problem, targets, np.arange(len(problem.time)))):
            name = f"fold {number}"
            if not all(len(part) for part in vars(fold).values()):
                raise ValueError(
                    f"The test or the training block of {name} is empty. Each needs some times, "
                    "and some targets with readings."
                )
            inner = tune_on(fold, name) if len(points.points) > 1 else []
            plans.append(Plan(name, fold, inner, inner_cv is None, outer._has_narrow_tests))
        return plans

    with open_executor(client) as executor:
        by_output = run_plans(problem, points, planner, executor, checkpoint, progress)
    findings = [finding for own in by_output.values() for finding in own]
    if edges := [finding.on_edge for finding in findings if finding.on_edge]:
        warn(
            f"In {len(edges)} of {len(findings)} folds the best "
            f"{listing(sorted({name for own in edges for name in own}))} is on the grid's edge. "
            "A wider grid may do better."
        )
    results = {
        output: _result(Setup(model, given._part(output), grid, cv, inner_cv), own)
        for output, own in by_output.items()
    }
    return ByOutput(results) if problem._several else results[problem._outputs[0]]


def _result(setup: Setup, findings: list[FoldResult]) -> CrossValidationResult:
    tunings = {number: finding.tuning for number, finding in enumerate(findings)}
    return CrossValidationResult(
        pd.DataFrame([_row(finding) for finding in findings]).rename_axis("fold"),
        pd.concat(tunings, names=["fold", "point"]).reset_index("fold").reset_index(drop=True),
        [finding.model for finding in findings],
        setup,
        [finding.fold for finding in findings],
    )


def _row(finding: FoldResult) -> dict[str, Any]:
    assert finding.scores is not None
    trained, test, fold = finding.model._state, finding.test, finding.fold
    offered = len(fold.test_targets) * len(fold.test_times)
    return {
        **finding.params,
        "relative_mse": finding.scores.relative_mse,
        "mse": finding.scores.mse,
        "train_targets": len(trained.targets),
        "test_targets": len(test.side),
        "train_rows": trained.rows,
        "test_rows": test.rows,
        "dropped_rows": trained.dropped_rows + offered - test.rows,
        "unseen_categories": finding.unseen_categories,
        "on_edge": ", ".join(finding.on_edge),
    }

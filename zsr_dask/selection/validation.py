"""Nested cross-validation: how well a site without a monitor can be predicted."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask.archive import PathLike
from zsr_dask.cluster.runner import open_runner
from zsr_dask.data.problem import Problem
from zsr_dask.errors import listing
from zsr_dask.models.estimator import Estimator
from zsr_dask.selection.folds import Fold, Splitter, ZeroShotKFold, check_splitter
from zsr_dask.selection.grid import Grid, GridSpec
from zsr_dask.selection.nesting import Finding, Plan, run_plans


@dataclass(frozen=True, repr=False)
class CrossValidationResult:
    """What `cross_validate` found.

    Attributes
    ----------
    folds : DataFrame with a row per outer fold: its chosen parameters, scores and sizes
    tuning : DataFrame with a row per outer fold and grid point: its mean inner scores, or `error`
    models : list of each outer fold's fitted model
    """

    folds: pd.DataFrame
    tuning: pd.DataFrame
    models: list[Estimator]
    _problem: Problem
    _folds: list[Fold]

    @property
    def relative_mse(self) -> float:
        """The mean over the outer folds, in per cent of a constant's error: 100 is no skill."""
        return float(self.folds["relative_mse"].mean(skipna=False))

    @cached_property
    def predictions(self) -> xr.DataArray:
        """Lazy out-of-fold predictions over (target, time): NaN outside the folds' test blocks."""
        data = self._problem.data
        total: Any = 0
        count: Any = 0
        for model, fold in zip(self.models, self._folds, strict=True):
            predicted = model._state.predict(data, warn=False, lazy=True)
            at = [fold.test_targets, fold.test_times]
            targets, times = (
                da.from_array(np.isin(np.arange(size), own), chunks)
                for size, own, chunks in zip(
                    predicted.shape, at, predicted.data.chunks, strict=True
                )
            )
            tested = targets[:, None] & times
            total, count = total + da.where(tested, predicted.data, 0), count + tested
        return predicted.copy(data=total / da.where(count > 0, count, np.nan))

    def __repr__(self) -> str:
        return f"Relative MSE {self.relative_mse:.1f}% (100% is no skill)\n{self.folds}"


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
) -> CrossValidationResult:
    """Score a model at targets and times that neither its training nor its tuning saw.

    Parameters
    ----------
    grid : dict of lists, a list of those, or None for no tuning
    cv : the outer folds; by default `ZeroShotKFold(3)`
    inner_cv : the folds to tune on inside each training set; by default 3 folds like the outer
        ones, or 2 where a training set has two targets
    client, checkpoint, progress : as for `search`
    """
    points = Grid(model, grid)
    check_splitter("cv", cv)
    check_splitter("inner_cv", inner_cv)
    outer = cv or ZeroShotKFold()

    def tune_on(fold: Fold, name: str) -> list[Fold]:
        splitter = inner_cv or outer._inner(len(fold.train_targets))
        try:
            return splitter._split(problem, fold.train_targets, fold.train_times)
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

    with open_runner(client) as runner:
        findings = run_plans(problem, points, planner, runner, checkpoint, progress)
    if edges := [own for finding in findings if (own := points.edges(finding.point))]:
        warnings.warn(
            f"In {len(edges)} of {len(findings)} folds the best "
            f"{listing(sorted({name for own in edges for name in own}))} is on the grid's edge. "
            "A wider grid may do better.",
            stacklevel=2,
        )
    tunings = {number: finding.tuning for number, finding in enumerate(findings)}
    return CrossValidationResult(
        pd.DataFrame([_row(problem, points, finding) for finding in findings]).rename_axis("fold"),
        pd.concat(tunings, names=["fold", "point"]).reset_index("fold").reset_index(drop=True),
        [finding.model for finding in findings],
        problem,
        [finding.fold for finding in findings],
    )


def _row(problem: Problem, grid: Grid, finding: Finding) -> dict[str, Any]:
    assert finding.scores is not None
    trained, test, fold = finding.model._state, finding.test, finding.fold
    unseen = np.zeros(len(problem.targets), bool)
    for targets in trained.encoder.unseen(problem._side).values():
        unseen |= targets
    offered = len(fold.test_targets) * len(fold.test_times)
    return {
        **grid.points[finding.point],
        "relative_mse": finding.scores.relative_mse,
        "mse": finding.scores.mse,
        "train_targets": len(trained.targets),
        "test_targets": len(test.side),
        "train_rows": trained.rows,
        "test_rows": test.rows,
        "dropped_rows": trained.dropped_rows + offered - test.rows,
        "unseen_categories": int(unseen[test.selection.targets].sum()),
        "on_edge": ", ".join(grid.edges(finding.point)),
    }

"""Nested cross-validation and search: how well a site without a monitor can be predicted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask._archive import PathLike
from zsr_dask._checks import listing, warn
from zsr_dask.analysis.borrowing import borrowed_names, rescored
from zsr_dask.analysis.record import Setup
from zsr_dask.cluster.executor import open_executor
from zsr_dask.data.problem import Problem
from zsr_dask.evaluation.results import (
    CrossValidationByOutput,
    CrossValidationResult,
    SearchByOutput,
    SearchResult,
)
from zsr_dask.models.wrapper import as_estimator
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.folds import Fold, Splitter, ZeroShotKFold, check_splitter
from zsr_dask.training.options import posed
from zsr_dask.training.search import FoldResult, GridSpec, Plan, SearchStrategy, describe, run_plans


def cross_validate(
    model: Estimator,
    problem: Problem,
    grid: GridSpec = None,
    cv: Splitter | None = None,
    inner_cv: Splitter | None = None,
    client: Client | None = None,
    *,
    borrow_weather: bool | Sequence[str] = False,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> CrossValidationResult | CrossValidationByOutput:
    """Score a model at targets and times that neither its training nor its tuning saw.

    Parameters
    ----------
    model : an unfitted model of this package, or a scikit-learn regressor
    problem : the data, with its output, features and side information
    grid : the values to try for each parameter, as a dict of lists or a list of those
        They are chosen afresh inside each training set. None uses the model as it is.
    cv : the outer folds; by default `ZeroShotKFold(3)`
    inner_cv : the folds to tune on inside each training set; by default 3 folds like the outer
        ones, or 2 where a training set has two targets
    client : the cluster; by default the current client, or else this process
    borrow_weather : whether held-out stations get their weather from their fold's training
        stations, through `sample_stations`, as a site with no mast would. True borrows every
        feature that differs between stations, and a list only those variables.
    checkpoint : a folder or s3:// URL that keeps finished work, so that the call can resume
    progress : whether to show progress bars

    Returns
    -------
    A `CrossValidationResult`. A problem with a list of outputs gives a `CrossValidationByOutput`,
    which holds one for each.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> problem = zsr.Problem(zsr.synthetic_network(6, days=21), "NO2", ["wind_speed"], ["traffic"])
    >>> result = cross_validate(zsr.MPLC(loss="squared"), problem, progress=False)
    >>> len(result.folds), result.predictions.dims
    (3, ('target', 'time'))
    """
    strategy = SearchStrategy(as_estimator(model), grid)
    check_splitter("cv", cv)
    check_splitter("inner_cv", inner_cv)
    given, problem = problem, posed(problem, strategy.candidates)
    outer, borrowed = cv or ZeroShotKFold(), borrowed_names(given, borrow_weather)

    def tune_on(fold: Fold, name: str) -> list[Fold]:
        training = problem, fold.train_targets, fold.train_times
        try:
            if inner_cv is None:
                return outer._inner_split(*training)
            return inner_cv._split(*training)
        except ValueError as error:
            raise ValueError(
                f"Cannot tune inside the training set of {name}. {error} "
                "inner_cv sets these folds, and one set of parameters needs none."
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
            inner = tune_on(fold, name) if len(strategy.points) > 1 else []
            plans.append(Plan(name, fold, inner, inner_cv is None, outer._has_narrow_tests))
        return plans

    with open_executor(client) as executor:
        by_output = run_plans(problem, strategy, planner, executor, checkpoint, progress)
    fold_results = [result for own in by_output.values() for result in own]
    if edges := [result.on_edge for result in fold_results if result.on_edge]:
        warn(
            f"In {len(edges)} of {len(fold_results)} folds the best "
            f"{listing(sorted({name for own in edges for name in own}))} is on the grid's edge. "
            "A wider grid may do better."
        )
    results = {
        output: _result(
            Setup(model, given._part(output), grid, cv, inner_cv, borrowed),
            [rescored(result, given, borrowed, client) for result in own],
        )
        for output, own in by_output.items()
    }
    return CrossValidationByOutput(results) if problem._several else results[problem._outputs[0]]


def search(
    model: Estimator,
    problem: Problem,
    grid: GridSpec = None,
    cv: Splitter | None = None,
    client: Client | None = None,
    *,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> SearchResult | SearchByOutput:
    """Choose the grid point with the lowest MSE on zero-shot folds, and refit it on everything.

    Ties go to the simpler model. The winner's score is optimistic, since it was chosen for it:
    `cross_validate` gives the honest figure.

    Parameters
    ----------
    model, problem, client, checkpoint, progress : as for `cross_validate`
    grid : the values to try for each parameter, as a dict of lists or a list of those
    cv : the folds to choose on; by default `ZeroShotKFold(3)`, or 2 folds for two targets

    Returns
    -------
    A `SearchResult`, whose `best_model` is ready to predict. A problem with a list of outputs gives
    a `SearchByOutput`, which holds one for each.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> problem = zsr.artificial_problem("R", 12, 2, n_instances=30, n_features=2)
    >>> grid = {"side_scale": [0, 1, 1e-3]}
    >>> search(zsr.DSIL(loss="squared"), problem, grid, progress=False).tuning.shape[0]
    3
    """
    strategy = SearchStrategy(as_estimator(model), grid)
    check_splitter("cv", cv)
    given, problem = problem, posed(problem, strategy.candidates)

    def planner(targets: np.ndarray) -> list[Plan]:
        times = np.arange(len(problem.time))
        if strategy.models[0]._tunes_itself:
            folds = []
        elif cv is None:
            folds = ZeroShotKFold()._inner_split(problem, targets, times)
        else:
            folds = cv._split(problem, targets, times)
        everything = Fold.training(np.arange(len(problem.targets)), times)
        return [Plan("the search", everything, folds, optional=cv is None)]

    with open_executor(client) as executor:
        fold_results = run_plans(problem, strategy, planner, executor, checkpoint, progress)
    results = {}
    for output, (found,) in fold_results.items():
        if found.on_edge:
            edge = describe({name: found.params[name] for name in found.on_edge})
            whose = f"For {output}, the" if problem._several else "The"
            warn(f"{whose} best {edge} is on the grid's edge. A wider grid may do better.")
        setup = Setup(model, given._part(output), grid, cv)
        results[output] = SearchResult(
            best_params=found.params,
            on_edge=found.on_edge,
            tuning=found.tuning,
            _best_model=found.model,
            _setup=setup,
        )
    return SearchByOutput(results) if problem._several else results[output]


def _result(setup: Setup, fold_results: list[FoldResult]) -> CrossValidationResult:
    tunings = {number: result.tuning for number, result in enumerate(fold_results)}
    folds = pd.DataFrame([_fold_row(result) for result in fold_results]).rename_axis("fold")
    if setup.record.inputs.timeless:
        # A fold's few values may all lie near the constant, whose error is so taken over all folds.
        constants = [result.scores.baseline_mse for result in fold_results if result.scores]
        folds["relative_mse"] = 100 * folds["mse"] / np.mean(constants)
    return CrossValidationResult(
        folds=folds,
        tuning=pd.concat(tunings, names=["fold", "point"])
        .reset_index("fold")
        .reset_index(drop=True),
        models=[result.model for result in fold_results],
        _setup=setup,
        _folds=[result.fold for result in fold_results],
    )


def _fold_row(result: FoldResult) -> dict[str, Any]:
    """One fold's row of the table `CrossValidationResult.folds`."""
    assert result.scores is not None
    trained, test, fold = result.model._state, result.test, result.fold
    offered = len(fold.test_targets) * len(fold.test_times)
    return {
        **result.params,
        "relative_mse": result.scores.relative_mse,
        "mse": result.scores.mse,
        "train_targets": len(trained.targets),
        "test_targets": len(test.side),
        "train_rows": trained.rows,
        "test_rows": result.test_rows,
        "dropped_rows": trained.dropped_rows + offered - result.test_rows,
        "unseen_categories": result.unseen_categories,
        "on_edge": ", ".join(result.on_edge),
    }

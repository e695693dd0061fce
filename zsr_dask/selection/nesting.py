"""The engine of `search` and `cross_validate`: tune inside some training sets, then refit."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.base import clone

from zsr_dask.archive import PathLike
from zsr_dask.cluster.checkpoint import Checkpoint, digest
from zsr_dask.cluster.runner import Runner
from zsr_dask.data.loading import fingerprint
from zsr_dask.data.problem import Problem
from zsr_dask.data.time_groups import TimeGroups
from zsr_dask.errors import listing
from zsr_dask.models.estimator import Estimator, open_trainer, warn_unconverged
from zsr_dask.models.subset import Subset
from zsr_dask.models.trainer import Trainer
from zsr_dask.selection.folds import Fold
from zsr_dask.selection.grid import Grid
from zsr_dask.selection.scores import Scores, score
from zsr_dask.selection.tuning import tune, warn_failures


@dataclass(frozen=True)
class Plan:
    """A training set, its test block (empty for a final model), and the folds to tune on.

    Inner folds that the user did not choose are `optional`: one that has no rows is passed over.
    So is a `narrow` plan whose test block has none.
    """

    name: str
    outer: Fold
    inner: list[Fold]
    optional: bool
    narrow: bool = False


@dataclass(frozen=True)
class Finding:
    """What came of one plan. `tuning` has a row for each grid point."""

    fold: Fold
    model: Estimator
    point: int
    tuning: pd.DataFrame
    test: Subset
    scores: Scores | None


# Makes the plans for the given positions of targets.
Planner = Callable[[np.ndarray], list[Plan]]


def run_plans(
    problem: Problem,
    grid: Grid,
    planner: Planner,
    runner: Runner,
    checkpoint: PathLike | None,
    progress: bool,
) -> list[Finding]:
    plans, trainer = _prepare(problem, grid, planner, runner, checkpoint, progress)
    plans = _without_idle(problem, trainer, plans)
    outer = [_sides(trainer, plan.outer, plan.name) for plan in plans]
    inner = [_inner_sides(trainer, plan) for plan in plans]
    # A point that could be tuned but not refitted is ruled out before any fit.
    for train, _ in outer:
        for position in grid.usable:
            if isinstance(route := trainer.route(train, grid.models[position]), Exception):
                grid.fail(position, route)

    tunings = tune(trainer, grid, inner)
    chosen = [tuning.best() for tuning in tunings]
    warn_failures(grid, tunings)
    fits = trainer.fit_each([(outer[n][0], grid.models[point]) for n, point in enumerate(chosen)])
    warn_unconverged(fits + [fit for tuning in tunings for fit in tuning.fits])

    tested = [n for n, (_, test) in enumerate(outer) if test.rows]
    errors = trainer.squared_errors([(outer[n][1], fits[n]) for n in tested])
    scores = {n: score(*outer[n], own) for n, own in zip(tested, errors, strict=True)}
    findings = []
    for n, (train, test) in enumerate(outer):
        fold, model = plans[n].outer, clone(grid.models[chosen[n]])
        model._adopt_from(problem, train, fits[n], len(fold.train_targets) * len(fold.train_times))
        findings.append(Finding(fold, model, chosen[n], tunings[n].table(), test, scores.get(n)))
    return findings


def _prepare(
    problem: Problem,
    grid: Grid,
    planner: Planner,
    runner: Runner,
    folder: PathLike | None,
    progress: bool,
) -> tuple[list[Plan], Trainer]:
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected a Problem, not a {type(problem).__name__}.")
    plans = planner(np.arange(len(problem.targets)))
    checkpoint = None
    if folder is not None:
        folds = [fold for plan in plans for fold in (plan.outer, *plan.inner)]
        identity = {
            "data": digest(fingerprint(problem, runner), problem._inputs),
            "folds": digest(*(part for fold in folds for part in vars(fold).values())),
            "model or grid": digest([model._identity() for model in grid.models]),
        }
        checkpoint = Checkpoint(folder, identity)

    def read() -> Trainer:
        groups = TimeGroups(len(problem.time), _time_sets(plans))
        learners = [grid.models[position] for position in grid.usable]
        return open_trainer(problem, groups, runner, learners, checkpoint, progress)

    trainer = read()
    if len(trainer.monitored) < len(problem.targets):
        # Sites with no readings would leave some folds short or empty, so deal without them.
        plans = planner(trainer.monitored)
        if any(trainer.groups.mask(times) is None for times in _time_sets(plans)):
            trainer = read()
    return plans, trainer


def _time_sets(plans: Sequence[Plan]) -> list[np.ndarray]:
    folds = [fold for plan in plans for fold in (plan.outer, *plan.inner)]
    return [times for fold in folds for times in (fold.train_times, fold.test_times)]


def _without_idle(problem: Problem, trainer: Trainer, plans: list[Plan]) -> list[Plan]:
    idle = [
        plan
        for plan in plans
        if plan.narrow and not trainer.subset(plan.outer.test_targets, plan.outer.test_times).rows
    ]
    if not idle or len(idle) == len(plans):
        return plans
    targets = np.unique(np.concatenate([plan.outer.test_targets for plan in idle]))
    warnings.warn(
        f"{len(idle)} of {len(plans)} folds were left out: {listing(problem.targets[targets])} had "
        "no complete row at their test times.",
        stacklevel=4,
    )
    return [plan for plan in plans if plan not in idle]


def _inner_sides(trainer: Trainer, plan: Plan) -> list[tuple[Subset, Subset]]:
    sides, errors = [], []
    for number, fold in enumerate(plan.inner):
        try:
            sides.append(_sides(trainer, fold, f"inner fold {number} of {plan.name}"))
        except ValueError as error:
            errors.append(error)
    if errors and not (plan.optional and sides):
        raise errors[0]
    if errors:
        warnings.warn(
            f"Tuning on {len(sides)} of {len(plan.inner)} folds. {errors[0]}", stacklevel=5
        )
    return sides


def _sides(trainer: Trainer, fold: Fold, name: str) -> tuple[Subset, Subset]:
    train = trainer.subset(fold.train_targets, fold.train_times)
    test = train.rows and trainer.subset(fold.test_targets, fold.test_times, train.encoder)
    if not test or (fold.test_targets.size and not test.rows):
        raise ValueError(
            f"The {'test' if test else 'training'} block of {name} is empty: its targets have no "
            "complete row at its times. Use fewer folds or a shorter time_block, or narrow the "
            "data to the period that was monitored."
        )
    return train, test

"""The engine of `search` and `cross_validate`: tune inside some training sets, then refit."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning

from zsr_dask.archive import PathLike
from zsr_dask.cluster.checkpoint import Checkpoint, digest
from zsr_dask.cluster.runner import Runner
from zsr_dask.data.loading import fingerprint
from zsr_dask.data.problem import Problem
from zsr_dask.data.time_groups import TimeGroups
from zsr_dask.models.estimator import Estimator, open_trainer, warn_unconverged
from zsr_dask.models.fits import Fit
from zsr_dask.models.subset import Subset
from zsr_dask.models.trainer import Trainer
from zsr_dask.selection.folds import Fold
from zsr_dask.selection.grid import Grid, describe
from zsr_dask.selection.scores import Scores, score


@dataclass(frozen=True)
class Plan:
    """A training set, its test block (empty for a final model), and the folds to tune on."""

    name: str
    outer: Fold
    inner: list[Fold]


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


def run_study(
    problem: Problem,
    grid: Grid,
    planner: Planner,
    runner: Runner,
    checkpoint: PathLike | None,
    progress: bool,
) -> list[Finding]:
    plans, trainer = _prepare(problem, grid, planner, runner, checkpoint, progress)
    outer = [
        _sides(trainer, plan.outer, plan.name, plan.outer.test_targets.size > 0) for plan in plans
    ]
    inner = [
        [
            _sides(trainer, fold, f"inner fold {j} of {plan.name}")
            for j, fold in enumerate(plan.inner)
        ]
        for plan in plans
    ]
    # A point that could be tuned but not refitted is ruled out before any fit.
    for train, _ in outer:
        for position in grid.usable:
            if isinstance(route := trainer.route(train, grid.models[position]), Exception):
                grid.fail(position, route)

    fits: list[Fit] = []
    tunings = _tune(trainer, grid, inner, fits)
    chosen = [
        grid.best(tuning["mse"].to_numpy(), tuning["baseline_mse"].max())
        if folds
        else grid.usable[0]
        for tuning, folds in zip(tunings, inner, strict=True)
    ]
    requests = [
        (train, [grid.models[point]]) for (train, _), point in zip(outer, chosen, strict=True)
    ]
    finals = []
    for (outcome,) in trainer.fit(requests, "Refitting" if fits else "Fitting"):
        if isinstance(outcome, Exception):
            raise outcome
        finals.append(outcome)
    warn_unconverged(fits + finals)
    _warn_failures(grid, tunings)

    tested = [number for number, (_, test) in enumerate(outer) if test.rows]
    errors = trainer.squared_errors([(outer[number][1], finals[number]) for number in tested])
    scores = {n: score(*outer[n], own) for n, own in zip(tested, errors, strict=True)}
    findings = []
    for number, (plan, (train, test)) in enumerate(zip(plans, outer, strict=True)):
        offered = len(plan.outer.train_targets) * len(plan.outer.train_times)
        model = clone(grid.models[chosen[number]])._adopt_from(
            problem, train, finals[number], offered
        )
        tuning = tunings[number].drop(columns="baseline_mse")
        findings.append(
            Finding(plan.outer, model, chosen[number], tuning, test, scores.get(number))
        )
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


def _sides(trainer: Trainer, fold: Fold, name: str, tested: bool = True) -> tuple[Subset, Subset]:
    train = trainer.subset(fold.train_targets, fold.train_times)
    test = train.rows and trainer.subset(fold.test_targets, fold.test_times, train.encoder)
    if not test or (tested and not test.rows):
        raise ValueError(
            f"The {'test' if test else 'training'} block of {name} is empty: its targets have no "
            "complete row at its times. Use fewer folds or a shorter time_block, or narrow the "
            "data to the period that was monitored."
        )
    return train, test


def _tune(
    trainer: Trainer, grid: Grid, inner: list[list[tuple[Subset, Subset]]], fits: list[Fit]
) -> list[pd.DataFrame]:
    """For each plan, each grid point's mean scores over the inner folds. Adds to `fits`."""
    folds = [(number, *sides) for number, own in enumerate(inner) for sides in own]
    usable = grid.usable
    models = [grid.models[position] for position in usable]
    outcomes = trainer.fit([(train, models) for _, train, _ in folds], "Tuning")

    errors = [dict(grid.errors) for _ in inner]
    trials = []
    for (number, train, test), own in zip(folds, outcomes, strict=True):
        for position, outcome in zip(usable, own, strict=True):
            if isinstance(outcome, Exception):
                errors[number].setdefault(position, outcome)
            else:
                trials.append((number, position, train, test, outcome))
                fits.append(outcome)

    means = np.zeros((len(inner), len(grid.points), len(Scores._fields)))
    squared = trainer.squared_errors([(test, fit) for *_, test, fit in trials])
    for (number, position, train, test, _), own_errors in zip(trials, squared, strict=True):
        means[number, position] += np.divide(score(train, test, own_errors), len(inner[number]))
    tunings = []
    for scores, failed, own_folds in zip(means, errors, inner, strict=True):
        if len(failed) == len(grid.points):
            raise next(iter(failed.values()))
        scores[list(failed) if own_folds else slice(None)] = np.nan
        causes = [
            str(failed[p]) or repr(failed[p]) if p in failed else "" for p in range(len(scores))
        ]
        columns = dict(zip(Scores._fields, scores.T, strict=True))
        tunings.append(pd.DataFrame(grid.points).assign(**columns, error=causes))
    return tunings


def _warn_failures(grid: Grid, tunings: Sequence[pd.DataFrame]) -> None:
    causes = {p: cause for tuning in tunings for p, cause in enumerate(tuning["error"]) if cause}
    if causes:
        lines = [f"{describe(grid.points[p])}: {cause}" for p, cause in list(causes.items())[:5]]
        warnings.warn(
            f"{len(causes)} of {len(grid.points)} grid points failed and were left out.\n"
            + "\n".join(lines),
            FitFailedWarning,
            stacklevel=4,
        )

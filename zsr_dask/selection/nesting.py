"""The engine of `search` and `cross_validate`: tune inside some training sets, then refit."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from zsr_dask._archive import PathLike
from zsr_dask._checks import listing
from zsr_dask.cluster.checkpoint import Checkpoint, digest
from zsr_dask.cluster.runner import Runner
from zsr_dask.data.loading import fingerprint
from zsr_dask.data.problem import Problem
from zsr_dask.data.time_groups import TimeGroups
from zsr_dask.models.estimator import Estimator, warn_unconverged
from zsr_dask.models.reading import Reading
from zsr_dask.models.subset import Subset
from zsr_dask.models.trainer import Trainer, View
from zsr_dask.selection.folds import Fold
from zsr_dask.selection.grid import Grid
from zsr_dask.selection.scores import Scores, score
from zsr_dask.selection.tuning import Tuning, tune, warn_failures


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
    params: dict[str, Any]
    on_edge: list[str]
    tuning: pd.DataFrame
    test: Subset
    unseen_categories: int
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
) -> dict[str, list[Finding]]:
    """The findings for each output. All outputs share each pass over the rows."""
    by_output, reading = _prepare(problem, grid, planner, runner, checkpoint, progress)
    plans = [
        (output, _with_usable_inner(reading, output, plan))
        for output, own in by_output.items()
        for plan in _without_idle(reading, output, own)
    ]
    folds = [(output, fold) for output, plan in plans for fold in (plan.outer, *plan.inner)]
    trainer, views = reading.for_folds(folds)
    each_view = iter(views)
    outer, inner = [], []
    for _, plan in plans:
        view = next(each_view)
        outer.append((view, *_sides(reading, trainer, view, plan.outer, plan.name)))
        name = f"an inner fold of {plan.name}"
        inner.append([_sides(reading, trainer, next(each_view), fold, name) for fold in plan.inner])
    # A point that could be tuned but not refitted is ruled out before any fit.
    for _, train, _ in outer:
        for position in grid.usable:
            if isinstance(route := trainer.route(train, grid.models[position]), Exception):
                grid.fail(position, route)

    tunings = [Tuning(grid.inside(sides[1]), own) for sides, own in zip(outer, inner, strict=True)]
    tune(trainer, tunings)
    chosen = [tuning.chosen() for tuning in tunings]
    warn_failures(tunings)
    finals = [tuning.grid.final(point) for tuning, point in zip(tunings, chosen, strict=True)]
    fits = trainer.fit_each([(outer[n][1], model) for n, model in enumerate(finals)])
    warn_unconverged([fit.converged for fit in fits] + [c for t in tunings for c in t.converged])

    tested = [n for n, (*_, test) in enumerate(outer) if test.rows]
    errors = trainer.squared_errors([(outer[n][2], fits[n]) for n in tested])
    scores = {n: score(*outer[n][1:], own) for n, own in zip(tested, errors, strict=True)}
    findings: dict[str, list[Finding]] = {output: [] for output in by_output}
    for n, ((output, plan), (view, train, test)) in enumerate(zip(plans, outer, strict=True)):
        own, point = tunings[n].grid, chosen[n]
        model = own.adopt(point, clone(finals[n])._adopt_from(problem, plan.outer, train, fits[n]))
        unseen = [targets[test.targets] for targets in train.encoder.unseen(view.side).values()]
        found = own.points[point], own.edges(point), tunings[n].table()
        strange = int(np.any(unseen, axis=0).sum())
        findings[output].append(Finding(plan.outer, model, *found, test, strange, scores.get(n)))
    return findings


def _prepare(
    problem: Problem,
    grid: Grid,
    planner: Planner,
    runner: Runner,
    folder: PathLike | None,
    progress: bool,
) -> tuple[dict[str, list[Plan]], Reading]:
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

    def read(times: list[np.ndarray]) -> Reading:
        learners = [grid.models[position] for position in grid.usable]
        groups = TimeGroups(len(problem.time), times)
        return Reading(problem, groups, runner, learners, checkpoint, progress)

    reading = read(_time_sets(plans))
    # Sites with no readings would leave some folds short or empty, so deal without them.
    by_output = {
        output: plans if len(monitored) == len(problem.targets) else planner(monitored)
        for output, monitored in reading.monitored.items()
    }
    if any(own is not plans for own in by_output.values()):
        wanted = [times for own in by_output.values() for times in _time_sets(own)]
        if any(reading.groups.mask(times) is None for times in wanted):
            reading = read(wanted)
    return by_output, reading


def _time_sets(plans: Sequence[Plan]) -> list[np.ndarray]:
    folds = [fold for plan in plans for fold in (plan.outer, *plan.inner)]
    return [times for fold in folds for times in (fold.train_times, fold.test_times)]


def _without_idle(reading: Reading, output: str, plans: list[Plan]) -> list[Plan]:
    def test_rows(fold: Fold) -> int:
        return reading.trainer.rows_in(reading.views[output], fold.test_targets, fold.test_times)

    idle = [plan for plan in plans if plan.narrow and not test_rows(plan.outer)]
    if not idle or len(idle) == len(plans):
        return plans
    targets = np.unique(np.concatenate([plan.outer.test_targets for plan in idle]))
    warnings.warn(
        f"{len(idle)} of {len(plans)} folds were left out: "
        f"{listing(reading.problem.targets[targets])} had no complete row at their test times.",
        stacklevel=5,
    )
    return [plan for plan in plans if plan not in idle]


def _with_usable_inner(reading: Reading, output: str, plan: Plan) -> Plan:
    """The plan without its empty inner folds. An empty fold that it cannot spare is an error."""
    fault = partial(_fault, reading.trainer, reading.views[output])
    if error := fault(plan.outer, plan.name):
        raise error
    faults = [fault(fold, f"inner fold {n} of {plan.name}") for n, fold in enumerate(plan.inner)]
    usable = [fold for fold, error in zip(plan.inner, faults, strict=True) if not error]
    if error := next(filter(None, faults), None):
        if not (plan.optional and usable):
            raise error
        warnings.warn(f"Tuning on {len(usable)} of {len(faults)} folds. {error}", stacklevel=5)
    return replace(plan, inner=usable)


def _sides(
    reading: Reading, trainer: Trainer, view: View, fold: Fold, name: str
) -> tuple[Subset, Subset]:
    # Features fitted in the fold can have gaps of their own.
    if error := _fault(trainer, view, fold, name):
        raise error
    train = reading.aimed(trainer.subset(view, fold.train_targets, fold.train_times), fold)
    return train, trainer.subset(view, fold.test_targets, fold.test_times, train.encoder)


def _fault(trainer: Trainer, view: View, fold: Fold, name: str) -> ValueError | None:
    trained = trainer.rows_in(view, fold.train_targets, fold.train_times)
    tested = not fold.test_targets.size or trainer.rows_in(view, fold.test_targets, fold.test_times)
    if trained and tested:
        return None
    return ValueError(
        f"The {'test' if trained else 'training'} block of {name} is empty: its targets have no "
        f"complete row of {view.inputs.y!r} at its times. Use fewer folds or a shorter time_block, "
        "or narrow the data to the period that was monitored."
    )

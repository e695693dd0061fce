"""The work behind `search` and `cross_validate`: tune inside training sets, refit, and score."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import ParameterGrid

from zsr_dask._archive import PathLike
from zsr_dask._checks import attempt, listing, unknown_name, warn
from zsr_dask.cluster.checkpoint import Checkpoint, digest
from zsr_dask.cluster.executor import Executor, progress_bar
from zsr_dask.data.loading import fingerprint
from zsr_dask.data.problem import Fold, Problem
from zsr_dask.data.rows import RowSource, TrainingSet
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitting import (
    Scores,
    Trial,
    fit_each,
    fit_many,
    plan_task,
    score_many,
    warn_unconverged,
)
from zsr_dask.training.options import fitted_model, read_rows, sample_weights
from zsr_dask.training.released import released_inputs, released_models

GridSpec = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


# Scores closer than this share of the best are a tie. The solvers are no more exact.
_TIE = 1e-7


# How many plans run together. Each holds every station's moments, and with features that are
# learned in the fold its own copy of the rows, so all at once would need stations² of memory.
_ROUND, _ROUND_IF_LEARNED = 16, 3


# The training set and the test set of a fold.
Split = tuple[TrainingSet, TrainingSet]


class SearchStrategy:
    """Proposes every point of a grid as a candidate, and chooses the one with the least error.

    `errors` holds, by position, why a point cannot be used. The other points carry on.
    """

    def __init__(self, model: Estimator, spec: GridSpec) -> None:
        parts = [spec or {}] if spec is None or isinstance(spec, Mapping) else spec or [{}]
        known = parameter_names(model)
        self._parts = [{name: _values(name, part[name], known) for name in part} for part in parts]
        self.points: list[dict[str, Any]] = list(ParameterGrid(self._parts))
        if model._tunes_itself and self.points != [{}]:
            raise ValueError(f"{type(model).__name__} chooses its own parameters: give it no grid.")
        self.models: list[Estimator] = [
            clone(model).set_params(**{known[n]: clone(v, safe=False) for n, v in point.items()})
            for point in self.points
        ]
        self.errors: dict[int, Exception] = {}
        for position, candidate in enumerate(self.models):
            if error := attempt(candidate._check_params):
                self.fail(position, error)

    @property
    def candidates(self) -> list[Estimator]:
        """The models of the points that can be used."""
        return [self.models[position] for position in self.usable]

    @property
    def usable(self) -> list[int]:
        """The positions of the points that have not been ruled out."""
        return [position for position in range(len(self.points)) if position not in self.errors]

    def fail(self, position: int, error: Exception) -> None:
        """Rule a point out, or raise if it was the last."""
        self.errors.setdefault(position, error)
        if not self.usable:
            raise next(iter(self.errors.values()))

    def choose(self, scores: pd.DataFrame) -> int:
        """The point with the lowest error, and among ties the simplest. NaN marks a failure."""
        mse = scores["mse"]
        tied = np.flatnonzero(mse <= mse.min() * (1 + _TIE) + 1e-14 * scores["baseline_mse"].max())
        among: list[int] = tied.tolist() or list(self.usable)
        return int(min(among, key=lambda at: self.models[at]._complexity()))

    def edges(self, position: int) -> list[str]:
        """The parameters for which a better value may lie beyond the grid."""
        edges = []
        for name, value in self.points[position].items():
            values = [v for part in self._parts for v in part.get(name, ()) if _is_number(v)]
            # Nothing lies below 0.
            if len(set(values)) > 1 and value in (min(values), max(values)) and value != 0:
                edges.append(name)
        return edges


def parameter_names(model: Estimator) -> dict[str, str]:
    """The names that a grid may use, and the name for `set_params` that each stands for."""
    names = list(model.get_params())
    inner = {n.removeprefix("model__").removeprefix("estimator__"): n for n in names if "__" in n}
    return {name: name for name in names} | inner


def _values(name: str, values: Any, known: Mapping[str, Any]) -> list[Any]:
    if name not in known:
        raise unknown_name("parameter", name, known)
    listed = (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )
    if not listed:
        raise ValueError(f"The grid has no values for {name!r}.")
    return [value.item() if isinstance(value, np.generic) else value for value in listed]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def describe(point: Mapping[str, Any]) -> str:
    """A grid point as text, for a message."""
    return ", ".join(f"{name}={value!r}" for name, value in point.items()) or "the model"


@dataclass(frozen=True)
class Plan:
    """A training set, its test block (empty for a final model), and the folds to tune on.

    Attributes
    ----------
    name : what messages call it
    outer, inner : the fold to fit and score on, and the folds inside its training set
    optional : whether an inner fold without rows is passed over, as when the user did not choose it
    narrow : whether the test block is so small that it may have no rows. The plan is then left out
    """

    name: str
    outer: Fold
    inner: list[Fold]
    optional: bool
    narrow: bool = False


@dataclass(frozen=True)
class FoldResult:
    """What came of one plan. `tuning` has a row for each grid point. A final model has no score.

    `constant` is the mean of the training targets' means, by which `scores` are relative.
    """

    fold: Fold
    model: Estimator
    params: dict[str, Any]
    on_edge: list[str]
    tuning: pd.DataFrame
    test: TrainingSet
    unseen_categories: int
    scores: Scores | None
    test_rows: int
    constant: float


# Makes the plans for the given positions of targets.
Planner = Callable[[np.ndarray], list[Plan]]


def run_plans(
    problem: Problem,
    strategy: SearchStrategy,
    planner: Planner,
    executor: Executor,
    checkpoint: PathLike | None = None,
    progress: bool = False,
) -> dict[str, list[FoldResult]]:
    """Read the rows, then tune, refit and score every plan. Returns each output's results.

    Plans run in rounds, to bound the memory. Those of one round share each pass over the rows.
    """
    rows, plans = _plan_and_read(problem, strategy, planner, executor, checkpoint, progress)
    size = max(_ROUND_IF_LEARNED if problem._learned else _ROUND, 2 * executor.capacity.threads)
    size *= len(problem._outputs)
    results: dict[str, list[FoldResult]] = {output: [] for output in problem._outputs}
    converged, folds_before, several = [], 0, len(plans) > size
    with progress_bar("Folds", len(plans), progress and several) as advance:
        for own in (plans[start : start + size] for start in range(0, len(plans), size)):
            source = rows.for_round(folds_before, progress and not several)
            converged += _run_round(source, strategy, own, results)
            folds_before += len(_folds([plan for _, plan in own]))
            advance(len(own))
    warn_unconverged(converged)
    return results


def _run_round(
    rows: RowSource,
    strategy: SearchStrategy,
    plans: Sequence[tuple[str, Plan]],
    results: dict[str, list[FoldResult]],
) -> list[bool]:
    """Tune, fit and score some plans, and add them to `results`. Returns which fits converged."""
    outer, inner = _split(rows, strategy, plans)
    tables, converged = _tune(rows, strategy, inner)
    chosen = [strategy.choose(table) for table in tables]
    models = [strategy.models[position] for position in chosen]
    fits = fit_each(rows, [(train, one) for (train, _), one in zip(outer, models, strict=True)])
    tested = [n for n, (_, test) in enumerate(outer) if test.rows]
    trials = [Trial(*outer[n], models[n], fits[n]) for n in tested]
    scores = dict(zip(tested, score_many(rows, trials), strict=True))

    for n, ((output, plan), (train, test)) in enumerate(zip(plans, outer, strict=True)):
        model = clone(models[n])._adopt(fitted_model(fits[n], train, plan.outer))
        if model._tunes_itself:
            params, edges, table = model.best_params_, [], model.tuning_
        else:
            params, edges = strategy.points[chosen[n]], strategy.edges(chosen[n])
            table = pd.DataFrame(strategy.points).join(tables[n].drop(columns="baseline_mse"))
        side = {name: values[test.targets] for name, values in rows.problem._side.items()}
        unseen = list(train.encoder.unseen(side).values())
        found = params, edges, table, test, int(np.any(unseen, axis=0).sum()), scores.get(n)
        constant = float(train.moments.mean[:, -1].mean())
        results[output].append(FoldResult(plan.outer, model, *found, test.rows, constant))
    return converged + [fit.converged for fit in fits]


def _plan_and_read(
    problem: Problem,
    strategy: SearchStrategy,
    planner: Planner,
    executor: Executor,
    folder: PathLike | None,
    progress: bool,
) -> tuple[RowSource, list[tuple[str, Plan]]]:
    """Make the plans and read the rows. Returns the rows, and each plan with its output.

    Only reading shows which targets have no rows. If there are any, the plans are made again
    without them.
    """
    plans, checkpoint = planner(np.arange(len(problem.targets))), None
    if folder is not None:
        checkpoint = Checkpoint(
            folder, _checkpoint_identity(problem, strategy, _folds(plans), executor)
        )
    rows = read_rows(problem, _folds(plans), strategy.candidates, executor, checkpoint, progress)
    by_output = {}
    for output in problem._outputs:
        stations = rows.stations(output)
        by_output[output] = plans if len(stations) == len(problem.targets) else planner(stations)
    if not rows.tells_apart(
        [f for own in by_output.values() if own is not plans for f in _folds(own)]
    ):
        folds = [fold for own in by_output.values() for fold in _folds(own)]
        rows = read_rows(problem, folds, strategy.candidates, executor, checkpoint, progress)
    return rows, [
        (output, _with_usable_inner(rows, output, plan))
        for output, own in by_output.items()
        for plan in _without_empty_tests(rows, output, own)
    ]


def _folds(plans: Sequence[Plan]) -> list[Fold]:
    return [fold for plan in plans for fold in (plan.outer, *plan.inner)]


def _checkpoint_identity(
    problem: Problem, strategy: SearchStrategy, folds: Sequence[Fold], executor: Executor
) -> dict[str, list[str]]:
    """Digests of the work in a checkpoint: today's, then any others that its manifest may have."""
    content, models = fingerprint(problem, executor), strategy.models
    inputs = problem._inputs.identity(), released_inputs(problem)
    names = [model._identity() for model in models], *released_models(models)
    return {
        "data": [digest(content, text) for text in inputs],
        "folds": [digest(*(part for fold in folds for part in vars(fold).values()))],
        "model or grid": [digest(identities) for identities in names],
    }


def _without_empty_tests(rows: RowSource, output: str, plans: list[Plan]) -> list[Plan]:
    """Leave out, with a warning, the narrow plans that have no test rows, unless none has any."""
    empty = [
        plan
        for plan in plans
        if plan.narrow and not rows.count(output, plan.outer.test_targets, plan.outer.test_times)
    ]
    if not empty or len(empty) == len(plans):
        return plans
    targets = np.unique(np.concatenate([plan.outer.test_targets for plan in empty]))
    warn(
        f"{len(empty)} of {len(plans)} folds were left out: "
        f"{listing(rows.problem.targets[targets])} had no complete row at their test times."
    )
    return [plan for plan in plans if plan not in empty]


def _with_usable_inner(rows: RowSource, output: str, plan: Plan) -> Plan:
    """The plan without its empty inner folds. An empty fold that it cannot spare is an error."""

    def fault(fold: Fold, name: str) -> ValueError | None:
        trained = rows.count(output, fold.train_targets, fold.train_times)
        return _empty_fold_error(
            output, trained, rows.count(output, fold.test_targets, fold.test_times), fold, name
        )

    if error := fault(plan.outer, plan.name):
        raise error
    faults = [fault(fold, f"inner fold {n} of {plan.name}") for n, fold in enumerate(plan.inner)]
    usable = [fold for fold, error in zip(plan.inner, faults, strict=True) if not error]
    if error := next(filter(None, faults), None):
        if not (plan.optional and usable):
            raise error
        warn(f"Tuning on {len(usable)} of {len(faults)} folds. {error}")
    return replace(plan, inner=usable)


def _empty_fold_error(
    output: str, trained: int, tested: int, fold: Fold, name: str
) -> ValueError | None:
    """The error for a fold that lacks training or test rows, given their counts, or else None."""
    if trained and (tested or not fold.test_targets.size):
        return None
    return ValueError(
        f"The {'test' if trained else 'training'} block of {name} is empty: its targets have no "
        f"complete row of {output!r} at its times. Use fewer folds or a shorter time_block, "
        "or narrow the data to the period that was monitored."
    )


def _split(
    rows: RowSource, strategy: SearchStrategy, plans: Sequence[tuple[str, Plan]]
) -> tuple[list[Split], list[list[Split]]]:
    """Each plan's outer split and its inner ones."""
    folds = [(output, fold) for output, plan in plans for fold in _folds([plan])]
    splits, outer, inner = iter(rows.split(folds, sample_weights(strategy.candidates))), [], []
    for output, plan in plans:
        own = [next(splits) for _ in _folds([plan])]
        for fold, (train, test) in zip(_folds([plan]), own, strict=True):
            name = plan.name if fold is plan.outer else f"an inner fold of {plan.name}"
            # Features fitted in the fold can have gaps of their own.
            if error := _empty_fold_error(output, train.rows, test.rows, fold, name):
                raise error
        # A point that could be tuned but not refitted is ruled out before any fit.
        for position in strategy.usable:
            if isinstance(task := plan_task(rows, own[0][0], strategy.models[position]), Exception):
                strategy.fail(position, task)
        outer.append(own[0])
        inner.append(own[1:])
    return outer, inner


def _tune(
    rows: RowSource, strategy: SearchStrategy, inner: Sequence[Sequence[Split]]
) -> tuple[list[pd.DataFrame], list[bool]]:
    """Fit and score every candidate on every inner fold.

    Returns a table for each plan, with each point's mean scores or its error, and a list of
    whether each fit converged.
    """
    flat = [(plan, train, test) for plan, folds in enumerate(inner) for train, test in folds]
    outcomes = fit_many(rows, [(train, strategy.candidates) for _, train, _ in flat], "Tuning")
    errors, trials, owners = [dict(strategy.errors) for _ in inner], [], []
    for (plan, train, test), own in zip(flat, outcomes, strict=True):
        for position, outcome in zip(strategy.usable, own, strict=True):
            if isinstance(outcome, Exception):
                errors[plan].setdefault(position, outcome)
            else:
                trials.append(Trial(train, test, strategy.models[position], outcome))
                owners.append((plan, position))
    count, tables = len(strategy.points), []
    means = np.zeros((len(inner), count, len(Scores._fields)))
    for (plan, position), scores in zip(owners, score_many(rows, trials), strict=True):
        means[plan, position] += np.divide(scores, len(inner[plan]))
    for own_means, own_errors, folds in zip(means, errors, inner, strict=True):
        if len(own_errors) == count:
            raise next(iter(own_errors.values()))
        own_means[list(own_errors) if folds else slice(None)] = np.nan
        causes = [_cause(own_errors.get(position)) for position in range(count)]
        tables.append(pd.DataFrame(own_means, columns=Scores._fields).assign(error=causes))
    if failed := {describe(strategy.points[n]): own[n] for own in errors for n in sorted(own)}:
        lines = [f"{point}: {_cause(error)}" for point, error in list(failed.items())[:5]]
        told = f"{len(failed)} of {count} grid points failed and were left out."
        warn("\n".join([told, *lines]), FitFailedWarning)
    return tables, [trial.fit.converged for trial in trials]


def _cause(error: Exception | None) -> str:
    return "" if error is None else str(error) or repr(error)

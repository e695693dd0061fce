"""Fitting many candidates on many training sets, and scoring them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from dask.utils import format_bytes
from sklearn.exceptions import ConvergenceWarning

from zsr_dask._checks import attempt, warn
from zsr_dask.cluster.checkpoint import digest
from zsr_dask.cluster.executor import Handle, progress_bar
from zsr_dask.cluster.passes import BatchCache, run_together
from zsr_dask.data.rows import RowSource, TrainingSet
from zsr_dask.solvers.blocks import Program, RowBlock, run_program
from zsr_dask.training.predictor import Outcome, Predictor

logger = logging.getLogger(__name__)

# Of a worker's memory, for the matrices of its tasks. Dask pauses a worker at 80%.
_MEMORY_SHARE = 0.6
# Below this a pass is quicker than a round trip to the scheduler.
_SMALL_BYTES = 64 * 2**20

# An unfitted `Estimator`. That class builds on this file, so it is not named here.
Candidate = Any


@dataclass(frozen=True, eq=False)
class FitTask:
    """Candidates that are solved together on one training set, most regularised first.

    Attributes
    ----------
    memory_limit : the bytes that the task's matrices may take
    solver, why : the solver's name, and the reason for it that the log gives
    shared : a key that is equal for candidates that can share work, such as normal equations
    reads_rows : false if the moments are enough
    warm_start : whether candidates with one key are solved in turn, each from the one before
    """

    train: TrainingSet
    candidates: tuple[Candidate, ...]
    memory_limit: int
    solver: str
    why: str
    shared: Hashable
    reads_rows: bool = True
    warm_start: bool = False

    def program(self, before: Sequence[Outcome]) -> Program[list[Outcome]]:
        """Train the candidates. `before` has the outcomes to take a warm start from."""
        start = next((outcome for outcome in before if isinstance(outcome, Predictor)), None)
        try:
            return (yield from self.candidates[0]._train(self, start))
        except Exception as error:
            return [error] * len(self.candidates)

    @property
    def key(self) -> str:
        """Its name in a checkpoint."""
        cells, settings = self.train.cells, [one._identity() for one in self.candidates]
        more = self.candidates[0]._trained_on(self.train)
        return f"fit-{digest(cells.targets, cells.groups, settings, *more)}"


# Tasks that each start from the one before, and the outcomes that the first starts from.
_TasksInTurn = tuple[list[FitTask], list[Outcome]]
_Finished = Callable[[FitTask, list[Outcome]], None]


def plan_task(rows: RowSource, train: TrainingSet, candidate: Candidate) -> FitTask | Exception:
    """The `FitTask` that would train a candidate, or the error that says why none can."""
    return attempt(
        candidate._task_with_options, train, int(_MEMORY_SHARE * rows.executor.capacity.memory)
    )


def fit_many(
    rows: RowSource, requests: Sequence[tuple[TrainingSet, Sequence[Candidate]]], label: str
) -> list[list[Outcome]]:
    """For each training set, the predictor or the error of each of its candidates."""
    outcomes: dict[tuple[TrainingSet, int], Outcome] = {}
    solvers: dict[Any, Any] = {}
    checkpoint, sequences = rows.checkpoint, []

    def record(task: FitTask, results: Sequence[Outcome]) -> None:
        for candidate, result in zip(task.candidates, results, strict=True):
            done = (
                result
                if isinstance(result, Exception)
                else candidate._with_limits(task.train, result)
            )
            outcomes[task.train, id(candidate)] = done

    for train, candidates in requests:
        groups: dict[Hashable, list[FitTask]] = defaultdict(list)
        for candidate in sorted(candidates, key=lambda one: one._complexity()):
            if isinstance(task := plan_task(rows, train, candidate), Exception):
                outcomes[train, id(candidate)] = task
            else:
                groups[task.solver, task.why, task.shared, task.reads_rows].append(task)
                solvers[task.solver, task.why] = None
        for tasks in groups.values():
            if not tasks[0].warm_start:
                tasks = [replace(tasks[0], candidates=tuple(one.candidates[0] for one in tasks))]
            before: list[Outcome] = []
            while tasks and checkpoint and (stored := checkpoint.get(tasks[0].key)):
                record(tasks.pop(0), before := list(stored))
            if tasks:
                sequences.append((tasks, before))
    for solver, why in solvers:
        logger.info("Using the %s solver: %s.", solver, why)

    total = sum(len(task.candidates) for tasks, _ in sequences for task in tasks)
    with progress_bar(label, total, rows.progress) as advance:

        def finished(task: FitTask, results: list[Outcome]) -> None:
            record(task, results)
            if checkpoint and all(isinstance(one, Predictor) and storable(one) for one in results):
                checkpoint.put(task.key, results)
            advance(len(results))

        _run_fits(rows.cache, sequences, finished)
    return [[outcomes[train, id(one)] for one in candidates] for train, candidates in requests]


def storable(predictor: Predictor) -> bool:
    """Whether a file can hold the predictor. Only this package's own are free of code."""
    ours = type(predictor).__module__.startswith("zsr_dask.") and predictor.storable
    return ours and (predictor.inner is None or storable(predictor.inner))


def fit_each(rows: RowSource, requests: Sequence[tuple[TrainingSet, Candidate]]) -> list[Predictor]:
    """One candidate on each training set. A failure is raised."""
    predictors = []
    for (outcome,) in fit_many(rows, [(train, [one]) for train, one in requests], "Fitting"):
        if isinstance(outcome, Exception):
            raise outcome
        predictors.append(outcome)
    return predictors


def _run_fits(cache: BatchCache, sequences: Sequence[_TasksInTurn], finished: _Finished) -> None:
    """Run a whole fit in each task or, if the rows are many, spread each over the workers.

    A fit that needs only the moments always runs whole, and is given no rows.
    """
    reading = [one for one in sequences if one[0][0].reads_rows]
    spread = reading if reading and _should_spread(cache, len(reading)) else []
    submitted: list[FitTask] = []
    handles: list[Handle] = []
    for tasks, before in sequences:
        first, last = tasks[0], before
        if spread and first.reads_rows:
            continue
        numbers = cache.holding(first.train.cells.targets) if first.reads_rows else []
        for task in tasks:
            last = cache.executor.submit(fit, task, last, cache.kept(numbers))
            submitted.append(task)
            handles.append(last)
    for position, outcomes in cache.executor.completed(handles):
        finished(submitted[position], outcomes)
    run_together(cache, [(one[0][0].train.cells, _in_turn(*one, finished)) for one in spread])


def _should_spread(cache: BatchCache, fits: int) -> bool:
    """Whether to spread these fits over the batches. It also starts caching the rows."""
    cache.keep()
    capacity, size = cache.executor.capacity, format_bytes(cache.nbytes)
    # A worker would hold every batch, and each of its threads a copy of one fold.
    copies = 1 + capacity.threads / capacity.workers
    room = min(capacity.memory / 2, cache.spare)
    if cache.kept(range(len(cache.batches))) is None or copies * cache.nbytes > room:
        why = f"{size} of rows is more than one worker should hold"
    elif fits < capacity.threads and cache.nbytes > _SMALL_BYTES:
        why = f"{fits} fits at a time would leave some of {capacity.threads} threads idle"
    else:
        logger.info("Running a whole fit in each task: %s of rows is little enough.", size)
        return False
    logger.info("Spreading each fit over the batches: %s.", why)
    return True


def fit(task: FitTask, before: list[Outcome], batches: list[list[RowBlock]]) -> list[Outcome]:
    """Run a task on batches that are all on this worker."""
    return run_program(task.program(before), [task.train.cells.of(batch) for batch in batches])


def _in_turn(tasks: list[FitTask], before: list[Outcome], finished: _Finished) -> Program[None]:
    for task in tasks:
        before = yield from task.program(before)
        finished(task, before)


def warn_unconverged(converged: Sequence[bool]) -> None:
    if count := (fits := len(converged)) - sum(converged):
        which = "The solver" if fits == 1 else f"In {count} of {fits} fits the solver"
        warn(
            f"{which} stopped before it converged. Use standardize=True, a smaller C, a larger "
            'max_iter or tol, or solver="structured".',
            ConvergenceWarning,
        )


class Scores(NamedTuple):
    """`mse` and `baseline_mse` pool the test rows. `relative_mse` counts each target equally."""

    mse: float
    baseline_mse: float
    relative_mse: float


class Trial(NamedTuple):
    """A candidate's fit to a training set, and the test set to score it on."""

    train: TrainingSet
    test: TrainingSet
    candidate: Candidate
    fit: Predictor


def score_many(rows: RowSource, trials: Sequence[Trial]) -> list[Scores]:
    """The scores of each trial: from the checkpoint if it has them, or else in at most one pass."""
    if not (trials and rows.checkpoint and all(storable(one.fit) for one in trials)):
        return _score_together(rows, trials)
    cells = [own.cells for one in trials for own in (one.train, one.test)]
    parts = [part for own in cells for part in (own.targets, own.groups)]
    key = f"scores-{digest([one.candidate._identity() for one in trials], *parts)}"
    if (stored := rows.checkpoint.get(key)) is None:
        rows.checkpoint.put(key, stored := _score_together(rows, trials))
    return [Scores(*own) for own in stored]


def _score_together(rows: RowSource, trials: Sequence[Trial]) -> list[Scores]:
    """The scores of all the trials, which share one pass if any needs the rows."""
    families: dict[tuple[TrainingSet, Hashable], list[int]] = defaultdict(list)
    for number, trial in enumerate(trials):
        families[trial.test, trial.fit.family].append(number)
    programs = []
    for (test, _), numbers in families.items():
        family = [trials[number].fit for number in numbers]
        programs.append((test.cells, family[0].squared_errors(test, family)))
    errors: dict[int, np.ndarray] = {}
    for numbers, own in zip(families.values(), run_together(rows.cache, programs), strict=True):
        errors.update(zip(numbers, own.T, strict=True))
    return [_score(one.train, one.test, errors[n]) for n, one in enumerate(trials)]


def _score(train: TrainingSet, test: TrainingSet, squared_errors: np.ndarray) -> Scores:
    """Compare each test target's errors with those of the mean of the training targets' means."""
    moments = test.moments
    constant = train.moments.mean[:, -1].mean()
    baseline = moments.scatter[:, -1, -1] + moments.weight * (moments.mean[:, -1] - constant) ** 2
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = (squared_errors / moments.weight).sum() / (baseline / moments.weight).sum()
    total = moments.weight.sum()
    return Scores(
        float(squared_errors.sum() / total), float(baseline.sum() / total), float(100 * ratio)
    )

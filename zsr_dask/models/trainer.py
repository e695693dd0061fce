"""Training and scoring many estimators on many subsets of one set of rows."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from zsr_dask.cluster.cache import BatchCache
from zsr_dask.cluster.checkpoint import Checkpoint, digest
from zsr_dask.cluster.passes import run_in_step
from zsr_dask.cluster.progress import progress_bar
from zsr_dask.data.inputs import Inputs
from zsr_dask.data.side import SideEncoder, SideTable
from zsr_dask.data.time_groups import TimeGroups
from zsr_dask.models.fits import Fit, Outcome
from zsr_dask.models.jobs import Chain, Job, run_chains
from zsr_dask.models.learner import Learner, Route, attempt
from zsr_dask.models.subset import Subset
from zsr_dask.solvers.blocks import Answer, Block, Selection, join
from zsr_dask.solvers.moments import Moments, measure

logger = logging.getLogger(__name__)

# Of a worker's memory, for the matrices of its tasks. Dask pauses a worker at 80%.
_ROOM_SHARE = 0.6


@dataclass(frozen=True, eq=False)
class View:
    """One output under one set of inputs. `series` has the number of each target's series."""

    inputs: Inputs
    side: SideTable
    series: np.ndarray


class Trainer:
    """Making one reads the rows once, for their moments. That is also where bad rows are found."""

    def __init__(
        self,
        cache: BatchCache,
        groups: TimeGroups,
        checkpoint: Checkpoint | None = None,
        progress: bool = False,
    ) -> None:
        self._cache, self.groups = cache, groups
        self._checkpoint, self._progress = checkpoint, progress
        self._logged: set[str] = set()
        self._moments = self._survey()
        self.rows = int(self._moments.rows.sum())

    def monitored(self, view: View) -> np.ndarray:
        """The targets that have a complete row."""
        return np.flatnonzero(np.isin(view.series, self._moments.targets))

    def _survey(self) -> Moments:
        numbers = range(len(self._cache.batches))
        grouping = digest(self.groups.labels) if self._checkpoint else ""
        keys = [f"moments-{digest(grouping, batch.targets)}" for batch in self._cache.batches]
        answers = [self._checkpoint and self._checkpoint.get(key) for key in keys]
        missing = [number for number in numbers if answers[number] is None]
        handles = self._cache.submit(survey, missing)
        with progress_bar("Reading", len(missing), self._progress) as advance:
            for position, answer in self._cache.runner.completed(handles):
                answers[missing[position]] = answer
                if self._checkpoint:
                    self._checkpoint.put(keys[missing[position]], answer)
                advance(1)
        if not any(answers):
            raise ValueError(
                "No row has both the output and every feature. Look for a variable that is "
                "always missing, with data.count() or `zsr info`."
            )
        return Moments(*join(answer for answer in answers if answer))

    def _selection(self, view: View, targets: np.ndarray, times: np.ndarray) -> Selection:
        groups = self.groups.mask(times)
        assert groups is not None, "the time groups were not made for these times"
        return Selection(view.series[targets], groups)

    def rows_in(self, view: View, targets: np.ndarray, times: np.ndarray) -> int:
        """How many complete rows these targets have at these times."""
        cells = self._moments
        kept = self._selection(view, targets, times).covers(cells.targets, cells.groups)
        return int(cells.rows[kept].sum())

    def subset(
        self, view: View, targets: np.ndarray, times: np.ndarray, encoder: SideEncoder | None = None
    ) -> Subset:
        """The rows of these targets at these times. Without an encoder, one is learned on them."""
        asked = self._selection(view, targets, times)
        moments, groups = self._moments.of(asked), asked.groups
        targets = np.searchsorted(view.series, moments.targets)
        encoder = encoder or SideEncoder.learn(view.side, targets)
        side, selection = encoder.encode(view.side, targets), Selection(moments.targets, groups)
        return Subset(selection, moments, side, encoder, targets, view.inputs)

    def route(self, train: Subset, learner: Learner) -> Route | Exception:
        """How the estimator would be trained, or why it cannot be."""
        return attempt(learner._route, train, int(_ROOM_SHARE * self._cache.runner.capacity.memory))

    def fit(
        self, requests: Sequence[tuple[Subset, Sequence[Learner]]], label: str
    ) -> list[list[Outcome]]:
        """For each training set, the outcome of each of its estimators."""
        outcomes: dict[tuple[Subset, int], Outcome] = {}

        def record(job: Job, results: Sequence[Outcome]) -> None:
            for learner, result in zip(job.path, results, strict=True):
                outcomes[job.train, id(learner)] = result

        chains = []
        for train, learners in requests:
            paths: dict[Route, list[Learner]] = defaultdict(list)
            for learner in sorted(learners, key=lambda learner: learner._complexity()):
                if isinstance(route := self.route(train, learner), Exception):
                    outcomes[train, id(learner)] = route
                else:
                    paths[route].append(learner)
            for route, path in paths.items():
                self._log(route)
                parts = [tuple(path)] if route.together else [(learner,) for learner in path]
                jobs, before = [Job(train, route, part) for part in parts], []
                while jobs and (stored := self._stored(jobs[0])):
                    record(jobs.pop(0), before := list(stored))
                if jobs:
                    chains.append(Chain(jobs, before))

        total = sum(len(job.path) for chain in chains for job in chain.jobs)
        with progress_bar(label, total, self._progress) as advance:

            def finished(job: Job, results: list[Outcome]) -> None:
                record(job, results)
                if self._checkpoint and all(isinstance(r, Fit) and r.storable for r in results):
                    self._checkpoint.put(_key(job), results)
                advance(len(results))

            run_chains(self._cache, chains, finished)
        return [[outcomes[train, id(one)] for one in learners] for train, learners in requests]

    def fit_each(self, requests: Sequence[tuple[Subset, Learner]]) -> list[Fit]:
        """One estimator on each training set. A failure is raised."""
        fits = []
        for (outcome,) in self.fit([(train, [learner]) for train, learner in requests], "Fitting"):
            if isinstance(outcome, Exception):
                raise outcome
            fits.append(outcome)
        return fits

    def squared_errors(self, trials: Sequence[tuple[Subset, Fit]]) -> list[np.ndarray]:
        """For each test set and fit, every test target's sum of squared errors."""
        families: dict[tuple[Subset, Hashable], list[int]] = defaultdict(list)
        for number, (test, fit) in enumerate(trials):
            families[test, fit.family].append(number)
        programs = []
        for (test, _), numbers in families.items():
            fits = [trials[number][1] for number in numbers]
            programs.append((test.selection, fits[0].squared_errors(test, fits)))
        errors: dict[int, np.ndarray] = {}
        for numbers, own in zip(families.values(), run_in_step(self._cache, programs), strict=True):
            errors.update(zip(numbers, own.T, strict=True))
        return [errors[number] for number in range(len(trials))]

    def _stored(self, job: Job) -> Sequence[Outcome] | None:
        return self._checkpoint.get(_key(job)) if self._checkpoint else None

    def _log(self, route: Route) -> None:
        if (message := f"Using the {route.solver} solver: {route.why}.") not in self._logged:
            self._logged.add(message)
            logger.info(message)


def survey(blocks: Sequence[Block]) -> Answer:
    return measure(blocks) if blocks else ()


def _key(job: Job) -> str:
    selection = job.train.selection
    settings = [learner._identity() for learner in job.path]
    # Folds may share a training block and aim at different sites.
    aims = [aim for key, aim in job.train.aims.items() if key == job.path[0]._matching()]
    aimed = [aim.weighting.coefficients for aim in aims]
    return f"fit-{digest(selection.targets, selection.groups, settings, *aimed)}"

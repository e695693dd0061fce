"""Running fits: a whole fit in each task, or each fit spread over the workers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dask.utils import format_bytes

from zsr_dask.cluster.cache import BatchCache
from zsr_dask.cluster.passes import run_in_step
from zsr_dask.cluster.runner import Handle
from zsr_dask.models.fits import Fit, Outcome
from zsr_dask.models.learner import Learner, Route
from zsr_dask.models.subset import Subset
from zsr_dask.solvers.blocks import Block, Program, run_program

logger = logging.getLogger(__name__)

# Below this a pass is quicker than a round trip to the scheduler.
_SMALL_BYTES = 64 * 2**20


@dataclass(frozen=True, eq=False)
class Job:
    """Some estimators to train together on one training set."""

    train: Subset
    route: Route
    path: tuple[Learner, ...]

    def program(self, before: Sequence[Outcome]) -> Program[list[Outcome]]:
        start = next((outcome for outcome in before if isinstance(outcome, Fit)), None)
        try:
            return (yield from self.path[0]._solve(self.train, self.route, self.path, start))
        except Exception as error:
            return [error] * len(self.path)


@dataclass(frozen=True)
class Chain:
    """Jobs on one training set that each start from the one before, the first from `before`."""

    jobs: Sequence[Job]
    before: list[Outcome]


Finished = Callable[[Job, list[Outcome]], None]


def run_chains(cache: BatchCache, chains: Sequence[Chain], finished: Finished) -> None:
    """Run every job, and call `finished` as each one ends."""
    reading = [chain for chain in chains if chain.jobs[0].route.reads_rows]
    spread = reading if reading and _should_spread(cache, len(reading)) else []

    jobs: list[Job] = []
    handles: list[Handle] = []
    for chain in chains:
        first = chain.jobs[0]
        if spread and first.route.reads_rows:
            continue
        numbers = cache.holding(first.train.selection.targets) if first.route.reads_rows else []
        before: Handle = chain.before
        for job in chain.jobs:
            before = cache.runner.submit(fit, job, before, cache.kept(numbers))
            jobs.append(job)
            handles.append(before)
    for position, outcomes in cache.runner.completed(handles):
        finished(jobs[position], outcomes)

    run_in_step(cache, [(c.jobs[0].train.selection, _follow(c, finished)) for c in spread])


def _should_spread(cache: BatchCache, fits: int) -> bool:
    cache.keep()
    capacity, size = cache.runner.capacity, format_bytes(cache.nbytes)
    # A worker would hold every batch, and each of its threads a copy of one fold.
    copies = 1 + capacity.threads / capacity.workers
    if cache.kept(range(len(cache.batches))) is None or copies * cache.nbytes > capacity.memory / 2:
        why = f"{size} of rows is more than one worker should hold"
    elif fits < capacity.threads and cache.nbytes > _SMALL_BYTES:
        why = f"{fits} fits at a time would leave some of {capacity.threads} threads idle"
    else:
        logger.info("Running a whole fit in each task: %s of rows is little enough.", size)
        return False
    logger.info("Spreading each fit over the batches: %s.", why)
    return True


def fit(job: Job, before: list[Outcome], batches: list[list[Block]]) -> list[Outcome]:
    selected = [job.train.selection.of(batch) for batch in batches]
    return run_program(job.program(before), selected)


def _follow(chain: Chain, finished: Finished) -> Program[None]:
    outcomes = chain.before
    for job in chain.jobs:
        outcomes = yield from job.program(outcomes)
        finished(job, outcomes)

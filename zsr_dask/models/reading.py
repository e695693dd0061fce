"""Reading a problem for training: once for all folds, or per fold if features are fitted there."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from zsr_dask.cluster.cache import Batch, BatchCache
from zsr_dask.cluster.checkpoint import Checkpoint
from zsr_dask.cluster.runner import Runner
from zsr_dask.data.fold import Fold
from zsr_dask.data.loading import problem_batches
from zsr_dask.data.network import Network
from zsr_dask.data.problem import Problem
from zsr_dask.data.time_groups import TimeGroups
from zsr_dask.embeddings.aiming import aims
from zsr_dask.models.learner import Learner
from zsr_dask.models.subset import Subset
from zsr_dask.models.trainer import Trainer, View

logger = logging.getLogger(__name__)


def posed(problem: Problem, learners: Sequence[Learner]) -> Problem:
    """The problem with any feature that these estimators bring along."""
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected a Problem, not a {type(problem).__name__}.")
    return problem._with([feature for one in learners for feature in one._needs(problem)])


@dataclass
class Reading:
    """Making one reads the rows. `trainer` and `views` lack what is fitted inside folds."""

    problem: Problem
    groups: TimeGroups
    runner: Runner
    learners: Sequence[Learner]
    checkpoint: Checkpoint | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        plain, count = self.problem._plain(), len(self.problem._outputs)
        batches = problem_batches(plain, self.groups, self.runner)
        self.trainer = self._train_on(batches, keep=plain is self.problem)
        series = count * np.arange(len(plain.targets))
        self.views = {
            output: View(plain._for(output)._inputs, plain._side, series + number)
            for number, output in enumerate(plain._outputs)
        }
        self.monitored = {name: self.trainer.monitored(view) for name, view in self.views.items()}
        for output in (name for name, targets in self.monitored.items() if not len(targets)):
            raise ValueError(f"No row has both {output!r} and every feature. Leave it out of y.")
        logger.info(
            "%s rows at %d targets; %s left out for a missing output or feature.",
            f"{self.trainer.rows:,}",
            max(map(len, self.monitored.values())),
            f"{count * len(plain.targets) * len(plain.time) - self.trainer.rows:,}",
        )

    def for_folds(self, folds: Sequence[tuple[str, Fold]]) -> tuple[Trainer, list[View]]:
        """A trainer, and the view to use for each output's fold."""
        if not self.problem._learned:
            return self.trainer, [self.views[output] for output, _ in folds]
        m, batches, views = len(self.problem.targets), [], []
        for number, (output, fold) in enumerate(folds, len(self.views)):
            train = self.trainer.subset(self.views[output], fold.train_targets, fold.train_times)
            own = self.problem._for(output)._learn(train.targets, fold.train_times, self.runner)
            batches += problem_batches(own, self.groups, self.runner, number * m, fold)
            views.append(View(own._inputs, own._side, number * m + np.arange(m)))
        return self._train_on(batches, keep=True), views

    def aimed(self, train: Subset, fold: Fold) -> Subset:
        """The fold's training set, with weights towards its test block or else the new sites."""
        wanted = dict.fromkeys(filter(None, (one._matching() for one in self.learners)))
        plain = self.problem._plain()._for(str(train.inputs.y))
        tested = wanted and fold.test_targets.size
        sites = plain._within(fold.test_targets, fold.test_times) if tested else plain._new_sites
        if not wanted or sites is None:
            return train
        # The model's own features, but for the readings, which a new site may not have yet.
        features = tuple(one for one in train.inputs.features if not isinstance(one, Network))
        training = plain._within(train.targets, fold.train_times)._changed(features=features)
        sites, names = sites._changed(features=features), train.inputs.feature_names
        found = aims(wanted, training, train.moments.rows, sites, names, self.runner)
        return replace(train, aims=found)

    def _train_on(self, batches: list[Batch], keep: bool) -> Trainer:
        cache = BatchCache(self.runner, batches)
        if keep and any(learner._expects_passes() for learner in self.learners):
            cache.keep()
        return Trainer(cache, self.groups, self.checkpoint, self.progress)

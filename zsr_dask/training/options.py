"""How the engine trains a model: the options that all models have, and the steps that apply."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from inspect import get_annotations, isgenerator, signature
from numbers import Real
from typing import Any, cast, dataclass_transform

import numpy as np
from sklearn.base import BaseEstimator

from zsr_dask._checks import (
    check_choice,
    check_count,
    check_number,
    too_large,
)
from zsr_dask.cluster.checkpoint import Checkpoint
from zsr_dask.cluster.executor import Executor
from zsr_dask.data.features import Feature
from zsr_dask.data.learned import SampleWeights, in_fold
from zsr_dask.data.problem import Fold, Problem, with_features
from zsr_dask.data.rows import RowSource, TrainingSet
from zsr_dask.kernels.functions import KERNELS
from zsr_dask.solvers.blocks import (
    Moments,
    Pass,
    Program,
    measure_mapped,
    measured,
    on_changed,
    on_mapped,
    sums_bytes,
)
from zsr_dask.training.fitted import (
    FittedModel,
)
from zsr_dask.training.fitting import FitTask
from zsr_dask.training.kernels import FeatureKernel, Mapped
from zsr_dask.training.predictor import Outcome, Predictor
from zsr_dask.training.response import (
    TRANSFORMS,
    Cleaning,
    Limited,
    Preparation,
    Response,
    ResponseFit,
)

# Ends the `_identity` of a model with a station effect. Change it when that effect's statistics
# change, so that no checkpoint mixes fits of two kinds.
WITH_STATION_EFFECT = " with the station effect of format 3"


@dataclass_transform(eq_default=False)
@dataclass(repr=False, eq=False)
class Trainable(BaseEstimator):
    """A model as the engine sees it. `Estimator` adds what users call, and explains the options."""

    _: KW_ONLY
    kernel_x: str = "linear"
    bandwidth_x: float | None = None
    relevance: float = 0.0
    n_components: int = 200
    weights: Any = None
    output_transform: str | None = None
    floor: float | None = None
    max_rows: int | None = None
    kriged_offset: bool = True

    standardize = True
    # For plain rows: how many of the last columns are side information.
    n_side = cast(int | None, None)  # An annotation would make it every model's parameter.
    # Whether `_solve` takes `kernel_x` itself, rather than being given its features.
    _has_own_kernel = False
    # Whether it chooses its parameters while it is fitted, and tells them in `tuning_`.
    _tunes_itself = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if get_annotations(cls):
            dataclass(repr=False, eq=False)(cls)

    def solve(self, train: TrainingSet) -> Predictor | Program[Predictor]:
        """Fit a predictor. This is the one method that a new model writes.

        Parameters
        ----------
        train : the training set: its `moments`, its `side` information, and their scalings

        Returns
        -------
        A `Predictor`. A method that needs more than the moments is a generator: it yields a `Pass`
        whenever it needs the rows, is sent the result, and returns the predictor.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method solve(self, train).")

    # A model may also override the next six, to check its parameters and to share work.

    def _check_params(self) -> None:
        """Raise a ValueError for a parameter that no data could make right."""
        check_choice("kernel_x", self.kernel_x, KERNELS)
        if self.bandwidth_x is not None:
            check_number("bandwidth_x", self.bandwidth_x)
        check_number("relevance", self.relevance, zero=True)
        check_count("n_components", self.n_components, least=1)
        if not self._sample_weights and not (self.weights is None or self._weighs_targets):
            raise ValueError(
                f"weights must be 'targets', an embeddings.KMM() or None, not {self.weights!r}."
            )
        if self.output_transform is not None:
            check_choice("output_transform", self.output_transform, TRANSFORMS)
        if self.max_rows is not None:
            check_count("max_rows", self.max_rows, least=1)
        number = isinstance(self.floor, Real) and not isinstance(self.floor, bool)
        if self.floor is not None and not (number and self.floor < np.inf):
            raise ValueError(f"floor must be a number such as 0, or None, not {self.floor!r}.")
        check_choice("value of kriged_offset", self.kriged_offset, [True, False])

    def _needs(self, problem: Problem) -> list[Feature]:
        """Features that the model wants, whether or not the problem lists them."""
        return []

    def _rereads_rows(self) -> bool:
        """Whether `_solve` is likely to make a pass, so that the rows are worth caching."""
        return True

    def _complexity(self) -> tuple[float, ...]:
        """Lower is simpler. It orders the candidates of a task, and breaks ties in a search."""
        return ()

    def _task(self, train: TrainingSet, memory_limit: int) -> FitTask:
        """Choose the solver, or raise a ValueError if none fits the memory limit."""
        return FitTask(train, (self,), memory_limit, type(self).__name__, "as asked", id(self))

    def _solve(self, task: FitTask, start: Predictor | None) -> Program[list[Outcome]]:
        """Solve each of the task's candidates, of which this is the first."""
        outcomes: list[Outcome] = []
        for candidate in task.candidates:
            solved = candidate.solve(task.train)
            outcomes.append((yield from solved) if isgenerator(solved) else solved)
        return outcomes

    # The rest gives every model its options.

    @property
    def _weighs_targets(self) -> bool:
        return isinstance(self.weights, str) and self.weights == "targets"

    @property
    def _sample_weights(self) -> SampleWeights | None:
        found = None if self.weights is None else in_fold(self.weights)
        return found if isinstance(found, SampleWeights) else None

    @property
    def _feature_kernel(self) -> FeatureKernel | None:
        if self.kernel_x == "linear":
            return None
        options = self.bandwidth_x, self.relevance, self.n_components, self.standardize
        return FeatureKernel(self.kernel_x, *options)

    def _is_raw(self, train: TrainingSet) -> bool:
        """Whether the method is wanted as it is, with no automatic floor, limit or refusal."""
        return not (self.standardize and train.checked)

    def _cleaning(self, train: TrainingSet) -> Cleaning:
        return Cleaning() if self._is_raw(train) else Cleaning.of(train)

    def _preparation(self, train: TrainingSet) -> Preparation:
        weight, wanted = train.moments.weight, self._sample_weights
        return Preparation(
            Response.of(train, self.output_transform, self.kriged_offset),
            weight.mean() / weight if self._weighs_targets else None,
            min(1.0, (self.max_rows or np.inf) / train.rows),
            train.weighers[wanted] if wanted else None,
        )

    def _keeps_rows(self) -> bool:
        """Whether the solver or one of the options is likely to need the rows again."""
        options = self.weights, self.output_transform, self.floor, self.max_rows
        plain = self.kernel_x == "linear" and all(option is None for option in options)
        return self._rereads_rows() or not plain

    def _task_with_options(self, train: TrainingSet, memory_limit: int) -> FitTask:
        """The task from `_task`, changed where an option needs the rows or prevents sharing."""
        task, kernel = self._task(train, memory_limit), self._feature_kernel
        needed = sums_bytes(len(train.sites), self.n_components)
        if kernel and not self._has_own_kernel and needed > memory_limit:
            raise ValueError(too_large(f"n_components={self.n_components:,}", needed, memory_limit))
        weights = self._sample_weights or self.weights
        options = kernel, weights, self.output_transform, self.max_rows, self.kriged_offset
        changed = kernel or self._preparation(train) or self._cleaning(train).possible is not None
        shared = task.shared, options, self.standardize
        return replace(task, shared=shared, reads_rows=task.reads_rows or bool(changed))

    def _train(self, task: FitTask, start: Predictor | None) -> Program[list[Outcome]]:
        """Train the task's candidates, and return each one's predictor or error.

        Each step applies some options and calls the next. This one drops impossible rows,
        `_train_clean` weights and transforms them, `_train_mapped` makes the kernel's features,
        and `_solve` fits.
        """
        cleaning = self._cleaning(task.train)

        def program() -> Program[list[Outcome]]:
            train = yield from cleaning.applied_to(task.train)
            return (yield from self._train_clean(replace(task, train=train), start))

        return on_changed(cleaning, program()) if cleaning else program()

    def _train_clean(self, task: FitTask, start: Predictor | None) -> Program[list[Outcome]]:
        """Weight, subsample and transform the rows. Each fit is wrapped to undo the transform."""
        preparation, sites = self._preparation(task.train), task.train.sites
        response = preparation.response

        def program() -> Program[list[Outcome]]:
            train = task.train
            if preparation:
                train = replace(train, moments=(yield from measured(len(sites))))
            outcomes = yield from self._train_mapped(replace(task, train=train), start)
            fits = {n: fit for n, fit in enumerate(outcomes) if isinstance(fit, Predictor)}
            corrections = yield from response.corrections(list(fits.values()), sites)
            for (n, fit), (factor, term) in zip(fits.items(), corrections, strict=True):
                if (floor := task.candidates[n].floor) is not None or not response.is_output:
                    outcomes[n] = ResponseFit(fit, response, factor, term, floor, fit.converged)
            return outcomes

        return on_changed(preparation, program()) if preparation else program()

    def _train_mapped(self, task: FitTask, start: Predictor | None) -> Program[list[Outcome]]:
        """Call `_solve`: on the features of `kernel_x`, unless it is linear or the model's own."""
        if self._has_own_kernel or not (kernel := self._feature_kernel):
            return (yield from self._solve(task, start))
        unmapped, landmarks = yield from kernel.fit(task.train)
        features = unmapped.at(landmarks)
        train = replace(
            task.train, moments=(yield Pass(partial(measure_mapped, features), Moments))
        )
        outcomes = yield from on_mapped(features, self._solve(replace(task, train=train), None))
        return [
            Mapped(one, features, one.converged) if isinstance(one, Predictor) else one
            for one in outcomes
        ]

    def _floor(self, train: TrainingSet) -> float | None:
        floor = train.limits.floor if self.floor is None else self.floor
        return None if floor == -np.inf else floor

    def _with_limits(self, train: TrainingSet, fit: Predictor) -> Predictor:
        """The fit, with its features clipped near training's range and its output floored."""
        if self._is_raw(train):
            return fit
        # Undoing a logarithm turns a modest extrapolation into an absurd value.
        ceiling = 2 * train.extremes[2, -1] if self.output_transform == "log" else None
        ceiling = None if train.inputs.network else ceiling
        return Limited(fit, train.limits, self._floor(train), ceiling, fit.converged)

    def _identity(self) -> str:
        """Text that is equal for models that train alike, in this and later releases."""
        defaults, params = signature(type(self)).parameters, self.get_params(deep=False)
        if weights := self._sample_weights:
            params["weights"] = repr(weights)
        # Leaving defaults out lets a later release add a parameter and still resume a checkpoint.
        changed = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in sorted(params.items())
            if name not in defaults or not np.array_equal(value, defaults[name].default)
        }
        return f"{type(self).__name__}{changed}"

    def _trained_on(self, train: TrainingSet) -> list[Any]:
        """What tells a stored fit from others of this model on the same cells."""
        weights, cleaning = self._sample_weights, self._cleaning(train)
        parts: list[Any] = [train.weighers[weights].identity] if weights else []
        parts += [cleaning.possible, cleaning.ignored] if cleaning else []
        # A fit suits only the columns that it was trained with.
        return parts + train.inputs.extra_names


def posed(problem: Problem, models: Sequence[Trainable]) -> Problem:
    """The problem, with any features added that these models need and it does not list."""
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected a Problem, not a {type(problem).__name__}.")
    return with_features(problem, [feature for one in models for feature in one._needs(problem)])


def read_rows(
    problem: Problem,
    folds: Sequence[Fold],
    models: Sequence[Trainable],
    executor: Executor,
    checkpoint: Checkpoint | None = None,
    progress: bool = False,
) -> RowSource:
    """The problem's rows, cached and checked as these models need them."""
    keep, checked = any(one._keeps_rows() for one in models), any(one.standardize for one in models)
    options: Any = {
        # An automatic floor takes a pass to score.
        "keep": keep or (checked and bool(folds)),
        "checked": checked,
        "checkpoint": checkpoint,
        "progress": progress,
    }
    return RowSource(problem, folds, executor, **options)


def sample_weights(models: Sequence[Trainable]) -> list[SampleWeights]:
    """The sample weights that these models want fitted to each training set."""
    return list(dict.fromkeys(filter(None, (one._sample_weights for one in models))))


def fitted_model(fit: Predictor, train: TrainingSet, fold: Fold) -> FittedModel:
    """The fit to a fold's training set, with what it needs to predict from a Dataset."""
    dropped = len(fold.train_targets) * len(fold.train_times) - train.rows
    record = tuple(train.sites.labels.tolist()), train.side, train.rows, dropped
    return FittedModel(fit, train.inputs, train.encoder, *record, places=train.places)

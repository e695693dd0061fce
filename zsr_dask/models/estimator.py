"""What every model shares: fit, predict, save and load."""

import logging
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from zsr_dask.archive import PathLike, read_archive, write_archive
from zsr_dask.cluster.cache import Batch, BatchCache
from zsr_dask.cluster.checkpoint import Checkpoint
from zsr_dask.cluster.runner import LocalRunner, Runner, open_runner
from zsr_dask.data.blocking import plain_blocks
from zsr_dask.data.features import Variable
from zsr_dask.data.inputs import Inputs
from zsr_dask.data.loading import problem_batches
from zsr_dask.data.problem import Problem, column_names
from zsr_dask.data.time_groups import TimeGroups
from zsr_dask.errors import listing, unknown_name
from zsr_dask.models.fits import Fit
from zsr_dask.models.learner import Learner
from zsr_dask.models.subset import Subset
from zsr_dask.models.trained import Trained
from zsr_dask.models.trainer import Trainer
from zsr_dask.parameters import check_count

logger = logging.getLogger(__name__)

# The estimators that a model file may name.
ESTIMATORS: dict[str, type["Estimator"]] = {}


class Estimator(RegressorMixin, BaseEstimator, Learner):
    """A zero-shot regressor that is also a scikit-learn one."""

    n_side: int | None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("zsr_dask."):
            ESTIMATORS[cls.__name__] = cls

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, client: Client | None = None
    ) -> Self:
        """Train on a `Problem`, as `fit(problem, client=None)`, or on plain rows in this process.

        The last `n_side` columns of plain rows are side information, and rows that agree in
        those belong to one target.
        """
        self._check_params()
        if isinstance(X, xr.Dataset):
            raise TypeError(
                "Say what to predict: fit(Problem(data, y=..., features=..., side=...))."
            )
        if not isinstance(X, Problem):
            if client is not None:
                raise ValueError("Plain rows train in this process. A cluster takes a Problem.")
            return self._fit_rows(X, y, sample_weight)
        if isinstance(y, Client):
            y, client = None, y
        if y is not None or sample_weight is not None:
            raise ValueError("A Problem holds its own outputs: call fit(problem).")
        with open_runner(client) as runner:
            trainer = open_trainer(X, TimeGroups(len(X.time)), runner, [self])
            train, fit = self._fit_all(trainer)
        return self._adopt_from(X, train, fit, len(X.targets) * len(X.time))

    def _fit_rows(self, X: Any, y: Any, sample_weight: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        n_side = check_count("n_side", self.n_side or 0, least=0)
        if (n_features := X.shape[1] - n_side) < 0:
            raise ValueError(f"n_side is {n_side}, but X has only {X.shape[1]} columns.")
        weight, offered = None, len(y)
        if sample_weight is not None:
            weight = _check_weights(sample_weight, len(y))
            X, y, weight = X[weight > 0], y[weight > 0], weight[weight > 0]
        side, targets = np.unique(X[:, n_features:], axis=0, return_inverse=True)
        default = column_names("x", n_features) + column_names("s", n_side)
        names = list(getattr(self, "feature_names_in_", default))
        features = tuple(map(Variable, names[:n_features]))
        inputs = Inputs("y", features, tuple(names[n_features:]), {}, None)

        load = partial(plain_blocks, X[:, :n_features], y, targets.ravel(), weight)
        cache = BatchCache(LocalRunner(), [Batch(load, range(len(side)), X.nbytes, True)])
        cache.keep()
        trainer = Trainer(cache, dict(zip(inputs.side, side.T, strict=True)), TimeGroups(1))
        train, fit = self._fit_all(trainer)
        labels = tuple(column_names("", len(side)))
        self._trained = Trained(
            fit, inputs, train.encoder, labels, train.side, len(y), offered - len(y)
        )
        return self

    def _fit_all(self, trainer: Trainer) -> tuple[Subset, Fit]:
        train = trainer.subset(trainer.monitored, np.arange(len(trainer.groups.labels)))
        (fit,) = trainer.fit_each([(train, self)])
        warn_unconverged([fit])
        return train, fit

    def _adopt_from(self, problem: Problem, train: Subset, fit: Fit, offered: int) -> Self:
        """Become the model of a fit on some of a problem, which offered that many rows."""
        labels = tuple(map(str, problem.targets[train.selection.targets]))
        dropped = offered - train.rows
        return self._adopt(
            Trained(fit, problem._inputs, train.encoder, labels, train.side, train.rows, dropped)
        )

    def _adopt(self, trained: Trained) -> Self:
        self._trained = trained
        self.n_features_in_ = len(trained.inputs.feature_names) + trained.side.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        return self

    @property
    def _state(self) -> Trained:
        check_is_fitted(self, "_trained")
        return self._trained

    @property
    def n_rows_(self) -> int:
        """The rows that the model was trained on."""
        return self._state.rows

    @property
    def n_dropped_rows_(self) -> int:
        """The rows left out for a missing output or feature."""
        return self._state.dropped_rows

    def predict(self, X: Any) -> Any:
        """Predict over (target, time) for a Dataset or a `Problem`, or for plain rows.

        A Dataset needs the raw variables that training had, without the output. Lazy data gives a
        lazy DataArray, which is NaN where a feature is missing.
        """
        trained = self._state
        if isinstance(X, Problem):
            ours, theirs = trained.inputs, X._inputs
            if extra := {*theirs.sources, *theirs.side} - {*ours.sources, *ours.side}:
                raise ValueError(f"The model was not trained with {listing(sorted(extra))}.")
            return trained.predict(X.data)
        if isinstance(X, xr.Dataset):
            return trained.predict(X)
        features = trained.inputs.feature_names
        named = isinstance(X, pd.DataFrame) and X.columns.inferred_type == "string"
        if named and not hasattr(self, "feature_names_in_"):
            X = _in_order(X, features + trained.encoder.names)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        side, targets = np.unique(X[:, len(features) :], axis=0, return_inverse=True)
        return trained.fit.predict(X[:, : len(features)], side, targets.ravel())

    def save(self, path: PathLike) -> None:
        """Write the model to a file or URL, as JSON and arrays. `load_model` reads it."""
        if ESTIMATORS.get(name := type(self).__name__) is not type(self):
            raise ValueError(f"A {name} cannot be saved: files hold data, never code.")
        content = {
            "estimator": name,
            "params": self.get_params(deep=False),
            "trained": self._state,
            "columns": list(getattr(self, "feature_names_in_", [])),
        }
        write_archive(path, "model", content)


def load_model(path: PathLike) -> Estimator:
    """Read a model that `save` wrote, in this or any earlier release. No code in it is run."""
    content = read_archive(path, "model")
    if content["estimator"] not in ESTIMATORS:
        raise ValueError(f"{path} holds a {content['estimator']} model. Upgrade zsr-dask.")
    model = ESTIMATORS[content["estimator"]](**content["params"])._adopt(content["trained"])
    if content["columns"]:
        model.feature_names_in_ = np.array(content["columns"], object)
    return model


def open_trainer(
    problem: Problem,
    groups: TimeGroups,
    runner: Runner,
    learners: Sequence[Learner],
    checkpoint: Checkpoint | None = None,
    progress: bool = False,
) -> Trainer:
    """Read a problem once, and keep its rows if these estimators will want them again."""
    cache = BatchCache(runner, problem_batches(problem, groups, runner))
    if any(learner._expects_passes() for learner in learners):
        cache.keep()
    trainer = Trainer(cache, problem._side, groups, checkpoint, progress)
    logger.info(
        "%s rows at %d targets; %s left out for a missing output or feature.",
        f"{trainer.rows:,}",
        len(trainer.monitored),
        f"{len(problem.targets) * len(problem.time) - trainer.rows:,}",
    )
    return trainer


def warn_unconverged(fits: Sequence[Fit]) -> None:
    if count := sum(not fit.converged for fit in fits):
        which = "The solver" if len(fits) == 1 else f"In {count} of {len(fits)} fits the solver"
        warnings.warn(
            f"{which} stopped before it converged. Use standardize=True, a smaller C, a larger "
            'max_iter or tol, or solver="structured".',
            ConvergenceWarning,
            stacklevel=4,
        )


def _check_weights(sample_weight: Any, rows: int) -> np.ndarray:
    if np.isscalar(sample_weight):
        sample_weight = np.full(rows, sample_weight)
    weight = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight must have shape {(rows,)}, not {weight.shape}.")
    if weight.min() < 0 or weight.max() == 0:
        raise ValueError("sample_weight must hold no negative number, and must not be all zero.")
    return weight


def _in_order(frame: pd.DataFrame, names: list[str]) -> Any:
    """Named columns are never taken by position."""
    for name in names:
        if name not in frame.columns:
            raise unknown_name("column", name, frame.columns)
    return frame[names].to_numpy()

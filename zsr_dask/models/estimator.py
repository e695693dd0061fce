"""What every model shares: fit, predict, save and load."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from zsr_dask._archive import PathLike, read_archive, write_archive
from zsr_dask._checks import check_count, listing, unknown_name
from zsr_dask.cluster.cache import Batch, BatchCache
from zsr_dask.cluster.runner import LocalRunner, open_runner
from zsr_dask.data.blocking import plain_blocks
from zsr_dask.data.features import Variable
from zsr_dask.data.fold import Fold
from zsr_dask.data.inputs import Inputs
from zsr_dask.data.problem import Problem, column_names
from zsr_dask.data.time_groups import TimeGroups
from zsr_dask.models.fits import Fit
from zsr_dask.models.learner import Learner
from zsr_dask.models.reading import Reading, posed
from zsr_dask.models.subset import Subset
from zsr_dask.models.trained import Trained
from zsr_dask.models.trainer import Trainer, View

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
        return self._fit_problem(posed(X, [self]), client)

    def _fit_problem(self, problem: Problem, client: Client | None) -> Self:
        everything = Fold.training(np.arange(len(problem.targets)), np.arange(len(problem.time)))
        with open_runner(client) as runner:
            reading = Reading(problem, TimeGroups(len(problem.time)), runner, [self])
            trainer, views = reading.for_folds([(name, everything) for name in problem._outputs])
            found = self._fit_all(trainer, views, partial(reading.aimed, fold=everything))
        models = [clone(self)._adopt_from(problem, everything, *own) for own in found]
        return self._adopt_all(models) if problem._several else self._adopt(models[0]._state)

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
        view = View(inputs, dict(zip(inputs.side, side.T, strict=True)), np.arange(len(side)))
        ((train, fit),) = self._fit_all(Trainer(cache, TimeGroups(1)), [view])
        self.__dict__.pop("outputs_", None)
        labels = tuple(column_names("", len(side)))
        self._trained = Trained(
            fit, inputs, train.encoder, labels, train.side, len(y), offered - len(y)
        )
        return self

    def _fit_all(
        self,
        trainer: Trainer,
        views: Sequence[View],
        aimed: Callable[[Subset], Subset] = lambda train: train,
    ) -> list[tuple[Subset, Fit]]:
        times = np.arange(len(trainer.groups.labels))
        sets = [aimed(trainer.subset(view, trainer.monitored(view), times)) for view in views]
        fits = trainer.fit_each([(train, self) for train in sets])
        warn_unconverged([fit.converged for fit in fits])
        return list(zip(sets, fits, strict=True))

    def _adopt_from(self, problem: Problem, fold: Fold, train: Subset, fit: Fit) -> Self:
        """Become the model of a fit on a fold's training block."""
        labels = tuple(map(str, problem.targets[train.targets]))
        dropped = len(fold.train_targets) * len(fold.train_times) - train.rows
        return self._adopt(
            Trained(fit, train.inputs, train.encoder, labels, train.side, train.rows, dropped)
        )

    def _adopt(self, trained: Trained) -> Self:
        self._forget()
        self._trained = trained
        self.n_features_in_ = len(trained.inputs.feature_names) + trained.side.shape[1]
        return self

    def _adopt_all(self, models: Sequence["Estimator"]) -> Self:
        """Become a model of several outputs, given one of each."""
        self._forget()
        self.outputs_ = {str(model._state.inputs.y): model for model in models}
        return self

    def _forget(self) -> None:
        for name in "_trained", "outputs_", "n_features_in_", "feature_names_in_":
            self.__dict__.pop(name, None)

    @property
    def _state(self) -> Trained:
        if hasattr(self, "outputs_"):
            raise NotFittedError(
                "The model has several outputs. Take one output's model first, as in "
                f"model.outputs_[{next(iter(self.outputs_))!r}]."
            )
        check_is_fitted(self, "_trained")
        return self._trained

    def _as_trained(self) -> "Estimator":
        """An unfitted estimator that trains as this one did, with nothing left to choose."""
        return clone(self)

    @property
    def _each_output(self) -> list["Estimator"]:
        return list(self.outputs_.values()) if hasattr(self, "outputs_") else [self]

    @property
    def n_rows_(self) -> int:
        """The rows that the model was trained on, over all its outputs."""
        return sum(model._state.rows for model in self._each_output)

    @property
    def n_dropped_rows_(self) -> int:
        """The rows left out for a missing output or feature."""
        return sum(model._state.dropped_rows for model in self._each_output)

    @property
    def side_names_(self) -> list[str]:
        """The side information in use: less what `BAHSIC` dropped, plus any `MeanEmbedder` made."""
        return list(self._state.encoder.categories)

    def predict(self, X: Any, *, readings: xr.Dataset | None = None) -> Any:
        """Predict over (target, time) for a Dataset or a `Problem`, or for plain rows.

        A Dataset needs the raw variables that training had, without the output. Lazy data gives a
        lazy DataArray, which is NaN where a feature is missing. Its coordinate `applicable` is
        false at sites outside the area of applicability. Several outputs give a Dataset.

        With `NetworkReadings`, `readings` holds the output at the training stations in the hours to
        predict, unless `X` does.
        """
        if hasattr(self, "outputs_"):
            each = {y: one.predict(X, readings=readings) for y, one in self.outputs_.items()}
            return together(each)
        trained = self._state
        if isinstance(X, Problem):
            ours, theirs = trained.inputs, X._inputs
            known = {*ours.sources, *ours.side, *trained.encoder.categories}
            if extra := {*theirs.sources, *theirs.side} - known:
                raise ValueError(f"The model was not trained with {listing(sorted(extra))}.")
            X = X.data
        if isinstance(X, xr.Dataset):
            return trained.predict(X, readings=readings)
        features = trained.inputs.feature_names
        named = isinstance(X, pd.DataFrame) and X.columns.inferred_type == "string"
        if named and not hasattr(self, "feature_names_in_"):
            X = _in_order(X, features + trained.encoder.names)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        side, targets = np.unique(X[:, len(features) :], axis=0, return_inverse=True)
        return trained.fit.predict(X[:, : len(features)], side, targets.ravel())

    def predict_interval(
        self, X: xr.Dataset | Problem, level: float = 0.9, *, readings: xr.Dataset | None = None
    ) -> xr.Dataset:
        """As `predict`, giving `prediction`, `lower` and `upper`. The model must be calibrated.

        Over many hours at many new sites like the training ones, about `level` of the readings fall
        inside. One site may be covered far less. Several outputs give `NO2`, `NO2_lower` and so on.
        """
        if hasattr(self, "outputs_"):
            each = self.outputs_.items()
            return intervals_together(
                {y: one.predict_interval(X, level, readings=readings) for y, one in each}
            )
        if (calibration := self._state.calibration) is None:
            raise ValueError(
                "The model has no intervals yet. Use zsr.calibrate(model, problem), or `zsr fit "
                "--intervals`, which measure its errors at held-out stations."
            )
        if not isinstance(X, xr.Dataset | Problem):
            raise TypeError(f"Intervals need a Dataset or a Problem, not a {type(X).__name__}.")
        return calibration.around(self.predict(X, readings=readings), level)

    def applicability(self, sites: xr.Dataset | Problem) -> pd.DataFrame:
        """Whether each site's description is near enough to a training station's to be trusted.

        The columns are the `nearest` station, the `dissimilarity` from it, the `threshold` that the
        training stations set among themselves, and `applicable`. With network readings, a site is
        also outside if it is `remote` from the stations. Several outputs are indexed by output too.
        """
        if hasattr(self, "outputs_"):
            each = {y: one.applicability(sites) for y, one in self.outputs_.items()}
            return pd.concat(each, names=["output"])
        return self._state.applicability(sites.data if isinstance(sites, Problem) else sites)

    def save(self, path: PathLike) -> None:
        """Write the model to a file or URL, as JSON and arrays. `load_model` reads it."""
        write_archive(path, "model", model_content(self))


def together(outputs: dict[str, xr.DataArray]) -> xr.Dataset:
    """One Dataset, in which a site is `applicable` if it is for every output."""
    applicable = np.all([array["applicable"] for array in outputs.values()], axis=0)
    zone = {k: v for array in outputs.values() for k, v in array.attrs.items() if k == "timezone"}
    arrays = {name: array.drop_vars("applicable") for name, array in outputs.items()}
    return xr.Dataset(arrays, {"applicable": ("target", applicable)}, zone)


def intervals_together(outputs: dict[str, xr.Dataset]) -> xr.Dataset:
    """One Dataset of `NO2`, `NO2_lower`, `NO2_upper` and so on."""
    parts: dict[str, xr.DataArray] = {}
    for y, own in outputs.items():
        parts |= {y: own["prediction"], f"{y}_lower": own.lower, f"{y}_upper": own.upper}
    return together(parts).assign_attrs(level=own.attrs["level"])


def model_content(model: Estimator) -> dict[str, Any]:
    """What an archive holds of a fitted model."""
    if ESTIMATORS.get(name := type(model).__name__) is not type(model):
        raise ValueError(f"A {name} cannot be saved: files hold data, never code.")
    content = {"estimator": name, "params": model.get_params(deep=False)}
    if hasattr(model, "outputs_"):
        return content | {"outputs": [model_content(one) for one in model.outputs_.values()]}
    columns = list(getattr(model, "feature_names_in_", []))
    return content | {"trained": model._state, "columns": columns}


def model_from(content: dict[str, Any]) -> Estimator:
    """The inverse of `model_content`."""
    if content["estimator"] not in ESTIMATORS:
        raise ValueError(f"The file holds a {content['estimator']} model. Upgrade zsr-dask.")
    model = ESTIMATORS[content["estimator"]](**content["params"])
    if "outputs" in content:
        return model._adopt_all([model_from(one) for one in content["outputs"]])
    model._adopt(content["trained"])
    if content["columns"]:
        model.feature_names_in_ = np.array(content["columns"], object)
    return model


def load_model(path: PathLike) -> Estimator:
    """Read a model that `save` wrote, in this or any earlier release. No code in it is run."""
    return model_from(read_archive(path, "model"))


def warn_unconverged(converged: Sequence[bool]) -> None:
    if count := (fits := len(converged)) - sum(converged):
        which = "The solver" if fits == 1 else f"In {count} of {fits} fits the solver"
        warnings.warn(
            f"{which} stopped before it converged. Use standardize=True, a smaller C, a larger "
            'max_iter or tol, or solver="structured".',
            ConvergenceWarning,
            stacklevel=5,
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

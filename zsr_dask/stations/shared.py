"""The response that all stations share: the rows that it sees, and its held-out predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from zsr_dask._archive import archived
from zsr_dask.data.network import NEUTRAL_COLUMNS
from zsr_dask.data.periods import step_of
from zsr_dask.data.rows import TrainingSet
from zsr_dask.data.sites import Sites
from zsr_dask.solvers.blocks import Program, RowBlock, measured, on_changed
from zsr_dask.training.options import Trainable
from zsr_dask.training.predictor import Predictor, Rows
from zsr_dask.training.response import only

_FOLDS = 3


def is_amount(train: TrainingSet) -> bool:
    """Whether the output starts at 0 and differs between sites by a factor, as NO2 does."""
    return train.limits.floor == 0 and bool(train.total.mean[0, -1] > 0)


def time_steps(train: TrainingSet) -> tuple[np.ndarray, float, int]:
    """Each time as a count of steps, the hours in a step, and the steps in a block of time.

    Errors in different blocks are nearly independent. One is a week, or four weeks of daily data,
    but shorter if the record would have fewer than a dozen.
    """
    time = pd.Index(train.time.values)
    if (step := step_of(time)) is None:
        return np.argsort(np.argsort(time)), 1.0, max(1, len(time) // 48)
    steps, hours = (
        ((time - time.min()) / step).to_numpy().round().astype(int),
        step / pd.Timedelta("1h"),
    )
    return steps, hours, int(np.clip(len(time) / 12, 1, max(168 / hours, 28)))


def label_offsets(sites: Sites) -> np.ndarray:
    """A number for each site, so that subsamples differ between sites but not with their order."""
    return 1009 * np.argsort(np.argsort(sites.labels))


def neutral_columns(train: TrainingSet) -> tuple[int, ...] | None:
    """For each feature that has a neutral form: its place, and that form's among the extras."""
    features, extra = train.inputs.feature_names, train.inputs.extra_names
    pairs = [
        (features.index(name), extra.index(neutral))
        for name, neutral in NEUTRAL_COLUMNS.items()
        if neutral in extra
    ]
    return sum(pairs, ()) or None


def neutral_features(neutral: tuple[int, ...] | None, x: np.ndarray, extra: Any) -> np.ndarray:
    """The features, with the network's readings as average stations would have given them.

    The neighbours' own levels are then left to the process, which knows their descriptions. Else a
    kerbside monitor would raise the gardens around it.
    """
    if neutral is not None:
        x = x.copy()
        x[:, list(neutral[::2])] = extra[list(neutral[1::2])].T
    return x


def with_neutral(
    train: TrainingSet, program: Callable[[TrainingSet], Program[Any]]
) -> Program[Any]:
    """Run a program on a training set whose rows have `neutral_features`."""
    if neutral_columns(train) is None:
        return program(train)

    def changed() -> Program[Any]:
        return (yield from program(replace(train, moments=(yield from measured(len(train.sites))))))

    return on_neutral(train, changed())


def on_neutral(train: TrainingSet, program: Program[Any]) -> Program[Any]:
    """As `with_neutral`, for a program that measures the changed rows itself."""
    neutral = neutral_columns(train)
    return program if neutral is None else on_changed(partial(_neutral_block, neutral), program)


def _neutral_block(neutral: tuple[int, ...], block: RowBlock) -> RowBlock:
    assert block.extra is not None
    values = block.values.copy()
    for feature, column in zip(neutral[::2], neutral[1::2], strict=True):
        values[1 + feature] = block.extra[column] - block.origin[feature]
    return replace(block, values=values)


@dataclass(frozen=True)
class CrossFitted(Predictor):
    """A `fit` to all the rows, and `folds`: fits that each left out some blocks of time.

    `fold_of` has each time's fold, and `rooted` says that a root or logarithm was fitted.
    """

    fit: Predictor
    folds: Sequence[Predictor]
    fold_of: np.ndarray
    rooted: bool

    def mean(self, rows: Rows) -> np.ndarray:
        return self.fit.mean(rows)

    def held_out(self, rows: Rows) -> np.ndarray:
        """Each training row's prediction by the fit that left its block of time out."""
        means, folds = np.empty(len(rows)), self.fold_of[rows.times]
        for number, fit in enumerate(self.folds):
            if (tested := folds == number).any():
                means[tested] = fit.mean(rows[tested])
        return means


@archived("Undescribed")
@dataclass(frozen=True)
class Undescribed(Predictor):
    """A predictor that is given one description, `side`, for every site."""

    fit: Predictor
    side: np.ndarray
    converged: bool

    @property
    def inner(self) -> Predictor:
        return self.fit

    def mean(self, rows: Rows) -> np.ndarray:
        return self.fit.mean(replace(rows, sites=_alike(rows.sites, self.side)))


def _alike(sites: Sites, side: np.ndarray) -> Sites:
    return replace(sites, side=np.tile(side, (len(sites), 1)))


def cross_fit(model: Trainable, train: TrainingSet, memory_limit: int) -> Program[CrossFitted]:
    """Fit a model to what the stations have in common: on all the rows, and then in folds.

    It sees neither the stations' descriptions nor their levels. A flexible model would learn those
    by heart, and leave the station effect no sign of how sites differ.
    """
    steps, _, length = time_steps(train)
    fold_of, side = steps // length % _FOLDS, train.side.mean(axis=0)
    means, overall = train.moments.mean[:, -1], train.total.mean[0, -1]
    scales = is_amount(train) and (means > 0).all()
    factors = overall / means if scales else np.ones(len(means))
    level = partial(_levelled, factors, overall - factors * means)

    def fitted() -> Program[Predictor]:
        moments = yield from measured(len(train.sites))
        rows = replace(train, sites=_alike(train.sites, side), moments=moments)
        (fit,) = yield from model._train_clean(model._task_with_options(rows, memory_limit), None)
        if isinstance(fit, Exception):
            raise fit
        return Undescribed(fit, side, fit.converged)

    fits = []
    for fold in range(-1, _FOLDS):
        without = partial(_without, fold_of == fold)
        fits.append((yield from on_changed(level, on_changed(without, fitted()))))
    return CrossFitted(fits[0], fits[1:], fold_of, model.output_transform is not None)


def _levelled(factors: np.ndarray, shifts: np.ndarray, block: RowBlock) -> RowBlock:
    values, targets = block.values.copy(), block.row_targets()
    values[-1] = values[-1] * factors[targets] + shifts[targets]
    return replace(block, values=values)


def _without(left_out: np.ndarray, block: RowBlock) -> RowBlock:
    return only(block, ~left_out[block.times])

"""Fitting any model as the response that all stations share, with held-out predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from zsr_dask._archive import archived
from zsr_dask.data.rows import TrainingSet
from zsr_dask.data.sites import Sites
from zsr_dask.solvers.blocks import Program, RowBlock, measured, on_changed
from zsr_dask.stations.effect import time_steps
from zsr_dask.training.options import Trainable
from zsr_dask.training.predictor import Predictor, Rows
from zsr_dask.training.response import only

_FOLDS = 3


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
    scales = train.limits.floor == 0 and (means > 0).all()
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

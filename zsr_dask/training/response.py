"""The rows as a model is fitted to them, and the way from that fit back to the output.

Any model can have a transform, a floor, sample weights, a subsample and the kriged offset. Unless
the raw method is asked for, it is also spared impossible values, and kept to training's range.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from zsr_dask._archive import archived
from zsr_dask.data.learned import Weigher
from zsr_dask.data.network import KRIGED_COLUMN
from zsr_dask.data.periods import Periods
from zsr_dask.data.plausible import Limits, unseen_annual_cycle
from zsr_dask.data.rows import TrainingSet
from zsr_dask.data.sites import Sites
from zsr_dask.kernels.features import thinning
from zsr_dask.solvers.blocks import Arrays, Pass, Program, RowBlock, measured
from zsr_dask.training.predictor import Distribution, Predictor, Rows

TRANSFORMS = ["log", "sqrt"]
# Of the mean output, added before the logarithm so that a reading of 0 is no outlier.
_LOG_SHIFT = 0.05


@archived("Response")
@dataclass(frozen=True)
class Response:
    """g(y), less g of the feature column `offset`. A transform g takes noise below 0 for 0."""

    transform: str | None
    shift: float
    offset: int | None

    @classmethod
    def of(cls, train: TrainingSet, transform: str | None, kriged: bool) -> "Response":
        """With the kriged value taken off, a small C falls back on that rather than the mean."""
        names = train.inputs.feature_names
        offset = names.index(KRIGED_COLUMN) if kriged and KRIGED_COLUMN in names else None
        mean = float(train.total.mean[0, -1]) if transform else 0.0
        if transform and (mean <= 0 or (train.extremes[1, -1] < 0 and train.limits.floor is None)):
            raise ValueError(
                f"output_transform={transform!r} needs an output that is mostly above 0, and "
                f"negative only by noise, but {train.inputs.y!r} goes down to "
                f"{train.extremes[1, -1]:.3g}. Leave the transform out."
            )
        return cls(transform, _LOG_SHIFT * mean if transform == "log" else 0.0, offset)

    @property
    def is_output(self) -> bool:
        return self.transform is None and self.offset is None

    def _forward(self, y: np.ndarray) -> np.ndarray:
        if self.transform is None:
            return y
        return (np.log if self.transform == "log" else np.sqrt)(np.maximum(y, 0) + self.shift)

    def _base(self, x: np.ndarray) -> np.ndarray:
        return np.zeros(len(x)) if self.offset is None else self._forward(x[:, self.offset])

    def __call__(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self._forward(y) - self._base(x)

    def back(self, x: np.ndarray, responses: np.ndarray) -> np.ndarray:
        """The output plus `shift`, for responses that have a row for each row of `x`."""
        values = responses + self._base(x)[:, None]
        if self.transform == "log":
            return np.exp(np.minimum(values, 300))
        return values if self.transform is None else np.maximum(values, 0) ** 2

    def corrections(self, fits: Sequence[Predictor], sites: Sites) -> Program[np.ndarray]:
        """For each fit of one family, the factor and the term that undo the transform's bias.

        They make the mean prediction equal the mean reading on the training rows: by a ratio after
        the logarithm (Snowdon, 1991), and by adding the lost variance after the square root.
        """
        factors, terms = np.ones(len(fits)), np.full(len(fits), -self.shift)
        if self.transform and fits:
            (sums,) = yield Pass(partial(self._sums, fits, sites))
            weight, observed, *predicted = sums.sum(axis=0)
            if self.transform == "log":
                factors = observed / np.array(predicted)
            else:
                terms = (observed - np.array(predicted)) / weight
        return np.column_stack([factors, terms])

    def _sums(self, fits: Sequence[Predictor], sites: Sites, blocks: Sequence[RowBlock]) -> Arrays:
        sums = []
        for block in blocks:
            rows, weights = Rows.of(block, sites), block.weights()
            fitted = fits[0].means(fits, rows)
            values = self.back(rows.x, np.column_stack([block.y, fitted]))
            sums.append([weights.sum(), *(weights @ values)])
        return (np.array(sums),)


@archived("ResponseFit")
@dataclass(frozen=True)
class ResponseFit(Predictor):
    """A fit to a response, taken back to the output: max(floor, factor · back(fit) + term)."""

    fit: Predictor
    response: Response
    factor: float
    term: float
    floor: float | None
    converged: bool

    @property
    def family(self) -> Hashable:
        return self.fit.family, self.response

    @property
    def inner(self) -> Predictor:
        return self.fit

    def mean(self, rows: Rows) -> np.ndarray:
        return self.means([self], rows)[:, 0]

    def means(self, family: Sequence[Self], rows: Rows) -> np.ndarray:
        responses = self.fit.means([one.fit for one in family], rows)
        values = self.response.back(rows.x, responses) * [one.factor for one in family]
        floors = [-np.inf if one.floor is None else one.floor for one in family]
        return np.maximum(values + [one.term for one in family], floors)


@archived("Limited")
@dataclass(frozen=True)
class Limited(Predictor):
    """A predictor that clips its features to `limits`, and its output to a floor and ceiling."""

    fit: Predictor
    limits: Limits
    floor: float | None
    ceiling: float | None
    converged: bool

    @property
    def inner(self) -> Predictor:
        return self.fit

    @property
    def family(self) -> Hashable:
        return self.fit.family, id(self.limits), self.floor, self.ceiling

    def clipped(self, rows: Rows) -> Rows:
        """The rows as the predictor inside gets them."""
        return replace(rows, x=rows.x.clip(self.limits.least, self.limits.most))

    def mean(self, rows: Rows) -> np.ndarray:
        return self.means([self], rows)[:, 0]

    def means(self, family: Sequence[Self], rows: Rows) -> np.ndarray:
        values = self.fit.means([one.fit for one in family], self.clipped(rows))
        return np.clip(values, -np.inf if self.floor is None else self.floor, self.ceiling)

    def squared_errors(self, test: TrainingSet, family: Sequence[Self]) -> Program[np.ndarray]:
        least, most = test.extremes[[0, -1], :-1]
        inside = (self.limits.least <= least).all() and (most <= self.limits.most).all()
        # Where nothing can be clipped, a linear predictor is scored without a pass.
        if inside and self.floor is self.ceiling is None:
            return self.fit.squared_errors(test, [one.fit for one in family])
        return super().squared_errors(test, family)

    def has_distribution(self, period: str | None) -> bool:
        return self.fit.has_distribution(period)

    def distribution(self, rows: Rows, periods: Periods) -> Distribution:
        return self.fit.distribution(self.clipped(rows), periods)


@dataclass(frozen=True)
class Cleaning:
    """A change of the training rows that drops impossible ones, and zeroes columns to be ignored.

    `possible` has the least and the greatest believable value of each column; None if all are.
    """

    possible: np.ndarray | None = None
    ignored: tuple[int, ...] = ()

    @classmethod
    def of(cls, train: TrainingSet) -> "Cleaning":
        least, low, high, most = train.extremes
        room = np.where((least < low) | (most > high), 1e-6 * (high - low), np.inf)
        possible = np.array([low - room, high + room]) if np.isfinite(room).any() else None
        return cls(possible, tuple(unseen_annual_cycle(train.total, train.inputs)))

    def __bool__(self) -> bool:
        return self.possible is not None or bool(self.ignored)

    def __call__(self, block: RowBlock) -> RowBlock:
        if self.possible is not None:
            low, high = (self.possible - np.append(block.origin, 0))[..., None]
            kept = ((low <= block.values[1:]) & (block.values[1:] <= high)).all(axis=0)
            block = only(block, kept)
        if columns := list(self.ignored):
            block = replace(block, values=block.values.copy(), origin=block.origin.copy())
            block.values[1:][columns] = block.origin[columns] = 0
        return block

    def applied_to(self, train: TrainingSet) -> Program[TrainingSet]:
        """The training set with the moments of its changed rows."""
        if self.possible is not None:
            return replace(train, moments=(yield from measured(len(train.sites))))
        if not (columns := list(self.ignored)):
            return train
        mean, scatter = train.moments.mean.copy(), train.moments.scatter.copy()
        mean[:, columns] = scatter[:, columns] = scatter[:, :, columns] = 0
        return replace(train, moments=train.moments._replace(mean=mean, scatter=scatter))


@dataclass(frozen=True)
class Preparation:
    """A change of the training rows: a `share` of them, with their weights and their response."""

    response: Response
    target_weights: np.ndarray | None
    share: float
    weigher: Weigher | None

    def __bool__(self) -> bool:
        weighted = self.target_weights is not None or self.weigher is not None
        return weighted or not self.response.is_output or self.share < 1

    def __call__(self, block: RowBlock) -> RowBlock:
        if self.share < 1:
            block = _subsample(block, self.share)
        if self.target_weights is not None:
            block = replace(
                block, weight=block.weights() * self.target_weights[block.row_targets()]
            )
        if self.weigher is not None:
            block = replace(block, weight=block.weights() * self.weigher(block.features()))
        if not self.response.is_output:
            values = np.vstack([block.values[:-1], self.response(block.features(), block.y)])
            block = replace(block, values=values)
        return block


def only(block: RowBlock, kept: np.ndarray) -> RowBlock:
    """The rows marked in `kept`. A target keeps one row at least, so that it still has moments."""
    kept[block.bounds[:-1]] |= ~np.logical_or.reduceat(kept, block.bounds[:-1])
    counts = np.add.reduceat(kept, block.bounds[:-1], dtype=int)
    return block.take(kept, bounds=np.append(0, counts.cumsum()))


def _subsample(block: RowBlock, share: float) -> RowBlock:
    """Fewer rows with the same total weight in each cell, so that C keeps its meaning."""
    kept, starts, weights = (
        thinning(np.arange(len(block)), share),
        block.bounds[:-1],
        block.weights(),
    )
    kept[starts] = True
    growth = np.add.reduceat(weights, starts) / np.add.reduceat(weights * kept, starts)
    block = only(block, kept)
    return replace(block, weight=weights[kept] * np.repeat(growth, np.diff(block.bounds)))

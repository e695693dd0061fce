"""What DSIL is fitted to, if not the output itself, and the way back to the output."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from zsr_dask._archive import archived
from zsr_dask.data.network import KRIGED_COLUMN
from zsr_dask.embeddings.aiming import Aim
from zsr_dask.models.fits import Fit
from zsr_dask.models.subset import Subset
from zsr_dask.solvers.blocks import Answer, Block, Program, Query

TRANSFORMS = ["log", "sqrt"]
# Of the mean output, added before the logarithm so that a reading of 0 is no outlier.
_LOG_SHIFT = 0.05


@archived("Response")
@dataclass(frozen=True)
class Response:
    """g(y), less g of the feature column `offset`. A transform g counts a negative value as 0."""

    transform: str | None
    shift: float
    offset: int | None

    @classmethod
    def of(cls, train: Subset, transform: str | None) -> "Response":
        # With the network's estimate taken off, a smaller C falls back on it rather than the mean.
        names = train.inputs.feature_names
        offset = names.index(KRIGED_COLUMN) if KRIGED_COLUMN in names else None
        mean = float(train.moments.total().mean[0, -1]) if transform else 0.0
        if transform and mean <= 0:
            raise ValueError(
                f"output_transform={transform!r} needs an output that is mostly above 0, and its "
                f"mean is {mean:.3g}. Leave the transform out."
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

    def corrections(self, fits: Sequence[Fit], side: np.ndarray) -> Program[np.ndarray]:
        """For each fit of one family, the factor and the term that undo the transform's bias.

        They make the mean prediction equal the mean reading on the training rows: by a ratio after
        the logarithm (Snowdon, 1991), and by adding the lost variance after the square root.
        """
        factors, terms = np.ones(len(fits)), np.full(len(fits), -self.shift)
        if self.transform:
            (sums,) = yield Query(partial(self._sums, fits, side))
            weight, observed, *predicted = sums.sum(axis=0)
            if self.transform == "log":
                factors = observed / np.array(predicted)
            else:
                terms = (observed - np.array(predicted)) / weight
        return np.column_stack([factors, terms])

    def _sums(self, fits: Sequence[Fit], side: np.ndarray, blocks: Sequence[Block]) -> Answer:
        sums = []
        for block in blocks:
            x, weights = block.features(), block.weights()
            fitted = fits[0].predict_family(fits, x, side, block.row_targets())
            values = self.back(x, np.column_stack([block.y, fitted]))
            sums.append([weights.sum(), *(weights @ values)])
        return (np.array(sums),)


@archived("ResponseFit")
@dataclass(frozen=True)
class ResponseFit(Fit):
    """A fit to a response, taken back to the output: max(floor, factor · back(fit) + term)."""

    fit: Fit
    response: Response
    factor: float
    term: float
    floor: float | None
    converged: bool

    @property
    def family(self) -> Hashable:
        return self.fit.family, self.response

    def predict(self, x: np.ndarray, side: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self.predict_family([self], x, side, targets)[:, 0]

    def predict_family(
        self, fits: Sequence[Self], x: np.ndarray, side: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        responses = self.fit.predict_family([one.fit for one in fits], x, side, targets)
        values = self.response.back(x, responses) * [one.factor for one in fits]
        floors = [-np.inf if one.floor is None else one.floor for one in fits]
        return np.maximum(values + [one.term for one in fits], floors)


def unwrapped(fit: Fit) -> Fit:
    """The fit to the response."""
    return fit.fit if isinstance(fit, ResponseFit) else fit


@dataclass(frozen=True)
class Rows:
    """A change of the training rows: a `share` of them, with other weights and their response."""

    response: Response
    target_weights: np.ndarray | None
    share: float
    aim: Aim | None = None

    @classmethod
    def of(cls, train: Subset, response: Response, equal: bool, most: int | None) -> "Rows":
        weight = train.moments.weight
        share = min(1.0, (most or train.rows) / train.rows)
        return cls(response, weight.mean() / weight if equal else None, share)

    @property
    def are_unchanged(self) -> bool:
        weighted = self.target_weights is not None or self.aim is not None
        return self.response.is_output and not weighted and self.share == 1

    def __call__(self, block: Block) -> Block:
        if self.share < 1:
            block = _thinned(block, self.share)
        if self.target_weights is not None:
            block = replace(
                block, weight=block.weights() * self.target_weights[block.row_targets()]
            )
        if self.aim is not None:
            block = replace(block, weight=block.weights() * self.aim(block.features()))
        if not self.response.is_output:
            values = np.vstack([block.values[:-1], self.response(block.features(), block.y)])
            block = replace(block, values=values)
        return block


def _thinned(block: Block, share: float) -> Block:
    """Fewer rows with the same total weight in each cell, so that C keeps its meaning."""
    # Steps of the golden ratio spread evenly, and never fall in with the hour of the day.
    kept = np.arange(len(block)) * (np.sqrt(5) - 1) / 2 % 1 < share
    starts, weights = block.bounds[:-1], block.weights()
    kept[starts] = True
    counts = np.add.reduceat(kept, starts, dtype=int)
    growth = np.add.reduceat(weights, starts) / np.add.reduceat(weights * kept, starts)
    return replace(
        block,
        values=block.values.compress(kept, axis=1),
        bounds=np.append(0, counts.cumsum()),
        weight=weights[kept] * np.repeat(growth, counts),
    )

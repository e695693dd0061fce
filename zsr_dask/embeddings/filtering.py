"""The hidden Markov filter of Fukumizu, Song and Gretton (2013)."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from zsr_dask._checks import check_number, warn
from zsr_dask.embeddings.core import (
    UNHEARD_OF,
    conditioning,
    posterior_weights,
    second_regularization,
    span,
)
from zsr_dask.embeddings.distributions import function_values, valid_weights
from zsr_dask.embeddings.options import choose_kernel
from zsr_dask.embeddings.samples import (
    as_sample,
    check_paired,
    check_step,
    column_names,
    in_order,
    one_row,
    row_times,
    time_step,
    with_gaps,
    without_codes,
)
from zsr_dask.kernels.features import FeatureMap, Scaling
from zsr_dask.kernels.functions import Kernel
from zsr_dask.solvers.blocks import RowMap

# Directions of the features with less than this share of the variance only cost time.
_NEGLIGIBLE = 1e-8
# An observation this many times training's range beyond it is a faulty sensor, and no episode.
_IMPOSSIBLE = 10
# The feature maps of so many patterns of missing columns are kept while predicting.
_PATTERNS = 32


class KernelFilter(BaseEstimator):
    """Tracks a hidden state from observations, having learned both from a run in which it was seen.

    Each step is the sum rule over (state, next state) pairs, then Bayes' rule on the observation.
    Rows are equal steps in time, and NaN marks what is missing. Columns are standardised.

    Parameters
    ----------
    kernel : {"rbf", "laplacian", "matern", "poly", "delta"}
    bandwidth : float or None
        On states, in standard deviations. None is their median distance.
    regularization : float
        λ of the sum rule.
    n_components : int or None
        The rank. None is the exact form, for up to 5,000 steps.
    observation_bandwidth : float or None
        In standard deviations. None is twice the observations' median distance.
    bayes_regularization : float or None
        λ′ of Bayes' rule. None is λ / 100n for n steps.
    seed : int
        Chooses the landmarks.

    Examples
    --------
    >>> states = np.arange(60) % 3
    >>> model = KernelFilter("delta", regularization=1e-8).fit(states, states == 0)
    >>> model.predict([1, np.nan, 0]).round(6)
    array([0., 1., 2.])
    """

    def __init__(
        self,
        kernel: str = "rbf",
        bandwidth: float | None = None,
        regularization: float = 0.1,
        n_components: int | None = 100,
        *,
        observation_bandwidth: float | None = None,
        bayes_regularization: float | None = None,
        seed: int = 0,
    ) -> None:
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.regularization = regularization
        self.n_components = n_components
        self.observation_bandwidth = observation_bandwidth
        self.bayes_regularization = bayes_regularization
        self.seed = seed

    def fit(self, states: ArrayLike, observations: ArrayLike) -> Self:
        """Learn from one run of `states`, and the `observations` at the same steps.

        To join several runs, put a row of NaN between them.
        """
        check_number("regularization", self.regularization)
        if self.observation_bandwidth is not None:
            check_number("observation_bandwidth", self.observation_bandwidth)
        if self.kernel == "linear":
            raise ValueError(
                "The linear kernel embeds a mean alone, and Bayes' rule needs a distribution. "
                'Use kernel="rbf".'
            )
        x, known = with_gaps(states, "states")
        o, seen = with_gaps(observations, "observations")
        check_paired(states=x, observations=o)
        if self.kernel != "delta":
            known, seen = without_codes(x, known, "states"), without_codes(o, seen, "observations")
        known, seen = (np.asarray(mask.all(axis=1)) for mask in (known, seen))
        moves, both = np.flatnonzero(known[:-1] & known[1:]), known & seen
        self._step = _shared_step(states, observations, moves)
        if min(len(moves), both.sum()) < 2:
            raise ValueError(
                f"The run has {len(moves)} states with a next state, and {both.sum()} with a "
                "complete observation. It needs at least two of each, and hundreds to be useful."
            )
        self._second = second_regularization(
            self.bayes_regularization, self.regularization, both.sum()
        )
        self._state_map = self._features(x[known], self.bandwidth, 1)
        self._observations = o[both]
        self._whole = self._observer(tuple(range(o.shape[1])))
        self._paired = self._state_map(x[both])
        self._to_paired = conditioning(self._paired, self.regularization)
        self._next = self._state_map(x[moves + 1])
        self._to_next = conditioning(self._state_map(x[moves]), self.regularization)
        self._marginal = self._state_map(x[known]).mean(axis=0)
        self._states = x[both, 0] if np.ndim(states) == 1 else x[both]
        self._widths = x.shape[1], o.shape[1]
        self._names = column_names(states), column_names(observations)
        return self

    def predict(
        self,
        observations: ArrayLike,
        function: Callable[[np.ndarray], ArrayLike] | None = None,
        start: ArrayLike | None = None,
    ) -> np.ndarray:
        """The mean state at each step, given the observations up to it.

        With a `function`, which takes all the training states and gives a value or a row for
        each, it is the mean of that. A mean is kept within the range of its training values, so
        that of a condition is a probability. `start` is the state one step before the first
        observation, if it is known. An observation with any NaN is skipped.
        """
        check_is_fitted(self, "_states")
        if function is not None and not callable(function):
            raise TypeError(f"function must be callable, not {function!r}. Did you mean start=?")
        observations = in_order(observations, self._names[1], "observations")
        rows, seen = with_gaps(observations, "observations", self._widths[1])
        check_step(time_step(row_times(observations), "observations"), self._step)
        values = function_values(function, self._states)
        embedding = self._marginal
        if start is not None:
            state = as_sample(one_row(start, self._names[0], "start"), "start", self._widths[0])
            embedding = self._advance(self._state_map(state)[0])
        usable = seen
        # The delta kernel's values are symbols, which have no range.
        if self.kernel != "delta":
            seen = without_codes(rows, seen, "observations", self._observations)
            rows, usable = self._within_training(rows, seen)
        steps = self._posteriors(embedding, rows, usable)
        means, used = zip(*((np.tensordot(w, values, 1), took) for w, took in steps), strict=True)
        if skipped := (given := seen.any(axis=1).sum()) - sum(used):
            warn(
                f"{skipped:,} of {given:,} observations are unlike any that training had, so they "
                "were skipped. Check their units, or train on a wider run."
            )
        return np.clip(means, values.min(axis=0), values.max(axis=0))

    def _posteriors(
        self, embedding: np.ndarray, rows: np.ndarray, seen: np.ndarray
    ) -> Iterator[tuple[np.ndarray, bool]]:
        """The weights of the training states after each observation, and whether it was used."""
        observer = lru_cache(_PATTERNS)(self._observer)
        for row, known in zip(rows, seen, strict=True):
            # Negative weights in a prior grow from step to step. Those of a posterior are kept:
            # they let it be narrower than the kernel.
            weights, used = valid_weights(self._to_paired @ embedding), False
            if known.any():
                columns = tuple(np.flatnonzero(known).tolist())
                features, trained = self._whole if known.all() else observer(columns)
                observed = features(row[None, known])[0]
                # After a jump that training never saw, start afresh from the observation alone.
                for prior in weights, np.full(len(weights), 1 / len(weights)):
                    posterior = posterior_weights(trained, prior, observed, self._second)
                    if used := bool(posterior.sum() > UNHEARD_OF):
                        weights = posterior / posterior.sum()
                        embedding = weights @ self._paired
                        break
            yield weights, used
            embedding = self._advance(embedding)

    def _within_training(self, rows: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The observations held to training's range, and their mask less any impossible values."""
        low, high = self._observations.min(axis=0), self._observations.max(axis=0)
        held = rows.clip(low, high)
        beyond = np.abs(rows - held) * seen
        possible = beyond <= _IMPOSSIBLE * (high - low)
        if far := np.count_nonzero(((beyond > (high - low) / 2) & possible).any(axis=1)):
            warn(
                f"{far:,} of {len(rows):,} observations lie far outside training's range, so they "
                "count as its nearest end. Check their units, or train on a wider run."
            )
        return held, seen & possible

    def _advance(self, embedding: np.ndarray) -> np.ndarray:
        """The sum rule over (state, next state), scaled so that long gaps do not fade it."""
        weights = self._to_next @ embedding
        total = weights.sum()
        return weights @ self._next / total if total > UNHEARD_OF else self._marginal

    def _features(self, sample: np.ndarray, bandwidth: float | None, medians: int) -> RowMap:
        """A feature map on rows in their own units, cut down to the directions that are used."""
        scaling = Scaling.of(sample)
        kernel = choose_kernel(scaled := scaling.scaled(sample), self.kernel, bandwidth)
        if bandwidth is None:
            kernel = Kernel(kernel.name, medians * kernel.bandwidth)
        features = span(scaled, kernel, self.n_components, self.seed)
        features = replace(features, center=scaling.center, scale=scaling.scale)
        z = features(sample)
        spectrum, axes = np.linalg.eigh(z.T @ z)
        return partial(_along, features, axes[:, spectrum >= _NEGLIGIBLE * spectrum.sum()])

    def _observer(self, columns: tuple[int, ...]) -> tuple[RowMap, np.ndarray]:
        """The feature map of some columns of the observations, and its values in training."""
        sample = self._observations[:, columns]
        features = self._features(sample, self.observation_bandwidth, 2)
        return features, features(sample)


def _shared_step(states: ArrayLike, observations: ArrayLike, moves: np.ndarray) -> float | None:
    first, second = row_times(states), row_times(observations)
    ticks = [times.as_unit("us").asi8[moves] for times in (first, second) if times is not None]
    if ticks and (ticks[0] != ticks[-1]).any():
        raise ValueError(
            "The states and the observations have different times. Line them up, as with "
            "observations.reindex(states.index), or pass .to_numpy() to go by position."
        )
    return time_step(second if first is None else first, "the run", moves)


def _along(features: FeatureMap, axes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return features(rows) @ axes

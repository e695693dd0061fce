"""The hidden Markov filter of Fukumizu, Song and Gretton (2013)."""

from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.preprocessing import StandardScaler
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
)
from zsr_dask.kernels.features import FeatureMap
from zsr_dask.kernels.functions import Kernel

# Directions of the features with less than this share of the variance only cost time.
_NEGLIGIBLE = 1e-8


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
        self._observation_map = self._features(o[both], self.observation_bandwidth, 2)
        self._observed = self._observation_map(o[both])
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
        steps = self._posteriors(embedding, rows, seen)
        means, used = zip(*((np.tensordot(w, values, 1), took) for w, took in steps), strict=True)
        _warn_skipped(seen, sum(used))
        return np.clip(means, values.min(axis=0), values.max(axis=0))

    def _posteriors(
        self, embedding: np.ndarray, rows: np.ndarray, seen: np.ndarray
    ) -> Iterator[tuple[np.ndarray, bool]]:
        """The weights of the training states after each observation, and whether it was used."""
        for row, known in zip(rows, seen, strict=True):
            # Negative weights in a prior grow from step to step. Those of a posterior are kept:
            # they let it be narrower than the kernel.
            weights, used = valid_weights(self._to_paired @ embedding), False
            if known.all():
                observed = self._observation_map(row[None])[0]
                posterior = posterior_weights(self._observed, weights, observed, self._second)
                if used := bool(posterior.sum() > UNHEARD_OF):
                    weights = posterior / posterior.sum()
                    embedding = weights @ self._paired
            yield weights, used
            embedding = self._advance(embedding)

    def _advance(self, embedding: np.ndarray) -> np.ndarray:
        """The sum rule over (state, next state), scaled so that long gaps do not fade it."""
        weights = self._to_next @ embedding
        total = weights.sum()
        return weights @ self._next / total if total > UNHEARD_OF else self._marginal

    def _features(self, sample: np.ndarray, bandwidth: float | None, medians: int) -> "_Features":
        scaler = StandardScaler().fit(sample)
        scaled = (sample - scaler.mean_) / scaler.scale_
        kernel = choose_kernel(scaled, self.kernel, bandwidth)
        if bandwidth is None:
            kernel = Kernel(kernel.name, medians * kernel.bandwidth)
        return _Features(scaler, span(scaled, kernel, self.n_components, self.seed), sample)


def _shared_step(states: ArrayLike, observations: ArrayLike, moves: np.ndarray) -> float | None:
    first, second = row_times(states), row_times(observations)
    ticks = [times.as_unit("us").asi8[moves] for times in (first, second) if times is not None]
    if ticks and (ticks[0] != ticks[-1]).any():
        raise ValueError(
            "The states and the observations have different times. Line them up, as with "
            "observations.reindex(states.index), or pass .to_numpy() to go by position."
        )
    return time_step(second if first is None else first, "the run", moves)


def _warn_skipped(seen: np.ndarray, used: int) -> None:
    """Gaps are expected. Readings that were there and counted for nothing are not."""
    whole, some = seen.all(axis=1).sum(), seen.any(axis=1).sum()
    if used < whole:
        warn(
            f"{whole - used:,} of {whole:,} observations are unlike any that training had in such "
            "a state, so they were skipped. Check their units, or train on a wider run."
        )
    if 2 * whole < some:
        warn(
            f"{some - whole:,} of {some:,} observations lack a column, most often number "
            f"{seen.sum(axis=0).argmin()}, so they were skipped. Fill it, or train without it."
        )


class _Features:
    """A feature map on rows in their own units, cut down to the directions that a sample uses."""

    def __init__(self, scaler: StandardScaler, features: FeatureMap, sample: np.ndarray) -> None:
        self._center, self._scale, self._map = scaler.mean_, scaler.scale_, features
        self._axes = np.eye(features.width)
        z = self(sample)
        spectrum, axes = np.linalg.eigh(z.T @ z)
        self._axes = axes[:, spectrum >= _NEGLIGIBLE * spectrum.sum()]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self._map((rows - self._center) / self._scale) @ self._axes

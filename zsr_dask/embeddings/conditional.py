"""The whole distribution of y given x."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr
from distributed import Client
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from zsr_dask._checks import check_choice, check_count, check_number, check_numbers
from zsr_dask.data.problem import Problem
from zsr_dask.embeddings.atoms import function_values
from zsr_dask.embeddings.conditional_basis import choose_basis, searches_bandwidth
from zsr_dask.embeddings.conditional_blocks import Blocks, Folding
from zsr_dask.embeddings.conditional_sums import STRIP_ROWS, Conditional
from zsr_dask.embeddings.labels import as_frame
from zsr_dask.embeddings.samples import as_sample, check_exact, check_shape
from zsr_dask.embeddings.spaces import check_map
from zsr_dask.embeddings.validity import exceedances, quantiles
from zsr_dask.kernels.functions import KERNELS

# The exact form holds a square matrix of this many rows for each fold, at 72 MB each.
EXACT_ROWS = 3000


class ConditionalEmbedding(RegressorMixin, BaseEstimator):
    """Probabilities, quantiles, samples and expectations of a number y, given a row x.

    It weights the training outputs by β(x) = (K + λI)⁻¹ kₓ (Song and others, 2009), with the
    kernel centred so that the weights sum to 1. Dask arrays are summed on the workers, and give
    lazy answers.

    Parameters
    ----------
    kernel : {"rbf", "laplacian", "matern", "poly", "linear", "delta"}
    bandwidth : float or None
        In standardised units if `standardize`. None cross-validates multiples of the median
        distance.
    regularization : float or None
        λ. None chooses it by cross-validation.
    n_components : int or None
        The rank. None is the exact form, for up to 3,000 rows.
    standardize : bool
        Centre and scale the columns of X.
    side_scale : float
        Multiplies the side information: 0 ignores it.
    n_side : int or None
        How many of the last columns are side information s. With any, the kernel is DSIL's
        product (1 + k(x, x′))(1 + s·s′).
    n_splits : int
        The number of folds.
    block_size : int or None
        How many consecutive rows stay together in a fold. None is a fiftieth of the rows.
    seed : int
        Chooses the landmarks.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.uniform(-2, 2, (500, 1))
    >>> model = ConditionalEmbedding().fit(X, X[:, 0] + 0.3 * rng.normal(size=500))
    >>> model.exceedance([[-1.5], [1.5]], 0).round(1)
    array([0., 1.])
    """

    def __init__(
        self,
        kernel: str = "rbf",
        bandwidth: float | None = None,
        regularization: float | None = None,
        n_components: int | None = 512,
        *,
        standardize: bool = True,
        side_scale: float = 1.0,
        n_side: int | None = None,
        n_splits: int = 5,
        block_size: int | None = None,
        seed: int = 0,
    ) -> None:
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.regularization = regularization
        self.n_components = n_components
        self.standardize = standardize
        self.side_scale = side_scale
        self.n_side = n_side
        self.n_splits = n_splits
        self.block_size = block_size
        self.seed = seed

    def fit(self, X: Any, y: Any = None, groups: Any = None, client: Client | None = None) -> Self:
        """Train on paired rows. Rows with the same label in `groups` stay together in a fold."""
        self._check_params()
        if isinstance(X, Problem | xr.Dataset):
            raise TypeError(
                "ConditionalEmbedding takes arrays. For the distribution at an unmonitored site, "
                "use zsr_dask.ConditionalDSIL().fit(problem)."
            )
        if y is None:
            raise ValueError(
                "ConditionalEmbedding requires y to be passed, but the target y is None."
            )
        if isinstance(X, da.Array) or isinstance(y, da.Array):
            X, y = _as_array(X, "X", 2), _as_array(y, "y", 1)
            check_shape(X.shape, "X")
            validate_data(self, X, skip_check_array=True)
        else:
            X, y = validate_data(self, as_frame(X), y, dtype=np.float64, y_numeric=True)
        if (n_side := self.n_side or 0) >= X.shape[1]:
            raise ValueError(f"n_side is {n_side}, which leaves none of X's {X.shape[1]} columns.")
        if self.n_components is None:
            check_exact(len(X), "a conditional embedding", EXACT_ROWS)
        blocks = Blocks(X, y, None if groups is None else _as_array(groups, "groups", 1), client)
        folding = Folding(1)
        if self.regularization is None or searches_bandwidth(self.kernel, self.bandwidth):
            folding = blocks.folding(self.n_splits, self.block_size)
        params = self.get_params() | {"n_side": n_side}
        del params["n_splits"], params["block_size"]
        basis, kernel = blocks.survey(folding, partial(choose_basis, **params))
        self._fit = blocks.sums(folding, basis).solve(basis, self.regularization)
        self.bandwidth_, self.regularization_ = kernel.bandwidth, self._fit.regularization
        return self

    def exceedance(self, X: Any, threshold: ArrayLike) -> Any:
        """P(y > threshold | x) for each row, with a last axis if there are several thresholds."""
        thresholds = check_numbers(threshold, "threshold", -np.inf, np.inf)
        return self._answer(partial(_exceed, self._state, thresholds.ravel()), X, thresholds.shape)

    def quantile(self, X: Any, q: ArrayLike) -> Any:
        """The q-quantile of y for each row, with a last axis if there are several q."""
        wanted = check_numbers(q, "q", 0, 1)
        return self._answer(partial(_quantile, self._state, wanted.ravel()), X, wanted.shape)

    def sample(self, X: Any, n_samples: int = 1, seed: int = 0) -> Any:
        """Independent draws of y, in an array of shape (rows, n_samples)."""
        shape = (check_count("n_samples", n_samples, 1),)
        draw = partial(_draw, self._state, n_samples, check_count("seed", seed, 0))
        return self._answer(draw, X, shape)

    def expect(self, X: Any, function: Callable[[np.ndarray], ArrayLike] | None = None) -> Any:
        """E[f(y) | x], for an f that takes a vector of y and gives a value or a row for each.

        It uses the raw weights, so it is the kernel ridge regression of f(y), and may leave f's
        range. For a probability, use `exceedance`.
        """
        fit = self._state
        atoms = fit.basis.atoms
        values = function_values(function, atoms)
        coef = fit.coef @ values.reshape(len(atoms), -1)
        return self._answer(partial(_expect, fit, coef), X, values.shape[1:])

    def predict(self, X: Any) -> Any:
        """The mean of y for each row."""
        return self.expect(X)

    @property
    def _state(self) -> Conditional:
        check_is_fitted(self, "_fit")
        return self._fit

    def _answer(self, read: Callable[..., np.ndarray], X: Any, shape: tuple[int, ...]) -> Any:
        width = int(np.prod(shape))
        if not isinstance(X, da.Array):
            X = validate_data(self, as_frame(X), dtype=np.float64, reset=False)
            return _by_strips(X, np.arange(len(X)), read, width).reshape(len(X), *shape)
        check_shape(_as_array(X, "X", 2).shape, "X", self.n_features_in_)
        numbers = da.arange(len(X), chunks=X.chunks[:1])[:, None]
        by_strips = partial(_by_strips, read=read, width=width)
        chunks, meta = (X.chunks[0], width), np.empty((0, 0))
        answer = da.map_blocks(by_strips, X.rechunk({1: -1}), numbers, chunks=chunks, meta=meta)
        return answer.reshape(len(X), *shape)

    def _check_params(self) -> None:
        check_choice("kernel", self.kernel, KERNELS)
        check_choice("standardize", self.standardize, [True, False])
        check_map(1 if self.n_components is None else self.n_components, "nystroem", self.seed)
        check_number("side_scale", self.side_scale, zero=True)
        check_count("n_side", self.n_side or 0, 0)
        check_count("n_splits", self.n_splits, 2)
        if self.block_size is not None:
            check_count("block_size", self.block_size, 1)
        for name in ("bandwidth", "regularization"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))


def _as_array(values: Any, name: str, ndim: int) -> Any:
    array = values if isinstance(values, da.Array) else np.asarray(values)
    if array.ndim != ndim:
        form = "a vector" if ndim == 1 else "(rows, columns)"
        raise ValueError(f"{name} must be {form}, not of shape {array.shape}.")
    if np.isnan(array.shape).any():
        raise ValueError(f"The size of {name} is unknown. Call compute_chunk_sizes() on it.")
    return array


def _by_strips(
    X: np.ndarray, numbers: np.ndarray, read: Callable[..., np.ndarray], width: int
) -> np.ndarray:
    """`read` of each strip of rows, which is also told the number of its first row."""
    answer = np.empty((len(X), width))
    for start in range(0, len(X), STRIP_ROWS):
        strip, first = slice(start, start + STRIP_ROWS), int(numbers.flat[start])
        answer[strip] = read(as_sample(X[strip], f"The part of X from row {first:,}"), first)
    return answer


def _exceed(fit: Conditional, thresholds: np.ndarray, rows: np.ndarray, _: int) -> np.ndarray:
    return exceedances(fit.cdf(rows), fit.basis.atoms, thresholds)


def _quantile(fit: Conditional, q: np.ndarray, rows: np.ndarray, _: int) -> np.ndarray:
    return quantiles(fit.cdf(rows), fit.basis.atoms, q)


def _draw(fit: Conditional, count: int, seed: int, rows: np.ndarray, first: int) -> np.ndarray:
    # Each row has its own stretch of one stream, so chunks change no draw.
    rng = np.random.Generator(np.random.PCG64(seed).advance(first * int(count)))
    return _quantile(fit, rng.random((len(rows), count)), rows, first)


def _expect(fit: Conditional, coef: np.ndarray, rows: np.ndarray, _: int) -> np.ndarray:
    return fit.basis(rows) @ coef

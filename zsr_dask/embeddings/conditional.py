"""`ConditionalEmbedding`: the whole distribution of y given x, from NumPy or dask arrays."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr
from dask.delayed import delayed
from distributed import Client
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.utils.validation import check_is_fitted, validate_data

from zsr_dask._checks import check_choice, check_count, check_number, check_numbers
from zsr_dask.cluster.executor import current_client, one_blas_thread
from zsr_dask.data.problem import Problem
from zsr_dask.embeddings.bags import add_up
from zsr_dask.embeddings.distributions import (
    ATOMS,
    STRIP_ROWS,
    ConditionalWeights,
    ProductKernel,
    Sums,
    choose_atoms,
    cuts_of,
    function_values,
    searches_bandwidth,
    with_landmarks,
)
from zsr_dask.embeddings.options import check_map, choose_kernel
from zsr_dask.embeddings.samples import (
    as_frame,
    as_readings,
    check_exact,
    check_paired,
    check_shape,
    new_rows,
)
from zsr_dask.kernels.features import FeatureMap, Nystroem, Scaling, thinning
from zsr_dask.kernels.functions import KERNELS

# The exact form holds a square matrix of this many rows for each fold, at 72 MB each.
EXACT_ROWS = 3000
PILOT_ROWS = 8000
_SEARCH_RANK = 256
# The bandwidths to try: the median distance times these powers of two.
_POWERS = range(-5, 4)
# By default the rows are cut into about this many runs, which are dealt to the folds in turn.
_RUNS = 50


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
        """Train on paired rows, and return the model itself.

        Parameters
        ----------
        X, y : NumPy or dask arrays: the rows, and a number for each
        groups : rows with the same label stay together in a fold
        client : the cluster; by default the current client, or else this process
        """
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
        chosen = blocks.from_pilot(folding, partial(_choose_features, clone(self)))
        (features, _, atoms), sums = chosen, blocks.sums(folding, chosen)
        self.bandwidth_ = features.kernel.bandwidth
        self.regularization_ = float(self.regularization or sums.cross_validate()[0])
        self._fit = sums.solve(features, atoms, {"regularization": self.regularization_})
        return self

    def exceedance(self, X: Any, threshold: ArrayLike) -> Any:
        """Return P(y > threshold) for each row of X, with a last axis for several thresholds."""
        thresholds = check_numbers(threshold, "threshold", -np.inf, np.inf)
        return self._answer(
            partial(_read_rows, self._state.exceedance, thresholds.ravel()), X, thresholds.shape
        )

    def quantile(self, X: Any, q: ArrayLike) -> Any:
        """Return the q-quantile of y for each row of X, with a last axis if there are several q."""
        wanted = check_numbers(q, "q", 0, 1)
        return self._answer(
            partial(_read_rows, self._state.quantile, wanted.ravel()), X, wanted.shape
        )

    def sample(self, X: Any, n_samples: int = 1, seed: int = 0) -> Any:
        """Return draws of y for each row of X, as (row, n_samples). `seed` fixes them."""
        shape = (check_count("n_samples", n_samples, 1),)
        draw = partial(_draw, self._state, n_samples, check_count("seed", seed, 0))
        return self._answer(draw, X, shape)

    def expect(self, X: Any, function: Callable[[np.ndarray], ArrayLike] | None = None) -> Any:
        """E[f(y) | x], for an f that takes a vector of y and gives a value or a row for each.

        It uses the raw weights, so it is the kernel ridge regression of f(y), and may leave f's
        range. For a probability, use `exceedance`.

        Parameters
        ----------
        X : the rows
        function : f; by default y itself
        """
        fit = self._state
        values = function_values(function, fit.atoms)
        read = partial(_read_rows, fit.expect, values.reshape(len(values), -1))
        return self._answer(read, X, values.shape[1:])

    def predict(self, X: Any) -> Any:
        """Return the mean of y for each row of X."""
        return self.expect(X)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fit")

    @property
    def _state(self) -> ConditionalWeights:
        check_is_fitted(self, "_fit")
        return self._fit

    def _answer(self, read: Callable[..., np.ndarray], X: Any, shape: tuple[int, ...]) -> Any:
        width = int(np.prod(shape))
        if not isinstance(X, da.Array):
            X = new_rows(self, X)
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
        answer[strip] = read(as_readings(X[strip], f"The part of X from row {first:,}"), first)
    return answer


def _draw(
    fit: ConditionalWeights, count: int, seed: int, rows: np.ndarray, first: int
) -> np.ndarray:
    # Each row has its own stretch of one stream, so chunks change no draw.
    rng = np.random.Generator(np.random.PCG64(seed).advance(first * int(count)))
    return fit.quantile(rows, rng.random((len(rows), count)))


def _read_rows(
    method: Callable[..., np.ndarray], wanted: np.ndarray, rows: np.ndarray, _: int
) -> np.ndarray:
    return method(rows, wanted)


@dataclass(frozen=True)
class Pilot:
    """A sample of the rows to tune on.

    `values` has all the distinct y of the data if they are few, and always the extremes.
    """

    rows: np.ndarray
    y: np.ndarray
    folds: np.ndarray
    values: np.ndarray

    @classmethod
    def of(
        cls, rows: np.ndarray, y: np.ndarray, folds: np.ndarray, start: int, total: int
    ) -> "Pilot":
        """The share of a block that begins at row `start` of `total`, however those are cut."""
        chosen = thinning(np.arange(start, start + len(y)), PILOT_ROWS / total)
        return cls(rows[chosen], y[chosen], folds[chosen], _few_values(y))

    def __add__(self, other: "Pilot") -> "Pilot":
        return Pilot(
            np.vstack([self.rows, other.rows]),
            np.append(self.y, other.y),
            np.append(self.folds, other.folds),
            _few_values(np.append(self.values, other.values)),
        )


def _few_values(y: np.ndarray) -> np.ndarray:
    distinct = np.unique(y)
    return np.union1d(distinct[:ATOMS], distinct[-1:])


def _choose_atoms(pilot: Pilot, exact: bool) -> np.ndarray:
    if exact:
        return np.unique(pilot.y)
    if len(pilot.values) <= ATOMS:
        return pilot.values
    return choose_atoms(np.append(pilot.y, pilot.values[[0, -1]]), ATOMS)


def _choose_features(
    model: ConditionalEmbedding, pilot: Pilot
) -> tuple[FeatureMap, np.ndarray, np.ndarray]:
    """The model's feature map, cuts and atoms. With no rank, the map spans the whole pilot."""
    n_side, rank = model.n_side or 0, model.n_components
    n_features = pilot.rows.shape[1] - n_side
    scaling = _scaling(pilot.rows, n_features, model.standardize, model.side_scale)
    rows, cuts = scaling.scaled(pilot.rows), cuts_of(pilot.y)
    first = choose_kernel(rows[:, :n_features], model.kernel, model.bandwidth)
    if n_side:
        first = ProductKernel(first.name, first.bandwidth, n_side)

    def widened(power: int, rank: int | None) -> FeatureMap:
        kernel = replace(first, bandwidth=first.bandwidth * 2.0**power)
        if rank is None:
            return FeatureMap(scaling.center, scaling.scale, kernel, Nystroem.at(kernel, rows))
        return with_landmarks(scaling, kernel, rows, rank, model.seed)

    @cache
    def loss(power: int) -> float:
        trial, n_splits = (
            widened(power, min(rank or _SEARCH_RANK, _SEARCH_RANK)),
            pilot.folds.max() + 1,
        )
        sums = Sums.of(trial, pilot.rows, pilot.y, cuts=cuts, folds=pilot.folds, n_splits=n_splits)
        # Each step from the median must gain more than chance would: a coin's score on one row.
        return sums.cross_validate(model.regularization)[1] + abs(power) * 0.25 / len(rows)

    power = 0
    if searches_bandwidth(model.kernel, model.bandwidth):
        # The loss can be flat where the kernel is far too wide, so look at coarse steps first.
        power = min([0, -2, -4], key=loss)
        for step in (-1, 1):
            while power + step in _POWERS and loss(power + step) < loss(power):
                power += step
    return widened(power, rank), cuts, _choose_atoms(pilot, rank is None)


def _scaling(rows: np.ndarray, n_features: int, standardize: bool, side_scale: float) -> Scaling:
    """As in DSIL, x is scaled over the rows and s over the targets."""
    x, s = np.split(rows, [n_features], axis=1)
    on_x = Scaling.of(x) if standardize else Scaling.none(n_features)
    on_s = Scaling.of(np.unique(s, axis=0)) if standardize and s.size else Scaling.none(s.shape[1])
    scale = on_s.scale / side_scale if side_scale else on_s.scale * np.inf
    return Scaling(np.append(on_x.center, on_s.center), np.append(on_x.scale, scale))


@dataclass(frozen=True)
class Folding:
    """Deals runs of `block_size` rows, or groups with these labels, to the folds in turn."""

    n_splits: int
    block_size: int = 1
    labels: np.ndarray | None = None

    def __call__(self, start: int, rows: int, groups: np.ndarray | None) -> np.ndarray:
        if self.labels is None or groups is None:
            return np.arange(start, start + rows) // self.block_size % self.n_splits
        return np.searchsorted(self.labels, groups) % self.n_splits


class Blocks:
    """Paired rows. If any of the arrays is a dask array, each chunk is read in a task."""

    def __init__(self, X: Any, y: Any, groups: Any, client: Client | None) -> None:
        self._X, self._y, self._groups = X, y, groups
        check_paired(X=X, y=y, **({} if groups is None else {"groups": groups}))
        self._scheduler = current_client(client) or "threads"
        lazy = [array for array in (X, y, groups) if isinstance(array, da.Array)]
        if client is not None and not lazy:
            raise ValueError("NumPy arrays train in this process. A cluster takes dask arrays.")
        self._chunks = lazy[0].chunks[0] if lazy else None

    def folding(self, n_splits: int, block_size: int | None) -> Folding:
        rows, labels = len(self._X), None
        if self._groups is None:
            block_size = block_size or max(1, rows // max(_RUNS, n_splits))
            parts, what = -(-rows // block_size), f"{rows} sample(s) in blocks of {block_size}"
        elif block_size is not None:
            raise ValueError("Folds are made of blocks of rows or of groups. Give only one.")
        else:
            labels = np.unique(self._groups)
            if isinstance(labels, da.Array):
                labels = labels.compute(scheduler=self._scheduler)
            parts, what = len(labels), "the groups"
        if parts < 2:
            raise ValueError(
                f"Cross-validation needs two folds, and {what} make one. Give more rows or "
                "groups, a smaller block_size, or both regularization and bandwidth."
            )
        return Folding(min(n_splits, parts), block_size or 1, labels)

    def from_pilot(self, folding: Folding, finish: Callable[[Pilot], Any]) -> Any:
        """`finish` of the pilot sample, which stays with the workers."""
        return self._total(_pilot, folding, len(self._X), finish)

    def sums(self, folding: Folding, chosen: tuple[Any, ...]) -> Sums:
        """The sums of all rows, given what `_choose_features` returned."""
        return self._total(_sums, folding, chosen)

    def _total(
        self, scan: Callable[..., Any], folding: Folding, shared: Any, finish: Any = None
    ) -> Any:
        arrays = (self._X, self._y, self._groups)
        if self._chunks is None:
            total = scan(shared, folding, 0, *arrays)
            return finish(total) if finish else total
        starts = np.cumsum([0, *self._chunks[:-1]]).tolist()
        # One copy in the graph serves every task.
        once = [delayed(value, traverse=False) for value in (shared, folding)]
        task = partial(delayed(_on_one_thread), scan, *once)
        parts = [task(*block) for block in zip(starts, *map(self._cut, arrays), strict=True)]
        total = delayed(_on_one_thread)(finish, add_up(parts)) if finish else add_up(parts)
        return total.compute(scheduler=self._scheduler)

    def _cut(self, array: Any) -> Any:
        assert self._chunks is not None
        if array is None:
            return [None] * len(self._chunks)
        return da.asarray(array).rechunk((self._chunks, *array.shape[1:])).to_delayed().ravel()


def _read(folding: Folding, start: int, X: Any, y: Any, groups: Any) -> tuple[np.ndarray, ...]:
    if len(y):
        X = as_readings(X, f"The chunk of X from row {start:,}")
        y = as_readings(y, f"The chunk of y from row {start:,}")[:, 0]
    return X, y, folding(start, len(y), groups)


def _pilot(total: int, folding: Folding, start: int, *block: Any) -> Pilot:
    rows, y, folds = _read(folding, start, *block)
    return Pilot.of(rows, y, folds, start, total)


def _sums(chosen: tuple[Any, ...], folding: Folding, start: int, *block: Any) -> Sums:
    (features, cuts, atoms), (rows, y, folds) = chosen, _read(folding, start, *block)
    return Sums.of(
        features, rows, y, cuts=cuts, atoms=atoms, folds=folds, n_splits=folding.n_splits
    )


def _on_one_thread(function: Callable[..., Any], *args: Any) -> Any:
    with one_blas_thread():
        return function(*args)

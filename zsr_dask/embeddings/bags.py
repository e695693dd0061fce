"""Several samples, called bags, wherever they are held, and their low-rank embeddings.

A bag is a NumPy array, a dask array, or the rows of one target of a Problem.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any, Self

import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pandas as pd
from dask.delayed import Delayed
from distributed import Client
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from zsr_dask._checks import listing
from zsr_dask.cluster.executor import current_client, open_executor
from zsr_dask.data.loading import sample_features, scan_features
from zsr_dask.data.problem import Problem
from zsr_dask.embeddings.core import SUMMED_ROWS
from zsr_dask.embeddings.options import Options, check_map
from zsr_dask.embeddings.samples import (
    as_readings,
    as_sample,
    check_exact,
    check_paired,
    check_shape,
    check_varying,
    column_names,
    in_order,
    random_rows,
)
from zsr_dask.kernels.features import FeatureMap, strips

# Scales, bandwidths and landmarks are chosen from about this many rows.
SAMPLED_ROWS = 5000

# Takes some rows of one bag, and the place of each in its series. What it gives must add up.
Scan = Callable[[np.ndarray, np.ndarray], Any]


class ArrayBags:
    """Arrays with the same columns. A dask array is read chunk by chunk, where it lives."""

    standardize: bool | None = None

    def __init__(self, arrays: Mapping[Any, Any], client: Client | None = None) -> None:
        self.labels, self.client = pd.Index(list(arrays)), client
        self.arrays: list[Any] = []
        self.names: list[str] | None = None
        order = None
        for label, values in arrays.items():
            named = isinstance(values, pd.DataFrame) and values.columns.inferred_type == "string"
            if named:
                self.names = self.names or list(values.columns)
            order = self.names or order or column_names(values)
            values = in_order(values, order, _name(label) if named else None)
            width = self.arrays[0].shape[1] if self.arrays else None
            self.arrays.append(as_rows(values, _name(label), width))
        self.width = self.arrays[0].shape[1]

    def sample(self, count: int, seed: int) -> np.ndarray:
        """An equal share of each bag, or all rows if they are few. Refuses a constant column."""
        rng, total = np.random.default_rng(seed), sum(map(len, self.arrays))
        share = count if total <= count else -(-count // len(self.arrays))
        ordered = [self.arrays[number] for number in label_order(self.labels)]
        parts, extremes = self._compute(
            [array[random_rows(len(array), share, rng)] for array in ordered],
            [np.stack([array.min(axis=0), array.max(axis=0)]) for array in self.arrays],
        )
        for label, extreme in zip(self.labels, extremes, strict=True):
            if not np.isfinite(extreme).all():
                raise ValueError(f"{_name(label)} has NaN or infinity. Drop or fill those rows.")
        check_varying(np.vstack(extremes), "the samples")
        return np.vstack(parts)

    def total(self, function: Scan) -> list[Any]:
        """The function's results, added up within each bag."""
        totals = []
        for label, array in zip(self.labels, self.arrays, strict=True):
            if isinstance(array, np.ndarray):
                totals.append(function(array, np.arange(len(array))))
                continue
            starts, scan = np.cumsum([0, *array.chunks[0]]), dask.delayed(_scan_chunk)
            parts = [
                scan(function, chunk, int(start), _name(label))
                for chunk, start, rows in zip(
                    array.to_delayed().ravel(), starts, array.chunks[0], strict=False
                )
                if rows
            ]
            totals.append(add_up(parts))
        return self._compute(totals)[0]

    def rows(self, what: str) -> list[np.ndarray]:
        """Every bag's rows, for an exact form."""
        check_exact(sum(map(len, self.arrays)), what, 2 * SUMMED_ROWS)
        (arrays,) = self._compute(self.arrays)
        return [as_sample(a, _name(label)) for label, a in zip(self.labels, arrays, strict=True)]

    def _compute(self, *lists: list[Any]) -> Any:
        if all(isinstance(array, np.ndarray) for array in self.arrays):
            return lists
        return dask.compute(*lists, scheduler=current_client(self.client) or "sync")


class TargetBags:
    """Each target's complete feature rows, with the output as a last column if it is wanted."""

    standardize: bool | None = True  # Features come in all sorts of units.

    def __init__(self, problem: Problem, client: Client | None = None, output: bool = False):
        if not (problem := problem._plain).feature_names:
            raise ValueError("This problem has no features to embed. Give it some.")
        if output and problem._inputs.y is None:
            raise ValueError("This problem has no output. Give y, or Y for from_arrays.")
        if output and problem._several:
            raise ValueError(
                f"This takes one output, not {listing(problem._outputs)}. Pick one as y."
            )
        self.problem, self.client, self.output = problem, client, output
        self.labels = problem.targets
        self.names: list[str] | None = problem.feature_names
        self.width = len(problem.feature_names) + output

    def sample(self, count: int, seed: int) -> np.ndarray:
        with open_executor(self.client) as executor:
            parts = sample_features(self.problem, count, executor, self.output, seed)
        self._check_present([len(part) > 0 for part in parts])
        sample = np.vstack([parts[number] for number in label_order(self.labels)])
        return as_readings(sample, "The problem")

    def total(self, function: Scan) -> list[Any]:
        """The function's result for each target, in one pass. A row's place is its time step."""
        scan = partial(_scan_target, function, np.argsort(np.argsort(self.problem.time)))
        with open_executor(self.client) as executor:
            results = scan_features(self.problem, scan, executor, self.output, times=True)
        self._check_present([result is not None for result in results])
        return results

    def rows(self, what: str) -> list[np.ndarray]:
        # No more rows leave the workers than a sample has.
        check_exact(len(self.labels) * len(self.problem.time), f"{what} on a Problem", SAMPLED_ROWS)
        return self.total(lambda rows, steps: rows)

    def _check_present(self, present: list[bool]) -> None:
        if not all(present):
            raise ValueError(
                f"Target {listing(self.labels[~np.array(present)])} has no complete rows, so its "
                "sample is empty. Leave it out, or leave out the variable that it lacks."
            )


Bags = ArrayBags | TargetBags


def as_bags(data: Any, client: Client | None = None) -> Bags:
    """The targets of a Problem, or the samples in a list, a dict or a (bag, row, column) array."""
    if isinstance(data, Problem):
        return TargetBags(data, client)
    if isinstance(data, list | tuple) or (hasattr(data, "ndim") and data.ndim == 3):
        data = dict(enumerate(data))
    if not isinstance(data, dict) or not data:
        raise ValueError(
            "Give a Problem, or a list or dict of samples that is not empty. For one sample X, "
            "give [X]."
        )
    return ArrayBags(data, client)


def as_rows(values: Any, name: str, width: int | None = None) -> Any:
    """As `as_readings`, but a dask array stays lazy, and is checked as it is read."""
    lazy = getattr(values, "data", None) if hasattr(values, "dims") else values
    if not isinstance(lazy, da.Array):
        return as_readings(values, name, width)
    if lazy.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be real numbers in rows and columns, not {lazy.dtype}.")
    lazy = lazy.copy().compute_chunk_sizes() if np.isnan(lazy.shape).any() else lazy
    lazy = lazy[:, None] if lazy.ndim == 1 else lazy
    check_shape(lazy.shape, name, width)
    return lazy.astype(float).rechunk({1: -1})


def add_up(parts: list[Delayed]) -> Delayed:
    """The sum of some delayed results, taken a few at a time so that few are held at once."""
    partitions = db.from_delayed([dask.delayed([part]) for part in parts])
    return partitions.fold(add, split_every=4).to_delayed(optimize_graph=False)


def label_order(labels: pd.Index) -> np.ndarray:
    """The positions of the labels when sorted. Going by it, their own order changes nothing."""
    return labels.argsort() if labels.dtype.kind in "iuf" else labels.astype(str).argsort()


def sample_size(options: Options) -> int:
    return max(SAMPLED_ROWS, 2 * (options.n_components or 0))


def fit_space(bags: Bags, options: Options) -> FeatureMap:
    """The space of the pooled bags."""
    return options.space(bags.sample(sample_size(options), options.seed), bags.standardize)


def check_same_columns(bags: Bags, width: int, names: list[str] | None) -> None:
    if names and bags.names and bags.names != names:
        raise ValueError(f"The features are {bags.names} where {names} are expected.")
    check_shape((1, bags.width), "The sample", width)


def _name(label: Any) -> str:
    return label if label in ("X", "Y", "X_test") else f"Sample {label!r}"


def _scan_chunk(function: Scan, chunk: np.ndarray, start: int, name: str) -> Any:
    rows = as_readings(chunk, f"{name}, in the chunk from row {start:,},")
    return function(rows, start + np.arange(len(rows)))


def _scan_target(function: Scan, ranks: np.ndarray, rows: np.ndarray, times: np.ndarray) -> Any:
    return function(rows, ranks[times]) if len(rows) else None


class _Embedder(BaseEstimator):
    def __init__(
        self,
        kernel: Any = "rbf",
        bandwidth: Any = None,
        n_components: int = 200,
        approximation: str = "nystroem",
        seed: int = 0,
    ) -> None:
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.n_components = n_components
        self.approximation = approximation
        self.seed = seed


class MeanEmbedder(TransformerMixin, _Embedder):
    """Turns each bag into a vector. Distances between the vectors are MMDs, not squared.

    The bags are the targets of a Problem, whose features are embedded and never its output, or a
    list or dict of NumPy or dask arrays. `fit` chooses the map, `space_`, from a sample of rows.
    `transform` applies it to any bags with the same columns, in one pass.

    Parameters
    ----------
    kernel, bandwidth, n_components, approximation, seed : as for `mmd_squared`

    Examples
    --------
    >>> MeanEmbedder("delta").fit_transform([[0, 0, 0, 1], [1, 1]]).max(axis=1)
    array([0.75, 1.  ])
    """

    def fit(self, X: Any, y: Any = None, client: Client | None = None) -> Self:
        """Choose the map from the bags X, read on the cluster of `client`; y is ignored."""
        check_map(self.n_components, self.approximation, self.seed)
        bags = as_bags(X, client)
        self.space_, self.feature_names_ = fit_space(bags, Options.of(self)), bags.names
        return self

    def transform(self, X: Any, client: Client | None = None) -> np.ndarray:
        """Return the embeddings of the bags X, as (bag, component). `client` is as for `fit`."""
        check_is_fitted(self)
        check_same_columns(bags := as_bags(X, client), self.space_.columns, self.feature_names_)
        return mean_vectors(bags, self.space_)

    def fit_transform(self, X: Any, y: Any = None, client: Client | None = None) -> np.ndarray:
        """Fit to the bags X and return their embeddings. y and `client` are as for `fit`."""
        return self.fit(X, client=client).transform(X, client)


class JointEmbedder(_Embedder):
    """Turns each bag of pairs into the matrix mean z(x) z′(y)ᵀ.

    Give a Problem, for each target's features and output, or two lists of NumPy or dask arrays.
    `kernel` and `bandwidth` may be pairs: one for x and one for y.

    Parameters
    ----------
    n_components, approximation, seed : as for `mmd_squared`

    Examples
    --------
    >>> x, y = [[0, 0, 1, 1]], [[0, 0, 1, 1]]
    >>> joint = JointEmbedder("delta").fit(x, y).transform(x, y, centered=True)
    >>> round(float((joint**2).sum()), 6)
    0.25
    """

    def fit(self, X: Any, Y: Any = None, client: Client | None = None) -> Self:
        """Choose the maps from the bags X and Y, or a Problem, read on the cluster of `client`."""
        check_map(self.n_components, self.approximation, self.seed)
        options = options_for_each(2, **self.get_params())
        bags, split = paired_bags(X, Y, client)
        sample = bags.sample(sample_size(options[0]), self.seed)
        self.x_space_ = options[0].space(sample[:, :split], bags.standardize)
        self.y_space_ = options[1].space(sample[:, split:], bags.standardize)
        self.feature_names_ = bags.names
        return self

    def transform(
        self, X: Any, Y: Any = None, centered: bool = False, client: Client | None = None
    ) -> np.ndarray:
        """The embeddings, as (bag, x component, y component).

        `centered` subtracts the product of the marginals. A matrix's sum of squares is then the
        bag's biased HSIC.

        Parameters
        ----------
        X, Y, client : as for `fit`
        """
        check_is_fitted(self)
        bags, split = paired_bags(X, Y, client)
        x, y = self.x_space_, self.y_space_
        if (split, bags.width - split) != (x.columns, y.columns):
            raise ValueError(
                f"X and Y have {split} and {bags.width - split} columns where {x.columns} and "
                f"{y.columns} are expected."
            )
        check_same_columns(bags, bags.width, self.feature_names_)
        sums = np.array(bags.total(partial(_products, x, y)))
        means = sums / sums[:, -1:, -1:]
        return means[:, :-1, :-1] - centered * means[:, :-1, -1:] * means[:, -1:, :-1]


def mean_vectors(bags: Bags, space: FeatureMap) -> np.ndarray:
    """Each bag's mean of z, as (bag, component)."""
    sums = np.array(bags.total(partial(_sum, space)))
    return sums[:, :-1] / sums[:, -1:]


def options_for_each(count: int, kernel: Any, bandwidth: Any, **shared: Any) -> list[Options]:
    """Options for each of several variables, from one kernel and bandwidth or one for each."""
    each = [v if isinstance(v, list | tuple) else [v] * count for v in (kernel, bandwidth)]
    if any(len(values) != count for values in each):
        raise ValueError(
            f"Give one kernel and one bandwidth, or one for each of {count} variables."
        )
    # Variables that shared a seed would share Fourier frequencies, which biases their products.
    base = Options(**shared)
    return [
        replace(base, kernel=own, bandwidth=width, seed=base.seed + number)
        for number, (own, width) in enumerate(zip(*each, strict=True))
    ]


def paired_bags(X: Any, Y: Any, client: Client | None) -> tuple[Bags, int]:
    """Bags whose rows are x then y, and the column where y starts."""
    if isinstance(X, Problem) and Y is None:
        return TargetBags(X, client, output=True), len(X.feature_names)
    x, y = as_bags(X), None if Y is None else as_bags(Y)
    if not (isinstance(x, ArrayBags) and isinstance(y, ArrayBags) and x.labels.equals(y.labels)):
        raise ValueError("Give a Problem alone, or X and Y as lists of equally many samples.")
    joined = {}
    for label, first, second in zip(x.labels, x.arrays, y.arrays, strict=True):
        check_paired(X=first, Y=second)
        joined[label] = np.concatenate([first, second], axis=1)
    return ArrayBags(joined, client), x.width


def _sum(space: FeatureMap, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return np.append(space.sums(rows, np.zeros(len(rows), int), 1), len(rows))


def _products(x: FeatureMap, y: FeatureMap, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Σ (z, 1)(z′, 1)ᵀ, whose last row and column hold the marginal sums and the count."""
    total = np.zeros((x.width + 1, y.width + 1))
    for part in strips(len(rows), max(total.shape)):
        first, second = np.split(rows[part], [x.columns], axis=1)
        ones = np.ones((len(first), 1))
        total += np.hstack([x(first), ones]).T @ np.hstack([y(second), ones])
    return total

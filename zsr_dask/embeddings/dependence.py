"""The Hilbert-Schmidt independence criterion (HSIC), and feature selection by it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from zsr_dask._checks import check_count, check_number
from zsr_dask.embeddings.bags import SAMPLED_ROWS, as_rows, options_for_each
from zsr_dask.embeddings.core import SUMMED_ROWS
from zsr_dask.embeddings.options import Options, as_outputs, some_rows
from zsr_dask.embeddings.samples import (
    as_readings,
    check_exact,
    check_paired,
    check_varying,
    training_rows,
)
from zsr_dask.kernels.features import FeatureMap, Scaling, strips

# The low-rank forms hold this many features at most, which is 1.6 GB.
MOST_FEATURES = 200_000_000


def hsic(
    *variables: Any,
    unbiased: bool = False,
    kernel: Any = "rbf",
    bandwidth: Any = None,
    n_components: int | None = None,
    approximation: str = "nystroem",
    seed: int = 0,
) -> float:
    """Measure how much variables depend on one another, in any way, linear or not (HSIC).

    It is the squared distance of the joint embedding from the product of the marginal ones: for
    two variables, tr(KHLH)/n².

    Parameters
    ----------
    *variables : two or more samples whose rows are paired
    unbiased : use the unbiased form of Song and others (2012), for two variables
    kernel, bandwidth : as for `mmd_squared`, or lists with one for each variable
    n_components, approximation, seed : as for `mmd_squared`

    Returns
    -------
    A number that is near 0 for independent variables.

    Examples
    --------
    >>> hsic([0, 0, 1, 1], [0, 1, 0, 1], kernel="delta"), hsic([0, 1], [0, 1], kernel="delta")
    (0.0, 0.25)
    """
    shared = {"n_components": n_components, "approximation": approximation, "seed": seed}
    options = options_for_each(len(variables), kernel, bandwidth, **shared)
    samples = as_variables(variables, n_components, SUMMED_ROWS)
    if unbiased and (len(samples) > 2 or len(samples[0]) < 4):
        raise ValueError("The unbiased HSIC takes two variables, with at least 4 rows.")
    if len(samples) > 2 and n_components is not None:
        return LowRankDHSIC.on(samples, options)([np.arange(len(samples[0]))] * (len(samples) - 1))
    return hsic_in(spaces_of(samples, options), samples, unbiased)


def as_variables(variables: Sequence[Any], rank: int | None, exact_rows: int) -> list[np.ndarray]:
    """Paired samples in memory, unless they are too long for the form that `rank` chooses."""
    if len(variables) < 2:
        raise ValueError(f"HSIC needs at least two variables, not {len(variables)}.")
    names = "XY" if len(variables) == 2 else [f"Variable {n}" for n in range(len(variables))]
    lazy = {name: as_rows(values, name) for name, values in zip(names, variables, strict=True)}
    check_paired(**lazy)
    rows = len(lazy[names[0]])
    if rank is None:
        check_exact(rows, "HSIC", exact_rows)
    elif rows > (most := MOST_FEATURES // (rank * len(lazy))):
        raise ValueError(
            f"With n_components={rank}, HSIC takes at most {most:,} rows, not {rows:,}. Give fewer "
            "components, or a Problem to hsic_test, or use JointEmbedder, which has no limit."
        )
    samples = [as_readings(values, name) for name, values in lazy.items()]
    for name, sample in zip(names, samples, strict=True):
        check_varying(sample, name)
    return samples


def spaces_of(samples: list[np.ndarray], options: list[Options]) -> list[FeatureMap]:
    return [own.space(sample) for sample, own in zip(samples, options, strict=True)]


def hsic_in(spaces: list[FeatureMap], samples: list[np.ndarray], unbiased: bool = False) -> float:
    """HSIC in these spaces: exact, or low-rank for two variables whose spaces have maps."""
    n, pairs = len(samples[0]), list(zip(spaces, samples, strict=True))
    if spaces[0].features is None:
        scaled = [(space.kernel, space.scaled(sample)) for space, sample in pairs]
        joint, sums = 0.0, np.empty((len(pairs), n))
        for part in strips(n, n):
            grams = [kernel(x[part], x) for kernel, x in scaled]
            sums[:, part] = [gram.sum(axis=1) for gram in grams]
            joint += np.vdot(np.prod(grams[1:], axis=0), grams[0])
        own = np.array([kernel.diagonal(x) for kernel, x in scaled])
    else:
        z = [space(sample) for space, sample in pairs]
        joint = ((z[0].T @ z[1]) ** 2).sum()
        sums = np.array([one @ one.sum(axis=0) for one in z])
        own = np.array([np.einsum("ij,ij->i", one, one) for one in z])
    if not unbiased:
        return max(from_means(joint / n**2, sums / n), 0.0)
    joint, (first, second) = joint - own[0] @ own[1], sums - own
    total = joint + first.sum() * second.sum() / ((n - 1) * (n - 2)) - 2 * first @ second / (n - 2)
    return float(total / (n * (n - 3)))


def from_means(joint: float, means: np.ndarray) -> float:
    """The biased HSIC, from the mean of the Gram matrices' product and each one's row means."""
    return float(joint + means.mean(axis=1).prod() - 2 * means.prod(axis=0).mean())


@dataclass(frozen=True)
class LowRankDHSIC:
    """Low-rank HSIC of several variables, whose tensor of features would be too large.

    It projects the joint embedding less the product of the marginals onto landmarks of the
    product kernel. Each variable's share of a landmark is drawn on its own, so that no order of
    the rows is favoured.
    """

    values: list[np.ndarray]  # For each variable, its kernel as (row, landmark).
    product: np.ndarray
    whitening: np.ndarray

    @classmethod
    def on(cls, samples: list[np.ndarray], options: list[Options]) -> "LowRankDHSIC":
        if options[0].approximation != "nystroem":
            raise ValueError("For more than two variables the approximation must be 'nystroem'.")
        values, grams = [], []
        for sample, own in zip(samples, options, strict=True):
            space = Options(own.kernel, own.bandwidth).space(sample)
            rows, rng = space.scaled(sample), np.random.default_rng(own.seed)
            landmarks = rng.choice(some_rows(rows, SAMPLED_ROWS, own.seed), own.n_components)
            values.append(space.kernel(rows, landmarks))
            grams.append(space.kernel(landmarks, landmarks))
        spread, directions = np.linalg.eigh(np.prod(grams, axis=0))
        kept = spread > 1e-12 * spread[-1]
        product = np.prod([one.mean(axis=0) for one in values], axis=0)
        return cls(values, product, directions[:, kept] / np.sqrt(spread[kept]))

    def __call__(self, orders: Sequence[np.ndarray]) -> float:
        """HSIC with the rows of each variable after the first in these orders."""
        rows, width = self.values[0].shape
        joint = np.zeros(width)
        for part in strips(rows, 4 * width):
            product = self.values[0][part].copy()
            for values, order in zip(self.values[1:], orders, strict=True):
                product *= values[order[part]]
            joint += product.sum(axis=0)
        return float((((joint / rows - self.product) @ self.whitening) ** 2).sum())


class BAHSIC(SelectorMixin, BaseEstimator):
    """Keeps the columns on which y depends most, alone or together.

    Each round drops the share `step` of the columns whose loss leaves the highest unbiased HSIC.
    The columns are standardised, so `bandwidth` is in standard deviations; by default it is the
    median distance of each round's columns. `n_features_to_select` defaults to half of them. y may
    have several columns, or be labels, for which `output_kernel="delta"` suits. The Laplacian
    kernel notices a bend or an interaction among many columns from fewer rows than the rbf does.

    `ranking_` is 1 for the column that lasted longest, 2 for the next, and so on.

    Parameters
    ----------
    n_components, approximation, seed : as for `mmd_squared`

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 5))
    >>> BAHSIC(2).fit(X, X[:, 1] * X[:, 3]).get_support(indices=True)
    array([1, 3])
    """

    def __init__(
        self,
        n_features_to_select: int | None = None,
        *,
        step: float = 0.1,
        kernel: str = "laplacian",
        bandwidth: float | None = None,
        output_kernel: str = "rbf",
        n_components: int | None = None,
        approximation: str = "nystroem",
        seed: int = 0,
    ) -> None:
        self.n_features_to_select = n_features_to_select
        self.step = step
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.output_kernel = output_kernel
        self.n_components = n_components
        self.approximation = approximation
        self.seed = seed

    def fit(self, X: Any, y: Any) -> Self:
        """Rank the columns of X by how much y depends on them. Sets `ranking_` and `support_`."""
        options, rows = Options.of(self), training_rows(self, X)
        outputs, own = as_outputs(
            y, rows, self.output_kernel, n_components=self.n_components, seed=self.seed + 1
        )
        check_number("step", self.step)
        if self.step >= 1:
            raise ValueError(f"step is the share of columns dropped in a round, not {self.step}.")
        width, wanted = rows.shape[1], self.n_features_to_select
        wanted = check_count(
            "n_features_to_select", -(-width // 2) if wanted is None else wanted, 1
        )
        if wanted > width:
            raise ValueError(f"n_features_to_select is {wanted}, but X has {width} columns.")
        if len(rows) < 4:
            raise ValueError(f"BAHSIC needs at least 4 rows, not {len(rows)}.")
        if options.exact:
            check_exact(len(rows), "BAHSIC")

        rows, output_space = Scaling.of(rows).scaled(rows), own.space(outputs, True)
        left = np.arange(width)
        self.ranking_ = np.ones(width, int)
        while len(left) > 1:
            # The rivals of a round share a kernel, or their scores would not be comparable.
            kernel = Options(self.kernel, self.bandwidth).space(rows[:, left], False).kernel
            shared = Options(kernel, None, self.n_components, self.approximation, self.seed)
            rivals = (rows[:, left[left != column]] for column in left)
            scores = [hsic_in([shared.space(x), output_space], [x, outputs], True) for x in rivals]
            count = max(1, int(self.step * len(left)))
            dropped = left[np.argsort(scores, kind="stable")[::-1][:count]]
            self.ranking_[dropped] = len(left) - np.arange(count)
            left = np.setdiff1d(left, dropped)
        self.support_ = self.ranking_ <= wanted
        return self

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return self.support_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

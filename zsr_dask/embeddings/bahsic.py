"""Feature selection by backward elimination on HSIC (Song and others, 2012)."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from zsr_dask._checks import check_count, check_number
from zsr_dask.embeddings.dependence import hsic_in
from zsr_dask.embeddings.estimators import as_outputs, training_rows
from zsr_dask.embeddings.samples import check_exact
from zsr_dask.embeddings.spaces import Options


class BAHSIC(SelectorMixin, BaseEstimator):
    """Keeps the columns on which y depends most, alone or together.

    Each round drops the share `step` of the columns whose loss leaves the highest unbiased HSIC.
    The columns are standardised, so `bandwidth` is in standard deviations; by default it is the
    median distance of each round's columns. `n_features_to_select` defaults to half of them. y may
    have several columns, or be labels, for which `output_kernel="delta"` suits. The Laplacian
    kernel notices a bend or an interaction among many columns from fewer rows than the rbf does.

    `ranking_` is 1 for the column that lasted longest, 2 for the next, and so on.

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

        rows, output_space = (rows - rows.mean(axis=0)) / rows.std(axis=0), own.space(outputs, True)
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

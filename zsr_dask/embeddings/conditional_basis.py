"""A conditional embedding's scaling, bandwidth, landmarks and atoms, chosen on a pilot sample."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from sklearn.preprocessing import StandardScaler

from zsr_dask._archive import archived
from zsr_dask.embeddings.atoms import choose_atoms
from zsr_dask.embeddings.conditional_sums import Basis, Sums
from zsr_dask.embeddings.spaces import choose_kernel, choose_map
from zsr_dask.kernels.features import Nystroem, thinning
from zsr_dask.kernels.functions import Kernel

PILOT_ROWS = 8000
# The most values of y that the low-rank form tells apart.
ATOMS = 512
_CUTS = 32
_SEARCH_RANK = 256
# The bandwidths to try: the median distance times these powers of two.
_POWERS = range(-5, 4)


@archived("ProductKernel")
@dataclass(frozen=True)
class ProductKernel(Kernel):
    """DSIL's (1 + k(x, x′))(1 + weight · side(s, s′)), where the last `n_side` columns are s."""

    n_side: int = 1
    side: Kernel = Kernel("linear")  # noqa: RUF009
    weight: float = 1.0

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        cut = -self.n_side
        on_side = 1 + self.weight * self.side(a[:, cut:], b[:, cut:])
        return (1 + super().__call__(a[:, :cut], b[:, :cut])) * on_side

    def diagonal(self, a: np.ndarray) -> np.ndarray:
        cut = -self.n_side
        on_side = 1 + self.weight * self.side.diagonal(a[:, cut:])
        return (1 + super().diagonal(a[:, :cut])) * on_side


@dataclass(frozen=True)
class Pilot:
    """Some rows, with `values`: all the distinct y if they are few, and always the extremes."""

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


def cuts_of(y: np.ndarray) -> np.ndarray:
    """The values at which cross-validation scores the CDF."""
    return np.unique(np.quantile(y, (np.arange(_CUTS) + 0.5) / _CUTS, method="inverted_cdf"))


def _few_values(y: np.ndarray) -> np.ndarray:
    distinct = np.unique(y)
    return np.union1d(distinct[:ATOMS], distinct[-1:])


def choose_basis(
    pilot: Pilot,
    *,
    kernel: str,
    bandwidth: float | None,
    regularization: float | None,
    n_components: int | None,
    standardize: bool,
    side_scale: float,
    n_side: int,
    seed: int,
) -> tuple[Basis, Kernel]:
    """The basis for `ConditionalEmbedding`'s parameters. With no rank it spans the whole pilot."""
    n_features = pilot.rows.shape[1] - n_side
    center, scale = _scaling(pilot.rows, n_features, standardize, side_scale)
    rows = (pilot.rows - center) / scale
    cuts = cuts_of(pilot.y)
    if n_components is None:
        atoms = np.unique(pilot.y)
    elif len(pilot.values) <= ATOMS:
        atoms = pilot.values
    else:
        atoms = choose_atoms(np.append(pilot.y, pilot.values[[0, -1]]), ATOMS)

    def basis(kernel: Kernel, rank: int | None) -> Basis:
        if rank is None:
            return Basis(center, scale, Nystroem.at(kernel, rows), atoms, cuts)
        # Pivoting finds all of a finite span, where landmarks at random miss a rare site.
        approximation = "cholesky" if kernel.name == "linear" else "nystroem"
        return Basis(
            center, scale, choose_map(rows, kernel, rank, approximation, seed), atoms, cuts
        )

    first = choose_kernel(rows[:, :n_features], kernel, bandwidth)
    if n_side:
        first = ProductKernel(first.name, first.bandwidth, n_side)

    def widened(power: int) -> Kernel:
        return replace(first, bandwidth=first.bandwidth * 2.0**power)

    @cache
    def loss(power: int) -> float:
        trial = basis(widened(power), min(n_components or _SEARCH_RANK, _SEARCH_RANK))
        sums = Sums.of(trial, pilot.rows, pilot.y, pilot.folds, pilot.folds.max() + 1)
        # Each step from the median must gain more than chance would: a coin's score on one row.
        return sums.cross_validate(regularization)[1] + abs(power) * 0.25 / len(rows)

    power = 0
    if searches_bandwidth(kernel, bandwidth):
        # The loss can be flat where the kernel is far too wide, so look at coarse steps first.
        power = min([0, -2, -4], key=loss)
        for step in (-1, 1):
            while power + step in _POWERS and loss(power + step) < loss(power):
                power += step
    return basis(widened(power), n_components), widened(power)


def searches_bandwidth(kernel: str, bandwidth: float | None) -> bool:
    return bandwidth is None and kernel not in ("linear", "delta")


def _scaling(
    rows: np.ndarray, n_features: int, standardize: bool, side_scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """As in DSIL, x is scaled over the rows and s over the targets."""
    center, scale = np.zeros(rows.shape[1]), np.ones(rows.shape[1])
    x, s = slice(n_features), slice(n_features, None)
    if standardize:
        scaler = StandardScaler().fit(rows[:, x])
        center[x], scale[x] = scaler.mean_, scaler.scale_
        if n_features < rows.shape[1]:
            scaler = StandardScaler().fit(np.unique(rows[:, s], axis=0))
            center[s], scale[s] = scaler.mean_, scaler.scale_
    scale[s] = scale[s] / side_scale if side_scale else np.inf
    return center, scale

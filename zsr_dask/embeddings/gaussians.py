"""Gaussian distributions, whose embeddings have inner products in closed form."""

import numpy as np
from numpy.typing import ArrayLike

from zsr_dask.embeddings.samples import as_sample
from zsr_dask.kernels.features import FeatureMap
from zsr_dask.kernels.functions import Kernel


class Gaussians:
    """Normal distributions, to stand where a list of samples would.

    `means` is (distribution, column). `covariances` is (distribution, column, column), or the
    variances in the shape of `means`.
    """

    def __init__(self, means: ArrayLike, covariances: ArrayLike) -> None:
        self.means = as_sample(means, "means")
        count, width = self.means.shape
        spread = np.asarray(covariances, float)
        if spread.shape in (self.means.shape, np.shape(means)):
            spread = spread.reshape(count, width, 1) * np.eye(width)
        if spread.shape != (count, width, width):
            raise ValueError(
                f"covariances must have shape {(count, width, width)}, or {(count, width)} for "
                f"variances, not {spread.shape}."
            )
        slack = 1e-9 * np.abs(as_sample(spread.ravel(), "covariances")).max()
        if np.abs(spread - spread.mT).max() > slack or np.linalg.eigvalsh(spread).min() < -slack:
            raise ValueError("Each covariance must be symmetric, with no negative eigenvalue.")
        self.covariances = spread

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, which: ArrayLike | slice) -> "Gaussians":
        chosen = np.atleast_1d(np.arange(len(self))[which])  # type: ignore[index]
        return Gaussians(self.means[chosen], self.covariances[chosen])

    def __repr__(self) -> str:
        return f"<Gaussians: {len(self):,} of {self.means.shape[1]} columns>"


def draw(gaussians: Gaussians, which: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A row from each of the distributions that `which` numbers."""
    values, vectors = np.linalg.eigh(gaussians.covariances)
    rows = rng.normal(size=(len(which), values.shape[1])) * np.sqrt(values.clip(0))[which]
    for number in np.unique(which):
        rows[which == number] = rows[which == number] @ vectors[number].T
    return rows + gaussians.means[which]


def rescaled(gaussians: Gaussians, space: FeatureMap) -> Gaussians:
    scales = np.outer(space.scale, space.scale)
    return Gaussians(space.scaled(gaussians.means), gaussians.covariances / scales)


def expected_kernel(kernel: Kernel, gaps: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """E exp(−‖u‖² / 2σ²) for u ~ N(gap, covariance), with one covariance or one for each gap."""
    widened = np.eye(gaps.shape[-1]) + covariances / kernel.bandwidth**2
    squares = np.einsum("...i,...ij,...j->...", gaps, np.linalg.inv(widened), gaps)
    return np.exp(-0.5 * (squares / kernel.bandwidth**2 + np.linalg.slogdet(widened)[1]))


def gaussian_products(kernel: Kernel, first: Gaussians, second: Gaussians) -> np.ndarray:
    """⟨μ_P, μ_Q⟩ for each P of the first and each Q of the second."""
    if kernel.name == "linear":
        return first.means @ second.means.T
    if kernel.name != "rbf":
        raise ValueError(
            f"Gaussians have a closed form under the rbf and linear kernels, not {kernel.name}. "
            "Use one of those, or give samples."
        )
    return np.array(
        [
            expected_kernel(kernel, second.means - mean, second.covariances + covariance)
            for mean, covariance in zip(first.means, first.covariances, strict=True)
        ]
    )

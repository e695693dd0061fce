"""Finite feature maps z, for which z(a)·z(b) approximates a kernel. Each maps rows to rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack, solve_triangular

from zsr_dask._archive import archived
from zsr_dask.kernels.functions import Kernel

# Kernel values that stay in the processor's cache while they are worked on.
_STRIP, _PANEL = 2**17, 128
# A landmark that the others explain to within this share of its variance adds only rounding.
_EXPLAINED = 1e-12


def strips(rows: int, width: int) -> Iterator[slice]:
    """Slices of the rows, each small enough that its `width` kernel values stay in cache."""
    step = max(256, _STRIP // max(width, 1))
    return (slice(start, start + step) for start in range(0, rows, step))


@archived("Nystroem")
@dataclass(frozen=True)
class Nystroem:
    """z(a) = k(a, landmarks) · whitening, which is exact wherever `a` or `b` is a landmark."""

    kernel: Kernel
    landmarks: np.ndarray
    whitening: np.ndarray

    @classmethod
    def at(cls, kernel: Kernel, landmarks: np.ndarray) -> "Nystroem":
        """The map of these landmarks, less any that repeat what the others span."""
        gram = kernel(landmarks, landmarks)
        # Rounding must not decide the first pivot.
        np.fill_diagonal(gram, kernel.diagonal(landmarks))
        factor, pivots, rank, _ = lapack.dpstrf(gram, _EXPLAINED * gram.diagonal().max())
        if rank == 0:
            return cls(kernel, landmarks[:1], np.zeros((1, 1)))
        whitening = solve_triangular(factor[:rank, :rank], np.eye(rank), check_finite=False)
        return cls(kernel, landmarks[pivots[:rank] - 1], whitening)

    @classmethod
    def pivoted(cls, kernel: Kernel, sample: np.ndarray, rank: int) -> "Nystroem":
        """Pivoted incomplete Cholesky: each next landmark is the row that is worst explained."""
        residual = kernel.diagonal(sample)
        least, pivots = _EXPLAINED * residual.max(), []
        factor = np.empty((min(rank, len(sample)), len(sample)))
        for step in range(len(factor)):
            if residual[pivot := int(residual.argmax())] <= least:
                break
            pivots.append(pivot)
            column = kernel(sample, sample[[pivot]])[:, 0] - factor[:step, pivot] @ factor[:step]
            factor[step] = column / np.sqrt(residual[pivot])
            residual -= factor[step] ** 2
        return cls.at(kernel, sample[pivots or [0]])

    @property
    def width(self) -> int:
        return self.whitening.shape[1]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        features = np.empty((len(rows), self.width))
        for strip in strips(len(rows), self.width):
            values = self.kernel(rows[strip], self.landmarks)
            # The whitening is upper triangular, which spares half the work.
            for stop in range(_PANEL, self.width + _PANEL, _PANEL):
                panel = slice(stop - _PANEL, stop)
                features[strip, panel] = values[:, :stop] @ self.whitening[:stop, panel]
        return features


@archived("Fourier")
@dataclass(frozen=True)
class Fourier:
    """Random Fourier features (Rahimi and Recht, 2007): a cosine and a sine for each frequency."""

    frequencies: np.ndarray

    @classmethod
    def draw(cls, kernel: Kernel, columns: int, width: int, seed: int) -> "Fourier":
        """`width` features, rounded up to an even number, for rows with that many columns."""
        rng, shape = np.random.default_rng(seed), (columns, -(-width // 2))
        if kernel.name == "rbf":
            frequencies = rng.normal(size=shape)
        elif kernel.name == "laplacian":
            frequencies = rng.standard_cauchy(shape)
        elif kernel.name == "matern":
            frequencies = rng.normal(size=shape) / np.sqrt(rng.chisquare(3, shape[1]) / 3)
        else:
            raise ValueError(
                f"The {kernel.name} kernel has no Fourier features. Use Nyström's, or an rbf, "
                "laplacian or matern kernel."
            )
        return cls(frequencies / kernel.bandwidth)

    @property
    def width(self) -> int:
        return 2 * self.frequencies.shape[1]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        angles = rows @ self.frequencies
        return np.hstack([np.cos(angles), np.sin(angles)]) / np.sqrt(self.width / 2)

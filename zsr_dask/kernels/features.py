"""From rows of data to features: one scaler, samples of rows, and finite maps of a kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack, solve_triangular

from zsr_dask._archive import archived
from zsr_dask.kernels.functions import Kernel

# Kernel values that stay in the processor's cache while they are worked on.
_STRIP, _PANEL = 2**17, 128
# A landmark that the others explain to within this share of its variance adds only rounding.
_EXPLAINED = 1e-12
# Single precision rounds a value by about this share of it.
_ROUNDING = 1e-7
_GOLDEN = (5**0.5 - 1) / 2


def with_constant(values: np.ndarray) -> np.ndarray:
    """Put a 1 before the entries of the last axis."""
    return np.concatenate([np.ones((*values.shape[:-1], 1)), values], axis=-1)


@dataclass(frozen=True)
class Scaling:
    """The map from columns x to (x − center) / scale."""

    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def standard(cls, mean: np.ndarray, variance: np.ndarray) -> "Scaling":
        """To mean 0 and variance 1. A constant column is only centred."""
        return cls(mean, np.where(varies(mean, variance), np.sqrt(np.abs(variance)), 1.0))

    @classmethod
    def of(cls, rows: np.ndarray) -> "Scaling":
        """The `standard` scaling of some rows."""
        return cls.standard(rows.mean(axis=0), rows.var(axis=0))

    @classmethod
    def none(cls, columns: int) -> "Scaling":
        """The scaling that changes nothing."""
        return cls(np.zeros(columns), np.ones(columns))

    def scaled(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self.center) / self.scale

    def unscale(self, lines: np.ndarray) -> np.ndarray:
        """Coefficients on (1, x), from those on 1 and the scaled columns."""
        slopes = lines[..., 1:] / self.scale
        return np.concatenate([lines[..., :1] - slopes @ self.center[:, None], slopes], axis=-1)


def varies(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Which columns vary by more than rounding, which scaling would blow up into a feature."""
    # Single precision is not used for values so large that it would round them by more than 0.01.
    size = np.abs(mean)
    rounding = np.maximum(np.minimum(_ROUNDING * size, 0.01), 1e-12 * size) + 1e-15
    return np.sqrt(np.maximum(variance, 0)) > rounding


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


@archived("Landmarks")
@dataclass(frozen=True)
class Landmarks:
    """The kernel at each landmark. Predictors use it, since it spares them Nyström's whitening."""

    kernel: Kernel
    landmarks: np.ndarray

    @property
    def width(self) -> int:
        return len(self.landmarks)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self.kernel(rows, self.landmarks)


@archived("Space")
@dataclass(frozen=True)
class FeatureMap(Scaling):
    """A scaling of the columns, a kernel on the scaled rows, and that kernel's features z.

    Without `features`, z is the scaled columns themselves.

    >>> rows = np.array([[0.0], [1.0], [3.0]])
    >>> z = FeatureMap(np.zeros(1), np.ones(1), Kernel("rbf")).at(rows)(rows)
    >>> np.allclose(z @ z.T, Kernel("rbf")(rows, rows))
    True
    """

    kernel: Kernel
    features: Nystroem | Fourier | Landmarks | None = None

    @property
    def columns(self) -> int:
        return len(self.center)

    @property
    def width(self) -> int:
        return self.columns if self.features is None else self.features.width

    def at(self, landmarks: np.ndarray) -> "FeatureMap":
        """The map with Nyström features on these scaled rows. A linear kernel needs none."""
        if self.kernel.name == "linear":
            return self
        return replace(self, features=Nystroem.at(self.kernel, landmarks))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """z(x) for each row."""
        scaled = self.scaled(rows)
        return scaled if self.features is None else self.features(scaled)

    def unwhitened(self, coef: np.ndarray) -> tuple["FeatureMap", np.ndarray]:
        """A quicker map, with the coefficients on (1, z) that make it give the same function."""
        if not isinstance(features := self.features, Nystroem):
            return self, coef
        plain = replace(self, features=Landmarks(features.kernel, features.landmarks))
        return plain, np.concatenate([coef[:1], features.whitening @ coef[1:]])

    def project(self, rows: np.ndarray, directions: np.ndarray, single: bool = False) -> np.ndarray:
        """z(x) @ directions, without holding z. `single` asks for `Kernel.times_in_single`."""
        plain, coef = self.unwhitened(np.insert(directions, 0, 0, axis=0))
        projected = np.empty((len(rows), *directions.shape[1:]))
        if isinstance(at := plain.features, Landmarks):
            times = at.kernel.times_in_single if single else at.kernel.times
            for strip in strips(len(rows), 2 * self.columns):
                projected[strip] = times(self.scaled(rows[strip]), at.landmarks, coef[1:])
        else:
            for strip in strips(len(rows), self.width):
                projected[strip] = plain(rows[strip]) @ coef[1:]
        return projected

    def sums(self, rows: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        """Σ z(x) over each of `count` groups, given each row's group."""
        features, order = self.features, np.argsort(groups, kind="stable")
        plain, _ = self.unwhitened(np.zeros(self.width + 1))
        totals = np.zeros((count, self.width))
        for strip in strips(len(rows), self.width):
            values = plain(rows[order[strip]])
            present, starts = np.unique(groups[order[strip]], return_index=True)
            # `reduceat` is several times slower than a plain sum.
            totals[present] += np.add.reduceat(values, starts) if starts[-1] else values.sum(axis=0)
        # Whitening is linear, so the sums are whitened and not each row.
        return totals @ features.whitening if isinstance(features, Nystroem) else totals


def thinning(numbers: np.ndarray, share: float) -> np.ndarray:
    """Marks about this share of some whole numbers, evenly spread.

    >>> int(thinning(np.arange(1000), 0.1).sum())
    100
    """
    # Steps of the golden ratio spread evenly, and fall in with no daily or weekly cycle.
    return numbers * _GOLDEN % 1 < share


def distinct_sample(rows: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """Up to `count` distinct rows, at random. The columns should be near unit scale.

    A row's values decide its rank, so a sample of the parts' samples is the sample of the whole,
    and a smaller sample is the start of a larger one.

    >>> rows = np.random.default_rng(0).normal(size=(100, 2))
    >>> parts = np.vstack([distinct_sample(rows[40:], 5), distinct_sample(rows[:40], 5)])
    >>> np.array_equal(distinct_sample(parts, 5), distinct_sample(rows, 5))
    True
    """
    rng = np.random.default_rng(seed)
    # Unlike a hash of the bits, this barely moves when a value is rounded differently.
    rank = (rows @ rng.uniform(1e3, 2e3, rows.shape[1]) + rng.uniform()) % 1
    order = np.argsort(rank)
    wanted = count
    while True:
        first = rows[order[: (wanted := 4 * wanted)]]
        new = np.append(True, (np.abs(np.diff(first, axis=0)) > 1e-10).any(axis=1))
        if new.sum() >= count or len(first) == len(rows):
            return first[new[: len(first)]][:count]

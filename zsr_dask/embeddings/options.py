"""From the options that all tools share to a kernel and a finite feature map."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zsr_dask._checks import check_choice, check_count, check_number, unknown_name
from zsr_dask.embeddings.samples import (
    as_labels,
    as_readings,
    as_sample,
    check_exact,
    check_paired,
    check_varying,
)
from zsr_dask.kernels.features import FeatureMap, Fourier, Nystroem, Scaling, distinct_sample
from zsr_dask.kernels.functions import KERNELS, Kernel

APPROXIMATIONS = ["nystroem", "cholesky", "fourier"]
# A map's own matrices are square in its width.
MOST_COMPONENTS = 5000
# Pivoted Cholesky chooses among this many rows, or four times its rank if that is more.
CANDIDATES = 4000

_WITH_BANDWIDTH = [name for name in KERNELS if name not in ("linear", "delta")]


def choose_kernel(sample: np.ndarray, kernel: str | Kernel, bandwidth: float | None) -> Kernel:
    """The named kernel, with the sample's median distance if there is no bandwidth."""
    if isinstance(kernel, Kernel):
        if bandwidth is not None:
            raise ValueError(
                "A Kernel has its own bandwidth. Give a kernel's name, or no bandwidth."
            )
        return kernel
    check_choice("kernel", kernel, KERNELS)
    if bandwidth is not None:
        check_number("bandwidth", bandwidth)
    return Kernel.on(sample, kernel, bandwidth)


def check_map(n_components: Any, approximation: Any, seed: Any) -> None:
    check_choice("approximation", approximation, APPROXIMATIONS)
    check_count("seed", seed, 0)
    if check_count("n_components", n_components, 1) > MOST_COMPONENTS:
        raise ValueError(f"n_components may be at most {MOST_COMPONENTS:,}, not {n_components:,}.")


def choose_map(
    sample: np.ndarray,
    kernel: Kernel,
    n_components: int,
    approximation: str = "nystroem",
    seed: int = 0,
) -> Nystroem | Fourier:
    """A map of about `n_components` features, or of fewer if those span the sample."""
    check_map(n_components, approximation, seed)
    if approximation == "fourier":
        return Fourier.draw(kernel, sample.shape[1], n_components, seed)
    if approximation == "nystroem":
        return Nystroem.at(kernel, some_rows(sample, n_components, seed))
    candidates = some_rows(sample, max(CANDIDATES, 4 * n_components), seed)
    return Nystroem.pivoted(kernel, candidates, n_components)


def some_rows(sample: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Up to `count` distinct rows at random, whatever the scale of the columns."""
    # A power of two divides and multiplies back without rounding, as the delta kernel needs.
    scale = np.ldexp(1.0, np.frexp(sample.std(axis=0))[1])
    return distinct_sample(sample / scale, count, seed) * scale


@dataclass(frozen=True)
class Options:
    """The options that all tools share. No `n_components` means the exact form."""

    kernel: str | Kernel = "rbf"
    bandwidth: float | None = None
    n_components: int | None = None
    approximation: str = "nystroem"
    seed: int = 0

    def __post_init__(self) -> None:
        choose_kernel(np.zeros((1, 1)), self.kernel, self.bandwidth)
        check_map(1 if self.exact else self.n_components, self.approximation, self.seed)

    @classmethod
    def of(cls, estimator: Any) -> "Options":
        """The options among an estimator's parameters."""
        return cls(**{k: v for k, v in vars(estimator).items() if k in cls.__dataclass_fields__})

    @property
    def exact(self) -> bool:
        return self.n_components is None

    def space(self, sample: np.ndarray, standardize: bool | None = None) -> FeatureMap:
        """The space for a sample. By default the columns are scaled if the bandwidth is chosen."""
        space = self._unmapped(sample, standardize)
        return space if self.exact else self._with_map(space, sample)

    def mapped(
        self,
        sample: np.ndarray,
        what: str,
        standardize: bool | None = None,
        landmarks: np.ndarray | None = None,
    ) -> FeatureMap:
        """A space that always has a map, chosen from `landmarks` or else from the sample.

        In the exact form the map spans all of those rows.
        """
        landmarks = sample if landmarks is None else landmarks
        if self.exact:
            check_exact(len(landmarks), what)
        return self._with_map(self._unmapped(sample, standardize), landmarks)

    def _unmapped(self, sample: np.ndarray, standardize: bool | None) -> FeatureMap:
        if standardize is None:
            standardize = self.bandwidth is None and self.kernel in _WITH_BANDWIDTH
        scaling = Scaling.of(sample) if standardize else Scaling.none(sample.shape[1])
        kernel = choose_kernel(scaling.scaled(sample), self.kernel, self.bandwidth)
        return FeatureMap(scaling.center, scaling.scale, kernel)

    def _with_map(self, space: FeatureMap, rows: np.ndarray) -> FeatureMap:
        if self.n_components is None:
            return replace(space, features=Nystroem.at(space.kernel, space.scaled(rows)))
        chosen = (self.n_components, self.approximation, self.seed)
        return replace(space, features=choose_map(space.scaled(rows), space.kernel, *chosen))


def as_outputs(y: Any, rows: np.ndarray, kernel: str, **shared: Any) -> tuple[np.ndarray, Options]:
    """y as a sample, and the options of its kernel. Text is labels, under the delta kernel."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    options, values = Options(kernel, **shared), np.asarray(y)
    if _is_text(values):
        values, options = as_labels(values, "y", rows), Options("delta", **shared)
    outputs = as_readings(values, "y")
    check_paired(X=rows, y=outputs)
    check_varying(outputs, "y")
    return outputs, options


class Outputs:
    """The space of the training outputs, and the way from any outputs to numbers in it."""

    space: FeatureMap

    def __init__(self, y: Any, rows: np.ndarray, kernel: str, options: Options, what: str) -> None:
        outputs, own = as_outputs(
            y, rows, kernel, n_components=options.n_components, seed=options.seed
        )
        self.classes = np.unique(np.asarray(y).astype(str)) if _is_text(np.asarray(y)) else None
        self.space = own.mapped(outputs, what, standardize=True)

    def numbers(self, y: Any) -> np.ndarray:
        if self.classes is not None:
            labels = np.asarray(y).astype(str)
            if len(new := np.setdiff1d(labels, self.classes)):
                raise unknown_name("class", new[0], self.classes)
            y = np.searchsorted(self.classes, labels)
        return as_sample(y, "y", self.space.columns)


def explained(cross: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """The matrix that turns centred l(y) into centred E[z | y], from cov(l, z) and cov(l, l)."""
    ridge = 1e-4 * covariance.trace()
    return np.linalg.solve(covariance + ridge * np.eye(len(covariance)), cross)


def _is_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "OUS" and any(isinstance(v, str | bytes) for v in values.ravel())

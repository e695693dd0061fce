"""From the options that all tools share to a kernel and a finite feature map."""

from typing import Any

import numpy as np

from zsr_dask.kernels.functions import KERNELS, Kernel
from zsr_dask.kernels.maps import Fourier, Nystroem
from zsr_dask.kernels.sampling import distinct_sample
from zsr_dask.parameters import check_choice, check_count, check_number

APPROXIMATIONS = ["nystroem", "cholesky", "fourier"]
# A map's own matrices are square in its width.
MOST_COMPONENTS = 5000
# Pivoted Cholesky chooses among this many rows, or four times its rank if that is more.
CANDIDATES = 4000

FeatureMap = Nystroem | Fourier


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
) -> FeatureMap:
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

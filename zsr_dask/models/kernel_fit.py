"""The fit of DSIL with a non-linear kernel."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from zsr_dask._archive import archived
from zsr_dask.cluster.checkpoint import digest
from zsr_dask.kernels.formulas import with_constant
from zsr_dask.kernels.functions import Kernel
from zsr_dask.kernels.maps import strips
from zsr_dask.models.fits import Fit


@archived("Basis")
@dataclass(frozen=True)
class Basis:
    """Functions of x or of s: 1, and the kernel at each landmark or else the scaled columns."""

    center: np.ndarray
    scale: np.ndarray
    kernel: Kernel
    landmarks: np.ndarray | None = None

    def scaled(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self.center) / self.scale

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        scaled = self.scaled(rows)
        return with_constant(
            scaled if self.landmarks is None else self.kernel(scaled, self.landmarks)
        )

    @cached_property
    def key(self) -> str:
        return digest(self.center, self.scale, self.kernel, self.landmarks)


@archived("KernelFit")
@dataclass(frozen=True)
class KernelFit(Fit):
    """f(x, s) = side(s)ᵀ coef x(x), in the output's units."""

    coef: np.ndarray
    x: Basis
    side: Basis
    solver: str
    objective: float
    gap: float
    steps: int
    converged: bool

    @property
    def family(self) -> Hashable:
        return self.x.key

    def predict(self, x: np.ndarray, side: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self.predict_family([self], x, side, targets)[:, 0]

    def predict_family(
        self, fits: Sequence[Self], x: np.ndarray, side: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        present, place = np.unique(targets, return_inverse=True)
        lines = np.stack([fit.side(side[present]) @ fit.coef for fit in fits], axis=1)
        predictions, order = np.empty((len(x), len(fits))), np.argsort(place, kind="stable")
        for rows in (order[strip] for strip in strips(len(x), self.coef.shape[1])):
            own = place[rows] - place[rows[0]]
            held = lines[place[rows[0]] : place[rows[-1]] + 1]
            predictions[rows] = np.tensordot(self.x(x[rows]), held, (1, 2))[
                np.arange(len(rows)), own
            ]
        return predictions

"""Training DSIL with the kernel (1 + k_x(x, x′))(1 + k_s(s, s′)), by either solver."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from zsr_dask.cluster.memory import reserve
from zsr_dask.kernels.formulas import with_constant
from zsr_dask.kernels.maps import Nystroem, strips
from zsr_dask.models.bandwidths import FeatureKernel, SideKernel
from zsr_dask.models.fits import Fit, Outcome
from zsr_dask.models.kernel_fit import Basis, KernelFit
from zsr_dask.models.learner import attempt
from zsr_dask.models.subset import Subset
from zsr_dask.models.svr import Loss, check_finite, gram_bytes, sums_bytes
from zsr_dask.solvers.blocks import Program, Query
from zsr_dask.solvers.by_target import measure_mapped, on_mapped
from zsr_dask.solvers.design import Design, Scaling
from zsr_dask.solvers.kronecker import KroneckerRidge
from zsr_dask.solvers.moments import Moments
from zsr_dask.solvers.objective import Settings, Solution
from zsr_dask.solvers.ridge import Ridge
from zsr_dask.solvers.working_set import all_rows

# A point of a path: what may vary while the kernel on x stays.
Point = tuple[SideKernel, Settings]


def factorises(size: int, width: int, train: Subset) -> bool:
    """Whether the squared loss is solved directly. Short series are too unlike for iterating."""
    return size <= 300 or (size <= 4000 and train.rows < 2 * width * len(train.side))


@dataclass(frozen=True)
class _Features:
    """A finite map for a basis, and the way from coefficients on the map to those on the basis."""

    basis: Basis
    nystroem: Nystroem | None
    factor: float = 1.0

    @classmethod
    def at(cls, basis: Basis, landmarks: np.ndarray, factor: float = 1.0) -> "_Features":
        if basis.kernel.name == "linear":
            return cls(basis, None, factor)
        nystroem = Nystroem.at(basis.kernel, landmarks)
        return cls(replace(basis, landmarks=nystroem.landmarks), nystroem, factor)

    def __call__(self, columns: np.ndarray) -> np.ndarray:
        scaled = self.basis.scaled(columns.T)
        mapped = scaled if self.nystroem is None else self.nystroem(scaled)
        return (mapped if self.factor == 1 else self.factor * mapped).T

    def on_basis(self, coef: np.ndarray) -> np.ndarray:
        """`coef` has a row for 1 and for each feature."""
        rest = coef[1:] if self.nystroem is None else self.nystroem.whitening @ coef[1:]
        return np.vstack([coef[:1], self.factor * rest])


class Nonlinear:
    """One training set under one kernel on x. `Settings` are in standardised units."""

    def __init__(self, train: Subset, kernel: FeatureKernel, squared: bool, room: int) -> None:
        self._train, self._kernel, self._room = train, kernel, room
        self._loss = Loss(squared, train.y_scale(kernel.standardize))

    def by_landmarks(self, path: Sequence[Point]) -> Program[list[Outcome]]:
        """Nyström features for x and an exact factorisation for s, in time linear in the rows."""
        x = _Features.at(*(yield from self._kernel.fit(self._train)))
        measure = partial(measure_mapped, x)
        if self._loss.squared:
            return (yield Query(measure, partial(self._on_moments, x, path)))
        moments, fits = (yield Query(measure, Moments)), {}
        for kernel, settings in _by_side(path).items():
            side, design = self._side(kernel)
            program = self._loss.solve_path(design, _unscaled(moments), moments, settings)
            for one, solution in zip(settings, (yield from on_mapped(x, program)), strict=True):
                fits[kernel, one] = attempt(self._from_features, x, side, design, solution)
        return [fits[point] for point in path]

    def _on_moments(
        self, x: _Features, path: Sequence[Point], *fields: np.ndarray
    ) -> list[Outcome]:
        moments, fits = Moments(*fields), {}
        ridges = _Ridges(self._train, moments)
        with reserve(sums_bytes(*moments.mean.shape), self._room):
            for kernel, settings in _by_side(path).items():
                side, design = self._side(kernel)
                for one, solution in zip(settings, ridges.solve(design, settings), strict=True):
                    fits[kernel, one] = attempt(self._from_features, x, side, design, solution)
        return [fits[point] for point in path]

    def _side(self, kernel: SideKernel) -> tuple[_Features, Design]:
        side = _Features.at(*kernel.fit(self._train), kernel.scale)
        return side, Design(side(self._train.side.T).T)

    def _from_features(
        self, x: _Features, side: _Features, design: Design, solution: Solution
    ) -> Fit:
        coef = side.on_basis(x.on_basis(design.lift(solution.coef).T).T)
        return self._fit("structured", coef, x.basis, side.basis, solution)

    def by_gram(self, path: Sequence[Point]) -> Program[list[Outcome]]:
        """The exact kernel, built and used inside one task."""
        basis, _ = yield from self._kernel.fit(self._train)
        scan = partial(all_rows, Scaling(basis.center, basis.scale))
        return (yield Query(scan, partial(self._on_gram, basis, path)))

    def _on_gram(self, basis: Basis, path: Sequence[Point], *rows: np.ndarray) -> list[Outcome]:
        targets, x, y, weight = rows
        x = x[:, 1:]
        fits: dict[Point, Outcome] = {}

        def solve(kernel: SideKernel, settings: Settings) -> Fit:
            solution = self._loss.solve_dual(gram, y, weight, settings)
            by_target = np.zeros((len(side), len(y)))
            by_target[targets, np.arange(len(y))] = solution.coef[1:]
            x_basis, coef = _expansion(basis, x, by_target.T, 1.0)
            s_basis, coef = _expansion(of_side, side, coef.T, kernel.scale**2)
            coef[0, 0] += solution.coef[0]
            return self._fit("gram", coef, x_basis, s_basis, solution)

        with reserve(gram_bytes(len(y), self._loss.squared), self._room):
            gram = np.empty((len(y), len(y)))
            for kernel, settings in _by_side(path).items():
                of_side, side = kernel.fit(self._train)
                between = 1 + kernel.scale**2 * of_side.kernel(side, side)
                for strip in strips(len(y), len(y)):
                    gram[strip] = (1 + basis.kernel(x[strip], x)) * between[targets[strip]][
                        :, targets
                    ]
                fits |= {(kernel, one): attempt(solve, kernel, one) for one in settings}
        return [fits[point] for point in path]

    def _fit(self, solver: str, coef: np.ndarray, x: Basis, side: Basis, solution: Solution) -> Fit:
        objective, gap = solution.objective / self._loss.unit**2, solution.gap / self._loss.unit**2
        steps, converged = max(solution.steps, 1), bool(solution.converged)
        return KernelFit(check_finite(coef), x, side, solver, objective, gap, steps, converged)


class _Ridges:
    """The squared loss on one set of moments, by whichever method suits each design."""

    def __init__(self, train: Subset, moments: Moments) -> None:
        self._train, self._moments, self._scaling = train, moments, _unscaled(moments)

    @cached_property
    def _iterative(self) -> KroneckerRidge:
        return KroneckerRidge(self._scaling, self._moments)

    def solve(self, design: Design, path: Sequence[Settings]) -> list[Solution]:
        width = self._moments.mean.shape[1]
        if not factorises(width * design.side.shape[1], width, self._train):
            return self._iterative.solve(design, path)
        ridge = Ridge(design, self._scaling, self._moments)
        return [ridge.solve(settings.C) for settings in path]


def _expansion(
    basis: Basis, points: np.ndarray, alpha: np.ndarray, factor: float
) -> tuple[Basis, np.ndarray]:
    """Σᵢ αᵢ (1 + factor · k(pointᵢ, ·)) as a basis and its coefficients. α has a row per point."""
    if basis.kernel.name == "linear":
        return basis, with_constant(factor * points).T @ alpha
    return replace(basis, landmarks=points), np.vstack([alpha.sum(axis=0), factor * alpha])


def _by_side(path: Sequence[Point]) -> dict[SideKernel, list[Settings]]:
    grouped: dict[SideKernel, list[Settings]] = {}
    for kernel, settings in dict.fromkeys(path):
        grouped.setdefault(kernel, []).append(settings)
    return grouped


def _unscaled(moments: Moments) -> Scaling:
    width = moments.mean.shape[1] - 1
    return Scaling(np.zeros(width), np.ones(width))

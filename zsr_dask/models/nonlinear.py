"""Training DSIL with the kernel (1 + k_x(x, x′))(1 + k_s(s, s′)), by either solver."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from zsr_dask._archive import archived
from zsr_dask._checks import attempt
from zsr_dask.cluster.checkpoint import digest
from zsr_dask.cluster.executor import reserve
from zsr_dask.data.rows import TrainingSet
from zsr_dask.kernels.features import (
    FeatureMap,
    Landmarks,
    Scaling,
    strips,
    with_constant,
)
from zsr_dask.models.svr import Loss, check_finite, gram_bytes
from zsr_dask.solvers.blocks import (
    Moments,
    Pass,
    Program,
    all_rows,
    measure_mapped,
    on_mapped,
    sums_bytes,
)
from zsr_dask.solvers.least_squares import Design, KroneckerRidge, Ridge, Settings, Solution
from zsr_dask.training.kernels import FeatureKernel, SideKernel
from zsr_dask.training.predictor import Outcome, Predictor, Rows, by_site

# A point of a path: what may vary while the kernel on x stays.
Point = tuple[SideKernel, Settings]


def factorises(size: int, width: int, train: TrainingSet) -> bool:
    """Whether the squared loss is solved directly. Short series are too unlike for iterating."""
    return size <= 300 or (size <= 4000 and train.rows < 2 * width * len(train.side))


@archived("KernelFit")
@dataclass(frozen=True)
class KernelFit(Predictor):
    """f(x, s) = (1, side(s))ᵀ coef (1, x(x)), in the output's units."""

    coef: np.ndarray
    x: FeatureMap
    side: FeatureMap
    solver: str
    objective: float
    gap: float
    steps: int
    converged: bool

    @cached_property
    def family(self) -> Hashable:
        x = self.x
        return digest(x.center, x.scale, x.kernel, getattr(x.features, "landmarks", None))

    def lines(self, side: np.ndarray) -> np.ndarray:
        """For each row of side information, the coefficients on 1 and the features of x."""
        return with_constant(self.side(side)) @ self.coef

    def mean(self, rows: Rows) -> np.ndarray:
        return self.means([self], rows)[:, 0]

    def means(self, family: Sequence[Self], rows: Rows) -> np.ndarray:
        return by_site(rows, [one.lines for one in family], self.x)


class Nonlinear:
    """One training set under one kernel on x. `Settings` are in standardised units."""

    def __init__(
        self, train: TrainingSet, kernel: FeatureKernel, squared: bool, memory_limit: int
    ) -> None:
        self._train, self._kernel, self._memory_limit = train, kernel, memory_limit
        self._loss = Loss(squared, train.y_scale(kernel.standardize))

    def by_landmarks(self, path: Sequence[Point]) -> Program[list[Outcome]]:
        """Nyström features for x and an exact factorisation for s, in time linear in the rows."""
        unmapped, landmarks = yield from self._kernel.fit(self._train)
        x = unmapped.at(landmarks)
        measure = partial(measure_mapped, x)
        if self._loss.squared:
            return (yield Pass(measure, partial(self._on_moments, x, path)))
        moments, fits = (yield Pass(measure, Moments)), {}
        for kernel, settings in _by_side(path).items():
            side, design = self._side(kernel)
            program = self._loss.solve_path(
                design, Scaling.none(moments.mean.shape[1] - 1), moments, settings
            )
            for one, solution in zip(settings, (yield from on_mapped(x, program)), strict=True):
                fits[kernel, one] = attempt(self._from_features, x, side, kernel, design, solution)
        return [fits[point] for point in path]

    def _on_moments(
        self, x: FeatureMap, path: Sequence[Point], *fields: np.ndarray
    ) -> list[Outcome]:
        moments, fits = Moments(*fields), {}
        ridges = _Ridges(self._train, moments)
        with reserve(sums_bytes(*moments.mean.shape), self._memory_limit):
            for kernel, settings in _by_side(path).items():
                side, design = self._side(kernel)
                for one, solution in zip(settings, ridges.solve(design, settings), strict=True):
                    fits[kernel, one] = attempt(
                        self._from_features, x, side, kernel, design, solution
                    )
        return [fits[point] for point in path]

    def _side(self, kernel: SideKernel) -> tuple[FeatureMap, Design]:
        unmapped, scaled = kernel.fit(self._train)
        side = unmapped.at(scaled)
        return side, Design(kernel.scale * side(self._train.side))

    def _from_features(
        self,
        x: FeatureMap,
        side: FeatureMap,
        kernel: SideKernel,
        design: Design,
        solution: Solution,
    ) -> Predictor:
        x, coef = x.unwhitened(design.lift(solution.coef).T)
        coef[:, 1:] *= kernel.scale
        side, coef = side.unwhitened(coef.T)
        return self._fit("structured", coef, x, side, solution)

    def by_gram(self, path: Sequence[Point]) -> Program[list[Outcome]]:
        """The exact kernel, built and used inside one task."""
        basis, _ = yield from self._kernel.fit(self._train)
        scan = partial(all_rows, basis)
        return (yield Pass(scan, partial(self._on_gram, basis, path)))

    def _on_gram(
        self, basis: FeatureMap, path: Sequence[Point], *rows: np.ndarray
    ) -> list[Outcome]:
        targets, x, y, weight = rows
        x = x[:, 1:]
        fits: dict[Point, Outcome] = {}

        def solve(kernel: SideKernel, settings: Settings) -> Predictor:
            solution = self._loss.solve_dual(gram, y, weight, settings)
            by_target = np.zeros((len(side), len(y)))
            by_target[targets, np.arange(len(y))] = solution.coef[1:]
            x_basis, coef = _expansion(basis, x, by_target.T, 1.0)
            s_basis, coef = _expansion(of_side, side, coef.T, kernel.scale**2)
            coef[0, 0] += solution.coef[0]
            return self._fit("gram", coef, x_basis, s_basis, solution)

        with reserve(gram_bytes(len(y), self._loss.squared), self._memory_limit):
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

    def _fit(
        self, solver: str, coef: np.ndarray, x: FeatureMap, side: FeatureMap, solution: Solution
    ) -> Predictor:
        objective, gap = solution.objective / self._loss.unit**2, solution.gap / self._loss.unit**2
        steps, converged = max(solution.steps, 1), bool(solution.converged)
        return KernelFit(check_finite(coef), x, side, solver, objective, gap, steps, converged)


class _Ridges:
    """The squared loss on one set of moments, by whichever method suits each design."""

    def __init__(self, train: TrainingSet, moments: Moments) -> None:
        self._train, self._moments, self._scaling = (
            train,
            moments,
            Scaling.none(moments.mean.shape[1] - 1),
        )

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
    basis: FeatureMap, points: np.ndarray, alpha: np.ndarray, factor: float
) -> tuple[FeatureMap, np.ndarray]:
    """Σᵢ αᵢ (1 + factor · k(pointᵢ, ·)) as a basis and its coefficients. α has a row per point."""
    if basis.kernel.name == "linear":
        return basis, with_constant(factor * points).T @ alpha
    return replace(basis, features=Landmarks(basis.kernel, points)), np.vstack(
        [alpha.sum(axis=0), factor * alpha]
    )


def _by_side(path: Sequence[Point]) -> dict[SideKernel, list[Settings]]:
    grouped: dict[SideKernel, list[Settings]] = {}
    for kernel, settings in dict.fromkeys(path):
        grouped.setdefault(kernel, []).append(settings)
    return grouped

"""The paper's baselines, which treat side information as more features."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import numpy as np
from dask.utils import format_bytes

from zsr_dask._archive import archived
from zsr_dask._checks import attempt, check_choice, check_number
from zsr_dask.cluster.executor import reserve
from zsr_dask.data.rows import TrainingSet
from zsr_dask.kernels.features import Scaling
from zsr_dask.kernels.functions import pair_count, pair_products, quadratic_form, quadratic_kernel
from zsr_dask.models.svr import (
    FEW_COEFFICIENTS,
    SOLVERS,
    Loss,
    SupportVectorEstimator,
    check_finite,
    choose_solver,
    gram_bytes,
)
from zsr_dask.solvers.blocks import (
    Arrays,
    Pass,
    Program,
    RowBlock,
    all_rows,
    join,
    measured,
    on_mapped,
    sums_bytes,
)
from zsr_dask.solvers.least_squares import Design, GroupedDesign, Settings, Solution
from zsr_dask.training.fitting import FitTask
from zsr_dask.training.predictor import LinearPredictor, Outcome, Predictor, Rows


class Baseline(SupportVectorEstimator):
    """One SVR on the concatenation a = (x, s): the paper's BL_L and BL_Q.

    Parameters
    ----------
    kernel : {"linear", "quadratic"}
        a·b, or (a·b + coef0)².
    coef0 : float
        The constant of the quadratic kernel.
    C, epsilon, loss, standardize, n_side, solver, tol, max_iter : as for `DSIL`
    kernel_x, output_transform, floor and the other options : as for `Estimator`

    Examples
    --------
    It fits y = (s + 1)(x + 1) at four points, and misses the 12 that `DSIL` finds at a fifth.

    >>> from zsr_dask import Problem
    >>> problem = Problem.from_arrays([[0], [2]], [[0], [2]], [[1, 3], [3, 9]])
    >>> model = Baseline("quadratic", C=1e6, loss="squared", standardize=False).fit(problem)
    >>> round(model.predict(Problem.from_arrays([[3]], [[2]])).item(), 3)
    13.2
    """

    kernel: str = "linear"
    _: KW_ONLY
    C: float = 1.0
    epsilon: float = 0.1
    loss: str = "epsilon_insensitive"
    standardize: bool = True
    n_side: int | None = None
    kriged_offset: bool = False
    coef0: float = 0.5
    solver: str = "auto"

    def _check_params(self) -> None:
        super()._check_params()
        check_choice("kernel", self.kernel, ["linear", "quadratic"])
        check_choice("solver", self.solver, SOLVERS)
        check_number("coef0", self.coef0, zero=True)

    def _rereads_rows(self) -> bool:
        return not self._squared or self.kernel == "quadratic" or self.solver == "gram"

    def _complexity(self) -> tuple[float, ...]:
        return self.kernel == "quadratic", *super()._complexity()

    def _task(self, train: TrainingSet, memory_limit: int) -> FitTask:
        (m, a_s), a_x = train.side.shape, train.n_features
        size, beside = 1 + a_x + min(m, a_s), 0
        if self.kernel == "quadratic":
            products = pair_count(a_x)
            size = 1 + a_x + products + min(m, a_s + pair_count(a_s)) + a_x * min(m, a_s)
            # Many products may shrink to their span, which only a pass can tell.
            beside = sums_bytes(m, a_x + min(products, MANY_PRODUCTS)) + 24 * m * pair_count(a_s)
        structured = 3 * 8 * size**2 + beside
        needs = {"gram": gram_bytes(train.rows, self._squared), "structured": structured}
        # LIBSVM crawls at a large C, so the ε-insensitive loss turns to it later.
        few = FEW_COEFFICIENTS * (1 if self._squared else 3)
        wide = size > max(train.rows, few)
        solver, why = choose_solver(self.solver, train.rows, size, needs, memory_limit, wide)
        family = (self.kernel, self.coef0, self.loss, self.standardize)
        reads = solver == "gram" or self._rereads_rows()
        return FitTask(train, (self,), memory_limit, solver, why, family, reads)

    def _solve(self, task: FitTask, start: Predictor | None) -> Program[list[Outcome]]:
        train, path = task.train, task.candidates
        coef0 = self.coef0 if self.kernel == "quadratic" else None
        polynomial = Polynomial(train, self.standardize, self._squared, coef0)
        settings = [one._settings for one in path]
        if task.solver == "gram":
            return (yield from polynomial.by_gram(settings, task.memory_limit))
        return (yield from polynomial.by_structure(settings, task.memory_limit))


# With more products of features than this, finding their span is worth a pass.
MANY_PRODUCTS = 300


@archived("AdditiveFit")
@dataclass(frozen=True)
class AdditiveFit(LinearPredictor):
    """f = line · (1, x) + side_coef · s, in the data's units."""

    line: np.ndarray
    side_coef: np.ndarray
    steps: int
    converged: bool

    def lines(self, side: np.ndarray) -> np.ndarray:
        lines = np.tile(self.line, (len(side), 1))
        lines[:, 0] += side @ self.side_coef
        return lines


@archived("QuadraticFit")
@dataclass(frozen=True)
class QuadraticFit(Predictor):
    """f = line · (1, a) + aᵀ form a, with a = ((x, s) − center) / scale."""

    line: np.ndarray
    form: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    steps: int
    converged: bool

    def mean(self, rows: Rows) -> np.ndarray:
        a = (np.hstack([rows.x, rows.side]) - self.center) / self.scale
        return self.line[0] + np.einsum("ij,ij->i", a @ self.form + self.line[1:], a)


class Polynomial:
    """One training set, with the kernel (a·b + coef0)², or a·b if `coef0` is None.

    s is constant within a target, so it stays out of the rows. It joins through the design.
    """

    def __init__(self, train: TrainingSet, standardize: bool, squared: bool, coef0: float | None):
        self._train, self._coef0 = train, coef0
        self._scaling, side = train.x_scaling(standardize), train.side_scaling(standardize)
        self._loss = Loss(squared, train.y_scale(standardize))
        self._side = side.scaled(train.side)
        self._center = np.append(self._scaling.center, side.center)
        self._scale = np.append(self._scaling.scale, side.scale)

    def by_structure(self, path: Sequence[Settings], memory_limit: int) -> Program[list[Outcome]]:
        """Either loss in time linear in the rows."""
        if self._coef0 is not None:
            return (yield from self._on_products(path, np.sqrt(2 * self._coef0), memory_limit))
        span, train = Design(self._side), self._train
        design = GroupedDesign([span.side, span.side[:, :1]], [1, train.n_features])

        def fit(solution: Solution) -> Predictor:
            of_side, of_x = design.split(solution.coef)
            return self._fit(np.insert(span.lift(of_side)[:, 0], 1, of_x[0]), None, solution)

        solutions = yield from self._loss.solve_path(design, self._scaling, train.moments, path)
        return [attempt(fit, solution) for solution in solutions]

    def _on_products(
        self, path: Sequence[Settings], root: float, memory_limit: int
    ) -> Program[list[Outcome]]:
        (m, a_s), a_x = self._side.shape, self._train.n_features
        features = _Products(self._scaling, None)
        if pair_count(a_x) > MANY_PRODUCTS:
            features = yield Pass(features.instances, features.on_span)
        width = a_x + (pair_count(a_x) if features.basis is None else len(features.basis))
        if (needed := sums_bytes(m, width)) > memory_limit:
            raise ValueError(
                f"The products of {a_x} features at {m:,} targets need {format_bytes(needed)}, and "
                f"a worker has room for {format_bytes(memory_limit)}. Use fewer features or "
                "larger workers."
            )
        moments = yield from on_mapped(features, measured(m))

        # What multiplies 1, what multiplies x, and what multiplies the products of x.
        level = Design(np.hstack([root * self._side, pair_products(self._side.T).T]))
        slope = Design(np.hstack([np.full((m, 1), root), np.sqrt(2) * self._side]))
        sides = [level.side, slope.side[:, 1:], np.ones((m, 1))]
        design = GroupedDesign(sides, [1, a_x, width - a_x])

        def fit(solution: Solution) -> Predictor:
            of_one, of_x, (of_products,) = design.split(solution.coef)
            of_one, of_x = level.lift(of_one)[:, 0], slope.lift(np.insert(of_x, 0, 0, axis=0))[1:]
            if features.basis is not None:
                of_products = of_products @ features.basis
            form = np.block(
                [
                    [quadratic_form(of_products, a_x), np.sqrt(2) * of_x[1:].T],
                    [np.zeros((a_s, a_x)), quadratic_form(of_one[1 + a_s :], a_s)],
                ]
            )
            line = np.concatenate([of_one[:1], root * of_x[0], root * of_one[1 : 1 + a_s]])
            return self._fit(line, form, solution)

        unscaled = Scaling.none(width)
        program = self._loss.solve_path(design, unscaled, moments, path)
        return [attempt(fit, solution) for solution in (yield from on_mapped(features, program))]

    def by_gram(self, path: Sequence[Settings], memory_limit: int) -> Program[list[Outcome]]:
        """Either loss on one Gram matrix, built and used inside one task."""
        return (
            yield Pass(partial(all_rows, self._scaling), partial(self._on_gram, path, memory_limit))
        )

    def _on_gram(
        self, path: Sequence[Settings], memory_limit: int, *rows: np.ndarray
    ) -> list[Outcome]:
        targets, x, y, weight = rows
        a, coef0 = np.hstack([x[:, 1:], self._side[targets]]), self._coef0

        def solve(settings: Settings) -> Predictor:
            solution = self._loss.solve_dual(kernel, y, weight, settings)
            constant, alpha = solution.coef[0], solution.coef[1:]
            if coef0 is None:
                return self._fit(np.append(constant, alpha @ a), None, solution)
            line = np.append(constant + coef0**2 * alpha.sum(), 2 * coef0 * alpha @ a)
            return self._fit(line, (a.T * alpha) @ a, solution)

        with reserve(gram_bytes(len(y), self._loss.squared), memory_limit):
            kernel = a @ a.T if coef0 is None else quadratic_kernel(a, a, coef0)
            return [attempt(solve, settings) for settings in path]

    def _fit(self, line: np.ndarray, form: np.ndarray | None, solution: Solution) -> Predictor:
        line, effort = check_finite(line), (max(solution.steps, 1), bool(solution.converged))
        if form is not None:
            return QuadraticFit(line, check_finite(form), self._center, self._scale, *effort)
        raw = Scaling(self._center, self._scale).unscale(line)
        line, side_coef = np.split(raw, [1 + self._train.n_features])
        return AdditiveFit(line, side_coef, *effort)


@dataclass(frozen=True)
class _Products:
    """The map from features to scaled features and their products, the latter on a `basis`."""

    scaling: Scaling
    basis: np.ndarray | None

    def __call__(self, features: np.ndarray) -> np.ndarray:
        x = np.ascontiguousarray(self.scaling.scaled(features).T)
        products = pair_products(x)
        return np.vstack([x, products if self.basis is None else self.basis @ products]).T

    def instances(self, blocks: Sequence[RowBlock]) -> Arrays:
        """Each block's distinct instances, but no more than there are products."""
        most = pair_count(len(self.scaling.center))
        return join((np.unique(block.features(), axis=0)[:most],) for block in blocks)

    def on_span(self, instances: np.ndarray) -> "_Products":
        """The solution lies in the span of the products, which is small if instances are few."""
        distinct, a_x = np.unique(instances, axis=0), instances.shape[1]
        if len(distinct) >= pair_count(a_x):
            return self
        return replace(self, basis=np.linalg.qr(self(distinct).T[a_x:])[0].T)

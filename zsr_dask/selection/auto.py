"""DSIL that chooses its own parameters."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from distributed import Client
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from zsr_dask._checks import check_count
from zsr_dask.data.problem import Problem
from zsr_dask.models.dsil import DSIL
from zsr_dask.models.estimator import Estimator
from zsr_dask.models.subset import Subset
from zsr_dask.selection.calibration import calibrate
from zsr_dask.selection.folds import ZeroShotKFold
from zsr_dask.selection.grid import Grid, SelfTuning, describe
from zsr_dask.selection.search import search
from zsr_dask.selection.time_blocks import time_blocks

Point = dict[str, Any]

# Kernels are compared on this many rows and landmarks.
_TUNING_ROWS, _TUNING_LANDMARKS = 40_000, 200
# Landmarks² × targets is the memory of a fit, and landmarks² × rows its time.
_MOST_SUMS, _MOST_PRODUCTS = 2**24, 2e12

# With few targets, a linear kernel on side information must win by this factor.
_CAUTION = 1.25

_C = [float(f"{digit}e{power}") for power in range(-6, 3) for digit in (1, 3)][:-1]
_SIDE_SCALES = [0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0]
_LINEAR: Point = {
    "kernel_x": "linear",
    "bandwidth_x": None,
    "relevance": 0.0,
    "output_transform": None,
}
_NO_SIDE: Point = {"side_scale": 0.0, "kernel_s": "linear", "bandwidth_s": None}
_CURVED: Point = _LINEAR | {"kernel_x": "rbf", "relevance": 0.7}


class AutoDSIL(SelfTuning):
    """DSIL that chooses its C, `side_scale`, kernels, bandwidth, transform and floor by itself.

    On zero-shot folds it scores a linear and an RBF kernel on the features, and then one change at
    a time to the best so far. C, `side_scale` and `kernel_s` cost no pass over the rows, so they
    are tuned afresh for every kernel. It settles on the least `side_scale` that is within one
    standard error of the best. The loss is squared. `fit` also calibrates the intervals.

    Parameters
    ----------
    budget : int
        The most kernels on the features to try. Each costs a fit to at most 40,000 rows per fold.
        It is a count rather than a time, so that every machine makes the same choice.
    n_components : int
        The most landmarks in the final model. Many targets or rows lower it.
    """

    def __init__(self, budget: int = 6, n_components: int = 1000) -> None:
        self.budget = budget
        self.n_components = n_components

    @property
    def best_params_(self) -> dict[str, Any]:
        """The arguments of the `DSIL` that was chosen: by output, if there are several."""
        if hasattr(self, "outputs_"):
            return {y: dict(one._state.choice or {}) for y, one in self.outputs_.items()}
        return dict(self._state.choice or {})

    @property
    def tuning_(self) -> pd.DataFrame:
        """After `fit`, every candidate with its score. A saved model does not keep this."""
        if not hasattr(self, "_tuning"):
            raise AttributeError(
                "Only the model that `fit` returned has tuning_. See best_params_, or save the "
                "result of zsr.search(AutoDSIL(), problem), which keeps the table."
            )
        return self._tuning

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        chose = f", which chose {describe(self.best_params_)}" if hasattr(self, "_trained") else ""
        return super().__repr__(N_CHAR_MAX) + chose

    def _check_params(self) -> None:
        check_count("budget", self.budget, least=1)
        check_count("n_components", self.n_components, least=1)

    def _fit_rows(self, X: Any, y: Any, sample_weight: Any) -> Self:
        raise TypeError("AutoDSIL tunes on folds of stations and weeks. Give it a Problem.")

    def _fit_problem(self, problem: Problem, client: Client | None) -> Self:
        # `fit` takes no folds, so it cannot ask the user for shorter ones.
        short = problem.time.dtype.kind == "M" and len(set(time_blocks(problem.time, None))) < 3
        cv = ZeroShotKFold(2 if len(problem.targets) < 3 else 3, "1D") if short else None
        found = search(self, problem, cv=cv, client=client)
        model, self._tuning = calibrate(found.best_model, problem, client=client), found.tuning
        if problem._several:
            return self._adopt_all(list(model.outputs_.values()))
        return self._adopt(model._state)

    def _as_trained(self) -> Estimator:
        return DSIL(**self.best_params_)

    def _grid(self, train: Subset) -> Grid:
        return _Climb(self, train)


class _Climb(Grid):
    """A grid that grows by one change to its best point at a time."""

    def __init__(self, model: AutoDSIL, train: Subset) -> None:
        most = np.sqrt(min(_MOST_SUMS / len(train.side), _MOST_PRODUCTS / train.rows))
        self._auto, self._landmarks = model, int(min(model.n_components, max(most, 20)))
        self._side_columns = np.count_nonzero(np.ptp(train.side, axis=0))
        # Kernels on thousands of targets are slow, and with so many a linear one is well fed.
        self._side_kernels = ["linear", "rbf"] if len(train.side) <= 300 else ["linear"]
        # The median distance between standardised rows is a little under this.
        self._distance = np.sqrt(2 * max(train.n_features, 1))
        self._positive = bool((train.moments.mean[:, -1] > 0).all())
        self._few_targets = len(train.side) < 5 * (self._side_columns + 1)
        quick = min(self._landmarks, _TUNING_LANDMARKS)
        base = DSIL(loss="squared", n_components=quick, max_rows=_TUNING_ROWS)
        self._tried = [_LINEAR, _CURVED][: model.budget]
        self._is_open = True
        # The floor stays unless the held-out stations do better without it.
        rest = {"C": _C[::2], "floor": [0.0, None] if self._positive else [None]}
        sides = self._sides(_SIDE_SCALES[1::2])
        super().__init__(base, [_listed(k) | rest | side for k in self._tried for side in sides])

    def _sides(self, scales: list[float], refined: bool = False) -> list[Point]:
        ignored = _listed(_NO_SIDE)
        used = ignored | {"side_scale": scales, "kernel_s": self._side_kernels}
        parts: list[Point] = [ignored, used]
        if refined and "rbf" in self._side_kernels and not self._few_targets:
            widths = [round(f * np.sqrt(2 * self._side_columns), 2) for f in (0.5, 2)]
            parts.append(used | {"kernel_s": ["rbf"], "bandwidth_s": widths})
        return parts if self._side_columns else parts[:1]

    def best(self, mse: np.ndarray, baseline: float) -> int:
        # A few held-out stations cannot show how far a line strays at a site unlike them all.
        lines = [point["side_scale"] > 0 and point["kernel_s"] == "linear" for point in self.points]
        caution = _CAUTION if self._few_targets else 1
        return super().best(mse * np.where(lines, caution, 1), baseline)

    def settle(self, best: int, mse: Mapping[int, np.ndarray]) -> int:
        # The evidence for side information is the stations, not the rows, so luck often wins.
        point = self.points[best]
        scales = [scale for scale in _SIDE_SCALES if scale < point["side_scale"]]
        for weaker in [point | _NO_SIDE] + [point | {"side_scale": scale} for scale in scales]:
            if weaker in self.points and (position := self.points.index(weaker)) in mse:
                loss = mse[position] - mse[best]
                if loss.mean() <= loss.std() / np.sqrt(max(len(loss) - 1, 1)):
                    return position
        return best

    def grow(self, best: int) -> None:
        if not self._is_open:
            return
        point = self.points[best]
        kernel = {name: point[name] for name in _LINEAR}
        untried = [one for one in self._changes(kernel) if one not in self._tried]
        # With nothing left to try, a last round refines the best kernel's other parameters.
        self._is_open = bool(untried) and len(self._tried) < self._auto.budget
        if self._is_open:
            self._tried.append(kernel := untried[0])
        rest = {"C": [C for C in _C if 0.07 < C / point["C"] < 13], "floor": [point["floor"]]}
        scales = [s for s in _SIDE_SCALES if 0.07 < s / (point["side_scale"] or 0.001) < 13]
        if not self._is_open:
            scales = [s for s in _SIDE_SCALES if s <= scales[-1]]
        parts = [_listed(kernel) | rest | side for side in self._sides(scales, not self._is_open)]
        self.add([new for new in ParameterGrid(parts) if new not in self.points])

    def _changes(self, kernel: Point) -> list[Point]:
        """The kernels next to this one, the most promising first."""
        changes: list[Point] = [{"output_transform": "sqrt"}] if self._positive else []
        if kernel["kernel_x"] == "linear":
            changes += [_CURVED | {"bandwidth_x": round(2 * self._distance, 2)}]
        else:
            width = kernel["bandwidth_x"] or 0.9 * self._distance
            changes += [{"kernel_x": "matern"}]
            changes += [{"bandwidth_x": round(width * factor, 2)} for factor in (0.6, 1.7)]
            changes += [{"relevance": 0.0}, {"kernel_x": "laplacian", "bandwidth_x": None}]
        changes += [{"output_transform": "log"}] if self._positive else []
        return [kernel | change for change in changes]

    def edges(self, position: int) -> list[str]:
        return []

    def _choice(self, position: int) -> Point:
        return self.points[position] | {"loss": "squared", "n_components": self._landmarks}

    def final(self, position: int) -> Estimator:
        return DSIL(**self._choice(position))

    def adopt(self, position: int, model: Estimator) -> Estimator:
        return clone(self._auto)._adopt(replace(model._state, choice=self._choice(position)))


def _listed(kernel: Point) -> Point:
    return {name: [value] for name, value in kernel.items()}

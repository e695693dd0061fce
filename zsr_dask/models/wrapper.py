"""Any scikit-learn regressor, on the concatenation of features and side information."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, cast

import numpy as np
from dask.base import tokenize
from dask.utils import format_bytes
from sklearn.base import clone, is_regressor

from zsr_dask._archive import PathLike
from zsr_dask._checks import check_choice
from zsr_dask.cluster.memory import reserve
from zsr_dask.models.estimator import Estimator
from zsr_dask.models.fits import Fit, Outcome
from zsr_dask.models.learner import Route
from zsr_dask.models.subset import Subset
from zsr_dask.solvers.blocks import Program, Query
from zsr_dask.solvers.working_set import all_rows


@dataclass(frozen=True)
class RegressorFit(Fit):
    regressor: Any
    use_side: bool
    grain: np.ndarray
    converged = True
    storable = False

    def predict(self, x: np.ndarray, side: np.ndarray, targets: np.ndarray) -> np.ndarray:
        columns = _columns(x, self.grain, side[targets] if self.use_side else None)
        return np.ravel(self.regressor.predict(columns))


def _columns(x: np.ndarray, grain: np.ndarray, side: np.ndarray | None) -> np.ndarray:
    # A block's origin leaves its rounding in the features, and a tree would split on that.
    x = np.rint(x * grain) / grain
    return x if side is None else np.hstack([x, side])


class SklearnRegressor(Estimator):
    """A scikit-learn regressor, such as a random forest or LightGBM, as a zero-shot model.

    `search`, `cross_validate` and `compare` wrap a plain regressor by themselves, and their grids
    take its own parameter names. Each fit is one task that holds its training rows, in the data's
    units: put a scaler in a pipeline if the regressor needs one. A `random_state` of None is taken
    as 0, so that results repeat. It cannot be saved.

    Parameters
    ----------
    estimator : a scikit-learn regressor
    use_side : bool
        Whether the encoded side information follows the features as further columns.
    n_side : as for `DSIL`

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from zsr_dask import Problem
    >>> problem = Problem.from_arrays([[0], [2]], [[0], [2]], [[1, 3], [3, 9]])
    >>> SklearnRegressor(LinearRegression()).fit(problem).estimator_.coef_
    array([2., 2.])
    """

    def __init__(self, estimator: Any, *, use_side: bool = True, n_side: int | None = None) -> None:
        self.estimator = estimator
        self.use_side = use_side
        self.n_side = n_side

    @property
    def estimator_(self) -> Any:
        """The fitted regressor."""
        return cast(RegressorFit, self._state.fit).regressor

    def save(self, path: PathLike) -> None:
        """Refuse, since only a pickle could hold the regressor."""
        raise ValueError(
            f"A {type(self.estimator).__name__} cannot be saved: model files hold data, never "
            "code. Keep model.estimator_ in its own library's format."
        )

    def _identity(self) -> str:
        # A regressor's repr is cut short when it is long.
        return f"{type(self.estimator).__name__}-{tokenize(clone(self.estimator), self.use_side)}"

    def _check_params(self) -> None:
        if not _is_plain_regressor(self.estimator):
            raise ValueError(f"estimator must be a scikit-learn regressor, not {self.estimator!r}.")
        check_choice("value of use_side", self.use_side, [True, False])
        if hasattr(self.estimator, "_parameter_constraints"):
            self.estimator._validate_params()

    def _expects_passes(self) -> bool:
        return True

    def _complexity(self) -> tuple[float, ...]:
        return (self.use_side,)

    def _route(self, train: Subset, room: int) -> Route:
        if (needed := self._bytes(train)) > room:
            raise ValueError(
                f"A {type(self.estimator).__name__} holds all {train.rows:,} training rows in one "
                f"task, about {format_bytes(needed)}, and a worker has room for "
                f"{format_bytes(room)}. Use larger workers, or fewer targets or times."
            )
        # A family of its own, so that a grid's points run side by side.
        return Route(type(self.estimator).__name__, "as asked", id(self), True, True, room)

    def _bytes(self, train: Subset) -> int:
        """The rows as they arrive, as they are joined, and as the regressor copies them."""
        return 3 * 8 * train.rows * (train.n_features + self.use_side * train.side.shape[1] + 3)

    def _solve(
        self, train: Subset, route: Route, path: Sequence[Self], start: Fit | None
    ) -> Program[list[Outcome]]:
        scan = partial(all_rows, train.x_scaling(standardize=False))
        return [(yield Query(scan, partial(self._on_rows, train, route.room)))] * len(path)

    def _on_rows(self, train: Subset, room: int, *rows: np.ndarray) -> Fit:
        targets, x, y, weight = rows
        with reserve(self._bytes(train), room):
            largest = np.abs(x[:, 1:]).max(axis=0)
            grain = 10 ** (13 - np.ceil(np.log10(np.where(largest > 0, largest, 1))))
            columns = _columns(x[:, 1:], grain, train.side[targets] if self.use_side else None)
            weights = {} if (weight == 1).all() else {"sample_weight": weight}
            regressor = clone(self.estimator)
            seeds = {k: v for k, v in regressor.get_params().items() if k.endswith("random_state")}
            regressor.set_params(**{name: 0 for name, seed in seeds.items() if seed is None})
            regressor.fit(columns, y, **weights)
            return RegressorFit(regressor, self.use_side, grain)


def _is_plain_regressor(model: Any) -> bool:
    return (
        not isinstance(model, type) and hasattr(model, "__sklearn_tags__") and is_regressor(model)
    )


def as_estimator(model: Any) -> Estimator:
    """The model itself, or a plain regressor in its wrapper."""
    if isinstance(model, Estimator):
        return model
    if not _is_plain_regressor(model):
        raise TypeError(
            f"Expected a model such as DSIL(), or a scikit-learn regressor, not {model!r}."
        )
    return SklearnRegressor(model)


def parameter_names(model: Estimator) -> dict[str, str]:
    """The names that a grid may use, and the name for `set_params` that each stands for."""
    names = list(model.get_params())
    inner = {n.removeprefix("estimator__"): n for n in names if n.startswith("estimator__")}
    return {name: name for name in names} | inner

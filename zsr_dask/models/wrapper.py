"""Any scikit-learn regressor, on the concatenation of features and side information."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.utils import format_bytes
from sklearn.base import clone, is_regressor

from zsr_dask._archive import PathLike
from zsr_dask._checks import check_choice
from zsr_dask.cluster.executor import reserve
from zsr_dask.data.rows import TrainingSet
from zsr_dask.solvers.blocks import Pass, Program, all_rows
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitting import FitTask
from zsr_dask.training.predictor import Outcome, Predictor, Rows


@dataclass(frozen=True)
class RegressorFit(Predictor):
    regressor: Any
    use_side: bool
    grain: np.ndarray
    converged = True
    storable = False

    def mean(self, rows: Rows) -> np.ndarray:
        columns = _columns(rows.x, self.grain, rows.side if self.use_side else None)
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
    kernel_x, output_transform, floor and the other options : as for `Estimator`

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from zsr_dask import Problem
    >>> problem = Problem.from_arrays([[0], [2]], [[0], [2]], [[1, 3], [3, 9]])
    >>> SklearnRegressor(LinearRegression()).fit(problem).estimator_.coef_
    array([2., 2.])
    """

    estimator: Any
    _: KW_ONLY
    use_side: bool = True
    n_side: int | None = None
    kriged_offset: bool = False

    @property
    def estimator_(self) -> Any:
        """The fitted regressor."""
        return self._state.fit.innermost.regressor

    def save(self, path: PathLike) -> None:
        """Refuse, since only a pickle could hold the regressor."""
        raise ValueError(
            f"A {type(self.estimator).__name__} cannot be saved: model files hold data, never "
            "code. Keep model.estimator_ in its own library's format."
        )

    def _identity(self) -> str:
        # A regressor's repr is cut short when it is long.
        options = clone(self).set_params(estimator=None).get_params()
        return f"{type(self.estimator).__name__}-{tokenize(clone(self.estimator), options)}"

    def _check_params(self) -> None:
        if not _is_plain_regressor(self.estimator):
            raise ValueError(f"estimator must be a scikit-learn regressor, not {self.estimator!r}.")
        check_choice("value of use_side", self.use_side, [True, False])
        super()._check_params()

    def _complexity(self) -> tuple[float, ...]:
        return (self.use_side,)

    def _task(self, train: TrainingSet, memory_limit: int) -> FitTask:
        if (needed := self._bytes(train)) > memory_limit:
            raise ValueError(
                f"A {type(self.estimator).__name__} holds all {train.rows:,} training rows in one "
                f"task, about {format_bytes(needed)}, and a worker has room for "
                f"{format_bytes(memory_limit)}. Use larger workers, or fewer targets or times."
            )
        # It shares nothing, so that a grid's points run side by side.
        name = type(self.estimator).__name__
        return FitTask(train, (self,), memory_limit, name, "as asked", id(self))

    def _bytes(self, train: TrainingSet) -> int:
        """The rows as they arrive, as they are joined, and as the regressor copies them."""
        return 3 * 8 * train.rows * (train.n_features + self.use_side * train.side.shape[1] + 3)

    def _solve(self, task: FitTask, start: Predictor | None) -> Program[list[Outcome]]:
        train, path = task.train, task.candidates
        scan = partial(all_rows, train.x_scaling(standardize=False))
        return [(yield Pass(scan, partial(self._on_rows, train, task.memory_limit)))] * len(path)

    def _on_rows(self, train: TrainingSet, memory_limit: int, *rows: np.ndarray) -> Predictor:
        targets, x, y, weight = rows
        with reserve(self._bytes(train), memory_limit):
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

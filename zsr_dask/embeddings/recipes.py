"""An estimator's parameters as plain values, for what is fitted afresh inside each fold."""

from dataclasses import dataclass
from inspect import signature
from typing import Any, ClassVar, Self

import numpy as np

from zsr_dask.data.features import Feature
from zsr_dask.data.problem import Problem
from zsr_dask.embeddings.spaces import Options

# Rows that stand for a training block. An exact form takes fewer, since its time is cubic.
_ROWS, _EXACT_ROWS = 5000, 1500


@dataclass(frozen=True, repr=False)
class Recipe:
    """`params` leaves out defaults, so a later release may add one and still resume a search."""

    params: tuple[tuple[str, Any], ...]
    kind: ClassVar[Any]

    @classmethod
    def of(cls, estimator: Any) -> Self:
        if type(estimator) is not cls.kind:
            raise ValueError(
                f"A {type(estimator).__name__} cannot be fitted inside a fold, since files hold "
                f"data, never code. Use {cls.kind.__name__} itself."
            )
        Options.of(estimator)
        defaults = signature(cls.kind).parameters
        given = (
            (name, value.item() if isinstance(value, np.generic) else value)
            for name, value in sorted(estimator.get_params().items())
        )
        return cls(tuple(pair for pair in given if pair[1] != defaults[pair[0]].default))

    def estimator(self) -> Any:
        return self.kind(**dict(self.params))

    def sampled_rows(self, wanted: int = _ROWS) -> int:
        return _EXACT_ROWS if Options.of(self.estimator()).exact else max(wanted, _ROWS)

    def __repr__(self) -> str:
        return f"{self.kind.__name__}({', '.join(f'{k}={v!r}' for k, v in self.params)})"


def own_features(problem: Problem) -> tuple[Feature, ...]:
    """The features that can differ between targets. The calendar would only tell their periods."""
    variables, features = problem.data.variables, problem._plain._inputs.features
    return tuple(f for f in features if any("target" in variables[n].dims for n in f.sources))


def varying(rows: np.ndarray, tool: str) -> np.ndarray:
    """The columns that are not constant. A fold may well have no rain, which is no mistake."""
    if not len(columns := np.flatnonzero(np.ptp(rows, axis=0))):
        raise ValueError(f"{tool} needs a feature that varies in training. List one in features.")
    return columns

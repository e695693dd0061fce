"""Limit values, and which of a problem's outputs each one is for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from zsr_dask._checks import check_choice, listing, unknown_name
from zsr_dask.data.averaging_times import PERIODS, Clock

# One threshold or several, or those by the output's name.
Thresholds = float | Sequence[float] | Mapping[str, float | Sequence[float]] | None


@dataclass(frozen=True)
class Limit:
    """A value that the output should not pass over a period."""

    threshold: float
    period: str

    def __post_init__(self) -> None:
        check_choice("period", self.period, PERIODS)
        number = isinstance(self.threshold, Real) and not isinstance(self.threshold, bool)
        if not (number and np.isfinite(self.threshold)):
            raise ValueError(f"threshold must be one finite number, not {self.threshold!r}.")
        object.__setattr__(self, "threshold", float(self.threshold))

    def check(self, time: pd.Index) -> None:
        """Refuse times that have no such period."""
        if why := Clock.of(time).lacks(self.period):
            raise ValueError(why)


def limits_of(outputs: Sequence[str], threshold: Thresholds, period: str) -> dict[str, list[Limit]]:
    """The limits of each output that has any.

    >>> limits_of(["NO2", "O3"], {"O3": 120}, "max8h")
    {'O3': [Limit(threshold=120.0, period='max8h')]}
    """
    if threshold is None:
        if period != "hour":
            raise ValueError(f"The period {period!r} is that of a threshold. Give one too.")
        return {}
    if not isinstance(threshold, Mapping):
        if len(outputs) > 1:
            raise ValueError(
                f"Say which of {listing(outputs)} a threshold is for: threshold="
                f"{{{outputs[0]!r}: 50}}, or --threshold {outputs[0]}=50."
            )
        threshold = {outputs[0]: threshold}
    for name in (name for name in threshold if name not in outputs):
        raise unknown_name("output", name, outputs)
    return {
        name: list(dict.fromkeys(Limit(one, period) for one in _listed(own)))
        for name, own in threshold.items()
    }


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]

"""The fit of `ConditionalDSIL`: an embedding for each period, and the rows that each one reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from zsr_dask._archive import archived
from zsr_dask.data.averaging_times import PERIODS, Clock, Days
from zsr_dask.data.features import Calendar
from zsr_dask.data.inputs import Inputs
from zsr_dask.embeddings.validity import valid_cdf
from zsr_dask.kernels.maps import strips
from zsr_dask.models.fits import Fit
from zsr_dask.models.kernel_fit import Basis

# Takes CDFs and their atoms, and gives a row for each CDF.
Read = Callable[[np.ndarray, np.ndarray], np.ndarray]


@archived("Layout")
@dataclass(frozen=True)
class Layout:
    """Which feature column is the clock, and which describe an hour and a day."""

    clock: Clock
    column: int
    hourly: tuple[int, ...]
    daily: tuple[int, ...]

    @classmethod
    def of(cls, inputs: Inputs) -> "Layout":
        (clock,) = (one for one in inputs.features if isinstance(one, Clock))
        names = inputs.feature_names
        hourly = tuple(n for n, name in enumerate(names) if name not in clock.names)
        # Over a day these average to 0 but for gaps, which standardising would make a feature.
        idle = [
            name for one in inputs.features if isinstance(one, Calendar) for name in one.names[:2]
        ]
        daily = tuple(n for n in hourly if names[n] not in idle)
        return cls(clock, names.index(clock.names[0]), hourly, daily)

    def rows(self, period: str, x: np.ndarray, days: Days | None) -> np.ndarray:
        """What describes each hour or day, from one site's features over (column, time)."""
        if period == "hour" or days is None:
            return x[list(self.hourly)].T
        # An 8-hour peak follows the day's weather, and the peaks of that weather.
        statistics = ["day"] if period == "day" else ["day", period]
        return np.vstack([days.values(one, x[list(self.daily)]) for one in statistics]).T


@archived("Embedded")
@dataclass(frozen=True)
class Embedded:
    """The raw weights of the `atoms`, given rows of x and then s, are basis(rows) @ coef."""

    basis: Basis
    coef: np.ndarray
    atoms: np.ndarray
    choice: dict[str, float | str]

    @cached_property
    def _running(self) -> np.ndarray:
        return self.coef.cumsum(axis=1)

    def mean(self, rows: np.ndarray) -> np.ndarray:
        line, means = self.coef @ self.atoms, np.empty(len(rows))
        for strip in strips(len(rows), len(line)):
            means[strip] = self.basis(rows[strip]) @ line
        return means

    def read(self, read: Read, rows: np.ndarray, width: int) -> np.ndarray:
        answers = np.empty((len(rows), width))
        for strip in strips(len(rows), len(self.coef)):
            answers[strip] = read(valid_cdf(self.basis(rows[strip]) @ self._running), self.atoms)
        return answers


@archived("ConditionalFit")
@dataclass(frozen=True)
class ConditionalFit(Fit):
    """`embeddings` lacks a period of which training had no complete one."""

    layout: Layout
    embeddings: dict[str, Embedded]
    converged: bool = True

    def predict(self, x: np.ndarray, side: np.ndarray, targets: np.ndarray) -> np.ndarray:
        rows = np.hstack([self.layout.rows("hour", x.T, None), side[targets]])
        return self.embeddings["hour"].mean(rows)

    def check(self, period: str) -> None:
        if period not in self.embeddings:
            raise ValueError(
                self.layout.clock.lacks(period)
                or f"Training had too few days with 75% of their hours for a {PERIODS[period]}. "
                "Look for gaps in the output and features, or fold by a time_block of whole days."
            )


@dataclass(frozen=True)
class Reader:
    """A `SiteFunction` that reads `width` values off each period's distribution.

    Only the times marked in `counted` are used.
    """

    layout: Layout
    embedded: Embedded
    period: str
    days: Days | None
    read: Read
    width: int
    counted: np.ndarray | bool = True

    def __call__(self, side: np.ndarray, features: list[np.ndarray], _: np.ndarray) -> np.ndarray:
        answers = []
        for site, description in enumerate(side):
            x = np.array([feature[site] for feature in features], float)
            # As in training, an hour that lacks one feature lacks them all.
            present = ~np.isnan(x).any(axis=0) & self.counted
            x[:, ~present] = np.nan
            if self.days is not None:
                present = ~np.isnan(self.days.values(self.period, x[[self.layout.column]])[0])
            rows = self.layout.rows(self.period, x, self.days)
            present &= ~np.isnan(rows).any(axis=1)
            rows = np.hstack([rows[present], np.tile(description, (present.sum(), 1))])
            answer = np.full((len(present), self.width), np.nan)
            answer[present] = self.embedded.read(self.read, rows, self.width)
            answers.append(answer.ravel())
        return np.array(answers)

"""The fit of `ConditionalDSIL`: an embedding for each period, and the rows that each one reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from zsr_dask._archive import archived
from zsr_dask.data.features import Calendar
from zsr_dask.data.periods import PERIODS, Periods, lacks, step_of
from zsr_dask.data.rows import TrainingSet
from zsr_dask.embeddings.distributions import exceedances, quantiles, valid_cdf
from zsr_dask.kernels.features import FeatureMap, strips, with_constant
from zsr_dask.training.predictor import Distribution, Predictor, Rows


@archived("Clock")
@dataclass(frozen=True)
class Clock:
    """The usual gap between training's times, in seconds. A plain index has none."""

    step: int | None

    @property
    def gap(self) -> pd.Timedelta | None:
        return None if self.step is None else pd.Timedelta(seconds=self.step)


@archived("Layout")
@dataclass(frozen=True)
class Layout:
    """The time step, the number of feature columns, and which describe an hour and a day."""

    clock: Clock
    column: int
    hourly: tuple[int, ...]
    daily: tuple[int, ...]

    @classmethod
    def of(cls, train: TrainingSet) -> "Layout":
        names, step = train.inputs.feature_names, step_of(pd.Index(train.time.values))
        # Over a day these average to 0 but for gaps, which standardising would make a feature.
        idle = [
            n for one in train.inputs.features if isinstance(one, Calendar) for n in one.names[:2]
        ]
        daily = tuple(n for n, name in enumerate(names) if name not in idle)
        clock = Clock(step and max(1, int(step.total_seconds())))
        return cls(clock, len(names), tuple(range(len(names))), daily)

    def rows(self, period: str, x: np.ndarray, days: Periods | None) -> np.ndarray:
        """What describes each hour or day, from one site's features over (column, time)."""
        if period == "hour" or days is None:
            return x[list(self.hourly)].T
        # An 8-hour peak follows the day's weather, and the peaks of that weather.
        statistics = [days.means] if period == "day" else [days.means, days.values]
        return np.vstack([one(x[list(self.daily)]) for one in statistics]).T


@archived("Embedded")
@dataclass(frozen=True)
class Embedded:
    """The raw weights of the `atoms`, given rows of x and then s, are basis(rows) @ coef."""

    basis: FeatureMap
    coef: np.ndarray
    atoms: np.ndarray
    choice: dict[str, float | str]

    @cached_property
    def running(self) -> np.ndarray:
        return self.coef.cumsum(axis=1)

    def mean(self, rows: np.ndarray) -> np.ndarray:
        line, means = self.coef @ self.atoms, np.empty(len(rows))
        for strip in strips(len(rows), len(line)):
            means[strip] = with_constant(self.basis(rows[strip])) @ line
        return means


@archived("ConditionalFit")
@dataclass(frozen=True)
class ConditionalFit(Predictor):
    """`embeddings` lacks a period of which training had no complete one."""

    layout: Layout
    embeddings: dict[str, Embedded]
    converged: bool = True

    def mean(self, rows: Rows) -> np.ndarray:
        return self.embeddings["hour"].mean(np.hstack([rows.x, rows.side]))

    def has_distribution(self, period: str | None) -> bool:
        if period in ("day", "max8h"):
            self.check(period)
        return (period or "hour") in self.embeddings

    def distribution(self, rows: Rows, periods: Periods) -> Distribution:
        period = periods.period or "hour"
        x = self.layout.rows(period, rows.series(rows.x.T, periods), periods)
        counted = periods.values(rows.series(np.ones((1, len(rows))), periods))[0]
        present = ~np.isnan(x).any(axis=1) & ~np.isnan(counted)
        described = np.hstack([x[present], np.tile(rows.sites.side, (present.sum(), 1))])
        return _Embedding(self.embeddings[period], described, present)

    def check(self, period: str) -> None:
        if period not in self.embeddings:
            raise ValueError(
                lacks(period, self.layout.clock.gap)
                or f"Training had too few days with 75% of their hours for a {PERIODS[period]}. "
                "Look for gaps in the output and features, or fold by a time_block of whole days."
            )


class _Embedding(Distribution):
    def __init__(self, embedded: Embedded, rows: np.ndarray, present: np.ndarray) -> None:
        self._embedded, self._rows, self._present = embedded, rows, present
        self.mean = np.full(len(present), np.nan)
        self.mean[present] = embedded.mean(rows)

    def quantile(self, q: np.ndarray) -> np.ndarray:
        return self._read(quantiles, q)

    def exceedance(self, thresholds: np.ndarray) -> np.ndarray:
        return self._read(exceedances, thresholds)

    def _read(self, read: Callable[..., np.ndarray], wanted: np.ndarray) -> np.ndarray:
        embedded, at = self._embedded, np.flatnonzero(self._present)
        found = np.full((len(self._present), len(wanted)), np.nan)
        for strip in strips(len(at), len(embedded.coef)):
            raw = with_constant(embedded.basis(self._rows[strip])) @ embedded.running
            found[at[strip]] = read(valid_cdf(raw), embedded.atoms, wanted)
        return found

"""What `ConditionalDSIL` learns: an embedding for each period, and the rows that each one reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from zsr_dask._archive import archived
from zsr_dask._checks import listing
from zsr_dask.data.features import Calendar
from zsr_dask.data.periods import MIN_COVERAGE, PERIODS, Periods, lacks, step_of
from zsr_dask.data.rows import TrainingSet
from zsr_dask.embeddings.distributions import ConditionalWeights
from zsr_dask.training.predictor import Distribution, Predictor, Rows

SERVED = ("hour", "day", "max8h")
# Stands for each time of the data, where the embedding of "hour" does not.
EACH_TIME = "time"
_HOUR = pd.Timedelta("1h")


@archived("Clock")
@dataclass(frozen=True)
class TimeStep:
    """The usual gap between training's times, in seconds. A plain index has none."""

    step: int | None

    @property
    def gap(self) -> pd.Timedelta | None:
        return None if self.step is None else pd.Timedelta(seconds=self.step)

    @property
    def is_under_an_hour(self) -> bool:
        return self.gap is not None and self.gap < _HOUR


@archived("Layout")
@dataclass(frozen=True)
class Layout:
    """The time step, the number of feature columns, and which describe an hour and a day."""

    clock: TimeStep
    column: int
    hourly: tuple[int, ...]
    daily: tuple[int, ...]

    @classmethod
    def of(cls, train: TrainingSet) -> "Layout":
        names, step = train.inputs.feature_names, step_of(pd.Index(train.time.values))
        calendars = [one for one in train.inputs.features if isinstance(one, Calendar)]
        # Over a day these average to 0 but for gaps, which standardising would make a feature.
        hour_of_day = [name for one in calendars for name in one.names[:2]]
        daily = tuple(n for n, name in enumerate(names) if name not in hour_of_day)
        clock = TimeStep(step and max(1, int(step.total_seconds())))
        return cls(clock, len(names), tuple(range(len(names))), daily)

    def describe(self, x: np.ndarray, periods: Periods) -> np.ndarray:
        """A row of features for each period, from one site's features over (column, time)."""
        if periods.period in (None, "hour"):
            return periods.means(x[list(self.hourly)]).T
        # An 8-hour peak follows the day's weather, and the peaks of that weather.
        statistics = [periods.means] if periods.period == "day" else [periods.means, periods.values]
        return np.vstack([one(x[list(self.daily)]) for one in statistics]).T


@archived("ConditionalFit")
@dataclass(frozen=True)
class ConditionalFit(Predictor):
    """The embeddings by period. One is absent if it was not `asked` for, or had too few rows."""

    layout: Layout
    embeddings: dict[str, ConditionalWeights]
    converged: bool = True
    floor: float | None = None
    asked: tuple[str, ...] = SERVED

    def mean(self, rows: Rows) -> np.ndarray:
        weights = self.embeddings.get(EACH_TIME) or self.embeddings["hour"]
        return _mean(weights, np.hstack([rows.x, rows.side]), self.floor)

    def has_distribution(self, period: str | None) -> bool:
        if period in SERVED:
            self._embedding(period)
        return period is None or period in SERVED

    def distribution(self, rows: Rows, periods: Periods) -> Distribution:
        weights, trained = self._embedding(periods.period), self.layout.clock.gap
        daily = periods.period in ("day", "max8h")
        if daily and trained and periods.step and periods.step * MIN_COVERAGE > trained:
            raise ValueError(
                f"The data has a time every {periods.step / _HOUR:g} hours, and training had one "
                f"every {trained / _HOUR:g}, so no day is complete. Interpolate the features."
            )
        x = self.layout.describe(rows.series(rows.x.T, periods), periods)
        counted = periods.values(rows.series(np.ones((1, len(rows))), periods))[0]
        present = ~np.isnan(x).any(axis=1) & ~np.isnan(counted)
        described = np.hstack([x[present], np.tile(rows.sites.side, (present.sum(), 1))])
        return _Weighted(weights, described, present, self.floor)

    def _embedding(self, period: str | None) -> ConditionalWeights:
        """The embedding of a period, or with None of each time. Says why if there is none."""
        if (wanted := period or "hour") not in self.asked:
            raise ValueError(
                f"The model was fitted for the period {listing(self.asked)} alone. Fit it with "
                f"{wanted!r} among its periods=, or leave periods out."
            )
        key = EACH_TIME if period is None and EACH_TIME in self.embeddings else wanted
        if key not in self.embeddings:
            raise ValueError(
                lacks(wanted, self.layout.clock.gap)
                or f"Training had too few {'hour' if wanted == 'hour' else 'day'}s with 75% of "
                f"their times for a {PERIODS[wanted]}. Look for gaps in the output and features, "
                "or fold by a time_block of whole days."
            )
        return self.embeddings[key]


def _mean(weights: ConditionalWeights, rows: np.ndarray, floor: float | None) -> np.ndarray:
    # Raw weights may be negative, and so may their mean of outputs that never are.
    means = weights.expect(rows, weights.atoms)
    return means if floor is None else np.maximum(means, floor)


@dataclass
class _Weighted(Distribution):
    """The distribution in each period. `rows` describes those that are marked `present`."""

    weights: ConditionalWeights
    rows: np.ndarray
    present: np.ndarray
    floor: float | None

    @cached_property
    def mean(self) -> np.ndarray:  # type: ignore[override]
        means = np.full(len(self.present), np.nan)
        means[self.present] = _mean(self.weights, self.rows, self.floor)
        return means

    def quantile(self, q: np.ndarray) -> np.ndarray:
        return self._read(self.weights.quantile, q)

    def exceedance(self, thresholds: np.ndarray) -> np.ndarray:
        return self._read(self.weights.exceedance, thresholds)

    def _read(self, method: Callable[..., np.ndarray], wanted: np.ndarray) -> np.ndarray:
        found = np.full((len(self.present), len(wanted)), np.nan)
        found[self.present] = method(self.rows, wanted)
        return found

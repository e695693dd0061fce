"""The two passes that train `ConditionalDSIL`: a pilot sample to tune on, and then the sums."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from zsr_dask.data.loading import TimeAxis
from zsr_dask.data.periods import Periods, lacks
from zsr_dask.data.rows import TrainingSet
from zsr_dask.embeddings.distributions import Sums
from zsr_dask.kernels.features import FeatureMap, Landmarks, Nystroem, thinning
from zsr_dask.models.conditional_fit import ConditionalFit, Embedded, Layout
from zsr_dask.models.conditional_tuning import Settings, Tuned, tune
from zsr_dask.solvers.blocks import Arrays, Pass, Program, RowBlock, add, by_target, join

_PILOT_ROWS = 12_000
# Fewer days than this say nothing of a distribution.
_LEAST_DAYS = 10


@dataclass(frozen=True)
class _Rows:
    """Makes each period's rows from the training hours, so no day holds an hour of another fold."""

    layout: Layout
    timezone: str | None
    side: np.ndarray
    time: TimeAxis

    @property
    def periods(self) -> list[str]:
        return [p for p in ("hour", "day", "max8h") if not lacks(p, self.layout.clock.gap)]

    def of(self, blocks: Sequence[RowBlock]) -> Iterator[dict[str, np.ndarray]]:
        """For each target and period, complete rows with the columns target, clock, x and y."""
        for own in by_target(blocks):
            x = np.vstack([block.features() for block in own]).T
            y = np.concatenate([block.y for block in own])
            time = self.time.values[np.concatenate([block.times for block in own])]
            clock = (time.astype("M8[s]") if time.dtype.kind == "M" else time).astype(float)
            order = np.argsort(clock)
            x, y, clock = x[:, order], y[order], clock[order]
            parts = {"hour": (clock, self.layout.rows("hour", x, None), y)}
            if daily := self.periods[1:]:
                for period in daily:
                    days = Periods(
                        period, pd.Index(time[order]), self.timezone, step=self.layout.clock.gap
                    )
                    described = self.layout.rows(period, x, days)
                    parts[period] = (
                        days.begin.astype(float),
                        described,
                        days.values(y[None])[0],
                    )
            rows = {
                period: np.column_stack([np.full(len(part[0]), own[0].targets[0]), *part])
                for period, part in parts.items()
            }
            yield {period: one[~np.isnan(one).any(axis=1)] for period, one in rows.items()}


def train_embeddings(settings: Settings, train: TrainingSet) -> Program[ConditionalFit]:
    rows = _Rows(Layout.of(train), train.inputs.local_zone, train.side, train.time)
    per_day = max(1, 24 * 3600 / (rows.layout.clock.step or np.inf))
    shares = {p: _PILOT_ROWS * (1 if p == "hour" else per_day) / train.rows for p in rows.periods}
    tuned = yield Pass(partial(_pilot, rows, shares), partial(_tune, settings, train, rows.periods))
    embeddings = yield Pass(partial(_sums, rows, tuned), partial(_solve, tuned), combine=add)
    return ConditionalFit(rows.layout, embeddings)


def _pilot(rows: _Rows, shares: dict[str, float], blocks: Sequence[RowBlock]) -> Arrays:
    """For each period in turn: some rows, each target's extreme outputs, and its count of rows."""

    def sample(own: np.ndarray, share: float) -> Arrays:
        # Each target starts elsewhere, or all would give the same hours.
        chosen = thinning(np.arange(len(own)) + 1009 * own[:, 0], share)
        extremes = [own[:, -1].min(), own[:, -1].max()] if len(own) else []
        return own[chosen], np.array(extremes), np.array([len(own)])

    return join(
        tuple(part for period, own in target.items() for part in sample(own, shares[period]))
        for target in rows.of(blocks)
    )


def _tune(
    settings: Settings, train: TrainingSet, periods: list[str], *parts: np.ndarray
) -> dict[str, Tuned]:
    return {
        period: tune(settings, train, pilot, extremes, len(pilot) / counts.sum())
        for period, pilot, extremes, counts in zip(
            periods, parts[::3], parts[1::3], parts[2::3], strict=True
        )
        if period == "hour" or len(pilot) >= _LEAST_DAYS
    }


def _sums(rows: _Rows, tuned: dict[str, Tuned], blocks: Sequence[RowBlock]) -> Arrays:
    """The batch's total for each period, so that memory does not grow with the targets."""
    targets, totals = list(rows.of(blocks)), np.empty(len(tuned), object)
    for number, (period, one) in enumerate(tuned.items()):
        own = np.vstack([target.pop(period) for target in targets])
        x = np.hstack([own[:, 2:-1], rows.side[own[:, 0].astype(int)]])
        totals[number] = Sums.of(one.basis, x, own[:, -1], np.zeros(len(own)), 1)
    return (totals,)


def _solve(tuned: dict[str, Tuned], totals: np.ndarray) -> dict[str, Embedded]:
    embeddings = {}
    for (period, one), sums in zip(tuned.items(), totals, strict=True):
        basis, features = one.basis, one.basis.features
        assert isinstance(features, Nystroem)
        coef = sums.solve(basis, one.choice["regularization"]).coef
        # Coefficients on the kernel itself spare every prediction the whitening.
        coef = np.vstack([coef[:1], features.whitening @ coef[1:]])
        stored = FeatureMap(
            basis.center,
            basis.scale,
            features.kernel,
            Landmarks(features.kernel, features.landmarks),
        )
        embeddings[period] = Embedded(stored, coef, basis.atoms, one.choice)
    return embeddings

"""Averaging readings onto a longer step, with a minimum coverage and winds as vectors."""

from dataclasses import dataclass

import numpy as np

from zsr_dask.data.compass import to_bearing, to_vectors
from zsr_dask.io.ingest.axis import period_starts
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.store.schema import DAY, usual_step
from zsr_dask.io.store.transaction import Readings


@dataclass(frozen=True)
class Averaging:
    step: int
    min_coverage: float
    zone: str
    wind: tuple[str, ...]  # speed and direction, or neither
    # The sampling interval of a series too short to show its own.
    default_interval: int

    def apply(
        self,
        readings: Readings,
        sources: dict[str, list[tuple[str, np.ndarray]]],
        directions: frozenset[str],
        tally: Tally,
    ) -> Readings:
        """`sources` has each variable's stamps by file, since files may differ in their step."""
        averaged = {}
        for name, (stamps, values) in readings.items():
            weights = self._intervals(stamps, sources[name])
            if name in directions:
                starts, mean, short = self._mean(stamps, to_vectors(values), weights)
                mean = to_bearing(mean)
            else:
                starts, mean, short = self._mean(stamps, values, weights)
            averaged[name] = starts, mean
            tally.readings_dropped["too little coverage"] += short
        if self.wind and all(name in readings for name in self.wind):
            speed, direction = self.wind
            stamps, speeds = readings[speed]
            _, here, there = np.intersect1d(stamps, readings[direction][0], return_indices=True)
            angles = np.full(len(stamps), np.nan)
            angles[here] = readings[direction][1][there]
            # A calm has no direction, and still counts.
            vectors = np.where(speeds == 0, 0, speeds * to_vectors(angles))
            starts, mean, _ = self._mean(stamps, vectors, self._intervals(stamps, sources[speed]))
            averaged |= {speed: (starts, np.abs(mean)), direction: (starts, to_bearing(mean))}
        return averaged

    def _intervals(self, stamps: np.ndarray, sources: list[tuple[str, np.ndarray]]) -> np.ndarray:
        """The seconds that each reading stands for."""
        by_file: dict[str, list[np.ndarray]] = {}
        for origin, part in sources:
            by_file.setdefault(origin, []).append(part)
        intervals = np.empty(len(stamps))
        for parts in by_file.values():
            own = np.concatenate(parts)
            interval = usual_step(own) if len(own) > 2 else None
            intervals[np.isin(stamps, own)] = min(interval or self.default_interval, self.step)
        return intervals

    def _mean(
        self, stamps: np.ndarray, values: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """The periods, their means, and the number of readings in periods too thinly covered."""
        valid = ~np.isnan(values)
        if not valid.any():
            return stamps[valid], values[valid], 0
        periods = period_starts(stamps[valid], self.step, self.zone)
        starts, first, counts = np.unique(periods, return_index=True, return_counts=True)
        lengths = np.full(len(starts), self.step)
        if self.step == DAY:
            lengths = period_starts(starts + DAY * 3 // 2, DAY, self.zone) - starts
        means = np.add.reduceat(values[valid], first) / counts
        thin = np.add.reduceat(weights[valid], first) < self.min_coverage * lengths - 1e-6
        return starts, np.where(thin, np.nan, means), int(counts[thin].sum())

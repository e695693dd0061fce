"""Stamps on a local clock to UTC, across both clock changes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from zsr_dask.io.ingest.options import DAY, HOUR
from zsr_dask.io.ingest.sheet import Sheet
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.store.schema import NEVER, skipped_hour, to_utc, usual_step


@dataclass
class Records:
    """The readings of one station from part of a file: `values` has a row for each name."""

    target: str | None  # None for what all stations share
    names: tuple[str, ...]
    stamps: np.ndarray
    utc: np.ndarray
    lines: np.ndarray
    values: np.ndarray

    @staticmethod
    def join(parts: list["Records"]) -> "Records":
        if len(parts) == 1:
            return parts[0]
        arrays = zip(*((p.stamps, p.utc, p.lines, p.values) for p in parts), strict=True)
        return Records(parts[0].target, parts[0].names, *(np.concatenate(a, -1) for a in arrays))

    def take(self, which: np.ndarray) -> "Records":
        parts = self.stamps[which], self.utc[which], self.lines[which], self.values[:, which]
        return Records(self.target, self.names, *parts)


def _both_ways(wall: np.ndarray, zone: str, skipped: str) -> np.ndarray:
    """The earlier and the later UTC time of each stamp. They differ in a repeated hour."""
    summer = np.arange(2 * len(wall)) < len(wall)
    first, second = to_utc(np.tile(wall, 2), zone, summer, skipped).reshape(2, -1)
    return np.stack([np.minimum(first, second), np.maximum(first, second)])


class Localiser:
    """Converts one table's records. Those of a repeated hour wait until both have been seen."""

    def __init__(self, sheet: Sheet, zone: str, hour_ending: bool, tally: Tally) -> None:
        self._sheet, self._zone, self._ending, self._tally = sheet, zone, hour_ending, tally
        self._periods: dict[object, int] = {}
        self._waiting: dict[object, list[tuple[Records, np.ndarray]]] = {}
        self._forward = self._backward = 0
        self._last: tuple[int, np.ndarray, np.ndarray] | None = None

    def convert_all(self, batches: Iterator[list[Records]]) -> Iterator[list[Records]]:
        for batch in batches:
            yield [records for records in map(self._convert, batch) if len(records.stamps)]
        yield list(self._repeated_hours())

    def _convert(self, records: Records) -> Records:
        key, period = (records.target, records.names), 0
        if self._ending:
            found = usual_step(records.stamps) or HOUR
            period = self._periods[key] = min(found, self._periods.get(key, HOUR))
        if self._zone == "UTC" or records.utc.all():
            return replace(records, stamps=records.stamps - period)
        early, late, alone = np.where(
            records.utc, records.stamps - period, self._options(records, period)
        )
        lost = (early == NEVER) & ~np.isnan(records.values).all(0)
        if lost.any():
            place = self._sheet.at(records.lines[lost.argmax()])
            raise skipped_hour(place, records.stamps[lost.argmax()], self._zone)
        if (twice := early != late).any():
            waiting = records.take(twice), np.stack([early, late, alone])[:, twice]
            self._waiting.setdefault(key, []).append(waiting)
            self._forward += int((np.diff(records.stamps) > 0).sum())
            self._backward += int((np.diff(records.stamps) < 0).sum())
        records, keep = replace(records, stamps=early), ~twice & (early != NEVER)
        return records if keep.all() else records.take(keep)

    def _options(self, records: Records, period: int) -> np.ndarray:
        """The earlier and the later meaning of each stamp, and its meaning if it comes alone."""
        wall = records.stamps
        if self._last and self._last[0] == period and np.array_equal(self._last[1], wall):
            return self._last[2]  # The stations of a file usually share their stamps.
        # A date stands for its day, even where the clocks skip midnight.
        skipped = "NaT" if (wall % DAY).any() else "shift_forward"
        early, late = _both_ways(wall - period, self._zone, skipped)
        alone = early
        if period:
            # Some agencies number the hour by its start plus one, others read the clock at its end.
            ends = _both_ways(wall, self._zone, "NaT")
            repeated = ends[0] != ends[1]
            use = repeated | ((early == NEVER) & (ends[0] != NEVER))
            early, late = np.where(use, ends - period, [early, late])
            alone = np.where(repeated, early, late)
        self._last = period, wall, np.stack([early, late, alone])
        return self._last[2]

    def _repeated_hours(self) -> Iterator[Records]:
        """The records of repeated hours, told apart by their order in the file."""
        for parts in self._waiting.values():
            for records, options in parts:
                yield replace(records, stamps=self._choose(parts, records, options))

    def _choose(
        self, parts: list[tuple[Records, np.ndarray]], records: Records, options: np.ndarray
    ) -> np.ndarray:
        walls = np.concatenate([part.stamps for part, _ in parts])
        lines = np.concatenate([part.lines for part, _ in parts])
        values = np.concatenate([part.values for part, _ in parts], axis=1)
        newest_first = self._backward > self._forward
        unordered = 3 * min(self._forward, self._backward) > max(self._forward, self._backward)
        chosen = options[2].copy()
        for position, (wall, line) in enumerate(zip(records.stamps, records.lines, strict=True)):
            same = np.flatnonzero(walls == wall)
            place = f"{self._sheet.at(line)}: {wall.astype('M8[s]')} came twice in {self._zone}"
            if len(same) == 1:
                near = walls[abs(walls - wall) <= HOUR]
                if len(np.unique(near)) == len(near):
                    message = f"{place}, and is given once. It was taken for the first."
                    self._tally.warn(
                        "repeated hour",
                        message if not self._ending else f"{place}, and is given once.",
                    )
                continue
            first = values[:, same[0]]
            like = [np.array_equal(values[:, at], first, equal_nan=True) for at in same]
            if unordered and not all(like):
                raise ValueError(
                    f"{place}, and the rows are not in order of time, so the two cannot be told "
                    "apart. Sort the rows by time, or add offsets to the stamps."
                )
            rank = int(np.argmax(lines[same] == line))
            second = rank > 0 if all(like) else not like[rank]
            chosen[position] = options[int(second != newest_first), position]
        return chosen

"""How far back `hour_ending` moves a series that has too few stamps to show its own step."""

from collections.abc import Sequence

import numpy as np

from zsr_dask.io.ingest.sheet import Spellings
from zsr_dask.io.ingest.zones import Period, SeriesKey
from zsr_dask.io.store.reading import SHARED, Snapshot
from zsr_dask.io.store.schema import HOUR, stretch, usual_step

# How many of a series' last stored readings show its step.
_LAST = 24


def shorter_periods(
    files: Sequence[Sequence[tuple[SeriesKey, Period]]], base: Snapshot | None
) -> list[dict[SeriesKey, int]]:
    """For each file, the series that were moved back too far, and their true step.

    That is the series' step in the other files, else in the store, else its variable's at the
    other stations if they agree.
    """
    stations = Spellings(base.targets if base else ())
    variables = Spellings(base.series if base else ())

    def spelt(key: SeriesKey) -> list[tuple[str | None, str]]:
        return [(key[0] and stations.of(key[0]), variables.of(name)) for name in key[1]]

    shown: dict[tuple[str | None, str], int] = {}
    by_variable: dict[str, set[int]] = {}
    for key, period in (item for file in files for item in file):
        for station, name in spelt(key) if period.is_plain else ():
            shown[station, name] = min(period.seconds, shown.get((station, name), HOUR))
            by_variable.setdefault(name, set()).add(period.seconds)
    finer = base is not None and bool((np.diff(base.time) < HOUR).any())
    rows = {name: row for row, name in enumerate(base.targets)} if base and finer else {}

    def step_of(key: SeriesKey) -> int:
        series = spelt(key)
        if steps := [shown[one] for one in series if one in shown]:
            return min(steps)
        for station, name in series:
            row = SHARED if station is None else rows.get(station)
            if base and finer and row is not None and (step := _stored_step(base, name, row)):
                return step
        others = {step for _, name in series for step in by_variable.get(name, ())}
        return others.pop() if len(others) == 1 else HOUR

    return [
        {
            key: step
            for key, period in file
            if not period.is_plain and (step := step_of(key)) < period.seconds
        }
        for file in files
    ]


def _stored_step(base: Snapshot, name: str, row: int) -> int | None:
    if not base.readings_in(name, row):
        return None
    last = np.flatnonzero(base.counts[name][row])[-2:].tolist()
    stamps = np.concatenate([stretch(base, name, row, number)[0] for number in last])
    return usual_step(np.sort(stamps)[-_LAST:])

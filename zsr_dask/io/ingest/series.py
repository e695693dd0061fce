"""The second pass: one station's staged records become one series for each variable.

Codes become gaps, duplicates are settled, and the readings are averaged if a step is asked for.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from zsr_dask.data.compass import IS_DIRECTION, to_bearing, to_vectors
from zsr_dask.io.ingest.numbers import doubtful_code
from zsr_dask.io.ingest.options import Duplicates
from zsr_dask.io.ingest.staging import Piece, fetch
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.ingest.zones import Records, is_flagged, period_starts
from zsr_dask.io.store.schema import DAY, agree, between_hours, hours_either_side, spell, usual_step
from zsr_dask.io.store.transaction import ConflictError, NewSeries, Readings, Writer, Written

# For each variable of one station, its sorted distinct stamps and its values at them.
_Values = dict[str, tuple[np.ndarray, np.ndarray]]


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
        readings: _Values,
        sources: dict[str, list[tuple[str, np.ndarray]]],
        directions: frozenset[str],
        tally: Tally,
    ) -> _Values:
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


@dataclass(frozen=True)
class Treatment:
    """What is done to the values of one variable, as decided from all the files."""

    # The degrees in one of its units, if it is a direction.
    degrees: float | None = None
    gaps: tuple[float, ...] = ()  # codes for a gap
    doubtful: tuple[float, ...] = ()  # values that the user must rule on
    # To how many seconds past the hour it is interpolated, from whole hours of UTC.
    moved: int = 0


@dataclass(frozen=True)
class Rules:
    """How records become readings."""

    variables: dict[str, Treatment]
    duplicates: Duplicates
    averaging: Averaging | None
    whole_span: bool  # whether every gap within a file withdraws the stored reading

    @property
    def directions(self) -> frozenset[str]:
        return frozenset(name for name, one in self.variables.items() if one.degrees)


def write_stations(
    writer: Writer, stations: list[tuple[int, list[Piece]]], rules: Rules
) -> tuple[Written, Tally]:
    """Write each station to its row of the store, holding one station in memory at a time."""
    tally = Tally()
    try:
        rows = ((row, _readings(pieces, rules, tally)) for row, pieces in stations)
        return writer.write(rows), tally
    except ConflictError as error:
        pieces = [piece for piece in dict(stations)[error.row] if error.variable in piece.names]
        raise ValueError(f"{place_of(pieces, error.stamp)}: {error}") from None


def place_of(pieces: list[Piece], stamp: int) -> str:
    """The file and line of a record at this stamp, or failing that the file."""
    for piece in pieces:
        (records,) = fetch([piece])
        if (found := records.stamps == stamp).any():
            return f"{piece.origin} {records.lines[found.argmax()]}"
    return pieces[0].origin.rpartition(",")[0]


def _readings(pieces: list[Piece], rules: Rules, tally: Tally) -> Readings:
    fetched = fetch(pieces)
    holders: dict[str, list[tuple[int, int]]] = {}
    for number, piece in enumerate(pieces):
        for position, name in enumerate(piece.names):
            if name in rules.variables:
                holders.setdefault(name, []).append((number, position))
    readings, sources, withdrawn = {}, {}, {}
    sorts: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray | slice, bool]] = {}
    for name, parts in holders.items():
        numbers = tuple(number for number, _ in parts)
        if numbers not in sorts:  # Variables from the same rows are sorted once.
            stamps = np.concatenate([fetched[number].stamps for number in numbers])
            in_order = (np.diff(stamps) >= 0).all()
            order: np.ndarray | slice = (
                slice(None) if in_order else np.argsort(stamps, kind="stable")
            )
            sorts[numbers] = stamps[order], order, bool(np.diff(stamps[order]).all())
        stamps, order, distinct = sorts[numbers]
        columns = [fetched[number].values[at] for number, at in parts]
        values = (np.concatenate(columns) if len(columns) > 1 else columns[0])[order]
        treatment = rules.variables[name]
        if rules.whole_span:
            spans = _spans(name, pieces, fetched)
        else:
            spans = stamps[is_flagged(values)][:, None].repeat(2, axis=1)
        if treatment.doubtful and (doubtful := np.isin(values, treatment.doubtful)).any():
            place = place_of([pieces[number] for number in numbers], stamps[doubtful][0])
            raise doubtful_code(place, name, values[doubtful][0])
        values = _cleaned(values, treatment, tally)
        if not distinct:
            lines = np.concatenate([fetched[number].lines for number in numbers])[order]
            owners = np.repeat(numbers, [len(fetched[n].stamps) for n in numbers])[order]
            rows = _Rows(name, pieces, stamps, values, lines, owners)
            stamps, values = rows.collapse(rules, tally)
        if treatment.moved:
            at, step = hours_either_side(stamps)
            sides, attrs = (values[at], values[at + 1]), {IS_DIRECTION: bool(treatment.degrees)}
            values = between_hours(*sides, treatment.moved / step, name, attrs)
            stamps = stamps[at] + treatment.moved
            # A flagged hour spoils the values on both sides of it. A file's span ends within it.
            spans = spans + ([0, 0] if rules.whole_span else [-step, step])
        readings[name], withdrawn[name] = (stamps, values), spans
        sources[name] = [(pieces[number].origin, fetched[number].stamps) for number in numbers]
    if averaging := rules.averaging:
        readings = averaging.apply(readings, sources, rules.directions, tally)
        withdrawn = {
            name: period_starts(spans.ravel(), averaging.step, averaging.zone).reshape(-1, 2)
            for name, spans in withdrawn.items()
        }
    return {name: NewSeries(*readings[name], withdrawn[name]) for name in readings}


def _spans(name: str, pieces: list[Piece], fetched: list[Records]) -> np.ndarray:
    """A station's first and last stamp in each table that has a variable for it."""
    ends: dict[tuple[str, str], list[int]] = {}
    for piece, records in zip(pieces, fetched, strict=True):
        if name in piece.names:
            table = ends.setdefault((piece.path, piece.origin), [])
            table += records.stamps.min(), records.stamps.max()
    return np.array([(min(stamps), max(stamps)) for stamps in ends.values()], np.int64)


def _cleaned(values: np.ndarray, treatment: Treatment, tally: Tally) -> np.ndarray:
    """The values with gaps for their codes, and a direction's in degrees."""
    for code in treatment.gaps:
        coded = values == code
        tally.readings_dropped[f"coded {code:.8g}"] += int(coded.sum())
        values = np.where(coded, np.nan, values)
    if treatment.degrees:
        values = values * treatment.degrees
        beyond = np.abs(values) > 360 + 1e-4
        tally.readings_dropped["no direction"] += int(beyond.sum())
        values = np.where(beyond, np.nan, values.clip(-360, 360))
    return values


@dataclass
class _Rows:
    """One variable at one station, in order of time, with some stamps repeated."""

    name: str
    pieces: list[Piece]
    stamps: np.ndarray
    values: np.ndarray
    lines: np.ndarray
    owners: np.ndarray

    def collapse(self, rules: Rules, tally: Tally) -> tuple[np.ndarray, np.ndarray]:
        kept = np.flatnonzero(~np.isnan(self.values))
        stamps, values = self.stamps[kept], self.values[kept]
        if not len(kept):
            return stamps, values
        fresh = np.diff(stamps, prepend=stamps[0] - 1) > 0
        starts, group = np.flatnonzero(fresh), np.cumsum(fresh) - 1
        differs = ~agree(values[starts][group], values)
        rule = rules.duplicates
        if differs.any() and rule == "error":
            raise self._conflict(kept[starts[group[differs]]], kept[differs])
        if rule == "mean":
            tally.readings_dropped["merged into a mean"] += int((~fresh).sum())
        else:
            tally.readings_dropped["exact duplicate"] += int((~fresh & ~differs).sum())
            tally.readings_dropped["conflicting duplicate"] += int(differs.sum())
        chosen = values[np.append(starts[1:], len(values)) - 1 if rule == "last" else starts]
        if rule == "mean" and differs.any():
            counts = self._counts(group, kept)
            circular = self.name in rules.directions
            terms = counts * (to_vectors(values) if circular else values)
            means = np.add.reduceat(terms, starts) / np.add.reduceat(counts, starts)
            means = to_bearing(means) if circular else means
            chosen = np.where(np.bincount(group, differs) > 0, means, chosen)
        return stamps[starts], chosen

    def _counts(self, group: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """1 for each row that counts in a mean, and 0 for its copy in an overlapping file."""
        files = pd.factorize(np.array([f"{p.path} {p.origin}" for p in self.pieces], object))[0]
        rows = pd.DataFrame({"stamp": group, "value": self.values[kept]})
        # The third 0 in one file is the same reading as the third 0 in another.
        rows["nth"] = rows.groupby(["stamp", "value", files[self.owners[kept]]]).cumcount()
        return (~rows.duplicated()).to_numpy(float)

    def _conflict(self, firsts: np.ndarray, seconds: np.ndarray) -> ValueError:
        def shown(at: int) -> str:
            return (
                f"{self.values[at]:.15g} ({self.pieces[self.owners[at]].origin} {self.lines[at]})"
            )

        target = self.pieces[0].target
        examples = "".join(
            f"\n  {spell(self.stamps[first])}: {shown(first)} and {shown(second)}"
            for first, second in zip(firsts[:3], seconds, strict=False)
        )
        if self.pieces[self.owners[seconds[0]]].names.count(self.name) > 1:
            return ValueError(f"Several columns are named {self.name!r}. Rename them.{examples}")
        return ValueError(
            f"{self.name!r}{f' at {target!r}' if target else ''} has conflicting duplicates, "
            f"{len(seconds):,} in all:{examples}\nPick a rule with duplicates='first', 'last' or "
            "'mean'. If another column tells these rows apart, add it to target= or time=."
        )

"""A store's times, targets and variables, and the rules by which an append extends them.

Times are whole seconds since 1970, here called stamps, or positions on a plain index.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._checks import listing
from zsr_dask.data.compass import IS_DIRECTION, is_direction, to_bearing, to_vectors
from zsr_dask.data.periods import time_step
from zsr_dask.data.plausible import NOT_CODES
from zsr_dask.data.units import check_units, normal_form
from zsr_dask.io.store.reading import SHARED, Series, Snapshot

OnConflict = Literal["error", "keep", "replace", "replace-span"]
REPLACING = "replace", "replace-span"

MAX_STEPS = 2**22
MAX_VARIABLES = 2000

HOUR, DAY = 3600, 86400
NEVER = np.iinfo(np.int64).min  # NaT
_SHORTEST_DAY = DAY - HOUR

# A store with no `timezone` may have this attribute: "UTC" if its files said what their stamps
# mean, and "unknown" if they did not, so that the stamps are stored as written.
CLOCK, UNKNOWN = "clock", "unknown"
# The attribute of a variable that was interpolated from whole hours of UTC to the stations' hours.
INTERPOLATED = "interpolated_in_time"


@dataclass(frozen=True)
class Stamps:
    """Stamps as runs of equal steps: a regular axis of any length is four numbers.

    >>> Stamps.pack(np.array([5, 7, 9, 20])).unpack().tolist()
    [5, 7, 9, 20]
    """

    steps: np.ndarray
    repeats: np.ndarray

    @classmethod
    def pack(cls, stamps: np.ndarray) -> "Stamps":
        steps = np.diff(stamps, prepend=0)
        starts = np.flatnonzero(np.diff(steps, prepend=steps[:1] - 1))
        return cls(steps[starts], np.diff(starts, append=len(steps)))

    def unpack(self) -> np.ndarray:
        return np.repeat(self.steps, self.repeats).cumsum()


def merge_stamps(*parts: np.ndarray) -> np.ndarray:
    """Their sorted union. A stable sort merges sorted runs in linear time."""
    both = np.sort(np.concatenate(parts), kind="stable")
    first = np.ones(len(both), bool)
    first[1:] = both[1:] != both[:-1]
    return both[first]


def to_utc(
    wall: np.ndarray, zone: str, summer: np.ndarray | bool = True, skipped: str = "NaT"
) -> np.ndarray:
    """Stamps on a zone's clock, in UTC.

    `summer` picks the first of the two meanings of autumn's repeated hour. A stamp in the hour that
    spring skips gives `NEVER`, or with `skipped="shift_forward"` the next time that exists.
    """
    index = pd.DatetimeIndex(wall.astype("M8[s]"))
    local = index.tz_localize(zone, ambiguous=np.full(len(wall), summer), nonexistent=skipped)
    return local.tz_convert(None).to_numpy("M8[s]").astype(np.int64)


def to_wall(utc: np.ndarray, zone: str) -> np.ndarray:
    """Stamps in UTC, as a zone's clock shows them."""
    local = pd.DatetimeIndex(utc.astype("M8[s]"), tz="UTC").tz_convert(zone)
    return local.tz_localize(None).to_numpy("M8[s]").astype(np.int64)


def usual_step(stamps: np.ndarray) -> int | None:
    """The commonest interval between different stamps, in seconds. None if there are not two."""
    times = pd.DatetimeIndex(stamps.astype("M8[s]")).unique()
    return int(time_step(times).total_seconds()) if len(times) > 1 else None


def spell(stamp: int, dated: bool = True) -> str:
    """A stamp for a message: seconds since 1970, or a position on a plain index."""
    if not dated:
        return f"time {stamp}"
    return f"{np.datetime64(int(stamp), 's')} UTC".replace("T", " ", 1).replace(":00 UTC", " UTC")


def agree(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Equality up to the rounding of the less precise type, or of a spreadsheet's 15 digits."""
    precision = max(np.finfo(first.dtype).eps, np.finfo(second.dtype).eps, 1e-14)
    return np.abs(first - second) <= precision * np.abs(first)


def skipped_hour(place: str, stamp: int, zone: str) -> ValueError:
    """The error for a reading at a local time that never was."""
    return ValueError(
        f"{place}: there was no {np.datetime64(int(stamp), 's')} in {zone}, because the clocks "
        "went forward. If the stamps mark the end of each hour, as hours 1 to 24 do, ingest the "
        "files with hour_ending=True. If they keep standard time all year, name that zone with "
        "clock=, such as 'UTC', or 'Etc/GMT-1' for one hour ahead of UTC."
    )


@dataclass(frozen=True)
class Schema:
    """The targets, times, variables and attributes of a store, or of what is added to one."""

    side: xr.Dataset  # its `target` coordinate lists every target, in the order of the rows
    time: np.ndarray
    dated: bool
    series: dict[str, Series]
    attrs: dict[str, Any]
    # Whether it brings no readings, and says what the stored ones are: their units, their zone.
    describes_stored: bool = False
    # The zone that the stored stamps turn out to be in, if they are to be converted to UTC.
    stored_clock: str | None = None
    empty: frozenset[str] = frozenset()  # stored variables that have no reading yet

    def __post_init__(self) -> None:
        names = [*self.series, *map(str, self.side.data_vars)]
        for size, most, kind in [
            (len(self.time), MAX_STEPS, "time steps"),
            (len(names), MAX_VARIABLES, "variables"),
        ]:
            if size > most:
                raise ValueError(f"A store holds at most {most:,} {kind}, not {size:,}.")
        for name in names:
            reserved = name in ("target", "time", "_zsr", "zarr.json") or name.startswith("__")
            if reserved or "/" in name or "\\" in name or not name.strip("."):
                raise ValueError(
                    f"A store cannot hold a variable named {name!r}. Rename it or leave it out."
                )
            if name in self.series and name in self.side:
                raise ValueError(
                    f"{name!r} is both side information and a variable that changes with time. "
                    "Rename one, or leave one out."
                )

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Schema":
        empty = frozenset(name for name, counts in snapshot.counts.items() if not counts.any())
        parts = snapshot.side, snapshot.time, snapshot.dated, snapshot.series, snapshot.attrs
        return cls(*parts, empty=empty)

    def equals(self, other: "Schema") -> bool:
        return (
            (self.series, self.attrs) == (other.series, other.attrs)
            and np.array_equal(self.time, other.time)
            and self.side.identical(other.side)
        )

    def extend(self, new: "Schema", on_conflict: OnConflict) -> "Schema":
        """Add what is new. Stored targets keep their rows, and stored attributes their values."""
        if new.dated != self.dated and len(new.time):
            raise ValueError("Cannot append: one time axis holds dates, the other a plain index.")
        series = dict(self.series)
        for name, added in new.series.items():
            old = series.get(name, added)
            if old.shared != added.shared:
                raise ValueError(
                    f"The store has {name!r} over {old.dims}, and the new data over {added.dims}. "
                    "Append it under another name."
                )
            if name not in self.empty and not new.describes_stored:
                _refuse_relabelling(name, old.attrs, added.attrs)
            attrs = _merge_attrs(name, old.attrs, added.attrs)
            series[name] = replace(old, attrs=attrs)
        side = _merge_side(self.side, new.side, on_conflict, new.describes_stored)
        stored = to_utc(self.time, new.stored_clock) if new.stored_clock else self.time
        time = merge_stamps(stored[stored != NEVER], new.time)
        attrs = self._attrs_with(new)
        return Schema(side, time, self.dated, series, attrs, stored_clock=new.stored_clock)

    def _attrs_with(self, new: "Schema") -> dict[str, Any]:
        """The store's attributes afterwards. Times in an unknown zone join only their like."""
        was, now = self.attrs.get(CLOCK), new.attrs.get(CLOCK)
        if len(new.time) and not new.describes_stored:
            if was == UNKNOWN and now != UNKNOWN:
                raise unknown_zone()
            if now == UNKNOWN and was != UNKNOWN and (was or "timezone" in self.attrs):
                raise ValueError(
                    "The store's times are UTC, and the new times are in no known zone, so they "
                    "may be hours apart. Ingest their files with timezone=, such as "
                    "'Europe/Madrid' or 'UTC'."
                )
        attrs = {key: value for key, value in new.attrs.items() if key != CLOCK} | self.attrs
        if was == UNKNOWN and not new.stored_clock:
            attrs.pop("timezone", None)
        elif "timezone" in attrs:
            attrs.pop(CLOCK, None)
        elif new.stored_clock:
            attrs[CLOCK] = "UTC"
        return attrs


def unknown_zone() -> ValueError:
    """The error for adding times in a known zone to a store whose own zone is not known."""
    return ValueError(
        "The store's files gave no time zone, so its times may be hours from UTC, and from these. "
        "Name their zone first, with ingest([], store, timezone='Asia/Shanghai', append=True) or "
        "the like: 'UTC' if that is what they are. The stored times are then converted."
    )


def check_direction(name: str, values: np.ndarray) -> None:
    """Refuse a supposed direction with more different values beyond 360 than codes would make."""
    if len(wild := np.unique(values[np.abs(values) > 360])) >= 10:
        raise ValueError(
            f"{name!r} was taken for a direction, but has many values beyond 360, such as "
            f"{wild[-1]:g}. If it is no direction, say so with directions={{{name!r}: False}} in "
            f"ingest, or with the attribute {IS_DIRECTION}=0. If it is, convert it to degrees "
            "from 0 to 360."
        )


def _refuse_relabelling(name: str, old: dict[Any, Any], new: dict[Any, Any]) -> None:
    """New units would label the stored values too, which only the user can vouch for."""
    units = new.get("units")
    plainly_degrees = is_direction(name, old) or normal_form(str(units)) in ("degeast", "degnorth")
    if units and not old.get("units") and not plainly_degrees:
        raise ValueError(
            f"The new {name!r} is in {units!r}, and the stored {name!r} has no units. If the "
            f"stored values are in {units!r} too, say so first, with ingest([], store, "
            f"units={{{name!r}: {units!r}}}, append=True). If not, convert the new values, or "
            "append them under another name."
        )


def _merge_attrs(name: str, old: dict[Any, Any], new: dict[Any, Any]) -> dict[str, Any]:
    check_units(name, old.get("units"), new.get("units"), "the store")
    merged = new | old
    if IS_DIRECTION in new:
        merged[IS_DIRECTION] = new[IS_DIRECTION]
    if NOT_CODES in new and NOT_CODES in old:
        merged[NOT_CODES] = np.union1d(old[NOT_CODES], new[NOT_CODES]).tolist()
    return merged


def _merge_side(
    old: xr.Dataset, new: xr.Dataset, on_conflict: OnConflict, describes_stored: bool
) -> xr.Dataset:
    targets = pd.unique(np.concatenate([old["target"].values, new["target"].values]))
    merged, new = old.reindex(target=targets), new.reindex(target=targets)
    for name, given in new.data_vars.items():
        if name not in merged or merged[name].isnull().all():
            merged[name] = given
            continue
        was, now = merged[name].values, given.values
        take, both = pd.isna(was) & pd.notna(now), pd.notna(was) & pd.notna(now)
        if pd.notna(now).any() and (was.dtype == object) != (now.dtype == object):
            raise ValueError(
                f"Side information {name!r} is text in one of the store and the new data, and "
                "numbers in the other."
            )
        differs = both & (
            ~agree(was, now) if was.dtype.kind == now.dtype.kind == "f" else was != now
        )
        if differs.any() and on_conflict == "error":
            at = differs.argmax()
            raise ValueError(
                f"{name!r} of {targets[at]!r} is stored as {was[at]} and given as {now[at]}. "
                "Pass on_conflict='replace' to correct the store, or 'keep' to leave it."
            )
        take |= differs & (on_conflict in REPLACING)
        if not describes_stored and (pd.notna(was) & ~both).any():
            _refuse_relabelling(str(name), merged[name].attrs, given.attrs)
        attrs = _merge_attrs(str(name), merged[name].attrs, given.attrs)
        merged[name] = ("target", np.where(take, now, was) if take.any() else was, attrs)
    return merged


def is_daily(stamps: np.ndarray) -> bool | None:
    """Whether sorted stamps are whole days apart (True) or closer (False). None if it is unclear.

    >>> is_daily(np.array([0, 3, 6]) * DAY), is_daily(np.array([0, HOUR])), is_daily(np.array([0]))
    (True, False, None)
    """
    gaps = np.diff(stamps)
    if len(gaps) and gaps.min() < _SHORTEST_DAY:
        return False
    # A local day is an hour short or long when the clocks change.
    whole_days = np.isin(gaps % DAY, [0, HOUR, _SHORTEST_DAY]).all()
    # They change weeks apart, so readings whose hour wanders are stray hours and no days.
    changes = np.flatnonzero(gaps % DAY)
    steady = (stamps[changes[1:] + 1] - stamps[changes[:-1]] > 20 * DAY).all()
    enough = len(gaps) > (3 if len(changes) else 1)
    return True if whole_days and steady and enough else None


def fullest_stretches(
    base: Snapshot, name: str, most: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A sample of a stored variable: the stamps and the readings where a row has the most."""
    counts = base.counts[name]
    for at in np.argsort(-counts, axis=None, kind="stable")[:most]:
        row, number = map(int, np.unravel_index(at, counts.shape))
        if counts[row, number]:
            yield stretch(base, name, SHARED if base.series[name].shared else row, number)


def stretch(base: Snapshot, name: str, row: int, number: int) -> tuple[np.ndarray, np.ndarray]:
    """The stamps and the readings in one chunk, in order of time and without the gaps."""
    values = base.read_chunks(name, row, range(number, number + 1))
    present = np.flatnonzero(~np.isnan(values))
    stamps = base.stamps[number * base.length + present]
    order = np.argsort(stamps, kind="stable")
    return stamps[order], values[present[order]]


def stored_daily(base: Snapshot | None, names: Collection[str]) -> dict[str, bool | None]:
    """`is_daily` for each of these variables that the store has, by its fullest stretch."""
    found = {}
    for name in set(names) & set(base.series) if base and base.dated else ():
        assert base is not None
        found[name] = next((is_daily(at) for at, _ in fullest_stretches(base, name, 1)), None)
    return found


def mixed_steps(name: str, daily: str, finer: str) -> ValueError:
    """The error for a variable that is daily in one place and finer in another."""
    return ValueError(
        f"{name!r} has one value a day in {daily}, and several a day in {finer}. A day's mean "
        "would pass for the reading at one hour. Store the daily values under another name (in "
        "ingest, with variables=), leave them out (skip=), or average the others to days "
        "(step='1D'). If they are readings at that hour, write the time of day in their stamps, or "
        "add them together with the other hours."
    )


def hour_start(stamps: np.ndarray) -> int | None:
    """For sorted hourly stamps, how many seconds past each hour of UTC they fall. Else None."""
    gaps = np.diff(stamps)
    hourly = len(gaps) > 1 and gaps.min() < _SHORTEST_DAY and not (gaps % HOUR).any()
    return int(stamps[0] % HOUR) if hourly else None


def check_movable(
    names: Collection[str], start: int, base: Snapshot | None, measured: bool = False
) -> None:
    """Refuse hourly variables that miss a store's hours, unless they can be interpolated to them.

    Weather on whole hours of UTC can. More of a variable that is stored as `measured` cannot.
    """
    stored = base.series if base else {}
    fixed = [name for name in names if name in stored and INTERPOLATED not in stored[name].attrs]
    if start or fixed or measured:
        raise ValueError(
            f"The hours of {listing(fixed or names)} begin {start / 60:g} minutes past the hour "
            "in UTC, and the other hours do not, so no row would have both. If the other hours are "
            "weather, make a store from the readings first, and append the weather to it. "
            "If stamps mark the middle of their hour, move them to its start. Otherwise "
            "check timezone= and clock=, or ingest every file with step='1h'."
        )


def hours_either_side(stamps: np.ndarray) -> tuple[np.ndarray, int]:
    """The positions of the sorted stamps that the next one follows by the usual step, and that."""
    step = usual_step(stamps) or HOUR
    return np.flatnonzero((np.diff(stamps) == step) & (step < _SHORTEST_DAY)), step


def nothing_between(names: Collection[str], start: int) -> ValueError:
    """The error for values that are too few or too far apart to interpolate to other hours."""
    return ValueError(
        f"The stations' hours begin {start / 60:g} minutes past the hour in UTC, and "
        f"{listing(names)} is on whole hours. To interpolate it, give at least two times that are "
        "under a day apart. Stamp daily values with the stations' own midnight."
    )


def between_hours(
    before: Any,
    after: Any,
    share: float,
    name: str,
    attrs: Mapping[Any, Any],
    nearest: bool = False,
) -> Any:
    """The values that lie a `share` of the way from the array `before` to the array `after`."""
    if nearest or before.dtype.kind not in "fiu" or "flag_values" in attrs:  # Categories.
        return before if share <= 0.5 else after
    if is_direction(name, attrs):
        return to_bearing((1 - share) * to_vectors(before) + share * to_vectors(after))
    return (1 - share) * before + share * after


def onto_hours(dataset: xr.Dataset, start: int, nearest: bool = False) -> xr.Dataset:
    """A Dataset on whole hours of UTC, interpolated lazily to `start` seconds past each hour.

    A time with no hour on one side of it is left out.
    """
    time = dataset["time"].values
    pairs, step = hours_either_side(time.astype("M8[s]").astype(np.int64))
    if not len(pairs):
        raise nothing_between(list(map(str, dataset.data_vars)), start)
    moved = {}
    for name, array in dataset.data_vars.items():
        if "time" in array.dims:
            sides = (array.variable.isel(time=pairs + ahead) for ahead in (0, 1))
            how: dict[str, Any] = {
                "share": start / step,
                "name": name,
                "attrs": array.attrs,
                "nearest": nearest,
            }
            kind = between_hours(*np.zeros((2, 1), array.dtype), **how).dtype
            moved[name] = xr.apply_ufunc(
                between_hours, *sides, kwargs=how, dask="parallelized", output_dtypes=[kind]
            )
            moved[name].attrs = array.attrs | {INTERPOLATED: 1}
    stamps = time[pairs] + np.timedelta64(start, "s")
    return dataset.drop_dims("time").assign_coords(time=stamps).assign(moved)

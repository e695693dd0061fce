"""What a store holds apart from its readings, and how an append extends that."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask.data.compass import IS_DIRECTION, is_direction
from zsr_dask.data.sentinels import NOT_CODES
from zsr_dask.data.units import check_units, normal_form
from zsr_dask.io.store.merging import OnConflict, agree
from zsr_dask.io.store.snapshot import Series, Snapshot
from zsr_dask.io.store.stamps import NEVER, to_utc

MAX_STEPS = 2**22
MAX_VARIABLES = 2000

# A store with no `timezone` may have this attribute: "UTC" if its files said what their stamps
# mean, and "unknown" if they did not, so that the stamps are stored as written.
CLOCK, UNKNOWN = "clock", "unknown"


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
        time = np.union1d(stored[stored != NEVER], new.time)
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
        elif new.stored_clock or "timezone" in attrs:
            attrs.pop(CLOCK, None)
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
        take |= differs & (on_conflict == "replace")
        if not describes_stored and (pd.notna(was) & ~both).any():
            _refuse_relabelling(str(name), merged[name].attrs, given.attrs)
        attrs = _merge_attrs(str(name), merged[name].attrs, given.attrs)
        merged[name] = ("target", np.where(take, now, was) if take.any() else was, attrs)
    return merged

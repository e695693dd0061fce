"""What a store holds apart from its readings, and how an append extends that."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask.data.units import check_units
from zsr_dask.io.store.merging import OnConflict, agree
from zsr_dask.io.store.snapshot import Series, Snapshot

MAX_STEPS = 2**22
MAX_VARIABLES = 2000


@dataclass(frozen=True)
class Schema:
    side: xr.Dataset  # its `target` coordinate lists every target, in the order of the rows
    time: np.ndarray
    dated: bool
    series: dict[str, Series]
    attrs: dict[str, Any]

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
        return cls(snapshot.side, snapshot.time, snapshot.dated, snapshot.series, snapshot.attrs)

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
            series[name] = replace(old, attrs=_merge_attrs(name, old.attrs, added.attrs))
        side = _merge_side(self.side, new.side, on_conflict)
        time = np.union1d(self.time, new.time)
        return Schema(side, time, self.dated, series, new.attrs | self.attrs)


def _merge_attrs(name: str, old: dict[Any, Any], new: dict[Any, Any]) -> dict[str, Any]:
    check_units(name, old.get("units"), new.get("units"), "the store")
    return new | old


def _merge_side(old: xr.Dataset, new: xr.Dataset, on_conflict: OnConflict) -> xr.Dataset:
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
        attrs = _merge_attrs(str(name), merged[name].attrs, given.attrs)
        merged[name] = ("target", np.where(take, now, was) if take.any() else was, attrs)
    return merged

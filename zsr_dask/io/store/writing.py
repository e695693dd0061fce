"""Writing a Dataset to a store."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask._checks import listing
from zsr_dask.cluster.executor import current_client, open_executor
from zsr_dask.cluster.passes import submit_batches
from zsr_dask.data.compass import IS_DIRECTION, POINTS, is_direction, to_degrees
from zsr_dask.io.store.reading import SHARED, Series, Snapshot
from zsr_dask.io.store.repository import StorePath, locate
from zsr_dask.io.store.schema import (
    CLOCK,
    UNKNOWN,
    OnConflict,
    Schema,
    Stamps,
    check_direction,
    check_movable,
    hour_start,
    is_daily,
    mixed_steps,
    onto_hours,
    stored_daily,
)
from zsr_dask.io.store.transaction import NewSeries, Writer, Written, collect, transaction


def write_store(
    dataset: xr.Dataset,
    store: StorePath,
    append: bool = False,
    *,
    on_conflict: OnConflict = "error",
    client: Client | None = None,
    progress: bool = True,
) -> None:
    """Write a Dataset, lazy or in memory, to a store: all of it or nothing.

    Parameters
    ----------
    dataset
        Variables over (target, time), over time alone for a series that all sites share, or over
        target alone for side information. Times with no zone are UTC.
    store
        A local path or an s3:// URL.
    append
        Merge the Dataset into the store by label, if there is one. It may bring later or earlier
        hours, new targets and new variables, in any order. A gap erases no stored reading.
        Weather on whole hours of UTC is interpolated to stored hours that begin at another
        minute, as India's do.
    on_conflict
        For a reading that differs from the stored one: "error", "keep" or "replace". With
        "replace-span", the Dataset replaces all that is stored of its targets and variables from
        its first time to its last, gaps included.
    client
        The Dask client whose workers write. By default the current one, or else this process.
    progress
        Whether to show a progress bar.

    Examples
    --------
    >>> import tempfile
    >>> import zsr_dask as zsr
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     zsr.write_store(zsr.synthetic_network(n_targets=3, days=2), f"{folder}/air.zarr")
    ...     zsr.open_store(f"{folder}/air.zarr").NO2.shape
    (3, 48)
    """
    dataset = _normalise(dataset)
    side = dataset[[name for name, array in dataset.items() if array.dims == ("target",)]]
    dataset = dataset.assign(side.compute(scheduler=current_client(client) or "sync"))
    schema = _schema(dataset)
    with open_executor(client) as runner, transaction(locate(store), append, on_conflict) as write:
        if start := _other_hours(schema, write.base):
            schema = _schema(dataset := onto_hours(dataset, start))
        daily = stored_daily(write.base, schema.series)
        writer, row_of = write.plan(schema)
        rows = np.array([row_of[target] for target in dataset["target"].values])
        stamps, written = Stamps.pack(schema.time), []
        own = {name: dataset[name].variable for name, s in schema.series.items() if not s.shared}
        shared = {
            name: dataset[name].variable.set_dims(("target", "time"))
            for name, series in schema.series.items()
            if series.shared
        }
        for variables, owners in [(own, rows), (shared, np.array([SHARED]))]:
            consume = partial(_write_rows, writer, owners, stamps, daily)
            written += collect(*submit_batches(runner, variables, consume), "Writing", progress)
        write.commit(runner, written)


def _other_hours(new: Schema, base: Snapshot | None) -> int | None:
    """How far past the hour the stored hours begin, if the new ones must be moved there."""
    if base is None and not len(new.time):
        raise ValueError("A new store needs readings. Append side information to one that exists.")
    if base is None or not (base.dated and new.dated) or base.attrs.get(CLOCK) == UNKNOWN:
        return None
    stored, given = hour_start(base.time), hour_start(new.time)
    if stored is None or given is None or stored == given:
        return None
    check_movable(new.series, given, base)
    return stored


def _write_rows(
    writer: Writer,
    rows: np.ndarray,
    stamps: Stamps,
    daily: dict[str, bool | None],
    start: int,
    blocks: dict[str, np.ndarray],
) -> Written:
    time = stamps.unpack()
    blocks = {name: _numbers(name, part, writer.series[name]) for name, part in blocks.items()}
    for name, block in blocks.items():
        if (stored := daily.get(name)) is not None and any(
            is_daily(time[~np.isnan(row)]) is (not stored) for row in block
        ):
            raise mixed_steps(name, *("the store", "the new data")[:: 1 if stored else -1])
    size = len(next(iter(blocks.values())))
    spans = np.array([time[[0, -1]]] if writer.on_conflict == "replace-span" else [], np.int64)
    return writer.write(
        (row, {name: NewSeries(time, block[offset], spans) for name, block in blocks.items()})
        for offset, row in enumerate(rows[start : start + size].tolist())
    )


def _numbers(name: str, block: np.ndarray, series: Series) -> np.ndarray:
    try:
        values = block.astype(float) if block.dtype == bool else to_degrees(block)
    except ValueError as error:
        raise ValueError(
            f"Readings must be numbers or compass points. In {name!r}, {error}"
        ) from None
    if np.isinf(values).any():
        raise ValueError(f"{name!r} holds infinite values. Replace them with NaN, which is a gap.")
    if is_direction(name, series.attrs):
        check_direction(name, values)
        return np.where(np.abs(values) > 360, np.nan, values)  # A code, as for a variable wind.
    return values


def _normalise(dataset: xr.Dataset) -> xr.Dataset:
    """Text labels, sorted naive UTC stamps, and every variable in (target, time) order."""
    if not isinstance(dataset, xr.Dataset):
        raise TypeError(f"write_store takes an xarray.Dataset, not a {type(dataset).__name__}.")
    if not dataset.dims or set(dataset.dims) - {"target", "time"} or 0 in dataset.sizes.values():
        raise ValueError(
            "A store has the dimensions 'target' and 'time', neither of them empty, but the "
            f"Dataset has {dict(dataset.sizes)}."
        )
    dataset = dataset.drop_vars([name for name, c in dataset.coords.items() if not c.dims])
    absent = {"target": np.array([], object), "time": np.array([], "M8[s]")}
    dataset = dataset.assign_coords({dim: absent[dim] for dim in absent if dim not in dataset.dims})
    dataset = dataset.reset_coords().transpose("target", "time")
    targets = pd.Index(dataset["target"].values.astype(object)).map(
        lambda label: label.decode() if isinstance(label, bytes) else str(label)
    )
    time = dataset.get_index("time")
    if isinstance(time, pd.DatetimeIndex):
        if time.tz is not None:
            dataset = dataset.assign_attrs({"timezone": str(time.tz)} | dataset.attrs)
            time = time.tz_convert(None)
        if (time.as_unit("ns") != time.as_unit("s")).any():
            raise ValueError("Times must be whole seconds, and none may be missing.")
    elif time.dtype.kind not in "iu":
        raise ValueError(f"'time' must hold dates or whole numbers, not {time.dtype} values.")
    for name, labels in [("target", targets), ("time", time)]:
        if labels.has_duplicates:
            raise ValueError(f"{name!r} repeats {listing(labels[labels.duplicated()].unique())}.")
    dataset = dataset.assign_coords(target=targets.to_numpy(object), time=time.to_numpy())
    return dataset if time.is_monotonic_increasing else dataset.sortby("time")


def _schema(dataset: xr.Dataset) -> Schema:
    side, series = xr.Dataset(coords={"target": dataset["target"].values}), {}
    for name, array in dataset.data_vars.items():
        if not isinstance(name, str) or not array.dims or array.dtype.kind not in "biufOSUT":
            raise ValueError(
                f"Cannot store {name!r} ({array.dtype} over {array.dims}): a variable has a name "
                "in text, and holds numbers or text over target, time or both."
            )
        attrs = _plain(array.attrs)
        if array.dims == ("target",):
            side[name] = ("target", _side_values(array.values), attrs)
        else:
            dtype = np.dtype("f4" if array.dtype in ("f2", "f4") else "f8")
            if array.dtype.kind in "OSUT" and not is_direction(name, attrs):
                attrs |= {IS_DIRECTION: 1} if _has_points(array) else {}
            series[name] = Series(array.dims == ("time",), dtype, attrs)
    time = dataset["time"].values
    dated = time.dtype.kind == "M"
    stamps = (time.astype("M8[s]") if dated else time).astype(np.int64)
    return Schema(side, stamps, dated, series, _plain(dataset.attrs))


def _has_points(text: xr.DataArray) -> bool:
    """Whether a variable of text begins with compass points, as opposed to numbers."""
    first = text.variable[(slice(0, 100),) * text.ndim].values.ravel()
    cells = (cell.decode() if isinstance(cell, bytes) else str(cell) for cell in first)
    return any(cell.strip().upper() in POINTS for cell in cells)


def _side_values(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "biuf":
        return values
    if pd.api.types.infer_dtype(values) in (
        "floating",
        "integer",
        "mixed-integer-float",
        "boolean",
    ):
        return pd.Series(values).astype("Float64").to_numpy(float, na_value=np.nan)
    labels = values.astype(str) if values.dtype.kind == "S" else values
    return np.array([np.nan if pd.isna(v) or v == "" else str(v) for v in labels], object)


def _plain(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """Attributes as they come back from JSON."""
    kept = {key: value for key, value in attrs.items() if not str(key).startswith("zsr_")}
    return json.loads(json.dumps(kept, default=lambda v: getattr(v, "tolist", v.__str__)()))

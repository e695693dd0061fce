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
from zsr_dask.cluster.runner import current_client, open_runner
from zsr_dask.data.compass import to_degrees
from zsr_dask.io.store.batches import submit_batches
from zsr_dask.io.store.chunks import SHARED
from zsr_dask.io.store.merging import OnConflict, Writer, Written
from zsr_dask.io.store.repository import StorePath, locate
from zsr_dask.io.store.schema import Schema
from zsr_dask.io.store.snapshot import Series
from zsr_dask.io.store.stamps import Stamps
from zsr_dask.io.store.transaction import collect, transaction


def write_store(
    dataset: xr.Dataset,
    store: StorePath,
    append: bool = False,
    *,
    on_conflict: OnConflict = "error",
    client: Client | None = None,
    progress: bool = True,
) -> None:
    """Write a Dataset over (target, time), lazy or in memory, to a store: all of it or nothing.

    With `append=True` it is merged into the store by label, so it may bring later or earlier
    hours, new targets and new variables, in any order. A gap never erases a stored reading. A
    reading that differs from the stored one is an error, unless `on_conflict` is "replace" or
    "keep".
    """
    dataset = _normalise(dataset)
    side = dataset[[name for name, array in dataset.items() if array.dims == ("target",)]]
    schema = _schema(dataset.assign(side.compute(scheduler=current_client(client) or "sync")))
    with open_runner(client) as runner, transaction(locate(store), append, on_conflict) as write:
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
            consume = partial(_write_rows, writer, owners, stamps)
            written += collect(*submit_batches(runner, variables, consume), "Writing", progress)
        write.commit(runner, written)


def _write_rows(
    writer: Writer, rows: np.ndarray, stamps: Stamps, start: int, blocks: dict[str, np.ndarray]
) -> Written:
    time = stamps.unpack()
    blocks = {name: _numbers(name, block) for name, block in blocks.items()}
    size = len(next(iter(blocks.values())))
    return writer.write(
        (row, {name: (time, block[offset]) for name, block in blocks.items()})
        for offset, row in enumerate(rows[start : start + size].tolist())
    )


def _numbers(name: str, block: np.ndarray) -> np.ndarray:
    try:
        values = block.astype(float) if block.dtype == bool else to_degrees(block)
    except ValueError as error:
        raise ValueError(
            f"Readings must be numbers or compass points. In {name!r}, {error}"
        ) from None
    if np.isinf(values).any():
        raise ValueError(f"{name!r} holds infinite values. Replace them with NaN, which is a gap.")
    return values


def _normalise(dataset: xr.Dataset) -> xr.Dataset:
    """Text labels, sorted naive UTC stamps, and every variable in (target, time) order."""
    if not isinstance(dataset, xr.Dataset):
        raise TypeError(f"write_store takes an xarray.Dataset, not a {type(dataset).__name__}.")
    if set(dataset.dims) != {"target", "time"} or 0 in dataset.sizes.values():
        raise ValueError(
            "A store has the dimensions 'target' and 'time', neither of them empty, but the "
            f"Dataset has {dict(dataset.sizes)}."
        )
    dataset = dataset.drop_vars([name for name, c in dataset.coords.items() if not c.dims])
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
            series[name] = Series(array.dims == ("time",), dtype, attrs)
    time = dataset["time"].values
    dated = time.dtype.kind == "M"
    stamps = (time.astype("M8[s]") if dated else time).astype(np.int64)
    return Schema(side, stamps, dated, series, _plain(dataset.attrs))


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

"""Reading station files into a store."""

from collections.abc import Sequence
from typing import Any

import fsspec
import pandas as pd

from zsr_dask.data.store import write_store


def ingest(
    files: Any,
    store: Any,
    *,
    sites: Any = None,
    target: str = "station",
    time: str | Sequence[str] = "time",
    timezone: str | None = None,
    append: bool = False,
    client: Any = None,
    progress: bool = True,
) -> None:
    """Read tidy CSV files and a site table into a store."""
    patterns = [str(item) for item in (files if isinstance(files, list | tuple) else [files])]
    paths = [file.path for pattern in patterns for file in fsspec.open_files(pattern)]
    rows = pd.concat([pd.read_csv(path, dtype={target: str}) for path in paths])
    parts = [time] if isinstance(time, str) else list(time)
    stamps = pd.DatetimeIndex(pd.to_datetime(rows[parts] if len(parts) > 1 else rows[parts[0]]))
    stamps = stamps if stamps.tz else stamps.tz_localize(timezone or "UTC")
    index = pd.MultiIndex.from_arrays([rows[target], stamps.tz_convert(None)])
    data = (
        rows.drop(columns=[target, *parts]).set_index(index.rename(["target", "time"])).to_xarray()
    )
    if sites is not None:
        table = pd.read_csv(sites, dtype={target: str}).set_index(target).rename_axis("target")
        data = data.merge(table.to_xarray(), join="outer")
    data.attrs = {"timezone": timezone} if timezone else {}
    write_store(data, store, append, client=client, progress=progress)

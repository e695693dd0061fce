"""What a store covers, and whether all of it can still be read."""

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask.cluster.runner import open_runner
from zsr_dask.io.store.chunks import SHARED
from zsr_dask.io.store.reading import find_snapshot, open_store
from zsr_dask.io.store.repository import StorePath, locate
from zsr_dask.io.store.snapshot import Chunk, open_snapshot
from zsr_dask.io.store.transaction import collect


def describe_store(store: StorePath) -> pd.DataFrame:
    """A row for each variable along time: its units, targets, readings and coverage (0 to 1)."""
    data, snapshot = open_store(store), find_snapshot(locate(store))
    rows = {}
    for name, array in data.data_vars.items():
        if "time" in array.dims:
            counts = snapshot.counts[str(name)].sum(1) if snapshot else array.count("time").values
            targets = np.count_nonzero(counts) if "target" in array.dims else data.sizes["target"]
            total = int(counts.sum())
            rows[name] = array.attrs.get("units", ""), targets, total, total / max(array.size, 1)
    columns = ["units", "targets", "readings", "coverage"]
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=columns)


def verify_store(
    store: StorePath, *, client: Client | None = None, progress: bool = True
) -> pd.DataFrame:
    """Read every chunk, checking its checksum and its number of readings.

    Returns a row for each chunk that is missing or damaged, with its `variable`, `target`,
    `start`, `end` and `fault`. The table is empty for a sound store.
    """
    location = locate(store)
    snapshot = find_snapshot(location)
    if snapshot is None:
        raise ValueError(
            f"{location} is a plain zarr folder, which has no record to verify against. "
            "Make it a store with write_store(open_store(folder), new_path)."
        )
    time = open_store(location).get_index("time")
    rows = range(SHARED, len(snapshot.targets))
    with open_runner(client) as runner:
        tasks = [
            runner.submit(_verify_rows, location, snapshot.id, rows[start : start + 8])
            for start in range(0, len(rows), 8)
        ]
        found = collect(runner, tasks, "Verifying", progress)
    table = []
    for faults in found:
        for (name, row, number), fault in faults.items():
            span = time[number * snapshot.length :][: snapshot.length]
            target = "" if row == SHARED else snapshot.targets[row]
            table.append((name, target, span[0], span[-1], fault))
    return pd.DataFrame(table, columns=["variable", "target", "start", "end", "fault"])


def _verify_rows(location: str, version: str, rows: range) -> dict[Chunk, str]:
    # Not the cached snapshot, whose manifests may have been read before they were damaged.
    snapshot = open_snapshot.__wrapped__(location, version)
    faults = {}
    for name, series in snapshot.series.items():
        for row in (row for row in rows if series.shared == (row == SHARED)):
            counts = snapshot.counts[name][row]
            wanted = [(name, row, number) for number in range(len(counts))]
            values = np.empty((len(wanted), snapshot.length), series.dtype)
            unread = snapshot.read_into(wanted, list(values))
            for chunk, held, due in zip(wanted, (values == values).sum(1), counts, strict=True):
                if chunk in unread or held != due:
                    faults[chunk] = unread.get(chunk, f"changed ({held} readings, not {due})")
    return faults

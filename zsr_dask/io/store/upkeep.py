"""Looking after a store: what it covers, whether it can all be read, and freeing its space."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import dask
import icechunk
import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask._files import PARTIAL, NoRoomError, filesystem, is_being_written, names_in, remove
from zsr_dask.cluster.executor import open_executor
from zsr_dask.io.store.reading import (
    SHARED,
    Chunk,
    DamagedChunkError,
    Snapshot,
    find_snapshot,
    is_plain,
    open_store,
)
from zsr_dask.io.store.repository import (
    BRANCH,
    STAGING,
    StorePath,
    attempt,
    claim,
    find_repository,
    is_remote,
    locate,
    open_repository,
    synced,
)
from zsr_dask.io.store.transaction import collect

# A `.partial` file that is not locked, and has not changed for so many seconds, has no writer.
_STALE = 3600
# A file system needs some whole blocks beyond the bytes of a file.
_SLACK = 2**16


def describe_store(store: StorePath) -> pd.DataFrame:
    """Say how much of each variable a store holds, without reading the readings.

    Parameters
    ----------
    store
        A local path or an s3:// URL.

    Returns
    -------
    pandas.DataFrame
        A row for each variable along time, with its `units`, the number of `targets` that have
        it, its number of `readings`, and its `coverage`: the share of its values that are not gaps.

    Examples
    --------
    >>> import tempfile
    >>> import zsr_dask as zsr
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     zsr.write_store(zsr.synthetic_network(n_targets=3, days=2), f"{folder}/air.zarr")
    ...     print(zsr.describe_store(f"{folder}/air.zarr").readings["temperature"])
    144
    """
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
    """Read every chunk of a store, checking its checksum and its number of readings.

    Parameters
    ----------
    store
        A local path or an s3:// URL.
    client
        The Dask client whose workers read. By default the current one, or else this process.
    progress
        Whether to show a progress bar.

    Returns
    -------
    pandas.DataFrame
        A row for each chunk that is missing or damaged, with its `variable`, `target`, `start`,
        `end` and `fault`. The table is empty for a sound store.

    Examples
    --------
    >>> import tempfile
    >>> import zsr_dask as zsr
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     zsr.write_store(zsr.synthetic_network(n_targets=3, days=2), f"{folder}/air.zarr")
    ...     zsr.verify_store(f"{folder}/air.zarr").empty
    True
    """
    location = locate(store)
    snapshot = find_snapshot(location)
    if snapshot is None:
        raise ValueError(
            f"{location} is a plain zarr folder, which has no record to verify against. "
            "Make it a store with write_store(open_store(folder), new_path)."
        )
    # Not the cached snapshot, which may have been read before it was damaged.
    snapshot = Snapshot(location, open_repository(location), snapshot.id)
    snapshot.side, snapshot.stamps  # noqa: B018 (reading them checks them)
    rows = range(SHARED, len(snapshot.targets))
    with open_executor(client) as runner:
        tasks = [
            runner.submit(_verify_rows, location, snapshot.id, rows[start : start + 8])
            for start in range(0, len(rows), 8)
        ]
        found = collect(runner, tasks, "Verifying", progress)
    times = pd.Index(snapshot.stamps.astype("M8[s]") if snapshot.dated else snapshot.stamps)
    table = []
    for faults in found:
        for (name, row, number), fault in faults.items():
            span = times[number * snapshot.length :][: snapshot.length]
            target = "" if row == SHARED else snapshot.targets[row]
            table.append((name, target, span.min(), span.max(), fault))
    return pd.DataFrame(table, columns=["variable", "target", "start", "end", "fault"])


def _verify_rows(location: str, version: str, rows: range) -> dict[Chunk, str]:
    snapshot, faults = Snapshot(location, open_repository(location), version), {}
    for name, series in snapshot.series.items():
        for row in (row for row in rows if series.shared == (row == SHARED)):
            for number in np.flatnonzero(snapshot.counts[name][row]).tolist():
                try:
                    snapshot.read_chunks(name, row, range(number, number + 1))
                except DamagedChunkError as error:
                    faults[name, row, number] = error.fault
    return faults


@dataclass(frozen=True)
class PruneSummary:
    """What `prune_store` deleted: old `versions`, `partial_files`, and their `bytes` together."""

    versions: int
    partial_files: int
    bytes: int

    def __str__(self) -> str:
        return (
            f"Old versions deleted: {self.versions:,}. Stale .partial files deleted: "
            f"{self.partial_files:,}. Space freed: {dask.utils.format_bytes(self.bytes)}."
        )


def prune_store(store: StorePath, keep: str | timedelta | None = None) -> PruneSummary:
    """Delete a store's old versions, and the `.partial` files that killed writes have left.

    The newest version always stays. A job that has an older one open fails when it is deleted.

    Parameters
    ----------
    store
        A local path or an s3:// URL. The `.partial` files are those in it and beside it that no
        job is writing, and that have not changed for an hour. Given an ordinary folder, only those
        in it are deleted.
    keep
        Spare every version that a job could have opened within this time, such as "12h" or "7d".

    Returns
    -------
    PruneSummary
        The numbers of versions and of files deleted, and the bytes freed.

    Examples
    --------
    >>> import tempfile
    >>> import zsr_dask as zsr
    >>> data = zsr.synthetic_network(n_targets=3, days=2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for day in "2021-01-01", "2021-01-02":
    ...         zsr.write_store(data.sel(time=day), f"{folder}/air.zarr", append=True)
    ...     zsr.prune_store(f"{folder}/air.zarr").versions
    1
    """
    location, age = locate(store), _duration(keep)
    files, path = filesystem(location)
    if repository := find_repository(location):
        find_snapshot(location)  # Another program's repository, or a newer format, is left alone.
    elif not files.exists(path):
        raise FileNotFoundError(f"There is no store or folder at {location}.")
    found = {name: facts for name, facts in _listing(files, path).items() if ".partial" in name}
    if repository or files.isfile(path) or is_plain(location):
        beside = location.rpartition("/")[0] if is_remote(location) else str(Path(location).parent)
        for name in filter(partial(re.fullmatch, PARTIAL), names_in(beside) if "/" in path else ()):
            found |= _listing(*filesystem(f"{beside}/{name}"))
    # These go first, because deleting versions takes a little room.
    partials, size = _delete_partials(location, found)
    versions = freed = 0
    if repository:
        with claim(location):
            versions, freed = _delete_versions(location, repository, age)
    return PruneSummary(versions, partials, freed + size)


def _duration(keep: str | timedelta | None) -> timedelta:
    with suppress(KeyError, ValueError, IndexError, OverflowError):
        # Dask would take 3m and 3M for minutes, where months may be meant.
        if isinstance(keep, str) and re.fullmatch(r"0|[\d. ]+(?![mM]$)[a-zA-Z]+", keep):
            keep = timedelta(seconds=dask.utils.parse_timedelta(keep))
    if keep is None or (isinstance(keep, timedelta) and keep >= timedelta(0)):
        return min(keep or timedelta(0), timedelta(days=365_000))
    raise ValueError(f"keep is a length of time, such as '12h', '7d' or '30minutes', not {keep!r}.")


def _listing(files: Any, path: str) -> dict[str, tuple[int, float]]:
    """The size of every file at or under a path, and its time by the file system's own clock."""
    return {
        name: (facts["size"], facts.get("mtime") or facts["LastModified"].timestamp())
        for name, facts in files.find(path, detail=True).items()
    }


def _delete_versions(
    location: str, repository: icechunk.Repository, age: timedelta
) -> tuple[int, int]:
    """Delete the versions that were out of date `age` ago. Returns their number and bytes."""
    since = datetime.now(UTC) - age
    files, path = filesystem(location)
    before = _listing(files, path)
    run = partial(attempt, location, overlap=False, lengthy=True)
    history = run(lambda: list(repository.ancestry(branch=BRANCH)))[:-1]
    oldest = next((version for version in history if version.written_at <= since), history[-1])
    cutoff = time.time()
    if is_remote(location) or age:
        # S3 has no lock, and a write under way has files that no version points at yet. If it can
        # still commit, then they are younger than the files that are named after any version.
        # So are those of a version that was rolled back, which a job may still have open.
        cutoff = min(changed for name, (_, changed) in before.items() if name.endswith(oldest.id))

    def expire() -> None:
        with synced(location):
            run(partial(repository.expire_snapshots, oldest.written_at))

    def delete_unused(older_than: float) -> int:
        """Delete the files that no version needs. Returns the bytes freed since pruning began."""
        for name, (_, changed) in before.items():
            if name.startswith(f"{path}/{STAGING}/") and changed < older_than:
                with suppress(FileNotFoundError):
                    files.rm_file(name)
        run(partial(repository.garbage_collect, datetime.fromtimestamp(older_than, UTC)))
        kept = _listing(files, path)
        return sum(size for name, (size, _) in before.items() if name not in kept)

    try:
        expire()
    except NoRoomError:
        # The write that filled the disk has left files, and deleting those takes no room.
        freed = delete_unused(time.time())
        try:
            expire()
        except NoRoomError:
            # Icechunk writes the description of the oldest version that stays again.
            needed = sum(size for name, (size, _) in before.items() if name.endswith(oldest.id))
            raise NoRoomError(
                f"Deleting the old versions of {location} needs about "
                f"{dask.utils.format_bytes(needed + _SLACK)} of free space. Deleting what failed "
                f"writes had left freed {dask.utils.format_bytes(freed)}, which is not enough. "
                "Delete another file from that disk, and prune again."
            ) from None
    return len(history) - 1 - history.index(oldest), delete_unused(cutoff)


def _delete_partials(location: str, found: dict[str, tuple[int, float]]) -> tuple[int, int]:
    """Delete the abandoned drafts among some files. Returns their number and their bytes."""
    drafts: dict[str, list[tuple[int, float]]] = {}
    for name, facts in found.items():
        if match := re.match(rf"{PARTIAL}(/|$)", name):
            drafts.setdefault(match[1], []).append(facts)
    abandoned = {
        stem: sum(size for size, _ in parts)
        for stem, parts in drafts.items()
        if all(changed < time.time() - _STALE for _, changed in parts)
        and (is_remote(location) or not is_being_written(stem))
    }
    files, _ = filesystem(location)
    for stem in abandoned:
        remove(files, f"{stem}.partial")
        remove(files, f"{stem}.lock.partial")
    return len(abandoned), sum(abandoned.values())

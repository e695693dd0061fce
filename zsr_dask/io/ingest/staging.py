"""The first pass: one file is read, and its readings are put aside by station."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple
from uuid import uuid4

import fsspec
import numpy as np
import pandas as pd

from zsr_dask.io.ingest.columns import assign
from zsr_dask.io.ingest.layouts import Findings, Reshaper
from zsr_dask.io.ingest.numbers import NumberReader, suspects
from zsr_dask.io.ingest.options import Options
from zsr_dask.io.ingest.rows import RowFilter
from zsr_dask.io.ingest.sheet import Block, Sheet, distinct, fold
from zsr_dask.io.ingest.sites import Fact, facts_in
from zsr_dask.io.ingest.sources import Request, Source, reading, tables
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.ingest.times import TimeReader
from zsr_dask.io.ingest.zones import Localiser, Records
from zsr_dask.io.store.repository import STAGING, is_remote, unseen
from zsr_dask.io.store.schema import Stamps

BATCH_BYTES = 24 * 2**20
_OBJECT_BYTES = 800
_UTC = re.compile(r"(?<![a-z])(utc|gmt)(?![a-z]| ?[+-] ?\d)")
_HINT = (
    "Name the columns with time= and target=. If no column names the station, see target_name=, "
    "target_pattern=, wide= and shared=."
)


class Piece(NamedTuple):
    """Where some records are staged: their stamps, their lines, then each variable's values."""

    target: str | None
    names: tuple[str, ...]
    origin: str  # what comes before the line number in a message
    path: str
    start: int
    stop: int


@dataclass
class Staged:
    """All that the client learns of a file."""

    pieces: list[Piece] = field(default_factory=list)
    stamps: Stamps = field(default_factory=lambda: Stamps.pack(np.array([], np.int64)))
    facts: list[Fact] = field(default_factory=list)
    found: Findings = field(default_factory=Findings)
    tally: Tally = field(default_factory=Tally)


@contextmanager
def staging_area(location: str) -> Iterator[str]:
    """A temporary folder in the store, which is the one place that every worker can reach."""
    files, root = fsspec.url_to_fs(f"{location}/{STAGING}", use_listings_cache=False)
    name = uuid4().hex
    doomed: list[str] = []
    earlier = files.ls(root, detail=False) if files.exists(root) else []
    if not is_remote(location):
        Path(root, name).mkdir(parents=True)
    try:
        yield f"{location}/{STAGING}/{name}"
        # Writers that began before this one were killed, or have now lost the race to commit.
        doomed = earlier
    finally:
        for path in [f"{root}/{name}", *doomed]:
            with suppress(OSError):
                files.rm(path, recursive=True)


def stage(source: Source, options: Options, path: str) -> Staged:
    if not is_remote(path) and not Path(path).parent.is_dir():
        raise unseen(str(Path(path).parents[2]))
    staged, stamps = Staged(), np.array([], np.int64)
    axes = options.time[0], next(iter(options.target_columns), None)
    request = Request([options.required], options.encoding, _HINT, axes)
    with fsspec.open(path, "wb") as out, reading(source):
        for sheet in tables(source, request, staged.tally):
            localiser = Localiser(sheet, options.clock or "UTC", options.hour_ending, staged.tally)
            for batch in localiser.convert_all(_gathered(_records(sheet, options, staged))):
                for records in batch:
                    staged.pieces.append(_put(out, path, sheet, records))
                    _report_sentinels(sheet, records, staged.tally)
                stamps = merge_stamps(stamps, *(records.stamps for records in batch))
    staged.stamps = Stamps.pack(stamps)
    return staged


def _gathered(stream: Iterator[Records]) -> Iterator[list[Records]]:
    """Join each series' records over many blocks. A file sorted by time has few in any one."""
    held: dict[object, list[Records]] = {}
    size = 0
    for records in stream:
        held.setdefault((records.target, records.names), []).append(records)
        size += records.values.nbytes + 2 * records.stamps.nbytes + _OBJECT_BYTES
        if size > BATCH_BYTES:
            yield [Records.join(held.pop(key)) for key in list(held)]
            size = 0
    yield [Records.join(held.pop(key)) for key in list(held)]


def merge_stamps(*parts: np.ndarray) -> np.ndarray:
    """Their sorted union. A stable sort merges sorted runs in linear time."""
    both = np.sort(np.concatenate(parts), kind="stable")
    return both[np.diff(both, prepend=both[:1] - 1) > 0]


def _records(sheet: Sheet, options: Options, staged: Staged) -> Iterator[Records]:
    tally = staged.tally
    reader = TimeReader(sheet, options.time, options.dayfirst)
    columns = assign(sheet, options, reader.columns)
    rows = RowFilter(sheet, columns, reader, options.target_pattern, tally)
    reshaper = Reshaper(sheet, columns, options, staged.found, tally)
    side_numbers = NumberReader(sheet, options.decimal, options.missing)
    for block in sheet.blocks():
        block, times = rows.data(block)
        if not len(block.lines):
            continue
        if any(_says_utc(sheet, column) for column in reader.columns):
            times.utc[:] = True
        yield from reshaper.records(block, times)
        if columns.side and not (options.shared or options.wide):
            staged.facts += _side_facts(sheet, block, reshaper, columns.side, side_numbers)
        for column in columns.unused_flags:
            if len(distinct(block.columns[column])[1]) > 1:
                tally.warn(
                    "flags",
                    f"{sheet.source}: column {sheet.names[column]!r} looks like a validity flag, "
                    "and was not applied. To apply it, pass flag= and valid=.",
                )
    rows.finish()


def _says_utc(sheet: Sheet, column: int) -> bool:
    words = fold(f"{sheet.names[column]} {sheet.units.get(column, '')}")
    return bool(_UTC.search(words))


def _side_facts(
    sheet: Sheet, block: Block, reshaper: Reshaper, columns: list[int], numbers: NumberReader
) -> list[Fact]:
    codes, stations = reshaper.stations(block)
    cells = [codes, *(distinct(block.columns[column])[0] for column in columns)]
    first = ~pd.DataFrame(dict(enumerate(cells))).duplicated().to_numpy()
    targets = [stations[code] for code in codes[first]]
    return [f for f in facts_in(sheet, block.where(first), targets, columns, numbers) if f.target]


def _put(out: IO[bytes], path: str, sheet: Sheet, records: Records) -> Piece:
    start = out.tell()
    for array in (records.stamps, records.lines.astype(np.int64), records.values):
        out.write(np.ascontiguousarray(array).data.cast("B"))
    origin = f"{sheet.source}, {sheet.line_word}"
    return Piece(records.target, records.names, origin, path, start, out.tell())


def fetch(pieces: list[Piece]) -> list[Records]:
    """The staged records of some pieces."""
    files, _ = fsspec.url_to_fs(pieces[0].path)
    _, _, _, paths, starts, stops = map(list, zip(*pieces, strict=True))
    records = []
    for piece, data in zip(pieces, files.cat_ranges(paths, starts, stops), strict=True):
        if isinstance(data, Exception):
            raise ValueError(f"Cannot read the staged readings ({data!r}). Run the ingest again.")
        table = np.frombuffer(data, np.float64).reshape(len(piece.names) + 2, -1)
        stamps, lines = table[:2].view(np.int64)
        utc = np.ones(len(stamps), bool)
        records.append(Records(piece.target, piece.names, stamps, utc, lines, table[2:]))
    return records


def _report_sentinels(sheet: Sheet, records: Records, tally: Tally) -> None:
    for name, values in zip(records.names, records.values, strict=True):
        for value in suspects(values):
            tally.warn(
                f"{name} {value}",
                f"{sheet.at(records.lines[np.argmax(values == value)])}: {name!r} is {value:g}, "
                f"which was stored as a reading. If it marks a gap, pass missing=[{value:g}].",
            )

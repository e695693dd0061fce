"""From paths, URLs and DataFrames to the tables in them: CSV, workbooks, Parquet and archives."""

import csv
import datetime as dt
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import PurePosixPath
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from fsspec.compression import compr
from fsspec.utils import infer_compression
from python_calamine import CalamineError, CalamineWorkbook

from zsr_dask._checks import without_secrets
from zsr_dask._files import filesystem, lacks_room
from zsr_dask.io.ingest.netcdf import read_netcdf
from zsr_dask.io.ingest.sections import MARK, Choice, choose
from zsr_dask.io.ingest.sheet import (
    BLOCK_CELLS,
    HEAD_LINES,
    Block,
    NoHeaderError,
    Opener,
    Sheet,
    Wanted,
    fold,
    no_header,
    pick_header,
)
from zsr_dask.io.ingest.summary import Tally

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz)$")
_PARQUET, _NETCDF = (".parquet", ".pq"), (".nc", ".nc4", ".cdf")
_TABLES = (".csv", ".tsv", ".txt", ".dat", ".zip", *_WORKBOOKS, *_PARQUET, *_NETCDF)
# What comes with a download, and stores.
_NOT_DATA = re.compile(r"(read_?me|licen[cs]e)\b.*|__macosx|.*\.(pdf|md|html?|docx?|zarr)")

# A table, or the reason why a worksheet or a member of an archive is not one.
Found = Sheet | NoHeaderError

if TYPE_CHECKING:
    from _csv import Reader

BLOCK_CHARACTERS = 2**22
MAX_LINE = 2**20
_SEPARATORS = ",;\t|"


MAX_WORKBOOK_BYTES = 200 * 2**20


@dataclass(frozen=True)
class File:
    """A file to read."""

    system: Any  # None for S3, which each worker reaches with its own settings
    path: str
    label: str


Source: TypeAlias = File | pd.DataFrame


def expand(files: Any) -> list[Source]:
    """Each file once, in the order given. A glob and a folder give theirs sorted by name."""
    if hasattr(files, "read") or hasattr(files, "dims"):
        raise TypeError(
            f"Give paths, URLs or DataFrames, not a {type(files).__name__}. "
            "For an xarray Dataset, use write_store."
        )
    single = isinstance(files, str | os.PathLike | pd.DataFrame)
    found: dict[object, Source] = {}
    for item in [files] if single else files:
        if isinstance(item, pd.DataFrame):
            found[id(item)] = item
            continue
        system, path = filesystem(text := os.fspath(item))
        if not (paths := _paths(system, path)):
            raise FileNotFoundError(f"No file matches {without_secrets(text)}.")
        for path in sorted(paths):
            url = system.unstrip_protocol(path)
            label = without_secrets(url.removeprefix("file://"))
            on_s3 = text.startswith("s3://")
            found[system, path] = File(None if on_s3 else system, url if on_s3 else path, label)
    return list(found.values())


def _paths(system: Any, path: str) -> list[str]:
    """The files that a path, a folder or a glob stands for."""
    if system.isfile(path):
        return [path]
    if system.isdir(path):
        return _in_folder(system, path, top=True)
    listed = {name: f for name, f in system.glob(path, detail=True).items() if _shown(name)}
    files = [name for name, facts in listed.items() if facts["type"] != "directory"]
    return files or [file for folder in listed for file in _in_folder(system, folder, top=False)]


def _in_folder(system: Any, folder: str, top: bool) -> list[str]:
    """A folder's files but for its documents, and the tables in the folders below it."""
    files = []
    for entry in system.ls(folder, detail=True):
        path = entry["name"].rstrip("/")
        name = _COMPRESSED.sub("", PurePosixPath(path).name.lower())
        if path == folder.rstrip("/") or not _shown(path) or _NOT_DATA.fullmatch(name):
            continue
        if entry["type"] == "directory":
            files += _in_folder(system, path, top=False)
        elif top or name.endswith(_TABLES):
            files.append(path)
    return files


def _shown(path: str) -> bool:
    """Not one of the files that macOS and Excel leave beside the real ones."""
    return not PurePosixPath(path).name.startswith((".", "~$"))


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Name the file in the errors of the libraries that read it."""
    label = source.label if isinstance(source, File) else "the DataFrame"
    broken = OSError, EOFError, csv.Error, zipfile.BadZipFile, zlib.error, CalamineError
    try:
        yield
    except ConnectionError:
        raise
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"Cannot read {label} ({error}). Workers read the files themselves: put them on S3, "
            "or on a file system that they all mount at that path."
        ) from None
    except (*broken, pa.ArrowException) as error:
        if lacks_room(error):  # The readings are put aside as they are read.
            raise
        raise ValueError(
            f"Cannot read {label}: {error}. Is it complete, and of the kind that its name says?"
        ) from None


@dataclass(frozen=True)
class Request:
    """What to look for in a file."""

    wanted: Wanted
    encoding: str
    advice: str  # for when it is not there
    # The names for a NetCDF file's time and station, if such a file is in order.
    axes: tuple[str | None, str | None] | None = None


def tables(source: Source, request: Request, tally: Tally) -> Iterator[Sheet]:
    """The tables in a source. Each must be read before the next is asked for."""
    if isinstance(source, pd.DataFrame):
        yield read_frame(source)
        return
    others, count = [], 0
    system, path = (source.system, source.path) if source.system else filesystem(source.path)
    opener = partial(system.open, path, "rb")
    for found in _from_file(source.label, opener, request, tally):
        if isinstance(found, Sheet):
            count += 1
            yield found
        else:
            others.append(found)
    if not count:
        cause = f"{others[0]} {request.advice}" if others else f"{source.label} holds no table."
        raise ValueError(cause)
    if others:
        tally.warn("skipped", f"A part of a workbook or an archive was not read. {others[0]}")


def _from_file(label: str, opener: Opener, request: Request, tally: Tally) -> Iterator[Found]:
    name, wanted = PurePosixPath(label).name, request.wanted
    kind = _COMPRESSED.sub("", name.lower())
    if kind != name.lower():
        opener = partial(_decompressed, opener, infer_compression(name))
    found: Iterable[Found]
    if kind.endswith(".zip"):
        found = _from_archive(label, opener, request, tally)
    elif kind.endswith(_WORKBOOKS):
        found = read_workbook(label, opener, wanted, tally)
    elif kind.endswith(_PARQUET):
        found = [read_parquet(label, opener)]
    elif kind.endswith(_NETCDF) and request.axes:
        found = read_netcdf(label, opener, *request.axes)
    else:
        try:
            found = [read_delimited(label, opener, wanted, request.encoding, tally)]
        except NoHeaderError as error:
            found = [error]
    for table in found:
        if isinstance(table, Sheet):
            table.holders += [PurePosixPath(name[: len(kind)]).stem, name]
        yield table


@contextmanager
def _decompressed(opener: Opener, compression: str) -> Iterator[IO[bytes]]:
    with opener() as raw, compr[compression](raw, mode="rb") as file:
        yield file


def _from_archive(label: str, opener: Opener, request: Request, tally: Tally) -> Iterator[Found]:
    with opener() as raw, zipfile.ZipFile(raw) as archive:
        for member in sorted(filter(_shown, archive.namelist())):
            if _COMPRESSED.sub("", member.lower()).endswith(_TABLES):
                open_member = partial(archive.open, member)
                yield from _from_file(f"{label}/{member}", open_member, request, tally)


def read_delimited(
    source: str, opener: Opener, wanted: Wanted, encoding: str, tally: Tally
) -> Sheet:
    with _text(source, opener, encoding) as file:
        head = [_line(file, source) for _ in range(HEAD_LINES)]
    head[0] = head[0].lstrip("\ufeff")
    _utf8("".join(head), source, 1, encoding)
    hidden, stop = 0, None
    if choice := _choose_table(source, opener, encoding, head):
        choice.report(source, "line", tally)
        hidden, stop = choice.kept.start - choice.title_lines, choice.kept.stop
        with _text(source, opener, encoding) as file:
            top = list(islice(islice(file, choice.kept.start, stop), HEAD_LINES))
        _utf8("".join(top), source, choice.kept.start + 1, encoding)
        head = head[: choice.title_lines] + top
    words = {fold(name).partition(" ")[0] for names in wanted for name in names}
    mentions = re.compile("|".join(map(re.escape, sorted(words)))).search
    separators = {
        number: _separator(head[number : number + 10])
        for number, line in enumerate(head)
        if mentions(line.casefold())
    }
    rows = {number: next(_rows(head[number:], mark), []) for number, mark in separators.items()}
    start = pick_header(rows.items(), wanted)
    if start is None:
        filled = [line for line in head if line.strip()] or [""]
        mark = _separator(filled[len(filled) // 2 :][:10])
        raise no_header(source, list(_rows(head, mark)), wanted)
    separator = separators[start]
    reader = _rows(head[start:], separator)
    names = next(reader)
    skip = hidden + start + reader.line_num
    # Rows often end in a separator that the header lacks. The last column takes any surplus.
    width = max(len(names), len(next(reader, [])))
    names += [""] * (width + 1 - len(names))
    blocks = partial(_blocks, source, opener, encoding, separator, skip, stop, names)
    return Sheet(
        source,
        names,
        blocks,
        [next(_rows([line], separator), []) for line in head[:start]],
        separator,
    )


def _choose_table(source: str, opener: Opener, encoding: str, head: list[str]) -> Choice | None:
    """The table to read, if the file is a download from Open-Meteo that has several."""
    if not (title := next(filter(MARK.search, head), None)):
        return None
    with _text(source, opener, encoding) as file:
        return choose(iter(partial(_line, file, source), ""), _separator([title]))


@contextmanager
def _text(source: str, opener: Opener, encoding: str) -> Iterator[IO[str]]:
    # Bytes that do not decode are let through, so that `_utf8` can say which line they are on.
    with opener() as raw, io.TextIOWrapper(raw, encoding, errors="surrogateescape") as file:
        try:
            yield file
        except UnicodeError:
            raise _wrong_encoding(source, encoding) from None


def _wrong_encoding(place: str, encoding: str) -> ValueError:
    return ValueError(
        f"{place} is not {encoding} text. Name its encoding, such as encoding='cp1252' "
        "(Western European Windows and Latin-1), 'utf-16' or 'gb18030'."
    )


def _utf8(text: str, source: str, first: int, encoding: str) -> bytes:
    try:
        if (position := text.find("\0")) < 0:
            return text.encode()
    except UnicodeEncodeError as error:
        position = error.start
    line = first + text.count("\n", 0, position)
    raise _wrong_encoding(f"{source}, line {line}", encoding)


def _line(file: IO[str], source: str) -> str:
    line = file.readline(MAX_LINE + 1)
    if len(line) > MAX_LINE:
        raise ValueError(f"{source} has a line of over {MAX_LINE:,} characters: is it a table?")
    return line


def _separator(lines: list[str]) -> str:
    """The separator of a table that starts at the first line."""
    present = [mark for mark in _SEPARATORS if mark in lines[0]]
    if len(present) < 2:
        return present[0] if present else ","
    import clevercsv  # Slow to import, and only some files get this far.

    dialect = clevercsv.Detector().detect("".join(lines)[: 2**16], delimiters=present)
    return (dialect and dialect.delimiter) or present[0]


def _rows(lines: list[str], separator: str) -> "Reader":
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _blocks(
    source: str,
    opener: Opener,
    encoding: str,
    separator: str,
    skip: int,
    stop: int | None,
    names: list[str],
) -> Iterator[Block]:
    """The rows after the first `skip` lines, up to line `stop` or else to the end."""
    with _text(source, opener, encoding) as file:
        for _ in range(skip):
            file.readline()
        first = skip + 1
        while text := file.read(BLOCK_CHARACTERS) + _line(file, source):
            # A quoted cell may hold line breaks, and must not be cut in two.
            quotes = text.count('"')
            rest: list[str] = []
            while quotes % 2 and len(rest) < 100 and (line := _line(file, source)):
                quotes += line.count('"')
                rest.append(line)
            text = "".join([text, *rest]).removesuffix("\n") + "\n"
            lines = text.count("\n")
            if stop is not None and first + lines > stop + 1:
                if not (lines := stop + 1 - first):
                    return
                text = "\n".join(text.split("\n", lines)[:lines]) + "\n"
            block = _parse(_utf8(text, source, first, encoding), separator, names, first)
            if len(block.lines) != lines:
                _renumber(block, source, separator)
            yield block
            first += lines


def _parse(data: bytes, separator: str, header: list[str], first: int) -> Block:
    width = len(header) - 1
    ragged: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        ragged[row.number - 1] = row.text
        return "skip"

    names = [str(column) for column in range(width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, "string")),
    )
    columns = [
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for column in table.columns
    ]
    columns.append(pa.repeat("", len(table)))
    positions = np.arange(len(table) + len(ragged))
    if not ragged:
        return Block(columns, first + positions)
    rows = [next(_rows([text], separator), []) for text in ragged.values()]
    short = frozenset(
        first + at for at, row in zip(ragged, rows, strict=True) if any(header[len(row) :])
    )
    padded = [[*(row + [""] * width)[:width], " ".join(row[width:])] for row in rows]
    order = np.argsort(np.concatenate([np.delete(positions, list(ragged)), list(ragged)]))
    columns = [
        pa.concat_arrays([column, pa.array(cells, pa.string())]).take(order)
        for column, cells in zip(columns, zip(*padded, strict=True), strict=True)
    ]
    return Block(columns, first + positions, short)


def _renumber(block: Block, source: str, separator: str) -> None:
    """Allow for cells that span lines, and refuse a stray quote that has swallowed rows."""
    breaks = sum(pc.count_substring(column, "\n").to_numpy() for column in block.columns)
    block.lines = block.lines + np.cumsum(breaks) - breaks
    # The header's separators, less those that rows are apt to leave off.
    least = max(1, (len(block.columns) - 2) * 2 // 3)
    row_like = re.compile(rf"\n(?=.*\d)(?:[^\n{separator}]*[{separator}](?! \D)){{{least}}}")
    for position in np.flatnonzero(breaks):
        if any(row_like.search(column[position].as_py()) for column in block.columns):
            raise ValueError(
                f"{source}, line {block.lines[position]}: a quotation mark is not closed, so the "
                "rows after it would be lost. Close it or remove it."
            )


def read_workbook(label: str, opener: Opener, wanted: Wanted, tally: Tally) -> Iterator[Found]:
    with opener() as raw:
        if raw.seek(0, os.SEEK_END) > MAX_WORKBOOK_BYTES:
            raise ValueError(f"{label} is over {MAX_WORKBOOK_BYTES >> 20} MB. Save it as CSV.")
        raw.seek(0)
        book = CalamineWorkbook.from_filelike(raw)
    for name in book.sheet_names:
        source = f"{label}, sheet {name!r}"
        rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        head = [[_cell_text(cell) for cell in row] for row in rows[:HEAD_LINES]]
        hidden, lines = 0, (_as_line(row) for row in rows)
        if any(MARK.search(" ".join(row)) for row in head) and (choice := choose(lines, "\t")):
            choice.report(source, "row", tally)
            hidden, rows = choice.kept.start - choice.title_lines, rows[: choice.kept.stop]
            top = rows[choice.kept.start :][:HEAD_LINES]
            head = head[: choice.title_lines] + [list(map(_cell_text, row)) for row in top]
        start = pick_header(enumerate(head), wanted)
        if start is not None:
            blocks = partial(_workbook_blocks, rows, hidden + start + 1)
            holders = [name] if len(book.sheet_names) > 1 and name[:5] != "Sheet" else []
            title = head[:start]
            yield Sheet(source, head[start], blocks, title, line_word="row", holders=holders)
        elif rows:
            yield no_header(source, head, wanted)


def _as_line(row: list[Any]) -> str:
    return "\t".join(" ".join(_cell_text(cell).split()) for cell in row)


def _cell_text(cell: Any) -> str:
    if isinstance(cell, float):
        text = repr(cell).removesuffix(".0")
        # A fourth decimal place, so that 1.234 is never taken for a thousand and more.
        return text + "0" if text[-4:-3] == "." and "e" not in text else text
    if isinstance(cell, dt.timedelta):  # 24:00
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(cell)


def _workbook_blocks(rows: list[list[Any]], skip: int) -> Iterator[Block]:
    size = max(1, BLOCK_CELLS // len(rows[0]))
    for start in range(skip, len(rows), size):
        part = rows[start : start + size]
        columns = [
            pa.array(map(_cell_text, cells), pa.string()) for cells in zip(*part, strict=True)
        ]
        yield Block(columns, start + 1 + np.arange(len(part)))


def _plain(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        return column.dictionary_decode()
    if pa.types.is_decimal(column.type):  # Cast directly, it can miss the nearest float.
        return column.cast(pa.string()).cast(pa.float64())
    if pa.types.is_nested(column.type) or pa.types.is_duration(column.type):
        cells = [None if cell is None else _cell_text(cell) for cell in column.to_pylist()]
        return pa.array(cells, pa.string())
    return column.cast(pa.string()) if pa.types.is_null(column.type) else column


def read_parquet(label: str, opener: Opener) -> Sheet:
    with opener() as raw:
        names = pyarrow.parquet.read_schema(raw).names
    kept = [name for name in names if not name.startswith("__index_level_")]

    def blocks() -> Iterator[Block]:
        with opener() as raw:
            first, size = 1, max(1, BLOCK_CELLS // len(names))
            for batch in pyarrow.parquet.ParquetFile(raw).iter_batches(size, use_threads=False):
                yield Block([_plain(batch[name]) for name in kept], first + np.arange(len(batch)))
                first += len(batch)

    return Sheet(label, kept, blocks, line_word="row")


def read_frame(frame: pd.DataFrame) -> Sheet:
    if isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None:
        frame = frame.rename_axis("time")
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame

    def arrow(column: pd.Series) -> pa.Array:
        if column.dtype == object:  # It may mix numbers and text, which Arrow refuses.
            column = column.map(_cell_text, na_action="ignore")
        array = pa.array(column, from_pandas=True)
        return _plain(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)

    def blocks() -> Iterator[Block]:
        size = max(1, BLOCK_CELLS // max(1, frame.shape[1]))
        for start in range(0, len(frame), size):
            part = frame.iloc[start : start + size]
            yield Block([arrow(cells) for _, cells in part.items()], start + np.arange(len(part)))

    return Sheet("the DataFrame", list(map(str, frame.columns)), blocks, line_word="row")

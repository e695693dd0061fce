"""CSV and its relatives, read in blocks of bounded size."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from zsr_dask.io.ingest.sheet import HEAD_LINES, Block, Sheet, Wanted, fold, no_header, pick_header

if TYPE_CHECKING:
    from _csv import Reader

BLOCK_CHARACTERS = 2**22
MAX_LINE = 2**20
_SEPARATORS = ",;\t|"

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def read_delimited(source: str, opener: Opener, wanted: Wanted, encoding: str) -> Sheet:
    with _text(source, opener, encoding) as file:
        head = [_line(file, source) for _ in range(HEAD_LINES)]
    head[0] = head[0].lstrip("\ufeff")
    _utf8("".join(head), source, 1, encoding)
    words = {fold(name).partition(" ")[0] for choice in wanted for name in choice}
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
    skip = start + reader.line_num
    # Rows often end in a separator that the header lacks. The last column takes any surplus.
    width = max(len(names), len(next(reader, [])))
    names += [""] * (width + 1 - len(names))
    blocks = partial(_blocks, source, opener, encoding, separator, skip, names)
    return Sheet(
        source,
        names,
        blocks,
        [next(_rows([line], separator), []) for line in head[:start]],
        separator,
    )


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
    source: str, opener: Opener, encoding: str, separator: str, skip: int, names: list[str]
) -> Iterator[Block]:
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
            block = _parse(_utf8(text, source, first, encoding), separator, names, first)
            lines = text.count("\n")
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

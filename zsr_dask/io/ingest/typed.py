"""Tables whose cells have types: workbooks, Parquet files and DataFrames."""

import datetime as dt
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from python_calamine import CalamineWorkbook

from zsr_dask.io.ingest.delimited import Opener
from zsr_dask.io.ingest.sheet import (
    BLOCK_CELLS,
    HEAD_LINES,
    Block,
    NoHeaderError,
    Sheet,
    Wanted,
    no_header,
    pick_header,
)

MAX_WORKBOOK_BYTES = 200 * 2**20


def read_workbook(label: str, opener: Opener, wanted: Wanted) -> Iterator[Sheet | NoHeaderError]:
    with opener() as raw:
        if raw.seek(0, os.SEEK_END) > MAX_WORKBOOK_BYTES:
            raise ValueError(f"{label} is over {MAX_WORKBOOK_BYTES >> 20} MB. Save it as CSV.")
        raw.seek(0)
        book = CalamineWorkbook.from_filelike(raw)
    for name in book.sheet_names:
        source = f"{label}, sheet {name!r}"
        rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        head = [[_cell_text(cell) for cell in row] for row in rows[:HEAD_LINES]]
        start = pick_header(enumerate(head), wanted)
        if start is not None:
            blocks = partial(_workbook_blocks, rows, start + 1)
            holders = [name] if len(book.sheet_names) > 1 and name[:5] != "Sheet" else []
            title = head[:start]
            yield Sheet(source, head[start], blocks, title, line_word="row", holders=holders)
        elif rows:
            yield no_header(source, head, wanted)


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

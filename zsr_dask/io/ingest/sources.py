"""From paths, globs, URLs and DataFrames to the tables in them."""

import csv
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any, TypeAlias

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from fsspec.compression import compr
from fsspec.utils import infer_compression
from python_calamine import CalamineError

from zsr_dask._checks import without_secrets
from zsr_dask._files import filesystem
from zsr_dask.io.ingest.delimited import Opener, read_delimited
from zsr_dask.io.ingest.netcdf import read_netcdf
from zsr_dask.io.ingest.sheet import NoHeaderError, Sheet, Wanted
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.ingest.typed import read_frame, read_parquet, read_workbook

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz)$")
_PARQUET, _NETCDF = (".parquet", ".pq"), (".nc", ".nc4", ".cdf")
_TABLES = (".csv", ".tsv", ".txt", ".dat", ".zip", *_WORKBOOKS, *_PARQUET, *_NETCDF)

# A table, or the reason why a worksheet or a member of an archive is not one.
Found = Sheet | NoHeaderError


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
        if system.isfile(path):
            paths = [path]
        else:
            listed = system.glob(f"{path}/*" if system.isdir(path) else path, detail=True)
            paths = [
                name for name, f in listed.items() if f["type"] != "directory" and _shown(name)
            ]
        if not paths:
            raise FileNotFoundError(f"No file matches {without_secrets(text)}.")
        for path in sorted(paths):
            url = system.unstrip_protocol(path)
            label = without_secrets(url.removeprefix("file://"))
            on_s3 = text.startswith("s3://")
            found[system, path] = File(None if on_s3 else system, url if on_s3 else path, label)
    return list(found.values())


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
    for found in _from_file(source.label, opener, request):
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


def _from_file(label: str, opener: Opener, request: Request) -> Iterator[Found]:
    name, wanted = PurePosixPath(label).name, request.wanted
    kind = _COMPRESSED.sub("", name.lower())
    if kind != name.lower():
        opener = partial(_decompressed, opener, infer_compression(name))
    found: Iterable[Found]
    if kind.endswith(".zip"):
        found = _from_archive(label, opener, request)
    elif kind.endswith(_WORKBOOKS):
        found = read_workbook(label, opener, wanted)
    elif kind.endswith(_PARQUET):
        found = [read_parquet(label, opener)]
    elif kind.endswith(_NETCDF) and request.axes:
        found = read_netcdf(label, opener, *request.axes)
    else:
        try:
            found = [read_delimited(label, opener, wanted, request.encoding)]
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


def _from_archive(label: str, opener: Opener, request: Request) -> Iterator[Found]:
    with opener() as raw, zipfile.ZipFile(raw) as archive:
        for member in sorted(filter(_shown, archive.namelist())):
            if _COMPRESSED.sub("", member.lower()).endswith(_TABLES):
                yield from _from_file(f"{label}/{member}", partial(archive.open, member), request)

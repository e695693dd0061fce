"""Chunks as bytes. They are ordinary zarr chunks, coded here at a fraction of zarr's overhead."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any

import google_crc32c
import numpy as np
from icechunk import IcechunkError, IcechunkStore
from numcodecs import blosc
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync

# Longer chunks read faster, but an append rewrites the last chunk of every series.
LENGTH = 2**15

# The row of a (time,) variable, which belongs to no target.
SHARED = -1

PROTOTYPE = default_buffer_prototype()


def codecs(dtype: np.dtype) -> list[Any]:
    """The zarr codecs that `encode` applies. LZ4 decodes three times as fast as Zstandard."""
    compressor = BloscCodec(typesize=dtype.itemsize, cname="lz4", clevel=5, shuffle="shuffle")
    return [compressor, Crc32cCodec()]


def key(name: str, row: int, number: int) -> str:
    return f"{name}/c/{number}" if row == SHARED else f"{name}/c/{row}/{number}"


def _checksum(data: bytes | np.ndarray) -> bytes:
    return google_crc32c.value(data).to_bytes(4, "little")


def encode(values: np.ndarray) -> bytes:
    data = blosc.compress(values, b"lz4", 5, blosc.SHUFFLE)
    return data + _checksum(data)


def decode(data: np.ndarray, out: np.ndarray) -> None:
    if _checksum(body := data[:-4]) != data[-4:].tobytes():
        raise ValueError("its checksum is wrong")
    blosc.decompress(body, out)


def _together(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    async def gather() -> list[Any]:
        return await asyncio.gather(*calls, return_exceptions=True)

    return sync(gather())


def fetch(store: IcechunkStore, keys: list[str]) -> list[np.ndarray | BaseException | None]:
    """For each key its bytes, None if there is no such chunk, or why it cannot be read."""
    try:
        # One call for all is far quicker, but does not say which chunk failed, or why.
        found: list[Any] = sync(store.get_partial_values(PROTOTYPE, [(key, None) for key in keys]))
    except (TypeError, IcechunkError):
        found = _together(store.get(key, PROTOTYPE) for key in keys)
    return [item.as_numpy_array() if isinstance(item, PROTOTYPE.buffer) else item for item in found]


def put(store: IcechunkStore, chunks: dict[str, bytes | None]) -> None:
    """Write the chunks, and delete those given as None."""
    wrap = PROTOTYPE.buffer.from_bytes
    for outcome in _together(
        store.delete(key) if data is None else store.set(key, wrap(data))
        for key, data in chunks.items()
    ):
        if isinstance(outcome, BaseException):
            raise outcome

"""Reading and writing a variable's long chunks, of which a fit or an append touches thousands.

Indexing a zarr array does the same in over twice the time, most of which goes on handing each
chunk between threads. This applies the two codecs that every store has: Blosc, then CRC32C.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np
import zarr
from fsspec.asyn import get_loop, sync
from numcodecs import Blosc
from zarr.abc.store import Store
from zarr.buffer import default_buffer_prototype

_CHECKSUM_BYTES = 4

# Chunks as they are stored, by key. None is a chunk of gaps, which a store leaves out.
Encoded = dict[str, bytes | None]


def read_row(array: zarr.Array, positions: Sequence[tuple[int, ...] | None]) -> np.ndarray:
    """The values of the chunks at these positions in the array's grid, end to end.

    A chunk that is not there gives gaps, and so does None. One that is damaged raises ValueError.
    """
    keys = [_key(array, position) for position in positions if position]

    async def fetch() -> list[Any]:
        prototype = default_buffer_prototype()
        return await asyncio.gather(*(array.store.get(key, prototype) for key in keys))

    values = np.empty((len(positions), array.chunks[-1]), array.dtype)
    # In fsspec's event loop, since a notebook's thread has one running already.
    fetched = iter(sync(get_loop(), fetch))
    for chunk, position in zip(values, positions, strict=True):
        stored = next(fetched) if position else None
        chunk[:] = np.nan if stored is None else _decoded(stored.as_numpy_array(), values.dtype)
    return values.ravel()


def encode(array: zarr.Array, position: tuple[int, ...], values: np.ndarray) -> Encoded:
    """A chunk that begins with these values, and has gaps after them."""
    key = _key(array, position)
    if np.isnan(values).all():
        return {key: None}
    chunk = np.empty(array.chunks[-1], array.dtype.newbyteorder("<"))
    chunk[: len(values)], chunk[len(values) :] = values, np.nan
    codec: Any = array.compressors[0]
    settings = codec.to_dict()["configuration"]
    body = Blosc(settings["cname"], settings["clevel"], Blosc.SHUFFLE).encode(chunk)
    return {key: body + google_crc32c.value(body).to_bytes(_CHECKSUM_BYTES, "little")}


def send(store: Store, chunks: Encoded) -> None:
    """Put chunks into a store, all at once."""
    as_buffer = default_buffer_prototype().buffer.from_bytes

    async def put() -> list[Any]:
        calls = [
            store.delete(key) if data is None else store.set(key, as_buffer(data))
            for key, data in chunks.items()
        ]
        # Every call ends before an error is raised, so that none writes during the cleaning up.
        return await asyncio.gather(*calls, return_exceptions=True)

    for outcome in sync(get_loop(), put):
        if isinstance(outcome, BaseException):
            raise outcome


def _key(array: zarr.Array, position: tuple[int, ...]) -> str:
    return f"{array.path}/{array.metadata.encode_chunk_key(position)}"


def _decoded(stored: np.ndarray, dtype: np.dtype) -> np.ndarray:
    body, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:].tobytes()
    if google_crc32c.value(body).to_bytes(_CHECKSUM_BYTES, "little") != checksum:
        raise ValueError("its checksum is wrong")
    return np.frombuffer(Blosc().decode(body), dtype.newbyteorder("<"))

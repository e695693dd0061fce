"""Reading a variable's long chunks. A fit may do so at every pass, so it has to be quick.

Indexing a zarr array gives the same values in over twice the time, most of which goes on handing
each chunk between threads. This undoes the two codecs that every store has: Blosc, then CRC32C.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np
import zarr
from fsspec.asyn import get_loop, sync
from numcodecs import Blosc
from zarr.buffer import default_buffer_prototype

_CHECKSUM_BYTES = 4


def read_row(array: zarr.Array, positions: Sequence[tuple[int, ...]]) -> np.ndarray:
    """The values of the chunks at these positions in the array's grid, end to end.

    A chunk that is not there gives gaps. One that is damaged raises ValueError.
    """
    keys = [f"{array.path}/{array.metadata.encode_chunk_key(at)}" for at in positions]

    async def fetch() -> list[Any]:
        prototype = default_buffer_prototype()
        return await asyncio.gather(*(array.store.get(key, prototype) for key in keys))

    values = np.empty((len(keys), array.chunks[-1]), array.dtype)
    # In fsspec's event loop, since a notebook's thread has one running already.
    for chunk, stored in zip(values, sync(get_loop(), fetch), strict=True):
        chunk[:] = np.nan if stored is None else _decoded(stored.as_numpy_array(), values.dtype)
    return values.ravel()


def _decoded(stored: np.ndarray, dtype: np.dtype) -> np.ndarray:
    body, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:].tobytes()
    if google_crc32c.value(body).to_bytes(_CHECKSUM_BYTES, "little") != checksum:
        raise ValueError("its checksum is wrong")
    return np.frombuffer(Blosc().decode(body), dtype.newbyteorder("<"))

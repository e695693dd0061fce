"""A worker's memory: room for large matrices, and reuse of freed pages."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Condition

_changed = Condition()
_reserved = 0


@contextmanager
def reserve(nbytes: int, room: int) -> Iterator[None]:
    """Wait until `nbytes` more fit in this process's `room`, and hold them."""
    global _reserved
    with _changed:
        _changed.wait_for(lambda: _reserved == 0 or _reserved + nbytes <= room)
        _reserved += nbytes
    try:
        yield
    finally:
        with _changed:
            _reserved -= nbytes
            _changed.notify_all()


@cache
def reuse_freed_pages() -> None:
    """Let glibc keep about one batch of freed memory, on a worker with Dask's default setting.

    That setting returns every array to the system at once, and faulting the pages back in then
    takes 40% of each pass. Any other value of it is the user's choice, and stands.
    """
    if platform.libc_ver()[0] == "glibc" and os.environ.get("MALLOC_TRIM_THRESHOLD_") == "65536":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, mebibytes in (trim_threshold, 128), (top_pad, 64), (mmap_threshold, 16):
            ctypes.CDLL(None).mallopt(option, mebibytes * 2**20)

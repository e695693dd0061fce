"""Keeping the threads of one worker from holding more large matrices than it has room for."""

from collections.abc import Iterator
from contextlib import contextmanager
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

"""One BLAS thread per task, so that worker threads do not oversubscribe the cores."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock

from threadpoolctl import ThreadpoolController

_lock = Lock()
_limit = ExitStack()
_holders = 0


@cache
def _controller() -> ThreadpoolController:
    # Finding the loaded libraries takes milliseconds, too long to repeat in every task.
    return ThreadpoolController().select(user_api="blas")


def _give_up_control() -> None:
    # In threadpoolctl 3.8, the thread that sets OpenBLAS's limit is the only one heard until it
    # leaves a `with` block of limits. The first task in and the last out may be on two threads.
    with _controller().limit():
        pass


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is per process, so the last task out restores it."""
    global _holders
    with _lock:
        if _holders == 0:
            _limit.callback(_controller().limit(limits=1).restore_original_limits)
            _give_up_control()
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _limit.close()
                _give_up_control()

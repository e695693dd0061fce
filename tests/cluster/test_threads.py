from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from zsr_dask.cluster.executor import one_blas_thread


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_has_one_thread_until_the_last_task_ends():
    with threadpool_limits(2):
        first, second = one_blas_thread(), one_blas_thread()
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert blas_threads() == {1}
        second.__exit__(None, None, None)
        assert blas_threads() == {2}


@pytest.fixture
def two_blas_threads():
    """BLAS as a user's process starts: with several threads, and no Python thread in charge."""

    def set_in_passing(limits):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(threadpool_limits, limits, "blas").result()

    before = max(blas_threads())
    set_in_passing(2)
    assert blas_threads() == {2}
    yield
    set_in_passing(before)


def test_a_task_on_any_thread_can_be_the_last_to_end(two_blas_threads):
    first, second = one_blas_thread(), one_blas_thread()
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(first.__enter__).result()
        other.submit(second.__enter__).result()
        one.submit(first.__exit__, None, None, None).result()
        assert blas_threads() == {1}
        other.submit(second.__exit__, None, None, None).result()
        assert blas_threads() == {2}
        # The pools' threads live on, and the user's own limits must still take effect.
        with threadpool_limits(1):
            assert blas_threads() == {1}

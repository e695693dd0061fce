from functools import partial

import numpy as np
import pytest

from zsr_dask.cluster.cache import Batch, BatchCache
from zsr_dask.cluster.passes import run_in_step
from zsr_dask.cluster.runner import LocalRunner
from zsr_dask.data.blocking import plain_blocks
from zsr_dask.solvers.blocks import Query, Selection


def outputs(blocks):
    return (np.concatenate([block.y for block in blocks]),)


def run(*queries):
    def asking(query):
        return (yield query)

    rows = [(np.zeros((1, 1)), np.array([float(n)]), np.array([n]), None) for n in range(19)]
    batches = [
        Batch(partial(plain_blocks, *row), range(n, n + 1), 8, True) for n, row in enumerate(rows)
    ]
    everything = Selection(np.arange(19), np.array([True]))
    return run_in_step(
        BatchCache(LocalRunner(), batches), [(everything, asking(q)) for q in queries]
    )


def test_added_and_joined_answers_share_a_pass():
    (total,), (joined,) = run(Query(outputs, additive=True), Query(outputs))
    assert total.tolist() == [171]
    assert joined.tolist() == list(range(19))


def test_a_batchs_error_survives_the_adding():
    with pytest.raises(ZeroDivisionError):
        run(Query(lambda blocks: (np.array([1 / (int(blocks[0].y[0]) - 7)]),), additive=True))

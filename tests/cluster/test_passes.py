from functools import partial

import numpy as np
import pytest

from zsr_dask.cluster.executor import LocalExecutor
from zsr_dask.cluster.passes import Batch, BatchCache, run_together
from zsr_dask.data.loading import plain_blocks
from zsr_dask.solvers.blocks import Cells, Pass, add


def outputs(blocks):
    return (np.concatenate([block.y for block in blocks]),)


def run(*queries):
    def asking(query):
        return (yield query)

    rows = [(np.zeros((1, 1)), np.array([float(n)]), np.array([n]), None) for n in range(19)]
    batches = [
        Batch(partial(plain_blocks, *row), range(n, n + 1), 8, True) for n, row in enumerate(rows)
    ]
    everything = Cells(np.arange(19), np.array([True]))
    return run_together(
        BatchCache(LocalExecutor(), batches), [(everything, asking(q)) for q in queries]
    )


def test_added_and_joined_answers_share_a_pass():
    (total,), (joined,) = run(Pass(outputs, combine=add), Pass(outputs))
    assert total.tolist() == [171]
    assert joined.tolist() == list(range(19))


def test_a_batchs_error_survives_the_adding():
    with pytest.raises(ZeroDivisionError):
        run(Pass(lambda blocks: (np.array([1 / (int(blocks[0].y[0]) - 7)]),), combine=add))

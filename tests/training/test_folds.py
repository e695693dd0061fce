import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zsr_dask as zsr
from tests.networks import no2_problem
from tests.oracles import network


@settings(max_examples=30)
@given(k=st.integers(2, 5), m=st.integers(5, 12), n=st.integers(5, 40), seed=st.integers(0, 99))
def test_folds_partition_targets_and_times_evenly(k, m, n, seed):
    folds = zsr.ZeroShotKFold(k, seed=seed).split(zsr.Problem.from_arrays(*network(m, n)))
    assert len(folds) == k
    for kind, size in ("targets", m), ("times", n):
        tests = [getattr(fold, f"test_{kind}") for fold in folds]
        assert sorted(np.concatenate(tests)) == list(range(size))
        assert np.ptp([len(test) for test in tests]) <= 1
        for fold, test in zip(folds, tests, strict=True):
            assert sorted([*test, *getattr(fold, f"train_{kind}")]) == list(range(size))


@pytest.mark.parametrize(("block", "hours"), [(None, 168), ("2D", 48), (12, 12)])
def test_time_is_dealt_in_whole_blocks(small_network, block, hours):
    for fold in zsr.ZeroShotKFold(time_block=block).split(no2_problem(small_network)):
        assert set(np.bincount(fold.test_times // hours)) == {0, hours}


def test_folds_follow_the_seed_and_not_the_order_of_targets(small_network):
    def tested(data, seed):
        folds = zsr.ZeroShotKFold(seed=seed).split(no2_problem(data))
        return [set(data.target.values[fold.test_targets]) for fold in folds]

    assert tested(small_network, 0) == tested(small_network.isel(target=slice(None, None, -1)), 0)
    assert tested(small_network, 0) != tested(small_network, 1)


def test_predefined_folds_never_test_negative_numbers():
    problem = zsr.Problem.from_arrays(*network(3, 4))
    first, _ = zsr.PredefinedFolds([0, 1, -1], [1, 0, -1, 0]).split(problem)
    assert [part.tolist() for part in vars(first).values()] == [[1, 2], [0, 2], [0], [1, 3]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: zsr.ZeroShotKFold(1), "at least 2"),
        (lambda: zsr.ZeroShotKFold(10), "at least 10 targets with readings, and there are 9"),
        (lambda: zsr.ZeroShotKFold(time_block="50D"), "3 blocks of time, and there are 2"),
        (lambda: zsr.ZeroShotKFold(time_block="weekly"), "duration such as"),
        (lambda: zsr.PredefinedFolds([0, 1], [0, 1]), r"\(9, 2016\), but the folds \(2, 2\)"),
        (lambda: zsr.PredefinedFolds([0.5], [0]), "whole numbers"),
    ],
)
def test_bad_folds_say_what_they_need(small_network, make, message):
    with pytest.raises(ValueError, match=message):
        make().split(no2_problem(small_network))

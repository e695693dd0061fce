import numpy as np
import pytest

import zsr_dask as zsr
from zsr_dask.kernels.gram import phi


def arrays(family, **options):
    problem = zsr.artificial_problem(family, 12, 3, n_instances=30, n_features=4, **options)
    table = problem.data.to_dataframe(["target", "time"]).to_numpy()
    return table[:, :4], table[:, 4:7], table[:, 7]


def misfit(columns, y):
    return np.abs(columns @ np.linalg.lstsq(columns, y)[0] - y).max()


@pytest.mark.parametrize("family", "RS")
def test_seeded_draws_from_the_papers_range(family):
    x, s, y = arrays(family)
    for values in x, s:
        assert 1 <= np.abs(values).min() <= np.abs(values).max() < 2
        assert 0.3 < np.mean(values > 0) < 0.7
    assert np.array_equal(y, arrays(family)[2])
    assert not np.array_equal(y, arrays(family, seed=1)[2])


def test_r_is_bilinear_and_s_is_linear_only_within_a_target():
    x, s, y = arrays("R")
    assert misfit(phi(x, s), y) < 1e-10
    x, s, y = arrays("S")
    assert misfit(phi(x, s), y) > 1e-3
    assert misfit(phi(x, np.eye(12).repeat(30, axis=0)), y) < 1e-10


def test_one_prototype_makes_all_targets_alike():
    assert np.ptp(arrays("S", n_prototypes=1)[2].reshape(12, 30), axis=0).max() < 1e-12


def test_bad_arguments():
    with pytest.raises(ValueError, match="no family 'T'"):
        zsr.artificial_problem("T")
    with pytest.raises(ValueError, match="n_side must be"):
        zsr.artificial_problem("R", 5, 0)

import numpy as np
import pytest

import zsr_dask as zsr
from tests import oracles
from zsr_dask.selection.auto import _Climb

KERNEL = ["kernel_x", "bandwidth_x", "relevance", "output_transform"]


def test_it_finds_a_curved_signal_within_its_budget_and_says_what_it_chose(tmp_path):
    X, S, _ = oracles.network(12, 200)
    truth = np.sin(2 * X[..., 0]) * (2 + S[:, :1]) + X[..., 1]
    Y = truth + 0.1 * np.random.default_rng(1).normal(size=truth.shape)
    model = zsr.AutoDSIL(4, 60).fit(problem := zsr.Problem.from_arrays(X[:9], S[:9], Y[:9]))
    assert len(model.tuning_[KERNEL].drop_duplicates()) == 4
    assert model.best_params_["kernel_x"] != "linear"
    assert f"C={model.best_params_['C']}" in repr(model)

    model.save(tmp_path / "m.zsr")
    sites = zsr.Problem.from_arrays(X[9:], S[9:])
    found = zsr.load_model(tmp_path / "m.zsr").predict_interval(sites).prediction
    assert np.mean((found - truth[9:]) ** 2) < 0.05 * truth.var()
    np.testing.assert_allclose(
        zsr.DSIL(**model.best_params_).fit(problem).predict(sites), found, atol=1e-6
    )


def test_it_tunes_inside_each_outer_fold():
    X, S, Y = oracles.network(9, 90)
    cv = zsr.PredefinedFolds([0] * 3 + [-1] * 6, [0] * 30 + [-1] * 60)
    before = zsr.cross_validate(zsr.AutoDSIL(2, 30), zsr.Problem.from_arrays(X, S, Y), cv=cv)
    assert before.folds.kernel_x[0] == "linear"
    Y[:3], Y[:, :30] = 99, -5
    after = zsr.cross_validate(zsr.AutoDSIL(2, 30), zsr.Problem.from_arrays(X, S, Y), cv=cv)
    assert after.tuning.equals(before.tuning)
    np.testing.assert_array_equal(after.predictions, before.predictions)


def test_a_few_days_are_enough_to_fit():
    data = zsr.synthetic_network(n_targets=4, days=6)
    model = zsr.AutoDSIL(1).fit(zsr.Problem(data, "NO2", ["wind_speed", zsr.Calendar()]))
    assert model.tuning_.relative_mse.min() < 100


def test_it_takes_no_grid_and_no_plain_rows():
    X, S, Y = oracles.network()
    with pytest.raises(ValueError, match="give it no grid"):
        zsr.search(zsr.AutoDSIL(), zsr.Problem.from_arrays(X, S, Y), {"budget": [2]})
    with pytest.raises(TypeError, match="Give it a Problem"):
        zsr.AutoDSIL().fit(X[0], Y[0])


@pytest.mark.parametrize(
    ("losses", "settled"),
    [
        ({0: [1, 1, 1, 1], 0.01: [1, 1, 1, 1]}, 0.1),
        # A mean loss of 0.5, with a standard error of 0.87.
        ({0: [1, 1, 1, 1], 0.01: [2, -1, 2, -1]}, 0.01),
        ({0: [2, -1, 2, -1], 0.01: [2, -1, 2, -1]}, 0),
        # A mean loss of 0.5, with a standard error of 0.29.
        ({0: [1, 0, 1, 0], 0.01: [1, 0, 1, 0]}, 0.1),
    ],
)
def test_it_settles_on_the_least_side_scale_within_one_standard_error(losses, settled):
    grid = _Climb.__new__(_Climb)
    grid.points = [
        {"side_scale": scale, "kernel_s": "linear", "bandwidth_s": None} for scale in (0, 0.01, 0.1)
    ]
    best = np.array([10.0, 30, 20, 50])
    mse = {0: best + losses[0], 1: best + losses[0.01], 2: best}
    assert grid.points[grid.settle(2, mse)]["side_scale"] == settled

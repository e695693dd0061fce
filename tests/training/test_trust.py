import warnings

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from scipy.stats import norm
from sklearn.base import clone

import zsr_dask as zsr
from tests import oracles
from tests.networks import no2_problem, no_computing
from zsr_dask.analysis.importance import permutation_importance
from zsr_dask.training.predictor import Calibration

SQUARED = zsr.DSIL(loss="squared", side_scale=1)


def test_quantiles_follow_the_predicted_level_and_count_targets_equally():
    rng = np.random.default_rng(0)
    predicted = rng.uniform(10, 100, 200_000)
    errors = predicted * rng.normal(0, 0.1, 200_000)
    calibration = Calibration.of(predicted, errors, np.zeros(200_000), None)
    at = np.array([20.0, 50, 90])
    upper = at + calibration.errors(at, np.array([0.95]))[:, 0]
    np.testing.assert_allclose(upper, at * norm(1, 0.1).ppf(0.95), 0.01)
    errors = np.repeat([1.0, 5], [900, 9])
    uneven = Calibration.of(np.zeros(909), errors, np.repeat([0, 1], [900, 9]), None)
    assert uneven.errors(np.zeros(1), np.array([0.45, 0.55])).tolist() == [[1, 5]]


def test_intervals_cover_new_targets_whose_own_bias_dwarfs_the_noise():
    X, S, Y = oracles.network(400, 30, noise=0.1)
    Y += np.random.default_rng(1).normal(size=(400, 1))
    problem = zsr.Problem.from_arrays(X[:200], S[:200], Y[:200])
    model = zsr.calibrate(clone(SQUARED).fit(problem), problem)
    for level in 0.5, 0.9:
        found = model.predict_interval(zsr.Problem.from_arrays(X[200:], S[200:]), level)
        inside = (found.lower <= Y[200:]) & (found.upper >= Y[200:])
        assert inside.mean() == pytest.approx(level, abs=0.06)


def test_intervals_are_lazy_saved_and_never_negative(small_store, tmp_path):
    problem = no2_problem(zsr.open_store(small_store))
    model = clone(SQUARED).fit(problem)
    with pytest.raises(ValueError, match=r"zsr\.calibrate"):
        model.predict_interval(problem)
    with pytest.raises(ValueError, match="that the model was trained on"):
        zsr.calibrate(model, zsr.Problem(problem.data, "rain", ["temperature"]))
    zsr.calibrate(model, problem).save(tmp_path / "m.zsr")
    with no_computing():
        found = (loaded := zsr.load_model(tmp_path / "m.zsr")).predict_interval(problem)
    np.testing.assert_array_equal(found.prediction, model.predict(problem))
    assert found.lower.min() == 0
    assert (found.upper - found.lower).min() >= 0
    with pytest.raises(ValueError, match="between 0 and 1"):
        loaded.predict_interval(problem, 90)


def test_the_area_of_applicability_is_casts():
    X, S, Y = oracles.network(30, 10)
    model = clone(SQUARED).fit(zsr.Problem.from_arrays(X, S * [1, 1000], Y))
    new = np.array([S[3], S[5] + 0.01, [9, 0]])
    sites = zsr.Problem.from_arrays(X[0], new * [1, 1000])
    known, asked = S / S.std(axis=0), new / S.std(axis=0)
    own = np.sort(cdist(known, known))[:, 1] / pdist(known).mean()
    low, high = np.percentile(own, [25, 75])
    found = model.applicability(sites)
    np.testing.assert_allclose(
        found.dissimilarity, cdist(asked, known).min(1) / pdist(known).mean()
    )
    np.testing.assert_allclose(found.threshold, min(own.max(), high + 1.5 * (high - low)))
    assert found.nearest.tolist()[:2] == ["3", "5"]
    with pytest.warns(UserWarning, match="area of applicability: '2'"):
        assert model.predict(sites).applicable.values.tolist() == [True, True, False]
    with warnings.catch_warnings(action="error"):
        model.predict(sites.data.isel(target=[0, 1]))


def test_importance_matches_the_closed_form_of_a_linear_signal():
    X, S, _ = oracles.network(150, 150)
    Y = 2 * X[..., 0] + X[..., 1] + S[:, :1] + np.random.default_rng(1).normal(size=(150, 150))
    result = zsr.cross_validate(SQUARED, problem := zsr.Problem.from_arrays(X, S, Y))
    found = permutation_importance(problem, result._folds, result.models)
    # Scrambling a term of variance v adds 2v to a noise variance of 1.
    expected = {"x0": 800, "x1": 200, "x2": 0, "s0": 200 * S[:, 0].var(), "s1": 0}
    assert found.importance.to_dict() == pytest.approx(expected, rel=0.12, abs=2)
    assert found.kind[["x0", "s0"]].tolist() == ["feature", "side"]

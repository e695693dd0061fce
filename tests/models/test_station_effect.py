"""The process across stations against a dense Gaussian process, and what it gives a model."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import zsr_dask as zsr
from zsr_dask.kernels.functions import Kernel
from zsr_dask.stations import process as stations

pytestmark = pytest.mark.filterwarnings("ignore:Outside the area")
SHARES = [0, 0.2, 0.4, 0.6, 0.8, 0.9, 0.97, 0.997]


def dense(points, values, noise, new, widths):
    """The mean and variance at new points, averaged over the RBF's width and ρ by the evidence."""
    m, both, models = len(points), np.vstack([points, new]), []
    ones = np.ones(m)
    for width in widths:
        for share in SHARES:
            prior = share * np.exp(-cdist(both, both, "sqeuclidean") / (2 * width**2))
            prior += (1 - share) * np.eye(len(both))
            seen, cross = prior[:m, :m] + np.diag(noise), prior[m:, :m]
            inverse = np.linalg.inv(seen)
            total = ones @ inverse @ ones
            level = ones @ inverse @ values / total
            square = (values - level) @ inverse @ (values - level)
            evidence = (np.linalg.det(seen) * total * square ** (m - 1)) ** -0.5
            left = (
                1 - np.diag(cross @ inverse @ cross.T) + (1 - cross @ inverse @ ones) ** 2 / total
            )
            mean = level + cross @ inverse @ (values - level)
            models.append((evidence, mean, left * square / (m - 1)))
    evidence, means, variances = map(np.array, zip(*models, strict=True))
    weights = evidence / evidence.sum()
    return weights @ means, weights @ (variances + (means - weights @ means) ** 2)


def process_and_oracle(seed, m):
    rng, widths = np.random.default_rng(seed), [0.7, 2]
    points, new = rng.normal(size=(m, 2)), rng.normal(size=(4, 2))
    values = np.sin(points) * [1, 0.5] + 0.5 * rng.normal(size=(m, 2))
    noise, kernels = rng.random(m) / 3, [(Kernel("rbf", w), np.ones(2, bool)) for w in widths]
    process = stations.StationProcess.fit(points, values, noise, kernels)
    expected = np.stack([dense(points, own, noise, new, widths) for own in values.T], axis=-1)
    return np.array([process.mean(new), process.variance(new)]), expected


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(2, 14))
def test_the_posterior_is_that_of_a_dense_process(seed, m):
    # Models with under a ten-thousandth of the best one's weight are dropped.
    np.testing.assert_allclose(*process_and_oracle(seed, m), atol=2e-4)


def test_landmarks_come_close_to_the_dense_process(monkeypatch):
    monkeypatch.setattr(stations, "_EXACT", 60)
    np.testing.assert_allclose(*process_and_oracle(0, 80), atol=0.02)


def planted(count, effect, descriptors=1, steps=200, seed=0):
    """Each station reads 50, plus 3x, plus `effect` of its description, plus noise."""
    rng = np.random.default_rng(seed)
    x, side = rng.normal(size=(count, steps, 1)), rng.normal(size=(count, descriptors))
    y = 50 + 3 * x[..., 0] + effect(side, rng)[:, None] + rng.normal(size=(count, steps))
    return zsr.Problem.from_arrays(x, side, y).data


def held_out(data, count):
    side = [name for name in data if name.startswith("s")]
    problem = zsr.Problem(data.isel(target=slice(count)), "y", ["x0"], side)
    new = data.isel(target=slice(count, None))
    return zsr.DSIL(loss="squared").fit(problem).predict_interval(new), new.y


@pytest.mark.parametrize("descriptors", [1, 200])
def test_a_description_that_tells_is_used(descriptors):
    data = planted(100, lambda side, _: 5 * np.tanh(side[:, 0]), descriptors)
    found, true = held_out(data, 80)
    assert ((found.prediction - true) ** 2).mean() < 1.3


def test_one_that_tells_nothing_is_ignored_and_the_sites_own_error_is_covered():
    found, true = held_out(planted(240, lambda side, rng: 5 * rng.normal(size=len(side)), 3), 40)
    assert found.prediction.mean("time").std() < 1
    assert 0.82 < ((found.lower <= true) & (true <= found.upper)).mean() < 0.96


def test_two_stations_give_a_sound_prediction_and_a_wide_interval():
    found, true = held_out(planted(30, lambda side, _: 5 * side[:, 0], 4), 2)
    assert abs(found.prediction.mean("time") - 50).max() < 10
    assert ((found.lower <= true) & (true <= found.upper)).mean() > 0.5


def test_a_training_station_is_predicted_with_its_own_effect():
    data = planted(8, lambda side, rng: 5 * rng.normal(size=len(side)))
    model = zsr.DSIL(loss="squared").fit(zsr.Problem(data, "y", ["x0"], ["s0"]))
    xr.testing.assert_allclose(
        model.predict(data).mean("time").variable, data.y.mean("time").variable, atol=0.2
    )

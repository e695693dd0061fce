"""The process of levels, against dense algebra and against data drawn from its own prior."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stations.oracle import dense, kernel
from zsr_dask.data.sites import median_distance
from zsr_dask.stations import process
from zsr_dask.stations.covariance import (
    Covariance,
    Points,
    _derivatives,
    learn_covariance,
    prior_of,
)
from zsr_dask.stations.pathwise import LevelDraws
from zsr_dask.stations.process import Process

GROUPS = np.array([0, 1, 1, 2])


def drawn(seed, count, draws=1):
    """Sites in a square of 10 km, and covariances from the prior."""
    rng, numbers = np.random.default_rng(seed), np.arange(count)
    descriptors = rng.normal(size=(count, 4)) / [1, 2**0.5, 2**0.5, 1]
    points = Points(descriptors, rng.uniform(0, 10, (count, 2)), numbers, numbers)
    prior = prior_of(GROUPS, 0.2, median_distance(points.positions))
    expected = np.array([1.0, 0, 0, 0]), np.array([-2, 2])
    return points, Covariance(rng.multivariate_normal(*prior, draws), GROUPS, 0.04, *expected), rng


def values_of(points, covariance, rng):
    return np.linalg.cholesky(kernel(covariance, 0, points, points)) @ rng.normal(size=len(points))


def measured(seed, count, draws):
    """A process with noise and a bias that every other measurement shares, and five new sites."""
    points, covariance, rng = drawn(seed, count + 5, draws)
    values, noise = values_of(points, covariance, rng)[:count] + 3, rng.uniform(0, 0.01, count)
    bias = 0.2 * (np.arange(count)[:, None] % 2)
    return Process.of(covariance, points[:count], values, noise, bias), points[count:]


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(2, 14))
def test_the_posterior_is_that_of_a_dense_process(seed, count):
    fitted, new = measured(seed, count, 3)
    mean, covariance = dense(fitted, new)
    np.testing.assert_allclose(np.hstack(fitted.at(new)).T, [mean, covariance.diagonal()], 1e-5)


def test_landmarks_and_neighbours_come_close_to_the_dense_process(monkeypatch):
    monkeypatch.setattr(process, "EXACT", 100)
    fitted, new = measured(0, 500, 2)
    (mean, variance), (expected, covariance) = fitted.at(new), dense(fitted, new)
    assert (abs(mean[:, 0] - expected) < 0.2 * np.sqrt(covariance.diagonal())).all()
    np.testing.assert_allclose(variance[:, 0], covariance.diagonal(), rtol=0.05)


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_the_gradient_is_that_of_the_likelihood(seed):
    points, covariance, rng = drawn(seed, 12)
    points.positions[1] = points.positions[0] + 0.01
    values, known = values_of(points, covariance, rng), 0.01 * np.eye(12) + 1

    def likelihood(change):
        moved = replace(covariance, parameters=covariance.parameters + change)
        matrix = kernel(moved, 0, points, points) + known
        return -(np.linalg.slogdet(matrix)[1] + values @ np.linalg.solve(matrix, values)) / 2

    expected = [(likelihood(step) - likelihood(-step)) / 2e-5 for step in 1e-5 * np.eye(13)]
    (found,) = _derivatives(covariance, points, values, known)[0]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(("count", "networks"), [(5, 60), (100, 12)])
def test_data_drawn_from_the_model_is_covered_at_the_stated_level(count, networks):
    inside = []
    for seed in range(networks):
        points, covariance, rng = drawn(seed, count + 50)
        values, exact = values_of(points, covariance, rng), (np.zeros(count), np.empty((count, 0)))
        seen = values[:count], *exact
        learned = learn_covariance(points[:count], GROUPS, *seen, spread=0.2)
        mean, variance = Process.of(learned, points[:count], *seen).at(points[count:])
        inside.append(abs(values[count:] - mean[:, 0]) < 1.645 * np.sqrt(variance[:, 0]))
    assert 0.86 < np.mean(inside) < 0.94


@pytest.mark.parametrize("seed", range(3))
def test_joint_draws_have_the_moments_of_the_dense_process(seed):
    fitted, new = measured(seed, 30, 6)
    # One pair is next door, one is down the road, and all are new to the process.
    new.positions[[1, 3]] = new.positions[[0, 2]] + [[0.01], [0.3]]
    new.descriptors[[1, 3]] = new.descriptors[[0, 2]]
    new = replace(new, sites=np.full(5, -1), places=np.full(5, -1))
    drawn = LevelDraws(fitted, 6000, seed).at(new, np.random.default_rng(0))
    mean, covariance = dense(fitted, new)
    deviation = np.sqrt(covariance.diagonal())
    assert (abs(drawn.mean(axis=0) - mean) < 0.05 * deviation).all()
    np.testing.assert_allclose(drawn.std(axis=0), deviation, rtol=0.08)
    np.testing.assert_allclose(
        np.corrcoef(drawn.T), covariance / np.outer(deviation, deviation), atol=0.1
    )


def test_every_draw_passes_through_an_exact_measurement():
    points, covariance, rng = drawn(0, 8, 2)
    values = values_of(points, covariance, rng)
    fitted = Process.of(covariance, points, values, np.zeros(8), np.empty((8, 0)))
    np.testing.assert_allclose(LevelDraws(fitted, 5, 0).at(points, rng) - values, 0, atol=1e-3)

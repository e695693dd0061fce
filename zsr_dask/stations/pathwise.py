"""Joint draws of sites' levels from their posterior, at any number of sites.

A draw of the prior is a sum of random waves, so it can be read at any site without the others. The
posterior mean of what that draw misses at the measured sites then makes it a draw of the posterior.
This is the pathwise conditioning of Wilson and co-workers (2021).
"""

from dataclasses import replace

import numpy as np
from scipy.stats import chi2

from zsr_dask.kernels.features import strips
from zsr_dask.stations.covariance import Covariance, Points
from zsr_dask.stations.process import Process

# The waves of each term: over all the draws of the covariance, and for each one at least.
_WAVES, _LEAST_WAVES = 768, 32
# For departures: the waves of each term, and the most sites that stand for the network.
_DEPARTURE_WAVES, _NETWORK = 192, 64


class LevelDraws:
    """`count` joint draws of the levels, which take the draws of the covariance in turn."""

    def __init__(self, process: Process, count: int, seed: int) -> None:
        rng, covariance, points = np.random.default_rng(seed), process.covariance, process.points
        self._count, each = count, -(-count // len(covariance))
        self._order = rng.permutation(len(covariance))
        waves = max(_WAVES // len(covariance), _LEAST_WAVES)
        self._priors = [
            _Prior(covariance[[draw]], points, waves, each, rng) for draw in range(len(covariance))
        ]
        shared = rng.standard_normal((len(covariance), process.shared_errors.shape[1], each))
        noise = rng.standard_normal((len(covariance), len(points), each))
        seen = np.array([prior.at(points, rng) for prior in self._priors])
        seen += process.shared_errors @ shared + np.sqrt(process.noise)[:, None] * noise
        self._missed = process.mean_given(process.values - seen)

    def at(self, points: Points, rng: np.random.Generator) -> np.ndarray:
        """The levels over (draw, site). `rng` gives what no two sites share, so each part of a map
        needs one of its own."""
        levels = np.empty((self._count, len(points)))
        for strip in strips(len(points), 256):
            some = points[strip]
            drawn = np.array([prior.at(some, rng) for prior in self._priors]) + self._missed(some)
            levels[:, strip] = (
                drawn[self._order].transpose(2, 0, 1).reshape(-1, len(some))[: self._count]
            )
        return levels


class Departures:
    """Standard normal errors that sites share as much as they share their levels beforehand.

    They are departures from the measured sites' mean, since the network's own level is no error of
    any site's. There are `count` draws of each of any number of independent sets.
    """

    def __init__(self, process: Process, count: int, seed: int) -> None:
        parameters = process.covariance.parameters.mean(axis=0, keepdims=True)
        self._covariance = replace(process.covariance, parameters=parameters)
        self._measured, self._count, self._seed = process.points, count, seed
        self._network = process.points[:: -(-len(process.points) // _NETWORK)]

    def at(self, points: Points, sets: int, rng: np.random.Generator) -> np.ndarray:
        """Over (set, site, draw). `rng` is as for `LevelDraws.at`."""
        covariance, network = self._covariance, self._network
        variance = covariance.diagonal(points)[0] - 2 * covariance(points, network)[0].mean(axis=1)
        deviation = np.sqrt((variance + covariance(network, network).mean()).clip(1e-100))
        errors = np.empty((sets, len(points), self._count))
        for number, values in enumerate(errors):
            shared = np.random.default_rng([self._seed, 1, number])
            prior = _Prior(covariance, self._measured, _DEPARTURE_WAVES, self._count, shared)
            values[:] = prior.at(points, rng) - prior.at(network, shared).mean(axis=0)
        return errors / deviation[:, None]


class _Prior:
    """Some draws of the prior, under one draw of its covariance."""

    def __init__(
        self,
        covariance: Covariance,
        measured: Points,
        waves: int,
        count: int,
        rng: np.random.Generator,
    ) -> None:
        self._covariance, self._origin = covariance, measured.positions.mean(axis=0)
        (length, far, near), described = covariance.lengths[0], len(covariance.groups)
        placed = measured.positions.shape[1]
        # Short waves are rare in the prior, but they are all that is left among dense measurements.
        steps = (np.arange(waves) + rng.uniform(size=waves)) / waves
        shares = steps**2 / (steps**2).sum()

        def frequencies(columns: int, freedom: int, quantiles: np.ndarray) -> np.ndarray:
            """Of a Matérn kernel with ν = freedom / 2 and a length of 1: Student's t."""
            return rng.standard_normal((columns, waves)) / np.sqrt(
                chi2.ppf(quantiles, freedom) / freedom
            )

        none, nowhere = np.zeros((described, waves)), np.zeros((placed, waves))
        alike = frequencies(described, 3, rng.uniform(size=waves)) / length
        self._frequencies = np.block(
            [
                [frequencies(described, 3, steps**3) / length, none, none, alike],
                [
                    nowhere,
                    *(frequencies(placed, 1, steps**3) / reach for reach in (far, near)),
                    frequencies(placed, 1, steps**3) / covariance.own_range,
                ],
            ]
        )
        linear, *variances, self._instrument = covariance.variances[0]
        self._unplaced = 0 if placed else variances[3]
        sizes = np.sqrt(np.outer(variances * np.array([described > 0, *[placed > 0] * 3]), shares))
        self._amplitudes = (rng.standard_normal((2, 4, waves, count)) * sizes[..., None]).astype(
            "f4"
        )
        self._slopes = np.sqrt(linear) * rng.standard_normal((described, count))
        self._of_sites, self._of_places = (
            rng.standard_normal((numbers.max() + 1, count))
            for numbers in (measured.sites, measured.places)
        )

    def at(self, points: Points, rng: np.random.Generator) -> np.ndarray:
        """Over (site, draw)."""
        (weighted,), (local,) = (
            self._covariance.weighted(points),
            self._covariance.local_scales(points),
        )
        phases = np.hstack([weighted, points.positions - self._origin]) @ self._frequencies
        phases = (phases - 2 * np.pi * np.rint(phases / (2 * np.pi))).astype("f4")
        phases = phases.reshape(len(points), 4, -1).swapaxes(0, 1)
        terms = np.cos(phases) @ self._amplitudes[0] + np.sin(phases) @ self._amplitudes[1]
        alone = self._instrument + self._covariance.further_variances(points) / local**2
        own = terms[3] + np.sqrt(alone)[:, None] * _white(self._of_sites, points.sites, rng)
        if self._unplaced:
            own += np.sqrt(self._unplaced) * _white(self._of_places, points.places, rng)
        return weighted @ self._slopes + terms[:3].sum(axis=0) + local[:, None] * own


def _white(known: np.ndarray, numbers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Standard normal values for each site: those that are `known`, or else new ones."""
    values = rng.standard_normal((len(numbers), known.shape[1]))
    measured = (numbers >= 0) & (numbers < len(known))
    values[measured] = known[numbers[measured]]
    return values

"""The area of applicability of Meyer and Pebesma (2021), as the R package CAST computes it."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist, pdist

from zsr_dask.data.sites import number_places
from zsr_dask.kernels.features import varies


def applicability(
    training: np.ndarray,
    sites: np.ndarray,
    places: np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> pd.DataFrame:
    """For each row of `sites`, the nearest training row, the dissimilarity index and its threshold.

    The index is the distance to the nearest training target in standardised side information, over
    the mean distance between training targets. The threshold is the upper whisker of the training
    targets' own indices, each taken without itself. Instruments that share a number in `places`
    count as one target. `weights` multiply the columns in place of standardising them.
    """
    first = _first_at_each(places, len(training))
    known, asked, alike = _scaled(training, sites, first, weights)
    nearest, index, threshold = np.zeros(len(sites), int), np.zeros(len(sites)), 0.0
    if known.size:
        index, nearest = KDTree(known).query(asked)
        threshold = whisker(KDTree(known[first]).query(known[first], k=2)[0][:, 1])
    index = np.where(alike, index, np.inf)
    return pd.DataFrame({"nearest": nearest, "dissimilarity": index, "threshold": threshold})


def dissimilarities(
    training: np.ndarray, sites: np.ndarray, places: np.ndarray | None = None
) -> np.ndarray:
    """The index from each row of `sites` to every training row, and not only to the nearest."""
    known, asked, alike = _scaled(training, sites, _first_at_each(places, len(training)))
    return np.where(alike[:, None], cdist(asked, known), np.inf)


def remote(stations: np.ndarray, sites: np.ndarray, geographic: bool) -> np.ndarray:
    """Which positions are further from every station than any station is from its nearest other."""
    tree = KDTree(stations := stations[_first_at_each(number_places(stations, geographic), 0)])
    return tree.query(sites)[0] > tree.query(stations, k=2)[0][:, 1].max() * (1 + 1e-9)


def whisker(distances: np.ndarray) -> float:
    """The greatest distance that would not be an outlier among these."""
    low, high = np.quantile(distances, [0.25, 0.75])
    return float(min(high + 1.5 * (high - low), distances.max()))


def _first_at_each(places: np.ndarray | None, count: int) -> np.ndarray:
    return np.arange(count) if places is None else np.sort(np.unique(places, return_index=True)[1])


def _scaled(
    training: np.ndarray, sites: np.ndarray, first: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, ...]:
    """Both in the index's units, and which sites agree with training where that never varied."""
    variance = training[first].var(axis=0)
    differ = varies(training[first].mean(axis=0), variance)
    factors = variance[differ] ** -0.5 if weights is None else weights[differ]
    known, asked = (s[:, differ] * factors for s in (training, sites))
    ordered = known[first][np.lexsort(known[first].T)] if differ.any() else known
    mean = pdist(ordered[:: -(-len(ordered) // 3000)]).mean() if differ.any() else 1
    # Training says nothing about a change in what it never saw vary.
    alike = np.isclose(sites[:, ~differ], training[0, ~differ], rtol=1e-6, atol=1e-15).all(axis=1)
    return known / mean, asked / mean, alike

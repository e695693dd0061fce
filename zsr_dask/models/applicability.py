"""The area of applicability of Meyer and Pebesma (2021), as the R package CAST computes it."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist, pdist


def applicability(training: np.ndarray, sites: np.ndarray) -> pd.DataFrame:
    """For each row of `sites`, the nearest training row, the dissimilarity index and its threshold.

    The index is the distance to the nearest training target in standardised side information, over
    the mean distance between training targets. The threshold is the upper whisker of the training
    targets' own indices, each taken without itself.
    """
    known, asked, alike = _scaled(training, sites)
    nearest, index, threshold = np.zeros(len(sites), int), np.zeros(len(sites)), 0.0
    if known.size:
        index, nearest = (tree := KDTree(known)).query(asked)
        threshold = whisker(tree.query(known, k=2)[0][:, 1])
    index = np.where(alike, index, np.inf)
    return pd.DataFrame({"nearest": nearest, "dissimilarity": index, "threshold": threshold})


def dissimilarities(training: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """The index from each row of `sites` to every training row, and not only to the nearest."""
    known, asked, alike = _scaled(training, sites)
    return np.where(alike[:, None], cdist(asked, known), np.inf)


def remote(stations: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Which positions are further from every station than any station is from its nearest other."""
    tree = KDTree(stations)
    return tree.query(sites)[0] > tree.query(stations, k=2)[0][:, 1].max() * (1 + 1e-9)


def whisker(distances: np.ndarray) -> float:
    """The greatest distance that would not be an outlier among these."""
    low, high = np.quantile(distances, [0.25, 0.75])
    return float(min(high + 1.5 * (high - low), distances.max()))


def _scaled(training: np.ndarray, sites: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both in the index's units, and which sites agree with training where that never varied."""
    varies = np.ptp(training, axis=0) > 0
    known, asked = (s[:, varies] / training[:, varies].std(axis=0) for s in (training, sites))
    mean = pdist(known[:: -(-len(known) // 3000)]).mean() if varies.any() else 1
    # Training says nothing about a change in what it never saw vary.
    alike = np.isclose(sites[:, ~varies], training[0, ~varies], rtol=1e-9, atol=0).all(axis=1)
    return known / mean, asked / mean, alike

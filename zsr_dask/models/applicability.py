"""The area of applicability of Meyer and Pebesma (2021), as the R package CAST computes it."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist


def applicability(training: np.ndarray, sites: np.ndarray) -> pd.DataFrame:
    """For each row of `sites`, the nearest training row, the dissimilarity index and its threshold.

    The index is the distance to the nearest training target in standardised side information, over
    the mean distance between training targets. The threshold is the upper whisker of the training
    targets' own indices, each taken without itself.
    """
    varies = np.ptp(training, axis=0) > 0
    nearest, index, threshold = np.zeros(len(sites), int), np.zeros(len(sites)), 0.0
    if varies.any():
        known, asked = (s[:, varies] / training[:, varies].std(axis=0) for s in (training, sites))
        tree, mean = KDTree(known), pdist(known[:: -(-len(known) // 3000)]).mean()
        distance, nearest = tree.query(asked)
        own = tree.query(known, k=2)[0][:, 1] / mean
        low, high = np.quantile(own, [0.25, 0.75])
        index, threshold = distance / mean, min(high + 1.5 * (high - low), own.max())
    # Training says nothing about a change in what it never saw vary.
    alike = np.isclose(sites[:, ~varies], training[0, ~varies], rtol=1e-9, atol=0).all(axis=1)
    index = np.where(alike, index, np.inf)
    return pd.DataFrame({"nearest": nearest, "dissimilarity": index, "threshold": threshold})

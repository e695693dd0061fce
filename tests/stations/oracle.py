"""The covariance of docs/method.md and its posterior, in plain NumPy."""

import numpy as np
from scipy.spatial.distance import cdist


def kernel(covariance, draw, a, b):
    *variances, length, far, near, growth = np.exp(covariance.parameters[draw, :10])
    relevance = np.exp(covariance.parameters[draw, 10:])
    x, y = (p.descriptors * np.sqrt(relevance / relevance.sum())[covariance.groups] for p in (a, b))
    apart, km = np.sqrt(3) * cdist(x, y) / length, cdist(a.positions, b.positions)
    matern = (1 + apart) * np.exp(-apart)
    levels = (np.clip(p.descriptors @ covariance.expected, *covariance.bounds) for p in (a, b))
    local = np.outer(*(growth**level for level in levels))
    terms = [x @ y.T, matern, np.exp(-km / far), np.exp(-km / near)]
    terms += [local * matern * np.exp(-km / covariance.own_range), local * (km == 0)]
    return np.tensordot(variances, terms, 1)


def dense(process, new):
    """The mean and covariance at new sites, by universal kriging under each draw."""
    seen, ones, means, covariances = process.points, np.ones(len(process.points)), [], []
    errors = np.diag(process.noise) + process.shared_errors @ process.shared_errors.T
    for draw in range(len(process.covariance)):
        inverse = np.linalg.inv(kernel(process.covariance, draw, seen, seen) + errors)
        cross = kernel(process.covariance, draw, new, seen)
        rest, total = 1 - cross @ inverse @ ones, ones @ inverse @ ones
        weights = cross @ inverse + np.outer(rest, ones @ inverse) / total
        means.append(weights @ process.values[:, 0])
        left = kernel(process.covariance, draw, new, new) - cross @ inverse @ cross.T
        covariances.append(left + np.outer(rest, rest) / total)
    return np.mean(means, axis=0), np.mean(covariances, axis=0) + np.cov(
        means, rowvar=False, ddof=0
    )

"""Estimating one site's series from its neighbours' readings, which have gaps.

`readings` is (neighbour, time), nearest first. A time without any reading gives NaN.
"""

import numpy as np

# Further neighbours are screened off by these, and get almost no weight.
KRIGED = 16


def inverse_distance(readings: np.ndarray, away: np.ndarray, power: float) -> np.ndarray:
    """The mean weighted by 1/distance^power. A neighbour at distance 0 takes all the weight."""
    present = ~np.isnan(readings)
    relative = np.maximum(away / (away.max(initial=0) or 1), 1e-12)
    weights = np.exp(np.minimum(-power * np.log(relative), 600))
    total = weights @ present
    return weights @ np.where(present, readings, 0) / np.where(total > 0, total, np.nan)


def kriged(readings: np.ndarray, away: np.ndarray, apart: np.ndarray, nugget: float) -> np.ndarray:
    """Ordinary kriging with the variogram nugget + distance, on the neighbours present each time.

    Unlike inverse distances, it counts a cluster of neighbours as little more than one.
    """
    count, present = len(away), ~np.isnan(readings)
    _, first, pattern = np.unique(
        2 ** np.arange(count) @ present, return_index=True, return_inverse=True
    )
    system = np.ones((count + 1, count + 1))
    system[:count, :count] = 1 + apart / nugget
    np.fill_diagonal(system, 0)
    # An absent neighbour's equation becomes "its weight is 0".
    used = np.column_stack([present.T[first], present.any(axis=0)[first]])
    systems = np.where(used[:, :, None] & used[:, None, :], system, np.eye(count + 1))
    wanted = used * np.append(1 + away / nugget, 1)
    weights = np.linalg.solve(systems, wanted[..., None])[:, :count, 0]
    estimate = np.einsum("tn,nt->t", weights[pattern], np.where(present, readings, 0))
    return np.where(present.any(axis=0), estimate, np.nan)

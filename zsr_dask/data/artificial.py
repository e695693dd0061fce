"""The paper's artificial data: noise-free lines whose coefficients depend on side information."""

import numpy as np
from scipy.spatial.distance import cdist

from zsr_dask._checks import check_choice, check_count
from zsr_dask.data.problem import Problem


def artificial_problem(
    family: str = "R",
    n_targets: int = 50,
    n_side: int = 5,
    *,
    n_instances: int = 500,
    n_features: int = 50,
    n_prototypes: int = 10,
    seed: int = 0,
) -> Problem:
    """A problem with y = Σᵢ αᵢ(s) xᵢ + β, whose targets all share their instances.

    Every random number is uniform on (−2, −1] ∪ [1, 2).

    Parameters
    ----------
    family : {"R", "S"}
        In R each αᵢ is linear in s, as DSIL supposes. In S it is a mean of random numbers, weighted
        by the distances from s to `n_prototypes` random points: Manhattan for every other αᵢ, and
        Euclidean for the rest.

    Examples
    --------
    >>> artificial_problem("S", n_targets=5, n_side=1, n_features=2)
    <Problem: 'y' at 5 targets × 500 times, from ['x0', 'x1'] and side information ['s0']>
    """
    check_choice("family", family, ["R", "S"])
    sizes = {
        "n_targets": n_targets,
        "n_side": n_side,
        "n_instances": n_instances,
        "n_features": n_features,
        "n_prototypes": n_prototypes,
    }
    for name, size in sizes.items():
        check_count(name, size, least=1)
    rng = np.random.default_rng(seed)

    def draw(*shape: int) -> np.ndarray:
        return rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape)

    x, side = draw(n_instances, n_features), draw(n_targets, n_side)
    if family == "R":
        slopes = side @ draw(n_side, n_features) + draw(n_features)
    else:
        prototypes, slopes = draw(n_prototypes, n_side), np.empty((n_targets, n_features))
        values = draw(n_prototypes, n_features)
        for first, metric in enumerate(["cityblock", "euclidean"]):
            distance = cdist(side, prototypes, metric)
            slopes[:, first::2] = distance @ values[:, first::2] / distance.sum(axis=1)[:, None]
    return Problem.from_arrays(x, side, slopes @ x.T + draw(1))

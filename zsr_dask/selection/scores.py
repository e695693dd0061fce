"""The scores of a fit on a fold's test block."""

from typing import NamedTuple

import numpy as np

from zsr_dask.models.subset import Subset


class Scores(NamedTuple):
    """`mse` and `baseline_mse` pool the test rows. `relative_mse` counts each target equally."""

    mse: float
    baseline_mse: float
    relative_mse: float


def score(train: Subset, test: Subset, squared_errors: np.ndarray) -> Scores:
    """Compare each test target's errors with those of the mean of the training targets' means."""
    moments = test.moments
    constant = train.moments.mean[:, -1].mean()
    baseline = moments.scatter[:, -1, -1] + moments.weight * (moments.mean[:, -1] - constant) ** 2
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = (squared_errors / moments.weight).sum() / (baseline / moments.weight).sum()
    total = moments.weight.sum()
    return Scores(
        float(squared_errors.sum() / total), float(baseline.sum() / total), float(100 * ratio)
    )

"""The six methods that the paper compares."""

from typing import Any

from zsr_dask.models.baseline import Baseline
from zsr_dask.models.dsil import DSIL
from zsr_dask.models.per_target import MPLC, SimilarityRegressor
from zsr_dask.training.estimator import Estimator

PAPER_GRID = {"C": [1e-3, 1e-2, 1e-1, 1, 10, 100, 1000]}


def paper_models(**params: Any) -> dict[str, Estimator]:
    """The paper's six methods under its names, each with these parameters, for `compare`.

    >>> paper_models(loss="squared")["SR_M"]
    SimilarityRegressor(loss='squared', metric='manhattan')
    """
    return {
        "BL_L": Baseline("linear", **params),
        "BL_Q": Baseline("quadratic", **params),
        "SR_E": SimilarityRegressor("euclidean", **params),
        "SR_M": SimilarityRegressor("manhattan", **params),
        "MPLC": MPLC(**params),
        "DSIL": DSIL(**params),
    }

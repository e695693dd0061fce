"""The six methods that the paper compares."""

from typing import Any

from zsr_dask._checks import unknown_name
from zsr_dask.models.baseline import Baseline
from zsr_dask.models.dsil import DSIL
from zsr_dask.models.per_target import MPLC, SimilarityRegressor
from zsr_dask.training.estimator import Estimator

PAPER_GRID = {"C": [1e-3, 1e-2, 1e-1, 1, 10, 100, 1000]}


def paper_models(**params: Any) -> dict[str, Estimator]:
    """The six methods that the paper compares, for `compare`.

    Parameters
    ----------
    **params : given to each method that has them, such as `loss` or `C`. DSIL is the paper's, with
        `side_scale=1.0`, unless that is given.

    Returns
    -------
    Unfitted models by the paper's names: BL_L, BL_Q, SR_E, SR_M, MPLC and DSIL.

    Examples
    --------
    >>> paper_models(loss="squared")["SR_M"]
    SimilarityRegressor(loss='squared', metric='manhattan')
    """
    models: dict[str, Estimator] = {
        "BL_L": Baseline("linear"),
        "BL_Q": Baseline("quadratic"),
        "SR_E": SimilarityRegressor("euclidean"),
        "SR_M": SimilarityRegressor("manhattan"),
        "MPLC": MPLC(),
        "DSIL": DSIL(side_scale=1.0),
    }
    # The rivals' `kernel` and `metric` are what their names stand for.
    known = models["DSIL"].get_params()
    for name in params.keys() - known.keys():
        raise unknown_name("parameter", name, known)
    for model in models.values():
        model.set_params(**{name: params[name] for name in params.keys() & model.get_params()})
    return models

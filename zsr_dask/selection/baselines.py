"""Simple models on a result's own folds, to set its error against."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask.data.problem import Problem
from zsr_dask.models.dsil import DSIL
from zsr_dask.models.idw import IDW
from zsr_dask.selection.result import CrossValidationResult
from zsr_dask.selection.validation import cross_validate
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.folds import Fold, Splitter

MODEL, CONSTANT, NO_SIDE, INTERPOLATION = "This model", "Constant", "No site description", "IDW"


@dataclass(frozen=True)
class _SameFolds(Splitter):
    folds: list[Fold]

    def _split(self, problem: Problem, targets: np.ndarray, times: np.ndarray) -> list[Fold]:
        return self.folds


def baselines(result: CrossValidationResult, client: Client | None) -> pd.DataFrame:
    """Relative MSE, with a row per outer fold and a column for the model and each baseline."""

    def compute() -> pd.DataFrame:
        problem, cv = result._setup.problem(client), _SameFolds(result._folds)
        rivals: dict[str, Estimator] = {NO_SIDE: DSIL(loss="squared", side_scale=0)}
        if problem.uses_network_readings:
            rivals[INTERPOLATION] = IDW()
        # Relative MSE is defined by the constant.
        table = pd.DataFrame({MODEL: result.folds["relative_mse"], CONSTANT: 100.0})
        for name, model in rivals.items():
            found = cross_validate(model, problem, cv=cv, client=client, progress=False)
            table[name] = found.folds["relative_mse"]
        return table

    return result._summary("baselines", compute)

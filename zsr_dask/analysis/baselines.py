"""Simple models on a run's own folds, to set its error against."""

from collections.abc import Sequence

import pandas as pd
from distributed import Client

from zsr_dask.analysis.borrowing import rescored
from zsr_dask.analysis.run import CrossValidationRun
from zsr_dask.cluster.executor import open_executor
from zsr_dask.data.problem import Fold, with_features
from zsr_dask.models.dsil import DSIL
from zsr_dask.models.idw import IDW
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.options import posed
from zsr_dask.training.search import FoldResult, Plan, SearchStrategy, run_plans

MODEL, CONSTANT, NO_SIDE, INTERPOLATION = "This model", "Constant", "No site description", "IDW"


def on_folds(
    run: CrossValidationRun, model: Estimator, folds: Sequence[Fold], client: Client | None
) -> list[FoldResult]:
    """Fit and score a model on some folds of the run's problem."""
    problem = run._setup.problem(client)
    if isinstance(model, IDW):
        # It reads nothing that is learned in a fold, and kriging would take most of the time.
        problem = with_features(problem._plain, model._needs(problem))
    else:
        problem = posed(problem, [model])
    plans = [Plan(f"fold {number}", fold, [], False) for number, fold in enumerate(folds)]
    with open_executor(client) as executor:
        found = run_plans(problem, SearchStrategy(model, None), lambda _: plans, executor)
    return found[run._record.output]


def baselines(run: CrossValidationRun, client: Client | None) -> pd.DataFrame:
    """Relative MSE, with a row per outer fold and a column for the model and each baseline."""

    def compute() -> pd.DataFrame:
        rivals: dict[str, Estimator] = {}
        # With no features, a model that ignores the site description is the constant.
        if not run._timeless:
            rivals[NO_SIDE] = DSIL(loss="squared", side_scale=0)
        if run._record.uses_network_readings:
            rivals[INTERPOLATION] = IDW()
        # Relative MSE is defined by the constant.
        table = pd.DataFrame({MODEL: run.folds["relative_mse"], CONSTANT: 100.0})
        for name, model in rivals.items():
            folds = on_folds(run, model, run._folds, client)
            problem, borrowed = run._setup.problem(client), run._record.borrowed
            folds = [rescored(fold, problem, borrowed, client) for fold in folds]
            table[name] = [fold.scores and fold.scores.relative_mse for fold in folds]
        return table

    return run._summary("baselines", compute)

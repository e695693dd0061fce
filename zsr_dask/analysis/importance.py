"""Permutation importance, measured at targets and times that the model had not seen."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask.analysis.run import CrossValidationRun
from zsr_dask.cluster.executor import open_executor
from zsr_dask.data.problem import Fold, Problem
from zsr_dask.data.sites import Sites
from zsr_dask.training.calibration import held_out_sample
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitted import FittedModel
from zsr_dask.training.predictor import Rows

# Each input costs a prediction of this many rows. Stations differ by far more than their noise.
_ROWS = 12_000
# With more folds than this, each would have too few rows to be worth its cost.
_MOST_FOLDS = 24


def importance(run: CrossValidationRun, client: Client | None) -> pd.DataFrame:
    """The `permutation_importance` of a run's models."""

    def compute() -> pd.DataFrame:
        return permutation_importance(run._problem(client), run._folds, run.models, client)

    return run._summary("importance", compute)


def permutation_importance(
    problem: Problem,
    folds: Sequence[Fold],
    models: Sequence[Estimator],
    client: Client | None = None,
) -> pd.DataFrame:
    """By how many per cent the held-out MSE rises when each input is scrambled, most first.

    A feature's columns are shuffled together among each test target's rows. For a side feature,
    each row takes the value of a training target at random. `spread` is the standard deviation
    over the folds.
    """
    chosen = np.unique(np.linspace(0, len(folds) - 1, _MOST_FOLDS).round()).astype(int)
    with open_executor(client) as executor:
        handles = []
        for fold, model in ((folds[number], models[number]) for number in chosen):
            rows, y = held_out_sample(problem, fold, model, _ROWS // len(chosen), executor)
            handles.append(executor.submit(_rises, model._state, rows, y))
        rises = pd.DataFrame(executor.gather(handles)).fillna(0)
    kinds, names = zip(*rises.columns, strict=True) if len(rises.columns) else ((), ())
    table = {"kind": kinds, "importance": rises.mean().to_numpy(), "spread": rises.std().to_numpy()}
    return pd.DataFrame(table, pd.Index(names, name="input")).sort_values(
        "importance", ascending=False
    )


def _rises(trained: FittedModel, rows: Rows, y: np.ndarray) -> dict[tuple[str, str], float]:
    rng, x, side, targets = np.random.default_rng(0), rows.x, rows.sites, rows.targets
    lengths = np.bincount(targets)

    def error(x: np.ndarray, side: Sites, own: np.ndarray) -> float:
        squares = (y - trained.fit.mean(Rows(x, side, own, rows.extra))) ** 2
        return float(np.mean(np.bincount(targets, squares) / lengths))

    errors, names = {}, trained.inputs.feature_names
    for feature in trained.inputs.features:
        columns, shuffled = [names.index(name) for name in feature.names], x.copy()
        shuffled[:, columns] = x[np.lexsort([rng.random(len(x)), targets])][:, columns]
        errors["feature", feature.label] = error(shuffled, side, targets)
    start, donors = 0, len(trained.side)
    for name, categories in trained.encoder.categories.items():
        own = slice(start, start := start + len(categories or [name]))
        pairs, pair = np.unique(
            targets * donors + rng.integers(donors, size=len(x)), return_inverse=True
        )
        swapped = side[pairs // donors]
        swapped.side[:, own] = trained.side[pairs % donors, own]
        errors["side", name] = error(x, swapped, pair)
    least = max(error(x, side, targets), np.finfo(float).tiny)
    return {key: 100 * (value / least - 1) for key, value in errors.items()}

"""Permutation importance, measured at targets and times that the model had not seen."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask.cluster.runner import open_runner
from zsr_dask.data.fold import Fold
from zsr_dask.data.problem import Problem
from zsr_dask.models.estimator import Estimator
from zsr_dask.models.trained import Trained
from zsr_dask.selection.out_of_fold import held_out_sample

_ROWS = 30_000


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
    with open_runner(client) as runner:
        handles = []
        for fold, model in zip(folds, models, strict=True):
            side, samples = held_out_sample(problem, fold, model, _ROWS // len(folds), runner)
            handles.append(runner.submit(_rises, model._state, side, tuple(samples)))
        rises = pd.DataFrame(runner.gather(handles)).fillna(0)
    kinds, names = zip(*rises.columns, strict=True) if len(rises.columns) else ((), ())
    table = {"kind": kinds, "importance": rises.mean().to_numpy(), "spread": rises.std().to_numpy()}
    return pd.DataFrame(table, pd.Index(names, name="input")).sort_values(
        "importance", ascending=False
    )


def _rises(
    trained: Trained, side: np.ndarray, samples: Sequence[np.ndarray]
) -> dict[tuple[str, str], float]:
    rng, rows, lengths = np.random.default_rng(0), np.vstack(samples), list(map(len, samples))
    x, y, targets = rows[:, :-1], rows[:, -1], np.repeat(np.arange(len(side)), lengths)

    def error(x: np.ndarray, side: np.ndarray, own: np.ndarray) -> float:
        squares = (y - trained.fit.predict(x, side, own)) ** 2
        return float(np.mean(np.bincount(targets, squares) / lengths))

    errors, names = {}, trained.inputs.feature_names
    for feature in (own for own in trained.inputs.features if own.predictive):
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
        swapped[:, own] = trained.side[pairs % donors, own]
        errors["side", name] = error(x, swapped, pair)
    least = max(error(x, side, targets), np.finfo(float).tiny)
    return {key: 100 * (value / least - 1) for key, value in errors.items()}

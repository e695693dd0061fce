"""Permutation importance, measured at targets and times that the model had not seen."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask.analysis.borrowing import with_borrowed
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
# A site with one value is repeated until its fold has this many rows, each scrambled afresh.
_DRAWS = 200
# With more folds than this, each would have too few rows to be worth its cost.
_MOST_FOLDS = 24


def importance(run: CrossValidationRun, client: Client | None) -> pd.DataFrame:
    """The `permutation_importance` of a run's models."""

    def compute() -> pd.DataFrame:
        problem, borrowed = run._problem(client), run._record.borrowed
        return permutation_importance(problem, run._folds, run.models, client, borrowed)

    return run._summary("importance", compute)


def permutation_importance(
    problem: Problem,
    folds: Sequence[Fold],
    models: Sequence[Estimator],
    client: Client | None = None,
    borrowed: Sequence[str] = (),
) -> pd.DataFrame:
    """By how many per cent the held-out MSE rises when each input is scrambled, most first.

    A feature's columns are shuffled together among each test target's rows. For a side feature,
    each row takes the value of a training target at random. `spread` is the standard deviation
    over the folds. `borrowed` names the variables that come from the training stations.
    """
    chosen = np.unique(np.linspace(0, len(folds) - 1, _MOST_FOLDS).round()).astype(int)
    with open_executor(client) as executor:
        handles = []
        for fold, model in ((folds[number], models[number]) for number in chosen):
            sites = with_borrowed(problem.data, borrowed, fold.train_targets, fold.test_targets)
            count, weather = _ROWS // len(chosen), sites[list(borrowed)] if borrowed else None
            rows, y = held_out_sample(problem, fold, model, count, executor, weather)
            if problem._inputs.timeless:
                again = np.arange(len(y)).repeat(-(-_DRAWS // len(y)))
                rows, y = rows[again], y[again]
            handles.append(executor.submit(_rises, model._state, rows, y))
        rises = pd.DataFrame(executor.gather(handles)).fillna(0)
    kinds, names = zip(*rises.columns, strict=True) if len(rises.columns) else ((), ())
    table = {"kind": kinds, "importance": rises.mean().to_numpy(), "spread": rises.std().to_numpy()}
    return pd.DataFrame(table, pd.Index(names, name="input")).sort_values(
        "importance", ascending=False
    )


def _rises(trained: FittedModel, rows: Rows, y: np.ndarray) -> dict[tuple[str, str], float]:
    rng, inputs, targets = np.random.default_rng(0), trained.inputs, rows.targets

    def error(changed: Rows) -> float:
        squares = (y - trained.fit.mean(changed)) ** 2
        return float(np.mean(np.bincount(targets, squares) / np.bincount(targets)))

    errors = {}
    for feature in inputs.features:
        order = np.lexsort([rng.random(len(y)), targets])
        x = np.where(np.isin(inputs.feature_names, feature.names), rows.x[order], rows.x)
        extra = rows.extra
        if extra is not None:
            own = np.isin(inputs.extra_names, feature.extra_names)
            extra = np.where(own[:, None], extra[:, order], extra)
        errors["feature", feature.label] = error(replace(rows, x=x, extra=extra))
    start, donors = 0, len(trained.side)
    for name, categories in trained.encoder.categories.items():
        columns = slice(start, start := start + len(categories or [name]))
        pairs, pair = np.unique(
            targets * donors + rng.integers(donors, size=len(y)), return_inverse=True
        )
        swapped = rows.sites[pairs // donors]
        swapped.side[:, columns] = trained.side[pairs % donors, columns]
        errors["side", name] = error(replace(rows, sites=_moved(trained, swapped), targets=pair))
    least = max(error(rows), np.finfo(float).tiny)
    return {key: 100 * (value / least - 1) for key, value in errors.items()}


def _moved(trained: FittedModel, sites: Sites) -> Sites:
    """The sites at the positions that their side information gives, if the model reads both."""
    network, names = trained.inputs.network, trained.encoder.names
    if network is None or not {*network.coordinates} <= {*names}:
        return sites
    columns = {name: ("target", sites.side[:, names.index(name)]) for name in network.coordinates}
    return replace(sites, positions=trained.inputs.positions(xr.Dataset(columns)))

"""The paper's two studies on artificial data: six methods' accuracy, and each solver's time."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask._checks import warn
from zsr_dask.cluster.checkpoint import Checkpoint
from zsr_dask.cluster.executor import open_executor, progress_bar, reserve
from zsr_dask.data.synthetic import artificial_problem
from zsr_dask.evaluation.compare import compare
from zsr_dask.evaluation.comparison import Comparison
from zsr_dask.kernels.functions import quadratic_kernel
from zsr_dask.kernels.gram import assemble, gram, phi
from zsr_dask.models.baseline import Baseline
from zsr_dask.models.dsil import DSIL
from zsr_dask.models.paper import PAPER_GRID, paper_models
from zsr_dask.models.svr import Loss

FAMILIES = "R", "S"
ACCURACY_TARGETS: Sequence[int] = (5, 10, 50, 100)
ACCURACY_SIDE: Sequence[int] = (5, 15, 25)


def accuracy_study(
    loss: str,
    standardize: bool,
    seed: int,
    targets: Sequence[int],
    side: Sequence[int],
    client: Client | None,
    checkpoint: str | None,
) -> dict[str, Comparison]:
    """A comparison for each family. A data set's name holds its numbers of targets and of s."""
    problems = {
        # A seed for each, since the rank tests take the data sets to be independent.
        f"{family} {m}×{a_s}": artificial_problem(
            family, m, a_s, seed=int(f"{seed}{number}{m:06}{a_s:06}")
        )
        for m in targets
        for a_s in side
        for number, family in enumerate(FAMILIES)
    }
    models = paper_models(loss=loss, standardize=standardize)
    whole = compare(models, problems, PAPER_GRID, client=client, checkpoint=checkpoint)
    errors, folds = whole.relative_mse, whole.folds
    assert folds is not None
    return {
        family: Comparison(
            errors[errors.index.str.startswith(family)],
            folds[folds["problem"].str.startswith(family)],
        )
        for family in FAMILIES
    }


TIMING_FEATURES = (10, 100, 250, 500)
# Targets, each with twice as many instances.
TIMING_TARGETS = (5, 10, 15, 20)
METHODS = ("BL_Q", "DSIL_phi", "DSIL_Kphi", "DSIL_KQ", "DSIL_structured")
_REFERENCE, _NEW_TARGETS = "DSIL_KQ", 2
# The rows that K_φ expands at a time. It never holds φ for all of them, as DSIL_φ does.
_BLOCK = 100

Predict = Callable[[np.ndarray], np.ndarray]


def timing_study(
    loss: str,
    seed: int,
    features: Sequence[int],
    targets: Sequence[int],
    repeats: int,
    client: Client | None,
    checkpoint: str | None,
) -> pd.DataFrame:
    """A row for each size, method and repeat.

    `difference` is how far a DSIL form's predictions at new targets lie from K_Q's, as a share of
    the largest.
    """
    done = None if checkpoint is None else Checkpoint(checkpoint, {"command": ["timing"]})
    cases = list(product(features, targets, METHODS, range(repeats)))
    keys = {case: "-".join(map(str, (loss, seed, *case))) for case in cases}
    results = {case: kept for case in cases if done and (kept := done.get(keys[case]))}
    with open_executor(client) as executor:
        room = int(0.6 * executor.capacity.memory)
        missing = [case for case in cases if case not in results]
        runnable = [case for case in missing if _bytes(*case[:3]) <= room]
        if len(runnable) < len(missing):
            warn(
                f"{len(missing) - len(runnable)} of the largest fits would not fit a worker's "
                "memory, and are left out. Fewer workers would each have more."
            )
        tasks = [executor.submit(_time_fit, loss, seed, room, *case[:3]) for case in runnable]
        with progress_bar("Timing", len(tasks)) as advance:
            for position, result in executor.completed(tasks):
                results[runnable[position]] = result
                if done:
                    done.put(keys[runnable[position]], result)
                advance(1)

    rows = []
    for a, m, method, repeat in cases:
        seconds, predicted = results.get((a, m, method, repeat), (np.nan, np.nan))
        _, reference = results.get((a, m, _REFERENCE, repeat), (np.nan, np.nan))
        difference = np.max(np.abs(predicted - reference)) / np.max(np.abs(reference))
        rows.append(
            (a, 2 * m * m, method, repeat, seconds, np.nan if method == "BL_Q" else difference)
        )
    return pd.DataFrame(
        rows, columns=["features", "rows", "method", "repeat", "seconds", "difference"]
    )


def median_seconds(timings: pd.DataFrame) -> pd.DataFrame:
    """The median over the repeats, with a row for each size and a column for each method."""
    medians = timings.groupby(["features", "rows", "method"])["seconds"].median()
    return medians.unstack()[list(METHODS)]


def _bytes(features: int, targets: int, method: str) -> int:
    rows, terms = 2 * targets**2, (features + 1) ** 2
    floats = {
        "DSIL_phi": rows * terms,
        "DSIL_Kphi": 2 * min(rows, _BLOCK) * terms,
        "DSIL_structured": 3 * terms * (min(targets, features) + 1) ** 2,
    }
    return 8 * (floats.get(method, 0) + 2 * rows**2)


def _time_fit(
    loss: str, seed: int, room: int, features: int, targets: int, method: str
) -> tuple[float, np.ndarray]:
    """The seconds of one fit, and its predictions at new targets."""
    n = 2 * targets
    problem = artificial_problem(
        "R", targets + _NEW_TARGETS, features, n_instances=n, n_features=features, seed=seed
    )
    table = problem.data.to_dataframe(["target", "time"])
    y, rows = table.pop("y").to_numpy(), table.to_numpy()
    train, new = slice(targets * n), slice(targets * n, None)
    # All of the room, so that no other thread of this worker is being timed.
    with reserve(room, room):
        start = time.perf_counter()
        predict = _fit(method, loss, rows[train], y[train])
        return time.perf_counter() - start, predict(rows[new])


def _fit(method: str, loss: str, rows: np.ndarray, y: np.ndarray) -> Predict:
    """Every form but the structured one makes its kernel matrix and hands it to one solver."""
    x, s = np.hsplit(rows, 2)
    model = DSIL(
        loss=loss, solver="structured", standardize=False, side_scale=1.0, n_side=s.shape[1]
    )
    if method == "DSIL_structured":
        return model.fit(rows, y).predict
    if method == "DSIL_phi":
        expanded = phi(x, s)
        kernel = expanded @ expanded.T

        def against(new: np.ndarray) -> np.ndarray:
            return phi(*np.hsplit(new, 2)) @ expanded.T
    elif method == "BL_Q":
        against = partial(quadratic_kernel, b=rows, coef0=Baseline().coef0)
        kernel = against(rows)
    else:
        formula, chunks = ("phi", _BLOCK) if method == "DSIL_Kphi" else ("quadratic", "auto")
        kernel = assemble(gram(x, s, formula=formula, chunks=chunks))

        def against(new: np.ndarray) -> np.ndarray:
            new_x, new_s = np.hsplit(new, 2)
            return assemble(gram(new_x, new_s, x, s, formula, chunks))

    coef = Loss(model._squared, 1.0).solve_dual(kernel, y, np.ones(len(y)), model._settings).coef
    return lambda new: coef[0] + against(new) @ coef[1:]

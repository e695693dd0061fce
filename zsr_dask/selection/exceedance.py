"""How well exceedances are foreseen at held-out stations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask.cluster.executor import Executor, open_executor
from zsr_dask.cluster.passes import submit_batches
from zsr_dask.data.periods import PERIODS, Limit, Periods
from zsr_dask.data.problem import Fold, Problem, over_grid
from zsr_dask.data.sites import DIMS
from zsr_dask.models.conditional import ConditionalDSIL
from zsr_dask.training.estimator import posed
from zsr_dask.training.search import Plan, SearchStrategy, run_plans

BINS = 10
_SUMS = ["n", "observed", "expected", "brier", "base_brier"]


def fold_embeddings(problem: Problem, folds: Sequence[Fold], client: Client | None) -> list[Any]:
    """A `ConditionalDSIL` of each fold's training block."""
    model = ConditionalDSIL()
    blocks = [Fold.training(fold.train_targets, fold.train_times) for fold in folds]
    plans = [Plan(f"fold {number}", block, [], False) for number, block in enumerate(blocks)]
    with open_executor(client) as executor:
        (found,) = run_plans(
            posed(problem, [model]),
            SearchStrategy(model, None),
            lambda _: plans,
            executor,
            None,
            False,
        ).values()
    return [finding.model for finding in found]


def tallies(
    problem: Problem,
    folds: Sequence[Fold],
    models: Sequence[ConditionalDSIL],
    limit: Limit,
    client: Client | None,
) -> pd.DataFrame:
    """Sums over the tested periods, by target and by bin of the probability."""
    totals = np.zeros((len(problem.targets), BINS, len(_SUMS)))
    with open_executor(client) as executor:
        for fold, model in zip(folds, models, strict=True):
            totals[fold.test_targets] += _tally_fold(problem, fold, model, limit, executor)
    index = pd.MultiIndex.from_product([problem.targets, range(BINS)], names=["target", "bin"])
    table = pd.DataFrame(totals.reshape(len(index), -1), index, _SUMS)
    if not table["n"].any():
        raise ValueError(
            f"No test block has a {PERIODS[limit.period]}: a day needs 75% of its hours. Fold by a "
            "time_block of whole days."
        )
    return table[table["n"] > 0]


def scores_of(tallied: pd.DataFrame) -> pd.DataFrame:
    """A row for each target, and a last one overall."""
    table = tallied.groupby(level="target", sort=False).sum()
    table = pd.concat([table, table.sum().to_frame("overall").T]).rename_axis("target")
    table[["brier", "base_brier"]] = table[["brier", "base_brier"]].div(table["n"], axis=0)
    skill = 1 - table["brier"] / table["base_brier"].where(table["base_brier"] > 0)
    return table.astype({"n": int, "observed": int}).assign(skill=skill)


def reliability_of(tallied: pd.DataFrame) -> pd.DataFrame:
    """For each bin: its count `n`, its mean probability, and the share that were exceedances."""
    table = tallied.groupby(level="bin").sum()
    return table[["expected", "observed"]].div(table["n"], axis=0).assign(n=table["n"])


@dataclass(frozen=True)
class _Events:
    """From readings to 1 for an exceedance, 0 for none, or NaN. Only `counted` times are used."""

    limit: Limit
    days: Periods
    counted: np.ndarray

    @classmethod
    def at(cls, problem: Problem, times: np.ndarray, limit: Limit) -> "_Events":
        time = problem.time
        days = Periods(limit.period, time, problem._inputs.local_zone)
        return cls(limit, days, np.bincount(times, minlength=len(time)) > 0)

    def __call__(self, readings: np.ndarray) -> np.ndarray:
        values = self.days.values(np.where(self.counted, readings, np.nan).astype(float))
        return np.where(np.isnan(values), np.nan, values > self.limit.threshold)


def _tally_fold(
    problem: Problem, fold: Fold, model: ConditionalDSIL, limit: Limit, executor: Executor
) -> np.ndarray:
    y = over_grid(problem.data.variables[str(problem._inputs.y)])
    count = partial(_count, _Events.at(problem, fold.train_times, limit))
    above, n = np.sum(_scan({"y": y[fold.train_targets]}, count, executor), axis=0)

    events, trained = _Events.at(problem, fold.test_times, limit), model._state
    # Lazy even in memory, so that the workers share the test targets.
    data = problem.data.isel(target=fold.test_targets).chunk()
    sites = trained.at(data, problem.data if trained.inputs.network else None, held_out=True)
    chances = sites.exceedance(np.array(limit.threshold), limit.period, events.counted)
    # Each variable of a scan spans the hours, so days are padded to that length.
    padded = chances.variable.pad(time=(0, len(problem.time) - chances.sizes["time"]))
    variables = {"y": y[fold.test_targets], "chance": xr.Variable(DIMS, padded.data)}
    return np.concatenate(_scan(variables, partial(_tally, events, above / n), executor))


def _scan(variables: dict[str, xr.Variable], reduce: Any, executor: Executor) -> list[Any]:
    holder, tasks = submit_batches(executor, variables, reduce)
    return holder.gather(tasks)


def _count(events: _Events, start: int, columns: dict[str, np.ndarray]) -> tuple[float, float]:
    found = events(columns["y"])
    return np.nansum(found), float(np.count_nonzero(~np.isnan(found)))


def _tally(events: _Events, rate: float, start: int, columns: dict[str, np.ndarray]) -> np.ndarray:
    found = events(columns["y"])
    chances = columns["chance"][:, : found.shape[1]]
    target, _ = paired = np.nonzero(~np.isnan(found + chances))
    event, chance = found[paired], chances[paired]
    cells = target * BINS + np.minimum(chance * BINS, BINS - 1).astype(int)
    terms = np.ones(len(event)), event, chance, (chance - event) ** 2, (rate - event) ** 2
    sums = [np.bincount(cells, term, len(found) * BINS) for term in terms]
    return np.transpose(sums).reshape(len(found), BINS, -1)

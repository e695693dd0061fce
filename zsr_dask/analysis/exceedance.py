"""How well exceedances are foreseen at held-out stations."""

from collections.abc import Sequence
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask.analysis.baselines import on_same_folds
from zsr_dask.analysis.run import (
    CrossValidationRun,
    distinct_times,
    fold_periods,
    has_own_distribution,
    out_of_fold,
    tested_times,
)
from zsr_dask.analysis.scores import Columns, reduce_batches
from zsr_dask.data.periods import PERIODS, Limit, Periods
from zsr_dask.data.problem import over_grid
from zsr_dask.models.conditional import ConditionalDSIL
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitted import SiteData
from zsr_dask.training.predictor import Distribution

BINS = 10
_SUMS = ["n", "observed", "expected", "brier", "base_brier"]
# The periods that a ConditionalDSIL can stand in for.
CONDITIONAL_PERIODS = ("hour", "day", "max8h")


def tallies(run: CrossValidationRun, limit: Limit, client: Client | None) -> pd.DataFrame:
    """Sums over the tested periods, by target and by bin of the probability."""

    def compute() -> pd.DataFrame:
        limit.check(pd.Index(run._record.time))
        models, periods = _forecasters(run, limit.period, client), fold_periods(run, limit.period)
        rates = _base_rates(run, limit, client)

        def chances(number: int, sites: SiteData, tested: np.ndarray) -> da.Array:
            reader = partial(_chance_and_rate, limit.threshold, rates[number])
            return sites.read(reader, periods, (len(periods), 2), tested)

        given = out_of_fold(run, models, chances, periods, ["chance", "rate"])
        variables = {"y": _tested_readings(run, client)}
        variables |= {name: given.sel(part=name).variable for name in ("chance", "rate")}
        tally = partial(_tally, run._periods(limit.period), limit.threshold)
        totals = np.concatenate(reduce_batches(variables, tally, client))
        levels = [pd.Index(run._record.targets), range(BINS)]
        index = pd.MultiIndex.from_product(levels, names=["target", "bin"])
        table = pd.DataFrame(totals.reshape(len(index), -1), index, _SUMS)
        if not table["n"].any():
            raise ValueError(
                f"No {PERIODS[limit.period]} was tested with the data capture that the law asks "
                "for. Fold by a time_block of whole days, or with all_pairs=True."
            )
        return table[table["n"] > 0]

    return run._summary(f"above {limit.threshold!r} by {limit.period}", compute)


def scores_of(tallied: pd.DataFrame) -> pd.DataFrame:
    """From `tallies`, a row of scores for each target, and a last one overall."""
    table = tallied.groupby(level="target", sort=False).sum()
    table = pd.concat([table, table.sum().to_frame("overall").T]).rename_axis("target")
    table[["brier", "base_brier"]] = table[["brier", "base_brier"]].div(table["n"], axis=0)
    skill = 1 - table["brier"] / table["base_brier"].where(table["base_brier"] > 0)
    return table.astype({"n": int, "observed": int}).assign(skill=skill)


def reliability_of(tallied: pd.DataFrame) -> pd.DataFrame:
    """For each bin: its count `n`, its mean probability, and the share that were exceedances."""
    table = tallied.groupby(level="bin").sum()
    return table[["expected", "observed"]].div(table["n"], axis=0).assign(n=table["n"])


def _forecasters(run: CrossValidationRun, period: str, client: Client | None) -> list[Estimator]:
    """The run's own models if they have a distribution of this period, or ConditionalDSILs."""
    if has_own_distribution(run, period):
        return run.models
    if period not in CONDITIONAL_PERIODS:
        raise ValueError(
            f"This model gives no chances for the {PERIODS[period]}. Use AutoDSIL, or DSIL without "
            "a side_scale."
        )
    if (key := f"conditional models by {period}") not in run._kept:
        run._kept[key] = [fold.model for fold in on_same_folds(run, ConditionalDSIL(), client)]
    return run._kept[key]


def _tested_readings(run: CrossValidationRun, client: Client | None) -> xr.Variable:
    """The readings, with NaN at the times at which no fold tests their station."""
    readings = over_grid(run._setup.problem(client).data.variables[run._record.output]).chunk()
    masks, mask_of = tested_times(run)
    numbers = da.from_array(mask_of[:, None], (readings.data.chunks[0], 1))
    chunks = numbers.chunks[0], masks.shape[1:]
    tested = numbers.map_blocks(partial(_rows_of, masks), chunks=chunks, meta=masks[:0])
    return readings.copy(data=da.where(tested, readings.data, np.nan))


def _rows_of(masks: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return masks[numbers[:, 0]]


def _base_rates(run: CrossValidationRun, limit: Limit, client: Client | None) -> list[float]:
    """For each fold, the share of its training block's periods that were above the limit."""
    time, folds = pd.Index(run._record.time), run._folds
    masks, mask_of = distinct_times([fold.train_times for fold in folds], len(time))
    # Training has only some of the weeks, so its months and years are taken as they come.
    whole_days = limit.period in CONDITIONAL_PERIODS
    periods = run._periods(limit.period) if whole_days else fold_periods(run, limit.period)
    readings = over_grid(run._setup.problem(client).data.variables[run._record.output])
    count = partial(_count, periods, limit.threshold, masks)
    counts = np.concatenate(reduce_batches({"y": readings}, count, client), axis=-1)
    sums = [counts[n][:, f.train_targets].sum(axis=1) for f, n in zip(folds, mask_of, strict=True)]
    return [above / n if n else np.nan for above, n in sums]


def _count(
    periods: Periods, threshold: float, masks: Sequence[np.ndarray], start: int, columns: Columns
) -> np.ndarray:
    """For each mask of times and each target: the periods above the threshold, and all periods."""
    each = (periods.values(np.where(own, columns["y"].astype(float), np.nan)) for own in masks)
    return np.array([[(v > threshold).sum(axis=1), (~np.isnan(v)).sum(axis=1)] for v in each])


def _chance_and_rate(threshold: float, rate: float, distribution: Distribution) -> np.ndarray:
    chance = distribution.exceedance(np.array([threshold]))
    return np.hstack([chance, np.where(np.isnan(chance), np.nan, rate)])


def _tally(periods: Periods, threshold: float, start: int, columns: Columns) -> np.ndarray:
    values = periods.values(columns["y"].astype(float), start)
    target, _ = paired = np.nonzero(~np.isnan(values + columns["chance"]))
    event, chance = values[paired] > threshold, columns["chance"][paired]
    cells = target * BINS + np.minimum(chance * BINS, BINS - 1).astype(int)
    errors = (chance - event) ** 2, (columns["rate"][paired] - event) ** 2
    terms = np.ones(len(event)), event, chance, *errors
    sums = [np.bincount(cells, term, len(values) * BINS) for term in terms]
    return np.transpose(sums).reshape(len(values), BINS, -1)

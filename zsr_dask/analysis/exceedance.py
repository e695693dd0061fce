"""How well exceedances are foreseen at held-out stations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask.analysis.run import (
    CrossValidationRun,
    calibrate_folds,
    distinct_times,
    fold_periods,
    has_own_distribution,
    out_of_fold,
    tested_times,
)
from zsr_dask.analysis.scores import Columns, reduce_batches, scan
from zsr_dask.data.periods import PERIODS, Limit, Periods
from zsr_dask.data.problem import over_grid
from zsr_dask.training.fitted import SiteData
from zsr_dask.training.predictor import Distribution

BINS = 10
_SUMS = ["n", "observed", "expected", "brier", "base_brier"]
WITHIN_A_DAY = ("hour", "day", "max8h")
# Stations are dealt into this many groups, and each group's chances come from the others' errors.
_GROUPS = 10
# The errors kept for that, and how many bins of the prediction they fill, with so many in each.
_MOST_ERRORS, _MOST_ERROR_BINS, _LEAST_IN_BIN = 200_000, 12, 200


def tallies(run: CrossValidationRun, limit: Limit, client: Client | None) -> pd.DataFrame:
    """Sums over the tested periods, by target and by bin of the probability."""
    limit = Limit(limit.threshold, "hour") if run._timeless else limit
    event = f"above {limit.threshold!r} by {limit.period}"

    def compute() -> pd.DataFrame:
        has_chances = has_own_distribution(run, limit.period)
        # Format 2 saved this too, but of a stand-in if the model had no chances.
        if has_chances and (saved := run._summaries.get(event)) is not None:
            return saved
        limit.check(pd.Index(run._record.time))
        periods, rates = fold_periods(run, limit.period), _base_rates(run, limit, client)
        if periods.are_times:
            calibrate_folds(run, client)
            has_chances = True

        def chances(number: int, sites: SiteData, tested: np.ndarray) -> da.Array:
            if not has_chances:
                return da.full((len(sites.applicable), len(periods), 2), rates[number], chunks=-1)
            reader = partial(_chance_and_rate, limit.threshold, rates[number])
            return sites.read(reader, periods, (len(periods), 2), tested)

        run._problem(client)
        given = out_of_fold(run, run.models, chances, periods, ["chance", "rate"])
        variables = {"y": _tested_readings(run, client)}
        variables |= {name: given.sel(part=name).variable for name in ("chance", "rate")}
        tally = partial(_tally, run._periods(limit.period), limit.threshold)
        if not has_chances:
            del variables["chance"]
            variables["predicted"] = run._pairs(client)["predicted"].variable
            tally = partial(
                _tally_predictions, _HeldOutErrors.of(run, limit.period, client), limit.threshold
            )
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

    return run._summary(f"chances {event}", compute)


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


@dataclass(frozen=True)
class _HeldOutErrors:
    """A sample of the held-out periods, which turns a model's predictions of periods into chances.

    `sample` has a row for each: the position of its station, its prediction, and its error.
    """

    periods: Periods
    sample: np.ndarray

    @classmethod
    def of(cls, run: CrossValidationRun, period: str, client: Client | None) -> "_HeldOutErrors":
        periods, most = run._periods(period), max(_MOST_ERRORS // len(run._record.targets), 1)
        sample = np.vstack(scan(run._pairs(client), partial(_errors, periods, most), client))
        if len(np.unique(sample[:, 0])) == 1:
            raise ValueError(
                f"This model has no chances for the {PERIODS[period]}, and the errors of one "
                "held-out station cannot give it any. Test more stations, or use AutoDSIL."
            )
        return cls(periods, sample)

    def chances(self, start: int, predicted: np.ndarray, threshold: float) -> np.ndarray:
        """Over (target, period): the share of other stations' errors that would pass the threshold.

        Errors grow with the level of pollution, so only those of similar predictions count.
        """
        stations, chances = np.unique(self.sample[:, 0]), np.full(predicted.shape, np.nan)
        sampled = stations.searchsorted(self.sample[:, 0]) % _GROUPS
        groups = stations.searchsorted(start + np.arange(len(predicted))) % _GROUPS
        for group in np.unique(groups) if len(stations) else ():
            _, level, errors = self.sample[sampled != group].T
            count = np.clip(len(errors) // _LEAST_IN_BIN, 1, _MOST_ERROR_BINS)
            # An edge at the highest prediction, or one that repeats, would leave a bin empty.
            edges = np.quantile(level, np.arange(1, count) / count, method="lower")
            edges = np.unique(edges[edges < level.max()])
            bins, wanted = edges.searchsorted(level), edges.searchsorted(predicted)
            for number in range(len(edges) + 1):
                alike = np.sort(errors[bins == number])
                here = (groups == group)[:, None] & (wanted == number) & ~np.isnan(predicted)
                below = alike.searchsorted(threshold - predicted[here], "right")
                chances[here] = 1 - below / len(alike)
        return chances


def _errors(periods: Periods, most: int, start: int, columns: Columns) -> np.ndarray:
    """Rows of `_HeldOutErrors.sample`: at most so many of each station's, evenly spread in time."""
    observed, predicted = (periods.values(columns[k], start) for k in ("observed", "predicted"))
    paired = ~np.isnan(observed)
    stride = paired.sum(axis=1, keepdims=True) // most + 1
    kept = paired & (paired.cumsum(axis=1) % stride == 0)
    return np.column_stack(
        [start + kept.nonzero()[0], predicted[kept], (observed - predicted)[kept]]
    )


def _tally_predictions(
    errors: _HeldOutErrors, threshold: float, start: int, columns: Columns
) -> np.ndarray:
    paired = np.where(np.isnan(columns["y"]), np.nan, columns["predicted"])
    chance = errors.chances(start, errors.periods.values(paired, start), threshold)
    return _tally(errors.periods, threshold, start, {**columns, "chance": chance})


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
    whole_days = limit.period in WITHIN_A_DAY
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

"""What an assessment asks: how far annual means are off, and which new sites are above a limit."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client
from scipy import stats
from sklearn.base import clone

from zsr_dask._checks import warn
from zsr_dask.analysis.exceedance import WITHIN_A_DAY
from zsr_dask.analysis.quality import SOME_YEAR, WHOLE_RECORD
from zsr_dask.analysis.run import (
    CrossValidationRun,
    Run,
    SearchRun,
    distinct_times,
    has_own_distribution,
    interval,
    out_of_fold_intervals,
)
from zsr_dask.analysis.scores import Columns, reduce_batches, scan
from zsr_dask.analysis.summaries import stations
from zsr_dask.data.periods import Limit, Periods, group_sums, lacks, step_of
from zsr_dask.data.problem import Problem, SiteInput, as_grid, over_grid
from zsr_dask.models.conditional import ConditionalDSIL
from zsr_dask.stations.effect import NO_EFFECT
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitted import SiteData, expected_count
from zsr_dask.training.options import sample_weights
from zsr_dask.training.predictor import Distribution

# The rival that goes by no kind of station.
ALL_STATIONS = "all"
_MOST_KINDS = 20
_LENGTHS = {"hour": "1h", "day": "1D", "max8h": "1D", "month": "730h"}
# The share of a fold's test times that a training station needs, to count in the rival's mean.
_RIVAL_CAPTURE = 0.7


def _has_years(time: pd.Index) -> bool:
    return not lacks("year", step_of(time))


def _year_labels(years: Periods | None) -> list[str]:
    return [WHOLE_RECORD] if years is None else [str(one) for one in years.dates.astype("M8[Y]")]


def _means(years: Periods | None, series: np.ndarray, first_target: int = 0) -> np.ndarray:
    """Each row's mean in each year or, with no years, its one mean over all times."""
    if years is not None:
        return years.means(series, first_target)
    count = (~np.isnan(series)).sum(axis=1, keepdims=True)
    return np.nansum(series, axis=1, keepdims=True) / np.where(count, count, np.nan)


def _each_mean(years: Periods | None, start: int, columns: Columns) -> np.ndarray:
    return np.stack([_means(years, series, start) for series in columns.values()], axis=-1)


def _by_year(values: np.ndarray, targets: Any, years: Periods | None, names: Any) -> pd.DataFrame:
    """A table of values over (target, year, column)."""
    index = pd.MultiIndex.from_product([targets, _year_labels(years)], names=["target", "year"])
    return pd.DataFrame(values.reshape(len(index), -1), index, names)


def _dated(run: Run, table: pd.DataFrame) -> pd.DataFrame:
    """A table by (target, year) in which one value for each site counts as that of a year."""
    return table.rename({WHOLE_RECORD: SOME_YEAR}, level="year") if run._timeless else table


def annual_means(run: CrossValidationRun, client: Client | None) -> pd.DataFrame:
    """Held-out means by (target, year): `observed`, `predicted`, and the obvious `rival`.

    The rival is the mean, over the same times, of the training stations that are alike in the
    variable named in `kind`. Of several such variables it is the one that does best. If most
    stations have no whole year, each has one mean over the record, under the year "all".
    """

    def compute() -> pd.DataFrame:
        pairs, time = run._pairs(client)[["observed", "predicted"]], pd.Index(run._record.time)
        for years in [run._periods("year"), None] if _has_years(time) else [None]:
            means = np.vstack(scan(pairs, partial(_each_mean, years), client))
            # A verdict on the few stations that happen to have a year would mislead.
            if 2 * np.isfinite(means).any(axis=(1, 2)).sum() >= len(stations(run, client)):
                break
        table = _by_year(means, pairs.get_index("target"), years, ["observed", "predicted"])
        rivals = pd.DataFrame(_rivals(run, years, client), table.index)
        errors = (rivals.sub(table["observed"], axis=0) ** 2).mean().fillna(np.inf)
        kind = errors.idxmin()
        return _dated(run, table.assign(rival=rivals[kind], kind=kind).dropna(subset="observed"))

    return run._summary("annual means", compute)


def _kinds(problem: Problem) -> dict[str, np.ndarray]:
    """For each text variable that sorts the stations into kinds, the number of each one's kind."""
    texts = {
        str(name): pd.Series(variable.values).fillna("").astype(str).str.strip().str.casefold()
        for name, variable in problem.data.variables.items()
        if variable.dims == ("target",) and variable.dtype.kind in "OSUT" and name != "target"
    }
    kinds = {name: pd.factorize(own)[0] for name, own in texts.items()}
    # Names and codes tell every station from the others, and are no kinds.
    kinds = {name: own for name, own in kinds.items() if 1 < own.max() + 1 <= 0.75 * len(own)}
    kinds = {name: own for name, own in kinds.items() if name in problem._side} or kinds
    return dict(list(kinds.items())[:_MOST_KINDS]) or {ALL_STATIONS: 0 * problem._places}


def _rivals(
    run: CrossValidationRun, years: Periods | None, client: Client | None
) -> dict[str, np.ndarray]:
    """By kind, the rival's value for each (target, year). Folds count by their times in it."""
    problem = run._setup.problem(client)
    time, zone, alike = problem.time, run._record.timezone, np.zeros(1, int)
    masks, mask_of = distinct_times([fold.test_times for fold in run._folds], len(time))
    # One fold's weeks may be a small part of a station's year, so they need no season of their own.
    options: Any = {"min_coverage": _RIVAL_CAPTURE}
    spans = [
        years and Periods("year", time, zone, tested=(m[None], alike), **options) for m in masks
    ]
    codes = years.codes if years else np.zeros(len(time), int)
    weights = [np.bincount(codes[mask], minlength=codes.max() + 1) for mask in masks]
    readings = {"y": over_grid(problem.data.variables[run._record.output])}
    batches = reduce_batches(readings, partial(_masked_means, spans, masks), client)
    means, rivals = np.concatenate(batches, axis=1), {}
    for name, kinds in _kinds(problem).items():
        total, weight = np.zeros((2, *means.shape[1:]))
        for fold, number in zip(run._folds, mask_of, strict=True):
            donors, own = means[number][fold.train_targets].T, kinds[fold.train_targets]
            sums, counts = (
                group_sums(v, own, kinds.max() + 1).T for v in (donors, ~np.isnan(donors))
            )
            # A station that is the only one of its kind gets the mean of all.
            sums, counts = (np.where(counts > 0, v, v.sum(axis=0)) for v in (sums, counts))
            at = kinds[fold.test_targets]
            total[fold.test_targets] += weights[number] * sums[at] / np.maximum(counts[at], 1)
            weight[fold.test_targets] += weights[number] * (counts[at] > 0)
        rivals[name] = (total / np.where(weight > 0, weight, np.nan)).ravel()
    return rivals


def _masked_means(
    spans: Sequence[Periods | None], masks: Sequence[np.ndarray], start: int, columns: Columns
) -> np.ndarray:
    each = (np.where(mask, columns["y"].astype(float), np.nan) for mask in masks)
    return np.array(list(map(_means, spans, each)))


def is_annual(means: pd.DataFrame) -> bool:
    """Whether a table by (target, year) is of years, and not of a shorter record."""
    return WHOLE_RECORD not in means.index.get_level_values("year")


def annual_intervals(run: CrossValidationRun, level: float, client: Client | None) -> pd.DataFrame:
    """The `annual_means`, with their `lower` and `upper` if the model has such intervals."""
    means, key = annual_means(run, client), f"annual intervals at {level:g}"
    possible = is_annual(means) and has_own_distribution(run, "year")
    # One value for each site is a single reading too, for which any model can be calibrated.
    if key not in run._summaries and not (possible or (run._timeless and run._kept.get("level"))):
        return means

    def compute() -> pd.DataFrame:
        found = out_of_fold_intervals(run, level, "year", client)
        # As offsets, they also suit a mean that leaves out the hours which have no reading.
        ends = {name: (found[name] - found["prediction"]).variable for name in ("lower", "upper")}
        values = np.vstack(reduce_batches(ends, _stacked, client))
        years = None if run._timeless else run._periods("year")
        return _dated(run, _by_year(values, found.get_index("target"), years, list(ends)))

    return means.join(run._summary(key, compute).add(means["predicted"], axis=0))


def _stacked(start: int, columns: Columns) -> np.ndarray:
    return np.stack(list(columns.values()), axis=-1)


def usual_model(run: CrossValidationRun) -> Estimator:
    """An unfitted model with the parameters that most folds chose."""
    choices = [one._identity() for one in run.models]
    usual = run.models[choices.index(Counter(choices).most_common(1)[0][0])]
    usual._check_params()
    return clone(usual)


def final_model(run: Run, client: Client | None) -> Estimator:
    """The model trained on every station, with the parameters that most folds chose."""
    if isinstance(run, SearchRun):
        return run.best_model
    assert isinstance(run, CrossValidationRun)
    if "final model" not in run._kept:
        problem = run._problem(client)
        run._kept["final model"] = usual_model(run).fit(problem, client=client, progress=False)
    return run._kept["final model"]


def _has_station_effect(run: Run) -> bool:
    models = run.models if isinstance(run, CrossValidationRun) else [final_model(run, None)]
    return bool(models) and all(
        hasattr(model, "summary") and hasattr(model._state.unlimited, "current") for model in models
    )


def _has_no_final_model(run: Run) -> bool:
    """Whether the rows were weighted to suit each fold's own test stations."""
    return isinstance(run, CrossValidationRun) and bool(sample_weights([usual_model(run)]))


def learned(run: Run, model: Any, client: Client | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The `summary` of `model`, or else of the final model. Empty if that has no station effect.

    The first table is one row of the shares, the count of `sites` and the `units`. The second has
    the descriptors.
    """
    keys = ["summary of shares", "summary of descriptors"]
    saved = run._summaries if isinstance(run, CrossValidationRun) and model is None else {}
    if keys[0] not in saved:
        if not _has_station_effect(run) or (model is None and _has_no_final_model(run)):
            return pd.DataFrame(), pd.DataFrame()
        fitted: Any = final_model(run, client) if model is None else model
        summary = fitted.summary()
        shares = pd.DataFrame([{**summary.shares, "sites": summary.sites, "units": summary.units}])
        saved.update(zip(keys, [shares, summary.descriptors], strict=True))
    return saved[keys[0]], saved[keys[1]]


@dataclass(frozen=True)
class WithTubes:
    """The final model once it has learned from tubes, and its `cross_validate_means` or why not."""

    model: Any
    held_out: pd.DataFrame | ValueError


def with_tubes(runs: Sequence[Run], *arguments: Any, **reading: Any) -> dict[str, WithTubes]:
    """By output, what `_taught` gives. Tubes seldom measure every output, but must serve one."""
    taught, refused = {}, {}
    for run in runs:
        try:
            taught[run._record.output] = _taught(run, *arguments, **reading)
        except ValueError as error:
            refused[run._record.output] = error
    for output, refusal in refused.items():
        if not taught:
            raise refusal
        warn(f"{output} is reported without tubes. {refusal}")
    return taught


def _taught(
    run: Run,
    tubes: Any,
    sites: SiteInput | None,
    level: float,
    client: Client | None,
    **reading: Any,
) -> WithTubes:
    """Teach the final model a table of means. `reading` has `update`'s options for a file."""
    if not _has_station_effect(run):
        raise ValueError(NO_EFFECT)
    model: Any = final_model(run, client)
    readings = None if run._timeless else run._setup.problem(client).data
    taught = model.update(sites, tubes, readings=readings, **reading)
    try:
        held_out = model.cross_validate_means(sites, tubes, level, readings=readings, **reading)
    except ValueError as error:
        return WithTubes(taught, error)
    return WithTubes(taught, held_out)


def _at_sites(run: Run, model: Estimator, sites: xr.Dataset, client: Client | None) -> SiteData:
    readings = run._setup.problem(client).data if model._state.inputs.network else None
    with warnings.catch_warnings():
        # The tables say which sites those are.
        warnings.filterwarnings("ignore", "Outside the area of applicability")
        return model._state.at((sites if run._timeless else as_grid(sites)).chunk(), readings)


def site_means(
    run: Run,
    sites: xr.Dataset,
    level: float,
    thresholds: Sequence[float],
    client: Client | None,
    model: Estimator | None = None,
) -> pd.DataFrame:
    """New sites' means by (target, year): `prediction`, `lower`, `upper` and `applicable`.

    Each threshold names a column of the chance of being above it. A model with no distribution of
    annual means gets one from its errors at the held-out stations: Student's t, scaled by their
    RMSE. Sites that have no whole year get the mean of their times under the year "all", and no
    chances. `model` takes the place of the final model.
    """
    at = _at_sites(run, final_model(run, client) if model is None else model, sites, client)
    time, labels = at.data.get_index("time"), at.data.get_index("target")
    years, names = (
        at.periods("year") if _has_years(time) else None,
        ["prediction", "lower", "upper"],
    )
    table = pd.DataFrame()
    if (years or run._timeless) and at.model.predictor.has_distribution("year"):
        reader = partial(_interval_and_chances, level, np.array(thresholds, float))
        periods = at.periods("year")
        values = at.read(reader, periods, (len(periods), 3 + len(thresholds)))
        values = dask.compute(values, scheduler=client)[0]
        table = _by_year(values, labels, years, [*names, *thresholds]).dropna(subset="prediction")
    for span in dict.fromkeys([years, None]):
        if table.empty:
            series = {"prediction": over_grid(at.predict().variable)}
            values = np.vstack(reduce_batches(series, partial(_each_mean, span), client))
            table = _by_year(values, labels, span, ["prediction"]).dropna()
    if table.empty:
        raise ValueError("No time at the new sites has every feature.")
    table = _dated(run, table)
    if "lower" not in table and isinstance(run, CrossValidationRun):
        table = _with_held_out_errors(table, annual_means(run, client), level, thresholds)
    applicable = pd.Series(at.applicable, labels)
    return table.assign(applicable=applicable[table.index.get_level_values("target")].to_numpy())


def _interval_and_chances(
    level: float, thresholds: np.ndarray, distribution: Distribution
) -> np.ndarray:
    chances = [distribution.exceedance(thresholds)] if thresholds.size else []
    return np.hstack([interval(level, distribution), *chances])


def _with_held_out_errors(
    table: pd.DataFrame, held_out: pd.DataFrame, level: float, thresholds: Sequence[float]
) -> pd.DataFrame:
    squares = ((held_out["predicted"] - held_out["observed"]) ** 2).groupby(level="target").mean()
    # A station's years share its error, so the stations are the sample.
    scale = max(np.sqrt(squares.mean()), np.finfo(float).tiny)
    spread = stats.t(len(squares), table["prediction"], scale)
    lower, upper = spread.interval(level)
    least = 0 if min(held_out["observed"].min(), table["prediction"].min()) >= 0 else None
    table = table.assign(lower=np.clip(lower, least, None), upper=upper)
    for threshold in thresholds if is_annual(table) else ():
        table[threshold] = spread.sf(threshold)
    return table


def site_counts(
    run: Run,
    sites: xr.Dataset,
    level: float,
    limit: Limit,
    client: Client | None,
    model: Estimator | None = None,
) -> pd.DataFrame:
    """For each new site, its `n` periods and the `prediction` of how many are above the limit.

    That has a `lower` and an `upper` if the model knows how a site's errors go together. A record
    of a year or more also gives the rate `in a year`. If the model has no chances for the period,
    the counts are a ConditionalDSIL's, and `attrs["stand_in"]` is true.
    """
    model = final_model(run, client) if model is None else model
    threshold = np.array(limit.threshold)
    at = _at_sites(run, model, sites, client)
    period = None if at.periods(limit.period).are_times else limit.period
    if stand_in := not at.model.fit.has_distribution(period) and limit.period in WITHIN_A_DAY:
        model = ConditionalDSIL().fit(run._setup.problem(client), client=client, progress=False)
        at = _at_sites(run, model, sites, client)
    if at.model.fit.has_distribution("year"):
        found = at.counts(threshold, limit.period, level)
    else:
        found = expected_count(at.exceedance(threshold, limit.period)).to_dataset(name="prediction")
    table = found.compute(scheduler=client).to_dataframe()
    table = table[[name for name in ("n", "prediction", "lower", "upper") if name in table]]
    time = at.data.get_index("time")
    # The law allows so many in a year. A shorter record cannot tell, for lack of some seasons.
    if (step := step_of(time)) and np.ptp(time) + step >= pd.Timedelta("364D"):
        length = max(step, pd.Timedelta(_LENGTHS[limit.period]))
        table["in a year"] = table["prediction"] / table["n"] * (pd.Timedelta("365D") / length)
    table.attrs["stand_in"] = stand_in
    return table

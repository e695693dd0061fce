"""Turning a campaign's readings, or the means that tubes give, into measurements of sites.

Each mean is set beside what the shared response was in its own hours, so that a calm fortnight does
not make the whole year look dirty. Where there is no weather, the network's readings stand in.
"""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._checks import listing, warn
from zsr_dask.data.features import hours_of
from zsr_dask.data.periods import MIN_COVERAGE
from zsr_dask.data.plausible import NOT_CODES, code_error, find_codes, is_customary
from zsr_dask.data.problem import over_grid
from zsr_dask.data.sites import find_variable
from zsr_dask.data.units import check_units
from zsr_dask.kernels.features import strips
from zsr_dask.stations import priors
from zsr_dask.stations.effect import EffectFit
from zsr_dask.stations.errors import mean_and_deviation
from zsr_dask.stations.measurements import READINGS, rough_ratios
from zsr_dask.stations.trend import MONTH
from zsr_dask.training.fitted import FittedModel, SiteColumns
from zsr_dask.training.response import Limited

# A mean is compared with the model's only if this share of its period can be predicted.
_LEAST_COVERED = 0.5
# What `_compare` gives for each span, before the means of the shape's functions.
_COLUMNS = ["steps", "first", "last", "mean", "response", "deviation"]


class Compared(NamedTuple):
    """Means beside the model, with a row for each.

    Attributes
    ----------
    table : `site`, `table`, `start`, `end`, `value` and `stated`, with the `response` and the
        `deviation` in that time, and the time `steps` that the mean is of
    basis : the means of the shape's functions
    spans : the readings that have been learned from, as in `MeasuredSites`
    likelihoods : for readings, the sites' numbers and what they say of the shapes' other
        coefficients than the seasons
    """

    table: pd.DataFrame
    basis: np.ndarray
    spans: np.ndarray = np.empty((0, 4))
    likelihoods: tuple[np.ndarray, ...] = ()


def output_of(model: FittedModel, data: xr.Dataset) -> xr.Variable:
    """The model's output in a Dataset, over (target, time), once its units are checked."""
    y = str(model.inputs.y)
    variable = find_variable(data, y)
    if variable.dtype.kind not in "iuf" or set(variable.dims) != {"target", "time"}:
        raise ValueError(f"{y!r} must hold numbers over both target and time.")
    check_units(y, model.inputs.units.get(y), variable.attrs.get("units"), "the model")
    return over_grid(variable)


def refuse_bad_readings(name: str, values: np.ndarray, not_codes: Iterable[float] = ()) -> None:
    """Refuse an infinity, or a code for a gap that is not among `not_codes`."""
    if np.isinf(values).any():
        raise ValueError(f"{name!r} holds an infinite value. Replace it with NaN.")
    ends = [end.reduce(values, axis=None, initial=np.nan) for end in (np.fmin, np.fmax)]
    for code in find_codes(values, not_codes) if is_customary(np.array(ends)).any() else ():
        raise code_error(name, code)


def station_means(
    model: FittedModel, readings: xr.Dataset | None, step: float, spans: pd.DataFrame
) -> tuple[np.ndarray, np.ndarray]:
    """The training stations' means over (station, span), and the span of each of some rows.

    A mean is NaN where there are no readings, or too few.
    """
    ends, span = np.unique(spans[["start", "end"]].to_numpy(), axis=0, return_inverse=True)
    means, y = np.full((len(model.targets), len(ends)), np.nan), str(model.inputs.y)
    if readings is None or y not in readings or not len(ends):
        return means, span.ravel()
    readings = readings[[y]].sortby("time")
    rows = readings.get_index("target").astype(str).get_indexer(model.targets)
    first, stop = np.searchsorted(hours_of(readings.get_index("time")), ends.T - 1e-6)
    series, stations = output_of(model, readings), np.flatnonzero(rows >= 0)
    for strip in strips(len(stations), series.shape[1] // 32):
        values = series[rows[stations[strip]]].to_numpy().astype(float)
        refuse_bad_readings(y, values, series.attrs.get(NOT_CODES, ()))
        sums, counts = _sums(np.array([np.nan_to_num(values), ~np.isnan(values)]), first, stop)
        enough = counts >= np.maximum(MIN_COVERAGE * np.diff(ends).ravel() / step, 1)
        means[stations[strip]] = sums / np.where(enough, counts, np.nan)
    return means, span.ravel()


def _sums(values: np.ndarray, first: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """Over the last axis, from each `first` up to its `stop`."""
    totals = np.concatenate([np.zeros((*values.shape[:-1], 1)), values.cumsum(axis=-1)], axis=-1)
    return totals[..., stop] - totals[..., first]


def of_readings(
    model: FittedModel,
    data: xr.Dataset,
    numbers: np.ndarray,
    network: xr.Dataset | None,
    uncertainty: float,
) -> Compared | None:
    """The monthly means and the shapes that new readings show, at the sites with these numbers."""
    effect, y = _effect(model), str(model.inputs.y)
    values, step = output_of(model, data).to_numpy().astype(float), effect.persistence.step
    refuse_bad_readings(y, values, data[y].attrs.get(NOT_CODES, ()))
    clock, known = hours_of(data.get_index("time")), effect.places.measured.spans
    for number, start, end, _ in known[np.isnan(known[:, 3])]:
        values[
            np.ix_(numbers == number, (start - step / 2 <= clock) & (clock < end - step / 2))
        ] = np.nan
    if not (new := ~np.isnan(values).all(axis=1)).any():
        return None
    data, values, numbers = data.isel(target=new), values[new], numbers[new]
    months = np.unique(clock // MONTH) * MONTH
    table = pd.DataFrame(
        {"site": numbers.repeat(len(months)), "start": np.tile(months, len(numbers))}
    )
    table["end"] = table["start"] + MONTH
    compared, rest = _at_sites(model, data, numbers, table, network, values)
    size = effect.shapes.usual.size
    information, evidence, used = np.split(rest, [size**2, size**2 + size], axis=1)
    lacking = data.get_index("target")[~(taught := used.any(axis=1))]
    _tell_unused(lacking, bool(taught.any()))
    kept = compared[:, 0] > 0
    table = table.join(pd.DataFrame(compared[:, : len(_COLUMNS)], columns=_COLUMNS))[kept]
    table = table.assign(
        table=READINGS, start=table["first"], end=table["last"] + step, value=table["mean"]
    )
    spans = [
        _stretches(number, clock[hours > 0], step)
        for number, hours in zip(numbers, used, strict=True)
    ]
    likelihoods = numbers, *_without_seasons(effect, information, evidence)
    return Compared(
        table.assign(stated=uncertainty * table["value"].abs()),
        compared[kept, len(_COLUMNS) :],
        np.vstack(spans),
        tuple(part[taught] for part in likelihoods),
    )


def _without_seasons(
    effect: EffectFit, information: np.ndarray, evidence: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Shapes' likelihoods, with the seasonal coefficients integrated out over the stations' prior.

    The monthly means teach the seasons, which would otherwise count the same readings twice.
    """
    seasons, shapes = slice(effect.basis.seasons), effect.shapes
    information = information.reshape(*evidence.shape, evidence.shape[1])
    both, precision = np.dstack([information, evidence]), np.diag(1 / shapes.between[seasons])
    both[:, seasons, -1] += precision @ shapes.usual[seasons]
    seasonal = information[:, seasons, seasons] + precision
    both -= information[..., seasons] @ np.linalg.solve(seasonal, both[:, seasons])
    both[:, seasons] = both[..., seasons] = 0
    return both[..., :-1], both[..., -1]


def _stretches(number: int, clock: np.ndarray, step: float) -> np.ndarray:
    """The unbroken stretches of a site's readings, as rows of `MeasuredSites.spans`."""
    clock = np.sort(clock)
    start = clock[np.diff(clock, prepend=-np.inf) > 1.5 * step]
    end = clock[np.diff(clock, append=np.inf) > 1.5 * step] + step
    return np.column_stack([np.full(len(start), number), start, end, np.full(len(start), np.nan)])


def of_means(
    model: FittedModel,
    data: xr.Dataset,
    numbers: np.ndarray,
    table: pd.DataFrame,
    network: xr.Dataset | None,
    some_known: bool,
) -> Compared:
    """A table's means beside the model. The sites of `data` have these numbers.

    `some_known` says that others of the table's means have been learned from already.
    """
    effect, table = _effect(model), table.reset_index(drop=True)
    step = effect.persistence.step
    compared = np.zeros((len(table), len(_COLUMNS) + effect.shapes.usual.size))
    if "time" in data.dims and len(numbers):
        compared = _at_sites(model, data, numbers, table, network)[0]
    table = table.join(pd.DataFrame(compared[:, : len(_COLUMNS)], columns=_COLUMNS))
    lengths = (table["end"] - table["start"]) / step
    if (unweathered := (table["steps"] < _LEAST_COVERED * lengths).to_numpy()).any():
        reference = _by_network(model, network, table[unweathered])
        table.loc[unweathered, ["response", "deviation"]] = reference
        # The time of year needs no weather. The stations' readings already hold their mean shape.
        seasons = _seasons(effect, table[unweathered])
        table.loc[unweathered, "response"] -= seasons @ effect.shapes.usual
        compared[unweathered, len(_COLUMNS) :] = seasons
    kept = table["response"].notna().to_numpy()
    labels = effect.places.measured.sites.labels
    _tell_unused(np.unique(labels[table["site"][~kept]]), some_known or kept.any())
    table = table.assign(steps=lengths, by_network=unweathered)[kept]
    return Compared(table, compared[kept, len(_COLUMNS) :])


def _seasons(effect: EffectFit, table: pd.DataFrame) -> np.ndarray:
    """The means of the shape's functions in each row's span, with all but the seasons at 0."""
    clock, basis = np.linspace(table["start"], table["end"], 25)[1::2].ravel(), effect.basis
    x = np.zeros((len(clock), basis.columns.max(initial=0) + 1))
    means = basis(0 * clock, x, clock).reshape(12, len(table), -1).mean(axis=0)
    return means * (np.arange(means.shape[1]) < basis.seasons)


def _by_network(model: FittedModel, network: xr.Dataset | None, table: pd.DataFrame) -> np.ndarray:
    """The response and the deviation in each row's span, from what the stations read in it."""
    effect = _effect(model)
    stations = effect.places.evidence.measurements[: len(model.targets)]
    means, span = station_means(model, network, effect.persistence.step, table)
    if effect.ratio:
        means /= rough_ratios(stations.value, stations.response).clip(priors.LEAST_RATIO)[:, None]
        deviation = np.median(stations.deviation / stations.value.clip(1e-100)) * table["value"]
    else:
        means -= (stations.value - stations.response)[:, None]
        deviation = np.full(len(table), np.median(stations.deviation))
    return np.column_stack([pd.DataFrame(means).mean().to_numpy()[span], deviation])


def _tell_unused(labels: Iterable[str], some_used: bool) -> None:
    lack = f"the model's inputs are missing for most of that time at {listing(labels := [*labels])}"
    if not some_used:
        raise ValueError(
            f"Nothing can be learned: {lack}. Give weather that covers the campaign or, for means, "
            "the stations' readings of that time as readings=."
        )
    if labels:
        warn(f"Some of what was measured is left out, since {lack}.")


def _effect(model: FittedModel) -> EffectFit:
    assert isinstance(model.unlimited, EffectFit)
    return model.unlimited


def _at_sites(
    model: FittedModel,
    data: xr.Dataset,
    numbers: np.ndarray,
    table: pd.DataFrame,
    network: xr.Dataset | None,
    readings: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """What `_compare` gives: for each row of the table, and then the rest for each site."""
    with warnings.catch_warnings():
        # A site that is unlike the stations is the one most worth measuring.
        warnings.filterwarnings("ignore", "Outside the area of applicability")
        given = model.at(data, network if model.inputs.network else None)
    size, rows_of = _effect(model).shapes.usual.size, table.groupby("site").indices
    rows = [rows_of[number] for number in numbers]
    columns = table.reindex(columns=["start", "end", "value"]).to_numpy(float)
    records = {
        label: (columns[rows[site]], None if readings is None else readings[site])
        for site, label in enumerate(given.sites.labels.tolist())
    }
    split = max(map(len, rows)) * (len(_COLUMNS) + size)
    width = split + (0 if readings is None else size**2 + size + readings.shape[1])
    assert isinstance(model.fit, Limited)
    results = np.asarray(given.map(partial(_compare_each, model.fit, records, split, width), width))
    compared = np.zeros((len(table), len(_COLUMNS) + size))
    for site_rows, result in zip(rows, results[:, :split], strict=True):
        compared[site_rows] = result.reshape(-1, compared.shape[1])[: len(site_rows)]
    return compared, results[:, split:]


def _compare_each(
    fit: Limited,
    records: dict[str, tuple[np.ndarray, np.ndarray | None]],
    split: int,
    width: int,
    given: SiteColumns,
) -> np.ndarray:
    results = np.zeros((len(given.sites), width))
    for site, label in enumerate(given.sites.labels.tolist()):
        compared, *rest = _compare(fit, given, site, *records[label])
        results[site, : compared.size] = compared.ravel()
        if rest:
            results[site, split:] = np.concatenate(rest, axis=None)
    return results


def _compare(
    fit: Limited, given: SiteColumns, site: int, spans: np.ndarray, readings: np.ndarray | None
) -> tuple[np.ndarray, ...]:
    """For each of a site's spans, `_COLUMNS` and the means of the shape's functions.

    With `readings`, only their times count. The shape's likelihood and a mask of them then follow.
    """
    effect = fit.fit
    assert isinstance(effect, EffectFit)
    counted = True if readings is None else ~np.isnan(readings)
    rows = fit.clipped(given.rows(slice(site, site + 1), counted=counted))
    if not len(rows):
        return (np.zeros(1),)
    rows = rows[np.argsort(given.clock[rows.times])]
    assert rows.times is not None
    clock, (response, basis) = given.clock[rows.times], effect.parts(rows, effect.trend)
    first, stop = np.searchsorted(clock, spans[:, :2].T - 1e-6)
    steps = stop - first

    def means(columns: np.ndarray) -> np.ndarray:
        return _sums(columns, first, stop) / steps.clip(1)

    y = np.zeros(len(rows)) if readings is None else readings[rows.times]
    values, responses = spans[:, 2] if readings is None else means(y), means(response)
    # Errors grow with the site's level.
    totals = [np.array([steps @ part / max(steps.sum(), 1)]) for part in (values, responses)]
    usual = mean_and_deviation(effect.errors["time"], response)[1] * effect.widening(rows)
    error = np.sqrt(np.mean(usual**2) * effect.persistence.of_mean(steps.sum(keepdims=True)))
    factor = rough_ratios(totals[0], totals[1], error).clip(priors.LEAST_RATIO) ** effect.ratio
    centre = effect.floored(response * factor if effect.ratio else response + totals[0] - totals[1])
    if effect.ratio:
        # Errors that last for weeks are hardly smaller in a clean season than in a usual one.
        centre = centre * np.clip(effect.usual / totals[1].clip(1e-100), 1, 1 / priors.LEAST_RATIO)
    deviation = mean_and_deviation(effect.errors["time"], centre)[1] * effect.widening(rows)
    ends = clock[first.clip(max=len(clock) - 1)], clock[(stop - 1).clip(0)]
    columns = steps, *ends, values, responses, np.sqrt(means(deviation**2).clip(0)), *means(basis.T)
    if readings is None:
        return (np.column_stack(columns),)
    raw, y = effect.regression(rows, response, y)
    scaled = raw.T * deviation / len(y)
    sums = (
        raw.T @ raw / len(y),
        y @ raw / len(y),
        effect.persistence.times(scaled, clock) @ scaled.T,
    )
    likelihood = effect.basis.likelihood(sums[0][None], sums[1][None], sums[2][None], factor)
    return np.column_stack(columns), *likelihood, np.bincount(rows.times, minlength=given.steps)

"""Learning a new site's effect from a short campaign, or from the means that tubes give.

Either is a few weighted sums of the site's hours, which update its posterior. Their noise comes
from how long the stations' errors last, so two weeks count for far less than 336 readings would.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from scipy.linalg import null_space, orth

from zsr_dask._checks import listing, unknown_name, warn
from zsr_dask.data.features import hours_of
from zsr_dask.data.periods import step_of
from zsr_dask.data.plausible import NOT_CODES, code_error, find_codes, is_customary
from zsr_dask.data.problem import over_grid
from zsr_dask.data.sites import find_variable
from zsr_dask.data.units import check_units
from zsr_dask.stations.effect import EffectFit, posterior
from zsr_dask.stations.errors import mean_and_deviation
from zsr_dask.training.fitted import FittedModel, SiteColumns
from zsr_dask.training.predictor import Rows
from zsr_dask.training.response import Limited

# A mean is compared with the model's only if this share of its period can be predicted.
_LEAST_COVERED = 0.5
# How much likelier a campaign must be under a wider prior, for that one to be taken.
_ODDS = 20
NO_EFFECT = (
    "This model has no station effect to update. Fit AutoDSIL, or DSIL without a side_scale, to "
    "two stations or more."
)


@dataclass(frozen=True)
class _Record:
    """What was measured at a site: `values` over spans from `start` up to `end`.

    A record without `uncertainty` is one of single readings.
    """

    start: np.ndarray
    end: np.ndarray
    values: np.ndarray
    uncertainty: np.ndarray | None

    def without(self, spans: np.ndarray) -> "_Record":
        """Less its gaps, and what lies mostly inside these (start, end) spans."""
        middle = (self.start + self.end)[:, None] / 2
        kept = ~((spans[:, 0] <= middle) & (middle < spans[:, 1])).any(axis=1) & ~np.isnan(
            self.values
        )
        return _Record(*(None if own is None else own[kept] for own in vars(self).values()))  # type: ignore[arg-type]

    def spans(self) -> np.ndarray:
        """The stretches of time that it covers, as (start, end)."""
        order = np.argsort(self.start)
        start, end = self.start[order], np.maximum.accumulate(self.end[order])
        breaks = start[1:] > end[:-1] + 1e-6
        return np.column_stack([start[np.append(True, breaks)], end[np.append(breaks, True)]])


def updated(
    state: FittedModel, data: xr.Dataset, means: pd.DataFrame | None, readings: xr.Dataset | None
) -> FittedModel | None:
    """The model of one output once it has learned, or None if there is nothing new."""
    if not isinstance(state.fit, Limited) or not isinstance(effect := state.fit.fit, EffectFit):
        raise ValueError(NO_EFFECT)
    known, time = effect.known, data.get_index("time")
    labels, step = data.get_index("target").astype(str), effect.persistence.step
    effect.check_step(step_of(time), ", with daily readings as means=table, a row for each day")
    rows = known.find(state.describe(data))
    new = (rows < 0) | (rows >= len(state.targets))
    if means is None:
        records = _of_readings(state, data.isel(target=new), step)
    else:
        records = _of_means(state, means, labels, time)
    for label, row in zip(labels, rows, strict=True):
        if label in records:
            records[label] = records[label].without(
                known.campaigns[known.campaigns[:, 0] == row, 1:]
            )
    chosen = new & [label in records and len(records[label].values) > 0 for label in labels]
    if not chosen.any():
        return None
    # A Dataset that holds the network as well as the new sites supplies its own readings.
    network = data if readings is None and state.inputs.network else readings
    given = state.at(data.isel(target=chosen), network)
    size, clock = known.mean.shape[1], hours_of(time)
    width = size + size**2 + max(len(records[label].values) for label in labels[chosen])
    found = np.asarray(given.map(partial(_learn_each, state.fit, records, clock, width), width))
    mean, covariance, used = np.split(found, [size, size + size**2], axis=1)
    spans, unused = [], []
    for label, own in zip(given.sites.labels.tolist(), used, strict=True):
        record = records[label]
        own = own[: len(record.values)] > 0
        if not own.any() or (record.uncertainty is not None and not own.all()):
            unused.append(label)
        record = replace(record, values=np.where(own, record.values, np.nan))
        spans.append(record.without(np.empty((0, 2))).spans() if own.any() else np.empty((0, 2)))
    lack = f"the model's inputs are missing for most of that time at {listing(unused)}"
    if not (taught := used.any(axis=1)).any():
        raise ValueError(f"Nothing can be learned: {lack}. Give weather that covers the campaign.")
    if unused:
        warn(f"Some of what was measured is left out, since {lack}.")
    known = known.including(
        given.sites[taught],
        mean[taught],
        covariance[taught].reshape(-1, size, size),
        [own for own in spans if len(own)],
    )
    return replace(state, fit=replace(state.fit, fit=replace(effect, known=known)))


def _of_readings(state: FittedModel, data: xr.Dataset, step: float) -> dict[str, _Record]:
    y, labels = str(state.inputs.y), data.get_index("target").astype(str).tolist()
    if y not in data:
        raise ValueError(
            f"The data has no {y!r} to learn from. Add the campaign's readings to it, or give "
            "means over periods as means=table."
        )
    values, clock = (
        output_of(state, data).to_numpy().astype(float),
        hours_of(data.get_index("time")),
    )
    refuse_bad_readings(y, values, data[y].attrs.get(NOT_CODES, ()))
    return {
        label: _Record(clock, clock + step, own, None)
        for label, own in zip(labels, values, strict=True)
    }


def output_of(state: FittedModel, data: xr.Dataset) -> xr.Variable:
    """The model's output in a Dataset, over (target, time), once its units are checked."""
    y = str(state.inputs.y)
    variable = find_variable(data, y)
    if variable.dtype.kind not in "iuf" or set(variable.dims) != {"target", "time"}:
        raise ValueError(f"{y!r} must hold numbers over both target and time.")
    check_units(y, state.inputs.units.get(y), variable.attrs.get("units"), "the model")
    return over_grid(variable)


def refuse_bad_readings(name: str, values: np.ndarray, not_codes: Iterable[float] = ()) -> None:
    """Refuse an infinity, or a code for a gap that is not among `not_codes`."""
    if np.isinf(values).any():
        raise ValueError(f"{name!r} holds an infinite value. Replace it with NaN.")
    ends = [end.reduce(values, axis=None, initial=np.nan) for end in (np.fmin, np.fmax)]
    for code in find_codes(values, not_codes) if is_customary(np.array(ends)).any() else ():
        raise code_error(name, code)


def _of_means(
    state: FittedModel, means: pd.DataFrame, labels: pd.Index, time: pd.Index
) -> dict[str, _Record]:
    y = str(state.inputs.y)
    if not isinstance(time, pd.DatetimeIndex):
        raise ValueError("Means over periods need a Dataset whose time holds dates.")
    table = means.dropna(subset=y).reset_index(drop=True)
    values = table[y].to_numpy()
    errors = table["absolute_error"].fillna(table["relative_error"] * np.abs(values)).to_numpy()
    start, end = (hours_of(pd.DatetimeIndex(table[name])) for name in ("start", "end"))
    names, spelt = table["target"], {label.casefold(): label for label in labels}
    sites = names.where(names.isin(labels), names.str.casefold().map(spelt))
    for name in names[sites.isna()]:
        raise unknown_name("site", name, labels)
    return {
        str(site): _Record(start[at], end[at], values[at], np.nan_to_num(errors[at]))
        for site, at in sites.groupby(sites).indices.items()
    }


def _learn_each(
    fit: Limited, records: dict[str, _Record], clock: np.ndarray, width: int, given: SiteColumns
) -> np.ndarray:
    """A row for each site: its posterior mean and covariance, then which values were used."""
    found = np.zeros((len(given.sites), width))
    for site, label in enumerate(given.sites.labels.tolist()):
        rows = fit.clipped(given.rows(slice(site, site + 1)))
        order = np.argsort(clock[rows.times])
        parts = _learn(fit.find(EffectFit), rows[order], clock[rows.times][order], records[label])
        row = np.concatenate(parts, axis=None)
        found[site, : len(row)] = row
    return found


def _learn(
    effect: EffectFit, rows: Rows, clock: np.ndarray, record: _Record
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One site's posterior, from its complete rows at these rising times."""
    (prior,), spread = effect.coefficients(rows.sites), effect.covariance(rows.sites)
    first, stop = (np.searchsorted(clock, edge - 1e-6) for edge in (record.start, record.end))
    used = stop - first >= _LEAST_COVERED * (record.end - record.start) / effect.persistence.step
    if record.uncertainty is None:
        used &= np.isin(record.start, clock)
    if not used.any():
        return prior, spread, used
    first, stop, values = first[used], stop[used], record.values[used]
    if record.uncertainty is None:
        rows, clock = rows[np.sort(first)], clock[np.sort(first)]
    (shared, basis), widening = effect.parts(rows), effect.widening(rows)
    if record.uncertainty is None:
        weights, own = basis.T / len(basis), np.zeros(basis.shape[1])
        seen = weights @ values[np.argsort(first)]
    else:
        at = np.arange(len(rows))
        weights = ((first[:, None] <= at) & (at < stop[:, None])) / (stop - first)[:, None]
        seen, own = values, record.uncertainty[used] ** 2
    mean, design = prior, weights @ basis
    # Errors grow with the site's level, which the first round finds.
    for _ in range(2):
        centre = effect.floored(shared + basis @ mean)
        bias, deviation = mean_and_deviation(effect.errors["time"], centre) * widening
        scaled = weights * deviation
        noise = effect.persistence.times(scaled, clock) @ scaled.T + np.diag(own)
        surprise = seen - weights @ (centre + bias) + design @ mean
        errors, free = surprise - design @ prior, np.ones(len(prior))
        if record.uncertainty is not None:
            noise += _scatter(design @ spread @ design.T + noise, errors) * np.eye(len(noise))
            # Long means show a site's level, but hardly its response to the weather.
            free[1:] = 0
        wide = _widened(spread, free, design, noise, errors, effect.basis.scale[0])
        mean, covariance = posterior(prior, wide, design, noise, surprise)
    return mean, covariance, used


def _scatter(expected: np.ndarray, errors: np.ndarray) -> float:
    """The variance by which a site's means differ from each other beyond the `expected` covariance.

    It is the restricted maximum likelihood estimate, and 0 unless Akaike's criterion prefers it.
    """
    contrasts = null_space(np.ones((1, len(errors))))
    variances, axes = np.linalg.eigh(contrasts.T @ expected @ contrasts)
    if not (squares := (errors @ contrasts @ axes) ** 2).any():
        return 0.0
    added = squares.mean() * np.append(0, np.logspace(-3, 0, 25))
    each = variances.clip(1e-6 * squares.mean()) + added[:, None]
    deviance = (np.log(each) + squares / each).sum(axis=1)
    return float(added[(deviance + 2 * (added > 0)).argmin()])


def _widened(
    spread: np.ndarray,
    free: np.ndarray,
    design: np.ndarray,
    noise: np.ndarray,
    errors: np.ndarray,
    scale: float,
) -> np.ndarray:
    """The prior covariance, with more for the `free` terms if that makes the errors far likelier.

    A few stations may be alike by chance, which must not overrule what a site has measured.
    """
    expected, extra = design @ spread @ design.T + noise, (design * free) @ design.T
    # Only the directions in which the site's effect shows can tell about its size.
    seen = orth(design, 1e-5)
    expected, extra, errors = seen.T @ expected @ seen, seen.T @ extra @ seen, errors @ seen
    if not (np.linalg.eigvalsh(expected) > 0).all():
        return spread
    added = scale**2 * np.append(0, np.logspace(-4, 1, 11))
    each = expected + added[:, None, None] * extra
    deviance = np.linalg.slogdet(each)[1] + np.linalg.inv(each) @ errors @ errors
    best = (deviance + 2 * np.log(_ODDS) * (added > 0)).argmin()
    return spread + added[best] * np.diag(free)

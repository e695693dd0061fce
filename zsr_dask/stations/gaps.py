"""Filling the gaps in stations' records.

The model's prediction is corrected by a ridge regression, on the station's own history, towards the
stations that go with it most closely. What that leaves unexplained is carried into each gap from
the hours on either side, as far as such errors last.
"""

from collections.abc import Callable
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask.cluster.executor import one_blas_thread
from zsr_dask.data.compass import is_direction
from zsr_dask.data.features import hours_of
from zsr_dask.data.plausible import NOT_CODES
from zsr_dask.data.sites import DIMS
from zsr_dask.kernels.features import strips, thinning
from zsr_dask.solvers.kriging import kriging_weights
from zsr_dask.stations.campaigns import output_of, refuse_bad_readings
from zsr_dask.stations.errors import SPANS, Persistence, mean_and_deviation, span_sums
from zsr_dask.stations.trend import seasons_of, strangeness
from zsr_dask.training.fitted import FittedModel
from zsr_dask.training.predictor import Calibration

# The neighbours in a regression, and the closest few, which give the steps on either side too.
_NEIGHBOURS, _LAGGED = 32, 6
# Neighbours are chosen on a subsample of this many times.
_TIMES, _VALUES = 4000, 2**23
# A station with fewer readings keeps the model's own prediction and interval.
_LEAST_READINGS = 100
_FOLDS, _PENALTIES = 5, np.logspace(0.5, -4, 10)
# Which readings before a gap, and after it, are carried into it.
_RANKS = np.array([0, 1, 2, 3, 5, 8, 12, 17, 23, 35, 47, 71, 119, 191])
_PARTS = ["prediction", "lower", "upper"]


def filled(
    state: FittedModel, data: xr.Dataset, level: float, readings: xr.Dataset | None
) -> xr.Dataset:
    own, time = output_of(state, data), data.get_index("time")
    network, y = own, str(state.inputs.y)
    if is_direction(y, own.attrs):
        raise ValueError(
            f"{y!r} is a direction, and a gap between 350° and 10° would be filled with 180°. Fill "
            "its sine and its cosine, or the wind's two components."
        )
    if readings is not None:
        others = ~readings.get_index("target").astype(str).isin(
            data.get_index("target").astype(str)
        )
        others = output_of(state, readings[[y]].isel(target=others).reindex(time=time))
        network = xr.Variable.concat([own, others], "target")
    modelled = state.at(data, readings if state.inputs.network else None).intervals(level)
    parts = xr.Variable.concat([own, *(modelled[name].variable for name in _PARTS)], "part")
    refuse = partial(refuse_bad_readings, y, not_codes=own.attrs.get(NOT_CODES, ()))
    fill = partial(
        _fill_station, refuse, hours_of(time), time.dtype.kind == "M", level, state.floor
    )
    near = _closest(network, own.shape[0])
    if parts.chunks or network.chunks:
        series = network.chunk({"time": -1}).data[near.ravel()]
        found = da.map_blocks(
            lambda own, others: fill(own[:, 0], others)[:, None],
            parts.chunk({"part": -1, "target": 1, "time": -1}).data,
            series.rechunk((near.shape[1], -1)),
            chunks=(3, 1, len(time)),
            meta=np.empty((0, 0, 0)),
            dtype=float,
        )
    else:
        values, series = parts.values, network.values
        found = np.stack([fill(values[:, n], series[one]) for n, one in enumerate(near)], axis=1)
    filled = modelled.drop_vars(["applicable", "in_range"], errors="ignore")
    filled = filled.copy(data=dict(zip(_PARTS, found, strict=True)))
    return filled.assign(
        filled=(DIMS, (own.isnull() & filled["prediction"].variable.notnull()).data)
    )


def _closest(network: xr.Variable, count: int) -> np.ndarray:
    """For the first `count` stations: itself, then those whose readings correlate most with its."""
    m, steps = network.shape
    kept = thinning(np.arange(steps), min(_TIMES, _VALUES / m) / steps)
    sample = pd.DataFrame(network[:, kept].values.T)
    z = ((sample - sample.mean()) / sample.std()).to_numpy().T
    present, z = (
        np.isfinite(z).astype(np.float32),
        np.nan_to_num(z, posinf=0, neginf=0).astype(np.float32),
    )
    near = []
    for rows in strips(count, m):
        # Stations that seldom ran together tell little of each other.
        closeness = z[:count][rows] @ z.T / (present[:count][rows] @ present.T + 0.05 * z.shape[1])
        closeness[np.arange(len(closeness)), np.arange(count)[rows]] = np.inf
        near.append(np.argsort(-closeness, axis=1)[:, : 1 + _NEIGHBOURS])
    return np.vstack(near)


def _fill_station(
    refuse: Callable[[np.ndarray], None],
    clock: np.ndarray,
    dated: bool,
    level: float,
    floor: float | None,
    own: np.ndarray,
    series: np.ndarray,
) -> np.ndarray:
    """The filled record and its bounds, from the readings and the model's three rows in `own`.

    `series` has the station's readings again, and then its neighbours'.
    """
    refuse(series.astype(float))
    order = np.argsort(clock)
    (y, *modelled), neighbours, clock = own[:, order].astype(float), series[1:, order], clock[order]
    found, gaps = np.array(modelled), np.isnan(y)
    if gaps.any() and (~gaps).sum() >= _LEAST_READINGS and np.nanstd(y) > 0:
        with one_blas_thread():
            ends = (1 + np.array([-level, level])) / 2
            regressed, variance = _regress(y, _columns(modelled[0], neighbours), clock)
            first = _carry(y, regressed, np.sqrt(variance), clock, ends)
            # When the whole network is down, the station's own readings are the best there is.
            second = _carry(y, np.full(len(y), np.nanmean(y)), np.ones(len(y)), clock, ends)
        learned = np.where(second[3] < first[3], second[:3], first[:3])
        # The station's own record says little of seasons that it lacks. The model has others'.
        unseen = np.sqrt(strangeness(seasons_of(clock[~gaps]), clock[gaps])) * dated
        found[:, gaps] = learned + np.nan_to_num(unseen * (found[:, gaps] - learned))
        found = found if floor is None else np.maximum(found, floor)
    return np.where(gaps, found, y)[:, np.argsort(order)]


def _columns(predicted: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """The prediction and the neighbours' readings, then the first of those a step on and back."""
    columns = np.vstack([predicted, neighbours])
    padded = np.pad(columns[: 1 + _LAGGED], [(0, 0), (1, 1)], constant_values=np.nan)
    return np.vstack([columns, padded[:, :-2], padded[:, 2:]])


def _regress(
    y: np.ndarray, columns: np.ndarray, clock: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The readings as the columns that are present at each time predict them, and the variance.

    The coefficients shrink towards the first column alone, by the penalty that best predicts
    held-out stretches of the record.
    """
    seen = ~np.isnan(y)
    table = pd.DataFrame(columns[:, seen].T)
    centre, scale = table.mean().to_numpy()[:, None], table.std().to_numpy()[:, None]
    usable = (table.count().to_numpy() >= seen.sum() / 4) & (
        scale[:, 0] > 1e-9 * np.abs(centre[:, 0])
    )
    level, unit = y[seen].mean(), y[seen].std()
    if not usable.any():
        return np.full(len(y), level), np.ones(len(y))
    z, wanted = (columns - centre)[usable] / scale[usable], (y[seen] - level) / unit
    present, prior = ~np.isnan(z), np.zeros(len(z))
    prior[0] = min(scale[0, 0] / unit, 1) if usable[0] else 0
    x = _imputed(z[:, seen])
    folds = np.arange(len(wanted)) * 4 * _FOLDS // len(wanted) % _FOLDS
    grams = np.array([x[:, folds == n] @ x[:, folds == n].T for n in range(_FOLDS)]) / len(wanted)
    crosses = np.array([x[:, folds == n] @ wanted[folds == n] for n in range(_FOLDS)]) / len(wanted)
    gram, cross, ridges = (
        grams.sum(axis=0),
        crosses.sum(axis=0),
        _PENALTIES[:, None, None] * np.eye(len(z)),
    )
    coef = np.linalg.solve(
        (gram - grams)[:, None] + ridges, ((cross - crosses)[:, None] + ridges @ prior)[..., None]
    )[..., 0]
    losses = 1 + np.einsum("fpi,fpi->p", coef, coef @ grams - 2 * crosses[:, None])
    ridge = ridges[losses.argmin()]
    weights, variance = kriging_weights(
        present, gram + ridge, cross + ridge @ prior, 1 + prior @ ridge @ prior, ordinary=False
    )
    fitted = np.einsum("ct,ct->t", weights, np.nan_to_num(z))
    # In a gap, the errors are those of held-out stretches rather than of the fit.
    best = np.linalg.solve(gram + ridge, cross + ridge @ prior)
    optimism = losses.min() / max(np.mean((wanted - best @ x) ** 2), 1e-12)
    return level + unit * fitted, variance.clip(1e-9) * np.where(seen, 1, max(optimism, 1))


def _imputed(z: np.ndarray) -> np.ndarray:
    """Standardised columns, with each gap filled from the others by a few rounds of regression."""
    present = ~np.isnan(z)
    x = np.where(present, z, np.nansum(z, axis=0) / present.sum(axis=0).clip(1))
    for _ in range(3):
        precision = np.linalg.inv(x @ x.T / x.shape[1] + 0.02 * np.eye(len(x)))
        for row, own, gaps in zip(range(len(x)), precision, ~present, strict=True):
            x[row, gaps] -= own @ x[:, gaps] / own[row]
    return x


def _carry(
    y: np.ndarray, fitted: np.ndarray, spread: np.ndarray, clock: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """In the gaps: `fitted` plus its errors kriged in time, the bounds, and the standard error."""
    seen = ~np.isnan(y)
    errors = ((y - fitted) / spread)[seen]
    calibration = Calibration.of(fitted[seen], errors, np.zeros(len(errors)), None)
    bias, deviation = mean_and_deviation(calibration, fitted)
    deviation = deviation.clip(1e-9)
    z = (errors - bias[seen]) / deviation[seen]
    step = float(np.median(np.diff(clock)))
    steps = ((clock[seen] - clock[seen][0]) / step).round().astype(int)
    variances = span_sums(z, steps) / len(z) * (steps[-1] + 1 >= 2 * SPANS)
    persistence = Persistence.of(variances, steps[-1] + 1, step)
    carried, left = _krige_in_time(z, clock[seen], clock[~seen], persistence)
    fitted, spread, bias, deviation = (own[~seen] for own in (fitted, spread, bias, deviation))
    value, width = fitted + spread * (bias + deviation * carried), spread * np.sqrt(left)
    at = value if np.ptp(calibration.centres) else fitted
    low, high = (calibration.errors(at, ends) - mean_and_deviation(calibration, at)[0][:, None]).T
    return np.array(
        [value, value + width * low.clip(None, 0), value + width * high.clip(0), width * deviation]
    )


def _krige_in_time(
    values: np.ndarray, known: np.ndarray, wanted: np.ndarray, persistence: Persistence
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance at `wanted` times, of a standard series that is `known` at others."""
    after = np.searchsorted(known, wanted)
    offsets, mean, variance = (
        np.append(-1 - _RANKS, _RANKS),
        np.empty(len(wanted)),
        np.empty(len(wanted)),
    )
    for strip in strips(len(wanted), len(offsets) ** 2):
        edges, gap = np.unique(after[strip], return_inverse=True)
        near = edges[:, None] + offsets
        exists, near = (near >= 0) & (near < len(known)), near.clip(0, len(known) - 1)
        between = persistence.correlation(known[near][..., None] - known[near][:, None])
        between = between * exists[..., None] * exists[:, None] + np.eye(len(offsets)) * (
            1e-6 + ~exists[:, None]
        )
        to_gap = persistence.correlation(wanted[strip, None] - known[near][gap]) * exists[gap]
        weights = np.einsum("tij,tj->ti", np.linalg.inv(between)[gap], to_gap)
        mean[strip] = np.einsum("ti,ti->t", weights, values[near][gap])
        variance[strip] = 1 - np.einsum("ti,ti->t", weights, to_gap)
    return mean, variance.clip(1e-9)

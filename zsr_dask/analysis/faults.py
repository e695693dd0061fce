"""`check_stations`: finding the monitors whose readings step, drift or stick.

A station's daily means are held against those of its peers, the stations that move most like it.
The departure is taken to be weather, slow wander and a seasonal pattern of its own. A fault is a
step or a ramp that explains it far better than those alone. Comparing a station with its best
correlated neighbours comes from the homogenisation of climate records.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from distributed import Client
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from zsr_dask._checks import check_number, listing, warn
from zsr_dask.cluster.executor import Executor, one_blas_thread, open_executor
from zsr_dask.data.compass import is_direction
from zsr_dask.data.loading import scan_features
from zsr_dask.data.periods import MIN_COVERAGE, Periods, time_step
from zsr_dask.data.plausible import NOT_CODES, Extremes, code_error
from zsr_dask.data.problem import Problem
from zsr_dask.data.quantities import quantity_kind
from zsr_dask.kernels.features import strips

_DAY, _YEAR = pd.Timedelta("1D"), 365.25
# A station is compared with up to this many peers, each of which shares so many days with it.
_PEERS, _LEAST_DAYS = 10, 20
# A long record is averaged over whole weeks, so that it has at most this many values.
_MOST_BINS = 160
# A fault needs this many days on either side of its start, or a fifth of a short record.
_MARGIN_DAYS = 21
# How many standard errors a fault must stand out by.
_CLEARLY = 3.5
# A step that ends again can be placed in far more ways, so it must gain this much more likelihood.
_PRICE_OF_AN_END = 5
# The logarithms add this share of a station's level, or noise near 0 would rule them.
_SOFTENING = 0.3
# The days over which the weather, and a sound instrument's wander, are correlated.
_WEATHER_DAYS, _WANDER_DAYS = 1.5, 60
# The sizes of the wander to try, beside the noise, and of the seasonal pattern, in logarithms.
_WANDERS, _SEASONS = (0.15, 0.4, 1.0), (0.04, 0.25)
# A run of readings is stuck if it lasts a day, has this many readings, and is so many times as long
# as is usual. Each station reports its longest few.
_LEAST_RUN, _UNUSUAL, _RUNS = 8, 4, 10
# A stuck reading may flicker by one in its last digit, or by this share of its usual change.
_FLICKER = 0.1
# Such a run has this many readings, and turns from rising to falling or back at this share of them.
# A dry spell, or a river that falls slowly, does not.
_LEAST_FLICKERING, _TURNS = 24, 0.15


def check_stations(
    problem: Problem, *, min_change: float = 0.15, client: Client | None = None
) -> pd.DataFrame:
    """Find the stations whose readings have stepped, drifted or stuck.

    Each station is compared with those that move most like it, so it needs neither positions nor
    weather. What the whole network does, and a station's own seasonal pattern, are no faults.

    Parameters
    ----------
    problem : a `Problem` with at least 3 stations. Only its output is read.
        That may not be a direction.
    min_change : the least step or drift to report: 0.15 is 15% of the readings
    client : the cluster; by default the current client, or else this process

    Returns
    -------
    A row for each station, indexed by output too if there are several.

    - `suspect`: whether it has a fault
    - `fault`: "step", "drift" or "stuck"; else "none", or "unchecked" if it shares too few days
      with two other stations
    - `since`, `until`: when the fault began and ended, in UTC. `until` is missing if it lasts
    - `change`: how far the readings are from what was to be expected, so -0.3 is 30% too low. For
      a drift, that is at the record's end. For an output that shifts and does not scale, such as a
      temperature or a pressure, it is a share of the standard deviation of a station's daily means
    - `stuck`: how many of its readings are stuck
    - `score`: by how many standard errors the likeliest step or drift stands out

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> data = zsr.synthetic_network(n_targets=6, days=120)
    >>> data.NO2[2, 24 * 59 :] *= 0.7
    >>> found = zsr.check_stations(zsr.Problem(data, "NO2"))
    >>> found.fault[found.suspect].to_dict(), found.change.dropna().round(1).tolist()
    ({'synthetic-002': 'step'}, [-0.3])
    """
    if not isinstance(problem, Problem):
        raise TypeError(
            f"Expected a Problem, not a {type(problem).__name__}. Say which variable to check, as "
            "in check_stations(Problem(data, 'NO2'))."
        )
    if not problem._outputs:
        raise ValueError("The problem has no output to check. Give y, as in Problem(data, 'NO2').")
    if problem.time.dtype.kind != "M":
        raise ValueError("Telling a fault from a season needs dates, but 'time' is a plain index.")
    for y in (y for y in problem._outputs if is_direction(y, problem.data[y].attrs)):
        raise ValueError(
            f"{y!r} is a direction, which has no daily mean to step or drift. Check the wind's "
            "eastward and northward parts instead."
        )
    check_number("min_change", min_change, zero=True)
    with open_executor(client) as executor:
        tables = {
            y: _check(Problem(problem.data, y), min_change, executor) for y in problem._outputs
        }
    return pd.concat(tables, names=["output"]) if problem._several else tables[problem._outputs[0]]


def _check(problem: Problem, min_change: float, executor: Executor) -> pd.DataFrame:
    calendar, y = _Calendar.of(problem), problem._outputs[0]
    records = scan_features(problem, partial(_summarise, calendar), executor, True, times=True)
    extremes = sum((one.extremes for one in records), Extremes())
    for code in extremes.codes(problem.data[y].attrs.get(NOT_CODES, ())):
        raise code_error(y, code)
    if (count := sum(bool(len(one.extremes.values)) for one in records)) < 3:
        raise ValueError(
            f"It takes 3 stations to tell which of them is at fault, and {count} have readings of "
            f"{y!r}. Add neighbouring stations."
        )
    # Going by the sorted labels, the order of the stations changes nothing.
    order = problem.targets.astype(str).argsort()
    records = [records[number] for number in order]
    stuck = _stuck_runs(records, calendar.least_run)
    means = np.array([one.means for one in records])
    for own, runs in zip(means, stuck, strict=True):
        for first, last, _, _ in runs.astype(int):
            own[calendar.day[first] : calendar.day[last] + 1] = np.nan
    with one_blas_thread():
        shifts = quantity_kind(y, problem.data[y].attrs, means) == "level"
        network = _Network(means, calendar.days, min_change, shifts)
        faults = network.find_faults()
        rows = [
            _describe(network, calendar, station, faults[station], runs)
            for station, runs in enumerate(stuck)
        ]
    table = pd.DataFrame(rows, problem.targets[order]).reindex(problem.targets)
    for name in "since", "until":
        table[name] = table[name].astype(problem.time.dtype)
    if (unchecked := table["fault"] == "unchecked").any():
        warn(
            f"{y!r} at {listing(table.index[unchecked])} shares too few days with two other "
            f"stations to be checked for steps and drift. It takes {_LEAST_DAYS}."
        )
    return table


def _describe(
    network: "_Network",
    calendar: "_Calendar",
    station: int,
    fault: "_Fault | None",
    runs: np.ndarray,
) -> dict[str, Any]:
    """A station's row. It names a step or drift before a run that was stuck for under a week."""
    kind, since, until, change = "none" if fault else "unchecked", None, None, np.nan
    first, last, _, value = runs[runs[:, 2].argmax()] if len(runs) else np.zeros(4)
    days = slice(calendar.day[int(first)], calendar.day[int(last)] + 1)
    if fault and network.is_clear(fault) and days.stop - days.start <= 7:
        kind, change, since = fault.kind, fault.change, calendar.begin[fault.start]
        until = calendar.begin[fault.stop] if fault.stop < len(calendar.begin) else None
    elif len(runs):
        kind, since = "stuck", calendar.time[int(first)]
        later = np.isfinite(network.logs[station, days.stop :]).any()
        until = calendar.time[int(last)] if later else None
        change = network.change_of_value(station, value, days)
    row = {"suspect": since is not None, "since": since, "change": change, "fault": kind}
    score = fault.score if fault else np.nan
    return row | {"until": until, "stuck": int(runs[:, 2].sum()), "score": score}


@dataclass(frozen=True)
class _Calendar:
    """The sorted times, and the days that they fall in. Coarser data has a "day" for each time.

    `rank` is each of the problem's times' place in `time`, and `day` numbers each one's day.
    """

    time: np.ndarray
    rank: np.ndarray
    day: np.ndarray
    begin: np.ndarray
    least_run: int

    @classmethod
    def of(cls, problem: Problem) -> "_Calendar":
        time, step = problem.time.sort_values(), time_step(problem.time)
        days = Periods("day" if step < _DAY else None, time, problem._inputs.timezone)
        rank, least_run = problem.time.argsort().argsort(), max(_LEAST_RUN, round(_DAY / step))
        return cls(time.to_numpy(), rank, days.codes, days.begin, least_run)

    @property
    def days(self) -> np.ndarray:
        """The days from the first `begin` to each."""
        return (self.begin - self.begin[0]) / _DAY


class _Record(NamedTuple):
    """What is kept of one station: its daily means, and its longest runs of readings.

    `runs` is over (band, kind, run, column), longest first. A run stays within one of the `_bands`.
    The first kind is at the station's lowest values, where long runs are natural: no rain, or a
    limit of detection. The columns are the first and the last time, the number of readings,
    their mean, and how often they turn.
    """

    means: np.ndarray
    runs: np.ndarray
    extremes: Extremes


def _summarise(calendar: _Calendar, rows: np.ndarray, times: np.ndarray) -> _Record:
    means = np.full(len(calendar.begin), np.nan)
    if not len(rows):
        return _Record(means, np.zeros((4, 2, _RUNS, 5)), Extremes())
    order = np.argsort(calendar.rank[times])
    values, when = rows[order, 0], calendar.rank[times][order]
    counts, sums = (np.bincount(calendar.day[when], own, len(means)) for own in (None, values))
    # Of the station's own usual count, since it may report less often than the others.
    complete = counts >= MIN_COVERAGE * np.median(counts[counts > 0])
    means[complete] = sums[complete] / counts[complete]
    runs = np.array([_longest_runs(values, band, when) for band in _bands(values)])
    return _Record(means, runs, Extremes.of(values))


def _bands(values: np.ndarray) -> list[np.ndarray]:
    """Four ways to label the readings: by value, and by three staggered sets of narrow bands.

    Readings that only flicker about some value all lie in one band of one of the three sets.
    """
    changes = np.abs(np.diff(values))
    if not len(changes := changes[changes > 0]):
        return [values] * 4
    digit, usual = np.quantile(changes, [0.01, 0.5], method="lower")
    flickers = np.round((values - values.min()) / max(digit, _FLICKER * usual))
    return [values, *((flickers + stagger) // 3 for stagger in range(3))]


def _longest_runs(values: np.ndarray, band: np.ndarray, when: np.ndarray) -> np.ndarray:
    """Over (kind, run, column), as in `_Record`: the longest runs of readings in one band."""
    starts = np.flatnonzero(np.diff(band, prepend=np.nan) != 0)
    lengths, runs = np.diff(starts, append=len(values)), np.zeros((2, _RUNS, 5))
    means = np.add.reduceat(values, starts) / lengths
    changes = np.diff(values, prepend=values[0])
    moves = np.flatnonzero(changes)
    turning = moves[1:][changes[moves[1:]] * changes[moves[:-1]] < 0]
    turns = np.diff(turning.searchsorted(np.append(starts, len(values))))
    low = band[starts] <= np.quantile(band[starts], 0.1)
    for rows, kind in zip(runs, (low, ~low), strict=True):
        longest = np.flatnonzero(kind)[np.argsort(-lengths[kind], kind="stable")[:_RUNS]]
        first, length = starts[longest], lengths[longest]
        columns = when[first], when[first + length - 1], length, means[longest], turns[longest]
        rows[: len(longest)] = np.column_stack(columns)
    return runs


def _stuck_runs(records: list[_Record], least: int) -> list[np.ndarray]:
    """Each station's runs that are far longer than is usual, both there and in the network."""
    runs = np.array([record.runs for record in records])
    lengths = runs[..., 2]
    at_station = np.stack([lengths[..., 0, _RUNS // 2 - 1], lengths[..., 1, -1]], axis=-1)
    usual = np.maximum(at_station, np.median(at_station[lengths.any(axis=(1, 2, 3))], axis=0))
    stuck = lengths >= np.maximum(least, _UNUSUAL * usual)[..., None]
    stuck[:, 1:] &= ((lengths >= _LEAST_FLICKERING) & (runs[..., 4] >= _TURNS * lengths))[:, 1:]
    return list(map(_apart, runs[..., :4], stuck))


def _apart(runs: np.ndarray, stuck: np.ndarray) -> np.ndarray:
    """One station's stuck runs, with only the longest of any that overlap."""
    # A run of equal readings has exact ends, where a band may take in a sound reading or two.
    weights = runs[..., 2] * np.array([1.25, 1, 1, 1])[:, None, None]
    kept: list[np.ndarray] = []
    for run in runs[stuck][np.argsort(-weights[stuck], kind="stable")]:
        if not any(run[0] <= other[1] and other[0] <= run[1] for other in kept):
            kept.append(run)
    return np.reshape(kept, (-1, 4))


class _Fault(NamedTuple):
    """The likeliest step or drift. It covers the days from `start` to before `stop`."""

    kind: str
    start: int
    stop: int
    size: float  # In the network's logarithms.
    score: float
    change: float = 0.0

    def shape(self, days: np.ndarray) -> np.ndarray:
        """The share of its size that the fault has on each day."""
        shape = _shapes(self.kind, days, days[[self.start]], days[-1])[:, 0]
        shape[self.stop :] = 0
        return shape


def _shapes(kind: str, days: np.ndarray, starts: np.ndarray, end: float) -> np.ndarray:
    """Over (day, start): steps from 0 to 1, or ramps that reach 1 on the day `end`."""
    after = days[:, None] - starts
    return (after >= 0) * (1.0 if kind == "step" else after / (end - starts))


class _Network:
    """The stations' daily means as logarithms, in which a change of gain is a step.

    An output that `shifts`, such as a temperature, is only divided by its standard deviation.
    """

    def __init__(
        self, means: np.ndarray, days: np.ndarray, min_change: float, shifts: bool
    ) -> None:
        self.days, self.min_change, self.shifts = days, min_change, shifts
        # About each station's own mean, since height parts pressures more than the weather does.
        variance = pd.DataFrame(means.T).var(ddof=0).mean()
        self.spread = float(np.sqrt(variance)) if variance > 0 else 1.0
        table = pd.DataFrame(means.T).clip(lower=0)
        # A low month sets the level, so that a fault which raises the readings does not.
        lows = table.rolling(31, min_periods=1).mean().quantile(0.05)
        levels = np.fmax(lows, table.mean() / 5).to_numpy()
        self.constants = np.where(levels > 0, _SOFTENING * levels, 1)
        self.logs = (
            means / self.spread if self.shifts else np.log(means.clip(0) + self.constants[:, None])
        )
        self.mended = self.logs.copy()
        width = 1 if len(days) <= _MOST_BINS else 7 * -(-len(days) // (7 * _MOST_BINS))
        self.bins = np.arange(len(days)) // width
        self.peers, self.weights = zip(*self._choose_peers(), strict=True)

    def _choose_peers(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each station's peers and their weights, from short swings, which no step can bend."""
        table = pd.DataFrame(self.logs.T)
        swings = (table - table.rolling(31, min_periods=1, center=True).median()).to_numpy().T
        present, swings = np.isfinite(swings).astype(float), np.nan_to_num(swings)
        squares = swings**2
        for strip in strips(len(swings), len(swings)):
            shared = present[strip] @ present.T
            apart = squares[strip] @ present.T + present[strip] @ squares.T
            apart = (apart - 2 * swings[strip] @ swings.T) / shared.clip(1)
            for station, own, days in zip(range(len(swings))[strip], apart, shared, strict=True):
                days[station] = 0
                able = np.flatnonzero(days >= _LEAST_DAYS)
                # A peer that covers little of the record is of little use.
                cost = own[able] / days[able]
                peers = able[np.argsort(cost, kind="stable")[:_PEERS]]
                rows = present[station] > 0
                yield peers, _peer_weights(swings[peers][:, rows], swings[station, rows])

    def expected(self, station: int) -> np.ndarray:
        """What the peers say that the station's logarithms should be. It takes two of them."""
        peers = self.mended[self.peers[station]]
        levels = pd.DataFrame(self.mended[station] - peers).median(axis=1).to_numpy()
        guesses = peers + levels[:, None]
        weights = self.weights[station][:, None] * np.isfinite(guesses)
        total = np.where((weights > 0).sum(axis=0) >= 2, weights.sum(axis=0), np.nan)
        return (weights * np.nan_to_num(guesses)).sum(axis=0) / total

    def change_of_value(self, station: int, value: float, days: slice) -> float:
        """How far a stuck value is from what was to be expected on those days."""
        expected = pd.Series(self.expected(station)[days])
        if self.shifts:
            return float(value / self.spread - expected.mean())
        mean = np.exp(expected).mean() - self.constants[station]
        return float(value / mean - 1) if mean > 0 else np.nan

    def is_clear(self, fault: _Fault) -> bool:
        return fault.score >= _CLEARLY and abs(fault.change) >= self.min_change

    def find_faults(self) -> list[_Fault | None]:
        """Each station's likeliest fault, or None where it cannot be checked.

        A fault shows faintly at the station's peers too. So the clearest is mended first, and the
        stations that lean on it are looked at again.
        """
        faults = [self._likeliest(station) for station in range(len(self.logs))]
        followers: list[list[int]] = [[] for _ in faults]
        for station, peers in enumerate(self.peers):
            for peer in peers:
                followers[peer].append(station)
        mended: set[int] = set()
        while scores := {
            station: fault.score
            for station, fault in enumerate(faults)
            if fault and station not in mended and self.is_clear(fault)
        }:
            mended.add(worst := max(scores, key=scores.__getitem__))
            self._mend(worst, faults[worst])
            for station in followers[worst]:
                faults[station] = self._likeliest(station)
                if station in mended:
                    self._mend(station, faults[station])
        return faults

    def _mend(self, station: int, fault: _Fault | None) -> None:
        assert fault
        self.mended[station] = self.logs[station] - fault.size * fault.shape(self.days)

    def _likeliest(self, station: int) -> _Fault | None:
        departures = self.logs[station] - self.expected(station)
        if len(kept := np.flatnonzero(np.isfinite(departures))) < _LEAST_DAYS:
            return None
        days, bins = self.days[kept], np.unique(self.bins[kept], return_inverse=True)[1]
        least = self.min_change if self.shifts else np.log1p(self.min_change) / (1 + _SOFTENING)
        fault = _fit_fault(departures[kept], days, bins, least)
        change = fault.size
        if not self.shifts:
            # This undoes the softening, at the level that the readings should have had.
            mended = self.logs[station, kept] - fault.size * fault.shape(days)
            sound = np.exp(np.median(mended[fault.start : fault.stop]))
            change = max(np.expm1(fault.size) / max(1 - self.constants[station] / sound, 1 / 3), -1)
        start, stop = np.append(kept, len(self.days))[[fault.start, fault.stop]]
        return fault._replace(start=start, stop=stop, change=change)


def _peer_weights(peers: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Half from a regression and half equal, so that no one peer decides, not even a twin."""
    if not len(peers):
        return np.empty(0)
    weights = nnls(peers.T, own)[0]
    return weights / (weights.sum() or 1) + 1 / len(peers)


def _covariances(days: np.ndarray, spreads: np.ndarray, noise: float) -> Iterator[np.ndarray]:
    """What a sound station's binned departures may be like, in units of their usual `noise`."""
    apart = np.abs(days[:, None] - days)
    usual = np.outer(spreads, spreads) * (np.eye(len(days)) + np.exp(-apart / _WEATHER_DAYS)) / 2
    usual += 1e4  # The station's level is free.
    angle, wander = 2 * np.pi * apart / _YEAR, np.exp(-apart / _WANDER_DAYS)
    smooth = np.cos(angle) + 0.1 * np.cos(2 * angle)
    seasons = [size**2 * smooth for size in _SEASONS]
    if apart.max() > 1.25 * _YEAR:
        # A pattern that comes back each year may have any shape, as a heating season does.
        rough = np.exp(-2 * np.abs(np.sin(angle / 2)))
        seasons += [size**2 * rough for size in _SEASONS]
    for size, season in product(_WANDERS, seasons):
        yield usual + size**2 * wander + season / noise**2


def _fit_fault(departures: np.ndarray, days: np.ndarray, bins: np.ndarray, least: float) -> _Fault:
    """The likeliest step or drift of at least that size, by generalised least squares."""
    around = pd.Series(departures).rolling(15, min_periods=1, center=True).median().to_numpy()
    squares, counts = pd.Series(departures - around) ** 2, np.bincount(bins)
    # An episode of a day or two is no fault, and must not pass for the start of one.
    reach = 3 * np.sqrt(squares.mean())
    departures = departures.clip(around - reach, around + reach)
    unrest = squares.rolling(7, min_periods=1, center=True).mean() / (squares.mean() or 1)
    values, middles, unrest = (
        np.bincount(bins, one) / counts for one in (departures, days, unrest)
    )
    best = _Fault("step", 0, len(days), 0.0, 0.0)
    if len(values) < 5 or (noise := np.diff(values).std() / 2**0.5) < 1e-7:
        return best
    firsts, margin = counts.cumsum() - counts, min(_MARGIN_DAYS, len(days) // 5)
    # Each candidate is a shape that starts, less one that ends. The last column is no shape.
    edges = firsts[(firsts >= margin) & (firsts <= len(days) - margin)]
    ramps = firsts[firsts <= len(days) - 2 * margin]
    steps = _shapes("step", middles, days[edges], days[-1])
    drifts = _shapes("drift", middles, days[ramps], days[-1])
    columns = np.column_stack([steps, drifts, np.zeros(len(values))])
    times = np.concatenate([edges, ramps, [len(days)]])
    rises, falls = np.nonzero(edges - edges[:, None] >= 2 * margin)
    begins = np.append(np.arange(len(times) - 1), rises)
    ends = np.append(np.full(len(times) - 1, len(times) - 1), falls)
    prices = np.where(times[ends] < len(days), _PRICE_OF_AN_END, 0)
    # A longer record offers more places for a fault to appear by chance.
    prices = prices + np.log(max(np.ptp(days) / _YEAR, 1))

    spreads = np.sqrt((2 * unrest + 1) / 3 * (1 + np.median(counts) / counts) / 2)
    sound = faulty = -np.inf
    for covariance in _covariances(middles, spreads, noise):
        factor = np.linalg.cholesky(covariance)
        own = solve_triangular(factor, values - values.mean(), lower=True, check_finite=False)
        white = solve_triangular(factor, columns, lower=True, check_finite=False)
        gram, products, total = white.T @ white, own @ white, own @ own
        lengths = gram[begins, begins] + gram[ends, ends] - 2 * gram[begins, ends]
        sizes = (products[begins] - products[ends]) / lengths.clip(1e-12)
        left = np.append(total - sizes**2 * lengths, total).clip(1e-12 * total)
        # The logarithm of the likelihood, with the scale of the covariance at its best.
        likelihoods = -(len(values) - 1) / 2 * np.log(left) - np.log(factor.diagonal()).sum()
        sound = max(sound, likelihoods[-1])
        gains = np.where(np.abs(sizes) >= least, likelihoods[:-1] - prices, -np.inf)
        if gains[at := gains.argmax()] > faulty:
            faulty, kind = gains[at], "step" if begins[at] < len(edges) else "drift"
            best = _Fault(kind, times[begins[at]], times[ends[at]], sizes[at], 0.0)
    if best.kind == "step" and best.size:
        start = _sharpened(departures, best.start, best.size, min(counts.max(), margin))
        stop = _sharpened(departures, best.stop, -best.size, min(counts.max(), margin))
        best = best._replace(start=start, stop=stop)
    return best._replace(score=float(np.sqrt(2 * max(faulty - sound, 0))))


def _sharpened(departures: np.ndarray, edge: int, size: float, width: int) -> int:
    """The day of a step, which the bins place only to within their `width`."""
    if edge == len(departures):
        return edge
    before, after = departures[max(edge - 3 * width, 0) : edge], departures[edge : edge + 3 * width]
    near = departures[edge - width + 1 : edge + width - 1] - (before.mean() + after.mean()) / 2
    return edge - width + 1 + int(np.append(0, np.cumsum(near * size)).argmin())

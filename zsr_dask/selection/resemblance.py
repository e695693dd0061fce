"""How far new sites are from a network's stations, in description and in weather."""

from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._checks import listing
from zsr_dask.cluster.executor import Executor
from zsr_dask.data.loading import scan_features
from zsr_dask.data.problem import Problem
from zsr_dask.data.sites import SideEncoder, read_side
from zsr_dask.data.units import check_units
from zsr_dask.embeddings.in_folds import (
    SelectedSide,
    covers_other_seasons,
    own_features,
    rows_by_season,
    weather_embeddings,
    weather_map,
)
from zsr_dask.embeddings.mmd import distances
from zsr_dask.embeddings.options import Options
from zsr_dask.kernels.features import FeatureMap
from zsr_dask.training.applicability import applicability, dissimilarities, whisker

_RANK, _DRAWS, _BLOCK = 200, 20, 168
# An MMD is the root of a difference, so that of equal samples rounds to about this.
_ROUNDING = 1e-6
# Stations within this share of the mean MMD have one weather record, but for its gaps.
_TWINS = 0.02


@dataclass(frozen=True)
class Nearness:
    """`distances` are over (site, station). `remarks` are about single sites, by position."""

    distances: np.ndarray
    threshold: float
    method: str
    remarks: dict[int, str] = field(default_factory=dict)


def by_description(
    problem: Problem,
    at: np.ndarray,
    monitored: dict[str, np.ndarray],
    sites: xr.Dataset,
    executor: Executor,
) -> Nearness | None:
    """The dissimilarity index of the area of applicability. `monitored` is `at` by output."""
    names = list(problem._inputs.side)
    for selector in problem._inputs.learned_side:
        if isinstance(selector, SelectedSide) and monitored:
            times = np.arange(len(problem.time))
            blocks = (
                problem._plain._part(y)._part(targets=own, times=times)
                for y, own in monitored.items()
            )
            dropped = [selector.learn(block, executor).dropped for block in blocks]
            names = [name for name in names if not all(name in own for own in dropped)]
    if not names:
        return None
    try:
        table = read_side(sites, names)
    except ValueError as error:
        raise ValueError(f"At the new sites: {error}") from None
    for name in names:
        found = sites[name].attrs.get("units")
        check_units(name, problem._inputs.units.get(name), found and str(found), "the problem")
    encoder = SideEncoder.learn({name: problem._side[name] for name in names}, at)
    known = encoder.encode(problem._side, at)
    asked = encoder.encode(table, np.arange(sites.sizes["target"]))
    apart, remarks = dissimilarities(known, asked), {}
    for unseen in encoder.unseen(table).values():
        apart[unseen] = np.inf
    for site in range(len(asked)):
        if unmatched := [
            text for name in names if (text := _beyond(name, table[name][site], problem, at))
        ]:
            remarks[site] = f"No station has {' or '.join(unmatched[:3])}."
    threshold = applicability(known, known[:1])["threshold"].item()
    return Nearness(apart, threshold, f"The description is {listing(names)}.", remarks)


def _beyond(name: str, value: float | str, problem: Problem, stations: np.ndarray) -> str:
    known = problem._side[name][stations]
    if isinstance(value, str):
        return "" if value in known else f"{name!r} = {str(value)!r}"
    if known.min() <= value <= known.max():
        return ""
    side = "high" if value > known.max() else "low"
    return f"{name!r} as {side} as {value:.6g} (theirs is {known.min():.6g} to {known.max():.6g})"


def by_weather(
    problem: Problem, at: np.ndarray, sites: Problem, executor: Executor
) -> Nearness | None:
    """The MMD between the targets' own features, in hours as alike as the two records allow."""
    if not (features := own_features(problem)):
        return None
    known = Problem(problem.data.isel(target=at), None, features)
    asked = Problem(sites.data, None, features)
    if (known.time.dtype.kind == "M") != (asked.time.dtype.kind == "M"):
        raise ValueError("One of the stations and the new sites has dates, and the other an index.")
    (_, theirs), (counts, ours) = _hours(known, executor), _hours(asked, executor)
    if not counts.all():
        raise ValueError(
            f"No hour at {listing(asked.targets[counts == 0])} has all of "
            f"{listing(asked.feature_names)}. Fill them in, or leave those sites out."
        )
    remarks = {
        site: f"It has weather in only {share:.0%} of the new sites' hours, so the season may "
        "set it apart: diagnose it alone."
        for site, share in enumerate(counts / len(ours))
        if share < 0.75
    }
    shared = ours.intersection(theirs)
    # Each site must keep half of its hours, wherever its gaps are.
    if together := 2 * (len(ours) - len(shared)) <= counts.min():
        ours = theirs = shared
        method = f"The weather is compared at the {len(shared):,} times that both records have."
    else:
        theirs, method = _same_season(theirs, ours)
    known, asked = _during(known, theirs), _during(asked, ours)
    space = weather_map(known, Options(n_components=_RANK), executor)
    vectors = weather_embeddings(known, space, executor)
    if (present := np.isfinite(vectors).all(axis=1)).sum() < 2:
        raise ValueError("Fewer than 2 stations have weather in the period of the new sites.")
    if (
        odd := covers_other_seasons(covered := rows_by_season(known, executor), covered.sum(axis=0))
    ).any():
        patchy = f" {listing(known.targets[odd])}: weather in only part of that period, so"
        if (present & ~odd).sum() < 2:
            method += f"{patchy} the seasons blur the comparison."
        else:
            method += f"{patchy} left out of it."
            present, vectors[odd] = present & ~odd, np.nan
    apart = _mmd(vectors[present], vectors[present])
    twins = apart <= _TWINS * apart.mean()
    if twins.all():
        twins = np.eye(len(twins), dtype=bool)
    threshold = whisker(_nearest_other(apart, twins))
    if not together:
        # Other hours have other weather, even at a site whose climate is a station's.
        chance = _chance(known, theirs, space, executor) * np.sqrt(1 + len(theirs) / len(ours))
        moved = [
            _nearest_other(_mmd((vectors + one)[present], vectors[present]), twins)
            for one in chance
        ]
        threshold = max(threshold, float(np.quantile(moved, 0.95)))
    return Nearness(
        _mmd(weather_embeddings(asked, space, executor), vectors), threshold, method, remarks
    )


def _same_season(theirs: pd.Index, ours: pd.Index) -> tuple[pd.Index, str]:
    apart = "The records share too few hours, so the weather is compared"
    if isinstance(theirs, pd.DatetimeIndex) and isinstance(ours, pd.DatetimeIndex):
        days = np.unique(ours.day_of_year)
        if np.isin(days, theirs.day_of_year).mean() >= 0.75:
            words = (
                f"{apart} on the same days of other years. An unusual year can set a site apart."
            )
            return theirs[theirs.day_of_year.isin(days)], words
    return theirs, f"{apart} over the whole of each. Another season can set a site apart."


def _during(problem: Problem, times: pd.Index) -> Problem:
    return problem._part(
        targets=np.arange(len(problem.targets)), times=problem.time.get_indexer(times)
    )


def _hours(problem: Problem, executor: Executor) -> tuple[np.ndarray, pd.Index]:
    """How many complete rows each target has, and the times at which any has one, in order."""
    n = len(problem.time)
    found = scan_features(problem, partial(_bits, n), executor, times=True)
    counts, bits = zip(*found, strict=True)
    some = np.unpackbits(reduce(np.bitwise_or, bits), count=n) > 0
    return np.array(counts), problem.time[some].sort_values()


def _bits(n: int, rows: np.ndarray, times: np.ndarray) -> tuple[int, np.ndarray]:
    return len(rows), np.packbits(np.bincount(times, minlength=n) > 0)


def _chance(problem: Problem, times: pd.Index, space: FeatureMap, executor: Executor) -> np.ndarray:
    """Draws of each embedding's sampling error, as (draw, target, component).

    This is a wild bootstrap of weeks. Neighbouring weeks get opposite signs, which cancels the
    seasons.
    """
    blocks = times.get_indexer(problem.time) // int(np.clip(len(times) // 8, 1, _BLOCK))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_DRAWS, blocks.max() // 2 + 1))
    scan = partial(_errors, space, np.kron(signs, [1, -1]), blocks)
    return np.stack(scan_features(problem, scan, executor, times=True), axis=1)


def _errors(
    space: FeatureMap, signs: np.ndarray, weeks: np.ndarray, rows: np.ndarray, times: np.ndarray
) -> np.ndarray:
    blocks, size, n = weeks[times], signs.shape[1], len(rows) or np.nan
    sums = space.sums(rows, blocks, size)
    return signs @ (sums - np.outer(np.bincount(blocks, minlength=size), sums.sum(axis=0)) / n) / n


def _mmd(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    apart = distances(first @ second.T, (first**2).sum(axis=1), (second**2).sum(axis=1))
    return np.where(apart < _ROUNDING, 0, apart)


def _nearest_other(apart: np.ndarray, twins: np.ndarray) -> np.ndarray:
    """A station that shares its weather record would otherwise set a limit of 0."""
    return np.where(twins, np.inf, apart).min(axis=1)

"""Which stations a new site resembles, in description and in weather, if any."""

from dataclasses import dataclass, field
from functools import cached_property, partial, reduce

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask._checks import listing
from zsr_dask.cluster.executor import Executor, open_executor
from zsr_dask.data.loading import scan_features
from zsr_dask.data.problem import Problem, SiteInput, as_dataset, at_sites, without_time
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

_MOST_PAIRS = 10_000_000
_MOST_TOLD = 6
_LIMIT = (
    "A distance is a multiple of the limit, which is about the furthest that a station is from "
    "the nearest other."
)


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


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Printed, it says so in words, and `plot_diagnosis` draws it.

    Its `table` has the answer for each site, and `distances` and `limits` what that rests on.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> data = zsr.synthetic_network(n_targets=5, days=2)
    >>> found = zsr.diagnose(zsr.Problem(data, "NO2", side=["traffic"]), data.isel(target=[0]))
    >>> list(found.table), list(found.limits)
    (['outside', 'description', 'nearest in description'], ['description'])
    """

    _sites: pd.Index
    _stations: pd.Index
    _aspects: dict[str, Nearness]

    @property
    def distances(self) -> dict[str, pd.DataFrame]:
        """By site and station: the dissimilarity of the "description", the MMD of the "weather"."""
        return {
            name: pd.DataFrame(own.distances, self._sites, self._stations)
            for name, own in self._aspects.items()
        }

    @property
    def limits(self) -> dict[str, float]:
        """For each of the `distances`, how far a site may be from its nearest station."""
        return {name: own.threshold for name, own in self._aspects.items()}

    @cached_property
    def table(self) -> pd.DataFrame:
        """For each site: whether it is `outside`, and its nearest stations and their distances.

        Those are multiples of the `limits`, so above 1 is outside.
        """
        table = pd.DataFrame({"outside": False}, self._sites)
        for name, multiples in self._multiples.items():
            table[name] = least = multiples.min(axis=1)
            # Under a limit of 0 every multiple is infinite, and yet one station is nearest.
            apart = np.fmin(self._aspects[name].distances, np.inf)
            nearest = self._stations[apart.argmin(axis=1)].astype(object)
            table[f"nearest in {name}"] = nearest.where(np.isfinite(apart.min(axis=1)), None)
            table["outside"] |= least > 1
        return table

    @cached_property
    def _multiples(self) -> dict[str, np.ndarray]:
        """A station that has no weather to compare is infinitely far."""
        found = {}
        for name, own in self._aspects.items():
            with np.errstate(all="ignore"):
                # Rounding must not put a site that is just at the limit outside it.
                multiples = own.distances / (own.threshold * (1 + 1e-9))
            found[name] = np.where(own.distances == 0, 0, np.fmin(multiples, np.inf))
        return found

    def _from(self, site: int) -> pd.DataFrame:
        """The stations' distances from one site in multiples of the limits, nearest first."""
        table = pd.DataFrame({k: own[site] for k, own in self._multiples.items()}, self._stations)
        return table.iloc[np.lexsort([table.min(axis=1), table.max(axis=1)])]

    @property
    def _furthest_first(self) -> np.ndarray:
        return np.argsort(-self.table[list(self._aspects)].max(axis=1).to_numpy(), kind="stable")

    def _headline(self) -> str:
        outside, m = self._sites[self.table["outside"]], f"the {len(self._stations):,} stations"
        if len(self._sites) == 1:
            return f"The new site lies {'outside all of' if len(outside) else 'among'} {m}."
        if not len(outside):
            return f"All {len(self._sites):,} new sites lie among {m}."
        verb = "lies" if len(outside) == 1 else "lie"
        return f"{len(outside):,} of {len(self._sites):,} new sites {verb} outside all of {m}."

    def _about(self, site: int) -> str:
        row, name = self.table.iloc[site], listing([self._sites[site]])
        alike = (away := self._from(site)).index[away.max(axis=1) <= 1]
        if far := [aspect for aspect in self._aspects if row[aspect] > 1]:
            words = [
                f"{name} is unlike every station in its {' and its '.join(far)}, so the estimated "
                "error does not hold there."
            ]
        elif len(alike):
            words = [f"{name} resembles {listing(alike, 3)}."]
        else:
            words = [f"{name} has the description of some stations and the weather of others."]
        for aspect, own in self._aspects.items():
            if np.isfinite(row[aspect]):
                nearest = listing([row[f"nearest in {aspect}"]])
                words.append(f"The nearest in {aspect} is {nearest}, at {row[aspect]:.2f}.")
            words += filter(None, [own.remarks.get(site)])
        return " ".join(words)

    def _paragraphs(self) -> list[str]:
        told = [self._about(site) for site in self._furthest_first[:_MOST_TOLD]]
        if (rest := len(self._sites) - _MOST_TOLD) > 0:
            told.append(f"These are the furthest. The table has the other {rest:,} too.")
        return [*told, " ".join([_LIMIT, *(own.method for own in self._aspects.values())])]

    def __repr__(self) -> str:
        return "\n\n".join([self._headline(), *self._paragraphs()])


def diagnose(problem: Problem, sites: SiteInput, *, client: Client | None = None) -> Diagnosis:
    """Compare new sites with the problem's stations, by their description and by their weather.

    The description is the side information, with every column standardised and counted alike. The
    weather is the distribution of the features that differ between targets, judged by the MMD. A
    site is outside if, in either, it is further from every station than the stations are from each
    other.

    It needs no model. `model.applicability` can differ: a model with a station effect weighs each
    descriptor by its relevance, and names any that matters and is `beyond` the stations' range.

    Parameters
    ----------
    problem : its targets that have readings are the stations
    sites : the features and side information of the new sites. They need no output.
    client : the cluster; by default the current client, or else this process

    Returns
    -------
    A `Diagnosis`, whose `table` has a row for each site.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> data = zsr.synthetic_network(n_targets=5, days=2)
    >>> motorway = data.isel(target=[0]).assign(traffic=("target", [1e6]))
    >>> diagnose(zsr.Problem(data, "NO2", side=["traffic"]), motorway).table["outside"].tolist()
    [True]
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected a Problem, not a {type(problem).__name__}.")
    sites = as_dataset(sites)
    new = at_sites(problem, without_time(sites) if problem._inputs.timeless else sites)
    if (pairs := len(new.targets) * len(problem.targets)) > _MOST_PAIRS:
        raise ValueError(
            f"That is {pairs:,} pairs of a site and a station, and the most is {_MOST_PAIRS:,}. "
            "Diagnose fewer sites at a time."
        )
    with open_executor(client) as executor:
        monitored = {
            y: np.flatnonzero(scan_features(problem._part(y), len, executor, output=True))
            for y in problem._outputs
        }
        # With no output, every target is a station.
        at = (
            reduce(np.union1d, monitored.values()) if monitored else np.arange(len(problem.targets))
        )
        if len(at) < 2:
            raise ValueError(
                f"The limits come from how far apart the stations are, which takes 2 or more with "
                f"complete rows. The problem has {len(at)}."
            )
        found = {
            "description": _by_description(problem, at, monitored, new.data, executor),
            "weather": _by_weather(problem, at, new, executor),
        }
    if not (aspects := {name: own for name, own in found.items() if own}):
        raise ValueError(
            "Nothing tells these targets apart. Give the problem side information, or a feature "
            "that is over (target, time)."
        )
    return Diagnosis(new.targets.rename("site"), problem.targets[at].rename("station"), aspects)


def _by_description(
    problem: Problem,
    at: np.ndarray,
    monitored: dict[str, np.ndarray],
    sites: xr.Dataset,
    executor: Executor,
) -> Nearness | None:
    """The dissimilarity index, with no weights. `monitored` is `at` by output."""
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


def _by_weather(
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

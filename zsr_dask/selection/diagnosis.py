"""Which stations a new site resembles, and whether it lies outside them all."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask._checks import listing
from zsr_dask.cluster.executor import open_executor
from zsr_dask.data.loading import scan_features
from zsr_dask.data.problem import Problem, at_sites
from zsr_dask.selection.resemblance import Nearness, by_description, by_weather

_MOST_PAIRS = 10_000_000
_MOST_TOLD = 6
_LIMIT = (
    "A distance is a multiple of the limit, which is about the furthest that a station is from "
    "the nearest other."
)


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Printed, it says so in words, and `plot_diagnosis` draws it."""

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


def diagnose(
    problem: Problem, sites: xr.Dataset | Problem, *, client: Client | None = None
) -> Diagnosis:
    """Compare new sites with the problem's stations, by their description and by their weather.

    The description is the side information, judged as in `model.applicability`. The weather is the
    distribution of the features that differ between targets, judged by the MMD. A site is outside
    if, in either, it is further from every station than the stations are from each other.

    Parameters
    ----------
    problem : its targets that have readings are the stations
    sites : the features and side information of the new sites. They need no output.
    client : the cluster; by default the current client, or else this process
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected a Problem, not a {type(problem).__name__}.")
    new = at_sites(problem, sites.data if isinstance(sites, Problem) else sites)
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
            "description": by_description(problem, at, monitored, new.data, executor),
            "weather": by_weather(problem, at, new, executor),
        }
    if not (aspects := {name: own for name, own in found.items() if own}):
        raise ValueError(
            "Nothing tells these targets apart. Give the problem side information, or a feature "
            "that is over (target, time)."
        )
    return Diagnosis(new.targets.rename("site"), problem.targets[at].rename("station"), aspects)

"""What a model knows of places: all its measurements, and the posterior that follows from them.

Fitting, `update`, siting and predictions at any site all go through `Places.learn` and read its
result, so they cannot disagree.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import median_abs_deviation

from zsr_dask._archive import archived
from zsr_dask.data.sites import Sites
from zsr_dask.stations import priors
from zsr_dask.stations.covariance import Points, learn_covariance
from zsr_dask.stations.description import Description
from zsr_dask.stations.errors import Persistence
from zsr_dask.stations.measurements import (
    Linearised,
    MeasuredSites,
    Measurements,
    linearise,
    reconciled,
    summarise,
    unstated_variance,
)
from zsr_dask.stations.process import Process
from zsr_dask.stations.shapes import Shapes
from zsr_dask.stations.trend import YEAR
from zsr_dask.training.applicability import applicability

# What `Places.shares` divides the differences between sites among.
_PARTS = {"linear": "descriptors", "smooth": "descriptors", "far": "position", "near": "position"}


@archived("Evidence")
@dataclass(frozen=True)
class Evidence:
    """All that has been measured, and how to read it.

    Attributes
    ----------
    biases : a row for each table of tubes: the mean and deviation of its bias before the sites'
        levels are looked at, and how many of its tubes hang at stations. With none, all are 0
    shapes, seasons, persistence : the sites' shapes, how many of their coefficients are seasonal,
        and how long the errors last that a site's level and seasons leave. A model with no time
        has none of these
    ratio : whether a level is the logarithm of a ratio, or a difference
    spread, bandwidth : how much levels are expected to differ, and any kernel that was asked for
    """

    measured: MeasuredSites
    measurements: Measurements
    biases: np.ndarray
    shapes: Shapes | None
    seasons: int
    persistence: Persistence | None
    ratio: bool
    spread: float
    bandwidth: float | None = None

    @property
    def unit(self) -> float:
        """What a share, such as a tube's 10%, is a share of, in the units of a level."""
        return 1.0 if self.ratio else self.spread / priors.SITE_SPREAD

    def linearised(self, rows: Measurements, scatter: np.ndarray) -> Linearised:
        """Measurements over (site, row) as levels, given each table's unstated variance."""
        numbers = rows.site[:, 0]
        mean, covariance = np.empty((len(numbers), 0)), np.empty((len(numbers), 0, 0))
        if self.shapes:
            mean, covariance = self.shapes.at(self.measured.sites[numbers], numbers)
        seasonal = covariance[:, : self.seasons, : self.seasons]
        unstated = np.append(scatter, 0)[rows.table]
        site = linearise(rows, mean, seasonal, self.persistence, unstated, self.ratio)
        site = site._replace(levels=site.levels - np.append(self.biases[:, 0], 0)[rows.table])
        return reconciled(site, rows, self.shared_errors(rows), priors.TUBE_ERROR * self.unit)

    def scatter(self) -> np.ndarray:
        """Each table's unstated variance."""
        variances = np.zeros(len(self.biases))
        for table in range(len(variances)):
            tubes = self.measurements[self.measurements.table == table]
            stacks = [tubes[rows] for rows in tubes.by_site() if rows.shape[1] > 1]
            sites = [self.linearised(rows, 0 * variances) for rows in stacks]
            variances[table] = unstated_variance(sites, [rows.count for rows in stacks])
        return variances

    @cached_property
    def years(self) -> np.ndarray:
        """Rows of a year beyond the record in which something was measured, and its deviation."""
        rows = self.measurements[self.measurements.forecast > 0]
        years, first = np.unique((rows.start + rows.end) / 2 // YEAR, return_index=True)
        return np.column_stack([years, rows.forecast[first]])

    def shared_errors(self, rows: Measurements) -> np.ndarray:
        """The deviations of each row's errors that other sites share: biases, and then years."""
        tables = np.flatnonzero(self.biases[:, 1])
        in_year = ((rows.start + rows.end) / 2 // YEAR)[..., None] == self.years[:, 0]
        biases = (rows.table[..., None] == tables) * self.biases[tables, 1]
        return np.concatenate([biases, in_year * rows.forecast[..., None]], axis=-1)


def _outlying(levels: np.ndarray, spread: float) -> np.ndarray:
    """More variance of its own for a site that reads next to nothing.

    A logarithm makes such a site an extreme one, which would otherwise sway all the others.
    """
    deviation = max(median_abs_deviation(levels, scale="normal"), spread)
    return (np.median(levels) - priors.OUTLYING * deviation - levels).clip(0) ** 2


class SiteErrors(NamedTuple):
    """A measured site's posterior, with what its own measurements say of its passing errors.

    Attributes
    ----------
    rows, site : its measurements, and those as levels
    loadings, mean, covariance : the rows' loadings on the site's level and the shared errors, and
        the posterior of those
    weights : the rows' surprises, times the inverse of their covariance
    """

    rows: Measurements
    site: Linearised
    loadings: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    weights: np.ndarray


@archived("Places")
@dataclass(frozen=True)
class Places:
    """The evidence, each table's unstated variance, and the process of levels that they give."""

    evidence: Evidence
    scatter: np.ndarray
    description: Description
    levels: Process

    @classmethod
    def learn(cls, evidence: Evidence, description: Description) -> "Places":
        """Learn the covariance of levels from all the measurements, and condition on them."""
        scatter, table, measured = evidence.scatter(), evidence.measurements, evidence.measured
        errors = np.column_stack([np.zeros(len(table)), evidence.shared_errors(table)])
        patterns, groups = np.unique(errors, axis=0, return_inverse=True)
        parts = []
        for rows in table.by_site():
            part = summarise(evidence.linearised(table[rows], scatter), groups.ravel()[rows])
            parts.append(part.assign(site=table.site[rows[part["stack"], 0]]))
        summaries = pd.concat(parts)
        # By name, so that neither the order of the stations nor that of the updates matters.
        summaries["label"] = measured.sites.labels[summaries["site"]]
        summaries = summaries.sort_values(["label", "level"])
        site, group, values, noise = (
            summaries[name].to_numpy() for name in ("site", "group", "level", "noise")
        )
        points = replace(
            description(measured.sites[site]), sites=site, places=measured.places[site]
        )
        outlying = np.zeros(len(measured))
        outlying[site] = _outlying(values, evidence.spread) * evidence.ratio
        shared = patterns[group, 1:]
        prior = evidence.spread, evidence.bandwidth, outlying, evidence.ratio
        covariance = learn_covariance(points, description.groups, values, noise, shared, *prior)
        levels = Process.of(covariance, points, values, noise, shared)
        return cls(evidence, scatter, description, levels)

    @property
    def measured(self) -> MeasuredSites:
        return self.evidence.measured

    def points(self, sites: Sites, numbers: np.ndarray) -> Points:
        """The sites as the process sees them. `numbers` is what `MeasuredSites.find` gives."""
        points, known = self.description(sites), numbers >= 0
        if known.any():
            # Rounding in a station's description must not move it from its own measurements.
            exact = self.description(self.measured.sites[numbers[known]])
            points.descriptors[known], points.positions[known] = exact.descriptors, exact.positions
        places = np.where(known, self.measured.places[numbers], -1)
        return replace(points, sites=numbers, places=places)

    def level(self, sites: Sites, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and variance of each site's level."""
        mean, variance = self.levels.at(self.points(sites, numbers))
        return mean[:, 0], variance[:, 0]

    def site_errors(self, number: int) -> SiteErrors:
        """All that is known of one measured site."""
        evidence, numbers = self.evidence, np.array([number])
        rows = evidence.measurements[np.flatnonzero(evidence.measurements.site == number)]
        site = Linearised(*(part[0] for part in evidence.linearised(rows[None], self.scatter)))
        points = self.points(self.measured.sites[numbers], numbers)
        mean, covariance = self.levels.with_shared_errors(points)
        loadings = np.column_stack([np.ones(len(rows)), evidence.shared_errors(rows)])
        weights = np.linalg.solve(site.covariance, site.levels - loadings @ mean)
        return SiteErrors(rows, site, loadings, mean, covariance, weights)

    def _shared_errors(self) -> tuple[np.ndarray, np.ndarray]:
        mean, covariance = self.levels.with_shared_errors(self.levels.points[:1])
        return mean[1:], covariance.diagonal()[1:]

    @property
    def biases(self) -> np.ndarray:
        """Over (table, 2): the posterior mean and deviation of each table's bias."""
        biases = self.evidence.biases[:, :2].copy()
        if len(tables := np.flatnonzero(biases[:, 1])):
            mean, variance = (part[: len(tables)] for part in self._shared_errors())
            biases[tables, 0] += biases[tables, 1] * mean
            biases[tables, 1] *= np.sqrt(variance)
        return biases

    @property
    def years(self) -> np.ndarray:
        """What the measurements say of years beyond the record, as `Trend.measured_years`."""
        years, deviations = self.evidence.years.T
        if not len(years):
            return np.empty((0, 3))
        mean, variance = (part[-len(years) :] for part in self._shared_errors())
        return np.column_stack([years, deviations * mean, variance])

    @cached_property
    def shares(self) -> pd.Series:
        """How the differences between the measured sites divide among three parts."""
        points = self.levels.points[:: len(self.levels.points) // 200 + 1]
        shares = pd.Series(0.0, ["descriptors", "position", "unexplained"])
        for term, spread in self.levels.covariance.thinned(12).spreads(points).items():
            shares[_PARTS.get(term, "unexplained")] += spread
        return shares / shares.sum()

    @property
    def relevances(self) -> np.ndarray:
        """Each descriptor's posterior mean relevance."""
        return self.levels.covariance.relevances.mean(axis=0)

    def applicability(self, sites: Sites) -> pd.DataFrame:
        """How far each site is from the measured ones, in what the model has found to matter."""
        description, known = self.description, self.measured.sites
        importance = (self.shares["descriptors"] * self.relevances)[description.groups]
        asked, seen = (description.descriptors(one) for one in (sites, known))
        room = priors.BEYOND * (description.high - description.low)
        beyond = (asked < description.low - room) | (asked > description.high + room)
        numeric = np.isin(description.labels, description.names)
        beyond = np.c_[beyond & numeric & (importance >= priors.MATTERS), np.ones(len(sites), bool)]

        # Columns that never varied stay, since nothing is known of a site that differs in one.
        others = np.setdiff1d(
            np.arange(known.side.shape[1]), np.append(description.columns, description.position)
        )
        both = [[seen, known.side[:, others]], [asked, sites.side[:, others]]]
        weights = [np.sqrt(importance), np.ones(len(others))]
        if description.position.size:
            for columns, one in zip(both, (known, sites), strict=True):
                columns.append(description.positions(one) - description.positions(known[:1]))
            extent = both[0][-1].var(axis=0).sum() or 1
            weights.append(np.full(both[0][-1].shape[1], np.sqrt(self.shares["position"] / extent)))
        table = applicability(
            np.hstack(both[0]), np.hstack(both[1]), self.measured.places, np.hstack(weights)
        )
        return table.assign(
            nearest=known.labels.astype(object)[table["nearest"]],
            threshold=table["threshold"].clip(lower=priors.LEAST_THRESHOLD),
            beyond=np.array([*description.labels, ""], object)[beyond.argmax(axis=1)],
        )

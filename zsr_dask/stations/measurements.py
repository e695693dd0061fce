"""Every measurement as a mean over a span of time at a site, with errors that others may share.

A station's record, a campaign's month, a tube and a lone annual value are all rows of one table.
Each is the site's level, plus its table's bias, plus errors that only that site's rows share.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import null_space

from zsr_dask._archive import archived
from zsr_dask.data.sites import Sites
from zsr_dask.kernels.features import strips
from zsr_dask.stations import priors
from zsr_dask.stations.errors import Persistence

# The `table` of readings, which have no bias in common.
READINGS = -1
# The columns of `MeasuredSites.tubes`.
TUBES = ["site", "start", "end", "value", "table", "stated", "monitor"]


@archived("MeasuredSites")
@dataclass(frozen=True)
class MeasuredSites:
    """The sites that have been measured, of which the first `stations` were trained on.

    Attributes
    ----------
    places : a number that instruments at one place share
    spans : rows of a site's number, the start and end of readings that it has learned from, and
        their lone value or NaN
    tubes : a row of `TUBES` for each mean that has been learned from. A tube that hangs at a
        station has the station's number, and any mean of the monitor that it was set beside
    """

    sites: Sites
    places: np.ndarray
    stations: int
    spans: np.ndarray
    tubes: np.ndarray = field(default_factory=lambda: np.empty((0, len(TUBES))))

    def __len__(self) -> int:
        return len(self.sites)

    @cached_property
    def _named(self) -> dict[str, list[int]]:
        named: dict[str, list[int]] = {}
        for number, label in enumerate(self.sites.labels.tolist()):
            named.setdefault(label, []).append(number)
        return named

    @cached_property
    def _descriptions(self) -> tuple[np.ndarray, np.ndarray]:
        """Each site's side information and position, and how far rounding may move those."""
        values = np.hstack([self.sites.side, self.sites.positions])
        return values, 1e-3 * np.ptp(values[: self.stations], axis=0) + 1e-6 * np.abs(values)

    def find(self, sites: Sites) -> np.ndarray:
        """Each site's number, or -1. It needs both the name and the description."""
        numbers, given = np.full(len(sites), -1), np.hstack([sites.side, sites.positions])
        known, rounding = self._descriptions
        for site, label in enumerate(sites.labels.tolist()):
            for number in self._named.get(label, ()):
                if (np.abs(known[number] - given[site]) <= rounding[number]).all():
                    numbers[site] = number
        return numbers

    def including(self, sites: Sites) -> tuple["MeasuredSites", np.ndarray]:
        """With these sites too, and their numbers."""
        numbers = self.find(sites)
        added = np.arange(np.count_nonzero(new := numbers < 0))
        numbers[new] = len(self) + added
        parts = zip(vars(self.sites).values(), vars(sites[new]).values(), strict=True)
        places = np.append(self.places, self.places.max() + 1 + added)
        joined = Sites(*map(np.concatenate, parts))
        return replace(self, sites=joined, places=places), numbers


@archived("Measurements")
@dataclass(frozen=True)
class Measurements:
    """A table of means. All but the first four columns are in the output's units.

    Attributes
    ----------
    site, table : the measured site's number, and that of the table of tubes, or `READINGS`
    start, end : the span, in hours since 1970
    value : the mean that was measured
    response, basis : the means of the shared response and of the shape's functions in that time
    deviation : the standard deviation of one reading's error about the site's own model
    noise : the variance of an error that no other row shares, as of gaps and of replicates
    stated : the standard error that was stated, which all of an instrument's rows share
    count : how many of its table's means were pooled into it
    forecast : the deviation of the network's level, in a year beyond the training record
    """

    site: np.ndarray
    table: np.ndarray
    start: np.ndarray
    end: np.ndarray
    value: np.ndarray
    response: np.ndarray
    basis: np.ndarray
    deviation: np.ndarray
    noise: np.ndarray
    stated: np.ndarray
    count: np.ndarray
    forecast: np.ndarray

    @classmethod
    def of(
        cls, site: np.ndarray, basis: np.ndarray | None = None, **columns: Any
    ) -> "Measurements":
        """From some of the columns, which may be single numbers. The rest suit an exact mean."""
        given = {"site": site, "table": READINGS, "end": 1.0, "count": 1.0} | columns
        full = {one.name: np.full(len(site), given.get(one.name, 0.0)) for one in fields(cls)}
        return cls(**full | {"basis": np.empty((len(site), 0)) if basis is None else basis})

    @classmethod
    def joined(cls, *parts: "Measurements") -> "Measurements":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.site)

    def __getitem__(self, which: Any) -> "Measurements":
        return Measurements(*(column[which] for column in vars(self).values()))

    def by_site(self) -> Iterator[np.ndarray]:
        """The rows of each site, as (site, row), in stacks of sites that have equally many."""
        order = np.lexsort([self.value, self.end, self.start, self.site])
        _, first, counts = np.unique(self.site[order], return_index=True, return_counts=True)
        for count in np.unique(counts):
            rows = order[first[counts == count, None] + np.arange(count)]
            yield from (rows[strip] for strip in strips(len(rows), count**2))


class Linearised(NamedTuple):
    """Some sites' measurements as levels, over (site, row, ...), with their errors at each site.

    Attributes
    ----------
    levels : the level that each row shows
    units : what one unit of level comes to in the output's units
    seasons : the loadings on the seasonal coefficients of the site's shape
    deviation : of one reading's error, for each site
    covariance : of the rows' errors, but for a table's bias and the network's level
    """

    levels: np.ndarray
    units: np.ndarray
    seasons: np.ndarray
    deviation: np.ndarray
    covariance: np.ndarray


def rough_ratios(readings: np.ndarray, responses: np.ndarray, errors: Any = 0.0) -> np.ndarray:
    """Mean readings over mean responses, drawn towards 1 as far as their standard errors allow.

    Three dry days do not make a desert.
    """
    responses = responses.clip(1e-100)
    doubt = errors / (2 * priors.SITE_SPREAD * responses)
    ratios = 1 + (readings / responses - 1) / (1 + doubt.clip(max=1e50) ** 2)
    return ratios.clip(np.where(doubt > 0, priors.LEAST_RATIO, 1e-100))


def linearise(
    rows: Measurements,
    shapes: np.ndarray,
    seasonal: np.ndarray,
    persistence: Persistence | None,
    scatter: np.ndarray,
    ratio: bool,
) -> Linearised:
    """Measurements over (site, row) as levels.

    `shapes` has each site's coefficients, and `seasonal` the covariance of the seasonal ones.
    `scatter` is the variance of each row's unstated error, for a single mean.
    """
    expected = rows.response + np.einsum("srk,sk->sr", rows.basis, shapes)
    weights = (rows.table[..., None] == rows.table[:, None]) * (rows.end - rows.start)[:, None]

    def table_mean(values: np.ndarray) -> np.ndarray:
        return (weights @ values[..., None])[..., 0] / weights.sum(axis=2)

    lasting = np.zeros(weights.shape)
    if persistence:
        lasting = persistence.between(rows.start, rows.end, rows.start, rows.end)
    # A stated error is of one size in all its rows, or their differences would seem to reveal it.
    stated, of_tubes = table_mean(rows.stated), rows.table >= 0
    if ratio:
        least = priors.LEAST_RATIO * np.abs(rows.response).mean(axis=1, keepdims=True) + 1e-100
        expected = np.maximum(expected, least)
        # About the ratio of each table's totals, so that a month of 0 needs no logarithm.
        share = table_mean((weights * lasting).sum(axis=2) / weights.sum(axis=2))
        errors = np.sqrt(table_mean(rows.deviation**2) * share + stated**2)
        units = expected * rough_ratios(table_mean(rows.value), table_mean(expected), errors)
        levels = np.log(units / expected) + rows.value / units - 1
    else:
        units, levels = np.ones(expected.shape), rows.value - expected
    seasons = rows.basis[..., : seasonal.shape[-1]] / (expected[..., None] if ratio else 1)
    stated, lengths = stated / table_mean(units), rows.end - rows.start
    # So is the passing error.
    deviation = (rows.deviation * lengths).sum(axis=1) / (units * lengths).sum(axis=1)
    covariance = seasons @ seasonal @ seasons.mT + deviation[:, None, None] ** 2 * lasting
    covariance += stated[..., None] * stated[:, None] * (of_tubes[..., None] == of_tubes[:, None])
    np.einsum("sii->si", covariance)[:] += rows.noise / units**2 + scatter / rows.count + 1e-14
    return Linearised(levels, units, seasons, deviation, covariance)


def reconciled(
    site: Linearised, rows: Measurements, shared: np.ndarray, tube_error: float
) -> Linearised:
    """With room for measurements of the same time to disagree.

    They always may by a little. Where they plainly contradict each other, each table is given an
    error as large as their difference. `shared` has the loadings on the errors that sites share.
    """
    overlap = (rows.start[..., None] < rows.end[:, None]) & (
        rows.end[..., None] > rows.start[:, None]
    )
    if not (repeated := overlap.sum(axis=2) > 1).any():
        return site
    alone = repeated[..., None] * np.eye(repeated.shape[1])
    close = site.covariance + (tube_error / 10) ** 2 * alone
    sizes = np.maximum(site.levels.var(axis=1), tube_error**2) * repeated.any(axis=1)
    apart = close + sizes[:, None, None] * (
        alone / 4 + (rows.table[..., None] == rows.table[:, None])
    )
    contrasts = null_space(np.ones((1, repeated.shape[1])))
    differences = site.levels @ contrasts

    def deviance(covariance: np.ndarray) -> np.ndarray:
        covariance = contrasts.T @ (covariance + shared @ shared.mT) @ contrasts
        solved = np.linalg.solve(covariance, differences[..., None])[..., 0]
        return np.linalg.slogdet(covariance)[1] + (solved * differences).sum(axis=1)

    contradict = deviance(close) - deviance(apart) > 2 * np.log(priors.CONTRADICTION_ODDS)
    return site._replace(covariance=np.where(contradict[:, None, None], apart, close))


def unstated_variance(sites: list[Linearised], counts: list[np.ndarray]) -> float:
    """The variance by which one table's means scatter beyond what is expected of them.

    It maximises the restricted likelihood: only differences within a site count.
    """
    expected, squares = [np.empty(0)], [np.empty(0)]
    for site, count in zip(sites, counts, strict=True):
        root = np.sqrt(count)
        contrasts = np.linalg.qr(root[..., None], "complete")[0][..., 1:] * root[..., None]
        variances, axes = np.linalg.eigh(contrasts.mT @ site.covariance @ contrasts)
        expected.append(variances.ravel())
        squares.append(np.ravel(site.levels[:, None] @ contrasts @ axes) ** 2)
    if not (seen := np.concatenate(squares)).any():
        return 0.0
    added = seen.mean() * np.append(0, np.logspace(-3, 0, 61))
    each = np.concatenate(expected).clip(1e-9 * seen.mean()) + added[:, None]
    return float(added[(np.log(each) + seen / each).sum(axis=1).argmin()])


def summarise(site: Linearised, groups: np.ndarray) -> pd.DataFrame:
    """The best estimate of the level from each group of a site's rows, and its variance.

    A group's rows have the same shared errors. `groups` is over (site, row), and the result has
    the site's place in that stack as `stack`, and its `group`, `level` and `noise`.
    """
    labels = np.unique(groups)
    members = (groups[..., None] == labels).astype(float)
    present = members.any(axis=1)
    weighted = np.linalg.solve(site.covariance, members).mT
    covariance = np.linalg.inv(weighted @ members + ~present[..., None] * np.eye(len(labels)))
    levels = (covariance @ weighted @ site.levels[..., None])[..., 0]
    stack, group = present.nonzero()
    # The process takes the estimates for independent, so each also carries what it shares.
    noise = np.abs(covariance).sum(axis=2)[present]
    columns = {"stack": stack, "group": labels[group], "level": levels[present], "noise": noise}
    return pd.DataFrame(columns)

"""A site's shape: how its readings depart from the shared response, apart from its level."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from zsr_dask._archive import archived
from zsr_dask.data.features import RunningMeans
from zsr_dask.data.rows import TrainingSet
from zsr_dask.data.sites import Sites
from zsr_dask.stations.covariance import TERMS, Covariance, Points
from zsr_dask.stations.description import Description
from zsr_dask.stations.process import Process, condition
from zsr_dask.stations.trend import YEAR

# The most numbers in all the stations' matrices, which limits the size of the basis.
_ENTRIES = 2**22


@archived("DepartureBasis")
@dataclass(frozen=True)
class Basis:
    """The functions b in which a site departs: its seasons, the response, and some features.

    Where the response was fitted to a root, the features act in proportion to that root. The
    `whitening` makes the functions uncorrelated over all rows, in that order, after a constant.
    `seasons` counts those of the time of year, and `ratio` says that a level is a factor.
    """

    columns: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    rooted: bool
    whitening: np.ndarray | None = None
    seasons: int = 0
    ratio: bool = False

    @classmethod
    def of(cls, train: TrainingSet, rooted: bool, ratio: bool) -> "Basis":
        running = train.inputs.marks(lambda feature: isinstance(feature, RunningMeans))
        most = max(int(np.sqrt(_ENTRIES / len(train.sites))) - 5, 0)
        columns, x = np.flatnonzero(~running)[:most], train.x_scaling()
        center = np.append(train.total.mean[0, -1], x.center[columns])
        scale = np.append(train.y_scale(), x.scale[columns])
        return cls(columns, center, scale, rooted, ratio=ratio)

    def raw(self, response: np.ndarray, x: np.ndarray, clock: np.ndarray | None) -> np.ndarray:
        """The constant and the functions, before they are made uncorrelated."""
        first = 2 + self.seasons + self.rooted
        values = np.ones((len(x), first + len(self.columns)), order="F")
        if self.seasons:
            angle = None if clock is None else 2 * np.pi / YEAR * clock
            values[:, 1:3] = 0 if angle is None else np.column_stack([np.sin(angle), np.cos(angle)])
        values[:, 1 + self.seasons] = (response - self.center[0]) / self.scale[0]
        values[:, first:] = (x[:, self.columns] - self.center[1:]) / self.scale[1:]
        if self.rooted:
            root = np.sqrt(np.maximum(response / self.center[0], 0) + 0.05)
            values[:, first - 1] = root - 1
            values[:, first:] *= root[:, None]
        return values

    def __call__(self, response: np.ndarray, x: np.ndarray, clock: np.ndarray | None) -> np.ndarray:
        """Over (row, function). With no `clock`, the rows are of no season."""
        assert self.whitening is not None
        return self.raw(response, x, clock) @ self.whitening[:, 1:]

    def whitened(self, gram: np.ndarray) -> "Basis":
        """By Gram-Schmidt on the raw functions' products, less any that earlier ones span."""
        columns = np.empty((len(gram), 0))
        for number, unit in enumerate(np.eye(len(gram))):
            rest = unit - columns @ (columns.T @ gram @ unit)
            if (square := rest @ gram @ rest) > 1e-3 * max(unit @ gram @ unit, 1e-6):
                columns = np.column_stack([columns, rest / np.sqrt(square)])
            elif 0 < number <= self.seasons:
                columns = np.column_stack([columns, 0 * rest])
        return replace(self, whitening=columns)

    @property
    def response(self) -> np.ndarray:
        """The coefficients on the raw functions that give the response itself."""
        coef = np.zeros(2 + self.seasons + self.rooted + len(self.columns))
        coef[[0, 1 + self.seasons]] = self.center[0], self.scale[0]
        return coef

    def likelihood(
        self, gram: np.ndarray, cross: np.ndarray, noise: np.ndarray, factors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """What sites' readings say of their shapes, as `condition` takes it, whatever their levels.

        Over sites, `gram` has the raw functions' mean products, `cross` their mean products with
        the readings, and `noise` the covariance of those. `factors` are the sites' rough ratios.
        """
        assert self.whitening is not None
        level = self.response / self.center[0] if self.ratio else self.whitening[:, 0]
        design = self.whitening.T @ gram @ np.column_stack([level, self.whitening[:, 1:]])
        seen = (cross / factors[:, None] - gram @ self.response) @ self.whitening
        noise = self.whitening.T @ noise @ self.whitening / factors[:, None, None] ** 2
        # Readings with no error at all must still leave something to invert.
        noise = noise + 1e-9 * self.scale[0] ** 2 * np.eye(noise.shape[-1])
        both = design.mT @ np.linalg.solve(noise, np.dstack([design, seen]))
        both = both[:, 1:, 1:] - both[:, 1:, :1] * both[:, :1, 1:] / both[:, :1, :1].clip(1e-100)
        return both[..., :-1], both[..., -1]


@archived("Shapes")
@dataclass(frozen=True)
class Shapes:
    """The process of shapes across the training stations, and what readings say of single sites.

    Attributes
    ----------
    usual, between : the mean and the variance of each coefficient among the stations
    sites, information, evidence : for each record of readings, its measured site and likelihood
    stations : how many of the measured sites the process was fitted to
    """

    usual: np.ndarray
    between: np.ndarray
    sites: np.ndarray
    information: np.ndarray
    evidence: np.ndarray
    stations: int
    description: Description | None = None
    process: Process | None = None

    @classmethod
    def of(cls, information: np.ndarray, evidence: np.ndarray, scale: float) -> "Shapes":
        """From the stations' likelihoods, with no process yet. `scale` is the readings' spread."""
        count, size = evidence.shape
        wide = np.eye(size) * (scale / 2) ** 2
        estimates = condition(np.zeros(size), wide, information, evidence)[0]
        usual = estimates.mean(axis=0)
        between = estimates.var(axis=0, ddof=1) + usual**2 / count + 1e-12 * scale**2
        return cls(usual, between, np.arange(count), information, evidence, count)

    def across(
        self, sites: Sites, places: np.ndarray, description: Description, levels: Covariance
    ) -> "Shapes":
        """With the process across these stations, which borrows the covariance of their levels."""
        if not self.usual.size:
            return self
        mean, covariance = self.at(sites, np.arange(len(sites)))
        left = np.einsum("sii->si", covariance).clip(0, self.between).sum(axis=1)
        noise = left / np.maximum(self.between.sum() - left, 0.02 * self.between.sum())
        # A posterior mean is drawn towards the usual shape, and the process will do that itself.
        values = self.usual + (mean - self.usual) * (1 + np.minimum(noise, 1))[:, None]
        order = np.argsort(sites.labels)
        points = replace(description(sites), sites=np.arange(len(sites)), places=places)
        candidates = levels.with_variances(_shares(points))
        process = Process.by_evidence(candidates, points[order], values[order], noise[order])
        return replace(self, description=description, process=process)

    def including(
        self, sites: np.ndarray, information: np.ndarray, evidence: np.ndarray
    ) -> "Shapes":
        """With more records of readings."""
        return replace(
            self,
            sites=np.append(self.sites, sites),
            information=np.concatenate([self.information, information]),
            evidence=np.concatenate([self.evidence, evidence]),
        )

    def at(self, sites: Sites, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients' posterior mean and covariance. `numbers` is -1 at a new site."""
        mean, variance = (np.tile(part, (len(sites), 1)) for part in (self.usual, self.between))
        new = (numbers < 0) | (numbers >= self.stations)
        if self.process and self.description and new.any():
            mean[new], variance[new] = self.process.at(self.description(sites[new]))
        covariance = variance[..., None] * np.eye(len(self.usual))
        if (read := np.isin(numbers, self.sites)).any():
            wanted, site = np.unique(numbers[read], return_inverse=True)
            records = np.isin(self.sites, wanted)
            totals = []
            for part in self.information, self.evidence:
                totals.append(np.zeros((len(wanted), *part.shape[1:])))
                np.add.at(totals[-1], np.searchsorted(wanted, self.sites[records]), part[records])
            likelihood = (total[site] for total in totals)
            mean[read], covariance[read] = condition(mean[read], covariance[read], *likelihood)
        return mean, covariance


def _shares(points: Points) -> np.ndarray:
    """The ways, over (candidate, term), in which a coefficient's variance may be divided."""
    described = [0, 0.3, 0.6, 0.9] if points.descriptors.size else [0]
    placed = [0, 0.3, 0.6, 0.9] if points.positions.size else [0]
    rows = []
    for smooth, position, near in product(described, placed, [0, 0.5]):
        if smooth + position < 1 and (position or not near):
            # A smooth term varies less among the sites than its variance.
            shares = {
                "smooth": 2 * smooth,
                "far": 2 * position * (1 - near),
                "near": position * near,
            }
            shares |= {
                "own": 0.9 * (1 - smooth - position),
                "instrument": 0.1 * (1 - smooth - position),
            }
            rows.append([shares.get(term, 0) for term in TERMS])
    return np.array(rows)

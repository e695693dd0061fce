"""From a site's side information to the descriptors and the position that the process reads."""

from dataclasses import dataclass, replace

import numpy as np

from zsr_dask._archive import archived
from zsr_dask._checks import listing
from zsr_dask.data.problem import Inputs
from zsr_dask.data.sites import EARTH_RADIUS_KM, EAST, NORTH, SideEncoder, Sites, in_km
from zsr_dask.kernels.features import varies
from zsr_dask.stations import priors
from zsr_dask.stations.covariance import Points

# The nearest land is further than this from (0, 0).
_LOST_KM = 500


@archived("SiteDescription")
@dataclass(frozen=True)
class Description:
    """How the columns of side information become descriptors, each with a variance of 1.

    Attributes
    ----------
    columns, labels : the side columns that vary among the measured sites, and their names
    groups, names : each column's descriptor, and the descriptors' names. A category has a column
        for each of its values
    rooted : which columns are taken by their square root
    center, scale : what standardises a column after that
    low, high : its range among the measured sites, once it is standardised
    position : the side columns that give east and north, if there are both
    geographic : whether positions are on the Earth, or in metres in a plane
    """

    columns: np.ndarray
    labels: tuple[str, ...]
    groups: np.ndarray
    names: tuple[str, ...]
    rooted: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    position: np.ndarray
    geographic: bool

    @classmethod
    def of(cls, sites: Sites, encoder: SideEncoder, inputs: Inputs) -> "Description":
        """The description that suits these measured sites."""
        sizes = [len(values or "1") for values in encoder.categories.values()]
        variables = np.repeat(np.array(list(encoder.categories), str), sizes)
        numeric = variables == np.array(encoder.names, str)
        position, geographic = _position_columns(np.where(numeric, variables, ""), sites, inputs)
        if position.size or inputs.network:
            _refuse_lost(sites)
        varying = varies(sites.side.mean(axis=0), sites.side.var(axis=0))
        columns = np.setdiff1d(np.flatnonzero(varying), position)
        names, groups = np.unique(variables[columns], return_inverse=True)
        values = sites.side[:, columns]
        skewness = (((values - values.mean(axis=0)) / values.std(axis=0)) ** 3).mean(axis=0)
        rooted = numeric[columns] & (values >= 0).all(axis=0) & (skewness > priors.SKEWED)
        values = _roots(values, rooted)
        center = values.mean(axis=0)
        scale = np.sqrt(np.bincount(groups, values.var(axis=0)))[groups]
        low, high = (np.array([values.min(axis=0), values.max(axis=0)]) - center) / scale
        labels = tuple(encoder.names[column] for column in columns)
        ranges = rooted, center, scale, low, high
        return cls(columns, labels, groups, tuple(names.tolist()), *ranges, position, geographic)

    def renumbered(self, numbers: np.ndarray) -> "Description":
        """For side information in which each column has moved to this place."""
        return replace(self, columns=numbers[self.columns], position=numbers[self.position])

    def descriptors(self, sites: Sites) -> np.ndarray:
        """Over (site, column), however far they lie beyond the measured sites' range."""
        return (_roots(sites.side[:, self.columns], self.rooted) - self.center) / self.scale

    def positions(self, sites: Sites) -> np.ndarray:
        """In km. There are no columns unless the model reads the sites' positions."""
        if sites.positions.shape[1]:
            return sites.positions * (EARTH_RADIUS_KM if self.geographic else 1e-3)
        if self.position.size:
            return in_km(sites.side[:, self.position], self.geographic)
        return sites.positions

    def __call__(self, sites: Sites) -> Points:
        """The sites, as if none of them had been measured."""
        room, nobody = priors.MARGIN * (self.high - self.low), np.full(len(sites), -1)
        descriptors = self.descriptors(sites).clip(self.low - room, self.high + room)
        return Points(descriptors, self.positions(sites), nobody, nobody)


def _refuse_lost(sites: Sites) -> None:
    """Refuse a site at (0, 0) that is far from all the others, as a failed geocoding leaves it."""
    away = np.linalg.norm(sites.located - in_km(np.zeros((1, 2)), geographic=True), axis=1)
    if (lost := away < 1e-6).any() and not lost.all() and (away[~lost] > _LOST_KM).all():
        raise ValueError(
            f"The sites {listing(sites.labels[lost])} are at (0, 0), as addresses that were not "
            "found are. Give their positions, or leave them out."
        )


def _roots(values: np.ndarray, rooted: np.ndarray) -> np.ndarray:
    return np.where(rooted, np.sign(values) * np.sqrt(np.abs(values)), values)


def _position_columns(names: np.ndarray, sites: Sites, inputs: Inputs) -> tuple[np.ndarray, bool]:
    """The side columns that are coordinates, and whether positions are geographic."""
    folded = np.array([name.casefold() for name in names], str)
    east, north = (np.flatnonzero(np.isin(folded, spellings)) for spellings in (EAST, NORTH))
    pair = np.append(east, north) if len(east) == len(north) == 1 else east[:0]
    if network := inputs.network:
        named = np.flatnonzero(np.isin(names, network.coordinates))
        return np.union1d(pair, named), network.geographic
    degrees = "northing" not in folded[pair] and np.abs(sites.side[:, north]).max(initial=0) <= 90
    return pair, bool(degrees)

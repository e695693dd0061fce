"""What describes a site: its side information, encoded as a matrix, and its position."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist, pdist

from zsr_dask._archive import archived
from zsr_dask._checks import listing, unknown_name

DIMS = ("target", "time")

# For each name, a value per target: float, or text in one spelling.
SideTable = dict[str, np.ndarray]


EARTH_RADIUS_KM = 6371.0
_LONGITUDES = ("lon", "longitude", "lng", "long")
EAST, NORTH = (*_LONGITUDES, "easting"), ("lat", "latitude", "northing")
_GEOGRAPHIC = [(lon, lat) for lon in _LONGITUDES for lat in ("lat", "latitude")]
# Instruments this near are at one place, unless the whole network is only a few km across.
_ONE_PLACE_METRES, _ONE_PLACE_SHARE = 50, 0.005


def find_variable(data: xr.Dataset, name: str) -> xr.Variable:
    if name not in data.variables:
        raise unknown_name(
            "variable", name, [known for known in data.variables if known not in DIMS]
        )
    return data.variables[name]


def read_side(data: xr.Dataset, names: Sequence[str]) -> SideTable:
    """The named variables, checked to be complete."""
    table = {}
    for name in names:
        variable = find_variable(data, name)
        if variable.dims != ("target",):
            raise ValueError(
                f"Side information has one value per target, but {name!r} is over "
                f"{variable.dims}. List it under features, or reduce it to a value per target."
            )
        values = table[name] = _numbers_or_text(name, variable.values)
        absent = values == "" if values.dtype.kind == "U" else ~np.isfinite(values)
        if absent.any():
            what = "no" if values.dtype.kind == "U" or np.isnan(values).any() else "infinite"
            targets = listing(data["target"].values[absent])
            raise ValueError(
                f"There is {what} side information {name!r} for {targets}. "
                "Fill it in, or leave those targets out with data.drop_sel(target=[...])."
            )
    return table


def _numbers_or_text(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "Mm":
        raise ValueError(f"Side information {name!r} holds times. Turn them into numbers.")
    if values.dtype.kind == "S":
        values = values.astype(str)
    if values.dtype.kind in "biuf" or not any(isinstance(value, str) for value in values):
        return np.where(pd.isna(values), np.nan, values).astype(float)
    numbers = pd.to_numeric(pd.Series(values), errors="coerce")
    if (words := numbers.isna() & pd.notna(values)).any() and (numbers % 1 > 0).mean() > 0.5:
        raise ValueError(
            f"Side information {name!r} is mostly numbers, but holds {listing(values[words], 3)}. "
            "Replace that with a number, or leave the site out."
        )
    # "Urban " and "urban" are one category.
    return np.array(["" if pd.isna(value) else str(value).strip().casefold() for value in values])


@archived("SideEncoder")
@dataclass(frozen=True)
class SideEncoder:
    """Turns side information into a matrix.

    `categories` has, for each name, those seen in training, or None for a number. A longitude is
    taken within 180° of its entry in `meridians`, so that it has no seam inside the network.
    """

    categories: dict[str, tuple[str, ...] | None]
    meridians: dict[str, float] = field(default_factory=dict)

    @classmethod
    def learn(cls, table: SideTable, targets: np.ndarray, wrap: bool = True) -> "SideEncoder":
        """The encoder for these rows of the table. `wrap` says whether to look for longitudes."""
        return cls(
            {
                name: tuple(np.unique(values[targets]).tolist())
                if values.dtype.kind == "U"
                else None
                for name, values in table.items()
            },
            {
                name: _middle_meridian(values[targets])
                for name, values in table.items()
                if wrap and name.casefold() in _LONGITUDES and values.dtype.kind == "f"
                if np.abs(values).max() <= 360
            },
        )

    @property
    def names(self) -> list[str]:
        """The columns of the matrix."""
        return [
            column
            for name, known in self.categories.items()
            for column in ([name] if known is None else [f"{name}={value}" for value in known])
        ]

    def encode(self, table: SideTable, targets: np.ndarray) -> np.ndarray:
        """A row for each of these targets. An unseen category is the average of the known ones."""
        columns = [np.empty((len(targets), 0))]
        for name, known in self.categories.items():
            values = table[name][targets, None]
            if (known is None) != (values.dtype.kind == "f"):
                now, then = ("text", "numbers") if known is None else ("numbers", "text")
                raise ValueError(f"Side information {name!r} holds {now}, but {then} in training.")
            if known is not None:
                one_hot = values == np.array(known)
                values = np.where(one_hot.any(axis=1, keepdims=True), one_hot, 1 / len(known))
            elif name in self.meridians:
                values = values - 360 * np.round((values - self.meridians[name]) / 360)
            columns.append(values)
        return np.hstack(columns)

    def unseen(self, table: SideTable) -> dict[str, np.ndarray]:
        """For each text column, which targets have a category that training never saw."""
        return {
            name: ~np.isin(table[name], known)
            for name, known in self.categories.items()
            if known is not None
        }


def _middle_meridian(longitudes: np.ndarray) -> float:
    """The middle of the shortest arc that holds the longitudes."""
    around = np.sort(longitudes % 360)
    gaps = np.diff(around, append=around[0] + 360)
    middle = around[gaps.argmax()] + gaps.max() / 2 + 180
    # Of its equivalents, the one that leaves the longitudes as they were written, if one does.
    return float(middle - 360 * np.round((middle - longitudes.min()) / 360 - 1e-9))


@archived("Sites")
@dataclass(frozen=True, eq=False)
class Sites:
    """Some sites as a model sees them, with a row for each.

    `side` is their encoded side information. `positions` has no columns unless the model uses the
    network's readings. `located` says where they are in any case, as `locate` does.
    `borrowed` marks those whose weather is taken from the stations around them.
    """

    labels: np.ndarray
    side: np.ndarray
    positions: np.ndarray
    located: np.ndarray
    borrowed: np.ndarray

    @classmethod
    def described(cls, side: np.ndarray) -> "Sites":
        """Sites that have no name and no position."""
        count = len(side)
        nowhere = np.empty((count, 0)), np.full((count, 3), np.nan)
        return cls(np.full(count, ""), side, *nowhere, np.zeros(count, bool))

    def __len__(self) -> int:
        return len(self.side)

    def __getitem__(self, which: Any) -> "Sites":
        return Sites(*(part[which] for part in vars(self).values()))


def check_coordinates(names: Sequence[str], geographic: bool = True) -> None:
    if isinstance(names, str) or not names or (geographic and len(names) != 2):
        raise ValueError(f"coordinates must be names such as ('lon', 'lat'), not {names!r}.")


def positions(data: xr.Dataset, coordinates: Sequence[str], geographic: bool = True) -> np.ndarray:
    """Each target's position in the plane, or on the unit sphere, which has no seam at 180°."""
    table = read_side(data, coordinates)
    points = np.column_stack([table[name] for name in coordinates])
    if points.dtype.kind != "f":
        raise ValueError(f"The coordinates {tuple(coordinates)} must hold numbers.")
    if not geographic:
        return points
    if (np.abs(points) > [360, 90]).any():
        raise ValueError(
            f"{tuple(coordinates)} are not longitude and latitude in degrees. Name them "
            "in that order, or pass geographic=False for plane coordinates."
        )
    return _on_sphere(points)


def in_km(coordinates: np.ndarray, geographic: bool) -> np.ndarray:
    """Degrees of longitude and latitude, or metres in a plane, as points in space in km."""
    if geographic:
        return EARTH_RADIUS_KM * _on_sphere(coordinates)
    return np.pad(coordinates[:, :3] / 1000, [(0, 0), (0, max(3 - coordinates.shape[1], 0))])


def locate(data: xr.Dataset, coordinates: Sequence[str], geographic: bool) -> np.ndarray:
    """Each target's position `in_km`, which is NaN where it is not known."""
    if not coordinates:
        return np.full((data.sizes["target"], 3), np.nan)
    given = np.column_stack([data[name].values for name in coordinates]).astype(float)
    return in_km(given, geographic)


def from_table(table: pd.DataFrame) -> xr.Dataset:
    """A table with a row for each site, as a Dataset over `target`.

    Sites are named by a column `target`, `site` or `station`, or else by the index.
    """
    spelt = {str(column).casefold(): column for column in table}
    name = next((spelt[key] for key in ("target", "site", "station") if key in spelt), None)
    table = table if name is None else table.set_index(name)
    variables = {str(column): ("target", table[column].to_numpy()) for column in table}
    return xr.Dataset(variables, {"target": table.index.to_numpy()})


def _on_sphere(degrees: np.ndarray) -> np.ndarray:
    lon, lat = np.radians(degrees).T
    return np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


def distances(a: np.ndarray, b: np.ndarray, geographic: bool = True) -> np.ndarray:
    """Between two sets of `positions`: in km along the Earth, or in the plane's unit."""
    straight = cdist(a, b)
    return 2 * EARTH_RADIUS_KM * np.arcsin(np.minimum(straight / 2, 1)) if geographic else straight


def usual_coordinates(data: xr.Dataset) -> tuple[tuple[str, ...], bool]:
    """The variables that by their names give the position, if any do, and if they are degrees."""
    numbers = {
        str(name).casefold(): str(name)
        for name, variable in data.variables.items()
        if variable.dims == ("target",) and variable.dtype.kind in "iuf"
    }
    for pair in *_GEOGRAPHIC, ("easting", "northing"):
        if {*pair} <= {*numbers}:
            names = tuple(numbers[name] for name in pair)
            return names, pair in _GEOGRAPHIC and not (np.abs(data[names[1]].values) > 90).any()
    return (), False


def median_distance(points: np.ndarray) -> float:
    """Between different points, or 0 if there are none."""
    distinct = np.unique(points, axis=0) if points.size else points[:0]
    return (
        float(np.median(pdist(distinct[:: -(-len(distinct) // 500)]))) if len(distinct) > 1 else 0
    )


def one_place_distance(points: np.ndarray, metre: float) -> float:
    """Within what distance some points are at one place. `metre` is a metre in their unit."""
    return min(_ONE_PLACE_METRES * metre, _ONE_PLACE_SHARE * median_distance(points))


def number_places(points: np.ndarray, geographic: bool) -> np.ndarray:
    """A number for each of some `positions`, shared by the instruments at one place.

    >>> number_places(np.array([[0.0, 0.0], [9000.0, 0.0], [3.0, 4.0]]), geographic=False)
    array([0, 1, 0], dtype=int32)
    """
    near = one_place_distance(points, 1 / (1000 * EARTH_RADIUS_KM) if geographic else 1)
    pairs = KDTree(points).query_pairs(near, output_type="ndarray")
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), (len(points),) * 2)
    return connected_components(links, directed=False)[1]


def find_places(
    data: xr.Dataset, side: SideTable, coordinates: Sequence[str], geographic: bool
) -> np.ndarray:
    """A number for each target, shared by those at one place.

    Without coordinates, those are targets with one description that holds two measured numbers.
    """
    places = np.arange(data.sizes["target"])
    if coordinates:
        given = np.column_stack([data[name].values for name in coordinates]).astype(float)
        known = np.isfinite(given).all(axis=1) & (
            (np.abs(given) <= 360).all(axis=1) | (not geographic)
        )
        if len(np.unique(given[known], axis=0)) > 1:
            points = _on_sphere(given[known]) if geographic else given[known]
            places[known] = len(places) + number_places(points, geographic)
    elif side:
        table = pd.DataFrame(side)
        if (table.select_dtypes(float).nunique() >= max(len(table) / 2, 4)).sum() >= 2:
            places = table.groupby(list(table)).ngroup().to_numpy()
    return pd.factorize(places)[0]

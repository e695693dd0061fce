"""What the monitored sites read in the same hour, as features of another site."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from zsr_dask._archive import archived
from zsr_dask._checks import check_choice, check_count, listing, warn
from zsr_dask.cluster.executor import Executor
from zsr_dask.data.features import Columns, Feature
from zsr_dask.data.problem import LearnedFeature, Problem, as_grid, over_grid
from zsr_dask.data.sites import DIMS, check_coordinates, distances, positions
from zsr_dask.data.units import check_units

KRIGED_COLUMN, SPREAD_COLUMN = "network_kriged", "network_spread"
# Estimates that one task makes.
_CHUNK_ROWS = 2**16
# Of the stations' spacing: how far rounding may move a station's coordinates.
_SAME_PLACE = 0.05


@archived("NetworkReadings")
@dataclass(frozen=True)
class NetworkReadings(LearnedFeature):
    """The output at the training targets in the same hour, weighted by distance on the globe.

    It makes two columns: the mean weighted by 1/distance², and the kriged value. A target never
    sees itself, and no test target is seen. This is an easier setting than predicting from weather
    alone, and a model that uses it needs the network's readings at the hours that it predicts.

    Parameters
    ----------
    coordinates : names of variables over `target`
    geographic : whether those are longitude and latitude in degrees, or plane coordinates
    n_neighbors : how many of the nearest training targets to draw on
    """

    coordinates: Sequence[str] = ("lon", "lat")
    geographic: bool = True
    n_neighbors: int = 64
    is_measured, uses_readings = False, True

    def __post_init__(self) -> None:
        check_choice("value of geographic", self.geographic, [True, False])
        check_coordinates(self.coordinates, self.geographic)
        check_count("n_neighbors", self.n_neighbors, least=1)
        object.__setattr__(self, "coordinates", tuple(self.coordinates))

    @property
    def identity(self) -> str:
        return f"NetworkReadings({self._arguments})"

    @property
    def _arguments(self) -> str:
        where = f"coordinates={self.coordinates!r}, geographic={self.geographic!r}"
        return f"{where}, n_neighbors={self.n_neighbors!r}"

    @property
    def sources(self) -> tuple[str, ...]:
        return ()

    @property
    def site_sources(self) -> tuple[str, ...]:
        return tuple(self.coordinates)

    @property
    def names(self) -> tuple[str, ...]:
        return "network_idw", KRIGED_COLUMN

    def _estimates(self, near: "_Near", readings: np.ndarray) -> list[np.ndarray]:
        mean, few = inverse_distance(readings, near.away, 2), slice(KRIGED)
        estimate = kriged(readings[few], near.away[few], near.apart, near.nugget)
        return [mean, np.where(np.isnan(estimate), mean, estimate)]

    def learn(self, training: Problem, executor: Executor) -> Feature:
        if len(training.targets) < 2:
            raise ValueError(
                "Network readings need 2 training targets or more, since none sees itself, and a "
                "training set has 1. Use more folds, fewer levels of them, or more targets."
            )
        places = positions(training.data, self.coordinates, self.geographic)
        apart = distances(places, places, self.geographic)
        np.fill_diagonal(apart, np.inf)
        # A site differs from its surroundings about as much as from the next site.
        nugget = float(apart.min(axis=1).mean()) or 1.0
        y, labels = str(training._inputs.y), tuple(map(str, training.targets))
        return Network(self, y, training._inputs.units.get(y), labels, places, nugget)


@archived("InverseDistance")
@dataclass(frozen=True)
class InverseDistance(NetworkReadings):
    """The one column that the model `IDW` predicts with."""

    power: float = 2.0

    @property
    def identity(self) -> str:
        return f"InverseDistance({self._arguments}, power={self.power!r})"

    @property
    def names(self) -> tuple[str, ...]:
        return (f"network_idw_{self.power:g}",)

    def _estimates(self, near: "_Near", readings: np.ndarray) -> list[np.ndarray]:
        return [inverse_distance(readings, near.away, self.power)]


@dataclass(frozen=True)
class _Near:
    """A site's neighbours, nearest first: their rows of the readings, and their distances."""

    rows: np.ndarray
    away: np.ndarray
    apart: np.ndarray
    nugget: float


@archived("Network")
@dataclass(frozen=True)
class Network(Feature):
    """`NetworkReadings` of one training set: its targets and their `positions`."""

    given: NetworkReadings
    y: str
    units: str | None
    targets: tuple[str, ...]
    places: np.ndarray
    nugget: float
    is_measured, uses_readings = False, True

    @property
    def coordinates(self) -> Sequence[str]:
        return self.given.coordinates

    @property
    def geographic(self) -> bool:
        return self.given.geographic

    @property
    def sources(self) -> tuple[str, ...]:
        return self.given.names

    @property
    def names(self) -> tuple[str, ...]:
        return self.given.names

    @property
    def label(self) -> str:
        return self.given.label

    def derive(self, columns: Columns, time: pd.Index) -> list[np.ndarray]:
        return [columns[name] for name in self.names]

    def attach(self, data: xr.Dataset, readings: xr.Dataset | None) -> dict[str, xr.Variable]:
        network, rows, series = self._found(data, data if readings is None else as_grid(readings))
        places = positions(data, self.given.coordinates, self.given.geographic)
        own = network._themselves(data.get_index("target").astype(str), places)
        near = [
            network._near(place, itself, rows) for place, itself in zip(places, own, strict=True)
        ]
        values = _lazily(self.given, near, series.chunk({"time": -1}).data)
        if not any(variable.chunks for variable in [series, *data.variables.values()]):
            values = values.compute(scheduler="sync")
        return {name: xr.Variable(DIMS, values[i]) for i, name in enumerate(self.names)}

    def _themselves(self, labels: pd.Index, places: np.ndarray) -> np.ndarray:
        """The training target that each site is, or -1. Numbered sites share labels by chance."""
        own = pd.Index(self.targets).get_indexer(labels)
        named = np.flatnonzero(own >= 0)
        moved = [
            site
            for site in named
            if distances(places[[site]], self.places[[own[site]]], self.given.geographic).item()
            > _SAME_PLACE * self.nugget
        ]
        if moved:
            warn(
                f"The sites {listing(labels[moved])} have the names of training stations but lie "
                "elsewhere, so they count as other sites and see those stations' readings."
            )
            own[moved] = -1
        return own

    def _found(
        self, data: xr.Dataset, readings: xr.Dataset
    ) -> tuple["Network", np.ndarray, xr.Variable]:
        """The training targets that have readings, their rows, and all readings at data's times."""
        rows = readings.get_index("target").astype(str).get_indexer(self.targets)
        labels, found = np.array(self.targets), rows >= 0
        if self.y not in readings or not found.any():
            raise ValueError(
                f"The model uses network readings, so it needs {self.y!r} at its training stations "
                f"({listing(labels, 3)}) in the hours to predict. Pass a Dataset that has them, as "
                "in predict(sites, readings=data)."
            )
        if not found.all():
            warn(
                f"The readings lack the training stations {listing(labels[~found])}, so the model "
                "goes by the others. To use them all, pass them as readings=."
            )
        series = readings[self.y]
        check_units(self.y, self.units, series.attrs.get("units"), "the model")
        if not readings.get_index("time").equals(time := data.get_index("time")):
            if not time.isin(readings.get_index("time")).any():
                raise ValueError("The network's readings cover none of the times to predict.")
            series = series.reindex(time=time)
        kept = replace(self, targets=tuple(labels[found]), places=self.places[found])
        return kept, rows[found], over_grid(series.variable)

    def _near(self, place: np.ndarray, itself: int, rows: np.ndarray) -> _Near:
        geographic = self.given.geographic
        (away,) = distances(place[None], self.places, geographic)
        order = np.argsort(away, kind="stable")
        order = order[order != itself][: self.given.n_neighbors]
        nearest = self.places[order[:KRIGED]]
        return _Near(rows[order], away[order], distances(nearest, nearest, geographic), self.nugget)


def _lazily(given: NetworkReadings, near: list[_Near], series: Any) -> da.Array:
    """(column, site, time). A task reads only the chunks that hold its sites' neighbours."""
    times, starts = series.shape[1], np.cumsum([0, *series.chunks[0][:-1]])
    size = max(1, _CHUNK_ROWS // times)
    groups = [near[start : start + size] for start in range(0, len(near), size)]
    layout = [np.concatenate([getattr(one, part) for one in near]) for part in ("rows", "away")]
    name = f"network-{tokenize(repr(given), series, near[0].nugget, *layout)}"
    tasks: dict[Any, Any] = {}
    for number, group in enumerate(groups):
        rows = np.concatenate([one.rows for one in group])
        chunks = np.unique(np.searchsorted(starts, rows, side="right") - 1).tolist()
        estimate = partial(_estimate, given, group, times, starts[chunks])
        key = (name, 0, number, 0)
        tasks[key] = Task(key, estimate, *(TaskRef((series.name, chunk, 0)) for chunk in chunks))
    shape = ((len(given.names),), tuple(map(len, groups)), (times,))
    graph = HighLevelGraph.from_collections(name, tasks, [series])
    return da.Array(graph, name, shape, meta=np.empty((0, 0, 0)))


def _estimate(
    given: NetworkReadings, sites: list[_Near], times: int, starts: np.ndarray, *chunks: np.ndarray
) -> np.ndarray:
    estimates = np.empty((len(given.names), len(sites), times))
    for number, near in enumerate(sites):
        readings = np.empty((len(near.rows), times))
        for out, row in zip(readings, near.rows, strict=True):
            chunk = np.searchsorted(starts, row, side="right") - 1
            out[:] = chunks[chunk][row - starts[chunk]]
        estimates[:, number] = given._estimates(near, readings)
    return estimates


# Further neighbours are screened off by these, and get almost no weight.
KRIGED = 16


def inverse_distance(readings: np.ndarray, away: np.ndarray, power: float) -> np.ndarray:
    """The mean weighted by 1/distance^power. A neighbour at distance 0 takes all the weight."""
    present = ~np.isnan(readings)
    relative = np.maximum(away / (away.max(initial=0) or 1), 1e-12)
    weights = np.exp(np.minimum(-power * np.log(relative), 600))
    total = weights @ present
    return weights @ np.where(present, readings, 0) / np.where(total > 0, total, np.nan)


def kriged(readings: np.ndarray, away: np.ndarray, apart: np.ndarray, nugget: float) -> np.ndarray:
    """Ordinary kriging with the variogram nugget + distance, on the neighbours present each time.

    Unlike inverse distances, it counts a cluster of neighbours as little more than one.
    """
    count, present = len(away), ~np.isnan(readings)
    _, first, pattern = np.unique(
        2 ** np.arange(count) @ present, return_index=True, return_inverse=True
    )
    system = np.ones((count + 1, count + 1))
    system[:count, :count] = 1 + apart / nugget
    np.fill_diagonal(system, 0)
    # An absent neighbour's equation becomes "its weight is 0".
    used = np.column_stack([present.T[first], present.any(axis=0)[first]])
    systems = np.where(used[:, :, None] & used[:, None, :], system, np.eye(count + 1))
    wanted = used * np.append(1 + away / nugget, 1)
    weights = np.linalg.solve(systems, wanted[..., None])[:, :count, 0]
    estimate = np.einsum("tn,nt->t", weights[pattern], np.where(present, readings, 0))
    return np.where(present.any(axis=0), estimate, np.nan)

"""What the monitored sites read in the same hour, as features of another site."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.task_spec import DataNode, Task, TaskRef
from scipy.sparse import csr_array
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from zsr_dask._archive import archived
from zsr_dask._checks import check_choice, check_count, listing, warn
from zsr_dask.cluster.executor import Executor
from zsr_dask.data.features import Columns, Feature
from zsr_dask.data.learned import LearnedFeature
from zsr_dask.data.loading import scan_features
from zsr_dask.data.plausible import code_error, is_customary
from zsr_dask.data.problem import Problem, as_grid, over_grid
from zsr_dask.data.sites import (
    DIMS,
    EARTH_RADIUS_KM,
    EAST,
    NORTH,
    SideEncoder,
    check_coordinates,
    distances,
    positions,
    read_side,
)
from zsr_dask.data.units import check_units
from zsr_dask.kernels.features import Scaling, thinning
from zsr_dask.solvers.kriging import (
    Covariance,
    Separation,
    inverse_distance,
    krige,
    levels_and_gains,
)

KRIGED_COLUMN = "network_kriged"
SPREAD_COLUMN = "network_spread"
# For each feature, the column of what it would be if every station were an average one.
NEUTRAL_COLUMNS = {KRIGED_COLUMN: "network_neutral", "network_idw": "network_idw_neutral"}
# The second is the kriging's standard error.
_EXTRA_COLUMNS = "network_neutral", SPREAD_COLUMN, "network_idw_neutral"
# Estimates that one task makes.
_CHUNK_ROWS = 2**18
# Of the stations' spacing: how far rounding may move a station's coordinates.
_SAME_PLACE, _ONE_PLACE = 0.05, 0.01
# Further neighbours are screened off by this many, and get almost no weight.
_KRIGED = 24
# The covariance is learned from a subsample of the times, at some clusters of stations.
_LEARNED_TIMES, _LEARNED_VALUES, _CLUSTERS, _CLUSTER = 4000, 2**22, 6, 20
# With more kinds of side information than this, they share one weight in the covariance.
_MOST_GROUPS = 4


@archived("NetworkReadings")
@dataclass(frozen=True)
class NetworkReadings(LearnedFeature):
    """What the training stations read in the same hour, as features of another site.

    It makes two columns: the readings' mean weighted by 1/distance², and their kriged value. The
    covariance for kriging is learned from the stations, in distance and in side information. No
    station sees itself or another instrument at its place, and no test station is seen. A model
    that uses it needs the network's readings at the hours that it predicts.

    Parameters
    ----------
    coordinates : names of variables over `target`
    geographic : whether those are longitude and latitude in degrees, or plane coordinates
    n_neighbors : how many of the nearest training targets to draw on

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> zsr.Problem(zsr.synthetic_network(4, days=2), "NO2", [NetworkReadings()]).feature_names
    ['network_idw', 'network_kriged']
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

    @property
    def extra_names(self) -> tuple[str, ...]:
        return _EXTRA_COLUMNS

    def learn(self, training: Problem, executor: Executor) -> Feature:
        network = self._positions(training)
        table = {
            n: v
            for n, v in training._side.items()
            if n.casefold() not in (*EAST, *NORTH, *self.coordinates)
        }
        # By label, so that the order of the stations changes nothing.
        order = np.argsort(network.targets)
        encoder = SideEncoder.learn(table, order)
        side = encoder.encode(table, np.arange(len(order)))
        sizes = [len(own or "1") for own in encoder.categories.values()]
        groups = np.repeat(np.arange(len(sizes)) * (len(sizes) <= _MOST_GROUPS), sizes)
        scale = (
            Scaling.of(side).scale * np.sqrt(np.bincount(groups.astype(int)))[groups.astype(int)]
        )
        times = np.arange(len(training.time)) if training._times is None else training._times
        kept = times[
            thinning(
                np.arange(len(times)),
                min(_LEARNED_TIMES, _LEARNED_VALUES / len(order)) / len(times),
            )
        ]
        output = training._with_inputs(features=())
        readings = np.array(
            scan_features(
                output, partial(_readings_at, np.sort(kept)), executor, output=True, times=True
            )
        )
        blank = Kriging(encoder, scale, groups.astype(int), side, side[:, :0], None, np.zeros(2))
        task = executor.submit(_learn_kriging, replace(network, kriging=blank), readings, order)
        return executor.gather([task])[0]

    def _positions(self, training: Problem) -> "Network":
        if len(np.unique(training._places)) < 2:
            raise ValueError(
                "Network readings need 2 training targets or more, since none sees itself, and a "
                "training set has 1. Use more folds, fewer levels of them, or more targets."
            )
        places = positions(training.data, self.coordinates, self.geographic)
        apart = places[np.unique(training._places, return_index=True)[1]]
        spacing = KDTree(apart).query(apart, k=2)[0][:, 1].mean() * (
            EARTH_RADIUS_KM if self.geographic else 1
        )
        y, labels = str(training._inputs.y), tuple(map(str, training.targets))
        return Network(
            self,
            y,
            training._inputs.units.get(y),
            labels,
            places,
            float(spacing) or 1.0,
            training._places,
        )


@archived("InverseDistance")
@dataclass(frozen=True)
class InverseDistance(NetworkReadings):
    """The one column that the model `IDW` predicts with."""

    power: float = 2.0

    def learn(self, training: Problem, executor: Executor) -> Feature:
        return self._positions(training)

    @property
    def identity(self) -> str:
        return f"InverseDistance({self._arguments}, power={self.power!r})"

    @property
    def names(self) -> tuple[str, ...]:
        return (f"network_idw_{self.power:g}",)

    @property
    def extra_names(self) -> tuple[str, ...]:
        return ()


@archived("Kriging")
@dataclass(frozen=True)
class Kriging:
    """What was learned from the stations' readings.

    `side` is their encoded side information, whose columns have a `scale` and fall into `groups`.
    `adjustment` has each station's level and gain, and `usual` the range of the readings.
    """

    encoder: SideEncoder
    scale: np.ndarray
    groups: np.ndarray
    side: np.ndarray
    adjustment: np.ndarray
    covariance: Any
    usual: np.ndarray

    def differences(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The squared differences of side information, over (row of a, row of b, group)."""
        masks = self.groups == np.unique(self.groups)[:, None]
        each = [
            cdist((a / self.scale)[:, own], (b / self.scale)[:, own], "sqeuclidean")
            for own in masks
        ]
        return np.stack(each, axis=-1) if each else np.empty((len(a), len(b), 0))


@archived("Network")
@dataclass(frozen=True)
class Network(Feature):
    """`NetworkReadings` of one training set: its targets and their `positions`.

    `nugget` is the mean distance to the nearest other station, and `shared` has a number for each
    target that instruments at one place share. `InverseDistance` needs no `kriging`. `extras`
    counts the columns that it makes besides the features.
    """

    given: NetworkReadings
    y: str
    units: str | None
    targets: tuple[str, ...]
    places: np.ndarray
    nugget: float
    shared: np.ndarray | None = None
    kriging: Kriging | None = None
    extras: int = len(_EXTRA_COLUMNS)
    is_measured, uses_readings = False, True

    @property
    def coordinates(self) -> Sequence[str]:
        return self.given.coordinates

    @property
    def geographic(self) -> bool:
        return self.given.geographic

    @property
    def sources(self) -> tuple[str, ...]:
        return self.names + self.extra_names

    @property
    def names(self) -> tuple[str, ...]:
        return self.given.names

    @property
    def label(self) -> str:
        return self.given.label

    @property
    def extra_names(self) -> tuple[str, ...]:
        return _EXTRA_COLUMNS[: self.extras] if self.kriging else ()

    def derive(self, columns: Columns, time: pd.Index) -> list[np.ndarray]:
        return [columns[name] for name in self.sources]

    def attach(self, data: xr.Dataset, readings: xr.Dataset | None) -> dict[str, xr.Variable]:
        rows, series = self._found(data, data if readings is None else as_grid(readings))
        places, side = positions(data, self.coordinates, self.geographic), self.side_of(data)
        own = self._themselves(data.get_index("target").astype(str), places)
        sites = _Sites(places, side, self.neighbours(places, own, rows >= 0))
        values = _lazily(self, sites, rows, series.chunk({"time": -1}).data)
        if not any(variable.chunks for variable in [series, *data.variables.values()]):
            values = values.compute(scheduler="sync")
        return {name: xr.Variable(DIMS, values[i]) for i, name in enumerate(self.sources)}

    def side_of(self, data: xr.Dataset) -> np.ndarray:
        """The side information that the covariance reads, at a Dataset's targets."""
        encoder = self.kriging.encoder if self.kriging else SideEncoder({})
        return encoder.encode(
            read_side(data, list(encoder.categories)), np.arange(data.sizes["target"])
        )

    @property
    def _place_numbers(self) -> np.ndarray:
        return np.arange(len(self.targets)) if self.shared is None else self.shared

    def instruments(self, stations: np.ndarray) -> np.ndarray:
        """How many instruments stand at the place of each of these stations."""
        return np.bincount(self._place_numbers)[self._place_numbers[stations]]

    def neighbours(self, places: np.ndarray, own: np.ndarray, running: np.ndarray) -> np.ndarray:
        """Each site's nearest stations among the `running` ones, padded with -1.

        A site that is the station `own` sees no instrument at that station's place.
        """
        numbers = self._place_numbers
        # By label, so that the order of the stations settles no tie.
        usable = np.argsort(self.targets)[running[np.argsort(self.targets)]]
        count = min(self.given.n_neighbors + np.bincount(numbers).max(), len(usable))
        nearest = usable[KDTree(self.places[usable]).query(places, [*range(1, count + 1)])[1]]
        itself = (own >= 0)[:, None] & (numbers[nearest] == numbers[own][:, None])
        order = np.argsort(itself, axis=1, kind="stable")[:, : self.given.n_neighbors]
        return np.take_along_axis(np.where(itself, -1, nearest), order, axis=1)

    def covariance(
        self, a: tuple[np.ndarray, np.ndarray], b: tuple[np.ndarray, np.ndarray]
    ) -> np.ndarray:
        """Between different instruments at two sets of sites, given as positions and `side_of`."""
        assert self.kriging
        away = distances(a[0], b[0], self.geographic)
        apart = Separation(away, self.kriging.differences(a[1], b[1]))
        return self.kriging.covariance(apart, away <= _ONE_PLACE * self.nugget)

    def estimates(
        self, place: np.ndarray, side: np.ndarray, near: np.ndarray, readings: np.ndarray
    ) -> list[Any]:
        """One site's columns, from the readings of its neighbours, whose numbers are `near`."""
        (away,) = distances(place[None], self.places[near], self.geographic)
        counts, kriging = self.instruments(near), self.kriging
        if isinstance(self.given, InverseDistance):
            return [inverse_distance(readings, away, self.given.power, counts)]
        assert kriging
        adjustment = kriging.adjustment[near]
        mean, neutral_mean = inverse_distance(readings, away, 2, counts, adjustment)
        if not len(near):
            return [mean] * len(self.sources)
        few = near[:_KRIGED]
        stations, variance = (self.places[few], kriging.side[few]), kriging.covariance.variance
        between = self.covariance(stations, stations)
        np.fill_diagonal(between, variance)
        (to_site,) = self.covariance((place[None], side[None]), stations)
        unit = variance or 1
        covariances = between / unit, to_site / unit, variance / unit
        kriged, neutral, left = krige(readings[: len(few)], adjustment[: len(few)], *covariances)
        if (none := np.isnan(left)).any():
            # The nearest are all down, so the further ones are the best that there is.
            kriged[none], neutral[none] = mean[none], neutral_mean[none]
            left[none] = 2 - 2 * to_site.min() / unit
        return [mean, kriged, neutral, np.sqrt(left.clip(1e-6) * unit), neutral_mean][
            : len(self.sources)
        ]

    def weights(self, places: np.ndarray, side: np.ndarray) -> csr_array:
        """The nearest stations' weights at some sites, in an hour when all have a reading.

        It has a column for each station's weight by inverse distance, and then by kriging.
        """
        assert self.kriging
        count, most = len(self.targets), min(_KRIGED, len(self.targets))
        near = np.sort(KDTree(self.places).query(places, [*range(1, most + 1)])[1])
        weights, unit = np.empty((len(near), 2, most)), self.kriging.covariance.variance or 1
        # Sites with the same neighbours share one kriging system.
        for sites in pd.DataFrame(near).groupby([*range(most)]).indices.values():
            stations = self.places[few := near[sites[0]]], self.kriging.side[few]
            inverse = distances(places[sites], stations[0], self.geographic).clip(1e-6) ** -2
            system = np.pad(self.covariance(stations, stations) / unit, (0, 1), constant_values=1)
            np.fill_diagonal(system, np.append(np.ones(most), 0))
            to_sites = self.covariance((places[sites], side[sites]), stations) / unit
            solution = np.linalg.inv(system)[:, :most]
            weights[sites, 0] = inverse / inverse.sum(axis=1, keepdims=True)
            weights[sites, 1] = to_sites @ solution[:most] + solution[most]
        columns, starts = np.hstack([near, near + count]), 2 * most * np.arange(len(near) + 1)
        return csr_array((weights.ravel(), columns.ravel(), starts), (len(near), 2 * count))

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

    def _found(self, data: xr.Dataset, readings: xr.Dataset) -> tuple[np.ndarray, xr.Variable]:
        """Each training target's row of the readings, or -1, and the readings at data's times."""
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
        return rows, over_grid(series.variable)


def _readings_at(kept: np.ndarray, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    values, wanted = np.full(len(kept), np.nan), np.isin(times, kept)
    values[np.searchsorted(kept, times[wanted])] = rows[wanted, 0]
    return values


def _learn_kriging(network: Network, readings: np.ndarray, order: np.ndarray) -> Network:
    assert network.kriging
    # A few impossible values must not set a gain.
    usual = (
        np.nanquantile(readings, [0.0005, 0.9995]) if np.isfinite(readings).any() else np.zeros(2)
    )
    readings = readings.clip(*usual)
    levels, gains = levels_and_gains(readings)
    used = order[np.sort(np.unique(network._place_numbers[order], return_index=True)[1])]
    if len(used) > _CLUSTERS * _CLUSTER:
        centres = network.places[used[:: len(used) // _CLUSTERS][:_CLUSTERS]]
        used = used[np.unique(KDTree(network.places[used]).query(centres, _CLUSTER)[1])]
    places, side = network.places[used], network.kriging.side[used]
    apart = Separation(
        distances(places, places, network.geographic), network.kriging.differences(side, side)
    )
    covariance = Covariance.fit(((readings - levels[:, None]) / gains[:, None])[used], apart)
    adjustment = np.column_stack([levels, gains])
    learned = replace(network.kriging, adjustment=adjustment, covariance=covariance, usual=usual)
    return replace(network, kriging=learned)


@dataclass(frozen=True)
class _Sites:
    """The positions, side information and `neighbours` of some sites."""

    places: np.ndarray
    side: np.ndarray
    near: np.ndarray


def _lazily(network: Network, sites: _Sites, rows: np.ndarray, series: Any) -> da.Array:
    """(column, site, time). A task reads only the chunks that hold its sites' neighbours."""
    times, starts = series.shape[1], np.cumsum([0, *series.chunks[0][:-1]])
    size, chunks = max(1, _CHUNK_ROWS // times), np.searchsorted(starts, rows, side="right") - 1
    name, sizes = f"network-{uuid4().hex}", []
    # One task holds the network, so that it is not repeated in every other.
    tasks: dict[Any, Any] = {
        **series.__dask_graph__(),
        f"model-{name}": DataNode(f"model-{name}", network),
    }
    for number, start in enumerate(range(0, len(sites.near), size)):
        own = _Sites(*(part[start : start + size] for part in vars(sites).values()))
        needed = np.unique(chunks[own.near[own.near >= 0]])
        where = np.searchsorted(needed, chunks[own.near]), rows[own.near] - starts[chunks[own.near]]
        key, inputs = (name, 0, number, 0), (TaskRef((series.name, int(n), 0)) for n in needed)
        # Dask starts a task with many inputs as soon as it has them, so a map's estimates would all
        # be made at once and fill the workers' memory. It does queue this input, which has none.
        held = f"sites-{name}", number
        tasks[held] = DataNode(held, (own, where))
        tasks[key] = Task(key, _estimate, TaskRef(held), times, TaskRef(f"model-{name}"), *inputs)
        sizes.append(len(own.near))
    shape = (len(network.sources),), tuple(sizes), (times,)
    return da.Array(tasks, name, shape, meta=np.empty((0, 0, 0)))


def _estimate(
    placed: tuple[_Sites, tuple[np.ndarray, np.ndarray]],
    times: int,
    network: Network,
    *chunks: np.ndarray,
) -> np.ndarray:
    sites, where = placed
    estimates = np.empty((len(network.sources), len(sites.near), times))
    room = np.empty((sites.near.shape[1], times), np.result_type("f4", *chunks[:1]))
    for number, near in enumerate(sites.near):
        readings = room[: np.count_nonzero(near >= 0)]
        for out, chunk, row in zip(readings, where[0][number], where[1][number], strict=False):
            out[:] = chunks[chunk][row]
        if network.kriging and readings.size:
            _refuse_codes(network, readings)
        estimates[:, number] = network.estimates(
            sites.places[number], sites.side[number], near[near >= 0], readings
        )
    return estimates


def _refuse_codes(network: Network, readings: np.ndarray) -> None:
    assert network.kriging
    ends = np.array([np.fmin.reduce(readings, axis=None), np.fmax.reduce(readings, axis=None)])
    low, high = network.kriging.usual
    far = (ends < low - (high - low)) | (ends > high + 10 * (high - low))
    for code in ends[far & is_customary(ends)]:
        raise code_error(network.y, code)

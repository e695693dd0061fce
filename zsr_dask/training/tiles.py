"""Predicting a map tile by tile on the workers, with progress and a checkpoint."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial, singledispatch
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict
from uuid import uuid4

import dask
import numpy as np
import xarray as xr
from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT

from zsr_dask._archive import PathLike
from zsr_dask.cluster.checkpoint import Checkpoint, digest
from zsr_dask.cluster.executor import LEAST_SPARE, current_client, open_executor, progress_bar
from zsr_dask.data.sites import Sites, locate
from zsr_dask.training.fitted import (
    FittedModel,
    Question,
    SiteColumns,
    SiteData,
    SiteFunction,
    site_coordinates,
)
from zsr_dask.training.predictor import Predictor
from zsr_dask.training.supplying import (
    check_covered,
    describing_weather,
    missing_layers,
    with_weather,
)

if TYPE_CHECKING:
    from zsr_dask.io.layers import RecordedLayers

# The most sites in a tile, the most values of theirs, and the sites that go hour by hour together.
TILE, _TILE_VALUES, _BATCH = 2**15, 2**22, 2**10
# The sites whose results tell one map's checkpoint from another's.
_WITNESSES = 8

# Given a tile's sites and their Dataset: which of them it can do without hours, and its result.
TileFunction = Callable[[Sites, xr.Dataset], tuple[np.ndarray, Any]]


class MapOptions(TypedDict, total=False):
    """What a model's methods take besides `readings` and `weather`, as `predict` explains."""

    layers: Mapping[str, Any] | None
    accumulated: str | Mapping[str, str] | None
    checkpoint: PathLike | None
    progress: bool
    # For calls on the same cells and weather to share their lattice, by its period.
    _lattices: dict[str | None, Any]


class Piece(NamedTuple):
    """Some sites' numbers, `FittedModel.inspect`'s flags for them, and their result."""

    numbers: np.ndarray
    applicable: np.ndarray
    unseen: dict[str, np.ndarray]
    result: Any


@singledispatch
def shortcut(predictor: Predictor, tiles: "Tiles", question: Question) -> TileFunction | None:
    """A way to answer the question without each site's hours, if this predictor has one."""
    return None


@dataclass(frozen=True, eq=False)
class Tiles:
    """Sites that are described, and given their weather, only as each tile's turn comes."""

    model: FittedModel
    data: xr.Dataset
    readings: xr.Dataset | None
    weather: xr.Dataset | None
    options: MapOptions

    def __len__(self) -> int:
        return self.data.sizes["target"]

    @cached_property
    def _layers(self) -> "RecordedLayers | None":
        return missing_layers(self.model.inputs, self.data, self.options.get("layers"))

    @cached_property
    def _side(self) -> xr.Dataset:
        """What the sites have that does not change with time."""
        return self.data.drop_dims("time", errors="ignore").compute(scheduler="sync")

    @cached_property
    def located(self) -> np.ndarray:
        """Each site's position in km, or 0 where it has none."""
        return np.nan_to_num(locate(self._side, *self.model.inputs.coordinates(self._side)))

    def described(self, numbers: np.ndarray) -> tuple[np.ndarray, xr.Dataset]:
        """Those of some sites that the layers cover, and their side information."""
        data = self._side.isel(target=numbers)
        if self._layers is None:
            return numbers, data
        data, covered = self._layers.added_to(data, progress=False)
        return numbers[covered], data

    @cached_property
    def _stations(self) -> list[xr.Dataset | None]:
        """The weather and the readings, read once for all the cells that need their hours."""
        inputs = self.model.inputs
        weather = [*inputs.sources, *describing_weather(inputs)]
        return [_kept(self.weather, weather), _kept(self.readings, [inputs.y])]

    def at(self, numbers: np.ndarray, described: xr.Dataset) -> SiteData:
        """The model at some sites, with all their hours."""
        data = self.data.isel(target=numbers)
        data = data.assign({k: one.variable for k, one in described.items() if k not in data})
        weather, readings = self._stations
        if weather is not None:
            accumulated = self.options.get("accumulated")
            data = with_weather(data, weather, self.model.inputs, accumulated)
        if not any(variable.chunks for variable in data.variables.values()):
            # One lazy variable is enough to hand the hours to the workers.
            data = data.assign(lazy=xr.Variable("target", numbers).chunk())
        return self.model.at(data, readings, quiet=True)

    @cached_property
    def sample(self) -> SiteData:
        """The model at a few of the sites, which shows any fault in the data before the work."""
        count, numbers = _WITNESSES, np.arange(0)
        while not len(numbers):
            spread = np.unique(np.linspace(0, len(self) - 1, min(count, len(self))).astype(int))
            numbers, described = self.described(spread)
            if len(spread) == len(self) and not len(numbers):
                check_covered(0, len(self))
            count *= 16
        first = slice(_WITNESSES)
        return self.at(numbers[first], described.isel(target=first))

    def site_data(self) -> "TiledSiteData":
        return TiledSiteData(**vars(self.sample), tiles=self)

    def pieces(
        self,
        quick: TileFunction | None,
        hourly: Callable[[SiteData], Any],
        width: int = 1,
        name: str | None = None,
    ) -> Iterator[Piece]:
        """The results for all the sites that the layers cover, piece by piece, with any warnings.

        `quick` runs on the workers. The sites that it leaves go to `hourly`, in this process, which
        hands their hours to the workers. A result has about `width` values for each site. With a
        `name` for the work, the checkpoint keeps the results, which must then be arrays.
        """
        folder = self.options.get("checkpoint") if name else None
        kept = None if folder is None else Checkpoint(folder, {"kind of work": ["maps"]})
        # A site's description is copied more often than its result.
        values = max(width, 2 * self.model.side.shape[1])
        most = min(TILE if quick else _BATCH, max(_TILE_VALUES // values, 1))
        tiles = dict(enumerate(_split(self.located, np.arange(len(self)), most)))
        covered, applicable = np.zeros(len(self), bool), np.ones(len(self), bool)
        unseen: dict[str, np.ndarray] = {}
        shown = self.options.get("progress", True) and (len(tiles) > 1 or self._are_cells)
        with progress_bar("Mapping", len(self), shown) as advance:
            for number, pieces in self._by_tile(tiles, quick, hourly, kept, f"{name}-{most}"):
                for piece in pieces:
                    covered[piece.numbers], applicable[piece.numbers] = True, piece.applicable
                    for key, values in piece.unseen.items():
                        unseen.setdefault(key, np.full(len(self), "", object))[piece.numbers] = (
                            values
                        )
                    yield piece
                advance(len(tiles[number]))
        check_covered(int(covered.sum()), len(self))
        self.model.warn_of(self.data.get_index("target"), applicable, unseen)

    @property
    def _are_cells(self) -> bool:
        from zsr_dask.io.cells import Cells

        return Cells.named(self._side) is not None

    def _by_tile(
        self,
        tiles: dict[int, np.ndarray],
        quick: TileFunction | None,
        hourly: Callable[[SiteData], Any],
        kept: Checkpoint | None,
        name: str,
    ) -> Iterator[tuple[int, list[Piece]]]:
        waiting = []
        for number in tiles:
            if kept and (stored := kept.get(f"{name}-{number}")) is not None:
                yield number, [Piece(*piece) for piece in stored]
            else:
                waiting.append(number)
        # The model knows borrowed weather by its attributes, which are all that a tile needs of it.
        sources = set(self.model.inputs.sources) & set(self.sample.data) - set(self._side.variables)
        side = self._side.assign({key: ((), 0, self.sample.data[key].attrs) for key in sources})
        with open_executor(None) as executor:
            # One task holds the model and the layers, so that they are not repeated in every other.
            job = executor.submit(_hold, _Job(self.model, self._layers, quick))
            # A worker keeps a result for as long as its task is held, so tasks go out in rounds.
            together, group = 8 * executor.capacity.threads, uuid4().hex
            for start in range(0, len(waiting), together):
                numbers = waiting[start : start + together]
                tasks = [
                    executor.submit(_tile, job, tiles[n], side.isel(target=tiles[n]), group=group)
                    for n in numbers
                ]
                for position, (pieces, left, described) in executor.completed(tasks):
                    pieces = pieces + list(self._by_hours(left, described, hourly, sources))
                    if kept:
                        kept.put(f"{name}-{numbers[position]}", list(map(list, pieces)))
                    yield numbers[position], pieces

    def _by_hours(
        self,
        numbers: np.ndarray,
        described: xr.Dataset,
        hourly: Callable[[SiteData], Any],
        sources: set[str],
    ) -> Iterator[Piece]:
        for start in range(0, len(numbers), _BATCH):
            batch = slice(start, start + _BATCH)
            at = self.at(numbers[batch], described.isel(target=batch).drop_vars(sources))
            yield Piece(numbers[batch], *self.model.inspect(at.data)[1:], hourly(at))

    def _name(self, question: Question, quick: TileFunction | None) -> str:
        """A digest of the work. The model and the weather show in the sample's predictions."""
        sample, times = self.sample, self.sample.data.sizes["time"]
        predictions = computed(sample.function_for(sample.means(None)), times, sample).astype("f4")
        asked = pickle.dumps(question.reader), question.periods.begin, question.counted
        columns = [np.asarray(variable) for variable in self._side.variables.values()]
        return digest(predictions, *asked, getattr(quick, "digest", ""), *columns)

    def answer(self, question: Question) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the sites that have an answer, and rows of that with `applicable` last."""
        width, function = question.width, self.sample.function_for(question)
        if (needed := 8 * (width + 1) * len(self)) > MEMORY_LIMIT / 4:
            raise ValueError(
                f"{width:,} values at each of {len(self):,} sites need {format_bytes(needed)}, "
                "over a quarter of this machine's memory. Map fewer periods, or a smaller area."
            )
        hourly = partial(computed, function, width)
        if self.model.inputs.timeless:
            quick: TileFunction | None = partial(_all_at_once, function)
        else:
            quick = shortcut(self.model.unlimited, self, question)
        name = None if self.options.get("checkpoint") is None else self._name(question, quick)
        rows, covered = np.empty((len(self), width + 1)), np.zeros(len(self), bool)
        for piece in self.pieces(quick, hourly, width, name):
            rows[piece.numbers, :-1], rows[piece.numbers, -1] = piece.result, piece.applicable
            covered[piece.numbers] = True
        return np.flatnonzero(covered), rows if covered.all() else rows[covered]


@dataclass(frozen=True)
class TiledSiteData(SiteData):
    """The model at `Tiles.sample`, which answers for all of the tiles' sites."""

    tiles: Tiles

    def answer(self, question: Question) -> tuple[Any, dict[str, Any]]:
        numbers, rows = self.tiles.answer(question)
        coords = site_coordinates(self.tiles.data.isel(target=numbers), rows[:, -1] > 0)
        return rows[:, :-1].reshape(-1, *question.shape), coords


def _kept(stations: xr.Dataset | None, names: list[Any]) -> xr.Dataset | None:
    """The stations with these variables held in the workers' memory, if there is room."""
    if stations is None or "target" not in stations.dims:
        return stations
    lazy = {name: one.variable for name, one in stations.items() if name in names and one.chunks}
    with open_executor(None) as executor:
        # The weather and the readings have half each. The layers may need all the rest.
        room = LEAST_SPARE * executor.capacity.memory * executor.capacity.workers / 2
    if not lazy or (series := xr.Dataset(lazy)).nbytes > room:
        return stations
    chunks = {dim: size for dim, size in (("target", 32), ("time", -1)) if dim in series.dims}
    return stations.assign(series.chunk(chunks).persist(scheduler=current_client(None) or "sync"))


def computed(function: SiteFunction, width: int, at: SiteData) -> np.ndarray:
    """`SiteData.map`'s rows, computed on the current cluster or else in this process."""
    (rows,) = dask.compute(at.map(function, width), scheduler=current_client(None) or "sync")
    return rows


def _all_at_once(
    function: SiteFunction, sites: Sites, data: xr.Dataset
) -> tuple[np.ndarray, np.ndarray]:
    """The `TileFunction` of a model with no time."""
    rows = function(SiteColumns(sites, [], 0, np.zeros(1)))
    return np.ones(len(sites), bool), rows.reshape(len(sites), -1)


def _split(located: np.ndarray, numbers: np.ndarray, most: int) -> list[np.ndarray]:
    """Compact tiles of at most so many sites, so that each needs little of a layer."""
    if (count := -(-len(numbers) // most)) == 1:
        return [np.sort(numbers)]
    points = located[numbers]
    order = np.argsort(points[:, np.ptp(points, axis=0).argmax()], kind="stable")
    halves = np.split(numbers[order], [len(numbers) * (count // 2) // count])
    return [tile for half in halves for tile in _split(located, half, most)]


@dataclass(frozen=True)
class _Job:
    model: FittedModel
    layers: "RecordedLayers | None"
    quick: TileFunction | None


def _hold(job: _Job) -> _Job:
    return job


def _tile(
    job: _Job, numbers: np.ndarray, data: xr.Dataset
) -> tuple[list[Piece], np.ndarray, xr.Dataset]:
    """What needs no hours, and then the numbers and the descriptions of the sites that do."""
    if job.layers:
        data, covered = job.layers.added_to(data, progress=False)
        numbers = numbers[covered]
    if job.quick is None or not len(numbers):
        return [], numbers, data
    sites, applicable, unseen = job.model.inspect(data)
    done, result = job.quick(sites, data)
    unseen = {name: values[done] for name, values in unseen.items()}
    pieces = [Piece(numbers[done], applicable[done], unseen, result)] if done.any() else []
    return pieces, numbers[~done], data.isel(target=~done)

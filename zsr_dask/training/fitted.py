"""A predictor with all that it needs to predict from a raw Dataset: lazily, if that is lazy."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._archive import archived
from zsr_dask._checks import listing, warn
from zsr_dask.cluster.executor import LocalExecutor, one_blas_thread, open_executor
from zsr_dask.data.features import Calendar, hours_of
from zsr_dask.data.loading import refuse_infinities
from zsr_dask.data.periods import PERIODS, Periods, check_period, resolution
from zsr_dask.data.plausible import Limits
from zsr_dask.data.problem import Inputs, as_grid, over_grid, with_targets, without_time
from zsr_dask.data.sites import DIMS, SideEncoder, SideTable, Sites, usual_coordinates
from zsr_dask.data.units import check_units
from zsr_dask.solvers.blocks import BLOCK_ROWS
from zsr_dask.training.applicability import applicability, remote
from zsr_dask.training.predictor import Calibrated, Calibration, Distribution, Predictor, Rows
from zsr_dask.training.response import Limited

# Predictions in one chunk of a lazy result.
_CHUNK_ROWS = 2**18
# A series this long is worth predicting by itself, exactly as its intervals will be.
_LONG = 128
_PARTS = ["prediction", "lower", "upper"]
_NO_COUNT = "A model with one value for each site has no periods to count. Use exceedance."


@dataclass(frozen=True)
class SiteColumns:
    """Some sites, and their `count` features and then their extra columns, over (site, time)."""

    sites: Sites
    columns: list[np.ndarray]
    count: int
    clock: np.ndarray

    @property
    def steps(self) -> int:
        return len(self.clock)

    def rows(self, sites: slice, times: slice = slice(None), counted: Any = True) -> Rows:
        """The complete rows of some sites at some times, or of those marked in `counted`."""
        shape, chosen = (len(self.sites), self.steps), self.sites[sites]
        steps = np.arange(self.steps)[times]
        values = np.empty((len(self.columns), len(chosen), len(steps)))
        for row, column in zip(values, self.columns, strict=True):
            row[...] = np.broadcast_to(column, shape)[sites, times]
        complete = ~np.isnan(values.sum(axis=0)) & counted
        flat, (targets, at) = values.reshape(len(values), complete.size), complete.nonzero()
        flat = flat if complete.all() else flat.compress(complete.ravel(), axis=1)
        extra = flat[self.count :] if len(flat) > self.count else None
        return Rows(flat[: self.count].T, chosen, targets, extra, steps[at], self.clock[steps[at]])


# Gives a row of values for each site.
SiteFunction = Callable[[SiteColumns], np.ndarray]


class Question(NamedTuple):
    """What `reader` makes of a site's distribution in some periods, which has this `shape`.

    Only the times marked in `counted` are used. The answer has a row for each period, unless it
    counts the periods above the thresholds in `counted_above`.
    """

    reader: Callable[[Distribution], np.ndarray]
    periods: Periods
    shape: tuple[int, ...]
    counted: Any = True
    counted_above: np.ndarray | None = None

    @property
    def width(self) -> int:
        return int(np.prod(self.shape))


class Inspection(NamedTuple):
    """Some sites as a predictor sees them, and whether each is in the area of applicability.

    `unseen` has, by name, the categories that training never saw, and "" at the other sites.
    """

    sites: Sites
    applicable: np.ndarray
    unseen: dict[str, np.ndarray]


@archived("Trained")
@dataclass(frozen=True)
class FittedModel:
    """A predictor with its encoders, and a record of its training.

    `targets`, `side` and `places` describe the training targets. `choice` has the parameters that
    an older release's AutoDSIL chose.
    """

    fit: Predictor
    inputs: Inputs
    encoder: SideEncoder
    targets: tuple[str, ...]
    side: np.ndarray
    rows: int
    dropped_rows: int
    calibration: Calibration | None = None
    choice: dict[str, Any] | None = None
    places: np.ndarray | None = None

    @property
    def predictor(self) -> Predictor:
        """The fit, with its calibration if it has one."""
        return self.fit if self.calibration is None else Calibrated(self.fit, self.calibration)

    @property
    def limits(self) -> Limits | None:
        """The range of training's features, unless the method is raw."""
        return self.fit.limits if isinstance(self.fit, Limited) else None

    @property
    def floor(self) -> float | None:
        """The least prediction, if there is one."""
        return self.fit.floor if isinstance(self.fit, Limited) else None

    @property
    def unlimited(self) -> Predictor:
        """The fit inside those limits. It is the station effect, if the model has one."""
        return self.fit.fit if isinstance(self.fit, Limited) else self.fit

    def side_table(self, data: xr.Dataset) -> SideTable:
        """The side information that the model reads, at a Dataset's targets."""
        # Only learned side information has work for a cluster.
        with (
            open_executor(None)
            if self.inputs.learned_side
            else nullcontext(LocalExecutor()) as executor
        ):
            table = self.inputs.side_table(data, executor)
        self._check_units(data, [name for name in self.inputs.side if name in table])
        return table

    def applicability(self, data: xr.Dataset) -> pd.DataFrame:
        """Whether each of a Dataset's targets is as near to training as those are to each other."""
        data = with_targets(data)
        return self._applicability(self.side_table(data), data)

    def _applicability(self, table: SideTable, data: xr.Dataset) -> pd.DataFrame:
        sites = self._sites(table, data)
        if (found := self.fit.applicability(sites)) is None:
            found = applicability(self.side, sites.side, self.places)
            found["nearest"] = np.array(self.targets, object)[found["nearest"]]
        found = found.set_index(data.get_index("target"))
        for unseen in self.encoder.unseen(table).values():
            found.loc[unseen, "dissimilarity"] = np.inf
        inside = found["dissimilarity"] <= found["threshold"] * (1 + 1e-9)
        if "beyond" in found:
            inside &= found["beyond"] == ""
        if network := self.inputs.network:
            found["remote"] = remote(network.places, sites.positions, network.geographic)
            inside &= ~found["remote"]
        return found.assign(applicable=inside)

    def describe(self, data: xr.Dataset) -> Sites:
        """A Dataset's targets as the predictor sees them."""
        data = with_targets(data)
        table, labels = self.side_table(data), data.get_index("target")
        self.warn_of(labels, np.ones(len(labels), bool), self._unseen(table))
        return self._sites(table, data)

    def _sites(self, table: SideTable, data: xr.Dataset) -> Sites:
        return self.inputs.sites(data, self.encoder.encode(table, np.arange(data.sizes["target"])))

    def inspect(self, data: xr.Dataset) -> Inspection:
        """All that the side information says of a Dataset's targets, with no warning."""
        table = self.side_table(data)
        applicable = self._applicability(table, data)["applicable"].to_numpy()
        return Inspection(self._sites(table, data), applicable, self._unseen(table))

    def _unseen(self, table: SideTable) -> dict[str, np.ndarray]:
        marks = self.encoder.unseen(table).items()
        return {name: np.where(unseen, table[name], "") for name, unseen in marks if unseen.any()}

    def warn_of(
        self, labels: pd.Index, applicable: np.ndarray, unseen: dict[str, np.ndarray]
    ) -> None:
        """Warn of what `inspect` found."""
        far = ~applicable
        for name, values in unseen.items():
            far &= ~(strange := values != "")
            warn(
                f"Training never saw {name} {listing(np.unique(values[strange]))} (at "
                f"{listing(labels[strange])}). It counts as the average of "
                f"{listing(self.encoder.categories[name] or ())}."
            )
        if far.any():
            warn(
                f"Outside the area of applicability: {listing(labels[far])}. No training station "
                "is like them, so the estimated error does not hold there. See "
                "model.applicability(sites)."
            )

    def _check_units(self, data: xr.Dataset, names: Sequence[str]) -> None:
        for name in names:
            found = data.variables[name].attrs.get("units")
            check_units(name, self.inputs.units.get(name), found and str(found), "the model")

    def check_resolution(self, data: xr.Dataset, advice: str = "") -> None:
        """Refuse days for a model of hours, hours for a model of days, and so on."""
        trained = self.inputs.resolution
        given = resolution(
            data.get_index("time"), data.attrs.get("timezone") or self.inputs.local_zone
        )
        if trained and given and given != trained:
            wanted = {"days": "daily"}.get(trained, f"{trained[:-1]}ly")
            raise ValueError(
                f"The model was trained on {trained}, and the data is of {given}. Give {wanted} "
                f"weather{advice}, or train a model on {given}."
            )

    def at(
        self,
        data: xr.Dataset,
        readings: xr.Dataset | None = None,
        held_out: bool = False,
        quiet: bool = False,
    ) -> "SiteData":
        """A Dataset checked against training's, and ready to be predicted on.

        `held_out` is for a fold's own test data. That is always lazy, and draws no warning.
        `quiet` leaves it to the caller to warn of sites that are unlike training's.
        """
        if readings is not None and self.inputs.network is None:
            raise ValueError("The model was not trained with NetworkReadings: leave readings out.")
        data = as_grid(without_time(data) if self.inputs.timeless else data)
        if not held_out:
            self.check_resolution(data)
        data = self.inputs.attach(data, readings)
        given = data.attrs.get("timezone")
        # A model that was trained without a zone knows only the clock of the stamps themselves.
        clock = self.inputs.timezone and (given or self.inputs.timezone)
        inputs = replace(self.inputs, y=None, timezone=clock)
        inputs.check(data)
        if not held_out and clock not in (None, "UTC", given) and Calendar() in inputs.features:
            warn(
                f"The data has no time zone, so its times count as UTC at sites in {clock}. If "
                "they are local times, ingest them with timezone=. If not, set attrs['timezone']."
            )
        self._check_units(data, inputs.sources)
        sites, applicable, unseen = self.inspect(data)
        if not held_out and not quiet:
            self.warn_of(data.get_index("target"), applicable, unseen)
        return SiteData(self, data, inputs, sites, applicable, given or inputs.local_zone, held_out)


@dataclass(frozen=True)
class SiteData:
    """A fitted model at some sites. `inputs` has the clock that counts for this data."""

    model: FittedModel
    data: xr.Dataset
    inputs: Inputs
    sites: Sites
    applicable: np.ndarray
    timezone: str | None
    held_out: bool

    @property
    def _limits(self) -> Limits | None:
        return None if self.held_out or self.inputs.timeless else self.model.limits

    def predict(self, period: str | None = None) -> xr.DataArray:
        """Predictions over (target, time) or their periods' means. A missing feature gives NaN."""
        values, sites = self.answer(question := self.means(period))
        return self.as_output(self.labelled(values, question.periods, sites))

    def means(self, period: str | None) -> Question:
        """The question of each period's mean."""
        periods = self.periods(period)
        return Question(_mean, periods, (len(periods),))

    def periods(self, period: str | None) -> Periods:
        """The periods that the data's times fall in."""
        check_period(period, None)
        period = None if self.inputs.timeless else period
        return Periods(period, self.data.get_index("time"), self.timezone)

    def intervals(
        self, level: float, period: str | None = None, thresholds: np.ndarray | None = None
    ) -> xr.Dataset:
        """Each period's `prediction`, `lower` and `upper`, and `probability` of any thresholds."""
        periods, limits = self.periods(period), np.ravel([] if thresholds is None else thresholds)
        reader = partial(_interval_and_chances, level, limits)
        values, sites = self.answer(Question(reader, periods, (len(periods), 3 + len(limits))))
        whole = self.as_output(self.labelled(values[..., :3], periods, sites, part=_PARTS))
        parts = {name: whole.sel(part=name, drop=True) for name in _PARTS}
        attrs = {key: value for key, value in whole.attrs.items() if key != "units"}
        result = xr.Dataset(parts, attrs={"level": level, **attrs, "output": whole.name})
        if thresholds is None:
            return result
        chances = self.labelled(values[..., 3:], periods, sites, threshold=limits)
        result = result.assign(probability=chances.variable).assign_coords(threshold=limits)
        return result if thresholds.ndim else result.squeeze("threshold")

    def quantile(self, q: np.ndarray, period: str) -> xr.DataArray:
        """Each period's quantiles. One number for `q` adds no dimension."""
        return self.as_output(self._each("quantile", "q", q, period))

    def exceedance(self, thresholds: np.ndarray, period: str, counted: Any = True) -> xr.DataArray:
        """Each period's chances of passing the thresholds, from the times marked in `counted`."""
        chances = self._each("exceedance", "threshold", thresholds, period, counted)
        return chances.rename("exceedance").assign_attrs(output=self.model.inputs.y)

    def _each(
        self, method: str, dim: str, labels: np.ndarray, period: str, counted: Any = True
    ) -> xr.DataArray:
        periods = self.periods(period)
        reader = methodcaller(method, labels.ravel())
        values, sites = self.answer(Question(reader, periods, (len(periods), labels.size), counted))
        found = self.labelled(values, periods, sites, **{dim: labels.ravel()})
        return found if labels.ndim else found.squeeze(dim)

    def counts(
        self, thresholds: np.ndarray, period: str, level: float | None, counted: Any = True
    ) -> xr.Dataset:
        """Each site's expected count of exceedances as `prediction`, and any level's bounds."""
        if self.inputs.timeless:
            raise ValueError(_NO_COUNT)
        periods, flat, names = self.periods(period), thresholds.ravel(), _PARTS[: 3 if level else 1]
        reader, shape = partial(_counts, flat, level), (len(flat), len(names) + 1)
        values, sites = self.answer(Question(reader, periods, shape, counted, flat))
        coords = sites | {"threshold": flat, "n": ("target", values[:, 0, -1].astype(int))}
        parts = {name: (("target", "threshold"), values[..., n]) for n, name in enumerate(names)}
        attrs = {"level": level, "period": period, "output": self.model.inputs.y}
        attrs |= {"timezone": self.timezone}
        found = xr.Dataset(parts, coords, {key: value for key, value in attrs.items() if value})
        return found if thresholds.ndim else found.squeeze("threshold")

    def read(
        self,
        reader: Callable[[Distribution], np.ndarray],
        periods: Periods,
        shape: tuple[int, int],
        counted: np.ndarray | bool = True,
    ) -> Any:
        """The answers to this `Question`, stacked by site."""
        return self.answer(Question(reader, periods, shape, counted))[0]

    def answer(self, question: Question) -> tuple[Any, dict[str, Any]]:
        """Each site's answer, and the sites' coordinates."""
        rows = self.map(self.function_for(question), question.width)
        return rows.reshape(-1, *question.shape), site_coordinates(self.data, self.applicable)

    def function_for(self, question: Question) -> SiteFunction:
        """What answers a question hour by hour. One that the model cannot answer is refused."""
        predictor, periods = self.model.predictor, question.periods
        period = None if periods.are_times else periods.period
        if not self.held_out:
            predictor.check_periods(periods)
        # The peak of the predictions is less than the peak to expect, which needs the distribution.
        if question.reader is _mean and period != "max8h":
            return partial(_means, self.model.fit, periods)
        if not predictor.has_distribution(None) and not predictor.has_distribution(period):
            raise ValueError(
                "The model has no distribution yet. Use zsr.calibrate(model, problem), or `zsr fit "
                "--intervals`, which measure its errors at held-out stations, or use AutoDSIL."
            )
        if not predictor.has_distribution(period):
            raise ValueError(
                f"This model has no distribution of the {PERIODS[str(period)]}, since the errors "
                "of a site's hours go together. Use AutoDSIL, or zsr.StationEffect(model)."
            )
        return partial(_read, predictor, question, self.inputs.timeless)

    def map(self, function: SiteFunction, width: int, inputs: Inputs | None = None) -> Any:
        """The function's rows, which have `width` values. `inputs` may narrow its columns."""
        data, limits = self.data, self._limits if inputs is None else None
        inputs = inputs or self.inputs
        apply = _Apply(function, inputs, data["time"].values, self.sites, limits)
        columns = [over_grid(data.variables[name]) for name in inputs.sources]
        numbers = np.arange(len(self.sites))[:, None]
        if not self.held_out and not any(variable.chunks for variable in data.variables.values()):
            return apply(numbers, *(column.values for column in columns))
        # Whole series, because a derived feature may look back in time.
        size = max(1, _CHUNK_ROWS // max(data.sizes["time"], width))
        chunks = da.from_array(numbers, (size, 1))
        return da.map_blocks(
            _apply,
            # One task holds the function, so that the model is not repeated in every other.
            da.from_array(np.array([[apply]], object), 1, name=False),
            chunks,
            *(column.chunk({"target": size, "time": -1}).data for column in columns),
            chunks=(chunks.chunks[0], (width,)),
            meta=np.empty((0, 0)),
            dtype=float,
        )

    def labelled(
        self,
        values: Any,
        periods: Periods | None = None,
        sites: dict[str, Any] | None = None,
        **last: Any,
    ) -> xr.DataArray:
        """Values over (target, time) and any further dimension, with sites' flags and places."""
        data, periods = self.data, periods or self.periods(None)
        time = data["time"].variable if periods.are_times else periods.begin
        coords = (sites or site_coordinates(data, self.applicable)) | {"time": time, **last}
        if not periods.are_times and periods.period != "hour":
            coords["date"] = ("time", periods.dates)
        if self._limits and periods.are_times:
            coords["in_range"] = (DIMS, self._in_range(self._limits))
        attrs = {"timezone": self.timezone, "period": periods.period}
        attrs = {key: value for key, value in attrs.items() if value}
        array = xr.DataArray(values, coords, (*DIMS, *last), attrs=attrs)
        return (
            array.isel(time=0, drop=True) if self.inputs.timeless and not self.held_out else array
        )

    def as_output(self, array: xr.DataArray) -> xr.DataArray:
        """The array with the output's name and units."""
        name, units = str(self.model.inputs.y), self.inputs.units
        return array.rename(name).assign_attrs({"units": units[name]} if name in units else {})

    def _in_range(self, limits: Limits) -> Any:
        measured = replace(
            self.inputs, features=tuple(f for f in self.inputs.features if f.is_measured)
        )
        columns = [self.inputs.feature_names.index(name) for name in measured.feature_names]
        steps = self.data.sizes["time"]
        return self.map(partial(_within, limits, columns), steps, measured) > 0


def site_coordinates(data: xr.Dataset, applicable: np.ndarray) -> dict[str, Any]:
    """The coordinates over `target` that every result has."""
    coords = {"target": data["target"].variable, "applicable": ("target", applicable)}
    names, geographic = usual_coordinates(data)
    places = zip(("lon", "lat"), names if geographic else (), strict=False)
    return coords | {name: ("target", data[given].values) for name, given in places}


@dataclass(frozen=True)
class _Apply:
    """Derives some sites' columns from their raw variables, checks them, and calls a function."""

    function: SiteFunction
    inputs: Inputs
    time: np.ndarray
    sites: Sites
    limits: Limits | None

    def __call__(self, numbers: np.ndarray, *raw: np.ndarray) -> np.ndarray:
        sites, columns = self.sites[numbers[:, 0]], dict(zip(self.inputs.sources, raw, strict=True))
        refuse_infinities(columns, sites.labels.tolist(), self.time)
        derived = self.inputs.derive(columns, self.time)
        if self.limits is not None:
            measured = self.inputs.marks(lambda feature: feature.is_measured)
            for column in np.flatnonzero(measured).tolist():
                self.limits.check(column, self.inputs.feature_names[column], derived[column])
        with one_blas_thread():
            count = len(self.inputs.feature_names)
            return self.function(SiteColumns(sites, derived, count, hours_of(pd.Index(self.time))))


def _apply(holder: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
    return holder.item()(*arrays)


def _means(predictor: Predictor, periods: Periods, given: SiteColumns) -> np.ndarray:
    means = np.full((len(given.sites), given.steps), np.nan)
    together = 1 if given.steps >= _LONG else BLOCK_ROWS // given.steps
    for start in range(0, len(means), together):
        for begin in range(0, given.steps, BLOCK_ROWS):
            rows = given.rows(slice(start, start + together), slice(begin, begin + BLOCK_ROWS))
            if len(rows):
                means[start + rows.targets, rows.times] = predictor.mean(rows)
    return periods.means(means)


def _read(
    predictor: Predictor, question: Question, timeless: bool, given: SiteColumns
) -> np.ndarray:
    reader, periods, _, counted, _ = question
    if timeless:
        # All the sites at once, as if each were a time at one site.
        rows, each_site = given.rows(slice(None)), np.arange(len(given.sites))
        periods = Periods(None, pd.Index(each_site), None)
        return reader(predictor.distribution(replace(rows, times=each_site), periods))
    each = (given.rows(slice(site, site + 1), counted=counted) for site in range(len(given.sites)))
    return np.array([reader(predictor.distribution(rows, periods)).ravel() for rows in each])


def _within(limits: Limits, columns: list[int], given: SiteColumns) -> np.ndarray:
    inside = np.ones((len(given.sites), given.steps), bool)
    for column, values in zip(columns, given.columns, strict=False):
        inside &= limits.within(column, values)
    return inside


def _mean(distribution: Distribution) -> np.ndarray:
    return distribution.mean


def with_interval(level: float, distribution: Distribution) -> np.ndarray:
    """Each period's mean, lower bound and upper bound."""
    return _around(distribution.mean, distribution.quantile((1 + np.array([-level, level])) / 2))


def _interval_and_chances(
    level: float, thresholds: np.ndarray, distribution: Distribution
) -> np.ndarray:
    values = with_interval(level, distribution)
    return np.hstack([values, distribution.exceedance(thresholds)]) if len(thresholds) else values


def _counts(thresholds: np.ndarray, level: float | None, distribution: Distribution) -> np.ndarray:
    """For each threshold the expected count, any bounds, and how many periods have a value."""
    counts = np.nansum(distribution.exceedance(thresholds), axis=0)
    if level:
        ends = distribution.count_quantile(thresholds, (1 + np.array([-level, level])) / 2)
        counts = _around(counts, ends)
    n = np.count_nonzero(~np.isnan(distribution.mean))
    return np.column_stack([counts if n else counts * np.nan, np.full(len(counts), n)])


def _around(mean: np.ndarray, ends: np.ndarray) -> np.ndarray:
    # The mean of a skewed distribution can lie outside its narrower intervals.
    return np.column_stack([mean, np.minimum(ends[:, 0], mean), np.maximum(ends[:, 1], mean)])


def expected_count(chances: xr.DataArray) -> xr.DataArray:
    """The sum over time of `exceedance`: NaN at a site that has no complete period."""
    if "time" not in chances.dims:
        raise ValueError(_NO_COUNT)
    one = chances.isel(threshold=0) if "threshold" in chances.dims else chances
    total = chances.sum("time", min_count=1, keep_attrs=True)
    return total.rename("expected_exceedances").assign_coords(n=one.count("time").variable)

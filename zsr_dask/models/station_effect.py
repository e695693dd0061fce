"""The model that gives any other a station effect, and the calls that this makes possible."""

import os
from typing import Any, Self, TypeAlias, TypeVar

import pandas as pd
import xarray as xr
from sklearn.base import clone

from zsr_dask._checks import check_level, check_share, listing
from zsr_dask.data.features import Feature
from zsr_dask.data.problem import Problem, SampleWeights, SiteInput, as_dataset, as_grid
from zsr_dask.data.rows import TrainingSet
from zsr_dask.models.wrapper import as_estimator
from zsr_dask.solvers.blocks import Program
from zsr_dask.stations import gaps, lattice, siting, updating  # noqa: F401 (lattice registers)
from zsr_dask.stations.effect import effect_of
from zsr_dask.stations.fitting import site_levels, with_effect
from zsr_dask.stations.shared import CrossFitted, cross_fit, on_neutral
from zsr_dask.stations.summary import Summary, summary, trend
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitted import FittedModel
from zsr_dask.training.fitting import FitTask
from zsr_dask.training.outputs import intervals_together
from zsr_dask.training.predictor import Outcome, Predictor
from zsr_dask.training.supplying import check_weather, readings_in, with_layers, with_weather

Model = TypeVar("Model", bound=Estimator)
MeansInput: TypeAlias = pd.DataFrame | str | os.PathLike[str]


class StationEffect(Estimator):
    """Any model as the response that all stations share, with an effect for each site.

    The model learns from the features alone, with each station's own level taken out. The station
    effect then learns how sites differ, from their side information. That gives the model intervals
    and chances for any period, `update`, `fill` and siting. The errors behind those come from three
    more fits, each of which leaves some weeks out.

    Parameters
    ----------
    model : a model of this package, or a scikit-learn regressor. A grid takes its parameters' names
    floor : float or None
        The least prediction. None is 0 for an output that is never negative, and -inf is no floor.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> from sklearn.linear_model import Ridge
    >>> data = zsr.synthetic_network(n_targets=6, days=14)
    >>> model = StationEffect(Ridge()).fit(zsr.Problem(data, "NO2", ["wind_speed"], ["traffic"]))
    >>> list(model.predict_interval(data, period="day"))
    ['prediction', 'lower', 'upper']
    """

    _has_own_kernel = True

    def __init__(self, model: Any, *, floor: float | None = None) -> None:
        self.model = model
        self.floor = floor

    def update(
        self: Model,
        data: SiteInput | None = None,
        means: MeansInput | None = None,
        *,
        readings: xr.Dataset | None = None,
        weather: xr.Dataset | None = None,
        uncertainty: float = 0.0,
        dayfirst: bool | None = None,
        encoding: str = "utf-8",
    ) -> Model:
        """Learn from measurements at new sites, without reading the training rows again.

        Parameters
        ----------
        data : the sites' side information and weather, with their readings unless `means` is given.
            Side information that the table of means has need not be here.
        means : a DataFrame or a file of means over periods, as diffusion tubes give
            It has a row for each site and period, or a column for each month or year. Tubes at a
            station reveal the bias of all in their table.
        readings : the stations' readings. A model with `NetworkReadings` needs them. For any model,
            tubes at a station are compared with them, and they stand in where there is no weather.
        weather : stations or a grid, from which the sites take the weather that they lack. The
            stations' store serves as `readings` too.
        uncertainty : the relative standard error of each instrument that states none, such as 0.2
            for low-cost sensors. All of an instrument's readings share that error.
        dayfirst, encoding : how to read a file of means, as for `ingest`

        Returns
        -------
        A new model, which has learned about every site, by its position and its description. It
        knows a measured site by its name together with its side information. Training stations'
        readings, and what a site has already learned from, teach it nothing more.

        Examples
        --------
        >>> import zsr_dask as zsr
        >>> data = zsr.synthetic_network(n_targets=7, days=28)
        >>> stations, site = data.isel(target=slice(6)), data.isel(target=[6])
        >>> model = zsr.DSIL(loss="squared").fit(zsr.Problem(stations, "NO2", ["wind_speed"]))
        >>> tubes = pd.DataFrame(
        ...     {"target": site.target, "start": "2021-01-01", "end": "2021-01-29", "NO2": 90}
        ... )
        >>> bool(model.update(site, means=tubes).predict(site).mean() > model.predict(site).mean())
        True
        """
        taught = _teach(self, data, means, readings, weather, uncertainty, dayfirst, encoding)
        states = [
            taught[y].learn() if (y := str(one._state.inputs.y)) in taught else one._state
            for one in self._each_output
        ]
        if not hasattr(self, "outputs_"):
            return clone(self)._adopt(*states)
        each = zip(self._each_output, states, strict=True)
        return clone(self)._adopt_all([clone(one)._adopt(state) for one, state in each])

    def cross_validate_means(
        self: Estimator,
        sites: SiteInput | None,
        means: MeansInput,
        level: float = 0.9,
        *,
        readings: xr.Dataset | None = None,
        weather: xr.Dataset | None = None,
        uncertainty: float = 0.0,
        dayfirst: bool | None = None,
        encoding: str = "utf-8",
    ) -> pd.DataFrame:
        """Say what a table of tubes is worth, by holding out its sites in ten groups in turn.

        Parameters
        ----------
        sites, means, readings, weather, uncertainty, dayfirst, encoding : as for `update`, of which
            this model must not be the result
        level : the share of the tubes that the intervals should hold

        Returns
        -------
        A row for each site that is no station, and a last row, "overall". Several outputs are
        indexed by output too.

        - `observed`: the site's mean over its periods, corrected for any bias
        - `prediction`, `lower`, `upper`: that mean as the stations and the other tubes give it
        - `without`: as the stations alone give it
        - `inside`: 1 if the interval holds the observed mean, and overall the share that do
        - `RMSE`, `RMSE without`: the errors of both predictions

        Examples
        --------
        >>> import zsr_dask as zsr
        >>> data = zsr.synthetic_network(n_targets=9, days=7)
        >>> problem = zsr.Problem(data.isel(target=slice(6)), "NO2", ["wind_speed"], ["traffic"])
        >>> tubes = data.NO2[6:].mean("time").to_dataframe().reset_index()
        >>> tubes = tubes.assign(start="2021-01-01", end="2021-01-08")
        >>> zsr.DSIL(loss="squared").fit(problem).cross_validate_means(data, tubes).index[-1]
        'overall'
        """
        check_level(level)
        taught = _teach(self, sites, means, readings, weather, uncertainty, dayfirst, encoding)
        states = {str(one._state.inputs.y): one._state for one in self._each_output}
        tables = {y: updating.held_out_means(states[y], taught[y], level) for y in taught}
        return (
            pd.concat(tables, names=["output"])
            if hasattr(self, "outputs_")
            else tables.popitem()[1]
        )

    def summary(self: Estimator) -> Summary:
        """Say what the model has learned about places. With several outputs, ask each of them.

        Returns
        -------
        A `Summary`, which prints as text: how the differences between sites divide among the
        descriptors, position and the unexplained, which descriptors matter and in which direction,
        and the bias of any tubes.

        Examples
        --------
        >>> import zsr_dask as zsr
        >>> problem = zsr.Problem(zsr.synthetic_network(9, 7), "NO2", ["wind_speed"], ["traffic"])
        >>> zsr.DSIL(loss="squared").fit(problem).summary().descriptors.direction["traffic"]
        'higher'
        """
        return summary(self._state)

    def trend(self: Estimator, level: float = 0.9) -> xr.Dataset:
        """The network's level in each month of training, with the weather and the seasons removed.

        Parameters
        ----------
        level : the chance that an interval holds the month's level

        Returns
        -------
        A Dataset of `prediction`, `lower` and `upper` over `time`: the stations' mean reading, had
        each month had the record's average weather. Several outputs give `NO2`, `NO2_lower` and so
        on.

        Examples
        --------
        >>> import zsr_dask as zsr
        >>> problem = zsr.Problem(zsr.synthetic_network(4, 59), "NO2", ["wind_speed"])
        >>> dict(zsr.DSIL(loss="squared").fit(problem).trend().sizes)
        {'time': 2}
        """
        check_level(level)
        if hasattr(self, "outputs_"):
            return intervals_together(self._by_output("trend", level))
        return trend(self._state, level)

    def fill(
        self: Estimator,
        stations: xr.Dataset | Problem,
        level: float = 0.9,
        *,
        readings: xr.Dataset | None = None,
        weather: xr.Dataset | None = None,
    ) -> xr.Dataset:
        """Fill the gaps in stations' records, from their history, neighbours and nearest hours.

        Parameters
        ----------
        stations : the stations' readings, with the variables that training had
        level : the share of the missing values that the intervals should hold
        readings : the rest of the network, if `stations` is only a part of it
        weather : other stations or a grid, for any variable that `stations` lacks

        Returns
        -------
        A Dataset of `prediction`, `lower`, `upper` and `filled` over (target, time), lazy if
        `stations` is. Where `filled` is false, all three are the reading as it was. Several outputs
        give `NO2`, `NO2_lower`, `NO2_upper`, `NO2_filled` and so on.

        Examples
        --------
        >>> import zsr_dask as zsr
        >>> data = zsr.synthetic_network(n_targets=5, days=14)
        >>> model = zsr.DSIL(loss="squared").fit(zsr.Problem(data, "NO2", ["wind_speed"]))
        >>> bool((model.fill(data).filled == data.NO2.isnull()).all())
        True
        """
        check_level(level)
        if hasattr(self, "outputs_"):
            each = self._by_output("fill", stations, level, readings=readings, weather=weather)
            masks = {f"{y}_filled": own["filled"].variable for y, own in each.items()}
            return intervals_together(each).assign(masks)
        if self._state.inputs.timeless:
            raise ValueError(
                "A model with one value for each site has no gaps to fill. Use predict."
            )
        data = as_grid(_supplied(as_dataset(stations), self._state, weather))
        if readings is None:
            readings = readings_in(weather, [self._state.inputs.y])
        return gaps.filled(
            self._state, data, level, None if readings is None else as_grid(readings)
        )

    def rank_sites(
        self: Estimator,
        candidates: SiteInput,
        n: int = 3,
        *,
        weights: str | None = None,
        readings: xr.Dataset | None = None,
    ) -> pd.DataFrame:
        """Pick the next monitors, each to reduce the uncertainty of long-term means the most.

        Parameters
        ----------
        candidates : the sites' side information and positions; no weather is needed. No pick is at
            a station that is running, or beside another pick.
        n : how many to pick
        weights : a variable of the candidates, such as "people", for how much each one counts
        readings : for a model with `NetworkReadings`, the output at the stations. One that has no
            value there counts as closed. By default all of them are running.

        Returns
        -------
        A row for each pick, the best first. Several outputs are indexed by output too.

        - `reduction`: the share of the candidates' present variance that it removes, once the
          picks before it are there
        - `uncertainty`: the standard deviation that it removes from its own site's long-term mean,
          in the output's units
        - `remaining`: the root mean square of the candidates' standard deviations, afterwards
        - `applicable`: whether it lies in today's area of applicability

        Examples
        --------
        >>> import zsr_dask as zsr
        >>> data = zsr.synthetic_network(n_targets=12, days=14)
        >>> problem = zsr.Problem(data.isel(target=slice(6)), "NO2", ["wind_speed"], ["traffic"])
        >>> len(zsr.DSIL(loss="squared").fit(problem).rank_sites(data[["traffic"]], n=2))
        2
        """
        if hasattr(self, "outputs_"):
            each = self._by_output("rank_sites", candidates, n, weights=weights, readings=readings)
            return pd.concat(each, names=["output"])
        sites = with_layers(as_dataset(candidates), self._state.inputs)
        return siting.rank_sites(self._state, sites, n, readings, weights)

    def redundancy(self: Estimator, *, readings: xr.Dataset | None = None) -> pd.DataFrame:
        """Say what is lost by closing each station, if all the others stay.

        Parameters
        ----------
        readings : as for `rank_sites`. A closed station has no row, and stands in for none.

        Returns
        -------
        A row for each station, the least missed first. Several outputs are indexed by output too.

        - `loss`: the root mean square error, in the output's units, that comes from estimating its
          readings as those of a site that has no monitor
        - `bias`: how far the estimate of its long-term mean would be too high
        - `stand_in`: the station that would count most in that estimate

        Examples
        --------
        >>> import zsr_dask as zsr
        >>> problem = zsr.Problem(zsr.synthetic_network(6, 14), "NO2", ["wind_speed"], ["traffic"])
        >>> list(zsr.DSIL(loss="squared").fit(problem).redundancy())
        ['loss', 'bias', 'stand_in']
        """
        if hasattr(self, "outputs_"):
            return pd.concat(self._by_output("redundancy", readings=readings), names=["output"])
        return siting.redundancy(self._state, readings)

    @property
    def _shared(self) -> Estimator:
        """The model of the response that all stations share."""
        return as_estimator(self.model)._without_station_effect()

    def _check_params(self) -> None:
        super()._check_params()
        self._shared._check_params()

    def _without_station_effect(self) -> Estimator:
        return self._shared

    def _fit_rows(self, X: Any, y: Any, sample_weight: Any) -> Self:
        raise TypeError(
            f"{type(self).__name__} needs stations, which plain rows lack. Give it a Problem."
        )

    def _needs(self, problem: Problem) -> list[Feature]:
        return self._shared._needs(problem)

    @property
    def _sample_weights(self) -> SampleWeights | None:
        return self._shared._sample_weights

    def _complexity(self) -> tuple[float, ...]:
        return self._shared._complexity()

    def _identity(self) -> str:
        return f"StationEffect({self._shared._identity()}, floor={self.floor})"

    def _task(self, train: TrainingSet, memory_limit: int) -> FitTask:
        task = self._shared._task_with_options(train, memory_limit)
        return FitTask(train, (self,), memory_limit, task.solver, task.why, id(self))

    def _train_clean(self, task: FitTask, start: Predictor | None) -> Program[list[Outcome]]:
        return on_neutral(task.train, self._fit_both(task))

    def _fit_both(self, task: FitTask) -> Program[list[Outcome]]:
        train, floor = task.train, self._floor(task.train)
        if train.inputs.timeless:
            return [site_levels(train, floor)]
        shared = yield from self._cross_fit(task)
        return [(yield from with_effect(train, shared.fit, shared.held_out, shared.rooted, floor))]

    def _cross_fit(self, task: FitTask) -> Program[CrossFitted]:
        return cross_fit(self._shared, task.train, task.memory_limit)


def _supplied(
    sites: xr.Dataset, model: FittedModel, weather: xr.Dataset | None, history: bool = False
) -> xr.Dataset:
    """The sites with the descriptors and the weather that they lack."""
    check_weather(weather, model.inputs)
    sites = with_layers(sites, model.inputs)
    return sites if weather is None else with_weather(sites, weather, model.inputs, history=history)


def _teach(
    model: Estimator,
    data: SiteInput | None,
    means: MeansInput | None,
    readings: xr.Dataset | None,
    weather: xr.Dataset | None,
    uncertainty: float,
    dayfirst: bool | None,
    encoding: str,
) -> dict[str, updating.Taught]:
    """The new measurements of each output that has any."""
    check_share("uncertainty", uncertainty)
    states = {str(one._state.inputs.y): one._state for one in model._each_output}
    sites, table = None if data is None else as_dataset(data), None
    if means is not None:
        sites, table = _read_means(states, sites, means, dayfirst, encoding)
    if sites is None:
        raise ValueError("Give the sites' side information: as data, or in the table of means.")
    outputs = [y for y in states if y in (sites if table is None else table)] or list(states)
    for y in outputs:
        sites = _supplied(sites, states[y], weather, history=True)
    readings = readings_in(weather, outputs) if readings is None else readings
    taught = {y: updating.teach(states[y], sites, table, readings, uncertainty) for y in outputs}
    if not any(taught.values()):
        raise ValueError(
            f"There is no new reading of {listing(outputs)} to learn from: the model knows "
            "these sites' readings at these times already, or they have none. To correct a "
            "campaign, update the original model. To add to the stations' records, refit."
        )
    return {y: measurements for y, measurements in taught.items() if measurements}


def _read_means(
    states: dict[str, FittedModel],
    sites: xr.Dataset | None,
    means: MeansInput,
    dayfirst: bool | None,
    encoding: str,
) -> tuple[xr.Dataset | None, pd.DataFrame]:
    """The sites, with any side information that only the table has, and the table's means."""
    # Imported here, since the readers of files are no use to a worker that only fits.
    from zsr_dask.io.ingest.means import read_means

    if not isinstance(means, pd.DataFrame | str | os.PathLike):
        raise TypeError(f"means is a DataFrame or a path, not a {type(means).__name__}.")
    inputs = next(iter(states.values())).inputs
    coordinates = inputs.network.coordinates if inputs.network else ("lon", "lat")
    needed = [name for name in {*inputs.side, *coordinates} if sites is None or name not in sites]
    read = read_means(
        means,
        {y: state.inputs.units.get(y, "") for y, state in states.items()},
        timezone=(sites is not None and sites.attrs.get("timezone")) or inputs.local_zone or "UTC",
        amounts=[y for y, state in states.items() if effect_of(state).ratio],
        describe=sorted(needed),
        dayfirst=dayfirst,
        encoding=encoding,
    )
    if read.sites is None or sites is None:
        return read.sites if sites is None else sites, read.table
    if "target" in sites.dims:
        sites = sites.assign_coords(target=sites.get_index("target").astype(str))
    return sites.merge(read.sites, join="inner"), read.table

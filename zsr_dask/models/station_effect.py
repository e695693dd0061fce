"""The model that gives any other a station effect, and the calls that this makes possible."""

from typing import Any, Self, TypeVar, Unpack

import pandas as pd
import xarray as xr
from sklearn.base import clone

from zsr_dask._checks import check_count, check_level
from zsr_dask.data.features import Feature
from zsr_dask.data.law import LimitChoice, pollutants_in
from zsr_dask.data.learned import SampleWeights
from zsr_dask.data.periods import Thresholds
from zsr_dask.data.problem import Problem, SiteInput, as_dataset, as_grid
from zsr_dask.data.rows import TrainingSet
from zsr_dask.models.wrapper import as_estimator
from zsr_dask.solvers.blocks import Program
from zsr_dask.stations import gaps, lattice, siting, updating  # noqa: F401 (lattice registers)
from zsr_dask.stations.breaches import compliance
from zsr_dask.stations.drawing import draw
from zsr_dask.stations.exposure import exposure, representativeness, thresholds_by_output
from zsr_dask.stations.fitting import site_levels, with_effect
from zsr_dask.stations.shared import CrossFitted, cross_fit, on_neutral
from zsr_dask.stations.summary import Summary, summary, trend
from zsr_dask.stations.teaching import MeansInput, new_measurements, supplied
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitting import FitTask
from zsr_dask.training.outputs import intervals_together, together
from zsr_dask.training.predictor import Outcome, Predictor
from zsr_dask.training.supplying import readings_in, with_layers
from zsr_dask.training.tiles import MapOptions

Model = TypeVar("Model", bound=Estimator)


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
        taught = new_measurements(
            self, data, means, readings, weather, uncertainty, dayfirst, encoding
        )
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
        taught = new_measurements(
            self, sites, means, readings, weather, uncertainty, dayfirst, encoding
        )
        tables = {y: updating.held_out_means(taught[y], level) for y in taught}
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
        data = as_grid(supplied(as_dataset(stations), self._state, weather))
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

    def draw(
        self: Estimator,
        sites: SiteInput,
        n: int,
        period: str = "year",
        seed: int = 0,
        *,
        readings: xr.Dataset | None = None,
        weather: xr.Dataset | None = None,
        **options: Unpack[MapOptions],
    ) -> xr.DataArray | xr.Dataset:
        """Draw `n` maps that could each be the true one, with errors that neighbours share.

        Parameters
        ----------
        sites, period, readings, weather, **options : as for `predict_interval`
        n, seed : the number of draws, and which ones. The same sites and seed give the same draws.

        Returns
        -------
        A DataArray over (draw, target, time), without `time` if the model has none. At each site
        the draws have the quantiles of `predict_interval`. Several outputs give a Dataset, and are
        drawn independently of each other.

        Examples
        --------
        >>> import zsr_dask as zsr
        >>> data = zsr.synthetic_network(n_targets=6, days=31)
        >>> model = zsr.DSIL(loss="squared").fit(zsr.Problem(data, "NO2", ["wind_speed"]))
        >>> model.draw(data, 20, period="month").dims
        ('draw', 'target', 'time')
        """
        check_count("seed", seed, 0)
        models, each = self._each_output, {}
        for number, one in enumerate(models):
            tiles = one._tiles(sites, readings, weather, **options)
            each[str(one._state.inputs.y)] = draw(tiles, n, period, seed * len(models) + number)
        return together(each) if hasattr(self, "outputs_") else each.popitem()[1]

    def exposure(
        self: Estimator,
        sites: SiteInput,
        weights: str | pd.Series | None = None,
        zones: str | None = None,
        threshold: Thresholds = None,
        level: float = 0.9,
        *,
        seed: int = 0,
        readings: xr.Dataset | None = None,
        weather: xr.Dataset | None = None,
        **options: Unpack[MapOptions],
    ) -> pd.DataFrame:
        """Each zone's annual mean, and its people above a limit, with intervals from joint draws.

        Parameters
        ----------
        sites, level, readings, weather, **options : as for `predict_interval`
        weights : a variable of the sites, such as "people". By default a cell counts by its area in
            km², and each site that is no cell counts 1. Or a Series by site and zone, as
            `count_in_cells` gives with `zones`, in which a cell's people may live in several.
        zones : a variable of the sites that names their zones. A site in none counts overall.
        threshold : an annual limit in the output's units, or a list. Several outputs take them by
            name, as in {"NO2": 20}, and only those that are named get rows.

        Returns
        -------
        A row for each zone, and a last row, "overall". Several outputs, several whole years of
        weather and a list of thresholds add `output`, `year` and `threshold` to the index.

        - `prediction`, `lower`, `upper`: the weighted mean
        - `above`, `above_lower`, `above_upper`: the weight above the threshold, if there is one
        - `unjudged`: the weight outside the area of applicability, which is in every figure, and
          that of any sites with no value, which is in no other
        """
        check_level(level)
        models = {str(one._state.inputs.y): one for one in self._each_output}
        tables = {}
        for y, above in thresholds_by_output(list(models), threshold).items():
            tiles = models[y]._tiles(sites, readings, weather, **options)
            tables[y] = exposure(tiles, weights, zones, above, level, seed)
        return pd.concat(tables, names=["output"]) if hasattr(self, "outputs_") else tables[y]

    def compliance(
        self: Estimator,
        sites: SiteInput,
        limits: LimitChoice = "EU",
        *,
        pollutant: str | None = None,
        units: str | None = None,
        readings: xr.Dataset | None = None,
        weather: xr.Dataset | None = None,
        **options: Unpack[MapOptions],
    ) -> pd.DataFrame:
        """The chance that each site breaches each limit, in each calendar year.

        Parameters
        ----------
        sites, readings, weather, **options : as for `predict`
        limits, pollutant, units : as for `zsr.compliance`. The last two default to the output's.

        Returns
        -------
        The rows and columns of `zsr.compliance`, with expected counts and means, and with the
        `chance` of a breach and whether the site is `applicable`. The verdict is "exceeded" where
        that chance is above a half. Several outputs add a first column, `output`, and leave out any
        that the law does not name. One value for each site counts as an annual mean, of no `year`.
        """
        if not hasattr(self, "outputs_"):
            tiles = self._tiles(sites, readings, weather, **options)
            return compliance(tiles, limits, pollutant, units)
        if pollutant or units or not isinstance(limits, str):
            raise ValueError(
                "A pollutant, units and limits of your own are for one output. Take its model "
                f"first, as in model.outputs_[{next(iter(self.outputs_))!r}]."
            )
        tables = {}
        for y in pollutants_in(self.outputs_, limits) or self.outputs_:
            tiles = self.outputs_[y]._tiles(sites, readings, weather, **options)
            tables[y] = compliance(tiles, limits, None, None)
        table = pd.concat(tables, names=["output"]).reset_index(0).reset_index(drop=True)
        table.attrs["units"] = {y: rows.attrs["units"] for y, rows in tables.items()}
        return table

    def representativeness(
        self: Estimator,
        cells: SiteInput,
        weights: str | None = None,
        *,
        tolerance: float = 0.15,
        least: float | None = None,
        readings: xr.Dataset | None = None,
        weather: xr.Dataset | None = None,
        **options: Unpack[MapOptions],
    ) -> xr.Dataset:
        """The cells whose annual mean is near each station's, in the last whole year of weather.

        With several outputs, ask each of them.

        Parameters
        ----------
        cells, readings, weather, **options : as for `predict`. A station's mean is what it measured
            if `readings` or `weather` holds that, and else the model's.
        weights : the variable that counts each cell's people; by default "people", if there is one
        tolerance, least : a cell's mean may differ from a station's by this share, or by this much
            in the output's units if that is more: by default the EU's draft, as 2 µg/m³ for NO2

        Returns
        -------
        A Dataset. Areas are in km², and those of stations may overlap.

        - over `station`: its `mean`, the `lower` and `upper` ends of its band, `area` and `people`
        - over `target`: each cell's `prediction`, and whether it is `unrepresented` by any station
        - over both: whether the station `represents` the cell
        - `unrepresented_area`, `unrepresented_people`: the totals of the cells that none represents
        """
        tiles = self._tiles(cells, readings, weather, **options)
        return representativeness(tiles, weights, tolerance, least)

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

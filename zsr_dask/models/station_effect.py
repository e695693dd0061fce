"""The model that gives any other a station effect, and the calls that this makes possible."""

import os
from typing import Any, Self, TypeVar

import pandas as pd
import xarray as xr
from sklearn.base import clone

from zsr_dask._checks import check_level, listing
from zsr_dask.data.features import Feature
from zsr_dask.data.problem import Problem, SampleWeights, as_grid
from zsr_dask.data.rows import TrainingSet
from zsr_dask.models.wrapper import as_estimator
from zsr_dask.solvers.blocks import Program
from zsr_dask.stations import campaigns, gaps, siting
from zsr_dask.stations.effect import Basis, Departures, on_neutral
from zsr_dask.stations.shared import CrossFitted, cross_fit
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitting import FitTask
from zsr_dask.training.outputs import intervals_together
from zsr_dask.training.predictor import Outcome, Predictor
from zsr_dask.training.response import Limited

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
        data: xr.Dataset | Problem,
        means: pd.DataFrame | str | os.PathLike[str] | None = None,
        *,
        readings: xr.Dataset | None = None,
        dayfirst: bool | None = None,
        encoding: str = "utf-8",
    ) -> Model:
        """Learn from readings taken at new sites, without reading the training rows again.

        Parameters
        ----------
        data : the sites' side information and weather, with their readings unless `means` is given
        means : a DataFrame or a file of means over periods, as diffusion tubes give
            Its columns are `target`, `start`, `end` and the output. A period runs from its start
            up to its end, which are in UTC unless they carry a zone. A column `uncertainty` may
            give each mean's standard error, in its units or in per cent.
        readings : as for `predict`
        dayfirst, encoding : how to read a file of means, as for `ingest`

        Returns
        -------
        A new model, with better predictions and narrower intervals at those sites. It knows a site
        by its name together with its side information. Training stations in `data`, and times that
        a site has already learned from, teach it nothing more.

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
        data = as_grid(data.data if isinstance(data, Problem) else data)
        states = {str(one._state.inputs.y): one._state for one in self._each_output}
        table = None
        if means is not None:
            # Imported here, since the readers of files are no use to a worker that only fits.
            from zsr_dask.io.ingest.means import read_means

            if not isinstance(means, pd.DataFrame | str | os.PathLike):
                raise TypeError(f"means is a DataFrame or a path, not a {type(means).__name__}.")
            table = read_means(
                means,
                {y: state.inputs.units.get(y) or "" for y, state in states.items()},
                timezone=data.attrs.get("timezone")
                or self._each_output[0]._state.inputs.timezone
                or "UTC",
                amounts=[
                    y
                    for y, state in states.items()
                    if isinstance(state.fit, Limited) and state.fit.limits.floor == 0
                ],
                dayfirst=dayfirst,
                encoding=encoding,
            ).table
            if table["start"].isna().any():
                raise ValueError("The means need periods. Add columns 'start' and 'end'.")
        measured = [y for y in states if y in (data if table is None else table)] or list(states)
        taught = {
            y: own for y in measured if (own := campaigns.updated(states[y], data, table, readings))
        }
        if not taught:
            raise ValueError(
                f"There is no new reading of {listing(measured)} to learn from: the model knows "
                "these sites' readings at these times already, or they have none. To correct a "
                "campaign, update the original model. To add to the stations' records, refit."
            )
        states |= taught
        if not hasattr(self, "outputs_"):
            return clone(self)._adopt(*states.values())
        each = zip(self._each_output, states.values(), strict=True)
        return clone(self)._adopt_all([clone(one)._adopt(state) for one, state in each])

    def fill(
        self: Estimator,
        stations: xr.Dataset | Problem,
        level: float = 0.9,
        *,
        readings: xr.Dataset | None = None,
    ) -> xr.Dataset:
        """Fill the gaps in stations' records, from their history, neighbours and nearest hours.

        Parameters
        ----------
        stations : the stations' readings, with the variables that training had
        level : the share of the missing values that the intervals should hold
        readings : the rest of the network, if `stations` is only a part of it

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
            each = self._by_output("fill", stations, level, readings=readings)
            masks = {f"{y}_filled": own["filled"].variable for y, own in each.items()}
            return intervals_together(each).assign(masks)
        data = as_grid(stations.data if isinstance(stations, Problem) else stations)
        return gaps.filled(
            self._state, data, level, None if readings is None else as_grid(readings)
        )

    def rank_sites(
        self: Estimator,
        candidates: xr.Dataset | Problem,
        n: int = 3,
        *,
        readings: xr.Dataset | None = None,
    ) -> pd.DataFrame:
        """Pick the next monitors, each to reduce the uncertainty over the candidates most.

        Parameters
        ----------
        candidates : the sites' side information and positions; no weather is needed. Stations that
            are running are passed over.
        n : how many to pick
        readings : for a model with `NetworkReadings`, the output at the stations. One that has no
            value there counts as closed. By default all of them are running.

        Returns
        -------
        A row for each pick, the best first. Several outputs are indexed by output too.

        - `reduction`: the share of the candidates' present variance that it removes, once the
          picks before it are there
        - `uncertainty`: the standard deviation that it removes at its own site, in the output's
          units
        - `remaining`: the root mean square of that over all candidates, afterwards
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
            each = self._by_output("rank_sites", candidates, n, readings=readings)
            return pd.concat(each, names=["output"])
        data = candidates.data if isinstance(candidates, Problem) else candidates
        return siting.rank_sites(self._state, data, n, readings)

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
        train = task.train
        response = yield from self._cross_fit(task)
        basis = Basis.of(train, response.rooted)
        departures = Departures(
            train, response.fit, response.held_out, basis, self._floor(train), centred=False
        )
        return [(yield from departures.program())]

    def _cross_fit(self, task: FitTask) -> Program[CrossFitted]:
        return cross_fit(self._shared, task.train, task.memory_limit)

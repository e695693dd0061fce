"""The model to start with: a station effect on a response that chooses its own parameters."""

from typing import Any

import pandas as pd

from zsr_dask.models.dsil import DSIL
from zsr_dask.models.shared_response import Chosen, SharedResponse
from zsr_dask.models.station_effect import StationEffect
from zsr_dask.solvers.blocks import Program
from zsr_dask.stations.shared import CrossFitted
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitting import FitTask
from zsr_dask.training.options import WITH_STATION_EFFECT
from zsr_dask.training.predictor import Predictor
from zsr_dask.training.search import describe


class AutoDSIL(StationEffect):
    """The model to start with: a curved response to the weather, and an effect for each station.

    All stations share one kernel ridge regression on the features, to which it adds running means
    of the weather where they help. Each station departs from that response in its own way, and a
    new site's departure is predicted from the stations that are like it. So the model has intervals
    and exceedance chances for any period, with no `calibrate`.

    Parameters
    ----------
    budget : int
        The most candidates for the shared response to try. Each differs from the best so far in one
        thing: running means, the square root, a linear kernel, or the kernel's width. They are
        scored on held-out weeks, and each takes the best of 22 values of C.
    n_components : int
        The most training rows that approximate the kernel. Large problems take 500.
    floor : float or None
        The least prediction. None is 0 for an output that is never negative, and -inf is no floor.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> data = zsr.synthetic_network(n_targets=9, days=28)
    >>> stations, site = data.isel(target=slice(8)), data.isel(target=[8]).drop_vars("NO2")
    >>> model = AutoDSIL().fit(zsr.Problem(stations, "NO2", ["wind_speed"], ["traffic"]))
    >>> dict(model.predict_interval(site).sizes)
    {'target': 1, 'time': 672}
    """

    _tunes_itself = True

    def __init__(
        self, budget: int = 6, n_components: int = 1000, *, floor: float | None = None
    ) -> None:
        self.budget = budget
        self.n_components = n_components
        self.floor = floor

    @property
    def _chosen(self) -> Chosen | None:
        """The shared response with the record of its choice. A model with no time has none."""
        response: Predictor | None = self._state.fit
        while response is not None and not isinstance(response, Chosen):
            response = response.inner
        return response

    @property
    def best_params_(self) -> dict[str, Any]:
        """The arguments of the `DSIL` that is most like it; with several outputs, by output."""
        if hasattr(self, "outputs_"):
            return {y: one.best_params_ for y, one in self.outputs_.items()}
        chosen = self._chosen
        return dict(chosen.params if chosen else self._state.choice or {})

    @property
    def tuning_(self) -> pd.DataFrame:
        """A row for each candidate, with its error in held-out weeks at the training stations."""
        if hasattr(self, "outputs_"):
            each = {y: one.tuning_ for y, one in self.outputs_.items()}
            return pd.concat(each, names=["output"]).reset_index("output").reset_index(drop=True)
        if self._state.inputs.timeless:
            return pd.DataFrame({"mse": [float("nan")], "relative_mse": float("nan"), "error": ""})
        if not (chosen := self._chosen):
            raise AttributeError("This model was saved without its tuning_. See best_params_.")
        return pd.DataFrame(chosen.tuning).assign(error="")

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        chose = (
            f", which chose {describe(self.best_params_)}"
            if hasattr(self, "_trained") and self.best_params_
            else ""
        )
        return super().__repr__(N_CHAR_MAX) + chose

    def _as_trained(self) -> Estimator:
        # A model of format 1 is a DSIL with the parameters that it chose.
        return DSIL(**self._state.choice) if self._state.choice else super()._as_trained()

    @property
    def _shared(self) -> SharedResponse:
        return SharedResponse(self.budget, n_components=self.n_components)

    def _identity(self) -> str:
        return Estimator._identity(self) + WITH_STATION_EFFECT

    def _cross_fit(self, task: FitTask) -> Program[CrossFitted]:
        return self._shared.solve(task.train)

"""The whole distribution of the output at a site that has no monitor."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import xarray as xr
from dask.utils import format_bytes
from numpy.typing import ArrayLike

from zsr_dask._checks import check_choice, check_count, check_number
from zsr_dask.cluster.passes import FAN_IN
from zsr_dask.data.averaging_times import PERIODS, Clock
from zsr_dask.data.features import Feature
from zsr_dask.data.periods import local_time
from zsr_dask.data.problem import Problem
from zsr_dask.embeddings.conditional import check_numbers
from zsr_dask.embeddings.conditional_basis import ATOMS
from zsr_dask.embeddings.validity import exceedances, quantiles
from zsr_dask.kernels.functions import KERNELS
from zsr_dask.models.conditional_fit import ConditionalFit, Read, Reader
from zsr_dask.models.conditional_passes import train_embeddings
from zsr_dask.models.conditional_tuning import Settings
from zsr_dask.models.estimator import Estimator, together
from zsr_dask.models.fits import Fit, Outcome
from zsr_dask.models.learner import Route
from zsr_dask.models.sites import Sites
from zsr_dask.models.subset import Subset
from zsr_dask.solvers.blocks import Program


class ConditionalDSIL(Estimator):
    """The chance of exceeding a limit, and quantiles, at a site that has no monitor.

    It is a conditional embedding with DSIL's kernel (1 + k_x(x, x′))(1 + k_s(s, s′)). One fit
    serves any threshold and three periods: "hour", "day" for the daily mean, and "max8h" for the
    daily maximum 8-hour mean. `predict` gives the hourly mean. A parameter left at None is chosen
    for each period, by the Brier score at held-out targets and times.

    Parameters
    ----------
    regularization : float or None
        The λ of (K + λI)⁻¹.
    n_components : int
        The landmarks.
    kernel_x, kernel_s : {"rbf", "laplacian", "matern", "poly", "linear", "delta"}
        None for `kernel_s` chooses between "linear" and "rbf".
    bandwidth_x, relevance, side_scale : float or None
        As in `DSIL`.
    """

    def __init__(
        self,
        regularization: float | None = None,
        n_components: int = 512,
        *,
        kernel_x: str = "rbf",
        kernel_s: str | None = None,
        bandwidth_x: float | None = None,
        relevance: float | None = None,
        side_scale: float | None = None,
    ) -> None:
        self.regularization = regularization
        self.n_components = n_components
        self.kernel_x = kernel_x
        self.kernel_s = kernel_s
        self.bandwidth_x = bandwidth_x
        self.relevance = relevance
        self.side_scale = side_scale

    def exceedance(
        self,
        X: xr.Dataset | Problem,
        threshold: ArrayLike,
        period: str = "hour",
        *,
        readings: xr.Dataset | None = None,
    ) -> Any:
        """The probability that the period's value is above the threshold, over (target, time).

        A list of thresholds adds a dimension. `X` and `readings` are as for `predict`, and lazy
        data gives a lazy answer. A day's `time` is its beginning in UTC, and its `date` is local.
        It is NaN unless 75% of its hours have every feature.
        """
        if hasattr(self, "outputs_"):
            raise ValueError(
                "Each output has its own limits. Take one output's model first, as in "
                f"model.outputs_[{next(iter(self.outputs_))!r}]."
            )
        thresholds = check_numbers(threshold, "threshold", -np.inf, np.inf)
        return self._exceedance(self._sites(X, period, readings), thresholds, period)

    def expected_exceedances(
        self,
        X: xr.Dataset | Problem,
        threshold: ArrayLike,
        period: str = "hour",
        *,
        readings: xr.Dataset | None = None,
    ) -> xr.DataArray:
        """For each site, the sum of `exceedance`. Its coordinate `n` counts the hours or days."""
        return expected_count(self.exceedance(X, threshold, period, readings=readings))

    def quantile(
        self,
        X: xr.Dataset | Problem,
        q: ArrayLike,
        period: str = "hour",
        *,
        readings: xr.Dataset | None = None,
    ) -> Any:
        """The q-quantile of the period's value, laid out as `exceedance` is."""
        if hasattr(self, "outputs_"):
            each = cast(dict[str, Self], self.outputs_).items()
            return together({y: one.quantile(X, q, period, readings=readings) for y, one in each})
        wanted, sites = check_numbers(q, "q", 0, 1), self._sites(X, period, readings)
        found = self._read(sites, period, partial(quantiles, q=wanted.ravel()), "q", wanted)
        y = str(self._state.inputs.y)
        units = {"units": sites.inputs.units[y]} if y in sites.inputs.units else {}
        return found.rename(y).assign_attrs(units)

    @property
    def best_params_(self) -> pd.DataFrame:
        """The parameters that were used, with a row for each period that the model has."""
        choices = {period: one.choice for period, one in self._fit.embeddings.items()}
        return pd.DataFrame.from_dict(choices, orient="index").rename_axis("period")

    @property
    def _fit(self) -> ConditionalFit:
        return cast(ConditionalFit, self._state.fit)

    def _sites(self, X: xr.Dataset | Problem, period: str, readings: xr.Dataset | None) -> Sites:
        check_choice("period", period, PERIODS)
        self._fit.check(period)
        if not isinstance(X, xr.Dataset | Problem):
            raise TypeError(f"Expected a Dataset or a Problem, not a {type(X).__name__}.")
        return self._state.sites(X.data if isinstance(X, Problem) else X, readings=readings)

    def _exceedance(
        self, sites: Sites, thresholds: np.ndarray, period: str, counted: np.ndarray | bool = True
    ) -> xr.DataArray:
        read = partial(exceedances, thresholds=thresholds.ravel())
        return self._read(sites, period, read, "threshold", thresholds, counted)

    def _read(
        self,
        sites: Sites,
        period: str,
        read: Read,
        name: str,
        labels: np.ndarray,
        counted: np.ndarray | bool = True,
    ) -> xr.DataArray:
        fit, time, zone = self._fit, sites.data.get_index("time"), sites.inputs.local_zone
        days, dates = None, {}
        if period != "hour":
            days = fit.layout.clock.days(period, time, zone)
            time = pd.Index(days.begin)
            dates = {"date": ("time", local_time(time, zone).normalize())}
        reader = Reader(
            fit.layout, fit.embeddings[period], period, days, read, labels.size, counted
        )
        values = sites.map(reader, len(time) * labels.size).reshape(-1, len(time), labels.size)
        found = sites.labelled(
            values, time.to_numpy(), "exceedance", None, **{name: labels.ravel()}
        )
        found = found.assign_coords(dates).assign_attrs(period=period)
        return found if labels.ndim else found.squeeze(name)

    def _fit_rows(self, X: Any, y: Any, sample_weight: Any) -> Self:
        raise TypeError(
            "ConditionalDSIL takes a Problem. For plain rows, use "
            "zsr_dask.embeddings.ConditionalEmbedding(n_side=...)."
        )

    def _check_params(self) -> None:
        check_choice("kernel_x", self.kernel_x, KERNELS)
        if self.kernel_s is not None:
            check_choice("kernel_s", self.kernel_s, KERNELS)
        check_count("n_components", self.n_components, least=1)
        for name in "bandwidth_x", "regularization", "relevance", "side_scale":
            if (value := getattr(self, name)) is not None:
                check_number(name, value, zero=name in ("relevance", "side_scale"))

    def _needs(self, problem: Problem) -> list[Feature]:
        return [Clock.of(problem.time)]

    def _expects_passes(self) -> bool:
        return True

    def _complexity(self) -> tuple[float, ...]:
        return self.kernel_x != "linear", self.n_components, -(self.regularization or 0)

    def _route(self, train: Subset, room: int) -> Route:
        width = min(self.n_components, train.rows) + 1
        # One task tunes on nine cells, and another adds up a few batches' sums of three periods.
        if (need := 8 * width * max(16 * width, 3 * (FAN_IN + 2) * (width + ATOMS))) > room:
            raise ValueError(
                f"{self.n_components:,} landmarks need {format_bytes(need)}, and a worker has room "
                f"for {format_bytes(room)} (60% of its memory). Use a smaller n_components."
            )
        return Route("embedding", "its sums take time linear in the rows", None, False, True, room)

    def _solve(
        self, train: Subset, route: Route, path: Sequence[Self], start: Fit | None
    ) -> Program[list[Outcome]]:
        return [(yield from train_embeddings(Settings(**self.get_params()), train))]


def expected_count(chances: xr.DataArray) -> xr.DataArray:
    """The sum over time of `exceedance`: NaN at a site that has no complete period."""
    one = chances.isel(threshold=0) if "threshold" in chances.dims else chances
    total = chances.sum("time", min_count=1, keep_attrs=True)
    return total.rename("expected_exceedances").assign_coords(n=one.count("time").variable)

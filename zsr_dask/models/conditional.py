"""The whole distribution of the output at a site that has no monitor."""

from typing import Any, Self

import pandas as pd
from dask.utils import format_bytes

from zsr_dask._checks import check_choice, check_count, check_number
from zsr_dask.cluster.passes import FAN_IN
from zsr_dask.data.rows import TrainingSet
from zsr_dask.embeddings.distributions import ATOMS
from zsr_dask.kernels.functions import KERNELS
from zsr_dask.models.conditional_fit import ConditionalFit
from zsr_dask.models.conditional_passes import train_embeddings
from zsr_dask.models.conditional_tuning import Settings
from zsr_dask.solvers.blocks import Program
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitting import FitTask
from zsr_dask.training.predictor import Outcome, Predictor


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

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> data = zsr.synthetic_network(n_targets=4, days=21)
    >>> model = ConditionalDSIL(n_components=20).fit(zsr.Problem(data, "NO2", ["wind_speed"]))
    >>> model.exceedance(data, 40, period="day").dims
    ('target', 'time')
    """

    _has_own_kernel, kriged_offset = True, False

    def __init__(
        self,
        regularization: float | None = None,
        n_components: int = 512,
        *,
        kernel_x: str = "rbf",
        kernel_s: str | None = None,
        bandwidth_x: float | None = None,
        relevance: Any = None,
        side_scale: float | None = None,
    ) -> None:
        self.regularization = regularization
        self.n_components = n_components
        self.kernel_x = kernel_x
        self.kernel_s = kernel_s
        self.bandwidth_x = bandwidth_x
        self.relevance = relevance
        self.side_scale = side_scale

    @property
    def best_params_(self) -> pd.DataFrame:
        """The parameters that were used, with a row for each period that the model has."""
        choices = {period: one.choice for period, one in self._fit.embeddings.items()}
        return pd.DataFrame.from_dict(choices, orient="index").rename_axis("period")

    @property
    def _fit(self) -> ConditionalFit:
        return self._state.fit.find(ConditionalFit)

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

    def _complexity(self) -> tuple[float, ...]:
        return self.kernel_x != "linear", self.n_components, -(self.regularization or 0)

    def _task(self, train: TrainingSet, memory_limit: int) -> FitTask:
        width = min(self.n_components, train.rows) + 1
        # One task tunes on nine cells, and another adds up a few batches' sums of three periods.
        if (need := 8 * width * max(16 * width, 3 * (FAN_IN + 2) * (width + ATOMS))) > memory_limit:
            raise ValueError(
                f"{self.n_components:,} landmarks need {format_bytes(need)}, and a worker has room "
                f"for {format_bytes(memory_limit)} (60% of its memory). Use a smaller n_components."
            )
        why = "its sums take time linear in the rows"
        return FitTask(train, (self,), memory_limit, "embedding", why, id(self))

    def _solve(self, task: FitTask, start: Predictor | None) -> Program[list[Outcome]]:
        return [(yield from train_embeddings(Settings(**self.get_params()), task.train))]

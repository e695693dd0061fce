"""DSIL that chooses its own parameters."""

from zsr_dask.models.dsil import DSIL


class AutoDSIL(DSIL):
    """A non-linear DSIL with fixed parameters, until its own tuning is rebuilt on this engine."""

    C, loss, kernel_x, side_scale = 0.01, "squared", "matern", 0.1

    def __init__(self, budget: int = 6, n_components: int = 1000) -> None:
        self.budget = budget
        self.n_components = n_components

"""What a search found."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from zsr_dask.models.estimator import Estimator
from zsr_dask.selection.grid import describe
from zsr_dask.selection.setup import Setup


@dataclass(frozen=True, repr=False)
class SearchResult:
    """What `search` found.

    Attributes
    ----------
    best_model : the chosen grid point, refitted on everything
    best_params : dict
    on_edge : list of the parameters whose best value is at an end of the grid
    tuning : DataFrame with a row per grid point: its mean scores, or the `error` that it raised
    """

    best_model: Estimator
    best_params: dict[str, Any]
    on_edge: list[str]
    tuning: pd.DataFrame
    _setup: Setup

    def __repr__(self) -> str:
        return f"Best: {describe(self.best_params)}\n{self.tuning}"

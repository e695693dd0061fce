"""What a search found."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from distributed import Client

from zsr_dask.selection.presenting import NETWORK_NOTE, Result, notebook_html, terminal_text
from zsr_dask.selection.saving import Table, pack_models, plain, unpack_models
from zsr_dask.selection.setup import Setup
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.search import describe


@dataclass(frozen=True, repr=False)
class SearchResult(Result):
    """What `search` found.

    Attributes
    ----------
    best_model : the chosen grid point, refitted on everything
    best_params : dict
    on_edge : list of the parameters whose best value is at an end of the grid
    tuning : DataFrame with a row per grid point: its mean scores, or the `error` that it raised
    """

    _best_model: Estimator | None
    best_params: dict[str, Any]
    on_edge: list[str]
    tuning: pd.DataFrame
    _setup: Setup

    @property
    def best_model(self) -> Estimator:
        if self._best_model is None:
            raise ValueError(
                "This result was saved without its model, since files hold data, never code. "
                "Fit the regressor again with result.best_params."
            )
        return self._best_model

    def _content(self, client: Client | None) -> dict[str, Any]:
        return {
            "of": "search",
            "record": self._setup.record,
            "models": [] if self._best_model is None else pack_models([self._best_model]),
            "best_params": {name: plain(value) for name, value in self.best_params.items()},
            "on_edge": self.on_edge,
            "tuning": Table.of(self.tuning),
        }

    @classmethod
    def _restore(cls, content: dict[str, Any], setup: Setup) -> "SearchResult":
        model = next(iter(unpack_models(content["models"])), None)
        tuning = content["tuning"].frame()
        return cls(model, content["best_params"], list(content["on_edge"]), tuning, setup)

    def _headline(self) -> str:
        return f"Best: {describe(self.best_params)}"

    def __repr__(self) -> str:
        note = [NETWORK_NOTE] * self._setup.record.uses_network_readings
        return "\n".join([self._headline(), *note, terminal_text(self.tuning, 60)])

    def _repr_html_(self) -> str:
        network = self._setup.record.uses_network_readings
        return notebook_html(self._headline(), network, {"Tuning": self.tuning})

"""The results of several outputs that were searched or cross-validated together."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client
from sklearn.base import clone

from zsr_dask._checks import unknown_name
from zsr_dask.data.periods import Thresholds, limits_of
from zsr_dask.selection.agreement import MIN_COVERAGE
from zsr_dask.selection.presenting import LEVEL, NO_MATHEMATICS, Result
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitted import intervals_together, together


class ByOutput(Result, Mapping[str, Any]):
    """Each output's own result by its name, and those results' attributes side by side."""

    def __init__(self, results: Mapping[str, Any]) -> None:
        self._results = dict(results)

    def __getitem__(self, output: str) -> Any:
        if output not in self._results:
            raise KeyError(str(unknown_name("output", output, self._results)))
        return self._results[output]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def _each(self, attribute: str) -> dict[str, Any]:
        return {output: getattr(result, attribute) for output, result in self.items()}

    def _stacked(self, attribute: str) -> pd.DataFrame:
        return pd.concat(self._each(attribute), names=["output"]).reset_index("output")

    @property
    def relative_mse(self) -> float:
        """Of a cross-validation: the mean over the outputs."""
        return float(np.mean(list(self._each("relative_mse").values())))

    @property
    def folds(self) -> pd.DataFrame:
        """Of a cross-validation: a row for each output and outer fold."""
        return self._stacked("folds")

    @property
    def tuning(self) -> pd.DataFrame:
        """Every output's tuning table."""
        return self._stacked("tuning").reset_index(drop=True)

    @property
    def predictions(self) -> xr.Dataset:
        """Of a cross-validation: the lazy out-of-fold predictions, a variable for each output."""
        return together(self._each("predictions"))

    @property
    def best_params(self) -> dict[str, dict[str, Any]]:
        """Of a search: each output's chosen parameters."""
        return self._each("best_params")

    @property
    def best_model(self) -> Estimator:
        """Of a search: one model that predicts every output, each with its own parameters."""
        models = list(self._each("best_model").values())
        return clone(models[0])._adopt_all(models)

    def scores(
        self,
        period: str | None = None,
        *,
        min_coverage: float = MIN_COVERAGE,
        client: Client | None = None,
    ) -> pd.DataFrame:
        """Of a cross-validation: every output's scores, by (output, target)."""
        each = self._each("scores").items()
        tables = {y: scores(period, min_coverage=min_coverage, client=client) for y, scores in each}
        return pd.concat(tables, names=["output"])

    def intervals(self, level: float = LEVEL, *, client: Client | None = None) -> xr.Dataset:
        """Of a cross-validation: out-of-fold `NO2`, `NO2_lower`, `NO2_upper` and so on."""
        each = self._each("intervals").items()
        return intervals_together({y: intervals(level, client=client) for y, intervals in each})

    def exceedance_scores(
        self, threshold: Thresholds, period: str = "hour", *, client: Client | None = None
    ) -> pd.DataFrame:
        """Of a cross-validation: by (output, threshold, target). Give a dict of thresholds."""
        tables = {
            (y, limit.threshold): self[y].exceedance_scores(limit.threshold, period, client=client)
            for y, limits in limits_of(list(self), threshold, period).items()
            for limit in limits
        }
        return pd.concat(tables, names=["output", "threshold"])

    def importance(self, *, client: Client | None = None) -> pd.DataFrame:
        """Of a cross-validation: every output's permutation importance, by (output, input)."""
        tables = {output: result.importance(client=client) for output, result in self.items()}
        return pd.concat(tables, names=["output"])

    def _chapters(self) -> Sequence[Any]:
        return list(self.values())

    def _content(self, client: Client | None) -> dict[str, Any]:
        return {"of": "outputs", "results": {y: own._content(client) for y, own in self.items()}}

    def _repr_html_(self) -> str:
        return "".join(
            f'<h4 class="{NO_MATHEMATICS}">{escape(output)}</h4>{result._repr_html_()}'
            for output, result in self.items()
        )

    def __repr__(self) -> str:
        return "\n\n".join(f"{output}: {result!r}" for output, result in self.items())

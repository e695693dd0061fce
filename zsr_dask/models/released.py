"""Migrations of the embeddings and conditional models that formats 1 and 2 stored."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._archive import archived, migration
from zsr_dask._checks import listing, warn
from zsr_dask.cluster.executor import Executor
from zsr_dask.data.features import Feature
from zsr_dask.data.learned import SideMap
from zsr_dask.data.problem import Problem
from zsr_dask.embeddings.in_folds import (
    covers_other_seasons,
    principal_components,
    rows_by_season,
    weather_embeddings,
)
from zsr_dask.kernels.features import FeatureMap
from zsr_dask.models.conditional_fit import ConditionalFit


@archived("ClimateOfAnyTimes")
@dataclass(frozen=True)
class _ClimateOfAnyTimes(SideMap):
    """Format 1's `WeatherComponents`, which embeds whatever weather it is given.

    `seasons` has the number of rows that training had in each.
    """

    features: tuple[Feature, ...]
    space: FeatureMap
    center: np.ndarray
    axes: np.ndarray
    seasons: np.ndarray | None

    def describe(self, data: xr.Dataset, executor: Executor) -> dict[str, np.ndarray]:
        sites = Problem(data, None, self.features)
        if sites.time.dtype.kind == "M" and self.seasons is not None:
            other = covers_other_seasons(rows_by_season(sites, executor), self.seasons)
            if other.any():
                warn(
                    f"The weather at {listing(sites.targets[other])} is from another part of the "
                    "year than training's, and the MeanEmbedder of a model from an earlier release "
                    "takes the season for the site's climate. Fit the model again."
                )
        vectors = weather_embeddings(sites, self.space, executor)
        return principal_components(vectors - self.center, self.axes)


@migration("Climate", to_format=3)
def _without_seasons(fields: dict[str, Any]) -> dict[str, Any] | SideMap:
    seasons, times, usual = (fields.pop(name, None) for name in ("seasons", "times", "usual"))
    if times is None:
        return _ClimateOfAnyTimes(**fields, seasons=seasons)
    return fields | {"times": times, "usual": usual}


@migration("Trained", to_format=3)
def _with_resolution(fields: dict[str, Any]) -> dict[str, Any]:
    """A conditional model kept its time step, but not what a time stands for."""
    fit = fields["fit"]
    while fit is not None and not isinstance(fit, ConditionalFit):
        fit = fit.inner
    if fit is None or (step := fit.layout.clock.gap) is None:
        return fields
    longest = {"hours": "23h", "days": "27D", "months": "365D"}
    resolution = next((name for name in longest if step < pd.Timedelta(longest[name])), "years")
    return fields | {"inputs": replace(fields["inputs"], resolution=resolution)}

"""Migrations of the features and checkpoints that formats 1 and 2 stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zsr_dask._archive import archived, migration
from zsr_dask.cluster.checkpoint import Text
from zsr_dask.data.features import Feature
from zsr_dask.data.network import InverseDistance, Network
from zsr_dask.data.periods import step_of
from zsr_dask.data.problem import Problem
from zsr_dask.data.sites import distances
from zsr_dask.kernels.features import FeatureMap, Landmarks
from zsr_dask.solvers.kriging import inverse_distance, krige
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.options import WITH_STATION_EFFECT

_KRIGED = 16


@migration("Basis", to_format=3)
def _as_feature_map(fields: dict[str, Any]) -> FeatureMap:
    kernel, landmarks = fields["kernel"], fields["landmarks"]
    features = None if landmarks is None else Landmarks(kernel, landmarks)
    return FeatureMap(fields["center"], fields["scale"], kernel, features)


@migration("Inputs", to_format=2)
def _without_clock(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 lists a conditional model's time step among the features."""
    return fields | {"features": tuple(f for f in fields["features"] if isinstance(f, Feature))}


@archived("FixedVariogramNetwork")
@dataclass(frozen=True)
class _FixedVariogramNetwork(Network):
    """Format 1's network readings. It learned no variogram, but took the nugget plus distance."""

    def estimates(
        self, place: np.ndarray, side: np.ndarray, near: np.ndarray, readings: np.ndarray
    ) -> list[Any]:
        (away,) = distances(place[None], self.places[near], self.geographic)
        unadjusted = np.ones((len(near), 2))
        mean, _ = inverse_distance(readings, away, 2, self.instruments(near), unadjusted)
        if not len(near):
            return [mean, mean]
        stations = self.places[near[:_KRIGED]]
        between = -1 - distances(stations, stations, self.geographic) / self.nugget
        np.fill_diagonal(between, 0)
        to_site = -1 - away[:_KRIGED] / self.nugget
        kriged, _, variance = krige(readings[:_KRIGED], unadjusted[:_KRIGED], between, to_site, 0)
        return [mean, np.where(np.isnan(variance), mean, kriged)]


@migration("Network", to_format=3)
def _with_two_extras(fields: dict[str, Any]) -> dict[str, Any] | Network:
    if fields.get("kriging") is None and not isinstance(fields["given"], InverseDistance):
        return _FixedVariogramNetwork(**fields)
    return fields | {"extras": 2}


def released_inputs(problem: Problem) -> Text:
    """The inputs as format 1's manifest of a conditional model names them: with the time step."""
    step = step_of(problem.time)
    return problem._inputs.identity(f"Clock(step={step and max(1, int(step.total_seconds()))})")


def released_models(models: Sequence[Estimator]) -> list[list[str]]:
    """The models as the manifests of formats 1 and 2 name them.

    Such a checkpoint opens, and its rows' moments are used. A fit or a score is stored under its
    model's name, so those of a model whose name has changed are made again.
    """
    first, second = [], []
    for model in models:
        identity = model._identity()
        first.append(identity.removesuffix(WITH_STATION_EFFECT))
        marked = first[-1] != identity and not model._tunes_itself
        second.append(first[-1] + " with a station effect" * marked)
    return [first, second]

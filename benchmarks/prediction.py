"""AutoDSIL's fitting and hourly predictions against a release, in one process and on a worker."""

from functools import cache

import xarray as xr
from threadpoolctl import threadpool_limits

import zsr_dask as zsr
from benchmarks.checkouts import Side, against_release, compare
from benchmarks.common import Figures, clocks, cluster

Seconds = tuple[float, float]
_STATIONS, _SITES, _DAYS = 12, 48, 365


@cache
def _network() -> xr.Dataset:
    return zsr.synthetic_network(n_targets=_SITES, days=_DAYS)


def _fitted() -> zsr.AutoDSIL:
    weather = ["temperature", "rain", zsr.Wind("wind_speed", "wind_direction"), zsr.Calendar()]
    stations = _network().isel(target=slice(_STATIONS))
    return zsr.AutoDSIL().fit(zsr.Problem(stations, "NO2", weather, ["traffic", "elevation"]))


_model = cache(_fitted)


def _fit() -> Seconds:
    _model()
    with threadpool_limits(1):
        return clocks(_fitted)


def _predict() -> Seconds:
    model, sites = _model(), _network().drop_vars("NO2")
    return clocks(lambda: model.predict(sites))


def _predict_on_worker() -> Seconds:
    """With the weather already on the worker, which has predicted but never fitted."""
    model, sites = _model(), _network().drop_vars("NO2")
    with cluster(1) as client:
        weather = sites[[name for name in sites if sites[name].ndim == 2]].reset_coords(drop=True)
        predictions = model.predict(sites.assign(client.persist(weather.chunk(target=24))))

        def compute() -> None:
            client.compute(predictions).result()

        compute()
        return min(clocks(compute, client) for _ in range(2))


@against_release
def hourly_predictions(here: Side, release: Side) -> Figures:
    """A year's hours at 48 sites, from 12 stations. The last row is against our own process."""
    (ours, _), (theirs, _) = here, release
    table = [
        compare("fit", [(ours, _fit), (theirs, _fit)], 2),
        compare("predict", [(ours, _predict), (theirs, _predict)], 4),
    ]
    on_worker = compare("worker / process", [(ours, _predict_on_worker), (ours, _predict)], 1)
    return {"table": [*table, on_worker]}

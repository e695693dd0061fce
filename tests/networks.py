"""The problem that tests pose on a synthetic network, and a guard against computing."""

from contextlib import contextmanager

import dask

import zsr_dask as zsr

FEATURES = ["temperature", "rain", zsr.Wind("wind_speed", "wind_direction"), zsr.Calendar()]
SIDE = ["traffic", "elevation", "setting"]


def no2_problem(data):
    return zsr.Problem(data, "NO2", FEATURES, SIDE)


@contextmanager
def no_computing():
    def refuse(*args, **kwargs):
        raise AssertionError("a lazy call computed something")

    with dask.config.set(scheduler=refuse):
        yield

"""The small job that `helm test` runs: `python -m zsr_dask.cli.trial WORKERS`.

It finds the scheduler and its certificates in Dask's settings, and stores nothing.
"""

import logging
import sys

import dask
import numpy as np

import zsr_dask as zsr
from zsr_dask.cli.connect import connect
from zsr_dask.cli.exits import CHECK_FAILED, explain


def trial(scheduler: str, workers: int) -> bool:
    """Whether a cross-validation of a synthetic network scores on a cluster as it does here."""
    data = zsr.synthetic_network(n_targets=6, days=21)
    problem = zsr.Problem(data, "NO2", ["temperature", "wind_speed"], ["traffic"])
    model = zsr.AutoDSIL(budget=1, n_components=50)
    here = zsr.cross_validate(model, problem, progress=False).relative_mse
    with connect(scheduler, workers) as client:
        there = zsr.cross_validate(model, problem, client=client, progress=False).relative_mse
        print(f"Workers: {len(client.nthreads())} of {workers}.")
    print(f"Relative error on synthetic data: {there:.2f}% on the cluster, and {here:.2f}% here.")
    # Another kind of processor rounds in another way.
    return bool(np.isclose(there, here, rtol=1e-3))


if __name__ == "__main__":
    logging.getLogger("zsr_dask").addHandler(logging.StreamHandler())
    try:
        passed = trial(dask.config.get("scheduler-address"), int(sys.argv[1]))
        sys.exit(0 if passed else CHECK_FAILED)
    except Exception as error:
        if (explained := explain(error)) is None:
            raise
        print(f"Error: {explained[1]}", file=sys.stderr)
        sys.exit(explained[0])

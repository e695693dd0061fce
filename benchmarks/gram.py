"""The Gram matrix: its speed, its size limit, and K_Q's rounding."""

from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import zsr_dask as zsr
from benchmarks.common import Figures, cluster, timed, worker_megabytes
from zsr_dask.kernels.gram import FORMULAS, phi


def _rows(n: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.normal(size=(n, 12)), rng.normal(size=(n, 16))


@threadpool_limits.wrap(limits=1)
def gram_build(folder: Path) -> Figures:
    """A 10,000-row K_Q against the formula in plain NumPy, on one thread."""
    x, s = _rows(10_000)

    def plain() -> np.ndarray:
        u, v = x @ x.T, s @ s.T
        return 0.5 * ((u + v + 1) ** 2 - u**2 - v**2 + 1)

    ours = timed(lambda: zsr.gram(x, s).compute(scheduler="sync").shape, 3)[0]
    peer = timed(lambda: plain().shape, 3)[0]
    return {"our seconds": ours, "NumPy seconds": peer, "ratio": peer / ours}


def gram_stream(folder: Path) -> Figures:
    """A 60,000-row K_Q (29 GB) times a vector, on two workers of 1 GB."""
    x, s = _rows(60_000)
    with cluster(2, "1GB") as client:
        started = set(client.nthreads())
        seconds, found = timed(lambda: client.compute(zsr.gram(x, s) @ x[:, 0]).result())
        expected = phi(x, s) @ (x[:, 0] @ phi(x, s))
        return {
            "seconds": seconds,
            "error": np.abs(found - expected).max() / np.abs(expected).max(),
            "worker MB": worker_megabytes(client),
            "workers restarted": len(set(client.nthreads()) - started),
        }


def gram_rounding(folder: Path) -> Figures:
    """Each formula's largest error, relative to the largest entry, against extended precision."""
    table = []
    for units, mean, spread in ("standardised", 0, 1), ("hPa", 1013, 10), ("Pa", 101_300, 1000):
        x, s = _rows(500)
        x[:, 0] = mean + spread * x[:, 0]
        wide_x, wide_s = x.astype(np.longdouble), s.astype(np.longdouble)
        exact = (1 + wide_x @ wide_x.T) * (1 + wide_s @ wide_s.T)
        errors = {
            name: float(np.abs(formula(x, s, x, s) - exact).max() / np.abs(exact).max())
            for name, formula in FORMULAS.items()
        }
        table.append({"pressure": units, **errors})
    return {"table": table}

"""The embeddings: the tests' level, power and speed, and what the other tools recover."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from threadpoolctl import threadpool_limits

import zsr_dask as zsr
from benchmarks import planted
from benchmarks.beijing import from_store
from benchmarks.common import Figures, timed
from benchmarks.networks import on_real_data
from zsr_dask import embeddings as emb
from zsr_dask.cluster.executor import open_executor
from zsr_dask.data.loading import scan_features

TESTS = {"MMD": emb.mmd_test, "HSIC": emb.hsic_test}


def _pair(test: str, seed: int, shape: tuple[int, int], effect: float, memory: float = 0) -> Any:
    """Two AR(1) series of variance 1. An effect raises the second, or adds the first's square."""
    noise = np.random.default_rng(seed).normal(size=(2, shape[0] + 100, shape[1]))
    x, y = lfilter([np.sqrt(1 - memory**2)], [1, -memory], noise, axis=1)[:, 100:]
    y[:, 0] += effect * (1 if test == "MMD" else x[:, 0] ** 2)
    return x, y


def _rejected(test: str, trials: int, block_size: int | None, *series: Any) -> float:
    run = partial(TESTS[test], block_size=block_size, n_permutations=199)
    pvalues = [run(*_pair(test, seed, *series), seed=seed).pvalue for seed in range(trials)]
    return round(100 * float(np.mean(np.array(pvalues) <= 0.05)), 2)


@threadpool_limits.wrap(limits=1)
def embedding_level(folder: Path) -> Figures:
    """Per cent of trials rejected at level 0.05, for true nulls and for planted effects."""
    short, long = (200, 1), (500, 1)
    cases = {
        "independent rows, true null": (2000, None, short, 0),
        "independent rows, effect 0.3": (200, None, short, 0.3),
        "independent rows with block_size=1, effect 0.3": (200, 1, short, 0.3),
        "AR(1) 0.9, true null": (2000, None, long, 0, 0.9),
        "AR(1) 0.9, effect 1": (200, None, long, 1, 0.9),
        "AR(1) 0.5, true null": (2000, None, long, 0, 0.5),
        "AR(1) 0.9 with block_size=1, true null": (100, 1, long, 0, 0.9),
    }
    return {
        "table": [
            {"case": name, "trials": case[0]} | {test: _rejected(test, *case) for test in TESTS}
            for name, case in cases.items()
        ]
    }


def _power(
    statistic: Callable[..., float], test: str, shape: tuple[int, int], effect: float
) -> Any:
    """Power at a threshold set on true nulls, which is what many permutations would give."""
    null, found = (
        np.array([statistic(*_pair(test, seed, shape, size)) for seed in range(200)])
        for size in (0, effect)
    )
    return 100 * float(np.mean(found > np.quantile(null, 0.95)))


@threadpool_limits.wrap(limits=1)
def embedding_hyppo(folder: Path) -> Figures:
    """Both tests against hyppo's: time at 5,000 rows of 3 columns, and power at 400 rows."""
    if not find_spec("hyppo"):
        return {"skipped": "hyppo is absent: pip install hyppo"}
    from hyppo.independence import Hsic
    from hyppo.ksample import MMD

    table = []
    # MMD's rows are shared between its two samples.
    for test, peer, share, effect in ("MMD", MMD, 2, 0.3), ("HSIC", Hsic, 1, 0.35):
        x, y = _pair(test, 0, (5000 // share, 3), 0)
        peer().test(x[:50], y[:50], reps=2, auto=False)  # Compiles it, which is not timed.
        theirs = timed(partial(peer().test, x, y, reps=3, auto=False))[0]
        ours = timed(partial(TESTS[test], x, y, n_permutations=3), 3)[0]
        small = (400 // share, 3)
        table.append(
            {
                "test": test,
                "our seconds, 3 permutations": ours,
                "hyppo's seconds, 3 permutations": theirs,
                "ratio": theirs / ours,
                "our seconds, 1,000 permutations": timed(partial(TESTS[test], x, y), 3)[0],
                "our power": _rejected(test, 200, None, small, effect),
                "hyppo's power": _power(peer().statistic, test, small, effect),
            }
        )
    return {"table": table}


@threadpool_limits.wrap(limits=1)
def embedding_rows(folder: Path) -> Figures:
    """Seconds for 5,000, 50,000 and 500,000 rows of 3 columns, with the default options."""
    tools = TESTS | {"MMD matrix": lambda x, y: emb.mmd_matrix([x, y])}
    table = []
    for name, tool in tools.items():
        pairs = (_pair(name, 0, (rows, 3), 0) for rows in (5000, 50_000, 500_000))
        seconds = np.array([timed(partial(tool, *pair), 2)[0] for pair in pairs])
        ratios = seconds[1:] / seconds[:-1]
        table.append({"tool": name, "seconds": seconds.tolist(), "ratios": ratios.tolist()})
    return {"table": table}


@on_real_data
def embedding_matrix(folder: Path) -> Figures:
    """The MMDs between all twelve Beijing stations, from the store, against one exact MMD."""
    network = from_store(folder)
    weather = zsr.Problem(network.data, features=network.weather)
    ours, matrix = timed(lambda: emb.mmd_matrix(weather), 2)
    # The exact form gets the same scaling and kernel, and its rows are read before it is timed.
    space, pair = emb.MeanEmbedder().fit(weather).space_, ["Dingling", "Dongsi"]
    with open_executor(None) as executor:
        rows = dict(
            zip(weather.targets, scan_features(weather, space.scaled, executor), strict=True)
        )
    bandwidth = space.kernel.bandwidth
    peer, square = timed(lambda: emb.mmd_squared(*map(rows.get, pair), bandwidth=bandwidth))
    return {
        "matrix seconds": ours,
        "one exact MMD seconds": peer,
        "ratio": peer / ours,
        "low-rank MMD": matrix.loc[*pair],
        "exact MMD": square**0.5,
    }


@threadpool_limits.wrap(limits=1)
def embedding_planted(folder: Path) -> Figures:
    """What each tool recovers of a planted answer: the mean over seeds."""
    cases = {
        "side features, 100 targets": (planted.side_features, 100),
        "side features, 50 targets": (partial(planted.side_features, targets=50), 100),
        "covariate shift": (planted.covariate_shift, 20),
        "target shift": (planted.target_shift, 20),
        "location-scale shift": (planted.location_scale_shift, 20),
        "location-scale and target shift": (partial(planted.location_scale_shift, rise=0.7), 20),
        "location-scale shift by class": (planted.class_shift, 20),
        "DICA": (planted.invariant_features, 20),
        "unsupervised DICA": (partial(planted.invariant_features, supervised=False), 20),
        "BAHSIC in a Problem": (planted.selected_side, 20),
        "sites with no description": (planted.undescribed_sites, 20),
    }
    return {
        name: pd.DataFrame(map(case, range(seeds))).mean().round(3).to_dict()
        for name, (case, seeds) in cases.items()
    }

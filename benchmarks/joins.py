"""What the embeddings do for DSIL on Beijing, and how often `diagnose` raises the alarm there."""

import time
from pathlib import Path
from typing import Any

import pandas as pd
from threadpoolctl import threadpool_limits

import zsr_dask as zsr
from benchmarks.beijing import FEATURES, SIDE, _problem, outer_folds
from benchmarks.common import Figures
from zsr_dask import embeddings as emb

GRID = {"C": [1e-5, 1e-4, 1e-3, 1e-2, 1], "side_scale": [0, 0.01, 0.1, 1]}
# Each is its features, side information and weights.
JOINS: dict[str, tuple[list[Any], list[Any], Any]] = {
    "no side information": (FEATURES, [], None),
    "embedding alone": (FEATURES, [emb.MeanEmbedder()], None),
    "description": (FEATURES, SIDE, None),
    "description and embedding": (FEATURES, [*SIDE, emb.MeanEmbedder()], None),
    "description, BAHSIC(1)": (FEATURES, [*SIDE, emb.BAHSIC(1)], None),
    "description, DICA(7)": ([*FEATURES, emb.DICA(7)], SIDE, None),
    "description, KMM": (FEATURES, SIDE, emb.KMM()),
}


@threadpool_limits.wrap(limits=1)
def embedding_joins(folder: Path) -> Figures:
    """Relative MSE of a linear DSIL with each join, and its mean processor time on one thread."""
    if (whole := _problem(folder, in_memory=True)) is None:
        return {"skipped": "the Beijing data is absent: set ZSR_DATA"}
    cv = outer_folds(whole.data)
    outputs, rows = ["NO2", "PM2.5", "O3"], {}
    for name, (features, side, weights) in JOINS.items():
        model, start = zsr.DSIL(loss="squared", weights=weights), time.process_time()
        problem = zsr.Problem(whole.data, outputs, features, side)
        found = zsr.cross_validate(model, problem, GRID, cv, zsr.ZeroShotKFold(4), progress=False)
        rows[name] = {y: found[y].relative_mse for y in outputs}
        rows[name]["seconds"] = (time.process_time() - start) / len(outputs)
        print(name, rows[name], flush=True)
    return {"table": pd.DataFrame(rows).T.round(1).to_string().splitlines()}


@threadpool_limits.wrap(limits=1)
def diagnosis(folder: Path) -> Figures:
    """Each station as a new site: which lie outside the other eleven, as they are and if warmer."""
    if (whole := _problem(folder, in_memory=True)) is None:
        return {"skipped": "the Beijing data is absent: set ZSR_DATA"}
    periods = {
        "the same hours": (slice(None), slice(None)),
        "the year after": (slice(None, "2016-02"), slice("2016-03", None)),
    }
    rows = []
    for period, (known, new) in periods.items():
        for rise in 0, 2, 5, 10:
            tables = []
            for target in whole.targets:
                others = whole.data.drop_sel(target=target).sel(time=known)
                site = whole.data.sel(target=[target], time=new)
                site = site.assign(TEMP=site.TEMP + rise, DEWP=site.DEWP + rise)
                tables.append(zsr.diagnose(zsr.Problem(others, "NO2", FEATURES, SIDE), site).table)
            far = pd.concat(tables)[["description", "weather"]] > 1
            rows.append({"period": period, "°C warmer": rise} | far.sum().to_dict())
    return {"table": rows}

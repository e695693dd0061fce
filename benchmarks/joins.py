"""What the embeddings do for DSIL on Beijing, and how often `diagnose` raises the alarm there."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

import zsr_dask as zsr
from benchmarks.common import Figures
from benchmarks.networks import beijing, on_real_data
from zsr_dask import embeddings as emb

GRID = {"C": [1e-5, 1e-4, 1e-3, 1e-2, 1], "side_scale": [0, 0.01, 0.1, 1]}
# Each is its further features, whether it has the description, further side information, weights.
JOINS: dict[str, tuple[list[Any], bool, list[Any], Any]] = {
    "no side information": ([], False, [], None),
    "embedding alone": ([], False, [emb.MeanEmbedder()], None),
    "description": ([], True, [], None),
    "description and embedding": ([], True, [emb.MeanEmbedder()], None),
    "description, BAHSIC(1)": ([], True, [emb.BAHSIC(1)], None),
    "description, DICA(7)": ([emb.DICA(7)], True, [], None),
    "description, KMM": ([], True, [], emb.KMM()),
}


@on_real_data
def embedding_joins(folder: Path) -> Figures:
    """Relative MSE of a linear DSIL with each join, and its mean processor time on one thread."""
    whole = beijing(folder)
    cv, features = whole.folds, [*whole.weather, zsr.Calendar()]
    outputs, rows = ["NO2", "PM2.5", "O3"], {}
    for name, (more, described, learned, weights) in JOINS.items():
        model, start = (
            zsr.DSIL(loss="squared", side_scale=1.0, weights=weights),
            time.process_time(),
        )
        problem = zsr.Problem(
            whole.data, outputs, features + more, whole.side * described + learned
        )
        found = zsr.cross_validate(model, problem, GRID, cv, zsr.ZeroShotKFold(4), progress=False)
        rows[name] = {y: found[y].relative_mse for y in outputs}
        rows[name]["seconds"] = (time.process_time() - start) / len(outputs)
        print(name, rows[name], flush=True)
    return {"table": pd.DataFrame(rows).T.round(1).to_string().splitlines()}


@on_real_data
def diagnosis(folder: Path) -> Figures:
    """Each station as a new site: which lie outside the other eleven, as they are and if warmer."""
    whole = beijing(folder)
    periods = {
        "the same hours": (slice(None), slice(None)),
        "the year after": (slice(None, "2016-02"), slice("2016-03", None)),
    }
    rows = []
    for period, (known, new) in periods.items():
        for rise in 0, 2, 5, 10:
            tables = []
            for target in whole.data.get_index("target"):
                others = whole.data.drop_sel(target=target).sel(time=known)
                site = whole.data.sel(target=[target], time=new)
                site = site.assign(TEMP=site.TEMP + rise, DEWP=site.DEWP + rise)
                tables.append(zsr.diagnose(replace(whole, data=others).problem("NO2"), site).table)
            far = pd.concat(tables)[["description", "weather"]] > 1
            rows.append({"period": period, "°C warmer": rise} | far.sum().to_dict())
    return {"table": rows}

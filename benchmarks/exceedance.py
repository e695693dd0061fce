"""The chance of exceeding a limit at Beijing's held-out stations, and what it costs to train."""

import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import zsr_dask as zsr
from benchmarks.beijing import from_store
from benchmarks.common import Figures, cluster, stored, timed, worker_megabytes
from benchmarks.networks import DATA, beijing, on_real_data

LIMITS = [("PM2.5", 75, "day"), ("NO2", 100, "hour")]


def _table(problem: zsr.Problem, y: str) -> pd.DataFrame:
    """A row for each complete hour at each station: the features, the reading and the site."""
    data, inputs = problem.data, problem._inputs
    raw = {name: data[name].values for name in inputs.sources}
    columns = zip(problem.feature_names, inputs.derive(raw, data["time"].values), strict=True)
    grid = {name: (data[y].dims, np.broadcast_to(own, data[y].shape)) for name, own in columns}
    kind = ("target", np.unique(data["setting"], return_inverse=True)[1])
    table = xr.Dataset(grid).assign(y=data[y], lon=data["lon"], lat=data["lat"], setting=kind)
    return table.assign(week=("time", np.arange(data.sizes["time"]) // 168 % 3)).to_dataframe()


def _classifier(problem: zsr.Problem, y: str, threshold: float, period: str) -> Figures:
    """LightGBM on the same folds, stopped early on a quarter of each fold's stations and weeks."""
    from lightgbm import LGBMClassifier, early_stopping

    rows = _table(problem, y).dropna().reset_index()
    if period == "day":
        days = rows.groupby(["target", "week", (rows["time"] + pd.Timedelta("8h")).dt.floor("D")])
        rows = days.mean(numeric_only=True)[days.size() >= 18].reset_index()
        rows = rows.drop(columns=zsr.Calendar().names[:2], errors="ignore")
    station, week = problem.targets.get_indexer(rows["target"]), rows["week"].to_numpy()
    X, event = rows.drop(columns=["target", "time", "week", "y"]).to_numpy(), rows["y"] > threshold
    inner_week = (rows["time"] - rows["time"].min()).dt.days.to_numpy() // 21 % 4
    errors, base = [], []
    for fold in range(3):
        train = (station % 3 != fold) & (week != fold)
        test = (station % 3 == fold) & (week == fold)
        fit = train & (station // 3 != 0) & (inner_week != 0)
        stop = train & (station // 3 == 0) & (inner_week == 0)
        model = LGBMClassifier(n_estimators=1000, num_leaves=15, learning_rate=0.05, n_jobs=1)
        model.set_params(verbose=-1).fit(
            X[fit],
            event[fit],
            eval_set=[(X[stop], event[stop])],
            callbacks=[early_stopping(50, verbose=False)],
        )
        model.set_params(n_estimators=model.best_iteration_).fit(X[train], event[train])
        errors += [(model.predict_proba(X[test])[:, 1] - event[test]) ** 2]
        base += [(event[train].mean() - event[test]) ** 2]
    brier = pd.concat(errors)
    return {"n": len(brier), "brier": brier.mean(), "base_brier": pd.concat(base).mean()}


@on_real_data
def exceedance(folder: Path) -> Figures:
    """Brier scores of AutoDSIL, ConditionalDSIL and a LightGBM classifier, with processor time."""
    network, rows = beijing(folder), {}
    for y, threshold, period in LIMITS:
        problem, limit = network.problem(y), f"{y} above {threshold} by {period}"
        for model in zsr.AutoDSIL(), zsr.ConditionalDSIL(periods=period):
            start = time.process_time()
            result = zsr.cross_validate(model, problem, cv=network.folds, progress=False)
            ours = result.exceedance_scores(threshold, period).loc["overall"].to_dict()
            rows[limit, type(model).__name__] = ours | {"seconds": time.process_time() - start}
        middle = time.process_time()
        theirs = _classifier(problem, y, threshold, period)
        rows[limit, "LightGBM"] = theirs | {"seconds": time.process_time() - middle}
    table = pd.DataFrame(rows).T
    table["skill"] = 1 - table["brier"] / table["base_brier"]
    seconds = table["seconds"].unstack()
    ratios = (seconds["ConditionalDSIL"] / seconds["LightGBM"]).round(2).to_dict()
    return {"seconds ratio": ratios, "table": table.round(4).to_string().splitlines()}


def exceedance_rows(folder: Path) -> Figures:
    """One ConditionalDSIL fit on two 1 GB workers: to Beijing, and to 0.4 and 4 million rows."""
    problems = {f"{m} generated targets": stored(folder, m, 35_064) for m in (12, 120)}
    if (DATA / "beijing").is_dir():
        problems["Beijing"] = from_store(folder).problem("NO2")
    table = []
    for name, problem in problems.items():
        with cluster(2, "1GB") as client:
            seconds, _ = timed(partial(zsr.ConditionalDSIL().fit, problem, client=client))
            table.append({"data": name, "seconds": seconds, "worker MB": worker_megabytes(client)})
    return {"table": table, "seconds ratio": table[1]["seconds"] / table[0]["seconds"]}

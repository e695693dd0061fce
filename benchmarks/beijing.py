"""Nested cross-validation on the real Beijing network. Needs ZSR_DATA: see CONTRIBUTING.md."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import zsr_dask as zsr
from benchmarks import networks
from benchmarks.common import C_GRID, Figures, cluster, timed
from zsr_dask.kernels.gram import phi


def from_store(folder: Path) -> networks.Network:
    """Beijing as workers read it: lazily, from its store."""
    network = networks.beijing(folder)
    return replace(network, data=zsr.open_store(folder / "beijing.zarr").sortby("target"))


@networks.on_real_data
def beijing(folder: Path) -> Figures:
    """The ε-insensitive search on two workers, and the accuracy with `side_scale` tuned."""
    network, grid = from_store(folder), {"C": C_GRID}
    problem = network.problem("NO2")
    with cluster(2) as client:
        seconds, result = timed(
            lambda: zsr.cross_validate(zsr.DSIL(side_scale=1.0), problem, grid, client=client)
        )
    scaled = grid | {"side_scale": [0, 0.01, 0.03, 0.1, 0.3, 1]}
    figures = {"seconds": seconds, "relative MSE": result.relative_mse}
    model = zsr.DSIL(loss="squared", side_scale=1.0)
    for name, own in {"C": grid, "no side": grid | {"side_scale": 0}, "both": scaled}.items():
        found = zsr.cross_validate(model, problem, own, network.folds)
        figures[f"relative MSE, squared loss, {name}"] = found.relative_mse
    return figures


class _Phi(FunctionTransformer):
    """Standardises x over rows and s over targets, as DSIL does, and expands them into φ.

    A row is its features and its target's number; `kw_args` holds the targets' side information.
    """

    def fit(self, X: np.ndarray, y: object = None) -> "_Phi":
        numbers, category = self.kw_args["numbers"], self.kw_args["category"]
        seen = np.flatnonzero(np.bincount(X[:, -1].astype(int)))
        one_hot = category[:, None] == np.unique(category[seen])
        one_hot = np.where(one_hot.any(axis=1, keepdims=True), one_hot, 1 / one_hot.shape[1])
        side = np.column_stack([numbers, one_hot])
        spread = side[seen].std(axis=0)
        self.side_ = (side - side[seen].mean(axis=0)) / np.where(spread > 0, spread, 1)
        self.center_, self.scale_ = X[:, :-1].mean(axis=0), X[:, :-1].std(axis=0)
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        x = (X[:, :-1] - self.center_) / self.scale_
        return phi(x, self.side_[X[:, -1].astype(int)])[:, 1:]


def _grid_search(problem: zsr.Problem) -> list[float]:
    """The C that GridSearchCV and Ridge choose in each outer fold, from the raw Dataset."""
    data, (m, n) = problem.data, problem.data["NO2"].shape
    raw = {name: data[name].values for name in problem._inputs.sources}
    columns = [*problem._inputs.derive(raw, data["time"].values), np.arange(m)[:, None]]
    X = np.stack([np.broadcast_to(column, (m, n)).ravel() for column in columns], axis=1)
    y = data["NO2"].values.ravel()
    complete = np.isfinite(X.sum(axis=1) + y)
    numbers = np.column_stack([data["lon"], data["lat"]])
    expand = _Phi(kw_args={"numbers": numbers, "category": data["setting"].values.astype(str)})

    def rows(targets: np.ndarray, times: np.ndarray) -> np.ndarray:
        block = (targets[:, None] * n + times).ravel()
        return block[complete[block]]

    chosen, cv = [], zsr.ZeroShotKFold(3)
    for fold in cv.split(problem):
        train, test = (
            rows(fold.train_targets, fold.train_times),
            rows(fold.test_targets, fold.test_times),
        )
        inner = [
            np.searchsorted(train, rows(*block))
            for own in cv._split(problem, fold.train_targets, fold.train_times)
            for block in [(own.train_targets, own.train_times), (own.test_targets, own.test_times)]
        ]
        found = GridSearchCV(
            make_pipeline(expand, Ridge()),
            {"ridge__alpha": [1 / (2 * C) for C in C_GRID]},
            scoring="neg_mean_squared_error",
            cv=list(zip(inner[::2], inner[1::2], strict=True)),
        ).fit(X[train], y[train])
        found.score(X[test], y[test])
        chosen.append(C_GRID[found.best_index_])
    return chosen


@networks.on_real_data
def grid_search(folder: Path) -> Figures:
    """The squared-loss search against GridSearchCV and Ridge on φ: one thread, data in memory."""
    problem = networks.beijing(folder).problem("NO2")
    model = zsr.DSIL(loss="squared", side_scale=1.0)
    ours, result = timed(lambda: zsr.cross_validate(model, problem, {"C": C_GRID}), 3)
    peer, chosen = timed(lambda: _grid_search(problem))
    choices = {"our C": result.folds["C"].tolist(), "their C": chosen}
    return {"our seconds": ours, "their seconds": peer, "ratio": peer / ours} | choices

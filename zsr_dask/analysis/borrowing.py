"""Testing held-out stations as sites with no mast: on the weather of their fold's training."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import xarray as xr
from distributed import Client

from zsr_dask._checks import listed, unknown_name
from zsr_dask.analysis.scores import Columns, scan
from zsr_dask.data.problem import Fold, Problem, over_grid
from zsr_dask.io.masts import sample_stations
from zsr_dask.training.fitting import Scores
from zsr_dask.training.search import FoldResult


def borrowed_names(problem: Problem, borrow_weather: bool | Sequence[str]) -> tuple[str, ...]:
    """The variables that an argument `borrow_weather` stands for."""
    variables = problem.data.variables
    local = [n for n in problem._inputs.sources if n in variables and variables[n].ndim == 2]
    if isinstance(borrow_weather, bool | np.bool_):
        names = tuple(local) if borrow_weather else ()
    else:
        names = tuple(listed(borrow_weather))
    for name in names:
        if name not in local:
            raise unknown_name("feature that differs between stations", name, local)
    if names:
        # Stations that cannot be placed are refused before the long work.
        everyone = np.arange(len(problem.targets))
        with_borrowed(problem.data, names, everyone, everyone[:1])
    return names


def with_borrowed(
    data: xr.Dataset, names: Sequence[str], lenders: np.ndarray, targets: np.ndarray
) -> xr.Dataset:
    """The data at some targets, with the named variables interpolated from those at `lenders`."""
    sites = data.isel(target=targets)
    if not names:
        return sites
    others = [name for name in data.data_vars if "time" in data[name].dims and name not in names]
    sampled = sample_stations(data.drop_vars(others).isel(target=lenders), sites.drop_dims("time"))
    weather = {name: sampled.variables[name] for name in names}
    return sites.assign(weather).assign_attrs(sampled.attrs | sites.attrs)


def rescored(
    result: FoldResult, problem: Problem, names: Sequence[str], client: Client | None
) -> FoldResult:
    """A fold's result, scored with the named variables borrowed from its training stations."""
    if not names:
        return result
    state, fold = result.model._state, result.fold
    sites = with_borrowed(problem.data, names, fold.train_targets, fold.test_targets)
    readings = problem.data if state.inputs.network else None
    pairs = {
        "observed": over_grid(sites.variables[str(state.inputs.y)]),
        "predicted": state.at(sites, readings, held_out=True).predict().variable,
    }
    sums = np.hstack(scan(xr.Dataset(pairs), partial(_squares, fold, result.constant), client))
    n, errors, baseline = sums[:, sums[0] > 0]
    if not len(n):
        raise ValueError("A fold's training stations have no weather to lend at its test times.")
    with np.errstate(divide="ignore", invalid="ignore"):
        relative = 100 * (errors / n).sum() / (baseline / n).sum()
    scores = Scores(float(errors.sum() / n.sum()), float(baseline.sum() / n.sum()), float(relative))
    return replace(result, scores=scores, test_rows=int(n.sum()))


def _squares(fold: Fold, constant: float, start: int, columns: Columns) -> np.ndarray:
    """For each target: its test rows, and the model's and the constant's sums of squared errors."""
    observed, predicted = (columns[name][:, fold.test_times] for name in ("observed", "predicted"))
    parts = ~np.isnan(observed), (predicted - observed) ** 2, (constant - observed) ** 2
    return np.nansum(parts, axis=2)

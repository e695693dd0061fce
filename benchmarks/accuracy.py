"""AutoDSIL against LightGBM, interpolation and published figures, on five real networks."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import zsr_dask as zsr
from benchmarks.common import Figures
from benchmarks.networks import Network, beijing, load, on_real_data, taiwan

# The output, the features besides the readings, and the side information.
_DAILY = {
    "germany": ("PM10", [], ["lon", "lat", "altitude"]),
    "catalonia": ("prcp", ["imerg", "tmax", "tmin"], ["lon", "lat", "dem"]),
}


def _lightgbm() -> zsr.SklearnRegressor:
    from lightgbm import LGBMRegressor

    trees = LGBMRegressor(n_estimators=200, learning_rate=0.05, n_jobs=1, verbose=-1)
    return zsr.SklearnRegressor(trees)


def _validated(model: Any, network: Network, y: str, *more: Any) -> tuple[Any, float]:
    """The result on the network's folds, and its processor seconds."""
    problem, start = network.problem(y, *more), time.process_time()
    result = zsr.cross_validate(model, problem, cv=network.folds, progress=False)
    return result, time.process_time() - start


def _coverage(intervals: xr.Dataset, observed: xr.DataArray) -> float:
    intervals, observed = xr.align(intervals.compute(), observed)
    inside = (intervals.lower <= observed) & (observed <= intervals.upper)
    return 100 * float(inside.sum() / (intervals.prediction + observed).count())


def _with_stations_down(result: Any, network: Network, y: str) -> float:
    """The coverage when a random three quarters of each fold's training stations give nothing."""
    rng, shares, data = np.random.default_rng(0), [], network.data
    for model, fold in zip(result.models, network.folds.split(network.problem(y)), strict=True):
        up = rng.permutation(fold.train_targets)[: len(fold.train_targets) // 4]
        sites = data.isel(target=fold.test_targets)
        found = model.predict_interval(sites.drop_vars(y), readings=data.isel(target=up))
        shares.append(_coverage(found.isel(time=fold.test_times), sites[y]))
    return float(np.mean(shares))


def _table(rows: dict[str, Figures], peer: str) -> Figures:
    table = pd.DataFrame(rows.values(), list(rows))
    table.loc["mean"] = mean = table.mean()
    ratios = {f"MSE over {peer}'s": mean["AutoDSIL"] / mean[peer]}
    if f"{peer} seconds" in mean:
        ratios[f"time over {peer}'s"] = mean["seconds"] / mean[f"{peer} seconds"]
    return {"table": table.round(2).to_string().splitlines()} | ratios


def _from_weather(network: Network) -> Figures:
    rows = {}
    for y in network.outputs:
        ours, seconds = _validated(zsr.AutoDSIL(), network, y)
        peer, theirs = _validated(_lightgbm(), network, y, zsr.RunningMeans(network.weather))
        rows[y] = {
            "AutoDSIL": ours.relative_mse,
            "seconds": seconds,
            "LightGBM": peer.relative_mse,
            "LightGBM seconds": theirs,
            "covered": _coverage(ours.intervals(0.9), network.data[y]),
        }
    return _table(rows, "LightGBM")


def _with_readings(network: Network) -> Figures:
    rows = {}
    for y in network.outputs:
        ours, seconds = _validated(zsr.AutoDSIL(), network, y, zsr.NetworkReadings())
        rows[y] = {
            "AutoDSIL": ours.relative_mse,
            "seconds": seconds,
            "IDW": _validated(zsr.IDW(), network, y)[0].relative_mse,
            "covered": _coverage(ours.intervals(0.9), network.data[y]),
            "with three quarters down": _with_stations_down(ours, network, y),
        }
    return _table(rows, "IDW")


@on_real_data
def beijing_weather(folder: Path) -> Figures:
    """Relative MSE from weather alone, processor seconds, and the coverage of 90% intervals."""
    return _from_weather(beijing(folder))


@on_real_data
def taiwan_weather(folder: Path) -> Figures:
    """As beijing_weather."""
    return _from_weather(taiwan())


@on_real_data
def beijing_readings(folder: Path) -> Figures:
    """Relative MSE and coverage given the training stations' readings of the same hour."""
    return _with_readings(beijing(folder))


@on_real_data
def taiwan_readings(folder: Path) -> Figures:
    """As beijing_readings."""
    return _with_readings(taiwan())


def _interpolation(name: str) -> Figures:
    data, (y, features, side) = load(name), _DAILY[name]
    figures = {}
    for label, model in {"AutoDSIL": zsr.AutoDSIL(), "IDW": zsr.IDW()}.items():
        errors, start = [], time.process_time()
        for number in np.unique(data["fold"]):
            train, test = (data.isel(target=(data["fold"] == number) == own) for own in (0, 1))
            model.fit(zsr.Problem(train, y, [*features, zsr.NetworkReadings()], side))
            errors.append(model.predict(test.drop_vars(y), readings=train) - test[y])
        figures[f"{name}, {label}"] = float(np.sqrt(np.nanmean(np.vstack(errors) ** 2)))
        figures[f"{name}, {label} seconds"] = time.process_time() - start
    return figures


@on_real_data
def daily_readings(folder: Path) -> Figures:
    """The RMSE of daily PM10 in Germany and rain in Catalonia, on their authors' folds."""
    return _interpolation("germany") | _interpolation("catalonia")


@on_real_data
def catchments(folder: Path) -> Figures:
    """The median Nash-Sutcliffe efficiency of daily flow in every fourth catchment."""
    data, weather = load("catchments"), ["P", "T", "PET"]
    side = [str(n) for n, v in data.data_vars.items() if v.dims == ("target",) and n != "fold"]
    side = [name for name in side if "_cl_" not in name]
    tested, figures = np.arange(data.sizes["target"]) % 4 == 0, {}
    early = (data["time"].dt.year >= 1990) & (data["time"].dt.year <= 1995)
    train, test = data.isel(target=~tested), data.isel(target=tested)
    train["Q"], observed = train["Q"].where(early), test["Q"].sel(time=slice("1996", None))
    memory = zsr.RunningMeans(weather, ["1D", "4D", "16D", "64D"])
    for label, model, more in ("AutoDSIL", zsr.AutoDSIL(), []), ("LightGBM", _lightgbm(), [memory]):
        start = time.process_time()
        model.fit(zsr.Problem(train, "Q", [*weather, zsr.Calendar(), *more], side))
        errors = (model.predict(test.drop_vars("Q")) - observed) ** 2
        figures[label] = float((1 - errors.mean("time") / observed.var("time")).median())
        figures[f"{label} seconds"] = time.process_time() - start
    return figures


@on_real_data
def few_stations(folder: Path) -> Figures:
    """A bare DSIL()'s MSE over that of side_scale=0, from a few random stations' first year."""
    rng, figures = np.random.default_rng(0), {}
    for name, network in {"Beijing": beijing(folder), "Taiwan": taiwan()}.items():
        year = network.data.isel(time=slice(8760))
        for count in 2, 3, 5, 8:
            ratios = []
            for y in network.outputs[:2] * 5:
                order = rng.permutation(year.sizes["target"])
                train, test = year.isel(target=order[:count]), year.isel(target=order[count:])
                problem = zsr.Problem(train, y, [*network.weather, zsr.Calendar()], network.side)
                ours, blind = (
                    float(((model.fit(problem).predict(test) - test[y]) ** 2).mean())
                    for model in (zsr.DSIL(), zsr.DSIL(side_scale=0))
                )
                ratios.append(ours / blind)
            figures[f"{name}, {count}"] = f"mean {np.mean(ratios):.3f}, worst {max(ratios):.3f}"
    return figures

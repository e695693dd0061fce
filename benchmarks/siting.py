"""Whether `rank_sites` picks better monitors than chance, and `redundancy` knows what is lost."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import zsr_dask as zsr
from benchmarks.common import Figures, peak_megabytes, timed
from benchmarks.networks import Network, beijing, on_real_data, taiwan


def _year(network: Network, year: str) -> Network:
    return replace(network, data=network.data.sel(time=year))


def _fit(network: Network, y: str, stations: np.ndarray) -> zsr.AutoDSIL:
    problem = network.problem(y, zsr.NetworkReadings(), stations=stations)
    return zsr.AutoDSIL().fit(problem, progress=False)


def _errors(network: Network, y: str, stations: np.ndarray) -> np.ndarray:
    """Each station's mean squared error under a model of some stations, which have NaN."""
    data, rest = network.data, np.setdiff1d(range(network.data.sizes["target"]), stations)
    sites, errors = data.isel(target=rest), np.full(data.sizes["target"], np.nan)
    predicted = _fit(network, y, stations).predict(sites, readings=data.isel(target=stations))
    errors[rest] = ((predicted - sites[y]) ** 2).mean("time")
    return errors


def grown(network: Network, y: str, first: int, added: int, starts: int) -> Figures:
    """The RMSE at the other stations, once a random network has gained ranked or random ones."""
    labels, rows = network.data.get_index("target"), []
    for seed in range(starts):
        start, rest = np.split(np.random.default_rng(seed).permutation(len(labels)), [first])
        picks = _fit(network, y, start).rank_sites(network.data.isel(target=rest), added).index
        choices = {"ranked": labels.get_indexer(picks), "random": rest[:added]}
        errors = pd.DataFrame(
            {name: _errors(network, y, np.append(start, own)) for name, own in choices.items()}
        )
        # A pick also takes a site out of the rest, so the two are compared at the same sites too.
        rows.append(pd.concat([errors.mean(), errors.dropna().mean().add_suffix(", same sites")]))
    rmse = pd.DataFrame(rows) ** 0.5
    wins = {"starts won": int((rmse["ranked"] < rmse["random"]).sum()), "starts": starts}
    return rmse.mean().round(3).to_dict() | wins


@on_real_data
def siting(folder: Path) -> Figures:
    """Five more stations for 15 of Taiwan's, and two more for 4 of Beijing's, from 20 starts."""
    island, city, figures = _year(taiwan(), "2019"), _year(beijing(folder), "2016"), {}
    cases = {
        "Taiwan NO2": (island, "NO2", 15, 5),
        "Taiwan PM2.5": (island, "PM25", 15, 5),
        "Beijing NO2": (city, "NO2", 4, 2),
    }
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for name, case in cases.items():
            figures[name] = grown(*case, starts=20)
            print(name, figures[name], flush=True)
    return figures


def closed(network: Network, y: str) -> Figures:
    """`redundancy` against the errors at stations that are closed, an eleventh at a time."""
    labels = network.data.get_index("target")
    stations = np.arange(len(labels))
    told = _fit(network, y, stations).redundancy()["loss"][labels]
    each = [_errors(network, y, stations[stations % 11 != turn]) for turn in range(11)]
    true = pd.DataFrame(each, columns=labels).mean() ** 0.5
    order, fifth = told.sort_values().index, len(labels) // 5
    return {
        "rank correlation": told.corr(true, method="spearman"),
        "mean loss": told.mean(),
        "mean RMSE": true.mean(),
        "RMSE of the least missed fifth": true[order[:fifth]].mean(),
        "RMSE of the most missed fifth": true[order[-fifth:]].mean(),
    }


@on_real_data
def redundancy(folder: Path) -> Figures:
    """How well `redundancy` foretells the error at a station of Taiwan once it is closed."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return {y: closed(_year(taiwan(), "2019"), y) for y in ("NO2", "PM25")}


def siting_national(folder: Path) -> Figures:
    """Both on 1,000 generated stations, with 10,000 candidates."""
    data = zsr.synthetic_network(n_targets=11_000, days=7)
    features, side = ["wind_speed", zsr.NetworkReadings()], ["traffic", "elevation"]
    problem = zsr.Problem(data.isel(target=slice(1000)), "NO2", features, side)
    fitting, model = timed(lambda: zsr.AutoDSIL().fit(problem, progress=False))
    ranking, closing = timed(lambda: model.rank_sites(data, 10))[0], timed(model.redundancy)[0]
    ratios = {"rank_sites / fit": ranking / fitting, "redundancy / fit": closing / fitting}
    return {"fit seconds": fitting, "MB": peak_megabytes()} | ratios

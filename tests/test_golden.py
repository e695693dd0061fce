"""The public API gives the numbers that it gave at commit bd1a955, which recorded golden.json.

Running this file as a script prints that file, for whichever version is installed.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.linear_model import Ridge

import zsr_dask as zsr
from zsr_dask.embeddings import BAHSIC, DICA, KMM, MeanEmbedder

GOLDEN = Path(__file__).parent / "samples" / "golden.json"
HOURS = [30, 77, 140]


def network():
    """Eight stations and a new site, from formulas so that no generator can change them."""
    hours, place = np.arange(24 * 21), np.arange(9)[:, None]
    wind = 2 + np.sin(hours / 5 + place) + 0.3 * np.sin(hours / 31)
    warmth = 10 + 4 * np.cos(hours / 3.8) + np.sin(hours / 47 + place)
    traffic = np.array([3.0, 9, 1, 7, 5, 2, 8, 6, 4.5])
    no2 = 30 + (4 + traffic[:, None]) * (1 + 2 / wind) - 0.4 * warmth
    no2 += 2 * np.sin(hours * (place + 1.3))
    no2[2, 100:130] = np.nan
    grid = ("target", "time")
    return xr.Dataset(
        {"wind": (grid, wind), "warmth": (grid, warmth), "NO2": (grid, no2)}
        | {
            "traffic": ("target", traffic),
            "setting": ("target", np.array(["urban", "rural"] * 5)[:9]),
            "lon": ("target", np.sin(place[:, 0] * 2.0) / 3),
            "lat": ("target", 40 + np.cos(place[:, 0] * 3.0) / 3),
        },
        {"target": list("abcdefghz"), "time": pd.date_range("2024-01-01", periods=504, freq="h")},
    )


def dsil(**params):
    return zsr.DSIL(**{"loss": "squared", "side_scale": 1.0, "n_components": 30} | params)


# A model, and what its problem has beside the plain features and side information.
CASES = {
    "ridge": (dsil(), [], []),
    "svr": (dsil(loss="epsilon_insensitive", C=0.1), [], []),
    "raw": (dsil(standardize=False, C=0.01), [], []),
    "gram": (dsil(solver="gram", max_rows=300), [], []),
    "kernels": (dsil(kernel_x="matern", kernel_s="rbf", relevance=0.7), [], []),
    "sqrt": (dsil(output_transform="sqrt", floor=40, weights="targets"), [], []),
    "log": (dsil(output_transform="log", kernel_x="rbf"), [], []),
    "kmm": (dsil(weights=KMM(n_components=20)), [], []),
    "lags": (dsil(), [zsr.Lags("wind")], []),
    "dica": (dsil(), [DICA(1, n_components=20)], []),
    "embedded": (dsil(side_scale=0.1), [], [MeanEmbedder(n_components=20)]),
    "selected": (dsil(), [], [BAHSIC(1)]),
    "linear baseline": (zsr.Baseline(loss="squared"), [], []),
    "quadratic baseline": (zsr.Baseline("quadratic", loss="squared"), [], []),
    "similarity": (zsr.SimilarityRegressor(loss="squared"), [], []),
    "mplc": (zsr.MPLC(loss="squared"), [], []),
    "idw": (zsr.IDW(), [], []),
    "scikit-learn": (zsr.SklearnRegressor(Ridge()), [], []),
}


def posed(name):
    model, features, side = CASES[name]
    data = network()
    stations, new = data.drop_sel(target="z"), data.sel(target=["z"]).drop_vars("NO2")
    features, side = ["wind", "warmth", *features], ["traffic", "setting", *side]
    return model, zsr.Problem(stations, "NO2", features, side, new_sites=new), new


def outputs(name):
    model, problem, new = posed(name)
    readings = problem.data if name == "idw" else None
    result = zsr.cross_validate(model, problem, progress=False)
    return {
        "folds": result.folds["relative_mse"].tolist(),
        "predictions": model.fit(problem).predict(new, readings=readings).values[0, HOURS].tolist(),
    }


def nested_outputs():
    model, problem, new = posed("ridge")
    cv, grid = zsr.ZeroShotKFold(3, "1D"), {"C": [1e-3, 1], "side_scale": [0, 1]}
    result = zsr.cross_validate(model, problem, grid, cv, progress=False)
    best = zsr.search(model, problem, grid, cv, progress=False).best_model
    interval = zsr.calibrate(best, problem, cv).predict_interval(new)
    return {
        "tuning": result.tuning["mse"].tolist(),
        "scores": result.scores("day").loc["overall"].tolist(),
        "importance": result.importance()["importance"].tolist(),
        "coef": best.coef_.to_numpy().ravel().tolist(),
        "upper": interval["upper"].values[0, HOURS].tolist(),
    }


@pytest.mark.parametrize("name", [*CASES, "nested"])
def test_outputs_are_those_recorded(name):
    found = nested_outputs() if name == "nested" else outputs(name)
    for key, expected in json.loads(GOLDEN.read_text())[name].items():
        np.testing.assert_allclose(found[key], expected, rtol=1e-6, atol=1e-9, err_msg=key)


if __name__ == "__main__":
    print(json.dumps({name: outputs(name) for name in CASES} | {"nested": nested_outputs()}))

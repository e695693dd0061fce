"""Models saved in each format still load, and predict what they did when they were saved."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zsr_dask as zsr

SAMPLES = Path(__file__).parents[1] / "samples"
EXPECTED = pd.read_csv(SAMPLES / "predictions.csv", index_col=["sample", "variable"])


def sites():
    """Five stations and a new site, from formulas so that no generator can change them."""
    hours, place = np.arange(24 * 8), np.arange(6)[:, None]
    wind = 2 + np.sin(hours / 5 + place)
    no2 = (10 + 3 * place) * (1 + 1 / wind) + np.sin(hours * (place + 1.0))
    grid = ("target", "time")
    return xr.Dataset(
        {"wind": (grid, wind), "NO2": (grid, no2), "O3": (grid, 80 - no2)}
        | {
            "lon": ("target", [0, 0.1, 0.2, 0.3, 0.4, 0.25]),
            "lat": ("target", 40 + place[:, 0] % 2 / 9),
        },
        {"target": list("abcdez"), "time": pd.date_range("2024-01-01", periods=192, freq="h")},
    )


def predictions(name):
    model, data = zsr.load_model(SAMPLES / name), sites()
    new = data.sel(target=["z"]).drop_vars(["NO2", "O3"])
    readings = data.drop_sel(target="z") if name.startswith(("network", "idw")) else None
    found = model.predict_interval(new, readings=readings).sel(target="z")
    return {variable: found[variable].values[[30, 40, 50]] for variable in found}


@pytest.mark.parametrize("name", EXPECTED.index.unique("sample"))
def test_a_sample_predicts_as_it_did(name):
    found, expected = predictions(name), EXPECTED.loc[name]
    assert list(found) == list(expected.index)
    np.testing.assert_allclose(list(found.values()), expected, rtol=1e-7, equal_nan=False)


def test_a_campaign_and_a_tuning_of_format_2_are_kept():
    model, data = zsr.load_model(SAMPLES / "network-auto-2.zsr"), sites()
    assert len(model.tuning_) == 2
    with pytest.raises(ValueError, match="no new reading"):
        model.update(data.isel(time=slice(48)))


def test_a_result_of_format_2_scores_as_it_did():
    result = zsr.load_result(SAMPLES / "result-2.zsr", sites())
    assert result.scores().RMSE["overall"] == pytest.approx(7.66161593, rel=1e-6)

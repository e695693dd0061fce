"""Models saved in each format still load, and predict what they did when they were saved."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zsr_dask as zsr

SAMPLES = Path(__file__).parents[1] / "samples"
EXPECTED = pd.read_csv(SAMPLES / "predictions.csv", index_col=["sample", "variable"])
PERIODS = json.loads((SAMPLES / "periods-2.json").read_text())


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
    with pytest.raises(ValueError, match="can only predict"):
        model.update(data.isel(time=slice(48)))


def test_a_station_effect_of_format_2_learns_from_a_campaign_and_ranks_sites(tmp_path):
    model, site = zsr.load_model(SAMPLES / "effect-2.zsr"), sites().sel(target=["z"])
    model.update(site).save(tmp_path / "model.zsr")
    found = zsr.load_model(tmp_path / "model.zsr").predict(sites())
    np.testing.assert_allclose(found.mean("time"), sites().NO2.mean("time"), rtol=0.02)
    assert model.rank_sites(sites(), 1).index.tolist() == ["z"]


@pytest.mark.parametrize("name", ["network-1.zsr", "conditional-1.zsr"])
def test_a_migrated_sample_can_be_saved_again(name, tmp_path):
    model, data = zsr.load_model(SAMPLES / name), sites().assign(traffic=sites().lon)
    data.attrs["timezone"] = "UTC"
    model.save(tmp_path / name)
    xr.testing.assert_identical(zsr.load_model(tmp_path / name).predict(data), model.predict(data))


@pytest.mark.parametrize("name", ["effect-2.zsr", "conditional-1.zsr"])
def test_a_sample_that_kept_its_time_step_refuses_days_for_hours(name):
    with pytest.raises(ValueError, match="trained on hours"):
        zsr.load_model(SAMPLES / name).predict(sites().isel(time=slice(0, None, 24)))


@pytest.mark.parametrize(("version", "rmse"), [(2, 7.66161593), (3, 8.33900093)])
def test_a_result_scores_as_it_did(version, rmse):
    result = zsr.load_result(SAMPLES / f"result-{version}.zsr", sites())
    assert result.scores().RMSE["overall"] == pytest.approx(rmse, rel=1e-6)


def test_a_model_with_no_time_predicts_as_it_did():
    site = sites()[["lon", "lat"]].sel(target=["z"])
    found = zsr.load_model(SAMPLES / "table-3.zsr").predict_interval(site).sel(target="z")
    np.testing.assert_allclose(found.to_dataarray(), [27.6096104, 14.1961440, 47.0298328], 1e-6)


@pytest.mark.parametrize("name", PERIODS)
def test_a_station_effect_of_format_2_gives_its_intervals_for_every_period(name):
    """At a station, at a site that some of them were updated with, and at a new site."""
    model, data = zsr.load_model(SAMPLES / name), sites()
    month = pd.date_range("2024-01-01", periods=744, freq="h")
    long = data.isel(time=np.arange(744) % 192).assign_coords(time=month)

    def at(data):
        bare = data.drop_vars(["NO2", "O3"]).sel(target=["a", "z", "z"])
        readings = data.drop_sel(target="z") if name.startswith("network") else None
        return {"X": bare.assign_coords(target=["a", "z", "new"]), "readings": readings}

    found = {
        "hour": model.predict_interval(**at(data)).isel(time=40),
        "day": model.predict_interval(**at(data), period="day").isel(time=2),
        "max8h": model.predict_interval(**at(data), period="max8h").isel(time=2),
        "count": model.expected_exceedances(**at(data), threshold=35, level=0.8),
        "month": model.predict_interval(**at(long), period="month").isel(time=0),
    }
    for period, expected in PERIODS[name].items():
        np.testing.assert_allclose(
            found[period].to_dataarray(), expected, 1e-6, 1e-8, False, period
        )

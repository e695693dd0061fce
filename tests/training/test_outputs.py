import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zsr_dask as zsr
from tests.networks import FEATURES, SIDE
from zsr_dask.data.loading import _Loader

GRID = {"C": [1e-4, 1]}


@pytest.fixture(scope="module")
def data(small_network):
    """O3 has other gaps than NO2, and one station without it."""
    small_network = small_network.isel(time=slice(None, None, 5))
    ozone = (3 * small_network.temperature + small_network.traffic).where(small_network.rain < 1)
    ozone[4] = np.nan
    return small_network.assign(O3=ozone + np.random.default_rng(0).normal(size=ozone.shape))


@pytest.mark.parametrize("extra", [[], [zsr.NetworkReadings()]])
def test_each_output_gets_the_result_that_it_would_alone(data, extra):
    def run(y):
        problem = zsr.Problem(data, y, FEATURES + extra, SIDE)
        return zsr.cross_validate(zsr.DSIL(loss="squared", side_scale=1), problem, GRID)

    both = run(["NO2", "O3"])
    for y in both:
        alone = run(y)
        pd.testing.assert_frame_equal(both[y].folds, alone.folds, rtol=1e-9)
        np.testing.assert_allclose(both.predictions[y], alone.predictions)
    assert both.folds.output.tolist() == ["NO2"] * 3 + ["O3"] * 3
    assert both.relative_mse == pytest.approx(both.folds.relative_mse.mean())


def test_outputs_share_one_reading(data, monkeypatch):
    loads, load = [], _Loader.__call__
    monkeypatch.setattr(_Loader, "__call__", lambda self: loads.append(1) or load(self))
    problem = zsr.Problem(data.drop_isel(target=4), ["NO2", "O3"], FEATURES, SIDE)
    zsr.search(zsr.DSIL(loss="squared", side_scale=1), problem, GRID)
    assert len(loads) == 1


def test_one_model_predicts_and_saves_every_output(data, client, tmp_path):
    problem = zsr.Problem(data, ["NO2", "O3"], FEATURES, SIDE)
    model = zsr.DSIL(0.1).fit(problem, client)
    alone = zsr.DSIL(0.1).fit(zsr.Problem(data, "O3", FEATURES, SIDE))
    np.testing.assert_allclose(model.predict(data).O3, alone.predict(data), atol=1e-3)
    with pytest.raises(AttributeError, match=r"outputs_\['NO2'\]"):
        model.coef_  # noqa: B018

    best = zsr.calibrate(zsr.search(zsr.DSIL(loss="squared"), problem, GRID).best_model, problem)
    best.save(tmp_path / "m.zsr")
    found = zsr.load_model(tmp_path / "m.zsr").predict_interval(data)
    xr.testing.assert_identical(found, best.predict_interval(data))
    assert list(found) == ["NO2", "NO2_lower", "NO2_upper", "O3", "O3_lower", "O3_upper"]


def test_an_output_without_readings_is_named(data):
    with pytest.raises(ValueError, match="both 'O3' and every feature"):
        zsr.DSIL().fit(zsr.Problem(data.assign(O3=data.O3 * np.nan), ["NO2", "O3"], FEATURES))


def test_intervals_exceedances_and_applicability_come_by_output(data):
    problem = zsr.Problem(data.isel(time=slice(120)), ["NO2", "O3"], FEATURES, SIDE)
    model = zsr.ConditionalDSIL(1, 10, kernel_s="rbf", bandwidth_x=3, relevance=0, side_scale=1)
    result = zsr.cross_validate(model, problem, cv=zsr.ZeroShotKFold(2, "1D"))
    scores = result.exceedance_scores({"O3": 30})
    pd.testing.assert_frame_equal(scores.loc["O3", 30], result["O3"].exceedance_scores(30))

    model = zsr.DSIL(loss="squared")
    result = zsr.cross_validate(model, problem, cv=zsr.ZeroShotKFold(2, "1D"))
    np.testing.assert_array_equal(result.intervals().O3_upper, result["O3"].intervals().upper)
    table = model.fit(problem).applicability(data)
    pd.testing.assert_frame_equal(table.loc["O3"], model.outputs_["O3"].applicability(data))

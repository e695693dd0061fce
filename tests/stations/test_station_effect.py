"""What a station effect gives a model."""

import numpy as np
import pytest
import xarray as xr
from sklearn.tree import DecisionTreeRegressor

import zsr_dask as zsr

pytestmark = pytest.mark.filterwarnings("ignore:Outside the area")


def planted(count, effect, descriptors=1, steps=200, seed=0):
    """Each station reads 50, plus 3x, plus `effect` of its description, plus noise."""
    rng = np.random.default_rng(seed)
    x, side = rng.normal(size=(count, steps, 1)), rng.normal(size=(count, descriptors))
    y = 50 + 3 * x[..., 0] + effect(side, rng)[:, None] + rng.normal(size=(count, steps))
    return zsr.Problem.from_arrays(x, side, y).data


def held_out(data, count):
    side = [name for name in data if name.startswith("s")]
    problem = zsr.Problem(data.isel(target=slice(count)), "y", ["x0"], side)
    new = data.isel(target=slice(count, None))
    return zsr.DSIL(loss="squared").fit(problem).predict_interval(new), new.y


@pytest.mark.parametrize("descriptors", [1, 200])
def test_a_description_that_tells_is_used(descriptors):
    data = planted(100, lambda side, _: 5 * np.tanh(side[:, 0]), descriptors)
    found, true = held_out(data, 80)
    assert ((found.prediction - true) ** 2).mean() < 1.3


def test_one_that_tells_nothing_is_ignored_and_the_sites_own_error_is_covered():
    found, true = held_out(planted(240, lambda side, rng: 5 * rng.normal(size=len(side)), 3), 40)
    assert found.prediction.mean("time").std() < 1
    assert 0.82 < ((found.lower <= true) & (true <= found.upper)).mean() < 0.96


def test_two_stations_give_a_sound_prediction_and_a_wide_interval():
    found, true = held_out(planted(30, lambda side, _: 5 * side[:, 0], 4), 2)
    assert abs(found.prediction.mean("time") - 50).max() < 10
    assert ((found.lower <= true) & (true <= found.upper)).mean() > 0.5


def test_a_training_station_is_predicted_with_its_own_effect():
    data = planted(8, lambda side, rng: 5 * rng.normal(size=len(side)))
    model = zsr.DSIL(loss="squared").fit(zsr.Problem(data, "y", ["x0"], ["s0"]))
    xr.testing.assert_allclose(
        model.predict(data).mean("time").variable, data.y.mean("time").variable, atol=0.2
    )


def test_a_model_that_learns_its_rows_by_heart_still_gets_honest_intervals():
    data = planted(60, lambda side, rng: 3 * side[:, 0] + rng.normal(size=len(side)))
    problem = zsr.Problem(data.isel(target=slice(20)), "y", ["x0"], ["s0"])
    new = data.isel(target=slice(20, None))
    found = zsr.StationEffect(DecisionTreeRegressor()).fit(problem).predict_interval(new)
    assert 0.84 < ((found.lower <= new.y) & (new.y <= found.upper)).mean() < 0.96
    assert (found.prediction - new.y).mean("time").std() < 1.4


def test_a_grid_names_the_parameters_of_the_model_inside():
    problem = zsr.Problem(planted(6, lambda side, _: side[:, 0]), "y", ["x0"], ["s0"])
    model = zsr.StationEffect(DecisionTreeRegressor())
    assert zsr.search(model, problem, {"max_depth": [1, 5]}).best_params == {"max_depth": 5}


def test_a_model_inside_is_saved_with_its_own_parameters(tmp_path):
    data = zsr.synthetic_network(4, days=3)
    model = zsr.StationEffect(zsr.IDW(power=1)).fit(zsr.Problem(data, "NO2"))
    model.save(tmp_path / "model.zsr")
    xr.testing.assert_allclose(
        zsr.load_model(tmp_path / "model.zsr").predict(data), model.predict(data)
    )

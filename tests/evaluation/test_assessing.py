"""Validating as an assessment does: whole stations, borrowed weather, and no faulty readings."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zsr_dask as zsr
from zsr_dask.data.omitting import without_faults

MODEL = zsr.DSIL(loss="squared", side_scale=0.3)


@pytest.fixture(scope="module")
def problem():
    return zsr.Problem(zsr.synthetic_network(6, days=4), "NO2", ["wind_speed"], ["traffic"])


@pytest.mark.parametrize("kind", [zsr.ZeroShotKFold, zsr.LeaveOneTargetOut, zsr.SpatialKFold])
def test_whole_stations_are_held_out_at_all_times(problem, kind):
    folds = kind(time_block="all").split(problem)
    assert sorted(np.concatenate([fold.test_targets for fold in folds])) == list(range(6))
    for fold in folds:
        assert len(fold.train_times) == len(fold.test_times) == 96
        assert not {*fold.train_targets} & {*fold.test_targets}
    with pytest.raises(ValueError, match="holds out no times"):
        kind(time_block="all", forward=True)


def test_held_out_stations_get_the_weather_of_their_folds_training(problem, tmp_path):
    cv, data = zsr.ZeroShotKFold(2, "all"), problem.data
    result = zsr.cross_validate(MODEL, problem, cv=cv, borrow_weather=True)
    fold = cv.split(problem)[0]
    train, test = data.isel(target=fold.train_targets), data.isel(target=fold.test_targets)
    weather = zsr.sample_stations(train[["wind_speed", "lon", "lat"]], test[["lon", "lat"]])
    expected = result.models[0].predict(test.assign(wind_speed=weather.wind_speed)).compute()
    assert not np.allclose(weather.wind_speed, test.wind_speed, equal_nan=True)
    assert result.folds.mse[0] == pytest.approx(((expected - test.NO2) ** 2).mean())
    assert "Weather is borrowed" in repr(result)
    assert result.importance().importance.notna().all()
    result.save(tmp_path / "result.zsr")
    loaded = zsr.load_result(tmp_path / "result.zsr", data)
    np.testing.assert_allclose(loaded.predictions[fold.test_targets], expected)
    with pytest.raises(ValueError, match="traffic"):
        zsr.cross_validate(MODEL, problem, cv=cv, borrow_weather=["traffic"])


@pytest.mark.parametrize("lazy", [False, True])
def test_the_periods_of_faults_are_left_out(problem, lazy):
    data, time = problem.data, problem.time
    faults = pd.DataFrame(
        {
            "suspect": [True, True, True, False],
            "fault": ["step", "stuck", "drift", "none"],
            "since": [time[5], time[20], time[90], None],
            "until": [time[10], time[22], None, None],
        },
        problem.targets[[1, 1, 4, 0]],
    )
    expected = data.copy(deep=True)
    expected.NO2[1, 5:10] = expected.NO2[1, 20:23] = expected.NO2[4, 90:] = np.nan
    masked = without_faults(data.chunk(target=2) if lazy else data, faults, ["NO2"])
    assert bool(masked.NO2.chunks) == lazy
    xr.testing.assert_identical(masked.compute(), expected)


def test_a_stores_variable_keeps_its_time_zone(problem, tmp_path):
    zsr.write_store(problem.data.assign_attrs(timezone="Asia/Taipei"), tmp_path / "store.zarr")
    no2 = zsr.open_store(tmp_path / "store.zarr").NO2
    local, stated, utc = (
        zsr.scores(no2, 2 * no2, "day", timezone=zone) for zone in (None, "Asia/Taipei", "UTC")
    )
    pd.testing.assert_frame_equal(local, stated)
    assert not local.equals(utc)

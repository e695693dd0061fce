import numpy as np
import pytest

from zsr_dask.data.compass import is_direction, to_degrees


def test_points_numbers_and_gaps_keep_their_shape():
    given = np.array([[" nne", "W ", "90", 12.5], [None, "", "Calm", np.nan]], object)
    np.testing.assert_array_equal(to_degrees(given), [[22.5, 270, 90, 12.5], [np.nan] * 4])


@pytest.mark.parametrize("dtype", ["U", "S", "T"])
def test_every_kind_of_text_array(dtype):
    assert to_degrees(np.array(["S", "NNW"], dtype)).tolist() == [180, 337.5]


def test_numbers_pass_through():
    assert to_degrees(np.array([10], "f4")).dtype == "f4"
    assert to_degrees(np.array([10])).tolist() == [10.0]


def test_other_text_is_named():
    with pytest.raises(ValueError, match="'NNX' is not a wind direction"):
        to_degrees(np.array(["N", "NNX"]))


@pytest.mark.parametrize(
    "name",
    [
        *["wd", "WD_HR", "WD10M", "HourlyWindDirection", "WIND_DIREC", "winddirection_10m", "DD"],
        *["Wind Direction - Resultant", "winddir", "WindDir_D1_WVT", "wind_deg", "drct", "MWD"],
        *["Windrichtung", "Dirección del viento", "风向", "wind_from_direction", "WDF2", "Dir"],
    ],
)
def test_a_name_that_says_direction(name):
    assert is_direction(name)


@pytest.mark.parametrize(
    "name",
    [
        *["wind_speed", "wd_std", "WindDir_SD1_WVT", "wind_dir_sin", "direct_radiation", "HDD"],
        *["dir_rad", "temp_deg", "crowd", "wd_qc", "wave_directional_spread", "wind_chill_deg"],
    ],
)
def test_a_name_that_does_not(name):
    assert not is_direction(name)


def test_attributes_outrank_the_name():
    assert is_direction("a", {"standard_name": "wind_from_direction"})
    assert is_direction("a", {"units": "degrees_true"})
    assert is_direction("a", {"units": "degree", "long_name": "Mean wave direction"})
    assert not is_direction("lat", {"units": "degrees_north"})
    assert not is_direction("WD", {"units": "m"})
    assert not is_direction("wd", {"is_direction": 0})

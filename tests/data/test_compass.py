import numpy as np
import pytest

from zsr_dask.data.compass import to_degrees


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

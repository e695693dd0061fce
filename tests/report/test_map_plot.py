import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import zsr_dask as zsr

# Around the origin of EPSG:3035, which is at 10° E, 52° N.
CELLS = zsr.grid_sites((4_320_000, 3_209_000, 4_323_000, 3_211_000), 1000, crs=3035)
MONTHS = pd.to_datetime(["2024-01-01", "2024-02-01"])


@pytest.fixture
def monthly():
    mean = xr.Variable(("target", "time"), np.arange(6.0)[:, None] + [10, 20]).chunk()
    parts = {"prediction": mean, "lower": mean * 0.5, "upper": mean + 1, "probability": mean / 50}
    coords = {"time": MONTHS, "date": ("time", MONTHS), "threshold": 40}
    data = CELLS.set_coords(["lon", "lat"]).assign(parts).assign_coords(coords)
    data = data.assign_coords(applicable=("target", np.arange(6) > 0))
    return data.assign_attrs(period="month", level=0.9, output="NO$_2$")


def test_a_map_shows_the_value_its_uncertainty_and_what_stations_measured(monthly):
    days = pd.date_range("2024-01-01", "2024-02-29")
    stations = xr.Dataset({"NO$_2$": (("target", "time"), [days.month * 7.0])}, {"time": days})
    stations = stations.assign(lon=("target", [10.0]), lat=("target", [52.0]))
    figure = zsr.plot_map(monthly, stations, time="2024-02", figure=Figure())
    value, width, chance = figure.axes[:3]
    february = np.array([[20, 21, 22], [23, 24, 25]])
    for ax, expected in (value, february), (width, february / 2 + 1), (chance, february / 50):
        np.testing.assert_allclose(ax.images[0].get_array(), expected)
        assert list(ax.images[0].get_extent()) == [4_320_000, 4_323_000, 3_209_000, 3_211_000]
    assert value.get_title() == r"Monthly mean of NO\$_2\$, 2024-02"
    assert width.get_title() == "Width of the 90% interval"
    assert chance.get_title().endswith("exceeds 40")
    hatching, *_, dots = value.collections
    np.testing.assert_allclose(dots.get_offsets(), [[4_321_000, 3_210_000]])
    assert dots.get_array().tolist() == [14]
    outline = hatching.get_paths()[0]
    assert outline.contains_points([(4320500, 3210500), (4321500, 3210500)]).tolist() == [1, 0]


def test_sites_off_a_grid_and_without_time_are_dots():
    sites = pd.DataFrame({"lon": [4, 4.13, 4.5], "lat": [51, 51.7, 51.2], "NO2": [1.0, 2, 3]})
    figure = zsr.plot_map(sites.rename_axis("target").to_xarray(), sites, figure=Figure())
    dots = figure.axes[0].collections[0]
    np.testing.assert_array_equal(np.c_[dots.get_offsets(), dots.get_array()], sites)
    figure.savefig(io.BytesIO(), dpi=20)


def test_an_unclear_choice_is_refused(monthly):
    with pytest.raises(ValueError, match="'2024-01', '2024-02' with time="):
        zsr.plot_map(monthly, figure=Figure())
    with pytest.raises(ValueError, match="Did you mean 'upper'"):
        zsr.plot_map(monthly, variable="uper", figure=Figure())

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from zsr_dask.io.grid import sample_grid
from zsr_dask.io.store import write_store

SITES = pd.DataFrame(
    {
        "station": ["Madrid", "London", "Suva", "Lima"],
        "lon": [-3.7, -0.13, 179.9, 282.97],
        "lat": [40.42, 51.51, -18.14, -12.05],
    }
)
HOURS = pd.date_range("2020-01-01", periods=3, freq="h")


def field(lon, lat):
    return np.sin(np.radians(lon) + 1) * np.cos(np.radians(lat)) + lat / 90


def grid_of(lon, lat):
    grid = xr.Dataset(coords={"longitude": lon, "latitude": lat, "valid_time": HOURS})
    height = field(grid.longitude, grid.latitude)
    warmth = height + xr.DataArray([0, 1, 2], dims="valid_time")
    return grid.assign(height=height, t2m=warmth.T.assign_attrs(units="K"))


@pytest.mark.parametrize("west", [0, -180])
@pytest.mark.parametrize("northward", [1, -1])
def test_a_smooth_field_is_recovered(west, northward):
    grid = grid_of(west + np.arange(0, 360, 0.5), np.arange(-90, 90.1, 0.5)[::northward])
    found = sample_grid(grid.chunk(valid_time=2), SITES)
    expected = field(SITES.lon, SITES.lat).to_numpy()
    assert found.target.values.tolist() == SITES.station.tolist()
    assert (found.t2m.dims, found.t2m.units) == (("target", "time"), "K")
    np.testing.assert_allclose(found.height, expected, atol=2e-5)
    np.testing.assert_allclose(found.t2m, expected[:, None] + [0, 1, 2], atol=2e-5)


def test_a_region_across_greenwich_has_an_outside():
    grid = grid_of(np.r_[0:6, 350:360].astype(float), np.arange(35.0, 60))
    found = sample_grid(grid, SITES[:2])
    np.testing.assert_allclose(found.height, field(SITES.lon, SITES.lat)[:2], atol=1e-4)
    with pytest.raises(ValueError, match=r"Outside the grid: 'Suva', 'Lima'.*179\.9.*350 to 5"):
        sample_grid(grid, SITES)
    with pytest.raises(ValueError, match=r"'London'.*lat 51\.51"):
        sample_grid(grid.sel(latitude=slice(None, 50)), SITES[:2])


def test_nothing_is_computed():
    grid = grid_of(np.arange(360.0), np.arange(-90.0, 91))
    with dask.config.set(scheduler=lambda *args, **kwargs: pytest.fail("computed")):
        found = sample_grid(grid, SITES)
    assert found.t2m.chunks
    assert found.height.chunks


def test_edges_sea_points_and_categories(file):
    lon, lat = np.array([0.1, 0.7], "f4"), [10.0, 11.0]
    grid = xr.Dataset({"land": (("lat", "lon"), [[1, 3], [np.nan, 7]])}, {"lon": lon, "lat": lat})
    sites = file("Site;Longitude;Latitude\nedge;0,7;11\ncoast;0,1;10,4\n")
    np.testing.assert_allclose(sample_grid(grid, sites).land, [7, 1], atol=1e-6)
    assert sample_grid(grid, sites, method="nearest").land.values.tolist() == [7, 1]


def test_the_result_can_be_appended_to_a_store(network, store, load):
    write_store(network.assign(lat=network.lon + 40), store)
    grid = grid_of(np.arange(10.0), np.arange(35.0, 50))
    write_store(sample_grid(grid, load(store)), store, append=True)
    expected = field(network.lon, network.lon + 40)
    np.testing.assert_allclose(load(store).t2m[:, 2], expected + 2, atol=1e-4)


@pytest.mark.parametrize(
    ("sites", "levels", "message"),
    [
        (SITES.assign(lat=[1, 2, None, 4]), 1, "no 'lat' for 'Suva'"),
        (SITES.drop(columns="lon"), 1, "with coordinates="),
        (SITES, 2, "dimension 'level'"),
    ],
)
def test_bad_input_is_named(sites, levels, message):
    grid = grid_of(np.arange(0.0, 360, 30), np.arange(-90.0, 91, 30)).expand_dims(level=levels)
    with pytest.raises(ValueError, match=message):
        sample_grid(grid, sites)


def test_the_sites_columns_can_be_named():
    grid = grid_of(np.arange(0.0, 360, 30), np.arange(-90.0, 91, 30))
    sites = SITES.set_axis([f"my {name}" for name in SITES], axis=1)
    found = sample_grid(grid, sites, site_column=sites.columns[0], coordinates=("my lon", "my lat"))
    assert found.equals(sample_grid(grid, SITES))

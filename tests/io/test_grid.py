import zipfile

import dask
import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from zsr_dask.io import grid as module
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


ALDER = pd.DataFrame({"station": ["Alder"], "lon": [4.05], "lat": [51.05]})


def uniform(values, start="2020-01-01", freq="h", name="tp", spacing=0.25, **attrs):
    field = np.broadcast_to(np.array(values, float)[:, None, None], (len(values), 2, 2))
    coords = {"time": pd.date_range(start, periods=len(values), freq=freq)}
    coords |= {"lat": [51, 51 + spacing], "lon": [4, 4 + spacing]}
    return xr.Dataset({name: (tuple(coords), field, attrs)}, coords)


def at_alder(grid, name="tp", **options):
    found = sample_grid(grid, ALDER, **options)[name][0].to_series().dropna().round(9)
    return {stamp.strftime("%d %H:%M"): value for stamp, value in found.items()}


def test_directions_go_round_the_circle_and_impossible_values_are_left_out():
    grid = uniform([0], name="x", spacing=0.1, standard_name="wind_from_direction")
    assert at_alder(grid.copy(data={"x": [[[350, 30], [990, np.nan]]]}), "x") == {"01 00:00": 10}
    grid = uniform([0], name="x", spacing=0.1)
    assert at_alder(grid.copy(data={"x": [[[10, 30], [-9999, -9999]]]}), "x") == {"01 00:00": 20}
    grid = uniform([0], name="x", spacing=0.1, valid_range=[0, 100])
    assert at_alder(grid.copy(data={"x": [[[10, 30], [500, -1]]]}), "x") == {"01 00:00": 20}


@pytest.mark.parametrize("attrs", [{"units": "m"}, {"GRIB_stepType": "accum"}])
def test_era5s_rain_belongs_to_the_hour_before_its_stamp(attrs):
    grid = uniform([1, 2, 0], "2020-01-01 05:00", **attrs)
    grid["t2m"] = grid.tp.drop_attrs()
    assert at_alder(grid) == {"01 04:00": 1, "01 05:00": 2, "01 06:00": 0}
    assert at_alder(grid, "t2m") == at_alder(grid, accumulated="none")
    assert at_alder(grid, "t2m", accumulated={"t2m": "hour"}) == at_alder(grid)


@pytest.mark.parametrize("spacing", [0.1, 0.25])
def test_era5_lands_running_totals_become_hours(spacing):
    rain = np.random.default_rng(0).integers(0, 4, (2, 24))
    grid = uniform([9, *rain.cumsum(1).ravel()], spacing=spacing, units="m")
    found = at_alder(grid)
    assert (next(iter(found)), list(found.values())) == ("01 00:00", rain.ravel().tolist())
    hourly = uniform(rain.ravel(), "2020-01-01 01:00", spacing=spacing, units="m")
    assert at_alder(hourly) == found


def test_daily_totals_need_the_users_word():
    grid = uniform([1, 2], "2020-01-02", "D", units="m")
    with pytest.raises(ValueError, match="accumulated="):
        at_alder(grid)
    assert at_alder(grid, accumulated="day") == {"01 00:00": 1, "02 00:00": 2}


def test_time_bounds_outrank_the_name():
    grid = uniform([1, 2], "2020-01-01 01:30", "3h", units="m")
    grid["ends"] = grid.time + xr.DataArray(pd.to_timedelta([-90, 90], "min"), dims="nv")
    grid.time.attrs["bounds"] = "ends"
    assert at_alder(grid) == {"01 00:00": 1, "01 03:00": 2}


def test_the_steps_of_forecasts_are_laid_end_to_end():
    steps = pd.to_timedelta([0, 6], "h")
    runs = uniform([1, 3], freq="12h", name="t2m") + xr.DataArray([0, 1], {"step": steps})
    assert at_alder(runs, "t2m") == {"01 00:00": 1, "01 06:00": 2, "01 12:00": 3, "01 18:00": 4}
    with pytest.raises(ValueError, match="several values for 2020-01-01 12:00"):
        at_alder(runs.assign_coords(step=2 * steps), "t2m")
    one = runs.isel(time=0).assign_coords(valid_time=("step", runs.time.values[0] + steps))
    assert at_alder(one.assign(tp=one.t2m.assign_attrs(GRIB_stepType="accum"))) == {"01 00:00": 1}


def test_a_store_in_a_half_hour_zone_gets_weather_on_its_own_hours():
    time = pd.date_range("2020-01-01 00:30", periods=3, freq="h")
    stations = ALDER.set_index("station").rename_axis("target").to_xarray().assign_coords(time=time)
    found = sample_grid(uniform([0, 2, 4, 6], name="t2m"), stations)
    np.testing.assert_array_equal(found.time, time)
    np.testing.assert_allclose(found.t2m, [[1, 3, 5]])


def totals(spacing=0.1, **hours):
    parts = (
        uniform(values, "2020-01-01 01:00", "h", name, spacing, GRIB_stepType="accum")
        for name, values in hours.items()
    )
    return xr.Dataset({name: part[name] for name, part in zip(hours, parts, strict=True)})


SUN = np.sin(np.clip(np.arange(1, 25) - 6, 0, 12) / 12 * np.pi).round(3)


@settings(max_examples=8)
@given(
    st.integers(0, 99),
    st.booleans(),
    st.sampled_from([0.1, 0.25]),
    st.sampled_from(["ssrd", "sshf"]),
)
def test_one_variable_settles_whether_all_totals_run_on(seed, running, spacing, witness):
    rain = np.zeros((3, 24))
    rain[2, -1] = np.random.default_rng(seed).integers(1, 9)  # It could be of either kind.
    hours = {"tp": rain, witness: np.tile(SUN if witness == "ssrd" else 0.1 - SUN, (3, 1))}
    given = {name: (v.cumsum(1) if running else v).ravel() for name, v in hours.items()}
    found = sample_grid(totals(spacing, **given), ALDER)
    for name, expected in hours.items():
        np.testing.assert_allclose(found[name][0], expected.ravel(), atol=1e-9)


def test_noise_in_one_total_does_not_outweigh_another_that_restarts_daily():
    noise = np.random.default_rng(0).random(120) * 1e-5
    found = sample_grid(totals(0.25, sf=noise, ssrd=np.tile(SUN.cumsum(), 5)), ALDER)
    np.testing.assert_allclose(found.ssrd[0], np.tile(SUN, 5), atol=1e-9)


def test_rain_after_a_dry_fortnight_still_settles_it():
    rain = np.zeros(24 * 20)
    rain[400:405] = [1, 3, 3, 2, 1]
    np.testing.assert_allclose(sample_grid(totals(tp=rain), ALDER).tp[0], rain)


def test_coarse_steps_keep_totals_beside_the_other_variables():
    grid = uniform([1, 3, 2, 5], freq="6h", units="m")
    grid["t2m"] = grid.tp.drop_attrs()
    assert at_alder(grid) == at_alder(grid, "t2m")
    grid["ends"] = grid.time + xr.DataArray(pd.to_timedelta([-3, 3], "h"), dims="nv")
    grid.time.attrs["bounds"], grid.t2m.attrs["cell_methods"] = "ends", "time: point"
    with pytest.raises(ValueError, match="no time in common"):
        at_alder(grid)
    with pytest.raises(ValueError, match="no whole step"):
        at_alder(uniform([1, 2], "2020-01-01 12:00", "D", units="m"), accumulated="day")


def static(values, dtype, **attrs):
    values = np.array(values, dtype)
    axes = {"lat": 51 + 0.1 * np.arange(len(values)), "lon": 4 + 0.1 * np.arange(values.shape[1])}
    return xr.Dataset({"land": (tuple(axes), values, attrs)}, axes)


@pytest.mark.parametrize(
    ("dtype", "code"),
    [("u2", 65535), ("i2", 32767), ("i2", -9999), ("f4", 9999), ("f4", 1e20), ("f4", 9.96921e36)],
)
def test_an_undeclared_fill_value_is_a_gap(dtype, code):
    grid = static([[500, code], [520, code]], dtype)
    assert sample_grid(grid, ALDER).land.values == pytest.approx([510])
    assert sample_grid(grid, ALDER.assign(lon=4.09), method="nearest").land.isnull().all()


@pytest.mark.parametrize("values", [[99999, 99000], [2e20, 3e20]])
def test_a_high_value_among_its_like_is_kept(values):
    found = sample_grid(static([values, values], float), ALDER)
    assert found.land.values == pytest.approx([np.mean(values)])


def tiff(path, values, colours=None, scale=1.0):
    place = {"crs": "EPSG:4326", "transform": rasterio.Affine(0.1, 0, 4, 0, -0.1, 51.1)}
    with rasterio.open(
        path, "w", "GTiff", *values.shape[::-1], 1, dtype=values.dtype, **place
    ) as file:
        file.write(values, 1)
        file.scales = [scale]
        if colours:
            file.write_colormap(1, colours)
    return path


def test_a_fill_value_is_known_before_it_is_scaled(tmp_path):
    path = tiff(tmp_path / "land.tif", np.array([[5000, 65535]], "u2"), scale=0.1)
    assert sample_grid(path, ALDER.assign(lon=4.1)).land.values == pytest.approx([500])


def test_classes_become_text_and_quantities_do_not(tmp_path):
    cover, sites = np.tile([44, 2], (4, 2)), ALDER.assign(lon=4.02, lat=51.02)
    coloured = tiff(tmp_path / "land.tif", np.array([[44, 2], [3, 4]], "u1"), {44: (0, 0, 255)})
    (tmp_path / "plain").mkdir()
    for grid, options, expected in [
        (coloured, {"method": "nearest"}, "44"),
        (coloured, {"classes": False}, pytest.approx(0.7 * 44 + 0.3 * 3)),
        (tiff(tmp_path / "plain/land.tif", cover.astype("i2")), {"method": "nearest"}, "44"),
        (static(cover, "f4"), {"classes": True}, "44"),
        (static(cover, "u1", flag_values=[2, 44]), {}, "44"),
        (static(cover, "u1", units="%"), {"method": "nearest"}, 44),
        (static(44 + np.arange(16).reshape(4, 4), "u1"), {"method": "nearest"}, 44),
    ]:
        assert sample_grid(grid, sites, **options).land.values.tolist() == [expected]
    assert sample_grid(static(cover * np.nan, float), sites, classes=True).land.isnull().all()
    with pytest.raises(ValueError, match="whole numbers"):
        sample_grid(static(cover / 8, float), sites, classes=True)


def test_the_climate_data_stores_zip_is_one_grid(tmp_path, monkeypatch):
    def zipped(*parts):
        with zipfile.ZipFile(path := tmp_path / "era5.nc", "w", zipfile.ZIP_DEFLATED) as archive:
            for number, part in enumerate(parts):
                part.assign_coords(expver=number).to_netcdf(tmp_path / "part.nc")
                archive.write(tmp_path / "part.nc", f"data_{number}.nc")
        return path

    rain, warmth = uniform([1, 2, 0], units="m"), uniform([5, 6, 7], name="t2m")
    found = sample_grid(zipped(rain, warmth), ALDER)
    xr.testing.assert_identical(found, sample_grid(rain.assign(t2m=warmth.t2m), ALDER))
    with pytest.raises(ValueError, match="differ in their points, times"):
        sample_grid(path := zipped(rain, warmth.isel(time=[0])), ALDER)
    monkeypatch.setattr(module, "MAX_ZIP_BYTES", 100)
    with pytest.raises(ValueError, match="Unzip it"):
        sample_grid(path, ALDER)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match="complete"):
        sample_grid(path, ALDER)

import json
import subprocess

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import zsr_dask as zsr
from tests.deploy.programs import program
from zsr_dask._files import filesystem
from zsr_dask.io import export, maps, parts, points

pytest_plugins = ["tests.s3_server"]
pytestmark = pytest.mark.filterwarnings("ignore:Use `@` matmul")
CELLS = zsr.grid_sites((-0.3, 51.3, 0.2, 51.7), 0.1)
YEARS = pd.to_datetime(["2020-12-31 16:00", "2021-12-31 16:00"])


def field(lon, lat):
    return 100 * (lon % 7) + lat


def on(cells):
    return field(cells.lon, cells.lat).assign_coords(lon=cells.lon, lat=cells.lat).rename("NO2")


@pytest.fixture
def annual():
    """Two years' means with their intervals, lazy, as a model gives them."""
    mean = on(CELLS) + xr.DataArray([0, 1000], {"time": YEARS})
    mean[3, 0] = np.nan
    mean = mean.assign_attrs(units="µg/m3").chunk(target=7)
    found = xr.Dataset({"prediction": mean, "lower": mean - 5, "upper": mean + 5})
    return found.assign_attrs(period="year", level=0.9).assign_coords(
        applicable=("target", CELLS.lon.values < 0.1),
        date=("time", pd.to_datetime(["2021", "2022"])),
    )


@pytest.fixture
def in_small_parts(monkeypatch):
    monkeypatch.setattr(parts, "_COMPUTED", 16)
    monkeypatch.setattr(points, "_ROWS", 6)
    monkeypatch.setattr(maps, "_WRITTEN", 50)
    monkeypatch.setattr(export, "_CHUNK_VALUES", 6)


def sampled(path, sites):
    with rasterio.open(path) as file:
        values = np.array(list(file.sample(zip(sites.lon.values, sites.lat.values, strict=True))))
        return pd.DataFrame(values, columns=file.descriptions)


def test_cells_cover_the_area_and_sort_in_their_order():
    cells = zsr.grid_sites((0, 0, 1.25, 0.3), (0.1, 0.15))
    np.testing.assert_allclose(cells.lon, np.tile(np.arange(0.05, 1.3, 0.1), 2))
    np.testing.assert_allclose(cells.lat, np.repeat([0.225, 0.075], 13))
    assert cells.get_index("target").is_monotonic_increasing


@pytest.mark.parametrize(
    ("bounds", "resolution", "message"),
    [
        ((5, 51, 4, 52), 0.1, "West must be less"),
        ((22, 120, 25, 122), 0.1, "not .west, south"),
        ((4, 51, 5), 0.1, "four numbers"),
        ((4, 51, 5, 52), 0, "above 0"),
        ((4, 51, 5, 52), 1000, "in degrees"),
        ((4, 51, 5, 52), 1e-9, "limit is 4,000,000"),
    ],
)
def test_a_mistaken_area_is_refused(bounds, resolution, message):
    with pytest.raises(ValueError, match=message):
        zsr.grid_sites(bounds, resolution)


@settings(max_examples=20)
@given(
    west=st.sampled_from([-180, -0.2, 116.3, 179.9, 359]),
    resolution=st.sampled_from([0.05, 1 / 120, 0.1]),
    shape=st.tuples(st.integers(1, 9), st.integers(2, 9)),
    seed=st.integers(0, 9),
)
def test_a_geotiff_finds_its_grid_from_rounded_positions_in_any_order(
    tmp_path, west, resolution, shape, seed
):
    bounds = (west, -33, west + shape[0] * resolution, -33 + shape[1] * resolution)
    cells = zsr.grid_sites(bounds, resolution)
    values = on(cells).assign_coords(lon=((cells.lon + 180) % 360 - 180).round(4))
    order = np.random.default_rng(seed).permutation(len(values))
    zsr.write_predictions(values[order], tmp_path / "map.tif", overwrite=True)
    with rasterio.open(tmp_path / "map.tif") as file:
        np.testing.assert_allclose(file.read(1), values.values.reshape(shape[::-1]), rtol=1e-6)
        shift = [360, 0, 360, 0] if west == 359 else 0
        np.testing.assert_allclose(file.bounds, np.subtract(bounds, shift), atol=2e-4)


def test_a_geotiff_has_the_value_then_the_interval_then_the_flag(annual, tmp_path, in_small_parts):
    zsr.write_predictions(annual[["lower", "prediction"]].drop_isel(target=6), tmp_path / "a.tif")
    found = sampled(tmp_path / "a.tif", CELLS)
    assert list(found) == [
        *(f"{name} {year}" for name in ("prediction", "lower") for year in (2021, 2022)),
        "applicable",
    ]
    assert found.loc[6].isna().all()
    expected = np.c_[annual.prediction, annual.lower, annual.applicable]
    np.testing.assert_allclose(found.drop(6), np.delete(expected, 6, axis=0), rtol=1e-6)


def test_an_empty_first_year_is_not_the_first_band(annual, tmp_path):
    zsr.write_predictions(annual.where(annual.time > YEARS[0]), tmp_path / "a.tif")
    assert list(sampled(tmp_path / "a.tif", CELLS))[:2] == ["prediction 2022", "lower 2022"]


def test_each_threshold_becomes_a_band(annual, tmp_path):
    chances = annual.prediction.isel(time=1) / xr.DataArray([2e3, 4e3], {"threshold": [40.0, 12.5]})
    zsr.write_predictions(chances.rename("above"), tmp_path / "a.tif")
    found = sampled(tmp_path / "a.tif", CELLS)
    np.testing.assert_allclose(found["above_12.5 2022-01-01"], chances[:, 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "name", "message"),
    [
        (lambda a: a.isel(target=[0, 6, 13]), "a.tif", "regular grid"),
        (lambda a: a.assign_coords(lon=np.exp(3 * a.lon)), "a.tif", "regular grid"),
        (lambda a: xr.concat([a, a], "target"), "a.tif", "one cell"),
        (lambda a: a.drop_vars("lon"), "a.tif", "needs each site's `lon`"),
        (lambda a: a.drop_vars("lat"), "a.geojson", "needs each site's `lon`"),
        (lambda a: a.chunk().expand_dims(time=70_000), "a.tif", "at most 65,535 bands"),
        (lambda a: a.chunk().expand_dims(time=70_000), "a.geojson", "1,400,000 points"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, change, name, message):
    with pytest.raises(ValueError, match=message):
        zsr.write_predictions(change(on(CELLS)), tmp_path / name)
    assert not list(tmp_path.iterdir())


def read_table(path):
    if path.suffix == ".geojson":
        features = json.loads(path.read_text("utf-8"))["features"]
        table = pd.DataFrame([feature["properties"] for feature in features])
        places = [feature["geometry"]["coordinates"] for feature in features]
        np.testing.assert_array_equal(places, table[["lon", "lat"]])
        return table
    if path.suffix in (".nc", ".zarr"):
        options = {"consolidated": False, "engine": "zarr"} if path.suffix == ".zarr" else {}
        data = xr.load_dataset(path, **options).drop_dims("bounds", errors="ignore")
        return data.to_dataframe(data.prediction.dims).reset_index()
    if path.suffix == ".csv":
        return pd.read_csv(path)
    layer = (geopandas.read_file if path.suffix == ".gpkg" else geopandas.read_parquet)(path)
    np.testing.assert_allclose(layer.to_crs(4326).get_coordinates(), layer[["lon", "lat"]])
    return pd.DataFrame(layer.drop(columns="geometry"))


@pytest.mark.parametrize("ending", [".csv", ".parquet", ".gpkg", ".geojson", ".nc", ".zarr"])
@pytest.mark.parametrize("timed", [True, False])
def test_every_format_holds_the_values_with_or_without_time(
    annual, tmp_path, in_small_parts, ending, timed
):
    annual = annual.assign_coords(in_range=(annual.prediction > 300).variable)
    annual = annual.assign_coords(target=[f"[{number}]" for number in range(20)])
    data = annual if timed else annual.isel(time=0, drop=True)
    zsr.write_predictions(data, path := tmp_path / f"a{ending}")
    found, expected = read_table(path), data.to_dataframe(data.prediction.dims).reset_index()
    for name in ("time", "date") if timed else ():
        found[name] = pd.to_datetime(found[name], utc=True).dt.tz_convert(None)
    pd.testing.assert_frame_equal(found, expected, check_like=True, check_dtype=False)
    assert found.applicable.dtype == found.in_range.dtype == bool


def test_netcdf_is_cf_that_ingest_reads(network, tmp_path, read):
    zsr.write_predictions(network.NO2.assign_coords(lon=network.lon), tmp_path / "a.nc")
    found = read(tmp_path / "a.nc")
    xr.testing.assert_equal(found.NO2, network.NO2)
    assert found.NO2.units == "µg/m3"


@pytest.mark.parametrize("ending", [".parquet", ".gpkg", ".geojson", ".nc", ".tif"])
def test_a_failed_write_keeps_the_old_file(annual, tmp_path, ending):
    zsr.write_predictions(annual, path := tmp_path / f"a{ending}")
    before, lazy = path.read_bytes(), annual.prediction
    broken = lazy.copy(data=lazy.data.map_blocks(lambda _: 1 / 0, meta=lazy.values))
    with pytest.raises(ZeroDivisionError):
        zsr.write_predictions(broken, path, overwrite=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_overwriting_leaves_no_old_pyramids_or_statistics(tmp_path):
    zsr.write_predictions(on(CELLS), path := tmp_path / "a.tif")
    with rasterio.Env(TIFF_USE_OVR=True), rasterio.open(path, "r+") as file:
        file.build_overviews([2])
    with rasterio.open(path) as file:
        file.stats(indexes=1)
    assert len(list(tmp_path.iterdir())) == 3
    zsr.write_predictions(on(CELLS) + 1, path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("ending", [".parquet", ".tif"])
def test_a_map_goes_to_s3(annual, s3, tmp_path, ending):
    for path in (url := s3.url("map") + ending), tmp_path / f"a{ending}":
        zsr.write_predictions(annual, path)
    files, name = filesystem(url)
    assert files.cat_file(name) == path.read_bytes()


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("ending", export.ENDINGS[:-1])
def test_each_chunk_is_computed_once_for_all_variables(tmp_path, in_small_parts, ending, timed):
    calls = []

    def spread(block):
        calls.append(len(block))
        return block[..., None] + [0, -5, 5, 0.5]

    mean = on(CELLS).expand_dims(time=YEARS, axis=1) if timed else on(CELLS)
    mean = mean.copy(data=mean.variable.chunk({"target": 3}).data)
    chunks, meta = (*mean.chunks, (4,)), np.empty((0,) * (mean.ndim + 1))
    values = mean.data.map_blocks(spread, chunks=chunks, new_axis=mean.ndim, meta=meta)
    names = ["prediction", "lower", "upper", "probability"]
    data = xr.Dataset({name: mean.copy(data=values[..., n]) for n, name in enumerate(names)})
    zsr.write_predictions(data, tmp_path / f"a{ending}")
    assert sorted(calls) == [2, 3, 3, 3, 3, 3, 3]


@pytest.mark.parametrize("crs", [None, 27700])
def test_a_grids_netcdf_has_its_cells_and_its_periods(annual, tmp_path, in_small_parts, crs):
    cells = zsr.grid_sites((5e5, 2e5, 5.05e5, 2.04e5), 1000, crs=crs) if crs else CELLS
    annual = annual.assign_coords(target=cells.target.values, kind=("target", ["a", "b"] * 10))
    annual = annual.assign(probability=annual.prediction / 2e3).assign_coords(threshold=40.0)
    zsr.write_predictions(annual.drop_isel(target=6), tmp_path / "a.nc")
    found = xr.load_dataset(tmp_path / "a.nc")
    assert found.prediction.dims == (("time", "y", "x") if crs else ("time", "lat", "lon"))
    kept = annual.target != annual.target[6]
    for name in "upper", "applicable":
        expected = annual[name].where(kept).values.T
        np.testing.assert_array_equal(found[name].values.reshape(expected.shape), expected)
    assert found.kind.values[1].tolist() == ["b", "", "b", "a", "b"]
    ends = pd.to_datetime(["2021-12-31 16:00", "2022-12-31 16:00"])
    np.testing.assert_array_equal(found.time_bounds.T, [YEARS, ends])
    assert found.lower.cell_methods == "time: mean"
    assert "cell_methods" not in found.probability.attrs
    assert found.probability.long_name == "Chance that the annual mean exceeds 40"


def test_a_large_geotiff_has_tiles_and_overviews(tmp_path):
    cells = zsr.grid_sites((4e6, 3e6, 4.03e6, 3.06e6), 100, crs=3035)
    values = np.arange(600 * 300.0).reshape(600, 300)
    values[:256, 256:] = np.nan
    data = cells.assign(NO2=("target", values.ravel())).dropna("target")
    zsr.write_predictions(data, tmp_path / "a.tif")
    with rasterio.open(tmp_path / "a.tif") as file:
        assert (file.crs.to_epsg(), tuple(file.bounds)) == (3035, (4e6, 3e6, 4.03e6, 3.06e6))
        assert (file.block_shapes, file.overviews(1)) == ([(256, 256)], [2, 4])
        np.testing.assert_array_equal(file.read(1), values)
        halved = values.reshape(300, 2, 150, 2).mean(axis=(1, 3))
        np.testing.assert_array_equal(file.read(1, out_shape=(300, 150)), halved)


def test_a_chance_says_what_it_is_a_chance_of(annual, tmp_path):
    chance = (annual.prediction / 2e3).rename("exceedance").assign_coords(threshold=37.5)
    for ending in "tif", "csv", "geojson":
        zsr.write_predictions(
            chance.assign_attrs(period="year", output="NO2"), tmp_path / f"a.{ending}"
        )
    with rasterio.open(tmp_path / "a.tif") as file:
        assert file.descriptions[0] == "exceedance_37.5 2021"
        assert file.tags(1)["long_name"] == "Chance that the annual mean of NO2 exceeds 37.5"
    for table in map(read_table, [tmp_path / "a.csv", tmp_path / "a.geojson"]):
        assert table[["threshold", "period"]].drop_duplicates().values.tolist() == [[37.5, "year"]]


def test_a_map_in_zarr_shares_its_files_between_cells(annual, tmp_path):
    zsr.write_predictions(annual, tmp_path / "a.zarr")
    assert len(list((tmp_path / "a.zarr" / "prediction" / "c").iterdir())) == 1
    np.testing.assert_array_equal(zsr.open_store(tmp_path / "a.zarr").lower, annual.lower)


def test_an_impossible_folder_is_refused_before_any_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is a file and not a folder"):
        export.check_predictions(tmp_path / "file" / "maps" / "a.tif", CELLS)
    export.check_predictions(tmp_path / "new" / "maps" / "a.tif", CELLS)
    assert not (tmp_path / "new").exists()


def gdal(name, *words):
    return subprocess.check_output([program(name), *map(str, words)], text=True)


@pytest.mark.system
@pytest.mark.parametrize("ending", ["tif", "nc", "gpkg", "geojson", "parquet"])
@pytest.mark.parametrize(
    ("crs", "west", "south", "side"),
    [(4326, -0.3, 51.3, 0.1), (3035, 3_620_000, 3_200_000, 1000), (27700, 530_000, 180_000, 100)],
)
def test_gdal_reads_the_right_value_at_three_positions(tmp_path, ending, crs, west, south, side):
    if ending == "parquet" and "Parquet" not in gdal("ogrinfo", "--formats"):
        pytest.skip("this GDAL was built without Parquet")
    cells = zsr.grid_sites((west, south, west + 5 * side, south + 4 * side), side, crs=crs)
    data = cells.assign(NO2=(("target", "time"), np.arange(20.0)[:, None] + [0, 100]))
    data = data.assign_coords(time=YEARS, date=("time", pd.to_datetime(["2021", "2022"])))
    zsr.write_predictions(data.assign_attrs(period="year"), path := tmp_path / f"a.{ending}")
    for row, column, corner in (0, 0, -0.45), (2, 3, 0.45), (3, 4, -0.45):
        x, y = west + (column + 0.5) * side, south + (3.5 - row) * side
        if ending in ("tif", "nc"):
            # Near a corner of the cell, so that a shift of half a cell would show.
            place = "-l_srs", f"EPSG:{crs}", x + corner * side, y + corner * side
            source = f"NETCDF:{path}:NO2" if ending == "nc" else path
            words = gdal("gdallocationinfo", "-valonly", *place[:2], source, *place[2:]).split()
        else:
            box = x - side / 9, y - side / 9, x + side / 9, y + side / 9
            place = "-spat", *box, "-spat_srs", f"EPSG:{crs}", "-select", "NO2"
            words = gdal("ogr2ogr", "-f", "CSV", "/vsistdout/", path, *place).split()[1:]
        values = sorted(float(word.strip('",')) for word in words)
        assert values == [5 * row + column, 5 * row + column + 100]


def raster(path, values, crs, west, north, side, **options):
    values = values[None] if values.ndim == 2 else values
    count, height, width = values.shape
    shape = {"count": count, "height": height, "width": width, "dtype": values.dtype}
    transform = rasterio.Affine(side, 0, west, 0, -side, north)
    return rasterio.open(
        path, "w", "GTiff", crs=crs, transform=transform, **shape, **options
    ), values


def write_raster(*arguments, **options):
    file, values = raster(*arguments, **options)
    with file:
        file.write(values)
    return file.name


def site(lon, lat):
    return pd.DataFrame({"station": ["A"], "lon": [lon], "lat": [lat]})


# Places whose projected positions follow from the projections' definitions.
@pytest.mark.parametrize(
    ("crs", "lon", "lat", "x", "y", "side"),
    [
        ("EPSG:3035", 10, 52, 4_321_000, 3_210_000, 100),
        ("EPSG:32631", 3, 0, 500_000, 0, 30),
        ("EPSG:3857", 90, 0, 6_378_137 * np.pi / 2, 0, 1000),
        ("EPSG:4326", -3.7, 40.4, -3.7, 40.4, 0.01),
        ("EPSG:4326", -3.7, 40.4, 356.3, 40.4, 0.01),
    ],
)
@pytest.mark.parametrize("opened", [str, rioxarray.open_rasterio])
def test_a_geotiff_in_any_projection_is_sampled(tmp_path, crs, lon, lat, x, y, side, opened):
    values = np.add.outer(100 * np.arange(5), np.arange(6)).astype("i2")
    path = write_raster(tmp_path / "height.tif", values, crs, x - 2.75 * side, y + 1.6 * side, side)
    for method, expected in ("linear", 112.25), ("nearest", 102):
        (found,) = zsr.sample_grid(opened(path), site(lon, lat), method=method).values()
        assert found.values == pytest.approx([expected], abs=1e-3)


@pytest.mark.parametrize("opened", [str, rioxarray.open_rasterio])
def test_a_rasters_edge_gaps_and_scale_are_honoured(tmp_path, opened):
    file, values = raster(
        tmp_path / "a.tif",
        np.array([[10, 255], [30, 255]], "u1"),
        "EPSG:4326",
        4,
        52,
        1,
        nodata=255,
    )
    with file:
        file.write(values)
        file.scales, file.offsets = [0.5], [1]
    sites = pd.DataFrame({"station": [*"ABC"], "lon": [4.01, 4.9, 5.9], "lat": [51.99, 51, 51]})
    (found,) = zsr.sample_grid(opened(file.name), sites).values()
    np.testing.assert_allclose(found, [6, 11, np.nan])
    with pytest.raises(ValueError, match="Outside the grid: 'A'"):
        zsr.sample_grid(opened(file.name), site(3.99, 51))


def test_bands_are_named_by_their_descriptions_or_the_file(tmp_path):
    zsr.write_predictions(xr.Dataset({"a": on(CELLS), "b": -on(CELLS)}), tmp_path / "both.tif")
    np.testing.assert_allclose(zsr.sample_grid(tmp_path / "both.tif", CELLS).b, -on(CELLS), 1e-6)
    path = write_raster(tmp_path / "land.tif", np.ones((2, 2, 2)), "EPSG:4326", 4, 52, 1)
    assert list(zsr.sample_grid(path, site(5, 51))) == ["land_1", "land_2"]


def test_rasters_that_would_be_misread_are_refused(tmp_path):
    ones = np.ones((2, 2), "u1")
    with pytest.raises(ValueError, match="does not say what projection"):
        zsr.sample_grid(write_raster(tmp_path / "a.tif", ones, None, 4, 52, 1), site(5, 51))
    with raster(tmp_path / "b.tif", ones, "EPSG:4326", 4, 52, 1)[0] as file:
        file.write_colormap(1, {1: (255, 0, 0)})
    with pytest.raises(ValueError, match="categories"):
        zsr.sample_grid(tmp_path / "b.tif", site(5, 51))


def test_a_cf_grid_in_kilometres_is_sampled():
    mapping = {
        "grid_mapping_name": "lambert_azimuthal_equal_area",
        "longitude_of_projection_origin": 10,
        "latitude_of_projection_origin": 0,
        "earth_radius": 6_371_000,
    }
    axis = np.arange(-200.0, 201, 50)
    grid = xr.Dataset(
        {"east": (("y", "x"), np.tile(axis, (9, 1))), "crs": ((), 0, mapping)},
        {"x": ("x", axis, {"units": "km"}), "y": ("y", axis, {"units": "km"})},
    )
    expected = 2 * 6371 * np.sin(np.radians(0.5))
    assert zsr.sample_grid(grid, site(11, 0)).east.values == pytest.approx([expected])

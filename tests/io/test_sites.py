import shutil

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr

from zsr_dask.io.cells import Cells, grid_sites
from zsr_dask.io.sites import read_sites

# The origin of EPSG:3035 is at 10° E, 52° N, by its definition. The second site is due north.
TABLE = pd.DataFrame({"site": ["Peñón", "007"], "NO2": [21.5, 30], "kind": ["road", "park"]})
POINTS = shapely.points([4_321_000, 4_321_000], [3_210_000, 3_211_113])
LAYER = geopandas.GeoDataFrame(TABLE, geometry=POINTS, crs=3035)
EASTINGS = TABLE.assign(Easting=LAYER.geometry.x, Northing=LAYER.geometry.y)


def check(sites):
    assert sites.target.values.tolist() == ["Peñón", "007"]
    np.testing.assert_allclose([sites.lon, sites.lat], [[10, 10], [52, 52.01]], atol=1e-5)
    assert (sites.NO2.values.tolist(), sites.kind.values.tolist()) == ([21.5, 30], ["road", "park"])


@pytest.mark.parametrize("name", ["a.geojson", "a.gpkg", "a.shp", "a.parquet"])
def test_a_layer_is_read_from_each_format(tmp_path, name):
    (LAYER.to_parquet if name == "a.parquet" else LAYER.to_file)(tmp_path / name)
    check(read_sites(tmp_path / name))


def test_a_shapefile_may_be_zipped_in_a_folder_and_lack_its_projection_and_encoding(tmp_path):
    (folder := tmp_path / "all" / "sites").mkdir(parents=True)
    LAYER.to_file(folder / "a.shp", encoding="cp850")
    for ending in "prj", "cpg":
        (folder / f"a.{ending}").unlink()
    path = shutil.make_archive(tmp_path / "a", "zip", folder.parent)
    with pytest.raises(ValueError, match="crs="):
        read_sites(path)
    check(read_sites(path, crs=3035, encoding="cp850"))


def test_eastings_are_read_from_a_file_a_frame_and_a_dataset(tmp_path):
    EASTINGS.to_csv(tmp_path / "a.csv", index=False, sep=";", decimal=",", encoding="cp1252")
    check(read_sites(tmp_path / "a.csv", crs="epsg:3035", encoding="cp1252"))
    check(read_sites(EASTINGS.set_index("site"), crs=3035))
    check(read_sites(unplaced := read_sites(EASTINGS, need_positions=False), crs=3035))
    assert "lon" not in unplaced
    renamed = EASTINGS.rename(columns={"Easting": "a", "Northing": "b"})
    check(read_sites(renamed, crs=3035, coordinates=("a", "b")))


def test_a_layers_shapes_count_and_not_its_old_columns():
    check(read_sites(LAYER.assign(LON=0.0, lat=0.0, x=1, y=2).to_crs(3857)))
    check(read_sites(LAYER.set_geometry(LAYER.buffer(0.5, cap_style="square"))))


def test_rows_without_names_are_numbered_and_classes_stay_classes():
    layer = LAYER.drop(columns="site").assign(name="Shop", cover=pd.Categorical([1, 44]))
    sites = read_sites(layer, side=["cover"])
    assert sites.target.values.tolist() == ["0", "1"]
    assert (list(sites), sites.cover.values.tolist()) == (["cover", "lon", "lat"], ["1", "44"])


def test_a_layers_text_stays_text_unless_it_is_all_numbers():
    sites = read_sites(LAYER.assign(house=["12", "12a"], traffic=["30.5", "n/a"], note=None))
    assert sites.house.values.tolist() == ["12", "12a"]
    np.testing.assert_array_equal(sites.traffic, [30.5, np.nan])
    assert list(read_sites(LAYER.geometry)) == ["lon", "lat"]


def test_a_file_without_names_is_numbered_and_keeps_tubes_that_hung_together(tmp_path):
    (tmp_path / "a.csv").write_text("Tubes\nLon;Lat;NO2\n4,5;51;20\n\n4,5;51;22\nSource: VMM\n")
    with pytest.warns(match="numbered from 0"):
        sites = read_sites(tmp_path / "a.csv")
    assert sites.NO2.to_series().to_dict() == {"0": 20, "1": 22}
    assert sites.lon.values.tolist() == [4.5, 4.5]
    with pytest.raises(ValueError, match="no column 'tube'"):
        read_sites(tmp_path / "a.csv", site_column="tube")


def test_a_path_may_be_a_pattern_or_a_folder_or_mistaken(tmp_path):
    for row in 0, 1:
        EASTINGS[row : row + 1].to_csv(tmp_path / f"{row}.csv", index=False)
    for path in tmp_path, tmp_path / "*.csv":
        check(read_sites(path, crs=3035))
    with pytest.raises(FileNotFoundError, match="no file"):
        read_sites(tmp_path / "a.shp")


def test_the_layer_of_points_is_picked_from_a_geopackage(tmp_path):
    LAYER.set_geometry(LAYER.buffer(9)).to_file(path := tmp_path / "a.gpkg", layer="grounds")
    LAYER.to_file(path, layer="schools")
    check(read_sites(path))
    LAYER.to_file(path, layer="homes")
    with pytest.raises(ValueError, match="'schools', 'homes'"):
        read_sites(path)


@pytest.mark.parametrize(
    ("sites", "options", "message"),
    [
        (EASTINGS, {}, "crs="),
        (EASTINGS, {"crs": "British"}, "no projection 'British'"),
        (EASTINGS, {"crs": 27700}, "far from where"),
        (EASTINGS, {"crs": 4326}, "far from where"),
        (EASTINGS.assign(Easting=[4_321_000, None]), {"crs": 3035}, "no 'Easting' for '007'"),
        (TABLE.assign(x=10, y=52), {"crs": 3035}, "look like degrees"),
        (TABLE.assign(lon=25, lat=121), {}, "swapped"),
        (TABLE, {}, "no coordinate 'lon'"),
        (LAYER, {"crs": 27700}, "says that it is in"),
        (LAYER, {"site_column": "cite"}, "Did you mean 'site'"),
        (LAYER.set_geometry([POINTS[0], None]), {}, "no position for '007'"),
        (LAYER.set_geometry(LAYER.buffer(1).boundary), {}, "LineString"),
        (xr.Dataset({"lon": ("station", [1])}), {}, "dimension 'target'"),
    ],
)
def test_sites_that_would_be_misplaced_are_refused(sites, options, message):
    with pytest.raises(ValueError, match=message):
        read_sites(sites, **options)


def test_real_tables_and_layers(real_data):
    bradford = read_sites(real_data / "cities/bradford/NO2_sites.shp")
    table = read_sites(real_data / "tables/bradford.csv").sel(target=bradford.target)
    np.testing.assert_allclose([bradford.lon, bradford.lat], [table.lon, table.lat], atol=1e-4)
    np.testing.assert_allclose(bradford.NO2conc, table.NO2)


def test_cells_in_epsg_3035_are_those_of_the_european_grid():
    cells = grid_sites((4_320_400, 3_209_100, 4_321_100, 3_211_000), 1000, crs="EPSG:3035")
    assert cells.target.values.tolist() == [
        f"CRS3035RES1000mN{north}000E{east}000" for north in (3210, 3209) for east in (4320, 4321)
    ]
    # The projection's origin is the corner that these four share.
    np.testing.assert_allclose([cells.lon.mean(), cells.lat.mean()], [10, 52], atol=1e-6)
    in_degrees = grid_sites((9.995, 51.995, 10.005, 52.005), 1000, crs=3035)
    xr.testing.assert_identical(in_degrees, cells)
    grid = Cells.find(cells.isel(target=[3, 0]))
    assert (grid.crs, grid.west, grid.north, grid.shape) == ("EPSG:3035", 4320e3, 3211e3, (2, 2))


@pytest.mark.parametrize(
    ("crs", "resolution"), [(None, 100), (32632, 62.5), ("ESRI:54009", 100), (4326, 0.001)]
)
def test_cells_fill_polygons_and_leave_their_holes(tmp_path, crs, resolution):
    ring = POINTS[0].buffer(1500) - POINTS[0].buffer(600)
    (area := geopandas.GeoSeries([ring], crs=3035)).to_file(tmp_path / "a.shp")
    cells = grid_sites(tmp_path / "a.shp", resolution, crs=crs)
    grid = Cells.find(cells)
    area = area.to_crs(grid.crs).iloc[0]
    centres = geopandas.points_from_xy(cells.lon, cells.lat, crs=4326).to_crs(grid.crs)
    assert area.buffer(resolution / 100).contains(centres).all()
    assert len(centres) == pytest.approx(area.area / resolution**2, rel=0.02)
    np.testing.assert_allclose(centres.x, grid.centres[0][grid.columns], atol=resolution / 1e3)
    np.testing.assert_allclose(centres.y, grid.centres[1][grid.rows], atol=resolution / 1e3)


@pytest.mark.parametrize(
    ("area", "resolution", "crs", "message"),
    [
        ((4, 51, 5, 52), 0.05, 3035, "in the metres of"),
        ((4, 51, 5, 52), (1000, 2000), 3035, "square"),
        ((4, 51, 5, 52), 1000, "+proj=laea +lon_0=4.4", "no EPSG"),
        ((4e6, 3e6, 5e6, 4e6), 1000, None, "named projection"),
        ((4e7, 3e7, 5e7, 4e7), 1e6, 3035, "beyond"),
        (LAYER, 100, None, "no polygons"),
        (LAYER.buffer(5), 1000, None, "gives 0 cells"),
        (LAYER.buffer(5000).to_crs(4326), 100, None, "name a projection"),
    ],
)
def test_a_mistaken_grid_is_refused(area, resolution, crs, message):
    with pytest.raises(ValueError, match=message):
        grid_sites(area, resolution, crs=crs)

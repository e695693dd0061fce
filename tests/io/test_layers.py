"""Descriptors from GIS layers, against closed forms and shapely."""

import json

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import k1
from typer.testing import CliRunner

import zsr_dask as zsr
from zsr_dask.cli import app
from zsr_dask.cli.experiment import read_experiment
from zsr_dask.io.layers import RecordedLayers

# Shapes and sites are given in metres from a point on the central meridian of a UTM zone.
UTM, ORIGIN = "EPSG:32631", np.array([500_000, 5_650_000])
COVER = (2, 50, 4, 52)


def frame(shapes, **columns):
    moved = shapely.transform(np.array(shapes, object), lambda xy: xy + ORIGIN)
    return gpd.GeoDataFrame(columns, geometry=moved, crs=UTM)


def sites_at(*xy):
    points = frame(shapely.points(xy)).to_crs(4326).geometry
    degrees = {"lon": ("target", points.x.values), "lat": ("target", points.y.values)}
    return xr.Dataset(degrees, {"target": [f"site {number}" for number in range(len(xy))]})


def cells_of(west, south, east, north, side):
    return zsr.grid_sites(np.add([*ORIGIN, *ORIGIN], [west, south, east, north]), side, crs=UTM)


def raster(path, values, pixel=100, crs=UTM, corner=None):
    """Centred on the origin, unless its north-west corner is given."""
    height, width = values.shape
    west, north = corner or ORIGIN + np.array([-width, height]) * pixel / 2
    transform = rasterio.Affine(pixel, 0, west, 0, -pixel, north)
    with rasterio.open(path, "w", "GTiff", width, height, 1, crs, transform, values.dtype, -1) as f:
        f.write(values, 1)
    return path


def describe(sites, source, **options):
    return zsr.describe_sites(sites, zsr.Layer(source, **{"name": "a"} | options))


@pytest.fixture(scope="module")
def town():
    rng = np.random.default_rng(0)
    columns = {"kind": rng.choice(["x", "y"], 36), "amount": rng.uniform(1, 9, 36)}
    points = shapely.points(rng.uniform(-600, 600, (36, 2)))
    squares = [
        shapely.box(x, y, x + 200, y + 200) for x, y in np.mgrid[-3:3, -3:3].T.reshape(-1, 2) * 200
    ]
    return {
        "points": frame(points, **columns),
        "lines": frame(shapely.linestrings(rng.uniform(-600, 600, (36, 3, 2))), **columns),
        "polygons": frame(squares, **columns),
    }


@pytest.mark.parametrize("crs", [UTM, "EPSG:4326", "EPSG:3857", "+proj=tmerc +lon_0=2 +units=ft"])
def test_a_straight_road_gives_a_bessel_function_in_any_projection(crs):
    road = frame([shapely.LineString([(-3000, 0), (3000, 0)])]).to_crs(crs)
    away = np.array([20.0, 45, 90])
    described = describe(sites_at(*((7, d) for d in away)), road, scales=[30, 150], bounds=COVER)
    for scale in 30, 150:
        np.testing.assert_allclose(described[f"a_{scale}m"], 2 * away * k1(away / scale), rtol=0.03)
    assert described.a_30m.units == "m"


@settings(max_examples=3, deadline=None, derandomize=True)
@given(x=st.floats(-150, 150), y=st.floats(-150, 150), radius=st.sampled_from([200, 400]))
@pytest.mark.parametrize("kind", ["points", "lines", "polygons"])
def test_circles_hold_what_shapely_clips(town, kind, x, y, radius):
    shapes, circle = town[kind], shapely.Point(np.add(ORIGIN, [x, y])).buffer(radius, 64)
    inside = shapes.intersection(circle)
    size = {"points": ~inside.is_empty, "lines": inside.length, "polygons": inside.area / 200**2}
    expected = (size[kind] * shapes.amount).groupby(shapes.kind).sum()
    described = describe(sites_at((x, y)), shapes, classes="kind", weight="amount", radii=[radius])
    for name, total in expected.items():
        value = described[f"a_amount_{name}_within_{radius}m"].item()
        assert value == pytest.approx(total, rel=1e-6 if kind == "points" else 0.02, abs=0.01)


def test_crowded_points_and_tiny_polygons_keep_their_amounts():
    points = shapely.points(np.random.default_rng(0).uniform(-500, 500, (800, 2)))
    expected = np.exp(-shapely.distance(points, shapely.Point(0, 0)) / 300).sum()
    for shapes in points, shapely.buffer(points, 2, quad_segs=1):
        described = describe(sites_at((0, 0)), frame(shapes, n=[1] * 800), weight="n", scales=300)
        assert described.a_n_300m.item() == pytest.approx(expected, rel=0.01)


def test_overlaps_count_once_and_gaps_as_nothing():
    west = shapely.box(-2000, -2000, 0, 2000)
    shapes = frame([west, west, shapely.box(1900, 0, 2000, 100)])
    described = describe(sites_at((0, 0), (-1000, 0), (1000, 0)), shapes, scales=50)
    assert described.a_50m.values.tolist() == [pytest.approx(0.5, abs=0.02), 1, 0]


def test_rasters_give_shares_means_sums_and_the_pixel(tmp_path):
    path = raster(tmp_path / "a.tif", np.tile(np.repeat([2, 44], 20), (40, 1)).astype("i2"))
    sites = sites_at((1, 0), (-1000, 0))
    shares = describe(sites, path, classes=True, scales=100, value=True)
    np.testing.assert_allclose(shares.a_2_100m, [0.5, 1], atol=0.01)
    assert shares.a_44_100m[1] == 0
    assert shares.a.values.tolist() == ["44", "2"]
    np.testing.assert_allclose(describe(sites, path, radii=300).a_within_300m, [23, 2], rtol=0.01)
    sums = describe(sites, path, weight=True, radii=300).a_within_300m
    np.testing.assert_allclose(sums, np.pi * 9 * np.array([23, 2]), rtol=0.01)
    assert describe(sites, path, value=True).a.values.tolist() == [44, 2]
    assert list(describe(sites, path)) == ["a_50m", "a_150m", "a_500m", "a_1500m"]


def test_a_raster_of_the_world_has_no_seam(tmp_path):
    values = np.tile(np.repeat([1.0, 3.0], 180), (180, 1))
    path = raster(tmp_path / "a.tif", values, 1, "EPSG:4326", (0, 90))
    sites = pd.DataFrame({"station": list("abc"), "lon": [0, -3, 180], "lat": [51, 51, -17]})
    np.testing.assert_allclose(describe(sites, path).a_1500m, [2, 3, 2], rtol=0.02)


@pytest.mark.parametrize("kind", ["points", "lines", "polygons", "raster"])
def test_a_site_is_described_alone_as_among_cells(town, tmp_path, kind):
    pixels = np.random.default_rng(0).integers(1, 3, (20, 20), "i2")
    source = town[kind] if kind in town else raster(tmp_path / "a.tif", pixels)
    options = {"classes": "kind" if kind in town else True, "scales": 50, "radii": 320}
    cells = cells_of(-300, -300, 300, 300, 20)
    among = describe(cells, source, **options).to_dataarray()
    alone = describe(cells.isel(target=[437]), source, **options).to_dataarray()
    assert (abs(alone - among) < 1e-3 * among.std("target")).all()


def test_the_value_at_a_site(town):
    sites = sites_at((10, 10), (-210, 310))
    for kind in "polygons", "lines":
        shapes = town[kind]
        nearest = [
            shapes.distance(shapely.Point(ORIGIN + xy)).idxmin() for xy in [(10, 10), (-210, 310)]
        ]
        for column in "kind", "amount":
            values = describe(sites, shapes, value=column).to_dataarray().values
            assert values.tolist() == [shapes[column][nearest].tolist()]
    holed = town["polygons"].drop(index=21)
    assert describe(sites, holed, value="kind").a_kind[0] == "none"
    with pytest.raises(ValueError, match="has no 'amount' at 'site 0'"):
        describe(sites, holed, value="amount")


def test_sites_beyond_a_layer_are_refused_and_cells_left_empty(town, tmp_path):
    with pytest.raises(ValueError, match=r"does not reach 'site 1'\."):
        describe(sites_at((0, 0), (900, 0)), town["lines"])
    path = raster(tmp_path / "a.tif", np.array([[1, -1], [1, 1]], "i2"))
    with pytest.raises(ValueError, match=r"no data at 'site 0'\."):
        describe(sites_at((50, 50), (-50, 50)), path)
    described = describe(cells_of(-100, -100, 200, 100, 100), path, scales=50)
    np.testing.assert_allclose(described.a_50m, [1, np.nan, np.nan, 1, 1, np.nan])


def test_classes_have_one_spelling_and_can_be_joined():
    points = frame(shapely.points([(-9, -9), (0, 0), (1, 1), (9, 9)]), k=["A", "a ", "B/c", None])
    with pytest.warns(UserWarning, match="no 'K' for 1 of"):
        apart, joined = (
            describe(sites_at((0, 0)), points, classes="K", radii=50, groups=groups)
            for groups in (None, {"all": ["a", "B/C"]})
        )
    assert apart.to_pandas().iloc[0].to_dict() == {"a_a_within_50m": 2, "a_b_c_within_50m": 1}
    assert joined.a_all_within_50m == 3


def test_a_table_of_points_as_a_spreadsheet_saves_it(tmp_path):
    rows = ["Counts in 2023", "", "Easting;Northing;Cars", "499990;5649990;1,5", "500010;5650010;2"]
    (path := tmp_path / "counts.csv").write_text("\n".join(rows))
    layer = zsr.Layer(path, weight="cars", radii=[50], crs=UTM)
    assert zsr.describe_sites(sites_at((0, 0)), layer).counts_cars_within_50m == 3.5
    with pytest.raises(ValueError, match="crs="):
        describe(sites_at((0, 0)), path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": "knd"}, "Did you mean 'kind'"),
        ({"classes": True}, "must name one of its columns"),
        ({"weight": "kind"}, "A weight is a number"),
        ({"scales": [0.05]}, "in metres"),
        ({"scales": []}, "needs scales, radii or a value"),
        ({"groups": {"g": ["x"]}}, "needs classes="),
        ({"classes": "kind", "groups": {"g": "z"}}, "no class 'z'"),
        ({"classes": "kind", "groups": {"g": "x", "h": "X"}}, "one group only"),
    ],
)
def test_bad_options_are_refused(town, options, message):
    with pytest.raises(ValueError, match=message):
        describe(sites_at((0, 0)), town["lines"], **options)


def describe_as_recorded(records, sites, moved=None):
    sites = zsr.read_sites(sites)
    return RecordedLayers.read(records, sites, moved).describe(sites)


def test_a_record_describes_other_sites_and_notices_a_change(town, tmp_path):
    town["lines"].to_file(path := tmp_path / "roads.gpkg")
    layer = zsr.Layer(path, "kind", scales=[20], radii=[40], groups={"g": ["x"]}, value="amount")
    stations, sites = zsr.describe_sites(sites_at((0, 0)), layer), sites_at((50, 9), (80, 0))
    records = {name: one.layer for name, one in stations.items()}
    expected = zsr.describe_sites(sites, layer)
    xr.testing.assert_identical(describe_as_recorded(records, sites), expected)
    assert list(describe_as_recorded({"renamed": min(records.values())}, sites)) == ["renamed"]
    copy = path.rename(tmp_path / "copy.gpkg")
    with pytest.raises(ValueError, match="'roads' is no longer at"):
        describe_as_recorded(records, sites)
    for moved in copy, town["lines"]:
        xr.testing.assert_equal(describe_as_recorded(records, sites, {"roads": moved}), expected)
    for changed in town["lines"][1:], town["lines"].assign(amount=1.0):
        with pytest.raises(ValueError, match="has changed"):
            describe_as_recorded(records, sites, {"roads": changed})
    with pytest.raises(ValueError, match="Upgrade"):
        describe_as_recorded({"roads": json.dumps({"format": 99})}, sites)


def test_a_cluster_gives_the_same(town, tmp_path, client):
    path = raster(tmp_path / "cover.tif", np.arange(400.0).reshape(20, 20))
    layers = [zsr.Layer(source, scales=[15, 50]) for source in [*town.values(), path]]
    sites = sites_at((0, 0), (200, -100))
    here = zsr.describe_sites(sites, layers)
    xr.testing.assert_allclose(zsr.describe_sites(sites, layers, client=client), here)


def test_cells_hold_the_people_of_their_parts_of_polygons(town):
    shapes = town["polygons"].set_geometry(town["polygons"].rotate(20, tuple(ORIGIN)))[10:16]
    cells = cells_of(-900, -900, 900, 900, 150)
    centres = gpd.GeoSeries.from_xy(cells.lon, cells.lat, crs=4326).to_crs(UTM)
    squares = centres.buffer(75, cap_style="square").to_numpy()
    shares = shapely.area(shapely.intersection(squares[:, None], shapes.geometry.to_numpy()))
    counts = zsr.count_in_cells(cells, zsr.Layer(shapes.to_crs(4326), weight="amount"))
    np.testing.assert_allclose(counts, shares / 200**2 @ shapes.amount.values, atol=1e-3)
    assert counts.name == "amount"


def test_a_grid_of_the_layers_own_area_keeps_its_total_and_a_smaller_one_does_not():
    disc = frame([shapely.Point(0, 0).buffer(1000)], people=[1000])
    layer = zsr.Layer(disc, weight="people")
    assert zsr.count_in_cells(zsr.grid_sites(disc, 170), layer).sum() == pytest.approx(1000)
    with pytest.warns(UserWarning, match="hold 250 of the 1,000"):
        zsr.count_in_cells(cells_of(0, 0, 1000, 1000, 500), layer)


def test_cells_hold_their_share_of_a_continent():
    land = gpd.GeoDataFrame({"n": [1e9]}, geometry=[shapely.box(-20, 30, 40, 70)], crs=4326)
    with pytest.warns(UserWarning, match="The rest lies outside"):
        counts = zsr.count_in_cells(cells_of(0, 0, 2000, 1000, 1000), zsr.Layer(land, weight="n"))
    np.testing.assert_allclose(counts, 1e15 / land.to_crs(6933).area[0], rtol=0.002)


def test_points_and_pixels_are_counted_in_cells_and_at_sites(tmp_path):
    pixels = raster(tmp_path / "a.tif", np.array([[1, 2], [4, -1]], "i2"))
    points = frame(shapely.points([(-50, 50), (50, 50), (-50, -50)]), n=[1, 2, 4])
    for layer in zsr.Layer(pixels), zsr.Layer(points, weight="n"):
        counts = zsr.count_in_cells(cells_of(-100, -100, 100, 100, 100), layer)
        np.testing.assert_allclose(counts, [1, 2, 4, 0])
        np.testing.assert_allclose(
            zsr.count_in_cells(sites_at((-9, 0), (9, 0)), layer), [5, 2], 0.01
        )
    quarters = zsr.count_in_cells(cells_of(-100, -100, 100, 100, 50), zsr.Layer(pixels))
    np.testing.assert_allclose(quarters[:4], [0.25, 0.25, 0.5, 0.5])


def test_pixels_and_polygons_are_shared_between_the_zones_of_one_cell(tmp_path):
    pixels = raster(tmp_path / "a.tif", np.full((2, 2), 250, "i2"))
    square = frame([shapely.box(-100, -100, 100, 100)], n=[1000])
    strips = frame(shapely.box([-200, -40], -200, [-40, 60], 200), name=["west", "middle"])
    cell, zones = cells_of(-100, -100, 100, 100, 200), zsr.Layer(strips, value="name")
    for layer in zsr.Layer(pixels), zsr.Layer(square, weight="n"):
        counts = zsr.count_in_cells(cell, layer, zones).groupby("zone").sum()
        np.testing.assert_allclose(counts[["west", "middle", "in no zone"]], [300, 500, 200], 1e-6)


def test_an_experiment_describes_its_stations(small_store, small_network, tmp_path):
    points = gpd.points_from_xy(
        [*small_network.lon.values[:2], 0], [*small_network.lat.values[:2], 0]
    )
    gpd.GeoDataFrame({"k": list("aab")}, geometry=points, crs=4326).to_file(tmp_path / "p.geojson")
    (path := tmp_path / "no2.toml").write_text(
        f"store = {json.dumps(str(small_store))}\ny = 'NO2'\nfeatures = ['rain']\n"
        "side = 'traffic'\n"
        "[[layers]]\nsource = 'p.geojson'\nclasses = 'k'\nradii = [10]\nbounds = [-9, 0, 9, 50]"
    )
    problem = read_experiment(path).problem
    assert "['traffic', 'p_a_within_10m']" in repr(problem)
    assert json.loads(problem.data.p_a_within_10m.layer)["source"] == str(tmp_path / "p.geojson")
    CliRunner().invoke(
        app, ["describe", str(path), str(tmp_path / "a.csv")], catch_exceptions=False
    )
    assert pd.read_csv(tmp_path / "a.csv").p_a_within_10m[:3].tolist() == [1, 1, 0]

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
import xarray as xr
from typer.testing import CliRunner

import zsr_dask as zsr
from zsr_dask.cli import app

pytestmark = pytest.mark.filterwarnings("ignore:Outside the area")
TABLE = """Our sites
Name;Address;Longitude;Latitude;TRAFFIC;setting
School;12;-3,7;40,4;12,5;Urban
Park;3 Elm Road;-3,9;40,5;8;rural
"""
AREA = "--grid -3.9,40.3,-3.5,40.5 --resolution 0.1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predicting")
    data = zsr.synthetic_network(n_targets=9, days=367).isel(time=slice(None, None, 6))
    zsr.write_store(data, folder / "air.zarr")
    features = ["wind_speed", zsr.Lags("temperature", windows=[48])]
    problem = zsr.Problem(data, "NO2", features, ["traffic", "setting", "lon"])
    zsr.AutoDSIL(n_components=30).fit(problem).save(folder / "no2.zsr")
    (folder / "sites.csv").write_text(TABLE)
    cells = zsr.grid_sites((-4, 40, -3, 41), 0.1)
    traffic = (20 + 10 * (cells.lon + 3.5)).where(abs(cells.lon + 3.55) > 0.01)
    zsr.write_predictions(
        traffic.rename("traffic").assign_coords(cells.data_vars), folder / "roads.tif"
    )
    return folder


@pytest.fixture
def predict(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda words: (
        CliRunner()
        .invoke(app, ["predict", *words.split(), "--overwrite"], catch_exceptions=False)
        .stdout
    )


def with_weather(sites):
    weather = zsr.sample_stations(zsr.open_store("air.zarr").drop_vars("NO2"), sites)
    return weather.merge(sites).compute(scheduler="sync")


def listed_sites():
    columns = {"lon": [-3.7, -3.9], "lat": [40.4, 40.5], "traffic": [12.5, 8]}
    table = pd.DataFrame(columns | {"setting": ["urban", "rural"]}, ["School", "Park"])
    return with_weather(table.rename_axis("target").to_xarray())


def test_a_table_takes_a_stores_weather_and_a_span_keeps_its_history(predict):
    predict("no2.zsr sites.csv out.nc --weather air.zarr --start 2021-03 --end 2021-03-02")
    expected = zsr.load_model("no2.zsr").predict(listed_sites())
    found = xr.load_dataset("out.nc").NO2
    assert found.sizes["time"] == 8
    np.testing.assert_allclose(found, expected.sel(time=slice("2021-03-01", "2021-03-02")))


def test_months_are_means_in_local_standard_time(predict):
    predict("no2.zsr sites.csv out.csv --weather air.zarr --period month --start 2021-10-15")
    hourly = zsr.load_model("no2.zsr").predict(listed_sites()).sel(target="Park")
    found = pd.read_csv("out.csv").query("target == 'Park'")
    assert found.date.tolist() == ["2021-11-01", "2021-12-01"]
    assert found.time.iloc[0] == "2021-10-31T23:00:00Z"
    np.testing.assert_allclose(
        found.NO2, [hourly.sel(time=m).mean() for m in ("2021-11", "2021-12")]
    )


def test_an_annual_map_with_its_interval_and_chance_is_one_command(predict):
    said = predict(
        f"no2.zsr map.tif {AREA} --side traffic=roads.tif --side setting=urban --weather air.zarr "
        "--period year --level 0.8 --threshold 25"
    )
    assert "Left out 2 cells" in said
    cells = zsr.grid_sites((-3.9, 40.3, -3.6, 40.5), 0.1)
    cells = cells.assign(traffic=20 + 10 * (cells.lon + 3.5), setting=("target", ["urban"] * 6))
    model, cells = zsr.load_model("no2.zsr"), with_weather(cells)
    year = model.predict_interval(cells, 0.8, "year").isel(time=0)
    expected = [*year.values(), model.exceedance(cells, 25, "year")[:, 0], year.applicable]
    with rasterio.open("map.tif") as file:
        names = [name.removesuffix(" 2021") for name in file.descriptions]
        assert names == ["prediction", "lower", "upper", "NO2_above_25", "applicable"]
        np.testing.assert_allclose(file.read().reshape(5, -1), expected, rtol=1e-5, atol=1e-6)


def test_sites_may_be_eastings_in_another_encoding_or_a_layer(predict, folder):
    text = "name,Easting,Northing,traffic,setting\nPeñón,500000,4461200,12,urban\n"
    (folder / "utm.csv").write_text(text, "cp1252")
    given = "--weather air.zarr --period year --encoding cp1252"
    with pytest.raises(ValueError, match="--crs"):
        predict(f"no2.zsr utm.csv utm.gpkg {given}")
    predict(f"no2.zsr utm.csv utm.gpkg {given} --crs EPSG:25830")
    found = geopandas.read_file("utm.gpkg")
    assert (found.target[0], found.geometry.x[0]) == ("Peñón", pytest.approx(-3))
    found.assign(traffic=12, setting="urban").to_crs(3035).to_file("layer.gpkg")
    predict(f"no2.zsr layer.gpkg out.csv {given}")
    assert pd.read_csv("out.csv").loc[0, ["target", "NO2"]].tolist() == [
        "Peñón",
        pytest.approx(found.NO2[0]),
    ]


def test_polygons_are_mapped_in_metres(predict):
    corners = [(3_150_000, 2_020_000), (3_153_200, 2_020_000), (3_150_000, 2_023_200)]
    geopandas.GeoSeries([shapely.Polygon(corners)], crs=3035).to_crs(4326).to_file("area.geojson")
    predict(
        "no2.zsr map.tif --grid area.geojson --crs EPSG:3035 --resolution 1000 --side traffic=9 "
        "--side setting=urban --weather air.zarr --period year"
    )
    with rasterio.open("map.tif") as file:
        assert tuple(file.bounds) == (3_150_000, 2_020_000, 3_153_000, 2_023_000)
        np.testing.assert_array_equal(np.isfinite(file.read(1)), np.tri(3))


def test_the_weathers_store_gives_the_networks_readings_too(predict):
    data = zsr.open_store("air.zarr").compute(scheduler="sync")
    problem = zsr.Problem(data, "NO2", ["wind_speed", zsr.NetworkReadings()])
    (model := zsr.DSIL(loss="squared").fit(problem)).save("network.zsr")
    predict("network.zsr sites.csv out.parquet --weather air.zarr")
    expected = model.predict(listed_sites(), readings=data)
    np.testing.assert_allclose(pd.read_parquet("out.parquet").NO2, expected.values.ravel())


def test_the_weather_may_be_a_grid(predict):
    time = pd.date_range("2021-05-01", periods=12, freq="6h")
    coords = {"time": time, "lat": [40, 41], "lon": [-4, -3]}
    field = xr.DataArray(np.random.default_rng(0).uniform(1, 5, (12, 2, 2)), coords)
    (grid := xr.Dataset({"wind_speed": field, "temperature": 4 * field})).to_netcdf("grid.nc")
    predict("no2.zsr sites.csv out.csv --weather grid.nc")
    sites = listed_sites().drop_dims("time")
    expected = zsr.load_model("no2.zsr").predict(sites.merge(zsr.sample_grid(grid, sites)))
    np.testing.assert_allclose(pd.read_csv("out.csv").NO2, expected.values.ravel())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sites.csv x.csv", "--weather"),
        ("x.csv --weather air.zarr", "either the sites or --grid"),
        ("sites.csv x.tif --weather air.zarr", "regular grid"),
        ("sites.csv x.csv --weather air.zarr --start 01/02/2021", "2024-03-31"),
        ("sites.csv x.csv --weather air.zarr --start 2021-03 --end 2020", "comes before"),
        ("sites.csv x.csv --weather air.zarr --start 2030", "runs from 2021-01-01 to 2022-01-02"),
        ("sites.csv x.csv --weather air.zarr --end 2021-06 --period year", "no whole year"),
        ("sites.csv sites.csv/x.csv --weather air.zarr", "not a folder"),
        (
            f"x.tif {AREA} --side traffic=9 --side setting=urban --weather air.zarr "
            + " ".join(f"--threshold {limit}" for limit in range(50)),
            "need 73,401",
        ),
        ("x.tif --grid 1,2,3", "WEST,SOUTH,EAST,NORTH"),
        (f"x.tif {AREA} --side trafic=roads.tif", "Did you mean 'traffic'"),
        (f"x.tif {AREA} --side traffic=heavy", "needs a number"),
        (f"x.tif {AREA} --weather air.zarr", "'traffic'"),
    ],
)
def test_a_mistake_is_explained(predict, folder, words, message):
    with pytest.raises(ValueError, match=message):
        predict(f"no2.zsr {words}")
    assert not list(folder.glob("x.*"))


def test_a_level_gives_the_counts_their_intervals(predict):
    given = "--weather air.zarr --threshold 25 --period day --level 0.8 --counts counts.csv"
    predict(f"no2.zsr sites.csv out.csv {given}")
    model, found = zsr.load_model("no2.zsr"), pd.read_csv("counts.csv").filter(like="above")
    expected = model.expected_exceedances(listed_sites(), 25, "day", level=0.8)
    np.testing.assert_allclose(found.T, expected.to_array())
    predict(f"no2.zsr sites.csv out.csv {given} --start 2021-06-01 --end 2021-06-03")
    assert pd.read_csv("counts.csv").NO2_above_25_upper.between(0, 3).all()

"""Files as agencies published them."""

import numpy as np
import pandas as pd
import pytest

import zsr_dask as zsr
from tests.pages import blocks
from zsr_dask.io.ingest import ingest
from zsr_dask.io.store import open_store

GAP = np.nan
AGENCIES = {
    "ukair_site_flat.csv": (
        {"time": ["Date", "time"], "dayfirst": True, "target_pattern": r"Status:.*\n(.+)"},
        "Portsmouth Anglesea Road",
        [
            ("PM10 particulate matter (Hourly measured)", "2019-01-01 01:00", 21.256),
            ("Nitrogen dioxide", "2019-01-02 00:00", 16.92322),
            ("Nitric oxide", "2019-01-02 05:00", 13.7714),
        ],
    ),
    "eea_e1a.csv": (
        {"target": "AirQualityStationEoICode", "time": "DatetimeBegin", "variable": "AirPollutant"}
        | {"value": "Concentration", "flag": "Validity", "valid": [1, 2, 3]},
        "BETR740",
        [("PM10", "2013-01-30 00:00", 11.25), ("PM10", "2013-10-19 02:00", 23.125)],
    ),
    "openaq.csv": (
        {"target": "location", "time": "utc", "variable": "parameter", "value": "value"}
        | {"side": ["latitude", "longitude"]},
        "Cardiff Centre",
        [("o3", "2018-01-01 00:00", 69), ("pm25", "2017-12-31 18:00", 7)],
    ),
    "epa_aqs_daily.csv": (
        {"target": ["Site ID", "POC"], "time": "Date"}
        | {"variables": {"Daily Mean PM2.5 Concentration": "PM2.5"}},
        "370110002-1",
        [("PM2.5", "2020-01-01", 0.6), ("PM2.5", "2020-01-18", 3.1, "370210034-3")],
    ),
    "madrid_hourly.csv": (
        {"target": "ESTACION", "time": ["ANO", "MES", "DIA"], "variable": "MAGNITUD"}
        | {"hours": "H??", "flag": "V??", "valid": "V"},
        "4",
        [
            ("1", "2019-03-07 01:00", 14),
            ("1", "2019-03-08", GAP),
            ("12", "2019-03-07 09:00", 202, "8"),
        ],
    ),
    "units_row_erddap.csv": (
        {"side": ["longitude", "latitude"]},
        "44034",
        [("atmp", "2021-11-01 00:04", 13.6), ("wspd", "2021-11-01 04:04", GAP)],
    ),
    "us_embassy_beijing.csv": (
        {"target": "Site", "time": "Date (LST)", "variable": "Parameter", "value": "Value"}
        | {"dayfirst": False, "encoding": "latin-1", "flag": "QC Name", "valid": "Valid"},
        "Beijing",
        [
            ("PM2.5", "2017-01-01", 505),
            ("PM2.5", "2017-01-02 06:00", 139),
            ("PM2.5", "2017-01-09 07:00", GAP),
        ],
    ),
    "uci_italy.csv": (
        {"target_name": "Italy", "time": ["Date", "Time"], "missing": -200},
        "Italy",
        [("CO(GT)", "2004-03-10 18:00", 2.6), ("NO2(GT)", "2004-03-12 03:00", GAP)],
    ),
}


@pytest.mark.parametrize("name", AGENCIES)
def test_published_values_come_back(real_data, tmp_path, name):
    options, station, expected = AGENCIES[name]
    summary = ingest(real_data / "formats" / name, tmp_path / "store", **options)
    data = open_store(tmp_path / "store")
    for variable, time, value, *other in expected:
        found = data[variable].sel(target=other[0] if other else station, time=pd.Timestamp(time))
        np.testing.assert_equal(float(found), value)
    assert summary.warnings == []


def test_the_recipes_in_the_docs(real_data, tmp_path):
    recipes = blocks("docs/ingest.md", run=False)[0].split("\n# ")[1:]
    stores = [tmp_path / name for name in AGENCIES]
    for recipe, store in zip(recipes, stores, strict=True):
        exec(
            f"# {recipe}", {"zsr": zsr, "files": real_data / "formats" / store.name, "store": store}
        )
    defra, _, _, epa, madrid, buoy, embassy, _ = map(open_store, stores)
    assert defra["Nitrogen dioxide"].sel(time="2019-01-01 23:00") == 16.92322
    assert madrid.NOx.sel(target="8", time="2019-03-07 09:00") == 202
    assert embassy["PM2.5"].sel(time="2016-12-31 16:00") == 505
    units = defra["Nitric oxide"].units, epa["PM2.5"].units, buoy.atmp.units, buoy.latitude.units
    assert units == ("ugm-3", "ug/m3 LC", "degree_C", "degrees_north")


def test_beijing_matches_pandas(real_data, tmp_path):
    folder, parts = real_data / "beijing", ["year", "month", "day", "hour"]
    summary = ingest(
        folder / "PRSA_*.csv",
        tmp_path / "store",
        sites=folder / "stations.csv",
        time=parts,
        timezone="Asia/Shanghai",
    )
    data = open_store(tmp_path / "store").sel(target="Dongsi")
    rows = pd.read_csv(next(folder.glob("*Dongsi*")))
    assert summary.rows_kept == 420_768
    np.testing.assert_array_equal(data.time, pd.to_datetime(rows[parts]) - pd.Timedelta(hours=8))
    for name in ["PM2.5", "NO2", "TEMP", "PRES"]:
        np.testing.assert_allclose(data[name], rows[name], rtol=1e-15)
    np.testing.assert_array_equal(data.wd == 337.5, rows.wd == "NNW")
    assert (data.lon, data.setting) == (116.417, "urban")

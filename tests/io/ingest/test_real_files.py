"""Files as agencies published them."""

import numpy as np
import pandas as pd
import pytest

from zsr_dask.io.ingest import ingest
from zsr_dask.io.store import open_store

GAP = np.nan
# The stamps as the files have them, converted by hand to the start of the period in UTC.
PUBLISHED = {
    ("uk-air", "ukair_site_flat.csv", "Portsmouth Anglesea Road"): [
        ("PM10 particulate matter (Hourly measured)", "2019-01-01 00:00", 21.256),
        ("Nitrogen dioxide", "2019-01-01 23:00", 16.92322),
        ("Nitric oxide", "2019-01-02 04:00", 13.7714),
    ],
    ("eea", "eea_e1a.csv", "BETR740"): [
        ("PM10", "2013-01-30 00:00", 11.25),
        ("PM10", "2013-10-19 02:00", 23.125),
    ],
    ("openaq", "openaq.csv", "Cardiff Centre"): [
        ("o3", "2017-12-31 23:00", 69),
        ("pm25", "2017-12-31 17:00", 7),
    ],
    ("epa", "epa_aqs_daily.csv", "370110002-1"): [("PM2.5", "2020-01-01", 0.6)],
    ("epa", "epa_aqs_daily.csv", "370210034-3"): [("PM2.5", "2020-01-18", 3.1)],
    ("madrid", "madrid_hourly.csv", "4"): [
        ("SO2", "2019-03-06 23:00", 14),
        ("SO2", "2019-03-07 22:00", GAP),
    ],
    ("madrid", "madrid_hourly.csv", "8"): [("NOx", "2019-03-07 07:00", 202)],
    ("ndbc", "units_row_erddap.csv", "44034"): [
        ("atmp", "2021-11-01 00:04", 13.6),
        ("wspd", "2021-11-01 04:04", GAP),
    ],
    ("stateair", "us_embassy_beijing.csv", "Beijing"): [
        ("PM2.5", "2016-12-31 16:00", 505),
        ("PM2.5", "2017-01-01 22:00", 139),
        ("PM2.5", "2017-01-08 23:00", GAP),
    ],
    ("uci-air-quality", "uci_italy.csv", "Italy"): [
        ("CO(GT)", "2004-03-10 17:00", 2.6),
        ("NO2(GT)", "2004-03-12 02:00", GAP),
    ],
}


@pytest.mark.parametrize(("source", "name", "station"), PUBLISHED)
def test_published_values_come_back(real_data, store, source, name, station):
    summary = ingest(real_data / "formats" / name, store, source=source)
    data = open_store(store).sel(target=station)
    for variable, time, value in PUBLISHED[source, name, station]:
        np.testing.assert_equal(float(data[variable].sel(time=pd.Timestamp(time))), value)
        assert "units" in data[variable].attrs or source == "uci-air-quality"
    assert summary.warnings == []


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

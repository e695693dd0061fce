"""Small files with made-up values, in the layouts that agencies publish today."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

pytestmark = pytest.mark.filterwarnings("error::zsr_dask.io.ingest.summary.IngestWarning")


def stamps(data):
    return [str(stamp)[:16] for stamp in data.get_index("time")]


SELECTOR = """\
Hourly measurement data supplied by UK-air on 2/9/2024
All Data GMT hour ending
Status: V=Verified P=Provisionaly Verified N=Not Verified S=Suspect
Site Name,,"Alder Road",,,,"Birch Park",
Latitude,,51.5,,,,52.25,
Longitude,,-0.15,,,,-1.5,
Date,Time,"Ozone",Status,"Nitrogen dioxide",Status,"Nitrogen dioxide",Status
2024-07-01,23:00:00,60.5,V ugm-3,21.5,P ugm-3,11.5,V ugm-3
2024-07-01,24:00:00,No data,No data,19.5,V ugm-3,900,S ugm-3
End
"""


@pytest.mark.parametrize("picked", [None, "Nitrogen dioxide"])
def test_uk_air_with_stations_side_by_side(read, picked):
    data = read(SELECTOR, source="uk-air", variables=picked)
    assert data.target.values.tolist() == ["Alder Road", "Birch Park"]
    assert (stamps(data), data.timezone) == (
        ["2024-07-01 22:00", "2024-07-01 23:00"],
        "Europe/London",
    )
    np.testing.assert_array_equal(data["Nitrogen dioxide"], [[21.5, 19.5], [11.5, np.nan]])
    assert (data["Nitrogen dioxide"].units, "Ozone" in data) == ("ugm-3", not picked)
    assert (data.latitude.values.tolist(), data.longitude[1]) == ([51.5, 52.25], -1.5)


def test_uk_air_days_are_not_moved_back_an_hour(read):
    top = "Status: V=Verified\n,Alder Road,\nDate,Ozone,Status\n"
    data = read(top + "01/02/2024,50,V ugm-3\n02/02/2024,60,V ugm-3\n", source="UK-AIR")
    assert stamps(data) == ["2024-02-01 00:00", "2024-02-02 00:00"]


def eea(path, point, pollutant, values, validity=1, kind="hour"):
    starts = pd.date_range("2025-07-01", periods=len(values), freq=kind[0].replace("d", "D"))
    rows = pd.DataFrame({"Samplingpoint": point, "Pollutant": pollutant, "Start": starts})
    rows = rows.assign(End=starts.shift(), Unit="ug.m-3", AggType=kind, Validity=validity)
    decimals = pa.array(map(Decimal, values), pa.decimal128(38, 18))
    pyarrow.parquet.write_table(pa.table(rows).append_column("Value", decimals), path)
    return path


def test_the_eeas_sampling_points_become_stations(read, tmp_path):
    eea(tmp_path / "a.parquet", "BE/SPO-BETR740_00008_100", 8, ["16.92322", "-999"], [1, -1])
    eea(tmp_path / "b.parquet", "BE/SPO-BETR740_00007_100", 7, ["60", "70"], 4)
    eea(tmp_path / "c.parquet", "DE/SPO.DE_DEBB021_PM2_dataGroup1", 6001, ["5"])
    eea(tmp_path / "d.parquet", "ES/SP_28079017_8_8", 8, ["30"])
    eea(tmp_path / "e.parquet", "GB/GB_SamplingPoint_61", 8, ["40"])
    data = read(tmp_path / "*.parquet", source="eea", timezone="Europe/Brussels")
    assert data.target.values.tolist() == [
        "28079017",
        "BETR740",
        "DEBB021",
        "GB/GB_SamplingPoint_61",
    ]
    assert stamps(data) == ["2025-06-30 23:00", "2025-07-01 00:00"]
    found = data[["NO2", "O3"]].sel(target="BETR740").to_array()
    np.testing.assert_array_equal(found, [[16.92322, np.nan], [60, 70]])
    assert data["PM2.5"].units == "ug.m-3"
    data = read(tmp_path / "[ab].parquet", source="eea", target="Samplingpoint", variables="O3")
    assert (list(data), data.target[0]) == (["O3"], "BE/SPO-BETR740_00007_100")


EEA_STATIONS = """\
Year,Air Quality Station EoI Code,Sampling Point Id,Longitude,Air Quality Station Type,Inlet Height
2023,BETR740,SPO-BETR740_00008_100,3.75,industrial,3
2021,BETR740,SPO-BETR740_00008_100,3.7501,traffic,3
2023,BETR740,SPO-BETR740_00007_100,3.75,industrial,4
2023,ES0124A,SP_28079017_8_8,-3.5,background,2
2023,GB0566A,GB_SamplingPoint_61,-0.25,background,2
2023,MT00002,SPO-MT00002_00008_100,14.1972,background,2
2023,MT00002,SPO-MT00002_00007_100,14.1971,background,2
"""


def test_the_eeas_station_table_describes_stations_as_the_readings_name_them(read, tmp_path):
    points = ["ES/SP_28079017_8_8", "BE/SPO-BETR740_00008_100", "GB/GB_SamplingPoint_61"]
    files = [eea(tmp_path / f"{point[:2]}.parquet", point, 8, ["30"]) for point in points]
    data = read(*files, source="eea", sites=EEA_STATIONS)
    assert data.Longitude.to_series().to_dict() == {
        "28079017": -3.5,
        "BETR740": 3.75,
        "GB/GB_SamplingPoint_61": -0.25,
    }
    assert data["Air Quality Station Type"][1] == "industrial"
    with pytest.warns(UserWarning, match="instruments at 'BETR740' differently"):
        assert "Longitude" not in read(
            *files, source="eea", sites=EEA_STATIONS, side="Inlet Height"
        )
    assert read(files[1], source="eea", sites="code,lon\nBETR740,3\n").lon == 3


def test_the_eeas_days_are_local_and_stay_apart_from_its_hours(read, tmp_path):
    daily = eea(tmp_path / "a.parquet", "PT/SPO-PT03075_00005_1", 5, ["1", "2", "3"], kind="day")
    hourly = eea(tmp_path / "b.parquet", "PT/SPO-PT03072_00005_1", 5, ["7", "8"])
    assert stamps(read(daily, source="eea", timezone="Atlantic/Azores"))[0] == "2025-07-01 00:00"
    with pytest.raises(ValueError, match=r"one value a day.*skip="):
        read(daily, hourly, source="eea")
    assert read(daily, hourly, source="eea", skip={"AggType": "day"}).PM10.count() == 2


@pytest.mark.parametrize(
    "text",
    [
        "location_id,sensors_id,location,datetime,lat,lon,parameter,units,value\n"
        "8,9,Alder,2024-05-03T01:00:00-06:00,35.1,-106.5,pm10,µg/m³,25\n",
        "location_id,location_name,parameter,value,unit,datetimeUtc,timezone,latitude,longitude\n"
        "8,Alder,pm10,25,µg/m³,2024-05-03T07:00:00Z,America/Denver,35.1,-106.5\n",
    ],
)
def test_openaqs_stamps_end_their_hour(read, text):
    data = read(text, source="openaq")
    assert (stamps(data), data.pm10.item(), data.latitude.item()) == (
        ["2024-05-03 06:00"],
        25,
        35.1,
    )
    assert stamps(read(text, source="openaq", hour_ending=False)) == ["2024-05-03 07:00"]


SITE = "State Code,County Code,Site Num,Parameter Code,POC,Latitude,Longitude,Parameter Name,"


def test_the_epas_hours(read):
    text = SITE + "Date Local,Time Local,Date GMT,Time GMT,Sample Measurement,Units of Measure\n"
    row = '"01","073","0023",44201,1,33.5,-99,Ozone,2024-07-01,20:00,2024-07-02,02:00,0.03,'
    data = read(text + row + "Parts per million\n", source="epa", timezone="America/Chicago")
    assert (data.target.item(), stamps(data)) == ("01-073-0023-1", ["2024-07-02 02:00"])
    assert (data.Ozone.item(), data.Ozone.units, data.longitude) == (0.03, "Parts per million", -99)


def test_the_epas_days_are_each_read_once(read):
    text = SITE + "Sample Duration,Date Local,Event Type,Arithmetic Mean\n"
    for code, name, duration, event, mean in [
        (88101, "PM2.5", "1 HOUR", "None", 8.04),
        (88101, "PM2.5", "24-HR BLK AVG", "Included", 8),
        (88101, "PM2.5", "24-HR BLK AVG", "Excluded", 3),
        *[(42602, "NO2", "1 HOUR", "None", 12)] * 2,
    ]:
        text += f"01,073,0023,{code},1,33.5,-86.8,{name},{duration},2024-07-01,{event},{mean}\n"
    data = read(text, source="epa")
    assert (data["PM2.5"].item(), data.NO2.item()) == (8, 12)


def test_the_epas_days_with_too_few_hours_are_gaps(read):
    text = SITE + "Sample Duration,Date Local,Event Type,Observation Percent,Arithmetic Mean\n"
    for day, percent in enumerate(["100.0", "75.0", "71.0", ""], 1):
        text += f"01,073,0023,42602,1,33.5,-86.8,NO2,1 HOUR,2024-07-0{day},None,{percent},{day}\n"
    np.testing.assert_array_equal(read(text, source="epa").NO2, [[1, 2, np.nan, 4]])
    assert read.summary.readings_dropped == {"too little coverage": 1}


def test_the_epas_daily_download(read):
    text = "Date,Site ID,POC,Daily Mean PM10 Concentration,Units,Daily AQI Value,Site Latitude\n"
    text += "01/02/2024,060370002,1,17,ug/m3 SC,16,34.1\n"
    data = read(text, source="epa")
    assert (list(data), stamps(data)) == (["PM10", "latitude"], ["2024-01-02 00:00"])
    assert data.PM10.units == "ug/m3 SC"
    assert list(read(text, source="epa", variables={"PM10": "dust"}, side=[])) == ["dust"]


@pytest.mark.parametrize(
    ("day", "first", "skipped"),
    [("07;01", "2019-06-30 22:00", 0), ("03;31", "2019-03-30 23:00", 3)],
)
def test_madrids_hours_end_on_the_local_clock(read, day, first, skipped):
    hours = range(1, 25)
    text = "ESTACION;MAGNITUD;ANO;MES;DIA" + "".join(f";H{h:02};V{h:02}" for h in hours)
    text += f"\n4;8;2019;{day}" + "".join(f";{h:05};{'NV'[h != skipped]}" for h in hours)
    data = read(text, source="madrid")
    assert (stamps(data)[0], data.NO2.units) == (first, "µg/m3")
    assert data.NO2[0].values.tolist() == [hour for hour in hours if hour != skipped]


def test_an_unknown_source_and_a_file_from_elsewhere(read):
    with pytest.raises(ValueError, match=r"no source 'eaa'. Did you mean .*'eea'"):
        read(SELECTOR, source="eaa")
    with pytest.raises(ValueError, match="no column 'Start'"):
        read(SELECTOR, source="eea")


@pytest.mark.parametrize(("period", "hour"), [("day", 22), ("hour", 23)])
def test_one_eea_row_at_midnight_is_for_the_period_that_it_names(read, period, hour):
    row = {"Samplingpoint": "BE/SPO-BETR740_00005_100", "Pollutant": 5, "Value": 1.5, "Validity": 1}
    rows = pd.DataFrame([row | {"Start": pd.Timestamp("2021-07-01"), "AggType": period}])
    data = read(rows, source="eea", timezone="Europe/Brussels")
    assert data.PM10[0].to_series().to_dict() == {pd.Timestamp(2021, 6, 30, hour): 1.5}

"""The arguments of `ingest` for the files that some agencies publish, by the source's name.

A source has one entry for each layout that it publishes. A table is read by the first entry whose
columns it has. docs/ingest.md says what each convention rests on.
"""

import re
from typing import Any

from zsr_dask._checks import unknown_name

Layout = dict[str, Any]

_UK_AIR: Layout = {
    # The station is in a row that begins "Site Name", or else in the row under the key to Status.
    "target_pattern": r"^Site Name\W+(.+)|^Status\b.*\n(?![\s\S]*^Site Name)(.+)",
    "dayfirst": True,
    "hour_ending": True,
    "clock": "UTC",
    "timezone": "Europe/London",
    # Ratified, provisional, as supplied, verified, not verified. S is suspect.
    "flag": "status",
    "valid": ["R", "P", "P*", "V", "N"],
    "positions": {"Latitude": "latitude", "Longitude": "longitude"},
}

# The European vocabulary of pollutants, as far as networks commonly measure them.
_EEA_POLLUTANTS = {
    **{1: "SO2", 3: "SA", 4: "SPM", 5: "PM10", 6: "BS", 7: "O3", 8: "NO2", 9: "NOx", 10: "CO"},
    **{11: "H2S", 12: "Pb", 13: "Hg", 14: "Cd", 15: "Ni", 16: "Cr", 17: "Mn", 18: "As", 20: "C6H6"},
    **{21: "C6H5-CH3", 24: "CH2=CH-CH=CH2", 25: "HCHO", 32: "THC (NM)", 33: "T-VOC", 35: "NH3"},
    **{38: "NO", 41: "CH4", 63: "Zn", 71: "CO2", 73: "Cu", 78: "C6H4-(CH3)2", 391: "Black Carbon"},
    **{431: "C6H5-C2H5", 464: "m,p-C6H4(CH3)2", 482: "o-C6H4-(CH3)2", 1771: "EC in PM2.5"},
    **{1772: "OC in PM2.5", 4013: "Hg0", 5012: "Pb in PM10", 5013: "Hg in PM10"},
    **{5014: "Cd in PM10", 5015: "Ni in PM10", 5018: "As in PM10", 5029: "BaP in PM10"},
    **{6001: "PM2.5", 6002: "PM1", 6015: "BaP"},
}
# 2 and 3 are below the detection limit, and 4 is ozone measured with the cross section of 2019.
_EEA: Layout = {"flag": "Validity", "valid": [1, 2, 3, 4], "clock": "Etc/GMT-1"}
_EEA |= {"names": _EEA_POLLUTANTS | {"NOX as NO2": "NOx"}, "eea_stations": True}
# A sampling point measures one pollutant. Most hold their station's European code, as
# BE/SPO-BETR740_00005_100 does, and Spain's its national one, as in ES/SP_28079017_8_8.
_EEA_STATION = (
    r"^(?P<land>[A-Z]{2})/.*?[-_.]((?P=land)[0-9A-Z]{5})(?:[-_.]|Sample|$)|^ES/SP_(\d{8})_"
)

_OPENAQ: Layout = {"variable": "parameter", "value": "value", "hour_ending": True}
_OPENAQ["positions"] = {"latitude": "latitude", "longitude": "longitude"}
_OPENAQ["positions"] |= {"lat": "latitude", "lon": "longitude"}

# POC numbers the instruments that measure one pollutant at a site.
_EPA_BULK: Layout = {
    "target": ["State Code", "County Code", "Site Num", "POC"],
    "variable": "Parameter Name",
    "positions": {"Latitude": "latitude", "Longitude": "longitude"},
}
# The daily files give a day once for each way of averaging it, and of treating exceptional events.
_EPA_REPEATS = [
    {"Event Type": ["Excluded", "Events Excluded", "Concurred Events Excluded"]},
    {"Sample Duration": ["8-HR RUN AVG END HOUR", "3-HR BLK AVG"]},
    {"Sample Duration": "1 HOUR", "Parameter Code": [81102, 88101, 88502]},
]
_EPA_DAILY_TOOL: Layout = {
    "target": ["Site ID", "POC"],
    "time": "Date",
    "dayfirst": False,
    "percent_columns": ["Percent Complete", "PERCENT_COMPLETE"],
    "readings": "Daily * Concentration",
    "names": {f"Daily Mean {name} Concentration": name for name in ["PM2.5", "PM10", "Pb"]},
    "positions": {f"site{mark}{name}": name for mark in " _" for name in ["latitude", "longitude"]},
}

_MADRID = {
    **{1: ("SO2", "µg/m3"), 6: ("CO", "mg/m3"), 7: ("NO", "µg/m3"), 8: ("NO2", "µg/m3")},
    **{9: ("PM2.5", "µg/m3"), 10: ("PM10", "µg/m3"), 12: ("NOx", "µg/m3"), 14: ("O3", "µg/m3")},
    **{20: ("TOL", "µg/m3"), 30: ("BEN", "µg/m3"), 35: ("EBE", "µg/m3"), 37: ("MXY", "µg/m3")},
    **{38: ("PXY", "µg/m3"), 39: ("OXY", "µg/m3"), 42: ("TCH", "mg/m3"), 43: ("CH4", "mg/m3")},
    **{44: ("NMHC", "mg/m3"), 81: ("wind_speed", "m/s"), 82: ("wind_direction", "degree")},
    **{83: ("temperature", "degC"), 86: ("humidity", "%"), 87: ("pressure", "hPa")},
    **{88: ("solar_radiation", "W/m2"), 89: ("rain", "mm")},
}

# Open-Meteo gives these for the hour before their stamp, and all else for the instant.
_PRECEDING_HOUR = (
    r"(precipitation(?!_type)|rain|showers|snowfall(?!_height)|runoff|et0|evapotranspiration"
    r"|sunshine_duration|wind_?gusts|\w+_(radiation|irradiance)(?!\w*_instant))(_\w+)?"
)
_OPEN_METEO: Layout = {"totals": _PRECEDING_HOUR, "states_clock": True}
_OPEN_METEO |= {"target": [], "named_by_position": True, "modelled": True}
_OPEN_METEO["positions"] = {name: name for name in ["latitude", "longitude", "elevation"]}

SOURCES: dict[str, list[Layout]] = {
    "uk-air": [
        _UK_AIR | {"time": time} for time in (["Date", "Time"], ["End Date", "End Time"], "Date")
    ],
    "eea": [
        _EEA
        | {"target": "Samplingpoint", "station_code": _EEA_STATION, "time": "Start"}
        | {"variable": "Pollutant", "value": "Value", "period_column": "AggType"},
        _EEA
        | {"target": "AirQualityStationEoICode", "time": "DatetimeBegin"}
        | {"variable": "AirPollutant", "value": "Concentration"},
    ],
    "openaq": [
        _OPENAQ | {"target": "location", "time": "datetime"},
        _OPENAQ | {"target": "location_name", "time": "datetimeUtc"},
        _OPENAQ | {"target": "location", "time": "utc"},
    ],
    "epa": [
        _EPA_BULK | {"time": ["Date GMT", "Time GMT"], "value": "Sample Measurement"},
        _EPA_BULK
        | {"time": "Date Local", "value": "Arithmetic Mean", "skip": _EPA_REPEATS}
        | {"percent_columns": ["Observation Percent"]},
        _EPA_DAILY_TOOL,
    ],
    "madrid": [
        {"target": "ESTACION", "time": ["ANO", "MES", "DIA"], "variable": "MAGNITUD"}
        | {"hours": "H??", "flag": "V??", "valid": "V"}
        | {"hour_ending": True, "timezone": "Europe/Madrid"}
        | {"names": {code: name for code, (name, _) in _MADRID.items()}}
        | {"usual_units": dict(_MADRID.values())}
    ],
    "ndbc": [{"clock": "UTC", "positions": {"longitude": "longitude", "latitude": "latitude"}}],
    "open-meteo": [_OPEN_METEO],
    "stateair": [
        {"target": "Site", "time": "Date (LST)", "dayfirst": False, "timezone": "Asia/Shanghai"}
        | {"variable": "Parameter", "value": "Value", "missing": -999, "encoding": "latin-1"}
        | {"flag": "QC Name", "valid": "Valid"}
    ],
    "uci-air-quality": [
        {"target_name": "Italy", "time": ["Date", "Time"], "dayfirst": True, "missing": -200}
        # Its hours run on through both changes of the clocks.
        | {"timezone": "Europe/Rome", "clock": "Etc/GMT-1"}
    ],
}


def layouts_of(source: str) -> list[Layout]:
    """The layouts of a source, whatever the letter case and the hyphens in its name.

    >>> layouts_of("UK AIR")[0]["timezone"]
    'Europe/London'
    """
    for name, layouts in SOURCES.items():
        if re.sub(r"[\W_]", "", str(source)).casefold() == name.replace("-", ""):
            return layouts
    raise unknown_name("source", source, SOURCES)

"""The law's table: which names and units are a pollutant's, and the choice of limits."""

import numpy as np
import pandas as pd
import pytest

from zsr_dask.data.law import POLLUTANTS, LegalLimit, choose_limits, find_pollutant
from zsr_dask.data.quantities import quantity_kind

NAMES = {
    "NO2": ["no2_ppb", "NO2(GT)", "sconcno2", "mass_concentration_of_nitrogen_dioxide_in_air"],
    "O3": ["Ozone", "O3 MDA8", "vmro3", "Daily Max 8-hour Ozone Concentration"],
    "PM10": ["PM<sub>10</sub> particulate matter (Hourly measured)", "PM10 Total 0-10um STP"],
    "PM2.5": ["PM25", "pm2p5", "pm2_5", "PM2,5 [µg/m³]", "PM2.5 - Local Conditions"],
    "SO2": ["Sulphur dioxide", "Sulfur dioxide"],
    "CO": ["CO(GT)", "carbon_monoxide"],
    "lead": ["Pb in PM10", "Lead (TSP) LC"],
    "arsenic": ["As in PM10", "Arsenic PM10 LC"],
    "benzo[a]pyrene": ["BaP in PM10", "Benzo(a)pyrene", "B[a]P"],
    None: [
        *["EC in PM2.5", "Co in PM10", "Lead PM2.5 LC", "NO3", "CO2", "PM1", "PT08.S4(NO2)"],
        *["PM10-2.5", "PM2.5-10", "PM2.5/PM10", "Volatile PM10", "NO2 uncertainty", "NO2+O3"],
        *["NOx as NO2", "Nitrogen oxides as nitrogen dioxide", "Daily Max 1-hour NO2", "", "mean"],
    ],
}


@pytest.mark.parametrize("pollutant", NAMES)
def test_a_name_is_matched_whole(pollutant):
    found = {name: getattr(find_pollutant(name), "name", None) for name in NAMES[pollutant]}
    assert found == dict.fromkeys(NAMES[pollutant], pollutant)


def test_each_pollutant_is_found_by_its_name_and_is_uncertain_at_its_limits_of_2030():
    for pollutant in POLLUTANTS:
        assert find_pollutant(pollutant.name) is pollutant
        for limit in pollutant.limits:
            if limit.standard == "EU from 2030":
                assert pollutant.uncertainties[limit.period].limit_value == limit.threshold


@pytest.mark.parametrize(
    ("name", "units", "factor"),
    [
        ("PM10", None, 1),
        ("PM10", "ug/m3 LC", 1),
        ("PM10", "Micrograms/cubic meter (25 C)", 1),
        ("lead", "Nanograms/cubic meter (LC)", 0.001),
        ("BaP", "ug/m3 SC", 1000),
        ("co_ugm3", None, 0.001),
        ("CO", "Parts per million", 1.165),
        ("SO2", "pphm", 26.64),
    ],
)
def test_units_are_converted_to_the_laws(name, units, factor):
    assert choose_limits(name, units).factor == pytest.approx(factor, rel=1e-3)


def test_the_users_own_limits_may_be_a_table():
    rows = [{"period": "year", "threshold": 9}, {"period": "day", "threshold": 35, "allowed": 7}]
    expected = [LegalLimit("own", "year", 9), LegalLimit("own", "day", 35, 7)]
    for given in rows, pd.DataFrame(rows):
        assert choose_limits("anything", None, given).limits == expected


@pytest.mark.parametrize(
    ("name", "limits", "message"),
    [
        ("NOx", "EU", "not one of them"),
        ("nickel", "EU", "no stated units"),
        ("benzene", "who", "no value for benzene"),
        ("PM10", "US", "no set of limits 'US'"),
        ("PM10", 50, "a period and a threshold"),
        ("PM10", {"period": "day", "threshold": 5, "alowed": 1}, "Did you mean 'allowed'"),
        ("PM10", {"period": "day", "threshold": 5, "allowed": 1.5}, "whole number"),
        ("PM10", {"period": "year", "threshold": 5, "allowed": 1}, "no allowed count"),
    ],
)
def test_limits_that_cannot_be_chosen_are_refused(name, limits, message):
    with pytest.raises(ValueError, match=message):
        choose_limits(name, None, limits)


@pytest.mark.parametrize(
    ("name", "units", "mean", "kind"),
    [
        ("y", "°F", 4, "level"),
        ("AirTemp", "", 4, "level"),
        ("PRES", "", 4, "level"),
        ("y", "", 0, "level"),
        ("y", "", 50, "level"),
        ("y", "", 4, "amount"),
        ("SO2", "ppb", 1.5, "amount"),
        ("O3", "", 50, "amount"),
        ("wd", "degrees", 50, "direction"),
    ],
)
def test_the_kind_of_a_quantity(name, units, mean, kind):
    values = np.random.default_rng(0).normal(mean, 1, 500)
    assert quantity_kind(name, {"units": units}, values) == kind

import pickle
from unittest.mock import patch

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import r2_score

import zsr_dask as zsr
from tests.networks import no2_problem

MODEL = zsr.DSIL(loss="squared", side_scale=1.0)


def by_definition(observed, predicted):
    paired = ~np.isnan(observed + predicted)
    o, p = observed[paired], predicted[paired]
    errors, deviations = np.abs(p - o).sum(), np.abs(o - o.mean()).sum()
    ratio = p / o
    close = errors <= 2 * deviations
    return {
        "n": len(o),
        "FAC2": np.mean((ratio >= 0.5) & (ratio <= 2)),
        "MB": np.mean(p - o),
        "MGE": errors / len(o),
        "NMB": (p - o).sum() / o.sum(),
        "NMGE": errors / o.sum(),
        "RMSE": np.sqrt(np.mean((p - o) ** 2)),
        "r": np.corrcoef(o, p)[0, 1],
        "COE": 1 - errors / deviations,
        "IOA": 1 - errors / (2 * deviations) if close else 2 * deviations / errors - 1,
        "R2": r2_score(o, p),
    }


def assert_scores(table, observed, predicted):
    rows = [*map(by_definition, observed, predicted), by_definition(observed, predicted)]
    assert list(table) == list(rows[0])
    np.testing.assert_allclose(table, pd.DataFrame(rows), rtol=1e-6, atol=1e-7)


def grid(values, start=None, **attrs):
    array = xr.DataArray(np.array(values, float), dims=("target", "time"), attrs=attrs)
    hours = start and pd.date_range(start, periods=array.shape[1], freq="h")
    return array.assign_coords(time=hours) if start else array


@settings(max_examples=12)
@given(st.integers(0, 99), st.integers(1, 4), st.sampled_from([0, 1e8]), st.sampled_from([0.3, 9]))
def test_scores_follow_their_definitions(seed, m, offset, noise):
    rng = np.random.default_rng(seed)
    observed = offset + rng.gamma(2, size=(m, 40)) + rng.normal(size=(m, 1))
    predicted = observed + noise * rng.normal(0.2, size=(m, 40))
    for values in observed, predicted:
        values[rng.random(values.shape) < 0.2] = np.nan
    assert_scores(zsr.scores(grid(observed), grid(predicted)), observed, predicted)


def test_a_cluster_reduces_lazy_data_and_sends_back_no_rows(client):
    observed = da.random.default_rng(0).gamma(2, size=(6, 50_000), chunks=(1, 20_000))
    arrays = [xr.DataArray(a, dims=("target", "time")) for a in (observed, observed**1.2 - 0.3)]
    sizes, gather = [], client.gather

    def measuring(*args, **kwargs):
        sizes.append(len(pickle.dumps(results := gather(*args, **kwargs))))
        return results

    with patch.object(client, "gather", measuring):
        table = zsr.scores(*arrays, client=client)
    assert 0 < sum(sizes) < 20_000
    assert_scores(table, *(array.values for array in arrays))


def test_pairs_are_matched_by_label():
    values = np.random.default_rng(0).gamma(2, size=(2, 3, 30))
    observed, predicted = (grid(v, "2020").assign_coords(target=list("abc")) for v in values)
    table = zsr.scores(observed, predicted.isel(target=[2, 0], time=slice(None, 9, -1)).T)
    assert list(table.index) == ["a", "c", "overall"]
    assert_scores(table, *values[:, [0, 2], 10:])


@pytest.mark.filterwarnings("error")
def test_undefined_scores_are_nan():
    observed = grid([[0, 0, 4], [0.1, 0.1, 0.1], [np.nan] * 3])
    labels = {"target": ["zeros", "overall", "silent"]}
    predicted = grid([[0, 1, 8], [1, 2, 3], [1, 2, 3]])
    table = zsr.scores(observed.assign_coords(labels), predicted.assign_coords(labels))
    assert table.loc["zeros", "FAC2"] == 0.5
    assert table.loc["overall", ["r", "COE", "R2"]].isna().all()
    assert table.loc["overall", "IOA"] == -1
    assert table.loc["silent"].drop("n").isna().all()
    assert table.n.to_dict() == {"zeros": 3, "overall": 3, "silent": 0, "(overall)": 6}


@pytest.mark.parametrize(
    ("period", "rule", "days", "gaps", "share"),
    [
        ("day", "D", 20, 0.1, 0.75),
        ("month", "MS", 300, 0.13, 0.75),
        ("year", "YS", 1300, 0.05, 0.85),
    ],
)
def test_means_are_over_the_paired_hours_of_standard_time(period, rule, days, gaps, share):
    rng = np.random.default_rng(1)
    values = rng.gamma(2, size=(2, 2, 24 * days))
    values[rng.random(values.shape) < gaps] = np.nan
    observed, predicted = (grid(v, "2021-03-01", timezone="America/Denver") for v in values)
    standard, means = observed.get_index("time") - pd.Timedelta("7h"), []
    for own in values + 0 * values[::-1]:
        groups = pd.DataFrame(own.T, standard).resample(rule)
        starts = groups.count().index
        hours = (starts.shift(1) - starts) / pd.Timedelta("1h")
        means.append(groups.mean().where(groups.count().ge(share * hours, axis=0)).to_numpy().T)
    assert 0 < np.isnan(means).mean() < 0.6
    assert_scores(zsr.scores(observed, predicted, period), *means)


def test_a_day_has_24_hours_when_the_clocks_change():
    def days(hours):
        values = grid([np.arange(hours)], "2021-03-27 23:00", timezone="Europe/Madrid")
        return zsr.scores(values, values, "day", min_coverage=1).n.max()

    assert days(24) == 1
    with pytest.warns(UserWarning, match="No day has pairs for 100%"):
        assert days(23) == 0


@pytest.mark.parametrize("zone", ["Europe/Madrid", "Australia/Sydney"])
def test_a_daily_value_stays_on_its_date_in_summer_time(zone):
    dates = pd.date_range("2021-01-01", "2021-12-31", tz=zone)
    observed = xr.DataArray(dates.month * 1.0, {"time": dates.tz_convert(None)}, "time")
    for period, count in ("day", 365), ("month", 12), ("year", 1):
        table = zsr.scores(observed, 0 * observed, period, min_coverage=1, timezone=zone)
        assert table.n["overall"] == count
        if period == "month":
            assert table.MB["overall"] == pytest.approx(-6.5)


@pytest.mark.filterwarnings("ignore:At . of 5 stations")
def test_a_year_needs_its_data_capture_in_all_and_in_no_quarter():
    observed = grid(np.ones((5, 8760)), "2021-01-01")
    observed[1, np.arange(8760) % 10 == 0] = np.nan
    observed[2, np.arange(8760) % 5 == 0] = np.nan
    observed.loc[3, "2021-07-01":"2021-08-10"] = np.nan
    observed.loc[4, "2021-06-01":"2021-08-29"] = np.nan
    for share, scored in (None, [1, 1, 0, 1, 0]), (0.8, [1, 1, 1, 1, 0]), (0.75, [1] * 5):
        assert zsr.scores(observed, observed, "year", min_coverage=share).n[:5].tolist() == scored


@pytest.mark.parametrize("interval", [3, 6])
def test_a_sampler_is_judged_by_its_schedule(interval):
    values, due = np.full((4, 365), np.nan), np.arange(1, 364, interval)
    values[0, due] = values[2, due[: len(due) * 3 // 4]] = 1
    # One sample in ten is made up a day late.
    values[1, due + (np.arange(len(due)) % 10 == 0)] = 1
    # As many days, but on no schedule, are a daily monitor that mostly failed.
    values[3, np.random.default_rng(0).choice(365, len(due), replace=False)] = 1
    observed = xr.DataArray(
        values, {"time": pd.date_range("2021", periods=365)}, ("target", "time")
    )
    with pytest.warns(UserWarning, match="At 2 of 4 stations, no year has pairs"):
        assert zsr.scores(observed, observed, "year").n[:4].tolist() == [1, 1, 0, 0]


def test_folds_that_test_one_season_give_no_annual_mean():
    problem = zsr.Problem(zsr.synthetic_network(n_targets=3, days=365), "NO2", ["wind_speed"])
    result = zsr.cross_validate(MODEL, problem, cv=zsr.ZeroShotKFold(forward=True))
    with pytest.warns(UserWarning, match="No year has pairs"):
        assert result.scores("year").n.sum() == 0


def test_a_results_years_need_only_the_weeks_that_were_tested():
    data = zsr.synthetic_network(n_targets=3, days=365 + 60).assign_attrs(timezone="UTC")
    data["NO2"] = data.NO2.fillna(20)
    data.NO2[0, : 24 * 200] = np.nan
    result = zsr.cross_validate(MODEL, no2_problem(data))
    assert_scores(result.scores(), data.NO2.values, result.predictions.values)
    pd.testing.assert_frame_equal(
        result.scores("day"), zsr.scores(data.NO2, result.predictions, "day")
    )
    with pytest.warns(UserWarning, match="At 1 of 3 stations"):
        annual = result.scores("year")
    # The first station was silent for most of 2021, and the data has too little of 2022.
    assert annual.n.tolist() == [0, 1, 1, 2]
    bias = (result.predictions - data.NO2).sel(time="2021").mean("time")
    np.testing.assert_allclose(annual.MB[1:3], bias[1:])


@pytest.mark.parametrize(
    ("predicted", "options", "message"),
    [
        (grid([[1, 2]]), {"period": "day"}, "plain index"),
        (grid([[1, 2]]), {"period": "daily"}, "Did you mean 'day'"),
        (grid([[1, 2]]), {"min_coverage": 75}, "from 0 to 1"),
        (grid([[1, np.inf]]), {}, "predicted values are infinite"),
        (grid([[1, 2]], units="ppb"), {}, "is in 'ppb'"),
        (grid([[1, 2]], "2020"), {}, "has dates"),
        (grid([[1, 2]]).assign_coords(time=[5, 6]), {}, "share no time"),
        (grid([[1, 2]]).rename(target="site"), {}, "Rename"),
    ],
)
def test_bad_input_is_explained(predicted, options, message):
    with pytest.raises(ValueError, match=message):
        zsr.scores(grid([[1, 2]], units="ug m-3"), predicted, **options)

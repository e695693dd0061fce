import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.base import clone

import zsr_dask as zsr
from tests.models.test_conditional_dsil import FIXED, PERIODS, ZONE, network, posed
from tests.oracles import daily_values
from zsr_dask.analysis.baselines import baselines
from zsr_dask.embeddings import DICA

CV = zsr.PredefinedFolds(np.arange(4) % 2, (np.arange(960) + 67) // 72 % 2)
MODEL = zsr.ConditionalDSIL(n_components=15, **FIXED)


@pytest.fixture(scope="module")
def data():
    data = network(4, 40)
    return data.assign(NO2=data.NO2.where(np.random.default_rng(0).random((4, 960)) > 0.1))


@pytest.fixture(scope="module")
def result(data):
    return zsr.cross_validate(MODEL, posed(data), cv=CV)


def pairs(data, result, period):
    """Each tested period's event, its probability, and its fold's base rate."""

    def events(target, times):
        series = data.NO2[target, times].to_series()
        values = series if period == "hour" else daily_values(series, ZONE, period)
        return (values.dropna() > 55).astype(float)

    tables = {}
    for fold, model in zip(CV.split(posed(data)), result.models, strict=True):
        rate = pd.concat([events(t, fold.train_times) for t in fold.train_targets]).mean()
        for target in fold.test_targets:
            found = model.exceedance(data.isel(target=[target], time=fold.test_times), 55, period)
            index = found.time.values if period == "hour" else found.date.to_index().date
            columns = {"event": events(target, fold.test_times), "rate": rate}
            tables[f"t{target}"] = pd.DataFrame(columns | {"p": pd.Series(found[0], index)})
    return pd.concat(tables).dropna()


@pytest.mark.parametrize("period", PERIODS)
def test_scores_match_pandas(data, result, period):
    own = pairs(data, result, period).eval("brier = (p - event)**2\nbase = (rate - event)**2")
    groups = [*(part for _, part in own.groupby(level=0)), own]
    expected = [[len(g), g.event.sum(), g.p.sum(), g.brier.mean(), g.base.mean()] for g in groups]
    scores = result.exceedance_scores(55, period)
    assert list(scores.index) == ["t0", "t1", "t2", "t3", "overall"]
    np.testing.assert_allclose(scores.iloc[:, :5], expected)
    assert scores.skill["overall"] == pytest.approx(1 - own.brier.mean() / own.base.mean())


def test_a_cluster_scores_a_store_alike_and_the_file_keeps_the_scores(
    data, result, client, tmp_path
):
    zsr.write_store(data, tmp_path / "network.zarr")
    problem = posed(zsr.open_store(tmp_path / "network.zarr"))
    other = zsr.cross_validate(MODEL, problem, cv=CV, client=client)
    scores = other.exceedance_scores(55, "day", client=client)
    pd.testing.assert_frame_equal(scores, result.exceedance_scores(55, "day"))
    other.save(tmp_path / "result.zsr")
    pd.testing.assert_frame_equal(
        zsr.load_result(tmp_path / "result.zsr").exceedance_scores(50), result.exceedance_scores(50)
    )
    (tmp_path / "network.zarr").rename(tmp_path / "gone.zarr")
    loaded = zsr.load_result(tmp_path / "result.zsr")
    pd.testing.assert_frame_equal(loaded.exceedance_scores(55, "day"), scores)


def test_the_clock_is_no_input_to_anything_else(data, result):
    plain = zsr.cross_validate(zsr.DSIL(loss="squared"), posed(data), cv=CV)
    assert set(result.importance().index) == {"wind", "traffic"}
    assert result._setup.record.settings["features"] == "['wind']"
    np.testing.assert_allclose(*(baselines(own, None).iloc[:, 1:] for own in (result, plain)))
    learned = zsr.Problem(data.isel(time=slice(48)), "NO2", ["wind", DICA(n_dimensions=1)])
    features = clone(MODEL).fit(learned)._state.inputs.features
    assert [own.columns for own in features if own.label == "DICA"] == [("wind",)]


def test_a_model_without_chances_is_scored_by_its_errors_at_the_other_stations(data):
    result = zsr.cross_validate(zsr.DSIL(loss="squared", side_scale=1), posed(data), cv=CV)
    pairs = xr.Dataset({"o": data.NO2, "p": result.predictions.compute()}).to_dataframe().dropna()
    observed, predicted = (
        pd.DataFrame({t: daily_values(pairs[name][t], ZONE, "day") for t in data.target.values})
        for name in "op"
    )
    errors = observed - predicted
    scores = result.exceedance_scores(55, "day")
    for target in observed:
        others = errors.drop(columns=target).stack().dropna().to_numpy()
        days = observed[target].dropna()
        chance = (predicted[target][days.index].to_numpy()[:, None] + others > 55).mean(axis=1)
        assert scores.brier[target] == pytest.approx(np.mean((chance - (days > 55)) ** 2))


@pytest.mark.parametrize("period", ["hour", "day"])
def test_a_model_with_no_skill_gets_none(data, period):
    good, useless = (
        zsr.cross_validate(zsr.DSIL(loss="squared", side_scale=1, C=C), posed(data), cv=CV)
        .exceedance_scores(55, period)
        .skill["overall"]
        for C in (1, 1e-12)
    )
    assert useless < 0.02 < 0.1 < good


def test_a_limit_that_cannot_be_scored_is_refused():
    problem = posed(network(4, 4).drop_vars("time"))
    model = zsr.DSIL(loss="squared", side_scale=1)
    other = zsr.cross_validate(model, problem, cv=zsr.ZeroShotKFold(2))
    with pytest.raises(ValueError, match="needs dates"):
        other.exceedance_scores(55, "day")
    with pytest.raises(ValueError, match="one finite number"):
        other.exceedance_scores([55, 60])

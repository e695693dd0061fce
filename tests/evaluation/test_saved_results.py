import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.exceptions import FitFailedWarning
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

import zsr_dask as zsr
from tests.networks import no2_problem
from tests.test_golden import network
from zsr_dask.analysis.baselines import baselines

SAMPLES = Path(__file__).parents[1] / "samples"
GRID = [{"C": [1e-3, 1.0], "max_iter": [None, 9]}, {"standardize": [False], "C": [-1]}]

pytestmark = pytest.mark.filterwarnings("ignore:1 of 5 grid points failed")


def sample_problem():
    """What the sample files were made from. Whole numbers, the same on every machine."""
    x, s = np.arange(30)[:, None] % 7, np.arange(6)[:, None]
    return zsr.Problem.from_arrays(x, s, (1 + s) * x.T + (s + np.arange(30)) % 3)


@pytest.fixture(scope="module")
def weeks(small_network):
    """Six weeks, which leaves each training set enough of them for its inner folds."""
    return small_network.isel(target=slice(6), time=slice(1008))


@pytest.fixture(scope="module")
def in_memory(weeks):
    return zsr.cross_validate(zsr.DSIL(loss="squared"), no2_problem(weeks), GRID)


def test_tables_need_no_data_and_rows_need_the_same_data(in_memory, weeks, tmp_path):
    in_memory.save(path := tmp_path / "result.zsr")
    loaded = zsr.load_result(path)
    pd.testing.assert_frame_equal(loaded.folds, in_memory.folds)
    pd.testing.assert_frame_equal(loaded.tuning, in_memory.tuning)
    assert (repr(loaded), loaded._repr_html_()) == (repr(in_memory), in_memory._repr_html_())
    with pytest.raises(ValueError, match=r"no store.*load_result\(path, data\)"):
        loaded.scores()

    reordered = weeks.isel(target=slice(None, None, -1)).chunk(target=2)
    xr.testing.assert_allclose(zsr.load_result(path, reordered).predictions, in_memory.predictions)
    for other, message in [
        (weeks.assign(rain=weeks.rain + 0.1), "values of 'rain' are not"),
        (weeks.assign(traffic=weeks.traffic * 2), "values of 'traffic' are not"),
        (weeks.isel(target=slice(1, None)), "lacks the target 'synthetic-000'"),
    ]:
        with pytest.raises(ValueError, match=message):
            zsr.load_result(path, other).scores()


def test_a_result_finds_its_rows_in_a_store_that_grew_or_moved(small_network, tmp_path):
    data, store = small_network.isel(target=slice(3)), tmp_path / "store.zarr"
    zsr.write_store(data.isel(time=slice(1000)), store)
    result = zsr.cross_validate(zsr.DSIL(loss="squared"), no2_problem(zsr.open_store(store)))
    result.save(path := tmp_path / "result.zsr")
    expected = result.scores("day")

    zsr.write_store(data.isel(time=slice(1000, None)), store, append=True)
    pd.testing.assert_frame_equal(zsr.load_result(path).scores("day"), expected)
    shutil.move(store, moved := tmp_path / "moved.zarr")
    with pytest.raises(ValueError, match="no store at"):
        zsr.load_result(path).scores("day")
    loaded = zsr.load_result(path, zsr.open_store(moved))
    pd.testing.assert_frame_equal(loaded.scores("day"), expected)
    # What has been worked out is saved too.
    loaded.save(path)
    pd.testing.assert_frame_equal(zsr.load_result(path).scores("day"), expected)


def test_a_search_keeps_its_model(weeks, tmp_path):
    found = zsr.search(zsr.DSIL(loss="squared"), no2_problem(weeks), GRID)
    found.save(tmp_path / "search.zsr")
    loaded = zsr.load_result(tmp_path / "search.zsr")
    assert (loaded.best_params, loaded.on_edge) == (found.best_params, found.on_edge)
    pd.testing.assert_frame_equal(loaded.tuning, found.tuning)
    pd.testing.assert_frame_equal(loaded.best_model.coef_, found.best_model.coef_)
    with pytest.raises(ValueError, match="holds a result"):
        zsr.load_model(tmp_path / "search.zsr")


def test_scikit_learn_models_are_left_out_but_their_report_is_not(tmp_path, unrendered):
    grid = {"estimator": [Ridge(), DecisionTreeRegressor()]}
    result = zsr.cross_validate(Ridge(), sample_problem(), grid)
    result.save(path := tmp_path / "result.zsr")
    loaded = zsr.load_result(path)
    assert loaded.tuning.estimator[:2].tolist() == ["Ridge()", "DecisionTreeRegressor()"]
    pd.testing.assert_frame_equal(loaded.scores(), result.scores())
    loaded.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert f"{result.relative_mse:.3g}%" in page
    assert "intervals hold" in page
    with pytest.raises(ValueError, match="needs the fitted models"):
        loaded.predictions  # noqa: B018

    zsr.search(Ridge(), sample_problem(), grid).save(path)
    with pytest.raises(ValueError, match="saved without its model"):
        zsr.load_result(path).best_model  # noqa: B018


def test_several_outputs_with_network_readings(weeks, tmp_path, unrendered):
    data = weeks.isel(time=slice(504)).rename(temperature="<b>")
    features = ["wind_speed", zsr.NetworkReadings()]
    problem = zsr.Problem(data, ["NO2", "<b>"], features, ["traffic"])
    result = zsr.cross_validate(zsr.DSIL(loss="squared"), problem)
    result.save(path := tmp_path / "result.zsr")
    loaded = zsr.load_result(path, data)
    assert list(loaded) == ["NO2", "<b>"]
    pd.testing.assert_frame_equal(loaded.scores("day").loc["<b>"], result["<b>"].scores("day"))
    pd.testing.assert_frame_equal(loaded.importance().loc["NO2"], result["NO2"].importance())
    with pytest.raises(ValueError, match="values of 'lat' are not"):
        zsr.load_result(path, data.assign(lat=data.lat + 1)).scores()

    loaded.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    for text in repr(loaded), loaded._repr_html_(), page:
        assert "Network readings are on" in text
    assert "<b>" not in loaded._repr_html_() + page
    assert page.count("Against interpolating the other stations") == 2
    idw = zsr.cross_validate(zsr.IDW(), zsr.Problem(data, "NO2", ["wind_speed"])).folds
    np.testing.assert_allclose(baselines(loaded["NO2"], None)["IDW"], idw.relative_mse)


def test_the_first_format_still_opens():
    problem = sample_problem()
    result = zsr.load_result(SAMPLES / "result-1.zsr", problem.data)
    assert result.relative_mse == pytest.approx(0.7536, rel=1e-4)
    squared = ((result.predictions - problem.data.y) ** 2).mean()
    assert float(squared) == pytest.approx(result.folds.mse.mean())
    assert float(squared) == pytest.approx(result.scores().RMSE["overall"] ** 2)
    found = zsr.load_result(SAMPLES / "search-1.zsr")
    assert found.best_params == {"C": 100}
    np.testing.assert_allclose(found.best_model.predict(problem), problem.data.y, atol=1.5)


def test_the_first_format_opens_with_what_its_folds_learned():
    result = zsr.load_result(SAMPLES / "learned-result-1.zsr", network())
    assert result.relative_mse == pytest.approx(39.753753816783025, rel=1e-12)
    # From the models and the rows, and not from the tables that the file holds.
    errors = result.predictions - network().NO2
    assert float((errors**2).mean()) ** 0.5 == pytest.approx(7.5608705649168035, rel=1e-7)
    assert result.scores().RMSE["overall"] == pytest.approx(7.5608705649168035, rel=1e-7)


class MyDSIL(zsr.DSIL):
    pass


def own_model(held=None):
    """A model as the docs teach it, of classes that each call defines anew."""

    @dataclass
    class Levels(zsr.Predictor):
        levels: dict
        held: object

        def mean(self, rows):
            return rows.x[:, self.levels[0]].sum(axis=1) + self.levels[1]

    class Level(zsr.Estimator):
        shift: float = 0.0

        def solve(self, train):
            return Levels({0: [0, 0], 1: train.moments.mean[:, -1].mean() + self.shift}, held)

    return Level(shift=2.0, output_transform="sqrt")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [lambda: MyDSIL(C=3, loss="squared", side_scale=1.0), own_model])
def test_a_users_subclass_keeps_its_models(make, tmp_path, unrendered):
    model, problem = make(), sample_problem()
    (result := zsr.cross_validate(model, problem)).save(path := tmp_path / "result.zsr")
    loaded = zsr.load_result(path, problem.data)
    assert [(type(one), one.get_params()) for one in loaded.models] == 3 * [
        (type(model), model.get_params())
    ]
    xr.testing.assert_equal(loaded.predictions, result.predictions)
    (found := zsr.search(model, problem)).save(path)
    best = zsr.load_result(path).best_model
    xr.testing.assert_equal(best.predict(problem), found.best_model.predict(problem))


def test_a_result_opens_without_the_users_class_and_loses_nothing(tmp_path, unrendered):
    result = zsr.cross_validate(own_model(), problem := sample_problem())
    result.save(path := tmp_path / "result.zsr")
    scores, predictions = result.scores(), result.predictions.compute()
    # Renaming is sure to hide the classes. Whether they are collected depends on earlier tests.
    for kind in *zsr.Estimator.__subclasses__(), *zsr.Predictor.__subclasses__():
        if kind.__name__ in ("Level", "Levels"):
            kind.__name__ = "Hidden"
    loaded = zsr.load_result(path, problem.data)
    pd.testing.assert_frame_equal(loaded.scores(), scores)
    loaded.report(tmp_path / "report.html")
    with pytest.raises(ValueError, match="needs your class Levels"):
        loaded.predictions.compute()
    loaded.save(path)
    _defined = own_model()
    xr.testing.assert_equal(zsr.load_result(path, problem.data).predictions, predictions)


def test_a_predictor_that_holds_code_is_left_out_with_a_warning(tmp_path, unrendered):
    result = zsr.cross_validate(own_model(held=print), sample_problem())
    with pytest.warns(UserWarning, match="saved without its Level models"):
        result.save(path := tmp_path / "result.zsr")
    assert zsr.load_result(path).models == []


def test_notebook_reprs_keep_names_as_text():
    name = '<b>&"x"'
    with pytest.warns(FitFailedWarning, match="grid points failed"):
        results = [
            run(zsr.DSIL(), sample_problem(), {"loss": ["squared", name]})
            for run in (zsr.cross_validate, zsr.search)
        ]
    for html in (result._repr_html_() for result in results):
        assert "<b>" not in html
        assert "&lt;b&gt;&amp;" in html


def test_auto_dsils_tuning_is_saved_with_a_result(tmp_path):
    problem = zsr.Problem(zsr.synthetic_network(n_targets=3, days=21), "NO2", ["wind_speed"])
    result = zsr.cross_validate(zsr.AutoDSIL(budget=2), problem)
    result.save(tmp_path / "result.zsr")
    loaded = zsr.load_result(tmp_path / "result.zsr")
    assert len(loaded.tuning) == 3 * 2
    pd.testing.assert_frame_equal(loaded.tuning, result.tuning)
    for ours, theirs in zip(loaded.models, result.models, strict=True):
        pd.testing.assert_frame_equal(ours.tuning_, theirs.tuning_)

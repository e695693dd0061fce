import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import zsr_dask as zsr
from zsr_dask.evaluation import compare as module

pytestmark = pytest.mark.filterwarnings("ignore:.*grid's edge")

GRID = {"C": [0.01, 100]}


def problem(family="R", m=9, seed=0):
    return zsr.artificial_problem(family, m, 2, n_instances=45, n_features=3, seed=seed)


def rows(problem, targets, times):
    table = problem.data.isel(target=targets, time=times).to_dataframe(["target", "time"])
    return table.drop(columns="y").to_numpy(), table["y"].to_numpy()


@pytest.mark.parametrize("use_side", [True, False])
def test_a_regressor_scores_as_in_a_plain_loop(use_side, client):
    given, regressor = problem(), make_pipeline(StandardScaler(), Ridge(3.0))
    model = regressor if use_side else zsr.SklearnRegressor(regressor, use_side=False)
    result = zsr.cross_validate(model, given, client=client)
    columns = slice(None if use_side else 3)
    for fold, mse in zip(zsr.ZeroShotKFold().split(given), result.folds["mse"], strict=True):
        (x, y), (x2, y2) = (
            rows(given, fold.train_targets, fold.train_times),
            rows(given, fold.test_targets, fold.test_times),
        )
        errors = regressor.fit(x[:, columns], y).predict(x2[:, columns]) - y2
        assert mse == pytest.approx(np.mean(errors**2))


def test_a_regressor_is_tuned_by_its_own_names_and_never_stored(tmp_path):
    for _ in "run", "resume":
        found = zsr.search(Ridge(), problem(), {"alpha": [1e9, 1]}, checkpoint=tmp_path / "kept")
        assert found.best_params == {"alpha": 1} == {"alpha": found.best_model.estimator_.alpha}
    assert not list(tmp_path.glob("kept/fit-*"))
    assert found.best_model.predict(problem()).shape == (9, 45)
    with pytest.raises(ValueError, match="Ridge cannot be saved"):
        found.best_model.save(tmp_path / "model.zsr")


def test_each_cell_is_that_models_cross_validation(client):
    models = zsr.paper_models(loss="squared")
    tree, depths = DecisionTreeRegressor(random_state=0), {"max_depth": [1, 3]}
    problems = {"R": problem("R"), "S": problem("S")}
    entries = models | {"tree": (tree, depths), "ridge": Ridge()}
    result = zsr.compare(entries, problems, GRID, client=client)
    alone = {name: (model, GRID) for name, model in models.items()}
    for name, (model, grid) in (alone | {"tree": (tree, depths), "ridge": (Ridge(), None)}).items():
        expected = zsr.cross_validate(model, problems["S"], grid).relative_mse
        assert result.relative_mse.loc["S", name] == pytest.approx(expected)
    assert result.ranks.loc["R", "DSIL"] == 1
    assert len(result.folds) == 2 * 8 * 3


def test_lists_are_named_for_you():
    result = zsr.compare([zsr.DSIL(), zsr.DSIL(side_scale=0), Ridge()], [problem(), problem("S")])
    assert list(result.relative_mse) == ["DSIL", "DSIL(side_scale=0)", "Ridge"]
    assert list(result.relative_mse.index) == ["y #1", "y #2"]


def test_a_checkpoint_redoes_only_what_changed(tmp_path, monkeypatch):
    models = {"dsil": zsr.DSIL(loss="squared"), "ridge": Ridge()}
    first = zsr.compare(models, problem(), GRID, checkpoint=tmp_path)
    calls = []

    def counted(model, *args, **kwargs):
        calls.append(model)
        return zsr.cross_validate(model, *args, **kwargs)

    monkeypatch.setattr(module, "cross_validate", counted)
    again = zsr.compare(models, problem(), GRID, checkpoint=tmp_path)
    pd.testing.assert_frame_equal(again.folds, first.folds)
    assert not calls
    changed = zsr.compare(models | {"ridge": Ridge(50)}, problem(), GRID, checkpoint=tmp_path)
    assert len(calls) == 1
    assert_allclose(changed.relative_mse["dsil"], first.relative_mse["dsil"])
    zsr.compare(models, problem(seed=1), GRID, checkpoint=tmp_path)
    zsr.compare(models, problem(), GRID, zsr.ZeroShotKFold(seed=1), checkpoint=tmp_path)
    assert len(calls) == 5


@pytest.mark.parametrize(
    ("models", "problems", "grid", "message"),
    [
        ([], [problem()], None, "no model"),
        ([zsr.DSIL()], [problem()], {"c": [1]}, "Did you mean 'C'"),
        ({"a": zsr.DSIL(), "b": zsr.MPLC(C=-1)}, [problem()], None, "b: C must be"),
        ([zsr.DSIL()], {"fine": problem(), "few": problem(m=2)}, None, "few: 3 folds need"),
        ([zsr.DSIL(), LogisticRegression()], [problem()], None, "scikit-learn regressor"),
        ([zsr.DSIL], [problem()], None, r"such as DSIL\(\)"),
        ([zsr.DSIL()], problem().data, None, "Expected a Problem"),
    ],
)
def test_bad_input_is_refused_before_any_fit(models, problems, grid, message, monkeypatch):
    monkeypatch.delattr(module, "cross_validate")
    with pytest.raises((ValueError, TypeError), match=message):
        zsr.compare(models, problems, grid)


def test_a_failing_fit_names_its_model_and_problem():
    with pytest.raises(ValueError, match=r"Ridge\(alpha=-1\) on y: .*alpha"):
        zsr.compare([Ridge(-1)], problem())

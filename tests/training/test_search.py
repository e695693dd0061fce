import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import FitFailedWarning

import zsr_dask as zsr
from tests.networks import no2_problem
from tests.oracles import network
from zsr_dask.data.loading import _Loader
from zsr_dask.models import dsil as bilinear


@pytest.fixture
def problem():
    return zsr.Problem.from_arrays(*network(9))


def test_the_best_point_is_refitted_on_everything(problem):
    model = zsr.DSIL(epsilon=0.2)
    found = zsr.search(model, problem, {"C": np.array([1e-4, 1e-3, 1])})
    assert found.best_params == {"C": 1}
    pd.testing.assert_frame_equal(found.best_model.coef_, zsr.DSIL(1, 0.2).fit(problem).coef_)
    assert not hasattr(model, "coef_")


def test_ties_go_to_the_simpler_model():
    X, S, Y = network(9)
    grid = {"C": [10, 0.1, 1], "side_scale": [1, 0], "epsilon": [20, 30]}
    found = zsr.search(zsr.DSIL(), zsr.Problem.from_arrays(X, S, Y), grid)
    assert found.best_params == {"C": 0.1, "side_scale": 0, "epsilon": 30}


def test_a_best_value_on_the_edge_is_reported(problem):
    with pytest.warns(UserWarning, match="best C=0.001 is on the grid's edge"):
        found = zsr.search(zsr.DSIL(), problem, {"C": [1e-4, 1e-3], "epsilon": [0.1]})
    assert found.on_edge == ["C"]
    assert zsr.search(zsr.DSIL(), problem, {"side_scale": [0, 1, 1e-4], "C": 1}).on_edge == [
        "side_scale"
    ]


def test_one_gram_serves_a_folds_whole_grid(problem, monkeypatch):
    built, assemble = [], bilinear.assemble
    monkeypatch.setattr(bilinear, "assemble", lambda lazy: built.append(1) or assemble(lazy))
    zsr.search(zsr.DSIL(solver="gram"), problem, {"C": [0.01, 0.1], "epsilon": [0.1, 0.2]})
    assert len(built) == 3 + 1


def test_a_squared_loss_search_reads_each_row_once(small_store, monkeypatch):
    rows, load = [], _Loader.__call__

    def counted(self, *needs):
        blocks = load(self, *needs)
        rows.append(sum(map(len, blocks)))
        return blocks

    monkeypatch.setattr(_Loader, "__call__", counted)
    grid = {"C": [0.01, 1], "side_scale": [0, 1]}
    found = zsr.search(zsr.DSIL(loss="squared"), no2_problem(zsr.open_store(small_store)), grid)
    assert sum(rows) == found.best_model.n_rows_


def test_a_failing_point_is_reported_and_the_rest_go_on(small_network, client):
    grid = [{"C": [-1, 0.01]}, {"solver": ["gram"]}, {"side_scale": [1e200]}]
    with pytest.warns(FitFailedWarning, match="3 of 4 grid points failed"):
        found = zsr.search(zsr.DSIL(), no2_problem(small_network), grid, client=client)
    assert found.best_params == {"C": 0.01}
    assert found.tuning.mse.notna().tolist() == [False, True, False, False]
    assert "C must be" in found.tuning.error[0]
    assert "The Gram matrix" in found.tuning.error[2]
    assert "badly scaled" in found.tuning.error[3]


@pytest.mark.parametrize(
    ("grid", "message"),
    [({"c": [1]}, "Did you mean 'C'"), ({"C": []}, "no values"), ({"C": [-1, 0]}, "above 0")],
)
def test_a_bad_grid_is_refused(problem, grid, message):
    with pytest.raises(ValueError, match=message):
        zsr.search(zsr.DSIL(), problem, grid)

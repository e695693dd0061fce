import numpy as np
import pandas as pd
import pytest
import xarray as xr

from zsr_dask import embeddings as emb
from zsr_dask.embeddings import KMM, ConditionalEmbedding


@pytest.mark.parametrize("form", [pd.DataFrame, xr.DataArray])
def test_estimators_on_rows_match_columns_by_name(form):
    table = pd.DataFrame(np.random.default_rng(0).normal([0, 5], size=(60, 2)), columns=["a", "b"])
    X, swapped = form(table), form(table[["b", "a"]])
    np.testing.assert_allclose(KMM().fit(X, swapped).weights_, KMM().fit(X, X).weights_)
    with pytest.raises(ValueError, match="X_test has the columns"):
        KMM().fit(X, table.add_prefix("new "))
    for model in KMM().fit(X, X), ConditionalEmbedding(n_components=20).fit(X, table.a):
        assert np.array_equal(model.predict(X), model.predict(table))
        np.testing.assert_allclose(model.predict(swapped), model.predict(table))


@pytest.mark.parametrize(
    "call",
    [
        lambda clean, coded: ConditionalEmbedding().fit(clean, coded[:, 0]),
        lambda clean, coded: (
            ConditionalEmbedding(n_components=9).fit(clean, clean[:, 0]).predict(coded)
        ),
        lambda clean, coded: KMM().fit(coded, clean),
        lambda clean, coded: KMM().fit(clean, coded),
        emb.mmd_test,
        emb.hsic,
    ],
)
def test_a_code_for_a_gap_is_refused_where_nan_is(call):
    clean = np.random.default_rng(0).normal(20, 5, (60, 2))
    with pytest.raises(ValueError, match="-999 in column 0"):
        call(clean, np.where(clean < 13, -999, clean))


def test_a_pressure_of_999_is_a_reading():
    assert emb.mmd_squared([999, 1001], [1003, 1005], kernel="linear") == pytest.approx(16)


def test_belief_propagation_takes_a_code_for_a_gap():
    table = np.random.default_rng(0).normal(20, 5, (200, 2)).cumsum(axis=1)
    table[::9, 0] = np.nan
    coded, graph = np.nan_to_num(table, nan=-9999), emb.BeliefPropagation([(0, 1)])
    expected = graph.fit(table).infer(table[:1]).mean
    with pytest.warns(UserWarning, match="-9999"):
        np.testing.assert_allclose(graph.fit(coded).infer(coded[:1]).mean, expected)

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from zsr_dask.embeddings import KMM, ConditionalEmbedding


@pytest.mark.parametrize("form", [pd.DataFrame, xr.DataArray])
def test_estimators_on_rows_refuse_swapped_columns(form):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["a", "b"])
    X, swapped = form(table), form(table[["b", "a"]])
    with pytest.raises(ValueError, match="X_test has the columns"):
        KMM().fit(X, swapped)
    with pytest.raises(ValueError, match="X_test has the columns"):
        KMM().fit(X, pd.DataFrame(table.to_numpy()))
    for model in KMM().fit(X, X), ConditionalEmbedding().fit(X, table.a):
        assert np.array_equal(model.predict(X), model.predict(table))
        with pytest.raises(ValueError, match="same order"):
            model.predict(swapped)

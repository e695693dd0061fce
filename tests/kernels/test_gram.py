import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zsr_dask as zsr
from tests.networks import no_computing
from tests.oracles import phi
from zsr_dask.kernels import gram as formulas
from zsr_dask.kernels.gram import assemble


def rows(n, a_x=4, a_s=3, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, a_x)), rng.normal(size=(n, a_s))


@settings(max_examples=30)
@given(
    n=st.integers(1, 30),
    n2=st.none() | st.integers(1, 30),
    a_x=st.integers(0, 12),
    a_s=st.integers(0, 16),
    chunks=st.just("auto") | st.integers(4, 40) | st.tuples(st.integers(4, 40), st.integers(4, 40)),
)
def test_formulas_agree_for_any_chunking(n, n2, a_x, a_s, chunks):
    left = rows(n, a_x, a_s)
    right = () if n2 is None else rows(n2, a_x, a_s, seed=1)
    expected = phi(*left) @ phi(*(right or left)).T
    for formula in "quadratic", "phi", "product":
        found = zsr.gram(*left, *right, formula=formula, chunks=chunks).compute(scheduler="sync")
        assert np.abs(found - expected).max() <= 1e-10 * np.abs(expected).max()


def test_is_lazy_and_float64_for_single_precision_dask_input():
    x, s = (part.astype("f4") for part in rows(20))
    with no_computing():
        kernel = zsr.gram(da.from_array(x, (7, 2)), da.from_array(s, (3, 1)), chunks=8)
    assert kernel.chunks == ((8, 8, 4), (8, 8, 4))
    features = phi(x.astype(float), s.astype(float))
    np.testing.assert_allclose(assemble(kernel), features @ features.T, atol=1e-11)


def test_symmetric_blocks_are_computed_once(monkeypatch):
    calls, formula = [], formulas.FORMULAS["quadratic"]
    monkeypatch.setitem(formulas.FORMULAS, "quadratic", lambda *a: calls.append(1) or formula(*a))
    zsr.gram(*rows(40), chunks=10).compute(scheduler="sync")
    assert len(calls) == 10


def test_streams_into_a_product_and_to_zarr_on_a_cluster(client, tmp_path):
    x, s = rows(300)
    kernel, expected = zsr.gram(x, s, chunks=64), phi(x, s) @ phi(x, s).T
    np.testing.assert_allclose(client.compute(kernel @ x[:, 0]).result(), expected @ x[:, 0])
    client.compute(kernel.to_zarr(tmp_path / "k.zarr", compute=False)).result()
    np.testing.assert_allclose(da.from_zarr(tmp_path / "k.zarr").compute(), expected, atol=1e-10)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"S": np.ones((2, 3))}, "5 rows but S has 2"),
        ({"X": np.ones(5)}, "rows and columns"),
        ({"X": np.full((5, 4), np.inf)}, "infinity"),
        ({"X2": np.ones((5, 4))}, "both X2 and S2"),
        ({"X2": np.ones((5, 2)), "S2": np.ones((5, 3))}, "4 columns but X2 has 2"),
        ({"formula": "quadratc"}, "Did you mean 'quadratic'"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        zsr.gram(**dict(zip("XS", rows(5), strict=True)) | change)

import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from zsr_dask.embeddings.core import Embedding, JointEmbedding
from zsr_dask.embeddings.options import APPROXIMATIONS, choose_map

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(300, 2)), RNG.normal(0.5, size=(200, 2))


def test_an_embedding_is_a_weighted_sum_of_kernels():
    a = np.random.default_rng(1).normal(size=300)
    p, q = Embedding(X, a, bandwidth=1), Embedding(Y, bandwidth=1)
    assert p(Y) == pytest.approx(rbf_kernel(Y, X, gamma=0.5) @ a)
    signed = np.append(a, np.full(200, -1 / 200))
    square = signed @ rbf_kernel(np.vstack([X, Y]), gamma=0.5) @ signed
    assert p.distance(q) == pytest.approx(np.sqrt(square))
    assert p.expect() == pytest.approx(a @ X)


def test_a_joint_embedding_under_delta_kernels_is_a_table():
    x, y = Embedding([0, 0, 1, 1], kernel="delta"), Embedding([0, 1, 1, 1], kernel="delta")
    joint = JointEmbedding(x, y)
    assert joint([0, 0, 1, 1], [0, 1, 0, 1]).tolist() == [0.25, 0.25, 0, 0.5]
    assert joint.distance(JointEmbedding(x, y, [1, 0, 0, 0])) ** 2 == pytest.approx(14 / 16)


@pytest.mark.parametrize("approximation", APPROXIMATIONS)
def test_feature_maps_converge_to_the_exact_inner_products(approximation):
    p, q = Embedding(X, bandwidth=1), Embedding(Y, bandwidth=1)
    errors = []
    for rank in (4, 400):
        z = choose_map(np.vstack([X, Y]), p.kernel, rank, approximation)
        errors.append(abs(p._vector(z) @ q._vector(z) - p.inner(q)))
    assert errors[1] < (0.05 if approximation == "fourier" else 1e-8) < errors[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Embedding([]), "is empty"),
        (lambda: Embedding([1, np.nan]), "NaN or infinity in 1 of its rows, first in row 1"),
        (lambda: Embedding(["a"]), "must be real numbers"),
        (lambda: Embedding(X, [1, 2]), "one weight for each"),
        (lambda: Embedding(X)([1, 2, 3]), "1 columns where 2"),
        (lambda: Embedding(X).inner(Embedding(Y)), "kernel=first.kernel"),
        (lambda: JointEmbedding(Embedding(X), Embedding(Y)), "x has 300, y has 200"),
        (lambda: (big := Embedding(np.arange(50_001))).inner(big), "50,000 rows.*n_components"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

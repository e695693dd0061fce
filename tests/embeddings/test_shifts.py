import numpy as np
import pandas as pd
import pytest
from scipy.linalg import eig, subspace_angles
from scipy.optimize import minimize
from sklearn.metrics.pairwise import rbf_kernel

from benchmarks import planted
from zsr_dask import embeddings as emb
from zsr_dask._archive import read_archive, write_archive

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(60, 2)), RNG.normal(0.7, 0.7, size=(50, 2))
Y, GROUPS = X[:, 0] + 0.3 * RNG.normal(size=60), np.arange(60) % 3


def test_kmm_solves_its_quadratic_program_and_the_low_rank_form_converges():
    gram, cross = rbf_kernel(X, gamma=0.5), rbf_kernel(X, NEW, gamma=0.5).mean(axis=1)
    quadratic = gram / 60 + 0.01 * (1 - gram.mean()) * np.eye(60)
    best = minimize(
        lambda b: (b @ quadratic @ b - 2 * cross @ b, 2 * (quadratic @ b - cross)),
        np.ones(60),
        jac=True,
        bounds=[(0, 3)] * 60,
        constraints={"type": "eq", "fun": lambda b: b.mean() - 1},
        options={"ftol": 1e-14, "maxiter": 500},
    ).x
    assert (best.min(), best.max()) == pytest.approx((0, 3), abs=1e-9)
    fits = (
        emb.KMM(3, regularization=0.01, bandwidth=1, n_components=r) for r in (5, 30, 110, None)
    )
    errors = [np.abs(fit.fit(X, NEW).weights_ - best).max() for fit in fits]
    assert errors[0] > errors[1] > 1e-3 > max(errors[2:])


def test_kmm_gives_a_function_near_the_ratio_of_densities(tmp_path):
    rng = np.random.default_rng(0)
    x, many = rng.normal(size=(25_000, 1)), rng.normal(size=(200_000, 1))
    fit = emb.KMM(n_components=30).fit(x, rng.normal(0.5, size=(5000, 1)))
    assert fit.weights_.mean() == pytest.approx(1)
    assert np.abs(fit.predict(many) - np.exp(0.5 * many[:, 0] - 0.125)).mean() < 0.05
    assert fit.effective_rows_ == pytest.approx(25_000 * np.exp(-0.25), rel=0.05)
    write_archive(tmp_path / "weights", "weights", fit.weighting_)
    assert read_archive(tmp_path / "weights", "weights")(x) == pytest.approx(fit.weights_)


def test_kmm_lowers_the_error_under_covariate_shift():
    found = planted.covariate_shift(0)
    assert found["MSE with KMM"] < 0.4 * found["MSE"]


def test_kmm_stays_valid_with_no_shift_and_with_no_overlap():
    assert emb.KMM().fit(X, X).weights_ == pytest.approx(1, abs=1e-5)
    far = emb.KMM().fit(X, NEW + 100).weights_
    assert far.mean() == pytest.approx(1)
    assert 0 <= far.min() <= far.max() <= 10


def test_target_shift_is_recovered():
    found = planted.target_shift(0)
    assert found["weighted mean of y"] == pytest.approx(0.7, abs=0.07)
    assert found["correlation with the true weights"] > 0.9


@pytest.mark.parametrize("rank", [None, 10])
def test_target_shift_under_delta_kernels_inverts_the_table(rank):
    # P(x = 1) is 0.2 on clean hours and 0.9 on dirty ones, so 0.76 means four fifths are dirty.
    x = np.repeat([0, 1, 0, 1], [80, 20, 10, 90])[:, None]
    y, new = np.repeat(["clean", "dirty"], 100), np.repeat([0, 1], [24, 76])
    fit = emb.TargetShift(kernel="delta", regularization=1e-6, n_components=rank).fit(x, y, new)
    assert fit.predict(["dirty", "clean"]) == pytest.approx([1.6, 0.4], abs=1e-3)
    with pytest.raises(ValueError, match="no class 'smoky'"):
        fit.predict(["smoky"])


@pytest.mark.parametrize("rise", [0, 0.7])
def test_location_scale_shift_is_recovered_with_or_without_target_shift(rise):
    found = planted.location_scale_shift(0, rise)
    assert found["RMS error after"] < 0.08 * found["RMS error before"]
    assert found["weighted mean of y"] == pytest.approx(rise, abs=0.1)


def test_a_shift_that_differs_by_class_is_recovered():
    found = planted.class_shift(0)
    assert found["RMS error after"] < 0.08 * found["RMS error before"]


def test_the_low_rank_location_scale_shift_converges_to_the_exact_one():
    labels, options = Y > 0, {"output_kernel": "delta", "regularization": 1e-6}
    gain = np.where(labels[:, None], [2.0, 1.2], [1.5, 0.8])
    new = X * gain + labels[:, None]
    exact, low = (emb.LocationScaleShift(n_components=r, **options) for r in (None, 120))
    assert exact.fit(X, labels, new).scale(labels) == pytest.approx(gain, abs=0.01)
    assert exact.location([False, True]) == pytest.approx(np.array([[0, 0], [1, 1]]), abs=0.01)
    assert low.fit(X, labels, new).transform(X, labels) == pytest.approx(new, abs=0.02)


@pytest.mark.parametrize("supervised", [True, False])
def test_dica_lowers_the_distributional_variance_and_keeps_the_signal(supervised):
    found = planted.invariant_features(0, supervised)
    assert found["distributional variance after"] < 0.3 * found["distributional variance before"]
    assert found["R² after"] > 0.85 * found["R² before"]


@pytest.mark.parametrize("rank", [None, 60])
@pytest.mark.parametrize("supervised", [True, False])
def test_dica_solves_the_eigenproblem_on_gram_matrices(supervised, rank):
    H, labels = np.eye(60) - 1 / 60, np.digitize(Y, [-0.5, 0.5])
    K = H @ rbf_kernel(X, gamma=0.5) @ H
    members = np.eye(3)[GROUPS] / 20
    Q = members @ (np.eye(3) - 1 / 3) @ members.T / 3
    L = H @ np.equal.outer(labels, labels) @ H
    smoother = L @ np.linalg.pinv(L, hermitian=True, rtol=1e-8) if supervised else np.eye(60)
    values, vectors = eig(smoother @ K / 60, Q @ K + 0.01 * K.trace() / 60 * np.eye(60))
    expected = K @ vectors[:, np.argsort(-values.real)[:2]].real
    options = {"regularization": 0.01, "bandwidth": 1, "output_kernel": "delta"}
    dica = emb.DICA(2, supervised=supervised, n_components=rank, **options)
    found = dica.fit_transform(X, labels, groups=GROUPS)
    assert subspace_angles(found, expected).max() < 2e-3
    assert [*found.mean(axis=0), *found.std(axis=0)] == pytest.approx([0, 0, 1, 1], abs=1e-6)


def test_a_fitted_dica_is_plain_data(tmp_path):
    dica = emb.DICA(approximation="fourier").fit(X, Y, np.array(["a", "b", "c"])[GROUPS])
    write_archive(tmp_path / "dica", "dica", dica.projection_)
    assert read_archive(tmp_path / "dica", "dica")(NEW) == pytest.approx(dica.transform(NEW))


LONG = np.tile(X, (90, 1))
TABLE = pd.DataFrame(X, columns=["a", "b"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: emb.KMM().fit(X, NEW[:, :1]), "X_test has 1 columns where 2"),
        (lambda: emb.KMM().fit(X, NEW[:0]), "X_test is empty"),
        (lambda: emb.KMM().fit(TABLE, TABLE.add_prefix("new ")), "X_test has the columns"),
        (lambda: emb.KMM(1).fit(X, NEW), "above 1"),
        (lambda: emb.KMM(n_components=None).fit(LONG, NEW), "5,000 rows.*n_components"),
        (lambda: emb.TargetShift().fit(X, Y * 0, NEW), "of y is constant"),
        (lambda: emb.LocationScaleShift().fit(X, Y, NEW * np.nan), "X_test has NaN"),
        (lambda: emb.LocationScaleShift(n_components=None).fit(X, Y, LONG), "n_components"),
        (lambda: emb.DICA().fit(X, Y), "Give groups"),
        (lambda: emb.DICA().fit(X, Y, GROUPS[1:]), "groups has 59"),
        (lambda: emb.DICA(3, kernel="linear").fit(X, Y, GROUPS), "only 2 feature"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

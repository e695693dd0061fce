import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.stats import norm
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

from zsr_dask import embeddings as emb

RNG = np.random.default_rng(0)
SPREADS = RNG.uniform(0.5, 2, 16)
BAGS = [RNG.normal(0, spread, (30 + number, 1)) for number, spread in enumerate(SPREADS)]
GRAM = np.array([[rbf_kernel(p, q, gamma=0.5).mean() for q in BAGS] for p in BAGS])
D = np.sqrt((GRAM.diagonal() + GRAM.diagonal()[:, None] - 2 * GRAM).clip(0))
OUTER = {
    "linear": GRAM,
    "gaussian": np.exp(-(D**2) / (2 * 0.7**2)),
    "exponential": np.exp(-D / (2 * 0.7**2)),
    "cauchy": 1 / (1 + D**2 / 0.7**2),
    "generalized_t": 1 / (1 + D**0.7),
    "inverse_multiquadric": (D**2 + 0.7**2) ** -0.5,
}


@pytest.mark.parametrize("rank", [None, 100])
@pytest.mark.parametrize("outer", OUTER)
def test_regression_equals_its_formula(outer, rank):
    labels, gram = np.column_stack([SPREADS, SPREADS**2])[:12], OUTER[outer]
    options = {"outer_bandwidth": 0.7, "bandwidth": 1, "n_components": rank, "fit_intercept": False}
    model = emb.DistributionRegressor(0.01, outer_kernel=outer, **options).fit(BAGS[:12], labels)
    expected = gram[:, :12] @ np.linalg.solve(gram[:12, :12] + 0.12 * np.eye(12), labels)
    assert model.predict(BAGS) == pytest.approx(expected, rel=1e-2 if rank else 1e-6)


@pytest.mark.parametrize("outer", OUTER)
def test_the_defaults_learn_a_spread_under_cross_validation(outer):
    rng = np.random.default_rng(0)
    bags = [rng.normal(1000, spread, 400) for spread in SPREADS]
    model = emb.DistributionRegressor(outer_kernel=outer, n_components=20)
    errors = cross_val_score(model, bags, SPREADS + 50, cv=2, scoring="neg_mean_squared_error")
    assert -errors.mean() < 0.2 * SPREADS.var()


def test_the_support_measure_machine_is_an_svm_on_the_outer_kernel():
    classes, gram = np.where(SPREADS > 1.3, "gusty", "calm"), OUTER["cauchy"]
    options = {"outer_kernel": "cauchy", "outer_bandwidth": 0.7, "bandwidth": 1}
    machine = emb.SupportMeasureMachine(10, **options).fit(BAGS[:12], classes[:12])
    svm = SVC(C=10, kernel="precomputed").fit(gram[:12, :12], classes[:12])
    expected = svm.decision_function(gram[:, :12])
    assert machine.decision_function(BAGS) == pytest.approx(expected, abs=1e-2)
    assert machine.predict(BAGS).tolist() == svm.predict(gram[:, :12]).tolist()


def test_gaussians_with_one_mean_are_told_apart_by_their_covariances():
    signs = np.resize([-1, 1], 20)
    slants = signs * np.random.default_rng(0).uniform(0.3, 0.9, 20)
    inputs = emb.Gaussians(np.zeros((20, 2)), [[[1, r], [r, 1]] for r in slants])
    machine = emb.SupportMeasureMachine().fit(inputs[:12], signs[:12])
    assert machine.score(inputs[12:], signs[12:]) == 1
    with pytest.raises(ValueError, match="Give Gaussians both"):
        machine.predict(BAGS)


def test_the_density_solves_its_program():
    x, means = np.random.default_rng(0).normal(size=(200, 1)), np.linspace(-3, 3, 6)
    fit = emb.DensityEstimate(
        emb.Gaussians(means, [0.5] * 6), regularization=0.01, bandwidth=1
    ).fit(x)
    grid = np.linspace(-9, 9, 400)[:, None]
    masses = norm.pdf(grid, means, 0.5**0.5) * (grid[1] - grid[0])
    products = masses.T @ rbf_kernel(grid, gamma=0.5) @ masses + 0.01 * np.eye(6)
    matches = rbf_kernel(x, grid, gamma=0.5).mean(axis=0) @ masses
    best = minimize(
        lambda w: w @ products @ w - 2 * matches @ w,
        np.full(6, 1 / 6),
        bounds=[(0, 1)] * 6,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-14,
    )
    assert fit.weights_ == pytest.approx(best.x, abs=1e-4)
    assert np.exp(fit.score_samples(x)) == pytest.approx(
        norm.pdf(x, means, 0.5**0.5) @ fit.weights_
    )


def test_the_default_density_finds_two_modes():
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(990, 3, 450), rng.normal(1015, 6, 1050))[:, None]
    fit, grid = emb.DensityEstimate().fit(x), np.arange(960.0, 1060)
    truth = 0.3 * norm.pdf(grid, 990, 3) + 0.7 * norm.pdf(grid, 1015, 6)
    assert np.abs(np.exp(fit.score_samples(grid[:, None])) - truth).sum() < 0.12
    assert np.mean(fit.sample(5000) < 1000) == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: emb.DistributionRegressor().fit(BAGS, SPREADS[1:]), "each of 16 bags"),
        (lambda: emb.DistributionRegressor().fit([], []), "not empty"),
        (lambda: emb.DistributionRegressor().fit([[1, 2], []], [1, 2]), "Sample 1 is empty"),
        (lambda: emb.DistributionRegressor().fit(BAGS, SPREADS * np.nan), "y has NaN"),
        (lambda: emb.DistributionRegressor().fit(BAGS, SPREADS).predict([GRAM]), "16 columns"),
        (lambda: emb.DistributionRegressor(outer_kernel="t").fit(BAGS, SPREADS), "no outer_kernel"),
        (lambda: emb.Gaussians([[0, 0]], [[[1, 2], [2, 1]]]), "no negative eigenvalue"),
        (lambda: emb.mmd_matrix(emb.Gaussians([0, 1], [1, 1]), kernel="poly"), "closed form"),
        (lambda: emb.DensityEstimate(emb.Gaussians([0], [0])).fit(BAGS[0]), "singular"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

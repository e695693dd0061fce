from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.utils.estimator_checks import check_estimator

from benchmarks import planted
from zsr_dask import embeddings as emb
from zsr_dask.embeddings.structure import _gains

X = np.random.default_rng(0).normal(size=(80, 5))
CHAIN = 2 * np.eye(3) + np.eye(3, k=1) + np.eye(3, k=-1)


@pytest.mark.parametrize("seed", range(3))
def test_bahsic_finds_three_side_features_among_twenty(seed):
    assert planted.side_features(seed)["BAHSIC finds all 3"]


@pytest.mark.parametrize("rank", [None, 80])
def test_bahsic_drops_what_a_naive_elimination_drops(rank):
    y, z = X[:, 0] * X[:, 3] + X[:, 4], (X - X.mean(axis=0)) / X.std(axis=0)
    left, ranking, kernels = [0, 1, 2, 3, 4], np.ones(5), {"bandwidth": [2, None]}
    while len(left) > 1:
        scores = [emb.hsic(z[:, np.setdiff1d(left, c)], y, unbiased=True, **kernels) for c in left]
        worst = left.pop(np.argmax(scores))
        ranking[worst] = len(left) + 1
    selector = emb.BAHSIC(kernel="rbf", bandwidth=2, n_components=rank).fit(X, y)
    assert selector.ranking_.tolist() == ranking.tolist()


def test_bahsic_takes_named_columns_and_text_labels():
    table = pd.DataFrame(X, columns=list("abcde"))
    selector = emb.BAHSIC(1).fit(table, pd.Series(np.where(abs(X[:, 2]) > 0.7, "urban", "rural")))
    assert selector.get_feature_names_out().tolist() == ["c"]


def objective(gram, labels, structure):
    n, marks = len(gram), np.eye(len(structure))[labels]
    marks, H = marks / np.sqrt(marks.sum(axis=0)), np.eye(n) - 1 / n
    return np.trace(H @ gram @ H @ marks @ structure @ marks.T) / n**2


@pytest.mark.parametrize("structure", [np.eye(3), CHAIN])
def test_cluhsic_reaches_the_best_of_all_labellings(structure):
    gram = rbf_kernel(X[:7, :2], gamma=0.5)
    labellings = [list(one) for one in product(range(3), repeat=7) if len(set(one)) == 3]
    fit = emb.CLUHSIC(3, structure=structure, bandwidth=1).fit(X[:7, :2])
    assert fit.hsic_ == pytest.approx(objective(gram, fit.labels_, structure))
    assert fit.hsic_ == pytest.approx(max(objective(gram, one, structure) for one in labellings))


def test_the_gain_of_a_move_is_exact():
    z, labels = X[:9] - X[:9].mean(axis=0), np.array([0, 0, 1, 1, 1, 2, 2, 2, 2])
    moved = [[np.where(np.arange(9) == i, to, labels) for to in range(3)] for i in range(9)]
    values = np.array([[objective(z @ z.T, one, CHAIN) for one in row] for row in moved])
    assert _gains(z, labels, CHAIN) == pytest.approx(81 * (values - values[0, 0]))


@pytest.mark.parametrize("rank", [None, 10])
def test_a_chain_numbers_the_clusters_in_order(rank):
    truth = np.repeat([0, 1, 2], 20)
    fit = emb.CLUHSIC(3, structure=CHAIN, n_components=rank).fit(X[:60, :2] * 0.1 + truth[:, None])
    assert fit.labels_.tolist() in (truth.tolist(), (2 - truth).tolist())


ANGLES = 5 * np.linspace(0, 1, 16) ** 1.2
ARC = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


def test_muhsic_pulls_an_arc_straight():
    links = np.linalg.norm(np.diff(ARC, axis=0), axis=1)
    line, errors = np.append(0, links.cumsum())[:, None], []
    for rank in 1, 4, None:
        layout = emb.MUHSIC(n_neighbors=1, kernel="linear", n_components=rank)
        errors.append(np.abs(pdist(layout.fit_transform(ARC, ANGLES)) - pdist(line)).max())
    assert errors[0] > errors[1] > 1e-3 > errors[2]


def test_muhsic_parts_the_classes_of_many_rows_and_bears_repeats():
    classes = np.where(X[:, 0] > 0, "urban", "rural")
    rows = np.vstack([X * [0.7, 2, 2, 1, 1], X[:1]])[[*range(80), 0]]
    layout = emb.MUHSIC(n_components=12).fit_transform(rows, np.append(classes, classes[0]))
    plain = np.linalg.svd(rows - rows.mean(axis=0))[0][:80, :2]
    assert emb.hsic(layout[:80], X[:, 0] > 0) > 2 * emb.hsic(plain, X[:, 0] > 0)


class TwoDomains(emb.DICA):
    def fit(self, X, y=None, groups=None):
        rows = X.shape[0] if hasattr(X, "shape") else len(np.asarray(X))
        return super().fit(X, y, np.arange(rows) % 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [emb.BAHSIC(), emb.CLUHSIC(), emb.MUHSIC(n_components=3), emb.DensityEstimate(), TwoDomains(1)],
)
def test_scikit_learn_accepts_the_estimators(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: emb.BAHSIC().fit(X * [1, 1, 0, 1, 1], X[:, 0]), "Column '2' of X is constant"),
        (lambda: emb.BAHSIC().fit(X, X[1:, 0]), "X has 80, y has 79"),
        (lambda: emb.BAHSIC(6).fit(X, X[:, 0]), "X has 5 columns"),
        (lambda: emb.BAHSIC().fit(np.tile(X, (70, 1)), np.arange(5600)), "5,000.*n_components"),
        (lambda: emb.CLUHSIC().fit(np.tile(X, (70, 1))), "5,000.*n_components"),
        (lambda: emb.CLUHSIC(3).fit([[0], [1], [1]]), "only 2 distinct"),
        (lambda: emb.CLUHSIC(2, structure=CHAIN).fit(X), "symmetric 2 × 2"),
        (lambda: emb.MUHSIC(n_components=None).fit(X), "51 rows.*n_components"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

from itertools import pairwise

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.signal import lfilter

import zsr_dask as zsr
from zsr_dask import embeddings as emb
from zsr_dask._archive import read_archive, write_archive

FEATURES = ["temperature", "wind_speed"]


def rows_of(data, names):
    tables = (data.sel(target=target)[names].to_pandas()[names] for target in data.target.values)
    return [table.dropna().to_numpy() for table in tables]


def test_a_fitted_map_embeds_other_targets_that_have_no_output(small_network, tmp_path):
    old, new = small_network.isel(target=slice(6)), small_network.isel(target=slice(6, 9))
    embedder = emb.MeanEmbedder(n_components=30).fit(zsr.Problem(old, "NO2", FEATURES))
    write_archive(tmp_path / "space", "space", embedder.space_)
    space = read_archive(tmp_path / "space", "space")
    found = embedder.transform(zsr.Problem(new.drop_vars("NO2"), features=FEATURES))
    assert found == pytest.approx(np.array([space(x).mean(0) for x in rows_of(new, FEATURES)]))
    with pytest.raises(ValueError, match="The features are"):
        embedder.transform(zsr.Problem(new, features=FEATURES[::-1]))


def test_a_problem_is_measured_as_its_standardised_rows_are(small_network):
    data = small_network.isel(target=[0, 1, 2], time=slice(200))
    problem, rows = zsr.Problem(data, "NO2", FEATURES), rows_of(data, FEATURES)
    exact = emb.mmd_matrix(problem, n_components=None)
    assert list(exact.index) == list(problem.targets)
    assert exact.values == pytest.approx(emb.mmd_matrix(rows, n_components=None).values)
    assert emb.mmd_matrix(problem).values == pytest.approx(exact.values, abs=1e-5)

    one = zsr.Problem(data.isel(target=[0]), "NO2", FEATURES)
    (pairs,) = rows_of(data.isel(target=[0]), [*FEATURES, "NO2"])
    expected = pytest.approx(emb.hsic(pairs[:, :2], pairs[:, 2]), rel=1e-4)
    assert emb.hsic_test(one).statistic == expected
    assert (emb.JointEmbedder().fit(one).transform(one, centered=True) ** 2).sum() == expected
    others = zsr.Problem(data.isel(target=[1, 2]), features=FEATURES)
    expected = pytest.approx(emb.mmd_squared(rows[0], np.vstack(rows[1:])), rel=1e-3)
    assert emb.mmd_test(one, others).statistic == expected
    assert emb.mmd_squared(one, others) == expected


def test_a_store_on_a_cluster_gives_what_memory_gives(small_network, small_store, client):
    def measure(data, client):
        options = {"n_components": 20, "client": client}
        problem = zsr.Problem(data, "NO2", FEATURES)
        return [
            *emb.mmd_matrix(problem, **options).values.ravel(),
            *emb.hsic_test(problem, "wind_speed", n_permutations=99, **options),
            *emb.MeanEmbedder("linear").fit_transform([data.rain[0]], client=client).ravel(),
        ]

    found = measure(zsr.open_store(small_store), client)
    assert found == pytest.approx(measure(small_network, None), abs=1e-6)
    assert found[-2] == 0.01


def test_all_targets_are_embedded_in_one_pass():
    reads = []
    x = np.random.default_rng(0).normal(size=(4, 50, 1))
    lazy = da.from_array(x, (1, 50, 1)).map_blocks(
        lambda b: reads.append(1) or b, meta=x[:0, :0, :0]
    )
    problem = zsr.Problem.from_arrays(lazy, np.zeros((4, 1)))
    embedder = emb.MeanEmbedder().fit(problem)
    reads.clear()
    assert len(embedder.transform(problem)) == len(reads) == 4


def shared_weather(seed):
    """Four targets with gaps and nearly the same two series, which are independent."""
    rng = np.random.default_rng(seed)
    series = lfilter([1], [1, -0.9], rng.normal(size=(2, 1, 900)))[..., 100:]
    series = series + 0.1 * rng.normal(size=(2, 4, 800))
    series[0, 0, :300] = series[0, 1, 500:650] = np.nan
    return zsr.Problem.from_arrays(series[0, ..., None], np.zeros((4, 1)), series[1])


def test_the_tests_of_problems_allow_for_correlation_in_time_and_between_targets():
    options = {"n_permutations": 99, "n_components": 6, "bandwidth": 1}
    problems = [shared_weather(seed) for seed in range(31)]
    pairs = list(pairwise(problems))
    assert sum(emb.hsic_test(p, **options).pvalue <= 0.05 for p in problems) <= 4
    assert sum(emb.mmd_test(p, q, **options).pvalue <= 0.05 for p, q in pairs) <= 4
    assert sum(emb.mmd_test(p, q, 1, **options).pvalue <= 0.05 for p, q in pairs[:10]) >= 5
    warmer = zsr.Problem(problems[1].data + 3, features=["x0"])
    assert emb.mmd_test(problems[0], warmer, **options).pvalue == 0.01


def test_problems_with_the_same_dates_are_paired(small_network):
    low, high = (
        zsr.Problem(small_network.isel(target=[int(place)]), features=FEATURES)
        for place in (
            small_network.elevation.values.argmin(),
            small_network.elevation.values.argmax(),
        )
    )
    assert emb.mmd_test(low, high) == emb.mmd_test(low, high, paired=True)
    assert emb.mmd_test(low, high).pvalue < emb.mmd_test(low, high, paired=False).pvalue


def test_labels_are_matched_to_targets_by_name(small_network):
    problem = zsr.Problem(small_network, features=["temperature"])
    heights = small_network.elevation
    model = emb.DistributionRegressor(n_components=20).fit(problem, heights[::-1])
    assert model.score(problem, heights) > 0.95
    with pytest.raises(ValueError, match="no label for 'synthetic-000'"):
        model.fit(problem, pd.Series(heights[1:], problem.targets[1:]))


def test_bad_problems_are_refused(small_network):
    problem = zsr.Problem(small_network, features=FEATURES)
    empty = small_network.assign(
        rain=xr.where(small_network.target == "synthetic-002", np.nan, small_network.rain)
    )
    for call, message in [
        (lambda: emb.mmd_matrix(zsr.Problem(empty, features=["rain"])), "'synthetic-002' has no"),
        (lambda: emb.mmd_matrix(zsr.Problem(small_network, "NO2")), "no features"),
        (lambda: emb.mmd_matrix(problem, n_components=None), "5,000 rows.*n_components"),
        (lambda: emb.mmd_test(problem, np.eye(2)), "both be Problems"),
        (lambda: emb.hsic_test(problem), "no output"),
        (lambda: emb.hsic_test(zsr.Problem(empty, "NO2", FEATURES), "Temp"), "no feature 'Temp'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_named_columns_are_matched_by_name():
    rng = np.random.default_rng(0)
    X, Y = (pd.DataFrame(rng.normal([0, 5], size=(50, 2)), columns=["a", "b"]) for _ in "XY")
    assert emb.mmd_squared(X, Y[["b", "a"]]) == emb.mmd_squared(X.to_numpy(), Y.to_numpy())
    with pytest.raises(ValueError, match="Y has the columns"):
        emb.mmd_test(X, Y.rename(columns={"a": "c"}))


def test_one_output_is_not_picked_in_silence(small_network):
    with pytest.raises(ValueError, match="one output"):
        emb.hsic_test(zsr.Problem(small_network, ["NO2", "rain"], "temperature"))

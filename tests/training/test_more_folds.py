import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics.pairwise import haversine_distances

import zsr_dask as zsr

KINDS = [zsr.ZeroShotKFold, zsr.LeaveOneTargetOut, zsr.SpatialKFold]


def network(m=9, days=24, seed=0, **places):
    rng = np.random.default_rng(seed)
    time = pd.date_range("2020-01-01", periods=days * 24, freq="h")
    places = {"lon": rng.uniform(0, 3, m), "lat": rng.uniform(50, 53, m)} | places
    x = rng.normal(size=(m, len(time)))
    data = xr.Dataset(
        {"x": (("target", "time"), x), "y": (("target", "time"), x + rng.normal(size=x.shape))}
        | {name: ("target", values) for name, values in places.items()},
        {"target": [f"t{number}" for number in range(m)], "time": time},
    )
    return zsr.Problem(data, "y", ["x"], ["lat"])


def times_tested(problem, folds):
    counts = np.zeros((len(problem.targets), len(problem.time)), int)
    for fold in folds:
        counts[np.ix_(fold.test_targets, fold.test_times)] += 1
    return counts


@settings(max_examples=40)
@given(
    kind=st.sampled_from(KINDS),
    k=st.integers(2, 4),
    gap=st.integers(0, 11),
    forward=st.booleans(),
    all_pairs=st.booleans(),
    repeats=st.integers(1, 2),
    seed=st.integers(0, 99),
)
def test_no_fold_trains_on_what_it_tests(kind, k, gap, forward, all_pairs, repeats, seed):
    problem = network()
    options = {"forward": forward, "all_pairs": all_pairs, "n_repeats": repeats}
    folds = kind(k, "1D", seed, gap=f"{gap}h", **options).split(problem)
    groups = 9 if kind is zsr.LeaveOneTargetOut else k
    assert len(folds) == repeats * groups * (k if all_pairs else 1)
    for fold in folds:
        assert sorted([*fold.train_targets, *fold.test_targets]) == list(range(9))
        candidates = np.arange(fold.test_times.min() if forward else len(problem.time))
        far = np.abs(candidates[:, None] - fold.test_times).min(axis=1) > gap
        assert np.array_equal(fold.train_times, candidates[far])
    if all_pairs:
        first = folds[0].test_times.min() if forward else 0
        assert (times_tested(problem, folds)[:, first:] == repeats).all()


def test_a_gap_in_steps_equals_one_in_hours():
    steps, hours = (zsr.ZeroShotKFold(3, "1D", gap=gap).split(network())[0] for gap in (5, "5h"))
    assert np.array_equal(steps.train_times, hours.train_times)


def test_repeats_begin_with_the_plain_folds_and_then_differ():
    problem = network()
    plain = zsr.ZeroShotKFold(3, "1D").split(problem)
    repeated = zsr.ZeroShotKFold(3, "1D", n_repeats=2).split(problem)
    assert np.array_equal(times_tested(problem, repeated[:3]), times_tested(problem, plain))
    assert not np.array_equal(times_tested(problem, repeated[3:]), times_tested(problem, plain))


def test_spatial_folds_find_towns_even_across_the_date_line():
    problem = network(6, lon=[179.9, -179.9, 170, 170.1, -170, -170.1], lat=np.zeros(6))
    folds = zsr.SpatialKFold(3).split(problem)
    assert sorted(fold.test_targets.tolist() for fold in folds) == [[0, 1], [2, 3], [4, 5]]


def test_the_buffer_is_in_kilometres():
    problem = network(40)
    km = 6371 * haversine_distances(np.radians(problem.data[["lat", "lon"]].to_dataframe()))
    for fold in zsr.SpatialKFold(3, buffer=60).split(problem):
        assert len(fold.train_targets) + len(fold.test_targets) < 40
        assert np.array_equal(fold.train_targets, np.where(km[fold.test_targets].min(0) >= 60)[0])


def test_plane_coordinates():
    problem = network(4, east=[0, 100, 1000, 1100])
    cv = zsr.SpatialKFold(2, coordinates=["east"], geographic=False, buffer=950)
    assert sorted(fold.train_targets.tolist() for fold in cv.split(problem)) == [[0], [3]]


@pytest.mark.parametrize("kind", KINDS)
def test_the_order_of_targets_changes_no_fold(kind):
    problem = network()
    turned = zsr.Problem(problem.data.isel(target=slice(None, None, -1)), "y", ["x"])
    ours, theirs = (times_tested(one, kind().split(one)) for one in (problem, turned))
    assert np.array_equal(ours, theirs[::-1])


@pytest.mark.filterwarnings("ignore:.*grid's edge")
@pytest.mark.parametrize("kind", KINDS)
def test_all_pairs_predict_every_reading_when_nested(kind, client):
    problem, cv = network(5), kind(2, "2D", gap="6h", all_pairs=True)
    result = zsr.cross_validate(zsr.DSIL(loss="squared"), problem, {"C": [1, 2]}, cv, None, client)
    assert result.predictions.notnull().all()
    assert result.folds["test_rows"].sum() == problem.data["y"].size


def test_tuning_inside_forward_folds_looks_forward_too():
    problem, cv = network(), zsr.LeaveOneTargetOut(3, "1D", gap=3, forward=True)
    outer = cv.split(problem)[0]
    for fold in cv._inner(8)._split(problem, outer.train_targets, outer.train_times):
        assert fold.train_times.max() + 3 < fold.test_times.min() < outer.test_times.min()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: zsr.ZeroShotKFold(gap="30D"), "leaves no time"),
        (lambda: zsr.ZeroShotKFold(gap="soon"), "gap must be a duration"),
        (lambda: zsr.ZeroShotKFold(gap=2.5), "gap must be a duration"),
        (lambda: zsr.ZeroShotKFold(gap=-1), "at least 0"),
        (lambda: zsr.ZeroShotKFold(4, forward=True), "at least 5 blocks"),
        (lambda: zsr.ZeroShotKFold(n_repeats=0), "n_repeats"),
        (lambda: zsr.SpatialKFold(buffer=5000), "no target to train on"),
        (lambda: zsr.SpatialKFold(10), "10 different places"),
        (lambda: zsr.SpatialKFold(coordinates="lon"), "coordinates must be names"),
        (lambda: zsr.SpatialKFold(coordinates=("lon", "late")), "Did you mean 'lat'"),
        (lambda: zsr.SpatialKFold(coordinates=("lon", "north")), "geographic=False"),
    ],
)
def test_bad_folds_say_what_to_do(make, message):
    with pytest.raises(ValueError, match=message):
        make().split(network(north=np.arange(9) * 1e3))

"""The error far from a station, which cross-validation understates where stations cluster.

Held-out stations should be as far from training as the places of the region are from a station.
That is the idea of nearest neighbour distance matching (Milà and co-workers, 2022).
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from distributed import Client
from scipy.spatial import Delaunay, KDTree

from zsr_dask.analysis.assessment import annual_means, usual_model
from zsr_dask.analysis.baselines import on_folds
from zsr_dask.analysis.run import CrossValidationRun, tested_times
from zsr_dask.data.problem import Fold
from zsr_dask.data.sites import locate
from zsr_dask.training.folds import deal

# Stations cluster if a typical place is this many times further from one than the folds tested.
_CLUSTERED = 1.5
_LEAST_PLACES, _FOLDS, _MOST_CLUSTERS, _REGION_POINTS = 6, 3, 200, 4000


def error_far_away(run: CrossValidationRun, client: Client | None) -> pd.Series | None:
    """The `RMSE` of annual means at stations held out in clusters, or None if they do not cluster.

    It comes with three median distances to the nearest station, in km: `near` in the run's own
    folds, `far` in those of the clusters, and `typical` of the area that the stations span.
    """

    def compute() -> pd.DataFrame:
        problem, nothing = run._problem(client), pd.DataFrame({"RMSE": np.empty(0)})
        points = locate(problem.data, *problem._inputs.coordinates(problem.data))
        trained = [name for model in run.models for name in model._state.targets]
        known = np.isfinite(points).all(axis=1) & problem.targets.astype(str).isin(trained)
        stations = np.flatnonzero(known)
        if len(np.unique(points[stations], axis=0)) < _LEAST_PLACES:
            return nothing
        near, typical = _held_out_distance(points, known, run._folds), _typical(points[stations])
        if not typical > _CLUSTERED * near:
            return nothing
        choices = _clustered_folds(run, points, stations, problem._places)
        reaches = np.array([_held_out_distance(points, known, folds) for folds in choices])
        best = int(np.abs(np.log(reaches.clip(1e-9) / typical)).argmin())
        if reaches[best] <= near:
            return nothing
        results = on_folds(run, usual_model(run), choices[best], client)
        models, folds = [one.model for one in results], [one.fold for one in results]
        means = annual_means(replace(run, models=models, _folds=folds, _summaries={}), client)
        error = np.sqrt(((means["predicted"] - means["observed"]) ** 2).mean())
        return pd.DataFrame(
            [{"RMSE": error, "near": near, "far": reaches[best], "typical": typical}]
        )

    table = run._summary("error far away", compute)
    return table.iloc[0] if len(table) else None


def _held_out_distance(points: np.ndarray, known: np.ndarray, folds: list[Fold]) -> float:
    """The median distance from a tested station to the nearest that its fold trained on."""
    away = [np.empty(0)]
    for fold in folds:
        train, test = (points[at[known[at]]] for at in (fold.train_targets, fold.test_targets))
        if len(train) and len(test):
            away.append(KDTree(train).query(test)[0])
    return float(pd.Series(np.concatenate(away)).median())


def _typical(points: np.ndarray) -> float:
    """The median distance to a station within their convex hull. NaN if they lie on a line."""
    centred = points - points.mean(axis=0)
    plane = centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T
    if np.ptp(plane[:, 1]) <= 1e-6 * np.ptp(plane[:, 0]):
        return np.nan
    box = plane.min(axis=0), plane.max(axis=0)
    region = np.random.default_rng(0).uniform(*box, (_REGION_POINTS, 2))
    region = region[Delaunay(plane).find_simplex(region) >= 0]
    return float(np.median(KDTree(plane).query(region)[0]))


def _clustered_folds(
    run: CrossValidationRun, points: np.ndarray, stations: np.ndarray, places: np.ndarray
) -> list[list[Fold]]:
    """Several sets of folds that hold out clusters of stations, from a few large ones to many."""
    from sklearn.cluster import KMeans  # Slow to import.

    masks, pattern = tested_times(run)
    times = [(fold.train_times, fold.test_times) for fold in run._folds]
    if masks[pattern[stations]].all():
        times = [(np.arange(masks.shape[1]),) * 2]
    # Instruments at one place stay together, and the stations' order changes nothing.
    centres = pd.DataFrame(points[stations]).groupby(places[stations]).transform("mean")
    distinct, place = np.unique(centres.to_numpy(), axis=0, return_inverse=True)
    most = min(len(distinct), _MOST_CLUSTERS)
    choices: list[list[Fold]] = []
    for count in np.unique(np.geomspace(min(_FOLDS, most), most, 10).round().astype(int)):
        clusters = KMeans(count, n_init=1, random_state=0).fit_predict(distinct)
        group = deal(clusters, place.ravel(), _FOLDS, np.random.default_rng(0))
        choices.append([])
        for number in np.unique(group):
            train, test = times[number % len(times)]
            tested = group == number
            choices[-1].append(Fold(stations[~tested], train, stations[tested], test))
    return choices

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zsr_dask as zsr
from tests.networks import no2_problem
from zsr_dask.data.loading import _Loader

pytest_plugins = ["tests.s3_server"]

GRID = {"C": [1e-3, 1e-2, 1e-1]}
ROOT = Path(__file__).parents[2]

DOOMED_CLIENT = f"""
import os, signal, sys
from distributed import Client
import zsr_dask as zsr
from tests.networks import no2_problem
from zsr_dask.cluster.checkpoint import Checkpoint

put, fits = Checkpoint.put, []
def put_then_die(self, key, content):
    put(self, key, content)
    fits.extend([key] if key.startswith("fit") else [])
    if len(fits) == 10:
        os.kill(os.getpid(), signal.SIGKILL)
Checkpoint.put = put_then_die

address, store, folder = sys.argv[1:]
problem = no2_problem(zsr.open_store(store))
zsr.cross_validate(zsr.DSIL(), problem, {GRID}, client=Client(address), checkpoint=folder)
"""


def test_a_killed_client_resumes_without_redoing_work(small_store, client, tmp_path, after_fits):
    problem = no2_problem(zsr.open_store(small_store))
    expected = zsr.cross_validate(zsr.DSIL(), problem, GRID)
    command = [sys.executable, "-c", DOOMED_CLIENT, client.scheduler.address, small_store, tmp_path]
    assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL

    fits = after_fits(0, None)
    found = zsr.cross_validate(zsr.DSIL(), problem, GRID, client=client, checkpoint=tmp_path)
    assert len(fits) == 27 + 3 - 10
    pd.testing.assert_frame_equal(found.folds, expected.folds, rtol=1e-12)
    pd.testing.assert_frame_equal(found.tuning, expected.tuning, rtol=1e-12)


def test_spread_fits_are_kept_as_they_finish(small_network, tmp_path, after_fits):
    problem = no2_problem(small_network.isel(time=slice(504)).chunk())
    after_fits(4, lambda: signal.default_int_handler(signal.SIGINT, None))
    with dask.config.set({"zsr.cache-limit": 0}), pytest.raises(KeyboardInterrupt):
        zsr.search(zsr.DSIL(), problem, GRID, checkpoint=tmp_path)
    fits = after_fits(0, None)
    found = zsr.search(zsr.DSIL(), problem, GRID, checkpoint=tmp_path)
    assert len(fits) == 9 + 1 - 4
    pd.testing.assert_frame_equal(found.tuning, zsr.search(zsr.DSIL(), problem, GRID).tuning)


def test_a_finished_search_reads_no_row_again(small_store, tmp_path, monkeypatch):
    def run():
        problem = no2_problem(zsr.open_store(small_store))
        return zsr.search(zsr.DSIL(loss="squared"), problem, GRID, checkpoint=tmp_path).tuning

    expected = run()
    monkeypatch.delattr(_Loader, "__call__")
    pd.testing.assert_frame_equal(run(), expected, check_exact=True)


def one_reading_changed(data):
    data = data.copy(deep=True)
    data.rain[3, 77] += 0.1
    return data


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (lambda d: {"problem": no2_problem(one_reading_changed(d))}, "data"),
        (lambda d: {"problem": no2_problem(one_reading_changed(d).chunk())}, "data"),
        (lambda d: {"problem": no2_problem(d.assign(traffic=d.traffic + 1))}, "data"),
        (lambda d: {"problem": no2_problem(d.assign_attrs(timezone="UTC"))}, "data"),
        (lambda d: {"cv": zsr.ZeroShotKFold(seed=1)}, "folds"),
        (lambda d: {"grid": {"C": [1]}}, "model or grid"),
        (lambda d: {"model": zsr.DSIL()}, "model or grid"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(small_network, tmp_path, change, part):
    data, model = small_network.isel(time=slice(504)), zsr.DSIL(loss="squared", side_scale=1.0)
    run = {"model": model, "problem": no2_problem(data), "grid": GRID}
    zsr.search(**run, checkpoint=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=f"differs in its {part}\\. "):
        zsr.search(**run | change(data), checkpoint=tmp_path)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_store_that_grew_is_other_data(small_network, tmp_path):
    def run():
        problem = no2_problem(zsr.open_store(tmp_path / "s.zarr"))
        zsr.search(zsr.DSIL(loss="squared"), problem, checkpoint=tmp_path / "kept")

    data = small_network.isel(target=slice(3), time=slice(504))
    zsr.write_store(data.assign(NO2=data.NO2.where(data.rain == 0)), tmp_path / "s.zarr")
    run()
    zsr.write_store(data, tmp_path / "s.zarr", append=True)
    with pytest.raises(ValueError, match="differs in its data"):
        run()


def test_a_folder_of_other_files_is_refused(small_network, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="not a checkpoint"):
        zsr.search(zsr.DSIL(), no2_problem(small_network), checkpoint=tmp_path)


def sample_search(checkpoint):
    X, S = np.arange(12.0).reshape(6, 2) ** 2 % 7, np.array([[0.0], [1], [3], [4]])
    problem = zsr.Problem.from_arrays(X, S, (1 + S) * X[:, 0] - X[:, 1])
    cv = zsr.PredefinedFolds([0, 1, 0, 1], [0, 0, 0, 1, 1, 1])
    model = zsr.DSIL(loss="squared", side_scale=1.0)
    return zsr.search(model, problem, GRID, cv, checkpoint=checkpoint).tuning


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_format_still_resumes(version, tmp_path, after_fits):
    expected = sample_search(None)
    shutil.copytree(ROOT / "tests" / "samples" / f"checkpoint-{version}", tmp_path / "kept")
    fits = after_fits(0, None)
    pd.testing.assert_frame_equal(sample_search(tmp_path / "kept"), expected)
    assert not fits


def effect_scores(model, checkpoint):
    hours, place = np.arange(96), np.arange(4)[:, None]
    wind, grid = (hours * (place + 2) % 7).astype(float), ("target", "time")
    data = xr.Dataset(
        {"wind": (grid, wind), "NO2": (grid, 20 + place**2 - wind + hours % 3)},
        {"target": list("abcd"), "time": pd.date_range("2024", periods=96, freq="h")},
    )
    problem = zsr.Problem(data.assign(road=("target", [0.0, 1, 3, 4])), "NO2", ["wind"], ["road"])
    cv = zsr.PredefinedFolds([0, 1, 0, 1], hours // 48)
    return zsr.cross_validate(model, problem, cv=cv, checkpoint=checkpoint).folds.mse


@pytest.mark.parametrize(
    ("name", "model"), [("effect", zsr.DSIL(loss="squared")), ("auto", zsr.AutoDSIL(1, 5))]
)
def test_fits_with_the_station_effect_of_format_2_are_made_again(name, model, tmp_path):
    shutil.copytree(ROOT / "tests" / "samples" / f"checkpoint-{name}-2", tmp_path / "kept")
    np.testing.assert_allclose(effect_scores(model, tmp_path / "kept"), effect_scores(model, None))


def test_checkpoints_and_models_on_s3(small_network, s3, after_fits):
    folder, problem = s3.url("kept"), no2_problem(small_network)
    first = zsr.search(zsr.DSIL(loss="squared"), problem, GRID, checkpoint=folder)
    fits = after_fits(0, None)
    again = zsr.search(zsr.DSIL(loss="squared"), problem, GRID, checkpoint=folder)
    assert not fits
    again.best_model.save(path := s3.url("no2.zsr"))
    pd.testing.assert_frame_equal(zsr.load_model(path).coef_, first.best_model.coef_)


@pytest.mark.parametrize("other", [{"half_lives": [6]}, {"step": 2}])
def test_other_running_means_are_other_work(other, tmp_path):
    data, model = zsr.synthetic_network(n_targets=3, days=21), zsr.DSIL(loss="squared")

    def run(**settings):
        means = zsr.RunningMeans("rain", **{"half_lives": [3]} | settings)
        return zsr.cross_validate(model, zsr.Problem(data, "NO2", [means]), checkpoint=tmp_path)

    assert run().relative_mse == run().relative_mse
    with pytest.raises(ValueError, match="data"):
        run(**other)

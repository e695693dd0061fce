import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import zsr_dask as zsr
from tests.networks import no2_problem
from zsr_dask import embeddings as emb
from zsr_dask.cli import app
from zsr_dask.cli.experiment import read_experiment

EXPERIMENT = """\
store = "{store}"
y = "NO2"
side = ["traffic", "elevation", "setting"]
features = [
    "temperature",
    "rain",
    {{ type = "Wind", speed = "wind_speed", direction = "wind_direction" }},
    {{ type = "Calendar" }},
]

[model]
loss = "squared"

[grid]
C = [0.001, 1]

[cv]
seed = 2
"""
API = {
    "model": zsr.DSIL(loss="squared"),
    "grid": {"C": [0.001, 1]},
    "cv": zsr.ZeroShotKFold(seed=2),
}


@pytest.fixture
def experiment(small_store, tmp_path):
    (path := tmp_path / "no2.toml").write_text(EXPERIMENT.format(store=small_store.as_posix()))
    return path


@pytest.fixture
def command(client):
    def run(*words):
        words = [*map(str, words), "--scheduler", client.scheduler.address]
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout

    return run


def test_evaluate_gives_the_apis_score_and_predictions(
    command, experiment, small_network, tmp_path
):
    printed = command("evaluate", experiment, "--predictions", tmp_path / "folds.zarr")
    expected = zsr.cross_validate(problem=no2_problem(small_network), **API)
    assert f"{expected.relative_mse:.1f}%" in printed
    written = xr.open_zarr(tmp_path / "folds.zarr", consolidated=False)
    np.testing.assert_allclose(written.NO2, expected.predictions)


def test_fit_then_predict(command, experiment, small_network, tmp_path):
    zsr.write_store(sites := small_network.isel(target=[2]).drop_vars("NO2"), tmp_path / "new.zarr")
    assert "Chose C=" in command("fit", experiment, tmp_path / "no2.zsr")
    command("predict", tmp_path / "no2.zsr", tmp_path / "new.zarr", tmp_path / "new.csv")
    expected = zsr.search(problem=no2_problem(small_network), **API).best_model.predict(sites)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "new.csv").NO2, expected[0])
    with pytest.raises(FileExistsError, match="--overwrite"):
        command("fit", experiment, tmp_path / "no2.zsr")


def test_an_experiment_as_windows_saves_it(experiment):
    text = experiment.read_text().replace("[model]", "[Model]").replace("C = ", "c = ")
    experiment.write_text(text.replace('"Wind"', '"wind"'), encoding="utf-8-sig", newline="\r\n")
    given = read_experiment(experiment)
    assert (given.model.loss, given.grid, given.cv) == ("squared", API["grid"], API["cv"])
    assert "wind_speed_u" in given.problem.feature_names


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("features =", "feature =", "Did you mean 'features'"),
        ('y = "NO2"', "", "y is missing"),
        ('y = "NO2"', "y = NO2", "not valid TOML.*line 2"),
        ('"rain"', '"rian"', "Did you mean 'rain'"),
        ('speed = "wind_speed", ', "", "Wind needs a value for speed"),
        ("loss =", "los =", "Did you mean 'loss'"),
        ("[0.001, 1]", '["0.001"]', "C must be a finite number"),
        ("seed = 2", "n_splits = 1", "at least 2"),
    ],
)
def test_a_bad_experiment_is_explained(experiment, old, new, message):
    experiment.write_text(experiment.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"no2.toml.*{message}"):
        read_experiment(experiment)


@pytest.mark.system
def test_bad_input_exits_with_2_and_no_traceback(tmp_path):
    words = [sys.executable, "-m", "zsr_dask", "evaluate", tmp_path / "absent.toml"]
    run = subprocess.run(words, capture_output=True, text=True)
    assert run.returncode == 2
    assert "absent.toml" in run.stderr
    assert "Traceback" not in run.stderr


def test_several_outputs_with_network_readings_and_intervals(command, small_network, tmp_path):
    zsr.write_store(known := small_network.isel(target=slice(8)), tmp_path / "known.zarr")
    zsr.write_store(site := small_network.isel(target=[8]).drop_vars("NO2"), tmp_path / "new.zarr")
    (tmp_path / "e.toml").write_text(
        """store = "known.zarr"
        y = ["NO2", "rain"]
        features = [
            { type = "Lags", variables = [{ speed = "wind_speed", direction = "wind_direction" }] },
            { type = "NetworkReadings", n_neighbors = 4 },
        ]
        model = { loss = "squared" }
        """
    )
    assert "easier" in command("evaluate", tmp_path / "e.toml")
    command("fit", tmp_path / "e.toml", tmp_path / "m.zsr", "--intervals")
    paths = [tmp_path / name for name in ("m.zsr", "new.zarr", "out.csv")]
    command("predict", *paths, "--level", 0.8, "--readings", tmp_path / "known.zarr")

    features = [
        zsr.Lags(zsr.Wind("wind_speed", "wind_direction")),
        zsr.NetworkReadings(n_neighbors=4),
    ]
    model = zsr.DSIL(loss="squared").fit(problem := zsr.Problem(known, "NO2", features))
    expected = zsr.calibrate(model, problem).predict_interval(site, 0.8, readings=known)
    np.testing.assert_allclose(pd.read_csv(paths[2]).NO2_upper, expected.upper[0])


def test_an_experiment_names_the_embeddings_joins(command, small_network, tmp_path):
    data = small_network.isel(time=slice(200))
    zsr.write_store(known := data.isel(target=slice(8)), tmp_path / "known.zarr")
    zsr.write_store(site := data.isel(target=[8]).drop_vars("NO2"), tmp_path / "new.zarr")
    text = """store = "known.zarr"
        new_sites = "new.zarr"
        y = "NO2"
        features = ["temperature", "wind_speed", { type = "DICA", n_components = 20 }]
        side = ["lon", "traffic", { type = "bahsic" }, { type = "MeanEmbedder", n_components = 9 }]
        model = { loss = "squared", weights = { type = "KMM", n_components = 20 } }
        """
    (tmp_path / "e.toml").write_text(text)
    command("fit", tmp_path / "e.toml", tmp_path / "m.zsr")

    features = ["temperature", "wind_speed", emb.DICA(n_components=20)]
    side = ["lon", "traffic", emb.BAHSIC(), emb.MeanEmbedder(n_components=9)]
    model = zsr.DSIL(loss="squared", weights=emb.KMM(n_components=20))
    model.fit(zsr.Problem(known, "NO2", features, side, new_sites=site))
    np.testing.assert_allclose(
        zsr.load_model(tmp_path / "m.zsr").predict(site), model.predict(site)
    )

    (tmp_path / "e.toml").write_text(text + 'grid.weights = ["targets", { max_weight = 3 }]')
    assert repr(read_experiment(tmp_path / "e.toml").grid["weights"][1]) == "KMM(max_weight=3)"


@pytest.mark.parametrize(
    ("tables", "model"),
    [
        ("", zsr.AutoDSIL),
        ("[cv]\nseed = 1", zsr.AutoDSIL),
        ("[grid]\nC = [1, 2]", zsr.DSIL),
        ("[model]", zsr.DSIL),
        ("[Model]\nC = 2", zsr.DSIL),
    ],
)
def test_an_experiment_that_chooses_nothing_gets_auto_dsil(experiment, tables, model):
    experiment.write_text(experiment.read_text().partition("[model]")[0] + tables)
    assert type(read_experiment(experiment).model) is model


def test_an_experiment_names_running_means(experiment):
    wind = '{ type = "Wind", speed = "wind_speed", direction = "wind_direction" }'
    means = f'{{ type = "RunningMeans", variables = ["rain", {wind}], half_lives = [3, "2D"] }}'
    experiment.write_text(experiment.read_text().replace('"rain"', means))
    names = read_experiment(experiment).problem.feature_names
    assert {"rain_running_3", "rain_running_48", "wind_speed_u_running_3"} <= {*names}

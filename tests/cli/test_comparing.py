import pandas as pd
import pytest
from typer.testing import CliRunner

import zsr_dask as zsr
from tests.pages import blocks
from zsr_dask.cli import app
from zsr_dask.cli.experiment import read_contest, read_experiment

pytestmark = pytest.mark.filterwarnings("ignore:.*grid's edge")

HEAD = """
store = "data.zarr"
y = ["NO2", "temperature"]
features = ["wind_speed", "rain"]
side = ["elevation", "setting"]
"""
MODELS = """
[grid]
C = [0.01, 1]
[cv]
type = "SpatialKFold"
time_block = "1D"
gap = "2h"
[models.near]
type = "SimilarityRegressor"
metric = "manhattan"
loss = "squared"
[models."blind tree"]
type = "DecisionTreeRegressor"
random_state = 0
use_side = false
grid = { max_depth = [2, 4] }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    zsr.write_store(zsr.synthetic_network(n_targets=9, days=12), folder / "data.zarr")
    return folder


@pytest.fixture
def experiment(folder):
    def write(text):
        (folder / "experiment.toml").write_text(text)
        return folder / "experiment.toml"

    return write


@pytest.fixture
def run(client):
    def invoke(*words):
        words = [*map(str, words), "--scheduler", client.scheduler.address]
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout

    return invoke


def test_compare_prints_and_writes_what_python_finds(experiment, run, tmp_path):
    path = experiment(HEAD + MODELS)
    outputs = [tmp_path / "new" / f"table.{ending}" for ending in ("csv", "md", "tex", "svg")]
    printed = run("compare", path, *(f"--output={output}" for output in outputs))
    assert "blind tree" in printed
    assert "Friedman" in printed
    assert all(output.stat().st_size for output in outputs)
    given = read_contest(path)
    assert not given.models["blind tree"][0].use_side
    model = zsr.SimilarityRegressor("manhattan", loss="squared")
    cv = zsr.SpatialKFold(time_block="1D", gap="2h")
    expected = zsr.cross_validate(model, given.problems["NO2"], {"C": [0.01, 1]}, cv)
    assert pd.read_csv(outputs[0])["relative_mse"][0] == pytest.approx(expected.relative_mse)
    with pytest.raises(FileExistsError):
        run("compare", path, "--output", outputs[0])


def test_the_default_is_the_papers_six_with_the_models_settings(experiment):
    models = read_contest(experiment(HEAD + '[model]\nloss = "squared"\nside_scale = 0.1')).models
    expected = zsr.paper_models(loss="squared") | {"DSIL": zsr.DSIL(loss="squared", side_scale=0.1)}
    assert repr(models) == repr(expected)


def test_a_rival_is_fitted_and_saved(experiment, run, tmp_path):
    head = HEAD.replace('["NO2", "temperature"]', '"NO2"')
    run(
        "fit", experiment(head + '[model]\ntype = "Baseline"\nkernel = "quadratic"'), tmp_path / "m"
    )
    assert zsr.load_model(tmp_path / "m").kernel == "quadratic"


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_experiment, '[models.a]\ntype = "Ridge"', "zsr compare"),
        (read_contest, '[models.a]\ntype = "os.system"', "no model type"),
        (read_contest, '[models.a]\ntype = "Ridge"\nalfa = 1', "Did you mean 'alpha'"),
        (read_contest, "[models.a]\nuse_side = false", "side_scale = 0"),
        (read_contest, 'models = ["DSIL"]', "a table for each model"),
    ],
)
def test_bad_files(experiment, read, text, message):
    with pytest.raises(ValueError, match=message):
        read(experiment(HEAD + text))


def test_reproduce_on_one_small_size(run, tmp_path):
    printed = run("reproduce", tmp_path, "--n-targets=5", "--n-side=1", "--n-repeats=1")
    assert "predictions differ by at most" in printed
    errors = pd.read_csv(tmp_path / "accuracy-squared-R.csv", index_col="model")["relative_mse"]
    assert list(errors.index) == list(zsr.paper_models())
    assert errors["DSIL"] < 1e-4 < errors["BL_L"]
    assert (tmp_path / "timing-squared-rows.png").stat().st_size


def test_the_models_in_the_docs_are_read(experiment):
    models = read_contest(experiment(HEAD + blocks("docs/comparison.md", "toml")[1])).models
    assert models["nearby"].metric == "manhattan"

"""Every page's Python and every example runs. CONTRIBUTING.md gives the rules."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
from typer.testing import CliRunner

import zsr_dask as zsr
from tests.pages import PAGES, ROOT, blocks, read
from zsr_dask.cli import app
from zsr_dask.cli.experiment import read_experiment

pytestmark = pytest.mark.docs

EXAMPLES = sorted(f"examples/{path.name}" for path in ROOT.glob("examples/*.py"))


def beats_simple_rivals(printed, ours):
    error, *rivals = (
        next(float(line.split()[-1]) for line in printed.splitlines() if name in line)
        for name in (ours, "persistence", "inverse-distance weighting")
    )
    return 0 < error < min(rivals)


def width(intervals):
    return (intervals.upper - intervals.lower).mean()


def experiment_on(page):
    Path("no2.toml").write_text(*blocks(page, "toml"))
    return read_experiment(Path("no2.toml"))


def commands_give_a_map(page):
    """Runs the page's commands on the files that its Python wrote."""
    Path("city.toml").write_text(*blocks(page, "toml"))
    for line in filter(None, "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()):
        assert CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False).exit_code == 0
    with rasterio.open("results/NO2/map.tif") as file:
        mean, lower, upper = file.read(masked=True)[:3]
    return ((lower < mean) & (mean < upper)).all()


# What must hold afterwards, of a page's variables or of what an example printed.
CLAIMS = {
    "docs/tutorial.md": [
        lambda names: names["result"].relative_mse < 50,
        lambda names: 0.8 < names["inside"].sum() / names["known"].sum() < 0.97,
    ],
    "docs/assessment.md": [
        lambda names: names["year"].prediction.isel(time=0).notnull().all(),
        lambda _: commands_give_a_map("docs/assessment.md"),
        lambda _: "School 2" in Path("results/report.html").read_text("utf-8"),
    ],
    "docs/campaigns.md": [
        lambda names: width(names["after"]) < width(names["before"]),
        lambda names: names["filled"].prediction.notnull().all(),
    ],
    "docs/modelling.md": [
        lambda names: names["result"].relative_mse < 100,
        lambda _: pd.read_csv("no2.csv").NO2.notna().mean() > 0.99,
        lambda _: experiment_on("docs/modelling.md").model.loss == "squared",
    ],
    "docs/report.md": [lambda _: "beats a constant" in Path("report.html").read_text("utf-8")],
    "docs/comparison.md": [lambda names: names["result"].relative_mse.shape == (2, 8)],
    "docs/compliance.md": [lambda names: len(names["table"]) == 4 * 5],
    "docs/exceedance.md": [
        lambda names: (names["chance"].diff("threshold").fillna(0) <= 0).all(),
        lambda names: names["result"].exceedance_scores(40).skill["overall"] > 0.15,
    ],
    "docs/network.md": [
        lambda names: names["checked"].query("suspect").index.tolist() == ["synthetic-002"],
        lambda names: names["picks"].remaining.is_monotonic_decreasing,
        lambda names: names["losses"].index[0] not in names["after_closing"].index,
    ],
    "docs/inference.md": [
        lambda names: names["chance"][0] > 0.3 > names["chance"][1],
        lambda names: abs(names["posterior"].item() - 1.5) < 0.15,
        lambda names: names["filled"].notna().all(axis=None),
    ],
    "docs/embeddings.md": [
        lambda names: names["joint"].pvalue < 0.01,
        lambda names: "traffic" in names["kept"],
    ],
    "examples/beijing.py": [lambda out: "Northern clinic" in out and "NaN" not in out],
    "examples/filter_after_monitor.py": [lambda out: beats_simple_rivals(out, "kernel filter")],
    "examples/fill_gaps.py": [lambda out: beats_simple_rivals(out, "neighbours then time")],
}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """A day in twenty, from 2014 to 2016."""
    days = pd.date_range("2014-01-01", periods=49, freq="20D")
    time = days.repeat(24) + pd.to_timedelta(np.tile(range(24), 49), "h")
    return like_beijing(tmp_path_factory.mktemp("stand-in"), time)


def like_beijing(folder, time):
    """Writes synthetic files in the form of Beijing's, and their store."""
    data = zsr.synthetic_network(n_targets=6, days=len(time) // 24)
    data = data.assign(lon=data.lon + 120.1, lat=data.lat - 0.3)
    stations = ["Changping", "Dingling", "Dongsi", "Gucheng", "Shunyi", "Wanliu"]
    data = data.assign_coords(target=stations).rename(
        target="station", temperature="TEMP", rain="RAIN", wind_speed="WSPM", wind_direction="wd"
    )
    noise = np.random.default_rng(0).normal(size=(2, *data.TEMP.shape))
    data = data.assign(PRES=1020 - data.TEMP + noise[0], DEWP=data.TEMP - 8 + noise[1])
    data[["lon", "lat", "setting"]].to_dataframe().to_csv(folder / "stations.csv")
    clock = {part: ("time", getattr(time, part)) for part in ["year", "month", "day", "hour"]}
    hourly = data[["NO2", "TEMP", "PRES", "DEWP", "RAIN", "WSPM", "wd"]].assign(clock)
    hourly.to_dataframe().droplevel("time").to_csv(files := folder / "PRSA_Data.csv")
    zsr.ingest(
        files,
        folder / "store",
        sites=folder / "stations.csv",
        time=list(clock),
        timezone="Asia/Shanghai",
    )
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_a_page_runs(page, stand_in, tmp_path, monkeypatch, unrendered):
    monkeypatch.chdir(tmp_path)
    Path("beijing").symlink_to(stand_in)
    names = {}
    for block in blocks(page):
        exec(compile(block, ROOT / page, "exec"), names)
    for claim in CLAIMS.get(page, []):
        assert claim(names)


@pytest.mark.parametrize("example", [one for one in EXAMPLES if "__main__" in read(one)])
def test_an_example_runs(example, stand_in, tmp_path):
    usage = re.search(rf"^Usage: python {example}(.*)", read(example), re.MULTILINE)[1]
    if example.endswith("/beijing.py"):  # It needs a whole year.
        stand_in = like_beijing(tmp_path, pd.date_range("2016", periods=366 * 24, freq="h"))
    given = {"FOLDER": stand_in, "STORE": stand_in / "store", "[RESOLUTION]": "0.1"}
    arguments = [given[word] for word in usage.split() if word in given]
    command = [sys.executable, ROOT / example, *arguments]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert run.returncode == 0, run.stderr
    for claim in CLAIMS.get(example, []):
        assert claim(run.stdout)


def test_no_claim_or_block_is_passed_over():
    assert {*CLAIMS} <= {*PAGES, *EXAMPLES}
    for page in PAGES:
        left_out = blocks(page, run=False)
        assert len(blocks(page) + left_out) == read(page).count("```py"), page
        for block in left_out:
            compile(block, page, "exec")


def test_docs_and_examples_use_nothing_private():
    private = r"zsr_dask\.(?!embeddings(?!\.))\w+|\w\._[a-z]\w*"
    for example in EXAMPLES:
        assert not re.findall(private, read(example)), example
    for page in PAGES:
        assert not re.findall(private, "".join(blocks(page) + blocks(page, run=False))), page


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", read(page)):
            assert ((ROOT / page).parent / link).exists(), f"{page} links to {link}"

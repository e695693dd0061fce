import pytest
from typer.testing import CliRunner

import zsr_dask as zsr
from zsr_dask.cli import app

EXPERIMENT = """\
store = "network.zarr"
y = "NO2"
side = ["traffic"]
features = ["wind_speed"]
model = { loss = "squared" }
"""


def test_an_experiment_and_its_saved_result_give_one_report(
    client, small_network, tmp_path, monkeypatch, unrendered
):
    def command(*words):
        words = [*words, "--scheduler", client.scheduler.address]
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout

    monkeypatch.chdir(tmp_path)
    data = small_network[["NO2", "wind_speed", "traffic"]].isel(target=slice(4), time=slice(1200))
    zsr.write_store(data, "network.zarr")
    (tmp_path / "no2.toml").write_text(EXPERIMENT)

    printed = command("evaluate", "no2.toml", "--save", "no2.zsr")
    assert f"{zsr.load_result('no2.zsr').relative_mse:.1f}%" in printed
    assert "Wrote report.html" in command("report", "no2.toml")
    (tmp_path / "network.zarr").rename("moved.zarr")
    command("report", "no2.zsr", "saved.html", "--store", "moved.zarr")
    assert (tmp_path / "saved.html").read_bytes() == (tmp_path / "report.html").read_bytes()

    with pytest.raises(FileExistsError, match="--overwrite"):
        command("report", "no2.zsr")
    with pytest.raises(ValueError, match=r"end it in \.html"):
        command("report", "no2.zsr", "report.pdf")

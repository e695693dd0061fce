import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from zsr_dask.cli import ingesting, stores
from zsr_dask.io.store import open_store


@pytest.fixture
def zsr(client):
    app = typer.Typer()
    for command in [ingesting.ingest, stores.info, stores.verify]:
        app.command()(command)

    def run(command, *arguments):
        cluster = [] if command == "info" else ["--scheduler", client.scheduler.address]
        return CliRunner().invoke(app, [command, *map(str, arguments), *cluster])

    return run


def test_ingest_info_and_verify(zsr, tmp_path):
    values = np.random.default_rng(0).random(240)
    rows = [f"a;{1 + n // 24}/2/2021;{1 + n % 24};{value}" for n, value in enumerate(values)]
    path, store = tmp_path / "a.csv", tmp_path / "store"
    path.write_text(
        "\n".join(["Site;Date;Hour;no2", *rows, "b;1/2/2021;1;-200", "b;1/2/2021;2;-9"])
    )
    options = ["--target", "site", "--time", "date,hour", "--dayfirst", "--hour-ending"]
    options += ["--timezone", "Europe/Rome", "--variables", "no2=NO2", "--units", "NO2=ppb"]
    result = zsr("ingest", path, store, *options, "--missing", "-200,-9")
    assert "Rows: 242 read, 240 kept, 2 dropped (2 no valid reading)" in result.output
    np.testing.assert_array_equal(open_store(store).NO2[0], values)

    shown = " ".join(zsr("info", store).output.split())
    assert "Stations: 2 ('a', 'b') Span: 2021-01-31 23:00:00 to 2021-02-10 22:00:00 UTC" in shown
    assert "NO2 ppb 1 240 50.0%" in shown

    assert zsr("verify", store).exit_code == 0
    max((store / "chunks").iterdir(), key=lambda chunk: chunk.stat().st_size).unlink()
    result = zsr("verify", store)
    assert result.exit_code == 1
    assert "NO2 a 2021-01-31 23:00:00 to" in result.output


def test_corrections_and_sources_as_options(zsr, tmp_path):
    path, store = tmp_path / "a.csv", tmp_path / "store"
    path.write_text(
        "station,time,rain,RH,P,x,kind\na,2021-01-01 00:00,NR,1032,999,990,hour\n"
        "a,2021-01-01 01:00,999,60,1001,10,hour\na,2021-01-01 00:00,7,7,7,7,day\n"
    )
    options = ["--source", "ndbc", "--missing", "rain=999", "--replace", "rain:NR=0"]
    options += ["--valid-range", "RH=,100", "--directions", "x", "--skip", "kind=day"]
    assert zsr("ingest", path, store, *options).exit_code == 0
    assert zsr("ingest", store, "--append", "--units", "P=hPa").exit_code == 0
    expected = [[0, np.nan], [np.nan, 60], [999, 1001], [np.nan, 10]]
    np.testing.assert_array_equal(open_store(store).to_array()[:, 0], expected)
    assert open_store(store).P.units == "hPa"

"""Whether workers of exactly the size that `zsr doctor` asks for can finish the work."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from typer.testing import CliRunner

from benchmarks.common import Figures, cluster, country, worker_megabytes
from benchmarks.layers import CITIES, GHENT, LONDON
from zsr_dask.cli import app

_NETWORK = """
store = "{store}"
y = "NO2"
side = ["lon", "lat", "traffic", "elevation", "setting"]
features = [
    "temperature",
    "rain",
    {{ type = "Wind", speed = "wind_speed", direction = "wind_direction" }},
    {{ type = "Calendar" }},
    {readings}
]
"""
_GHENT = f"""
store = "{GHENT}/tubes.csv"
y = "NO2"
area = "{GHENT}/boundary.geojson"
resolution = 70
cv = {{ n_splits = 2 }}
layers = [
    {{ source = "{GHENT}/roads.geojson.zip", classes = "functional_roadclass" }},
    {{ source = "{GHENT}/corine.tif", classes = true }},
]
"""
_FLANDERS = f"""
store = "{GHENT}/flanders_tubes.csv"
y = "NO2"
area = "{GHENT}/boundary.geojson"
resolution = 70
cv = {{ n_splits = 2 }}
"""


def _run(*words: object) -> str:
    run = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert run.exit_code == 0, run.output
    return run.output


def on_least_workers(file: Path, command: str, *words: object, threads: int = 1) -> Figures:
    """Ask the doctor, and run a command on two workers of that size."""
    with cluster(1, "8GiB", threads=threads) as client:
        kind = ["--assess"] if command == "assess" else []
        advice = _run("doctor", file, *kind, "--scheduler", client.scheduler.address)
    mebibytes = int(re.findall(r"needs about (\d+) MiB", advice)[0])
    with cluster(2, f"{mebibytes}MiB", threads=threads) as client:
        workers = set(client.nthreads())
        _run(command, file, *words, "--scheduler", client.scheduler.address)
        peak, kept = worker_megabytes(client) * 1e6 / 2**20, set(client.nthreads()) == workers
    return {"MiB asked for": mebibytes, "peak MiB": round(peak), "no worker was killed": kept}


def least_workers(folder: Path) -> Figures:
    """AutoDSIL and maps on the doctor's workers. An assessment also validates, and adds up."""
    (folder := folder / "least").mkdir(exist_ok=True)
    figures, file = {}, folder / "experiment.toml"
    for stations, days, readings, command, threads in [
        (100, 91, "", "evaluate", 1),
        (100, 91, "", "evaluate", 2),
        (1000, 182, '{ type = "NetworkReadings" }', "fit", 1),
    ]:
        store = country(folder.parent, stations, days)
        file.write_text(_NETWORK.format(store=store, readings=readings))
        words = [folder / "model.zsr", "--overwrite"] if command == "fit" else []
        name = f"{command}, {stations} stations for {days} days, threads: {threads}"
        figures[name] = on_least_workers(file, command, *words, threads=threads)
    if not CITIES.exists():
        return figures
    london = (Path(__file__).parents[1] / "examples" / "london.toml").read_text()
    cities = {
        "Ghent": _GHENT,
        "Flanders": _FLANDERS,
        "London": london.replace('"data', f'"{LONDON}'),
    }
    for name, text in cities.items():
        file.write_text(text)
        with TemporaryDirectory(dir=folder) as output:
            figures[f"assess {name}"] = on_least_workers(file, "assess", output)
    return figures

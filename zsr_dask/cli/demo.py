"""`zsr demo`: the whole job on a made-up city."""

from pathlib import Path
from typing import Annotated

import typer

from zsr_dask.cli.assessing import assess
from zsr_dask.cli.options import Workers

_FILE = """\
store = "readings.zarr"
y = "NO2"
features = ["wind_speed", { type = "Calendar" }]
resolution = 200
people = { source = "census.gpkg", weight = "people" }
zones = { source = "census.gpkg", value = "district" }
sites = "schools.csv"
cv = { n_splits = 3 }

[[layers]]
source = "roads.gpkg"
weight = "traffic"
scales = [150]

[[layers]]
source = "census.gpkg"
weight = "people"
scales = [1500]
"""


def demo(
    folder: Annotated[
        Path, typer.Argument(help="Where to write the city's files and its assessment.")
    ] = Path("zsr-demo"),
    workers: Workers = None,
) -> None:
    """Make up a city with monitors, roads and people, and assess it."""
    from zsr_dask._files import names_in
    from zsr_dask.data.synthetic import synthetic_city
    from zsr_dask.io.rasters import maps_library
    from zsr_dask.io.store import write_store

    maps_library("geopandas")
    file = folder / "city.toml"
    typer.echo("Synthetic data, not measurements: a made-up city with monitors, roads and people.")
    if not (file.exists() and file.read_text(encoding="utf-8") == _FILE):
        if names_in(str(folder)):
            raise FileExistsError(f"{folder} holds other files. Name a new or empty folder.")
        city = synthetic_city()
        write_store(city.readings, folder / "readings.zarr")
        city.roads.to_file(folder / "roads.gpkg")
        city.census.to_file(folder / "census.gpkg")
        city.schools.to_csv(folder / "schools.csv")
        file.write_text(_FILE, encoding="utf-8")
    assess(file, str(folder / "assessment"), None, workers)
    typer.echo(f"To run it after a change: zsr assess {file} {folder / 'assessment'}")

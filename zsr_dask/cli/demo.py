"""`zsr demo`: the whole job on a synthetic network."""

from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from zsr_dask.cli.options import Workers

_EXPERIMENT = """\
store = "synthetic.zarr"
y = "NO2"
side = ["traffic", "elevation", "setting"]
features = [
    "temperature",
    "rain",
    { type = "Wind", speed = "wind_speed", direction = "wind_direction" },
    { type = "Calendar" },
]

[model]
type = "AutoDSIL"
"""


def demo(
    folder: Annotated[
        Path | None, typer.Argument(help="Keep the store and the experiment file in this folder.")
    ] = None,
    workers: Workers = None,
) -> None:
    """Generate a synthetic network, store it, and cross-validate AutoDSIL on it."""
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.cli.experiment import read_experiment, run_experiment
    from zsr_dask.data.synthetic import synthetic_network
    from zsr_dask.io.store import write_store

    with TemporaryDirectory() if folder is None else nullcontext(folder) as place:
        experiment = Path(place) / "experiment.toml"
        if experiment.exists():
            raise FileExistsError(f"{experiment} already exists. Name another folder.")
        data = synthetic_network()
        typer.echo(
            f"Synthetic data, not measurements: NO2 at {data.sizes['target']} stations for "
            f"{data.sizes['time']:,} hours.\nEach fold is scored at stations and in weeks that it "
            "never trained on.\n"
        )
        write_store(data, experiment.with_name("synthetic.zarr"))
        experiment.write_text(_EXPERIMENT, encoding="utf-8")
        given = read_experiment(experiment)
        with connect_for(given.nbytes, None, workers) as client:
            run_experiment(given, client)
    if folder is not None:
        typer.echo(f"To run it again: zsr evaluate {experiment}")

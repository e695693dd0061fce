"""The command that compares new sites with the stations."""

import textwrap
from typing import Annotated

import typer

from zsr_dask.cli.options import (
    CheckpointFolder,
    ExperimentFile,
    Overwrite,
    Scheduler,
    Workers,
    check_output,
)


def diagnose(
    experiment: ExperimentFile,
    sites: Annotated[
        str, typer.Argument(help="A store of the sites' weather and descriptions, or a site table.")
    ],
    plot: Annotated[str | None, typer.Option(help="Draw it in this .png, .svg or .pdf.")] = None,
    report: Annotated[
        str | None, typer.Option(help="Run the experiment too, and report both in this .html.")
    ] = None,
    overwrite: Overwrite = False,
    checkpoint: CheckpointFolder = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Say which stations each new site resembles, and whether it lies outside them all."""
    from zsr_dask.analysis import diagnosis
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.cli.experiment import read_experiment, run_experiment
    from zsr_dask.cli.tables import print_table
    from zsr_dask.io.sites import read_sites
    from zsr_dask.io.store import open_store
    from zsr_dask.report import style
    from zsr_dask.report.station_plots import plot_diagnosis
    from zsr_dask.training.supplying import with_layers

    if plot:
        check_output(plot, overwrite, (".png", ".svg", ".pdf"))
    if report:
        check_output(report, overwrite, (".html", ".htm"))
    given = read_experiment(experiment, checkpoint)
    timeless = given.problem._inputs.timeless
    new = read_sites(sites, need_positions=False) if timeless else open_store(sites)
    new = with_layers(new, given.problem._inputs)
    with connect_for(given.nbytes + new.nbytes, scheduler, workers) as client:
        found = diagnosis.diagnose(given.problem, new, client=client)
        for paragraph in str(found).split("\n\n"):
            typer.echo(textwrap.fill(paragraph, 100, break_on_hyphens=False) + "\n")
        if len(found.table) > 1:
            print_table(found.table.fillna("").reset_index())
        if plot:
            figure = style.figure(6, 4)
            plot_diagnosis(found, ax=figure.subplots())
            style.write_figure(figure, plot)
            typer.echo(f"Wrote {plot}.")
        if report:
            run_experiment(given, client).report(report, new_sites=new, client=client)
            typer.echo(f"Wrote {report}.")

"""The command that does a year's assessment."""

from pathlib import Path
from typing import Annotated

import typer

from zsr_dask.cli.options import Scheduler, Workers


def assess(
    file: Annotated[Path, typer.Argument(help="The assessment's TOML file.")],
    folder: Annotated[str, typer.Argument(help="Where to write: a folder or an s3:// URL.")],
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Assess an area for a year: the model, a map, tables and one report. It resumes if stopped."""
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.cli.experiment import read_assessment
    from zsr_dask.evaluation import assessing
    from zsr_dask.report.assessment import in_brief

    problem, settings = read_assessment(file)
    with connect_for(problem.data.nbytes, scheduler, workers) as client:
        outcome = assessing.assess(problem, folder, client=client, **settings)
        for assessment in outcome.values() if isinstance(outcome, dict) else [outcome]:
            typer.echo("\n".join(["", *in_brief(assessment)]))
    typer.echo(
        f"\nWrote {folder.rstrip('/')}/{assessing.REPORT}, with the maps and tables beside it."
    )

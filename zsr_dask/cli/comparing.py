"""The commands that compare methods: on your network, and on the paper's artificial data."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from zsr_dask.cli.options import (
    CheckpointFolder,
    ExperimentFile,
    Overwrite,
    Scheduler,
    Workers,
    check_output,
)

if TYPE_CHECKING:
    import pandas as pd

    from zsr_dask.evaluation.comparison import Comparison

_TABLES = (".csv", ".md", ".tex")
_PLOTS = (".png", ".svg", ".pdf")


def compare(
    experiment: ExperimentFile,
    output: Annotated[
        list[str] | None,
        typer.Option(
            help="Write the table (.csv, .md, .tex) or the critical-difference diagram (.png, "
            ".svg, .pdf). May be repeated."
        ),
    ] = None,
    overwrite: Overwrite = False,
    checkpoint: CheckpointFolder = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Rank several methods on the same folds: by default the paper's six."""
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.cli.experiment import read_contest
    from zsr_dask.evaluation.compare import compare as compare_models

    given = read_contest(experiment)
    for path in output or []:
        check_output(path, overwrite, (*_TABLES, *_PLOTS))
        if path.lower().endswith(_PLOTS) and min(len(given.problems), len(given.models)) < 2:
            raise ValueError(f"The diagram {path} needs at least two models and two outputs in y.")
    kept = checkpoint or given.checkpoint
    nbytes = max(problem.data.nbytes for problem in given.problems.values())
    with connect_for(nbytes, scheduler, workers) as client:
        result = compare_models(
            given.models,
            given.problems,
            given.grid,
            given.cv,
            given.inner_cv,
            client,
            borrow_weather=given.borrow_weather,
            checkpoint=kept and f"{kept.rstrip('/')}/compare",
        )
    typer.echo(result)
    for path in output or []:
        _write(result, path)


def reproduce(
    folder: Annotated[
        Path, typer.Argument(help="For the tables, plots and checkpoints. Name it again to resume.")
    ] = Path("reproduction"),
    study: Annotated[str, typer.Option(help="accuracy, timing or both.")] = "both",
    loss: Annotated[
        str, typer.Option(help="squared, as in the paper's tables, or epsilon_insensitive.")
    ] = "squared",
    standardize: Annotated[
        bool,
        typer.Option(
            "--standardize", help="Standardise in the accuracy study. The data has one scale as is."
        ),
    ] = False,
    n_targets: Annotated[
        list[int] | None,
        typer.Option(min=3, help="A number of targets, in place of the paper's. May be repeated."),
    ] = None,
    n_side: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Likewise for side features, and for timing the features too."),
    ] = None,
    n_repeats: Annotated[int, typer.Option(min=1, help="Of each timed fit.")] = 3,
    seed: Annotated[int, typer.Option(min=0, help="Of the artificial data.")] = 0,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Run the paper's accuracy and timing studies on fresh artificial data."""
    from zsr_dask._checks import check_choice
    from zsr_dask.cli.connect import connect
    from zsr_dask.evaluation import studies
    from zsr_dask.models.svr import LOSSES

    check_choice("study", study, ["accuracy", "timing", "both"])
    check_choice("loss", loss, LOSSES)
    targets, side = sorted(set(n_targets or ())), sorted(set(n_side or ()))
    folder.mkdir(parents=True, exist_ok=True)
    with connect(scheduler, workers) as client:
        if study != "timing":
            sizes = targets or studies.ACCURACY_TARGETS, side or studies.ACCURACY_SIDE
            kept = str(folder / "checkpoints" / "accuracy")
            results = studies.accuracy_study(loss, standardize, seed, *sizes, client, kept)
            name = f"accuracy-{loss}-standardized" if standardize else f"accuracy-{loss}"
            for family, result in results.items():
                typer.echo(f"Family {family}, as targets×side features. {result}\n")
                for ending in [*_TABLES, ".png"] if len(result.ranks) > 1 else _TABLES:
                    _write(result, folder / f"{name}-{family}{ending}")
        if study != "accuracy":
            sizes = side or studies.TIMING_FEATURES, targets or studies.TIMING_TARGETS
            kept = str(folder / "checkpoints" / "timing")
            timings = studies.timing_study(loss, seed, *sizes, n_repeats, client, kept)
            _report_timings(timings, folder, f"timing-{loss}")
    typer.echo(f"Wrote the tables and plots to {folder}.")


def _write(result: "Comparison", path: str | Path) -> None:
    from zsr_dask.report.style import write_figure

    writers = {".csv": result.to_csv, ".md": result.to_markdown, ".tex": result.to_latex}
    if writer := writers.get(Path(path).suffix.lower()):
        writer(path)
    else:
        write_figure(result.plot(), path)


def _report_timings(timings: "pd.DataFrame", folder: Path, name: str) -> None:
    from zsr_dask._archive import write_whole
    from zsr_dask.cli.tables import print_table
    from zsr_dask.evaluation import studies
    from zsr_dask.report.model_plots import timing_plot
    from zsr_dask.report.style import write_figure

    write_whole(folder / f"{name}.csv", timings.to_csv(index=False).encode())
    seconds = studies.median_seconds(timings)
    for along in "features", "rows":
        write_figure(timing_plot(seconds, along), folder / f"{name}-{along}.png")
    typer.echo("Median seconds to fit")
    print_table(seconds.reset_index())
    typer.echo(
        f"\nThe DSIL forms' predictions differ by at most {timings['difference'].max():.1e} of "
        "the largest.\n"
    )

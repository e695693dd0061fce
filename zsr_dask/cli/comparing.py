"""The commands that compare methods: on your network, and on the paper's artificial data."""

from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

from zsr_dask._checks import check_choice
from zsr_dask.cli.connect import Scheduler, Workers, connect
from zsr_dask.cli.experiment import read_contest
from zsr_dask.cli.modelling import CheckpointFolder, ExperimentFile, Overwrite, check_output
from zsr_dask.cli.tables import print_table
from zsr_dask.models.svr import LOSSES
from zsr_dask.selection import compare as selection
from zsr_dask.selection.comparison import Comparison
from zsr_dask.studies import accuracy, timing

_TABLES = {".csv": Comparison.to_csv, ".md": Comparison.to_markdown, ".tex": Comparison.to_latex}
_PLOTS = (".png", ".svg", ".pdf")
_DPI = 150


def compare(
    experiment: ExperimentFile,
    output: Annotated[
        list[Path] | None,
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
    given = read_contest(experiment)
    for path in output or []:
        if path.parts[:1] == ("s3:",):
            raise ValueError("--output of compare takes a local path, not a URL.")
        check_output(str(path), overwrite, (*_TABLES, *_PLOTS))
        if path.suffix.lower() in _PLOTS and min(len(given.problems), len(given.models)) < 2:
            raise ValueError(f"The diagram {path} needs at least two models and two outputs in y.")
        path.parent.mkdir(parents=True, exist_ok=True)
    kept = checkpoint or given.checkpoint
    with connect(scheduler, workers) as client:
        result = selection.compare(
            given.models,
            given.problems,
            given.grid,
            given.cv,
            given.inner_cv,
            client,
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
    check_choice("study", study, ["accuracy", "timing", "both"])
    check_choice("loss", loss, LOSSES)
    targets, side = sorted(set(n_targets or ())), sorted(set(n_side or ()))
    folder.mkdir(parents=True, exist_ok=True)
    with connect(scheduler, workers) as client:
        if study != "timing":
            sizes = targets or accuracy.TARGETS, side or accuracy.SIDE
            kept = str(folder / "checkpoints" / "accuracy")
            results = accuracy.accuracy_study(loss, standardize, seed, *sizes, client, kept)
            name = f"accuracy-{loss}-standardized" if standardize else f"accuracy-{loss}"
            for family, result in results.items():
                typer.echo(f"Family {family}, as targets×side features. {result}\n")
                for ending in [*_TABLES, ".png"] if len(result.ranks) > 1 else _TABLES:
                    _write(result, folder / f"{name}-{family}{ending}")
        if study != "accuracy":
            sizes = side or timing.FEATURES, targets or timing.TARGETS
            kept = str(folder / "checkpoints" / "timing")
            timings = timing.timing_study(loss, seed, *sizes, n_repeats, client, kept)
            _report_timings(timings, folder, f"timing-{loss}")
    typer.echo(f"Wrote the tables and plots to {folder}.")


def _write(result: Comparison, path: Path) -> None:
    if writer := _TABLES.get(path.suffix.lower()):
        writer(result, path)
    else:
        result.plot().savefig(path, dpi=_DPI)


def _report_timings(timings: pd.DataFrame, folder: Path, name: str) -> None:
    # Matplotlib is slow to import, and no other command should wait for it.
    from zsr_dask.report.timing import timing_plot

    timings.to_csv(folder / f"{name}.csv", index=False)
    seconds = timing.median_seconds(timings)
    for along in "features", "rows":
        timing_plot(seconds, along).savefig(folder / f"{name}-{along}.png", dpi=_DPI)
    typer.echo("Median seconds to fit")
    print_table(seconds.reset_index())
    typer.echo(
        f"\nThe DSIL forms' predictions differ by at most {timings['difference'].max():.1e} of "
        "the largest.\n"
    )

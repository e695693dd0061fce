"""Results as text for a terminal or a log."""

import pandas as pd
import typer

from zsr_dask.evaluation.results import (
    CrossValidationByOutput,
    CrossValidationResult,
    terminal_text,
)
from zsr_dask.io import export
from zsr_dask.report.page import notes_on


def print_table(table: pd.DataFrame) -> None:
    typer.echo(terminal_text(table))


def write_table(table: pd.DataFrame, path: str | None) -> None:
    """Write a CSV file, if there is a path, and say so."""
    if path:
        export.write_table(table, path)
        typer.echo(f"Wrote {path}.")


def print_validation(result: CrossValidationResult | CrossValidationByOutput) -> None:
    print_table(result.folds.reset_index())
    typer.echo()
    for name, own in (
        {"": result} if isinstance(result, CrossValidationResult) else result
    ).items():
        whose = name and f" of {name}"
        typer.echo(
            f"Relative MSE{whose} at unmonitored sites: {own.relative_mse:.1f}% (100% is no skill)"
        )
    for note in notes_on(own._record):
        typer.echo(note)

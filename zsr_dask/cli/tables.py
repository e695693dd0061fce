"""Results as text for a terminal or a log."""

import pandas as pd
import typer

from zsr_dask.selection.result import CrossValidationResult


def print_table(table: pd.DataFrame) -> None:
    typer.echo(table.to_string(index=False, float_format="{:.4g}".format))


def print_validation(result: CrossValidationResult) -> None:
    folds = result.folds.reset_index()
    quiet = [name for name in ("unseen_categories", "on_edge") if not folds[name].any()]
    print_table(folds.drop(columns=["train_targets", "train_rows", "dropped_rows", *quiet]))
    typer.echo(
        f"\nRelative MSE at unmonitored sites: {result.relative_mse:.1f}% (100% is no skill)"
    )

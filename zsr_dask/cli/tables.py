"""Results as text for a terminal or a log."""

import pandas as pd
import typer

from zsr_dask.selection.outputs import ByOutput
from zsr_dask.selection.presenting import NETWORK_NOTE
from zsr_dask.selection.result import CrossValidationResult


def print_table(table: pd.DataFrame) -> None:
    typer.echo(table.to_string(index=False, float_format="{:.4g}".format))


def print_validation(result: CrossValidationResult | ByOutput) -> None:
    folds = result.folds.reset_index()
    quiet = [name for name in ("unseen_categories", "on_edge") if not folds[name].any()]
    print_table(folds.drop(columns=["train_targets", "train_rows", "dropped_rows", *quiet]))
    typer.echo()
    for name, own in (result if isinstance(result, ByOutput) else {"": result}).items():
        whose = name and f" of {name}"
        typer.echo(
            f"Relative MSE{whose} at unmonitored sites: {own.relative_mse:.1f}% (100% is no skill)"
        )
    if own._setup.record.uses_network_readings:
        typer.echo(NETWORK_NOTE)

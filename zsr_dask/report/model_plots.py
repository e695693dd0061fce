"""Plots about the model: its rivals, its tuning, and what it relies on."""

from math import isfinite
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask._checks import unknown_name
from zsr_dask.report import style
from zsr_dask.report.style import Axes
from zsr_dask.selection.baselines import MODEL, baselines
from zsr_dask.selection.result import CrossValidationResult
from zsr_dask.selection.saving import plain
from zsr_dask.selection.search_result import SearchResult

_MOST_INPUTS = 15
_NOT_PARAMETERS = ["fold", "mse", "relative_mse", "error"]


def plot_baselines(
    result: CrossValidationResult, *, ax: Axes | None = None, client: Client | None = None
) -> Axes:
    """The relative MSE of the model and of simple baselines on its folds. Dots are the folds."""
    style.check_result(result)
    table, ax = baselines(result, client), style.axes(ax)
    means = table.mean().sort_values(kind="stable")
    colours = [style.PREDICTED if name == MODEL else style.MUTED for name in means.index]
    ax.barh(range(len(means)), means.where(np.isfinite(means)), 0.5, color=colours)
    for row, (name, mean) in enumerate(means.items()):
        ax.plot(table[name], [row] * len(table), "o", color=style.OBSERVED, ms=3, alpha=0.7)
        weight = "bold" if name == MODEL else None
        place = ax.get_yaxis_transform()
        ax.text(0.01, row - 0.3, f"{name}: {mean:.1f}%", transform=place, weight=weight)
    ax.set(yticks=[], ylim=(len(means) - 0.55, -0.7), xlabel="Relative MSE (%): lower is better")
    return ax


def plot_importance(
    result: CrossValidationResult, *, ax: Axes | None = None, client: Client | None = None
) -> Axes:
    """The largest 15 of `result.importance()`. A line spans one standard deviation either way."""
    style.check_result(result)
    table, ax = result.importance(client=client).iloc[:_MOST_INPUTS], style.axes(ax)
    kinds = [("feature", "Feature", style.PREDICTED), ("side", "Site description", style.ALERT)]
    for kind, label, colour in kinds:
        if len(rows := np.flatnonzero(table["kind"] == kind)):
            rise, spread = table[["importance", "spread"]].iloc[rows].fillna(0).to_numpy().T
            ax.barh(rows, rise, 0.65, color=colour, label=label)
            ax.hlines(rows, rise - spread, rise + spread, style.OBSERVED, linewidth=0.8)
    ax.set_yticks(range(len(table)), [style.text(name, 20) for name in table.index])
    ax.set(ylim=(len(table) - 0.4, -0.6), xlabel="Rise in MSE when scrambled (%)")
    ax.grid(False, axis="y")
    if len(table):
        style.legend(ax)
    return ax


def tuned_parameters(tuning: pd.DataFrame) -> list[str]:
    """The parameters that were scored at more than one value."""
    scored = tuning[tuning["relative_mse"].notna()]
    names = [name for name in tuning if name not in _NOT_PARAMETERS]
    return [name for name in names if _values(scored[name]).nunique() > 1]


def _values(column: pd.Series) -> pd.Series:
    """Numbers if all are, and else text. The table does not tell None from a missing value."""
    given = column.dropna()
    numeric = all(isinstance(v, Real) and not isinstance(v, bool) and isfinite(v) for v in given)
    if numeric and len(given) == len(column):
        return column.astype(float)
    ordered = given.sort_values() if numeric else given
    labels = [f"{value:.3g}" if numeric else str(plain(value)) for value in ordered]
    names = pd.Series(labels, ordered.index, object).reindex(column.index, fill_value="unset")
    return names.astype(pd.CategoricalDtype(list(dict.fromkeys(["unset", *labels]))))


def plot_tuning(
    result: CrossValidationResult | SearchResult,
    parameter: str | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """The inner folds' error against one parameter, with the others at their best.

    Each outer fold has a line, and a ring at its least error. The default is the first parameter.
    """
    if not isinstance(result, SearchResult):
        style.check_result(result)
    if not (tuned := tuned_parameters(result.tuning)):
        raise ValueError("Nothing was tuned. Give a grid with at least two points.")
    if (parameter := parameter or tuned[0]) not in tuned:
        raise unknown_name("tuned parameter", parameter, tuned)
    table = result.tuning.dropna(subset="relative_mse").reset_index(drop=True)
    values = _values(table[parameter])
    levels, numeric = pd.Index(list(values.sort_values().unique())), values.dtype.kind == "f"
    # Grids are spaced by ratios and often hold 0, so a few values simply take turns.
    spaced = numeric and len(levels) > 9
    x = values if spaced else levels.get_indexer(list(values))
    points = pd.DataFrame({"fold": table.get("fold", 0), "x": x, "y": table["relative_mse"]})
    folds, ax = points.assign(mse=table["mse"]).groupby("fold"), style.axes(ax)
    line: dict[str, Any] = {"color": style.PREDICTED, "alpha": 0.85 if len(folds) < 10 else 0.3}
    for _, own in folds:
        best = own.loc[own.groupby("x")["mse"].idxmin()]
        ax.plot(best["x"], best["y"], ".-", linewidth=1.2, **line)
        chosen = own.loc[own["mse"].idxmin()]
        ax.plot(chosen["x"], chosen["y"], "o", color=style.ALERT, fillstyle="none", markersize=9)
    if not spaced:
        labels = [f"{level:.3g}" if numeric else style.text(level, 20) for level in levels]
        slant: dict[str, Any] = (
            {"rotation": 30, "ha": "right"} if sum(map(len, labels)) > 32 else {}
        )
        ax.set_xticks(range(len(levels)), labels, **slant)
    elif levels[-1] > 30 * (least := levels[levels > 0].min()) and levels[0] >= 0:
        ax.set_xscale("log") if levels[0] else ax.set_xscale("symlog", linthresh=least)
    if points["y"].min() > 0 and ax.get_ylim()[1] > 20 * points["y"].min():
        ax.set_yscale("log")
    else:
        ax.ticklabel_format(axis="y", useOffset=False)
    ax.set(xlabel=style.text(parameter), ylabel="Inner relative MSE (%)")
    return ax

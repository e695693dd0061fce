"""Plots about models: their rivals, tuning, inputs, ranks and speed."""

import textwrap
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask._checks import unknown_name
from zsr_dask.analysis.baselines import MODEL, baselines
from zsr_dask.analysis.importance import importance
from zsr_dask.analysis.record import plain
from zsr_dask.analysis.run import CrossValidationRun, Run, SearchRun
from zsr_dask.report import style
from zsr_dask.report.page import one_line
from zsr_dask.report.style import Axes, Figure

_MOST_INPUTS = 15
_NOT_PARAMETERS = ["fold", "mse", "relative_mse", "error"]


# Sizes are in inches, and so is the vertical axis, which points down from the scale of ranks.
_SCALE_WIDTH, _CHARACTER, _ROW, _BAR = 4.5, 0.09, 0.25, 0.1
_LONGEST_NAME = 40


def plot_baselines(
    result: CrossValidationRun, *, ax: Axes | None = None, client: Client | None = None
) -> Axes:
    """Draw the relative MSE of the model beside those of simple baselines on the same folds.

    Bars are the means, and dots the folds.

    Parameters
    ----------
    result : what `cross_validate` returned, for one output
    ax : the matplotlib axes to draw on; by default those of a new figure
    client : the cluster; by default the current client, or else this process

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> problem = zsr.Problem(zsr.synthetic_network(4, days=21), "NO2", ["wind_speed"])
    >>> result = zsr.cross_validate(zsr.MPLC(loss="squared"), problem)
    >>> plot_baselines(result).get_xlabel()
    'Relative MSE (%): lower is better'
    """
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
    result: CrossValidationRun, *, ax: Axes | None = None, client: Client | None = None
) -> Axes:
    """Draw the 15 inputs that the model relies on most, from `result.importance()`.

    A line spans one standard deviation over the folds, either way.

    Parameters
    ----------
    result : what `cross_validate` returned, for one output
    ax : the matplotlib axes to draw on; by default those of a new figure
    client : the cluster; by default the current client, or else this process

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> problem = zsr.Problem(zsr.synthetic_network(4, days=21), "NO2", ["wind_speed"])
    >>> result = zsr.cross_validate(zsr.MPLC(loss="squared"), problem)
    >>> plot_importance(result).get_yticklabels()[0].get_text()
    'wind_speed'
    """
    style.check_result(result)
    table, ax = importance(result, client).iloc[:_MOST_INPUTS], style.axes(ax)
    kinds = [("feature", "Feature", style.PREDICTED), ("side", "Site description", style.ALERT)]
    for kind, label, colour in kinds:
        if len(rows := np.flatnonzero(table["kind"] == kind)):
            rise, spread = table[["importance", "spread"]].iloc[rows].fillna(0).to_numpy().T
            ax.barh(rows, rise, 0.65, color=colour, label=label)
            ax.hlines(rows, rise - spread, rise + spread, style.OBSERVED, linewidth=0.8)
    style.name_rows(ax, range(len(table)), table.index)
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
    result: Run,
    parameter: str | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw the inner folds' error against one parameter, with the others at their best.

    Each outer fold has a line, and a ring at its least error.

    Parameters
    ----------
    result : what `cross_validate` or `search` returned, for one output
    parameter : the name of a parameter in the grid; by default the first
    ax : the matplotlib axes to draw on; by default those of a new figure

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> problem = zsr.Problem(zsr.synthetic_network(4, days=21), "NO2", ["wind_speed"])
    >>> found = zsr.search(zsr.MPLC(loss="squared"), problem, {"C": [1e-6, 1e-3, 1]})
    >>> plot_tuning(found).get_xlabel()
    'C'
    """
    if not isinstance(result, SearchRun):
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


def critical_difference_diagram(mean_ranks: pd.Series, difference: float, alpha: float) -> Figure:
    """Demšar's diagram: the models' mean ranks, with bars over those within `difference`."""
    if np.isnan(difference):
        raise ValueError("A critical-difference diagram needs at least two models and problems.")
    ranks = mean_ranks.sort_values(kind="stable")
    k, bars = len(ranks), cliques(ranks.to_numpy(), difference)
    labels = [
        textwrap.fill(f"{one_line(name)} ({rank:.2f})", _LONGEST_NAME)
        for name, rank in ranks.items()
    ]
    lines = [line for label in labels for line in label.splitlines()]
    row = _ROW * max(len(label.splitlines()) for label in labels)
    margin = 0.35 + _CHARACTER * max(map(len, lines))
    half, first_row = (k + 1) // 2, _BAR * len(bars) + 0.3
    top, bottom = -0.8, first_row + row * (half - 0.3)

    figure = style.figure(_SCALE_WIDTH + 2 * margin, bottom - top, layout=None)
    axes = figure.add_axes((0, 0, 1, 1))
    right = max(k, 1 + difference)
    inch = (right - 1) / _SCALE_WIDTH
    axes.set(xlim=(1 - margin * inch, right + margin * inch), ylim=(bottom, top))
    axes.set_axis_off()
    thin: dict[str, Any] = {"color": "black", "linewidth": 0.8}

    axes.plot([1, k], [0, 0], **thin)
    for tick in range(1, k + 1, 1 + k // 20):
        axes.plot([tick, tick], [0, -0.06], **thin)
        axes.text(tick, -0.1, str(tick), ha="center", va="bottom")
    axes.plot([1, 1 + difference], [-0.45, -0.45], marker="|", **thin)
    caption = f"critical difference {difference:.2f} at {100 * (1 - alpha):g}%"
    axes.text(1, -0.53, caption, va="bottom", usetex=False)

    for place, (rank, label) in enumerate(zip(ranks, labels, strict=True)):
        left = place < half
        y = first_row + row * (place if left else k - 1 - place)
        end, outward = (1, -inch) if left else (k, inch)
        axes.plot([rank, rank, end + 0.1 * outward], [0, y, y], **thin)
        align = "right" if left else "left"
        x = end + 0.15 * outward
        axes.text(x, y, label, ha=align, va="center", parse_math=False, usetex=False)
    for number, (first, last) in enumerate(bars):
        span = [ranks.iloc[first] - 0.03 * inch, ranks.iloc[last] + 0.03 * inch]
        axes.plot(span, [0.14 + _BAR * number] * 2, color="C0", linewidth=3.5)
    return figure


def cliques(mean_ranks: np.ndarray, difference: float) -> list[tuple[int, int]]:
    """The first and last of each longest run of sorted mean ranks that the test cannot tell apart.

    >>> cliques(np.array([1.0, 1.5, 2.2, 4.0]), 1.0)
    [(0, 1), (1, 2)]
    """
    lasts, firsts = np.unique(mean_ranks.searchsorted(mean_ranks + difference) - 1, True)
    return [(int(a), int(b)) for a, b in zip(firsts, lasts, strict=True) if a < b]


def timing_plot(seconds: pd.DataFrame, along: str) -> Figure:
    """A line for each column against one level of the index, with a panel for each of the other."""
    (across,) = (name for name in seconds.index.names if name != along)
    panels = seconds.groupby(level=across)
    figure = style.figure(1.8 + 2.6 * len(panels), 3.2)
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (size, panel) in zip(row, panels, strict=True):
        sizes = panel.index.get_level_values(along)
        for number, (name, times) in enumerate(panel.items()):
            axes.loglog(sizes, times, marker="os^vD"[number % 5], markersize=4, label=name)
        axes.set(title=f"{size} {across}", xlabel=along)
        axes.set_xticks(sizes, labels=map(str, sizes))
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    row[0].set_ylabel("seconds to fit")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside right center")
    return figure

"""Plots with a mark for each station."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask._checks import check_choice, check_level
from zsr_dask.report import style
from zsr_dask.report.style import Axes
from zsr_dask.selection import summaries
from zsr_dask.selection.agreement import SCORES
from zsr_dask.selection.presenting import LEVEL
from zsr_dask.selection.result import CrossValidationResult

_SIGNED, _WITH_UNITS = ("MB", "NMB"), ("MB", "MGE", "RMSE")
_HIGH_IS_GOOD = ("n", "FAC2", "r", "COE", "IOA", "R2")


def plot_error_map(
    result: CrossValidationResult,
    score: str = "RMSE",
    *,
    coordinates: Sequence[str] | None = None,
    ax: Axes | None = None,
    client: Client | None = None,
) -> Axes:
    """The stations at their places, coloured by a column of `result.scores()`.

    `coordinates` is as for `result.report`. Without any, the stations are ranked instead.
    """
    style.check_result(result)
    check_choice("score", score, SCORES)
    places = summaries.places(result, coordinates, client)
    values, ax = summaries.stations(result, client)[score].dropna(), style.axes(ax)
    label = style.quantity(result, f"{score} of") if score in _WITH_UNITS else score
    if not values.index.isin(places.index).any():
        style.ranked(ax, values, label)
        return ax

    badness = values.abs() if score in _SIGNED else -values if score in _HIGH_IS_GOOD else values
    # The worst are drawn last, and named first.
    order = badness[badness.index.isin(places.index)].sort_values(kind="stable").index
    x, y = (places.loc[order, name].astype(float) for name in places)
    names, aspect = [style.text(name) for name in places], 1.0
    if summaries.is_geographic(places):
        names = ["Longitude (°E)", "Latitude (°N)"]
        aspect = 1 / np.cos(np.radians(np.clip(y.mean(), -80, 80)))
        x = min(x, x % 360, (x + 180) % 360 - 180, key=lambda own: round(np.ptp(own), 6))
    limit = values.abs().max() or 1
    colours: dict[str, Any] = {"cmap": "YlOrRd_r" if score in _HIGH_IS_GOOD else "YlOrRd"}
    if score in _SIGNED:
        colours = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
    size = float(np.clip(16000 / len(x), 6, 90))
    points = ax.scatter(
        x,
        y,
        size,
        values[order],
        edgecolors=style.OBSERVED,
        linewidths=0.6 if size > 40 else 0.15,
        **colours,
    )
    points.set_rasterized(len(x) > 2000)
    ax.margins(0.12)
    ax.set_aspect(aspect, adjustable="datalim")
    ax.set(xlabel=names[0], ylabel=names[1])
    ax.ticklabel_format(useOffset=False)
    ax.locator_params(nbins=4)
    ax.figure.colorbar(points, ax=ax, label=label, fraction=0.05, pad=0.03)
    _name_points(ax, x[::-1], y[::-1], size)
    return ax


def _name_points(ax: Axes, x: pd.Series, y: pd.Series, size: float) -> None:
    """Name the points in order, or the first few of many, wherever a name hides nothing."""
    from matplotlib.transforms import Bbox

    figure = ax.figure.figure
    figure.draw_without_rendering()
    few, radius = len(x) <= style.MOST_NAMES, np.sqrt(size) / 2
    reach = radius * figure.dpi / 72
    centres: Any = ax.transData.transform(np.column_stack([x, y])) if few else []
    taken = [Bbox([centre - reach, centre + reach]) for centre in centres]
    sides = [(1, 0, "left", "center"), (-1, 0, "right", "center")]
    sides += [(0, 1, "center", "bottom"), (0, -1, "center", "top")]
    for name in x.index[: style.MOST_NAMES if few else 3]:
        for right, up, ha, va in sides:
            note = ax.annotate(
                style.text(name, 20),
                (x[name], y[name]),
                (right * (radius + 2), up * (radius + 2)),
                textcoords="offset points",
                ha=ha,
                va=va,
                fontsize="small",
                in_layout=False,
                bbox=None if few else {"color": "white", "alpha": 0.8, "pad": 1},
            )
            box = note.get_window_extent()
            if ax.bbox.count_contains(box.corners()) == 4 and not box.count_overlaps(taken):
                taken.append(box)
                break
            note.remove()


def plot_station_means(
    result: CrossValidationResult, *, ax: Axes | None = None, client: Client | None = None
) -> Axes:
    """Each station's mean prediction against its mean reading, over the same times."""
    style.check_result(result)
    table, ax = summaries.stations(result, client), style.axes(ax)
    ax.set_xlabel(style.quantity(result, "Mean observed"))
    ax.set_ylabel(style.quantity(result, "Mean predicted"))
    against_observed(ax, table["observed"], table["predicted"])
    return ax


def against_observed(ax: Axes, observed: pd.Series, predicted: pd.Series) -> None:
    """A point for each station. Those furthest from agreement are the first to be named."""
    order = np.argsort(-np.abs(predicted - observed).to_numpy(), kind="stable")
    x, y = observed.iloc[order], predicted.iloc[order]
    size = float(np.clip(3000 / len(x), 6, 40))
    points = ax.scatter(x, y, size, style.PREDICTED, alpha=0.8, linewidths=0)
    points.set_rasterized(len(x) > 2000)
    low, high = min(x.min(), y.min()), max(x.max(), y.max())
    margin = 0.1 * (high - low) or 1
    span = low - margin, high + margin
    ax.plot(span, span, color=style.OBSERVED, linewidth=0.8)
    ax.set(xlim=span, ylim=span)
    _name_points(ax, x, y, size)


def plot_coverage(
    result: CrossValidationResult,
    *,
    level: float = LEVEL,
    ax: Axes | None = None,
    client: Client | None = None,
) -> Axes:
    """The share of each station's readings that lie inside their prediction intervals."""
    style.check_result(result)
    check_level(level)
    covered, ax = summaries.coverage(result, level, client)["covered"], style.axes(ax)
    style.ranked(ax, 100 * covered, "Readings inside the interval (%)", 100 * level)
    ax.use_sticky_edges = False
    ax.axvline(100 * level, color=style.OBSERVED, linewidth=0.8)
    return ax

"""Plots of readings beside their predictions."""

from typing import Any

import numpy as np
import pandas as pd
from distributed import Client
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from zsr_dask._checks import check_choice, check_level
from zsr_dask.analysis import summaries
from zsr_dask.analysis.exceedance import reliability_of, tallies
from zsr_dask.analysis.run import LEVEL, CrossValidationRun
from zsr_dask.data.periods import Limit, counted_in, local_time
from zsr_dask.report import style
from zsr_dask.report.style import Axes

# A share of fewer periods than this is mostly chance.
FEW_PERIODS = 30

_TICKS = {
    "hour": {hour: f"{hour:02}:00" for hour in range(0, 24, 6)},
    "weekday": dict(enumerate(["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"])),
    "month": dict(enumerate("JFMAMJJASOND")),
}


def plot_scatter(
    result: CrossValidationRun, *, ax: Axes | None = None, client: Client | None = None
) -> Axes:
    """Draw the density of predicted against observed values, with lines at 1:1 and a factor of 2.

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
    >>> plot_scatter(result).get_ylabel()
    'Predicted NO2 (µg/m³)'
    """
    style.check_result(result)
    counts, ax = summaries.density(result, client), style.axes(ax)
    centres = counts.index.to_numpy()
    span = centres[[0, -1]] + (centres[1] - centres[0]) * np.array([-0.5, 0.5])
    image = ax.imshow(
        np.ma.masked_equal(counts.to_numpy().T, 0),
        "YlGnBu",
        "log",
        vmin=1,
        vmax=max(10, counts.max(axis=None)),
        aspect="auto",
        interpolation="none",
        origin="lower",
        extent=(*span, *span),
    )
    ax.plot(span, span, color=style.ALERT, linewidth=1)
    for factor in 0.5, 2:
        ax.plot(span, factor * span, color=style.ALERT, linewidth=0.8, linestyle="--")
    ax.set(xlim=span, ylim=span)
    ax.grid(False)
    ax.set(xlabel=style.quantity(result, "Observed"), ylabel=style.quantity(result, "Predicted"))
    ax.figure.colorbar(
        image,
        ax=ax,
        label="Sites" if result._timeless else "Readings",
        format="{x:,.0f}",
        fraction=0.05,
        pad=0.03,
    )
    return ax


def plot_series(
    result: CrossValidationRun,
    target: Any,
    start: Any = None,
    *,
    level: float | None = LEVEL,
    ax: Axes | None = None,
    client: Client | None = None,
) -> Axes:
    """Draw 168 steps, a week of hours, of one station's readings, predictions and intervals.

    Parameters
    ----------
    result : what `cross_validate` returned, for one output
    target : the station's label
    start : a local time, or a value of a plain index; by default the fullest stretch that is tested
    level : the share of readings that the intervals should hold, or None for no intervals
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
    >>> len(plot_series(result, "synthetic-001", level=None).lines[0].get_xdata())
    168
    """
    style.check_result(result)
    style.check_times(result, "time series")
    record = result._record
    dated, zone = record.time.dtype.kind == "M", record.timezone or "UTC"
    if level is not None:
        check_level(level)
    if target is None:
        raise ValueError("target must name a station.")
    if dated and start is not None:
        start = pd.Timestamp(start)
        if start.tz is None:
            start = start.tz_localize(zone, ambiguous=True, nonexistent="shift_forward")
        start = start.tz_convert(None)
    table = summaries.series(result, target, start, level, client)
    if table["observed"].isna().all():
        raise ValueError(
            f"No fold tests {target!r} at those times. Leave start out, or use all_pairs=True."
        )
    ax, time = style.axes(ax), local_time(table.index, zone) if dated else table.index
    ax.plot(time, table["observed"], ".-", color=style.OBSERVED, ms=2, lw=0.8, label="Observed")
    ax.plot(time, table["predicted"], color=style.PREDICTED, lw=1.4, label="Predicted")
    if level is not None:
        band: dict[str, Any] = {
            "color": style.PREDICTED,
            "alpha": 0.18,
            "label": f"{100 * level:g}% interval",
        }
        ax.fill_between(time, table["lower"], table["upper"], linewidth=0, **band)
    if dated:
        ax.xaxis.set_major_locator(ticks := AutoDateLocator(minticks=3, maxticks=8))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ticks))
    ax.margins(x=0)
    ax.set(xlabel=f"{zone} time" if dated else "Index", ylabel=style.quantity(result))
    style.legend(ax)
    return ax


def plot_profile(
    result: CrossValidationRun,
    by: str = "hour",
    target: Any = None,
    *,
    ax: Axes | None = None,
    client: Client | None = None,
) -> Axes:
    """Draw the mean reading and the mean prediction through the day, the week or the year.

    Parameters
    ----------
    result : what `cross_validate` returned, for one output
    by : "hour", "weekday" or "month", by the local clock
    target : one station's label; by default all stations together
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
    >>> plot_profile(result, "weekday").get_xticklabels()[0].get_text()
    'Mon'
    """
    style.check_result(result)
    style.check_times(result, "cycles")
    check_choice("profile", by, summaries.CYCLES)
    table, ax = summaries.profiles(result, target, client).loc[by], style.axes(ax)
    for name, colour, marker in (
        ("observed", style.OBSERVED, "o"),
        ("predicted", style.PREDICTED, "s"),
    ):
        ax.plot(table[name], color=colour, marker=marker, markersize=3.5, label=name.capitalize())
    ax.set_xticks(list(_TICKS[by]), _TICKS[by].values())
    ax.set(xlim=(-0.5, len(table) - 0.5), ylabel=style.quantity(result, "Mean"))
    ax.set_xlabel(f"{by.capitalize()}, {result._record.timezone or 'UTC'} time")
    style.legend(ax)
    return ax


def plot_reliability(
    result: CrossValidationRun,
    threshold: float,
    period: str = "hour",
    *,
    ax: Axes | None = None,
    client: Client | None = None,
) -> Axes:
    """Draw how often a limit was exceeded against the probability given, in ten bins.

    Bars show each bin's share of the periods. A bin with fewer than 30 has a hollow point.

    Parameters
    ----------
    result : what `cross_validate` returned, for one output
    threshold, period : the limit and what is held to it, as for `result.exceedance_scores`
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
    >>> plot_reliability(result, 40).get_ylabel()
    'Found above 40 (%)'
    """
    style.check_result(result)
    table, ax = reliability_of(tallies(result, Limit(threshold, period), client)), style.axes(ax)
    share = table["n"] / table["n"].sum()
    label = f"Share of the {'sites' if result._timeless else counted_in(period)}"
    ax.bar(10 * table.index + 5, 100 * share, 9, color=style.MUTED, alpha=0.5, label=label)
    ax.plot([0, 100], [0, 100], color=style.OBSERVED, linewidth=0.8)
    points, few = 100 * table[["expected", "observed"]], table["n"] < FEW_PERIODS
    for own, form, face in (points[~few], "o-", style.PREDICTED), (points[few], "o", "white"):
        ax.plot(*own.to_numpy().T, form, color=style.PREDICTED, mfc=face, clip_on=False, zorder=3)
    ax.set(xlim=(0, 100), ylim=(0, 100))
    ax.set(xlabel="Probability given (%)", ylabel=f"Found above {threshold:g} (%)")
    style.legend(ax)
    return ax

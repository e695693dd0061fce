"""Plots with a mark for each station or new site."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from distributed import Client
from matplotlib.transforms import Bbox

from zsr_dask._checks import check_choice, check_level, unknown_name
from zsr_dask.analysis import summaries
from zsr_dask.analysis.diagnosis import Diagnosis
from zsr_dask.analysis.quality import QualityIndicator, run_quality
from zsr_dask.analysis.run import LEVEL, CrossValidationRun
from zsr_dask.analysis.scores import SCORES
from zsr_dask.report import style
from zsr_dask.report.style import Axes

_SIGNED, _WITH_UNITS = ("MB", "NMB"), ("MB", "MGE", "RMSE")
_HIGH_IS_GOOD = ("n", "FAC2", "r", "COE", "IOA", "R2")
_QUARTERS = ["lowest", "second", "third", "highest"]

MOST_ROWS, _NAMED_OF_MANY, _CROWD = 12, 6, 300
# Past this many times the limit, the limit itself would be squeezed against the axis.
_FURTHEST = 8
# Each aspect's marker, colour and shift from the middle of its row.
_MARKS = {"description": ("s", style.OBSERVED, -0.13), "weather": ("o", style.PREDICTED, 0.13)}


def plot_error_map(
    result: CrossValidationRun,
    score: str = "RMSE",
    *,
    coordinates: Sequence[str] | None = None,
    ax: Axes | None = None,
    client: Client | None = None,
) -> Axes:
    """Draw the stations at their places, coloured by a score. Without places they are ranked.

    Parameters
    ----------
    result : what `cross_validate` returned, for one output
    score : a column of `result.scores()`
    coordinates : two names of variables over `target`, as for `result.report`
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
    >>> plot_error_map(result, "NMB").get_xlabel()
    'Longitude (°E)'
    """
    style.check_result(result)
    check_choice("score", score, SCORES)
    if score in ("r", "COE", "IOA", "R2"):
        style.check_times(result, f"{score} at a single site")
    places = summaries.places(result, coordinates, client)
    values, ax = summaries.stations(result, client)[score].dropna(), style.axes(ax)
    label = style.quantity(result, f"{score} of") if score in _WITH_UNITS else score
    if not values.index.isin(places.index).any():
        style.ranked(ax, style.by_name(result, values), label)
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
    points.set_rasterized(len(x) > _CROWD)
    ax.margins(0.12)
    ax.set_aspect(aspect, adjustable="datalim")
    ax.set(xlabel=names[0], ylabel=names[1])
    ax.ticklabel_format(useOffset=False)
    ax.locator_params(nbins=4)
    ax.figure.colorbar(points, ax=ax, label=label, fraction=0.05, pad=0.03)
    _name_points(ax, style.by_name(result, x[::-1]), y[::-1], size)
    return ax


def _name_points(ax: Axes, x: pd.Series, y: pd.Series, size: float) -> None:
    """Name the points in order, or the first few of many, wherever a name hides nothing."""
    figure = ax.figure.figure
    figure.draw_without_rendering()
    few, radius = len(x) <= style.MOST_NAMES, np.sqrt(size) / 2
    reach = radius * figure.dpi / 72
    # In a crowd, a name is written over the points instead.
    crowd = len(x) > _CROWD
    centres: Any = [] if crowd else ax.transData.transform(np.column_stack([x, y]))
    taken = [Bbox([centre - reach, centre + reach]) for centre in centres]
    sides = [(1, 0, "left", "center"), (-1, 0, "right", "center")]
    sides += [(0, 1, "center", "bottom"), (0, -1, "center", "top")]
    # A station with a point for each year is named at the first of them.
    firsts = np.flatnonzero(~x.index.duplicated())[: style.MOST_NAMES if few else _NAMED_OF_MANY]
    for at in firsts:
        for right, up, ha, va in sides:
            note = ax.annotate(
                style.text(x.index[at]),
                (x.iloc[at], y.iloc[at]),
                (right * (radius + 2), up * (radius + 2)),
                textcoords="offset points",
                ha=ha,
                va=va,
                fontsize="small",
                in_layout=False,
                bbox={"color": "white", "alpha": 0.8, "pad": 1} if crowd else None,
            )
            box = note.get_window_extent()
            if ax.bbox.count_contains(box.corners()) == 4 and not box.count_overlaps(taken):
                taken.append(box)
                break
            note.remove()


def plot_station_means(
    result: CrossValidationRun, *, ax: Axes | None = None, client: Client | None = None
) -> Axes:
    """Draw each station's mean prediction against its mean reading, over the same times.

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
    >>> len(plot_station_means(result).collections[0].get_offsets())
    4
    """
    style.check_result(result)
    table, ax = style.by_name(result, summaries.stations(result, client)), style.axes(ax)
    ax.set_xlabel(style.quantity(result, "Mean observed"))
    ax.set_ylabel(style.quantity(result, "Mean predicted"))
    against_observed(ax, table["observed"], table["predicted"])
    return ax


def against_observed(
    ax: Axes, observed: pd.Series, predicted: pd.Series, reach: Sequence[float] = ()
) -> None:
    """A point for each station. The worst are named. The axes span `reach` too."""
    order = np.argsort(-np.abs(predicted - observed).to_numpy(), kind="stable")
    x, y = observed.iloc[order], predicted.iloc[order]
    size = float(np.clip(3000 / len(x), 6, 40))
    points = ax.scatter(x, y, size, style.PREDICTED, alpha=0.8, linewidths=0)
    points.set_rasterized(len(x) > _CROWD)
    low, high = min(x.min(), y.min(), *reach), max(x.max(), y.max(), *reach)
    margin = 0.1 * (high - low) or 1
    span = low - margin, high + margin
    ax.plot(span, span, color=style.OBSERVED, linewidth=0.8)
    ax.set(xlim=span, ylim=span)
    _name_points(ax, x, y, size)


def plot_coverage(
    result: CrossValidationRun,
    *,
    level: float = LEVEL,
    ax: Axes | None = None,
    client: Client | None = None,
) -> Axes:
    """Draw the share of each station's readings that lie inside their prediction intervals.

    With one value for each site, a bar is a quarter of the sites, in order of their predictions.

    Parameters
    ----------
    result : what `cross_validate` returned, for one output
    level : the share that the intervals should hold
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
    >>> len(plot_coverage(result).patches)
    4
    """
    style.check_result(result)
    check_level(level)
    covered, ax = summaries.coverage(result, level, client)["covered"], style.axes(ax)
    if result._timeless:
        ranks = summaries.stations(result, client)["predicted"].rank(method="first", pct=True)
        quarters = pd.cut(ranks, np.linspace(0, 1, 5), labels=_QUARTERS)
        shares = 100 * covered.groupby(quarters, observed=True).mean()
        ax.barh(list(shares.index), shares - 100 * level, 0.65, 100 * level, color=style.PREDICTED)
        ax.set(xlabel="Sites inside the interval (%)", ylabel="Quarter of the predictions")
    else:
        label = "Readings inside the interval (%)"
        style.ranked(ax, 100 * style.by_name(result, covered), label, 100 * level)
    ax.use_sticky_edges = False
    ax.axvline(100 * level, color=style.OBSERVED, linewidth=0.8)
    return ax


def plot_target(
    result: CrossValidationRun | QualityIndicator,
    *,
    ax: Axes | None = None,
    client: Client | None = None,
) -> Axes:
    """Draw FAIRMODE's target plot. A station inside the circle meets the short-term objective.

    Its height is its bias, and its distance from the middle line is the rest of its error. It is on
    the right if that comes more from a wrong amplitude, and on the left if from poor correlation.

    Parameters
    ----------
    result : a `QualityIndicator`, or what `cross_validate` returned for one output
    ax : the matplotlib axes to draw on; by default those of a new figure
    client : the cluster; by default the current client, or else this process

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> observed = zsr.synthetic_network(5, days=7).NO2
    >>> plot_target(zsr.quality_indicator(observed, 1.2 * observed)).get_ylabel()
    'Bias / allowed error'
    """
    if not isinstance(result, QualityIndicator):
        style.check_result(result)
        found = run_quality(result, None, None, client)
        result = replace(found, stations=style.by_name(result, found.stations))
    table = result.stations.dropna(subset="short_term").droplevel("year")
    if table.empty:
        raise ValueError(
            f"The target plot shows the short-term indicator, and this {result.pollutant} has none."
        )
    table, ax = table.sort_values("short_term", ascending=False, kind="stable"), style.axes(ax)
    reach, turn = (
        float(np.clip(1.1 * table["short_term"].max(), 1.5, 4)),
        np.linspace(0, 2 * np.pi, 181),
    )
    ax.fill(np.cos(turn), np.sin(turn), color=style.PREDICTED, alpha=0.12, linewidth=0)
    ax.plot(np.cos(turn), np.sin(turn), color=style.OBSERVED, linewidth=0.8)
    ax.plot(np.cos(turn) / 2, np.sin(turn) / 2, color=style.MUTED, linewidth=0.8, linestyle="--")
    # A wild station is drawn at the edge, so that the circle stays large enough to read.
    shrink = np.minimum(1, 0.97 * reach / table["short_term"].clip(1e-12))
    x, y = table["crmse"] * shrink, table["bias"] * shrink
    size = float(np.clip(2000 / len(x), 6, 30))
    colours = np.where(table["short_term"] > 1, style.ALERT, style.PREDICTED)
    ax.scatter(x, y, size, colours, alpha=0.8, linewidths=0).set_rasterized(len(x) > _CROWD)
    ax.set(
        xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal", ylabel="Bias / allowed error"
    )
    ax.set_xlabel("Centred RMSE / allowed error\n← poor correlation | wrong amplitude →")
    ax.xaxis.set_major_formatter(lambda value, _: f"{abs(value):g}")
    ax.text(
        0.03, 0.97, f"MQI {result.short_term:.2f}", transform=ax.transAxes, va="top", weight="bold"
    )
    _name_points(ax, x, y, size)
    return ax


def draw_ranges(table: pd.DataFrame, limits: Sequence[float], label: str, ax: Axes) -> None:
    """A row for each site, with its `prediction` and any interval, and a line at each limit."""
    rows = np.arange(len(table))
    if "lower" in table:
        ax.hlines(rows, table["lower"], table["upper"], style.PREDICTED, linewidth=5, alpha=0.3)
    for inside, face in (True, style.PREDICTED), (False, "white"):
        own = table["applicable"].to_numpy() == inside
        ax.plot(table["prediction"][own], rows[own], "o", color=style.PREDICTED, mfc=face, ms=5)
    for limit in limits:
        ax.axvline(limit, color=style.ALERT, linewidth=1)
        place = ax.get_xaxis_transform()
        ax.text(limit, 1.01, f"{limit:.3g}", color=style.ALERT, ha="center", transform=place)
    style.name_rows(ax, rows, table.index)
    ax.tick_params(axis="y", length=0)
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel=label)


def plot_diagnosis(diagnosis: Diagnosis, site: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draw how far a new site is from its twelve nearest stations. An arrowhead is beyond the axis.

    Parameters
    ----------
    diagnosis : what `diagnose` returned
    site : a new site's label. Without one, several sites show as the twelve that are furthest out.
    ax : the matplotlib axes to draw on; by default those of a new figure

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> data = zsr.synthetic_network(5, days=2)
    >>> found = zsr.diagnose(zsr.Problem(data, "NO2", side=["traffic"]), data.isel(target=[0]))
    >>> plot_diagnosis(found).get_xlabel()
    'Distance from synthetic-000 (the limit is 1)'
    """
    if not isinstance(diagnosis, Diagnosis):
        raise TypeError(f"Expected the result of diagnose, not a {type(diagnosis).__name__}.")
    sites, aspects = diagnosis._sites, list(diagnosis.limits)
    if site is not None and site not in sites:
        raise unknown_name("site", site, sites)
    if site is None and len(sites) > 1:
        table, whence = diagnosis.table[aspects].iloc[diagnosis._furthest_first], "any station"
    else:
        position = 0 if site is None else sites.get_loc(site)
        table, whence = diagnosis._from(position), style.text(sites[position])
    table, ax = table.iloc[:MOST_ROWS], style.axes(ax)
    values, rows = table.to_numpy(), np.arange(len(table))
    edge = 1.08 * min(values[np.isfinite(values)].max(initial=1.4), _FURTHEST)
    for aspect in aspects:
        (marker, colour, shift), own = _MARKS[aspect], table[aspect].to_numpy()
        shown, at = own <= edge, rows + shift * (len(aspects) - 1)
        marks: dict[str, Any] = {"color": colour, "ms": 5, "clip_on": False}
        ax.plot(own[shown], at[shown], marker, label=aspect.capitalize(), **marks)
        ax.plot(np.full((~shown).sum(), edge), at[~shown], ">", **marks)
    ax.axvspan(0, 1, color=style.PREDICTED, alpha=0.12, linewidth=0, label="Alike")
    style.name_rows(ax, rows, table.index)
    ax.tick_params(axis="y", length=0)
    ax.set(xlim=(0, edge), ylim=(len(rows) - 0.5, -0.5))
    ax.set_xlabel(f"Distance from {whence} (the limit is 1)")
    style.legend(ax, columnspacing=0.8, handletextpad=0.3)
    return ax

"""A diagnosis of new sites, as a plot and as a section of the report."""

from functools import partial
from typing import Any

import numpy as np

from zsr_dask._checks import unknown_name
from zsr_dask.report import style
from zsr_dask.report.parts import Options, Plot, Section, Table
from zsr_dask.report.style import Axes
from zsr_dask.selection.diagnosis import Diagnosis, diagnose
from zsr_dask.selection.result import CrossValidationResult
from zsr_dask.selection.search_result import SearchResult

_MOST_ROWS, _MOST_PLOTS = 12, 3
# Past this many times the limit, the limit itself would be squeezed against the axis.
_FURTHEST = 8
# Each aspect's marker, colour and shift from the middle of its row.
_MARKS = {"description": ("s", style.OBSERVED, -0.13), "weather": ("o", style.PREDICTED, 0.13)}


def plot_diagnosis(diagnosis: Diagnosis, site: Any = None, *, ax: Axes | None = None) -> Axes:
    """How far a site is from its twelve nearest stations. An arrowhead is beyond the axis.

    Of several sites, unless one is named, it shows the twelve furthest from their nearest station.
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
        table, whence = diagnosis._from(position), style.text(sites[position], 18)
    table, ax = table.iloc[:_MOST_ROWS], style.axes(ax)
    values, rows = table.to_numpy(), np.arange(len(table))
    edge = 1.08 * min(values[np.isfinite(values)].max(initial=1.4), _FURTHEST)
    for aspect in aspects:
        (marker, colour, shift), own = _MARKS[aspect], table[aspect].to_numpy()
        shown, at = own <= edge, rows + shift * (len(aspects) - 1)
        marks: dict[str, Any] = {"color": colour, "ms": 5, "clip_on": False}
        ax.plot(own[shown], at[shown], marker, label=aspect.capitalize(), **marks)
        ax.plot(np.full((~shown).sum(), edge), at[~shown], ">", **marks)
    ax.axvspan(0, 1, color=style.PREDICTED, alpha=0.12, linewidth=0, label="Alike")
    ax.set_yticks(rows, [style.text(name, 20) for name in table.index])
    ax.tick_params(axis="y", length=0)
    ax.set(xlim=(0, edge), ylim=(len(rows) - 0.5, -0.5))
    ax.set_xlabel(f"Distance from {whence} (the limit is 1)")
    style.legend(ax, columnspacing=0.8, handletextpad=0.3)
    return ax


def new_sites(result: CrossValidationResult | SearchResult, options: Options) -> Section | None:
    if options.new_sites is None:
        return None
    problem = result._setup.problem(options.client)
    found = diagnose(problem, options.new_sites, client=options.client)
    order, draw = found._furthest_first, partial(plot_diagnosis, found)

    def height(rows: int) -> float:
        return 1.1 + 0.22 * min(rows, _MOST_ROWS)

    caption = "It resembles a station whose marks are all in the shaded band."
    plots = [
        Plot(str(site), caption, partial(draw, site), height(len(found._stations)))
        for site in found._sites[order[:_MOST_PLOTS]]
    ]
    if len(order) > 1:
        caption = "A site with a mark beyond the shaded band is outside."
        plots.insert(0, Plot("The furthest sites", caption, draw, height(len(order))))
    table = found.table.iloc[order].fillna({f"nearest in {name}": "–" for name in found.limits})
    table["outside"] = np.where(table["outside"], "yes", "no")
    tables = [Table("Every new site", table, len(order) > _MOST_ROWS)] * (len(order) > 1)
    return Section("New sites", found._headline(), found._paragraphs(), plots=plots, tables=tables)

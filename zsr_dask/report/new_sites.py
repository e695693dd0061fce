"""The report's sections on new sites: their means against limits, and how like the stations."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from zsr_dask._checks import attempt
from zsr_dask.analysis.assessment import (
    is_annual,
    site_counts,
    site_means,
)
from zsr_dask.analysis.diagnosis import Diagnosis, diagnose
from zsr_dask.analysis.run import Run
from zsr_dask.analysis.summaries import names_in
from zsr_dask.data.law import find_pollutant
from zsr_dask.data.periods import PERIODS, Limit, counted_in
from zsr_dask.report import style
from zsr_dask.report.page import Options, Plot, Section, Table, number
from zsr_dask.report.station_plots import (
    MOST_ROWS,
    draw_ranges,
    plot_diagnosis,
)
from zsr_dask.report.wording import AnnualLimit, amount, annual_limits, counted, figure_name

# A site is called above or below a limit only with this much confidence.
_SURE = 0.9
_MOST_SITE_ROWS, _MOST_PLOTS = 20, 3
_NEW, _LIKENESS = "New sites", "New sites and the stations"


def new_sites(result: Run, options: Options) -> list[Section]:
    """The new sites' means against their limits, and then how like the stations they are."""
    if (sites := options.new_sites) is None:
        return []
    problem, limits = result._setup.problem(options.client), annual_limits(result, options)
    tubes, values = options.tubes.get(result._record.output), [limit.value for limit in limits]
    model, names = tubes.model if tubes else None, names_in(sites)
    estimate = partial(site_means, result, sites, options.level, values, options.client, model)
    if result._timeless:
        # With no weather to compare, the model's area of applicability says all that there is.
        return [_site_means(result, options, estimate().rename(names, level=0), limits)]
    found = attempt(partial(diagnose, problem, sites, client=options.client))
    means = attempt(estimate)
    # Either half is worth having without the other, but bad input fails both.
    for error in found, means:
        both = isinstance(found, Exception) and isinstance(means, Exception)
        if isinstance(error, Exception) and (both or not isinstance(error, ValueError)):
            raise error
    if isinstance(found, ValueError):
        second = Section(_LIKENESS, paragraphs=[f"They could not be compared. {found}"])
    else:
        second = _resemblance(_named(found, names, names_in(problem.data)))
    if isinstance(means, ValueError):
        return [Section(_NEW, f"The new sites' values could not be estimated. {means}"), second]
    first = _site_means(result, options, means.rename(names, level=0), limits)
    if isinstance(found, Diagnosis) and "weather" in found.limits:
        weather = found.table["weather"].rename(names)
        if len(unlike := weather.index[weather > 1]):
            words = (
                f"No station has weather like {_some(unlike)}, so the error there may be larger."
            )
            first = replace(first, points=[*first.points, words])
    for limit in options.limits.get(result._record.output, ()):
        if limit.period != "year":
            counts = site_counts(result, sites, options.level, limit, options.client, model)
            words, table = _site_counts(result, options, counts.rename(names), limit)
            first = replace(first, points=[*first.points, words], tables=[*first.tables, table])
    return [first, second]


def _named(found: Diagnosis, sites: dict[Any, str], stations: dict[Any, str]) -> Diagnosis:
    return replace(
        found,
        _sites=found._sites.map(sites) if sites else found._sites,
        _stations=found._stations.map(stations) if stations else found._stations,
    )


def _some(names: Sequence[Any]) -> str:
    """The first few names, as a sentence would list them.

    >>> _some(["A"]), _some(["A", "B"]), _some(list("ABCDEFG"))
    ('A', 'A and B', 'A, B, C, D and 3 more')
    """
    told = [str(name) for name in names]
    told = told if len(told) <= 5 else [*told[:4], f"{len(told) - 4:,} more"]
    return " and ".join(filter(None, [", ".join(told[:-1]), told[-1]]))


def _against_limit(sites: pd.DataFrame, limit: AnnualLimit) -> str:
    """Which sites are above a limit and which may be, from their chances of that."""
    chance, unlike = sites[limit.value][sites["applicable"]], sites.index[~sites["applicable"]]
    above, below = chance >= _SURE, chance <= 1 - _SURE
    told = [
        f"{_some(own.index)} {'is' if len(own) == 1 else 'are'} {how}"
        for how, own in [
            ("above it", chance[above]),
            ("too close to call", chance[~above & ~below]),
        ]
        if len(own)
    ]
    if count := int(below.sum()):
        told.append(f"{counted(count, 'new site')} {'is' if count == 1 else 'are'} below it")
    if len(unlike):
        told.append(f"{_some(unlike)} cannot be judged")
    return f"Against {limit.name}: {'; '.join(told)}."


def _site_means(
    result: Run, options: Options, means: pd.DataFrame, limits: list[AnnualLimit]
) -> Section:
    annual, year = is_annual(means), means.index.get_level_values("year").max()
    what = figure_name(result, annual, "mean over the times given")
    # A site that lacks the last year is still judged, by its own last one.
    latest = means.sort_index(level="year").groupby(level=0).tail(1)
    one_year = annual and latest.index.unique("year").size == 1
    when = f" in {year}" if one_year else ", in each one's last year" * annual
    when *= not result._timeless
    latest = latest.droplevel("year").sort_values("prediction", ascending=False)
    top = f"{amount(latest['prediction'].iloc[0], result, options)}"
    lead = f"At the new site {latest.index[0]}, the {what}{when * one_year} is {top}."
    if len(latest) > 1:
        size = counted(len(latest), "new site")
        lead = f"Of {size}{when}, {latest.index[0]} has the highest {what}: {top}."

    judged = [limit for limit in limits if limit.value in means]
    points = [_against_limit(latest, limit) for limit in judged]
    if len(unlike := latest.index[~latest["applicable"]]):
        points.append(
            f"No station is like {_some(unlike)}, so the estimate there cannot be judged: its "
            "error may be much larger."
        )
    alike = latest[latest["applicable"]]
    figures = [
        (
            f"{(alike[limit.value] > 0.5).sum():,} of {len(alike):,}",
            f"new sites{' that can be judged' * bool(len(unlike))} are more likely above than "
            f"below {limit.name}",
        )
        for limit in judged
        if len(alike)
    ]
    if judged:
        words = [f"Above or below a limit means a chance of at least {_SURE:.0%}."]
    elif not annual:
        words = ["The new sites have no whole calendar year, so no annual limit is applied."]
    elif limits:
        words = ["This model has no chances for a year. Report the result of cross_validate."]
    else:
        words = ["To hold them to a limit, write the report with threshold= and period='year'."]
        if (
            pollutant := find_pollutant(result._record.output)
        ) and "year" in pollutant.uncertainties:
            words[0] += " The EU's limits need only the data's units, given as units=."

    table = means.sort_values("prediction", ascending=False, kind="stable")
    shown = table[[name for name in ("prediction", "lower", "upper") if name in table]]
    shown = shown.rename(columns={"prediction": "mean"})
    for limit in judged:
        shown[f"chance above {number(limit.value)}"] = (
            table[limit.value].map(_chance).where(table["applicable"], "cannot be judged")
        )
    shown["like the stations"] = np.where(table["applicable"], "yes", "no")
    shown = shown.reset_index("year").rename_axis("site")
    shown = shown if annual and not result._timeless else shown.drop(columns="year")
    caption = f"Bars are {100 * options.level:g}% intervals. " * ("lower" in table)
    caption += "A hollow point is a site unlike any station. " * bool(len(unlike))
    caption += f"These are the highest of {len(latest):,}." * (len(latest) > _MOST_SITE_ROWS)
    rows, title = latest.iloc[:_MOST_SITE_ROWS], figure_name(result, annual, "mean").capitalize()
    draw = partial(draw_ranges, rows, [one.value for one in judged], style.quantity(result, title))
    plot = Plot(f"{title}s{when}", caption, draw, _height(len(rows)))
    tables = [Table(f"Each new site's {what}", shown, len(shown) > _MOST_SITE_ROWS)]
    return Section(_NEW, lead, words, figures, [plot], tables, points=points)


def _chance(value: float) -> str:
    """A chance in per cent, which is never called certain.

    >>> _chance(0.999), _chance(0.25)
    ('>99%', '25%')
    """
    return "<1%" if value < 0.01 else ">99%" if value > 0.99 else f"{value:.0%}"


def _height(rows: int) -> float:
    return 1.1 + 0.22 * rows


def _site_counts(
    result: Run, options: Options, counts: pd.DataFrame, limit: Limit
) -> tuple[str, Table]:
    """A sentence on the site with the most exceedances, and the table of all."""
    source = " This model has no such chances, so a ConditionalDSIL counted them."
    source *= counts.attrs["stand_in"]
    counts = counts.dropna(subset="prediction").sort_values("prediction", ascending=False)
    counts = counts.astype({name: int for name in ("n", "lower", "upper") if name in counts})
    event = f"{PERIODS[limit.period]} above {amount(limit.threshold, result, options)}"
    periods = counted_in(limit.period)
    shown = counts.rename(columns={"n": periods, "prediction": "expected above"})
    table = Table(
        f"Expected count: {event}", shown.rename_axis("site"), len(shown) > _MOST_SITE_ROWS
    )
    if counts.empty:
        return f"No new site has the data for a {event}.", table
    top = counts.iloc[0]
    span = f" ({top['lower']:,.0f} to {top['upper']:,.0f})" if "lower" in counts else ""
    yearly = f", or {top['in a year']:,.1f} a year" if "in a year" in counts else ""
    return (
        f"A {event} is expected most often at {counts.index[0]}: in {top['prediction']:,.1f}{span} "
        f"of {top['n']:,.0f} {periods}{yearly}.{source}"
    ), table


def _resemblance(found: Diagnosis) -> Section:
    order, draw = found._furthest_first, partial(plot_diagnosis, found)
    caption = "It resembles a station whose marks are all in the shaded band."
    plots = [
        Plot(str(site), caption, partial(draw, site), _height(min(len(found._stations), MOST_ROWS)))
        for site in found._sites[order[:_MOST_PLOTS]]
    ]
    if len(order) > 1:
        caption = "A site with a mark beyond the shaded band is outside."
        plots.insert(
            0, Plot("The furthest sites", caption, draw, _height(min(len(order), MOST_ROWS)))
        )
    table = found.table.iloc[order].fillna({f"nearest in {name}": "–" for name in found.limits})
    table["outside"] = np.where(table["outside"], "yes", "no")
    tables = [Table("Every new site", table, True)] * (len(order) > 1)
    note = (
        "This comparison counts every descriptor alike. Whether a site can be judged goes by the "
        "descriptors that the model has found to matter."
    )
    return Section(
        _LIKENESS, found._headline(), [*found._paragraphs(), note], plots=plots, tables=tables
    )

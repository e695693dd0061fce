"""The report's opening, for the person who decides: annual means, the objective, and new sites."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from zsr_dask._checks import attempt
from zsr_dask.analysis.assessment import (
    ALL_STATIONS,
    annual_intervals,
    is_annual,
    site_counts,
    site_means,
)
from zsr_dask.analysis.diagnosis import Diagnosis, diagnose
from zsr_dask.analysis.quality import WHOLE_RECORD, QualityIndicator, run_quality
from zsr_dask.analysis.record import NotSavedError
from zsr_dask.analysis.run import CrossValidationRun, Run, tested_times
from zsr_dask.analysis.summaries import names_in
from zsr_dask.analysis.summaries import stations as tested_stations
from zsr_dask.data.law import EU_2030, EU_NOW, choose_limits, find_pollutant, stated_units
from zsr_dask.data.periods import PERIODS, YEAR_COVERAGE, Limit, counted_in
from zsr_dask.data.problem import Problem, with_targets
from zsr_dask.report import style
from zsr_dask.report.page import Options, Plot, Section, Table, number
from zsr_dask.report.station_plots import (
    MOST_ROWS,
    against_observed,
    draw_ranges,
    plot_diagnosis,
    plot_target,
)
from zsr_dask.report.style import Axes

# Errors within this share of each other are called the same.
_TIE = 0.03
# A site is called above or below a limit only with this much confidence.
_SURE = 0.9
_MOST_SITE_ROWS, _MOST_PLOTS = 20, 3
_NEW, _LIKENESS = "New sites", "New sites and the stations"
# What a gas may be in, by the units that the law has it in.
_GUESSES = {"µg/m³": ["µg/m³", "ppb"], "mg/m³": ["mg/m³", "ppm", "µg/m³"]}
_SHORT_TERM = {"hour": "hourly", "day": "daily", "max8h": "8-hour", None: "short-term"}


def opening_sections(result: CrossValidationRun, options: Options) -> list[Section]:
    """The verdict on annual means, which also sums up the sections that follow it, and those."""
    quality, sites = objective(result, options), new_sites(result, options)
    others = [quality, *sites] if quality else sites
    try:
        first = annual_error(result, options)
    except NotSavedError:
        # A format 1 result whose models could not be saved has only its other sections.
        return others
    told = others[: bool(quality) + 1]
    points = [point for section in told for point in (section.lead, *section.points) if point]
    figures = [*first.figures[:2], *(one for section in told for one in section.figures[:1])]
    figures += first.figures[2:]
    return [replace(first, points=points, figures=figures[:4]), *others]


def _amount(value: float, result: Run, options: Options) -> str:
    return f"{number(value)} {options.units_of(result._record)}".strip()


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _rms(errors: pd.Series) -> float:
    return float(np.sqrt((errors**2).mean()))


def annual_error(result: CrossValidationRun, options: Options) -> Section:
    table = style.by_name(result, annual_intervals(result, options.level, options.client))
    observed, kind, units = (
        table["observed"],
        table["kind"].iloc[0],
        options.units_of(result._record),
    )
    errors = table[["predicted", "rival"]].sub(observed, axis=0)
    rmse, both = _rms(errors["predicted"]), errors.dropna()
    what = "annual mean" if is_annual(table) else "mean over the record"
    alike = "all other stations" if kind == ALL_STATIONS else f"other stations of the same {kind}"
    lead = (
        f"Where there is no monitor, the {what} is off by about {_amount(rmse, result, options)}."
    )
    figures = [(number(rmse), f"error of the {what} (RMSE{units and ', '}{units})")]
    stations = table.index.unique("station")
    size = _count(len(stations), "station")
    size = f"{len(table):,} annual means at {size}" if len(table) > len(stations) else size
    words = [f"That is the RMSE over {size}, each predicted by a model that never saw it."]
    if len(both):
        rival = _rms(both["rival"])
        lead += f" {_against(_rms(both['predicted']), rival)} taking the mean of {alike}."
        figures.append((number(rival), f"error of the obvious rival: the mean of {alike}"))
        closer = (both["predicted"].abs() < both["rival"].abs()).sum()
        words.append(f"The model is closer than that rival for {closer:,} of {len(both):,}.")
    words.append(
        f"The measured means run from {number(observed.min())} to "
        f"{_amount(observed.max(), result, options)}."
    )
    if "lower" in table and len(bounded := table.dropna(subset="lower")):
        inside = bounded["observed"].between(bounded["lower"], bounded["upper"])
        width = (bounded["upper"] - bounded["lower"]).mean()
        nominal = f"{100 * options.level:g}% intervals"
        figures.append((f"{inside.mean():.0%}", f"of the annual means lie in their {nominal}"))
        words.append(
            f"The {nominal} hold {inside.mean():.0%} of them, and are "
            f"{_amount(width, result, options)} wide."
        )
    if len(stations) >= 3 and observed.var() > 0:
        r2 = f"{1 - rmse**2 / observed.var(ddof=0):z.2f}".replace("-", "−")
        figures.append((r2, f"R² of the {what}; 1 is perfect"))
        words.append(f"R² is {r2}, where 1 is perfect and 0 is no better than one value for all.")
    masks, pattern = tested_times(result)
    share = masks.mean(axis=1)[pattern]
    notes = [] if is_annual(table) else ["No station has the data capture of a whole year."]
    if left_out := len(tested_stations(result, options.client)) - len(stations):
        notes.append(
            f"{_count(left_out, 'station')} had no year with {YEAR_COVERAGE:.0%} of the readings, "
            f"which the law asks for, and {'is' if left_out == 1 else 'are'} left out."
        )
    if (tested := share[share > 0].mean()) < 0.95:
        notes.append(
            f"Means are over the {tested:.0%} of the times at which a station was tested; folds "
            "with all_pairs=True test every time."
        )
    shown = table.drop(columns="kind").rename(columns={"observed": "measured"})
    shown.insert(2, "error", errors["predicted"])
    shown = shown.reset_index("year").drop(columns=[] if is_annual(table) else "year")
    draw, meaning = partial(_draw_means, result, table), "A point on the line is exactly right."
    plots = [Plot("This model", meaning, partial(draw, "predicted"))]
    if len(both):
        caption = f"The mean that {alike} measured at the same times."
        plots.append(Plot("The obvious rival", caption, partial(draw, "rival")))
    return Section(
        "Verdict",
        lead,
        [" ".join(words), *filter(None, [" ".join(notes)])],
        figures,
        plots,
        [Table(f"Each station's {what}", shown, True)],
    )


def _against(error: float, rival: float) -> str:
    """The start of a sentence that compares two errors.

    >>> _against(6, 8)
    'That is 25% less than the 8 of'
    """
    if abs(error - rival) <= _TIE * rival:
        return f"That is no different from the {number(rival)} of"
    if error > 2 * rival:
        return f"That is far more than the {number(rival)} of"
    word = "less" if error < rival else "more"
    return f"That is {abs(error / rival - 1):.0%} {word} than the {number(rival)} of"


def _draw_means(result: CrossValidationRun, table: pd.DataFrame, column: str, ax: Axes) -> None:
    own, what = table.dropna(subset=column).droplevel("year"), "annual" * is_annual(table)
    ax.set_xlabel(style.quantity(result, f"Measured {what}".strip() + " mean"))
    ax.set_ylabel("Estimated")
    # One scale for the model and its rival, so that the eye can compare them.
    values = table[["observed", "predicted", "rival"]]
    against_observed(
        ax, own["observed"], own[column], (values.min(axis=None), values.max(axis=None))
    )


def objective(result: CrossValidationRun, options: Options) -> Section | None:
    """FAIRMODE's objective. A gas that has no stated units is judged in both that it may have."""
    record, title = result._record, "Quality objective"
    if (pollutant := find_pollutant(record.output)) is None:
        return None
    units = stated_units(record.output, options.units_of(record))
    guesses = [units] if units or not pollutant.molar_mass else _GUESSES[pollutant.units]
    try:
        found = {own: run_quality(result, None, own, options.client) for own in guesses}
    except NotSavedError:
        return None
    except ValueError as error:
        return Section(title, paragraphs=[f"It could not be judged. {error}"])
    found = {
        unit: replace(
            quality,
            stations=style.by_name(result, quality.stations),
            left_out=style.by_name(result, quality.left_out),
        )
        for unit, quality in found.items()
    }
    each, first = list(found.values()), found[guesses[0]]
    short, either = _SHORT_TERM[first.period], " or ".join(guesses)
    long = "seasonal" if first.pollutant == "O3" else "annual"
    figures = [
        (
            " or ".join(f"{getattr(own, name):.2f}" for own in each),
            f"{label} MQI{f', in {either}' * (len(each) > 1)}; the objective is at most 1",
        )
        for name, label in [("annual", long), ("short_term", short)]
        if np.isfinite(getattr(first, name))
    ]
    words = [
        "The modelling quality indicator (MQI) is a station's error over the error that Directive "
        "(EU) 2024/2881 allows. The objective is that 90% of the stations are at 1 or below, in "
        "each year (FAIRMODE's guidance, version 4.0).",
        *first._notes(),
    ]
    if len(each) > 1:
        words.append(
            f"The data does not state its units, so each figure is given for {either}, in that "
            "order. To settle it, write the report with units=."
        )
    if WHOLE_RECORD in first.years.index:
        words.append("The guidance asks for a whole year, so this figure is only a guide.")
    plots, tables = [], []
    for unit, own in found.items():
        supposing = f", if in {unit}" * (len(each) > 1)
        if np.isfinite(own.short_term):
            caption = (
                "A station inside the circle meets the objective. It has a point for each year."
            )
            plots.append(
                Plot(f"Target plot, {short}{supposing}", caption, partial(plot_target, own), 4.2)
            )
        if np.isfinite(own.annual):
            caption = "Each station's worst year. Left of the line, it meets the objective."
            plots.append(
                Plot(
                    f"{long.capitalize()} indicator{supposing}",
                    caption,
                    partial(_draw_annual, own),
                    4.2,
                )
            )
        names = {"short_term": f"{short} MQI", "annual": f"{long} MQI"}
        years, stations = (
            table.rename(columns=names).dropna(axis=1, how="all")
            for table in (own.years, own.stations[list(names)].reset_index("year"))
        )
        tables += [
            Table(f"By year{supposing}", years, True),
            Table(f"By station{supposing}", stations, True),
        ]
    if len(first.left_out):
        shares = first.left_out["capture"].map("{:.0%}".format).to_frame("data capture")
        tables.append(Table("Stations left out", shares.reset_index("year"), True))
    return Section(title, _objective_lead(found, long), words, figures, plots, tables)


def _objective_lead(found: dict[str, QualityIndicator], long: str) -> str:
    def verdict(own: QualityIndicator) -> str:
        names = {"annual": f"{long} means", "short_term": f"{_SHORT_TERM[own.period]} values"}
        judged = [indicator for indicator in names if np.isfinite(getattr(own, indicator))]
        met = " and ".join(names[each] for each in judged if own._meets(each))
        missed = " and ".join(names[each] for each in judged if not own._meets(each))
        if met and missed:
            return f"met for {met}, but not for {missed}"
        return f"met for {met}" if met else f"not met for {missed}"

    verdicts = {units: verdict(own) for units, own in found.items()}
    if len(distinct := set(verdicts.values())) == 1:
        return f"FAIRMODE's quality objective is {distinct.pop()}."
    cases = [f"In {units} it is {own}." for units, own in verdicts.items()]
    return " ".join(["FAIRMODE's quality objective depends on the units.", *cases])


def _draw_annual(found: QualityIndicator, ax: Axes) -> None:
    style.ranked(ax, found.stations["annual"].dropna().groupby(level=0).max(), "MQI")
    ax.axvline(1, color=style.ALERT, linewidth=1)


@dataclass(frozen=True)
class _AnnualLimit:
    """A limit in the output's units, and what the report calls it."""

    value: float
    name: str


def _annual_limits(result: Run, options: Options) -> list[_AnnualLimit]:
    """The user's limits for the year, or else the EU's if the pollutant and its units are known."""
    record = result._record
    given = [own.threshold for own in options.limits.get(record.output, ()) if own.period == "year"]
    chosen = attempt(choose_limits, record.output, options.units_of(record))
    if given or isinstance(chosen, ValueError):
        return [_AnnualLimit(own, f"the limit of {_amount(own, result, options)}") for own in given]
    names = {EU_NOW: "the EU's limit", EU_2030: "the EU's limit from 2030"}
    limits: dict[float, _AnnualLimit] = {}
    for limit in (limit for limit in chosen.limits if limit.period == "year"):
        value = limit.threshold / chosen.factor
        converted = f" ({_amount(value, result, options)})" * (chosen.factor != 1)
        name = f"{names[limit.standard]} of {limit.threshold:g} {chosen.units}{converted}"
        # A value that does not change in 2030 is named once.
        limits.setdefault(value, _AnnualLimit(value, name))
    return list(limits.values())


def new_sites(result: Run, options: Options) -> list[Section]:
    """The new sites' means against their limits, and then how like the stations they are."""
    if (given := options.new_sites) is None:
        return []
    sites = with_targets(given.data if isinstance(given, Problem) else given)
    problem, limits = result._setup.problem(options.client), _annual_limits(result, options)
    found = attempt(partial(diagnose, problem, sites, client=options.client))
    values = [limit.value for limit in limits]
    means = attempt(site_means, result, sites, options.level, values, options.client)
    # Either half is worth having without the other, but bad input fails both.
    for error in found, means:
        both = isinstance(found, Exception) and isinstance(means, Exception)
        if isinstance(error, Exception) and (both or not isinstance(error, ValueError)):
            raise error
    names = names_in(sites)
    if isinstance(found, ValueError):
        second = Section(_LIKENESS, paragraphs=[f"They could not be compared. {found}"])
    else:
        second = _resemblance(_named(found, names, names_in(problem.data)))
    if isinstance(means, ValueError):
        return [Section(_NEW, f"The new sites' values could not be estimated. {means}"), second]
    if isinstance(found, Diagnosis):
        means["applicable"] &= ~found.table["outside"][means.index.droplevel("year")].to_numpy()
    first = _site_means(result, options, means.rename(names, level=0), limits)
    for limit in options.limits.get(result._record.output, ()):
        if limit.period != "year":
            counts = site_counts(result, sites, options.level, limit, options.client)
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


def _against_limit(chance: pd.Series, limit: _AnnualLimit) -> str:
    """Which sites are above a limit and which may be, from their chances of that."""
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
        told.append(f"{_count(count, 'new site')} {'is' if count == 1 else 'are'} below it")
    return f"Against {limit.name}: {'; '.join(told)}."


def _site_means(
    result: Run, options: Options, means: pd.DataFrame, limits: list[_AnnualLimit]
) -> Section:
    annual, year = is_annual(means), means.index.get_level_values("year").max()
    what = "annual mean" if annual else "mean over the times given"
    # A site that lacks the last year is still judged, by its own last one.
    latest = means.sort_index(level="year").groupby(level=0).tail(1)
    one_year = annual and latest.index.unique("year").size == 1
    when = f" in {year}" if one_year else ", in each one's last year" * annual
    latest = latest.droplevel("year").sort_values("prediction", ascending=False)
    top = f"{_amount(latest['prediction'].iloc[0], result, options)}"
    lead = f"At the new site {latest.index[0]}, the {what}{when * one_year} is {top}."
    if len(latest) > 1:
        size = _count(len(latest), "new site")
        lead = f"Of {size}{when}, {latest.index[0]} has the highest {what}: {top}."

    judged = [limit for limit in limits if limit.value in means]
    points = [_against_limit(latest[limit.value], limit) for limit in judged]
    if len(unlike := latest.index[~latest["applicable"]]):
        points.append(f"No station is like {_some(unlike)}, so the error there may be larger.")
    figures = [
        (
            f"{(latest[limit.value] > 0.5).sum():,} of {len(latest):,}",
            f"new sites are more likely above than below {limit.name}",
        )
        for limit in judged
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
        shown[f"chance above {number(limit.value)}"] = table[limit.value].map(_chance)
    shown["like the stations"] = np.where(table["applicable"], "yes", "no")
    shown = shown.reset_index("year").rename_axis("site").drop(columns=[] if annual else "year")
    caption = f"Bars are {100 * options.level:g}% intervals. " * ("lower" in table)
    caption += "A hollow point is a site unlike any station. " * bool(len(unlike))
    caption += f"These are the highest of {len(latest):,}." * (len(latest) > _MOST_SITE_ROWS)
    rows, title = latest.iloc[:_MOST_SITE_ROWS], "Annual mean" if annual else "Mean"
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
    event = f"{PERIODS[limit.period]} above {_amount(limit.threshold, result, options)}"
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
    return Section(_LIKENESS, found._headline(), found._paragraphs(), plots=plots, tables=tables)

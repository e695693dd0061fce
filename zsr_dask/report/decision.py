"""The report's opening, for the person who decides: annual means, and the quality objective."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from zsr_dask.analysis.assessment import (
    ALL_STATIONS,
    annual_intervals,
    is_annual,
)
from zsr_dask.analysis.quality import WHOLE_RECORD, QualityIndicator, run_quality
from zsr_dask.analysis.record import NotSavedError
from zsr_dask.analysis.remoteness import error_far_away
from zsr_dask.analysis.run import CrossValidationRun, tested_times
from zsr_dask.analysis.summaries import stations as tested_stations
from zsr_dask.data.law import find_pollutant, stated_units
from zsr_dask.data.periods import YEAR_COVERAGE
from zsr_dask.report import style
from zsr_dask.report.new_sites import new_sites
from zsr_dask.report.page import Options, Plot, Section, Table, number
from zsr_dask.report.places import tubes_worth
from zsr_dask.report.station_plots import (
    against_observed,
    plot_target,
)
from zsr_dask.report.style import Axes
from zsr_dask.report.wording import AnnualLimit, amount, annual_limits, counted, figure_name

# Errors within this share of each other are called the same.
_TIE = 0.03
# What a gas may be in, by the units that the law has it in.
_GUESSES = {"µg/m³": ["µg/m³", "ppb"], "mg/m³": ["mg/m³", "ppm", "µg/m³"]}
_SHORT_TERM = {"hour": "hourly", "day": "daily", "max8h": "8-hour", None: "short-term"}


def opening_sections(result: CrossValidationRun, options: Options) -> list[Section]:
    """The verdict on annual means, which also sums up the sections that follow it, and those."""
    findings = [*filter(None, [objective(result, options), tubes_worth(result, options)])]
    others = [*findings, *new_sites(result, options)]
    try:
        first = annual_error(result, options)
    except NotSavedError:
        # A format 1 result whose models could not be saved has only its other sections.
        return others
    told = others[: len(findings) + 1]
    points = [point for section in told for point in (section.lead, *section.points) if point]
    figures = [*first.figures[:2], *(one for section in told for one in section.figures[:1])]
    figures += first.figures[2:]
    return [replace(first, points=[*first.points, *points], figures=figures[:4]), *others]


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
    what = figure_name(result, is_annual(table), "mean over the record")
    alike = "all other stations" if kind == ALL_STATIONS else f"other stations of the same {kind}"
    lead = f"Where there is no monitor, the {what} is off by about {amount(rmse, result, options)}."
    figures = [(number(rmse), f"error of the {what} (RMSE{units and ', '}{units})")]
    stations = table.index.unique("station")
    size = counted(len(stations), "station")
    size = f"{len(table):,} annual means at {size}" if len(table) > len(stations) else size
    words = [f"That is the RMSE over {size}, each predicted by a model that never saw it."]
    if len(both):
        rival = _rms(both["rival"])
        lead += f" {_against(_rms(both['predicted']), rival)} taking the mean of {alike}."
        figures.append((number(rival), f"error of the obvious rival: the mean of {alike}"))
        closer = (both["predicted"].abs() < both["rival"].abs()).sum()
        words.append(f"The model is closer than that rival for {closer:,} of {len(both):,}.")
    words.append(
        f"The measured {'values' if what == 'value' else 'means'} run from "
        f"{number(observed.min())} to {amount(observed.max(), result, options)}."
    )
    if "lower" in table and len(bounded := table.dropna(subset="lower")):
        inside = bounded["observed"].between(bounded["lower"], bounded["upper"])
        width = (bounded["upper"] - bounded["lower"]).mean()
        nominal = f"{100 * options.level:g}% intervals"
        figures.append((f"{inside.mean():.0%}", f"of the {what}s lie in their {nominal}"))
        words.append(
            f"The {nominal} hold {inside.mean():.0%} of them, and are "
            f"{amount(width, result, options)} wide."
        )
    if len(stations) >= 3 and observed.var() > 0:
        r2 = f"{1 - rmse**2 / observed.var(ddof=0):z.2f}".replace("-", "−")
        figures.append((r2, f"R² of the {what}; 1 is perfect"))
        words.append(f"R² is {r2}, where 1 is perfect and 0 is no better than one value for all.")
    masks, pattern = tested_times(result)
    share = masks.mean(axis=1)[pattern]
    notes = [] if is_annual(table) else ["No station has the data capture of a whole year."]
    if result._timeless and what != "value":
        notes.append("The table has one value for each site, which is taken for its annual mean.")
    if left_out := len(tested_stations(result, options.client)) - len(stations):
        notes.append(
            f"{counted(left_out, 'station')} had no year with {YEAR_COVERAGE:.0%} of the readings, "
            f"which the law asks for, and {'is' if left_out == 1 else 'are'} left out."
        )
    if (tested := share[share > 0].mean()) < 0.95:
        notes.append(
            f"Means are over the {tested:.0%} of the times at which a station was tested; folds "
            "with time_block='all' or all_pairs=True test every time."
        )
    shown = table.drop(columns="kind").rename(columns={"observed": "measured"})
    shown.insert(2, "error", errors["predicted"])
    dated = is_annual(table) and not result._timeless
    shown = shown.reset_index("year").drop(columns=[] if dated else "year")
    limits = annual_limits(result, options) if is_annual(table) else []
    points = [_far_away(result, options, what), *(_missed(table, what, one) for one in limits)]
    draw, meaning = partial(_draw_means, result, table), "A point on the line is exactly right."
    plots = [Plot("This model", meaning, partial(draw, "predicted"))]
    if len(both):
        caption = f"The mean that {alike} measured{' at the same times' * (not result._timeless)}."
        plots.append(Plot("The obvious rival", caption, partial(draw, "rival")))
    return Section(
        "Verdict",
        lead,
        [" ".join(words), *filter(None, [" ".join(notes)])],
        figures,
        plots,
        [Table(f"Each station's {what}", shown, True)],
        points=[*filter(None, points)],
    )


def _far_away(result: CrossValidationRun, options: Options, what: str) -> str:
    """A finding on the error far from a station, if the stations cluster."""
    try:
        found = error_far_away(result, options.client)
    except NotSavedError:
        return ""
    except ValueError as error:
        return f"The stations cluster, but the error far from them could not be measured. {error}"
    if found is None:
        return ""
    return (
        f"The stations cluster, so that holds about {number(found['near'])} km from one. At "
        f"{number(found['far'])} km from a station, the {what} is off by about "
        f"{amount(found['RMSE'], result, options)}. A typical place in the area that they span "
        f"is {number(found['typical'])} km from one."
    )


def _missed(table: pd.DataFrame, what: str, limit: AnnualLimit) -> str:
    """A finding on the held-out means that were really above a limit."""
    above, called = table["observed"] > limit.value, table["predicted"] > limit.value
    wrongly = f" It put {(called & ~above).sum():,} above that were not." * bool(
        (called & ~above).any()
    )
    if not above.any():
        return f"No measured {what} was above {limit.name}, so none could be missed.{wrongly}"
    return (
        f"Of {counted(int(above.sum()), f'measured {what}')} above {limit.name}, the model missed "
        f"{(above & ~called).sum():,}.{wrongly}"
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
    own, what = (
        table.dropna(subset=column).droplevel("year"),
        figure_name(result, is_annual(table), "mean"),
    )
    ax.set_xlabel(style.quantity(result, f"Measured {what}"))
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
        if result._timeless:
            stations = stations.drop(columns="year")
        else:
            tables.append(Table(f"By year{supposing}", years, True))
        tables.append(Table(f"By station{supposing}", stations, True))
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

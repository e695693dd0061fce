"""The report of an assessment: first what a director needs, and last the validation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from zsr_dask.analysis.assessment import annual_intervals
from zsr_dask.analysis.compliance import EXCEEDED, UNKNOWN
from zsr_dask.data.law import EU_2030, EU_NOW, OWN, SEASON, WHO
from zsr_dask.data.periods import PERIODS
from zsr_dask.report import style
from zsr_dask.report.decision import objective
from zsr_dask.report.findings import Assessment, chance_name
from zsr_dask.report.map_plot import plot_map
from zsr_dask.report.page import Options, Plot, Section, Table, notes_on, number, render
from zsr_dask.report.sections import extent, sections_of
from zsr_dask.report.wording import AnnualLimit, amount, counted, named_limits

_STANDARDS = {EU_NOW: "today's EU limits", EU_2030: "the EU's limits from 2030"}
_STANDARDS |= {WHO: "the WHO's guidelines", OWN: "the given limits"}
_MOST_NAMED = 4


def assessment_page(assessments: Sequence[Assessment]) -> str:
    """The report as HTML, with a chapter for each output."""
    chapters = {}
    for assessment in assessments:
        makers = opening, districts, sites, monitors, trend, next_monitors
        first = filter(None, (make(assessment) for make in makers))
        chapters[assessment.output] = [*first, *validation(assessment)]
    year = assessments[0].year
    title = f"Assessment of {', '.join(chapters)}{f' in {year}' if year else ''}"
    run = assessments[0].validation
    return render(chapters, title, f"From {extent(run)}", [], run._record, style.picture)


def in_brief(assessment: Assessment) -> list[str]:
    """The opening's findings, as lines of text."""
    section = opening(assessment)
    return [section.lead, *section.points]


def _options(assessment: Assessment) -> Options:
    tubes = {assessment.output: assessment._tubes} if assessment._tubes else {}
    return Options(assessment.level, None, None, tubes=tubes, standards=assessment._limits)


def _units(assessment: Assessment) -> str:
    return _options(assessment).units_of(assessment.validation._record)


def _with_units(assessment: Assessment, heading: str) -> str:
    return f"{heading} ({units})" if (units := _units(assessment)) else heading


def _amount(assessment: Assessment, value: float) -> str:
    return amount(value, assessment.validation, _options(assessment))


def _limits(assessment: Assessment) -> list[AnnualLimit]:
    return named_limits(assessment._limits, assessment.validation, _options(assessment))


def _range(assessment: Assessment) -> str:
    return f"{100 * assessment.level:g}% range"


def rounded(count: float, digits: int = 2) -> str:
    """A count of people or an area, with no more digits than an estimate deserves.

    >>> [rounded(count) for count in (0.2, 7.4, 76_412, 1_638_000)]
    ['0', '7', '76,000', '1.6 million']
    """
    value = float(f"{count:.{digits}g}")
    return f"{value / 1e6:g} million" if value >= 1e6 else f"{value:,.0f}"


def _extent(assessment: Assessment, value: float, digits: int = 2) -> str:
    """So many people or, if they were not counted, so much area."""
    if assessment.people is not None:
        return rounded(value, digits)
    return f"{rounded(value, digits) if value >= 10 else f'{value:.1f}'} km²"


def _some(names: Sequence[str]) -> str:
    """The first few names in a sentence."""
    more = len(names) - _MOST_NAMED
    parts = [*names[:_MOST_NAMED], f"{more:,} more"] if more > 1 else list(names)
    return ", ".join(parts[:-1]) + " and " * (len(parts) > 1) + parts[-1]


def _exposure(assessment: Assessment, limit: AnnualLimit | None = None) -> pd.DataFrame:
    """The zones' rows for one limit, or for any. The last row is the whole area's."""
    table = assessment.exposure
    assert table is not None
    if "threshold" not in table:
        return table
    return table[table["threshold"] == (limit.value if limit else table["threshold"].iloc[0])]


def opening(assessment: Assessment) -> Section:
    """The first screen: the map, the people above each limit, the monitors, and the trust."""
    points: list[str] = []
    figures, lead = [], ""
    when = f"In {assessment.year}, the" if assessment.year else "The"
    of_people = assessment.people is not None
    if assessment.exposure is not None:
        overall = _exposure(assessment).iloc[-1]
        where = "where people live" if of_people else "over the area"
        lead = (
            f"{when} annual mean of {assessment.output} {where} was "
            f"{_amount(assessment, overall['prediction'])} ({_range(assessment)}: "
            f"{number(overall['lower'])} to {number(overall['upper'])})."
        )
        for limit in _limits(assessment):
            row = _exposure(assessment, limit).iloc[-1]
            above, low, high = (
                _extent(assessment, row[name]) for name in ("above", "above_lower", "above_upper")
            )
            meaning = f"{'people live' if of_people else 'lie'} above {limit.name}"
            figures.append((above, f"{meaning} ({_range(assessment)}: {low} to {high})"))
    table = assessment.monitors
    for standard, rows in table.groupby("standard", sort=False) if "standard" in table else ():
        breaching, unknown = _by_verdict(rows)
        total, limits = rows["target"].nunique(), _STANDARDS[str(standard)]
        gaps = f"; {len(unknown):,} measured too little to tell" * bool(len(unknown))
        figures.append((f"{len(breaching):,} of {total:,}", f"monitors breach {limits}{gaps}"))
        if len(breaching) and not points:
            names = assessment.stations["name"][breaching].tolist()
            points.append(f"In breach of {limits}: {_some(names)}.")
    if "standard" not in table:
        points.append(f"{assessment.output} is held to no limit here.")
    points += _trust(assessment)
    lead = lead or f"{when} monitors are assessed without a map, since they have no positions."
    plots = []
    if assessment.map is not None:
        assumed = "; ".join(f"{name} is {value}" for name, value in assessment.assumed.items())
        caption = f"Everywhere, the map assumes that {assumed}." * bool(assumed)
        title = f"Annual mean of {assessment.output}"
        plots.append(Plot(title, caption, partial(_draw_map, assessment, "prediction"), 4.4))
    return Section("In brief", lead, figures=figures, plots=plots, points=points, beside=True)


def _by_verdict(rows: pd.DataFrame) -> tuple[pd.Index, pd.Index]:
    """The stations that breach any of these limits, the highest first, and those left open."""
    rows = rows.sort_values("mean", ascending=False, kind="stable")
    breaching, unknown = (
        pd.Index(rows["target"][rows["verdict"] == word].unique()) for word in (EXCEEDED, UNKNOWN)
    )
    return breaching, unknown.difference(breaching)


def _trust(assessment: Assessment) -> list[str]:
    """How far the figures can be trusted, in a few sentences."""
    run = assessment.validation
    means = annual_intervals(run, assessment.level, None)
    error = np.sqrt(((means["predicted"] - means["observed"]) ** 2).mean())
    words = f"At monitors hidden from the model, it was off by about {_amount(assessment, error)}"
    if "lower" in means and len(bounded := means.dropna(subset="lower")):
        inside = bounded["observed"].between(bounded["lower"], bounded["upper"]).mean()
        words += f", and its {_range(assessment)}s held {inside:.0%} of the annual means"
    quality = objective(run, _options(assessment))
    points = [f"{words}. {quality.lead if quality else ''}".strip()]
    people = " people" * (assessment.people is not None)
    unjudged = 0 if assessment.exposure is None else _exposure(assessment)["unjudged"].iloc[-1]
    if not np.isclose(unjudged, assessment.people_unmapped):
        unjudged -= assessment.people_unmapped
        points.append(
            f"The figures are less sure for {_extent(assessment, unjudged)}{people} in places "
            "unlike any that was measured, which the map hatches."
        )
    if assessment.people_unmapped >= 1:
        points.append(
            f"{rounded(assessment.people_unmapped)} people live beyond the layers, and are in no "
            "figure."
        )
    if assessment.checks is not None and (count := int(assessment.checks["suspect"].sum())):
        fate = "were left out" if assessment.faults_left_out else "are still in these figures"
        points.append(f"{counted(count, 'monitor')} may have had a fault. Those periods {fate}.")
    return points


def _draw_map(assessment: Assessment, variable: str, ax: style.Axes) -> None:
    assert assessment.map is not None
    figure: Any = ax.figure
    ax.remove()
    stations = assessment.stations
    if "lon" in stations:
        rows = assessment.monitors
        rows = rows[rows["period"] == "year"] if "period" in rows else rows
        rows = rows[rows["verdict"] != UNKNOWN] if "verdict" in rows else rows
        means = rows.groupby("target")["mean"].first() / assessment._limits.factor
        stations = stations[["lon", "lat"]].join(means.rename(assessment.output), how="inner")
    marked = stations.rename_axis("target").to_xarray() if "lon" in stations else None
    shown = assessment.map[[variable]]
    if variable != "prediction":
        shown = shown.drop_vars("applicable")
    plot_map(shown, marked if len(stations) else None, variable=variable, figure=figure)
    figure.axes[0].set_title("")
    figure.axes[0].set_axis_off()


def districts(assessment: Assessment) -> Section | None:
    """Each zone's mean and its people above each limit, and maps of the chance of a breach."""
    if assessment.exposure is None:
        return None
    means, limits = _exposure(assessment), _limits(assessment)
    what = "people" if assessment.people is not None else "area"
    shown = _means(assessment, means)
    for limit in limits:
        rows = _exposure(assessment, limit).map(partial(_extent, assessment))
        shown[f"{what} above {_amount(assessment, limit.value)}"] = rows["above"].to_numpy()
        spans = _from_to(rows["above_lower"], rows["above_upper"])
        # Headings must differ, though they read the same.
        shown[_range(assessment) + " " * len(shown.columns)] = spans.to_numpy()
    order = [*np.argsort(-means["prediction"].to_numpy()[:-1], kind="stable"), -1]
    shown, zones = shown.iloc[order].rename_axis("district"), means.iloc[order[:-1]]["prediction"]
    plots = [
        Plot(
            f"Chance of being above {_amount(assessment, limit.value)}",
            f"That is {limit.name}. At 1, a breach is certain.",
            partial(_draw_map, assessment, chance_name(limit.value)),
            4.2,
        )
        for limit in limits
    ]
    words = [
        "Each cell of the map counts with the value at its centre. The ranges allow for the errors "
        "that neighbouring cells share."
    ]
    if zones.dropna().empty:
        return Section("Limits on the map", paragraphs=words, plots=plots) if plots else None
    lead = (
        f"The annual mean is highest in {zones.idxmax()}, at {_amount(assessment, zones.max())}, "
        f"and lowest in {zones.idxmin()}, at {number(zones.min())}."
    )
    return Section("Districts", lead, words, plots=plots, tables=[Table("Each district", shown)])


def _from_to(lower: pd.Series, upper: pd.Series) -> pd.Series:
    """Ranges as text that a table keeps on one line."""
    return (lower + " to " + upper).str.replace(" ", "\N{NO-BREAK SPACE}")


def _means(assessment: Assessment, table: pd.DataFrame) -> pd.DataFrame:
    """The columns of an annual mean and of its range."""
    spans = _from_to(table["lower"].map(number), table["upper"].map(number))
    columns = {_with_units(assessment, "annual mean"): table["prediction"].to_numpy()}
    return pd.DataFrame(columns | {_range(assessment): spans.to_numpy()}, table.index)


def _limit_in_words(assessment: Assessment, row: Any) -> str:
    """The limit in a row of `compliance`."""
    period = {"hour": "hour", SEASON: "peak season"}.get(row.period) or PERIODS[row.period]
    units = assessment._limits.units if row.standard != OWN else _units(assessment)
    times = f", over {counted(int(row.allowed), 'time')}" if row.allowed > 0 else ""
    return f"{period} above {f'{row.threshold:g} {units}'.strip()}{times}"


def _by_limit(assessment: Assessment, rows: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    """A value for each row of `compliance`, laid out by site and by limit."""
    limits = [_limit_in_words(assessment, row) for row in rows.itertuples()]
    by_both = values.groupby([rows["target"].to_numpy(), np.array(limits)], sort=False).first()
    return by_both.unstack()[list(dict.fromkeys(limits))]


def sites(assessment: Assessment) -> Section | None:
    """The sites of interest, the highest first, with their chances of a breach."""
    if (table := assessment.sites) is None:
        return None
    table = table.sort_values("prediction", ascending=False, kind="stable")
    shown, points = _means(assessment, table), []
    if (rows := assessment.sites_compliance) is not None:
        rows = rows.dropna(subset="chance")
        chances = _by_limit(assessment, rows, rows["chance"].map("{:.0%}".format))
        shown = shown.join(chances.add_prefix("chance: ")).fillna("–")
        for standard, judged in rows.groupby("standard", sort=False):
            likely = judged["target"][judged["verdict"].eq(EXCEEDED) & judged["applicable"]]
            points.append(
                f"Likely to breach {_STANDARDS[str(standard)]}: {likely.nunique():,} of the "
                f"{table['applicable'].sum():,} that can be judged."
            )
    if unlike := int((~table["applicable"]).sum()):
        shown["like a measured place"] = table["applicable"].map({True: "yes", False: "no"})
        points.append(f"{unlike:,} cannot be judged, being unlike any place that was measured.")
    lead = (
        f"Of {counted(len(table), 'site')}, the annual mean is highest at {table['name'].iloc[0]}: "
        f"{_amount(assessment, table['prediction'].iloc[0])}."
    )
    shown = shown.set_axis(pd.Index(table["name"], name="site"))
    return Section("Sites of interest", lead, points=points, tables=[Table("Each site", shown)])


def monitors(assessment: Assessment) -> Section:
    """What each monitor measured against the limits, the area that it represents, and any fault."""
    rows, names = assessment.monitors, assessment.stations["name"].rename_axis("monitor")
    means = rows.groupby("target")["mean"].first().sort_values(ascending=False, kind="stable")
    means = means / assessment._limits.factor
    shown = means.to_frame(_with_units(assessment, "mean"))
    words, points, tables = [], [], []
    if "verdict" in rows:
        shown = shown.join(_by_limit(assessment, rows, rows["verdict"]))
        if (rows["verdict"] == UNKNOWN).any():
            words.append('A verdict is "unknown" where gaps in the readings leave it open.')
    tables.append(Table("Each monitor", shown.rename(names).rename_axis("monitor")))
    if (areas := assessment.representativeness) is not None:
        column = "people" if assessment.people is not None else "area"
        rest, areas = areas[column].iloc[-1], areas.iloc[:-1]
        verb = "people live" if column == "people" else "lie"
        points.append(f"{_extent(assessment, rest)} {verb} in places that no monitor represents.")
        words.append("A monitor represents the places whose annual mean is close to its own.")
        sizes = areas.filter(["area", "people"]).map(rounded).rename(columns={"area": "area (km²)"})
        sizes = sizes.rename(names).rename_axis("monitor")
        tables.append(Table("What each monitor represents", sizes, True))
    checks = assessment.checks
    if checks is not None and len(suspects := checks[checks["suspect"]]):
        faults = suspects[["fault"]].assign(
            since=suspects["since"].dt.strftime("%Y-%m-%d"),
            until=suspects["until"].dt.strftime("%Y-%m-%d").fillna("the end"),
            change=suspects["change"].map("{:+.0%}".format, na_action="ignore").fillna("–"),
        )
        points.append(f"Check for a fault at {_some(names[suspects.index].tolist())}.")
        tables.append(Table("Possible faults", faults.rename(names).rename_axis("monitor")))
    elif checks is not None:
        points.append("No monitor was found to step, drift or stick.")
    lead = ""
    if len(means):
        highest = _amount(assessment, means.iloc[0])
        lead = f"The highest mean was measured at {names[means.index[0]]}: {highest}."
    return Section("Monitors", lead, words, points=points, tables=tables)


def trend(assessment: Assessment) -> Section | None:
    """The network's level by month, with the weather and the seasons removed."""
    if (table := assessment.trend) is None:
        return None
    first, last = table.iloc[0], table.iloc[-1]
    # With no weather among the features, only the seasons can be removed.
    sources = assessment.model._state.inputs.sources
    removed = "the weather and the seasons" if sources else "the seasons"
    lead = (
        f"With {removed} removed, the monitors' mean went from {number(first['prediction'])} in "
        f"{table.index[0]:%B %Y} to {_amount(assessment, last['prediction'])} in "
        f"{table.index[-1]:%B %Y}."
    )
    apart = last["upper"] < first["lower"] or last["lower"] > first["upper"]
    points = [f"The two {_range(assessment)}s {'do not ' * bool(apart)}overlap."]

    def draw(ax: style.Axes) -> None:
        ax.fill_between(
            table.index, table["lower"], table["upper"], color=style.PREDICTED, alpha=0.2
        )
        ax.plot(table.index, table["prediction"], color=style.PREDICTED)
        ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=8))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        ax.set_ylabel(style.quantity(assessment.validation))
        ax.set_ylim(bottom=0 if table["lower"].min() > 0 else None)

    plot = Plot("The monitors' mean", f"The band is its {_range(assessment)}.", draw, 2.8)
    return Section("Trend", lead, plots=[plot], points=points)


def next_monitors(assessment: Assessment) -> Section | None:
    """The cells in which new monitors would make the map surest."""
    if (picks := assessment.next_monitors) is None:
        return None
    shown = picks.filter(["zone"]).rename(columns={"zone": "district"})
    shown["latitude"], shown["longitude"] = (picks[c].map("{:.4f}".format) for c in ("lat", "lon"))
    shown["uncertainty removed"] = picks["reduction"].map("{:.0%}".format)
    where = "where people live" if assessment.people is not None else "over the area"
    lead = (
        f"{counted(len(picks), 'new monitor')} would remove {picks['reduction'].sum():.0%} of the "
        f"map's uncertainty {where}."
    )
    words = "The best place comes first. Uncertainty is the variance of the cells' annual means."
    shown = shown.set_axis(pd.RangeIndex(1, len(picks) + 1, name="order"))
    return Section("Where to measure next", lead, [words], tables=[Table("The places", shown)])


def validation(assessment: Assessment) -> list[Section]:
    """The sections of the cross-validation's own report. The menu lists only the first."""
    first, *others = sections_of(assessment.validation, _options(assessment))
    paragraphs = [*first.paragraphs, *notes_on(assessment.validation._record)]
    first = replace(first, title="Validation", paragraphs=paragraphs)
    return [first, *(replace(section, in_menu=False) for section in others)]

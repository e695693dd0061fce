"""The sections of the report. To add one, write such a function and list it at the end."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from zsr_dask._checks import listing
from zsr_dask.data.periods import local_time
from zsr_dask.report.exceedances import exceedances
from zsr_dask.report.model_plots import plot_importance, plot_tuning, tuned_parameters
from zsr_dask.report.new_sites import new_sites
from zsr_dask.report.parts import Options, Plot, Section, Table, number
from zsr_dask.report.reading_plots import plot_profile, plot_scatter, plot_series
from zsr_dask.report.station_plots import plot_coverage, plot_error_map
from zsr_dask.report.verdict import verdict
from zsr_dask.selection import summaries
from zsr_dask.selection.agreement import MIN_COVERAGE, SCORES
from zsr_dask.selection.presenting import informative
from zsr_dask.selection.result import CrossValidationResult
from zsr_dask.selection.search_result import SearchResult
from zsr_dask.training.search import describe


def averages(result: CrossValidationResult, options: Options) -> dict[str, pd.DataFrame]:
    """The scores of the readings and of their means, by title, from one pair of passes."""
    time, wanted = pd.Index(result._setup.record.time), {"Readings": ""}
    if time.dtype.kind == "M":
        step = time.sort_values().diff().median()
        wanted |= {"Daily means": "day"} if step < pd.Timedelta("1D") else {}
        wanted |= {"Annual means": "year"} if step < pd.Timedelta("360D") else {}
    tables = result._agreement(
        [own or None for own in wanted.values()], MIN_COVERAGE, options.client
    )
    return {title: own[SCORES] for title, own in zip(wanted, tables, strict=True) if own["n"].any()}


def stations(result: CrossValidationResult, options: Options) -> Section:
    table = summaries.stations(result, options.client)
    placed = table.index.isin(summaries.places(result, options.coordinates, options.client).index)
    rmse, bias = table["RMSE"], table["MB"]
    words = [
        f"RMSE runs from {number(rmse.min())} at {rmse.idxmin()} to {number(rmse.max())} at "
        f"{rmse.idxmax()}. The largest bias is {number(bias[bias.abs().idxmax()])}, at "
        f"{bias.abs().idxmax()}."
    ]
    if len(unlike := summaries.unfamiliar(result, options.client)):
        words[0] += f" Unlike any station that their fold trained on: {listing(unlike, 5)}."
    if not placed.any():
        words.append("No coordinates were found, so the stations are ranked instead of mapped.")
    elif not placed.all():
        words.append(f"Stations left off the maps for lack of coordinates: {(~placed).sum()}.")
    draw = partial(plot_error_map, result, coordinates=options.coordinates, client=options.client)
    return Section(
        "Stations",
        paragraphs=words,
        plots=[
            Plot("Error", "Root mean squared error at each station.", partial(draw, "RMSE"), 3.7),
            Plot("Bias", "Above zero, the model predicts too much.", partial(draw, "MB"), 3.7),
        ],
    )


def patterns(result: CrossValidationResult, options: Options) -> Section:
    client = options.client
    total = summaries.hourly(result, client)["n"].iloc[-1]
    beyond = int(total - summaries.density(result, client).sum(axis=None))
    caption = "The solid line is perfect agreement, and the dashed ones are a factor of two."
    caption += f" Pairs beyond the axes: {number(beyond)}." * (beyond > 0)
    plots = [Plot("Observed and predicted", caption, partial(plot_scatter, result, client=client))]
    if result._setup.record.time.dtype.kind == "M":
        steps = summaries.profiles(result, None, client)["observed"].groupby(level=0).count()
        caption = "Means over all stations, at the times that were tested."
        plots += [
            Plot(f"Through the {span}", caption, partial(plot_profile, result, by, client=client))
            for by, span in [("hour", "day"), ("weekday", "week"), ("month", "year")]
            if steps[by] > 1
        ]
    return Section("Agreement", plots=plots)


def intervals(result: CrossValidationResult, options: Options) -> Section:
    client, level, plots = options.client, None, []
    try:
        table, level = summaries.coverage(result, options.level, client), options.level
    except ValueError as error:
        words = f"There are no prediction intervals. {error}"
    else:
        covered, share = table["covered"], table["n"] / table["n"].sum()
        words = (
            f"The {100 * level:g}% intervals hold {covered @ share:.1%} of the readings, and are "
            f"{number(table['width'] @ share)} wide on average. They hold least at "
            f"{covered.idxmin()}: {covered.min():.1%}. They aim at their level over all stations, "
            "not at each one."
        )
        draw = partial(plot_coverage, result, level=level, client=client)
        plots.append(Plot("Coverage", "Left of the line, intervals are too narrow.", draw))
    order = summaries.stations(result, client)["RMSE"].sort_values(kind="stable").index
    picks = {order[len(order) // 2]: "median", order[0]: "lowest", order[-1]: "highest"}
    for target, rank in picks.items():
        draw = partial(plot_series, result, target, level=level, client=client)
        plots.append(Plot(str(target), f"The station with the {rank} RMSE.", draw))
    return Section("Time series", paragraphs=[words], plots=plots)


def scores(result: CrossValidationResult, options: Options) -> Section:
    tables = averages(result, options)
    overall = pd.concat([own.iloc[-1:] for own in tables.values()]).set_axis(list(tables))
    words = [
        "n counts pairs, and FAC2 is the share within a factor of two. MB and MGE are the mean "
        "error and mean absolute error, which NMB and NMGE divide by the mean reading. r, COE, IOA "
        "and R2 are 1 for a perfect model; COE and R2 are 0 for the readings' own mean. All but R2 "
        "are those of openair's modStats."
    ]
    if len(tables) > 1:
        words.append(
            f"Means are over paired times. A day needs {MIN_COVERAGE:.0%} of its times, and a year "
            f"{MIN_COVERAGE:.0%} of the share of it that the folds test."
        )
    by_station = [
        Table(f"{title}, by station", own.iloc[:-1].rename_axis("station"), title != "Readings")
        for title, own in tables.items()
    ]
    return Section("Scores", paragraphs=words, tables=[Table("All stations", overall), *by_station])


def importance(result: CrossValidationResult, options: Options) -> Section | None:
    if (table := result.importance(client=options.client)).empty:
        return None
    words = (
        "Each input is scrambled in turn at the held-out stations. Inputs that move together can "
        "stand in for each other, and importance is not cause."
    )
    draw = partial(plot_importance, result, client=options.client)
    height = 1.2 + 0.22 * min(len(table), 15)
    return Section(
        "Importance",
        paragraphs=[words],
        plots=[Plot("What the model relies on", "Lines show the spread over folds.", draw, height)],
        tables=[Table("Every input", table, True)],
    )


def tuning(result: CrossValidationResult | SearchResult, options: Options) -> Section:
    tuned = tuned_parameters(result.tuning)
    plots = [Plot(name, "", partial(plot_tuning, result, name), 2.9) for name in tuned]
    points = _shown(result.tuning).rename_axis("point")
    tables = [Table("Every grid point", points, True)] if tuned else []
    if isinstance(result, SearchResult):
        lead, edges = f"The search chose {describe(result.best_params)}.", result.on_edge
        words = "The winner's score is optimistic: cross_validate gives the error at a new site."
    else:
        lead, edges = "", sorted({*", ".join(result.folds["on_edge"]).split(", ")} - {""})
        words = "Each line is an outer fold, tuned inside its own training set."
        tables.insert(0, Table("Outer folds", _shown(result.folds)))
    words += " A ring marks the least error, and the other parameters are at their best."
    if edges:
        words += (
            f" The best {' and '.join(edges)} lay on the grid's edge: a wider one may do better."
        )
    words = words if tuned else "Nothing was tuned: the model ran with the parameters it was given."
    return Section("Tuning", lead if tuned else "", [words], plots=plots, tables=tables)


def _shown(table: pd.DataFrame) -> pd.DataFrame:
    """Without columns that say nothing, and with parameters as they were given."""
    table = informative(table)
    return table.astype({name: object for name in table if name not in ("mse", "relative_mse")})


def settings(result: CrossValidationResult | SearchResult, options: Options) -> Section:
    record = result._setup.record
    facts = {
        "store": record.store or "none: the data was in memory",
        "data": extent(result),
        **record.settings,
        "versions": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
    }
    labels = pd.DataFrame(index=pd.Index(record.targets, name="station"))
    return Section("Settings", facts=list(facts.items()), tables=[Table("Stations", labels, True)])


def extent(result: CrossValidationResult | SearchResult) -> str:
    record = result._setup.record
    time = pd.Index(record.time)
    size = f"{len(record.targets):,} stations × {len(time):,} times"
    if time.dtype.kind != "M":
        return f"{size}, from index {time.min()} to {time.max()}"
    local = local_time(time, record.timezone)
    span = " to ".join(f"{end:%Y-%m-%d %H:%M}" for end in (local.min(), local.max()))
    return f"{size}, {span} ({record.timezone or 'UTC'})"


# A function may return None for a section that has nothing to show.
Maker = Callable[[Any, Options], Section | None]
SECTIONS: dict[type, list[Maker]] = {
    CrossValidationResult: [
        verdict,
        new_sites,
        stations,
        patterns,
        intervals,
        exceedances,
        scores,
        importance,
        tuning,
        settings,
    ],
    SearchResult: [new_sites, tuning, settings],
}

"""The report: its sections in order, and those that give the evidence reading by reading."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask._checks import listing
from zsr_dask.analysis import summaries
from zsr_dask.analysis.baselines import CONSTANT, INTERPOLATION, MODEL, NO_SIDE, baselines
from zsr_dask.analysis.exceedance import BINS, WITHIN_A_DAY, scores_of, tallies
from zsr_dask.analysis.importance import importance as input_importance
from zsr_dask.analysis.run import CrossValidationRun, Run, SearchRun, has_own_distribution
from zsr_dask.analysis.scores import SCORES
from zsr_dask.data.periods import PERIODS, Limit, counted_in, lacks, local_time, step_of
from zsr_dask.report.decision import opening_sections
from zsr_dask.report.model_plots import (
    plot_baselines,
    plot_importance,
    plot_tuning,
    tuned_parameters,
)
from zsr_dask.report.new_sites import new_sites
from zsr_dask.report.page import (
    Options,
    Plot,
    Section,
    Table,
    informative,
    notes_on,
    number,
    render,
)
from zsr_dask.report.places import tubes_worth, what_matters
from zsr_dask.report.reading_plots import (
    FEW_PERIODS,
    plot_profile,
    plot_reliability,
    plot_scatter,
    plot_series,
)
from zsr_dask.report.station_plots import against_observed, plot_coverage, plot_error_map
from zsr_dask.report.style import Axes, by_name, picture
from zsr_dask.training.search import describe

_NAMES = {
    CONSTANT: "a constant",
    NO_SIDE: "a model that ignores the site description",
    INTERPOLATION: "interpolating the other stations",
}
_MEANINGS = {
    CONSTANT: "The constant is the mean of the training stations.",
    NO_SIDE: "The model without a site description is one linear regression on the same features.",
    INTERPOLATION: "IDW weights the training stations' readings of the same hour by distance.",
}
# Errors within this share of each other are called the same.
_TIE = 0.01
_BEATS, _UNCLEAR, _LOSES = "beats", "is not clearly different from", "loses to"


def report_page(results: Sequence[Run], options: Options) -> str:
    """The report as HTML, with a chapter for each result."""
    chapters = {result._record.output: sections_of(result, options) for result in results}
    title, record = f"{', '.join(chapters)} at unmonitored sites", results[0]._record
    return render(chapters, title, extent(results[0]), notes_on(record), record, picture)


def sections_of(result: Run, options: Options) -> list[Section]:
    """One result's sections, in order."""
    if not isinstance(result, CrossValidationRun):
        if options.limits and options.new_sites is None:
            raise ValueError(
                "Exceedances are scored at held-out stations. Report the result of cross_validate, "
                "or give new_sites to hold to the limit."
            )
        rest = [make(result, options) for make in (tubes_worth, what_matters, tuning, settings)]
        return [*new_sites(result, options), *filter(None, rest)]
    # Bad coordinates are refused before the long work.
    summaries.places(result, options.coordinates, options.client)
    # The intervals' pass gives the predictions too. If it fails, their own section says why.
    with suppress(ValueError):
        summaries.coverage(result, options.level, options.client)
    averages(result, options)
    # A maker returns None for a section that has nothing to show.
    makers = readings, stations, patterns, intervals, exceedances, scores, importance, tuning
    evidence = [make(result, options) for make in (what_matters, *makers, settings)]
    return [*opening_sections(result, options), *filter(None, evidence)]


def averages(result: CrossValidationRun, options: Options) -> dict[str, pd.DataFrame]:
    """The scores of the readings and of their means, by title, from one pair of passes."""
    wanted: dict[str, str | None] = {"Sites" if result._timeless else "Readings": None}
    if step := step_of(pd.Index(result._record.time)):
        wanted |= {"Daily means": "day"} if step < pd.Timedelta("1D") else {}
        wanted |= {} if lacks("year", step) else {"Annual means": "year"}
    tables = summaries.agreements(result, list(wanted.values()), None, options.client)
    return {title: own[SCORES] for title, own in zip(wanted, tables, strict=True) if own["n"].any()}


def judge(model: pd.Series, baseline: pd.Series) -> tuple[str, str]:
    """A verb and its evidence. A win or loss must hold on average, and in over 2/3 of the folds.

    >>> judge(pd.Series([60, 70, 80]), pd.Series([100, 100, 100]))
    ('beats', '30% lower, and lower in 3 of 3 folds')
    """
    change = model.mean() / baseline.mean() - 1 if baseline.mean() > 0 else np.nan
    if not np.isfinite(change):
        return _UNCLEAR, "not comparable, since one of the two is zero or undefined"
    if abs(change) < _TIE:
        return _UNCLEAR, f"the same to within {_TIE:.0%}"
    word, folds = ("lower", model < baseline) if change < 0 else ("higher", model > baseline)
    verb = _UNCLEAR if 3 * folds.sum() <= 2 * len(folds) else _BEATS if change < 0 else _LOSES
    size = f"{abs(change):.0%} {word}" if change < 2 else f"{number(change + 1)} times as high"
    return verb, f"{size}, and {word} in {folds.sum()} of {len(folds)} folds"


def headline(table: pd.DataFrame) -> str:
    verbs = {name: judge(table[MODEL], table[name])[0] for name in table if name != MODEL}
    clauses: list[str] = []
    for verb, joint in (_BEATS, " and "), (_UNCLEAR, ", or from "), (_LOSES, " and "):
        if names := [_NAMES[name] for name in verbs if verbs[name] == verb]:
            listed = ", ".join(names[:-1]) + joint * (len(names) > 1) + names[-1]
            # The constant leads: beating another baseline is no news without any skill.
            clauses.insert(0 if verb == verbs[CONSTANT] else len(clauses), f"{verb} {listed}")
    return f"At stations it never saw, the model {'. It '.join(clauses)}."


def readings(result: CrossValidationRun, options: Options) -> Section:
    table, client = baselines(result, options.client), options.client
    every = summaries.hourly(result, client).iloc[-1]
    rivals, units = table.columns.drop(MODEL), options.units_of(result._record)
    evidence = [
        f"Against {_NAMES[name]}, its squared error is {judge(table[MODEL], table[name])[1]}."
        for name in rivals
    ]
    beyond = int(every["n"] - summaries.density(result, client).to_numpy().sum())
    caption = "The solid line is perfect agreement, and the dashed ones are a factor of two."
    caption += f" Pairs beyond the axes: {number(beyond)}." * (beyond > 0)
    source = f"{number(len(summaries.stations(result, client)))} stations"
    source = source if result._timeless else f"{number(int(every['n']))} readings at {source}"
    same_times = any(np.isin(fold.test_times, fold.train_times).any() for fold in result._folds)
    return Section(
        "Single sites" if result._timeless else "Single readings",
        headline(table),
        [
            " ".join(evidence),
            f"These figures come from {source}. Each was predicted by a model trained and tuned on "
            f"no reading of that station{', and on none of those times' * (not same_times)}.",
        ],
        figures=[
            (f"{number(result.relative_mse)}%", "relative MSE; 100% is no skill"),
            (number(every["RMSE"]), f"RMSE{units and ', '}{units}"),
            (f"{every['r']:.2f}".replace("nan", "–"), "correlation"),
            (f"{number(round(100 * every['FAC2'], 0))}%", "within a factor of two"),
        ],
        plots=[
            Plot(
                "Against the baselines",
                " ".join(
                    ["All are on the same folds, shown as dots.", *(_MEANINGS[n] for n in rivals)]
                ),
                partial(plot_baselines, result, client=client),
            ),
            Plot("Observed and predicted", caption, partial(plot_scatter, result, client=client)),
        ],
    )


def stations(result: CrossValidationRun, options: Options) -> Section:
    table = summaries.stations(result, options.client)
    placed = table.index.isin(summaries.places(result, options.coordinates, options.client).index)
    rmse, bias = (by_name(result, table[name]) for name in ("RMSE", "MB"))
    words = [
        f"RMSE runs from {number(rmse.min())} at {rmse.idxmin()} to {number(rmse.max())} at "
        f"{rmse.idxmax()}. The largest bias is {number(bias[bias.abs().idxmax()])}, at "
        f"{bias.abs().idxmax()}."
    ]
    if result._timeless:
        words = [f"The largest error is {number(bias[rmse.idxmax()])}, at {rmse.idxmax()}."]
    if len(unlike := summaries.unfamiliar(result, options.client)):
        unlike = by_name(result, unlike.to_series()).index
        words[0] += f" Unlike any station that their fold trained on: {listing(unlike, 5)}."
    if not placed.any():
        words.append("No coordinates were found, so the stations are ranked instead of mapped.")
    elif not placed.all():
        words.append(f"Stations left off the maps for lack of coordinates: {(~placed).sum()}.")
    draw = partial(plot_error_map, result, coordinates=options.coordinates, client=options.client)
    plots = [
        Plot("Error", "Root mean squared error at each station.", partial(draw, "RMSE"), 3.7),
        Plot("Bias", "Above zero, the model predicts too much.", partial(draw, "MB"), 3.7),
    ]
    # The RMSE of one value is only the size of its bias.
    return Section("Stations", paragraphs=words, plots=plots[1:] if result._timeless else plots)


def patterns(result: CrossValidationRun, options: Options) -> Section | None:
    if result._record.time.dtype.kind != "M":
        return None
    client, caption = options.client, "Means over all stations, at the times that were tested."
    steps = summaries.profiles(result, None, client)["observed"].groupby(level=0).count()
    plots = [
        Plot(f"Through the {span}", caption, partial(plot_profile, result, by, client=client), 2.8)
        for by, span in [("hour", "day"), ("weekday", "week"), ("month", "year")]
        if steps[by] > 1
    ]
    return Section("Cycles", plots=plots) if plots else None


def intervals(result: CrossValidationRun, options: Options) -> Section:
    client, level, plots = options.client, None, []
    try:
        table, level = summaries.coverage(result, options.level, client), options.level
    except ValueError as error:
        words = f"There are no prediction intervals. {error}"
    else:
        table = by_name(result, table)
        covered, share = table["covered"], table["n"] / table["n"].sum()
        words = (
            f"The {100 * level:g}% intervals hold {covered @ share:.1%} of the readings, and are "
            f"{number(table['width'] @ share)} wide on average."
        )
        if not result._timeless:
            words += (
                f" They hold least at {covered.idxmin()}: {covered.min():.1%}. They aim at their "
                "level over all stations, not at each one."
            )
        draw = partial(plot_coverage, result, level=level, client=client)
        plots.append(Plot("Coverage", "Left of the line, intervals are too narrow.", draw))
    if result._timeless:
        return Section("Intervals", paragraphs=[words], plots=plots)
    order = summaries.stations(result, client)["RMSE"].sort_values(kind="stable").index
    picks = {order[len(order) // 2]: "median", order[0]: "lowest", order[-1]: "highest"}
    for target, rank in picks.items():
        draw = partial(plot_series, result, target, level=level, client=client)
        name = summaries.names(result).get(target, target)
        plots.append(Plot(str(name), f"The station with the {rank} RMSE.", draw))
    return Section("Time series", paragraphs=[words], plots=plots)


def _plot_counts(result: CrossValidationRun, limit: Limit, client: Client | None, ax: Axes) -> None:
    table = by_name(result, scores_of(tallies(result, limit, client)).iloc[:-1])
    what = f"{counted_in(limit.period)} above {limit.threshold:g}"
    ax.set(xlabel=f"Observed {what}", ylabel=f"Expected {what}")
    against_observed(ax, table["observed"], table["expected"])


def exceedances(result: CrossValidationRun, options: Options) -> Section | None:
    client, limits = options.client, options.limits.get(result._record.output, ())
    # Where the model has no chances for a month or a year, there is nothing to score.
    own = {limit: has_own_distribution(result, limit.period) for limit in limits}
    limits = [
        limit for limit in limits if own[limit] or limit.period in WITHIN_A_DAY or result._timeless
    ]
    if not limits:
        return None
    leads, words, plots, tables = [], [], [], []
    for limit in limits:
        scores = scores_of(tallied := tallies(result, limit, client))
        missed = int(tallied.query(f"bin < {BINS // 2}")["observed"].sum())
        misses = f" The model missed {missed:,}, by giving them less than an even chance."
        # The verdict counts the annual means that were missed.
        misses *= not (result._timeless or limit.period == "year")
        counted = "sites" if result._timeless else counted_in(limit.period)
        what = "value" if result._timeless else PERIODS[limit.period]
        value = f"{limit.threshold:g} {options.units_of(result._record)}".strip()
        event, every = f"{what} above {value}", scores.iloc[-1]
        verdict = _judged(every["observed"] / every["n"], every["skill"])
        leads.append(f"For {'an' if what == PERIODS['year'] else 'a'} {event}, {verdict}.")
        words.append(
            f"Of {number(int(every['n']))} held-out {counted}, "
            f"{number(int(every['observed']))} were above {value}, and "
            f"{number(every['expected'])} were expected.{misses} The Brier score is "
            f"{number(every['brier'])}, and the base rate's is {number(every['base_brier'])}."
        )
        plots += [
            Plot(
                f"Reliability: {event}",
                "On the line, a probability is borne out as often as it says. A hollow point has "
                f"under {FEW_PERIODS} {counted}.",
                partial(plot_reliability, result, limit.threshold, limit.period, client=client),
            ),
        ]
        if not result._timeless:
            caption = "A point for each station, over the times that were tested."
            plots.append(
                Plot(f"Counts: {event}", caption, partial(_plot_counts, result, limit, client))
            )
        tables.append(Table(f"By station: {event}", by_name(result, scores), True))
    note = (
        "The Brier score is the mean squared error of a probability. The base rate gives every "
        "period the share of exceedances that training had."
    )
    if not all(own[limit] for limit in limits):
        note += (
            " This model gives no probabilities itself, so they come from its predictions and its "
            "errors at other held-out stations."
        )
    return Section("Exceedances", " ".join(leads), [*words, note], plots=plots, tables=tables)


def _judged(rate: float, skill: float) -> str:
    """What a skill means, where that share of the periods were exceedances.

    >>> _judged(0.1, -0.2)
    "the Brier score is 20% worse than the base rate's"
    """
    if rate in (0, 1):
        return f"there is no skill to measure: it {'always' if rate else 'never'} happened"
    if abs(skill) < 0.01:
        return "the Brier score is no different from the base rate's"
    word = "better" if skill > 0 else "worse"
    return f"the Brier score is {abs(skill):.0%} {word} than the base rate's"


def scores(result: CrossValidationRun, options: Options) -> Section:
    tables = {title: _meaningful(own) for title, own in averages(result, options).items()}
    overall = pd.concat([own.iloc[-1:] for own in tables.values()]).set_axis(list(tables))
    words = [
        "n counts pairs, and FAC2 is the share within a factor of two. MB and MGE are the mean "
        "error and mean absolute error, which NMB and NMGE divide by the mean reading. r, COE, IOA "
        "and R2 are 1 for a perfect model; COE and R2 are 0 for the readings' own mean. All but R2 "
        "are those of openair's modStats."
    ]
    if len(tables) > 1:
        words.append(
            "Means are over paired times, in local standard time. A day needs 75% of its times. A "
            "year needs 85% of the times that the folds test."
        )
    # A station has too few years for these scores. The first section lists its annual means.
    by_station = [
        Table(f"{title}, by station", by_name(result, own.iloc[:-1].query("n > 0")), True)
        for title, own in tables.items()
        if title not in ("Annual means", "Sites")
    ]
    return Section("Scores", paragraphs=words, tables=[Table("All stations", overall), *by_station])


def _meaningful(table: pd.DataFrame) -> pd.DataFrame:
    """Without the scores that need a spread of values, where there are fewer than three pairs."""
    spread = {name: table[name].where(table["n"] >= 3) for name in ("r", "COE", "IOA", "R2")}
    return table.assign(**spread)


def importance(result: CrossValidationRun, options: Options) -> Section | None:
    if (table := input_importance(result, options.client)).empty:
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


def tuning(result: Run, options: Options) -> Section:
    tuned = varied = tuned_parameters(result.tuning)
    # Each of AutoDSIL's candidates finds its own C and bandwidth, so those lie on no grid.
    if automatic := "running_means" in result.tuning:
        tuned = [name for name in tuned if name not in ("C", "bandwidth_x")]
    plots = [Plot(name, "", partial(plot_tuning, result, name), 2.9) for name in tuned]
    points = _shown(result.tuning).rename_axis("point")
    tables = [Table("Every candidate", points, True)] if varied else []
    if isinstance(result, SearchRun):
        lead, edges = f"The search chose {describe(result.best_params)}.", result.on_edge
        words = "The winner's score is optimistic: cross_validate gives the error at a new site."
    else:
        assert isinstance(result, CrossValidationRun)
        lead, edges = "", sorted({*", ".join(result.folds["on_edge"]).split(", ")} - {""})
        words = "Each line is an outer fold, tuned inside its own training set."
        tables.insert(0, Table("Outer folds", _shown(result.folds)))
    words += " A ring marks the least error, and the other parameters are at their best."
    words += " AutoDSIL scores held-out weeks at the training stations." * automatic
    if edges:
        words += (
            f" The best {' and '.join(edges)} lay on the grid's edge: a wider one may do better."
        )
    if not (varied or automatic):
        lead, words = "", "Nothing was tuned: the model ran with the parameters it was given."
    return Section("Tuning", lead, [words], plots=plots, tables=tables)


def _shown(table: pd.DataFrame) -> pd.DataFrame:
    """Without columns that say nothing, and with parameters as they were given."""
    table = informative(table)
    return table.astype({name: object for name in table if name not in ("mse", "relative_mse")})


def settings(result: Run, options: Options) -> Section:
    record = result._record
    facts = {
        "store": record.store
        or f"none: the data was {'a table' if result._timeless else 'in memory'}",
        "data": extent(result),
        **record.settings,
        "versions": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
    }
    labels = pd.DataFrame(index=pd.Index(record.targets, name="station"))
    if isinstance(result, CrossValidationRun) and (names := summaries.names(result)):
        labels["name"] = labels.index.map(names)
    return Section("Settings", facts=list(facts.items()), tables=[Table("Stations", labels, True)])


def extent(result: Run) -> str:
    record = result._record
    if result._timeless:
        return f"{len(record.targets):,} sites, with one value each"
    time = pd.Index(record.time)
    size = f"{len(record.targets):,} stations × {len(time):,} times"
    if time.dtype.kind != "M":
        return f"{size}, from index {time.min()} to {time.max()}"
    local = local_time(time, record.timezone)
    span = " to ".join(f"{end:%Y-%m-%d %H:%M}" for end in (local.min(), local.max()))
    return f"{size}, {span} ({record.timezone or 'UTC'})"

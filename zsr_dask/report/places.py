"""The report's sections on what the model has learned about places, and what tubes add to it."""

import pandas as pd

from zsr_dask.analysis.assessment import learned
from zsr_dask.analysis.record import NotSavedError
from zsr_dask.analysis.run import Run
from zsr_dask.report.page import Options, Plot, Section, Table, number
from zsr_dask.report.station_plots import against_observed
from zsr_dask.report.style import Axes, quantity
from zsr_dask.report.wording import amount, counted

# A descriptor is named in the text if it has this much of the descriptors' relevance.
_WORTH_NAMING, _MOST_NAMED = 0.05, 4


def what_matters(result: Run, options: Options) -> Section | None:
    """`model.summary()` in words, for a model that has a station effect."""
    tubes = options.tubes.get(result._record.output)
    try:
        shares, descriptors = learned(result, tubes and tubes.model, options.client)
    except NotSavedError:
        return None
    if shares.empty:
        return None
    overall = shares.iloc[0]
    lead = (
        f"Of the differences between {overall['sites']:,} measured sites, "
        f"{overall['descriptors']:.0%} go with their descriptors and {overall['position']:.0%} "
        f"with their position, and {overall['unexplained']:.0%} are unexplained."
    )
    units = overall["units"] if overall["units"] == "%" else f" {overall['units']}".rstrip()
    named = descriptors[descriptors["relevance"] >= _WORTH_NAMING].head(_MOST_NAMED)
    points = []
    for name, row in named.iterrows() if overall["descriptors"] >= _WORTH_NAMING else ():
        more = "one standard deviation more of " * (name in result._record.inputs.side)
        change = f"{number(abs(row['effect']))}{units} {row['direction']}"
        points.append(f"With {more}{name}, {result._record.output} is {change}.")
    words = (
        "This is the model trained on every measured site. Descriptors that go together share "
        "their effect, and an effect is no proof of cause."
    )
    shown = descriptors.rename(columns={"effect": f"effect{f' ({units.strip()})' * bool(units)}"})
    tables = [Table("Every descriptor", shown, True)] * bool(len(shown))
    return Section("What sets sites apart", lead, [words], tables=tables, points=points)


def tubes_worth(result: Run, options: Options) -> Section | None:
    """The errors at held-out tubes with and without the others, and the tubes' bias."""
    if (tubes := options.tubes.get(result._record.output)) is None:
        return None
    summary, units = tubes.model.summary(), options.units_of(result._record)
    points = [bias_in_words(row, summary.units) for _, row in summary.biases.iterrows()]
    words = ["New sites are predicted with the tubes. The errors at stations are without them."]
    if isinstance(tubes.held_out, ValueError):
        lead = f"What the tubes are worth could not be measured. {tubes.held_out}"
        return Section("Tubes", lead, words, points=points)
    sites, overall = tubes.held_out.iloc[:-1], tubes.held_out.iloc[-1]
    error, without = number(overall["RMSE"]), number(overall["RMSE without"])
    lead = (
        f"At {len(sites):,} sites with tubes, each held out in turn, the error is "
        f"{amount(overall['RMSE'], result, options)} with the other tubes, and {without} from the "
        "stations alone."
    )
    figures = [
        (error, f"error with tubes (RMSE{units and ', '}{units})"),
        (without, "error without tubes"),
        (
            f"{overall['inside']:.0%}",
            f"of the tubes lie in their {100 * options.level:g}% intervals",
        ),
    ]
    words.append("Both errors include the tubes' own, after any correction for their bias.")

    def draw(ax: Axes) -> None:
        ax.set(xlabel=quantity(result, "Tubes' mean"), ylabel="Estimated")
        against_observed(ax, sites["observed"], sites["prediction"])

    plot = Plot("Held-out tubes", "A point on the line is exactly right.", draw)
    shown = sites[["observed", "prediction", "lower", "upper", "without"]].rename_axis("site")
    tables = [Table("Each site with tubes", shown, True)]
    return Section("Tubes", lead, words, figures, [plot], tables, points=points)


def bias_in_words(bias: pd.Series, units: str) -> str:
    """A sentence on one row of `Summary.biases`."""
    if not (count := int(bias["at_stations"])):
        return "No tube hangs at a station, so the tubes are taken as corrected for bias already."
    units = units if units == "%" else f" {units}".rstrip()
    return (
        f"The tubes read {number(abs(bias['bias']))}{units} too "
        f"{'low' if bias['bias'] < 0 else 'high'}, by those at {counted(count, 'station')} "
        f"(90% interval of the bias: {number(bias['lower'])} to {number(bias['upper'])}{units}). "
        "That has been corrected."
    )

"""The section on exceedances, and its reliability diagram."""

from functools import partial

from distributed import Client

from zsr_dask.data.periods import PERIODS, Limit, counted_in
from zsr_dask.models.conditional import ConditionalDSIL
from zsr_dask.report import style
from zsr_dask.report.parts import Options, Plot, Section, Table, number
from zsr_dask.report.station_plots import against_observed
from zsr_dask.report.style import Axes
from zsr_dask.selection.exceedance import reliability_of, scores_of
from zsr_dask.selection.result import CrossValidationResult

# A share of fewer periods than this is mostly chance.
_FEW = 30


def plot_reliability(
    result: CrossValidationResult,
    threshold: float,
    period: str = "hour",
    *,
    ax: Axes | None = None,
    client: Client | None = None,
) -> Axes:
    """How often the threshold was exceeded, against the probability given, in ten bins.

    Bars show each bin's share of the periods. A bin with fewer than 30 has a hollow point.
    """
    style.check_result(result)
    table, ax = reliability_of(result._tallies(Limit(threshold, period), client)), style.axes(ax)
    share, label = table["n"] / table["n"].sum(), f"Share of the {counted_in(period)}"
    ax.bar(10 * table.index + 5, 100 * share, 9, color=style.MUTED, alpha=0.5, label=label)
    ax.plot([0, 100], [0, 100], color=style.OBSERVED, linewidth=0.8)
    points, few = 100 * table[["expected", "observed"]], table["n"] < _FEW
    for own, form, face in (points[~few], "o-", style.PREDICTED), (points[few], "o", "white"):
        ax.plot(*own.to_numpy().T, form, color=style.PREDICTED, mfc=face, clip_on=False, zorder=3)
    ax.set(xlim=(0, 100), ylim=(0, 100))
    ax.set(xlabel="Probability given (%)", ylabel=f"Found above {threshold:g} (%)")
    style.legend(ax)
    return ax


def _plot_counts(
    result: CrossValidationResult, limit: Limit, client: Client | None, ax: Axes
) -> None:
    table = scores_of(result._tallies(limit, client)).iloc[:-1]
    what = f"{counted_in(limit.period)} above {limit.threshold:g}"
    ax.set(xlabel=f"Observed {what}", ylabel=f"Expected {what}")
    against_observed(ax, table["observed"], table["expected"])


def exceedances(result: CrossValidationResult, options: Options) -> Section | None:
    inputs, client = result._setup.record.inputs, options.client
    limits = options.limits.get(str(inputs.y), ())
    if not limits:
        return None
    leads, words, plots, tables = [], [], [], []
    for limit in limits:
        scores = scores_of(result._tallies(limit, client))
        value = f"{limit.threshold:g} {inputs.units.get(str(inputs.y), '')}".strip()
        event, every = f"{PERIODS[limit.period]} above {value}", scores.iloc[-1]
        leads.append(f"For a {event}, {_judged(every['observed'] / every['n'], every['skill'])}.")
        words.append(
            f"Of {number(int(every['n']))} held-out {counted_in(limit.period)}, "
            f"{number(int(every['observed']))} were above {value}, and "
            f"{number(every['expected'])} were expected. The Brier score is "
            f"{number(every['brier'])}, and the base rate's is {number(every['base_brier'])}."
        )
        plots += [
            Plot(
                f"Reliability: {event}",
                "On the line, a probability is borne out as often as it says. A hollow point has "
                f"under {_FEW} {counted_in(limit.period)}.",
                partial(plot_reliability, result, limit.threshold, limit.period, client=client),
            ),
            Plot(
                f"Counts: {event}",
                "A point for each station, over the times that were tested.",
                partial(_plot_counts, result, limit, client),
            ),
        ]
        tables.append(Table(f"By station: {event}", scores.rename_axis("station"), True))
    note = (
        "The Brier score is the mean squared error of a probability. The base rate gives every "
        "period the share of exceedances that training had."
    )
    if not any(isinstance(model, ConditionalDSIL) for model in result.models):
        note += (
            " The probabilities are those of a default ConditionalDSIL on the same folds, not of "
            "the model in the other sections."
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

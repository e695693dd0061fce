"""The first section: whether the model beats the simple baselines, in plain words."""

from functools import partial

import numpy as np
import pandas as pd

from zsr_dask.report.model_plots import plot_baselines
from zsr_dask.report.parts import Options, Plot, Section, number
from zsr_dask.report.station_plots import plot_station_means
from zsr_dask.selection import summaries
from zsr_dask.selection.baselines import CONSTANT, INTERPOLATION, MODEL, NO_SIDE, baselines
from zsr_dask.selection.result import CrossValidationResult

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


def verdict(result: CrossValidationResult, options: Options) -> Section:
    table, client = baselines(result, options.client), options.client
    every, inputs = summaries.hourly(result, client).iloc[-1], result._setup.record.inputs
    rivals, units = table.columns.drop(MODEL), inputs.units.get(str(inputs.y), "")
    evidence = [
        f"Against {_NAMES[name]}, its squared error is {judge(table[MODEL], table[name])[1]}."
        for name in rivals
    ]
    return Section(
        "Verdict",
        headline(table),
        [
            " ".join(evidence),
            f"These figures come from {number(int(every['n']))} readings at "
            f"{number(len(summaries.stations(result, client)))} stations. Each was predicted by a "
            "model trained and tuned on no reading of that station, and on none of those times.",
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
            Plot(
                "Station means",
                "A station on the line has the right long-run level. A flat cloud means that the "
                "model does not tell high stations from low ones.",
                partial(plot_station_means, result, client=client),
            ),
        ],
    )

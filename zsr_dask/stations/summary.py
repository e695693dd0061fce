"""What a model with a station effect has learned: about places, and about the years."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from zsr_dask.data.features import hours_of
from zsr_dask.stations.effect import Effect, EffectFit, effect_of
from zsr_dask.stations.trend import YEAR
from zsr_dask.training.fitted import FittedModel

# A descriptor's effect is averaged over this many sites, and a summary prints this many.
_SITES, _SHOWN = 24, 12


@dataclass(frozen=True, repr=False)
class Summary:
    """What a model has learned about places. Print it, or read its tables.

    Attributes
    ----------
    shares : how the differences between sites' levels divide among the "descriptors", "position"
        and what is "unexplained". They sum to 1
    descriptors : a row for each descriptor, or each value of a category, the most relevant first
        `relevance` is its part of the descriptors' share. `effect` is the mean change in a site's
        level for one standard deviation more of it, or for being of that category, and `direction`
        says "higher" or "lower".
    biases : a row for each table of tubes that `update` has seen
        It has the count of its `sites` and of those `at_stations`, and the `bias` that has been
        corrected, with its 90% interval. With no tube at a station, the bias is taken for 0.
    units : those of `effect` and `bias`: "%" for an amount, and else the output's own
    """

    output: str
    sites: int
    shares: pd.Series
    descriptors: pd.DataFrame
    biases: pd.DataFrame
    units: str

    def __repr__(self) -> str:
        shares = ", ".join(f"{share:.0%} {part}" for part, share in self.shares.items())
        parts = [f"How {self.output} differs between {self.sites:,} measured sites: {shares}."]
        units = f", in {self.units}" if self.units else ""
        if len(self.descriptors):
            parts.append(
                f"Descriptors, and the effect of one standard deviation or of a category{units}:"
            )
            parts.append(self.descriptors.head(_SHOWN).round(2).to_string())
        if len(self.biases):
            parts += [f"The bias of each table of tubes{units}:", self.biases.round(2).to_string()]
        return "\n\n".join(parts)


def summary(model: FittedModel) -> Summary:
    """The `Summary` of one output."""
    effect, y = effect_of(model), str(model.inputs.y)
    places, evidence = effect.places, effect.places.evidence
    changes = _in_units(effect, _effects(effect))
    descriptors = pd.DataFrame(
        {"relevance": places.relevances[places.description.groups], "effect": changes},
        pd.Index(places.description.labels, name="descriptor"),
    ).assign(direction=np.where(changes < 0, "lower", "higher"))
    descriptors = descriptors.sort_values(["relevance", "effect"], ascending=False)

    (mean, deviation), rows = places.biases.T, evidence.measurements
    ends = _in_units(effect, mean + ndtri([[0.5], [0.05], [0.95]]) * deviation)
    others = rows.site >= evidence.measured.stations
    at_stations = evidence.biases[:, 2].astype(int)
    counts = [len(np.unique(rows.site[others & (rows.table == n)])) for n in range(len(mean))]
    biases = pd.DataFrame({"sites": counts, "at_stations": at_stations}).rename_axis("table")
    biases = biases.assign(**dict(zip(["bias", "lower", "upper"], ends, strict=True)))
    units = "%" if effect.ratio else model.inputs.units.get(y, "")
    return Summary(y, len(np.unique(rows.site)), places.shares.copy(), descriptors, biases, units)


def _in_units(effect: Effect, levels: np.ndarray) -> np.ndarray:
    return 100 * np.expm1(levels) if effect.ratio else levels


def _effects(effect: Effect) -> np.ndarray:
    """For each column of the description, the mean change in level that `Summary` describes."""
    description, sites = effect.places.description, effect.places.measured.sites
    points = description(sites[np.argsort(sites.labels)[:: -(-len(sites) // _SITES)]])
    changes = np.empty(len(description.labels))
    for column, label in enumerate(description.labels):
        more, less = points.descriptors.copy(), points.descriptors.copy()
        if label in description.names:
            more[:, column] += 0.5
            less[:, column] -= 0.5
        else:
            group = description.groups == description.groups[column]
            more[:, group], more[:, column] = description.low[group], description.high[column]
        high, low = (
            effect.places.levels.at(replace(points, descriptors=x))[0] for x in (more, less)
        )
        changes[column] = np.mean(high - low)
    return changes


def trend(model: FittedModel, level: float) -> xr.Dataset:
    """The result of `StationEffect.trend`, for one output."""
    effect, y = effect_of(model), str(model.inputs.y)
    if not isinstance(effect, EffectFit) or not effect.trend:
        raise ValueError(
            "This model has no trend. It needs a Problem whose times are dates, and a fit by this "
            "release."
        )
    first, last = pd.to_datetime(effect.trend.years[[0, -1]] * YEAR * 3600, unit="s")
    # A month that the record only touches, as one in another time zone does, is left out.
    day = min(pd.Timedelta("1D"), (last - first) / 2)
    months = pd.period_range(first + day, last - day, freq="M")
    start, end = (hours_of(edges.to_timestamp()) for edges in (months, months + 1))
    deviation = np.sqrt(effect.trend.variance(start, end))
    levels = (
        effect.trend.level((start + end) / 2)
        + ndtri((1 + np.array([[0], [-level], [level]])) / 2) * deviation
    )
    values = effect.at_level(np.array(effect.trend.usual), levels, 0 * levels)
    units = {"units": model.inputs.units[y]} if y in model.inputs.units else {}
    parts = zip(["prediction", "lower", "upper"], values, strict=True)
    return xr.Dataset(
        {name: ("time", part, units) for name, part in parts},
        {"time": months.to_timestamp()},
        {"level": level, "period": "month"},
    )

"""How well predictions agree with readings: the statistics of openair's modStats, and R²."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask._checks import listing, warn
from zsr_dask.cluster.executor import open_executor
from zsr_dask.cluster.passes import Consumer, submit_batches
from zsr_dask.data.periods import Periods, check_period
from zsr_dask.data.problem import as_grid
from zsr_dask.data.sites import DIMS
from zsr_dask.data.units import check_units

SCORES = ["n", "FAC2", "MB", "MGE", "NMB", "NMGE", "RMSE", "r", "COE", "IOA", "R2"]

Columns = dict[str, np.ndarray]


def scores(
    observed: xr.DataArray,
    predicted: xr.DataArray,
    period: str | None = None,
    *,
    min_coverage: float | None = None,
    timezone: str | None = None,
    client: Client | None = None,
) -> pd.DataFrame:
    """Score predictions against readings, as openair's modStats does.

    Parameters
    ----------
    observed, predicted : DataArrays over `target`, `time` or both, lazy or in memory
        They are matched by label, and a pair with a missing value is left out.
    period : {None, "hour", "day", "max8h", "month", "year"}
        None scores the values as they are. "max8h" scores each day's greatest 8-hour mean, and the
        others score means, over the paired times of each period in local standard time.
    min_coverage : the share of a period's times that must be paired
        None is the law's data capture: 75%, and for a year 85%.
    timezone : where days begin; by default the arrays' `timezone` attribute, or else UTC
    client : the cluster; by default the current client, or else this process

    Returns
    -------
    A row for each target, and a last one, "overall", that pools all pairs. The columns are n, FAC2,
    MB, MGE, NMB, NMGE, RMSE, r, COE, IOA and R2. A score that is undefined is NaN.

    Examples
    --------
    >>> observed, predicted = (xr.DataArray(v, dims="time") for v in ([1, 2, 6], [3, 2, 4]))
    >>> scores(observed, predicted).loc["overall", ["FAC2", "MB", "IOA"]].round(2).to_dict()
    {'FAC2': 0.67, 'MB': 0.0, 'IOA': 0.67}
    """
    check_period(period, min_coverage)
    pairs = pair(observed, predicted)
    time, zone = pairs.get_index("time"), timezone or pairs.attrs.get("timezone")
    (table,) = agreement(pairs, [Periods(period, time, zone, min_coverage=min_coverage)], client)
    return public_scores(table, period, min_coverage)


def public_scores(
    table: pd.DataFrame, period: str | None, min_coverage: float | None
) -> pd.DataFrame:
    """The columns of `agreement` that users get, with a warning of what could not be scored."""
    need = "the share of its times that the law asks for"
    need = need if min_coverage is None else f"{min_coverage:.0%} of its times"
    unscored = table.index[:-1][table["n"].iloc[:-1] == 0]
    if period and not table["n"].any():
        span = "day" if period == "max8h" else period
        warn(f"No {span} has pairs for {need}. Pass a lower min_coverage to score it anyway.")
    elif period == "year" and len(unscored):
        warn(
            f"At {len(unscored):,} of {len(table) - 1:,} stations, no year has pairs for {need}, "
            f"so they have no score: {listing(unscored, 4)}."
        )
    return table[SCORES].copy()


def pair(observed: xr.DataArray, predicted: xr.DataArray) -> xr.Dataset:
    """The two over the targets and times that they share, matched by label."""
    parts = [on_grid("observed", observed), on_grid("predicted", predicted)]
    expected, found = (str(array.attrs.get("units", "")) for array in (observed, predicted))
    check_units("predicted", expected, found, "observed")
    if len({part["time"].dtype.kind == "M" for part in parts}) > 1:
        raise ValueError("One of observed and predicted has dates, and the other a plain index.")
    pairs = xr.merge(parts, join="inner", combine_attrs="drop_conflicts")
    for dim in DIMS:
        if pairs.sizes[dim] == 0:
            ours, theirs = (listing(part.get_index(dim)[:2]) for part in parts)
            raise ValueError(
                f"observed and predicted share no {dim}: one begins {ours}, the other {theirs}. "
                "Give them the same labels."
            )
    return pairs


def on_grid(name: str, array: xr.DataArray) -> xr.Dataset:
    """A Dataset that has the array under this name, over (target, time), and its time zone."""
    if not isinstance(array, xr.DataArray):
        raise TypeError(f"{name} must be an xarray.DataArray, not a {type(array).__name__}.")
    if not set(array.dims) <= set(DIMS):
        raise ValueError(
            f"{name} is over {array.dims}. Rename or reduce its dimensions to 'target' and 'time'."
        )
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} does not hold numbers.")
    whole = array.expand_dims([dim for dim in DIMS if dim not in array.dims]).transpose(*DIMS)
    # A variable leaves its Dataset's attributes behind, so a store's times carry the zone too.
    stated = whole["time"].encoding | array.attrs
    zone = {key: value for key, value in stated.items() if key == "timezone"}
    return as_grid(whole.reset_coords(drop=True).to_dataset(name=name).assign_attrs(zone))


def scan(pairs: xr.Dataset, reduce: Consumer, client: Client | None) -> list[Any]:
    """What `reduce` makes of each batch of whole targets, in order.

    It gets floats, with NaN in every variable wherever one of them is missing.
    """
    variables = {str(name): array.variable for name, array in pairs.data_vars.items()}
    return reduce_batches(variables, partial(_complete, reduce), client)


def reduce_batches(
    variables: Mapping[str, xr.Variable], reduce: Consumer, client: Client | None
) -> list[Any]:
    """What `reduce` makes of each batch of whole targets of these variables, as they are."""
    with open_executor(client) as executor:
        executor, tasks = submit_batches(executor, variables, reduce)
        return executor.gather(tasks)


def _complete(reduce: Consumer, start: int, columns: Mapping[str, np.ndarray]) -> Any:
    for name in "observed", "predicted":
        if np.isinf(columns[name]).any():
            raise ValueError(f"Some {name} values are infinite. Make them NaN to leave them out.")
    missing = np.logical_or.reduce([np.isnan(values) for values in columns.values()])
    blank = np.where(missing, np.nan, 0.0)
    return reduce(start, {name: values + blank for name, values in columns.items()})


def agreement(
    pairs: xr.Dataset, averages: Sequence[Periods], client: Client | None
) -> list[pd.DataFrame]:
    """For each way of averaging, the scores with the values' means and range, in two passes."""
    batches = scan(pairs, partial(_first_pass, averages), client)
    sums = [pd.concat(parts, ignore_index=True) for parts in zip(*batches, strict=True)]
    totals = [_pooled(own) for own in sums]
    # Absolute deviations from the overall mean cannot be had before that mean is known.
    centres = [total["observed"] for total in totals]
    deviations = np.sum(scan(pairs, partial(_second_pass, averages, centres), client), axis=0)
    labels, overall = pairs.get_index("target"), "overall"
    while overall in labels:
        overall = f"({overall})"
    index = pd.Index([*labels, overall], name="target")
    return [
        _scores(pd.concat([own, pd.DataFrame([total | {"deviation": deviation}])]).set_axis(index))
        for own, total, deviation in zip(sums, totals, deviations, strict=True)
    ]


def _first_pass(averages: Sequence[Periods], start: int, columns: Columns) -> list[pd.DataFrame]:
    observed, predicted = columns["observed"], columns["predicted"]
    return [
        pair_sums(own.values(observed, start), own.values(predicted, start)) for own in averages
    ]


def _second_pass(
    averages: Sequence[Periods], centres: Sequence[float], start: int, columns: Columns
) -> list[float]:
    observed = (own.values(columns["observed"], start) for own in averages)
    return [np.nansum(np.abs(own - mean)) for own, mean in zip(observed, centres, strict=True)]


def pair_sums(observed: np.ndarray, predicted: np.ndarray) -> pd.DataFrame:
    """A row for each target. Squares are taken about its own means, which keeps their digits."""
    total = partial(np.nansum, axis=1)
    n = (~np.isnan(observed)).sum(axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        # Measured from one of the values, a constant series has exactly no spread.
        tops = [np.fmax.reduce(values, axis=1) for values in (observed, predicted)]
        o_mean, p_mean = (
            top + total(values - top[:, None]) / n
            for top, values in zip(tops, (observed, predicted), strict=True)
        )
        ratio = predicted / observed
    o, p, error = observed - o_mean[:, None], predicted - p_mean[:, None], predicted - observed
    return pd.DataFrame(
        {
            "n": n,
            "observed": o_mean,
            "predicted": p_mean,
            "least": np.fmin.reduce(np.fmin(observed, predicted), axis=1),
            "most": np.fmax(*tops),
            "oo": total(o * o),
            "pp": total(p * p),
            "op": total(o * p),
            "deviation": total(np.abs(o)),
            "absolute": total(np.abs(error)),
            "squared": total(error * error),
            # As in openair, 0 predicted for 0 is neither within a factor of two nor outside it.
            "ratios": (~np.isnan(ratio)).sum(axis=1),
            "within": ((ratio >= 0.5) & (ratio <= 2)).sum(axis=1),
        }
    )


def _pooled(sums: pd.DataFrame) -> dict[str, float]:
    n, total = sums["n"], sums.sum().to_dict()
    for name in "observed", "predicted":
        top = sums[name].max()
        total[name] = top + (n * (sums[name] - top)).sum() / max(total["n"], 1)
    o, p = (sums[name] - total[name] for name in ("observed", "predicted"))
    for name, between in ("oo", o * o), ("pp", p * p), ("op", o * p):
        total[name] += (n * between).sum()
    return total | {"least": sums["least"].min(), "most": sums["most"].max()}


def _scores(sums: pd.DataFrame) -> pd.DataFrame:
    n, bias = sums["n"], sums["predicted"] - sums["observed"]
    excess = sums["absolute"] / (2 * sums["deviation"])
    table = {
        "n": n.astype(int),
        "FAC2": sums["within"] / sums["ratios"],
        "MB": bias,
        "MGE": sums["absolute"] / n,
        "NMB": bias / sums["observed"],
        "NMGE": sums["absolute"] / (n * sums["observed"]),
        "RMSE": np.sqrt(sums["squared"] / n),
        "r": (sums["op"] / np.sqrt(sums["oo"] * sums["pp"])).clip(-1, 1),
        "COE": 1 - 2 * excess,
        "IOA": (1 - excess).where(excess <= 1, 1 / excess - 1).where(n > 1),
        "R2": 1 - sums["squared"] / sums["oo"],
        "spread": np.sqrt(sums["oo"] / n),
        **sums[["observed", "predicted", "least", "most"]],
    }
    return pd.DataFrame(table).replace([np.inf, -np.inf], np.nan)

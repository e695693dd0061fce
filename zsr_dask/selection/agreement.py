"""How well predictions agree with readings: the statistics of openair's modStats, and R²."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask._checks import warn
from zsr_dask.data.periods import MIN_COVERAGE, Periods, check_period
from zsr_dask.selection.pairs import pair, scan

SCORES = ["n", "FAC2", "MB", "MGE", "NMB", "NMGE", "RMSE", "r", "COE", "IOA", "R2"]

Columns = dict[str, np.ndarray]


def scores(
    observed: xr.DataArray,
    predicted: xr.DataArray,
    period: str | None = None,
    *,
    min_coverage: float = MIN_COVERAGE,
    timezone: str | None = None,
    client: Client | None = None,
) -> pd.DataFrame:
    """n, FAC2, MB, MGE, NMB, NMGE, RMSE, r, COE and IOA, as in openair's modStats, and R2.

    There is a row for each target, and a last one, "overall", that pools all pairs. A score that
    is undefined is NaN.

    Parameters
    ----------
    observed, predicted : DataArrays over `target`, `time` or both, lazy or in memory
        They are matched by label, and a pair with a missing value is left out.
    period : {None, "day", "year"}
        Score the values as they are, or their means over the paired times of each period.
    min_coverage : float
        The share of a period's times that must be paired for its mean to count.
    timezone : str
        Where days begin. By default the arrays' `timezone` attribute, or else UTC.
    client : the cluster; by default the current client, or else this process

    Examples
    --------
    >>> observed, predicted = (xr.DataArray(v, dims="time") for v in ([1, 2, 6], [3, 2, 4]))
    >>> scores(observed, predicted).loc["overall", ["FAC2", "MB", "IOA"]].round(2).to_dict()
    {'FAC2': 0.67, 'MB': 0.0, 'IOA': 0.67}
    """
    check_period(period, min_coverage)
    pairs = pair(observed, predicted)
    zone = timezone or pairs.attrs.get("timezone")
    means = (
        Periods(period, pairs.get_index("time"), zone, min_coverage=min_coverage)
        if period
        else None
    )
    (table,) = agreement(pairs, [means], client)
    return public_scores(table, period, min_coverage)


def public_scores(table: pd.DataFrame, period: str | None, min_coverage: float) -> pd.DataFrame:
    if period and not table["n"].any():
        warn(f"No {period} has pairs for {min_coverage:.0%} of its times. Lower min_coverage.")
    return table[SCORES].copy()


def agreement(
    pairs: xr.Dataset, averages: Sequence[Periods | None], client: Client | None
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


def _averaged(
    averages: Sequence[Periods | None], start: int, values: np.ndarray
) -> Iterator[np.ndarray]:
    return (values if own is None else own.values(values, start) for own in averages)


def _first_pass(
    averages: Sequence[Periods | None], start: int, columns: Columns
) -> list[pd.DataFrame]:
    both = (_averaged(averages, start, columns[name]) for name in ("observed", "predicted"))
    return list(map(_sums, *both))


def _second_pass(
    averages: Sequence[Periods | None], centres: Sequence[float], start: int, columns: Columns
) -> list[float]:
    observed = _averaged(averages, start, columns["observed"])
    return [np.nansum(np.abs(own - mean)) for own, mean in zip(observed, centres, strict=True)]


def _sums(observed: np.ndarray, predicted: np.ndarray) -> pd.DataFrame:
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
        "IOA": (1 - excess).where(excess <= 1, 1 / excess - 1),
        "R2": 1 - sums["squared"] / sums["oo"],
        "spread": np.sqrt(sums["oo"] / n),
        **sums[["observed", "predicted", "least", "most"]],
    }
    return pd.DataFrame(table).replace([np.inf, -np.inf], np.nan)

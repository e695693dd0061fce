"""What the plots show of a result's rows: small tables, each from one pass on the workers."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask._checks import unknown_name
from zsr_dask.analysis.record import NotSavedError
from zsr_dask.analysis.run import CrossValidationRun, out_of_fold_intervals
from zsr_dask.analysis.scores import Columns, agreement, scan
from zsr_dask.data.periods import group_sums, local_time
from zsr_dask.data.sites import check_coordinates, find_variable, usual_coordinates

CYCLES = {"hour": 24, "weekday": 7, "month": 12}
_BINS, _WINDOW = 60, 168
# Variables over `target` that by their name hold what people call a station.
_NAME = re.compile(r"(station|site|target)?[ _.-]?name", re.IGNORECASE)


def agreements(
    run: CrossValidationRun,
    periods: Sequence[str | None],
    min_coverage: float | None,
    client: Client | None,
) -> list[pd.DataFrame]:
    """For each period, the scores with the values' means and range. All share two passes."""
    rule = "in law" if min_coverage is None else f"at {min_coverage:g}"
    keys = [f"scores by {period} {rule}" if period else "scores" for period in periods]
    if new := {k: own for k, own in zip(keys, periods, strict=True) if k not in run._summaries}:
        averages = [run._periods(period, min_coverage) for period in new.values()]
        try:
            run._summaries.update(
                zip(new, agreement(run._pairs(client), averages, client), strict=True)
            )
        except NotSavedError:
            # Format 1 saved its default scores under the data capture of 75%.
            keys = [key.replace("in law", "at 0.75") if key in new else key for key in keys]
            if not {*keys} <= {*run._summaries}:
                raise
    return [run._summaries[key] for key in keys]


def hourly(run: CrossValidationRun, client: Client | None) -> pd.DataFrame:
    """The scores with the values' means and range. The last row is the overall one."""
    return agreements(run, [None], None, client)[0]


def names_in(data: xr.Dataset) -> dict[Any, str]:
    """Each target's name by its label, if a variable such as `name` or `station_name` holds it."""
    for key, variable in data.variables.items():
        if variable.dims == ("target",) and _NAME.fullmatch(str(key)):
            labels = data.get_index("target")
            given = pd.Series(variable.values, labels).fillna("").astype(str).str.strip()
            given = given.where(given != "", labels.astype(str))
            twice = given.duplicated(keep=False)
            return given.where(~twice, given + " (" + labels.astype(str) + ")").to_dict()
    return {}


def names(run: CrossValidationRun) -> dict[Any, str]:
    """The `names_in` the run's data. Stations that have none go by their labels."""

    def compute() -> pd.DataFrame:
        return pd.Series(names_in(run._setup.problem().data), dtype=object).to_frame("name")

    try:
        return run._summary("names", compute)["name"].to_dict()
    except NotSavedError:
        return {}


def stations(run: CrossValidationRun, client: Client | None) -> pd.DataFrame:
    """The rows of `hourly` for the targets that were tested."""
    return hourly(run, client).iloc[:-1].query("n > 0")


def unfamiliar(run: CrossValidationRun, client: Client | None) -> pd.Index:
    """The targets that lay outside the area of applicability of a fold that tested them."""

    def compute() -> pd.DataFrame:
        return run._pairs(client)["applicable"].to_series().to_frame()

    return run._summary("applicable", compute).query("not applicable").index


def density(run: CrossValidationRun, client: Client | None) -> pd.DataFrame:
    """Counts of pairs, by the centres of their observed (rows) and predicted (columns) bins."""

    def compute() -> pd.DataFrame:
        every = hourly(run, client).iloc[-1]
        # One wild reading must not squeeze the others into a corner.
        reach = 6 * every["spread"] + abs(every["MB"]) or np.inf
        span = np.clip(every["observed"] + np.array([-reach, reach]), every["least"], every["most"])
        edges = np.histogram_bin_edges(span, _BINS)
        counts = sum(scan(run._pairs(client), partial(_counts, edges), client))
        centres = (edges[1:] + edges[:-1]) / 2
        return pd.DataFrame(counts, centres, centres)

    return run._summary("density", compute)


def _counts(edges: np.ndarray, start: int, columns: Columns) -> np.ndarray:
    paired = ~np.isnan(columns["observed"])
    return np.histogram2d(columns["observed"][paired], columns["predicted"][paired], edges)[0]


def profiles(run: CrossValidationRun, target: Any, client: Client | None) -> pd.DataFrame:
    """Observed and predicted means by (cycle, step), at one target or with None at all."""

    def compute() -> pd.DataFrame:
        record = run._record
        local = local_time(pd.Index(record.time), record.timezone)
        steps = np.array([local.hour, local.day_of_week, local.month - 1], np.int8)
        pairs = run._pairs(client) if target is None else _at_station(run, target, None, client)
        count, *sums = np.sum(scan(pairs, partial(_cycle_sums, steps), client), axis=0)
        index = [(cycle, step) for cycle, size in CYCLES.items() for step in range(size)]
        means = np.transpose(sums / np.where(count > 0, count, np.nan))
        return pd.DataFrame(means, pd.MultiIndex.from_tuples(index), ["observed", "predicted"])

    return run._summary(f"profiles at {target!r}", compute)


def _cycle_sums(steps: np.ndarray, start: int, columns: Columns) -> np.ndarray:
    parts = ~np.isnan(columns["observed"]), columns["observed"], columns["predicted"]
    by_time = np.array([np.nansum(part, axis=0) for part in parts])
    return np.hstack(list(map(partial(group_sums, by_time), steps, CYCLES.values())))


def _position(run: CrossValidationRun, target: Any) -> int:
    if target not in (labels := pd.Index(run._record.targets)):
        raise unknown_name("target", target, labels)
    return int(labels.get_loc(target))


def _at_station(
    run: CrossValidationRun, target: Any, level: float | None, client: Client | None
) -> xr.Dataset:
    """One station's pairs, with their `lower` and `upper` if a level is given."""
    at = _position(run, target)
    if level is None or level == run._kept.get("level"):
        return run._pairs(client, level).isel(target=[at])
    bounds = out_of_fold_intervals(run, level, None, client, at).rename(prediction="predicted")
    return bounds.assign(observed=run._pairs(client)["observed"].variable[[at]])


def coverage(run: CrossValidationRun, level: float, client: Client | None) -> pd.DataFrame:
    """For each tested target: its readings `n`, the share `covered`, and the mean `width`."""

    def compute() -> pd.DataFrame:
        pairs = run._pairs(client, level)
        n, inside, width = np.hstack(scan(pairs, _covered, client))
        table = pd.DataFrame({"n": n, "covered": inside, "width": width}, pairs.get_index("target"))
        table[["covered", "width"]] = table[["covered", "width"]].div(table["n"], axis=0)
        return table[table["n"] > 0]

    return run._summary(f"coverage at {level:g}", compute)


def _covered(start: int, columns: Columns) -> np.ndarray:
    observed, lower, upper = (columns[name] for name in ("observed", "lower", "upper"))
    parts = ~np.isnan(observed), (lower <= observed) & (observed <= upper), upper - lower
    return np.array([np.nansum(part, axis=1) for part in parts])


def series(
    run: CrossValidationRun,
    target: Any,
    start: Any,
    level: float | None,
    client: Client | None,
) -> pd.DataFrame:
    """168 steps at one target, by UTC time: from `start`, or else those with the most pairs."""

    def compute() -> pd.DataFrame:
        pairs = _at_station(run, target, level, client)
        if not pairs.get_index("time").is_monotonic_increasing:
            pairs = pairs.sortby("time")
        time = pairs.get_index("time")
        first = None if start is None else int(time.searchsorted(start))
        ((at, columns),) = scan(pairs, partial(_window, first, time.dtype.kind == "M"), client)
        return pd.DataFrame(columns, time[at])

    return run._summary(f"series at {target!r} from {start} at {level}", compute)


def _window(
    first: int | None, dated: bool, start: int, columns: Columns
) -> tuple[np.ndarray, Columns]:
    paired = ~np.isnan(columns["observed"][0])
    if not dated:
        # A plain index is dealt row by row, so its test rows are shown without the gaps.
        at = np.flatnonzero(paired)
        at = at[at >= (first or 0)][:_WINDOW]
    else:
        if first is None:
            counts = np.convolve(paired, np.ones(min(_WINDOW, len(paired)), int), "valid")
            fullest = np.flatnonzero(counts == counts.max())
            first = fullest[len(fullest) // 2]
        at = np.arange(first, min(first + _WINDOW, len(paired)))
    return at, {name: values[0, at] for name, values in columns.items()}


def places(
    run: CrossValidationRun, coordinates: Sequence[str] | None, client: Client | None
) -> pd.DataFrame:
    """Two columns of coordinates for the targets that have them. Empty if none are known."""
    if coordinates is not None:
        check_coordinates(coordinates)

    def compute() -> pd.DataFrame:
        data = run._setup.problem(client).data
        names = coordinates or usual_coordinates(data)[0]
        for name in names:
            variable = find_variable(data, name)
            if variable.dims != ("target",) or variable.dtype.kind not in "iuf":
                raise ValueError(f"The coordinate {name!r} must be one number for each target.")
        table = pd.DataFrame({name: data[name].values for name in names}, data.get_index("target"))
        return table[np.isfinite(table).all(axis=1) & bool(names)]

    return run._summary(f"places by {coordinates and tuple(coordinates)}", compute)


def is_geographic(table: pd.DataFrame) -> bool:
    """Whether these `places` are longitudes and latitudes."""
    return "lat" in table.columns[1].casefold() and bool((table.abs() <= [360, 90]).all(axis=None))

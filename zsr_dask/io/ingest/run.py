"""`ingest`, and the meaning of its arguments."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from distributed import Client

from zsr_dask._checks import check_timezone
from zsr_dask.cluster.runner import open_runner
from zsr_dask.data.periods import MIN_COVERAGE
from zsr_dask.io.ingest.job import Job
from zsr_dask.io.ingest.options import (
    Duplicates,
    Options,
    as_list,
    as_renaming,
    step_seconds,
)
from zsr_dask.io.ingest.sites import read_site_table
from zsr_dask.io.ingest.sources import expand
from zsr_dask.io.ingest.summary import IngestSummary, IngestWarning, Tally
from zsr_dask.io.store.repository import StorePath, locate
from zsr_dask.io.store.schema import OnConflict
from zsr_dask.io.store.transaction import transaction

Names = str | Sequence[str]


def ingest(
    files: Any,
    store: StorePath,
    *,
    sites: Any = None,
    site_column: str | None = None,
    side: Names | None = None,
    target: Names = "station",
    target_name: str | None = None,
    target_pattern: str | None = None,
    shared: bool = False,
    time: Names = "time",
    timezone: str | None = None,
    clock: str | None = None,
    dayfirst: bool | None = None,
    hour_ending: bool = False,
    variables: Names | Mapping[Any, str] | None = None,
    variable: str | None = None,
    value: str | None = None,
    wide: str | None = None,
    hours: Names | None = None,
    units: Mapping[str, str] | str | None = None,
    missing: Any = None,
    flag: Names | None = None,
    valid: Any = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    step: str | None = None,
    min_coverage: float = MIN_COVERAGE,
    wind: Sequence[str] | None = None,
    duplicates: Duplicates = "error",
    append: bool = False,
    on_conflict: OnConflict = "error",
    client: Client | None = None,
    progress: bool = True,
) -> IngestSummary:
    """Read station files into a store, all or nothing, and say what was kept and dropped.

    Parameters
    ----------
    files
        A path, folder, glob, fsspec URL or DataFrame, or a list of them. CSV (also gzip and
        zip), Parquet, Excel and CF time-series NetCDF are told apart by their endings.
    store
        A local path or an s3:// URL.
    sites, site_column
        A table with a row of side information for each site, and its column of names if that
        differs from `target`. It must list every station that has readings.
    side
        The columns to keep as side information, from the site table or from the readings.
    target
        The column that names the station. Several are joined by hyphens.
    target_name, target_pattern, shared
        For files with no such column: the station's name; a regular expression whose first
        group finds it in the file's name or title; or True for one series shared by all sites.
    time
        The column of stamps; or date and time; or year, month, day, hour and minute.
    timezone, clock
        The stations' zone, which the store records, and the zone that the stamps are written
        in if that differs. Stamps with offsets need neither.
    dayfirst
        Whether 01/02/2020 is in February. Needed only if the file cannot settle it.
    hour_ending
        Whether stamps mark the end of their period. They are then moved to its start.
    variables
        The variables (in a wide file of one variable, the stations) to keep, or
        a mapping from their names in the files to new names.
    variable, value
        Long layout: the columns with each row's variable and its reading.
    wide
        Wide layout, a column for each station: the variable that they hold, or the column
        that names it.
    hours
        A row for each day: the hour columns, as a list or a pattern such as "H??".
    units
        The units of each variable, or the column that holds them.
    missing
        Numbers and words that mark a gap, beyond the usual spellings.
    flag, valid
        The validity columns, as names or a pattern, and the flags of readings to keep.
    encoding, decimal
        The text's encoding, and its decimal mark if the file cannot settle it.
    step, min_coverage, wind
        Average onto a step such as "1h", where this fraction of it has readings. `wind` names
        a speed and a direction to average as one vector.
    duplicates
        For different readings at one time: "error", "first", "last" or "mean".
    append, on_conflict
        Add to the store if it exists. For a reading that differs from the stored one:
        "error", "keep" or "replace".
    """
    sources, tally, table = expand(files), Tally(), None
    timezone = _zone_of_frames(sources) if timezone is None else check_timezone(timezone)
    clock = None if clock is None else check_timezone(clock)
    options = Options(
        target=as_list(target),
        target_name=None if target_name is None else str(target_name),
        target_pattern=target_pattern,
        shared=shared,
        time=as_list(time),
        clock=clock or timezone,
        dayfirst=dayfirst,
        hour_ending=hour_ending,
        variables=as_renaming(variables),
        variable=variable,
        value=value,
        wide=wide,
        hours=as_list(hours),
        side=as_list(side),
        units={} if isinstance(units, str) else dict(units or {}),
        unit_column=units if isinstance(units, str) else None,
        missing=as_list(missing),
        flag=as_list(flag),
        valid=as_list(valid),
        encoding=encoding,
        decimal=decimal,
        duplicates=duplicates,
        step=step_seconds(step),
        min_coverage=min_coverage,
        wind=as_list(wind),
    )
    if sites is not None:
        table = read_site_table(
            sites,
            as_list(site_column) or options.target,
            side=options.side,
            encoding=encoding,
            decimal=decimal,
            missing=options.missing,
            tally=tally,
        )
    with open_runner(client) as runner, transaction(locate(store), append, on_conflict) as write:
        summary = Job(runner, write, options, timezone, tally, progress).run(sources, table)
    for message in summary.warnings:
        warnings.warn(message, IngestWarning, stacklevel=2)
    return summary


def _zone_of_frames(sources: Sequence[Any]) -> str | None:
    """The named zone that the DataFrames' times are in, if they agree on one."""
    frames = [
        source.head(0).reset_index(allow_duplicates=True)
        for source in sources
        if isinstance(source, pd.DataFrame)
    ]
    zones = {str(kind.tz) for frame in frames for kind in frame.dtypes if hasattr(kind, "tz")}
    return zones.pop() if len(zones) == 1 and "/" in min(zones) else None

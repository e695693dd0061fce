"""`ingest`, and the meaning of its arguments."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from distributed import Client

from zsr_dask.cluster.runner import open_runner
from zsr_dask.data.periods import MIN_COVERAGE
from zsr_dask.io.ingest.job import Job
from zsr_dask.io.ingest.options import Duplicates, as_list, read_arguments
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
    source: str | None = None,
    sites: Any = None,
    site_column: str | None = None,
    side: Names | None = None,
    target: Names | None = None,
    target_name: str | None = None,
    target_pattern: str | None = None,
    shared: bool = False,
    time: Names | None = None,
    timezone: str | None = None,
    clock: str | None = None,
    dayfirst: bool | None = None,
    hour_ending: bool | None = None,
    variables: Names | Mapping[Any, str] | None = None,
    variable: str | None = None,
    value: str | None = None,
    wide: str | None = None,
    hours: Names | None = None,
    skip: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    units: Mapping[str, str] | str | None = None,
    missing: Any = None,
    replace: Mapping[Any, Any] | None = None,
    valid_range: Mapping[str, tuple[float | None, float | None]] | None = None,
    directions: Names | Mapping[str, bool] | None = None,
    flag: Names | None = None,
    valid: Any = None,
    encoding: str | None = None,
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
        zip), Parquet, Excel and CF time-series NetCDF are told apart by their endings. With no
        files, `timezone`, `units` and `directions` say what the readings in the store are.
    store
        A local path or an s3:// URL.
    source
        Who published the files: "uk-air", "eea", "openaq", "epa", "madrid", "ndbc", "stateair" or
        "uci-air-quality". It sets the arguments that their files need. Any that you pass wins.
    sites, site_column
        A table with a row of side information for each site, and its column of names if that
        differs from `target`. It must list every station that has readings.
    side
        The columns to keep as side information, from the site table or from the readings.
    target
        The column that names the station, by default "station". Several are joined by hyphens.
    target_name, target_pattern, shared
        For files with no such column: the station's name; a regular expression whose first
        group finds it in the file's name or title; or True for one series shared by all sites.
    time
        The column of stamps, by default "time"; or date and time; or year, month, day, hour and
        minute.
    timezone, clock
        The stations' zone, which the store records, and the zone that the stamps are written
        in if that differs. Stamps with offsets, or a column of zones, need neither.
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
    skip
        Rows to leave out, by the values in their columns, such as {"AggType": "day"}. A row must
        fit every column of the mapping, or of one in a list of mappings.
    units
        The units of each variable, or the column that holds them.
    missing
        Numbers and words that mark a gap, beyond the usual spellings and negative codes such as
        -999: a list for every column, or a mapping such as {"wd": [999]}.
    replace
        The numbers that words stand for, such as {"NR": 0, "<5": 2.5}, or for one column
        {"rain": {"NR": 0}}.
    valid_range
        The lowest and highest possible values, such as {"humidity": (0, 100)}. Others become gaps.
        None leaves an end open. A value such as 9999 within a closed end is a reading.
    directions
        The variables that are directions in degrees, beyond those whose names or attributes say
        so. A mapping such as {"DIR": False} says that one is not.
    flag, valid
        The validity columns, as names or a pattern, and the flags of readings to keep.
    encoding, decimal
        The text's encoding, by default UTF-8, and its decimal mark if the file cannot settle it.
    step, min_coverage, wind
        Average onto a step such as "1h", where this fraction of it has readings. `wind` names
        a speed and a direction to average as one vector.
    duplicates
        For different readings at one time: "error", "first", "last" or "mean".
    append, on_conflict
        Add to the store if it exists. For a reading that differs from the stored one:
        "error", "keep" or "replace".
    client, progress
        The Dask client whose workers read and write, by default the current one or else this
        process; and whether to show progress bars.

    Returns
    -------
    IngestSummary
        The rows and readings that were read, kept and dropped, and why. It prints as a report.

    Examples
    --------
    >>> import tempfile
    >>> rows = pd.DataFrame({"station": "Alder", "time": ["2024-05-01 08:00", "2024-05-01 09:00"]})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     print(ingest(rows.assign(NO2=[21.5, -999]), f"{folder}/air.zarr", timezone="UTC"))
    Files: 1
    Rows: 2 read, 2 kept, 0 dropped
    Readings: 1 added, 1 dropped (1 coded -999)
    """
    layouts = read_arguments(source, locals())
    sources, tally, table, options = expand(files), Tally(), None, layouts[0]
    timezone = options.timezone or _zone_of_frames(sources)
    if sites is not None:
        table = read_site_table(sites, as_list(site_column) or options.target, options, tally)
    with open_runner(client) as runner, transaction(locate(store), append, on_conflict) as write:
        summary = Job(runner, write, layouts, timezone, tally, progress).run(sources, table)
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

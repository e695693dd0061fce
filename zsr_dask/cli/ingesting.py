"""The command that reads station files into a store."""

import re
import warnings
from functools import partial
from typing import Annotated, Any, cast

import typer

from zsr_dask.cli.options import Scheduler, Workers


def _option(panel: str, help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, show_default=False)


_sites, _time, _layout, _values, _store = (
    partial(_option, panel) for panel in ["Stations", "Time", "Layout", "Values", "Store"]
)
_SOURCES = "uk-air, eea, openaq, epa, madrid, ndbc, open-meteo, stateair, uci-air-quality"
Text = str | None
Several = list[str] | None


def _split(given: Several) -> list[str]:
    """An option may be repeated, or list its values between commas."""
    return [part.strip() for text in given or () for part in text.split(",")]


def _pairs(given: Several) -> dict[str, str]:
    halves = (text.partition("=") for text in _split(given))
    return {old.strip(): (new or old).strip() for old, _, new in halves}


def _by_column(option: str, given: Several) -> dict[str, list[str]]:
    """Marks such as -999 for every column, and such as wd=999 for one."""
    marks: dict[str, list[str]] = {}
    for text in given or ():
        name = "*"
        # A comma between digits is the decimal mark in a word such as <0,5.
        for part in re.split(r"(?<!\d),|,(?!\d)", text):
            if re.match(r"[^<>=]+=", part):
                name, _, part = part.partition("=")
            if re.fullmatch(r"[-+]?[\d.]+(,[\d.]+)+", part := part.strip()):
                raise ValueError(
                    f"In {option}, {part} may be one number or several. Repeat {option} for each "
                    "number, and write a decimal mark as a point."
                )
            marks.setdefault(name.strip(), []).append(part)
    return marks


def _replacements(given: Several) -> dict[str, dict[str, str]]:
    swaps: dict[str, dict[str, str]] = {}
    for text in given or ():
        if not (match := re.fullmatch(r"(?:([^:]+):)?(.*)=(.+)", text)):
            raise ValueError(f"--replace takes WORD=NUMBER or COLUMN:WORD=NUMBER, not {text!r}.")
        swaps.setdefault(match[1] or "*", {})[match[2]] = match[3]
    return swaps


def _ranges(given: Several) -> dict[str, Any]:
    ranges = {}
    for text in given or ():
        if not (match := re.fullmatch(r"(.+)=([^,:]*)[,:]([^,:]*)", text)):
            raise ValueError(
                f"--valid-range takes VARIABLE=LOW,HIGH, such as RH=0,100, not {text!r}."
            )
        ranges[match[1].strip()] = match[2].strip() or None, match[3].strip() or None
    return ranges


def ingest(
    ctx: typer.Context,
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="[FILES]... STORE", help="Files, folders, globs or URLs; then the store."
        ),
    ],
    source: Annotated[Text, _layout(f"Who published the files: {_SOURCES}.")] = None,
    sites: Annotated[Text, _sites("Site table: a row of side information per site.")] = None,
    site_column: Annotated[Text, _sites("Its column of names, if not --target.")] = None,
    side: Annotated[Several, _sites("Columns to keep as side information.")] = None,
    target: Annotated[Several, _sites("Column naming the station (default: station).")] = None,
    target_name: Annotated[Text, _sites("The station, if no column names it.")] = None,
    target_pattern: Annotated[Text, _sites("Regex finding it in the file's name or title.")] = None,
    shared: Annotated[bool, _sites("One series for all sites.", "--shared")] = False,
    time: Annotated[Several, _time("Column, or columns such as date,hour (default: time).")] = None,
    timezone: Annotated[Text, _time("The stations' zone, such as Europe/Madrid.")] = None,
    clock: Annotated[Text, _time("Zone of the stamps, if not --timezone.")] = None,
    dayfirst: Annotated[
        bool | None, _time("Order in 01/02/2020.", "--dayfirst/--monthfirst")
    ] = None,
    hour_ending: Annotated[
        bool | None, _time("Stamps end their period.", "--hour-ending/--hour-beginning")
    ] = None,
    step: Annotated[Text, _time("Average onto this step, such as 1h.")] = None,
    min_coverage: Annotated[float, _time("Share of a step with readings.")] = 0.75,
    wind: Annotated[Several, _time("SPEED,DIRECTION to average as a vector.")] = None,
    variables: Annotated[Several, _layout("Variables to keep: NAME or OLD=NEW.")] = None,
    variable: Annotated[Text, _layout("Long: the column naming the variable.")] = None,
    value: Annotated[Text, _layout("Long: the column of readings.")] = None,
    wide: Annotated[Text, _layout("A column per station: their variable, or its column.")] = None,
    hours: Annotated[Several, _layout("A row per day: the hour columns, such as 'H??'.")] = None,
    units: Annotated[Several, _values("VARIABLE=UNITS, or the column of units.")] = None,
    skip: Annotated[Several, _layout("Rows to leave out: COLUMN=VALUE. Repeatable.")] = None,
    missing: Annotated[Several, _values("A mark for a gap, or COLUMN=MARK. Repeatable.")] = None,
    replace: Annotated[Several, _values("WORD=NUMBER, or COLUMN:WORD=NUMBER. Repeatable.")] = None,
    valid_range: Annotated[Several, _values("VARIABLE=LOW,HIGH. Repeatable.")] = None,
    directions: Annotated[Several, _values("Directions: NAME, or NAME=no if it is none.")] = None,
    flag: Annotated[Several, _values("Validity columns.")] = None,
    valid: Annotated[Several, _values("Flags of the readings to keep.")] = None,
    encoding: Annotated[Text, _values("Text encoding (default: utf-8).")] = None,
    decimal: Annotated[Text, _values("Decimal mark, if the file cannot settle it.")] = None,
    duplicates: Annotated[str, _values("If they differ: error, first, last or mean.")] = "error",
    append: Annotated[bool, _store("Add to the store if it exists.", "--append")] = False,
    on_conflict: Annotated[
        str, _store("If it holds another value: error, keep, replace, replace-span (gaps too).")
    ] = "error",
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Read station files into a store."""
    from zsr_dask._files import filesystem
    from zsr_dask.cli.advice import in_words_of
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.io.ingest import ingest as ingest_files
    from zsr_dask.io.ingest.files import File, expand
    from zsr_dask.io.ingest.summary import IngestWarning

    *files, store = paths
    if not files and not (sites or timezone or clock or units or directions):
        raise ValueError("Name the files to read, and then the store.")
    found = [file for file in expand([*files, *filter(None, [sites])]) if isinstance(file, File)]
    nbytes = sum((file.system or filesystem(file.path)[0]).size(file.path) or 0 for file in found)
    with connect_for(nbytes, scheduler, workers) as client, warnings.catch_warnings():
        warnings.simplefilter("ignore", IngestWarning)  # The summary repeats them.
        summary = ingest_files(
            files,
            store,
            source=source,
            sites=sites,
            site_column=site_column,
            side=_split(side) or None,
            target=_split(target) or None,
            target_name=target_name,
            target_pattern=target_pattern,
            shared=shared,
            time=_split(time) or None,
            timezone=timezone,
            clock=clock,
            dayfirst=dayfirst,
            hour_ending=hour_ending,
            variables=_pairs(variables) or None,
            variable=variable,
            value=value,
            wide=wide,
            hours=_split(hours) or None,
            units=units[0] if units and "=" not in units[0] else _pairs(units),
            skip=[{name: cells} for name, cells in _by_column("--skip", skip).items()] or None,
            missing=_by_column("--missing", missing) or None,
            replace=_replacements(replace),
            valid_range=_ranges(valid_range),
            directions={
                name: answer.casefold() not in ("no", "false", "0")
                for name, answer in _pairs(directions).items()
            },
            flag=_split(flag) or None,
            valid=_split(valid) or None,
            encoding=encoding,
            decimal=decimal,
            step=step,
            min_coverage=min_coverage,
            wind=_split(wind) or None,
            duplicates=cast(Any, duplicates),
            append=append,
            on_conflict=cast(Any, on_conflict),
            client=client,
        )
    typer.echo(in_words_of(str(summary), ctx.command.params))

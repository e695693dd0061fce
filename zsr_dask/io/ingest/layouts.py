"""What each column of a table is for, in any layout."""

import re
from dataclasses import dataclass

from zsr_dask._checks import listing, unknown_name
from zsr_dask.io.ingest.options import Options, lookup, matches
from zsr_dask.io.ingest.sheet import (
    Sheet,
    fold,
    languages,
    short_forms,
    split_units,
    station_in,
    stations_in_title,
)
from zsr_dask.io.ingest.titles import Title

_UNITS = re.compile(r"(?:(.*)[ _.])?(?:units?|uom)|units?[ _]?of[ _]?measure(?:ment)?")
_FLAGS = re.compile(r"(.*[ _.])?(validity|valid|flags?|qc|qc name|qa)")
# A header such as "RANDWICK NO2 1h average", as New South Wales writes them.
_AVERAGED = re.compile(
    r"(?P<station>.+) (?P<variable>\S+) (\d+ ?(h|hr|hour|min)|hourly|daily|monthly|annual|yearly)"
    r"(?P<run> rolling| running)? (average|mean)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Columns:
    target: list[int]
    variable: int | None
    # Each column of readings and its name: a variable's, or in the wide layout a station's.
    values: dict[int, str]
    hours: dict[int, int]
    flag_of: dict[int, int]
    unit_of: dict[int, int]
    status_of: dict[int, int]  # cells such as "V ugm-3", which may end in the units
    side: dict[int, str]
    # The station of each column of readings, where the title or the file's name gives it.
    station_of: dict[int, str]
    renamed: dict[str, str]  # the stations' names, where the rows only number them
    units: str | None  # those in the title, for readings that have no others
    totals: frozenset[str]  # the variables whose stamps end their period, unlike the others'
    unnamed: list[int]
    unused_flags: list[int]


def storable(name: str) -> str:
    """A variable's name without its units, its markup, and slashes, which zarr reads as folders."""
    return re.sub(r"[/\\]", "_", re.sub("(?i)</?su[bp]>", "", split_units(name)[0]))


def assign(sheet: Sheet, options: Options, time: list[int], title: Title) -> Columns:
    """Give each column its part. `time` lists those that hold the stamps and their zone."""
    target = [sheet.column(name) for name in options.target_columns]
    if options.named_by_position and title.key is not None:
        target = [title.key]
    variable = sheet.column(options.variable) if options.variable else None
    if options.wide and sheet.find(options.wide) not in time:
        variable = sheet.find(options.wide)
    flags, units = _matching(sheet, options.flag), _unit_columns(sheet, options)
    side = _side_columns(sheet, options)
    skipping = [sheet.find(name) for rule in options.skip for name in rule]
    key = title.key if options.modelled else None
    taken = {*time, *target, variable, *flags, *units, *side, *skipping, key}
    free = [column for column, name in enumerate(sheet.names) if name and column not in taken]
    hours = {c: _hour(sheet, c) for c in _matching(sheet, options.hours) if c not in taken}
    flag_like = _flag_like(sheet, free, hours)
    values, owners = _reading_columns(sheet, options, free, flag_like, hours, variable)
    # In these layouts one column of units, or one row of the title, is for all the readings.
    one_unit = any([options.value, hours, options.wide, options.unit_column, options.readings])
    statuses = [at for at, name in enumerate(sheet.names) if fold(name) == "status"]
    renamed = _names_by_position(sheet, title) if options.named_by_position else {}
    return Columns(
        target=target,
        variable=variable,
        values=values,
        hours=hours,
        flag_of=_flag_columns(sheet, owners, flags, hours),
        unit_of=_beside(sheet, owners, units, whole_row=one_unit),
        status_of=_beside(sheet, owners, statuses, whole_row=False),
        side=side,
        station_of=dict.fromkeys(values, min(renamed.values()))
        if renamed and not target
        else _stations(sheet, options, owners, sorted({*owners, *values})),
        renamed=renamed,
        units=title.units if one_unit else None,
        totals=_totals(sheet, options, values),
        unnamed=[column for column, name in enumerate(sheet.names) if not name],
        unused_flags=[] if flags else flag_like,
    )


def _side_columns(sheet: Sheet, options: Options) -> dict[int, str]:
    side = {c: sheet.names[c] for name in options.side if (c := sheet.find(name)) is not None}
    side |= {c: new for old, new in options.positions.items() if (c := sheet.find(old)) is not None}
    return side | {column: sheet.names[column] for column in sheet.side}


def _flag_like(sheet: Sheet, free: list[int], hours: dict[int, int]) -> list[int]:
    """The columns that look like validity flags, by their names or by following each hour."""
    columns = [column for column in free if _FLAGS.fullmatch(fold(sheet.names[column]))]
    if hours and len(free) >= 2 * len(hours):
        columns += [column + 1 for column in hours if column + 1 in set(free) - set(hours)]
    return columns


def _flag_columns(
    sheet: Sheet, owners: list[int], flags: list[int], hours: dict[int, int]
) -> dict[int, int]:
    flag_of = _beside(sheet, owners, flags, whole_row=True)
    if flags and (bare := [sheet.names[column] for column in hours if column not in flag_of]):
        raise ValueError(f"{sheet.source}: {listing(bare)} has no flag, as the other hours have.")
    return flag_of


def _reading_columns(
    sheet: Sheet,
    options: Options,
    free: list[int],
    flag_like: list[int],
    hours: dict[int, int],
    variable: int | None,
) -> tuple[dict[int, str], list[int]]:
    """The columns of readings with their names, and the columns that may have a flag or units."""
    if options.value or hours:
        values = dict.fromkeys([sheet.column(options.value)] if options.value else hours, "")
        return values, sorted(values)
    if options.wide:
        values = _wide_columns(sheet, options, free, named_in_rows=variable is not None)
    else:
        values = _tidy_columns(sheet, options, free)
    if not values:
        asked = f"none of {listing(options.variables)}" if options.variables else "no readings"
        names = listing(filter(None, sheet.names), 30)
        raise ValueError(f"{sheet.source} has {asked}. Its columns are {names}.")
    # A flag or a unit may belong to a column that was not asked for, but not to a status.
    owners = [c for c in free if c not in flag_like and fold(sheet.names[c]) != "status"]
    return values, owners or sorted(values)


def _tidy_columns(sheet: Sheet, options: Options, free: list[int]) -> dict[int, str]:
    """The variable in each column that is to be read."""
    if options.readings and not any(map(sheet.find_all, options.variables)):
        free = _matching(sheet, [options.readings])
    chosen = {c: options.stored_name(sheet.names[c]) for c in free}
    if options.variables:
        chosen = (chosen if options.names else {}) | _picked(sheet, options)
    return {column: storable(name) for column, name in chosen.items() if name}


def _picked(sheet: Sheet, options: Options) -> dict[int, str]:
    return {c: new for old, new in options.variables.items() for c in sheet.find_all(old)}


def _wide_columns(
    sheet: Sheet, options: Options, free: list[int], named_in_rows: bool
) -> dict[int, str]:
    """The station in each column that is to be read."""
    stations = {column: split_units(sheet.names[column])[0] for column in free}
    if named_in_rows:
        return stations
    stations = _stations_measuring(sheet.source, stations, str(options.wide))
    if not options.variables:
        return stations
    asked = {c: new for c, name in stations.items() if (new := lookup(options.variables, name))}
    return asked | {c: split_units(new)[0] for c, new in _picked(sheet, options).items()}


def _stations_measuring(source: str, headers: dict[int, str], variable: str) -> dict[int, str]:
    """The station of each column of a variable, where the headers name their variables too.

    >>> headers = {1: "ROZELLE NO2 1h average", 2: "ROZELLE NO 1h average", 3: "BRINGELLY NO2"}
    >>> _stations_measuring("", headers, "no2")
    {1: 'ROZELLE', 3: 'BRINGELLY'}
    """
    averaged = {c: m for c, header in headers.items() if (m := _AVERAGED.fullmatch(header))}
    ending = re.compile(rf"(.+?)[ _:-]+{re.escape(split_units(variable)[0])}", re.IGNORECASE)
    stations = {}
    for column, header in headers.items():
        parts = averaged.get(column)
        if match := ending.fullmatch(
            f"{parts['station']} {parts['variable']}" if parts else header
        ):
            stations[column] = match[1]
    if averaged and not stations:
        offered = sorted({parts["variable"] for parts in averaged.values()})
        if len(offered) > 1:
            raise ValueError(f"{source}, in wide=: {unknown_name('variable', variable, offered)}")
        stations = {column: parts["station"] for column, parts in averaged.items()}
    others = [header for column, header in headers.items() if column not in stations]
    prefixes = tuple(fold(name) + mark for name in stations.values() for mark in " _:-")
    # One station may merely end in the word, as "Mount Wind" does.
    if others and not averaged and not any(fold(other).startswith(prefixes) for other in others):
        return headers
    plain = {c: name for c, name in stations.items() if not (c in averaged and averaged[c]["run"])}
    return plain or stations


def _totals(sheet: Sheet, options: Options, values: dict[int, str]) -> frozenset[str]:
    """The variables whose stamps end their period, where a source has some that do."""
    headers = {
        name: fold(split_units(sheet.names[c])[0]).replace(" ", "_") for c, name in values.items()
    }
    pattern = options.totals
    return frozenset(n for n, text in headers.items() if pattern and re.fullmatch(pattern, text))


def _names_by_position(sheet: Sheet, title: Title) -> dict[str, str]:
    names = title.names_by_position()
    if not names or (len(names) > 1 and title.key is None):
        raise ValueError(
            f"{sheet.source} does not say above its header where its readings are. Name their "
            "station with target_name=, or its column with target=."
        )
    return names


def _stations(
    sheet: Sheet, options: Options, readings: list[int], chosen: list[int]
) -> dict[int, str]:
    """The station of each column in `chosen`, where no cell in its rows names one."""
    pattern = options.target_pattern
    if not pattern:
        return dict.fromkeys(chosen, (options.target_name or "").strip())
    if name := station_in(sheet.holders, pattern):
        return dict.fromkeys(chosen, name)
    if not (rows := stations_in_title(sheet.title, pattern)):
        raise ValueError(
            f"{sheet.source}: target_pattern={pattern!r} matches neither the file's name nor its "
            "title rows."
        )
    names = rows[0]
    row = next(
        row for row in sheet.title if all(n in "".join(row[c : c + 1]) for c, n in names.items())
    )
    above = {column: name for column, name in names.items() if column >= readings[0]}
    first = min(names)
    if len(names) == 1 and above and row[first] == names[first]:
        # A pattern may stop at the first name, where more stand apart further along its row.
        later = {at: cell for at, cell in enumerate(row) if cell and at > first}
        repeats = len({sheet.names[column] for column in readings}) < len(readings)
        if later.keys() <= set(readings) and (repeats or first + 1 not in later):
            above |= later
    # A comma in a name that is not quoted spreads it over cells: "Station: Camden, London, UK".
    spread = first not in above and row[first] != names[first] and first + 1 in names
    if len(above) == 1 and first not in above and first + 1 not in names:
        raise ValueError(
            f"{sheet.source}: target_pattern= finds {listing(names.values())} in the title, and "
            "the first is above no readings. If it is a label, leave it out of the group."
        )
    if len(above) < 2 or spread or options.value or options.hours:
        return dict.fromkeys(chosen, " ".join(names.values()))
    # Each name covers the columns from its own up to the next name's.
    starts = sorted(above)
    if starts[0] > readings[0]:
        raise ValueError(
            f"{sheet.source}: the title names {listing(above.values())}, but no station above the "
            f"column {sheet.names[readings[0]]!r}. Put each name above its station's first column."
        )
    return {
        c: above[max(start for start in starts if start <= c)] for c in chosen if c >= starts[0]
    }


def _unit_columns(sheet: Sheet, options: Options) -> list[int]:
    if options.unit_column:
        return _matching(sheet, [options.unit_column])
    names = [fold(name) for name in sheet.names]
    # "NO2_unit" holds units if there is an "NO2". "Mobile unit" may be a station.
    found = [_UNITS.fullmatch(name) for name in names]
    return [at for at, match in enumerate(found) if match and match[1] in (None, *names)]


def _matching(sheet: Sheet, patterns: list[str]) -> list[int]:
    """The columns with any of these names, in which * and ? are wildcards."""
    found: set[int] = set()
    for pattern in patterns:
        columns = [at for at, name in enumerate(sheet.names) if matches(pattern, short_forms(name))]
        found.update(columns or [sheet.column(pattern)])
    return sorted(column for column in found if sheet.names[column])


def _hour(sheet: Sheet, column: int) -> int:
    """The seconds from midnight that a name such as H07, 7:30 or 0700 stands for."""
    name = sheet.names[column]
    hour_pattern = r"\D*?(\d\d?)(?:[:.]?(\d\d))?(?::00)? ?([ap]m)?\D*"
    match = re.fullmatch(hour_pattern, split_units(languages(name)[0])[0], re.IGNORECASE)
    if not match or int(match[1]) > 24:
        raise ValueError(f"{sheet.source}: hours= matches {name!r}, which is not an hour.")
    hour = int(match[1]) % 12 + 12 * (match[3].lower() == "pm") if match[3] else int(match[1])
    return hour * 3600 + int(match[2] or 0) * 60


def _beside(sheet: Sheet, values: list[int], extras: list[int], whole_row: bool) -> dict[int, int]:
    """Pair columns of readings with their flags or units: by name, else by position."""
    names = {fold(split_units(sheet.names[column])[0]): column for column in values}
    pairs, loose = {}, []
    for extra in extras:
        name = fold(sheet.names[extra])
        cuts = [match.start() for match in re.finditer(r"[ _.\-]", name)]
        stems = [name[:cut] for cut in reversed(cuts)] + [name[cut + 1 :] for cut in cuts]
        if owner := [names[stem] for stem in stems if stem in names]:
            pairs[owner[0]] = extra
        else:
            loose.append(extra)
    if len(loose) == 1 and whole_row:
        return dict.fromkeys(values, loose[0]) | pairs
    leading = bool(loose) and loose[0] < values[0]
    for extra in loose:
        near = (
            [c for c in values if c > extra][:1]
            if leading
            else [c for c in values if c < extra][-1:]
        )
        pairs = dict.fromkeys(near, extra) | pairs
    return pairs

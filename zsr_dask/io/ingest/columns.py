"""What each column of a table is for."""

import re
from dataclasses import dataclass

from zsr_dask._checks import listing
from zsr_dask.io.ingest.options import Options, matches
from zsr_dask.io.ingest.sheet import Sheet, fold, split_units, station_in, stations_in_title

_UNITS = re.compile(r"(?:(.*)[ _.])?(?:units?|uom)|units?[ _]?of[ _]?measure(?:ment)?")
_FLAGS = re.compile(r"(.*[ _.])?(validity|valid|flags?|qc|qc name|qa)")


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
    unnamed: list[int]
    unused_flags: list[int]


def storable(name: str) -> str:
    """A variable's name without its units, its markup, and slashes, which zarr reads as folders."""
    return re.sub(r"[/\\]", "_", re.sub("</?su[bp]>", "", split_units(name)[0]))


def assign(sheet: Sheet, options: Options, time: list[int]) -> Columns:
    """Give each column its part. `time` lists those that hold the stamps and their zone."""
    target = [sheet.column(name) for name in options.target_columns]
    variable = sheet.column(options.variable) if options.variable else None
    if options.wide and sheet.find(options.wide) not in time:
        variable = sheet.find(options.wide)
    flags, units = _matching(sheet, options.flag), _unit_columns(sheet, options)
    side = {c: sheet.names[c] for name in options.side if (c := sheet.find(name)) is not None}
    side |= {c: new for old, new in options.positions.items() if (c := sheet.find(old)) is not None}
    side |= {column: sheet.names[column] for column in sheet.side}
    skipping = [sheet.find(name) for rule in options.skip for name in rule]
    taken = {*time, *target, variable, *flags, *units, *side, *skipping}
    free = [column for column, name in enumerate(sheet.names) if name and column not in taken]
    hours = {c: _hour(sheet, c) for c in _matching(sheet, options.hours) if c not in taken}
    flag_like = [column for column in free if _FLAGS.fullmatch(fold(sheet.names[column]))]
    if hours and len(free) >= 2 * len(hours):
        flag_like += [column + 1 for column in hours if column + 1 in set(free) - set(hours)]

    spell = (lambda name: split_units(name)[0]) if options.wide else storable
    if options.value or hours:
        values = dict.fromkeys([sheet.column(options.value)] if options.value else hours, "")
        owners = set(values)
    else:
        chosen = {column: sheet.names[column] for column in free}
        if options.readings and not any(map(sheet.find_all, options.variables)):
            chosen = {column: chosen[column] for column in _matching(sheet, [options.readings])}
        if options.variables and variable is None:
            named = {c: new for old, new in options.variables.items() for c in sheet.find_all(old)}
            renamed = {c: options.stored_name(name) for c, name in chosen.items() if options.names}
            chosen = {column: new for column, new in renamed.items() if new} | named
        elif variable is None and options.names:
            chosen = {column: options.stored_name(name) or name for column, name in chosen.items()}
        values = {column: spell(name) for column, name in chosen.items()}
        # A flag or a unit may belong to a column that was not asked for, but not to a status.
        owners = {c for c in free if c not in flag_like and fold(sheet.names[c]) != "status"}
    if not values:
        asked = f"none of {listing(options.variables)}" if options.variables else "no readings"
        names = listing(filter(None, sheet.names), 30)
        raise ValueError(f"{sheet.source} has {asked}. Its columns are {names}.")

    ordered = sorted(owners or values)
    one_unit = bool(options.value or hours or options.wide or options.unit_column)
    statuses = [at for at, name in enumerate(sheet.names) if fold(name) == "status"]
    return Columns(
        target=target,
        variable=variable,
        values=values,
        hours=hours,
        flag_of=_beside(sheet, ordered, flags, whole_row=True),
        unit_of=_beside(sheet, ordered, units, whole_row=one_unit),
        status_of=_beside(sheet, ordered, statuses, whole_row=False),
        side=side,
        station_of=_stations(sheet, options, ordered, sorted({*ordered, *values})),
        unnamed=[column for column, name in enumerate(sheet.names) if not name],
        unused_flags=[] if flags else flag_like,
    )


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
    above = {column: name for column, name in names.items() if column >= readings[0]}
    if len(above) == 1:
        # A pattern may stop at the first name, where more stand apart further along its row.
        ((first, name),) = above.items()
        row = next((row for row in sheet.title if row[first : first + 1] == [name]), [])
        later = {at: cell for at, cell in enumerate(row) if cell and at > first}
        repeats = len({sheet.names[column] for column in readings}) < len(readings)
        if later.keys() <= set(readings) and (repeats or first + 1 not in later):
            above |= later
    if len(above) < 2 or options.value or options.hours:
        # A cell at the start of the row, well apart from the name, is its label.
        labelled = len(above) == 1 and list(names)[:-1] == [0] and max(names) > 1
        return dict.fromkeys(chosen, " ".join((above if labelled else names).values()))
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
        columns = [at for at, name in enumerate(sheet.names) if matches(pattern, [name])]
        found.update(columns or [sheet.column(pattern)])
    return sorted(column for column in found if sheet.names[column])


def _hour(sheet: Sheet, column: int) -> int:
    """The seconds from midnight that a name such as H07, 7:30 or 0700 stands for."""
    name = sheet.names[column]
    match = re.fullmatch(r"\D*?(\d\d?)(?:[:.]?(\d\d))?(?::00)? ?([ap]m)?\D*", name, re.IGNORECASE)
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

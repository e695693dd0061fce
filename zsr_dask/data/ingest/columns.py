"""What each column of a table is for."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from zsr_dask.data.ingest.options import Options
from zsr_dask.data.ingest.sheet import Sheet, fold, split_units
from zsr_dask.errors import listing

_UNITS = re.compile(r"(.*[ _.])?(units?|uom)|units? ?_?of ?_?measure(ment)?")
FLAG_NAME = re.compile(r"(.*[ _.])?(validity|valid|flags?|qc|qc name|qa)")


@dataclass(frozen=True)
class Columns:
    target: list[int]
    variable: int | None
    # Each column of readings and its name: a variable's, or in the wide layout a station's.
    values: dict[int, str]
    hours: dict[int, int]
    flag_of: dict[int, int]
    unit_of: dict[int, int]
    side: list[int]
    unnamed: list[int]
    unused_flags: list[int]


def storable(name: str) -> str:
    """A variable's name without its units, its markup, and slashes, which zarr reads as folders."""
    return re.sub(r"[/\\]", "_", re.sub("</?su[bp]>", "", split_units(name)[0]))


def assign(sheet: Sheet, options: Options, time: list[int]) -> Columns:
    target = [sheet.column(name) for name in options.target_columns]
    variable = sheet.column(options.variable) if options.variable else None
    flags = _matching(sheet, options.flag)
    named = [column for column, name in enumerate(sheet.names) if name]
    if options.unit_column:
        units = _matching(sheet, [options.unit_column])
    else:
        units = [column for column in named if _UNITS.fullmatch(fold(sheet.names[column]))]
    side = [column for name in options.side if (column := sheet.find(name)) is not None]
    side = list(dict.fromkeys(side + sheet.side))
    taken = {*time, *target, variable, *flags, *units, *side}
    free = [column for column in named if column not in taken]
    hours = {column: _hour(sheet, column) for column in _matching(sheet, options.hours)}
    hours = {column: hour for column, hour in hours.items() if column not in taken}

    if options.value:
        values = {sheet.column(options.value): ""}
    elif hours:
        values = dict.fromkeys(hours, "")
    elif options.variables and not options.wide:
        found = {sheet.find(old): new for old, new in options.variables.items()}
        values = {column: storable(new) for column, new in found.items() if column is not None}
    else:
        name = (lambda text: split_units(text)[0]) if options.wide else storable
        values = {column: name(sheet.names[column]) for column in free}
    if not values:
        asked = f"none of {listing(options.variables)}" if options.variables else "no readings"
        raise ValueError(f"{sheet.source} has {asked}. Its columns are {listing(sheet.names, 30)}.")

    owners = sorted({*free, *values}) if not (options.value or hours) else sorted(values)
    return Columns(
        target=target,
        variable=variable,
        values=values,
        hours=hours,
        flag_of=_beside(sheet, owners, flags, whole_row=True),
        unit_of=_beside(
            sheet, owners, units, whole_row=len(values) == 1 or bool(hours or options.wide)
        ),
        side=side,
        unnamed=[column for column, name in enumerate(sheet.names) if not name],
        unused_flags=[]
        if flags
        else [c for c in free if FLAG_NAME.fullmatch(fold(sheet.names[c]))],
    )


def _matching(sheet: Sheet, patterns: list[str]) -> list[int]:
    """The columns with any of these names, in which * and ? are wildcards."""
    found: set[int] = set()
    for pattern in patterns:
        literal = fold(pattern).replace("[", "[[]")
        columns = [at for at, name in enumerate(sheet.names) if fnmatchcase(fold(name), literal)]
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

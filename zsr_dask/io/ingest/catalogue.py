"""What the files hold between them: their stations, variables and units, each spelt one way."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xarray as xr

from zsr_dask._checks import listing, unknown_name
from zsr_dask.data.compass import IS_DIRECTION, is_direction
from zsr_dask.data.plausible import NOT_CODES, Extremes, is_customary
from zsr_dask.data.units import check_units, looks_like_units, normal_form
from zsr_dask.io.ingest.layouts import storable
from zsr_dask.io.ingest.numbers import settle_codes
from zsr_dask.io.ingest.options import Options, matches
from zsr_dask.io.ingest.series import Treatment
from zsr_dask.io.ingest.sheet import Spellings, fold, short_forms, split_units
from zsr_dask.io.ingest.sites import Fact, side_information
from zsr_dask.io.ingest.staging import Piece, Staged
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.store.reading import Series, Snapshot
from zsr_dask.io.store.schema import (
    DAY,
    HOUR,
    INTERPOLATED,
    check_direction,
    check_movable,
    fullest_stretches,
    hour_start,
    mixed_steps,
    nothing_between,
    stored_daily,
    to_wall,
)

# Other units of direction, which are converted so that every stored direction is in degrees.
_DEGREES_IN = {"10sdeg": 10.0} | dict.fromkeys(["rad", "radian", "radians"], 180 / np.pi)
# The attribute that keeps the units of a direction that was converted.
_CONVERTED = "converted_from"
# How many chunks of a stored variable are read to judge a code.
_STRETCHES = 4

SiteTable = tuple[list[str], list[Fact]]


@dataclass
class Catalogue:
    """What is to be written: the staged pieces of each station, and the variables in them."""

    pieces: dict[str | None, list[Piece]]
    series: dict[str, Series]
    side: xr.Dataset
    treatments: dict[str, Treatment]
    wind: tuple[str, ...]
    text_columns: list[str]


@dataclass
class _Variable:
    """What the files say of one variable, between them."""

    aliases: set[str]
    attrs: dict[str, Any] = field(default_factory=dict)
    compass: bool = False
    extremes: Extremes = field(default_factory=Extremes)
    units: dict[str, str] = field(default_factory=dict)  # each spelling, and where it first is
    daily: dict[bool, str] = field(default_factory=dict)
    minutes: set[int | None] = field(default_factory=set)
    undecided: list[tuple[int, str]] = field(default_factory=list)


def catalogue(
    files: list[Staged],
    sites: SiteTable | None,
    base: Snapshot | None,
    options: Options,
    zone: str | None,
    tally: Tally,
) -> Catalogue:
    """Put together what the files, the site table and the store say, and refuse what conflicts."""
    stations = Spellings(base.targets if base else ())
    listed = [stations.of(name) for name in sites[0]] if sites else []
    variables = Spellings(base.series if base else ())
    for name in base.series if base else ():  # A column "rain (inch)" adds to a stored namesake.
        variables.stands_for(split_units(name)[0], name)
    pieces = _respelt(files, stations, variables)
    side = _side(files, sites, listed, [t for t in pieces if t], stations, base, options, tally)
    text = _text_columns(files, base)
    if files:
        names = _series_names(files, variables, text, side, base, options, tally)
        _check_asked(files, options)
        _check_flags(files, options, tally)
    else:  # The arguments may describe what is stored.
        names = list(base.series) if base else []
    found = _gather(files, names, variables)
    side = _with_units(side, base, options)
    _check_named(found, [*side.data_vars, *text, *_stored_names(base)], options)
    for name in options.units:
        if fold(name) not in map(fold, side.data_vars):
            _known(name, names, variables)
    _check_steps(found, base, options)
    series, treatments = _descriptions(found, base, options, zone, from_files=bool(files))
    wind = tuple(_known(name, names, variables) for name in options.wind)
    return Catalogue(pieces, series, side, treatments, wind, [name for name, _ in text.values()])


def _respelt(
    files: list[Staged], stations: Spellings, variables: Spellings
) -> dict[str | None, list[Piece]]:
    """The pieces of each station, with every name spelt one way."""
    pieces: dict[str | None, list[Piece]] = {}
    spelt: dict[tuple[str, ...], tuple[str, ...]] = {}
    for piece in (piece for file in files for piece in file.pieces):
        if piece.names not in spelt:
            spelt[piece.names] = tuple(variables.together(piece.names))
        target = None if piece.target is None else stations.of(piece.target)
        pieces.setdefault(target, []).append(
            piece._replace(target=target, names=spelt[piece.names])
        )
    return pieces


def _series_names(
    files: list[Staged],
    variables: Spellings,
    text: dict[str, tuple[str, str]],
    side: xr.Dataset,
    base: Snapshot | None,
    options: Options,
    tally: Tally,
) -> list[str]:
    """The variables to store along time: those that are neither text nor side information."""
    written = dict.fromkeys(name for file in files for piece in file.pieces for name in piece.names)
    names = [name for name in dict.fromkeys(map(variables.of, written)) if fold(name) not in text]
    described = {fold(name) for name in [*side.data_vars, *(base.side.data_vars if base else ())]}
    if not options.variables and (repeated := [name for name in names if fold(name) in described]):
        tally.warn(
            "side", f"{listing(repeated)} is side information, so it was not stored by the hour."
        )
        names = [name for name in names if name not in repeated]
    if not names:
        raise ValueError("The files hold no readings. " + next(iter(text.values()), ("", ""))[1])
    return names


def _check_flags(files: list[Staged], options: Options, tally: Tally) -> None:
    flagged = {file.found.any_valid for file in files}
    if False in flagged and True not in flagged:
        tally.warn("valid", f"No reading is flagged {listing(options.valid)}. Check valid=.")


def _descriptions(
    found: dict[str, _Variable],
    base: Snapshot | None,
    options: Options,
    zone: str | None,
    from_files: bool,
) -> tuple[dict[str, Series], dict[str, Treatment]]:
    """Each variable as the store is to describe it, and what is done to its values."""
    moved = {} if options.step else _to_move(found, base, zone)
    series, treatments = {}, {}
    for name, variable in found.items():
        stored = base.series.get(name) if base else None
        attrs, treatment = _describe(name, variable, base, options)
        if not from_files and treatment.degrees not in (None, 1):
            raise ValueError(
                f"A store holds directions in degrees, and cannot convert its {name!r}. Ingest the "
                f"files into a new store, with units={{{name!r}: {attrs[_CONVERTED]!r}}}."
            )
        if from_files and stored and (in_name := split_units(name)[1]):
            check_units(name, in_name, attrs.pop("units", None), "the store")
        treatments[name] = replace(treatment, moved=moved.get(name, 0))
        attrs |= {INTERPOLATED: 1} if name in moved else {}
        shared = stored.shared if stored and not from_files else options.shared
        series[name] = Series(shared, np.dtype("f8"), attrs)
    return series, treatments


def _stored_names(base: Snapshot | None) -> list[Any]:
    return [*base.series, *base.side.data_vars] if base else []


def _gather(files: list[Staged], names: list[str], spelling: Spellings) -> dict[str, _Variable]:
    variables = {name: _Variable({name}) for name in names}
    for found in (file.found for file in files):
        for name, aliases in found.aliases.items():
            if variable := variables.get(spelling.of(name)):
                variable.aliases |= aliases
                variable.attrs = found.attrs.get(name, {}) | variable.attrs
                variable.compass |= name in found.compass
                variable.extremes += found.extremes.get(name, Extremes())
                variable.undecided += filter(None, [found.undecided.get(name)])
                variable.minutes |= found.minutes.get(name, set())
        for (name, units), place in found.units.items():
            if variable := variables.get(spelling.of(name)):
                variable.units.setdefault(units, place)
        for (name, daily), place in found.daily.items():
            if variable := variables.get(spelling.of(name)):
                variable.daily.setdefault(daily, place)
    return variables


def _check_named(found: dict[str, _Variable], others: list[Any], options: Options) -> None:
    """Refuse a name in an argument that is no column's, since a slip would go unnoticed."""
    known = [*(alias for one in found.values() for alias in one.aliases), *map(str, others)]
    for argument in ("missing", "replace", "valid_range", "directions"):
        for pattern in getattr(options, argument):
            if pattern != "*" and not matches(pattern, known):
                raise ValueError(
                    f"In {argument}=: {unknown_name('variable', pattern, sorted(set(known)))}"
                )


def _describe(
    name: str, variable: _Variable, base: Snapshot | None, options: Options
) -> tuple[dict[str, Any], Treatment]:
    """A variable's attributes in the store, and what is done to its values on the way there."""
    before = base.series[name].attrs if base and name in base.series else {}
    said = dict.fromkeys(options.wind[1:], True) | options.directions
    answers = [yes for key, yes in said.items() if matches(key, variable.aliases)]
    stated = next((units for key, units in options.units.items() if fold(key) == fold(name)), None)
    written = stated or next(filter(None, variable.units), "")
    degrees = _DEGREES_IN.get(normal_form(written), 1.0)
    described = variable.attrs | ({"units": written} if written and degrees == 1 else {}) | before
    direction = answers[-1] if answers else variable.compass or is_direction(name, described)
    units = _units(name, variable.units, stated, direction)

    attrs: dict[str, Any] = {"units": units} if units else {}
    ranges = [span for key, span in options.valid_range.items() if matches(key, variable.aliases)]
    extremes = variable.extremes if direction else _with_stored(name, variable.extremes, base)
    gaps, doubtful, real = settle_codes(extremes, ranges, before.get(NOT_CODES, []))
    if direction:
        check_direction(name, variable.extremes.values * degrees)
        converted = {} if degrees == 1 else {"units": "degree", _CONVERTED: written}
        doubtful, attrs = [], attrs | converted
        if _CONVERTED in before and "" in variable.units and not (written or variable.compass):
            raise ValueError(
                f"The stored {name!r} came in {before[_CONVERTED]!r}, and {variable.units['']} "
                f"gives no units. Pass units={{{name!r}: {before[_CONVERTED]!r}}}, or 'degree'."
            )
    if direction or answers or is_direction(name, attrs):
        attrs[IS_DIRECTION] = int(direction)
    if real:
        attrs[NOT_CODES] = real
    return attrs, Treatment(degrees if direction else None, tuple(gaps), tuple(doubtful))


def _with_stored(name: str, extremes: Extremes, base: Snapshot | None) -> Extremes:
    """Add some stored readings, if the new values alone leave doubt about a code.

    A small append may hold nothing but 999, or too little to show that a 999 is usual.
    """
    only_codes = len(extremes.values) and is_customary(extremes.values).all()
    if base is None or name not in base.series or not (only_codes or extremes.codes()):
        return extremes
    for _, values in fullest_stretches(base, name, _STRETCHES):
        extremes += Extremes.of(values[~is_customary(values)])
    return extremes


def _check_steps(found: dict[str, _Variable], base: Snapshot | None, options: Options) -> None:
    """Refuse a variable that is daily in one place and finer in another."""
    stored = stored_daily(base, [name for name, variable in found.items() if variable.minutes])
    for name, variable in found.items():
        places = {True: "the files"} if options.step == DAY else variable.daily
        if (daily := stored.get(name)) is not None:
            places = {daily: "the store"} | places
        if daily and base and variable.undecided and options.step != DAY:
            stored_at = next(fullest_stretches(base, name, 1))[0][-1]
            # Summer time moves a day's stamp by an hour, and nothing moves it further.
            for at, where in variable.undecided:
                if (at - stored_at + HOUR) % DAY > 2 * HOUR:
                    places[False] = where
                    break
        if len(places) > 1:
            raise mixed_steps(name, places[True], places[False])


def _to_move(
    found: dict[str, _Variable], base: Snapshot | None, zone: str | None
) -> dict[str, int]:
    """The hourly variables that miss the stations' hours, and how far past the hour those begin."""
    minutes = {minute for variable in found.values() for minute in variable.minutes}
    if None in minutes:  # With finer data the axis has room for any hour.
        return {}
    start = hour_start(base.time) if base else None
    if not base and zone:
        local = int(-to_wall(np.array([1_600_000_000 // HOUR * HOUR]), zone)[0] % HOUR)
        start = local if local in minutes else None
    if start is None:
        return {}
    apart = {name: one for name, one in found.items() if one.minutes - {start}}
    for name, variable in apart.items():
        other = max(minute or 0 for minute in variable.minutes - {start})
        check_movable([name], other, base, measured=len(variable.minutes) > 1)
        if False not in variable.daily:
            raise nothing_between([name], start)
    return dict.fromkeys(apart, start)


def _known(name: str, names: list[str], variables: Spellings) -> str:
    if variables.of(name) not in names:
        raise unknown_name("variable", name, names)
    return variables.of(name)


def _text_columns(files: list[Staged], base: Snapshot | None) -> dict[str, tuple[str, str]]:
    """The columns with text and never a number. A column with both is an error."""
    numeric = {fold(name) for file in files for name in file.found.numeric}
    numeric |= {fold(name) for name in base.series} if base else set()
    text: dict[str, tuple[str, str]] = {}
    for name, message in (item for file in files for item in file.found.text.items()):
        if fold(name) in numeric:
            raise ValueError(message)
        text.setdefault(fold(name), (name, message))
    return text


def _check_asked(files: list[Staged], options: Options) -> None:
    offered = sorted({name for file in files for name in file.found.offered if name})
    folded = set().union(*map(short_forms, offered))
    for name in options.variables:
        if files and fold(name) not in folded:
            raise unknown_name("variable", name, offered)


def _units(name: str, found: dict[str, str], stated: str | None, direction: bool) -> str | None:
    """A variable's units, from those in the files, with their places, and those in units=."""
    written = [(units, place) for units, place in found.items() if units]
    if not written:
        return stated
    first, first_place = written[0]
    for units, place in written:
        if normal_form(first) != normal_form(units):
            raise ValueError(
                f"{name!r} is in {first!r} ({first_place}) and in {units!r} ({place}). Convert "
                "one, or ingest them apart under different names with variables=."
            )
    if "" in found and not stated and not (direction and normal_form(first) == "deg"):
        raise ValueError(
            f"{name!r} is in {first!r} ({first_place}), and has no units in {found['']}. If it is "
            f"in {first!r} there too, pass units={{{name!r}: {first!r}}}. If not, convert it."
        )
    # The argument may respell units that we do not know, but cannot turn ppb into µg/m3.
    if stated and looks_like_units(first) and looks_like_units(stated):
        check_units(name, first, stated, first_place)
    return stated or first


def _with_units(side: xr.Dataset, base: Snapshot | None, options: Options) -> xr.Dataset:
    """The side information with what units= says of it, or of the side information in the store."""
    known = {fold(name): name for name in [*(base.side.data_vars if base else ()), *side.data_vars]}
    for given, units in options.units.items():
        if (name := known.get(fold(given))) is not None:
            if name not in side and base:
                targets = np.union1d(side["target"].values, base.targets)
                side = side.reindex(target=targets).assign({name: base.side[name]})
            check_units(str(name), side[name].attrs.get("units"), units, "the site table")
            side[name] = side[name].assign_attrs(units=units)
    return side


def _side(
    files: list[Staged],
    sites: SiteTable | None,
    listed: list[str],
    read: list[str],
    stations: Spellings,
    base: Snapshot | None,
    options: Options,
    tally: Tally,
) -> xr.Dataset:
    tabled = sites[1] if sites else []
    given = {fold(fact.name) for fact in tabled}
    facts = tabled + [f for file in files for f in file.facts if fold(f.name) not in given]
    facts = [fact._replace(target=stations.of(fact.target)) for fact in facts]
    filled = {fold(fact.name) for fact in facts}
    for name in options.side:
        if filled.isdisjoint([*short_forms(name), fold(storable(name))]):
            raise ValueError(f"side= names {name!r}, which no file has as a filled column.")
    stored = set(base.targets if base else ())
    if options.modelled and options.positions:  # A station keeps its own position.
        facts = [fact for fact in facts if fact.target not in stored]
    known = stored.union(listed)
    fresh = [name for name in read if name not in known]
    unpadded = {name.lstrip("0"): name for name in known}
    twins = [(name, unpadded[name.lstrip("0")]) for name in fresh if name.lstrip("0") in unpadded]
    hint = " {!r} is not {!r}: were leading zeros lost?".format(*twins[0]) if twins else ""
    if sites and fresh:
        nearest = str(unknown_name("site", fresh[0], listed)).partition(".")[2]
        raise ValueError(f"The site table has no row for {listing(fresh)}.{hint or nearest}")
    if hint:
        tally.warn("zeros", f"New stations were added.{hint}")
    if base and base.side.data_vars and fresh and not facts:
        tally.warn("sites", f"{listing(fresh)} came with no side information. Add it with sites=.")
    # A line of the site table with one cell, and no readings to its name, is a note.
    described = {fact.target for fact in facts} if tabled else set(listed)
    targets = sorted({*read, *described})
    return side_information(
        facts, targets, base.side if base else None, options, tally, ("side", "missing")
    )

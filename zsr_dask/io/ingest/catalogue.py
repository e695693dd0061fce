"""What the files hold between them: their stations, variables and units, each spelt one way."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from zsr_dask._checks import listing, unknown_name
from zsr_dask.data.units import check_units, looks_like_units, normal_form
from zsr_dask.io.ingest.layouts import is_direction
from zsr_dask.io.ingest.names import Spellings
from zsr_dask.io.ingest.options import Options
from zsr_dask.io.ingest.sheet import fold, split_units
from zsr_dask.io.ingest.sites import Fact, side_information
from zsr_dask.io.ingest.staging import Piece, Staged
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.store.reading import Series, Snapshot

SiteTable = tuple[list[str], list[Fact]]


@dataclass
class Catalogue:
    pieces: dict[str | None, list[Piece]]
    series: dict[str, Series]
    side: xr.Dataset
    directions: frozenset[str]
    wind: tuple[str, ...]
    text_columns: list[str]


def catalogue(
    files: list[Staged],
    sites: SiteTable | None,
    base: Snapshot | None,
    options: Options,
    tally: Tally,
) -> Catalogue:
    stations = Spellings(base.targets if base else ())
    listed = [stations.of(name) for name in sites[0]] if sites else []
    variables = Spellings(base.series if base else ())
    pieces: dict[str | None, list[Piece]] = {}
    spelt: dict[tuple[str, ...], tuple[str, ...]] = {}
    for piece in (piece for file in files for piece in file.pieces):
        if piece.names not in spelt:
            spelt[piece.names] = tuple(variables.together(piece.names))
        target = None if piece.target is None else stations.of(piece.target)
        pieces.setdefault(target, []).append(
            piece._replace(target=target, names=spelt[piece.names])
        )

    side = _side(files, sites, listed, [t for t in pieces if t], stations, base, options, tally)
    text = _text_columns(files, base)
    described = {fold(name) for name in [*side.data_vars, *(base.side.data_vars if base else ())]}
    names = [
        n for n in dict.fromkeys(n for part in spelt.values() for n in part) if fold(n) not in text
    ]
    if not options.variables and (repeated := [name for name in names if fold(name) in described]):
        tally.warn(
            "side", f"{listing(repeated)} is side information, so it was not stored by the hour."
        )
        names = [name for name in names if name not in repeated]
    if files and not names:
        raise ValueError("The files hold no readings. " + next(iter(text.values()), ("", ""))[1])
    _check_asked(files, options)
    if files and options.flag and not any(file.found.any_valid for file in files):
        tally.warn("valid", f"No reading is flagged {listing(options.valid)}. Check valid=.")
    units = _units(files, names, variables, options)
    series = {
        name: Series(
            options.shared, np.dtype("f8"), {"units": units[name]} if name in units else {}
        )
        for name in names
    }
    wind = tuple(_known(name, names, variables) for name in options.wind)
    compass = {variables.of(name) for file in files for name in file.found.compass}
    angles = {name for name in units if normal_form(units[name]) == "deg" and "dir" in fold(name)}
    angles |= {name for name in units if "true" in fold(units[name])}
    directions = compass | angles | {name for name in names if is_direction(name, options)}
    ignored = [name for name, _ in text.values()]
    return Catalogue(pieces, series, side, frozenset(directions), wind, ignored)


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
    folded = {fold(form) for name in offered for form in (name, split_units(name)[0])}
    for name in options.variables:
        if files and fold(name) not in folded:
            raise unknown_name("variable", name, offered)


def _units(
    files: list[Staged], names: list[str], variables: Spellings, options: Options
) -> dict[str, str]:
    found: dict[str, tuple[str, str]] = {}
    for (name, units), place in (item for file in files for item in file.found.units.items()):
        first, first_place = found.setdefault(name := variables.of(name), (units, place))
        if name in names and normal_form(first) != normal_form(units):
            raise ValueError(
                f"{name!r} is in {first!r} ({first_place}) and in {units!r} ({place}). Convert "
                "one, or ingest them apart under different names with variables=."
            )
    chosen = {name: units for name, (units, _) in found.items()}
    for name, units in options.units.items():
        name = _known(name, names, variables)
        # The argument may respell units that we do not know, but cannot turn ppb into µg/m3.
        if name in found and looks_like_units(found[name][0]) and looks_like_units(units):
            check_units(name, found[name][0], units, found[name][1])
        chosen[name] = units
    return chosen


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
    for name in options.side:
        if fold(split_units(name)[0]) not in {fold(fact.name) for fact in facts}:
            raise ValueError(f"side= names {name!r}, which no file has as a filled column.")
    stored = set(base.targets if base else ())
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
    return side_information(facts, targets, base.side if base else None, tally, options.dayfirst)

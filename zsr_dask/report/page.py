"""The pieces that a report is made of, and its HTML page, with no script and nothing to fetch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client
from jinja2 import Environment, PackageLoader, StrictUndefined

from zsr_dask._checks import listing
from zsr_dask.analysis.assessment import WithTubes
from zsr_dask.analysis.record import Record, plain
from zsr_dask.data.law import ChosenLimits
from zsr_dask.data.periods import Limit
from zsr_dask.data.units import normal_form

NETWORK_NOTE = (
    "Network readings are on: predictions use what other stations read in the same hour, which "
    "is an easier setting than weather and site description alone."
)
_MOST_ROWS = 2000
_SYMBOLS = {"ugm-3": "µg/m³", "mgm-3": "mg/m³", "ngm-3": "ng/m³", "degc": "°C", "degf": "°F"}


def written(units: str) -> str:
    """Units as a report writes them, however the data spells them.

    >>> written("ug m-3"), written("ppb")
    ('µg/m³', 'ppb')
    """
    return _SYMBOLS.get(normal_form(units), units)


def notes_on(record: Record) -> list[str]:
    """What a reader must know of a run's setting before any of its figures."""
    borrowed = (
        f"Weather is borrowed: held-out stations got {listing(record.borrowed)} from their fold's "
        "training stations, as a site with no mast would."
    )
    return [NETWORK_NOTE] * record.uses_network_readings + [borrowed] * bool(record.borrowed)


@dataclass(frozen=True)
class Options:
    """The arguments of `report`."""

    level: float
    coordinates: Sequence[str] | None
    client: Client | None
    new_sites: xr.Dataset | None = None
    limits: Mapping[str, Sequence[Limit]] = field(default_factory=dict)
    units: str | None = None
    tubes: Mapping[str, WithTubes] = field(default_factory=dict)
    # An assessment's limits, which take the place of the EU's.
    standards: ChosenLimits | None = None

    def units_of(self, record: Record) -> str:
        """The output's units: those that the data states, or else those that were given."""
        return written(record.units or self.units or "")


@dataclass(frozen=True)
class Plot:
    """`draw` takes `ax`. Plots are narrow enough for a phone, and `height` is in inches."""

    title: str
    caption: str
    draw: Callable[..., Any]
    height: float = 3.3


@dataclass(frozen=True)
class Table:
    """The index heads each row. A table that is `folded` shows when its title is clicked."""

    title: str
    frame: pd.DataFrame
    folded: bool = False

    @property
    def header(self) -> list[str]:
        return [str(name or "") for name in (self.frame.index.name, *self.frame.columns)]

    @property
    def rows(self) -> list[tuple[str, ...]]:
        shown = self.frame.iloc[:_MOST_ROWS]
        return list(zip(map(str, shown.index), *(_cells(c) for _, c in shown.items()), strict=True))

    @property
    def left_out(self) -> int:
        return max(len(self.frame) - _MOST_ROWS, 0)


@dataclass(frozen=True)
class Section:
    """A heading, a sentence that stands out, key figures with their meanings, and the evidence."""

    title: str
    lead: str = ""
    paragraphs: Sequence[str] = ()
    figures: Sequence[tuple[str, str]] = ()
    plots: Sequence[Plot] = ()
    tables: Sequence[Table] = ()
    facts: Sequence[tuple[str, str]] = ()
    # Further findings, listed right below the lead.
    points: Sequence[str] = ()
    # Whether the plot stands beside the figures and the points, so that one screen shows them all.
    beside: bool = False
    in_menu: bool = True


def number(value: Any) -> str:
    """Three digits, and all of a whole part.

    >>> [number(value) for value in (12345, 1234.5, -0.012345, float("nan"))]
    ['12,345', '1,234', '−0.0123', '–']
    """
    if not np.isfinite(value):
        return "–"
    whole = isinstance(value, Integral) or 999.5 <= abs(value) < 1e9
    return (f"{value:,.0f}" if whole else f"{value:.3g}").replace("-", "−", int(value < 0))


def _cells(column: pd.Series) -> list[str]:
    """A column of measured numbers gets one number of decimals, so that its digits line up."""
    sizes = column[np.isfinite(column)].abs() if column.dtype.kind == "f" else []
    if len(sizes) and 1e-3 < (usual := np.quantile(sizes, 0.75)) < 1e9:
        decimals = 2 - int(np.floor(np.log10(max(usual, 0.1 if usual > 0.02 else 0))))
        form = f"z,.{np.clip(decimals, 0, 5)}f"
        return [format(v, form).replace("-", "−") if np.isfinite(v) else "–" for v in column]
    return [
        number(value)
        if isinstance(value, Real) and not isinstance(value, bool)
        else str(plain(value))
        for value in column
    ]


def one_line(name: object) -> str:
    """A name without line breaks or control characters."""
    return "".join(character if character.isprintable() else " " for character in str(name))


def informative(table: pd.DataFrame) -> pd.DataFrame:
    """A table of folds or grid points without the columns of remarks that hold none."""
    remarks = [name for name in ("error", "on_edge", "unseen_categories") if name in table]
    return table.drop(columns=[name for name in remarks if not table[name].any()])


def render(
    chapters: Mapping[str, Sequence[Section]],
    title: str,
    extent: str,
    notes: Sequence[str],
    record: Record,
    picture: Callable[[Plot], str],
) -> str:
    """The page of each output's sections, with `picture` of each plot. All text is escaped."""
    templates = Environment(
        loader=PackageLoader("zsr_dask.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html").render(
        chapters=chapters,
        title=title,
        extent=extent,
        notice=" ".join(notes),
        version=record.versions.get("zsr_dask", ""),
        picture=picture,
    )

"""What the plots share: colours, axes, and labels that stay text."""

import io
import os
import textwrap
import warnings
from base64 import b64encode
from typing import Any, cast
from weakref import WeakSet

import matplotlib.style
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from zsr_dask._archive import PathLike
from zsr_dask._files import replacing
from zsr_dask.analysis import summaries
from zsr_dask.analysis.run import CrossValidationRun, Run
from zsr_dask.report.page import Plot, one_line, written

# Told apart with any common colour blindness, and in grey.
OBSERVED, PREDICTED, MUTED, ALERT = "#22303c", "#1f7fb8", "#a9b4be", "#c8551b"
# Beyond this many, bars or points cannot each carry a name.
MOST_NAMES = 24
# The characters in a line of a name. More would leave a plot no room.
_LINE = 30
# Inches: the height of a line of small type, and what a plot needs besides its rows.
_LINE_HEIGHT, _AROUND_ROWS = 0.15, 0.9
# The figures that were made here. A user's own keeps its size.
_RESIZABLE: WeakSet[Any] = WeakSet()

# Inches. At a phone's width, its text is still about 11 pixels high.
_WIDTH = 4.6
_STYLE = {
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9edf0",
    **dict.fromkeys(["text.color", "axes.labelcolor"], OBSERVED),
    **dict.fromkeys(["xtick.color", "ytick.color"], "#566573"),
    # Text stays text, so the browser finds a font for any script.
    "svg.fonttype": "none",
    "svg.hashsalt": "zsr-dask",
}


def axes(ax: Axes | None) -> Axes:
    """The given axes, or those of a new pyplot figure."""
    if ax is None:
        from matplotlib import pyplot

        drawn, ax = pyplot.subplots(layout="constrained")
        _RESIZABLE.add(drawn)
    return ax


def figure(width: float, height: float, layout: Any = "constrained") -> Figure:
    """A figure of this size in inches, which pyplot does not know of."""
    return Figure((width, height), layout=layout)


def write_figure(drawn: Figure, path: PathLike) -> None:
    """Write a figure to a file or URL, in the format that its ending names."""
    with replacing(path) as file:
        drawn.savefig(file, format=os.fspath(path).rpartition(".")[2].lower(), dpi=150)


def picture(plot: Plot) -> str:
    """The plot as a data URL. It looks the same whatever the user's matplotlib settings."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        drawn, svg = figure(_WIDTH, plot.height), io.BytesIO()
        _RESIZABLE.add(drawn)
        plot.draw(ax=drawn.subplots())
        # Laid out here, it is drawn once. Left to `savefig`, it would be drawn twice.
        cast(Any, drawn.get_layout_engine()).execute(drawn)
        drawn.set_layout_engine(None)
        drawn.savefig(svg, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"


def by_name(result: CrossValidationRun, table: Any) -> Any:
    """A table or Series of stations, headed by their names where the data has names."""
    if table.index.nlevels > 1:
        return table.rename(summaries.names(result), level=0).rename_axis(
            index={"target": "station"}
        )
    return table.rename(summaries.names(result)).rename_axis("station")


def text(name: object, width: int = _LINE) -> str:
    r"""A user's whole name, in short lines that matplotlib does not read as mathematics.

    >>> print(text("$x$ by the river", 10))
    \$x\$ by the
    river
    """
    return textwrap.fill(one_line(name), width).replace("$", r"\$")


def name_rows(ax: Axes, rows: Any, names: Any) -> None:
    """Label rows with whole names. Long ones get small type, and the figure grows to hold them."""
    labels = [text(name) for name in names]
    ax.set_yticks(rows, labels)
    if (lines := 1 + max((label.count("\n") for label in labels), default=0)) > 1:
        ax.tick_params(axis="y", labelsize="small")
        if (drawn := cast(Figure, ax.figure)) in _RESIZABLE:
            needed = _AROUND_ROWS + len(labels) * (lines + 0.3) * _LINE_HEIGHT
            drawn.set_figheight(max(drawn.get_figheight(), needed))


def check_result(result: Any) -> None:
    if not isinstance(result, CrossValidationRun):
        raise TypeError(
            f"Expected the result of cross_validate, not a {type(result).__name__}. Of several "
            "outputs, pick one: result['NO2']."
        )


def check_times(result: Run, what: str) -> None:
    if result._timeless:
        raise ValueError(
            f"This result has one value for each site, so it has no {what}. Use "
            "plot_station_means, or plot_error_map with 'MB'."
        )


def quantity(result: Run, what: str = "") -> str:
    """An axis label with the output's units, such as "Observed NO2 (µg/m³)"."""
    output, units = result._record.output, written(result._record.units or "")
    return f"{what} {text(output)}{f' ({text(units)})' if units else ''}".strip()


def legend(ax: Axes, **options: Any) -> None:
    """In a row above the plot, where it hides nothing."""
    place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0.2, "ncols": 3}
    ax.legend(**place | {"frameon": False, "columnspacing": 1.2, "handlelength": 1.4} | options)


def ranked(ax: Axes, values: pd.Series, label: str, origin: float = 0) -> None:
    """A value for each station, in order: as named bars, or for many as a curve."""
    values = values.dropna().sort_values(kind="stable")
    if len(values) <= MOST_NAMES:
        ax.barh(range(len(values)), values - origin, 0.65, origin, color=PREDICTED)
        ax.tick_params(axis="y", length=0, labelsize="small" if len(values) > 14 else None)
        name_rows(ax, range(len(values)), values.index)
        ax.grid(False, axis="y")
    else:
        ranks = range(1, len(values) + 1)
        ax.fill_betweenx(ranks, origin, values, step="mid", color=PREDICTED, linewidth=0)
        ax.set_ylabel("Stations, in order")
    ax.set_xlabel(label)

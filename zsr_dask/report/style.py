"""What the plots share: colours, axes, and labels that stay text."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from zsr_dask.selection.markup import one_line
from zsr_dask.selection.result import CrossValidationResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

# Told apart with any common colour blindness, and in grey.
OBSERVED, PREDICTED, MUTED, ALERT = "#22303c", "#1f7fb8", "#a9b4be", "#c8551b"
# Beyond this many, bars or points cannot each carry a name.
MOST_NAMES = 24


def axes(ax: Axes | None) -> Axes:
    """The given axes, or those of a new pyplot figure."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    return ax


def text(name: object, most: int = 28) -> str:
    r"""A user's name as a short label that matplotlib does not read as mathematics.

    >>> print(text("$x$"))
    \$x\$
    """
    line = one_line(name)
    if len(line) > most:
        # Names often differ only at one end, and it may be either.
        line = f"{line[: most // 2]}…{line[1 - most // 2 :]}"
    return line.replace("$", r"\$")


def check_result(result: Any) -> None:
    if not isinstance(result, CrossValidationResult):
        raise TypeError(
            f"Expected the result of cross_validate, not a {type(result).__name__}. Of several "
            "outputs, pick one: result['NO2']."
        )


def quantity(result: CrossValidationResult, what: str = "") -> str:
    """An axis label with the output's units, such as "Observed NO2 (ug m-3)"."""
    inputs = result._setup.record.inputs
    units = inputs.units.get(str(inputs.y))
    return f"{what} {text(inputs.y)}{f' ({text(units)})' if units else ''}".strip()


def legend(ax: Axes, **options: Any) -> None:
    """In a row above the plot, where it hides nothing."""
    place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0.2, "ncols": 3}
    ax.legend(**place | {"frameon": False, "columnspacing": 1.2, "handlelength": 1.4} | options)


def ranked(ax: Axes, values: pd.Series, label: str, origin: float = 0) -> None:
    """A value for each station, in order: as named bars, or for many as a curve."""
    values = values.dropna().sort_values(kind="stable")
    if len(values) <= MOST_NAMES:
        ax.barh(range(len(values)), values - origin, 0.65, origin, color=PREDICTED)
        ax.set_yticks(range(len(values)), [text(name, 20) for name in values.index])
        ax.tick_params(axis="y", length=0, labelsize="small" if len(values) > 14 else None)
        ax.grid(False, axis="y")
    else:
        ranks = range(1, len(values) + 1)
        ax.fill_betweenx(ranks, origin, values, step="mid", color=PREDICTED, linewidth=0)
        ax.set_ylabel("Stations, in order")
    ax.set_xlabel(label)

"""The report as one HTML page, with no script and nothing to fetch."""

import io
import warnings
from base64 import b64encode
from collections.abc import Sequence
from typing import Any

import matplotlib.style
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from zsr_dask.report import style
from zsr_dask.report.parts import Options, Plot
from zsr_dask.report.sections import SECTIONS, averages, extent
from zsr_dask.selection import summaries
from zsr_dask.selection.presenting import NETWORK_NOTE
from zsr_dask.selection.result import CrossValidationResult

# Inches. At a phone's width, its text is still about 11 pixels high.
_WIDTH = 4.6
_STYLE = {
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": style.MUTED,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9edf0",
    **dict.fromkeys(["text.color", "axes.labelcolor"], style.OBSERVED),
    **dict.fromkeys(["xtick.color", "ytick.color"], "#566573"),
    # Text stays text, so the browser finds a font for any script.
    "svg.fonttype": "none",
    "svg.hashsalt": "zsr-dask",
}


def render(results: Sequence[Any], options: Options) -> str:
    """A chapter for each result."""
    chapters = {}
    for result in results:
        if isinstance(result, CrossValidationResult):
            # Bad coordinates are refused first, and then all scores share their passes.
            summaries.places(result, options.coordinates, options.client)
            averages(result, options)
        elif options.limits:
            raise ValueError(
                "Exceedances are scored at held-out stations. Report the result of cross_validate."
            )
        sections = (make(result, options) for make in SECTIONS[type(result)])
        chapters[str(result._setup.record.inputs.y)] = list(filter(None, sections))
    templates = Environment(
        loader=PackageLoader("zsr_dask.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    record = results[0]._setup.record
    return templates.get_template("page.html").render(
        chapters=chapters,
        extent=extent(results[0]),
        notice=NETWORK_NOTE * record.uses_network_readings,
        version=record.versions.get("zsr_dask", ""),
        picture=_picture,
    )


def _picture(plot: Plot) -> str:
    """The plot as a data URL. It looks the same whatever the user's matplotlib settings."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure, svg = Figure((_WIDTH, plot.height), layout="constrained"), io.BytesIO()
        plot.draw(ax=figure.subplots())
        figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"

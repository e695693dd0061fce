"""Demšar's critical-difference diagram."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from zsr_dask.selection.markup import one_line
from zsr_dask.selection.ranks import cliques

# Sizes are in inches, and so is the vertical axis, which points down from the scale of ranks.
_SCALE_WIDTH, _CHARACTER, _ROW, _BAR = 4.5, 0.09, 0.25, 0.1
_LONGEST_NAME = 40


def diagram(mean_ranks: pd.Series, difference: float, alpha: float) -> Figure:
    """Each model at its mean rank, with bars over those less than `difference` apart."""
    if np.isnan(difference):
        raise ValueError("A critical-difference diagram needs at least two models and problems.")
    ranks = mean_ranks.sort_values(kind="stable")
    k, bars = len(ranks), cliques(ranks.to_numpy(), difference)
    labels = [
        textwrap.fill(f"{one_line(name)} ({rank:.2f})", _LONGEST_NAME)
        for name, rank in ranks.items()
    ]
    lines = [line for label in labels for line in label.splitlines()]
    row = _ROW * max(len(label.splitlines()) for label in labels)
    margin = 0.35 + _CHARACTER * max(map(len, lines))
    half, first_row = (k + 1) // 2, _BAR * len(bars) + 0.3
    top, bottom = -0.8, first_row + row * (half - 0.3)

    figure = Figure((_SCALE_WIDTH + 2 * margin, bottom - top))
    axes = figure.add_axes((0, 0, 1, 1))
    right = max(k, 1 + difference)
    inch = (right - 1) / _SCALE_WIDTH
    axes.set(xlim=(1 - margin * inch, right + margin * inch), ylim=(bottom, top))
    axes.set_axis_off()
    thin: dict[str, Any] = {"color": "black", "linewidth": 0.8}

    axes.plot([1, k], [0, 0], **thin)
    for tick in range(1, k + 1, 1 + k // 20):
        axes.plot([tick, tick], [0, -0.06], **thin)
        axes.text(tick, -0.1, str(tick), ha="center", va="bottom")
    axes.plot([1, 1 + difference], [-0.45, -0.45], marker="|", **thin)
    caption = f"critical difference {difference:.2f} at {100 * (1 - alpha):g}%"
    axes.text(1, -0.53, caption, va="bottom", usetex=False)

    for place, (rank, label) in enumerate(zip(ranks, labels, strict=True)):
        left = place < half
        y = first_row + row * (place if left else k - 1 - place)
        end, outward = (1, -inch) if left else (k, inch)
        axes.plot([rank, rank, end + 0.1 * outward], [0, y, y], **thin)
        align = "right" if left else "left"
        x = end + 0.15 * outward
        axes.text(x, y, label, ha=align, va="center", parse_math=False, usetex=False)
    for number, (first, last) in enumerate(bars):
        span = [ranks.iloc[first] - 0.03 * inch, ranks.iloc[last] + 0.03 * inch]
        axes.plot(span, [0.14 + _BAR * number] * 2, color="C0", linewidth=3.5)
    return figure

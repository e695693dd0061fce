"""The plots of the timing study."""

import pandas as pd
from matplotlib.figure import Figure


def timing_plot(seconds: pd.DataFrame, along: str) -> Figure:
    """A line for each column against one level of the index, with a panel for each of the other."""
    (across,) = (name for name in seconds.index.names if name != along)
    panels = seconds.groupby(level=across)
    figure = Figure((1.8 + 2.6 * len(panels), 3.2), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (size, panel) in zip(row, panels, strict=True):
        sizes = panel.index.get_level_values(along)
        for number, (name, times) in enumerate(panel.items()):
            axes.loglog(sizes, times, marker="os^vD"[number % 5], markersize=4, label=name)
        axes.set(title=f"{size} {across}", xlabel=along)
        axes.set_xticks(sizes, labels=map(str, sizes))
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    row[0].set_ylabel("seconds to fit")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside right center")
    return figure

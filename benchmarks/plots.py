"""One picture of the benchmarks that have a curve."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.common import Figures

_PANELS = {
    "libsvm": ("rows", ["zsr-dask", "K_Q + LIBSVM"], "C = 1 (hollow: stopped unconverged)"),
    "liblinear": ("C", ["zsr-dask", "LinearSVR"], "200,000 rows (hollow: stopped unconverged)"),
    "rows": ("rows", ["seconds"], "One fit from a store, two workers"),
}


def draw(results: dict[str, Figures], path: Path) -> None:
    panels = {name: panel for name, panel in _PANELS.items() if name in results}
    if not panels:
        return
    figure = Figure(figsize=(4.2 * len(panels), 3.4), layout="constrained")
    axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for ax, (name, (x, lines, title)) in zip(axes, panels.items(), strict=True):
        table = pd.DataFrame(results[name]["table"])
        for line in lines:
            ax.loglog(table[x], table[line], "o-", label="zsr-dask" if line == "seconds" else line)
        if "capped" in table:
            capped = table[table["capped"]]
            ax.plot(capped[x], capped[lines[-1]], "o", color="C1", markerfacecolor="white")
        ax.set(xlabel=x, ylabel="seconds")
        ax.set_xticks(table[x], [f"{value:,.8g}" for value in table[x]])
        ax.minorticks_off()
        ax.set_title(title, fontsize="medium")
        ax.legend(frameon=False)
    figure.savefig(path, dpi=110)

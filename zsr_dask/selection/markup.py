"""A table of errors and ranks as CSV, Markdown or LaTeX, in which every name stays text."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from zsr_dask.io.export import as_text

_MEAN_RANK = "mean rank"
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # After the \\ that ends a row, LaTeX would take these for its options.
        "[": "{[}",
        "*": "{*}",
    }
)
# An underscore inside a word is plain text to Markdown.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def one_line(name: object) -> str:
    """A name without line breaks or control characters."""
    return "".join(character if character.isprintable() else " " for character in str(name))


def _figure(error: float) -> str:
    return f"{error:.2f}" if error == 0 or 0.01 <= abs(error) < 1e5 else f"{error:.1e}"


def _cells(
    errors: pd.DataFrame, ranks: pd.DataFrame, escape: Callable[[str], str], best: str
) -> list[list[str]]:
    """A header, a row for each problem with its best cell formatted as `best`, and mean ranks."""
    rows = [["", *(escape(one_line(name)) for name in errors.columns)]]
    for name, own, places in zip(errors.index, errors.values, ranks.values, strict=True):
        cells = [
            _figure(error)
            if np.isnan(place)
            else (best if place == places.min() else "%s") % f"{_figure(error)} ({place:g})"
            for error, place in zip(own, places, strict=True)
        ]
        rows.append([escape(one_line(name)), *cells])
    return [*rows, [_MEAN_RANK, *(f"{mean:.2f}" for mean in ranks.mean())]]


def plain(errors: pd.DataFrame, ranks: pd.DataFrame) -> str:
    header, *rows = _cells(errors, ranks, str, "%s")
    table = pd.DataFrame([row[1:] for row in rows], [row[0] for row in rows], header[1:])
    return table.to_string()


def csv(errors: pd.DataFrame, ranks: pd.DataFrame) -> str:
    """A line for each problem and model, at full precision."""
    names = [errors.index.map(as_text), errors.columns.map(as_text)]
    index = pd.MultiIndex.from_product(names, names=["problem", "model"])
    columns = {"relative_mse": errors.values.ravel(), "rank": ranks.values.ravel()}
    return pd.DataFrame(columns, index).to_csv(lineterminator="\r\n")


def markdown(errors: pd.DataFrame, ranks: pd.DataFrame) -> str:
    header, *rows = _cells(errors, ranks, lambda text: _MARKDOWN.sub(r"\\\g<0>", text), "**%s**")
    rule = ["---", *["---:"] * len(errors.columns)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])


def latex(errors: pd.DataFrame, ranks: pd.DataFrame) -> str:
    cells = _cells(errors, ranks, lambda text: text.translate(_LATEX), r"\textbf{%s}")
    header, *rows, means = (" & ".join(row) + r" \\" for row in cells)
    begin, rule = rf"\begin{{tabular}}{{l{'r' * len(errors.columns)}}}", r"\hline"
    return "\n".join([begin, rule, header, rule, *rows, rule, means, rule, "\\end{tabular}\n"])

"""The errors of several models on several problems: their ranks, rank tests and written tables."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from zsr_dask._archive import PathLike, write_whole
from zsr_dask._checks import listing
from zsr_dask.io.export import as_text
from zsr_dask.report.page import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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


class Friedman(NamedTuple):
    """A small `pvalue` says that the methods do not all rank alike."""

    statistic: float
    pvalue: float


class Comparison:
    """What `compare` found. One can also be made from any table of errors.

    Parameters
    ----------
    relative_mse : a table of errors, with a row per problem and a column per model
    folds : the details behind it, if there are any

    Attributes
    ----------
    relative_mse : DataFrame with a row per problem and a column per model
    ranks : the same, ranked from 1 in each row. A problem that lacks a score is not ranked.
    folds : DataFrame with a row per problem, model and outer fold; None for a given table

    Examples
    --------
    >>> errors = pd.DataFrame({"A": [70.0, 90.0], "B": [80.0, 90.0]}, ["NO2", "O3"])
    >>> Comparison(errors).mean_ranks.to_dict()
    {'A': 1.25, 'B': 1.75}
    """

    def __init__(self, relative_mse: pd.DataFrame, folds: pd.DataFrame | None = None) -> None:
        table = pd.DataFrame(relative_mse).astype(float)
        if table.empty:
            raise ValueError("The table needs a row for each problem and a column for each model.")
        for names in table.index, table.columns:
            if not names.is_unique:
                raise ValueError(f"The table repeats {listing(names[names.duplicated()])}.")
        self.relative_mse, self.ranks, self.folds = table, rank(table), folds

    @property
    def mean_ranks(self) -> pd.Series:
        """Each model's mean rank over the problems. Lower is better."""
        return self.ranks.mean()

    @property
    def best(self) -> str:
        """The model with the lowest mean rank, and among equals the lowest mean error."""
        ranked = self.relative_mse.loc[self.ranks.dropna().index]
        if ranked.empty:
            raise ValueError("No problem has a score for every model, so none is best.")
        return ranked.columns[np.lexsort([ranked.mean(), self.mean_ranks])[0]]

    @property
    def friedman(self) -> Friedman:
        """Friedman's `statistic` and `pvalue`: NaN with fewer than two models or problems."""
        return friedman(self.ranks.dropna().to_numpy())

    def critical_difference(self, alpha: float = 0.05) -> float:
        """Find how far apart two mean ranks must be to differ, by Nemenyi's test.

        Parameters
        ----------
        alpha : the test's level of significance

        Returns
        -------
        The difference in ranks: NaN with fewer than two models or problems.
        """
        problems, models = self.ranks.dropna().shape
        return critical_difference(models, problems, alpha)

    def plot(self, alpha: float = 0.05) -> "Figure":
        """Draw the critical-difference diagram: the mean ranks, with a bar over those that tie.

        Parameters
        ----------
        alpha : the level of Nemenyi's test, which decides whether ranks differ

        Returns
        -------
        A matplotlib Figure.
        """
        from zsr_dask.report.model_plots import critical_difference_diagram

        return critical_difference_diagram(self.mean_ranks, self.critical_difference(alpha), alpha)

    def to_csv(self, path: PathLike | None = None) -> str:
        """Write the table as CSV, at full precision.

        Parameters
        ----------
        path : a file or an s3:// URL to write it to as well

        Returns
        -------
        The text, with a line for each problem and model.
        """
        return _written(_csv(self.relative_mse, self.ranks), path)

    def to_markdown(self, path: PathLike | None = None) -> str:
        """Write the table as Markdown.

        Parameters
        ----------
        path : a file or an s3:// URL to write it to as well

        Returns
        -------
        The text: the errors with their ranks, and the verdict of the rank tests.
        """
        table = _markdown(self.relative_mse, self.ranks)
        return _written(f"{table}\n{self._verdict()}\n", path)

    def to_latex(self, path: PathLike | None = None) -> str:
        """Write the table for LaTeX.

        Parameters
        ----------
        path : a file or an s3:// URL to write it to as well

        Returns
        -------
        The text of a `tabular` that needs no package.
        """
        table = _latex(self.relative_mse, self.ranks)
        return _written(f"{table}% {self._verdict()}\n", path)

    def _verdict(self) -> str:
        statistic, pvalue = self.friedman
        if np.isnan(pvalue):
            return "The rank tests need at least two models and two problems."
        return (
            f"Friedman's statistic is {statistic:.2f} (p = {pvalue:.2g}). At 95%, mean ranks "
            f"differ if they are {self.critical_difference():.2f} apart (Nemenyi)."
        )

    def __repr__(self) -> str:
        table = _plain(self.relative_mse, self.ranks)
        ranked = self.ranks.notna().any(axis=None)
        best = f"{one_line(self.best)} ranks best. " if ranked else ""
        title = "Relative MSE in per cent (100 is no skill), and rank"
        return f"{title}\n{table}\n\n{best}{self._verdict()}"


def _written(text: str, path: PathLike | None) -> str:
    if path is not None:
        write_whole(path, text.encode())
    return text


def rank(errors: pd.DataFrame) -> pd.DataFrame:
    """The ranks within each row, from 1 for the lowest. Ties share their mean rank."""
    # Digits beyond these are rounding, which may differ with the number of workers.
    rounded = errors.map(lambda value: float(f"{value:.9g}"))
    ranks = stats.rankdata(rounded, axis=1, nan_policy="propagate")
    return pd.DataFrame(ranks, errors.index, errors.columns)


def friedman(ranks: np.ndarray) -> Friedman:
    """The test on (data set, method) ranks. It is NaN with fewer than two of either."""
    if min(ranks.shape) < 2:
        return Friedman(np.nan, np.nan)
    if np.ptp(ranks) == 0:
        return Friedman(0.0, 1.0)
    if ranks.shape[1] == 2:
        # SciPy wants three methods. For two, the statistic is the χ² of their wins.
        result = stats.chisquare((ranks == 1).sum(axis=0))
    else:
        result = stats.friedmanchisquare(*ranks.T)
    return Friedman(float(result.statistic), float(result.pvalue))


def critical_difference(methods: int, data_sets: int, alpha: float) -> float:
    """The least difference of two mean ranks that Nemenyi's test calls significant.

    >>> round(critical_difference(6, 6, 0.05), 2)
    3.08
    """
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, such as 0.05, not {alpha!r}.")
    if min(methods, data_sets) < 2:
        return np.nan
    q = stats.studentized_range.ppf(1 - alpha, methods, np.inf) / np.sqrt(2)
    return float(q * np.sqrt(methods * (methods + 1) / (6 * data_sets)))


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


def _plain(errors: pd.DataFrame, ranks: pd.DataFrame) -> str:
    header, *rows = _cells(errors, ranks, str, "%s")
    table = pd.DataFrame([row[1:] for row in rows], [row[0] for row in rows], header[1:])
    return table.to_string()


def _csv(errors: pd.DataFrame, ranks: pd.DataFrame) -> str:
    """A line for each problem and model, at full precision."""
    names = [errors.index.map(as_text), errors.columns.map(as_text)]
    index = pd.MultiIndex.from_product(names, names=["problem", "model"])
    columns = {"relative_mse": errors.values.ravel(), "rank": ranks.values.ravel()}
    return pd.DataFrame(columns, index).to_csv(lineterminator="\r\n")


def _markdown(errors: pd.DataFrame, ranks: pd.DataFrame) -> str:
    header, *rows = _cells(errors, ranks, lambda text: _MARKDOWN.sub(r"\\\g<0>", text), "**%s**")
    rule = ["---", *["---:"] * len(errors.columns)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])


def _latex(errors: pd.DataFrame, ranks: pd.DataFrame) -> str:
    cells = _cells(errors, ranks, lambda text: text.translate(_LATEX), r"\textbf{%s}")
    header, *rows, means = (" & ".join(row) + r" \\" for row in cells)
    begin, rule = rf"\begin{{tabular}}{{l{'r' * len(errors.columns)}}}", r"\hline"
    return "\n".join([begin, rule, header, rule, *rows, rule, means, rule, "\\end{tabular}\n"])

"""The errors of several models on several problems, and what their ranks say."""

import os
from typing import TYPE_CHECKING

import fsspec
import numpy as np
import pandas as pd

from zsr_dask._archive import PathLike
from zsr_dask._checks import listing
from zsr_dask.selection import markup
from zsr_dask.selection.ranks import Friedman, critical_difference, friedman, rank

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Comparison:
    """What `compare` found. One can also be made from any table of errors.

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
        """Two mean ranks this far apart differ at level `alpha`, by Nemenyi's test."""
        problems, models = self.ranks.dropna().shape
        return critical_difference(models, problems, alpha)

    def plot(self, alpha: float = 0.05) -> "Figure":
        """The critical-difference diagram: a bar joins models that the test cannot tell apart."""
        from zsr_dask.report.critical_difference import diagram

        return diagram(self.mean_ranks, self.critical_difference(alpha), alpha)

    def to_csv(self, path: PathLike | None = None) -> str:
        """A line for each problem and model. It is also written to `path`, if there is one."""
        return _written(markup.csv(self.relative_mse, self.ranks), path)

    def to_markdown(self, path: PathLike | None = None) -> str:
        """The table with its ranks, and the tests' verdict. Also written to `path`."""
        table = markup.markdown(self.relative_mse, self.ranks)
        return _written(f"{table}\n{self._verdict()}\n", path)

    def to_latex(self, path: PathLike | None = None) -> str:
        """A `tabular` that needs no package, with the verdict as a comment. Also written."""
        table = markup.latex(self.relative_mse, self.ranks)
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
        table = markup.plain(self.relative_mse, self.ranks)
        ranked = self.ranks.notna().any(axis=None)
        best = f"{markup.one_line(self.best)} ranks best. " if ranked else ""
        title = "Relative MSE in per cent (100 is no skill), and rank"
        return f"{title}\n{table}\n\n{best}{self._verdict()}"


def _written(text: str, path: PathLike | None) -> str:
    if path is not None:
        with fsspec.open(os.fspath(path), "wt", encoding="utf-8", newline="", expand=False) as file:
            file.write(text)
    return text

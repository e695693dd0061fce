"""Scoring every grid point on the folds inside each training set."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from sklearn.exceptions import FitFailedWarning

from zsr_dask.models.fits import Fit
from zsr_dask.models.subset import Subset
from zsr_dask.models.trainer import Trainer
from zsr_dask.selection.grid import Grid, describe
from zsr_dask.selection.scores import Scores, score


@dataclass
class Tuning:
    """The trials inside one training set. `scores` and `errors` go by position in the grid."""

    grid: Grid
    errors: dict[int, Exception]
    scores: dict[int, list[Scores]] = field(default_factory=dict)
    fits: list[Fit] = field(default_factory=list)

    def _means(self) -> Scores:
        """Each score as an array over the grid: NaN for a point that failed or was not tried."""
        means = np.full((len(self.grid.points), len(Scores._fields)), np.nan)
        for position in self.scores.keys() - self.errors.keys():
            means[position] = np.mean(self.scores[position], axis=0)
        return Scores(*means.T)

    def best(self) -> int:
        if len(self.errors) == len(self.grid.points):
            raise next(iter(self.errors.values()))
        if not self.scores:
            return self.grid.usable[0]
        means = self._means()
        return self.grid.best(np.asarray(means.mse), np.nanmax(means.baseline_mse))

    def table(self) -> pd.DataFrame:
        means, points = self._means(), self.grid.points
        causes = [_cause(self.errors.get(position)) for position in range(len(points))]
        return pd.DataFrame(points).assign(
            mse=means.mse, relative_mse=means.relative_mse, error=causes
        )


def tune(
    trainer: Trainer, grid: Grid, folds: Sequence[Sequence[tuple[Subset, Subset]]]
) -> list[Tuning]:
    """One tuning for each list of (training, test) sets. All their fits run together."""
    tunings = [Tuning(grid, dict(grid.errors)) for _ in folds]
    flat = [(tuning, *sides) for tuning, own in zip(tunings, folds, strict=True) for sides in own]
    models = [grid.models[position] for position in grid.usable]
    outcomes = trainer.fit([(train, models) for _, train, _ in flat], "Tuning")

    trials = []
    for (tuning, train, test), own in zip(flat, outcomes, strict=True):
        for position, outcome in zip(grid.usable, own, strict=True):
            if isinstance(outcome, Exception):
                tuning.errors.setdefault(position, outcome)
            else:
                trials.append((tuning, position, train, test, outcome))
    squared = trainer.squared_errors([(test, fit) for *_, test, fit in trials])
    for (tuning, position, train, test, fit), errors in zip(trials, squared, strict=True):
        tuning.scores.setdefault(position, []).append(score(train, test, errors))
        tuning.fits.append(fit)
    return tunings


def warn_failures(grid: Grid, tunings: Sequence[Tuning]) -> None:
    errors = sorted({p: e for tuning in tunings for p, e in tuning.errors.items()}.items())
    if errors:
        lines = [f"{describe(grid.points[p])}: {_cause(error)}" for p, error in errors[:5]]
        warnings.warn(
            f"{len(errors)} of {len(grid.points)} grid points failed and were left out.\n"
            + "\n".join(lines),
            FitFailedWarning,
            stacklevel=4,
        )


def _cause(error: Exception | None) -> str:
    return "" if error is None else str(error) or repr(error)

"""Scoring every grid point on the folds inside each training set."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from sklearn.exceptions import FitFailedWarning

from zsr_dask.models.subset import Subset
from zsr_dask.models.trainer import Trainer
from zsr_dask.selection.grid import Grid, describe
from zsr_dask.selection.scores import Scores, score


@dataclass
class Tuning:
    """The trials inside one training set. `scores` and `errors` go by position in the grid."""

    grid: Grid
    folds: Sequence[tuple[Subset, Subset]]
    errors: dict[int, Exception] = field(default_factory=dict)
    scores: dict[int, list[Scores]] = field(default_factory=dict)
    converged: list[bool] = field(default_factory=list)

    def untried(self) -> list[int]:
        self.errors = self.grid.errors | self.errors
        tried = self.scores.keys() | self.errors.keys()
        return [p for p in self.grid.usable if p not in tried] if self.folds else []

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

    def chosen(self) -> int:
        scored = sorted(self.scores.keys() - self.errors.keys())
        mse = {point: np.array([one.mse for one in self.scores[point]]) for point in scored}
        return self.grid.settle(self.best(), mse)

    def table(self) -> pd.DataFrame:
        means, points = self._means(), self.grid.points
        causes = [_cause(self.errors.get(position)) for position in range(len(points))]
        return pd.DataFrame(points).assign(
            mse=means.mse, relative_mse=means.relative_mse, error=causes
        )


def tune(trainer: Trainer, tunings: Sequence[Tuning]) -> None:
    """Score every point, in rounds while any grid grows. All fits of a round run together."""
    while any(pending := [tuning.untried() for tuning in tunings]):
        _round(trainer, [(t, own) for t, own in zip(tunings, pending, strict=True) if own])
        for tuning in tunings:
            tuning.grid.grow(tuning.best())


def _round(trainer: Trainer, pending: Sequence[tuple[Tuning, list[int]]]) -> None:
    flat = [(tuning, own, *sides) for tuning, own in pending for sides in tuning.folds]
    requests = [(train, [tuning.grid.models[p] for p in own]) for tuning, own, train, _ in flat]
    trials = []
    for (tuning, own, train, test), fits in zip(flat, trainer.fit(requests, "Tuning"), strict=True):
        for position, outcome in zip(own, fits, strict=True):
            if isinstance(outcome, Exception):
                tuning.errors.setdefault(position, outcome)
            else:
                trials.append((tuning, position, train, test, outcome))
    squared = trainer.squared_errors([(test, fit) for *_, test, fit in trials])
    for (tuning, position, train, test, fit), errors in zip(trials, squared, strict=True):
        tuning.scores.setdefault(position, []).append(score(train, test, errors))
        tuning.converged.append(fit.converged)


def warn_failures(tunings: Sequence[Tuning]) -> None:
    errors = {describe(t.grid.points[p]): t.errors[p] for t in tunings for p in sorted(t.errors)}
    if errors:
        lines = [f"{point}: {_cause(error)}" for point, error in list(errors.items())[:5]]
        count = max(len(tuning.grid.points) for tuning in tunings)
        warnings.warn(
            f"{len(errors)} of {count} grid points failed and were left out.\n" + "\n".join(lines),
            FitFailedWarning,
            stacklevel=4,
        )


def _cause(error: Exception | None) -> str:
    return "" if error is None else str(error) or repr(error)

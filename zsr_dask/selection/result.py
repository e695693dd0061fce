"""What a cross-validation found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask._checks import warn
from zsr_dask.data.periods import Limit, Periods, check_period
from zsr_dask.data.problem import Problem
from zsr_dask.models.conditional import ConditionalDSIL
from zsr_dask.models.wrapper import SklearnRegressor
from zsr_dask.selection import saving
from zsr_dask.selection.agreement import MIN_COVERAGE, agreement, public_scores
from zsr_dask.selection.exceedance import fold_embeddings, scores_of, tallies
from zsr_dask.selection.importance import permutation_importance
from zsr_dask.selection.out_of_fold import fold_predictions, out_of_fold, out_of_fold_intervals
from zsr_dask.selection.presenting import LEVEL, NETWORK_NOTE, Result, notebook_html, terminal_text
from zsr_dask.selection.setup import Setup
from zsr_dask.training.estimator import ESTIMATORS, Estimator
from zsr_dask.training.folds import Fold


@dataclass(frozen=True, repr=False)
class CrossValidationResult(Result):
    """What `cross_validate` found.

    Attributes
    ----------
    folds : DataFrame with a row per outer fold: its chosen parameters, scores and sizes
    tuning : DataFrame with a row per outer fold and grid point: its mean inner scores, or `error`
    models : list of each outer fold's fitted model; empty if scikit-learn's were saved and loaded
    """

    folds: pd.DataFrame
    tuning: pd.DataFrame
    models: list[Estimator]
    _setup: Setup
    _folds: list[Fold]
    # The small tables that passes over the rows have given. They are saved with the result.
    _summaries: dict[str, pd.DataFrame] = field(default_factory=dict)
    # Each fold's distribution, kept for the next threshold but never saved.
    _embeddings: list[ConditionalDSIL] = field(default_factory=list)

    @property
    def relative_mse(self) -> float:
        """The mean over the outer folds, in per cent of a constant's error: 100 is no skill."""
        return float(self.folds["relative_mse"].mean(skipna=False))

    @cached_property
    def predictions(self) -> xr.DataArray:
        """Lazy out-of-fold predictions over (target, time): NaN outside the folds' test blocks."""
        problem = self._problem()
        return out_of_fold(self._folds, [fold_predictions(problem, one) for one in self.models])

    def scores(
        self,
        period: str | None = None,
        *,
        min_coverage: float = MIN_COVERAGE,
        client: Client | None = None,
    ) -> pd.DataFrame:
        """`zsr.scores` of the out-of-fold predictions: a row per target, and a last one overall.

        Folds test each target in only some weeks. So a year needs `min_coverage` of that share of
        its times, and its two means are over those times alone. A day needs it of all its times.
        """
        check_period(period, min_coverage)
        (table,) = self._agreement([period], min_coverage, client)
        return public_scores(table, period, min_coverage)

    def intervals(self, level: float = LEVEL, *, client: Client | None = None) -> xr.Dataset:
        """Lazy out-of-fold `prediction`, `lower` and `upper`, calibrated inside each fold."""
        return out_of_fold_intervals(self._problem(client), self._folds, self.models, level, client)

    def importance(self, *, client: Client | None = None) -> pd.DataFrame:
        """By how many per cent the held-out MSE rises when each input is scrambled, most first.

        The columns are `kind` ("feature" or "side"), `importance`, and its `spread` over the folds.
        """
        return self._summary(
            "importance",
            lambda: permutation_importance(self._problem(client), self._folds, self.models, client),
        )

    def exceedance_scores(
        self, threshold: float, period: str = "hour", *, client: Client | None = None
    ) -> pd.DataFrame:
        """How well exceedances are foreseen: a row per tested target, and a last one overall.

        Of `n` hours or days, `observed` were above the threshold and `expected` were foreseen.
        `skill` is the share by which `brier` is below `base_brier`, that of training's base rate.
        If the result is of another model, a default `ConditionalDSIL` is fitted on its folds.
        """
        return scores_of(self._tallies(Limit(threshold, period), client))

    def _tallies(self, limit: Limit, client: Client | None) -> pd.DataFrame:
        def compute() -> pd.DataFrame:
            limit.check(pd.Index(self._setup.record.time))
            problem = self._setup.problem(client)
            if not self._embeddings:
                own = [model for model in self.models if isinstance(model, ConditionalDSIL)]
                self._embeddings.extend(own or fold_embeddings(problem, self._folds, client))
            return tallies(problem, self._folds, self._embeddings, limit, client)

        return self._summary(f"above {limit.threshold!r} by {limit.period}", compute)

    def _agreement(
        self, wanted: list[str | None], min_coverage: float, client: Client | None
    ) -> list[pd.DataFrame]:
        keys = [f"scores by {own} at {min_coverage:g}" if own else "scores" for own in wanted]
        if new := {k: own for k, own in zip(keys, wanted, strict=True) if k not in self._summaries}:
            record = self._setup.record
            time, m = pd.Index(record.time), len(record.targets)
            averages = [
                Periods(
                    own,
                    time,
                    record.timezone,
                    min_coverage=min_coverage,
                    folds=self._folds,
                    n_targets=m,
                )
                if own
                else None
                for own in new.values()
            ]
            tables = agreement(self._pairs(client), averages, client)
            self._summaries.update(zip(new, tables, strict=True))
        return [self._summaries[key] for key in keys]

    def _summary(self, key: str, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        if key not in self._summaries:
            self._summaries[key] = compute()
        return self._summaries[key].copy()

    def _problem(self, client: Client | None = None) -> Problem:
        """The problem, for work that needs the models too."""
        if not self.models:
            raise ValueError(
                "This needs the fitted models, and scikit-learn's are not saved: files hold data, "
                "never code. Run cross_validate again."
            )
        return self._setup.problem(client)

    def _pairs(self, client: Client | None) -> xr.Dataset:
        problem = self._problem(client)
        observed = problem.data[problem._inputs.y].transpose("target", "time").variable
        return self.predictions.to_dataset(name="predicted").assign(observed=observed)

    def _content(self, client: Client | None) -> dict[str, Any]:
        record, models = self._setup.sealed(client), saving.pack_models(self.models)
        if self.models and not models and not isinstance(self.models[0], SklearnRegressor):
            warn(
                f"The result is saved without its {type(self.models[0]).__name__} models, whose "
                "predictors are your own code. It keeps its scores and its report."
            )
        if self.models and (not models or type(self.models[0]) not in ESTIMATORS.values()):
            # The last chance to learn what a report needs of these models.
            self._page(LEVEL, None, client)
        return {
            "of": "cross_validate",
            "record": record,
            "models": models,
            "folds": saving.Table.of(self.folds),
            "tuning": saving.Table.of(self.tuning),
            "positions": saving.pack_folds(self._folds, record),
            "summaries": {key: saving.Table.of(own) for key, own in self._summaries.items()},
        }

    @classmethod
    def _restore(cls, content: dict[str, Any], setup: Setup) -> "CrossValidationResult":
        return cls(
            content["folds"].frame(),
            content["tuning"].frame(),
            saving.unpack_models(content["models"]),
            setup,
            saving.unpack_folds(content["positions"]),
            {key: table.frame() for key, table in content["summaries"].items()},
        )

    def _headline(self) -> str:
        return f"Relative MSE {self.relative_mse:.1f}% (100% is no skill)"

    def __repr__(self) -> str:
        note = [NETWORK_NOTE] * self._setup.record.uses_network_readings
        return "\n".join([self._headline(), *note, terminal_text(self.folds.reset_index(), 60)])

    def _repr_html_(self) -> str:
        tables = {"Outer folds": self.folds, "Tuning": self.tuning}
        return notebook_html(self._headline(), self._setup.record.uses_network_readings, tables)

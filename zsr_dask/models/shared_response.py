"""The response that AutoDSIL's stations share: a kernel ridge regression that tunes itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from zsr_dask._archive import archived
from zsr_dask._checks import check_count
from zsr_dask.data.compass import is_direction
from zsr_dask.data.features import Feature, RunningMeans, Variable, Wind
from zsr_dask.data.periods import step_of
from zsr_dask.data.problem import Problem
from zsr_dask.data.rows import TrainingSet
from zsr_dask.kernels.features import (
    FeatureMap,
    Landmarks,
    Scaling,
    distinct_sample,
    strips,
    thinning,
)
from zsr_dask.kernels.functions import Kernel
from zsr_dask.solvers.blocks import Arrays, Pass, Program, RowBlock, join
from zsr_dask.stations.shared import CrossFitted, label_offsets, time_steps
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.kernels import influence
from zsr_dask.training.predictor import Predictor, Rows
from zsr_dask.training.response import Response, ResponseFit

# The shared response is fitted to a subsample of this many rows, and candidates to fewer.
_ROWS, _TRIAL_ROWS, _TRIAL_LANDMARKS = 40_000, 8_000, 128
# Landmarks² × rows is the time of a fit.
_MOST_PRODUCTS = 1e10
# Single precision may move the response by this share of its errors' standard deviation. An hour's
# 90% interval is over three of those wide, so that is a tenth of a thousandth of it.
_ROUNDING = 3e-4
_FOLDS, _RELEVANCE = 4, 0.7
# The ridge penalties to try, as shares of the features' total variance.
_PENALTIES = np.logspace(0, -7, 22)
# Running means count fully once this share of their weight falls on hours with weather.
_FULL_HISTORY = 0.8
_MOST_REMEMBERED = 30


class SharedResponse(Estimator):
    """A curved response to the features, fitted about each station's own mean.

    It tries up to `budget` candidates on held-out weeks, and so has fits that left them out.
    """

    budget: int = 6
    _has_own_kernel = True

    def _check_params(self) -> None:
        super()._check_params()
        check_count("budget", self.budget, least=1)

    def _needs(self, problem: Problem) -> list[Feature]:
        features, step = problem._inputs.features, step_of(problem.time)
        variables = [
            one if isinstance(one, Wind) else one.name
            for one in features
            if isinstance(one, Wind)
            or (isinstance(one, Variable) and _varies_in_time(problem, one.name))
        ]
        listed = any(isinstance(one, RunningMeans) for one in features)
        if step is None or listed or not 0 < len(variables) <= _MOST_REMEMBERED:
            return []
        hours = step / pd.Timedelta("1h")
        half_lives = (
            [hours * n for n in (1, 4, 16, 64)]
            if hours >= 24
            else [max(hours, 3) * n for n in (1, 4, 16)]
        )
        return [RunningMeans(variables, half_lives)]

    def solve(self, train: TrainingSet) -> Program[CrossFitted]:
        choose = partial(_choose, self.budget, self.n_components, train)
        return (yield Pass(partial(_subsample, train), choose))


def _varies_in_time(problem: Problem, name: str) -> bool:
    variable = problem.data.variables[name]
    return "time" in variable.dims and not is_direction(name, variable.attrs)


@archived("Chosen")
@dataclass(frozen=True)
class Chosen(Predictor):
    """The shared response that AutoDSIL chose, with the record of its choice.

    Where a row has little earlier weather, as the extra column `history` tells, `fit` gives way to
    `forgetful`, which reads no running mean and whose squared error is `loss` times as large.
    """

    fit: Predictor
    params: dict[str, Any]
    tuning: dict[str, tuple[Any, ...]]
    forgetful: Predictor | None = None
    history: int = 0
    loss: float = 1.0

    @property
    def inner(self) -> Predictor:
        return self.fit

    def _lacking(self, rows: Rows) -> np.ndarray:
        if self.forgetful is None or rows.extra is None:
            return np.zeros(len(rows))
        # A mean of the first few hours swings far more than a true running mean would.
        return np.clip(1 - (rows.extra[self.history] / _FULL_HISTORY) ** 2, 0, 1)

    def mean(self, rows: Rows) -> np.ndarray:
        means, lacking = self.fit.mean(rows), self._lacking(rows)
        if self.forgetful and (short := lacking > 0).any():
            means[short] += lacking[short] * (self.forgetful.mean(rows[short]) - means[short])
        return means

    def widening(self, rows: Rows) -> np.ndarray:
        return np.sqrt(1 + self._lacking(rows) * (self.loss - 1))


def _subsample(train: TrainingSet, blocks: Sequence[RowBlock]) -> Arrays:
    """The features, output, target and time of about the same number of each station's rows."""
    shares, offsets = _ROWS / len(train.sites) / train.moments.rows, label_offsets(train.sites)
    parts = []
    for block in blocks:
        targets = block.row_targets()
        kept = thinning(block.times + offsets[targets], shares[targets])
        x = block.values[1:-1].compress(kept, axis=1).T + block.origin
        parts.append((x, block.y[kept], targets[kept], block.times[kept]))
    return join(parts)


class _Candidate(NamedTuple):
    kernel_x: str
    output_transform: str | None
    running_means: bool
    width: float = 1.0


class _Trial(NamedTuple):
    """A candidate's fit to all the rows and then to each fold's, its penalty and its errors."""

    fits: list[Predictor]
    bandwidth: float | None
    landmarks: int
    penalty: float
    mse: float
    relative_mse: float


class _Sample:
    """The subsample on which candidates are fitted, each station about its own mean."""

    def __init__(
        self,
        train: TrainingSet,
        x: np.ndarray,
        y: np.ndarray,
        targets: np.ndarray,
        times: np.ndarray,
    ) -> None:
        steps, _, length = time_steps(train)
        blocks = steps // length
        self.fold_of = np.searchsorted(np.unique(blocks[times]), blocks) % _FOLDS
        # In an order of their own, so that the order of the stations changes nothing.
        order = np.lexsort([times, label_offsets(train.sites)[targets], self.fold_of[times]])
        self.train, self.x, self.y = train, x[order], y[order]
        self.targets, self.folds = targets[order], self.fold_of[times][order]
        self.running = train.inputs.marks(lambda feature: isinstance(feature, RunningMeans))
        # An impossible value lingers in the running means, where it must not set their scale.
        self.scaling = Scaling.of(self.x.clip(*np.quantile(self.x, [0.001, 0.999], axis=0)))
        full = Scaling.of(self.x).scale
        self.scaling = replace(self.scaling, scale=np.where(self.running, self.scaling.scale, full))
        self._maps: dict[bool, tuple[FeatureMap, np.ndarray]] = {}

    def _some(self, count: int) -> np.ndarray:
        return np.flatnonzero(thinning(np.arange(len(self.y)), count / len(self.y)))

    def _response(
        self, transform: str | None, rows: np.ndarray
    ) -> tuple[Response, np.ndarray, np.ndarray]:
        """The response, and the rows' values of it as their stations' means and the rest."""
        response = Response.of(self.train, transform, kriged=True)
        values, targets = response(self.x[rows], self.y[rows]), self.targets[rows]
        level = (np.bincount(targets, values) / np.bincount(targets).clip(1))[targets]
        return response, level, values - level

    def _features(self, candidate: _Candidate, landmarks: int) -> FeatureMap:
        """The kernel's features. A column that is left out has an infinite scale."""
        center, unused = self.scaling.center, self.running & (not candidate.running_means)
        scale = np.where(unused, np.inf, self.scaling.scale)
        if candidate.kernel_x == "linear" or not len(center):
            return FeatureMap(center, scale, Kernel("linear"))
        if (key := candidate.running_means) not in self._maps:
            rows = self._some(_TRIAL_ROWS)
            x = (self.x[rows] - center) / scale
            rest = self._response(candidate.output_transform, rows)[2]
            stretch = influence(x, rest, distinct_sample(x, 500)) ** _RELEVANCE
            scale = scale / stretch * np.sqrt(np.mean(stretch**2))
            points = distinct_sample(self.scaling.scaled(self.x), 2000) * self.scaling.scale / scale
            self._maps[key] = (
                FeatureMap(center, scale, Kernel.on(points[:500], candidate.kernel_x)),
                points,
            )
        usual, points = self._maps[key]
        kernel = replace(usual.kernel, bandwidth=usual.kernel.bandwidth * candidate.width)
        return replace(usual, kernel=kernel).at(points[:landmarks])

    def fit(self, candidate: _Candidate, count: int, landmarks: int) -> _Trial:
        """Ridge regression on `count` rows, with the penalty that predicts held-out blocks best."""
        rows, whitened = self._some(count), self._features(candidate, landmarks)
        response, level, rest = self._response(candidate.output_transform, rows)
        # Whitening the sums spares whitening every row.
        features, whitening = whitened.unwhitened(np.eye(whitened.width + 1))
        whitening, targets, x = whitening[1:, 1:], self.targets[rows], self.x[rows]
        z = np.empty((len(rows), features.width))
        for strip in strips(len(rows), features.width):
            z[strip] = features(x[strip])
        sizes = np.bincount(targets).clip(1)
        # Not `group_sums`, which would copy z to look for gaps.
        means = csr_array((1 / sizes[targets], (targets, np.arange(len(rows))))) @ z
        for strip in strips(len(rows), features.width):
            z[strip] -= means[targets[strip]]
        parts = [
            slice(*ends) for ends in pairwise(np.searchsorted(self.folds[rows], range(_FOLDS + 1)))
        ]
        grams = np.array([whitening.T @ (z[part].T @ z[part]) @ whitening for part in parts])
        crosses = np.array([rest[part] @ z[part] @ whitening for part in parts])
        gram, cross = grams.sum(axis=0), crosses.sum(axis=0)
        penalties = _PENALTIES * (np.trace(gram) or 1)
        solved = np.array(
            [
                _ridge_path(gram - g, cross - c, penalties)
                for g, c in zip(grams, crosses, strict=True)
            ]
        )
        losses = np.einsum("fpi,fpi->p", solved, solved @ grams - 2 * crosses[:, None])
        best = int(losses.argmin())
        whole = np.linalg.solve(gram + penalties[best] * np.eye(len(gram)), cross)
        coef = np.vstack([whole, solved[:, best]]) @ whitening.T

        held_out = np.concatenate(
            [z[part] @ own for part, own in zip(parts, coef[1:], strict=True)]
        )
        errors = self.y[rows] - response.back(x, (level + held_out)[:, None])[:, 0]
        mse, spread = (
            np.mean((own - (np.bincount(targets, own) / sizes)[targets]) ** 2)
            for own in (errors, self.y[rows])
        )
        constants = level.mean() - coef @ (sizes @ means) / sizes.sum()
        single = _rounding(features, coef.T) < _ROUNDING * np.std(rest - held_out)
        shared = [
            _Shared(features, weights, constant, bool(single))
            for weights, constant in zip(coef, constants.tolist(), strict=True)
        ]
        term = float(errors.mean())
        fits: list[Predictor] = [ResponseFit(one, response, 1, term, None, True) for one in shared]
        bandwidth = None if features.features is None else features.kernel.bandwidth
        return _Trial(
            fits, bandwidth, features.width, penalties[best], mse, 100 * mse / (spread or 1)
        )


@archived("SharedResponse")
@dataclass(frozen=True)
class _Shared(Predictor):
    """constant + z(x) · coef. With `single`, the kernel is computed in single precision."""

    features: FeatureMap
    coef: np.ndarray
    constant: float
    single: bool = False

    def mean(self, rows: Rows) -> np.ndarray:
        return self.constant + self.features.project(rows.x, self.coef, self.single)


def _rounding(features: FeatureMap, coef: np.ndarray) -> float:
    """The largest error of single precision at the landmarks, where the kernel is largest."""
    if not isinstance(at := features.features, Landmarks):
        return np.inf
    arguments = at.landmarks, at.landmarks, coef
    return float(np.abs(at.kernel.times_in_single(*arguments) - at.kernel.times(*arguments)).max())


def _ridge_path(gram: np.ndarray, cross: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    spectrum, axes = np.linalg.eigh(gram)
    return (cross @ axes / (spectrum.clip(0) + penalties[:, None])) @ axes.T


def _choose(
    budget: int, n_components: int, train: TrainingSet, *subsample: np.ndarray
) -> CrossFitted:
    """Try up to `budget` candidates, each one change from the best so far, and fit the best."""
    sample, few = _Sample(train, *subsample), min(n_components, _TRIAL_LANDMARKS)
    trials: dict[_Candidate, _Trial] = {}
    positive = train.limits.floor == 0 and train.total.mean[0, -1] > 0
    best = _Candidate("matern", "sqrt" if positive else None, bool(sample.running.any()))
    changes: list[dict[str, Any]] = [
        {},
        {"running_means": False},
        {"output_transform": None},
        {"kernel_x": "linear"},
        {"width": 2.0},
        {"width": 0.5},
        {"width": 4.0},
        {"width": 0.25},
    ]
    for change in changes:
        candidate = best._replace(**change)
        pointless = best.kernel_x == "linear" and "width" in change
        if candidate not in trials and len(trials) < budget and not pointless:
            trials[candidate] = sample.fit(candidate, _TRIAL_ROWS, few)
            best = min(trials, key=lambda one: trials[one].mse)
    rows = len(sample.y)
    landmarks = int(min(n_components, np.sqrt(_MOST_PRODUCTS / rows), max(rows / 20, few)))
    final = sample.fit(best, _ROWS, landmarks)
    table = [
        candidate._asdict()
        | {
            "bandwidth_x": own.bandwidth,
            "C": 1 / (2 * own.penalty),
            "mse": own.mse,
            "relative_mse": own.relative_mse,
        }
        for candidate, own in trials.items()
    ]
    tuning = {name: tuple(row[name] for row in table) for name in table[0] if name != "width"}
    params: dict[str, Any] = {
        "C": float(1 / (2 * final.penalty)),
        "loss": "squared",
        "kernel_x": best.kernel_x,
        "output_transform": best.output_transform,
        "max_rows": _ROWS,
    }
    if final.bandwidth:
        params |= {
            "bandwidth_x": final.bandwidth,
            "relevance": _RELEVANCE,
            "n_components": final.landmarks,
        }
    fits = [Chosen(fit, params, tuning) for fit in final.fits]
    if best.running_means:
        plain = best._replace(running_means=False)
        other = sample.fit(plain, 2 * _TRIAL_ROWS, few)
        history = [name.endswith("_history") for name in train.inputs.extra_names].index(True)
        loss = max(other.relative_mse / (final.relative_mse or 1), 1.0)
        fits = [
            replace(fit, forgetful=own, history=history, loss=loss)
            for fit, own in zip(fits, other.fits, strict=True)
        ]
    return CrossFitted(fits[0], fits[1:], sample.fold_of, best.output_transform is not None)

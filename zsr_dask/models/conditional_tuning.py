"""Choosing a conditional embedding's kernel and λ on a pilot sample, by zero-shot folds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from zsr_dask.data.loading import plain_blocks
from zsr_dask.data.rows import TrainingSet
from zsr_dask.embeddings.distributions import (
    ATOMS,
    Basis,
    ProductKernel,
    Sums,
    choose_atoms,
    cuts_of,
    searches_bandwidth,
)
from zsr_dask.kernels.features import FeatureMap, Nystroem
from zsr_dask.solvers.blocks import Moments, measure, run_program
from zsr_dask.training.kernels import FeatureKernel, SideKernel

_SEARCH_RANK, _FOLDS, _RUNS = 128, 3, 48
# The values to try for each setting, and the place to start from. Widths multiply the median.
_LADDERS = {
    "side_scale": ([0.0, 0.03, 0.1, 0.3, 1.0, 3.0], 2),
    "relevance": ([0.0, 0.7, 1.4], 1),
    "width": ([0.125, 0.25, 0.5, 1.0, 2.0, 4.0], 3),
}


@dataclass(frozen=True)
class Settings:
    """The parameters of `ConditionalDSIL`."""

    kernel_x: str
    kernel_s: str | None
    bandwidth_x: float | None
    regularization: float | None
    n_components: int
    relevance: float | None
    side_scale: float | None


@dataclass(frozen=True)
class Tuned:
    """A basis, and the parameters that were chosen for it."""

    basis: Basis
    choice: dict[str, Any]


class _Point(NamedTuple):
    kernel_s: str
    side_scale: float
    relevance: float
    width: float


def tune(
    settings: Settings, train: TrainingSet, pilot: np.ndarray, extremes: np.ndarray, share: float
) -> Tuned:
    """`pilot` is this share of the rows, with the columns target, clock, x and y."""
    targets, x, y = pilot[:, 0].astype(int), pilot[:, 2:-1], pilot[:, -1]
    blocks = plain_blocks(x, y, targets, None)
    sample = replace(train, moments=Moments(*measure(blocks)))
    rows, n_side = np.hstack([x, train.side[targets]]), train.side.shape[1]
    cells, trains = _zero_shot_cells(targets, pilot[:, 1])
    cuts, order = cuts_of(y), np.random.default_rng(0).permutation(len(y))
    given = settings.regularization and settings.regularization * share

    @cache
    def on_features(relevance: float) -> FeatureMap:
        kernel = FeatureKernel(settings.kernel_x, settings.bandwidth_x, relevance, 1, True)
        return run_program(kernel.fit(sample), [blocks])[0]

    @cache
    def on_side(name: str) -> FeatureMap:
        return SideKernel(name, None, 1, True).fit(train)[0]

    @cache
    def trial(rank: int, point: _Point) -> tuple[float, Tuned]:
        of_x = on_features(point.relevance)
        of_s = on_side(point.kernel_s)
        kernel = replace(of_x.kernel, bandwidth=of_x.kernel.bandwidth * point.width)
        if n_side:
            weight = point.side_scale**2
            kernel = ProductKernel(kernel.name, kernel.bandwidth, n_side, of_s.kernel, weight)
        center, scale = np.append(of_x.center, of_s.center), np.append(of_x.scale, of_s.scale)
        scaled = (rows[order] - center) / scale
        # Pivoting finds all of a finite span, where landmarks at random miss a rare site.
        features = (
            Nystroem.pivoted(kernel, scaled, rank)
            if kernel.name == "linear"
            else Nystroem.at(kernel, scaled[:rank])
        )
        basis = Basis(center, scale, features, cuts, cuts)
        penalty, loss = Sums.of(basis, rows, y, cells, len(trains)).cross_validate(given, trains)
        choice = point._asdict() | {"bandwidth_x": kernel.bandwidth}
        del choice["width"]
        return loss, Tuned(basis, choice | {"regularization": penalty / share})

    rank = min(settings.n_components, _SEARCH_RANK)
    described = bool(np.ptp(train.side, axis=0).any())
    chosen = _search(settings, described, lambda point: trial(rank, point)[0])
    _, best = trial(settings.n_components, chosen)
    atoms = choose_atoms(np.append(y, [extremes.min(), extremes.max()]), ATOMS)
    return replace(best, basis=replace(best.basis, atoms=atoms))


def _search(settings: Settings, described: bool, loss: Callable[[_Point], float]) -> _Point:
    """Settle what was left open, one setting at a time. `described` means that targets differ."""
    fixed: dict[str, Any] = {
        "side_scale": settings.side_scale if described else 0.0,
        "relevance": 0.0 if settings.kernel_x in ("linear", "delta") else settings.relevance,
        "width": None if searches_bandwidth(settings.kernel_x, settings.bandwidth_x) else 1.0,
    }

    def descend(point: _Point, name: str) -> _Point:
        values, at = _LADDERS[name]
        for step in (1, -1) if fixed[name] is None else ():
            while 0 <= at + step < len(values):
                changed: dict[str, Any] = {name: values[at + step]}
                if loss(point._replace(**changed)) >= loss(point):
                    break
                point, at = point._replace(**changed), at + step
        return point

    start = {k: own[at] if fixed[k] is None else fixed[k] for k, (own, at) in _LADDERS.items()}
    kernels = [settings.kernel_s] if settings.kernel_s else ["linear", "rbf"][: 1 + described]
    point = min((descend(_Point(name, **start), "side_scale") for name in kernels), key=loss)
    return descend(descend(point, "relevance"), "width")


def _zero_shot_cells(targets: np.ndarray, clock: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cell, and for each cell those that share neither its targets nor its times."""
    _, target = np.unique(targets, return_inverse=True)
    times, time = np.unique(clock, return_inverse=True)
    run = time * min(_RUNS, len(times)) // len(times)
    by_target, by_time = np.divmod(np.arange(_FOLDS**2), _FOLDS)
    # A lone target, or a lone time, cannot be held out.
    trains = (by_target[:, None] != by_target) | (target.max() == 0)
    trains &= (by_time[:, None] != by_time) | (len(times) == 1)
    return target % _FOLDS * _FOLDS + run % _FOLDS, trains

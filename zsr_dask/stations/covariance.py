"""The covariance of sites' levels, a sum of terms, and the posterior of its parameters.

    linear in the descriptors + smooth in them + far + near + the site's own + its instrument's

Parameters are held with a row for each draw from their posterior, and kernels have that axis first.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import iadd
from typing import Any

import numpy as np
from scipy.linalg import lapack, solve_triangular
from scipy.spatial import KDTree
from scipy.special import softmax

from zsr_dask._archive import archived
from zsr_dask.data.sites import median_distance
from zsr_dask.kernels.features import varies
from zsr_dask.stations import priors

TERMS = list(priors.VARIANCES)
# The columns of the parameters that follow the terms' variances. The relevances come last.
_LENGTH, _FAR, _NEAR, _GROWTH, _RELEVANCES = range(len(TERMS), len(TERMS) + 5)
# The parameters are learned from at most this many sites.
_MOST_SITES = 700
# The sampler's steps: before the expected levels are fixed, after that, and while draws are kept.
_FIRST_STEPS, _SETTLING_STEPS, _KEPT_STEPS = 10, 12, 12
_STEP, _FRICTION = 0.6, 0.6


@archived("Points")
@dataclass(frozen=True)
class Points:
    """Sites as the covariance sees them. Leading axes count sites.

    Attributes
    ----------
    descriptors, positions : standardised side information, and coordinates in km
    sites, places : numbers for measured sites and for their places, and -1 for any other site
    """

    descriptors: np.ndarray
    positions: np.ndarray
    sites: np.ndarray
    places: np.ndarray

    def __len__(self) -> int:
        return len(self.sites)

    def __getitem__(self, which: Any) -> "Points":
        return Points(*(part[which] for part in vars(self).values()))


@archived("SiteCovariance")
@dataclass(frozen=True)
class Covariance:
    """Draws of the covariance between sites.

    Attributes
    ----------
    parameters : over (draw, parameter), as logarithms
    groups : the number of each column's descriptor. A category has several columns
    own_range : the distance within which sites with one description share their own term
    expected : a site's expected level, in standard deviations, is `descriptors @ expected`
    bounds : the least and the greatest expected level among the measured sites
    outlying : for each measured site, any further variance that is its alone
    """

    parameters: np.ndarray
    groups: np.ndarray
    own_range: float
    expected: np.ndarray
    bounds: np.ndarray
    outlying: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def __len__(self) -> int:
        return len(self.parameters)

    def __getitem__(self, draws: Any) -> "Covariance":
        return replace(self, parameters=self.parameters[draws])

    @cached_property
    def variances(self) -> np.ndarray:
        """Over (draw, term)."""
        return np.exp(self.parameters[:, : len(TERMS)])

    @cached_property
    def relevances(self) -> np.ndarray:
        """Over (draw, descriptor). Each draw's sum to 1."""
        logs = self.parameters[:, _RELEVANCES:]
        return softmax(logs, axis=1) if logs.size else logs

    @cached_property
    def lengths(self) -> np.ndarray:
        """Over (draw, 3): the smooth term's length, and the far and the near range."""
        return np.exp(self.parameters[:, _LENGTH:_GROWTH])

    def thinned(self, most: int) -> "Covariance":
        """At most this many of the draws."""
        return self[:: -(-len(self) // most)]

    def with_variances(self, variances: np.ndarray) -> "Covariance":
        """The mean draw with each of these rows of variances, and an own term of one size."""
        parameters = np.tile(self.parameters.mean(axis=0), (len(variances), 1))
        parameters[:, : len(TERMS)] = np.log(variances.clip(1e-12))
        parameters[:, _GROWTH] = 0
        parameters[:, _RELEVANCES:] = np.log(self.relevances.mean(axis=0))
        return replace(self, parameters=parameters, outlying=np.zeros(0))

    def further_variances(self, points: Points) -> np.ndarray:
        """What `outlying` gives each site."""
        return np.append(self.outlying, 0)[points.sites.clip(max=len(self.outlying))]

    def expected_levels(self, points: Points) -> np.ndarray:
        return (points.descriptors @ self.expected).clip(*self.bounds)

    def local_scales(self, points: Points) -> np.ndarray:
        """What the own and the instrument's deviations are multiplied by, over (draw, site)."""
        return np.exp(self.parameters[:, _GROWTH, None] * self.expected_levels(points))

    def weighted(self, points: Points) -> np.ndarray:
        """The descriptors times the roots of their relevances, over (draw, site, column)."""
        return points.descriptors * np.sqrt(self.relevances)[:, None, self.groups]

    def __call__(self, a: Points, b: Points) -> np.ndarray:
        """Over (draw, site of a, site of b). One draw also takes a stack of sets of sites."""
        return _Terms(self, a, b).total()

    def term_variances(self, points: Points) -> np.ndarray:
        """Each term's variance at each site, over (term, draw, site)."""
        described, placed = bool(self.groups.size), bool(points.positions.shape[-1])
        squares, local = (self.weighted(points) ** 2).sum(axis=-1), self.local_scales(points) ** 2
        ones = np.ones(squares.shape)
        sizes = [squares, described * ones, placed * ones, placed * ones, local, local]
        return self.variances.T[..., None] * sizes

    def spreads(self, points: Points) -> dict[str, float]:
        """How much each term makes these sites differ from each other, as a mean variance."""
        terms = _Terms(self, points, points).terms
        spreads = {name: np.einsum("dii->di", k).mean() - k.mean() for name, k in terms.items()}
        # Where the sites are all alike in a term, rounding can leave it just below 0.
        return {name: max(spread, 0.0) for name, spread in spreads.items()}

    def diagonal(self, points: Points) -> np.ndarray:
        """Each site's variance, over (draw, site)."""
        return self.term_variances(points).sum(axis=0) + self.further_variances(points)


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # Coordinate by coordinate, since a difference of squares would lose the metres.
    squares: Any = 0
    for axis in range(a.shape[-1]):
        squares = squares + (a[..., :, None, axis] - b[..., None, :, axis]) ** 2
    return np.sqrt(squares)


class _Terms:
    """The covariance's terms between two sets of sites, each with its variance."""

    def __init__(self, covariance: Covariance, a: Points, b: Points) -> None:
        linear, smooth, far, near, own, instrument = covariance.variances.T[..., None, None]
        self.length, self.far_range, self.near_range = covariance.lengths.T[..., None, None]
        self.terms: dict[str, np.ndarray] = {}
        if covariance.groups.size:
            self.weighted, others = covariance.weighted(a), covariance.weighted(b)
            self.terms["linear"] = linear * self.weighted @ others.mT
            # The Matérn kernel with ν = 3/2. One product gives the squared distances.
            x, y = (3**0.5 / self.length * part for part in (self.weighted, others))
            squares = [(part**2).sum(axis=-1, keepdims=True) for part in (x, y)]
            left = np.concatenate([-2 * x, squares[0], np.ones_like(squares[0])], axis=-1)
            right = np.concatenate([y, np.ones_like(squares[1]), squares[1]], axis=-1)
            self.apart = left @ right.mT
            np.sqrt(np.abs(self.apart, out=self.apart), out=self.apart)
            self.decay = _decay(self.apart, np.ones(1), smooth)
            self.terms["smooth"] = self.decay * self.apart
            self.terms["smooth"] += self.decay
        if a.positions.shape[-1]:
            self.distance = _distances(a.positions, b.positions)
            self.terms["far"] = _decay(self.distance, self.far_range, far)
            self.terms["near"] = _decay(self.distance, self.near_range, near)
            close = self.distance < 20 * covariance.own_range
            one_place = close * np.exp(close * self.distance / -covariance.own_range)
        else:
            one_place = _same(a.places, b.places)
        # Most cells of a map are too far from every measurement to share these two terms.
        if one_place.any():
            local = covariance.local_scales(a)[..., None] * covariance.local_scales(b)[..., None, :]
            self.terms["own"] = own * one_place * local
            if covariance.groups.size:
                # The own term is the smooth one, times this.
                self.own_over_smooth = self.terms["own"] / smooth
                self.terms["own"] = self.own_over_smooth * self.terms["smooth"]
            if (same := _same(a.sites, b.sites)).any():
                self.terms["instrument"] = instrument * same * local
                self.terms["outlying"] = (
                    same * covariance.further_variances(a)[..., None]
                ) * np.ones_like(own)
        self.shape = len(covariance), *one_place.shape[-2:]

    def total(self) -> np.ndarray:
        first, *others = self.terms.values() or [np.zeros(self.shape)]
        return reduce(iadd, others, first.copy())


def _decay(distance: np.ndarray, reach: np.ndarray, variance: np.ndarray) -> np.ndarray:
    values = distance * (-1 / reach)
    values += np.log(variance)
    return np.exp(values, out=values)


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a[..., None] == b[..., None, :]) & (a[..., None] >= 0)


def prior_of(
    groups: np.ndarray, spread: float, across: float, bandwidth: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance of the parameters, before any site is seen.

    `spread` is the deviation that sites' levels are expected to have, and `across` the median
    distance between sites, or 0. A `bandwidth` asks for no linear term and, unless it is 0, fixes
    the smooth term's length at that many standard deviations of each descriptor.
    """
    each = [*priors.VARIANCES.values(), priors.LENGTH, priors.FAR_RANGE, priors.NEAR_RANGE]
    each += [priors.GROWTH, *[priors.RELEVANCE] * (groups.max(initial=-1) + 1)]
    medians, deviations = np.array(each).T
    # The terms that the sites' information allows share the whole of the expected spread.
    allowed = np.repeat([groups.size > 0, bool(across), True], 2)
    medians[: len(TERMS)] *= spread**2 / (medians[: len(TERMS)] @ allowed)
    medians[[_FAR, _NEAR]] *= across or 1
    if bandwidth is not None:
        medians[TERMS.index("linear")] *= 1e-6
    if bandwidth:
        medians[_LENGTH], deviations[_LENGTH] = bandwidth / np.sqrt(groups.max(initial=0) + 1), 0.01
    covariance = np.diag(deviations**2)
    covariance[: len(TERMS), : len(TERMS)] += priors.SHARED_FACTOR.deviation**2
    return np.log(medians), covariance


def learn_covariance(
    points: Points,
    groups: np.ndarray,
    values: np.ndarray,
    noise: np.ndarray,
    shared_errors: np.ndarray,
    spread: float,
    bandwidth: float | None = None,
    outlying: np.ndarray | None = None,
    ratio: bool = False,
) -> Covariance:
    """Draws from the parameters' posterior, by Langevin dynamics with fixed random numbers.

    Parameters
    ----------
    points, values, noise : each measurement's site, its value and the variance of its own error
    shared_errors : over (measurement, error): the deviations of errors that several share
    spread, bandwidth, outlying : as for `prior_of` and `Covariance`
    ratio : whether the values are logarithms of an amount
    """
    across, used = median_distance(points.positions), _some_sites(points)
    own_range = min(priors.OWN_RANGE, priors.OWN_RANGE_SHARE * (across or np.inf))
    mean, covariance = prior_of(groups, spread, across, bandwidth)
    precision, values = np.linalg.inv(covariance), values[used] - values.mean()
    # A wide prior on the overall mean makes this the restricted likelihood.
    known = shared_errors[used] @ shared_errors[used].T + np.diag(noise[used])
    known += 100 * max(spread**2, values.var())
    points = points[used]

    # Small networks leave the parameters most in doubt, and are the cheapest to sample.
    chains = int(np.clip(16_000 / len(values) ** 2, 1, 12))
    draws = int(np.clip(3000 / len(values), 6, 36))
    rng = np.random.default_rng(0)
    near = np.arange(len(mean)) == TERMS.index("near")
    start = np.tile(mean - 4 * near, (chains, 1))
    current = Covariance(start, groups, own_range, np.zeros(len(groups)), np.zeros(2))
    current = current if outlying is None else replace(current, outlying=outlying)
    velocity, information = np.zeros(start.shape), np.zeros(precision.shape)
    slopes, kept = np.zeros(len(groups)), []
    for step in range(_FIRST_STEPS + _SETTLING_STEPS + _KEPT_STEPS):
        gradient, curvature, linear_slopes = _derivatives(current, points, values, known)
        # Between stations that are far apart, the near term can pass for their own. It is held
        # back until the own term can follow the level, and must then earn its place.
        centre = mean - 4 * (step < _FIRST_STEPS + 2) * near
        gradient -= (current.parameters - centre) @ precision
        if ratio:
            variances = current.variances / priors.SUMMED_VARIANCE
            pull, terms = variances * variances.sum(axis=1, keepdims=True), np.arange(len(TERMS))
            gradient[:, terms] -= pull
            curvature[terms, terms] += 2 * pull.mean(axis=0)
        information += (curvature - information) / min(step + 1, 3)
        # Each direction moves in units of its own doubt, and never far in one step.
        root = np.linalg.cholesky(precision + information + 0.3 * np.eye(len(mean)))
        velocity += _STEP * solve_triangular(root, gradient.T, lower=True, check_finite=False).T
        kicks = rng.standard_normal(start.shape[::-1]).T
        slowed = _FRICTION * velocity + np.sqrt(1 - _FRICTION**2) * kicks
        move = solve_triangular(root.T, (velocity + slowed).T, check_finite=False).T * _STEP / 2
        shortened = np.minimum(1, 2 / np.abs(move).max(axis=1, keepdims=True))
        current = replace(current, parameters=current.parameters + shortened * move)
        velocity = shortened * slowed
        slopes += (step >= _FIRST_STEPS // 2) * linear_slopes
        if step + 1 == _FIRST_STEPS:
            levels = points.descriptors @ slopes
            # The sites that are used may all be alike, where only a few of many differ.
            if varies(levels.mean(), levels.var()):
                bounds = np.array([levels.min(), levels.max()]) / levels.std()
                current = replace(current, expected=slopes / levels.std(), bounds=bounds)
        if step >= _FIRST_STEPS + _SETTLING_STEPS:
            kept.append(current.parameters)
    from_each = min(-(-draws // chains), _KEPT_STEPS)
    steps = np.linspace(_KEPT_STEPS - 1, 0, from_each).round().astype(int)
    return replace(current, parameters=np.vstack([kept[step] for step in steps]))


def _some_sites(points: Points) -> np.ndarray:
    """All the rows, or some from all over with their neighbours, which show the near term."""
    if len(points) <= _MOST_SITES:
        return np.arange(len(points))
    spread_out = np.random.default_rng(0).permutation(len(points))[:_MOST_SITES]
    if not points.positions.shape[1]:
        return np.sort(spread_out)
    centres = points.positions[spread_out[: _MOST_SITES // 8]]
    neighbours = KDTree(points.positions).query(centres, 5)[1]
    return np.union1d(neighbours, spread_out[: _MOST_SITES // 2])


def _inverses(matrices: np.ndarray) -> np.ndarray:
    if matrices.shape[-1] < 40:
        return np.linalg.inv(matrices)
    lower = np.array([lapack.dpotri(np.linalg.cholesky(one).T)[0] for one in matrices])
    return lower + lower.mT - lower * np.eye(matrices.shape[-1])


def _derivatives(
    covariance: Covariance, points: Points, values: np.ndarray, known: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The log likelihood's gradient for each draw, and two means over the draws: the average
    information of Gilmour, Thompson and Cullis (1995), and the linear term's slopes.

    With K the covariance and α = K⁻¹ values, a parameter that changes K by D has the gradient
    (αᵀDα − tr K⁻¹D) / 2, and the information is made of the vectors Dα.
    """
    parts = _Terms(covariance, points, points)
    total = parts.total() + known
    inverse = _inverses(total + 1e-10 * total[:, :1, :1] * np.eye(len(values)))
    alpha = (inverse @ values)[..., None]
    traces = np.zeros(covariance.parameters.shape)
    changes = np.zeros((*traces.shape, len(values)))

    def add(parameter: int, change: np.ndarray) -> None:
        traces[:, parameter] = np.einsum("dij,dij->d", inverse, change)
        changes[:, parameter] = (change @ alpha)[..., 0]

    for parameter, name in enumerate(TERMS):
        if name in parts.terms:
            add(parameter, parts.terms[name])
    if "far" in parts.terms:
        add(_FAR, parts.terms["far"] * (parts.distance / parts.far_range))
        add(_NEAR, parts.terms["near"] * (parts.distance / parts.near_range))
    local = parts.terms["own"] + parts.terms["instrument"]
    levels = covariance.expected_levels(points)
    add(_GROWTH, local * (levels[:, None] + levels))
    slopes = np.zeros(len(covariance.groups))
    if covariance.groups.size:
        # What the covariance loses for each unit of squared distance between the descriptors.
        steepness = (1 + parts.own_over_smooth) * parts.decay * (1.5 / parts.length**2)
        add(_LENGTH, steepness * parts.apart**2 * (parts.length**2 / 1.5))
        x, linear = parts.weighted, covariance.variances[:, :1, None]
        along = x.mT @ alpha
        slopes = (linear * along)[..., 0] * np.sqrt(covariance.relevances)[:, covariance.groups]
        by_column = linear * x * along.mT - x**2 * (steepness @ alpha)
        by_column += 2 * x * (steepness @ (x * alpha)) - steepness @ (x**2 * alpha)
        weights = inverse * steepness
        trace = x * ((linear * inverse + 2 * weights) @ x - 2 * x * weights.sum(-1)[..., None])
        members = np.eye(covariance.groups.max() + 1)[covariance.groups]
        # The relevances sum to 1, so each one's gain is the others' loss.
        relevances, trace, by_group = (
            covariance.relevances,
            trace.sum(1) @ members,
            by_column @ members,
        )
        traces[:, _RELEVANCES:] = trace - trace.sum(axis=1, keepdims=True) * relevances
        changes[:, _RELEVANCES:] = by_group.mT - relevances[..., None] * by_group.sum(-1)[:, None]
        slopes = slopes.mean(axis=0)
    gradient = ((changes @ alpha)[..., 0] - traces) / 2
    return gradient, (changes @ inverse @ changes.mT).mean(axis=0) / 2, slopes

"""Generated networks with a planted answer, and how much of it each embedding tool finds."""

import numpy as np
import xarray as xr
from sklearn.linear_model import LinearRegression

import zsr_dask as zsr
from zsr_dask import embeddings as emb

Found = dict[str, float]


def side_features(seed: int, targets: int = 100) -> Found:
    """A site's mean output follows 3 of its 20 side features: by a line, a bend and a step."""
    rng = np.random.default_rng(seed)
    side, chosen = rng.normal(size=(targets, 20)), rng.choice(20, 3, replace=False)
    a, b, c = side[:, chosen].T
    means = a + 1.7 * np.abs(b) + np.sign(c) + 0.3 * rng.normal(size=targets)
    kept = emb.BAHSIC(3).fit(side, means).get_support(indices=True)
    correlated = np.argsort(-np.abs(np.corrcoef(side.T, means)[-1, :-1]))[:3]
    return {
        "BAHSIC finds all 3": set(kept) == set(chosen),
        "correlation finds all 3": set(correlated) == set(chosen),
    }


def covariate_shift(seed: int) -> Found:
    """A line fitted to a curved response at six sites, for a warmer and calmer seventh."""
    rng = np.random.default_rng(seed)
    x = np.vstack([rng.normal(rng.normal(0, 0.3, 2), 1, (500, 2)) for _ in range(6)])
    new = rng.normal([1, -0.5], 0.6, (1000, 2))
    y, truth = (v[:, 0] ** 2 + np.sin(v[:, 1]) + 0.3 * rng.normal(size=len(v)) for v in (x, new))
    return {
        name: np.mean((LinearRegression().fit(x, y, weights).predict(new) - truth) ** 2)
        for name, weights in [("MSE", None), ("MSE with KMM", emb.KMM().fit(x, new).weights_)]
    }


def _site(rng: np.random.Generator, mean: float) -> tuple[np.ndarray, np.ndarray]:
    """Outputs around a mean, and two features that they cause."""
    y = rng.normal(mean, 1, 2000)
    return np.column_stack([y, np.abs(y)]) + 0.4 * rng.normal(size=(2000, 2)), y


def target_shift(seed: int) -> Found:
    """The new site's outputs are higher by 0.7 standard deviations."""
    rng = np.random.default_rng(seed)
    (x, y), (new, _) = _site(rng, 0), _site(rng, 0.7)
    weights = emb.TargetShift().fit(x, y, new).weights_
    return {
        "weighted mean of y": np.average(y, weights=weights),
        "correlation with the true weights": np.corrcoef(weights, np.exp(0.7 * y))[0, 1],
    }


def location_scale_shift(seed: int, rise: float = 0.0) -> Found:
    """The new site's sensors have other gains and offsets, and its outputs may be higher too."""
    rng = np.random.default_rng(seed)
    (x, y), (new, _) = _site(rng, 0), _site(rng, rise)
    gain, offset = np.array([1.5, 0.7]), np.array([2.0, -1.0])
    shift = emb.LocationScaleShift(target_shift=rise != 0).fit(x, y, new * gain + offset)
    truth = x * gain + offset
    return {
        "RMS error before": np.sqrt(np.mean((x - truth) ** 2)),
        "RMS error after": np.sqrt(np.mean((shift.transform(x, y) - truth) ** 2)),
        "weighted mean of y": np.average(y, weights=shift.weights_),
    }


def class_shift(seed: int) -> Found:
    """Clean and polluted hours each get their own gain and offset."""
    rng = np.random.default_rng(seed)
    y, new_y = rng.integers(2, size=(2, 2000, 1))
    x, new = (4 * labels + rng.normal(size=(2000, 1)) for labels in (y, new_y))
    gain, offset = np.array([0.6, 1.5]), np.array([-1.0, 1.0])
    shift = emb.LocationScaleShift(output_kernel="delta")
    shift.fit(x, y, new * gain[new_y] + offset[new_y])
    truth = x * gain[y] + offset[y]
    return {
        "RMS error before": np.sqrt(np.mean((x - truth) ** 2)),
        "RMS error after": np.sqrt(np.mean((shift.transform(x, y) - truth) ** 2)),
    }


def invariant_features(seed: int, supervised: bool = True) -> Found:
    """Two of four columns drift from site to site. Fitted on twelve sites, judged on six more."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(18, 200, 4))
    y = x[..., 0] + 0.5 * x[..., 1] + 0.3 * rng.normal(size=(18, 200))
    x[..., 2:] += 1.5 * rng.normal(size=(18, 1, 2))
    dica = emb.DICA(2, supervised=supervised)
    dica.fit(x[:12].reshape(-1, 4), y[:12].ravel(), np.repeat(np.arange(12), 200))
    features = np.array([dica.transform(site) for site in x])
    found = {}
    for name, v in ("before", x), ("after", features):
        line = LinearRegression().fit(np.vstack(v[:12]), y[:12].ravel())
        found[f"distributional variance {name}"] = emb.distributional_variance(v[12:])
        found[f"R² {name}"] = line.score(np.vstack(v[12:]), y[12:].ravel())
    return found


def described_network(seed: int, targets: int = 100) -> tuple[xr.Dataset, list[str]]:
    """Of 20 side features, one sets a site's level, one bends it, and one steps a slope."""
    rng = np.random.default_rng(seed)
    side, chosen = rng.normal(size=(targets, 20)), rng.choice(20, 3, replace=False)
    a, b, c = side[:, chosen].T[..., None]
    x = rng.normal(size=(targets, 200, 2))
    y = a + 1.7 * np.abs(b) + np.sign(c) * x[..., 0] + x[..., 1] + rng.normal(size=(targets, 200))
    y += 0.3 * rng.normal(size=(targets, 1))
    return zsr.Problem.from_arrays(x, side, y).data, [f"s{number}" for number in sorted(chosen)]


def selected_side(seed: int, targets: int = 100) -> Found:
    """BAHSIC in a Problem's side information, where it sees hourly rows and not their means."""
    data, matter = described_network(seed, targets)
    side = [*(f"s{number}" for number in range(20)), emb.BAHSIC(3)]
    model = zsr.DSIL(loss="squared", side_scale=1.0).fit(zsr.Problem(data, "y", ["x0", "x1"], side))
    return {"BAHSIC finds all 3": model.side_names_ == matter}


def undescribed_sites(seed: int) -> Found:
    """Two hidden traits of 30 sites set their level and a slope, and show in their weather.

    One shifts the first feature and the other widens the second. This is relative MSE.
    """
    rng = np.random.default_rng(seed)
    height, exposure = rng.uniform(-1, 1, (2, 30, 1))
    warmth, wind, noise = rng.normal(size=(3, 30, 600))
    x = np.dstack([warmth - 0.7 * height, wind * np.exp(0.4 * exposure)])
    y = 2 * height + x[..., 0] + (1 + exposure) * x[..., 1] + 0.5 * noise
    data, model = (
        zsr.Problem.from_arrays(x, np.empty((30, 0)), y).data,
        zsr.DSIL(loss="squared", side_scale=1.0),
    )
    return {
        name: zsr.cross_validate(model, zsr.Problem(data, "y", ["x0", "x1"], side)).relative_mse
        for name, side in [("ignoring the site", []), ("with embeddings", [emb.MeanEmbedder()])]
    }

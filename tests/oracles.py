"""Small problems, and independent answers to them in plain NumPy and scikit-learn."""

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.svm import SVR


def network(m=6, n=30, a_x=3, a_s=2, noise=0.3, seed=0):
    """X (m, n, a_x), S (m, a_s) and Y (m, n) from a bilinear model."""
    rng = np.random.default_rng(seed)
    X, S = rng.normal(size=(m, n, a_x)), rng.normal(size=(m, a_s))
    lines = np.c_[np.ones(m), S] @ rng.normal(size=(a_s + 1, a_x + 1))
    Y = lines[:, :1] + np.einsum("tna,ta->tn", X, lines[:, 1:])
    return X, S, Y / np.sqrt((a_x + 1) * (a_s + 1)) + noise * rng.normal(size=(m, n))


def flat(X, S, Y):
    """The same with a row for each instance."""
    m, n, a_x = X.shape
    return X.reshape(m * n, a_x), np.repeat(S, n, axis=0), Y.ravel()


def phi(x, s):
    x, s = np.c_[np.ones(len(x)), x], np.c_[np.ones(len(s)), s]
    return np.einsum("ni,nj->nij", s, x).reshape(len(x), -1)


def objective(w, x, s, y, C, epsilon, weight=1.0):
    loss = np.maximum(np.abs(y - phi(x, s) @ w) - epsilon, 0)
    return 0.5 * w[1:] @ w[1:] + C * np.sum(weight * loss)


def libsvm(x, s, y, C, epsilon, weight=None):
    """LIBSVM's coefficients on φ. Stopped early they are still a valid upper bound."""
    features = phi(x, s)
    svr = SVR(kernel="precomputed", C=C, epsilon=epsilon, tol=1e-10, max_iter=500_000)
    svr.fit(features @ features.T, y, sample_weight=weight)
    w = svr.dual_coef_[0] @ features[svr.support_]
    w[0] += svr.intercept_[0]
    return w


def ridge(x, s, y, C, weight=None):
    model = Ridge(alpha=1 / (2 * C), solver="svd").fit(phi(x, s)[:, 1:], y, sample_weight=weight)
    return np.r_[model.intercept_, model.coef_]


def standardised_ridge(X, S, Y, C, side_scale=1.0):
    """A function that predicts (m, n) outputs as DSIL should with the squared loss."""
    x, _, y = flat(X, S, Y)
    known = ~np.isnan(y)
    centre, spread = x[known].mean(axis=0), x[known].std(axis=0)

    def scaled(X, S):
        side = (S - side_centre) / side_spread * side_scale
        return flat((X - centre) / spread, side, np.empty(X.shape[:2]))[:2]

    side_centre, side_spread = S.mean(axis=0), S.std(axis=0)
    x, s = scaled(X, S)
    w = ridge(x[known], s[known], y[known], C)
    return lambda X, S: (phi(*scaled(X, S)) @ w).reshape(X.shape[:2])


def kernel_ridge(K, y, C, weight=1.0):
    """The constant and α of the squared loss, from the bordered system."""
    n = len(y)
    system = np.block([[K + np.eye(n) / (2 * C * weight), np.ones((n, 1))], [np.ones(n), 0]])
    *alpha, constant = np.linalg.solve(system, np.append(y, 0))
    return constant, np.array(alpha)


def daily_values(series, zone, period):
    """Means or greatest 8-hour means of hours in UTC, by local date, under the 75% rule."""
    margin = pd.Timedelta("2D")
    hours = pd.date_range(series.index.min() - margin, series.index.max() + margin, freq="h")
    values = series.reindex(hours)
    if period == "max8h":
        values = values.rolling(8, min_periods=6).mean()
    days = values.groupby(hours.tz_localize("UTC").tz_convert(zone).date)
    return days.agg("mean" if period == "day" else "max").where(days.count() >= 0.75 * days.size())

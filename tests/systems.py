"""Simulated state-space systems, and the Kalman filter to judge the kernel filter by.

`python -m tests.systems` prints the table in docs/inference.md.
"""

import numpy as np
from scipy.linalg import solve_discrete_lyapunov

from zsr_dask.embeddings import KernelFilter

TURN = np.array([[np.cos(0.3), -np.sin(0.3)], [np.sin(0.3), np.cos(0.3)]])
# The transition, the observation matrix, and the standard deviations of their noises.
LINEAR = {
    "one state, noisy sensor": (0.9 * np.eye(1), np.eye(1), 0.5, 1.0),
    "one state, sharp sensor": (0.9 * np.eye(1), np.eye(1), 1.0, 0.2),
    "two rotating states, one seen": (0.95 * TURN, np.eye(1, 2), 0.3, 0.5),
    "three states, all seen": (0.9 * np.eye(3), np.eye(3), 0.4, 1.0),
}
# The same, with a function of one state in place of each matrix.
NON_LINEAR = {
    "two wells, squared sensor": (lambda x: 2 * np.tanh(x), lambda x: (x**2 + x) / 2, 1.0, 0.3),
    "folding map, noisy sensor": (lambda x: 2 * np.cos(1.5 * x), lambda x: x, 0.2, 0.5),
}


def simulate(name, steps, seed):
    rng = np.random.default_rng(seed)
    linear, (A, H, q, r) = name in LINEAR, (LINEAR | NON_LINEAR)[name]
    x = q * rng.normal(size=(steps, len(A) if linear else 1))
    for t in range(1, steps):
        x[t] += A @ x[t - 1] if linear else A(x[t - 1])
    seen = x @ H.T if linear else H(x)
    return x, seen + r * rng.normal(size=seen.shape)


def kalman(A, H, Q, R, observations):
    mean, P, means = np.zeros(len(A)), solve_discrete_lyapunov(A, Q), []
    for row in observations:
        if not np.isnan(row).any():
            gain = P @ H.T @ np.linalg.inv(H @ P @ H.T + R)
            mean, P = mean + gain @ (row - H @ mean), P - gain @ H @ P
        means.append(mean)
        mean, P = A @ mean, A @ P @ A.T + Q
    return np.array(means)


def fitted_kalman(x, o, observations):
    center, level = x.mean(axis=0), o.mean(axis=0)
    x, o = x - center, o - level
    A, H = np.linalg.lstsq(x[:-1], x[1:])[0].T, np.linalg.lstsq(x, o)[0].T
    Q, R = (errors.T @ errors / len(errors) for errors in (x[1:] - x[:-1] @ A.T, o - x @ H.T))
    return center + kalman(A, H, Q, R, observations - level)


def rmse_ratio(name, training, steps, seed=0):
    """The kernel filter's RMSE over the Kalman filter's, with a tenth of the observations lost."""
    (x, o), (truth, seen) = simulate(name, training, seed), simulate(name, steps, seed + 100)
    seen[::10] = np.nan
    if name in LINEAR:
        A, H, q, r = LINEAR[name]
        rival = kalman(A, H, q**2 * np.eye(len(A)), r**2 * np.eye(len(H)), seen)
    else:
        rival = fitted_kalman(x, o, seen)
    ours = KernelFilter().fit(x, o).predict(seen)
    return np.linalg.norm(ours - truth) / np.linalg.norm(rival - truth)


if __name__ == "__main__":
    for name in LINEAR | NON_LINEAR:
        ratios = [[rmse_ratio(name, n, 1000, seed) for seed in range(5)] for n in (500, 3000)]
        print(name, *(f"{np.mean(row):.2f} ({np.max(row):.2f})" for row in ratios), sep=" | ")

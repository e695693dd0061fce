"""One fit on one thread, beside LIBSVM, LIBLINEAR and a plain NumPy pass."""

from functools import partial
from pathlib import Path

import numpy as np
from sklearn.svm import SVR, LinearSVR
from threadpoolctl import threadpool_limits

import zsr_dask as zsr
from benchmarks.common import C_GRID, NOISES, Figures, arrays, one_pass, timed
from zsr_dask.kernels.gram import FORMULAS, phi

_PEER_SECONDS, _PEER_STEPS = 6, 1_000_000


def _fit(X: np.ndarray, S: np.ndarray, Y: np.ndarray, C: float = 1) -> zsr.DSIL:
    model = zsr.DSIL(C, side_scale=1.0, solver="structured", standardize=False)
    return model.fit(zsr.Problem.from_arrays(X, S, Y), progress=False)


def _rows(X: np.ndarray, S: np.ndarray, Y: np.ndarray) -> tuple[np.ndarray, ...]:
    return X.reshape(Y.size, -1), S.repeat(Y.shape[1], axis=0), Y.ravel()


def _objective(w: np.ndarray, features: np.ndarray, y: np.ndarray, C: float) -> float:
    return 0.5 * w[1:] @ w[1:] + C * np.maximum(np.abs(y - features @ w) - 0.1, 0).sum()


def _by_libsvm(x: np.ndarray, s: np.ndarray, y: np.ndarray) -> SVR:
    return SVR(kernel="precomputed", max_iter=_PEER_STEPS).fit(FORMULAS["quadratic"](x, s, x, s), y)


@threadpool_limits.wrap(limits=1)
def libsvm(folder: Path) -> Figures:
    """The structured solver against K_Q and LIBSVM at its default tolerance, with C = 1."""
    table = []
    for rows in 1000, 2000, 4000, 8000:
        data = arrays(20, rows // 20)
        ours, _ = timed(partial(_fit, *data), 3)
        peer, svr = timed(partial(_by_libsvm, *_rows(*data)))
        table.append(
            {"rows": rows, "zsr-dask": ours, "K_Q + LIBSVM": peer, "ratio": peer / ours}
            | {"capped": bool(svr.fit_status_)}
        )
    return {"table": table}


@threadpool_limits.wrap(limits=1)
def liblinear(folder: Path) -> Figures:
    """200,000 rows against LinearSVR, whose time leaves out the making of φ."""
    data = arrays(20, 10_000)
    x, s, y = _rows(*data)
    features = phi(x, s)
    columns = np.ascontiguousarray(features[:, 1:])

    def peer_fit(C: float, sweeps: int) -> LinearSVR:
        return LinearSVR(C=C, epsilon=0.1, max_iter=sweeps, random_state=0).fit(columns, y)

    # LinearSVR has no time limit, so it gets the sweeps that fit in one.
    short, long = (timed(partial(peer_fit, 1, sweeps))[0] for sweeps in (1, 11))
    sweeps, table = int(_PEER_SECONDS / (long - short) * 10), []
    for C in C_GRID:
        ours, model = timed(partial(_fit, *data, C), 3)
        peer, svr = timed(partial(peer_fit, C, sweeps))
        objectives = [
            _objective(w, features, y, C)
            for w in (model.coef_.to_numpy().ravel(), np.r_[svr.intercept_, svr.coef_])
        ]
        table.append(
            {"C": C, "zsr-dask": ours, "LinearSVR": peer, "ratio": peer / ours}
            | {"capped": bool(svr.n_iter_ >= sweeps), "excess": objectives[1] / objectives[0] - 1}
        )
    return {"table": table, "sweeps": sweeps}


@threadpool_limits.wrap(limits=1)
def numpy_pass(folder: Path) -> Figures:
    """A fit to 2 million rows, from the raw arrays, against one pass that forms X̃ᵀX̃ per target."""
    table = []
    for noise in NOISES:
        X, S, Y = arrays(40, 50_000, noise=noise)
        # In turns, so that a slow spell of the machine falls on both.
        runs = [(timed(partial(_fit, X, S, Y)), timed(partial(one_pass, X), 2)) for _ in range(5)]
        ours, plain = (min(seconds for seconds, _ in side) for side in zip(*runs, strict=True))
        model = runs[0][0][1]
        table.append(
            {"noise": noise, "fit seconds": ours, "pass seconds": plain, "ratio": ours / plain}
            | {"relative gap": model.duality_gap_ / model.objective_}
        )
    return {"table": table}

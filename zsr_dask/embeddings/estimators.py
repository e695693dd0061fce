"""Input checks shared by the estimators that take rows."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted, validate_data

from zsr_dask._checks import unknown_name
from zsr_dask.embeddings.labels import as_frame, column_names
from zsr_dask.embeddings.samples import as_sample, check_paired, check_varying
from zsr_dask.embeddings.spaces import Options
from zsr_dask.kernels.features import FeatureMap


def training_rows(estimator: Any, X: Any) -> np.ndarray:
    """X as floats. Its width and its columns' names are noted on the estimator."""
    rows = validate_data(estimator, as_frame(X), dtype=float, ensure_min_samples=2)
    check_varying(rows, "X")
    return rows


def new_rows(estimator: Any, X: Any) -> np.ndarray:
    check_is_fitted(estimator)
    return validate_data(estimator, as_frame(X), dtype=float, reset=False)


def same_columns(estimator: Any, X_test: Any) -> Any:
    """X_test, unless its columns have other names than those of X, or another order."""
    names = getattr(X_test, "columns", column_names(X_test))
    known = getattr(estimator, "feature_names_in_", None)
    if names is not None and known is not None and list(names) != list(known):
        raise ValueError(f"X_test has the columns {list(names)} where X has {list(known)}.")
    return X_test


def as_labels(values: Any, name: str, rows: np.ndarray) -> np.ndarray:
    """The number of each row's label, from 0."""
    labels = np.asarray(values)
    if labels.ndim != 1 or any(label is None or label != label for label in labels.tolist()):
        raise ValueError(f"{name} must be a vector of labels, with none missing or NaN.")
    check_paired(**{"X": rows, name: labels})
    return np.unique(labels.astype(str) if labels.dtype == object else labels, False, True)[1]


def as_outputs(y: Any, rows: np.ndarray, kernel: str, **shared: Any) -> tuple[np.ndarray, Options]:
    """y as a sample, and the options of its kernel. Text is labels, under the delta kernel."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    options, values = Options(kernel, **shared), np.asarray(y)
    if _is_text(values):
        values, options = as_labels(values, "y", rows), Options("delta", **shared)
    outputs = as_sample(values, "y")
    check_paired(X=rows, y=outputs)
    check_varying(outputs, "y")
    return outputs, options


class Outputs:
    """The space of the training outputs, and the way from any outputs to numbers in it."""

    space: FeatureMap

    def __init__(self, y: Any, rows: np.ndarray, kernel: str, options: Options, what: str) -> None:
        outputs, own = as_outputs(
            y, rows, kernel, n_components=options.n_components, seed=options.seed
        )
        self.classes = np.unique(np.asarray(y).astype(str)) if _is_text(np.asarray(y)) else None
        self.space = own.mapped(outputs, what, standardize=True)

    def numbers(self, y: Any) -> np.ndarray:
        if self.classes is not None:
            labels = np.asarray(y).astype(str)
            if len(new := np.setdiff1d(labels, self.classes)):
                raise unknown_name("class", new[0], self.classes)
            y = np.searchsorted(self.classes, labels)
        return as_sample(y, "y", self.space.columns)


def explained(cross: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """The matrix that turns centred l(y) into centred E[z | y], from cov(l, z) and cov(l, l)."""
    ridge = 1e-4 * covariance.trace()
    return np.linalg.solve(covariance + ridge * np.eye(len(covariance)), cross)


def _is_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "OUS" and any(isinstance(v, str | bytes) for v in values.ravel())

"""Reading a saved model."""

from typing import Any

import numpy as np

# A file can name only the classes and migrations that have been imported.
import zsr_dask.models.released
import zsr_dask.stations.released
import zsr_dask.training.released  # noqa: F401
from zsr_dask import embeddings  # noqa: F401
from zsr_dask._archive import PathLike, read_archive
from zsr_dask.models import auto, baseline, conditional, dsil, idw, per_target, wrapper  # noqa: F401
from zsr_dask.training.estimator import ESTIMATORS, Estimator


class SavedModel(Estimator):
    """A fitted model of a user's own class, as a saved result holds it. It can only predict."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _check_params(self) -> None:
        raise ValueError(
            f"This needs to train a {self.name}, and files hold data, never code. Run "
            "cross_validate again with that class."
        )


def _model_from(content: dict[str, Any]) -> Estimator:
    """The inverse of `model_content`."""
    if content["estimator"] not in ESTIMATORS:
        raise ValueError(f"The file holds a {content['estimator']} model. Upgrade zsr-dask.")
    model = ESTIMATORS[content["estimator"]](**content["params"])
    if "outputs" in content:
        return model._adopt_all([_model_from(one) for one in content["outputs"]])
    model._adopt(content["trained"])
    if content["columns"]:
        model.feature_names_in_ = np.array(content["columns"], object)
    return model


def load_model(path: PathLike) -> Estimator:
    """Read a model that `save` wrote, in this or any earlier release. No code in the file is run.

    Parameters
    ----------
    path : a file or an s3:// URL

    Returns
    -------
    The fitted model.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> zsr.load_model("no2.zsr").predict(sites)  # doctest: +SKIP
    """
    return _model_from(read_archive(path, "model"))

"""The sites to predict at, and running a function on their features: lazily, if those are lazy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from zsr_dask.cluster.threads import one_blas_thread
from zsr_dask.data.inputs import DIMS, Inputs, over_grid, refuse_infinities

# Predictions in one chunk of a lazy result.
_CHUNK_ROWS = 2**18

# From some sites' side information, their features over (site, time) and the times, to a row each.
SiteFunction = Callable[[np.ndarray, list[np.ndarray], np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Sites:
    """`side` is encoded, and `inputs` has the time zone that counts for this data."""

    data: xr.Dataset
    inputs: Inputs
    side: np.ndarray
    applicable: np.ndarray

    def map(self, function: SiteFunction, width: int, lazy: bool = False) -> Any:
        """The function's rows, which have `width` values."""
        data, labels = self.data, self.data["target"].values
        predict = _Predictor(function, self.inputs, data["time"].values)
        columns = [over_grid(data.variables[name]) for name in self.inputs.sources]
        if lazy or any(variable.chunks for variable in data.variables.values()):
            return _lazily(predict, width, self.side, labels, columns)
        return predict(self.side, labels, *(column.values for column in columns))

    def labelled(
        self, values: Any, time: Any, name: str | None, units: str | None, **last: np.ndarray
    ) -> xr.DataArray:
        """Values over (target, time), and over any further dimension, given with its labels."""
        attrs = {"units": units, "timezone": self.inputs.timezone}
        coords = {"target": self.data["target"].variable, "time": time, **last}
        return xr.DataArray(
            values,
            coords | {"applicable": ("target", self.applicable)},
            (*DIMS, *last),
            name,
            {key: value for key, value in attrs.items() if value},
        )


@dataclass(frozen=True)
class _Predictor:
    function: SiteFunction
    inputs: Inputs
    time: np.ndarray

    def __call__(self, side: np.ndarray, labels: np.ndarray, *raw: np.ndarray) -> np.ndarray:
        columns = dict(zip(self.inputs.sources, raw, strict=True))
        refuse_infinities(columns, labels.tolist(), self.time)
        shape = len(side), len(self.time)
        features = [np.broadcast_to(f, shape) for f in self.inputs.derive(columns, self.time)]
        with one_blas_thread():
            return self.function(side, features, self.time)


def _lazily(
    predict: _Predictor,
    width: int,
    side: np.ndarray,
    labels: np.ndarray,
    columns: list[xr.Variable],
) -> da.Array:
    # Whole series, because a derived feature may look back in time.
    size = max(1, _CHUNK_ROWS // max(len(predict.time), width))
    arrays = [column.chunk({"target": size, "time": -1}).data for column in columns]
    sides, names = da.from_array(side, (size, -1)), da.from_array(labels.astype(str), size)
    # One task holds the predictor, so that its time axis is not repeated in every other.
    return da.map_blocks(
        _predict,
        da.from_array(np.array([[predict]], object), 1, name=False),
        sides,
        names[:, None],
        *arrays,
        chunks=(sides.chunks[0], (width,)),
        meta=np.empty((0, 0)),
        dtype=float,
    )


def _predict(predict: np.ndarray, side: np.ndarray, labels: np.ndarray, *raw: Any) -> np.ndarray:
    return predict.item()(side, labels[:, 0], *raw)

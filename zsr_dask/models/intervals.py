"""Prediction intervals from the errors that a model made at targets it had not seen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from zsr_dask._archive import archived
from zsr_dask._checks import check_level

_PROBABILITIES = np.linspace(0, 1, 1001)
_MOST_BINS, _LEAST_ROWS = 12, 400


@archived("Calibration")
@dataclass(frozen=True)
class Calibration:
    """The quantiles of held-out errors, as (bin, probability), in bins of the predicted value.

    Errors grow with the level of pollution, so one width would be too wide for clean hours and too
    narrow for episodes. `least` is 0 if no reading was negative.
    """

    centres: np.ndarray
    quantiles: np.ndarray
    least: float | None
    targets: int

    @classmethod
    def of(cls, held_out: Sequence[tuple[np.ndarray, np.ndarray]]) -> "Calibration":
        """From each target's predicted and observed values. Targets count equally."""
        predicted, observed = (np.concatenate(part) for part in zip(*held_out, strict=True))
        weights = np.concatenate([np.full(len(own), 1 / len(own)) for own, _ in held_out])
        bins = int(np.clip(len(predicted) // _LEAST_ROWS, 1, _MOST_BINS))
        edges = np.quantile(predicted, np.arange(1, bins) / bins)
        number = np.searchsorted(edges, predicted)
        centres, quantiles, errors = [], [], observed - predicted
        for rows in (number == one for one in np.unique(number)):
            centres.append(np.median(predicted[rows]))
            quantiles.append(
                np.quantile(
                    errors[rows], _PROBABILITIES, weights=weights[rows], method="inverted_cdf"
                )
            )
        least = 0.0 if observed.min() >= 0 else None
        return cls(np.array(centres), np.array(quantiles), least, len(held_out))

    def quantile(self, predicted: np.ndarray, probability: float) -> np.ndarray:
        """The value that a reading stays under with this probability."""
        errors = [np.interp(probability, _PROBABILITIES, own) for own in self.quantiles]
        values = predicted + np.interp(predicted, self.centres, errors)
        return values if self.least is None else np.maximum(values, self.least)

    def around(self, predictions: xr.DataArray, level: float) -> xr.Dataset:
        """The predictions with the `lower` and `upper` ends of their intervals, as lazy as they."""
        check_level(level)
        ends = {
            name: xr.apply_ufunc(
                self.quantile,
                predictions,
                kwargs={"probability": probability},
                dask="parallelized",
                output_dtypes=[float],
                keep_attrs=True,
            )
            for name, probability in [("lower", (1 - level) / 2), ("upper", (1 + level) / 2)]
        }
        zone = {key: value for key, value in predictions.attrs.items() if key == "timezone"}
        return xr.Dataset({"prediction": predictions, **ends}, attrs={"level": level, **zone})

"""A fit with all that it needs to predict from a raw Dataset."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._archive import archived
from zsr_dask._checks import listing
from zsr_dask.cluster.runner import LocalRunner, open_runner
from zsr_dask.data.features import Calendar
from zsr_dask.data.globe import positions
from zsr_dask.data.inputs import Inputs, as_grid, with_targets
from zsr_dask.data.network import Network
from zsr_dask.data.side import SideEncoder, SideTable, side_table
from zsr_dask.data.units import check_units
from zsr_dask.models.applicability import applicability, remote
from zsr_dask.models.fits import Fit
from zsr_dask.models.intervals import Calibration
from zsr_dask.models.sites import Sites
from zsr_dask.solvers.blocks import BLOCK_ROWS


@archived("Trained")
@dataclass(frozen=True)
class Trained:
    """`targets` and `side` describe the training targets. `choice` is a self-tuning model's."""

    fit: Fit
    inputs: Inputs
    encoder: SideEncoder
    targets: tuple[str, ...]
    side: np.ndarray
    rows: int
    dropped_rows: int
    calibration: Calibration | None = None
    choice: dict[str, Any] | None = None

    def _table(self, data: xr.Dataset) -> SideTable:
        # Only learned side information has work for a cluster.
        with (
            open_runner(None) if self.inputs.learned_side else nullcontext(LocalRunner()) as runner
        ):
            table = side_table(data, self.inputs, runner)
        self._check_units(data, [name for name in self.inputs.side if name in table])
        return table

    def applicability(self, data: xr.Dataset) -> pd.DataFrame:
        """Whether each of a Dataset's targets is as near to training as those are to each other."""
        data = with_targets(data)
        return self._applicability(self._table(data), data)

    def _applicability(self, table: SideTable, data: xr.Dataset) -> pd.DataFrame:
        labels = data.get_index("target")
        side = self.encoder.encode(table, np.arange(len(labels)))
        found = applicability(self.side, side).set_index(labels)
        found["nearest"] = np.array(self.targets, object)[found["nearest"]]
        for unseen in self.encoder.unseen(table).values():
            found.loc[unseen, "dissimilarity"] = np.inf
        inside = found["dissimilarity"] <= found["threshold"] * (1 + 1e-9)
        if network := next((f for f in self.inputs.features if isinstance(f, Network)), None):
            places = positions(data, network.given.coordinates, network.given.geographic)
            found["remote"] = remote(network.places, places)
            inside &= ~found["remote"]
        return found.assign(applicable=inside)

    def describe(self, data: xr.Dataset | None) -> tuple[pd.Index, np.ndarray]:
        """The labels and encoded side information of a Dataset's targets, or of training's."""
        if data is None:
            return pd.Index(self.targets, name="target"), self.side
        data = with_targets(data)
        self._warn_unseen(table := self._table(data), labels := data.get_index("target"))
        return labels, self.encoder.encode(table, np.arange(len(labels)))

    def _warn_unseen(self, table: SideTable, labels: pd.Index) -> np.ndarray:
        """Which targets have a category that training never saw."""
        named = np.zeros(len(labels), bool)
        for name, unseen in self.encoder.unseen(table).items():
            named |= unseen
            if unseen.any():
                warnings.warn(
                    f"Training never saw {name} {listing(np.unique(table[name][unseen]))} (at "
                    f"{listing(labels[unseen])}). It counts as the average of "
                    f"{listing(self.encoder.categories[name] or ())}.",
                    stacklevel=4,
                )
        return named

    def predict(
        self,
        data: xr.Dataset,
        warn: bool = True,
        lazy: bool = False,
        readings: xr.Dataset | None = None,
    ) -> xr.DataArray:
        """Predictions over (target, time): lazy for lazy features, NaN where one is missing."""
        sites = self.sites(data, warn, readings)
        values = sites.map(partial(_predict, self.fit), sites.data.sizes["time"], lazy)
        name = self.inputs.y
        return sites.labelled(
            values, sites.data["time"].variable, name, self.inputs.units.get(str(name))
        )

    def sites(
        self, data: xr.Dataset, warn: bool = True, readings: xr.Dataset | None = None
    ) -> Sites:
        """A Dataset checked against training's, and ready to be predicted on."""
        if readings is not None and not any(isinstance(f, Network) for f in self.inputs.features):
            raise ValueError("The model was not trained with NetworkReadings: leave readings out.")
        data = self.inputs.attach(as_grid(data), readings)
        timezone = data.attrs.get("timezone") or self.inputs.timezone
        inputs = replace(self.inputs, y=None, timezone=timezone)
        inputs.check(data)
        assumed = timezone not in (None, "UTC", data.attrs.get("timezone"))
        if warn and assumed and Calendar() in inputs.features:
            warnings.warn(
                f"The data has no time zone, so its times count as UTC at sites in {timezone}. If "
                "they are local times, ingest them with timezone=. If not, set attrs['timezone'].",
                stacklevel=4,
            )
        self._check_units(data, inputs.sources)
        table, labels = self._table(data), data["target"].values
        side = self.encoder.encode(table, np.arange(len(labels)))
        applicable = self._applicability(table, data)["applicable"].to_numpy()
        if (
            warn
            and (far := ~applicable & ~self._warn_unseen(table, data.get_index("target"))).any()
        ):
            warnings.warn(
                f"Outside the area of applicability: {listing(labels[far])}. No training station "
                "is like them, so the estimated error does not hold there. See "
                "model.applicability(sites).",
                stacklevel=4,
            )
        return Sites(data, inputs, side, applicable)

    def _check_units(self, data: xr.Dataset, names: Sequence[str]) -> None:
        for name in names:
            found = data.variables[name].attrs.get("units")
            check_units(name, self.inputs.units.get(name), found and str(found), "the model")


def _predict(
    fit: Fit, side: np.ndarray, features: list[np.ndarray], time: np.ndarray
) -> np.ndarray:
    m, n = len(side), len(time)
    predictions = np.full((m, n), np.nan)
    together = max(1, BLOCK_ROWS // n)
    for start in range(0, m, together):
        for begin in range(0, n, BLOCK_ROWS):
            tile = np.s_[start : start + together, begin : begin + BLOCK_ROWS]
            x = np.empty((len(features), *predictions[tile].shape))
            for row, feature in zip(x, features, strict=True):
                row[...] = feature[tile]
            if (complete := ~np.isnan(x.sum(axis=0))).any():
                predictions[tile][complete] = fit.predict(
                    x[:, complete].T, side[tile[0]], complete.nonzero()[0]
                )
    return predictions

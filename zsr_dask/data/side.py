"""Side information: a table of numbers and categories, and its encoding as a matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._archive import archived
from zsr_dask._checks import listing
from zsr_dask.cluster.runner import Runner
from zsr_dask.data.inputs import Inputs, find_variable
from zsr_dask.data.learned import SideMap

# For each name, a value per target: float, or text in one spelling.
SideTable = dict[str, np.ndarray]


def read_side(data: xr.Dataset, names: Sequence[str]) -> SideTable:
    """The named variables, checked to be complete."""
    table = {}
    for name in names:
        variable = find_variable(data, name)
        if variable.dims != ("target",):
            raise ValueError(
                f"Side information has one value per target, but {name!r} is over "
                f"{variable.dims}. List it under features, or reduce it to a value per target."
            )
        values = table[name] = _numbers_or_text(name, variable.values)
        absent = values == "" if values.dtype.kind == "U" else ~np.isfinite(values)
        if absent.any():
            what = "no" if values.dtype.kind == "U" or np.isnan(values).any() else "infinite"
            targets = listing(data["target"].values[absent])
            raise ValueError(
                f"There is {what} side information {name!r} for {targets}. "
                "Fill it in, or leave those targets out with data.drop_sel(target=[...])."
            )
    return table


def side_table(data: xr.Dataset, inputs: Inputs, runner: Runner) -> SideTable:
    """The side information that a model has: what it reads, and what it has learned to derive."""
    maps = cast(Sequence[SideMap], inputs.learned_side)
    dropped = {name for fitted in maps for name in fitted.dropped}
    table = read_side(data, [name for name in inputs.side if name not in dropped])
    for fitted in maps:
        table |= fitted.describe(data, runner)
    return table


def _numbers_or_text(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "Mm":
        raise ValueError(f"Side information {name!r} holds times. Turn them into numbers.")
    if values.dtype.kind == "S":
        values = values.astype(str)
    if values.dtype.kind in "biuf" or not any(isinstance(value, str) for value in values):
        return np.where(pd.isna(values), np.nan, values).astype(float)
    # "Urban " and "urban" are one category.
    return np.array(["" if pd.isna(value) else str(value).strip().casefold() for value in values])


@archived("SideEncoder")
@dataclass(frozen=True)
class SideEncoder:
    """For each name, the categories seen in training, or None for a number."""

    categories: dict[str, tuple[str, ...] | None]

    @classmethod
    def learn(cls, table: SideTable, targets: np.ndarray) -> "SideEncoder":
        return cls(
            {
                name: tuple(np.unique(values[targets]).tolist())
                if values.dtype.kind == "U"
                else None
                for name, values in table.items()
            }
        )

    @property
    def names(self) -> list[str]:
        """The columns of the matrix."""
        return [
            column
            for name, known in self.categories.items()
            for column in ([name] if known is None else [f"{name}={value}" for value in known])
        ]

    def encode(self, table: SideTable, targets: np.ndarray) -> np.ndarray:
        """A row for each of these targets. An unseen category is the average of the known ones."""
        columns = [np.empty((len(targets), 0))]
        for name, known in self.categories.items():
            values = table[name][targets, None]
            if (known is None) != (values.dtype.kind == "f"):
                now, then = ("text", "numbers") if known is None else ("numbers", "text")
                raise ValueError(f"Side information {name!r} holds {now}, but {then} in training.")
            if known is not None:
                one_hot = values == np.array(known)
                values = np.where(one_hot.any(axis=1, keepdims=True), one_hot, 1 / len(known))
            columns.append(values)
        return np.hstack(columns)

    def unseen(self, table: SideTable) -> dict[str, np.ndarray]:
        """For each text column, which targets have a category that training never saw."""
        return {
            name: ~np.isin(table[name], known)
            for name, known in self.categories.items()
            if known is not None
        }

"""Tables, folds and models as the plain values of a result file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from zsr_dask._archive import archived
from zsr_dask.analysis.record import Record, plain
from zsr_dask.models.saving import SavedModel, load_model
from zsr_dask.training.estimator import ESTIMATORS, Estimator
from zsr_dask.training.fitting import storable
from zsr_dask.training.folds import Fold


@archived("Table")
@dataclass(frozen=True)
class Table:
    """A DataFrame, whose first `levels` columns are its index."""

    names: tuple[Any, ...]
    columns: tuple[Any, ...]
    levels: int
    # The positions of the columns that hold objects, which pandas must not convert.
    mixed: tuple[int, ...]

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "Table":
        index = frame.index
        columns = [index.get_level_values(n) for n in range(index.nlevels)]
        columns += [column for _, column in frame.items()]
        return cls(
            (*index.names, *frame.columns),
            tuple(
                own.to_numpy() if own.dtype.kind in "biufM" else plain(own.tolist())
                for own in columns
            ),
            index.nlevels,
            tuple(number for number, own in enumerate(columns) if own.dtype == object),
        )

    def frame(self) -> pd.DataFrame:
        columns = {
            number: pd.Series(values, dtype=object if number in self.mixed else None)
            for number, values in enumerate(self.columns)
        }
        frame = pd.DataFrame(columns).set_index(list(range(self.levels)))
        frame.index.names = self.names[: self.levels]
        return frame.set_axis(list(self.names[self.levels :]), axis=1)


def pack_folds(folds: Sequence[Fold], record: Record) -> dict[str, np.ndarray]:
    """Each part of the folds as a bit per fold and position."""
    packed = {}
    for part in fields(Fold):
        size = len(record.targets if part.name.endswith("targets") else record.time)
        masks = (np.bincount(getattr(fold, part.name), minlength=size) > 0 for fold in folds)
        packed[part.name] = np.array([np.packbits(mask) for mask in masks])
    return packed


def unpack_folds(packed: dict[str, np.ndarray]) -> list[Fold]:
    parts = []
    for part in fields(Fold):
        # Folds that share their times share the array too, as they did before.
        masks, which = np.unique(packed[part.name], axis=0, return_inverse=True)
        positions = [np.flatnonzero(np.unpackbits(mask)) for mask in masks]
        parts.append([positions[number] for number in which.ravel()])
    return list(map(Fold, *parts))


def pack_models(models: Sequence[Estimator]) -> list[np.ndarray]:
    """The bytes of each model's own file; none at all if their predictors hold code."""
    packed = []
    with _scratch() as path:
        for model in models:
            if not storable(model._state.fit):
                return []
            ours = ESTIMATORS.get(type(model).__name__) is type(model)
            (model if ours else SavedModel(type(model).__name__)._adopt(model._state)).save(path)
            packed.append(np.fromfile(path, np.uint8))
    return packed


def unpack_models(packed: Sequence[np.ndarray]) -> list[Estimator]:
    models = []
    with _scratch() as path:
        for content in packed:
            content.tofile(path)
            models.append(load_model(path))
    return models


@contextmanager
def _scratch() -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        yield Path(folder, "model.zsr")

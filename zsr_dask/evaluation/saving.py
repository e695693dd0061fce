"""Tables, folds and models as the plain values of a result file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from zsr_dask._archive import archived, write_archive
from zsr_dask._checks import attempt
from zsr_dask.analysis.record import NotSavedError, Record, plain
from zsr_dask.models.saving import SavedModel, load_model
from zsr_dask.training.estimator import ESTIMATORS, Estimator
from zsr_dask.training.folds import Fold
from zsr_dask.training.predictor import Predictor, Rows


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


@archived("UserObject")
@dataclass(frozen=True)
class UserObject(Predictor):
    """A user's own model or predictor in a file: the name of its class, and its values.

    Loading imports nothing. If the program has not defined that class, this stays in its place.
    """

    name: str
    values: dict[str, Any]

    @classmethod
    def of(cls, value: object, attributes: dict[str, Any]) -> "UserObject":
        return cls(type(value).__name__, {key: _stored(own) for key, own in attributes.items()})

    def defined(self, base: type) -> Any:
        """The user's subclass of `base` that has this name, or None. A redefinition wins."""
        found, pending = None, [base]
        while pending:
            pending += (kind := pending.pop(0)).__subclasses__()
            found = kind if kind.__name__ == self.name and _is_users(kind) else found
        return found

    def attributes(self) -> dict[str, Any]:
        return {key: _restored(own) for key, own in self.values.items()}

    def mean(self, rows: Rows) -> np.ndarray:
        raise NotSavedError(
            f"This needs your class {self.name}, and files hold data, never code. Define or import "
            "it before load_result."
        )


def _is_users(kind: type) -> bool:
    return kind.__module__.partition(".")[0] != "zsr_dask"


def _stored(value: Any) -> Any:
    """A value with `UserObject`s for a user's predictors, and for what an archive would change."""
    if isinstance(value, list | dict):
        items = value.items() if isinstance(value, dict) else value
        return UserObject(type(value).__name__, {"items": _stored(tuple(items))})
    if type(value) is tuple:
        return tuple(map(_stored, value))
    if isinstance(value, tuple) or (isinstance(value, Predictor) and not value.storable):
        raise ValueError(f"A {type(value).__name__} cannot be saved.")
    if isinstance(value, Predictor) and _is_users(type(value)):
        return UserObject.of(value, vars(value))
    return _with_inner(value, _stored)


def _restored(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_restored, value))
    if not isinstance(value, UserObject):
        return _with_inner(value, _restored)
    if container := {"list": list, "dict": dict}.get(value.name):
        return container(value.attributes()["items"])
    if (kind := value.defined(Predictor)) is None:
        return value
    vars(predictor := object.__new__(kind)).update(value.attributes())
    return predictor


def _with_inner(value: Any, change: Callable[[Any], Any]) -> Any:
    """One of this package's predictors, with `change` applied to the one that it builds on."""
    if not isinstance(value, Predictor) or value.inner is None:
        return value
    wrapper: Any = value
    names = [name for name, own in vars(wrapper).items() if own is value.inner]
    return replace(wrapper, **dict.fromkeys(names, change(value.inner)))


def pack_models(models: Sequence[Estimator]) -> dict[str, Any]:
    """The bytes of each model's own file, and the class and parameters of any that are a user's.

    There are no models at all if one holds something that is not data, as scikit-learn's do.
    """
    files, classes = [], []
    with _scratch() as path:
        for model in models:
            ours = ESTIMATORS.get(type(model).__name__) is type(model)
            holder = clone(model) if ours else SavedModel(type(model).__name__)
            try:
                holder._adopt(replace(model._state, fit=_stored(model._state.fit))).save(path)
            except ValueError:
                return {"models": []}
            files.append(np.fromfile(path, np.uint8))
            # A model whose parameters are not data still predicts, as a `SavedModel`.
            own = None if ours else attempt(_parameters, model, path)
            classes.append(None if isinstance(own, Exception) else own)
    return {"models": files} | ({"classes": classes} if any(classes) else {})


def _parameters(model: Estimator, scratch: Path) -> UserObject:
    write_archive(scratch, "trial", own := UserObject.of(model, model.get_params(deep=False)))
    return own


def unpack_models(content: dict[str, Any]) -> list[Estimator]:
    """The models that `pack_models` gave this content for."""
    models = []
    with _scratch() as path:
        for file, own in zip_longest(content["models"], content.get("classes", ())):
            file.tofile(path)
            state = (model := load_model(path))._state
            if own and (kind := own.defined(Estimator)):
                model = kind(**own.attributes())
            models.append(model._adopt(replace(state, fit=_restored(state.fit))))
    return models


@contextmanager
def _scratch() -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        yield Path(folder, "model.zsr")

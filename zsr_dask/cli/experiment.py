"""The experiment file: a small TOML file whose names are those of the Python API."""

import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from inspect import Parameter, signature
from pathlib import Path
from typing import Any

from zsr_dask.cluster.checkpoint import digest
from zsr_dask.data.features import Calendar, Wind
from zsr_dask.data.problem import Problem
from zsr_dask.data.store import open_store
from zsr_dask.errors import unknown_name
from zsr_dask.models.dsil import DSIL
from zsr_dask.models.estimator import Estimator
from zsr_dask.selection.folds import PredefinedFolds, Splitter, ZeroShotKFold
from zsr_dask.selection.grid import Grid

_KEYS = ["store", "y", "features", "side", "model", "grid", "cv", "inner_cv", "checkpoint"]
# The first of each kind is the one that a table without a `type` stands for.
_FEATURES = [Wind, Calendar]
_MODELS = [DSIL]
_SPLITTERS = [ZeroShotKFold, PredefinedFolds]


@dataclass(frozen=True)
class Experiment:
    problem: Problem
    model: Estimator
    grid: dict[str, Any] | None
    cv: Splitter | None
    inner_cv: Splitter | None
    checkpoint: str | None

    def checkpoint_of(self, command: str) -> str | None:
        """Each command has its own work to resume, so each gets its own folder."""
        return self.checkpoint and f"{self.checkpoint}/{command}"


def read_experiment(path: Path, checkpoints: str | None = None) -> Experiment:
    """Read and check an experiment. Its paths are relative to the file.

    With `checkpoints`, its checkpoint is a subfolder that no other settings or data would name.
    """
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        given = _experiment(document, path.parent)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"{path} is not valid TOML: {error}. Put text in straight quotes, and write paths "
            "with forward slashes."
        ) from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    if not checkpoints:
        return given
    # The name of a stored array covers the store's version.
    arrays = sorted(array.data.name for array in given.problem.data.values() if array.chunks)
    return replace(given, checkpoint=f"{checkpoints.rstrip('/')}/{digest(document, arrays)}")


def _experiment(document: dict[str, Any], folder: Path) -> Experiment:
    given = _named("setting", document, _KEYS)
    for key in "store", "y", "features":
        if key not in given:
            raise ValueError(f"{key} is missing. It belongs above the first [table].")
    features = [
        _build("feature", item, _FEATURES) if isinstance(item, dict) else item
        for item in (
            given["features"] if isinstance(given["features"], list) else [given["features"]]
        )
    ]
    data = open_store(_located("store", given["store"], folder))
    model = _build("model", given.get("model", {}), _MODELS)
    grid = _named("parameter", given["grid"], model.get_params()) if "grid" in given else None
    Grid(model, grid)
    cv, inner_cv = (
        _build(key, given[key], _SPLITTERS) if key in given else None for key in ("cv", "inner_cv")
    )
    checkpoint = given.get("checkpoint") and _located("checkpoint", given["checkpoint"], folder)
    problem = Problem(data, given["y"], features, given.get("side", ()))
    return Experiment(problem, model, grid, cv, inner_cv, checkpoint or None)


def _located(key: str, path: Any, folder: Path) -> str:
    if not isinstance(path, str):
        raise ValueError(f"{key} must be a path in quotes, not {path!r}.")
    return path if "://" in path else str(folder / Path(path).expanduser())


def _spelled(kind: str, name: Any, known: Iterable[str]) -> str:
    """The known name, whatever the letter case."""
    spellings = {item.casefold(): item for item in known}
    if str(name).casefold() not in spellings:
        raise unknown_name(kind, name, spellings.values())
    return spellings[str(name).casefold()]


def _named(kind: str, table: Any, known: Iterable[str]) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise ValueError(f"Expected a table of {kind}s, not {table!r}.")
    named = {_spelled(kind, key, known): value for key, value in table.items()}
    if len(named) < len(table):
        raise ValueError(f"A {kind} is given twice, in different letter case: {list(table)}.")
    return named


def _build(kind: str, table: Any, classes: Iterable[Callable[..., Any]]) -> Any:
    """An object from a table of its `type` and its arguments."""
    if not isinstance(table, Mapping):
        raise ValueError(f"{kind} must be a table such as [{kind}], not {table!r}.")
    by_name = {cls.__name__: cls for cls in classes}
    types = [value for key, value in table.items() if key.casefold() == "type"]
    name = _spelled(f"{kind} type", types[0], by_name) if types else next(iter(by_name))
    parameters = signature(by_name[name]).parameters
    arguments = _named(f"{name} argument", table, ["type", *parameters])
    arguments.pop("type", None)
    for key, parameter in parameters.items():
        if parameter.default is Parameter.empty and key not in arguments:
            raise ValueError(f"{name} needs a value for {key}.")
    return by_name[name](**arguments)

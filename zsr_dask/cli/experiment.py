"""The experiment file: a small TOML file whose names are those of the Python API."""

import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from inspect import Parameter, signature
from pathlib import Path
from typing import Any

import xarray as xr
from distributed import Client
from sklearn.utils import all_estimators

from zsr_dask._checks import listed, listing, unknown_name
from zsr_dask.cli.predicting import is_table
from zsr_dask.cli.tables import print_validation
from zsr_dask.cluster.checkpoint import digest
from zsr_dask.cluster.executor import LocalExecutor
from zsr_dask.data.features import Calendar, Lags, RunningMeans, Wind
from zsr_dask.data.law import pollutants_in
from zsr_dask.data.loading import fingerprint
from zsr_dask.data.network import NetworkReadings
from zsr_dask.data.problem import Problem
from zsr_dask.data.sites import find_variable, usual_coordinates
from zsr_dask.data.units import check_units
from zsr_dask.embeddings import BAHSIC, DICA, KMM, MeanEmbedder
from zsr_dask.evaluation.results import CrossValidationByOutput, CrossValidationResult
from zsr_dask.evaluation.validation import cross_validate
from zsr_dask.io.ingest.sheet import fold
from zsr_dask.io.layers import RECORD, Layer, describe_sites
from zsr_dask.io.sites import read_sites
from zsr_dask.io.store import open_store
from zsr_dask.models.auto import AutoDSIL
from zsr_dask.models.baseline import Baseline
from zsr_dask.models.conditional import ConditionalDSIL
from zsr_dask.models.dsil import DSIL
from zsr_dask.models.idw import IDW
from zsr_dask.models.paper import paper_models
from zsr_dask.models.per_target import MPLC, SimilarityRegressor
from zsr_dask.models.wrapper import SklearnRegressor
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.folds import (
    LeaveOneTargetOut,
    PredefinedFolds,
    SpatialKFold,
    Splitter,
    ZeroShotKFold,
)
from zsr_dask.training.search import SearchStrategy, parameter_names

# How to read a site table.
_READING = ["site_column", "crs", "encoding"]
_KEYS = [
    "store",
    *_READING,
    "y",
    "features",
    "side",
    "layers",
    "new_sites",
    "model",
    "models",
    "grid",
    "cv",
    "inner_cv",
    "checkpoint",
    "borrow_weather",
]
# What the file of an assessment may add. `units` is for readings that state none.
_FILES, _LAYERS = ["area", "sites", "tubes", "tube_sites"], ["people", "zones"]
_VALUES = ["year", "resolution", "assume", "dayfirst", "leave_out_faults", "limits", "level"]
_ASSESSMENT_KEYS = [*_FILES, *_LAYERS, *_VALUES, "units"]
# The first of each kind is the one that a table without a `type` stands for.
_FEATURES = [Wind, Calendar, Lags, RunningMeans, NetworkReadings, DICA]
_SIDE = [MeanEmbedder, BAHSIC]
_MODELS = [DSIL, Baseline, AutoDSIL, ConditionalDSIL, SimilarityRegressor, MPLC, IDW]
_SPLITTERS = [ZeroShotKFold, LeaveOneTargetOut, SpatialKFold, PredefinedFolds]


@dataclass(frozen=True)
class Experiment:
    problem: Problem
    model: Estimator
    grid: dict[str, Any] | None
    cv: Splitter | None
    inner_cv: Splitter | None
    checkpoint: str | None
    borrow_weather: bool | list[str] = False

    @property
    def nbytes(self) -> int:
        """The size of the store."""
        return self.problem.data.nbytes

    def checkpoint_of(self, command: str) -> str | None:
        """Each command has its own work to resume, so each gets its own folder."""
        return self.checkpoint and f"{self.checkpoint}/{command}"


@dataclass(frozen=True)
class Contest:
    """The arguments of `compare`."""

    problems: dict[str, Problem]
    models: dict[str, Any]
    grid: dict[str, Any] | None
    cv: Splitter | None
    inner_cv: Splitter | None
    checkpoint: str | None
    borrow_weather: bool | list[str] = False


def setting_names() -> set[str]:
    """The keys that an experiment may have, in any of its tables."""
    classes = [*_FEATURES, *_SIDE, *_MODELS, *_SPLITTERS]
    arguments = (name for cls in classes for name in signature(cls).parameters)
    return {*_KEYS, *_ASSESSMENT_KEYS, *arguments}


def read_experiment(path: Path, checkpoint: str | None = None) -> Experiment:
    """Read and check an experiment. Its paths are relative to the file.

    With `checkpoint`, its own is a subfolder that no other settings or data would name.
    """
    with _reading(path) as document:
        given = _experiment(document, path.parent)
    if not checkpoint:
        return given
    # The name of a stored array covers the store's version.
    arrays = sorted(array.data.name for array in given.problem.data.values() if array.chunks)
    # A descriptor's record covers its layer's content.
    records = (array.attrs.get(RECORD) for array in given.problem.data.values())
    arrays += [record for record in records if isinstance(record, str)]
    if given.problem._inputs.timeless:
        arrays.append(fingerprint(given.problem, LocalExecutor()))
    return replace(given, checkpoint=f"{checkpoint.rstrip('/')}/{digest(document, arrays)}")


def run_experiment(
    given: Experiment, client: Client | None
) -> CrossValidationResult | CrossValidationByOutput:
    """Cross-validate, and print what was found."""
    result = cross_validate(
        given.model,
        given.problem,
        given.grid,
        given.cv,
        given.inner_cv,
        client,
        borrow_weather=given.borrow_weather,
        checkpoint=given.checkpoint_of("evaluate"),
    )
    print_validation(result)
    return result


def read_contest(path: Path) -> Contest:
    """Read an experiment that may have a table of `models`.

    Without that table the models are the paper's six. Ours take their defaults from `model`.
    """
    with _reading(path) as document:
        given = _named("setting", document, _KEYS)
        problem = _problem(given, path.parent)
        problems = {output: problem._part(output) for output in problem._outputs}
        base = _build("model", given.get("model", {}), _MODELS).get_params()
        named = {key.casefold() for key in given.get("model", {})} - {"kernel", "metric"}
        shared = {key: value for key, value in base.items() if key.casefold() in named}
        if "models" not in given:
            models: dict[str, Any] = {n: _sharing(m, shared) for n, m in paper_models().items()}
        elif isinstance(given["models"], Mapping):
            models = {
                name: _contestant(name, table, shared) for name, table in given["models"].items()
            }
        else:
            raise ValueError("models must hold a table for each model, such as [models.forest].")
        bare = [model[0] if isinstance(model, tuple) else model for model in models.values()]
        return Contest(problems, models, _grid(given, bare), *_procedure(given, path.parent))


def read_assessment(path: Path) -> tuple[Problem, dict[str, Any]]:
    """The problem and the other arguments of `assess`. The file needs only its `store`."""
    with _reading(path) as document:
        unused = {"models", "inner_cv", "checkpoint", "new_sites"}
        known = [key for key in [*_KEYS, *_ASSESSMENT_KEYS] if key not in unused]
        given, folder = _named("setting", document, known), path.parent
        problem = _problem(given, folder, with_defaults=True)
        plain = [*_VALUES, "crs", "encoding", "borrow_weather"]
        settings = {key: given[key] for key in plain if key in given}
        for key in given.keys() & _FILES:
            is_box = key == "area" and isinstance(given[key], list)
            settings[key] = given[key] if is_box else _located(key, given[key], folder)
        for key in given.keys() & _LAYERS:
            table = {"source": given[key]} if isinstance(given[key], str) else given[key]
            settings[key] = _layer(key, table, folder)
        if "model" in given or "grid" in given:
            settings["model"] = _build("model", given.get("model", {}), _MODELS)
            settings["grid"] = _grid(given, [settings["model"]])
        return problem, settings | {"cv": _procedure(given, folder)[0]}


def read_either(path: Path, assess: bool, checkpoint: str | None = None) -> Experiment:
    """An experiment, or what an assessment would fit, if `assess` or its own settings say so."""
    with _reading(path) as document:
        keys = _named("setting", document, [*_KEYS, *_ASSESSMENT_KEYS]).keys()
    if not assess and keys <= {*_KEYS}:
        return read_experiment(path, checkpoint)
    problem, settings = read_assessment(path)
    model, grid = settings.get("model", AutoDSIL()), settings.get("grid")
    return Experiment(problem, model, grid, settings["cv"], None, checkpoint)


def read_layers(path: Path) -> tuple[list[Layer], str | None]:
    """An experiment's layers, and its store if it names one. It needs no other setting."""
    with _reading(path) as document:
        given = _named("setting", document, [*_KEYS, *_ASSESSMENT_KEYS])
        if not (layers := _layers(given, path.parent)):
            raise ValueError("It lists no layers. Add a [[layers]] table with a source.")
        return layers, _located("store", given["store"], path.parent) if "store" in given else None


@contextmanager
def _reading(path: Path) -> Iterator[dict[str, Any]]:
    """The file's settings. An error in using them is told with the file's name."""
    try:
        yield tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"{path} is not valid TOML: {error}. Put text in straight quotes, and write paths "
            "with forward slashes."
        ) from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _experiment(document: dict[str, Any], folder: Path) -> Experiment:
    given = _named("setting", document, _KEYS)
    problem = _problem(given, folder)
    if "models" in given and "model" not in given:
        raise ValueError("[models] is for `zsr compare`. This command takes one [model].")
    # A grid or a [model] without a type holds DSIL's parameters, which AutoDSIL chooses itself.
    chosen = "model" in given or "grid" in given
    model = _build("model", given.get("model", {}), _MODELS) if chosen else AutoDSIL()
    SearchStrategy(model, grid := _grid(given, [model]))
    return Experiment(problem, model, grid, *_procedure(given, folder))


def _problem(given: dict[str, Any], folder: Path, with_defaults: bool = False) -> Problem:
    for key in ["store"] if with_defaults else ["store", "y"]:
        if key not in given:
            raise ValueError(f"{key} is missing. It belongs above the first [table].")
    if in_table := is_table(store := _located("store", given["store"], folder)):
        reading = {key: given[key] for key in _READING if key in given}
        data = read_sites(store, **reading, need_positions="layers" in given)
    else:
        data = open_store(store)
    given = _defaults(data, given) | given if with_defaults else given
    features = _features(given.get("features", []))
    side = _with_tables("side", given.get("side", []), _SIDE)
    if in_table:
        data, side = _with_columns(data, given, listed(side))
    for y in listed(given["y"]) if "units" in given else ():
        readings = find_variable(data, y)
        check_units(y, readings.attrs.get("units"), str(given["units"]), "the store")
        data[y].attrs.setdefault("units", str(given["units"]))
    if "time" in data.dims and "features" not in given:
        raise ValueError("features is missing. It belongs above the first [table].")
    sites = given.get("new_sites")
    sites = None if sites is None else open_store(_located("new_sites", sites, folder))
    if layers := _layers(given, folder):
        described = describe_sites(data, layers)
        if taken := [n for n in described if n in data.variables and RECORD not in data[n].attrs]:
            raise ValueError(
                f"The store already has {listing(taken)}. Give the layer another name."
            )
        data = data.assign(described)
        side = side if isinstance(side, list) else [side]
        side += [name for name in _varying(described) if name not in side]
    return Problem(data, given["y"], features, side, new_sites=sites)


def _defaults(data: xr.Dataset, given: dict[str, Any]) -> dict[str, Any]:
    """What an assessment takes where its file is silent: every pollutant, by place and by time."""
    timed, position = "time" in data.dims, list(usual_coordinates(data)[0])
    series = [name for name in data if "time" in data[name].dims or not timed]
    if not (pollutants := pollutants_in(series)) and "y" not in given:
        raise ValueError(
            f"None of {listing(series)} is named as a pollutant. Name the output as y."
        )
    features = [{"type": "Calendar"}] + [{"type": "NetworkReadings"}] * bool(position)
    return {"y": pollutants, "side": position, "features": features if timed else []}


def spelt_as(sites: xr.Dataset, names: Iterable[Any]) -> xr.Dataset:
    """The sites with their columns under these names, where only the spelling differs."""
    columns = {fold(column): column for column in sites.data_vars}
    wanted = (name for name in names if isinstance(name, str) and name not in sites.variables)
    return sites.assign(
        {name: sites[columns[fold(name)]] for name in wanted if fold(name) in columns}
    )


def _with_columns(
    table: xr.Dataset, given: dict[str, Any], side: Iterable[Any]
) -> tuple[xr.Dataset, list[Any]]:
    """A table under the experiment's names, and `side` with the columns that each * stands for.

    A pattern never takes an output or the column of folds.
    """
    cv = given.get("cv")
    settings = cv.items() if isinstance(cv, Mapping) else ()
    folds = [value for key, value in settings if key.casefold() == "target_fold"]
    reserved = [name for name in [*listed(given["y"]), *folds] if isinstance(name, str)]
    free = [str(name) for name in table.data_vars if fold(name) not in map(fold, reserved)]
    names = []
    for item in side:
        if not (isinstance(item, str) and "*" in item) or item in table:
            names.append(item)
        elif matches := [name for name in free if fnmatchcase(name.casefold(), item.casefold())]:
            names += matches
        else:
            raise ValueError(f"No column matches {item!r}. The table has {listing(free)}.")
    return spelt_as(table, [*reserved, *names]), names


def _layers(given: dict[str, Any], folder: Path) -> list[Layer]:
    tables = given.get("layers", [])
    if not isinstance(tables, list):
        raise ValueError("Begin each layer with [[layers]], in double brackets.")
    return [_layer("layers", table, folder) for table in tables]


def _layer(key: str, table: Any, folder: Path) -> Layer:
    layer = _build(key, table, [Layer])
    return replace(layer, source=_located("source", layer.source, folder))


def _varying(described: xr.Dataset) -> list[Any]:
    """The descriptors that differ between stations. A model can learn nothing from the others."""
    return [name for name, values in described.items() if (values != values[0]).any()]


def _with_tables(kind: str, given: Any, classes: list[Any]) -> Any:
    """One value or a list of them, with each table made into an object."""
    if isinstance(given, list):
        return [_with_tables(kind, item, classes) for item in given]
    return _build(kind, given, classes) if isinstance(given, dict) else given


def _with_weights(arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _with_tables(name, value, [KMM]) if name == "weights" else value
        for name, value in arguments.items()
    }


def _features(given: Any) -> list[Any]:
    """Names stay as they are, and tables become features, whose `variables` are the same again."""
    features = []
    for item in given if isinstance(given, list) else [given]:
        if isinstance(item, dict):
            inner = {key: _features(item[key]) for key in item if key.casefold() == "variables"}
            item = _build("feature", item | inner, _FEATURES)
        features.append(item)
    return features


def _grid(table: dict[str, Any], models: Iterable[Estimator]) -> dict[str, Any] | None:
    known = [name for model in models for name in parameter_names(model)]
    return _with_weights(_named("parameter", table["grid"], known)) if "grid" in table else None


def _sharing(model: Estimator, shared: dict[str, Any]) -> Estimator:
    return model.set_params(**{key: shared[key] for key in shared.keys() & model.get_params()})


def _contestant(name: str, table: Any, shared: dict[str, Any]) -> Any:
    """A model of ours or a regressor, paired with its own grid if it has one."""
    if not isinstance(table, Mapping):
        raise ValueError(f"models.{name} must be a table such as [models.{name}], not {table!r}.")
    extras = {key.casefold(): table[key] for key in table if key.casefold() in ("grid", "use_side")}
    arguments = {key: table[key] for key in table if key.casefold() not in extras}
    model = _build("model", arguments, [*_MODELS, *_regressors()])
    if not isinstance(model, Estimator):
        if type(model).__name__ == "LGBMRegressor":
            model.set_params(verbose=-1)  # It would print above the table.
        model = SklearnRegressor(model, use_side=extras.get("use_side", True))
    elif "use_side" in extras:
        raise ValueError("use_side is for scikit-learn regressors. DSIL takes side_scale = 0.")
    else:
        own = {key.casefold() for key in arguments}
        _sharing(model, {key: value for key, value in shared.items() if key.casefold() not in own})
    return (model, _grid(extras, [model])) if "grid" in extras else model


def _regressors() -> list[type]:
    """The regressors that a file may name. It can name no module to import."""
    known = [cls for _, cls in all_estimators("regressor")]
    with suppress(ImportError):
        from lightgbm import LGBMRegressor

        known.append(LGBMRegressor)
    return known


def _procedure(
    given: dict[str, Any], folder: Path
) -> tuple[Splitter | None, Splitter | None, str | None, bool | list[str]]:
    cv, inner_cv = (
        _build(key, given[key], _SPLITTERS) if key in given else None for key in ("cv", "inner_cv")
    )
    checkpoint = given.get("checkpoint") and _located("checkpoint", given["checkpoint"], folder)
    return cv, inner_cv, checkpoint or None, given.get("borrow_weather", False)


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
        required = parameter.default is Parameter.empty and parameter.kind != Parameter.VAR_KEYWORD
        if required and key not in arguments:
            raise ValueError(f"{name} needs a value for {key}.")
    return by_name[name](**_with_weights(arguments))

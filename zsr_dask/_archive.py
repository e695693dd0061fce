"""The file format of models and checkpoints: a zip of JSON and `.npy` arrays, with no pickle."""

import io
import json
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar
from zipfile import ZipFile

import numpy as np

from zsr_dask._files import filesystem, replacing

FORMAT = 3

Class = TypeVar("Class", bound=type)
PathLike = str | os.PathLike[str]
Migration = Callable[[dict[str, Any]], Any]

# Reading builds these classes and no others.
_CLASSES: dict[str, Any] = {}
# For a class's name, the formats that changed it, each with what brings earlier fields up to date.
_MIGRATIONS: dict[str, list[tuple[int, Migration]]] = defaultdict(list)


def archived(name: str) -> Callable[[Class], Class]:
    """Let a dataclass or an unfitted estimator be stored. Its name and fields are in the format."""

    def register(cls: Class) -> Class:
        _CLASSES[name] = cls
        return cls

    return register


def migration(name: str, to_format: int) -> Callable[[Migration], Migration]:
    """Register a function that changes the fields of a class in files of any earlier format.

    It returns the new fields, or an object of another class that takes this one's place.
    """

    def register(change: Migration) -> Migration:
        _MIGRATIONS[name].append((to_format, change))
        _MIGRATIONS[name].sort(key=lambda step: step[0])
        return change

    return register


def write_archive(path: PathLike, kind: str, content: Any) -> None:
    """Write plain values, arrays and `archived` dataclasses to a path or URL."""
    arrays: list[np.ndarray] = []
    index = {"kind": kind, "format": FORMAT, "content": _encode(content, arrays)}
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        archive.writestr("index.json", json.dumps(index, indent=1))
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    write_whole(path, buffer.getvalue())


def write_whole(path: PathLike, content: bytes) -> None:
    """Write to a path or URL. Even after a power cut, it holds the old file or the new one."""
    with replacing(path) as file:
        file.write(content)


def read_archive(path: PathLike, kind: str) -> Any:
    """Return the content of an archive. Raises ValueError if it is damaged or of another kind."""
    files, name = filesystem(path)
    # Read first, so that a failing disk or network is not taken for damage.
    with files.open(name, "rb") as file:
        start = file.read(2)
        data = start + file.read() if start == b"PK" else start
    try:
        with ZipFile(io.BytesIO(data)) as archive:
            index = json.loads(archive.read("index.json"))
            if index["kind"] != kind:
                raise ValueError(f"it holds a {index['kind']}")
            if index["format"] <= FORMAT:
                return _decode(index["content"], archive, index["format"])
    except Exception as error:  # Damage to a zip's own records gives errors of a dozen types.
        raise ValueError(f"{path} is not a zsr-dask {kind}, or it is damaged ({error}).") from None
    raise ValueError(
        f"{path} has format {index['format']}, and this release reads up to {FORMAT}. "
        "Upgrade zsr-dask."
    )


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, dict):
        return {"map": {key: _encode(item, arrays) for key, item in value.items()}}
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": f"{len(arrays) - 1}.npy"}
    for name, cls in _CLASSES.items():
        if type(value) is cls:
            if hasattr(value, "get_params"):
                state = value.get_params(deep=False)
            else:
                state = {field.name: getattr(value, field.name) for field in fields(cls)}
            return {"class": name, **_encode(state, arrays)}
    raise ValueError(f"A {type(value).__name__} cannot be saved: files hold data, never code.")


def _decode(value: Any, archive: ZipFile, version: int) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item, archive, version) for item in value)
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return np.load(io.BytesIO(archive.read(value["array"])), allow_pickle=False)
    state = {key: _decode(item, archive, version) for key, item in value["map"].items()}
    if "class" not in value:
        return state
    for to_format, change in _MIGRATIONS.get(value["class"], ()):
        if version < to_format and not isinstance(state := change(state), dict):
            return state
    return _CLASSES[value["class"]](**state)

"""Finished work on disk or on S3, so that a search can resume after its client has died."""

import hashlib
import logging
import os
from typing import Any

import numpy as np

from zsr_dask._archive import PathLike, read_archive, write_archive
from zsr_dask._files import filesystem

logger = logging.getLogger(__name__)

_KIND, _MANIFEST = "checkpoint", "manifest"


class Text(str):
    """Text that `digest` takes as it is, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def digest(*parts: Any) -> str:
    """A name for some arrays and plain values, the same in every process and release."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
            hasher.update(f"{part.dtype.str}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).data)
        else:
            hasher.update(repr(part.tolist() if isinstance(part, np.ndarray) else part).encode())
    return hasher.hexdigest()[:32]


class Checkpoint:
    """A folder with a file for each finished piece of work, and a manifest of whose work it is."""

    def __init__(self, folder: PathLike, identity: dict[str, list[str]]) -> None:
        """`identity` has the digest of each part of the work, and then any older ones for it."""
        self._folder = os.fspath(folder).rstrip("/")
        files, path = filesystem(self._folder)
        found = files.ls(path, detail=False) if files.exists(path) else []
        names = [name.rpartition("/")[2] for name in found if not name.endswith(".partial")]
        self._keys = {name.removesuffix(".zsr") for name in names if name}
        if not self._keys:
            self.put(_MANIFEST, {part: own[0] for part, own in identity.items()})
            return
        if _MANIFEST not in self._keys:
            raise ValueError(f"{folder} is not a checkpoint. Name a new or empty folder.")
        stored = self.get(_MANIFEST)
        if differing := [part for part in identity if stored.get(part) not in identity[part]]:
            raise ValueError(
                f"The checkpoint {folder} belongs to a run that differs in its "
                f"{' and '.join(differing)}. Delete it, or name another folder."
            )
        logger.info("Resuming from %s: %d pieces are done.", folder, len(self._keys) - 1)

    def get(self, key: str) -> Any:
        """What was put under this key, or None."""
        return read_archive(f"{self._folder}/{key}.zsr", _KIND) if key in self._keys else None

    def put(self, key: str, content: Any) -> None:
        write_archive(f"{self._folder}/{key}.zsr", _KIND, content)
        self._keys.add(key)

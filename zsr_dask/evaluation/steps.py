"""The finished steps of an assessment, each kept under a digest of all that it depends on."""

import logging
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from zsr_dask import __version__
from zsr_dask._archive import PathLike, read_archive, write_archive, write_whole
from zsr_dask._checks import listing, warn
from zsr_dask._files import filesystem, names_in, remove
from zsr_dask.cluster.checkpoint import digest
from zsr_dask.evaluation.saving import Table
from zsr_dask.io.export import check_folder

logger = logging.getLogger(__name__)

Kept = TypeVar("Kept")
_WORK, _MARK, _KIND = "work", "assessment.txt", "checkpoint"
_STEP = re.compile(r"[a-z-]+-[0-9a-f]{32}\b")
_HEADING = "zsr assess resumes from this folder. It wrote these files in the one above:"


def read_bytes(path: PathLike) -> bytes:
    files, name = filesystem(path)
    return files.cat_file(name)


@contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """The warnings to the user that are shown meanwhile. They still appear as they arise."""
    show = warnings.showwarning
    messages: list[str] = []

    def note(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, UserWarning) and str(message) not in messages:
            messages.append(str(message))
        show(message, category, *where, **more)

    warnings.showwarning = note
    try:
        yield messages
    finally:
        warnings.showwarning = show


class Steps:
    """The folder `work` of an assessment. A step is done again only if its digest is new."""

    def __init__(self, folder: str, outputs: Collection[str]) -> None:
        """`outputs` are the files that may be written in `folder`, and must replace nobody's."""
        self._root, self._folder = folder, f"{folder}/{_WORK}"
        check_folder(mark := f"{self._folder}/{_MARK}")
        self._present, self._used = names_in(self._folder), {_MARK}
        self._names = {path.rpartition("/")[2] for path in outputs}
        self._written: set[str] = set()
        if _MARK in self._present:
            self._written = set(read_bytes(mark).decode().splitlines()[1:])
            taken = self._existing(set(outputs) - self._written)
        else:
            names = {path.partition("/")[0] for path in outputs}
            taken = self._existing({*names, *[_WORK] * bool(self._present)})
        if taken:
            raise FileExistsError(
                f"{folder} holds {listing(sorted(taken))}, which no assessment wrote. Name another "
                "folder."
            )
        if _MARK not in self._present:
            self.make_way([])

    def _existing(self, paths: set[str]) -> set[str]:
        """Those of some paths that name something in the assessment's folder, or one below it."""
        found = names_in(self._root)
        for name in found & {path.rpartition("/")[0] for path in paths}:
            found |= {f"{name}/{file}" for file in names_in(f"{self._root}/{name}")}
        return found & paths

    def _may_delete(self, path: str) -> bool:
        """Whether it is a plain file, with a name that assessments write, and behind no link."""
        files, whole = filesystem(f"{self._root}/{path}")
        folder, _, name = path.rpartition("/")
        linked = any(Path(self._root, part).is_symlink() for part in (path, folder) if part)
        return name in self._names and files.isfile(whole) and not linked

    def make_way(self, outputs: Collection[str]) -> None:
        """Note the files that are about to be written, and delete the others of earlier runs."""
        outdated = set(filter(self._may_delete, self._existing(self._written - set(outputs))))
        for path in sorted(outdated):
            logger.info("Deleting %s, which an earlier run wrote.", path)
            remove(*filesystem(f"{self._root}/{path}"))
        for name in {path.rpartition("/")[0] for path in outdated} - {""}:
            if not names_in(subfolder := f"{self._root}/{name}"):
                remove(*filesystem(subfolder))
        self._written = set(outputs)
        write_whole(f"{self._folder}/{_MARK}", "\n".join([_HEADING, *outputs, ""]).encode())

    def path(self, step: str, needs: Any) -> str:
        """The file or folder of a step that depends on the plain values `needs`."""
        self._used.add(name := f"{step.replace(' ', '-')}-{digest(__version__, needs)}")
        return f"{self._folder}/{name}"

    def is_done(self, step: str, needs: Any) -> bool:
        return self.path(step, needs).rpartition("/")[2] in self._present

    def run(
        self,
        step: str,
        needs: Any,
        compute: Callable[[], Kept],
        save: Callable[[Kept, PathLike], None],
        load: Callable[[str], Kept],
    ) -> Kept:
        """What `compute` gives, and warns of, from the folder if it has been computed before."""
        path, warned = self.path(step, needs), f"warnings of {step}"
        notes = self.path(warned, needs)
        if self.is_done(step, needs):
            logger.info("%s: done before.", step.capitalize())
            for message in read_archive(notes, _KIND) if self.is_done(warned, needs) else ():
                warn(message)
            return load(path)
        logger.info("%s...", step.capitalize())
        with _noting_warnings() as messages:
            outcome = compute()
        if messages:
            write_archive(notes, _KIND, messages)
        save(outcome, path)
        self._present.add(path.rpartition("/")[2])
        return outcome

    def table(self, step: str, needs: Any, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """`run` for a step that gives a table."""
        return self.run(
            step,
            needs,
            compute,
            lambda table, path: write_archive(path, _KIND, Table.of(table)),
            lambda path: read_archive(path, _KIND).frame(),
        )

    def forget_unused(self) -> None:
        """Delete the steps that this run did not ask for, and which are therefore out of date."""
        for name in names_in(self._folder) - self._used:
            if _STEP.match(name):
                remove(*filesystem(f"{self._folder}/{name}"))

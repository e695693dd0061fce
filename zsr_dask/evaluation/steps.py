"""The finished steps of an assessment, each kept under a digest of all that it depends on."""

import logging
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import pandas as pd

from zsr_dask import __version__
from zsr_dask._archive import PathLike, read_archive, write_archive, write_whole
from zsr_dask._checks import listing
from zsr_dask._files import filesystem, names_in, remove
from zsr_dask.cluster.checkpoint import digest
from zsr_dask.evaluation.saving import Table
from zsr_dask.io.export import check_folder

logger = logging.getLogger(__name__)

Kept = TypeVar("Kept")
_WORK, _MARK, _KIND = "work", "assessment.txt", "checkpoint"


class Steps:
    """The folder `work` of an assessment. A step is done again only if its digest is new."""

    def __init__(self, folder: str, outputs: Iterable[str]) -> None:
        """`outputs` names what will be written in `folder`, which must replace nobody's files."""
        self._folder = f"{folder}/{_WORK}"
        check_folder(f"{self._folder}/{_MARK}")
        self._present, self._used = names_in(self._folder), {_MARK}
        if _MARK in self._present:
            return
        if taken := names_in(folder) & {*outputs, *[_WORK] * bool(self._present)}:
            raise FileExistsError(
                f"{folder} holds {listing(sorted(taken))}, which no assessment wrote. Name another "
                "folder."
            )
        write_whole(f"{self._folder}/{_MARK}", b"zsr assess resumes from this folder.\n")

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
        """What `compute` gives, from the folder if it has been computed before."""
        path = self.path(step, needs)
        if self.is_done(step, needs):
            logger.info("%s: done before.", step.capitalize())
            return load(path)
        logger.info("%s...", step.capitalize())
        save(outcome := compute(), path)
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
            remove(*filesystem(f"{self._folder}/{name}"))

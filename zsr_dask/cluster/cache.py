"""Batches of rows on the workers: kept while memory allows, read again when it does not."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import dask
import numpy as np
from dask.utils import format_bytes, parse_bytes

from zsr_dask.cluster.runner import Handle, Runner
from zsr_dask.solvers.blocks import Block

logger = logging.getLogger(__name__)

# Of a worker's memory. With the interpreter and a task's copies this stays under the 60% at which
# Dask starts to spill to disk.
_CACHE_SHARE = 0.3


@dataclass(frozen=True)
class Batch:
    """How to get the blocks of some consecutive targets: `load(*needs)`."""

    load: Callable[..., list[Block]]
    targets: range
    nbytes: int
    in_memory: bool
    needs: list[Handle] = field(default_factory=list)


class BatchCache:
    """Runs functions on batches, wherever those are."""

    def __init__(self, runner: Runner, batches: Sequence[Batch]) -> None:
        self.runner, self.batches = runner, batches
        self.nbytes = sum(batch.nbytes for batch in batches)
        self._kept: dict[int, Handle] | None = None

    def keep(self) -> None:
        """Keep as many batches as fit, from their next reading on."""
        if self._kept is not None:
            return
        capacity = self.runner.capacity
        limit = dask.config.get("zsr.cache-limit", None)
        each = int(_CACHE_SHARE * capacity.memory) if limit is None else parse_bytes(limit)
        room, self._kept, group = each * capacity.workers, {}, uuid4().hex
        for number, batch in enumerate(self.batches):
            # Rows from the client's memory have no store to be read from, so they are sent once.
            if batch.nbytes <= room or batch.in_memory:
                room -= batch.nbytes
                self._kept[number] = self.runner.submit(load, batch.load, *batch.needs, group=group)
        logger.info(
            "Keeping %d of %d batches (%s in all) in memory; any others are read at each pass.",
            len(self._kept),
            len(self.batches),
            format_bytes(self.nbytes),
        )

    def holding(self, targets: np.ndarray) -> list[int]:
        """The numbers of the batches that hold any of these targets."""
        starts = [batch.targets.start for batch in self.batches]
        return np.unique(np.searchsorted(starts, targets, side="right") - 1).tolist()

    def kept(self, numbers: Sequence[int]) -> list[Handle] | None:
        """The blocks of these batches, if all are kept."""
        kept = self._kept or {}
        return [kept[n] for n in numbers] if all(n in kept for n in numbers) else None

    def submit(
        self, function: Callable[..., Any], numbers: Sequence[int], *args: Any
    ) -> list[Handle]:
        """Schedule `function(*args, blocks)` on each of these batches."""
        group, handles = uuid4().hex, []
        for number in numbers:
            if kept := self.kept([number]):
                handles.append(self.runner.submit(function, *args, *kept))
            else:
                batch = self.batches[number]
                parts = function, list(args), batch.load, batch.needs
                handles.append(self.runner.submit(read, *parts, group=group))
        return handles


def load(loader: Callable[..., list[Block]], *needs: Any) -> list[Block]:
    return loader(*needs)


def read(
    function: Callable[..., Any],
    args: list[Any],
    loader: Callable[..., list[Block]],
    needs: list[Any],
) -> Any:
    return function(*args, loader(*needs))

"""The arguments that a result came from."""

from dataclasses import dataclass
from typing import Any

from zsr_dask.data.problem import Problem
from zsr_dask.selection.folds import Splitter
from zsr_dask.selection.grid import GridSpec


@dataclass(frozen=True)
class Setup:
    """What `cross_validate` or `search` was given."""

    model: Any
    problem: Problem
    grid: GridSpec
    cv: Splitter | None
    inner_cv: Splitter | None = None

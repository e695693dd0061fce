"""Reading a saved result."""

from typing import Any

import xarray as xr

from zsr_dask._archive import PathLike, read_archive
from zsr_dask.selection.outputs import ByOutput
from zsr_dask.selection.result import CrossValidationResult
from zsr_dask.selection.saving import KIND
from zsr_dask.selection.search_result import SearchResult
from zsr_dask.selection.setup import LoadedSetup

_KINDS: dict[str, Any] = {"cross_validate": CrossValidationResult, "search": SearchResult}


def load_result(path: PathLike, data: xr.Dataset | None = None) -> Any:
    """Read what `result.save` wrote, in this or any earlier release. No code in it is run.

    Its tables need no data. Whatever needs rows reads them from `data`, or else from the store
    that the result was made from, after checking that their values are unchanged. Targets and
    times that were added since are passed over.
    """
    return _restore(read_archive(path, KIND), data)


def _restore(content: dict[str, Any], data: xr.Dataset | None) -> Any:
    if content["of"] == "outputs":
        return ByOutput({output: _restore(own, data) for output, own in content["results"].items()})
    if content["of"] not in _KINDS:
        raise ValueError(f"The file holds a result of {content['of']}. Upgrade zsr-dask.")
    return _KINDS[content["of"]]._restore(content, LoadedSetup(content["record"], data))

"""The arguments that a result came from, and how a loaded result finds its rows again."""

import platform
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client
from sklearn.base import BaseEstimator

from zsr_dask._archive import archived
from zsr_dask._checks import listing, without_secrets
from zsr_dask.analysis.scores import reduce_batches
from zsr_dask.cluster.checkpoint import digest
from zsr_dask.data.features import Variable
from zsr_dask.data.problem import Inputs, Problem, as_dataset, as_grid, over_grid, without_time
from zsr_dask.data.sites import read_side, usual_coordinates
from zsr_dask.io.layers import RECORD
from zsr_dask.io.store import open_store
from zsr_dask.training.folds import Splitter, ZeroShotKFold
from zsr_dask.training.search import GridSpec

_PACKAGES = ["zsr_dask", "numpy", "scipy", "pandas", "xarray", "sklearn", "dask", "distributed"]
_ADVICE = "Give the data that it was made from: load_result(path, data), or --store."


class NotSavedError(ValueError):
    """A loaded result was asked for something that needs rows or models which it does not have."""


@archived("Record")
@dataclass(frozen=True)
class Record:
    """A run in plain values. `digests`, one per variable, are taken when it is first saved.

    `borrowed` names the variables that held-out stations got from their fold's training stations.
    `table` has the columns of a problem with one value for each site, which are few enough to keep.
    """

    inputs: Inputs
    targets: tuple[Any, ...]
    time: np.ndarray
    store: str | None
    settings: dict[str, str]
    versions: dict[str, str]
    uses_network_readings: bool = False
    digests: dict[str, str] | None = None
    borrowed: tuple[str, ...] = ()
    table: dict[str, np.ndarray] | None = None

    @property
    def timezone(self) -> str | None:
        return self.inputs.local_zone

    @property
    def output(self) -> str:
        return str(self.inputs.y)

    @property
    def units(self) -> str:
        """The output's units, or "" if the data does not state them."""
        return self.inputs.units.get(self.output, "")


class Setup:
    """What `cross_validate` or `search` was given: the problem, and a `record` of the rest."""

    def __init__(
        self,
        model: Any,
        problem: Problem,
        grid: GridSpec,
        cv: Splitter | None,
        inner_cv: Splitter | None = None,
        borrowed: tuple[str, ...] = (),
    ) -> None:
        inputs, store = problem._inputs, problem.data.encoding.get("source")
        features = problem._inputs.features
        settings = {
            "y": inputs.y,
            "features": [own.name if isinstance(own, Variable) else own for own in features],
            "side": [*inputs.side, *inputs.learned_side],
            "model": model,
            "grid": grid,
            "cv": cv or ZeroShotKFold(),
            "inner_cv": inner_cv,
        } | ({"borrow_weather": list(borrowed)} if borrowed else {})
        self._problem = problem
        self.record = Record(
            inputs,
            tuple(problem.targets.tolist()),
            problem.time.to_numpy(),
            without_secrets(str(store)) if store else None,
            {name: _written(value) for name, value in settings.items()},
            _versions(model),
            problem.uses_network_readings,
            borrowed=borrowed,
            table=_columns(problem) if inputs.timeless else None,
        )

    def problem(self, client: Client | None = None) -> Problem:
        return self._problem

    def sealed(self, client: Client | None) -> Record:
        """The record with the digests by which its data will be known again."""
        if self.record.digests is None:
            self.record = replace(self.record, digests=_digests(self.problem(client), client))
        return self.record


class LoadedSetup(Setup):
    """The setup of a loaded result. It opens `data`, or the store, when rows are first needed."""

    def __init__(self, record: Record, data: xr.Dataset | pd.DataFrame | None) -> None:
        if data is None and record.table is not None:
            data = _table(record)
        if data is not None and record.inputs.timeless:
            data = without_time(as_dataset(data), [record.output])
        self.record, self._data = record, None if data is None else as_grid(data)

    def problem(self, client: Client | None = None) -> Problem:
        if not hasattr(self, "_problem"):
            inputs, known = self.record.inputs, self.record.digests or {}
            side: list[Any] = [*inputs.side, *inputs.learned_side]
            problem = Problem(self._rows(), inputs.y, inputs.features, side)
            found = _digests(problem, client)
            if changed := [name for name in known if found.get(name) != known[name]]:
                raise ValueError(
                    f"The values of {listing(changed)} are not those of this result. {_ADVICE}"
                )
            self._problem = problem
        return self._problem

    def _rows(self) -> xr.Dataset:
        """The result's own targets and times, of data that may have grown since."""
        record, data = self.record, self._data
        if data is None:
            if record.store is None:
                raise NotSavedError(
                    f"This needs rows, and the result came from no store. {_ADVICE}"
                )
            try:
                data = as_grid(open_store(record.store))
            except FileNotFoundError:
                raise NotSavedError(
                    f"This needs rows, and there is no store at {record.store}. {_ADVICE}"
                ) from None
        for dim, labels in ("target", pd.Index(record.targets)), ("time", pd.Index(record.time)):
            if not data.get_index(dim).equals(labels):
                at = data.get_index(dim).get_indexer(labels)
                if (at < 0).any():
                    raise ValueError(
                        f"The data lacks the {dim} {listing(labels[at < 0], 3)}. {_ADVICE}"
                    )
                data = data.isel({dim: slice(at[0], at[-1] + 1) if _is_run(at) else at})
        return data.assign_attrs(timezone=record.inputs.timezone)


def _columns(problem: Problem) -> dict[str, np.ndarray]:
    """What a result reads of a table: the output, the descriptors, positions, names and kinds."""
    data, output = problem.data, str(problem._inputs.y)
    texts = {
        str(name): pd.Series(array.values, dtype=object).fillna("").to_numpy(str)
        for name, array in data.data_vars.items()
        if array.dims == ("target",) and array.dtype.kind in "OUT"
    }
    learned = [name for one in problem._learned for name in one.site_sources]
    placed = {name: data[name].to_numpy() for name in usual_coordinates(data)[0]}
    values = {output: data[output].to_numpy().astype(float).ravel()}
    return texts | placed | read_side(data, learned) | problem._side | values


def _table(record: Record) -> xr.Dataset:
    """The `_columns` of a record as a Dataset, with their units and the layers that made them."""
    stated = {"units": record.inputs.units, RECORD: record.inputs.layers}
    data = xr.Dataset(coords={"target": pd.Index(record.targets)})
    for name, values in (record.table or {}).items():
        attrs = {key: texts[name] for key, texts in stated.items() if name in texts}
        data[name] = "target", values, attrs
    return data


def _is_run(positions: np.ndarray) -> bool:
    return bool((np.diff(positions) == 1).all())


def _written(value: Any) -> str:
    """A repr that is neither cut short nor rounded."""
    text = value.__repr__(10**6) if isinstance(value, BaseEstimator) else repr(_listed(value))
    return without_secrets(re.sub(r"\n\s*", " ", text))


def _listed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _listed(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_listed, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic | pd.Series) else value


def _versions(model: Any) -> dict[str, str]:
    makers = [type(own).__module__ for own in (model, getattr(model, "estimator", model))]
    found = {"python": platform.python_version()}
    for name in [*_PACKAGES, *(maker.partition(".")[0] for maker in makers)]:
        if version := getattr(sys.modules.get(name), "__version__", None):
            found[name] = str(version)
    return found


def _digests(problem: Problem, client: Client | None) -> dict[str, str]:
    """Taken target by target, so that they depend on the values and not on where those are kept."""
    inputs, data = problem._inputs, problem.data
    variables = {name: over_grid(data.variables[name]) for name in [str(inputs.y), *inputs.sources]}
    rows: dict[str, list[str]] = {name: [] for name in variables}
    for shape in {variable.shape for variable in variables.values()}:
        alike = {name: own for name, own in variables.items() if own.shape == shape}
        for batch in reduce_batches(alike, _row_digests, client):
            for name, own in batch.items():
                rows[name] += own
    places = read_side(data, [name for one in problem._learned for name in one.site_sources])
    return {name: digest(own) for name, own in (rows | places | problem._side).items()}


def _row_digests(start: int, columns: dict[str, np.ndarray]) -> dict[str, list[str]]:
    def plain(row: np.ndarray) -> np.ndarray:
        # NaN and zero each have more than one bit pattern.
        return np.nan_to_num(row.astype(float), nan=np.inf) + 0 if row.dtype.kind in "biuf" else row

    return {name: [digest(plain(row)) for row in values] for name, values in columns.items()}


def plain(value: Any) -> Any:
    """A parameter's value, or its repr if no file could hold it."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    if value is None or isinstance(value, str | int | float):
        return value
    return without_secrets(repr(value))

"""The steps of an assessment for one output, and what each of them depends on."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import clone

from zsr_dask._files import filesystem
from zsr_dask.analysis.assessment import WithTubes
from zsr_dask.analysis.compliance import EXCEEDED, MET, compliance
from zsr_dask.analysis.faults import check_stations
from zsr_dask.analysis.summaries import names_in
from zsr_dask.cluster.checkpoint import digest
from zsr_dask.cluster.executor import open_executor
from zsr_dask.data.law import ChosenLimits, LimitChoice
from zsr_dask.data.loading import fingerprint
from zsr_dask.data.omitting import without_faults
from zsr_dask.data.problem import Problem
from zsr_dask.data.sites import usual_coordinates
from zsr_dask.evaluation.area import PEOPLE, ZONE, sites_digest
from zsr_dask.evaluation.results import load_result
from zsr_dask.evaluation.steps import Steps
from zsr_dask.evaluation.validation import cross_validate, search
from zsr_dask.models.saving import load_model
from zsr_dask.report.findings import Assessment, chance_name
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.folds import Splitter
from zsr_dask.training.search import GridSpec, SearchStrategy
from zsr_dask.training.supplying import with_layers

# How many new monitors are suggested, and among how many cells they are sought.
_PICKS, _CANDIDATES = 5, 2000


@dataclass(frozen=True)
class Method:
    """The arguments of `assess` that say how to fit, validate and judge."""

    model: Estimator
    grid: GridSpec
    cv: Splitter
    borrow_weather: bool | Sequence[str]
    leave_out_faults: bool
    level: float
    limits: LimitChoice


@dataclass(frozen=True)
class Tubes:
    """The arguments of `update` for a table of means."""

    means: Any
    sites: xr.Dataset | None
    dayfirst: bool | None
    encoding: str

    @cached_property
    def digest(self) -> str:
        if isinstance(self.means, pd.DataFrame):
            content = [self.means.to_csv().encode()]
        else:
            files, name = filesystem(self.means)
            content = [files.cat_file(path) for path in files.expand_path(name, recursive=True)]
        sites = None if self.sites is None else sites_digest(self.sites)
        return digest(content, sites, self.dayfirst, self.encoding)


@dataclass(frozen=True)
class Places:
    """The map's cells and the sites of interest, which all the outputs share.

    `residents` has the people by cell and zone.
    """

    problem: Problem
    cells: xr.Dataset | None
    residents: pd.Series | None
    sites: xr.Dataset | None
    assumed: dict[str, Any]

    @cached_property
    def described(self) -> xr.Dataset:
        """The cells that the layers cover, described once for every step that reads them."""
        assert self.cells is not None
        return with_layers(self.cells, self.problem._inputs)

    @cached_property
    def digests(self) -> dict[str, str | None]:
        """Of the `grid` alone, of its `cells` with their people and zones, and of the `sites`."""
        cells = self.cells
        grid = None if cells is None else cells.drop_vars([PEOPLE, ZONE], errors="ignore")
        named = {"grid": grid, "cells": cells, "sites": self.sites}
        digests = {name: None if one is None else sites_digest(one) for name, one in named.items()}
        if self.residents is not None:
            hashes = pd.util.hash_pandas_object(self.residents).to_numpy()
            digests["cells"] = digest(digests["cells"], hashes)
        return digests


@dataclass(frozen=True)
class Job:
    """The steps for one output. Each `needs_...` holds all that some steps depend on."""

    given: Problem
    year: int | None
    times: slice
    places: Places
    tubes: Tubes | None
    method: Method
    limits: ChosenLimits
    steps: Steps

    @property
    def y(self) -> str:
        return self.given._outputs[0]

    @cached_property
    def needs_of_readings(self) -> str:
        inputs = self.given._inputs
        with open_executor(None) as executor:
            content = fingerprint(self.given, executor)
        # Weather is borrowed by position, even if the model does not read that.
        positions = (self.given.data[name].values for name in usual_coordinates(self.given.data)[0])
        return digest(content, inputs.identity(), inputs.layers, inputs.units, *positions)

    @cached_property
    def folds(self) -> str:
        """A digest of the folds, which may come from a column that the model does not read."""
        everything = np.arange(len(self.given.targets)), np.arange(len(self.given.time))
        folds = self.method.cv._split(self.given, *everything)
        return digest(*(part for fold in folds for part in vars(fold).values()))

    @cached_property
    def needs_of_fit(self) -> str:
        method = self.method
        models = [model._identity() for model in SearchStrategy(method.model, method.grid).models]
        tuned_on = self.folds if method.grid else None
        return digest(self.needs_of_readings, self.left_out, models, tuned_on)

    @property
    def needs_of_values(self) -> tuple[Any, ...]:
        tubes = self.tubes and self.tubes.digest
        return self.needs_of_fit, tubes, self.year, self.method.level, self.limits

    @property
    def needs_of_validation(self) -> tuple[Any, ...]:
        return self.needs_of_fit, self.folds, self.method.borrow_weather

    @property
    def needs_of_all(self) -> tuple[Any, ...]:
        names = names_in(self.given.data)
        return self.needs_of_values, self.needs_of_validation, self.places.digests, names

    @cached_property
    def checks(self) -> pd.DataFrame | None:
        """The table of `check_stations`, if there are enough stations to compare."""
        if self.given._inputs.timeless or len(self.given.targets) < 3:
            return None
        check = partial(check_stations, self.given)
        return self.steps.table("checking the monitors", self.needs_of_readings, check)

    @property
    def left_out(self) -> bool:
        """Whether any readings are left out for a fault."""
        checks = self.checks
        return self.method.leave_out_faults and checks is not None and bool(checks["suspect"].any())

    @cached_property
    def problem(self) -> Problem:
        """The problem without the readings that are left out."""
        problem = copy(self.given)
        if self.left_out:
            problem.data = without_faults(problem.data, self.checks, [self.y])
        return problem

    @cached_property
    def weather(self) -> dict[str, xr.Dataset]:
        """The keywords that give sites the stations' weather and readings, in the year."""
        timeless = self.given._inputs.timeless
        return {} if timeless else {"weather": self.problem.data.isel(time=self.times)}

    @cached_property
    def on_cells(self) -> dict[str, Any]:
        """The keywords of the steps over the map, which share its costliest part, the lattice."""
        return {**self.weather, "_lattices": {}}

    @cached_property
    def fitted(self) -> Any:
        """The model of the stations alone."""
        method = self.method

        def fit() -> Estimator:
            if method.grid:
                return search(method.model, self.problem, method.grid, method.cv).best_model
            return clone(method.model).fit(self.problem)

        return self.steps.run("fitting", self.needs_of_fit, fit, Estimator.save, load_model)

    def _with_tubes(self, method: str, **options: Any) -> Any:
        assert self.tubes
        options |= {"dayfirst": self.tubes.dayfirst, "encoding": self.tubes.encoding}
        options["readings"] = None if self.given._inputs.timeless else self.problem.data
        return getattr(self.fitted, method)(self.tubes.sites, self.tubes.means, **options)

    @cached_property
    def _taught(self) -> Any:
        """The model once it has learned from any tubes, or the error that says why it cannot."""
        fitted = self.fitted
        if self.tubes is None:
            return fitted
        needs, update = (self.needs_of_fit, self.tubes.digest), partial(self._with_tubes, "update")
        try:
            return self.steps.run("adding the tubes", needs, update, Estimator.save, load_model)
        except ValueError as error:
            return error

    @property
    def tubes_refusal(self) -> ValueError | None:
        return self._taught if isinstance(self._taught, ValueError) else None

    @property
    def model(self) -> Any:
        return self.fitted if self.tubes_refusal else self._taught

    def held_out_tubes(self) -> WithTubes | None:
        if self.tubes is None or self.tubes_refusal:
            return None
        hold_out = partial(self._with_tubes, "cross_validate_means", level=self.method.level)
        needs = self.needs_of_fit, self.tubes.digest, self.method.level
        try:
            return WithTubes(self.model, self.steps.table("validating the tubes", needs, hold_out))
        except ValueError as error:
            return WithTubes(self.model, error)

    @cached_property
    def validation(self) -> Any:
        method, needs = self.method, self.needs_of_validation

        def validate() -> Any:
            options: Any = {"borrow_weather": method.borrow_weather, "cv": method.cv}
            options["checkpoint"] = self.steps.path("folds", needs)
            return cross_validate(method.model, self.problem, method.grid, **options)

        data = None if self.given._inputs.timeless else self.problem.data
        load: Any = partial(load_result, data=data)
        result = self.steps.run("validating", needs, validate, lambda r, path: r.save(path), load)
        result._kept["final model"] = self.fitted
        return result

    @property
    def thresholds(self) -> list[float]:
        """The limits on the annual mean, in the output's units."""
        annual = (limit.threshold for limit in self.limits.limits if limit.period == "year")
        return [threshold / self.limits.factor for threshold in dict.fromkeys(annual)]

    def _means_at(self, sites: xr.Dataset, **options: Any) -> pd.DataFrame:
        """Each site's annual mean with its range, its chances and whether it can be judged."""
        period = None if self.given._inputs.timeless else "year"
        options |= {"threshold": self.thresholds or None, **self.weather}
        means = self.model.predict_interval(sites, self.method.level, period, **options).compute()
        means = means.isel(time=0, missing_dims="ignore")
        table = pd.DataFrame({name: means[name] for name in ("prediction", "lower", "upper")})
        for number, threshold in enumerate(self.thresholds):
            table[chance_name(threshold)] = means["probability"].isel(threshold=number).values
        table["applicable"] = means["applicable"].values
        return table.set_axis(means.get_index("target"))

    def _map(self, cells: xr.Dataset) -> xr.Dataset:
        needs = self.needs_of_values, self.places.digests["grid"]

        def compute() -> pd.DataFrame:
            folder = self.steps.path("tiles", needs)
            table = self._means_at(self.places.described, checkpoint=folder, **self.on_cells)
            return table.set_axis(cells.get_index("target").get_indexer(table.index))

        table = self.steps.table("mapping", needs, compute)
        mapped = cells[["lon", "lat"]].isel(target=table.index).set_coords(["lon", "lat"])
        units = {"units": units} if (units := self.given._inputs.units.get(self.y)) else {}
        for name, column in table.items():
            mapped[name] = "target", column.to_numpy(), units
        for threshold in self.thresholds:
            meaning = f"Chance that the annual mean of {self.y} exceeds {threshold:g}"
            mapped[chance_name(threshold)].attrs = {"long_name": meaning}
        mapped["applicable"].attrs = {}
        attrs = {"output": self.y, "level": self.method.level}
        attrs |= {"year": self.year} if self.year else {}
        return mapped.set_coords("applicable").assign_attrs(attrs)

    def _exposure(self) -> pd.DataFrame:
        cells, residents = self.places.described, self.places.residents
        options: Any = {"weights": residents, "level": self.method.level, **self.on_cells}
        options["zones"] = ZONE if ZONE in cells and residents is None else None
        table = self.model.exposure(cells, threshold=self.thresholds or None, **options)
        table = table.rename_axis([*table.index.names[:-1], "zone"])
        return table.reset_index("threshold") if self.thresholds else table

    def _next_monitors(self) -> pd.DataFrame:
        cells, weights = self.places.described, None
        if PEOPLE in cells:
            cells, weights = cells.isel(target=cells[PEOPLE].values > 0), PEOPLE
        order = np.random.default_rng(0).permutation(cells.sizes["target"])
        cells = cells.isel(target=order[:_CANDIDATES])
        # Half of the cells are asked for at most, since some may lie at stations.
        picks = self.model.rank_sites(cells, min(_PICKS, -(-len(order) // 2)), weights=weights)
        where = cells[[name for name in ("lon", "lat", ZONE) if name in cells]].to_dataframe()
        where = where.rename(columns={ZONE: "zone"})
        return picks.drop(columns=where.columns, errors="ignore").join(where)

    def _monitors(self) -> pd.DataFrame:
        """The table of `compliance` for the year, or with no limits only each station's mean."""
        data, limits = self.problem.data, self.limits
        if self.weather and limits.limits:
            zone = self.given._inputs.local_zone
            table = compliance(data[self.y], self.method.limits, timezone=zone)
            return table[table["year"] == self.year].dropna(subset="mean").reset_index(drop=True)
        means = limits.factor * data[self.y].isel(time=self.times).mean("time").to_series().dropna()
        table = means.rename("mean").reset_index()
        annual = [vars(limit) for limit in limits.limits if limit.period == "year"]
        if not annual:
            return table
        table = table.merge(pd.DataFrame(annual).drop(columns="years"), how="cross")
        verdicts = np.where(table["mean"] > table["threshold"], EXCEEDED, MET)
        return table.assign(statistic=table["mean"], verdict=verdicts)

    def _sites_compliance(self) -> pd.DataFrame:
        return self.model.compliance(self.places.sites, self.method.limits, **self.weather)

    def _representativeness(self) -> pd.DataFrame:
        # The least tolerance is in the law's units, so it goes with the law's limits.
        least = None if self.limits.units else 0
        cells = self.places.described
        weights = PEOPLE if PEOPLE in cells else None
        areas = self.model.representativeness(cells, weights, least=least, **self.on_cells)
        rest = [name for name in areas if name.startswith("unrepresented_")]
        table = areas.drop_dims("target").drop_vars(rest).to_dataframe()
        totals = {name.removeprefix("unrepresented_"): areas[name].item() for name in rest}
        return pd.concat([table, pd.DataFrame(totals, ["unrepresented"])]).rename_axis("target")

    def assessment(self) -> Assessment:
        """Take every step."""
        table, places, needs = self.steps.table, self.places, self.needs_of_values
        parts: dict[str, Any] = {"monitors": table("judging the monitors", needs, self._monitors)}
        if places.sites is not None:
            at_sites = needs, places.digests["sites"]
            means = table("predicting at sites", at_sites, partial(self._means_at, places.sites))
            parts["sites"] = _named(means, places.sites)
            if self.limits.limits:
                parts["sites_compliance"] = table("judging sites", at_sites, self._sites_compliance)
        if (cells := places.cells) is not None:
            on_map = needs, places.digests["cells"]
            parts["map"] = self._map(cells)
            parts["exposure"] = table("adding up exposure", on_map, self._exposure)
            parts["representativeness"] = table("finding areas", on_map, self._representativeness)
            parts["next_monitors"] = table("siting monitors", on_map, self._next_monitors)
            if PEOPLE in cells:
                mapped = cells[PEOPLE].sel(target=parts["map"]["target"]).sum()
                parts["people"] = float(mapped)
                parts["people_unmapped"] = float(cells[PEOPLE].sum() - mapped)
        if self.weather:
            parts["trend"] = self.model.trend(self.method.level).to_dataframe()
        return Assessment(
            output=self.y,
            year=self.year,
            level=self.method.level,
            model=self.model,
            validation=self.validation,
            stations=_named(pd.DataFrame(index=self.given.targets), self.given.data),
            assumed=places.assumed,
            checks=self.checks,
            faults_left_out=self.left_out,
            _limits=self.limits,
            _tubes=self.held_out_tubes(),
            **parts,
        )


def _named(table: pd.DataFrame, sites: xr.Dataset) -> pd.DataFrame:
    """A table of sites, with their names and any positions in front."""
    names = names_in(sites)
    front = {"name": [names.get(label, str(label)) for label in table.index]}
    if usual_coordinates(sites)[1]:
        for name, given in zip(("lon", "lat"), usual_coordinates(sites)[0], strict=True):
            front[name] = sites[given].to_series()[table.index].tolist()
    return pd.DataFrame(front, table.index).join(table.drop(columns=list(front), errors="ignore"))

"""`assess`: a year's assessment of an area, from the monitors' readings to one report."""

import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask._archive import PathLike, write_whole
from zsr_dask._checks import check_choice, check_level, listing, unknown_name, warn
from zsr_dask.cluster.executor import current_client
from zsr_dask.data.law import ChosenLimits, LimitChoice, choose_limits, find_pollutant, stated_units
from zsr_dask.data.periods import YEAR_COVERAGE, Periods, lacks, step_of
from zsr_dask.data.problem import Problem, SiteInput
from zsr_dask.data.sites import usual_coordinates
from zsr_dask.evaluation.area import cells_of, count_people, with_people, with_zones
from zsr_dask.evaluation.assessment_job import Job, Method, Places, Tubes
from zsr_dask.evaluation.steps import Steps, read_bytes
from zsr_dask.io.counts import read_amounts, read_zones
from zsr_dask.io.export import write_predictions, write_table
from zsr_dask.io.layers import Layer
from zsr_dask.io.sites import read_sites
from zsr_dask.models.auto import AutoDSIL
from zsr_dask.report.findings import TABLES, Assessment
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.folds import Splitter, ZeroShotKFold, check_splitter
from zsr_dask.training.search import GridSpec, SearchStrategy
from zsr_dask.training.supplying import with_layers

REPORT = "report.html"
_MODEL, _MAP = "model.zsr", "map.tif"
_FOLDS = 5


def assess(
    problem: Problem,
    folder: PathLike,
    *,
    year: int | None = None,
    area: Any = None,
    resolution: float | None = None,
    crs: Any = None,
    people: Layer | None = None,
    zones: Layer | None = None,
    sites: SiteInput | None = None,
    assume: Mapping[str, Any] | None = None,
    tubes: pd.DataFrame | PathLike | None = None,
    tube_sites: SiteInput | None = None,
    dayfirst: bool | None = None,
    encoding: str | None = None,
    leave_out_faults: bool = False,
    limits: LimitChoice = "EU",
    level: float = 0.9,
    model: Estimator | None = None,
    grid: GridSpec = None,
    cv: Splitter | None = None,
    borrow_weather: bool | Sequence[str] = True,
    client: Client | None = None,
) -> Assessment | dict[str, Assessment]:
    """Assess an area for one year: check the monitors, fit, map, validate and write one report.

    It resumes if it is stopped, and does again only what changed inputs have outdated. It needs
    the `maps` extra.

    Parameters
    ----------
    problem : the stations' readings, or a table with one value for each site
    folder : a folder or an s3:// URL. It gets `report.html`, and a folder for each output with the
        model, the map and the tables.
    year : the calendar year; by default the last whole one. The model learns from every year.
    area : polygons, or (west, south, east, north); by default the polygons of the zones or the
        people, or else the stations' surroundings
    resolution : a cell's side in the projection's units; by default for 80 to 200 cells across
    crs : the map's projection, and that of any eastings; by default the area's, or its UTM zone
    people : a `Layer` as for `count_in_cells`. Without it, figures are of area.
    zones : a `Layer` of polygons, whose `value` is the column of their names
    sites : places of interest, such as schools, as anything that `read_sites` reads
    assume : side information for the cells and sites that lack it, as in {"setting": "urban"}
    tubes, tube_sites : a table of means, and its sites if it does not place them, as for `update`
    dayfirst, encoding : how to read the files of tubes and sites
    leave_out_faults : whether to leave out the periods that `check_stations` names
    limits : "EU", "WHO" or your own, as for `compliance`
    level : the share of true values that the ranges should hold
    model, grid : a model with a station effect, by default `AutoDSIL()`, and values to tune it over
    cv : which stations to hold out together; by default five groups. They are tested at all times.
    borrow_weather : as for `cross_validate`
    client : the cluster; by default the current client, or else this process

    Returns
    -------
    An `Assessment`, or for a list of outputs a dict of them.
    """
    if not isinstance(problem, Problem) or not problem._outputs:
        raise TypeError("Give a Problem that has an output, as in Problem(data, 'NO2').")
    check_level(level)
    check_choice("value of leave_out_faults", leave_out_faults, [True, False])
    if not hasattr(model := AutoDSIL() if model is None else model, "exposure"):
        raise ValueError(
            f"A {type(model).__name__} cannot say how sites' errors go together. Use AutoDSIL, or "
            "put it in a StationEffect."
        )
    if tubes is None and tube_sites is not None:
        raise ValueError("tube_sites describes the sites of some tubes. Give tubes too.")
    for name, layer in {"people": people, "zones": zones}.items():
        if not isinstance(layer, Layer | None):
            raise TypeError(f"{name} is a Layer, not a {type(layer).__name__}.")
    if not isinstance(assume, Mapping | None):
        raise ValueError(
            f'assume names each value, as in {{ setting = "urban" }}. It is {assume!r}.'
        )
    SearchStrategy(model, grid)
    year, times = _year_of(problem, year)
    folder, cv = os.fspath(folder).rstrip("/"), _whole_stations(cv, problem)
    chosen = {y: _limits_of(problem, y, limits) for y in problem._outputs}
    subfolders = {y: re.sub(r"[^\w.+-]+|^\.|^work$", "_", y) for y in problem._outputs}
    client = current_client(client)

    with client.as_current() if client else nullcontext(), warnings.catch_warnings():
        # The report says which places those are.
        warnings.filterwarnings("ignore", "Outside the area of applicability")
        reading: Any = {"crs": crs, "encoding": encoding}
        supplied = partial(_with_assumed, problem=problem, assumed=assume or {})
        census = read_amounts(people) if people else None
        outlines = read_zones(zones) if zones else None
        cells = None
        if usual_coordinates(problem.data)[1] or any(x is not None for x in (area, people, zones)):
            layers = [outlines, census.content if census else None]
            cells = supplied(cells_of(area, resolution, crs, problem.data, layers), "map's cells")
            cells = with_zones(cells, outlines) if outlines else cells
        if sites is not None:
            sites = read_sites(sites, **reading).drop_dims("time", errors="ignore")
            sites = with_layers(supplied(sites, "sites"), problem._inputs)
        names = [_MODEL, _MAP, *(f"{name}.csv" for name in TABLES)]
        steps = Steps(folder, [REPORT, *(f"{y}/{n}" for y in subfolders.values() for n in names)])
        residents = None
        if census and cells is not None:
            residents = count_people(cells, census, outlines, steps)
            cells = with_people(cells, residents)
        means = None
        if tubes is not None:
            placed = None if tube_sites is None else read_sites(tube_sites, **reading)
            means = Tubes(tubes, placed, dayfirst, encoding or "utf-8")
        places = Places(problem, cells, residents, sites, dict(assume or {}))
        method = Method(model, grid, cv, borrow_weather, leave_out_faults, level, limits)
        jobs = [
            Job(problem._part(y), year, times, places, means, method, chosen[y], steps)
            for y in problem._outputs
        ]
        refusals = [job.tubes_refusal for job in jobs if job.tubes_refusal]
        if len(refusals) == len(jobs):  # Tubes seldom measure every output, but must serve one.
            raise refusals[0]
        for job in (job for job in jobs if job.tubes_refusal):
            warn(f"{job.y} is assessed without tubes. {job.tubes_refusal}")
        assessments = {job.y: job.assessment() for job in jobs}
        writers = {
            f"{subfolders[y]}/{name}": write
            for y, assessment in assessments.items()
            for name, write in _writers(assessment).items()
        }
        steps.make_way([REPORT, *writers])
        for name, write in writers.items():
            write(f"{folder}/{name}")
        page = steps.run(
            "writing the report",
            [job.needs_of_all for job in jobs],
            partial(_page, jobs, list(assessments.values())),
            lambda content, path: write_whole(path, content),
            read_bytes,
        )
        write_whole(f"{folder}/{REPORT}", page)
        steps.forget_unused()
    return assessments if problem._several else assessments[problem._outputs[0]]


def _year_of(problem: Problem, year: int | None) -> tuple[int | None, slice]:
    """The year to assess, and the positions of its times."""
    if year is not None and (isinstance(year, bool) or not isinstance(year, int | np.integer)):
        raise ValueError(f"The year is a number such as 2024, not {year!r}.")
    if problem._inputs.timeless:
        return year, slice(None)
    if why := lacks("year", step_of(problem.time)):
        raise ValueError(why)
    years = Periods("year", problem.time, problem._inputs.local_zone)
    numbers = pd.DatetimeIndex(years.dates).year
    whole = numbers[np.isfinite(years.values(np.ones((1, len(problem.time))))[0])].tolist()
    if not whole or year not in (None, *whole):
        raise ValueError(
            f"An assessment needs {YEAR_COVERAGE:.0%} of a calendar year, and the readings have "
            f"that of {listing(whole) or 'none'}. They run from {problem.time.min():%Y-%m-%d} to "
            f"{problem.time.max():%Y-%m-%d}."
        )
    year = int(year or whole[-1])
    inside = np.flatnonzero(numbers[years.codes] == year)
    return year, slice(inside[0], inside[-1] + 1)


def _whole_stations(cv: Splitter | None, problem: Problem) -> Splitter:
    """Folds that hold out whole stations, and test them at all times."""
    check_splitter("cv", cv)
    if cv is None:
        measured = problem.data[list(problem._outputs)].notnull().any("time").compute()
        count = min(len(np.unique(problem._places[one.values])) for one in measured.values())
        cv = ZeroShotKFold(int(np.clip(count, 2, _FOLDS)))
    if not isinstance(cv, ZeroShotKFold) or problem._inputs.timeless:
        return cv
    if cv.time_block is not None and not cv._keeps_all_times:
        raise ValueError("An assessment tests stations at all times. Leave out cv's time_block.")
    return replace(cv, time_block="all")


def _limits_of(problem: Problem, y: str, limits: LimitChoice) -> ChosenLimits:
    """An output's limits. It has none if the law does not know it, or its units are not stated."""
    units, pollutant = stated_units(y, problem._inputs.units.get(y)), find_pollutant(y)
    if isinstance(limits, str):
        check_choice("set of limits", limits.strip().upper(), ["EU", "WHO"])
        if pollutant is None:
            return ChosenLimits([], units)
        if pollutant.needs_units and not units:
            warn(f"{y} is held to no limit, since its units are not stated. Give units='ug/m3'.")
            return ChosenLimits([], units)
    return choose_limits(y, units, limits)


def _with_assumed(
    sites: xr.Dataset, what: str, problem: Problem, assumed: Mapping[str, Any]
) -> xr.Dataset:
    """The sites with the side information that is assumed. Layers must give all the rest."""
    side, count = problem._inputs.side, sites.sizes["target"]
    for name in assumed.keys() - {*side}:
        raise unknown_name("side information", name, side)
    for name, degrees in zip(usual_coordinates(problem.data)[0], ("lon", "lat"), strict=False):
        if name not in sites.variables and usual_coordinates(problem.data)[1]:
            sites = sites.assign({name: sites[degrees]})
    absent = {name: value for name, value in assumed.items() if name not in sites.variables}
    sites = sites.assign({name: ("target", np.full(count, v)) for name, v in absent.items()})
    if lacking := [n for n in side if n not in sites.variables and n not in problem._inputs.layers]:
        raise ValueError(
            f"The {what} have no {listing(lacking)}. Take it from a layer, leave it out of the "
            "side information, or give one value for all under `assume`."
        )
    return sites


def _writers(assessment: Assessment) -> dict[str, Callable[[str], object]]:
    """The names of one output's files, and what writes each to a path."""
    writers: dict[str, Callable[[str], object]] = {_MODEL: assessment.model.save}
    if assessment.map is not None:
        writers[_MAP] = partial(write_predictions, assessment.map, overwrite=True)
    tables = assessment._tables().items()
    return writers | {f"{name}.csv": partial(write_table, table) for name, table in tables}


def _page(jobs: Sequence[Job], assessments: Sequence[Assessment]) -> bytes:
    # Matplotlib is slow to import, so that waits until something is drawn.
    from zsr_dask.report.assessment import assessment_page

    page = assessment_page(assessments)
    # A result keeps what the page worked out from its rows, which spares the next page that work.
    for job in jobs:
        job.validation.save(job.steps.path("validating", job.needs_of_validation))
    return page.encode(errors="replace")

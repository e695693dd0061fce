"""What an assessment found for one output."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import xarray as xr

from zsr_dask.analysis.assessment import WithTubes
from zsr_dask.data.law import ChosenLimits

# The fields of an `Assessment` that are written as tables.
TABLES = ["checks", "monitors", "exposure", "sites", "sites_compliance"]
TABLES += ["representativeness", "trend", "next_monitors"]


def chance_name(threshold: float) -> str:
    """The name of the chance that a site's annual mean is above a threshold."""
    return f"exceedance_{threshold:g}"


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Assessment:
    """What `assess` found for one output. A part is None if its inputs were not given.

    Attributes
    ----------
    output, year, level : what was assessed, and the share of true values that ranges should hold
    model : the model that has learned from every station and any tubes
    validation : the `CrossValidationResult` at held-out stations
    stations : each station's `name` and position
    checks, faults_left_out : the table of `check_stations`, and whether its periods were left out
    monitors : the year's rows of `compliance`
    map : each cell's annual mean, its range, and the chance that it is above each limit
    assumed : the side information that all the cells were given
    exposure : the rows of `model.exposure` for each limit on the annual mean, its `threshold`
    people, people_unmapped : the people on the map, and those in cells that a layer does not cover
    sites, sites_compliance : as `map` and as `model.compliance`, for the sites of interest
    representativeness : each station's area and people, and last those that none represents
    trend : the network's level in each month, from `model.trend`
    next_monitors : the cells that `model.rank_sites` picks
    """

    output: str
    year: int | None
    level: float
    model: Any
    validation: Any
    stations: pd.DataFrame
    checks: pd.DataFrame | None
    faults_left_out: bool
    monitors: pd.DataFrame
    map: xr.Dataset | None = None
    assumed: Mapping[str, Any]
    exposure: pd.DataFrame | None = None
    people: float | None = None
    people_unmapped: float = 0.0
    sites: pd.DataFrame | None = None
    sites_compliance: pd.DataFrame | None = None
    representativeness: pd.DataFrame | None = None
    trend: pd.DataFrame | None = None
    next_monitors: pd.DataFrame | None = None
    _limits: ChosenLimits
    _tubes: WithTubes | None = None

    def _tables(self) -> dict[str, pd.DataFrame]:
        """The tables to write, by name, with their labels as columns."""
        tables = {name: getattr(self, name) for name in TABLES}
        return {
            name: table.reset_index(drop=not any(table.index.names))
            for name, table in tables.items()
            if table is not None
        }

    def __repr__(self) -> str:
        return f"<Assessment of {self.output}{f' in {self.year}' if self.year else ''}>"

"""`check_stations` on real networks with planted faults, and its cost on a national one."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import zsr_dask as zsr
from benchmarks.common import Figures, cluster, peak_megabytes, stored, timed, worker_megabytes
from benchmarks.networks import beijing, load, on_real_data

# Each takes the years since the middle of the record's last year, and gives the readings' gain.
GAINS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "gain of 0.7": lambda years: np.where(years >= 0, 0.7, 1),
    "drift to 0.5": lambda years: 1 - years.clip(0),
    "own season of ±30%": lambda years: 1 + 0.3 * np.sin(2 * np.pi * years),
}


def planted(readings: xr.DataArray, gain: str) -> Figures:
    """Every station is changed once, a tenth of them at a time. Shares are in per cent."""
    middle = readings["time"].values[-1] - np.timedelta64(183, "D")
    factor = GAINS[gain]((readings["time"].values - middle) / np.timedelta64(365, "D"))
    count, tables = readings.sizes["target"], []
    turns = np.random.default_rng(0).permutation(count) % min(10, count // 2)
    for turn in np.unique(turns):
        spoilt = readings * np.where((turns == turn)[:, None], factor, 1)
        found = zsr.check_stations(zsr.Problem(spoilt.to_dataset(name="y"), "y"))
        tables.append(found.assign(planted=turns == turn))
    table = pd.concat(tables).query("fault != 'unchecked'")
    hits = table.query("planted and suspect")
    return {
        "named": round(100 * len(hits) / table["planted"].sum()),
        "others named": round(100 * table.query("not planted")["suspect"].mean()),
        "median change": round(hits["change"].median(), 2),
        "median days off": ((hits["since"] - middle).abs() / pd.Timedelta("1D")).median(),
    }


@on_real_data
def faults(folder: Path) -> Figures:
    """The share of stations that are named with a fault planted in them, and without."""
    taiwan, city = load("taiwan"), beijing(folder).data
    records = {
        "Taiwan NO2, 2 years": taiwan["NO2"],
        "Taiwan NO2, 2019": taiwan["NO2"].sel(time="2019"),
        "Taiwan PM2.5, 2 years": taiwan["PM25"],
        "Taiwan PM2.5, 2018": taiwan["PM25"].sel(time="2018"),
        "Beijing NO2, 4 years": city["NO2"],
        "Beijing PM2.5, 4 years": city["PM2.5"],
        "Germany PM10, daily, 1 year": load("germany")["PM10"],
    }
    rows = {(name, gain): planted(own, gain) for name, own in records.items() for gain in GAINS}
    return {"table": pd.DataFrame(rows).T.to_string().splitlines()}


def faults_national(folder: Path) -> Figures:
    """100 and 1,000 stations for five years from a store, on two 2 GB workers."""
    table = []
    for count in 100, 1000:
        problem = stored(folder, count, 43_824, a_x=1, a_s=1)
        with cluster(2, "2GB") as client:
            seconds, _ = timed(lambda: zsr.check_stations(problem, client=client))  # noqa: B023
            memory = {"worker MB": worker_megabytes(client), "client MB": peak_megabytes()}
        table.append({"stations": count, "seconds": seconds} | memory)
    return {"table": table, "seconds ratio": table[1]["seconds"] / table[0]["seconds"]}

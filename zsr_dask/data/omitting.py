"""Leaving out the readings of the periods in which a monitor was at fault."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._checks import listing, unknown_name


def without_faults(data: xr.Dataset, faults: pd.DataFrame, outputs: Sequence[str]) -> xr.Dataset:
    """The data with NaN for the outputs' readings in each suspect's period, lazily if it is lazy.

    `faults` is the table of `check_stations`, or some rows of it. A period runs from `since` up to
    `until`, or to the end. For a stuck monitor, `until` is the last stuck reading, and goes too. A
    row that names an output applies to that one alone.

    >>> data = xr.Dataset({"NO2": (("target", "time"), [[1.0, 2.0, 3.0]])}, {"target": ["A"]})
    >>> data["time"] = pd.date_range("2024-01-01", periods=3)
    >>> faults = pd.DataFrame({"target": ["A"], "since": ["2024-01-02"], "until": [None]})
    >>> without_faults(data, faults, ["NO2"]).NO2.values
    array([[ 1., nan, nan]])
    """
    table = faults.reset_index([name for name in faults.index.names if name and name not in faults])
    if missing := [name for name in ("target", "since", "until") if name not in table]:
        raise ValueError(f"The faults have no {listing(missing)}. Give check_stations' table.")
    if data["time"].dtype.kind != "M":
        raise ValueError("Leaving out periods needs dates, and the data has none.")
    table = table[table["suspect"].astype(bool)] if "suspect" in table else table
    labels = data.get_index("target").astype(str)
    positions = labels.get_indexer(table["target"].astype(str))
    for name in table["target"][positions < 0]:
        raise unknown_name("station", name, labels)
    since, until = (
        pd.to_datetime(table[name], utc=True, format="ISO8601").dt.tz_convert(None)
        for name in ("since", "until")
    )
    if since.isna().any():
        raise ValueError("Each fault needs the time `since` which it lasted.")
    tick = pd.Timedelta("1s")
    until = until.mask(table["fault"] == "stuck", until + tick) if "fault" in table else until
    periods = pd.DataFrame({"at": positions, "since": since, "until": until})
    periods = periods.fillna({"until": data.get_index("time").max() + tick})
    for output in outputs:
        rows = periods[table["output"] == output] if "output" in table else periods
        readings, time = data.variables[output], data["time"].variable.to_base_variable()
        # One pass masks a period at every station, so only a station's further periods need more.
        for _, turn in rows.groupby(rows.groupby("at").cumcount()):
            ends = turn.set_index("at").reindex(np.arange(len(labels)))
            first, last = (
                xr.Variable("target", ends[end].to_numpy()) for end in ("since", "until")
            )
            if readings.chunks:
                first, last = (end.chunk(readings.chunksizes["target"][0]) for end in (first, last))
            kept = readings.where(~((first <= time) & (last > time)))
            readings = xr.Variable(kept.dims, kept.data, readings.attrs)
        data = data.assign({output: readings})
    return data

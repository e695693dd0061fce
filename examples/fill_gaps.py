"""Fill gaps in NO2 that four neighbouring stations have at the same time.

Usage: python examples/fill_gaps.py [FOLDER]

FOLDER holds the Beijing files that beijing.py describes. Without it the network is synthetic.
The first two thirds of the record train. In the rest, a station and its three nearest lose six
hours in every 29. Every fourth station has a turn as that centre.
"""

import numpy as np
import pandas as pd
import xarray as xr
from network import inverse_distance, kilometres, load, report
from numpy.lib.stride_tricks import sliding_window_view

from zsr_dask.embeddings import BeliefPropagation

GAP, PERIOD = 6, 29


def fill(truth: pd.DataFrame, km: pd.DataFrame, centre: str) -> pd.DataFrame:
    """Each method's estimates of the readings that are hidden round one station."""
    stations, training = km[centre].nsmallest(4).index, len(truth) * 2 // 3
    starts = np.arange(training + 1, len(truth) - GAP, PERIOD)
    hours = (starts[:, None] + np.arange(GAP)).ravel()
    readings = truth.copy()
    readings.loc[truth.index[hours], stations] = np.nan

    # Across the network: a graph with loops, which joins each station to its three nearest.
    edges = [(a, b) for a in km for b in km[a].drop(a).nsmallest(3).index]
    graph = BeliefPropagation(edges, tol=1e-3).fit(readings.iloc[:training])
    # Every hour is inferred without the four, to learn how the graph errs when they are missing.
    beliefs = graph.infer(readings.assign(**dict.fromkeys(stations, np.nan)))
    print(f"Round {centre}: {beliefs}")
    across = beliefs.mean[stations]

    # Along time: a chain carries that error inwards from the hours on either side of a gap.
    errors = np.sqrt(readings[stations]) - np.sqrt(across)
    for station in stations:
        windows = sliding_window_view(errors[station].to_numpy(), GAP + 2)
        chain = BeliefPropagation([(hour, hour + 1) for hour in range(GAP + 1)])
        filled = chain.fit(windows[: training - GAP - 1]).infer(windows[starts - 1]).mean
        errors.loc[truth.index[hours], station] = filled[:, 1:-1].ravel()

    nearby = inverse_distance(readings, km)
    distant = inverse_distance(readings.assign(**dict.fromkeys(stations, np.nan)), km)
    estimates = {
        "truth": truth,
        "belief propagation, neighbours then time": (np.sqrt(across) + errors).clip(lower=0) ** 2,
        "belief propagation, neighbours only": across,
        "inverse-distance weighting": nearby,
        "inverse distance, its error interpolated": distant + (readings - distant).interpolate(),
        "interpolation in time": readings.interpolate(),
        "persistence": readings.ffill(),
    }
    return pd.DataFrame(
        {name: table[stations].to_numpy()[hours].ravel() for name, table in estimates.items()}
    )


def main(data: xr.Dataset) -> pd.Series:
    truth, km = data.NO2.T.to_pandas(), kilometres(data)
    return report([fill(truth, km, centre) for centre in truth.columns[::4]])


if __name__ == "__main__":
    main(load(__doc__, n_targets=10, days=60))

"""Track NO2 at a site whose monitor has gone, from its neighbours' readings and its own weather.

Usage: python examples/filter_after_monitor.py [FOLDER]

FOLDER holds the Beijing files that beijing.py describes. Without it the network is synthetic.
Each station in turn keeps its monitor for up to 120 days, and is then hidden for half as long.
"""

import numpy as np
import pandas as pd
import xarray as xr
from network import inverse_distance, kilometres, load, report
from sklearn.linear_model import LinearRegression

from zsr_dask.embeddings import KernelFilter


def track(data: xr.Dataset, site: str, monitored: int) -> pd.DataFrame:
    """Each method's estimates at a site, after its first `monitored` hours."""
    readings = data.NO2.T.to_pandas()
    nearby = inverse_distance(readings, kilometres(data))[site]
    truth = readings.pop(site)
    known = truth.iloc[:monitored]

    # A regression on the neighbours takes the linear part, and leaves the filter what it misses.
    neighbours = readings.apply(lambda column: column.fillna(nearby)).dropna()
    hours = known.dropna().index.intersection(neighbours.index)
    regression = LinearRegression().fit(neighbours.loc[hours], known[hours])
    linear = pd.Series(regression.predict(neighbours), neighbours.index).reindex(truth.index)

    weather = data.sel(target=site)
    wind = weather.wind_speed.values * np.exp(1j * np.radians(weather.wind_direction.values))
    clock = np.exp(2j * np.pi * truth.index.hour.to_numpy() / 24)
    observations = np.column_stack([linear, wind.real, wind.imag, clock.real, clock.imag])

    # The filter takes an observation to depend on the state alone. Weather remembers its own
    # past, so it belongs in the state too, or each hour would count the same evidence again.
    states = np.column_stack([known - linear.iloc[:monitored], observations[:monitored]])
    model = KernelFilter(n_components=50).fit(states, observations[:monitored])
    residual = model.predict(observations[monitored:])[:, 0]

    estimates = {
        "truth": truth,
        "kernel filter": linear.iloc[monitored:] + residual,
        "regression on the neighbours": linear,
        "inverse-distance weighting": nearby,
        "persistence": known.dropna().iloc[-1],
    }
    return pd.DataFrame(estimates).iloc[monitored:]


def main(data: xr.Dataset) -> pd.Series:
    hours = min(180 * 24, data.sizes["time"])
    # Each station's turn starts later than the last, so that the turns cover every season.
    starts = np.linspace(0, data.sizes["time"] - hours, data.sizes["target"]).astype(int)
    turns = (data.isel(time=slice(start, start + hours)) for start in starts)
    sites = data.get_index("target")
    return report([track(*turn, hours * 2 // 3) for turn in zip(turns, sites, strict=True)])


if __name__ == "__main__":
    main(load(__doc__, n_targets=6, days=60))

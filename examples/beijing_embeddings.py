"""Compare Beijing's stations as distributions, and adapt the training rows to one of them.

Usage: python examples/beijing_embeddings.py STORE

STORE is the beijing.zarr that examples/beijing.py writes. That file says where to get the data.
"""

import sys

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.model_selection import LeaveOneOut, cross_val_predict

import zsr_dask as zsr
from zsr_dask import embeddings as emb

READINGS = ["TEMP", "PRES", "DEWP", "WSPM"]
WEATHER = [*READINGS[:3], zsr.Wind("WSPM", "wd")]


def main(data: xr.Dataset) -> None:
    problem = zsr.Problem(data, "NO2", WEATHER)
    apart = emb.mmd_matrix(problem)
    vectors = emb.MeanEmbedder().fit_transform(problem)
    others = apart.mask(np.eye(len(apart), dtype=bool))
    table = pd.DataFrame({"most like": others.idxmin(), "MMD": others.min()})
    table["group"] = emb.CLUHSIC(3).fit_predict(vectors)
    table[["across", "up"]] = emb.MUHSIC().fit_transform(vectors)
    print("Each station's weather:", table.sort_values("group").round(3), sep="\n")

    def weather(station: str, first: str, last: str) -> zsr.Problem:
        return zsr.Problem(data.sel(target=[station], time=slice(first, last)), features=WEATHER)

    print("\nDo they have one distribution?")
    dongsi = weather("Dongsi", "2014", "2014")
    for name, other in {
        "Dongsi in 2014 and in 2016": weather("Dongsi", "2016", "2016"),
        "Dongsi and Dingling in 2014": weather("Dingling", "2014", "2014"),
        "Dongsi in 2014 and in the summer of 2016": weather("Dongsi", "2016-06", "2016-08"),
    }.items():
        print(f"  {name}: p = {emb.mmd_test(dongsi, other).pvalue:.3f}")

    print("\nDoes NO2 depend on it?")
    for name in READINGS:
        result = emb.hsic_test(problem, name)
        print(f"  {name}: HSIC = {result.statistic:.4f}, p = {result.pvalue:.3f}")

    means = data.NO2.mean("time").to_numpy()
    bags = [station_rows(data, station) for station in problem.targets]
    predicted = cross_val_predict(emb.DistributionRegressor(), bags, means, cv=LeaveOneOut())
    constant = (means.sum() - means) / (len(means) - 1)
    errors = [np.sqrt(np.mean((guess - means) ** 2)) for guess in (predicted, constant)]
    print("\nRMS error of a left-out station's mean NO2, in µg/m³:")
    print("  {:.1f} from its weather, {:.1f} from the other stations' mean".format(*errors))

    city, hills = station_rows(data, "Dongsi"), station_rows(data, "Dingling")
    kmm = emb.KMM().fit(city, hills)
    shifted = {
        "Dongsi": city.mean(),
        "Dongsi, weighted": np.average(city, axis=0, weights=kmm.weights_),
        "Dingling": hills.mean(),
    }
    print(f"\nWeighted towards Dingling, {len(city):,} hours are worth {kmm.effective_rows_:,.0f}:")
    print(pd.DataFrame(shifted).T.round(1))


def station_rows(data: xr.Dataset, station: str) -> pd.DataFrame:
    return data[READINGS].sel(target=station).to_dataframe()[READINGS].dropna()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(zsr.open_store(sys.argv[1]))

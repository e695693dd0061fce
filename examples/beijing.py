"""Predict hourly NO2 at an unmonitored site in Beijing.

Usage: python examples/beijing.py FOLDER

FOLDER holds the twelve PRSA_Data_*.csv files of "Beijing Multi-Site Air Quality" by Song Xi Chen
and co-workers (CC BY 4.0). Download and unzip them from the UCI Machine Learning Repository:
https://archive.ics.uci.edu/dataset/501

The stations' positions and settings are from the KDD Cup 2018 station list. Put them in
FOLDER/stations.csv, a row per station, under the header: station,lon,lat,setting

It writes beijing.zarr, no2.zsr and no2-new-site.csv in the current folder.
"""

import sys
from pathlib import Path

from dask.distributed import Client

import zsr_dask as zsr


def main(folder: Path, client: Client) -> None:
    zsr.ingest(
        str(folder / "PRSA_*.csv"),
        "beijing.zarr",
        sites=folder / "stations.csv",
        target="station",
        time=["year", "month", "day", "hour"],
        timezone="Asia/Shanghai",
        append=True,  # so that running this again changes nothing
    )
    data = zsr.open_store("beijing.zarr")
    problem = zsr.Problem(
        data,
        y="NO2",
        side=["lon", "lat", "setting"],
        features=["TEMP", "PRES", "DEWP", "RAIN", zsr.Wind("WSPM", "wd"), zsr.Calendar()],
    )

    grid = {"C": [1e-3, 1e-2, 1e-1, 1, 10, 100, 1000]}
    print(zsr.cross_validate(zsr.DSIL(), problem, grid=grid, client=client))

    # Twelve stations say little about how a site's description matters, so tune the trust in it.
    model, grid = zsr.DSIL(loss="squared"), grid | {"side_scale": [0, 0.01, 0.03, 0.1, 0.3, 1]}
    print("\nWith the squared loss and side_scale tuned:")
    print(zsr.cross_validate(model, problem, grid=grid, client=client))
    zsr.search(model, problem, grid=grid, client=client).best_model.save("no2.zsr")

    # A made-up site in the city centre, with the weather of the nearest station.
    site = data.sel(target=["Dongsi"]).drop_vars("NO2").assign_coords(target=["new site"])
    site = site.assign(
        lon=("target", [116.40]), lat=("target", [39.92]), setting=("target", ["urban"])
    )
    predictions = zsr.load_model("no2.zsr").predict(site)
    zsr.write_predictions(predictions, "no2-new-site.csv", overwrite=True)
    print(f"\nMean NO2 predicted at the new site: {predictions.mean().values:.1f} µg/m³")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not (Path(sys.argv[1]) / "stations.csv").is_file():
        sys.exit(__doc__)
    with Client(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0") as client:
        main(Path(sys.argv[1]), client)

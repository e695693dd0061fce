from itertools import count

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from zsr_dask.io.ingest import ingest
from zsr_dask.io.store import open_store, transaction


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def short_chunks(monkeypatch):
    """Chunks of 16 steps, so that small stores have several along time."""
    for limit in "SHORTEST_CHUNK", "LONGEST_CHUNK":
        monkeypatch.setattr(transaction, limit, 16)


@pytest.fixture
def few_readings(monkeypatch):
    """Even a small store keeps its recent readings apart, as a large one does."""
    monkeypatch.setattr(transaction, "FEW", 2)


@pytest.fixture
def network():
    """Three stations with every kind of variable that a store holds."""
    rng = np.random.default_rng(0)
    no2 = rng.gamma(2, 20, (3, 40))
    no2[1, 5:35] = np.nan
    return xr.Dataset(
        {
            "NO2": (("target", "time"), no2, {"units": "µg/m3"}),
            "TEMP": (("target", "time"), rng.normal(10, 5, (3, 40)).astype("f4")),
            "sun": ("time", rng.random(40)),
            "lon": ("target", [1.5, 2.5, 3.5], {"units": "degrees_east"}),
            "setting": ("target", np.array(["urban", "rural", np.nan], object)),
        },
        {
            "target": np.array(["007", "b", "c"], object),
            "time": pd.date_range("2020-01-01", periods=40, freq="h", unit="ns"),
        },
        {"timezone": "Europe/Madrid"},
    )


@pytest.fixture(scope="session")
def load():
    return lambda store: open_store(store).compute(scheduler="sync")


@pytest.fixture
def file(tmp_path):
    """Save text or bytes as a new file."""
    numbers = count()

    def save(content, name=None):
        path = tmp_path / (name or f"file{next(numbers)}.csv")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def read(tmp_path, file, load):
    """Ingest into a new store and load it. Text of several lines is saved as a file first."""
    numbers = count()

    def as_file(given):
        inline = isinstance(given, bytes) or (isinstance(given, str) and "\n" in given)
        return file(given) if inline else given

    def run(*files, sites=None, **options):
        store = tmp_path / f"store{next(numbers)}"
        run.summary = ingest(list(map(as_file, files)), store, sites=as_file(sites), **options)
        return load(store)

    return run

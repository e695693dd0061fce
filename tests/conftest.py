import os
from pathlib import Path

import pytest
from distributed import Client, LocalCluster
from hypothesis import HealthCheck, settings

import zsr_dask as zsr

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data, which is not part of the repository."""
    folder = Path(os.environ.get("ZSR_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("real data is absent: set ZSR_DATA (see CONTRIBUTING.md)")
    return folder


@pytest.fixture(scope="session")
def client():
    """Two worker processes. Not the default client, so `client=None` still means no cluster."""
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit="2GB",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="session")
def small_network():
    """Nine stations for twelve weeks, in memory. Copy it before changing it."""
    return zsr.synthetic_network(n_targets=9, days=84)


@pytest.fixture(scope="session")
def small_store(small_network, tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "network.zarr"
    zsr.write_store(small_network, path)
    return path

import gc
import os
from pathlib import Path

import dask
import pytest
from hypothesis import HealthCheck, settings

import zsr_dask as zsr
from tests.clusters import QUIET, local_client

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ.update(QUIET)
dask.config.refresh()

# A long file that starts last keeps one core busy while the other has nothing left to do.
LONGEST = ["test_end_to_end.py", "test_image.py", "test_safety.py", "test_beijing.py"]
LONGEST += ["test_faults.py", "test_package.py", "test_rivals.py", "test_docs.py", "test_page.py"]

TIERS = ["unit", "cluster", "system", "docs"]
TIER_OF_FIXTURE = {"s3": "system", "real_data": "system", "client": "cluster"}


def pytest_configure(config):
    # Otherwise xdist starts with the files that have the most tests.
    config.option.loadscopereorder = False
    # Each of xdist's processes has one core, and BLAS threads that wait for another spin on it.
    if getattr(config.option, "numprocesses", None):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not any(item.get_closest_marker(tier) for tier in TIERS):
            needs = (tier for name, tier in TIER_OF_FIXTURE.items() if name in item.fixturenames)
            item.add_marker(next(needs, "unit"))
    ranks = {name: rank for rank, name in enumerate(LONGEST)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all the libraries and all the tests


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
    with local_client(n_workers=2, memory_limit="2GB") as client:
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


@pytest.fixture
def unrendered(monkeypatch):
    """Reports make their plots but leave the pictures blank, which saves most of their time."""
    for method in "figure.Figure.savefig", "layout_engine.ConstrainedLayoutEngine.execute":
        monkeypatch.setattr(f"matplotlib.{method}", lambda *args, **kwargs: None)

"""Checks on a cluster, made before any work is sent to it."""

import os
import platform
from contextlib import suppress
from importlib import import_module

from distributed import Client

from zsr_dask._checks import SHARE_THE_DATA, listing

# Tasks carry objects of these packages, which another release may misread.
_PACKAGES = ["zsr_dask", "dask", "distributed", "numpy", "pandas", "scipy", "sklearn", "xarray"]


def _release(package: str, version: str | None) -> list[str]:
    parts = str(version).split(".")
    return parts if package == "zsr_dask" else parts[:2]


def check_versions(client: Client) -> None:
    """Refuse a cluster with another zsr-dask, or another minor release of what it builds on."""
    packages = _PACKAGES

    # Nested, so that it travels by value to a worker that lacks this package.
    def versions() -> dict[str, str]:
        found = {"python": platform.python_version()}
        for package in packages:
            with suppress(ImportError):
                found[package] = import_module(package).__version__
        return found

    ours, others = versions(), {"the scheduler": client.run_on_scheduler(versions)}
    workers = client.run(versions, on_error="ignore")
    others |= {f"worker {address}": theirs for address, theirs in workers.items()}
    differences = {
        package: f"{package} is {version} here but {theirs.get(package, 'not installed')} on {name}"
        for name, theirs in others.items()
        for package, version in ours.items()
        if _release(package, theirs.get(package)) != _release(package, version)
    }
    if differences:
        raise ValueError(
            f"The client and the cluster run different versions: {'; '.join(differences.values())}."
            " Install the same versions everywhere and restart the cluster."
        )


def check_visible(client: Client, path: str) -> None:
    """Refuse a local path that exists here but not on every worker."""
    if not os.path.exists(path):  # noqa: PTH110 (it may be a URL)
        return
    found = client.run(os.path.exists, path, on_error="ignore")
    if blind := [address for address, seen in found.items() if not seen]:
        raise ValueError(f"Workers {listing(blind, most=3)} cannot see {path}. {SHARE_THE_DATA}")

"""Checks on a cluster, made before any work is sent to it."""

import os
from typing import Any

from distributed import Client

from zsr_dask.errors import listing

# Tasks carry objects of these packages, which another release may misread.
_PACKAGES = ["zsr_dask", "dask", "distributed", "numpy", "pandas", "scipy", "sklearn", "xarray"]


def _release(package: str, version: str | None) -> list[str]:
    parts = str(version).split(".")
    return parts if package == "zsr_dask" else parts[:2]


def check_versions(client: Client) -> None:
    """Refuse a cluster with another zsr-dask, or another minor release of what it builds on."""
    found: Any = client.get_versions(packages=_PACKAGES)
    ours = found["client"]["packages"]
    others = {"the scheduler": found["scheduler"]}
    others |= {f"worker {address}": versions for address, versions in found["workers"].items()}
    differences = {
        package: f"{package} is {ours[package]} here but {theirs or 'not installed'} on {name}"
        for name, versions in others.items()
        for package in ["python", *_PACKAGES]
        if _release(package, theirs := versions["packages"].get(package))
        != _release(package, ours[package])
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
    blind = [address for address, seen in client.run(os.path.exists, path).items() if not seen]
    if blind:
        raise ValueError(
            f"Workers {listing(blind, most=3)} cannot see {path}. Workers read the data "
            "themselves: put it on S3, or on a file system that they all mount at that path."
        )

"""The store: zarr arrays over (target, time) in an Icechunk repository."""

from zsr_dask.io.store.reading import open_store
from zsr_dask.io.store.upkeep import describe_store, prune_store, verify_store
from zsr_dask.io.store.writing import write_store

__all__ = ["describe_store", "open_store", "prune_store", "verify_store", "write_store"]

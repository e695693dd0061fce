"""Reading station files into a store.

Each file is read once, in blocks, and its readings are staged by station beside the store. When
every file has been read, the stations and the time axis are known, and each station is written.
"""

from zsr_dask.io.ingest.run import ingest
from zsr_dask.io.ingest.summary import IngestSummary

__all__ = ["IngestSummary", "ingest"]

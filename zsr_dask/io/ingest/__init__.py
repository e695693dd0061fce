"""Reading station files into a store.

Each file is read once, in blocks, and its readings are staged by station beside the store. When
every file has been read, the stations and the time axis are known, and each station is written.

| file | its job |
|---|---|
| run | `ingest`, and the order of the work |
| options, agencies | the arguments, and those that a source's name stands for |
| files, netcdf, sheet | from a file to tables of cells |
| staging | the first pass over a table, by way of the next four |
| times, zones, numbers, layouts | from cells to UTC, to numbers, and to each station's records |
| sites | side information |
| catalogue | what all the files say between them |
| series | the second pass, over each station |
| summary | the account that is returned |
| means | a table of means over periods, which goes to a model and not into a store |
"""

from zsr_dask.io.ingest.run import ingest
from zsr_dask.io.ingest.summary import IngestSummary

__all__ = ["IngestSummary", "ingest"]

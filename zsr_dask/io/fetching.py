"""Copies on this machine of GIS files on S3, for GDAL to read."""

from functools import cache
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from zsr_dask._files import filesystem
from zsr_dask.io.store.repository import is_remote

# The files beside a shapefile or a raster that are part of it.
_COMPANIONS = (".shx", ".dbf", ".prj", ".cpg", ".tfw", ".aux.xml")


def local_file(location: str) -> Path:
    """The path of a file, or of this process's copy of one on S3. A changed file is copied anew."""
    if not is_remote(location):
        return Path(location)
    files, name = filesystem(location)
    if not files.isfile(name):
        raise FileNotFoundError(f"There is no file {location}.")
    path = PurePosixPath(name)
    stems = str(path.with_suffix("")), name
    companions = {f"{stem}{ending}".casefold() for stem in stems for ending in _COMPANIONS}
    versions = tuple(
        (entry["name"], entry.get("ETag"))
        for entry in files.ls(str(path.parent), detail=True)
        if entry["name"] == name or entry["name"].casefold() in companions
    )
    return Path(_copies(versions).name) / path.name


@cache
def _copies(versions: tuple[tuple[str, str | None], ...]) -> TemporaryDirectory[str]:
    """A folder with these files in it, which lasts as long as the process."""
    folder = TemporaryDirectory(prefix="zsr-layer-")
    for key, _ in versions:
        files, name = filesystem(f"s3://{key}")
        files.get_file(name, str(Path(folder.name) / PurePosixPath(name).name))
    return folder

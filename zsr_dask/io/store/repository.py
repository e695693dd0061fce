"""Where a store lives, on a disk or on S3, and its Icechunk repository."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from uuid import uuid4

import fsspec
import icechunk

StorePath = str | os.PathLike[str]

BRANCH = "main"
# A folder in the store for the files of a write in progress.
STAGING = "staging"
# The id that Icechunk's format gives the empty first snapshot of every repository.
_FIRST_SNAPSHOT = "1CECHNKREP0F1RSTCMT0"


def locate(store: StorePath) -> str:
    """The absolute path or the URL, which means the same on every worker."""
    text = os.fspath(store).removeprefix("file://")
    if text.startswith("s3://"):
        return text.rstrip("/")
    if "://" in text:
        raise ValueError(f"Cannot use {text}: give a local path or an s3:// URL.")
    return str(Path(text).expanduser().resolve())


def is_remote(location: str) -> bool:
    return location.startswith("s3://")


def first_line(error: BaseException) -> str:
    """The gist of an Icechunk error, without the trace that follows it."""
    # S3's own code and message come last. The rest of its reply may name the access key.
    if reply := re.search(r'code: "(\w+)",[\s|]+message:[\s|]+"([^"]*?)\.?"', str(error)):
        return f"{' '.join(reply[2].split())} ({reply[1]})"
    gist = str(error).split("context:")[0].replace("|", " ").split()
    return " ".join(gist[1:] if gist[:1] in (["x"], ["×"]) else gist)[:300]


@contextmanager
def reaching(location: str) -> Iterator[None]:
    """Turn Icechunk's failures into errors that name the store."""
    try:
        yield
    except icechunk.IcechunkError as error:
        advice = (
            "Check the bucket's name and the AWS_* environment variables."
            if is_remote(location)
            else "Check its permissions and the free space. If it is damaged, restore a copy."
        )
        raise ValueError(f"Cannot use {location}: {first_line(error)}. {advice}") from None


@cache
def _silence_logs() -> None:
    # Icechunk warns of concurrent commits on every local open. Our writers hold a lock.
    if "ICECHUNK_LOG" not in os.environ:
        icechunk.set_logs_filter("off")


def _storage(location: str) -> icechunk.Storage:
    _silence_logs()
    if not is_remote(location):
        return icechunk.local_filesystem_storage(location)
    settings = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _s3_storage(location, hash(tuple(settings)))


@lru_cache(maxsize=8)
def _s3_storage(location: str, settings: int) -> icechunk.Storage:
    """A connection, which is slow to set up, kept for as long as the AWS_* variables stand."""
    bucket, _, prefix = location.removeprefix("s3://").partition("/")
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return icechunk.s3_storage(
        bucket=bucket,
        prefix=prefix,
        region=os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1",
        endpoint_url=endpoint,
        allow_http=bool(endpoint and endpoint.startswith("http://")),
        force_path_style=bool(endpoint),
        from_env=True,  # Each process finds its own credentials, so no task carries any.
    )


def _config() -> icechunk.RepositoryConfig:
    retries = icechunk.StorageRetriesSettings(max_tries=5, max_backoff_ms=2000)
    return icechunk.RepositoryConfig(
        storage=icechunk.StorageSettings(retries=retries),
        manifest=icechunk.ManifestConfig(preload=icechunk.ManifestPreloadConfig(max_total_refs=0)),
    )


def find_repository(location: str) -> icechunk.Repository | None:
    """The repository at a location, if there is one. Nothing is created."""
    if not is_remote(location) and not Path(location, "refs").is_dir():
        return None
    with reaching(location):
        storage = _storage(location)
        if not icechunk.Repository.exists(storage):
            return None
        return icechunk.Repository.open(storage, _config())


def create_repository(location: str) -> icechunk.Repository:
    """Start a repository where there is none, or only what a killed attempt left."""
    with reaching(location):
        if is_remote(location):
            files, first = fsspec.url_to_fs(f"{location}/snapshots/{_FIRST_SNAPSHOT}")
            if files.exists(first) and find_repository(location) is None:
                files.rm_file(first)
            icechunk.Repository.open_or_create(_storage(location))
        else:
            # Icechunk starts only in an empty folder, and ours holds the lock. Refs go in last.
            seed = Path(location, STAGING, uuid4().hex)
            icechunk.Repository.create(_storage(str(seed)))
            shutil.copytree(seed / "snapshots", Path(location, "snapshots"), dirs_exist_ok=True)
            (seed / "refs").rename(Path(location, "refs"))
            shutil.rmtree(seed.parent)
        return icechunk.Repository.open(_storage(location), _config())

"""A store's Icechunk repository, on a disk or on S3: finding it, calling it, and committing."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock, Thread
from typing import Any, TypeVar
from uuid import uuid4

import filelock
import icechunk

from zsr_dask._checks import SHARE_THE_DATA
from zsr_dask._files import (
    S3_ADVICE,
    S3Settings,
    filesystem,
    make_folder,
    names_in,
    needing_room,
    pause_after,
    region_of,
    s3_settings,
    s3_timeout,
    s3_unavailable,
    sync,
)

StorePath = str | os.PathLike[str]
Result = TypeVar("Result")

BRANCH = "main"
# A folder in the store for the files of a write in progress.
STAGING = "staging"
_LOCK = "writer.lock"

_ICECHUNK_1 = icechunk.__version__.startswith("1.")
# Icechunk 1 reads only the first version of its format, so new stores have that one.
_PORTABLE: dict[str, Any] = {} if _ICECHUNK_1 else {"spec_version": 1}
# What a repository in the second version has at its top, by Icechunk's specification.
_MARKS_OF_FORMAT_2 = {"repo", "snapshots"}
# What one of any version has there once it holds data.
_MARKS_OF_A_WRITE = {"manifests", "snapshots"}

# Icechunk passes on the error code in S3's reply, in one of two ways, but not the status.
_S3_REPLY = re.compile(
    r'code: "(\w+)"(?:,[\s|]+message:[\s|]+"([^"]*?)\.?")?|-> ([A-Z][a-z]+(?:[A-Z][a-z]+)+)\b'
)
# The codes of refusals that no later request will overcome.
_S3_REFUSALS = {
    "AccessDenied",
    "AllAccessDisabled",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidObjectState",
    "InvalidToken",
    "NoSuchBucket",
    "NotImplemented",
    "SignatureDoesNotMatch",
}
# The codes with which S3 answers a request that is signed for another region than the bucket's.
_WRONG_REGION = {
    "AuthorizationHeaderMalformed",
    "IllegalLocationConstraintException",
    "PermanentRedirect",
    "TemporaryRedirect",
}
_TRUST_LOCK = Lock()


class BusyStoreError(ValueError):
    """Another writer is using the store. The same write may succeed later."""

    @classmethod
    def at(cls, location: str) -> "BusyStoreError":
        """The error for the store at this location."""
        return cls(
            f"Another writer is using {location}, so this write changed nothing. "
            "Run it again when the other has finished."
        )


class UnusableStoreError(ValueError):
    """Icechunk could not read or write a file, and trying again would not help."""


def locate(store: StorePath) -> str:
    """The absolute path or the URL, which means the same on every worker."""
    text = os.fspath(store).removeprefix("file://")
    if text.startswith("s3://"):
        return text.rstrip("/")
    if "://" in text:
        raise ValueError(f"Cannot use {text}: give a local path or an s3:// URL.")
    return str(Path(text).expanduser().resolve())


def is_remote(location: str) -> bool:
    """Whether a location is on S3."""
    return location.startswith("s3://")


def unseen(location: str) -> FileNotFoundError:
    """The error for a worker that cannot see a store which the client can."""
    return FileNotFoundError(f"This process cannot see the store {location}. {SHARE_THE_DATA}")


def first_line(error: BaseException) -> str:
    """The gist of an Icechunk error, without the trace that follows it."""
    error = error.__cause__ or error if isinstance(error, UnusableStoreError) else error
    # The rest of S3's reply may name the access key.
    if reply := _S3_REPLY.search(str(error)):
        return f"{' '.join(reply[2].split())} ({reply[1]})" if reply[2] else reply[1] or reply[3]
    gist = str(error).split("context:")[0].replace("|", " ").split()
    return " ".join(gist[1:] if gist[:1] in (["x"], ["×"]) else gist)[:300]


def attempt(
    location: str, operation: Callable[[], Result], overlap: bool = True, lengthy: bool = False
) -> Result:
    """Return the result of an operation on a store, waiting for S3 if it is busy or silent.

    The operation may be run again after it has failed. With `overlap` it may also be run again
    while a first try still waits for an answer. A `lengthy` one is waited for as long as the server
    answers other requests.
    """
    try:
        if is_remote(location):
            return _patiently(location, operation, overlap, lengthy)
        with needing_room(location):
            return operation()
    except icechunk.ConflictError:
        raise BusyStoreError.at(location) from None
    except icechunk.IcechunkError as error:
        check = "" if is_remote(location) else " Check its permissions."
        raise UnusableStoreError(
            f"Cannot use {location}: {first_line(error)}.{check} If it is damaged, restore a copy."
        ) from error


def in_background(operation: Callable[[], Result]) -> Future[Result]:
    """Start an operation in a thread that can be abandoned.

    Icechunk may wait for a server without limit, and Python handles no signal meanwhile.
    """
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(operation())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def _patiently(
    location: str, operation: Callable[[], Result], overlap: bool, lengthy: bool
) -> Result:
    timeout, start, reason = s3_timeout(), time.monotonic(), "no answer"
    tries = {in_background(operation)}
    while (left := start + timeout - time.monotonic()) > 0:
        done, tries = wait(tries, min(left, timeout / 3), FIRST_COMPLETED)
        for finished in done:
            if (error := finished.exception()) is None or not _may_pass(location, error):
                return finished.result()
            reason = first_line(error)
            time.sleep(pause_after(time.monotonic() - start))
        if done or overlap:
            tries.add(in_background(operation))
        elif lengthy:
            names_in(location)
            start = time.monotonic()
    raise s3_unavailable(location, reason)


def _may_pass(location: str, error: BaseException) -> bool:
    """Whether a request to S3 failed in a way that a later one may not."""
    if hasattr(icechunk, "StorageError"):
        from_s3 = isinstance(error, icechunk.StorageError)
    else:  # Older versions have one type of error, and name the layer that failed.
        from_s3 = isinstance(error, icechunk.IcechunkError) and "object store" in str(error)
    code = reply[1] or reply[3] if (reply := _S3_REPLY.search(str(error))) else None
    if not from_s3 or code == "NoSuchKey" or getattr(error, "kind", "") == "object-not-found":
        return False
    if code in _WRONG_REGION:
        raise PermissionError(
            f"Cannot use {location}: {first_line(error)}. The bucket is in another region. Name "
            "that region in AWS_REGION."
        )
    if code in _S3_REFUSALS:
        raise PermissionError(f"Cannot use {location}: {first_line(error)}. {S3_ADVICE}")
    return True


@cache
def _silence_logs() -> None:
    # Icechunk warns of concurrent commits on every local open. Our writers hold a lock.
    if "ICECHUNK_LOG" not in os.environ:
        icechunk.set_logs_filter("off")


def _storage(location: str) -> icechunk.Storage:
    _silence_logs()
    if is_remote(location):
        settings, bucket = s3_settings(), location.split("/")[2]
        return _s3_storage(location, replace(settings, region=region_of(bucket, settings)))
    return icechunk.local_filesystem_storage(location)


@lru_cache(maxsize=8)
def _s3_storage(location: str, settings: S3Settings) -> icechunk.Storage:
    """A connection, which is slow to set up, kept for as long as the settings stand."""
    bucket, _, prefix = location.removeprefix("s3://").partition("/")
    storage = icechunk.s3_storage(
        bucket=bucket,
        prefix=prefix,
        region=settings.region,
        endpoint_url=settings.endpoint,
        allow_http=bool(settings.endpoint and settings.endpoint.startswith("http://")),
        force_path_style=bool(settings.endpoint),
        from_env=True,  # Each process finds its own credentials, so no task carries any.
    )
    if settings.authority != os.environ.get("SSL_CERT_FILE"):
        with _trusting(str(settings.authority)):
            attempt(location, lambda: icechunk.Repository.exists(storage))
    return storage


@contextmanager
def _trusting(authority: str) -> Iterator[None]:
    """Icechunk knows only SSL_CERT_FILE, which it reads when it first connects."""
    with _TRUST_LOCK:
        before = os.environ.get("SSL_CERT_FILE")
        os.environ["SSL_CERT_FILE"] = authority
        try:
            yield
        finally:
            del os.environ["SSL_CERT_FILE"]
            os.environ.update({} if before is None else {"SSL_CERT_FILE": before})


def _config() -> icechunk.RepositoryConfig:
    # `attempt` does the waiting, by the clock.
    retries = icechunk.StorageRetriesSettings(max_tries=3, max_backoff_ms=1000)
    return icechunk.RepositoryConfig(
        storage=icechunk.StorageSettings(retries=retries),
        manifest=icechunk.ManifestConfig(preload=icechunk.ManifestPreloadConfig(max_total_refs=0)),
    )


def find_repository(location: str) -> icechunk.Repository | None:
    """The repository at a location, or None if there is none. Nothing is created."""
    # On S3 this also learns the true status of a refusal, which Icechunk does not tell.
    if not (names := names_in(location)):
        return None
    if _ICECHUNK_1 and names >= _MARKS_OF_FORMAT_2:
        raise ValueError(
            f"{location} has been upgraded to Icechunk's format 2, which Icechunk "
            f"{icechunk.__version__} cannot read. Use Python 3.12 or later, with Icechunk 2."
        )
    storage = _storage(location)

    def find() -> icechunk.Repository | None:
        exists = icechunk.Repository.exists(storage)
        return icechunk.Repository.open(storage, _config()) if exists else None

    try:
        found = attempt(location, find)
    except UnusableStoreError:
        if _never_written(location):
            return None
        raise
    if found is None and names >= _MARKS_OF_A_WRITE:
        raise UnusableStoreError(
            f"{location} is damaged: it has lost the file that names its newest version. "
            "Restore a copy, or ingest the files into a new store."
        )
    return found


def open_repository(location: str) -> icechunk.Repository:
    """The repository of a store that the client has found, for a task that it has sent."""
    if (repository := find_repository(location)) is None:
        raise unseen(location)
    return repository


@cache
def _empty_repository() -> dict[str, bytes]:
    """The files that Icechunk makes for a new repository, by their paths in it."""
    with TemporaryDirectory() as folder:
        attempt(folder, partial(icechunk.Repository.create, _storage(folder), **_PORTABLE))
        files = filter(Path.is_file, Path(folder).rglob("*"))
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _never_written(location: str) -> bool:
    """Whether a location is empty, but for what a write left that was killed as it began."""
    empty = _empty_repository()
    folders = names_in(location) - {STAGING, _LOCK}
    if not folders <= {name.partition("/")[0] for name in empty}:
        return False
    files, path = filesystem(location)
    found = [name for folder in folders for name in files.find(f"{path}/{folder}")]
    # On a disk, Icechunk writes a file as NAME#1 and then renames it.
    return all(name.removeprefix(f"{path}/").partition("#")[0] in empty for name in found)


@contextmanager
def claim(location: str) -> Iterator[None]:
    """Hold a local store against other writers, since on a disk Icechunk's commits can race."""
    if is_remote(location):
        yield
        return
    make_folder(Path(location))
    try:
        held = filelock.FileLock(Path(location, _LOCK)).acquire(blocking=False)
    except filelock.Timeout:
        raise BusyStoreError.at(location) from None
    with held:
        yield


@contextmanager
def writing_to(location: str) -> Iterator["Draft"]:
    """Claim a store, making its repository if there is none, and begin its next version."""
    is_file = not is_remote(location) and Path(location).is_file()
    if is_file or not (find_repository(location) or _never_written(location)):
        raise FileExistsError(
            f"{location} already exists, and is not a store that can be appended to. "
            "Choose another path. A plain zarr folder becomes a store with "
            "write_store(open_store(folder), new_path)."
        )
    fresh = not is_remote(location) and not Path(location).exists()
    with needing_room(location), claim(location):
        draft = Draft(location, _start_repository(location))
        try:
            yield draft
        except BaseException:
            if fresh and draft.is_first and not draft.committed:
                shutil.rmtree(location, ignore_errors=True)
            raise


def _start_repository(location: str) -> icechunk.Repository:
    has_readings = not is_remote(location) and names_in(location) >= _MARKS_OF_A_WRITE
    if not is_remote(location) and not has_readings and _never_written(location):
        # Icechunk starts only in an empty folder, and ours holds the lock.
        for name, data in _empty_repository().items():
            make_folder((file := Path(location, name)).parent)
            file.write_bytes(data)
            sync([file, file.parent])
    if repository := find_repository(location):
        return repository
    files, path = filesystem(location)

    def create() -> icechunk.Repository:
        # A try that was killed or refused half-way leaves files, among which Icechunk won't start.
        for name in _empty_repository():
            if files.exists(f"{path}/{name}") and find_repository(location) is None:
                files.rm_file(f"{path}/{name}")
        return icechunk.Repository.create(_storage(location), **_PORTABLE)

    with suppress(UnusableStoreError):  # A rival may have been quicker.
        attempt(location, create, overlap=False)
    return find_repository(location) or attempt(location, create, overlap=False)


class Draft:
    """The next version of a store. Nothing in its `session` is visible before `commit`."""

    def __init__(self, location: str, repository: icechunk.Repository) -> None:
        self.location, self.repository, self.committed = location, repository, False
        self.session = attempt(location, partial(repository.writable_session, BRANCH))
        self.parent = self.session.snapshot_id
        self.is_first = not is_written(location, repository, self.parent)
        self._files = _files_in(location)

    def commit(self, message: str) -> None:
        """Make the session the newest version. When this returns, a power cut cannot undo it."""
        if is_remote(self.location):
            self._commit_to_s3(message)
            return
        # Icechunk syncs nothing, so its commit is taken in two halves, with a sync after each.
        version = attempt(self.location, partial(self.session.flush, message))
        files = _sync_new_files(self.location, self._files)
        move = partial(self.repository.reset_branch, BRANCH, version, from_snapshot_id=self.parent)
        attempt(self.location, move)
        self.committed = True
        _sync_new_files(self.location, files)

    def _commit_to_s3(self, message: str) -> None:
        mark = {"zsr_write": uuid4().hex}

        def is_committed() -> bool:
            for version in self.repository.ancestry(branch=BRANCH):
                if version.metadata == mark or version.id == self.parent:
                    return version.metadata == mark
            return False

        try:
            attempt(self.location, partial(self.session.commit, message, mark), overlap=False)
        except BusyStoreError:
            # If the answer to a commit is lost, the next try conflicts with that very commit.
            if not attempt(self.location, is_committed):
                raise


def is_written(location: str, repository: icechunk.Repository, version: str) -> bool:
    """Whether a version is that of a write, and not the empty one that a repository starts with."""
    return attempt(location, lambda: repository.lookup_snapshot(version).parent_id is not None)


@contextmanager
def synced(location: str) -> Iterator[None]:
    """On leaving, wait until the disk holds every file that a local store has gained."""
    before = _files_in(location)
    yield
    _sync_new_files(location, before)


def _files_in(location: str) -> set[tuple[str, int]]:
    """A local store's files. One that replaces another has the same path, but a new inode."""
    files: set[tuple[str, int]] = set()
    folders = [] if is_remote(location) else [location]
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                if not entry.is_dir():
                    files.add((entry.path, entry.inode()))
                elif entry.name != STAGING:
                    folders.append(entry.path)
    return files


def _sync_new_files(location: str, before: set[tuple[str, int]]) -> set[tuple[str, int]]:
    now = _files_in(location)
    new = [Path(path) for path, _ in now - before]
    folders = {folder for path in {file.parent for file in new} for folder in (path, *path.parents)}
    sync([*new, *(folder for folder in folders if folder.is_relative_to(location))])
    return now

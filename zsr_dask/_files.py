"""Files on a disk or on S3: how S3 is reached and waited for, and writes that survive a crash."""

import ctypes
import errno
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from threading import Event, Thread
from typing import IO, Any
from uuid import uuid4

import dask
import filelock
import fsspec
from dask.utils import parse_timedelta
from fsspec.implementations.local import LocalFileSystem

# The names of a draft and of its lock. The group is what the two have in common.
PARTIAL = r"(.+\.[0-9a-f]{8})(?:\.lock)?\.partial"
# S3 has no locks, so there a writer shows that it is alive once in so many seconds.
_RENEWAL = 300
# A full disk, a full quota, and a limit on the size of a file.
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}

# By server and bucket, the region that S3 has named in turning a request away.
_regions: dict[tuple[str | None, str], str] = {}

S3_ADVICE = "Check the bucket's name and the AWS_* environment variables."


@dataclass(frozen=True)
class S3Settings:
    """Where this process finds S3. `endpoint` and `authority` are None for Amazon's own."""

    region: str
    endpoint: str | None
    authority: str | None
    # Differs when any AWS_* variable does, so that a connection is not kept with old keys.
    environment: int


def s3_settings() -> S3Settings:
    """The settings in this process's environment variables or, failing those, in ~/.aws/config."""
    names = sorted(name for name in os.environ if name.startswith(("AWS_", "SSL_CERT", "HOME")))
    return _s3_settings(hash((os.getpid(), *((name, os.environ[name]) for name in names))))


@lru_cache(maxsize=1)
def _s3_settings(environment: int) -> S3Settings:
    try:
        from botocore.session import Session
    except ImportError:
        raise ValueError("s3:// URLs need s3fs. Install zsr-dask with its s3 extra.") from None
    session, variable = Session(), os.environ.get
    profile = session.get_scoped_config()
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    return S3Settings(
        region=variable("AWS_REGION") or session.get_config_variable("region") or "us-east-1",
        endpoint=variable("AWS_ENDPOINT_URL_S3")
        or variable("AWS_ENDPOINT_URL")
        or services.get("s3", {}).get("endpoint_url")
        or profile.get("endpoint_url"),
        authority=session.get_config_variable("ca_bundle") or variable("SSL_CERT_FILE"),
        environment=environment,
    )


def region_of(bucket: str, settings: S3Settings) -> str:
    """A bucket's region: the one in the settings, unless a request has since found another."""
    return _regions.get((settings.endpoint, bucket), settings.region)


def s3_timeout() -> float:
    """The seconds for which a busy or silent S3 server is tried again: `zsr.s3-timeout`."""
    return parse_timedelta(dask.config.get("zsr.s3-timeout", "45s"))


def is_busy(status: int) -> bool:
    """Whether a later request may succeed where one got this HTTP status.

    >>> [is_busy(status) for status in (403, 429, 501, 503)]
    [False, True, False, True]
    """
    return status in (408, 429) or (status >= 500 and status != 501)


def pause_after(waited: float) -> float:
    """The seconds to wait before the next try, when tries have failed for `waited` seconds."""
    return min(0.1 + waited / 4, 2)


def s3_unavailable(url: str, reason: str) -> ConnectionError:
    """The error for an S3 server that stayed busy or silent."""
    return ConnectionError(
        f"Cannot use {url}: S3 was busy or did not answer for {s3_timeout():g} s ({reason}). "
        "Try again later. If this goes on, check AWS_ENDPOINT_URL and the network."
    )


def filesystem(url: str | os.PathLike[str], asynchronous: bool = False) -> tuple[Any, str]:
    """The fsspec file system of a path or URL, and the path in it. Listings are never cached.

    zarr needs S3's to be `asynchronous`.
    """
    url = os.fspath(url)
    if not url.startswith("s3://"):
        return fsspec.url_to_fs(url, use_listings_cache=False)
    files = _s3_files(s3_settings(), s3_timeout(), asynchronous)
    return files, url.removeprefix("s3://").rstrip("/")


@lru_cache(maxsize=4)
def _s3_files(settings: S3Settings, timeout: float, asynchronous: bool) -> Any:
    from aiobotocore.session import AioSession
    from botocore import exceptions

    def start_clock(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
        url = f"s3://{params.get('Bucket')}/{params.get('Key') or params.get('Prefix') or ''}"
        context["zsr"] = url, time.monotonic()

    def retry_after(
        request_dict: Any, response: Any, caught_exception: Exception | None, **_: Any
    ) -> float | None:
        url, start = request_dict["context"]["zsr"]
        if isinstance(caught_exception, exceptions.SSLError):
            raise PermissionError(
                f"Cannot use {url}: {caught_exception}. If the server's certificate is from a "
                "private authority, name the authority's file in AWS_CA_BUNDLE."
            )
        if isinstance(caught_exception, exceptions.ConnectionError | exceptions.HTTPClientError):
            reason = type(caught_exception).__name__
        elif response and is_busy(response[0].status_code):
            reason = f"status {response[0].status_code}"
        else:
            return None
        if (waited := time.monotonic() - start) >= timeout:
            raise s3_unavailable(url, reason)
        return pause_after(waited)

    def note_region(request_dict: Any, response: Any, **_: Any) -> None:
        # botocore follows a bucket to its region by itself, and Icechunk has to be told.
        if response and response[0].status_code in (301, 307, 400):
            in_body = response[1].get("Error", {}).get("Region")
            if region := response[0].headers.get("x-amz-bucket-region", in_body):
                bucket = request_dict["context"]["zsr"][0].split("/")[2]
                _regions[settings.endpoint, bucket] = region

    # botocore counts tries, which end in a second if refused and in minutes if ignored.
    session = AioSession()
    session.register("before-parameter-build.s3", start_clock)
    session.register("needs-retry.s3", note_region)
    session.register("needs-retry.s3", retry_after)
    limits = {"connect_timeout": timeout / 3, "read_timeout": timeout / 3}
    return fsspec.filesystem(
        "s3",
        session=session,
        asynchronous=asynchronous,
        endpoint_url=settings.endpoint,
        client_kwargs={"region_name": settings.region, "verify": settings.authority},
        config_kwargs=limits | {"retries": {"mode": "standard", "total_max_attempts": 1}},
        use_listings_cache=False,
        skip_instance_cache=True,
    )


def names_in(url: str) -> set[str]:
    """The names of the files and folders directly in a folder. Empty if there is no folder."""
    files, path = filesystem(url)
    if not url.startswith("s3://"):
        return {child.name for child in Path(path).iterdir()} if Path(path).is_dir() else set()
    # s3fs's own listing gives one error for a missing folder and for a missing bucket.
    bucket, _, prefix = f"{path}/".partition("/")
    try:
        found = files.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, Delimiter="/")
    except ConnectionError:
        raise
    except OSError as error:
        raise ValueError(f"Cannot use {url}: {str(error).rstrip('.')}. {S3_ADVICE}") from None
    keys = [item["Key"] for item in found.get("Contents", [])]
    keys += [item["Prefix"] for item in found.get("CommonPrefixes", [])]
    return {key.removeprefix(prefix).rstrip("/") for key in keys} - {""}


@contextmanager
def drafting(final: str) -> Iterator[str]:
    """A new name beside `final`, for what will replace it when it is complete.

    A lock beside the draft tells `prune` to spare it, however long nothing is written to it.
    """
    stem = f"{final}.{uuid4().hex[:8]}"
    draft, lock = f"{stem}.partial", f"{stem}.lock.partial"
    with needing_room(final), (_renewing if final.startswith("s3://") else _locking)(lock):
        yield draft


@contextmanager
def _locking(path: str) -> Iterator[None]:
    make_folder(Path(path).parent)
    with ExitStack() as held:
        held.callback(Path(path).unlink, missing_ok=True)
        with suppress(NotImplementedError, OSError):  # A disk without locks can still be written.
            held.enter_context(filelock.FileLock(path).acquire(blocking=False))
        yield


@contextmanager
def _renewing(url: str) -> Iterator[None]:
    files, path = filesystem(url)
    finished = Event()

    def renew() -> None:
        renewed = False
        while not finished.wait(_RENEWAL):
            with suppress(OSError):
                files.pipe_file(path, b"in use")
                renewed = True
        if renewed:
            with suppress(OSError):
                files.rm_file(path)

    (thread := Thread(target=renew, daemon=True)).start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def is_being_written(stem: str) -> bool:
    """Whether a living process holds the lock of a local draft. `stem` is the group in PARTIAL."""
    if not (lock := Path(f"{stem}.lock.partial")).exists():
        return False
    try:
        with suppress(NotImplementedError), filelock.FileLock(lock).acquire(blocking=False):
            pass
    except OSError:  # It is held, or it is another user's.
        return True
    return False


class NoRoomError(OSError):
    """A disk is too full for a write."""


def lacks_room(error: BaseException) -> bool:
    """Whether a write failed for lack of space. Icechunk gives the system's code only as text."""
    codes = {int(code) for code in re.findall(r"\(os error (\d+)\)", str(error))}
    return isinstance(error, NoRoomError) or bool(_NO_ROOM & {*codes, getattr(error, "errno", 0)})


@contextmanager
def needing_room(location: str) -> Iterator[None]:
    """Give one error for a full disk, whichever library meets it."""
    try:
        yield
    except NoRoomError:
        raise
    except Exception as error:
        if not lacks_room(error):
            raise
        raise NoRoomError(
            f"There is not enough free space to write {location}: the disk or your quota is full. "
            "Nothing that was stored is lost. Make room, and try again. `zsr prune` deletes a "
            "store's old versions, and what failed writes have left."
        ) from error


@contextmanager
def replacing(url: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a file to write. Readers see the old file until the whole new one is safely stored."""
    files, final = filesystem(url)
    if not isinstance(files, LocalFileSystem):
        upload = files.open(final, "wb", autocommit=False)
        try:
            yield upload
            upload.close()
            upload.commit()
        except BaseException:
            upload.closed = True  # Closing would send what is left.
            with suppress(OSError):
                upload.discard()
            raise
        return
    with drafting(final) as name:
        draft = Path(name)
        try:
            with draft.open("wb") as file:
                yield file
            sync([draft])
            draft.replace(final)
            sync([draft.parent])
        finally:
            draft.unlink(missing_ok=True)


def remove(files: Any, path: str) -> None:
    """Delete a file or a whole folder, if it is there. Its name is never taken for a pattern."""
    with suppress(FileNotFoundError):
        if isinstance(files, LocalFileSystem):
            files.rm(path, recursive=True)
        else:
            remove_files(files, files.find(path))


def remove_files(files: Any, paths: Iterable[str]) -> None:
    """Delete some files."""
    in_parallel(files.rm_file, paths)


def in_parallel(function: Callable[[Any], object], items: Iterable[Any]) -> None:
    """Call a function that mostly waits, for a disk or a server, on each item."""
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(function, items))


def make_folder(folder: Path) -> None:
    """Make a folder and any missing parents, so that they survive a power cut."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    sync(path.parent for path in missing)


def sync(paths: Iterable[Path]) -> None:
    """Wait until the disk holds these files' contents, and these folders' lists of names."""
    # A file system serves syncs that wait together with one write to its journal.
    in_parallel(_sync, paths)


def _sync(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return  # Windows cannot open a folder, and journals its names by itself.
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # There fsync leaves the data in the drive's own cache.
            import fcntl

            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError:
        if not path.is_dir():  # Some network file systems refuse to sync a folder.
            raise
    finally:
        os.close(descriptor)


def exchange(first: str, second: str) -> bool:
    """Swap two local folders in one step. Returns False where the system cannot do that."""
    names = os.fsencode(first), os.fsencode(second)
    here, swap = -100, 2  # AT_FDCWD, and RENAME_EXCHANGE or RENAME_SWAP
    if sys.platform == "darwin":
        return ctypes.CDLL(None).renamex_np(*names, swap) == 0
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(here, names[0], here, names[1], swap) == 0

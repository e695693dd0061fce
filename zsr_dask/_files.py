"""Files on a disk or on S3: how S3 is reached and waited for, and writes that survive a crash."""

import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

import dask
import fsspec
from dask.utils import parse_timedelta
from fsspec.implementations.local import LocalFileSystem

# The names that `partial_name` gives.
PARTIAL = r".+\.[0-9a-f]{8}\.partial"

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

    # botocore counts tries, which end in a second if refused and in minutes if ignored.
    session = AioSession()
    session.register("before-parameter-build.s3", start_clock)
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


def partial_name(final: str) -> str:
    """A new name beside `final`, for what will replace it when it is complete."""
    return f"{final}.{uuid4().hex[:8]}.partial"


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
    partial = Path(partial_name(final))
    make_folder(partial.parent)
    try:
        with partial.open("wb") as file:
            yield file
        sync([partial])
        partial.replace(final)
        sync([partial.parent])
    finally:
        partial.unlink(missing_ok=True)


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

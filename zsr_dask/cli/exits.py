"""What an error means to whoever ran the command: a message, and a code to act on."""

import sys
from concurrent.futures import CancelledError

from distributed import KilledWorker
from distributed.comm.core import CommClosedError

from zsr_dask._files import S3_ADVICE, is_busy
from zsr_dask.io.store.repository import BusyStoreError

CHECK_FAILED, BAD_INPUT, UNREACHABLE, WORKERS_KILLED = 1, 2, 3, 4


def explain(error: BaseException) -> tuple[int, str] | None:
    """The exit code and the message, or None for an error that only a traceback explains."""
    if isinstance(error, KilledWorker):
        return WORKERS_KILLED, (
            f"One task was running on {error.allowed_failures + 1} workers in turn as they died, "
            "most likely for lack of memory. Give each worker more memory or fewer threads."
        )
    # Dask gives a plain OSError for a peer that has gone.
    gone = isinstance(error, OSError) and str(error).startswith("Timed out trying to connect")
    if gone or isinstance(error, CommClosedError | CancelledError):
        return UNREACHABLE, "The connection to the cluster was lost. Run the command again."
    if isinstance(error, BusyStoreError | ConnectionError | TimeoutError):
        return UNREACHABLE, str(error)
    if from_s3 := _explain_s3(error):
        return from_s3
    if isinstance(error, OSError | ValueError):
        return BAD_INPUT, str(error)
    return None


def _explain_s3(error: BaseException) -> tuple[int, str] | None:
    if isinstance(error, ImportError) and "s3fs" in str(error):
        return BAD_INPUT, "s3:// URLs need s3fs. Install zsr-dask with its s3 extra."
    boto = sys.modules.get("botocore.exceptions")
    if boto is None:
        return None
    if isinstance(error, boto.ConnectionError | boto.HTTPClientError):
        return UNREACHABLE, f"S3 did not answer: {error}. Check AWS_ENDPOINT_URL and the network."
    for cause in error, error.__cause__:
        if isinstance(cause, boto.ClientError):
            status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if is_busy(status):
                return UNREACHABLE, f"S3 is failing or busy: {error}. Run the command again."
    if any(isinstance(e, boto.BotoCoreError | boto.ClientError) for e in (error, error.__cause__)):
        return BAD_INPUT, f"S3 refused: {str(error).rstrip('.')}. {S3_ADVICE}"
    return None

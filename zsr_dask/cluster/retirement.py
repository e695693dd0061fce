"""A worker preload: on SIGTERM, hand results to the other workers before closing.

Dask's own handler closes at once, and what the worker held is then computed again. Use it as
`dask worker --no-nanny --preload zsr_dask.cluster.retirement`.
"""

import asyncio
import logging
import os
import signal
from types import FrameType

from distributed import Status, Worker

# Dask's logger, so that the lines stand among the worker's own.
logger = logging.getLogger("distributed.worker")


def dask_setup(worker: Worker) -> None:
    cancel_start, loop = signal.getsignal(signal.SIGTERM), asyncio.get_running_loop()

    def retire(number: int, frame: FrameType | None) -> None:
        if worker.status == Status.init:
            signal.signal(signal.SIGTERM, cancel_start)
            signal.raise_signal(number)
            return
        # Dask's handler cancels every coroutine. If one was closing the worker, as after the loss
        # of the scheduler, the others wait for ever for it to finish. So it is never called again.
        # A second signal is from someone who will not wait.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + number))
        # This also wakes the loop, which may be asleep with nothing to wait for.
        asyncio.run_coroutine_threadsafe(_leave(worker), loop)

    signal.signal(signal.SIGTERM, retire)


async def _leave(worker: Worker) -> None:
    """Hand over the results if the scheduler answers, and close. A close under way goes on."""
    logger.info("Leaving on SIGTERM.")
    try:
        await worker.close_gracefully(restart=False, reason="SIGTERM")
    except OSError as error:
        logger.warning("The scheduler did not answer, so nothing is handed over: %s", error)
    finally:
        await worker.close(reason="SIGTERM")

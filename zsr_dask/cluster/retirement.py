"""A worker preload: on SIGTERM, hand results to the other workers before closing.

Dask's own handler closes at once, and what the worker held is then computed again. Use it as
`dask worker --no-nanny --preload zsr_dask.cluster.retirement`.
"""

import signal
from types import FrameType

from distributed import Status, Worker


def dask_setup(worker: Worker) -> None:
    close_at_once = signal.getsignal(signal.SIGTERM)

    def retire(number: int, frame: FrameType | None) -> None:
        # A second signal is from someone who will not wait.
        signal.signal(signal.SIGTERM, close_at_once)
        if worker.status in (Status.running, Status.paused):
            worker.loop.add_callback(worker.close_gracefully, restart=False, reason="SIGTERM")
        else:
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, retire)

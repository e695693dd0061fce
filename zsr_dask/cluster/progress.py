"""Progress of a long job: a bar in a terminal or a notebook, log lines anywhere else."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

logger = logging.getLogger(__name__)

Advance = Callable[[int], None]


@contextmanager
def progress_bar(label: str, total: int, show: bool = True) -> Iterator[Advance]:
    """Yield a function to call with the number of steps just finished."""
    console = Console(stderr=True)
    if not show or total == 0:
        yield lambda steps: None
    elif console.is_jupyter:
        yield _throttled(total, 0.2, _notebook_bar(label, total))
    elif console.is_terminal:
        columns = TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn()
        with Progress(*columns, TimeElapsedColumn(), console=console, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total)
            yield lambda steps: bar.advance(task, steps)
    else:
        yield _throttled(total, 10, lambda done: logger.info("%s: %d/%d", label, done, total))


def _notebook_bar(label: str, total: int) -> Callable[[int], None]:
    # Plain HTML, because rich's live display needs ipywidgets, which many notebooks lack.
    from IPython.display import display

    def content(done: int) -> dict[str, str]:
        bar = f'<progress value="{done}" max="{total}"></progress>'
        return {
            "text/html": f"{escape(label)} {bar} {done}/{total}",
            "text/plain": f"{label} {done}/{total}",
        }

    handle = display(content(0), raw=True, display_id=True)
    return lambda done: handle.update(content(done), raw=True)


def _throttled(total: int, seconds: float, report: Callable[[int], None]) -> Advance:
    done, last = 0, time.monotonic()

    def advance(steps: int) -> None:
        nonlocal done, last
        done += steps
        if done == total or time.monotonic() - last >= seconds:
            report(done)
            last = time.monotonic()

    return advance

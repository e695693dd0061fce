"""Running solvers' programs in step, so that one pass over the batches serves them all."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zsr_dask.cluster.cache import BatchCache
from zsr_dask.solvers.blocks import Answer, Block, Program, Query, Scan, Selection, add, join

logger = logging.getLogger(__name__)

# How many batches' answers one task adds up.
FAN_IN = 4


@dataclass(frozen=True)
class _Pass:
    """Each selection of rows, with its scans by the number of their program."""

    scans: dict[Selection, dict[int, Scan]]


def run_in_step(cache: BatchCache, programs: Sequence[tuple[Selection, Program[Any]]]) -> list[Any]:
    """The result of each program on its own rows. A query's error is thrown into its program."""
    results: dict[int, Any] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(programs)))
    while True:
        queries = {}
        for number, reply in replies.items():
            program = programs[number][1]
            try:
                failed = isinstance(reply, Exception)
                queries[number] = program.throw(reply) if failed else program.send(reply)
            except StopIteration as stop:
                results[number] = stop.value
        if not queries:
            return [results[number] for number in range(len(programs))]
        replies = _one_pass(cache, queries, [selection for selection, _ in programs])


def _one_pass(
    cache: BatchCache, queries: dict[int, Query], selections: Sequence[Selection]
) -> dict[int, Any]:
    scans: dict[Selection, dict[int, Scan]] = defaultdict(dict)
    for number, query in queries.items():
        scans[selections[number]][number] = query.scan
    batches = cache.holding(np.concatenate([selection.targets for selection in scans]))
    logger.debug("A pass over %d batches for %d queries.", len(batches), len(queries))

    runner = cache.runner
    # As a task's result the queries reach each worker once, rather than once for every batch.
    asked = runner.submit(_ask, _Pass(dict(scans)))
    answers = cache.submit(_scan, batches, asked)
    additive = {number for number, query in queries.items() if query.additive}
    while additive and len(answers) > FAN_IN:
        starts = range(0, len(answers), FAN_IN)
        answers = [runner.submit(_merge, additive, answers[at : at + FAN_IN]) for at in starts]
    replies = [runner.submit(_reply, number, query, answers) for number, query in queries.items()]
    return dict(zip(queries, runner.gather(replies), strict=True))


def _ask(asked: _Pass) -> _Pass:
    return asked


def _scan(asked: _Pass, blocks: Sequence[Block]) -> dict[int, Answer | Exception]:
    answers: dict[int, Answer | Exception] = {}
    for selection, scans in asked.scans.items():
        if selected := selection.of(blocks):
            for number, scan in scans.items():
                try:
                    answers[number] = scan(selected)
                except Exception as error:
                    answers[number] = error
    return answers


def _answers_to(number: int, answers: list[dict[int, Any]]) -> list[Answer] | Exception:
    """One query's answers from the batches that it read, or the first of their errors."""
    own = [batch[number] for batch in answers if number in batch]
    return next((error for error in own if isinstance(error, Exception)), own)


def _merge(additive: set[int], answers: list[dict[int, Any]]) -> dict[int, Answer | Exception]:
    merged: dict[int, Answer | Exception] = {}
    for number in {number for batch in answers for number in batch}:
        own, combine = _answers_to(number, answers), add if number in additive else join
        merged[number] = own if isinstance(own, Exception) else combine(own)
    return merged


def _reply(number: int, query: Query, answers: list[dict[int, Any]]) -> Any:
    if isinstance(own := _answers_to(number, answers), Exception):
        return own
    try:
        return query.reply(own)
    except Exception as error:
        return error

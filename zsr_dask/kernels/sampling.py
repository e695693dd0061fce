"""A sample of rows that depends on neither their order nor how they are cut into blocks."""

import numpy as np


def distinct_sample(rows: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """Up to `count` distinct rows, at random. The columns should be near unit scale.

    A row's values decide its rank, so a sample of the parts' samples is the sample of the whole,
    and a smaller sample is the start of a larger one.

    >>> rows = np.random.default_rng(0).normal(size=(100, 2))
    >>> parts = np.vstack([distinct_sample(rows[40:], 5), distinct_sample(rows[:40], 5)])
    >>> np.array_equal(distinct_sample(parts, 5), distinct_sample(rows, 5))
    True
    """
    rng = np.random.default_rng(seed)
    # Unlike a hash of the bits, this barely moves when a value is rounded differently.
    rank = (rows @ rng.uniform(1e3, 2e3, rows.shape[1]) + rng.uniform()) % 1
    order = np.argsort(rank)
    wanted = count
    while True:
        first = rows[order[: (wanted := 4 * wanted)]]
        new = np.append(True, (np.abs(np.diff(first, axis=0)) > 1e-10).any(axis=1))
        if new.sum() >= count or len(first) == len(rows):
            return first[new[: len(first)]][:count]

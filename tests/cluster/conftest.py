from contextlib import contextmanager

import pytest


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr("zsr_dask.data.loading._LEAST_BYTES", 2**19)


@pytest.fixture
def after_fits(monkeypatch):
    """Call `after_fits(n, action)` to act once n fits have finished. Returns their tally."""

    def arrange(count, action):
        tally = []

        @contextmanager
        def bar(label, total, show):
            def advance(steps):
                for _ in range(steps if label != "Reading" else 0):
                    tally.append(label)
                    if len(tally) == count:
                        action()

            yield advance

        monkeypatch.setattr("zsr_dask.training.fitting.progress_bar", bar)
        return tally

    return arrange

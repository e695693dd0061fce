"""The accuracy study: six methods, tuned and scored on the paper's artificial data."""

from collections.abc import Sequence

from distributed import Client

from zsr_dask.data.synthetic import artificial_problem
from zsr_dask.models.paper import PAPER_GRID, paper_models
from zsr_dask.selection.compare import compare
from zsr_dask.selection.comparison import Comparison

FAMILIES = "R", "S"
TARGETS: Sequence[int] = (5, 10, 50, 100)
SIDE: Sequence[int] = (5, 15, 25)


def accuracy_study(
    loss: str,
    standardize: bool,
    seed: int,
    targets: Sequence[int],
    side: Sequence[int],
    client: Client | None,
    checkpoint: str | None,
) -> dict[str, Comparison]:
    """A comparison for each family. A data set's name holds its numbers of targets and of s."""
    problems = {
        # A seed for each, since the rank tests take the data sets to be independent.
        f"{family} {m}×{a_s}": artificial_problem(
            family, m, a_s, seed=int(f"{seed}{number}{m:06}{a_s:06}")
        )
        for m in targets
        for a_s in side
        for number, family in enumerate(FAMILIES)
    }
    models = paper_models(loss=loss, standardize=standardize)
    whole = compare(models, problems, PAPER_GRID, client=client, checkpoint=checkpoint)
    errors, folds = whole.relative_mse, whole.folds
    assert folds is not None
    return {
        family: Comparison(
            errors[errors.index.str.startswith(family)],
            folds[folds["problem"].str.startswith(family)],
        )
        for family in FAMILIES
    }

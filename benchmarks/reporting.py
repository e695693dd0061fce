"""Scores and a report of many rows, which must stay on the workers."""

from pathlib import Path

import zsr_dask as zsr
from benchmarks.common import Figures, cluster, peak_megabytes, stored, timed, worker_megabytes
from benchmarks.scale import TEN_YEARS


def reporting(folder: Path) -> Figures:
    """Scores, then the report, of 100 million rows with a_x = 2, on two workers of 2 GB."""
    problem = stored(folder, 1140, TEN_YEARS, a_x=2, a_s=4)
    with cluster(2, "2GB") as client:
        result = zsr.cross_validate(zsr.DSIL(loss="squared"), problem, client=client)
        figures = {"client and scheduler MB before": peak_megabytes()}
        figures["scores seconds"] = timed(lambda: result.scores(client=client))[0]
        figures["report seconds"] = timed(
            lambda: result.report(folder / "report.html", client=client)
        )[0]
        figures["worker MB"] = worker_megabytes(client)
    return figures | {"client and scheduler MB": peak_megabytes()}

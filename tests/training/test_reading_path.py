"""A newcomer can follow a fit: it runs through few of the package's files."""

import sys
from pathlib import Path

import zsr_dask as zsr

PACKAGE = Path(zsr.__file__).parent


def files_run(function):
    # The first call imports what it needs, and importing is not running.
    function()
    seen = set()
    sys.setprofile(lambda frame, *_: seen.add(frame.f_code.co_filename))
    try:
        function()
    finally:
        sys.setprofile(None)
    return sorted(
        Path(f).relative_to(PACKAGE).as_posix() for f in seen if PACKAGE in Path(f).parents
    )


def test_a_squared_loss_fit_runs_through_at_most_19_files():
    data = zsr.synthetic_network(n_targets=4, days=21)
    problem = zsr.Problem(data, "NO2", ["wind_speed"], ["traffic"])
    model = zsr.DSIL(loss="squared", side_scale=1.0)
    files = files_run(lambda: model.fit(problem, progress=False))
    assert "solvers/least_squares.py" in files
    assert len(files) <= 19, files

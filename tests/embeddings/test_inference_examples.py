import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("script", "ours"),
    [("filter_after_monitor.py", "kernel filter"), ("fill_gaps.py", "neighbours then time")],
)
def test_an_example_beats_its_simple_rivals(script, ours, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    error, *rivals = (
        next(float(line.split()[-1]) for line in lines if name in line)
        for name in (ours, "persistence", "inverse-distance weighting")
    )
    assert 0 < error < min(rivals)

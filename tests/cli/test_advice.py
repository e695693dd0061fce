"""A command's errors name its own options, and never the library's keywords."""

import pytest
import typer
from typer.testing import CliRunner

from zsr_dask.cli import app
from zsr_dask.cli.advice import in_words_of

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize(
    ("command", "advice", "reworded"),
    [
        ("ingest", "Pass encoding='cp1252' or clock=.", "Pass --encoding cp1252 or --clock."),
        ("verify", "Name it with encoding='cp1252', 'utf-16' or 'big5'.", ""),
        ("verify", "If so, pass encoding=, or save it as UTF-8.", "If so, save it as UTF-8."),
        ("verify", "Add it with --append.", ""),
        ("predict", "Run zsr ingest with --append.", "Run zsr ingest with --append."),
        (
            "predict",
            "Give them, as in predict(sites, readings=data).",
            "Give them, as in --readings.",
        ),
        ("report", "Pass coordinates=('x', 'y').", "Pass --coordinates x y."),
        ("ingest", "Fill it, or use data.drop_sel(target=[...]).", "Fill it."),
        ("ingest", "Pass valid_range={'NO 2': (None, 9)}.", "Pass --valid-range 'NO 2=,9'."),
        ("ingest", "Pass missing=['; rm x'].", "Pass --missing '; rm x'."),
        ("ingest", "Pass dayfirst=False (--monthfirst).", "Pass --monthfirst."),
        ("ingest", "It has 'step=1' in step=1/a.csv.", "It has 'step=1' in step=1/a.csv."),
        ("evaluate", "Use ZeroShotKFold(time_block='1D').", 'Use time_block = "1D".'),
    ],
)
def test_advice_is_in_the_commands_words(command, advice, reworded):
    found = in_words_of(f"It failed. {advice}", COMMANDS[command].params, {"time_block"})
    assert found == f"It failed. {reworded}".strip()


def test_every_command_rewords_its_errors(small_store):
    words = ["check-stations", str(small_store), "NO2", "--min-change", "-1"]
    assert str(CliRunner().invoke(app, words).exception).startswith("--min-change must be")
    assert len({type(command) for command in COMMANDS.values()}) == 1

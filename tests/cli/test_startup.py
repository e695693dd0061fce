"""A command imports and starts only what it needs."""

import subprocess
import sys
from inspect import signature

import pytest
import typer
from typer.testing import CliRunner

import zsr_dask as zsr
from zsr_dask.cli import app, connect
from zsr_dask.io.ingest.agencies import SOURCES

COMMANDS = typer.main.get_command(app).commands


def _run(code):
    return subprocess.check_output([sys.executable, "-c", code], encoding="utf-8")


def _imported_by(*arguments):
    call = f"app({list(map(str, arguments))}, standalone_mode=False)"
    return set(
        _run(f"import sys; from zsr_dask.cli import app; {call}; print(*sys.modules)").split()
    )


@pytest.mark.system
def test_help_imports_no_numerical_library():
    assert not _imported_by("ingest", "--help") & {"numpy", "dask", "fsspec"}


@pytest.mark.system
def test_info_imports_no_model(small_store):
    imported = _imported_by("info", small_store)
    assert "icechunk" in imported
    assert not imported & {"zsr_dask.models", "zsr_dask.training", "sklearn", "matplotlib"}


@pytest.mark.system
def test_a_loader_alone_knows_every_class_that_a_file_can_name():
    code = """
import importlib, pkgutil, zsr_dask as zsr
from zsr_dask._archive import _CLASSES
from zsr_dask.training.estimator import ESTIMATORS
known = lambda: {*_CLASSES, *ESTIMATORS}
zsr.load_model; for_models = known()
zsr.load_result; for_results = known()
for module in pkgutil.walk_packages(zsr.__path__, "zsr_dask."):
    importlib.import_module(module.name)
of_results = ("zsr_dask.analysis", "zsr_dask.evaluation")
others = {name for name, cls in _CLASSES.items() if cls.__module__.startswith(of_results)}
print(*(known() - others - for_models), *(known() - for_results))
"""
    assert _run(code).split() == []


def test_every_listed_name_is_there():
    assert {"DSIL", "open_store", "embeddings"} <= set(dir(zsr))
    assert all(getattr(zsr, name) for name in zsr.__all__)
    assert not hasattr(zsr, "nothing")


@pytest.mark.parametrize("command", [[], ["ingest"], ["fit"]])
def test_a_flag_shows_no_type(command):
    text = CliRunner().invoke(app, [*command, "--help"]).output
    assert "Show this message" in text
    assert "bool" not in text.lower()


def test_what_the_help_spells_out_is_what_the_api_has():
    ingest, report = ({one.name: one for one in COMMANDS[c].params} for c in ["ingest", "report"])
    assert ingest["source"].help.endswith(f": {', '.join(SOURCES)}.")
    for option, function in [
        (ingest["min_coverage"], zsr.ingest),
        (report["level"], zsr.CrossValidationResult.report),
    ]:
        assert option.default == signature(function).parameters[option.name].default


@pytest.mark.parametrize(
    ("small", "options", "starts"),
    [(10**9, [], False), (10**9, ["--workers", "1"], True), (100, [], True)],
)
def test_small_data_starts_no_cluster_unless_asked(
    small_store, tmp_path, monkeypatch, small, options, starts
):
    def refuse(**_):
        raise RuntimeError("a cluster")

    monkeypatch.setattr(connect, "LocalCluster", refuse)
    monkeypatch.setattr(connect, "_SMALL_BYTES", small)
    rows = [f"a,2021-01-01 {hour:02}:00Z,{hour}" for hour in range(24)]
    (tmp_path / "a.csv").write_text("\n".join(["station,time,NO2", *rows]))
    for words in ["verify", small_store], ["ingest", tmp_path / "a.csv", tmp_path / "a.zarr"]:
        result = CliRunner().invoke(app, [*map(str, words), *options])
        assert repr(result.exception) == ("RuntimeError('a cluster')" if starts else "None")

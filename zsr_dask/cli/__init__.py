"""The `zsr` command.

So that help comes at once, the commands' modules import only typer and `options` at their tops.
Each command imports what it needs as it runs.
"""

import gc
import io
import logging
import os
import signal
import sys
import threading
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from zsr_dask import __version__
from zsr_dask.cli import (
    assessing,
    comparing,
    complying,
    demo,
    describing,
    diagnosing,
    doctor,
    exposing,
    ingesting,
    modelling,
    network,
    pruning,
    reporting,
    stores,
    updating,
)
from zsr_dask.cli.advice import in_words_of

# How long the command may take to tidy up after SIGTERM. Kubernetes allows 30 seconds.
_GRACE_SECONDS = 10


class _Command(TyperCommand):
    """Its help shows no type beside a flag, which takes no value. Its messages name its options."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _bare_flags(super().get_params(ctx))

    def invoke(self, ctx: Any) -> Any:
        show = warnings.showwarning

        def show_reworded(message: Warning | str, *details: Any, **more: Any) -> None:
            if isinstance(message, UserWarning):
                message.args = (self._reworded(str(message), ctx),)
            show(message, *details, **more)

        warnings.showwarning = show_reworded
        try:
            return super().invoke(ctx)
        except (OSError, ValueError) as error:
            if error.args == (str(error),):
                error.args = (self._reworded(str(error), ctx),)
            raise
        finally:
            warnings.showwarning = show

    def _reworded(self, message: str, ctx: Any) -> str:
        if not any(str(value).lower().endswith(".toml") for value in ctx.params.values()):
            return in_words_of(message, self.params)
        from zsr_dask.cli.experiment import setting_names

        return in_words_of(message, self.params, setting_names())


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _bare_flags(super().get_params(ctx))


def _bare_flags(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


app = typer.Typer(
    cls=_Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
_COMMANDS: list[Any] = [
    demo.demo,
    assessing.assess,
    ingesting.ingest,
    stores.info,
    stores.verify,
    pruning.prune,
    network.check_stations,
    complying.compliance,
    describing.describe,
    modelling.evaluate,
    reporting.report,
    diagnosing.diagnose,
    modelling.fit,
    modelling.predict,
    exposing.exposure,
    exposing.representativeness,
    exposing.draw,
    updating.update,
    updating.summary,
    updating.fill,
    network.rank_sites,
    network.redundancy,
    comparing.compare,
    comparing.reproduce,
    doctor.doctor,
]
for _command in _COMMANDS:
    app.command(cls=_Command)(_command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"zsr-dask {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Say what runs, and why.")
    ] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Predict hourly readings at a site that has never had a monitor."""
    logging.getLogger("zsr_dask").setLevel(logging.INFO if verbose else logging.WARNING)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def _stop_on_signal(number: int, _: object) -> None:
    """End the command, soon, even if one of its threads is waiting for a server."""
    deadline = threading.Timer(_GRACE_SECONDS, os._exit, [128 + number])
    deadline.daemon = True
    deadline.start()
    sys.exit(128 + number)


def main() -> None:
    """Run the command. A foreseen error exits with a message and a code, not a traceback."""
    logging.getLogger("zsr_dask").addHandler(logging.StreamHandler())
    for always in "cluster.progress", "cluster.checkpoint", "evaluation.steps":
        logging.getLogger(f"zsr_dask.{always}").setLevel(logging.INFO)
    warnings.showwarning = _show_warning
    # Windows gives a pipe its own code page, which cannot spell every station's name.
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # A container's first process ignores SIGTERM unless it has a handler.
    signal.signal(signal.SIGTERM, _stop_on_signal)
    try:
        app()
    except Exception as error:
        from zsr_dask.cli.exits import explain

        if (explained := explain(error)) is None:
            raise
        code, message = explained
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(code)
    finally:
        # Searching all that is imported for garbage at exit takes half a second.
        gc.freeze()

"""The `zsr` command."""

import logging
import sys
import warnings
from typing import Annotated, Any

import typer

from zsr_dask import __version__
from zsr_dask.cli import comparing, demo, modelling, stores

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS: list[Any] = [
    demo.demo,
    stores.ingest,
    stores.info,
    stores.verify,
    modelling.evaluate,
    modelling.fit,
    modelling.predict,
    comparing.compare,
    comparing.reproduce,
]
for _command in _COMMANDS:
    app.command()(_command)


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


def main() -> None:
    """Run the command. Bad input exits with 2 and a message rather than a traceback."""
    logging.getLogger("zsr_dask").addHandler(logging.StreamHandler())
    logging.getLogger("zsr_dask.cluster.progress").setLevel(logging.INFO)
    warnings.showwarning = _show_warning
    try:
        app()
    except (OSError, ValueError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)

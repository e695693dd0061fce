"""The options that several commands share."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

Scheduler = Annotated[
    str | None,
    typer.Option(
        envvar="DASK_SCHEDULER_ADDRESS",
        help="Address of a Dask scheduler. Without it the work is done on this machine.",
    ),
]
Workers = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="Worker processes to start: by default one per core, or none for small data. "
        "With --scheduler, the workers to wait for.",
    ),
]
Threshold = Annotated[
    list[str] | None,
    typer.Option(
        help="A limit to give the chance of exceeding: 200, or with several outputs NO2=200. "
        "May be repeated."
    ),
]
Period = Annotated[
    str,
    typer.Option(
        help="The limit's period: hour, day, max8h (the daily maximum 8-hour mean), month or year."
    ),
]
SiteColumn = Annotated[str, typer.Option(help="The site table's column of names.")]
Crs = Annotated[
    str | None,
    typer.Option(help="The projection of the sites' eastings, or of a grid, such as EPSG:27700."),
]
Encoding = Annotated[
    str | None, typer.Option(help="The text encoding of the tables, such as cp1252.")
]
ExperimentFile = Annotated[Path, typer.Argument(help="The experiment's TOML file.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
CheckpointFolder = Annotated[
    str | None,
    typer.Option(help="Keep finished work here, to resume. Experiments may share one folder."),
]


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of options, each field of which is an option to the user."""
    groups: dict[str, Any] = {}
    parameters: list[Parameter] = []
    for name, parameter in signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    flat = Signature([parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters])
    run.__signature__ = flat  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def check_output(path: str, overwrite: bool, endings: tuple[str, ...] = ("",)) -> None:
    """Refuse an output now that would be refused after the long work."""
    from zsr_dask._files import filesystem
    from zsr_dask.io.export import check_folder

    if not path.rstrip("/").lower().endswith(endings):
        raise ValueError(f"Cannot tell the format of {path}: end it in {' or '.join(endings)}.")
    check_folder(path)
    files, name = filesystem(path)
    if files.exists(name) and not overwrite:
        raise FileExistsError(f"{path} already exists. Pass --overwrite, or choose another path.")

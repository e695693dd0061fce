"""The command that looks for faulty stations."""

from typing import Annotated

import typer

from zsr_dask.cli.options import Overwrite, Scheduler, Workers, check_output


def check_stations(
    store: Annotated[str, typer.Argument(help="A store of the stations' readings.")],
    variables: Annotated[list[str], typer.Argument(help="What to check, such as NO2.")],
    min_change: Annotated[
        float, typer.Option(help="The least step or drift to report: 0.15 is 15%.")
    ] = 0.15,
    table: Annotated[str | None, typer.Option(help="Write every station to this .csv.")] = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Name the stations whose readings have stepped, drifted or stuck."""
    from zsr_dask._archive import write_whole
    from zsr_dask.analysis import faults
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.cli.tables import print_table
    from zsr_dask.data.problem import Problem
    from zsr_dask.io.export import as_text
    from zsr_dask.io.store import open_store

    if table:
        check_output(table, overwrite, (".csv",))
    problem = Problem(open_store(store), variables)
    with connect_for(problem.data[variables].nbytes, scheduler, workers) as client:
        found = faults.check_stations(problem, min_change=min_change, client=client).reset_index()
    for name, own in found.groupby("output", sort=False):
        checked = (own["fault"] != "unchecked").sum()
        typer.echo(f"{name}: {own['suspect'].sum()} of {checked} stations checked are suspect.")
    if len(suspects := found[found["suspect"]]):
        shown = suspects[["output", "target", "fault", "stuck"]].assign(
            since=suspects["since"].dt.strftime("%Y-%m-%d %H:%M"),
            until=suspects["until"].dt.strftime("%Y-%m-%d %H:%M").fillna(""),
            change=suspects["change"].map("{:+.0%}".format, na_action="ignore").fillna(""),
        )
        print_table(shown.rename(columns={"since": "since (UTC)", "stuck": "stuck readings"}))
    if table:
        found[["output", "target"]] = found[["output", "target"]].map(as_text)
        write_whole(table, found.to_csv(index=False).encode())
        typer.echo(f"Wrote {table}.")

"""The commands that look after a network: its faulty stations, and which to open or close."""

from typing import Annotated, Any

import typer

from zsr_dask.cli.options import (
    Crs,
    Encoding,
    Overwrite,
    Scheduler,
    SiteColumn,
    Workers,
    check_output,
)

_Model = Annotated[str, typer.Argument(help="An AutoDSIL or DSIL that `zsr fit` saved.")]
_Table = Annotated[str | None, typer.Option(help="Write the whole table to this .csv.")]
_Readings = Annotated[
    str | None,
    typer.Option(help="For NetworkReadings: a store, in which a station with no value is closed."),
]


def check_stations(
    store: Annotated[str, typer.Argument(help="A store of the stations' readings.")],
    variables: Annotated[list[str], typer.Argument(help="What to check, such as NO2.")],
    min_change: Annotated[
        float, typer.Option(help="The least step or drift to report: 0.15 is 15%.")
    ] = 0.15,
    table: _Table = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Name the stations whose readings have stepped, drifted or stuck."""
    from zsr_dask.analysis import faults
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.cli.tables import print_table, write_table
    from zsr_dask.data.problem import Problem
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
    write_table(found, table)


def rank_sites(
    model: _Model,
    candidates: Annotated[
        str, typer.Argument(help="A table, layer or store of the sites to pick.")
    ],
    count: Annotated[int, typer.Option("--count", "-n", min=1, help="How many to pick.")] = 3,
    weights: Annotated[
        str | None, typer.Option(help="The candidates' column of how much each counts, as people.")
    ] = None,
    site_column: SiteColumn = "station",
    crs: Crs = None,
    encoding: Encoding = None,
    readings: _Readings = None,
    table: _Table = None,
    overwrite: Overwrite = False,
) -> None:
    """Pick the sites whose monitors would most reduce the uncertainty at all of them."""
    from zsr_dask.cli.experiment import spelt_as
    from zsr_dask.cli.predicting import read_sites, with_side
    from zsr_dask.cli.tables import print_table, write_table
    from zsr_dask.io import sites as site_files
    from zsr_dask.io.store import open_store

    if table:
        check_output(table, overwrite, (".csv",))
    fitted, network = load_with_effect(model), open_store(readings) if readings else None
    sites = read_sites(candidates, site_column, fitted, crs, encoding)
    sites = with_side(sites, [], [], fitted, is_map=False)
    if weights and weights not in sites:
        options: Any = {"site_column": site_column, "crs": crs, "encoding": encoding}
        given = site_files.read_sites(candidates, **options, side=[weights], need_positions=False)
        sites = sites.assign(spelt_as(given, [weights]).drop_vars(list(sites), errors="ignore"))
    found = fitted.rank_sites(sites, count, weights=weights, readings=network).reset_index()
    print_table(found.assign(reduction=found["reduction"].map("{:.1%}".format)))
    write_table(found, table)


def redundancy(
    model: _Model, readings: _Readings = None, table: _Table = None, overwrite: Overwrite = False
) -> None:
    """Say what is lost by closing each station, the least missed first."""
    from zsr_dask.cli.tables import print_table, write_table
    from zsr_dask.io.store import open_store

    if table:
        check_output(table, overwrite, (".csv",))
    found = load_with_effect(model).redundancy(readings=open_store(readings) if readings else None)
    print_table(found.reset_index())
    write_table(found.reset_index(), table)


def load_with_effect(path: str) -> Any:
    """A saved model, which must be of a kind that has a station effect."""
    from zsr_dask.models.saving import load_model
    from zsr_dask.stations.effect import NO_EFFECT

    if not hasattr(model := load_model(path), "rank_sites"):
        raise ValueError(NO_EFFECT)
    return model

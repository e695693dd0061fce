"""The commands that teach a model new measurements, say what it has learned, and fill gaps."""

from typing import Annotated, Any

import typer

from zsr_dask.cli.network import load_with_effect
from zsr_dask.cli.options import (
    Crs,
    Encoding,
    Overwrite,
    Scheduler,
    SiteColumn,
    Workers,
    check_output,
)


def update(
    model: Annotated[str, typer.Argument(help="An AutoDSIL or DSIL that `zsr fit` saved.")],
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="[SITES] UPDATED",
            help="A store of the campaign's readings or, with --means, a site table, unless the "
            "means describe their sites. For a model with one value for each site, a table with "
            "those values. Then where to save the updated model.",
        ),
    ],
    means: Annotated[
        str | None,
        typer.Option(help="A table of means: a row for each site and period, or a column each."),
    ] = None,
    uncertainty: Annotated[
        float, typer.Option(help="The relative error of instruments that state none, such as 0.2.")
    ] = 0.0,
    cross_validate: Annotated[
        bool,
        typer.Option("--cross-validate", help="Hold out the means' sites, to show their worth."),
    ] = False,
    weather: Annotated[
        str | None, typer.Option(help="A store of stations' weather, or a grid's .nc file.")
    ] = None,
    readings: Annotated[
        str | None, typer.Option(help="The network's store, if --weather is not it.")
    ] = None,
    site_column: SiteColumn = "station",
    dayfirst: Annotated[
        bool | None, typer.Option("--dayfirst/--monthfirst", help="Order in 01/02/2020.")
    ] = None,
    crs: Crs = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Teach a model a short campaign at new sites, or the means that diffusion tubes give."""
    from zsr_dask.cli import predicting
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.cli.tables import print_table
    from zsr_dask.report.places import bias_in_words

    if len(paths) not in ((1, 2) if means else (2,)):
        raise ValueError(
            "Give the sites, or --means that describe them, and then the file to write."
        )
    if cross_validate and not means:
        raise ValueError("--cross-validate holds out the sites of a table. Give it with --means.")
    check_output(updated := paths[-1], overwrite)
    fitted = load_with_effect(model)
    if len(paths) == 2:
        has_values = predicting.is_timeless(fitted) and not means
        measured = predicting.outputs(fitted) if has_values else []
        data = predicting.read_sites(paths[0], site_column, fitted, crs, encoding, measured)
    else:
        data = described_in(str(means), fitted, dayfirst, encoding)
    data = predicting.with_side(data, [], [], fitted, is_map=False)
    network = None
    if weather or readings:
        data, network = predicting.with_stores(data, weather, readings, fitted, history=True)
    options: Any = {"readings": network, "uncertainty": uncertainty, "dayfirst": dayfirst}
    options["encoding"] = encoding or "utf-8"
    with connect_for(predicting.size(data, network), scheduler, workers):
        taught = fitted.update(data, means, **options)
        taught.save(updated)
        for before, after in zip(fitted._each_output, taught._each_output, strict=True):
            learned = after.summary()
            for _, bias in learned.biases.iloc[len(before.summary().biases) :].iterrows():
                typer.echo(f"{learned.output}: {bias_in_words(bias, learned.units)}")
        typer.echo(f"Saved {updated}, which has learned from these sites about all others.")
        if cross_validate:
            print_table(fitted.cross_validate_means(data, means, **options).reset_index())


def described_in(means: str, model: Any, dayfirst: bool | None, encoding: str | None) -> Any:
    """The sites that a table of means describes."""
    from zsr_dask.io.ingest.means import read_means

    inputs = [one._state.inputs for one in model._each_output]
    coordinates = inputs[0].network.coordinates if inputs[0].network else ("lon", "lat")
    read = read_means(
        means,
        {str(one.y): one.units.get(str(one.y), "") for one in inputs},
        describe=sorted({*inputs[0].side, *coordinates}),
        dayfirst=dayfirst,
        encoding=encoding or "utf-8",
    )
    if read.sites is None:
        raise ValueError(f"{means} does not describe its sites. Give a site table too.")
    return read.sites


def summary(
    model: Annotated[str, typer.Argument(help="An AutoDSIL or DSIL that `zsr fit` saved.")],
    level: Annotated[float, typer.Option(help="The level of the trend's intervals.")] = 0.9,
) -> None:
    """Say what a model has learned: what sets sites apart, the tubes' bias, and the trend."""
    from zsr_dask._checks import check_level
    from zsr_dask.cli.tables import print_table

    check_level(level)
    for number, fitted in enumerate(load_with_effect(model)._each_output):
        typer.echo("\n" * bool(number) + str(fitted.summary()))
        if fitted._state.inputs.timeless:
            continue
        try:
            trend = fitted.trend(level).to_dataframe()
        except ValueError as error:
            typer.echo(f"\n{error}")
            continue
        typer.echo(
            "\nThe network's level by month, with the weather and the seasons removed, and its "
            f"{100 * level:g}% interval:"
        )
        print_table(trend.set_axis(trend.index.strftime("%Y-%m")).reset_index(names="month"))


def fill(
    model: Annotated[str, typer.Argument(help="An AutoDSIL or DSIL that `zsr fit` saved.")],
    store: Annotated[str, typer.Argument(help="A store of the stations' readings and weather.")],
    output: Annotated[str, typer.Argument(help="What to write: .csv, .parquet, .nc or .zarr.")],
    level: Annotated[float, typer.Option(help="The level of the intervals.")] = 0.9,
    readings: Annotated[
        str | None, typer.Option(help="The network's store, if STORE is only a part of it.")
    ] = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Write the stations' records with their gaps filled. The store stays as it is."""
    from zsr_dask.cli import predicting
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.io.export import write_predictions
    from zsr_dask.io.store import open_store
    from zsr_dask.models.saving import load_model

    check_output(output, overwrite, (".csv", ".parquet", ".nc", ".zarr"))
    if not hasattr(fitted := load_model(model), "fill"):
        raise ValueError(f"A {type(fitted).__name__} fills no gaps. Fit AutoDSIL or DSIL.")
    data, network = open_store(store), open_store(readings) if readings else None
    with connect_for(predicting.size(data, network), scheduler, workers) as client:
        filled = fitted.fill(data, level, readings=network)
        write_predictions(filled, output, overwrite=overwrite, client=client)
    typer.echo(f"Wrote {', '.join(map(str, filled))} at {len(data.target):,} stations to {output}.")

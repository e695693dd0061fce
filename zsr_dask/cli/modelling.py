"""The commands that evaluate, fit and apply a model."""

from typing import Annotated, Any

import typer

from zsr_dask.cli.options import (
    CheckpointFolder,
    Crs,
    Encoding,
    ExperimentFile,
    Overwrite,
    Scheduler,
    Threshold,
    Workers,
    check_output,
)


def evaluate(
    experiment: ExperimentFile,
    predictions: Annotated[
        str | None, typer.Option(help="Write the out-of-fold predictions to this .csv or .zarr.")
    ] = None,
    save: Annotated[
        str | None, typer.Option(help="Save the result here, for `zsr report` or load_result.")
    ] = None,
    overwrite: Overwrite = False,
    checkpoint: CheckpointFolder = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Estimate the error at unmonitored sites, by nested cross-validation."""
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.cli.experiment import read_experiment, run_experiment
    from zsr_dask.io.export import write_predictions

    given = read_experiment(experiment, checkpoint)
    if predictions:
        check_output(predictions, overwrite, (".csv", ".zarr"))
    if save:
        check_output(save, overwrite)
    with connect_for(given.nbytes, scheduler, workers) as client:
        result = run_experiment(given, client)
        if save:
            result.save(save, client=client)
        if predictions:
            write_predictions(result.predictions, predictions, overwrite=overwrite, client=client)


def fit(
    experiment: ExperimentFile,
    model: Annotated[str, typer.Argument(help="Where to save the model, such as no2.zsr.")],
    intervals: Annotated[
        bool, typer.Option("--intervals", help="Calibrate prediction intervals as well.")
    ] = False,
    overwrite: Overwrite = False,
    checkpoint: CheckpointFolder = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Choose the grid's best parameters, train on every station, and save the model."""
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.cli.experiment import read_experiment
    from zsr_dask.cli.tables import print_table
    from zsr_dask.evaluation.validation import search
    from zsr_dask.training.calibration import calibrate
    from zsr_dask.training.search import describe

    given = read_experiment(experiment, checkpoint)
    check_output(model, overwrite)
    with connect_for(given.nbytes, scheduler, workers) as client:
        if given.grid or (given.model._tunes_itself and not given.problem._inputs.timeless):
            kept = given.checkpoint_of("fit")
            found = search(
                given.model, given.problem, given.grid, given.cv, client, checkpoint=kept
            )
            tuning = found.tuning if given.grid else found.tuning.nsmallest(10, "relative_mse")
            print_table(tuning)
            typer.echo(f"\nChose {describe(found.best_params)}.")
            fitted = found.best_model
        else:
            fitted = given.model.fit(given.problem, client=client)
        if intervals:
            fitted = calibrate(fitted, given.problem, given.cv, client)
    fitted.save(model)
    typer.echo(f"Trained on {fitted.n_rows_:,} rows and saved {model}.")


def _option(panel: str, help: str) -> Any:
    return typer.Option(help=help, rich_help_panel=panel)


def predict(
    model: Annotated[str, typer.Argument(help="A model that `zsr fit` saved.")],
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SITES] OUTPUT",
            help="A site table, a GIS layer or a store, unless --grid is given. Then what to "
            "write: .csv, .parquet, .gpkg, .geojson, .zarr, .nc or .tif.",
        ),
    ] = None,
    grid: Annotated[
        str | None, _option("Sites", "Map this area: WEST,SOUTH,EAST,NORTH, or a file of polygons.")
    ] = None,
    resolution: Annotated[
        float, _option("Sites", "The side of a cell: in metres in a projection, else in degrees.")
    ] = 0.05,
    crs: Crs = None,
    encoding: Encoding = None,
    site_column: Annotated[str, _option("Sites", "The site table's column of names.")] = "station",
    side: Annotated[
        list[str] | None,
        _option("Sites", "NAME=FILE.tif, or NAME=VALUE for every site. Repeatable."),
    ] = None,
    classes: Annotated[
        list[str] | None, _option("Sites", "As --side, for a raster of categories.")
    ] = None,
    layer: Annotated[
        list[str] | None,
        _option("Sites", "NAME=FILE, for a layer of the model's that has moved. Repeatable."),
    ] = None,
    weather: Annotated[
        str | None, _option("Weather", "A store of stations' weather, or a grid's .nc file.")
    ] = None,
    readings: Annotated[
        str | None, _option("Weather", "The network's store, if --weather is not it.")
    ] = None,
    accumulated: Annotated[
        str | None,
        _option("Weather", "What a grid's totals are over: hour, step, day, forecast or none."),
    ] = None,
    start: Annotated[
        str | None, _option("Weather", "The first year, month or day, as 2024 or 2024-03-01.")
    ] = None,
    end: Annotated[str | None, _option("Weather", "The last, which is included.")] = None,
    period: Annotated[
        str | None,
        _option("Values", "hour, day, max8h (the daily maximum 8-hour mean), month or year."),
    ] = None,
    level: Annotated[
        float | None, _option("Values", "Add intervals of this level, such as 0.9.")
    ] = None,
    threshold: Threshold = None,
    counts: Annotated[
        str | None,
        _option("Values", "Write each site's expected exceedances here. OUTPUT may be left out."),
    ] = None,
    overwrite: Overwrite = False,
    checkpoint: CheckpointFolder = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Predict at some sites or over a map: values, intervals and chances of exceeding a limit."""
    from zsr_dask._checks import check_level
    from zsr_dask.cli import exceeding, predicting
    from zsr_dask.cli.connect import connect_for
    from zsr_dask.data.periods import check_period
    from zsr_dask.io.export import ENDINGS, check_predictions, write_predictions
    from zsr_dask.models.saving import load_model

    paths = paths or []
    outputs = paths if grid else paths[1:]
    if len(outputs) > 1 or not (grid or paths) or not (outputs or counts):
        raise ValueError("Give either the sites or --grid, and then the file to write.")
    output = next(iter(outputs), None)
    span, thresholds = predicting.Span.read(start, end), exceeding.read_thresholds(threshold)
    if counts and thresholds is None:
        raise ValueError("--counts is for a limit. Give it with --threshold.")
    if counts == output:
        raise ValueError("--counts needs a file of its own.")
    for path in filter(None, [output, counts]):
        check_output(path, overwrite, ENDINGS)
    check_period(period, None)
    if level is not None:
        check_level(level)
    if thresholds is not None:
        period = period or "hour"
    fitted = load_model(model)
    timed = not predicting.is_timeless(fitted)
    if not timed and (weather or readings or start or end or counts):
        raise ValueError(
            "The model has one value for each site, and no time. Leave out --weather, --readings, "
            "--start, --end and --counts."
        )

    if grid:
        sites = predicting.read_grid(grid, resolution, crs)
    else:
        sites = predicting.read_sites(paths[0], site_column, fitted, crs, encoding)
    for path in filter(None, [output, counts]):
        check_predictions(path, sites, overwrite=overwrite)
    sites = predicting.with_side(sites, side or [], classes or [], fitted, bool(grid))
    given = predicting.open_stores(sites, weather, readings, fitted)
    given |= {"layers": predicting.read_layers(layer), "accumulated": accumulated}
    times = 1
    if timed:
        sites = span.with_times(sites, given["weather"], fitted, accumulated)
        span.check(sites, fitted, period)
        times = span.count(sites, fitted, period)
    bands = times * predicting.variable_count(fitted, level, thresholds, period) + 1
    if output:
        check_predictions(output, sites, times, bands, overwrite=overwrite)

    with connect_for(predicting.size(sites, given["readings"]), scheduler, workers) as client:
        resumable, found = given | {"checkpoint": checkpoint}, None
        if output:
            found = predicting.values(fitted, sites, level, thresholds, period, resumable)
            found = span.of(found, sites.get_index("time"), period) if timed else found
            if thresholds is not None and found.nbytes <= 8 * exceeding.HELD:
                found = found.compute(scheduler=client)
            write_predictions(found, output, overwrite=overwrite, client=client)
            times = found.sizes.get("time", 1)
            where = (
                f"{found.sizes['target']:,} sites"
                + timed * f" × {times:,} time{'s' * (times != 1)}"
            )
            typer.echo(f"Wrote {', '.join(map(str, found))} at {where} to {output}.")
        if thresholds is None or not timed:
            return
        total = (sites if found is None else found).sizes["target"]
        if found is not None:
            found = found if counts else found.isel(target=slice(exceeding.SHOWN_SITES))
            table = exceeding.counts_of_chances(found)
            sites = sites.isel(target=sites.get_index("target").isin(found.get_index("target")))
        if found is None or level:
            options = resumable if counts else given | {"progress": False}
            question = thresholds, str(period), level, span.marks(sites, fitted), options
            counted = exceeding.counts_of_model(fitted, sites, *question)
            table = counted if found is None else counted.assign(table.data_vars)
        exceeding.tell_counts(table, total, counts, client, overwrite)

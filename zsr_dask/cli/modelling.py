"""The commands that evaluate, fit and apply a model."""

from typing import Annotated

import typer

from zsr_dask.cli.options import (
    CheckpointFolder,
    ExperimentFile,
    Overwrite,
    Period,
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
        if given.grid or given.model._tunes_itself:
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


def predict(
    model: Annotated[str, typer.Argument(help="A model that `zsr fit` saved.")],
    store: Annotated[str, typer.Argument(help="A store of the sites' weather and descriptions.")],
    output: Annotated[str, typer.Argument(help="A .csv file or a .zarr folder to write.")],
    level: Annotated[
        float | None, typer.Option(help="Add intervals of this level, such as 0.9.")
    ] = None,
    threshold: Threshold = None,
    period: Period = "hour",
    counts: Annotated[
        str | None, typer.Option(help="Write each site's expected exceedances to this .csv.")
    ] = None,
    readings: Annotated[
        str | None, typer.Option(help="The network's store, for a model with NetworkReadings.")
    ] = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Predict at every site and hour of a store, or give the chance of exceeding a limit."""
    import xarray as xr

    from zsr_dask.cli.connect import connect_for
    from zsr_dask.cli.exceeding import chances, read_thresholds, tell_counts
    from zsr_dask.io.export import write_predictions
    from zsr_dask.io.store import open_store
    from zsr_dask.models.saving import load_model

    check_output(output, overwrite, (".csv", ".zarr"))
    thresholds = read_thresholds(threshold)
    if thresholds is None and (counts or period != "hour"):
        raise ValueError("--period and --counts are for a limit. Give it with --threshold.")
    if thresholds is not None and level is not None:
        raise ValueError("--threshold writes probabilities, which have no intervals. Drop --level.")
    if counts:
        if counts == output:
            raise ValueError("--counts needs a file of its own.")
        check_output(counts, overwrite, (".csv",))
    fitted, sites = load_model(model), open_store(store)
    network = open_store(readings) if readings else None
    nbytes = sum(data.nbytes for data in (sites, network) if data is not None)
    with connect_for(nbytes, scheduler, workers) as client:
        if thresholds is not None:
            predictions = chances(fitted, sites, thresholds, period, network, client)
        elif level is None:
            predictions = fitted.predict(sites, readings=network)
        else:
            predictions = fitted.predict_interval(sites, level, readings=network)
        write_predictions(predictions, output, overwrite=overwrite, client=client)
        names = [predictions.name] if isinstance(predictions, xr.DataArray) else list(predictions)
        size = f"{predictions.sizes['target']:,} sites × {predictions.sizes['time']:,} times"
        typer.echo(f"Wrote {', '.join(map(str, names))} at {size} to {output}.")
        if thresholds is not None:
            tell_counts(predictions, counts, client)

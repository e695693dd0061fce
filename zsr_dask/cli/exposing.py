"""The commands that look at many sites together: joint draws, exposure and stations' areas."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from zsr_dask.cli.options import (
    Crs,
    Encoding,
    Overwrite,
    Scheduler,
    SiteColumn,
    Workers,
    check_output,
    grouped,
)

if TYPE_CHECKING:
    import xarray as xr

_Model = Annotated[str, typer.Argument(help="An AutoDSIL or DSIL that `zsr fit` saved.")]
_Sites = Annotated[
    str | None, typer.Argument(help="A site table, a GIS layer or a store, unless --grid is given.")
]
_Weights = Annotated[str | None, typer.Option(help="The column that counts people.")]
_WeightsFrom = Annotated[
    str | None, typer.Option(help="Polygons, points or a raster of people, to bring to the cells.")
]
_Table = Annotated[str | None, typer.Option(help="Write the whole table to this .csv.")]
_Year = Annotated[int | None, typer.Option(help="The one year of the weather to use.")]


@dataclass(frozen=True)
class CellOptions:
    """The options of a map's cells."""

    grid: Annotated[
        str | None,
        typer.Option(help="The cells of WEST,SOUTH,EAST,NORTH, or of a file of polygons."),
    ] = None
    resolution: Annotated[
        float, typer.Option(help="The side of a cell: in metres in a projection, else in degrees.")
    ] = 0.05
    classes: Annotated[
        list[str] | None, typer.Option(help="As --side, for a raster of categories.")
    ] = None


@dataclass(frozen=True)
class SiteOptions:
    """The options that give a model's sites their description and weather, as in `zsr predict`."""

    crs: Crs = None
    site_column: SiteColumn = "station"
    encoding: Encoding = None
    side: Annotated[
        list[str] | None,
        typer.Option(help="NAME=FILE.tif, or NAME=VALUE for every site. Repeatable."),
    ] = None
    layer: Annotated[
        list[str] | None,
        typer.Option(help="NAME=FILE, for a layer of the model's that has moved. Repeatable."),
    ] = None
    weather: Annotated[
        str | None, typer.Option(help="A store of stations' weather, or a grid's .nc file.")
    ] = None
    readings: Annotated[
        str | None, typer.Option(help="The network's store, if --weather is not it.")
    ] = None
    accumulated: Annotated[
        str | None,
        typer.Option(help="What a grid's totals are over: hour, step, day, forecast or none."),
    ] = None
    scheduler: Scheduler = None
    workers: Workers = None

    def _read(
        self, path: str | None, cells: CellOptions, fitted: Any, columns: list[str]
    ) -> "xr.Dataset":
        from zsr_dask.cli import predicting
        from zsr_dask.cli.experiment import spelt_as
        from zsr_dask.io.sites import read_sites

        if cells.grid and not path:
            sites = predicting.read_grid(cells.grid, cells.resolution, self.crs)
        elif path and not cells.grid:
            sites = predicting.read_sites(path, self.site_column, fitted, self.crs, self.encoding)
            if wanted := [name for name in columns if name not in sites.variables]:
                how: Any = {"site_column": self.site_column, "encoding": self.encoding}
                more = read_sites(path, **how, crs=self.crs, side=wanted, need_positions=False)
                sites = sites.assign(spelt_as(more, wanted).drop_vars(list(sites), errors="ignore"))
        else:
            raise ValueError("Give either the sites or --grid.")
        side, classes = self.side or [], cells.classes or []
        return predicting.with_side(sites, side, classes, fitted, bool(cells.grid))

    @contextmanager
    def opened(
        self,
        model: str,
        path: str | None,
        cells: CellOptions,
        start: object,
        end: object,
        period: str | None,
        columns: list[str],
    ) -> Iterator[tuple[Any, "xr.Dataset", dict[str, Any]]]:
        """The model, the sites with these further columns, and the keywords for its methods.

        Any cluster runs meanwhile. The dates must hold a whole `period`, if one is given.
        """
        from zsr_dask.cli import predicting
        from zsr_dask.cli.connect import connect_for
        from zsr_dask.cli.network import load_with_effect

        span = predicting.Span.read(*(None if one is None else str(one) for one in (start, end)))
        fitted = load_with_effect(model)
        timed = not predicting.is_timeless(fitted)
        if not timed and (self.weather or self.readings or start or end):
            raise ValueError(
                "The model has one value for each site, and no time. Leave out the weather, the "
                "readings and any dates."
            )
        sites = self._read(path, cells, fitted, columns)
        given = predicting.open_stores(sites, self.weather, self.readings, fitted)
        given |= {"layers": predicting.read_layers(self.layer), "accumulated": self.accumulated}
        if timed:
            sites = span.with_times(sites, given["weather"], fitted, self.accumulated)
            span.check(sites, fitted, period)
        with connect_for(predicting.size(sites, given["readings"]), self.scheduler, self.workers):
            yield fitted, sites, given


def _with_people(
    sites: "xr.Dataset", weights: str | None, path: str | None
) -> tuple["xr.Dataset", str | None]:
    """The sites with the people of any layer, and the name of their weights."""
    from zsr_dask.io.counts import count_in_cells
    from zsr_dask.io.layers import Layer

    if path is None:
        return sites, weights
    # The model may read a descriptor that has the column's own name.
    people = count_in_cells(sites, Layer(path, weight=weights))
    return sites.assign({"counted people": people.variable}), "counted people"


@grouped
def draw(
    model: _Model,
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="[SITES] OUTPUT",
            help="A site table, a GIS layer or a store, unless --grid is given. Then what to "
            "write, in any format of `zsr predict`.",
        ),
    ],
    count: Annotated[int, typer.Option("--count", "-n", min=1, help="How many to draw.")] = 100,
    period: Annotated[str, typer.Option(help="hour, day, max8h, month or year.")] = "year",
    seed: Annotated[int, typer.Option(min=0, help="Another seed gives other draws.")] = 0,
    *,
    cells: CellOptions,
    options: SiteOptions,
    start: Annotated[str | None, typer.Option(help="The first year, month or day.")] = None,
    end: Annotated[str | None, typer.Option(help="The last, which is included.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw maps that could each be the true one, to carry their errors into your own sums."""
    import xarray as xr

    from zsr_dask.cli.predicting import Span
    from zsr_dask.io.export import ENDINGS, check_predictions, write_predictions

    if len(paths) != (1 if cells.grid else 2):
        raise ValueError("Give either the sites or --grid, and then the file to write.")
    check_output(output := paths[-1], overwrite, ENDINGS)
    sites = None if cells.grid else paths[0]
    with options.opened(model, sites, cells, start, end, period, []) as (fitted, places, given):
        check_predictions(output, places, overwrite=overwrite)
        drawn = fitted.draw(places, count, period, seed, **given)
    if isinstance(drawn, xr.DataArray):
        drawn = drawn.to_dataset().assign_attrs(drawn.attrs)
    if "time" in drawn.dims:
        drawn = Span.read(start, end).of(drawn, places.get_index("time"), period)
    write_predictions(drawn.transpose(..., "draw"), output, overwrite=overwrite)
    typer.echo(f"Wrote {count:,} draws at {drawn.sizes['target']:,} sites to {output}.")


@grouped
def exposure(
    model: _Model,
    sites: _Sites = None,
    weights: _Weights = None,
    weights_from: _WeightsFrom = None,
    zones: Annotated[str | None, typer.Option(help="The column that names the zones.")] = None,
    zones_from: Annotated[
        str | None, typer.Option(help="Polygons that have that column, if the sites do not.")
    ] = None,
    threshold: Annotated[
        list[str] | None,
        typer.Option(help="An annual limit: 20, or with several outputs NO2=20. Repeatable."),
    ] = None,
    level: Annotated[float, typer.Option(help="The intervals' level.")] = 0.9,
    *,
    cells: CellOptions,
    options: SiteOptions,
    year: _Year = None,
    table: _Table = None,
    overwrite: Overwrite = False,
) -> None:
    """Say what each zone's people breathe in a year, and how many live above a limit."""
    from zsr_dask.cli.exceeding import read_thresholds
    from zsr_dask.cli.tables import print_table, write_table
    from zsr_dask.io.counts import count_in_cells
    from zsr_dask.io.layers import Layer, describe_sites

    if table:
        check_output(table, overwrite, (".csv",))
    if zones_from and not zones:
        raise ValueError("Say which column of --zones-from names the zones, with --zones.")
    thresholds, named = read_thresholds(threshold), [(weights, weights_from), (zones, zones_from)]
    columns = [name for name, path in named if name and not path]
    with options.opened(model, sites, cells, year, year, "year", columns) as (
        fitted,
        places,
        given,
    ):
        if weights_from and zones_from:
            people = Layer(weights_from, weight=weights)
            split = count_in_cells(places, people, Layer(zones_from, value=zones))
            rows = fitted.exposure(places, split, None, thresholds, level, **given)
            rows = rows.rename_axis([*rows.index.names[:-1], zones])
        else:
            places, weights = _with_people(places, weights, weights_from)
            if zones_from:
                (names,) = describe_sites(places, Layer(zones_from, value=zones)).values()
                places = places.assign({zones: names.variable})
            rows = fitted.exposure(places, weights, zones, thresholds, level, **given)
    if year and "year" in rows.index.names[:-1]:
        # The model looked back on the years before it.
        rows = rows.xs(year, level="year")
    print_table(rows := rows.reset_index())
    write_table(rows, table)


@grouped
def representativeness(
    model: _Model,
    sites: _Sites = None,
    weights: _Weights = None,
    weights_from: _WeightsFrom = None,
    tolerance: Annotated[
        float, typer.Option(help="The share by which a cell's mean may differ from a station's.")
    ] = 0.15,
    least: Annotated[
        float | None,
        typer.Option(help="The difference that is always allowed: by default the EU's draft."),
    ] = None,
    output: Annotated[
        str | None, typer.Option(help="Which output to look at, if the model has several.")
    ] = None,
    *,
    cells: CellOptions,
    options: SiteOptions,
    year: _Year = None,
    table: _Table = None,
    map_file: Annotated[
        str | None,
        typer.Option("--map", help="Write each cell's mean, and how many stations represent it."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Say how much area and how many people each station represents, and what none does."""
    from zsr_dask._checks import check_choice
    from zsr_dask.cli.predicting import outputs
    from zsr_dask.cli.tables import print_table, write_table
    from zsr_dask.io.export import ENDINGS, check_predictions, write_predictions

    for path, endings in (table, (".csv",)), (map_file, ENDINGS):
        if path:
            check_output(path, overwrite, endings)
    columns = [] if weights_from else [weights or "people"]
    with options.opened(model, sites, cells, year, year, "year", columns) as (
        fitted,
        places,
        given,
    ):
        names = outputs(fitted)
        if output or len(names) > 1:
            check_choice("--output", output, names)
        if map_file:
            check_predictions(map_file, places, overwrite=overwrite)
        places, weights = _with_people(places, weights, weights_from)
        single = fitted._each_output[names.index(output) if output else 0]
        areas = single.representativeness(
            places, weights, tolerance=tolerance, least=least, **given
        )
    amounts = [name for name in ("area", "people") if name in areas]
    rows = areas[["mean", "lower", "upper", *amounts]].to_dataframe()
    rows.loc["no station", amounts] = [areas[f"unrepresented_{name}"].item() for name in amounts]
    print_table(rows := rows.reset_index())
    write_table(rows, table)
    if map_file:
        mapped = areas[["prediction"]].assign(stations=areas["represents"].sum("station"))
        write_predictions(mapped, map_file, overwrite=overwrite)
        typer.echo(f"Wrote {map_file}.")

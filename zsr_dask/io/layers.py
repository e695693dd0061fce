"""Side information from GIS layers: what lies around each site, and at it."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from dask.utils import format_bytes
from distributed import Client
from distributed.system import MEMORY_LIMIT

from zsr_dask._checks import check_numbers, listed, listing, unknown_name, warn
from zsr_dask.cluster.executor import (
    Advance,
    Executor,
    check_visible,
    current_client,
    open_executor,
    progress_bar,
)
from zsr_dask.io.cells import Cells
from zsr_dask.io.fetching import local_file
from zsr_dask.io.gis import WGS84, read_crs
from zsr_dask.io.layer_files import (
    Raster,
    Shapes,
    class_name,
    east_of,
    read_frame,
    read_raster,
    read_shapes,
    reproject,
)
from zsr_dask.io.rasters import maps_library
from zsr_dask.io.sites import read_sites
from zsr_dask.io.store.repository import is_remote
from zsr_dask.io.surroundings import Neighbourhood, measure, zones_of

SCALES = (15, 50, 150, 500, 1500)
# The attribute in which a descriptor says how it was made, and the version of that text.
RECORD, _FORMAT = "layer", 1
_FURTHEST = 50_000
_FILL_THE_GAP = "Fill the gap in the layer, or leave those sites out."


@dataclass(frozen=True, eq=False)
class Layer:
    """A GIS layer, and what `describe_sites` is to take from it. It needs the `maps` extra.

    Around a site, lines give their length, points their number, polygons their share of the area,
    and a raster its mean.

    Parameters
    ----------
    source
        Lines, points, polygons or a raster, in any projection: a GeoDataFrame, a file that GDAL
        reads, or a table with the columns lon and lat, easting and northing, or x and y. A file
        may be on S3.
    classes
        The column of kinds, such as of road, or True for a raster of them. Each kind is described
        apart. A raster with a colour table holds classes unless this is False.
    weight
        The column of amounts. A line's length is multiplied by it, as by its traffic. A point's or
        a polygon's amount, such as its people, is summed. True for a raster of amounts per pixel.
    scales
        Distances in metres, over each of which the weights fall by a factor of e. By default 15,
        50, 150, 500 and 1,500, less any under half a raster's pixel.
    radii
        The radii of plain circles, in metres. They replace the default scales.
    value
        The column to read at the site itself, from the polygon that holds it or the nearest line
        or point. True for a raster. With no other option, this is all that the layer gives.
    groups
        Classes to join, as in {"major": ["motorway", "trunk"]}. The others are left out.
    name
        What the descriptors' names begin with. By default the file's name.
    bounds
        The (west, south, east, north) in degrees that the layer covers, if not its bounding box.
    crs, encoding
        The projection and the text's encoding, if the source does not say them.
    sublayer
        Which of a file's several layers or bands to read: a name, or a band's number from 1.
    """

    source: Any
    classes: str | bool | None = None
    weight: str | bool | None = None
    _: KW_ONLY
    scales: Sequence[float] | None = None
    radii: Sequence[float] | None = None
    value: str | bool | None = None
    groups: Mapping[str, Any] | None = None
    name: str | None = None
    bounds: Sequence[float] | None = None
    crs: Any = None
    encoding: str | None = None
    sublayer: str | int | None = None

    def __post_init__(self) -> None:
        is_frame = isinstance(self.source, pd.DataFrame) and hasattr(self.source, "geometry")
        if not (is_frame or isinstance(self.source, str | os.PathLike)):
            raise ValueError(
                f"A layer's source is a path or a GeoDataFrame, not a {type(self.source).__name__}."
            )
        for option in "classes", "weight", "value":
            if not isinstance(given := getattr(self, option), str | bool | None):
                raise ValueError(f"{option} names one column, or is True, not {given!r}.")
        for option in "scales", "radii":
            if distances := listed(getattr(self, option)):
                check_numbers(distances, f"{option} (in metres)", 1, _FURTHEST)
        if self.groups is not None:
            lists = self.groups.values() if isinstance(self.groups, Mapping) else []
            if not self.classes or not lists or not all(map(listed, lists)):
                raise ValueError(
                    "groups needs classes=, and lists the classes of each group, as in "
                    "{'major': ['motorway', 'trunk']}."
                )
            members = Counter(name for names in (self._groups or {}).values() for name in names)
            if twice := [name for name, count in members.items() if count > 1]:
                raise ValueError(f"A class can be in one group only, unlike {listing(twice)}.")
        if self.bounds is not None:
            edges = check_numbers(self.bounds, "bounds (in degrees)", -360, 360)
            if edges.shape != (4,) or (edges[:2] >= edges[2:]).any():
                raise ValueError(f"bounds must be (west, south, east, north), not {self.bounds!r}.")

    @property
    def _groups(self) -> dict[str, list[str]] | None:
        if self.groups is None:
            return None
        return {
            str(group): list(dict.fromkeys(map(class_name, listed(members))))
            for group, members in self.groups.items()
        }

    @property
    def _location(self) -> str | None:
        if isinstance(self.source, pd.DataFrame):
            return None
        source = os.fspath(self.source)
        return source if is_remote(source) else str(Path(source).expanduser().absolute())


def read_content(layer: Layer, amounts: bool = False) -> Shapes | Raster:
    """What a layer holds. With `amounts`, a raster is of amounts whatever its options say."""
    path, frame = layer._location, layer.source
    options = {role: getattr(layer, role) for role in ("classes", "weight", "value")}
    columns = {role: name for role, name in options.items() if isinstance(name, str)}
    if path is not None:
        if not (file := local_file(path)).exists():
            raise FileNotFoundError(f"There is no file {layer.source} on this machine.")
        frame = read_frame(file, layer.sublayer, list(columns.values()), layer.crs, layer.encoding)
        if frame is None:
            if columns:
                raise ValueError(
                    f"{path} holds no shapes, and so no columns. For a raster, give "
                    f"{min(columns)}=True."
                )
            if layer.classes and layer.weight:
                raise ValueError(f"{path} holds either classes or amounts. Give one of the two.")
            classes = None if layer.classes is None else bool(layer.classes)
            amounts = amounts or bool(layer.weight)
            return read_raster(path, layer.sublayer, layer.crs, classes, layer._groups, amounts)
    label = str(path or f"The layer {layer.name or 'in a GeoDataFrame'}")
    if unnamed := [role for role, given in options.items() if given is True]:
        raise ValueError(f"{label} holds shapes, so {unnamed[0]} must name one of its columns.")
    return read_shapes(frame, label, layer.crs, columns, layer._groups)


def layer_name(layer: Layer, content: Shapes | Raster) -> str:
    """The name that was given, or else that of the sublayer, the file or the kind of shape."""
    sublayer = layer.sublayer if isinstance(layer.sublayer, str) else None
    file = layer._location and re.sub(r"(\.[a-zA-Z]\w*)+$", "", Path(layer._location).name)
    return _word(layer.name or sublayer or file or content.kind)


def _word(text: Any) -> str:
    """Text as part of a name that any file format can hold."""
    return re.sub(r"[^\w.+-]+", "_", str(text)).strip("_")


class _Descriptor(NamedTuple):
    """One variable. With no neighbourhood it is the value at the site."""

    name: str
    around: Neighbourhood | None
    class_number: int
    attrs: dict[str, str]


class _Plan(NamedTuple):
    """A layer with every default filled in, what it holds, and the variables to make of it."""

    layer: Layer
    content: Shapes | Raster
    descriptors: list[_Descriptor]


def _plan(layer: Layer, content: Shapes | Raster) -> _Plan:
    scales = layer.scales
    only_value = layer.value and not (layer.classes or layer.weight)
    if scales is None and layer.radii is None and not only_value:
        finest = content.pixel / 2.1 if isinstance(content, Raster) else 0
        scales = [scale for scale in SCALES if scale >= finest] or SCALES[-1:]
    scales, radii = ([*dict.fromkeys(map(float, listed(d)))] for d in (scales, layer.radii))
    layer = replace(layer, name=layer_name(layer, content), scales=scales, radii=radii)
    neighbourhoods = [Neighbourhood(metres, False) for metres in scales]
    neighbourhoods += [Neighbourhood(metres, True) for metres in radii]
    weight = layer.weight if isinstance(layer.weight, str) else ""
    what, units = _quantity(layer, content)
    descriptors = []
    for number, kind in enumerate(content.class_names):
        for around in neighbourhoods:
            metres = f"{around.metres:g}"
            size = f"within_{metres}m" if around.circle else f"{metres}m"
            name = "_".join(filter(None, map(_word, [layer.name, weight, kind, size])))
            where = f"within {metres} m" if around.circle else f"at a scale of {metres} m"
            subject = f"{layer.name}, class {kind}" if kind else layer.name
            attrs = {"long_name": f"{subject}: {what} {where}", "units": units}
            descriptors.append(_Descriptor(name, around, number, attrs))
    if layer.value:
        name = f"{layer.name}_{_word(layer.value)}" if layer.value is not True else str(layer.name)
        attrs = {"long_name": f"{name} at the site"}
        attrs |= {"units": content.units} if isinstance(content, Raster) and content.units else {}
        descriptors.append(_Descriptor(name, None, 0, attrs))
    if not descriptors:
        raise ValueError(f"The layer {layer.name!r} needs scales, radii or a value.")
    for descriptor in descriptors:
        descriptor.attrs[RECORD] = _record(layer, content, descriptor.name)
    return _Plan(layer, content, descriptors)


def _quantity(layer: Layer, content: Shapes | Raster) -> tuple[str, str]:
    """What a layer gives around a site, and its units."""
    if isinstance(content, Raster):
        if content.codes is not None:
            return "share of the area", "1"
        return "sum" if layer.weight else "mean", content.units or "1"
    if content.kind == "lines":
        return (
            (f"length × {layer.weight}", f"{layer.weight} m") if layer.weight else ("length", "m")
        )
    if layer.weight:
        return f"sum of {layer.weight}", str(layer.weight)
    return "number" if content.kind == "points" else "share of the area", "1"


def _record(layer: Layer, content: Shapes | Raster, variable: str) -> str:
    options = {field.name: getattr(layer, field.name) for field in fields(layer)[1:]}
    options |= {
        "groups": layer._groups,
        "bounds": None if layer.bounds is None else list(map(float, layer.bounds)),
        "crs": layer.crs and read_crs(layer.crs).to_string(),
    }
    record = {
        "format": _FORMAT,
        "variable": variable,
        "source": layer._location,
        "digest": content.digest,
        "options": {key: value for key, value in options.items() if value is not None},
    }
    return json.dumps(record, ensure_ascii=False)


def describe_sites(
    sites: Any,
    layers: Layer | Sequence[Layer],
    *,
    site_column: str = "station",
    coordinates: Sequence[str] | None = None,
    crs: Any = None,
    client: Client | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Side information from GIS layers: the roads, land cover or people around each site.

    A site outside a layer's bounding box, or where a raster has no data, is refused by name. Such
    a cell of `grid_sites` is left empty. Gaps between shapes count as nothing.

    Parameters
    ----------
    sites, site_column, coordinates, crs
        A site table, a GIS layer, or a Dataset such as a store or a grid. Then the columns of names
        and of positions, if they are not the usual ones, and the projection of any eastings.
    layers
        One `Layer` or several.

    Returns
    -------
    xarray.Dataset
        Over `target`, to merge with the sites. A name says the layer, any weight and class, and
        the scale, as `roads_motorway_50m` does, or the radius, as `roads_within_100m` does. Each
        variable's attribute `layer` says how it was made, so that a model can do the same again.

    Examples
    --------
    >>> import geopandas, shapely
    >>> roads = geopandas.GeoDataFrame(geometry=[shapely.LineString([(4, 51), (5, 52)])], crs=4326)
    >>> sites = pd.DataFrame({"station": ["Alder"], "lon": [4.5], "lat": [51.5]})
    >>> described = describe_sites(sites, Layer(roads, name="roads", radii=[100]))
    >>> round(described.roads_within_100m.item(), -1)
    200.0
    """
    given = [layers] if isinstance(layers, Layer | pd.DataFrame | os.PathLike) else listed(layers)
    if not given:
        raise ValueError("Give at least one Layer.")
    places = read_sites(sites, site_column=site_column, coordinates=coordinates, crs=crs, side=[])
    chosen = [layer if isinstance(layer, Layer) else Layer(layer) for layer in given]
    plans = [_plan(layer, read_content(layer)) for layer in chosen]
    described = _describe(places, plans, client, progress, Cells.named(places) is not None)
    for plan in plans:
        if len(values := described[plan.descriptors[0].name].values) and pd.isna(values).all():
            name = plan.layer.name
            warn(f"The layer {name!r} covers none of these cells, so they are left empty.")
    return described


@dataclass(frozen=True, eq=False)
class RecordedLayers:
    """The layers that some descriptors came from, read once to describe other sites alike.

    `variables` has the name under which each descriptor was made.
    """

    plans: list[_Plan]
    variables: dict[str, str]
    are_cells: bool

    @classmethod
    def read(
        cls, records: Mapping[str, str], sites: xr.Dataset, moved: Mapping[str, Any] | None = None
    ) -> "RecordedLayers":
        """For some or all of these sites, from each descriptor's attribute `layer`.

        `moved` gives a path or a GeoDataFrame for the name of each layer that is no longer where
        it was. A layer that has changed or gone is refused.
        """
        parsed = {name: _parse(text) for name, text in records.items()}
        by_layer: dict[str, list[dict[str, Any]]] = {}
        for record in parsed.values():
            by_layer.setdefault(json.dumps(record | {"variable": None}), []).append(record)
        names = {record["options"]["name"] for record in parsed.values()}
        if unknown := set(moved := moved or {}) - names:
            raise unknown_name("layer", min(unknown), sorted(names))
        return cls(
            [_recorded_plan(alike, moved) for alike in by_layer.values()],
            {name: record["variable"] for name, record in parsed.items()},
            Cells.named(read_sites(sites)) is not None,
        )

    def describe(
        self, sites: xr.Dataset, client: Client | None = None, progress: bool = True
    ) -> xr.Dataset:
        """The descriptors alone, which are empty at cells that a layer does not cover."""
        described = _describe(read_sites(sites), self.plans, client, progress, self.are_cells)
        return xr.Dataset({key: described[name] for key, name in self.variables.items()})

    def added_to(self, sites: xr.Dataset, progress: bool = True) -> tuple[xr.Dataset, np.ndarray]:
        """The sites that the layers cover, with their descriptors, and those sites' numbers."""
        columns = {name: one.variable for name, one in self.describe(sites, None, progress).items()}
        covered = np.flatnonzero(~np.any([pd.isna(one.values) for one in columns.values()], axis=0))
        return sites.assign(columns).isel(target=covered), covered


def _parse(text: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
        if record["format"] <= _FORMAT:
            return record
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{text[:60]!r} is not describe_sites' record of a layer.") from None
    raise ValueError("A later zsr-dask described these stations from their layers. Upgrade it.")


def _recorded_plan(records: list[dict[str, Any]], moved: Mapping[str, Any]) -> _Plan:
    """The plan for some variables of one layer, if it still holds what it did."""
    options, source = records[0]["options"], records[0]["source"]
    name = options["name"]
    advice = f"Give the path of the stations' layer under its name, {name!r}."
    if name not in moved and source is None:
        raise ValueError(f"The layer {name!r} was a GeoDataFrame, and is not saved. {advice}")
    if name not in moved and not (is_remote(source) or Path(source).exists()):
        raise ValueError(f"The layer {name!r} is no longer at {source}. {advice}")
    layer = Layer(moved.get(name, source), **options)
    if (content := read_content(layer)).digest != records[0]["digest"]:
        raise ValueError(
            f"The layer {name!r} in {layer._location or 'the GeoDataFrame'} has changed since the "
            f"stations were described. {advice} Or describe them again and refit the model."
        )
    plan, wanted = _plan(layer, content), {record["variable"] for record in records}
    return plan._replace(descriptors=[one for one in plan.descriptors if one.name in wanted])


def _describe(
    places: xr.Dataset, plans: list[_Plan], client: Client | None, progress: bool, are_cells: bool
) -> xr.Dataset:
    labels, degrees = places["target"].values, degrees_of(places)
    names = Counter(one.name.casefold() for plan in plans for one in plan.descriptors)
    if twice := [name for name, count in names.items() if count > 1]:
        raise ValueError(
            f"Two descriptors would be called {twice[0]!r}. Give each layer its own name=, or "
            "name its classes with groups=."
        )
    if (needed := 4 * len(names) * len(labels)) > MEMORY_LIMIT / 2:
        raise ValueError(
            f"{len(names):,} descriptors of {len(labels):,} sites need {format_bytes(needed)}, "
            "over half of this machine's memory. Join classes with groups=, or take fewer sites."
        )
    # Every refusal comes before the long work.
    at_sites = [_at_sites(plan, labels, degrees, are_cells) for plan in plans]
    client = current_client(client)
    for plan in plans:
        if client and isinstance(plan.content, Raster):
            check_visible(client, plan.content.path)
    total = sum(
        len(covered) * len({one.around for one in plan.descriptors} - {None})
        for plan, (covered, _) in zip(plans, at_sites, strict=True)
    )
    variables = {}
    with (
        open_executor(client) as executor,
        progress_bar("Describing", total, progress and len(labels) > 1000) as advance,
    ):
        for plan, (covered, values) in zip(plans, at_sites, strict=True):
            columns = _around_sites(plan, degrees, covered, executor, advance)
            for one in plan.descriptors:
                variables[one.name] = "target", columns.get(one.name, values), one.attrs
    return xr.Dataset(variables, {"target": labels})


def degrees_of(places: xr.Dataset) -> np.ndarray:
    """A row of longitude and latitude for each site."""
    return np.column_stack([places["lon"].values, places["lat"].values]).astype(float)


def _around_sites(
    plan: _Plan, degrees: np.ndarray, covered: np.ndarray, executor: Executor, advance: Advance
) -> dict[str, np.ndarray]:
    descriptors = [one for one in plan.descriptors if one.around]
    columns = {one.name: np.full(len(degrees), np.nan, np.float32) for one in descriptors}
    neighbourhoods = list(dict.fromkeys(one.around for one in descriptors if one.around))
    for zone in zones_of(degrees, covered):
        parts = measure(plan.content, bool(plan.layer.weight), zone, neighbourhoods, executor)
        for around, sites, values in parts:
            for one in descriptors:
                if one.around == around:
                    columns[one.name][sites] = values[one.class_number]
            advance(len(sites))
    return columns


def _at_sites(
    plan: _Plan, labels: np.ndarray, degrees: np.ndarray, are_cells: bool
) -> tuple[np.ndarray, Any]:
    """The numbers of the sites that a layer covers, and its value at every site if it is wanted."""
    layer, content = plan.layer, plan.content

    def refuse(lacking: np.ndarray, fault: str, advice: str) -> None:
        """Refuse sites by name. Cells are left empty."""
        if lacking.any() and not are_cells:
            names = listing(labels[lacking])
            raise ValueError(f"The layer {layer.name!r} {fault} {names}. {advice}")

    xy = reproject(degrees, WGS84, content.crs)
    if content.crs.is_geographic:
        xy = east_of(content.bounds[0], xy)
    if layer.bounds is None:
        # A site on the very edge must not fall off it by rounding.
        slack = 1e-7 if content.crs.is_geographic else 0.01
        covered = _within(xy, np.add(content.bounds, [-slack, -slack, slack, slack]))
    else:
        covered = _within(east_of(layer.bounds[0], degrees), np.asarray(layer.bounds))
    refuse(
        ~covered,
        "does not reach",
        "Use a larger layer, give the area that it covers as bounds=, or check that lon and lat "
        "are not swapped.",
    )
    values: Any = None
    if isinstance(content, Raster):
        values = content.at(np.where(covered[:, None], xy, np.nan))
        covered = ~np.isnan(values)
        refuse(~covered, "has no data at", _FILL_THE_GAP)
        if content.codes is not None:
            numbers = content.classes_of(values[covered])
            values = np.full(len(labels), None)
            values[covered] = np.array([*content.class_names, "none"], object)[numbers]
    elif content.values is not None and any(one.around is None for one in plan.descriptors):
        values = values_of_shapes(content, content.values, degrees, xy, np.flatnonzero(covered))
        refuse(pd.isna(values), f"has no {layer.value!r} at", _FILL_THE_GAP)
    return np.flatnonzero(covered), values


def _within(xy: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.asarray(((xy >= edges[:2]) & (xy <= edges[2:])).all(axis=1))


def values_of_shapes(
    content: Shapes, values: np.ndarray, degrees: np.ndarray, xy: np.ndarray, covered: np.ndarray
) -> np.ndarray:
    """The value of the first polygon that holds each site, or of the nearest line or point."""
    shapely, rows = maps_library("shapely"), np.full(len(xy), len(values))
    for zone in zones_of(degrees, covered):
        if content.kind != "polygons":
            # The nearest shape may be any of them.
            local = shapely.transform(
                content.shapes.to_numpy(), lambda at, crs=zone.crs: reproject(at, content.crs, crs)
            )
            tree = shapely.STRtree(np.where(np.isfinite(shapely.length(local)), local, None))
        for part in np.array_split(np.arange(len(zone.sites)), len(zone.sites) // 2**16 + 1):
            sites = zone.sites[part]
            if content.kind == "polygons":
                points = shapely.STRtree(shapely.points(xy[sites]))
                shape, site = points.query(content.shapes.to_numpy(), "intersects")
            else:
                site, shape = tree.query_nearest(shapely.points(zone.xy[part]))
            np.minimum.at(rows, sites[site], shape)
    if values.dtype.kind == "f":
        return np.append(values, np.nan)[rows]
    # Lying in no zone or district is a category too, but no number stands for it.
    words = np.full(len(xy), None)
    words[covered] = np.append(np.where(pd.isna(values), "none", values), "none")[rows[covered]]
    return words

"""Adding measurements to a fitted model, which then learns about all places again."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial import KDTree
from scipy.special import ndtri

from zsr_dask._checks import listing, unknown_name, warn
from zsr_dask.cluster.executor import one_blas_thread
from zsr_dask.data.features import hours_of
from zsr_dask.data.plausible import NOT_CODES
from zsr_dask.data.problem import as_grid, is_timeless
from zsr_dask.data.sites import SideEncoder, Sites, number_places
from zsr_dask.stations import campaigns, priors
from zsr_dask.stations.campaigns import Compared
from zsr_dask.stations.description import Description
from zsr_dask.stations.effect import Effect, EffectFit, effect_of
from zsr_dask.stations.measurements import READINGS, TUBES, MeasuredSites, Measurements
from zsr_dask.stations.places import Evidence, Places
from zsr_dask.stations.trend import MONTH, YEAR, Trend
from zsr_dask.training.fitted import FittedModel

# The most fits that `held_out_means` makes.
_FOLDS = 10


class Taught(NamedTuple):
    """A model that has room for some new measurements, and its evidence with them."""

    model: FittedModel
    evidence: Evidence

    def learn(self, kept: np.ndarray | slice = slice(None)) -> FittedModel:
        """The model once it has learned from the measurements, or from those marked in `kept`."""
        model, evidence = self.model, self.evidence
        evidence = replace(evidence, measurements=evidence.measurements[kept])
        sites = evidence.measured.sites[np.unique(evidence.measurements.site)]
        with one_blas_thread():
            places = Places.learn(evidence, Description.of(sites, model.encoder, model.inputs))
        return _with_effect(model, places=places)


def _with_effect(model: FittedModel, **changes: object) -> FittedModel:
    effect = replace(effect_of(model), **changes)  # type: ignore[type-var]
    return replace(model, fit=replace(model.fit, fit=effect))  # type: ignore[type-var]


def teach(
    model: FittedModel,
    data: xr.Dataset,
    means: pd.DataFrame | None,
    readings: xr.Dataset | None,
    uncertainty: float,
) -> Taught | None:
    """One output's model with the new measurements in `means`, or else in `data`, if there are any.

    `uncertainty` is the relative standard error of an instrument that states none.
    """
    model, y = _with_effect(model), str(model.inputs.y)
    if "time" in data.dims and not model.inputs.timeless:
        data = as_grid(data)
        model.check_resolution(data, ", with daily readings as means=table, a row for each day")
    # A Dataset that holds the network as well as the new sites supplies its own readings.
    network = as_grid(readings) if readings is not None else data if "time" in data.dims else None
    labels = data.get_index("target").astype(str)
    if means is not None:
        table = _rows_of(means.dropna(subset=y), model, labels, uncertainty)
    elif y not in data:
        raise ValueError(
            f"The data has no {y!r} to learn from. Add the campaign's readings to it, or give "
            "means over periods as means=table."
        )
    elif model.inputs.timeless:
        table = _lone_values(data, y, uncertainty)
    else:
        return _with_readings(model, data, network, uncertainty)
    if model.inputs.timeless and effect_of(model).ratio and (table["value"] <= 0).any():
        raise ValueError(
            f"A value of {y!r} is {table['value'].min():g}, and this model works in ratios, since "
            "all its sites were above 0. Correct the value, or refit with it among the sites."
        )
    described = table["site"] >= 0
    measured, numbers = np.unique(table["site"][described], return_inverse=True)
    table.loc[described, "site"] = numbers
    return _with_means(model, data.isel(target=measured), table, network) if len(table) else None


def _rows_of(
    means: pd.DataFrame, model: FittedModel, labels: pd.Index, uncertainty: float
) -> pd.DataFrame:
    """The means as `Compared.table` starts, with each `site` as a position among the labels.

    The site is -1 at a training station that is not among them, and `station` is then its number.
    """
    y, timeless, known = str(model.inputs.y), model.inputs.timeless, [*model.targets, *labels]
    names, spelt = means["target"], {label.casefold(): label for label in known}
    sites = names.where(names.isin(known), names.str.casefold().map(spelt))
    for name in names[sites.isna()]:
        raise unknown_name("site", name, labels)
    if not timeless and means["start"].isna().any():
        raise ValueError("The means need periods. Add columns 'start' and 'end'.")
    start, end = 0.0, 1.0
    if not timeless:
        start, end = (hours_of(pd.DatetimeIndex(means[name])) for name in ("start", "end"))  # type: ignore[assignment]
    stated = means["absolute_error"].fillna(
        means["relative_error"].fillna(uncertainty) * means[y].abs()
    )
    columns = {"site": labels.get_indexer(sites), "table": pd.factorize(means["table"])[0]}
    return pd.DataFrame(columns | {"start": start, "end": end}).assign(
        value=means[y].to_numpy(),
        stated=stated.to_numpy(),
        station=pd.Index(model.targets).get_indexer(sites),
    )


def _lone_values(data: xr.Dataset, y: str, uncertainty: float) -> pd.DataFrame:
    """As `_rows_of`, from a Dataset that has one value for each site."""
    values = data[y].isel(time=0) if is_timeless(data) else data[y]
    if values.dims != ("target",) or values.dtype.kind not in "iuf":
        raise ValueError(f"The model has no time, so {y!r} must hold one number for each site.")
    campaigns.refuse_bad_readings(y, values.to_numpy(), values.attrs.get(NOT_CODES, ()))
    table = pd.DataFrame({"site": range(len(values)), "value": values.to_numpy()}).dropna()
    return table.assign(
        table=READINGS, station=-1, start=0.0, end=1.0, stated=uncertainty * table["value"].abs()
    )


def _numbered(model: FittedModel, data: xr.Dataset) -> np.ndarray:
    """Each of a Dataset's targets' number among the measured sites, or -1."""
    return effect_of(model).places.measured.find(_sites(model, data))


def _sites(model: FittedModel, data: xr.Dataset) -> Sites:
    side = model.encoder.encode(model.side_table(data), np.arange(data.sizes["target"]))
    return model.inputs.sites(data, side)


def _with_sites(model: FittedModel, data: xr.Dataset) -> tuple[FittedModel, np.ndarray]:
    """The model with a Dataset's targets among its measured sites, and their numbers.

    A category that training never saw gets a column of its own.
    """
    table, places = model.side_table(data), effect_of(model).places
    categories = {
        name: known and tuple(sorted({*known, *map(str, table[name])}))
        for name, known in model.encoder.categories.items()
    }
    encoder = SideEncoder(categories, model.encoder.meridians)
    moved = pd.Index(encoder.names).get_indexer(model.encoder.names)
    widening = np.eye(len(encoder.names))[moved]
    model = replace(model, encoder=encoder, side=model.side @ widening)
    known, shapes = places.measured, places.evidence.shapes
    known = replace(known, sites=replace(known.sites, side=known.sites.side @ widening))
    measured, numbers = known.including(_sites(model, data))
    if shapes and shapes.description:
        shapes = replace(shapes, description=shapes.description.renumbered(moved))
    evidence = replace(places.evidence, measured=measured, shapes=shapes)
    places = replace(places, evidence=evidence, description=places.description.renumbered(moved))
    return _with_effect(model, places=places), numbers


def _with_readings(
    model: FittedModel, data: xr.Dataset, network: xr.Dataset | None, uncertainty: float
) -> Taught | None:
    numbers = _numbered(model, data)
    new = (numbers < 0) | (numbers >= len(model.targets))
    new[new] = campaigns.output_of(model, data)[new].notnull().any("time").to_numpy()
    if not new.any():
        return None
    model, numbers = _with_sites(model, data := data.isel(target=new))
    compared = campaigns.of_readings(model, data, numbers, network, uncertainty)
    return compared and _taught(model, compared)


def _with_means(
    model: FittedModel, data: xr.Dataset, table: pd.DataFrame, network: xr.Dataset | None
) -> Taught | None:
    effect, is_tube = effect_of(model), table["table"] >= 0
    measured, numbers = effect.places.measured, _numbered(model, data)
    named = (numbers >= 0) & (numbers < measured.stations)
    beside = np.where(named, numbers, _station_at(measured, _sites(model, data)))
    # A site of -1 reads the entry that is appended.
    number, station = (np.append(part, -1)[table["site"]] for part in (numbers, beside))
    station = np.where(is_tube, np.where(table["site"] < 0, table["station"], station), -1)
    table = table.assign(station=station)
    known, tables = _recognised(effect.places.evidence, _by_station(table.assign(site=number)))
    model, known = _with_replicates_undone(model, table.assign(site=number, table=tables), known)
    new = ~known & (is_tube | (number < 0) | (number >= measured.stations))
    if not new.any():
        return Taught(model, effect.places.evidence) if is_tube.any() else None
    table = table.assign(table=tables)[new]
    table = table.assign(monitor=_monitors(model, table, network), idle=_idle(effect, table))

    # A tube that is set beside a monitor shows its table's bias, and nothing of the site.
    used_up = paired = table["monitor"].notna()
    if isinstance(effect, EffectFit) and effect.trend:
        # Beyond the record, a tube at a station also shows how the network's level has moved.
        used_up = paired & ~effect.trend.beyond((table["start"] + table["end"]).to_numpy() / 2)
    alone = (table["site"] < 0) & ~table["idle"]
    if alone.any() and not paired[alone].any():
        labels = np.unique(measured.sites.labels[table["station"][alone]])
        fault = (
            f"The tubes at {listing(labels)} have nothing to be compared with. Give that time's "
            "readings as readings=, or list those stations among the sites."
        )
        # A known table may have had such tubes before, and must not be refused for them now.
        if not known.any():
            raise ValueError(fault)
        warn(f"{fault} They are left out.")
    model, table = _with_biases(model, table), table[~(used_up | alone)]
    if table.empty:
        return Taught(model, effect_of(model).places.evidence)
    present = np.unique(table["site"][table["site"] >= 0])
    model, numbers = _with_sites(model, data := data.isel(target=present))
    sites = table["site"].map(dict(zip(present, numbers, strict=True))).fillna(table["station"])
    table = table.assign(site=sites.astype(int))
    if isinstance(effect, EffectFit):
        compared = campaigns.of_means(model, data, numbers, table, network, bool(known.any()))
        return _taught(model, compared)
    # With no passing errors, only a tube's own error can part it from the station that it hangs at.
    least = priors.TUBE_ERROR * (table["value"] if effect.ratio else effect.places.evidence.spread)
    stated = np.maximum(table["stated"], least * (table["site"] == table["station"]))
    table = table.assign(response=effect.usual, deviation=0.0, steps=1.0, stated=stated)
    spans = table[table["table"] < 0][TUBES[:4]].to_numpy(float)
    return _taught(model, Compared(table, np.empty((len(table), 0)), spans))


def _by_station(table: pd.DataFrame) -> pd.DataFrame:
    """The table with each tube that hangs at a station under the station's number."""
    return table.assign(site=table["station"].where(table["station"] >= 0, table["site"]))


def _recognised(evidence: Evidence, table: pd.DataFrame) -> tuple[np.ndarray, pd.Series]:
    """Which means have been learned from, and the number in the model of each one's table.

    A table continues a known one, and so shares its bias and its scatter, if they agree in most
    of the spans that both have. Two tables may well agree in a few by chance.
    """
    measured, span = evidence.measured, TUBES[:3]
    learned = pd.concat(
        [pd.DataFrame(measured.spans, columns=TUBES[:4]), pd.DataFrame(measured.tubes, None, TUBES)]
    )
    given = table[TUBES[:5]].astype(float).assign(row=range(len(table)))
    pairs = given.merge(learned[TUBES[:5]], on=span, suffixes=("", "_learned"))
    # A table that has been saved as text may have lost its last digits.
    exact = np.isclose(pairs["value"], pairs["value_learned"], rtol=1e-6, atol=0)
    pairs["same"] = exact | _one_is_rounded(pairs["value"], pairs["value_learned"])
    both = ["table", "table_learned"]
    agreed = pairs.groupby([*both, *span])["same"].any().groupby(both).agg(["sum", "mean"])
    continued = agreed[agreed["mean"] > 0.5].sort_values("sum", kind="stable").index
    again = exact | (pairs["same"] & pd.MultiIndex.from_frame(pairs[both]).isin(continued))
    known = np.isin(given["row"], pairs["row"][again])
    numbers = dict(continued.tolist()) | {READINGS: READINGS}
    others = [number for number in table["table"][~known].unique() if number not in numbers]
    numbers |= {number: len(evidence.biases) + place for place, number in enumerate(others)}
    return known, table["table"].map(numbers).fillna(READINGS).astype(int)


def _one_is_rounded(a: pd.Series, b: pd.Series) -> np.ndarray:
    """Which pairs are one number, given to fewer decimals in one of them."""
    rounded = [(a == b.round(digits)) | (b == a.round(digits)) for digits in range(6)]
    return np.any(rounded, axis=0) & (a * b > 0)


def _with_replicates_undone(
    model: FittedModel, table: pd.DataFrame, known: np.ndarray
) -> tuple[FittedModel, np.ndarray]:
    """Forget each known mean that gains a replicate, so that all of them are pooled together.

    Returns the model, and which of the table's means it still knows.
    """
    places, span = effect_of(model).places, ["site", "table", "start", "end"]
    rows, given = places.evidence.measurements, pd.MultiIndex.from_frame(table[span])
    learned = pd.MultiIndex.from_arrays([getattr(rows, name) for name in span])
    again = known & given.isin(given[~known]) & given.isin(learned) & (table["table"] >= 0).values
    evidence = replace(places.evidence, measurements=rows[~learned.isin(given[again])])
    return _with_effect(model, places=replace(places, evidence=evidence)), known & ~again


def _station_at(measured: MeasuredSites, sites: Sites) -> np.ndarray:
    """The station that each site is at, by its position, or -1."""
    stations = measured.sites.located[: measured.stations]
    known, asked = (np.flatnonzero(np.isfinite(at).all(axis=1)) for at in (stations, sites.located))
    numbers = np.full(len(sites), -1)
    if len(known) > 1 and len(asked):
        away, nearest = KDTree(stations[known]).query(sites.located[asked])
        near = min(priors.AT_STATION, 0.002 * np.ptp(stations[known], axis=0).max())
        namesake = measured.sites.labels[known[nearest]] == sites.labels[asked]
        reach = np.where(namesake, priors.WITH_ITS_NAME / priors.AT_STATION * near, near)
        numbers[asked] = np.where(away <= reach, known[nearest], -1)
    return numbers


def _monitors(model: FittedModel, table: pd.DataFrame, network: xr.Dataset | None) -> pd.Series:
    """The mean of the monitor that each tube hangs at, or NaN if they cannot be compared."""
    effect, tubes = effect_of(model), table[table["station"] >= 0]
    monitors = pd.Series(np.nan, table.index)
    if isinstance(effect, EffectFit):
        means, span = campaigns.station_means(model, network, effect.persistence.step, tubes)
        monitors[tubes.index] = means[tubes["station"], span]
    return monitors.where((monitors > 0) & (table["value"] > 0)) if effect.ratio else monitors


def _idle(effect: Effect, table: pd.DataFrame) -> pd.Series:
    """Which tubes hung at a station after it had closed, or before it opened.

    A record that starts or ends with the network's may well run on beyond it.
    """
    records = effect.places.evidence.measurements[: effect.places.measured.stations]
    opened = np.where(records.start > records.start.min() + MONTH, records.start, -np.inf)
    closed = np.where(records.end < records.end.max() - MONTH, records.end, np.inf)
    middle, station = (table["start"] + table["end"]) / 2, table["station"]
    return (station >= 0) & ~middle.between(opened[station], closed[station])


def _with_biases(model: FittedModel, table: pd.DataFrame) -> FittedModel:
    """The model with what these new means say of their tables' biases.

    A tube at a running station is set beside the monitor's own readings where there are any.
    Otherwise it stays a measurement of that place, and the process of levels finds the bias.
    """
    places, paired = effect_of(model).places, table["monitor"].notna()
    evidence, unit = places.evidence, places.evidence.unit
    measured = _with_tubes(evidence.measured, table[paired])
    pairs = pd.DataFrame(measured.tubes, columns=TUBES).dropna(subset="monitor")
    added = max(table["table"].max() + 1 - len(evidence.biases), 0)
    biases = np.vstack([evidence.biases, np.zeros((added, 3))])
    for number, rows in table[paired | ((table["station"] >= 0) & ~table["idle"])].groupby("table"):
        precision, total = (priors.BIAS * unit) ** -2, 0.0
        if len(tubes := pairs[pairs["table"] == number]):
            differences, variances = _against_monitors(tubes, evidence.ratio, unit)
            precision, total = precision + (1 / variances).sum(), (differences / variances).sum()
        count = max(rows.groupby(["site", "station"]).ngroups, biases[number, 2])
        biases[number] = total / precision, precision**-0.5, count
    evidence = replace(evidence, measured=measured, biases=biases)
    return _with_effect(model, places=replace(places, evidence=evidence))


def _with_tubes(measured: MeasuredSites, table: pd.DataFrame) -> MeasuredSites:
    tubes = _by_station(table)[TUBES].to_numpy(float)
    return replace(measured, tubes=np.vstack([measured.tubes, tubes]))


def _against_monitors(tubes: pd.DataFrame, ratio: bool, unit: float) -> tuple[pd.Series, pd.Series]:
    """For each station: how much higher its tubes read, as a level, and the variance of that."""
    stations = tubes.groupby("site")
    sums, counts = stations[["value", "monitor", "stated"]].sum(), stations.size()
    if ratio:
        each, whole = (np.log(part["value"] / part["monitor"]) for part in (tubes, sums))
    else:
        each, whole = tubes["value"] - tubes["monitor"], (sums["value"] - sums["monitor"]) / counts
    squares = ((each - each.groupby(tubes["site"]).transform("mean")) ** 2).sum()
    scatter = (squares + (priors.TUBE_ERROR * unit) ** 2) / (len(tubes) - len(sums) + 1)
    variances = scatter / counts + (sums["stated"] / (sums["value"] if ratio else counts)) ** 2
    # Stations may disagree by more than their months explain.
    return whole, variances + max(np.nan_to_num(whole.var()) - variances.mean(), 0)


def _taught(model: FittedModel, compared: Compared) -> Taught:
    effect = effect_of(model)
    evidence, table = effect.places.evidence, compared.table
    measured, shapes, rows = evidence.measured, evidence.shapes, evidence.measurements
    places = measured.places.copy()
    if "station" in table:
        beside = table[table["station"] >= 0]
        places[beside["site"]] = places[beside["station"]]
        measured = _with_tubes(measured, table[(table["table"] >= 0) & table["monitor"].isna()])
    evidence = replace(
        evidence,
        measured=replace(
            measured, places=places, spans=np.vstack([measured.spans, compared.spans])
        ),
        measurements=Measurements.joined(rows, _pooled(effect, compared)) if len(table) else rows,
        shapes=shapes.including(*compared.likelihoods)
        if shapes and compared.likelihoods
        else shapes,
    )
    return Taught(model, _without_unmeasured(evidence))


def _without_unmeasured(evidence: Evidence) -> Evidence:
    """Without the sites whose measurements were all left out, which therefore stay new ones."""
    measured, rows, shapes = evidence.measured, evidence.measurements, evidence.shapes
    kept = np.unique(rows.site)
    spans, tubes = (
        np.column_stack([kept.searchsorted(part[:, 0]), part[:, 1:]])
        for part in (measured.spans, measured.tubes)
    )
    return replace(
        evidence,
        measured=MeasuredSites(
            measured.sites[kept], measured.places[kept], measured.stations, spans, tubes
        ),
        measurements=replace(rows, site=kept.searchsorted(rows.site)),
        shapes=shapes and replace(shapes, sites=kept.searchsorted(shapes.sites)),
    )


def _pooled(effect: Effect, compared: Compared) -> Measurements:
    """One measurement for each span's replicates, and one for each month's short spans."""
    functions = list(range(compared.basis.shape[1]))
    table = compared.table.reindex(
        columns=[
            "site",
            "table",
            "start",
            "end",
            "steps",
            "value",
            "response",
            "deviation",
            "stated",
            "by_network",
        ],
        fill_value=False,
    ).reset_index(drop=True)
    replicates = (
        table.join(pd.DataFrame(compared.basis))
        .astype(float)
        .groupby(["site", "table", "start", "end"])
    )
    counts = replicates.size()
    table = replicates.mean().assign(
        count=counts, noise=replicates["value"].var().fillna(0) / counts
    )
    table = table.reset_index()
    short = table["end"] - table["start"] < MONTH / 2
    month = np.where(short, (table["start"] + table["end"]) / 2 // MONTH, np.inf)
    groups = table.groupby(["site", "table", month, np.where(short, -1, table.index)]).ngroup()
    weights = table["steps"] / table["steps"].groupby(groups).transform("sum")
    averaged = ["value", "response", "deviation", "stated", *functions]
    means = table[averaged].mul(weights, axis=0).groupby(groups).sum()
    ways = {"site": "first", "table": "first", "start": "min", "end": "max", "by_network": "min"}
    pooled = table.groupby(groups).agg(ways | {"steps": "sum", "count": "sum"}).join(means)
    pooled["noise"] = (table["noise"] * weights**2).groupby(groups).sum()
    columns = {name: pooled[name].to_numpy() for name in pooled if isinstance(name, str)}
    start, end = columns["start"], columns["end"]
    if isinstance(effect, EffectFit):
        gaps = effect.persistence.of_gaps(columns["steps"], end - start)
        columns["noise"] = columns["noise"] + columns["deviation"] ** 2 * gaps
        if effect.trend:
            columns["forecast"] = _forecast(effect.trend, (start + end) / 2) * (
                columns["by_network"] == 0
            )
    numbers = {name: columns.pop(name).astype(int) for name in ("site", "table")}
    return Measurements.of(basis=pooled[functions].to_numpy(float), **numbers, **columns)


def _forecast(trend: Trend, clock: np.ndarray) -> np.ndarray:
    """The deviation of the network's level in each time's year, or 0 within the training record."""
    deviations, beyond = np.zeros(len(clock)), trend.beyond(clock)
    for year in np.unique(clock[beyond] // YEAR):
        months = year * YEAR + MONTH * np.arange(12)
        months = months[trend.beyond(months) | trend.beyond(months + MONTH)]
        deviation = np.sqrt(trend.doubt(months, months + MONTH)).mean()
        deviations[beyond & (clock // YEAR == year)] = deviation
    return deviations


def held_out_means(taught: Taught, level: float) -> pd.DataFrame:
    """The table of `StationEffect.cross_validate_means`, for one output."""
    evidence, before = taught.evidence, len(effect_of(taught.model).places.evidence.measurements)
    rows, measured = evidence.measurements, evidence.measured
    new = (np.arange(len(rows)) >= before) & (rows.site >= measured.stations)
    numbers = np.unique(rows.site[new])
    if len(numbers) < 2:
        raise ValueError(
            "Holding out sites needs new means at two sites or more, besides stations."
        )
    numbers = numbers[np.argsort(measured.sites.labels[numbers])]
    whole = effect_of(taught.learn())
    bias = np.append(whole.places.biases[:, 0], 0)[rows.table]
    corrected = rows.value * np.exp(-bias) if whole.ratio else rows.value - bias
    response = rows.response.copy()
    if evidence.shapes:
        shapes = evidence.shapes.at(measured.sites, np.full(len(measured), -1))[0]
        response += (rows.basis * shapes[rows.site]).sum(axis=1)
    lengths = new * (rows.end - rows.start)

    def by_site(values: np.ndarray) -> np.ndarray:
        return np.bincount(rows.site, lengths * values) / np.bincount(rows.site, lengths).clip(1e-9)

    observed, usual = by_site(corrected)[numbers], by_site(response)[numbers]

    def levels(fitted: FittedModel, sites: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """At these sites as if they were new, in the years of their means."""
        places = effect_of(fitted).places
        mean, variance = places.level(measured.sites[sites], np.full(len(sites), -1))
        shift, doubt, years = (
            np.zeros(len(rows)),
            rows.forecast.copy(),
            (rows.start + rows.end) / 2 // YEAR,
        )
        for year, learned, left in places.years:
            within = (years == year) & (rows.forecast > 0)
            shift[within], doubt[within] = learned, doubt[within] * np.sqrt(left)
        return mean + by_site(shift)[sites], variance + by_site(doubt)[sites] ** 2

    mean, variance = np.empty((2, len(numbers)))
    # Tubes at one place are held out together, whatever their names.
    located = measured.sites.located[numbers]
    places = (
        number_places(1000 * located, False)
        if np.isfinite(located).all()
        else np.arange(len(numbers))
    )
    folds = np.random.default_rng(0).permutation(places.max() + 1)[places] % _FOLDS
    for tested in (folds == fold for fold in np.unique(folds)):
        others = taught.learn(~np.isin(rows.site, numbers[tested]))
        mean[tested], variance[tested] = levels(others, numbers[tested])
    noise = pd.Series(whole.places.levels.noise).groupby(whole.places.levels.points.sites).min()
    reach = ndtri((1 + level) / 2) * np.sqrt(variance + noise[numbers].to_numpy())
    table = pd.DataFrame(
        {
            "observed": observed,
            "prediction": whole.at_level(usual, mean, variance),
            "lower": whole.at_level(usual, mean - reach, 0 * mean),
            "upper": whole.at_level(usual, mean + reach, 0 * mean),
            "without": whole.at_level(usual, *levels(taught.learn(~new), numbers)),
        },
        pd.Index(measured.sites.labels[numbers], name="target"),
    )
    table["inside"] = table["observed"].between(table["lower"], table["upper"]).astype(float)
    errors = table[["prediction", "without"]].sub(table["observed"], axis=0) ** 2
    table[["RMSE", "RMSE without"]] = errors
    table = pd.concat([table, table.mean().to_frame("overall").T]).rename_axis("target")
    return table.assign(**{name: np.sqrt(table[name]) for name in ("RMSE", "RMSE without")})

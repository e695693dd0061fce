"""Made-up data: a network and a city for trying the package, and the paper's artificial sets."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial.distance import cdist

from zsr_dask._checks import check_choice, check_count
from zsr_dask.data.problem import Problem
from zsr_dask.data.sites import DIMS

_ZONE = "Europe/Madrid"
_SETTINGS = {"urban": 14.0, "suburban": 6.0, "rural": 0.0}
# The city's centre in the UTM zone of Madrid, and its radius in metres.
_CITY_CRS, _CENTRE, _RADIUS = "EPSG:25830", (440_000, 4_474_000), 7000
_DISTRICTS = [
    "Old Town",
    "Eastgate",
    "Millbrook",
    "Northfield",
    "Westhaven",
    "Southbank",
    "Harbour",
]


def synthetic_network(n_targets: int = 24, days: int = 365, seed: int = 0) -> xr.Dataset:
    """Synthetic hourly NO2 and weather at made-up stations. None of it was measured.

    NO2 follows rush hours, weekends, the season and the wind, with strengths that depend on each
    station's traffic, elevation and setting. It also has what a model cannot know: a bias for each
    station, regional episodes, noise, and gaps from single hours to outages of weeks.

    Parameters
    ----------
    n_targets, days : the number of stations, and the length of their records
    seed : fixes every random number

    Returns
    -------
    A Dataset in memory, with the readings and the weather over (target, time), and each station's
    description over `target`.

    Examples
    --------
    >>> dict(synthetic_network(n_targets=3, days=2).sizes)
    {'target': 3, 'time': 48}
    """
    from scipy.signal import lfilter  # Slow to import, and needed nowhere else.

    check_count("n_targets", n_targets, least=1)
    check_count("days", days, least=1)
    rng = np.random.default_rng(seed)
    time = pd.date_range("2021-01-01", periods=24 * days, freq="h")
    local = time.tz_localize("UTC").tz_convert(_ZONE)
    hour, workday = local.hour.to_numpy(), local.day_of_week < 5
    winter = np.cos(2 * np.pi * (local.day_of_year.to_numpy() - 15) / 365.25)
    afternoon = np.cos(2 * np.pi * (hour - 15) / 24)
    shape = (n_targets, len(time))

    def drift(hours: float, rows: int = 1) -> np.ndarray:
        """Noise of unit variance that forgets itself over some hours."""
        memory = np.exp(-1 / hours)
        return lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=(rows, len(time))))

    setting = rng.permutation(np.resize(np.array(list(_SETTINGS), object), n_targets))
    built_up = np.array([_SETTINGS[kind] for kind in setting])[:, None]
    traffic = rng.uniform(0, 30, (n_targets, 1)) + built_up
    elevation = rng.uniform(500, 1100, (n_targets, 1))

    temperature = 19 - 9 * winter + 5 * afternoon - 0.0065 * elevation + 3 * drift(72)
    temperature += 0.6 * drift(6, n_targets)
    east = 1 + 2 * drift(24) + 0.7 * drift(4, n_targets)
    north = 2 * drift(24) + 0.7 * drift(4, n_targets)
    speed = np.hypot(east, north) * (1 + 0.2 * afternoon)
    rain = np.maximum(drift(8) + 0.3 * drift(2, n_targets) - 1.5, 0) * 4

    rush = np.exp(-((hour - 8) ** 2) / 8) + np.exp(-((hour - 20) ** 2) / 12)
    emitted = 6 + built_up + traffic * (0.5 + rush) * np.where(workday, 1, 0.6)
    trapped = np.exp(0.3 * winter - 0.18 * speed - 0.15 * afternoon - 0.15 * rain)
    trapped *= np.exp(-(elevation - 800) / 1500 + 0.03 * east)
    chance = 0.05 * rng.normal(size=(n_targets, 1)) + 0.12 * drift(48) + 0.15 * drift(3, n_targets)
    no2 = 1.5 * emitted * trapped * np.exp(chance)
    no2[(rng.random(shape) < 0.01) | (drift(200, n_targets) > 2)] = np.nan
    temperature[rng.random(shape) < 0.003] = np.nan

    readings = {
        "NO2": (no2, "ug m-3"),
        "temperature": (temperature, "degC"),
        "rain": (rain, "mm"),
        "wind_speed": (speed, "m s-1"),
        "wind_direction": (np.degrees(np.arctan2(-east, -north)) % 360, "degrees"),
    }
    return xr.Dataset(
        {name: (DIMS, v.round(1), {"units": units}) for name, (v, units) in readings.items()}
        | {
            "lon": ("target", rng.uniform(-4.1, -3.3, n_targets).round(3)),
            "lat": ("target", rng.uniform(40.1, 40.7, n_targets).round(3)),
            "elevation": ("target", elevation[:, 0].round(), {"units": "m"}),
            "traffic": ("target", traffic[:, 0].round(1), {"units": "1000 vehicles a day"}),
            "setting": ("target", setting),
        },
        {"target": [f"synthetic-{number:03}" for number in range(n_targets)], "time": time},
        {"title": "Synthetic network made by zsr-dask: not real measurements", "timezone": _ZONE},
    )


class City(NamedTuple):
    """What `synthetic_city` makes."""

    readings: xr.Dataset
    roads: Any
    census: Any
    schools: pd.DataFrame


def synthetic_city(n_stations: int = 18, seed: int = 0) -> City:
    """A made-up city, in which NO2 rises with the traffic and the people around a place.

    None of it was measured. It needs the `maps` extra.

    Parameters
    ----------
    n_stations : the number of monitors
    seed : fixes every random number

    Returns
    -------
    A named tuple.

    - `readings`: a Dataset with the stations' positions, and a year of hourly NO2 and weather
    - `roads`: a GeoDataFrame of lines, with their `traffic` in vehicles a day
    - `census`: a GeoDataFrame of squares, with their `people` and their `district`
    - `schools`: a DataFrame of names and positions

    Examples
    --------
    >>> list(synthetic_city(n_stations=3).census)
    ['district', 'people', 'geometry']
    """
    import geopandas
    import shapely

    check_count("n_stations", n_stations, least=1)
    rng = np.random.default_rng(seed)

    def layer(shapes: Any, **columns: Any) -> Any:
        """Shapes around (0, 0), moved to the city."""
        moved = shapely.transform(shapes, lambda xy: xy + _CENTRE)
        return geopandas.GeoDataFrame(columns, geometry=moved, crs=_CITY_CRS)

    def points(places: np.ndarray) -> Any:
        """Places are complex numbers here, with east as their real part."""
        return shapely.points(places.real, places.imag)

    def scattered(count: int) -> np.ndarray:
        return 0.85 * _RADIUS * rng.random(count) ** 0.7 * np.exp(2j * np.pi * rng.random(count))

    def positions(places: np.ndarray) -> dict[str, np.ndarray]:
        degrees = layer(points(places)).to_crs("EPSG:4326").geometry
        return {"lon": degrees.x.to_numpy().round(5), "lat": degrees.y.to_numpy().round(5)}

    steps = np.arange(-_RADIUS + 500, _RADIUS, 1000)
    squares = (steps + 1j * steps[:, None]).ravel()
    squares = squares[abs(squares) < _RADIUS]
    sector = (np.angle(squares) % (2 * np.pi) * 3 / np.pi).astype(int)
    census = layer(
        shapely.buffer(points(squares), 500, cap_style="square"),
        district=np.array(_DISTRICTS)[np.where(abs(squares) < 2200, 0, 1 + sector)],
        people=np.rint(rng.lognormal(9.4 - abs(squares) / 3000, 0.2)).astype(int),
    )

    outwards = np.linspace(0, 1.3 * _RADIUS, 20)
    bearings = np.arange(8)[:, None] * np.pi / 4 + rng.normal(0, 0.02, (8, 20)).cumsum(axis=1)
    ring = 3800 * np.exp(2j * np.pi * np.linspace(0, 1, 20))
    routes = np.vstack([outwards * np.exp(1j * bearings), ring])
    lines = shapely.linestrings(routes.real, routes.imag)
    traffic = np.append(rng.uniform(10_000, 45_000, 8), 60_000).round(-2)

    stations = scattered(n_stations)
    kerbside = len(stations[::3])
    stations[::3] = routes[rng.integers(9, size=kerbside), rng.integers(1, 12, kerbside)]
    nearby = np.exp(-shapely.distance(points(stations)[:, None], lines) / 200) @ traffic
    means = 9 + 15 * np.exp(-((abs(stations) / 4000) ** 2)) + nearby / 2200
    means *= rng.lognormal(0, 0.06, n_stations)
    readings = synthetic_network(n_stations, 365, seed).drop_vars(
        ["elevation", "traffic", "setting"]
    )
    readings["NO2"].values *= (means / readings["NO2"].mean("time").values)[:, None]
    readings = readings.assign({name: ("target", v) for name, v in positions(stations).items()})
    for name in ("temperature", "rain", "wind_speed", "wind_direction"):
        readings[name] = readings[name].isel(target=0, drop=True)  # The city has one mast.
    readings["target"] = [f"Monitor {number + 1}" for number in range(n_stations)]
    names = pd.Index([f"School {number + 1}" for number in range(6)], name="site")
    schools = pd.DataFrame(positions(scattered(len(names))), names)
    return City(readings, layer(lines, traffic=traffic), census, schools)


def artificial_problem(
    family: str = "R",
    n_targets: int = 50,
    n_side: int = 5,
    *,
    n_instances: int = 500,
    n_features: int = 50,
    n_prototypes: int = 10,
    seed: int = 0,
) -> Problem:
    """A problem with y = Σᵢ αᵢ(s) xᵢ + β, whose targets all share their instances.

    Every random number is uniform on (−2, −1] ∪ [1, 2).

    Parameters
    ----------
    family : {"R", "S"}
        In R each αᵢ is linear in s, as DSIL supposes. In S it is a mean of random numbers, weighted
        by the distances from s to `n_prototypes` random points: Manhattan for every other αᵢ, and
        Euclidean for the rest.
    n_targets, n_instances : the number of targets, and of rows at each
    n_side, n_features : the number of columns in s, and in x
    seed : fixes every random number

    Returns
    -------
    A `Problem` in memory, with no noise and no gaps.

    Examples
    --------
    >>> artificial_problem("S", n_targets=5, n_side=1, n_features=2)
    <Problem: 'y' at 5 targets × 500 times, from ['x0', 'x1'] and side information ['s0']>
    """
    check_choice("family", family, ["R", "S"])
    sizes = {
        "n_targets": n_targets,
        "n_side": n_side,
        "n_instances": n_instances,
        "n_features": n_features,
        "n_prototypes": n_prototypes,
    }
    for name, size in sizes.items():
        check_count(name, size, least=1)
    rng = np.random.default_rng(seed)

    def draw(*shape: int) -> np.ndarray:
        return rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape)

    x, side = draw(n_instances, n_features), draw(n_targets, n_side)
    if family == "R":
        slopes = side @ draw(n_side, n_features) + draw(n_features)
    else:
        prototypes, slopes = draw(n_prototypes, n_side), np.empty((n_targets, n_features))
        values = draw(n_prototypes, n_features)
        for first, metric in enumerate(["cityblock", "euclidean"]):
            distance = cdist(side, prototypes, metric)
            slopes[:, first::2] = distance @ values[:, first::2] / distance.sum(axis=1)[:, None]
    return Problem.from_arrays(x, side, slopes @ x.T + draw(1))

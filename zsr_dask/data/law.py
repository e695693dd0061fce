"""Air-quality law as one table: the pollutants, their limits, and the uncertainty that is allowed.

The limits and the data capture are those of Directive (EU) 2024/2881 (Annexes I and V) and of the
WHO's guidelines of 2021. The uncertainties are those of FAIRMODE's guidance, version 4.0.
docs/compliance.md and docs/report.md say which copies of these the figures were taken from.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from zsr_dask._checks import check_choice, check_count, listed, listing, unknown_name
from zsr_dask.data.periods import PERIODS, YEAR_COVERAGE, Limit
from zsr_dask.data.units import normal_form

EU_NOW, EU_2030, WHO, OWN = "EU until 2030", "EU from 2030", "WHO", "own"
# Ozone's long-term period: the mean of the daily 8-hour maxima over six months. For FAIRMODE those
# are April to September, and for the WHO the six running months whose mean is highest.
SEASON = "season"

# Litres in a mole at 293 K and 101.3 kPa, to which the EU's directives refer gases.
_MOLAR_VOLUME = 8.314462 * 293 / 101.3
# Each as a power of ten of µg/m³, or of ppb.
_MASS_UNITS = {"pgm-3": -6, "ngm-3": -3, "ugm-3": 0, "mgm-3": 3, "gm-3": 6, "kgm-3": 9}
_MOLE_UNITS = {"ppb": 0, "nmolmol-1": 0, "pphm": 1, "ppm": 3, "umolmol-1": 3, "molmol-1": 9}
_UNITS_IN_NAME = re.compile(r"(?<![a-z])(pp[bm]v?|pphm|[uμmn]g[ _./]?m[-−^]?3)(?![a-z0-9])")

# These match a name in lower case, with a space for each run of punctuation.
_EIGHT_HOURS = r"mda8|(max(imum)? )?(daily )?8 ?h(ou)?r?s?( max(imum)?)?"
# Words that say how a pollutant was measured or averaged. Any other word may make it another
# quantity, as in "EC in PM2.5", "volatile PM10" or "NO2 uncertainty".
_QUALIFIERS = re.compile(
    rf"\b({_EIGHT_HOURS}|(1|24) ?h(ou)?r?s?|(19|20)\d\d|hourly|daily|monthly|annual|yearly|day"
    r"|mean|average|avg|s?conc|concentrations?|vmr|mass|mole fraction|of|in|air|ambient|surface"
    r"|level|value|readings?|measured|measurements?|obs|observed|observations?|pred|predicted"
    r"|predictions?|mod|model(l?ed)?|raw|ratified|corrected|calibrated|ref|reference|gt|total"
    r"|station|monitor|sensor|tubes?|gravimetric|bam|teom|fdms|fidas|frm|fem|lc|stp"
    r"|local conditions|particulate matter|particulates?|particles|aerosol)\b"
)
# The law's metals and benzo[a]pyrene are those in PM10, of which all suspended particles hold more.
_IN_PM10 = r"( (in )?(pm ?10|tsp))?"


@dataclass(frozen=True)
class LegalLimit:
    """A value that the means over a period may pass only so often.

    Attributes
    ----------
    standard : who sets it: `EU_NOW`, `EU_2030`, `WHO` or `OWN`
    period : one of `PERIODS`, or `SEASON`
    threshold : in the pollutant's units
    allowed : how many periods in a calendar year may be above it
    years : the number of years over which that count is averaged
    """

    standard: str
    period: str
    threshold: float
    allowed: int = 0
    years: int = 1


@dataclass(frozen=True)
class Uncertainty:
    """The uncertainty of fixed measurements over one period, and how much more a model may have.

    Attributes
    ----------
    limit_value, relative : the uncertainty is this share, Ur, of a value at or above this one, LV
    beta : the greatest ratio of a model's uncertainty to the measurements'
    at_zero : U0, to which it falls in a line below LV. With None it does not fall.
    """

    limit_value: float
    relative: float
    beta: float
    at_zero: float | None = None

    def allowed_error(self, observed: Any) -> Any:
        """√(1 + β²) U(O), for each value O.

        >>> Uncertainty(200, 0.15, 0, 3).allowed_error(np.array([0, 100, 400])).tolist()
        [3.0, 16.5, 60.0]
        """
        at_limit = self.relative * self.limit_value
        at_zero = at_limit if self.at_zero is None else self.at_zero
        # A reading below zero is noise about zero.
        below = at_zero + np.maximum(observed, 0) * (at_limit - at_zero) / self.limit_value
        return np.hypot(1, self.beta) * np.maximum(below, self.relative * observed)


@dataclass(frozen=True)
class Pollutant:
    """What the law says of one pollutant.

    Attributes
    ----------
    spellings : a pattern for its names
    units : those of its limits and uncertainties
    uncertainties : by period, with the period that hourly readings are judged by first
    molar_mass : in g/mol, for a gas
    capture : the share of a year that must have readings
    """

    name: str
    spellings: str
    units: str
    uncertainties: Mapping[str, Uncertainty]
    limits: Sequence[LegalLimit]
    molar_mass: float | None = None
    capture: float = YEAR_COVERAGE

    @property
    def needs_units(self) -> bool:
        """Whether its units must be stated. Only particles are always published in the same."""
        return not self.name.startswith("PM")

    def factor(self, units: str) -> float:
        """What turns values in these units into the pollutant's own."""
        form, power = normal_form(units), _MASS_UNITS[normal_form(self.units)]
        if not (form or self.needs_units):
            return 1.0
        if form in _MASS_UNITS:
            return 10.0 ** (_MASS_UNITS[form] - power)
        if form in _MOLE_UNITS and self.molar_mass:
            return 10.0 ** (_MOLE_UNITS[form] - power) * self.molar_mass / _MOLAR_VOLUME
        fault = f"cannot be in {units!r}" if form else "has no stated units"
        usual = self.units.replace("µ", "u").replace("³", "3")
        raise ValueError(
            f"The law's values for {self.name} are in {self.units}, and this {self.name} {fault}. "
            f"Pass units={usual!r}" + (" or units='ppb'." if self.molar_mass else ".")
        )


def _in_particles(
    name: str, spellings: str, value: float, relative: float, capture: float
) -> Pollutant:
    """A constituent of PM10 whose annual value is a target until 2030, and then a limit."""
    return Pollutant(
        name,
        f"({spellings}){_IN_PM10}",
        "ng/m³",
        {"year": Uncertainty(value, relative, 1.1)},
        [LegalLimit(EU_NOW, "year", value), LegalLimit(EU_2030, "year", value)],
        capture=capture,
    )


# The WHO's daily values are 99th percentiles, which lets three days of a year be above them.
POLLUTANTS: list[Pollutant] = [
    Pollutant(
        "NO2",
        r"no ?2|nitrogen ?dioxide",
        "µg/m³",
        {
            "hour": Uncertainty(200, 0.15, 3.2, at_zero=3),
            "day": Uncertainty(50, 0.15, 3.2, at_zero=3),
            "year": Uncertainty(20, 0.30, 1.4),
        },
        [
            LegalLimit(EU_NOW, "year", 40),
            LegalLimit(EU_NOW, "hour", 200, 18),
            LegalLimit(EU_2030, "year", 20),
            LegalLimit(EU_2030, "day", 50, 18),
            LegalLimit(EU_2030, "hour", 200, 3),
            LegalLimit(WHO, "year", 10),
            LegalLimit(WHO, "day", 25, 3),
        ],
        molar_mass=46.0055,
    ),
    Pollutant(
        "O3",
        r"o ?3|ozon[eo]?",
        "µg/m³",
        {"max8h": Uncertainty(120, 0.15, 2.2, at_zero=10), SEASON: Uncertainty(60, 0.15, 1.7)},
        [
            LegalLimit(EU_NOW, "max8h", 120, 25, years=3),
            LegalLimit(EU_2030, "max8h", 120, 18, years=3),
            LegalLimit(WHO, SEASON, 60),
            LegalLimit(WHO, "max8h", 100, 3),
        ],
        molar_mass=47.9982,
    ),
    Pollutant(
        "PM10",
        r"pm ?10( total 0 10 ?um)?",
        "µg/m³",
        {"day": Uncertainty(45, 0.25, 2.2, at_zero=4), "year": Uncertainty(20, 0.20, 1.3)},
        [
            LegalLimit(EU_NOW, "year", 40),
            LegalLimit(EU_NOW, "day", 50, 35),
            LegalLimit(EU_2030, "year", 20),
            LegalLimit(EU_2030, "day", 45, 18),
            LegalLimit(WHO, "year", 15),
            LegalLimit(WHO, "day", 45, 3),
        ],
    ),
    Pollutant(
        "PM2.5",
        r"acceptable pm2 5 aqi speciation|pm ?2[ p]?5",
        "µg/m³",
        {"day": Uncertainty(25, 0.25, 2.5, at_zero=3), "year": Uncertainty(10, 0.30, 1.7)},
        [
            LegalLimit(EU_NOW, "year", 25),
            LegalLimit(EU_2030, "year", 10),
            LegalLimit(EU_2030, "day", 25, 18),
            LegalLimit(WHO, "year", 5),
            LegalLimit(WHO, "day", 15, 3),
        ],
    ),
    Pollutant(
        "SO2",
        r"so ?2|sul(ph|f)ur ?dioxide",
        "µg/m³",
        {
            "hour": Uncertainty(350, 0.15, 3.2, at_zero=5),
            "day": Uncertainty(50, 0.15, 3.2, at_zero=5),
            "year": Uncertainty(20, 0.30, 1.4),
        },
        [
            LegalLimit(EU_NOW, "day", 125, 3),
            LegalLimit(EU_NOW, "hour", 350, 24),
            LegalLimit(EU_2030, "year", 20),
            LegalLimit(EU_2030, "day", 50, 18),
            LegalLimit(EU_2030, "hour", 350, 3),
            LegalLimit(WHO, "day", 40, 3),
        ],
        molar_mass=64.066,
    ),
    Pollutant(
        "CO",
        r"co|carbon ?monoxide",
        "mg/m³",
        {
            "max8h": Uncertainty(10, 0.10, 4.9, at_zero=0.5),
            "day": Uncertainty(4, 0.15, 3.2, at_zero=0.5),
        },
        [
            LegalLimit(EU_NOW, "max8h", 10),
            LegalLimit(EU_2030, "max8h", 10),
            LegalLimit(EU_2030, "day", 4, 18),
            LegalLimit(WHO, "day", 4, 3),
        ],
        molar_mass=28.010,
    ),
    Pollutant(
        "benzene",
        r"benzene|c6h6|ben",
        "µg/m³",
        {"year": Uncertainty(3.4, 0.25, 1.7)},
        [LegalLimit(EU_NOW, "year", 5), LegalLimit(EU_2030, "year", 3.4)],
        molar_mass=78.114,
    ),
    Pollutant(
        "lead",
        f"(lead|pb){_IN_PM10}",
        "µg/m³",
        {"year": Uncertainty(0.5, 0.25, 1.7)},
        [LegalLimit(EU_NOW, "year", 0.5), LegalLimit(EU_2030, "year", 0.5)],
        capture=0.45,
    ),
    _in_particles("arsenic", "arsenic|as", 6, 0.40, capture=0.45),
    _in_particles("cadmium", "cadmium|cd", 5, 0.40, capture=0.45),
    _in_particles("nickel", "nickel|ni", 20, 0.40, capture=0.45),
    _in_particles("benzo[a]pyrene", "benzo ?a ?pyrene|b ?a ?p", 1, 0.50, capture=0.30),
]


def _folded(name: object) -> str:
    return unicodedata.normalize("NFKC", re.sub("</?su[bp]>", "", str(name))).casefold()


def _words(name: object) -> str:
    return re.sub(r"[\W_]+", " ", _UNITS_IN_NAME.sub(" ", _folded(name)))


def find_pollutant(name: object) -> Pollutant | None:
    """The pollutant that the whole of a variable's name stands for, if there is one.

    >>> names = "NO₂ (ppb)", "BaP in PM10", "EC in PM2.5", "PM10-2.5", "NOx as NO2"
    >>> [getattr(find_pollutant(name), "name", None) for name in names]
    ['NO2', 'benzo[a]pyrene', None, None, None]
    """
    for pollutant in POLLUTANTS:
        pattern = rf"\b(s?conc|vmr)?({pollutant.spellings})(mda8)?\b"
        rest, count = re.subn(pattern, " ", _words(name))
        if count and not _QUALIFIERS.sub("", rest).strip():
            return pollutant
    return None


def names_daily_peaks(name: object) -> bool:
    """Whether a name says that its daily values are 8-hour maxima, as "O3 MDA8" does."""
    return re.search(rf"mda8|\b({_EIGHT_HOURS})\b", _words(name)) is not None


def known_pollutant(name: object) -> Pollutant:
    """As `find_pollutant`, but any other name is refused."""
    if (pollutant := find_pollutant(name)) is None:
        raise ValueError(
            f"The law has values for {listing((each.name for each in POLLUTANTS), 20)}, and "
            f"{str(name)!r} is not one of them. If it is, say which, as in pollutant='NO2'."
        )
    return pollutant


def stated_units(name: object, units: object) -> str:
    """The given units, or else any that the variable's name holds, as in "no2_ppb"."""
    in_name = _UNITS_IN_NAME.search(_folded(name))
    return str(units or (in_name[0] if in_name else ""))


# "EU", "WHO", or the user's own: rows with a `period`, a `threshold` and perhaps `allowed`.
LimitChoice: TypeAlias = str | pd.DataFrame | Mapping[str, Any] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class ChosenLimits:
    """The limits that a variable is held to.

    Attributes
    ----------
    units : those of the limits' thresholds
    factor : what turns the variable's values into those units
    capture : the share of a year that must have values
    """

    limits: Sequence[LegalLimit]
    units: str
    factor: float = 1.0
    capture: float = YEAR_COVERAGE


def choose_limits(name: object, units: object, limits: LimitChoice = "EU") -> ChosenLimits:
    """The limits for a variable of this name and these units. The user's own are in its units.

    >>> chosen = choose_limits("CO", "ug/m3", "WHO")
    >>> chosen.limits, chosen.factor
    ([LegalLimit(standard='WHO', period='day', threshold=4, allowed=3, years=1)], 0.001)
    """
    units = stated_units(name, units)
    if not isinstance(limits, str):
        capture = getattr(find_pollutant(name), "capture", YEAR_COVERAGE)
        return ChosenLimits(_users_limits(limits), units, capture=capture)
    pollutant = known_pollutant(name)
    if not (chosen := _limits_by(limits, pollutant)):
        raise ValueError(
            f"The WHO's guidelines of 2021 have no value for {pollutant.name}. Use the EU's "
            "limits, or your own."
        )
    return ChosenLimits(chosen, pollutant.units, pollutant.factor(units), pollutant.capture)


def pollutants_in(names: Iterable[object], limits: str = "EU") -> list[str]:
    """Those of some variables' names for which the EU, or the WHO, has limits."""
    pollutants = {str(name): find_pollutant(name) for name in names}
    return [name for name, each in pollutants.items() if each and _limits_by(limits, each)]


def _limits_by(author: str, pollutant: Pollutant) -> list[LegalLimit]:
    check_choice("set of limits", wanted := author.strip().upper(), ["EU", WHO])
    return [limit for limit in pollutant.limits if limit.standard.startswith(wanted)]


def _users_limits(given: Any) -> list[LegalLimit]:
    if isinstance(given, pd.DataFrame):
        given = [row.dropna().to_dict() for _, row in given.iterrows()]
    rows = [given] if isinstance(given, Mapping) else listed(given)
    if not rows or not all(
        isinstance(r, Mapping) and {"period", "threshold"} <= {*r} for r in rows
    ):
        raise ValueError(
            "limits must be 'EU', 'WHO', or rows that each have a period and a threshold, as in "
            "[{'period': 'day', 'threshold': 50, 'allowed': 35}]."
        )
    return list(dict.fromkeys(map(_users_limit, rows)))


def _users_limit(row: Mapping[str, Any]) -> LegalLimit:
    fields = ["period", "threshold", "allowed", "standard"]
    for key in (key for key in row if key not in fields):
        raise unknown_name("part of a limit", key, fields)
    limit, allowed = Limit(row["threshold"], row["period"]), row.get("allowed", 0)
    # A table's column of counts holds floats if any row has none.
    whole = isinstance(allowed, Real) and float(allowed).is_integer()
    allowed = check_count("allowed", int(allowed) if whole else allowed, 0)
    if allowed and limit.period == "year":
        raise ValueError(f"A year has one {PERIODS['year']}, so its limit takes no allowed count.")
    return LegalLimit(str(row.get("standard", OWN)), limit.period, limit.threshold, allowed)

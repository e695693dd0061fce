"""Telling another spelling of a unit from another unit. Nothing is ever converted."""

import re
import unicodedata

_PER_CUBIC_METRE = ["percubicmeter", "percubicmetre", "cubicmeter-1", "cubicmetre-1", "m-3"]
_SYNONYMS = {
    "degc": ["c", "°c", "oc", "celsius", "degcelsius"],
    "degf": ["f", "°f", "fahrenheit", "degfahrenheit"],
    "deg": ["°", "degtrue", "degt", "degcompass", "degfromnorth", "grad", "grados"],
    "k": ["kelvin", "degk"],
    "hpa": ["mb", "mbar", "millibar", "millibars"],
    "%": ["percent", "pct"],
    "m": ["metre", "metres", "meter", "meters"],
    "kt": ["kn", "kts", "knot", "knots"],
    "ppb": ["ppbv", "partsperbillion"],
    "ppm": ["ppmv", "partspermillion"],
    **{
        f"{letter}gm-3": [
            f"{letter}gm3",
            *(f"{prefix}gram{s}{volume}" for s in ("", "s") for volume in _PER_CUBIC_METRE),
        ]
        for letter, prefix in [("m", "milli"), ("u", "micro"), ("n", "nano")]
    },
}
_USUAL = {other: usual for usual, others in _SYNONYMS.items() for other in others}
_USUAL |= {"mcgm-3": "ugm-3"}
_PLAIN = {*_SYNONYMS, "mm", "cm", "km", "ft", "pa", "kpa", "inhg", "mmhg", "bar", "atm", "mph"}
_PLAIN |= {"rad", "radian", "radians", "10sdeg", "pphm"}
# Units too, but as the end of a column's name they could as well be part of the name.
_OTHERS = re.compile(
    r"s|sec(onds?)?|min|in|inch(es)?|feet|mi|miles?|nmi|cfs|cumecs?|ntu|fnu|psu|ppt"
    r"|m?v(olts?)?|oktas?|dba?|dbar|psi|ly|1|0-1|fraction|counts?|rpm|kph|kmh|%rh|rh%|‰|[kmun]?g"
    r"|deg[a-z]*|pp[bm][a-z]+|[a-z#]+\d?[a-z]*-[123][a-z0-9-]*|(micro|milli|nano)grams.*"
)


def normal_form(units: str) -> str:
    """One spelling for each unit.

    >>> {normal_form(units) for units in ["µg/m³", "ug m-3", "ugm-3 (BAM)", "UG/M^3 LC"]}
    {'ugm-3'}
    """
    text = unicodedata.normalize("NFKC", units).casefold().replace("μ", "u").replace("−", "-")
    text = re.sub(r"(?<=\S)\s+\(\D.*\)$", "", text.strip())  # The instrument is not the unit.
    # Nor are the conditions that a volume of air is given at: local, standard, or a temperature.
    text = re.sub(r"(3|meter|metre)[\s(]+(lc|sc|stp|\d+ ?°?c)\)?$", r"\1", text)
    text = re.sub(r"[\s_.^*·()\[\]]", "", re.sub("degrees?", "deg", text))
    text = re.sub(r"/([a-z]+)(\d?)", lambda match: f"{match[1]}-{match[2] or 1}", text)
    return _USUAL.get(text, text)


def looks_like_units(text: str) -> bool:
    """Whether the bracketed part of a column's name is a unit, like "ppb" and unlike "GT"."""
    form = normal_form(text)
    return form in _PLAIN or re.search(r"[gmlw][a-z]*-[123]", form) is not None


def is_unit(text: str) -> bool:
    """Whether a cell under a header is a unit, like "cfs" and unlike "PM2.5", "15s" or "Ozon"."""
    form = normal_form(text)
    return looks_like_units(text) or (_OTHERS.fullmatch(form) is not None and len(form) <= 30)


def check_units(name: str, expected: str | None, found: str | None, holder: str) -> None:
    """Refuse units other than those that `holder` has. Unknown units agree with any."""
    if expected and found and normal_form(expected) != normal_form(found):
        raise ValueError(
            f"{name!r} is in {found!r}, but {holder} has it in {expected!r}. Convert the values "
            "or, if these are two spellings of one unit, state the same units for both."
        )

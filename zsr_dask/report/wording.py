"""What the report calls its amounts, counts and limits."""

from dataclasses import dataclass

from zsr_dask._checks import attempt
from zsr_dask.analysis.run import Run
from zsr_dask.data.law import EU_2030, EU_NOW, OWN, WHO, ChosenLimits, choose_limits, find_pollutant
from zsr_dask.report.page import Options, number, written


def amount(value: float, result: Run, options: Options) -> str:
    """A value with the output's units."""
    return f"{number(value)} {options.units_of(result._record)}".strip()


def counted(count: int, noun: str) -> str:
    """A count with its noun, in the plural if need be."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def figure_name(result: Run, annual: bool, otherwise: str) -> str:
    """What the report calls a site's figure. One value of a pollutant is taken for a year's."""
    if result._timeless and find_pollutant(result._record.output) is None:
        return "value"
    return "annual mean" if annual else otherwise


@dataclass(frozen=True)
class AnnualLimit:
    """A limit in the output's units, and what the report calls it."""

    value: float
    name: str


def annual_limits(result: Run, options: Options) -> list[AnnualLimit]:
    """The user's limits for the year, or else the EU's if the pollutant and its units are known."""
    if options.standards is not None:
        return named_limits(options.standards, result, options)
    record = result._record
    asked = options.limits.get(record.output, ())
    given = [limit.threshold for limit in asked if limit.period == "year" or result._timeless]
    chosen = attempt(choose_limits, record.output, options.units_of(record))
    if given or isinstance(chosen, ValueError):
        return [AnnualLimit(own, f"the limit of {amount(own, result, options)}") for own in given]
    return named_limits(chosen, result, options)


def named_limits(chosen: ChosenLimits, result: Run, options: Options) -> list[AnnualLimit]:
    """Those of some limits that are on the annual mean."""
    names = {EU_NOW: "the EU's limit", EU_2030: "the EU's limit from 2030"}
    names |= {WHO: "the WHO's guideline", OWN: "the limit"}
    limits: dict[float, AnnualLimit] = {}
    for limit in (limit for limit in chosen.limits if limit.period == "year"):
        value = limit.threshold / chosen.factor
        converted = f" ({amount(value, result, options)})" * (chosen.factor != 1)
        name = f"{names[limit.standard]} of {limit.threshold:g} {written(chosen.units)}".strip()
        name += converted
        # A value that does not change in 2030 is named once.
        limits.setdefault(value, AnnualLimit(value, name))
    return list(limits.values())

"""What each column of a table of means holds, by its name: sites, periods, values and errors."""

import calendar
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from zsr_dask._checks import listing, unknown_name, warn
from zsr_dask.data.sites import EAST, NORTH
from zsr_dask.data.units import is_unit
from zsr_dask.io.ingest.sheet import NoHeaderError, Sheet, fold
from zsr_dask.io.ingest.summary import IngestWarning
from zsr_dask.io.ingest.times import parse_date

# The names of the column of sites, best first. Beside a site's, a tube's ID tells replicates apart.
_IDS = ["id", "code", "ref", "reference", "no", "no.", "number"]
SITE_COLUMNS = [
    *["target", "station", "site"],
    *(
        gap.join([*noun.split(), word])
        for noun in ("site", "station", "location", "diffusion tube", "tube", "dt")
        for word in _IDS
        for gap in (" ", "_", "", "-", ".")
    ),
    *["id", "code"],
    *(f"{noun}{gap}name" for noun in ("site", "station", "location") for gap in (" ", "_", "")),
    *["name", "location", "tube", "address"],
]

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], name[:4])
}
_YEAR = r"(?:19|20)\d\d"
_START = re.compile(r"start(ed)?|from|begin|on|out|deploy(ed|ment)|installed|exposed")
_END = re.compile(r"end(ed)?|to|until|off|in|stop|finish|collect(ed|ion)|removed|retrieved")
_ABOUT_TIME = re.compile(
    r"date|time|datetime|period|exposure|sampl(e|ing)|tubes?|of|utc|gmt|local|[dmyhs]+|\d+"
)
_OF_A_VALUE = re.compile(
    r"annual|monthly|mean|average|avg|conc|concentrations?|values?|results?|readings?|measured"
    r"|raw|data|bias|adjusted|unadjusted|corrected|annuali[sz]ed|and|in|of"
)
_NAMES_A_VALUE = re.compile(r"mean|average|conc|concentrations?|values?|results?|readings?")
_REPLICATE = re.compile(r"(?:(?:tube|rep|replicate|sample) )?([1-9a-f])")
_UNCERTAINTY = re.compile(
    r"unc|uncert\w*|incert\w*|\w*unsicherheit|onzekerheid|err|errors?|se|sem|stderr|sigma|±"
)
_OF_AN_UNCERTAINTY = re.compile(
    r"standard|std|rel|relative|abs|absolute|expanded|combined|measurement|estimated|total"
    r"|of|the|mean|in|k|1|2|95|ci|confidence"
)
_UNITS_COLUMN = re.compile(
    r"((concentration|measurement|result|value) )?(units?|uom|einheit|unidad(es)?|unités?)"
    r"( of measure(ment)?| name)?"
)
_POLLUTANT_COLUMN = re.compile(
    r"(air )?(pollutant|parameter|species|variable|determinand|analyte|component)( name)?"
)
_CONCENTRATION = re.compile(
    r"(?<![a-z])(?:pp[bm]v?|pphm|([μumn]g)[ ._/]*m[ ^]*[-−]?3)(?![a-z\d])", re.IGNORECASE
)
_POLLUTANTS = {"no2", "nox", "so2", "o3", "nh3", "pm10", "pm25", "benzene"}
_ABOUT_THE_FILE = re.compile(r"©|copyright|(updat|generat|download|export|creat|print|publish)ed")

# The names of columns in which "yes" keeps a mean, in which it rejects one, and that do not say.
KEEPS = r"valid|validity|included?|use|used|usable|keep|accept(ed)?|ok|pass(ed)?|qa|qc|qaqc"
REJECTS = r"(in|not )valid(ated)?|exclude(d)?|reject(ed)?|void|omit|flagged|outlier|suspect"
_NEUTRAL = r"flags?|quality|qualifier|validation|status"
_OF_A_FLAG = r"is|data|result|sample|tube|measurement|value|mean|code|check|control|y|n|yes|no"
_FLAG = re.compile(
    rf"(({_OF_A_FLAG}) )*({KEEPS}|{REJECTS}|{_NEUTRAL})"
    rf"( ({KEEPS}|{_NEUTRAL}|{_OF_A_FLAG}))*"
)
_CAPTURE = re.compile(
    r"((annual|valid|data|time|temporal|percent|period|year) )*"
    r"(capture|coverage|completeness|availability|dc|months|(number|no|n) (of )?(valid )?months)"
    r"( (rate|for|of|in|the|full|calendar|monitoring|period|year|valid|data|months))*"
)
_ANNUALISED = re.compile(r"(is )?annuali[sz]ed( y n| yes no)?")


class Period(NamedTuple):
    """A calendar month or year. Either part is 0 if it is not given."""

    year: int = 0
    month: int = 0


@dataclass(frozen=True)
class Heading:
    """A column's name, taken apart. `words` are what is left of it."""

    column: int
    output: str | None
    period: Period
    units: str | None
    words: tuple[str, ...]

    def has(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.fullmatch, self.words))

    def besides(self, *patterns: re.Pattern[str]) -> str:
        """The words that match none of the patterns."""
        return " ".join(w for w in self.words if not any(p.fullmatch(w) for p in patterns))


def words_of(text: str) -> list[str]:
    """The words and numbers in a name, however they are joined.

    >>> words_of("StartDate"), words_of("NO₂_Jan-21")
    (['start', 'date'], ['no', '2', 'jan', '21'])
    """
    text = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", unicodedata.normalize("NFKC", text))
    return re.findall(r"[^\W\d_]+|\d+|±", re.sub(r"\+/?-", "±", text).casefold())


def without_output(text: str, outputs: Iterable[str]) -> tuple[str | None, str]:
    """The output that a text names, if it names one, and the rest of the text."""
    text = unicodedata.normalize("NFKC", text)
    for output in sorted(outputs, key=len, reverse=True):
        spelling = r"[\W_]?".join(re.findall(r"[^\W_]", unicodedata.normalize("NFKC", output)))
        if match := re.search(rf"(?<![^\W_]){spelling}(?![^\W_])", text, re.IGNORECASE):
            return output, f"{text[: match.start()]} {text[match.end() :]}"
    return None, text


def concentration_units(text: str) -> list[str]:
    """The units of concentration in a text, with or without brackets.

    >>> concentration_units("NO2_ugm3 or ppb")
    ['ug/m3', 'ppb']
    """
    found = _CONCENTRATION.finditer(unicodedata.normalize("NFKC", text))
    return [f"{match[1]}/m3" if match[1] else match[0] for match in found]


def split_period(words: Sequence[str]) -> tuple[Period, list[str]]:
    """The month and year among some words, and the other words.

    >>> split_period(["jan", "21"])[0], split_period(["mean", "2021", "03"])
    (Period(year=2021, month=1), (Period(year=2021, month=3), ['mean']))
    """
    rest = list(words)

    def take(pattern: str) -> str:
        word = next((word for word in rest if re.fullmatch(pattern, word)), "")
        if word:
            rest.remove(word)
        return word

    month, year = _MONTHS.get(take("|".join(_MONTHS)), 0), int(take(_YEAR) or 0)
    # In "21-Jan" the number may be a day.
    if month and not year and not words[0].isdigit() and (short := take(r"\d\d")):
        year = int(short) + (1900 if int(short) >= 69 else 2000)
    elif year and not month:
        # After a word, as in "2021 tube 2", a number is no month.
        numbered = take(r"0\d|1[0-2]") or (take(r"[1-9]") if len(rest) == 1 else "")
        month = int(numbered or 0)
    return Period(year, month), rest


def months_dated(texts: Sequence[str], dayfirst: bool | None) -> list[Period] | None:
    """The months of some dates that are all the 1st, which is how a spreadsheet keeps "Jan-21"."""
    dates = [parse_date(re.sub(r"[ T]00:00(:00(\.0+)?)?$", "", text)) for text in texts]
    for order in (0, 1) if dayfirst is None else (int(not dayfirst),):
        if all(date[order] is not None for date in dates):
            days = np.array([date[order] for date in dates], "M8[s]").tolist()
            if all(day.day == 1 for day in days):
                return [Period(day.year, day.month) for day in days]
    return None


def is_date(text: str) -> bool:
    """Whether a text begins with a whole date."""
    return len(words_of(text)) > 2 and any(
        parse_date(part) != (None, None) for part in (text, re.split("[ T]", text)[0])
    )


def spans_two_years(text: str) -> bool:
    """Whether a text may name a financial year.

    >>> [spans_two_years(text) for text in ("2010-11", "2019/2020", "FY19", "2010-12")]
    [True, True, True, False]
    """
    pair = re.search(rf"(?<!\d)({_YEAR}|\d\d) ?[-–/_] ?({_YEAR}|\d\d)(?!\d)", text)
    follows = pair and (int(pair[2]) - int(pair[1])) % 100 == 1 and len(pair[1]) >= len(pair[2])
    return bool(follows or "fy" in words_of(text)) and not is_date(text)


def financial_years(source: str, names: Iterable[str]) -> ValueError:
    """The error for periods such as 2010-11."""
    return ValueError(
        f"{source}: {listing(names)} may stand for financial years, and the table does not say "
        "when those begin. Give a row for each period, with columns 'start' and 'end'. If months "
        "are meant, write them as 'Nov 2010'."
    )


def _heading(column: int, name: str, outputs: Collection[str]) -> Heading:
    output, text = without_output(name, [*outputs, *_POLLUTANTS])
    text = re.sub(r"\(\d[.,]\d+\)", " ", text)  # Defra's sheets give the bias factor so.
    units = next(iter(concentration_units(text)), None)
    text = _CONCENTRATION.sub(" ", text)
    for match in re.finditer(r"[(\[]([^()\[\]]*[^()\[\]\d][^()\[\]]*)[)\]]", text):
        if is_unit(match[1]):
            units, text = match[1].strip(), text.replace(match[0], " ")
    # In "95%" the sign belongs to a level of confidence.
    percent = r"(?<!95)(?<!95 )%|(?<![a-z])(per ?cent(age)?|pct|perc)(?![a-z])"
    text, signs = re.subn(percent, " ", text, flags=re.IGNORECASE)
    period, words = split_period(words_of(text))
    return Heading(column, output, period, "%" if signs else units, tuple(words))


class Header:
    """The columns of one table of means.

    Attributes
    ----------
    site : the column of the sites' names
    described : the name that the model has for each column of side information
    values : the columns of means
    ends : the columns of the date, and perhaps the time, of "start" and of "end", if it has both
    year, month, day, pollutant : the columns that give these for each row, or None
    """

    def __init__(
        self, sheet: Sheet, outputs: Collection[str], describe: Sequence[str], dayfirst: bool | None
    ) -> None:
        self._sheet, self._outputs = sheet, outputs
        present = {fold(name) for name in sheet.names}
        key = next((key for key in SITE_COLUMNS if key in present), SITE_COLUMNS[0])
        self.site = sheet.column(key)
        self.described = {
            column: name for name in describe if (column := self._describing(name)) is not None
        }
        # pandas tells columns of one name apart as NO2, NO2.1 and NO2.2.
        stems = [re.sub(r"\.\d$", "", name) for name in sheet.names]
        self._headings = [
            _heading(column, stem if stem in sheet.names[:column] else name, outputs)
            for column, (name, stem) in enumerate(zip(sheet.names, stems, strict=True))
            if name and column != self.site and column not in self.described
        ]
        self._headings = [h for h in self._headings if h.output in (None, *outputs)]
        self._read_dated_headings(dayfirst)
        self.year = self._named(r"((calendar|monitoring|reporting|sampling|data) )?year")
        self.month = self._named(r"(year )?month( year| name)?")
        if self.month is None:
            self.month = self._named(r"((monitoring|sampling|exposure) )?period")
        self.day, self.pollutant = self._named("date|day|time"), self._named(_POLLUTANT_COLUMN)
        self.ends = {"start": self._end(_START), "end": self._end(_END)}
        self._check_years_are_calendar_years()
        self.values = self._without_summaries(self._value_columns())
        if self.is_wide:
            self.values = self._with_years(self.values)
            self._check_nothing_is_missed()
        self._warn_of_bias()
        if self.is_wide or not all(self.ends.values()):
            self.ends = {}
            if (column := self._named("week|fortnight|quarter|season|hour")) is not None:
                raise ValueError(
                    f"{sheet.source} does not give the dates of each {sheet.names[column]!r}. "
                    "Add columns 'start' and 'end'."
                )
        if self.pollutant is None and not all(value.output for value in self.values):
            output = self._only_output()
            self.values = [replace(value, output=value.output or output) for value in self.values]

    @property
    def is_wide(self) -> bool:
        """Whether the columns' names give the periods."""
        return any(self.values[0].period)

    @property
    def title(self) -> str:
        """The text above the header, less any lines on when the file was made."""
        lines = (" ".join(row) for row in self._sheet.title)
        return "\n".join(line for line in lines if not _ABOUT_THE_FILE.search(line.casefold()))

    def year_in_title(self) -> int:
        """The year of months that are given without one. A worksheet's name may give it too."""
        for text in self.title, " ".join(self._sheet.holders[:-2]):
            years = set(re.findall(rf"(?<!\d){_YEAR}(?:[-–/]\d\d)?(?!\d)", text))
            if len(years) == 1 and min(years).isdigit():
                return int(min(years))
            if years:
                break
        raise ValueError(
            f"{self._sheet.source} does not settle which year its months are in. Add a column "
            "'year', or write the months as 'Jan 2021'."
        )

    def units_columns(self, output: str) -> list[int]:
        """The columns that give the units of an output's values, row by row."""
        return [
            heading.column
            for heading in self._headings
            if heading.output in (None, output) and _UNITS_COLUMN.fullmatch(" ".join(heading.words))
        ]

    def uncertainty(self, value: Heading) -> Heading | None:
        """The column that gives the uncertainty of a column of means."""
        others = {"".join(heading.words) for heading in self._headings} - {""}
        stated = []
        for heading in self._headings:
            applies = heading.output in (None, value.output) and all(
                part in (0, wanted)
                for part, wanted in zip(heading.period, value.period, strict=True)
            )
            if not applies or not heading.has(_UNCERTAINTY):
                continue
            rest = heading.besides(_UNCERTAINTY, _OF_AN_UNCERTAINTY).replace(" ", "")
            if not rest:
                stated.append(heading)
            elif rest not in others and any(word.startswith("unc") for word in heading.words):
                raise ValueError(
                    f"{self._sheet.source}: it is not clear what {self._name(heading)!r} is the "
                    "uncertainty of. Name it 'uncertainty' or 'uncertainty (%)', or delete it."
                )
        stated = [heading for heading in stated if heading.output] or stated
        if len(stated) > 1:
            raise ValueError(
                f"{self._sheet.source} has several columns of uncertainty: "
                f"{listing(map(self._name, stated))}. Keep one."
            )
        return stated[0] if stated else None

    def flags(self, value: Heading) -> list[Heading]:
        """The columns that say whether a column's means are valid."""
        return [h for h in self._about(value, _FLAG) if h.units != "%"]

    def captures(self, value: Heading) -> list[Heading]:
        """The columns that say how much of their periods a column's means cover."""
        stated = self._about(value, _CAPTURE)
        stated += [h for h in self._about(value, re.compile("valid( data)?")) if h.units == "%"]
        # Beside a column for each month, a data capture is the year's.
        return [heading for heading in stated if heading.period.month == value.period.month]

    def annualised(self, value: Heading) -> list[Heading]:
        """The columns that say, row by row, whether a column's means are annualised."""
        return self._about(value, _ANNUALISED)

    def _about(self, value: Heading, pattern: re.Pattern[str]) -> list[Heading]:
        """The columns with such a name that speak of this column of means, and not of another."""
        replicate = value.besides(_OF_A_VALUE)[-1:]
        alike: dict[object, list[Heading]] = {}
        for heading in self._headings:
            name = " ".join(word for word in heading.words if word != replicate)
            parts = zip(heading.period, value.period, strict=True)
            if (
                pattern.fullmatch(name)
                and heading.output in (None, value.output)
                and all(part == wanted or 0 in (part, wanted) for part, wanted in parts)
            ):
                alike.setdefault(replace(heading, column=0), []).append(heading)
        # Of several columns with one name, each follows its means.
        return [
            next((h for h in same if h.column > value.column), same[-1]) for same in alike.values()
        ]

    def _check_years_are_calendar_years(self) -> None:
        """Refuse financial years. Among other months, 2010-11 is November."""
        if all(self.ends.values()) and not any(heading.period.month for heading in self._headings):
            return
        beside = re.compile(r"\d+|fy|financial|fiscal|year")
        spanning = [
            heading
            for heading in self._headings
            if not heading.besides(_OF_A_VALUE, beside)
            and (spans_two_years(self._name(heading)) or {"financial", "fiscal"} & {*heading.words})
        ]
        has_months = any(h.period.month for h in self._headings if h not in spanning)
        if spanning and not has_months and self.month is None:
            raise financial_years(self._sheet.source, map(self._name, spanning))

    def _name(self, heading: Heading) -> str:
        return self._sheet.names[heading.column]

    def _describing(self, name: str) -> int | None:
        if (column := self._sheet.find(name)) is not None:
            return column
        spellings = {"".join(words_of(name))}
        for axis in EAST, NORTH:
            if fold(name) in axis[:-1]:
                spellings = set(axis[:-1])
        beside = r"site|station|wgs|84|deg(rees)?|decimal|dd|[xyen]|os|grid|ref(erence)?|m"
        for column, other in enumerate(self._sheet.names):
            words = words_of(other)
            if fold(name) in (*EAST, *NORTH):
                words = [word for word in words if not re.fullmatch(beside, word)]
            if "".join(words) in spellings:
                return column
        return None

    def _named(self, pattern: str | re.Pattern[str]) -> int | None:
        columns = (h.column for h in self._headings if re.fullmatch(pattern, " ".join(h.words)))
        return next(columns, None)

    def _end(self, pattern: re.Pattern[str]) -> list[int]:
        """The column of one end of the periods, or its columns of date and of time."""
        found = [h for h in self._headings if pattern.fullmatch(h.besides(_ABOUT_TIME))]
        found = [heading for heading in found if not (heading.output or heading.units)]
        clocks = [h.column for h in found if "time" in h.words and "date" not in h.words]
        dates = [heading for heading in found if heading.column not in clocks]
        dates = [h for h in dates if {"start", "end"} & set(h.words)] or dates
        if len(dates) > 1:
            raise ValueError(
                f"{self._sheet.source}: {listing(map(self._name, dates))} all name one end of the "
                "periods. Keep one."
            )
        return [heading.column for heading in dates] + clocks[:1]

    def _read_dated_headings(self, dayfirst: bool | None) -> None:
        dated = [heading for heading in self._headings if is_date(self._name(heading))]
        names = [self._name(heading) for heading in dated]
        if (months := months_dated(names, dayfirst)) is None:
            raise ValueError(
                f"{self._sheet.source}: the columns {listing(names)} do not say when their periods "
                "end. Name them as months, such as 'Jan 2021', or give a row for each period, "
                "with its start and end."
            )
        for heading, month in zip(dated, months, strict=True):
            self._headings[self._headings.index(heading)] = replace(heading, period=month, words=())

    def _value_columns(self) -> list[Heading]:
        """The columns that may hold means: by month or year, or else for each row's period."""
        possible = [
            heading
            for heading in self._headings
            if not (rest := heading.besides(_OF_A_VALUE))
            or (
                _REPLICATE.fullmatch(rest)
                and (heading.output or any(heading.period) or " " in rest)
            )
            if heading.output or heading.units != "%"
        ]
        dated = [heading for heading in possible if any(heading.period)]
        named = [heading for heading in possible if heading.output and not any(heading.period)]
        has_months = any(heading.period.month for heading in dated)
        if dated and (not named or (has_months and not all(self.ends.values()))):
            return dated
        unnamed = [
            heading
            for heading in possible
            if heading.has(_NAMES_A_VALUE) or heading.besides(_OF_A_VALUE) or not heading.words
            if heading.words or heading.units
        ]
        if not (named or unnamed):
            error = unknown_name("column", next(iter(self._outputs)), self._sheet.names)
            raise NoHeaderError(f"{self._sheet.source}: {error}")
        return named or unnamed

    def _without_summaries(self, values: list[Heading]) -> list[Heading]:
        """Leave out what was worked out from other columns, so that nothing counts twice."""
        monthly = {value.period.year for value in values if value.period.month}
        groups: dict[object, list[Heading]] = {}
        for value in values:
            if value.period.month or not monthly & {value.period.year, 0}:
                groups.setdefault((value.output, value.period), []).append(value)
        kept = []
        for group in groups.values():
            plain = [value for value in group if not value.words]
            replicates = [value for value in group if value.besides(_OF_A_VALUE)]
            # Beside "NO2 1" and "NO2 2", "NO2" is their mean. Beside only "NO2 2" it is the first.
            numbered = any(value.besides(_OF_A_VALUE)[-1] in "1a" for value in replicates)
            if len(group) == len(replicates) == 1 and group[0].period.month:
                raise self._unclear(group[0])  # Such as "6 Jan".
            group = (plain if plain and numbered else plain + replicates) or group
            if len({tuple(filter(_OF_A_VALUE.fullmatch, value.words)) for value in group}) > 1:
                raise ValueError(
                    f"{self._sheet.source}: {listing(map(self._name, group))} are for the same "
                    "period. Keep the one that the model should learn from."
                )
            kept += group
        return sorted(kept, key=lambda value: value.column)

    def _with_years(self, values: list[Heading]) -> list[Heading]:
        """Give bare months the years that stand above them, as merged cells do."""
        above = next((row for row in reversed(self._sheet.title) if any(row)), [])
        years = {at: int(cell) for at, cell in enumerate(above) if re.fullmatch(_YEAR, cell)}
        if values[0].column in years and self.year is None:
            for at, value in enumerate(values):
                year = years[max(column for column in years if column <= value.column)]
                period = Period(value.period.year or year, value.period.month)
                values[at] = replace(value, period=period)
        bare = [value.period.month for value in values if not value.period.year]
        # A financial year runs from April to March. Columns in the alphabet's order do not wrap.
        steps = [(later - earlier) % 12 for earlier, later in pairwise(bare)]
        if bare != sorted(bare) and 2 * sum(step < 2 for step in steps) > len(steps):
            raise ValueError(
                f"{self._sheet.source}: the months from {calendar.month_name[bare[0]]} run into "
                "another year. Write each with its year, as in 'Jan 2021'."
            )
        return values

    def _check_nothing_is_missed(self) -> None:
        """Refuse a month or year that would be lost for the other words in its column's name."""
        months, years = ({value.period[at] for value in self.values} for at in (1, 0))
        for heading in self._headings:
            year, month = heading.period
            # "Population 2011" is no mean, but "2019 (provisional)" is.
            leads = words_of(self._name(heading))[:1] == [str(year)] or heading.output
            if (month and month not in months) or (
                year and leads and not month and not years & {year, 0}
            ):
                raise self._unclear(heading)

    def _unclear(self, heading: Heading) -> ValueError:
        return ValueError(
            f"{self._sheet.source}: it is not clear whether {self._name(heading)!r} holds means. "
            "Name it by its month or year alone, or delete it."
        )

    def _warn_of_bias(self) -> None:
        for heading in self._headings:
            if "bias" in heading.words and all("bias" not in v.words for v in self.values):
                warn(
                    f"{self._sheet.source}: the means are read as they stand, and "
                    f"{self._name(heading)!r} is not used. Unless some of the tubes hang at "
                    "stations, correct them for their bias first.",
                    IngestWarning,
                )

    def _only_output(self) -> str:
        """The output that is meant where the columns name none."""
        text = " ".join([self.title, *self._sheet.holders[:-2], *self._sheet.names])
        named = [output for output in self._outputs if without_output(text, [output])[0]]
        if len(named) == 1:
            return named[0]
        output, other = next(iter(self._outputs)), without_output(text, _POLLUTANTS)[0]
        if len(self._outputs) > 1 or (other and "".join(words_of(output)) in _POLLUTANTS):
            raise ValueError(
                f"{self._sheet.source} does not say that its means are of one of "
                f"{listing(self._outputs)}. Name it in the header, or in a column 'pollutant'."
            )
        return output

"""One date or time of day, as people and agencies spell it, to seconds."""

import datetime as dt
import re
from functools import lru_cache

from dateutil import parser

from zsr_dask.io.store.schema import DAY, HOUR

# The seconds since 1970 if the day comes first, and if the month does. None where impossible.
Date = tuple[int | None, int | None]
# The seconds since midnight, and whether an offset has made them UTC.
Clock = tuple[int, bool]

_EPOCH = dt.datetime(1970, 1, 1)
_EXCEL_DAYS_TO_1970 = 25569

_ZONE = r"\s*(?P<utc>Z|UTC|GMT)?\s*(?:(?P<sign>[+-])(?P<zh>\d\d?):?(?P<zm>\d\d)?)?"
_CLOCK = re.compile(
    r"(?P<h>\d\d?)(?:[:.h]?(?P<m>\d\d)(?:[:.]?(?P<s>\d\d(?:[.,]\d+)?))?|\.0)?"
    rf"\s*(?:(?P<half>[ap])\.? ?m\.?|h|uhr)?{_ZONE}",
    re.IGNORECASE,
)
_INTERVAL = re.compile(r"(\d\d?):(\d\d) ?[-–] ?(\d\d?):(\d\d)")
_ISO_MINUTES = re.compile(r"(\dT\d\d:\d\d)-")
_NUMERIC_DATE = r"\d{1,4}[-/.] ?\d\d?[-/.] ?\d{1,4}\.?|\d{8}"
_DATE_THEN_CLOCK = re.compile(rf"({_NUMERIC_DATE})(?:[T_]|,? )(\d.*)")
_CLOCK_WITHIN = re.compile(
    r"(.*?)(?:^|[T:]|,? )(\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?(?: ?(?:Z|UTC|GMT))?"
    r"(?: ?[+-]\d\d:?\d\d)?),?( .*|)",
    re.IGNORECASE,
)
_YEAR_FIRST = re.compile(r"(\d{4})(?:\.0)?[-/.|年] ?(\d\d?)(?:\.0)?[-/.|月] ?(\d\d?)(?:\.0)?[日.]?")
_YEAR_LAST = re.compile(r"(\d\d?)[-/. |] ?(\d\d?)[-/. |] ?(\d{4}|(?<!\|)\d\d)\.?")
_COMPACT = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)(\d\d)?(\d\d)?(\d\d)?")


def split_stamp(text: str) -> tuple[str, str]:
    """The date and the time of day in a stamp.

    >>> split_stamp("10/03/2004 18.00.00"), split_stamp("6:00 PM 1 Feb 2020")
    (('10/03/2004', '18.00.00'), ('1 Feb 2020', '6:00 PM'))
    """
    # After ISO's T, what follows the minutes is an offset and never the end of a period.
    text = _ISO_MINUTES.sub(r"\1:00-", text) if "T" in text else text
    if match := _DATE_THEN_CLOCK.fullmatch(text):
        return match[1], match[2]
    if match := _CLOCK_WITHIN.fullmatch(text):
        return (match[1] + match[3]).strip(), match[2]
    return text, ""


def _day(year: object, month: object, day: object) -> int | None:
    try:
        date = dt.date(*(int(str(part)) for part in (year, month, day)))
    except ValueError:
        return None
    return (date.toordinal() - _EPOCH.toordinal()) * DAY


def is_unix_time(text: str) -> bool:
    return text.isdigit() and len(text) in (9, 10, 13) and not _COMPACT.fullmatch(text)


def may_start_with_year(text: str) -> bool:
    """Whether a date such as 19-01-15 could as well be in 2019."""
    return re.fullmatch(r"\d\d-\d\d?-\d\d?", text) is not None


def as_year_first(text: str) -> int | None:
    """The seconds of a date such as 21/03/01 if it is the first of March 2021."""
    match = re.fullmatch(r"(\d\d)[-/.](\d\d?)[-/.](\d\d)", text)
    return _day(2000 + int(match[1]), match[2], match[3]) if match else None


@lru_cache(maxsize=2**15)
def parse_date(text: str) -> Date:
    if match := _YEAR_LAST.fullmatch(text):
        first, second, year = match.groups()
        full = int(year) + (0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000)
        return _day(full, second, first), _day(full, first, second)
    if match := _YEAR_FIRST.fullmatch(text):
        seconds = _day(*match.groups())
    elif match := re.fullmatch(r"(\d{4})[-/](\d\d)", text):
        seconds = _day(match[1], match[2], 1)
    elif match := _COMPACT.fullmatch(text):
        day = _day(*match.groups()[:3])
        clock = _parse_clock(":".join(filter(None, match.groups()[3:])))
        seconds = None if day is None or clock is None else day + clock[0]
    elif is_unix_time(text):
        seconds = int(text) // (1000 if len(text) == 13 else 1)
    elif re.fullmatch(r"[2-6]\d{4}([.,]\d+)?", text):
        # A spreadsheet's count of days. Its few decimals cannot place the second.
        seconds = round((float(text.replace(",", ".")) - _EXCEL_DAYS_TO_1970) * 1440) * 60
    else:
        seconds = _with_month_name(text.replace("|", " "))
    return seconds, seconds


def _with_month_name(text: str) -> int | None:
    months = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
    if len(text) > 40 or ":" in text or not re.search(months, text, re.IGNORECASE):
        return None
    try:
        # A part that the text lacks would come from the default, so two defaults must agree.
        first, second = (
            parser.parse(
                text, default=dt.datetime(year, 1, year % 10), dayfirst=True, ignoretz=True
            )
            for year in (2001, 2002)
        )
    except (ValueError, OverflowError):
        return None
    return int((first - _EPOCH).total_seconds()) if first == second else None


def parse_clocks(texts: list[str]) -> list[Clock | None]:
    """The times of day in one column. Whether 100 or 04:00-05:00 is meant depends on the rest."""
    spans = [match for text in texts if (match := _INTERVAL.fullmatch(text))]
    minutes = [(int(m[3]) * 60 + int(m[4]) - int(m[1]) * 60 - int(m[2])) % 1440 for m in spans]
    if spans and max(minutes) <= 60:  # Periods, not offsets: take the start of each.
        texts = [_INTERVAL.sub(r"\1:\2", text) for text in texts]
    if any(text.isdigit() and len(text) in (3, 4) for text in texts):
        texts = [text.zfill(4) if text.isdigit() else text for text in texts]
    return [_parse_clock(text) for text in texts]


def _parse_clock(text: str) -> Clock | None:
    if not text:
        return 0, False
    if not (match := _CLOCK.fullmatch(text)):
        return None
    hour, minute = int(match["h"]), int(match["m"] or 0)
    second = float((match["s"] or "0").replace(",", "."))
    if match["half"]:
        if hour > 12:
            return None
        hour = hour % 12 + 12 * (match["half"].lower() == "p")
    seconds = hour * HOUR + minute * 60 + round(second)
    offset = int(match["zh"] or 0) * HOUR + int(match["zm"] or 0) * 60
    if minute > 59 or second >= 60 or seconds >= DAY + HOUR or offset > 14 * HOUR:
        return None
    return seconds + (offset if match["sign"] == "-" else -offset), bool(
        match["utc"] or match["sign"]
    )

"""Parsing of dates in lowercase table cells and questions."""

import datetime
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from tome.projects.neural_programmer.numbers import TIME_PATTERN, parse_time

YEAR_PATTERN = r"(?P<year>[12]\d{3})\b"

_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    r"(?P<month>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b\.?"
)
_DAY, _MONTH_DIGITS = r"(?P<day>[0-3]?\d)(?:st|nd|rd|th)?\b", r"(?P<month>0?[1-9]|1[0-2])\b"
_DATE_PATTERNS = [
    re.compile(rf"\b{pattern}")
    for pattern in (
        rf"{YEAR_PATTERN}[-/.]{_MONTH_DIGITS}[-/.](?P<day>[0-3]?\d)(?!\d)",
        r"(?P<first>[0-3]?\d)(?P<separator>[-/.])(?P<second>[0-3]?\d)(?P=separator)(?P<year>[12]\d{3}|\d\d)\b",
        rf"{_DAY}\.?[\s-]+(?:of )?{_MONTH}(?:,?[\s-]+{YEAR_PATTERN})?",
        rf"(?:{_DAY}-)?{_MONTH}-(?P<year>\d\d)\b",
        rf"{_MONTH}\s+{_DAY}(?:-\d\d?)?(?:,?\s+{YEAR_PATTERN})?",
        rf"{_MONTH},?[\s-]+(?:of )?{YEAR_PATTERN}",
        rf"{_MONTH_DIGITS}/{YEAR_PATTERN}",
        rf"q(?P<quarter>[1-4])[\s/-]+{YEAR_PATTERN}",
        r"(?P<year>[12]\d{3})[\s/-]*q(?P<quarter>[1-4])\b",
    )
]
_YEAR_MONTH = re.compile(rf"{YEAR_PATTERN}[-/](?P<month>0[1-9]|1[0-2])")
_DETECTION_CELL_COUNT = 200  # cells sampled to detect a date column
_CENTURY_CUTOFF, _AMBIGUOUS_YEARS = 50, range(30, 50)  # two-digit years; spreadsheets disagree on 30 to 49
_SECONDS_PER_DAY = 86_400
_SERIAL_EPOCH, _MIN_SERIAL, _MAX_SERIAL = datetime.date(1899, 12, 30), 10_000, 73_050  # 1927 to 2099


class Date(NamedTuple):
    """A date in which 0 denotes an unspecified field."""

    year: int
    month: int = 0
    day: int = 0

    @property
    def value(self) -> int:
        return self.year * 10_000 + self.month * 100 + self.day


class DateMatch(NamedTuple):
    """A regular expression match of a date."""

    match: re.Match[str]

    @property
    def is_day_first(self) -> bool | None:
        """Whether the day precedes the month, or None if the matched text does not determine the order."""
        if "separator" not in self.match.re.groupindex:
            return None
        first, second = map(int, self.match.group("first", "second"))
        return True if first > 12 or self.match["separator"] == "." else False if second > 12 else None

    @property
    def is_quarter(self) -> bool:
        return "quarter" in self.match.re.groupindex

    def to_date(self, is_day_first: bool | None = None) -> Date:
        """Converts the match to a date. `is_day_first` applies only if the matched text is ambiguous."""
        fields = self.match.groupdict()
        year = int(fields["year"] or 0)
        if len(fields["year"] or "") == 2:
            year += 1900 if year >= _CENTURY_CUTOFF else 2000
        if self.is_quarter:
            return Date(year, 3 * int(fields["quarter"]) - 2)
        if "separator" in fields:
            is_day_first = is_day_first if self.is_day_first is None else self.is_day_first
            return Date(year, *map(int, (fields["first"], fields["second"])[:: -1 if is_day_first else 1]))
        month = int(fields["month"]) if fields["month"].isdigit() else _MONTH_NAMES.index(fields["month"][:3]) + 1
        return Date(year, month, int(fields.get("day") or 0))

    def get_parse_warning(self, is_day_first: bool | None) -> str | None:
        if is_day_first is None and self.to_date(True) != self.to_date(False):
            return f"the order of day and month in {self.match[0]} is ambiguous; use ISO dates such as 2024-01-31"
        if int(self.match["year"] or 0) in _AMBIGUOUS_YEARS:
            return f"{self.match[0]} is parsed as the year {self.to_date().year}; use four-digit years"
        return None


def find_first_date(text: str) -> DateMatch | None:
    matches = [match for pattern in _DATE_PATTERNS if (match := pattern.search(text))]
    return DateMatch(min(matches, key=lambda match: (match.start(), -match.end()))) if matches else None


def match_year_month(text: str) -> DateMatch | None:
    """Matches `YYYY-MM` at the start of `text`. `find_first_date` skips that format, as `2004-05` may be a season."""
    return DateMatch(match) if (match := _YEAR_MONTH.match(text)) else None


def parse_column_dates(texts: Sequence[str]) -> tuple[list[float], bool | None, str | None] | None:
    """Returns `(values, is_day_first, parse_warning)`, or None unless most cells with digits are dates.

    A value is the number YYYYMMDD plus the time as a fraction of a day.
    """
    sample = [text for text in texts if any(map(str.isdigit, text))][:_DETECTION_CELL_COUNT]
    are_months = all(map(_YEAR_MONTH.fullmatch, sample)) and any(int(t[2:4]) + 1 != int(t[5:]) for t in sample)
    find_date = match_year_month if are_months else find_first_date
    if 2 * sum(find_date(text) is not None for text in sample) <= len(sample):
        return None
    dates = list(map(find_date, texts))
    orders = {date.is_day_first for date in dates if date} - {None}
    is_day_first = orders.pop() if len(orders) == 1 else None

    def parse_cell(text: str, date: DateMatch | None) -> float:
        if not date:
            return float(Date(int(year[0])).value) if (year := re.search(YEAR_PATTERN, text)) else math.nan
        time_match = TIME_PATTERN.search(text, date.match.end())
        seconds = parse_time(time_match) * (1 if time_match[3] else 60) if time_match else 0
        return date.to_date(is_day_first).value + seconds % _SECONDS_PER_DAY / _SECONDS_PER_DAY

    warning = next(filter(None, (date.get_parse_warning(is_day_first) for date in dates if date)), None)
    return list(map(parse_cell, texts, dates, strict=True)), is_day_first, warning


def convert_serials(numbers: Sequence[float]) -> list[float] | None:
    """Converts a spreadsheet's date serials to date values; None unless all of `numbers` are plausible ones or NaN."""
    if all(map(math.isnan, numbers)) or any(number < _MIN_SERIAL or number > _MAX_SERIAL for number in numbers):
        return None

    def convert_serial(serial: float) -> float:
        date = _SERIAL_EPOCH + datetime.timedelta(int(serial))
        return Date(date.year, date.month, date.day).value + serial % 1

    return [number if math.isnan(number) else convert_serial(number) for number in numbers]

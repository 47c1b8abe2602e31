"""Numeric values of columns and questions, and answer normalization."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from tome.projects.neural_programmer import dates, numbers, units
from tome.projects.neural_programmer.dates import Date, DateMatch

_ASCII_PUNCTUATION = str.maketrans("‘’´`“”‐‑‒–—−", "''''\"\"------")
_FOOTNOTE = re.compile(r"(?<=.)(?:\[[^\]]*\]|[•♦†‡*#+]| \([^)]*\))$")
_WORD = re.compile(r"\d+(?:[.,:]\d+)*[^\W\d_]*|[^\W\d_]+")
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DATE_COLUMN_NAME = re.compile(r"\b(?:dates?|timestamp|fecha|due)\b|datum\b")
_COLUMN_NAME_UNIT = re.compile(r"[(\[](?:in )?(°?[^\W\d_]{1,20}[23]?(?:/[a-z]+)?)[)\]]$")
_CURRENCY = re.compile(r"[$€£¥₹₩₽](?= ?\d)|(?<=\d) ?[$€£¥₹₩₽]")
_MAX_PARSED_CHARACTERS = 200  # length of the cell prefix that is searched for a value


class ColumnValues(NamedTuple):
    numbers: list[float]  # NaN for a cell without a value; a date is the number YYYYMMDD
    are_dates: bool = False
    is_day_first: bool | None = None  # None if the dates do not determine the order
    parse_warning: str | None = None
    unit: str = ""  # of `numbers`
    conflict: str | None = None  # the reason why `numbers` cannot be compared with each other


class Pivot(NamedTuple):
    """A number or date in a question, used as the operand of a comparison."""

    text: str
    word_index: int
    number: float
    date_match: DateMatch | None = None
    terms: Sequence[units.Term] = ()  # the number with the following word, which may be a unit, and further such pairs

    @property
    def word_indices(self) -> range:
        return range(self.word_index, self.word_index + len(tokenize_words(self.text)))

    @property
    def is_date(self) -> bool:
        return bool(self.date_match or re.fullmatch(dates.YEAR_PATTERN, self.text))

    def get_bounds(self, values: ColumnValues) -> tuple[float, float]:
        """Returns the inclusive range of `values` equal to the pivot; for example, a year covers all of its days."""
        if not values.are_dates:
            prefixes = (self.terms[:count] for count in range(len(self.terms), 0, -1) if values.unit)
            converted = (units.convert_terms(terms, values.unit) for terms in prefixes)
            return (number := next((value for value in converted if value is not None), self.number)), number
        if not self.is_date:
            return math.nan, math.nan
        year, month, day = self.date_match.to_date(values.is_day_first) if self.date_match else Date(int(self.text))
        years = [number // 10_000 for number in values.numbers if not math.isnan(number)]
        year = year if year and any(years) else int(years[0])
        last_month = month + 2 * bool(self.date_match and self.date_match.is_quarter)
        return Date(year, month, day).value, math.nextafter(Date(year, last_month or 98, day or 98).value + 1, 0)

    def get_parse_warning(self, values: ColumnValues) -> str | None:
        return self.date_match.get_parse_warning(values.is_day_first) if self.date_match and values.are_dates else None


def normalize_text(text: str) -> str:
    return _normalize_characters(text).lower()


def _normalize_characters(text: str) -> str:
    """Strips accents from `text`, and normalizes whitespace, quotes and dashes."""
    if not text.isascii():
        decomposed = unicodedata.normalize("NFKD", text.translate(_ASCII_PUNCTUATION))
        text = "".join(character for character in decomposed if not unicodedata.combining(character))
    return " ".join(text.split())


def tokenize_words(text: str) -> list[str]:
    return _WORD.findall(normalize_text(text))


def parse_column_values(cells: Sequence[str], has_semicolons: bool = False, name: str = "") -> ColumnValues:
    """Parses the column `name`, inferring its value type, day-month order, decimal separator and unit."""
    texts: Sequence[str] = [_normalize_characters(cell[:_MAX_PARSED_CHARACTERS]) for cell in cells]
    if parsed := dates.parse_column_dates([text.lower() for text in texts]):
        return ColumnValues(parsed[0], True, *parsed[1:])
    texts, warning = numbers.normalize_separators(texts, has_semicolons)
    allow_suffixes = numbers.has_scale_suffixes("\n".join(cells))
    values = numbers.parse_column_numbers([text.lower() for text in texts], allow_suffixes)
    if _DATE_COLUMN_NAME.search(" ".join(tokenize_words(name))) and (converted := dates.convert_serials(values)):
        return ColumnValues(converted, True)
    name_unit = _COLUMN_NAME_UNIT.search(_normalize_characters(name))
    column = ColumnValues(values, parse_warning=warning, unit=name_unit[1] if name_unit else "")
    if len(currencies := {match[0].strip() for text in texts if (match := _CURRENCY.search(text))}) > 1:
        return column._replace(conflict=f"it mixes the currencies {', '.join(sorted(currencies))}")
    return _convert_quantities(column, texts, allow_suffixes)


def _convert_quantities(column: ColumnValues, texts: Sequence[str], allow_suffixes: bool) -> ColumnValues:
    """Converts `column` to one unit, if most of its numeric `texts` are quantities."""
    quantities = {row: terms for row, text in enumerate(texts) if (terms := units.parse_cell_terms(text))}
    symbols = {term.symbol for terms in quantities.values() for term in terms}
    is_scale = allow_suffixes and {*map(str.lower, symbols)} <= {"k", "m", "mn", "b", "bn", "t", "tn"}
    if is_scale or 2 * len(quantities) <= sum(not math.isnan(number) for number in column.numbers):
        return column
    unit, values, unknown = units.select_column_unit([*quantities.values()]), list(column.numbers), set()
    for row, terms in quantities.items():
        if (value := units.convert_terms(terms, unit)) is not None:
            values[row] = value
        elif terms[0].symbol.lower().removesuffix("s") != unit.lower().removesuffix("s"):
            unknown.add(terms[0].symbol)
    conflict = f"{unit} cannot be converted to {', '.join(sorted(unknown)[:3])}" if unknown else None
    return column._replace(numbers=values, unit=unit, conflict=conflict)


def extract_pivots(question: str) -> list[Pivot]:
    text, pivots, offset, allow_suffixes = normalize_text(question), [], 0, numbers.has_scale_suffixes(question)
    cased_text = _normalize_characters(question)
    while number := numbers.find_first_number(remainder := text[offset:], allow_suffixes):
        value, span = number
        if (date := dates.find_first_date(remainder)) and date.match.start() <= span.start:
            value, span = date.to_date().year or math.nan, slice(*date.match.span())
        elif date := dates.match_year_month(remainder[span.start :]):
            span = slice(span.start, span.start + date.match.end())
        # In "over 5 in 2004", `in` is a preposition.
        terms = units.parse_terms(re.sub(r"^(\S+) in \b.*", r"\1", cased_text[offset + span.start :]))
        pivots.append(Pivot(remainder[span], len(_WORD.findall(text[: offset + span.start])), value, date, terms))
        offset += span.stop
    words = enumerate(_WORD.findall(text))
    return pivots + [Pivot(word, index, _NUMBER_WORDS.index(word)) for index, word in words if word in _NUMBER_WORDS]


def normalize_answer(text: str) -> str:
    """Applies `normalize_text`, then strips footnotes, a trailing parenthetical, outer quotes and a final period."""
    text, previous = normalize_text(text), None
    while text != previous:
        previous, text = text, _FOOTNOTE.sub("", text).strip()
        text = text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' and text.count('"') == 2 else text
    return text.removesuffix(".")


def get_answer_key(text: str) -> str | float | Date:
    """Returns a hashable value that is equal for different surface forms of the same answer."""
    text = normalize_answer(text)
    if numbers.NUMBER_PATTERN.fullmatch(text) and (number := numbers.find_first_number(text)):
        return round(number[0], 6)
    date = dates.find_first_date(text) if len(text) < _MAX_PARSED_CHARACTERS else None
    return date.to_date() if date and date.match[0] == text else text


def is_correct_answer(predicted: Sequence[str], answers: Sequence[str]) -> bool:
    return set(map(get_answer_key, predicted)) == set(map(get_answer_key, answers))

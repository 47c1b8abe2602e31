"""Parsing of numbers and times in lowercase table cells and questions."""

import math
import re
from collections.abc import Sequence

_SCALE_WORDS = {"thousand": 1e3, "lakh": 1e5, "million": 1e6, "crore": 1e7, "billion": 1e9, "trillion": 1e12}
_SCALE_WORDS |= {"quadrillion": 1e15, "mio": 1e6, "mln": 1e6, "mrd": 1e9, "bln": 1e9, "milliard": 1e9, "trn": 1e12}
NUMBER_PATTERN = re.compile(
    r"(?P<minus>(?<![\w-])-[$€£]?\s?)?"
    r"(?P<digits>\d{1,3}(?:(?:,\d\d)+,\d{3}|(?:[ ,']\d{3}(?!\d))+)(?:\.\d+)?|\d*\.\d+|\d+)"
    rf"(?P<exponent>e[-+]?\d\d?\b)?(?:\s?(?P<scale>{'|'.join(_SCALE_WORDS)})s?\b)?"
)
TIME_PATTERN = re.compile(r"(\d{1,4}):(\d\d)(?::(\d\d))?([.,]\d+)?(?:\s*([ap])\.?m\b)?")

_SCALES = _SCALE_WORDS | {"k": 1e3, "t": 1e12, "tn": 1e12, "m": 1e6, "mn": 1e6, "b": 1e9, "bn": 1e9}
_SCALE_SUFFIX = re.compile(r" ?(k|[mbt]n?)\b")
_SCALE_SUFFIX_INDICATOR = re.compile(r"[$€£]|\d ?(?:[kKMB]|[mbBtT]n)\b")
_DECIMAL_COMMA = re.compile(r"\D*(?:\d{1,3}(?:[. ]\d{3})+,\d+|\d+,(?:\d\d?|\d{4,})|0,\d+|\d{1,3}(?:\.\d{3}){2,})\D*")
_DECIMAL_POINT = re.compile(r"\.(?:\d\d?|\d{4,})(?!\d)|(?<!\d)0\.\d|,\d{3}[.,]")
_AMBIGUOUS_SEPARATOR = re.compile(r"\d[.,]\d{3}")
_SWAP_SEPARATORS = str.maketrans(",.", ".,")
_PARENTHESIZED = re.compile(r"[$€£]? ?\([$€£]?[\d., ]+[%km]?\)")
_TRAILING_MINUS = re.compile(r"(?![12]\d{3}-)[$€£]?[\d., ]+-")  # excludes open year ranges such as `1999-`
_SPREADSHEET_ERROR = re.compile(r"#[a-z]")  # such as `#DIV/0!`


def has_scale_suffixes(text: str) -> bool:
    """Returns whether `2m` means millions rather than meters in `text`, which must have its original case."""
    return bool(_SCALE_SUFFIX_INDICATOR.search(text))


def find_first_number(text: str, allow_suffixes: bool = False) -> tuple[float, slice] | None:
    """Returns the value and character span of the first number or time. `allow_suffixes` enables `k`, `m` and `bn`."""
    if not (match := NUMBER_PATTERN.search(text)):
        return None
    if time_match := TIME_PATTERN.match(text, match.start("digits")):
        return parse_time(time_match), slice(*time_match.span())
    suffix = _SCALE_SUFFIX.match(text, match.end()) if allow_suffixes else None
    value = float(re.sub("[ ,']", "", match["digits"]) + (match["exponent"] or ""))
    scale = _SCALES.get(suffix[1] if suffix else match["scale"], 1) * (-1 if match["minus"] else 1)
    return float(f"{value * scale:.15g}"), slice(match.start(), (suffix or match).end())


def parse_time(match: re.Match[str]) -> float:
    """Converts a match of `TIME_PATTERN` to a number in the unit of its last field."""
    first, second, third, fraction, meridiem = match.groups()
    total = 60 * (int(first) % 12 + 12 * (meridiem == "p") if meridiem else int(first)) + int(second)
    return (60 * total + int(third) if third else total) + float(f"0.{(fraction or '.0')[1:]}")


def normalize_separators(texts: Sequence[str], has_semicolons: bool) -> tuple[Sequence[str], str | None]:
    """Returns a column's `texts` with "." as the decimal separator, and a warning if the separator is ambiguous.

    `has_semicolons` suggests decimal commas, because spreadsheets in those locales delimit cells with semicolons.
    """
    numeric_texts, warning = [text for text in texts if any(map(str.isdigit, text))], None
    has_commas = 10 * sum(bool(_DECIMAL_COMMA.fullmatch(text)) for text in numeric_texts) > len(numeric_texts)
    may_have_commas = has_semicolons and not has_commas and not any(map(_DECIMAL_POINT.search, numeric_texts))
    if may_have_commas and (ambiguous := next(filter(_AMBIGUOUS_SEPARATOR.search, numeric_texts), None)):
        has_commas, warning = True, f"{ambiguous} is parsed with ',' as the decimal separator and '.' for thousands"
    return [text.translate(_SWAP_SEPARATORS) for text in texts] if has_commas else texts, warning


def parse_column_numbers(texts: Sequence[str], allow_suffixes: bool) -> list[float]:
    """Returns each cell's number; NaN if it has none."""
    numeric_texts = (text for text in texts if any(map(str.isdigit, text)))
    is_accounting = not all(map(_PARENTHESIZED.fullmatch, numeric_texts))  # (500) is -500, unless all cells match

    def parse_cell(text: str) -> float:
        number = find_first_number(text, allow_suffixes)
        if not number or _SPREADSHEET_ERROR.match(text):
            return math.nan
        is_negative = (is_accounting and _PARENTHESIZED.fullmatch(text)) or _TRAILING_MINUS.fullmatch(text)
        return -number[0] if is_negative else number[0]

    return list(map(parse_cell, texts))

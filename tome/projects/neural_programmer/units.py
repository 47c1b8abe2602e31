"""Quantities such as `1.5 GB` or `6 ft 2 in`, converted with Pint. Texts keep their case."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tome.projects.neural_programmer.numbers import find_first_number

_SYMBOL = re.compile(r" ?((?!(?<=\d)(?:st|nd|rd|th)\b)°?[^\W\d_]{1,20}(?:[23](?![\w.]))?(?:/[a-z]{1,8})?)\.? ?")
_DATA_SIZE = re.compile(r"([kmgtp])(i?)(b)(/s|ps)?", re.IGNORECASE)
_ANNOTATION = re.compile(r"$|[(\[*]")


class Term(NamedTuple):
    number: float
    symbol: str
    end: int  # character offset


def parse_terms(text: str) -> list[Term]:
    """Returns the consecutive pairs of a number and a word at the start of `text`."""
    terms, offset = list[Term](), 0
    while (number := find_first_number(text[offset:].lower())) and number[1].start == 0:
        if not (symbol := _SYMBOL.match(text, offset + number[1].stop)):
            break
        terms.append(Term(number[0], symbol[1], offset := symbol.end()))
    return terms


def parse_cell_terms(text: str) -> list[Term]:
    """Applies `parse_terms` if nothing but an annotation follows the terms; otherwise returns []."""
    terms = parse_terms(text)
    return terms if terms and _ANNOTATION.match(text, terms[-1].end) else []


def convert_terms(terms: Sequence[Term], target: str) -> float | None:
    """Returns the sum of `terms` in the unit `target`; None unless they are compatible and of decreasing size."""
    conversions = [_get_conversion(term.symbol, target) for term in terms]
    scales = [conversion[0] for conversion in conversions if conversion]
    if not conversions or not conversions[0] or len(scales) < len(terms) or scales != sorted({*scales}, reverse=True):
        return None
    total = sum(abs(term.number) * scale for term, scale in zip(terms, scales, strict=True))
    return float(f"{(-total if terms[0].number < 0 else total) + conversions[0][1]:.12g}")


def select_column_unit(cells: Sequence[Sequence[Term]]) -> str:
    """Returns the frequent symbol to which the most of the other symbols in `cells` convert; "" if there is none."""
    symbols = [symbol for symbol, _ in Counter(term.symbol for terms in cells for term in terms).most_common(20)]
    return max(symbols, key=lambda target: sum(bool(_get_conversion(s, target)) for s in symbols), default="")


@functools.lru_cache(maxsize=1 << 12)
def _get_conversion(symbol: str, target: str) -> tuple[float, float] | None:
    """Returns the scale and the offset that convert the unit `symbol` to `target`, if they are compatible."""
    if symbol == target:
        return 1.0, 0.0
    registry, source_unit, target_unit = _load_registry(), _parse_unit(symbol), _parse_unit(target)
    if source_unit is None or target_unit is None:
        return None
    if symbol == "m" and target_unit.is_compatible_with("second"):  # as in `1h 30m`
        source_unit = registry.minute
    # Root units distinguish bytes from angles and ratios, which are all dimensionless.
    if registry.get_root_units(source_unit)[1] != registry.get_root_units(target_unit)[1]:
        return None
    zero, one = (registry.Quantity(value, source_unit).m_as(target_unit) for value in (0.0, 1.0))
    return one - zero, zero


@functools.lru_cache(maxsize=1 << 12)
def _parse_unit(symbol: str) -> Any:
    import pint

    if size := _DATA_SIZE.fullmatch(symbol):  # Pint has no `KB`, and its `mb` is a millibarn
        prefix = size[1].upper() + "i" if size[2] else size[1].upper().replace("K", "k")
        is_bit = size[3] == "b" and (size[1].isupper() or size[4])
        symbol = prefix + ("bit" if is_bit else "byte") + "/s" * bool(size[4])
    for name in symbol, symbol.lower():
        try:
            return _load_registry().Unit(re.sub(r"(?=\d)", "**", name))
        except pint.PintError, ValueError:
            continue
    return None


@functools.cache
def _load_registry() -> Any:
    import pint  # takes half a second, so only tables with several units pay for it

    return pint.UnitRegistry()

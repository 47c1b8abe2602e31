"""Renderers for measurement templates. They output the source value and omit the unit conversion."""

import re
from typing import NamedTuple

from tome.corpus.sources.wikitext.characters import PLACEHOLDER, to_superscript
from tome.corpus.sources.wikitext.languages import NUMBER_SEPARATORS
from tome.corpus.sources.wikitext.renderers import Arguments, Renderer, list_positional


class _Unit(NamedTuple):
    symbol: str
    singular: str
    plural: str


def _create_unit(symbol: str, name: str = "") -> _Unit:
    if not name:
        return _Unit(symbol, symbol, symbol)
    noun, per, denominator = name.partition(" per ")
    plural = noun.replace("foot", "feet") if "foot" in noun else noun + ("es" if noun == "inch" else "s")
    return _Unit(symbol, name, plural + per + denominator)


_UNITS = {
    code: unit
    for codes, unit in {
        "mm": _create_unit("mm", "millimetre"),
        "cm": _create_unit("cm", "centimetre"),
        "m": _create_unit("m", "metre"),
        "km": _create_unit("km", "kilometre"),
        "in": _create_unit("in", "inch"),
        "ft feet foot": _create_unit("ft", "foot"),
        "yd": _create_unit("yd", "yard"),
        "mi mile miles": _create_unit("mi", "mile"),
        "nmi": _create_unit("nmi", "nautical mile"),
        "fathom": _create_unit("fathoms", "fathom"),
        "ly": _create_unit("ly", "light-year"),
        "m2 sqm": _create_unit("m²", "square metre"),
        "km2 sqkm": _create_unit("km²", "square kilometre"),
        "ft2 sqft": _create_unit("sq ft", "square foot"),
        "mi2 sqmi": _create_unit("sq mi", "square mile"),
        "acre acres": _create_unit("acres", "acre"),
        "ha": _create_unit("ha", "hectare"),
        "m3": _create_unit("m³", "cubic metre"),
        "km3": _create_unit("km³", "cubic kilometre"),
        "ft3 cuft": _create_unit("cu ft", "cubic foot"),
        "in3 cuin": _create_unit("cu in", "cubic inch"),
        "l L": _create_unit("L", "litre"),
        "USgal usgal": _create_unit("US gal", "US gallon"),
        "impgal": _create_unit("imp gal", "imperial gallon"),
        "oilbbl": _create_unit("bbl", "barrel"),
        "oilbbl/d": _create_unit("bbl/d", "barrel per day"),
        "g": _create_unit("g", "gram"),
        "kg": _create_unit("kg", "kilogram"),
        "oz": _create_unit("oz", "ounce"),
        "lb lbs": _create_unit("lb", "pound"),
        "t MT": _create_unit("t", "tonne"),
        "LT": _create_unit("long tons", "long ton"),
        "ST": _create_unit("short tons", "short ton"),
        "km/h kph": _create_unit("km/h", "kilometre per hour"),
        "mph mi/h": _create_unit("mph", "mile per hour"),
        "kn knot knots": _create_unit("kn", "knot"),
        "m3/s": _create_unit("m³/s", "cubic metre per second"),
        "cuft/s ft3/s": _create_unit("cu ft/s", "cubic foot per second"),
        "C °C C-change": _create_unit("°C"),
        "F °F F-change": _create_unit("°F"),
        "/km2 /sqkm PD/km2 PD/sqkm": _create_unit("per square kilometre"),
        "/sqmi PD/sqmi": _create_unit("per square mile"),
        "mpgus mpgimp": _create_unit("mpg"),
    }.items()
    for code in codes.split()
}
_SCALES = {"e3": "thousand", "e6": "million", "e9": "billion", "k": "thousand", "M": "million", "G": "billion"}
_SCALED_UNIT = re.compile(r"(e[369]|[kMG](?=oilbbl))(.+)")
_RANGES = {"-": "–", "–": "–", "to(-)": " to ", "and(-)": " and ", "x": " × ", "xx": " × ", "+/-": " ± "}
_RANGES |= {word: f" {word} " for word in ("to", "and", "or", "by", "×", "±")}
_SUBUNITS = {("ft", "in"), ("lb", "oz"), ("st", "lb"), ("mi", "yd"), ("mi", "chain"), ("m", "cm")}
_LONG_NUMBER = re.compile(r"(?<![\d.,])[1-9][0-9]{3,20}(?!\d)")
_PLAIN_NUMBER = re.compile(r"[-−]?[0-9]+(?:\.[0-9]+)?")
_EXPONENT = re.compile(r"[-−]?[0-9]")


def group_digits(number: str) -> str:
    return _LONG_NUMBER.sub(lambda digits: f"{int(digits[0]):,}", number)


def format_number(number: str, language: str) -> str:
    """Formats `number`, such as "1200.5", with the separators of `language`. Other text is not changed."""
    if language == "en":
        return group_digits(number)
    if language not in NUMBER_SEPARATORS or not _PLAIN_NUMBER.fullmatch(number):
        return number
    return group_digits(number).translate(dict(zip(b",.", NUMBER_SEPARATORS[language], strict=True)))


def create_quantity_renderer(language: str, *suffixes: str) -> Renderer:
    """Returns a renderer for a number followed by units, each with an optional exponent: `{{unité|5|km|2}}`."""

    def render_quantity(arguments: Arguments) -> str:
        if "1" not in arguments or not all(map(str.isdigit, arguments)):  # a named argument is a range or a factor
            return ""
        number, *units = list_positional(arguments)
        pieces = (to_superscript(unit) if _EXPONENT.fullmatch(unit) else f" {unit}" for unit in (*units, *suffixes))
        return format_number(number, language) + "".join(pieces)

    return render_quantity


def render_symbolic_conversion(arguments: Arguments, language: str) -> str:
    """Renders a `{{convert}}` of one value whose unit has a symbol, which needs no words of `language`."""
    number, code, subunit = (arguments.get(name, "") for name in "124")
    unit = _UNITS.get(code)
    if not unit or " " in unit.symbol or (code, subunit) in _SUBUNITS or not _PLAIN_NUMBER.fullmatch(number):
        return ""
    return f"{format_number(number, language)} {unit.symbol}"


def render_conversion(arguments: Arguments) -> str:
    """Renders `{{convert|5|to|7|mi|km}}` as "5 to 7 miles" and `{{convert|6|ft|2|in|m}}` as "6 feet 2 inches"."""
    values = iter(list_positional(arguments))
    amount, code = [group_digits(next(values, ""))], next(values, "")
    while code in _RANGES:
        amount += _RANGES[code], group_digits(next(values, ""))
        code = next(values, "")
    text = _format_measurement("".join(amount), code, arguments)
    remainder, subunit = next(values, ""), next(values, "")
    return f"{text} {_format_measurement(remainder, subunit, arguments)}" if (code, subunit) in _SUBUNITS else text


def create_unit_renderer(code: str) -> Renderer:
    return lambda arguments: (
        _format_measurement(group_digits(arguments["1"]), code, arguments) if "1" in arguments else ""
    )


def _format_measurement(amount: str, code: str, options: Arguments) -> str:
    if scaled := _SCALED_UNIT.fullmatch(code):
        amount, code = f"{amount} {_SCALES[scaled[1]]}", scaled[2]
    unit = _UNITS.get(code) or _create_unit(code)
    if options.get("abbr") in ("on", "in", "yes") or unit.singular == unit.plural:
        return f"{amount} {unit.symbol}".strip()
    if options.get("adj", options.get("sing")) in ("on", "mid"):
        text = f"{amount} {unit.singular}".replace(" ", "-")
    else:
        text = f"{amount} {unit.singular if amount == '1' else unit.plural}"
    return text.replace("metre", "meter").replace("litre", "liter") if options.get("sp") == "us" else text


def render_value(arguments: Arguments) -> str:
    """Renders `{{val}}`: a number with optional uncertainty, power of ten and unit."""
    text = group_digits(arguments.get("1", ""))
    if uncertainty := arguments.get("2"):
        text += uncertainty if uncertainty.startswith("(") else f"±{uncertainty.removeprefix('+')}"
    if exponent := arguments.get("e"):
        text += f"{'×' if text else ''}10{to_superscript(exponent)}"
    if unit := arguments.get("u", arguments.get("ul")):
        text += f" {unit}"
    return text


def render_coordinates(arguments: Arguments) -> str:
    if arguments.get("display") in ("title", "t"):
        return PLACEHOLDER
    parts = [part for part in list_positional(arguments) if ":" not in part]
    if len(parts) == 2:
        return ", ".join(parts)
    half = len(parts) // 2  # each half: degrees, optional minutes and seconds, hemisphere
    angles = (parts[:half], parts[half : 2 * half]) if half else ()
    return " ".join("".join(map("".join, zip(angle[:-1], "°′″", strict=False))) + angle[-1] for angle in angles)

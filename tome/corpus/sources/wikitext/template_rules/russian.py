"""Renderers for the most common inline templates of the Russian Wikipedia."""

from tome.corpus.sources.wikitext import quantities, renderers
from tome.corpus.sources.wikitext.characters import PLACEHOLDER
from tome.corpus.sources.wikitext.renderers import (
    Arguments,
    RuleSet,
    compile_exact_patterns,
    compile_patterns,
    omit_template,
)

_MONTH_NAMES = renderers.index_month_names(
    "января февраля марта апреля мая июня июля августа сентября октября ноября декабря"
)


def _render_date(arguments: Arguments) -> str:
    """Renders the Gregorian day, month and year. Any further argument is the Julian date."""
    day, month, year = (arguments.get(name, "") for name in "123")
    month = _MONTH_NAMES.get(month.lstrip("0"), "")
    return f"{day.lstrip('0')} {month} {year}" if day.isdigit() and month and year.isdigit() else ""


def _render_interlanguage_link(arguments: Arguments) -> str:
    title = arguments.get("1", "")
    if not title or title.startswith(":") or renderers.LANGUAGE_CODE.fullmatch(title):  # an obsolete argument order
        return ""
    return f"[[{title}|{arguments.get('2', title)}]]"


RULES = RuleSet(
    {
        "oldstyledate": compile_exact_patterns("$4 $5 $6 ($1 $2 $3)", "$4 $5 ($1 $2) $3", "$4 ($1) $2 $3"),
        "датарождения|датасмерти|др|дс": _render_date,
        "число|num": quantities.create_quantity_renderer("ru"),
        "iw|нп|нп1|нп2|нп3|нп4|нп5|не переведено 3|не переведено 5": _render_interlanguage_link,
        "langi": compile_patterns("$2"),
        "bt|btname|comment|разрядка": compile_patterns("$1"),
        "bt-ruslat": compile_patterns("[[$1]] ($2)"),
        "bt-latrus": compile_patterns("$1 — [[$2]]"),
        "ударение": compile_exact_patterns("\u0301"),
        "нет аи|нет источника|нет в источнике|уточнить|кто|кто?|когда|когда?|где|где?|какой|какой?|якорь|переход"
        "|ref+|прояснить": omit_template,
        "нет аи 2|нет источника 2": compile_patterns("$1", PLACEHOLDER),
    }
)

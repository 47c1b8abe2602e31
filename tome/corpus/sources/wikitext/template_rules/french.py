"""Renderers for the most common inline templates of the French Wikipedia."""

import re

from tome.corpus.sources.wikitext import quantities, renderers
from tome.corpus.sources.wikitext.characters import PLACEHOLDER
from tome.corpus.sources.wikitext.renderers import (
    Arguments,
    RuleSet,
    compile_exact_patterns,
    compile_patterns,
    omit_template,
)

_MONTHS = "janvier février mars avril mai juin juillet août septembre octobre novembre décembre"
_MONTH_NAMES = renderers.index_month_names(_MONTHS)
_DATE = re.compile(rf"(?:(1er|\d\d?)[ /])?(?:({_MONTHS.replace(' ', '|')}|\d\d?(?=[ /]))[ /]?)?(\d{{1,4}})?")
_LINK_QUALIFIER = re.compile(r"(?:en|aux?|à|dans|chez) ")  # as in {{date|mai 1997|en musique}}


def _render_date(arguments: Arguments) -> str:
    if "républicain" in arguments or "julien" in arguments:
        return ""
    values = [arguments[name] for name in "123" if name in arguments and not _LINK_QUALIFIER.match(arguments[name])]
    text = renderers.ISO_DATE.sub(r"\3 \2 \1", " ".join(values)).lower()
    if not (match := _DATE.fullmatch(text)):
        return ""
    day, month, year = match.groups("")
    if day and not month:  # a numeric month and a year
        day, month = "", day
    if month and not (month := _MONTH_NAMES.get(month.lstrip("0"), "")):
        return ""
    day = day.lstrip("0")
    return " ".join(filter(None, ["1er" if day == "1" else day, month, year]))


def _create_century_renderer(suffix: str) -> renderers.Renderer:
    def render_century(arguments: Arguments) -> str:
        number = arguments.get("1", "")
        return f"{number}{'er' if number == 'I' else 'e'} {suffix}" if re.fullmatch("[IVX]+", number) else ""

    return render_century


def _create_ordinal_renderer(number: str, suffix: str) -> renderers.Renderer:
    ordinal = number.upper() + suffix
    return compile_exact_patterns(f"{ordinal} $1", ordinal)


RULES = RuleSet(
    {
        "langue": compile_patterns("$3", "$2", "$texte"),
        "japonais": renderers.create_gloss_renderer("1", "2", "3", "4"),
        "citation|citation bloc": compile_patterns("« $1 »"),
        "citation étrangère": compile_exact_patterns("« $1 »", ignored=("lang", "langue")),
        "date|date-|date de naissance|date de décès|date sport": _render_date,
        "heure|heures": compile_exact_patterns("$1 h $2", "$1 h"),
        "unité|nombre|nb|nbr": quantities.create_quantity_renderer("fr"),
        "euro": quantities.create_quantity_renderer("fr", "€"),
        "s|s-|siècle": _create_century_renderer("siècle"),
        "-s|-s-": _create_century_renderer("siècle av. J.-C."),
        "av jc|avjc": compile_exact_patterns("av. J.-C."),
        "ap jc|apjc": compile_exact_patterns("apr. J.-C."),
        "e": compile_exact_patterns("e"),
        "er": compile_exact_patterns("er"),
        "re": compile_exact_patterns("re"),
        "n°|numéro|no": compile_exact_patterns("n° $1", "n°"),
        "mme": compile_exact_patterns("Mme $1", "Mme"),
        "mlle": compile_exact_patterns("Mlle $1", "Mlle"),
        "petites capitales|pc|abréviation|abréviation discrète|souligner": compile_patterns("$1"),
        "incise": compile_exact_patterns("— $1 —"),
        "lien": compile_patterns("[[$fr|$texte]]", "[[$1|$texte]]", "[[$fr]]", "[[$1]]", "[[$trad|$texte]]"),
        "page h'": compile_patterns("[[$1|$2]]", "[[$1]]"),
        "refnec|référence nécessaire|refsou|référence souhaitée|pas clair|passage évasif|style": compile_patterns(
            "$1", PLACEHOLDER
        ),
        ",|note|ancre|quand|qui|où|combien|lequel|refins|référence insuffisante": omit_template,
    },
    factories={
        r"(\d+|[ivx]+)(er|re|e)": _create_ordinal_renderer,  # {{1er}}, {{XXe}}
        r"([ivx]+)(er? siècle)": _create_ordinal_renderer,
    },
)

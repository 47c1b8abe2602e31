"""Renderers for the most common inline templates of the Wikipedias that need only a few rules."""

from tome.corpus.sources.wikitext import quantities, renderers
from tome.corpus.sources.wikitext.characters import PLACEHOLDER
from tome.corpus.sources.wikitext.renderers import RuleSet, compile_exact_patterns, compile_patterns, omit_template

_DISPUTED_TEXT = compile_patterns("$1", PLACEHOLDER)  # a maintenance tag that may enclose the text that it refers to
_CHINESE_INTERLANGUAGE_LINK = compile_patterns("[[$1|$3]]", "[[$1]]")
_GERMAN_LANGUAGE_NAMES = {
    "ar": "arabisch",
    "en": "englisch",
    "es": "spanisch",
    "fr": "französisch",
    "grc": "altgriechisch",
    "it": "italienisch",
    "ja": "japanisch",
    "la": "lateinisch",
    "nl": "niederländisch",
    "pl": "polnisch",
    "ru": "russisch",
}
_SPANISH_CENTURY_PREFIXES = {"": "", "s": "siglo ", "S": "Siglo "}


def _render_spanish_century(arguments: renderers.Arguments) -> str:
    prefix = _SPANISH_CENTURY_PREFIXES.get(arguments.get("3", ""))
    era = {"": "", "a": " a. C.", "d": " d. C."}.get(arguments.get("2", ""))
    return "" if prefix is None or era is None or "1" not in arguments else prefix + arguments["1"] + era


RULES = {
    "ar": RuleSet({"اللغة": compile_patterns("$2"), "بحاجة لمصدر": omit_template}),
    "de": RuleSet(
        {
            **{f"{code}s": compile_patterns(f"{name} $1", name) for code, name in _GERMAN_LANGUAGE_NAMES.items()},
            "höhe": compile_patterns("$1 m"),
            "bruch": compile_exact_patterns("$1 $2/$3", "$1/$2", "1/$1"),
            "kapitälchen": compile_patterns("$1"),
            "anker|fn": omit_template,
        }
    ),
    "es": RuleSet(
        {
            "siglo": _render_spanish_century,
            "esd": compile_patterns("$1", " "),
            "versalita": compile_patterns("$1"),
            "unidad": quantities.create_quantity_renderer("es"),
            "cita requerida|cr": _DISPUTED_TEXT,
            "harvnp|refn|cita harvard": omit_template,
        }
    ),
    "it": RuleSet(
        {
            "citazione necessaria|senza fonte|cn|sf|chiarire": _DISPUTED_TEXT,
            "ta|tutto attaccato|maiuscoletto|inglese": compile_patterns("$1"),
            "m s.l.m.": compile_exact_patterns("$1 m s.l.m.", "m s.l.m."),
        }
    ),
    "ja": RuleSet(
        {
            "読み仮名|読み仮名 ruby不使用|読み": compile_patterns("$1（$2、$3）", "$1（$2）", "$1"),
            "ruby|ルビ": compile_patterns("$1"),
            "仮リンク|ill2": compile_patterns("[[$1|$label]]", "[[$1]]"),
            "要出典|要出典範囲|要検証|誰範囲|いつ範囲": _DISPUTED_TEXT,
            "r|refnest|harvnb|いつ|誰|誰2|要ページ番号": omit_template,
        }
    ),
    "ko": RuleSet({"llang": compile_patterns("$2"), "출처": omit_template}),
    "nl": RuleSet({"bron?": _DISPUTED_TEXT}),
    "pl": RuleSet({"link-interwiki": compile_patterns("[[$1|$tekst]]", "[[$1]]"), "r|odn|fakt|u": omit_template}),
    "pt": RuleSet(
        {
            "fmtn": quantities.create_quantity_renderer("pt"),
            "carece de fontes|nota de rodapé|harvref|ref2": omit_template,
        }
    ),
    "zh": RuleSet(
        {
            "le": _CHINESE_INTERLANGUAGE_LINK,
            "tsl": compile_patterns("[[$3|$4]]", "[[$3]]"),
            "来源请求|來源請求": _DISPUTED_TEXT,
            "r|noteta|notetag|reftag|註|注|註釋": omit_template,
        },
        {r"link-[a-z]{2,3}": _CHINESE_INTERLANGUAGE_LINK},
    ),
}

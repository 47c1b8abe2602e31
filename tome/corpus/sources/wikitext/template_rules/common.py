"""Templates that have the same name and arguments in most languages, because wikis copy them from each other."""

import functools

from tome.corpus.sources.wikitext import quantities, renderers
from tome.corpus.sources.wikitext.characters import PLACEHOLDER, to_superscript
from tome.corpus.sources.wikitext.renderers import RuleSet, compile_patterns, create_list_renderer, omit_template

_CHINESE_NAME = create_list_renderer("1", "c", "s", "t", "p", "l")


@functools.cache
def create_rules(language: str) -> RuleSet:
    return RuleSet(
        {
            "nowrap|nobr|small|smaller|big|larger|em|strong|sub|smallcaps|abbr|tooltip|math|mvar|unicode|polytonic"
            "|iast|nihongo2": compile_patterns("$1"),
            "sup": lambda arguments: to_superscript(arguments.get("1", "")),
            "sic": lambda arguments: "".join(renderers.list_positional(arguments)) or PLACEHOLDER,
            "ipa": renderers.render_phonetic_transcription,
            "lang|rtl-lang": compile_patterns("$2", "$text"),
            "langx": create_list_renderer("2", "text", "3", "translit"),
            "transl|transliteration": compile_patterns("$3", "$2"),
            "nihongo": renderers.create_gloss_renderer("1", "2", "3", "4"),
            "zh|lang-zh": _CHINESE_NAME,
            "w|wp|wikipedia link": compile_patterns("[[$1|$2]]", "[[$1]]"),
            "convert|cvt": functools.partial(quantities.render_symbolic_conversion, language=language),
            "'": compile_patterns("&#39;"),
            "nbsp|thinsp": compile_patterns(" "),
            "ndash": compile_patterns("–"),
            "mdash": compile_patterns("—"),
            "·|•": compile_patterns(" · "),
            # Footnotes and layout, which are not part of a sentence
            "sfn|sfnp|sfnm|efn|refn|rp|ref|ref label|note label|anchor|clear|clr|-|flagicon": omit_template,
            "citation needed|fact": compile_patterns("$text", PLACEHOLDER),
        },
        {
            r"lang-.+": create_list_renderer("1", "text", "2", "translit"),
            r"zh-[cstpwl]+": _CHINESE_NAME,
            r"cite (?:web|news|book|journal)|efn-.+": omit_template,
        },
    )

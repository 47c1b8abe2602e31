"""Renderers of templates, by language. Wikis define their own templates, so one name can have several meanings."""

import functools
import re

from tome.corpus.sources.wikitext.renderers import Renderer, RuleSet
from tome.corpus.sources.wikitext.template_rules import common, english, french, magic_words, other_languages, russian

_RULES_BY_LANGUAGE = {"en": english.RULES, "fr": french.RULES, "ru": russian.RULES, **other_languages.RULES}
_PRONUNCIATION = re.compile(r"ipac?(?:-.+|[2r])?|pron(?:-en|eng|ounced|unciation)|respell|audio(?:-.+)?|m?s?api|mfa")


def find_renderer(name: str, language: str, is_english_wikipedia: bool) -> Renderer | None:
    """Returns the renderer of the lowercase template `name` on a wiki in `language`, or None if there is none."""
    rule_sets: list[RuleSet | None] = [
        english.WIKIPEDIA_RULES if is_english_wikipedia else None,
        _RULES_BY_LANGUAGE.get(language),
        magic_words.create_rules(language),
        common.create_rules(language),
    ]
    return next((renderer for rules in rule_sets if rules and (renderer := rules.find_renderer(name))), None)


@functools.lru_cache(maxsize=8192)
def is_pronunciation(name: str) -> bool:
    return bool(_PRONUNCIATION.fullmatch(name))

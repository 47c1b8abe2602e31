"""Language converter markup, `-{…}-`, with which a wiki shows one text in several scripts."""

import re
from collections.abc import Mapping

from tome.corpus.sources.wikitext.languages import VARIANTS
from tome.corpus.sources.wikitext.nesting import replace_nested

_BRACKETS = re.compile(r"-(\{)|\}-")
_FLAGS = re.compile(r"([A-Za-z; -]*+)\|")
_INVISIBLE_FLAGS = frozenset("HTDN-")  # these rules define, remove or describe a conversion


def resolve_variants(text: str, language: str) -> str:
    """Replaces each conversion rule in `text` with one variant. Text outside the rules is not converted."""
    if language not in VARIANTS or "-{" not in text:
        return text
    variant_label = re.compile(rf"(?:\A|;)(?:[^;:=]*+=>)?\s*+({language}(?:-[a-z]++)*+)\s*+:", re.IGNORECASE)

    def render_rule(rule: str) -> str:
        if prefix := _FLAGS.match(rule):
            flags, rule = {flag.strip() for flag in prefix[1].split(";")}, rule[prefix.end() :]
            if flags & _INVISIBLE_FLAGS:
                return ""
            if "R" in flags:
                return rule
        literal, *fields = variant_label.split(rule)
        if literal or not fields:
            return rule
        texts = (field.strip().removesuffix(";") for field in fields[1::2])
        return select_variant(dict(zip(map(str.lower, fields[::2]), texts, strict=True)), language)

    return replace_nested(text, _BRACKETS, render_rule)


def select_variant(texts: Mapping[str, str], language: str) -> str:
    """Returns the value of `texts` for the preferred variant of `language`, or else the first one."""
    return next((texts[variant] for variant in (*VARIANTS.get(language, ()), *texts) if variant in texts), "")

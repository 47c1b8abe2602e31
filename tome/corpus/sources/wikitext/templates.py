"""Expansion of inline templates. Every other template leaves a gap."""

import functools
import re

from tome.corpus.sources.wikitext.characters import PIPE, PLACEHOLDER, SENTINELS, escape_markup
from tome.corpus.sources.wikitext.gaps import GapKind, Omissions
from tome.corpus.sources.wikitext.nesting import replace_nested
from tome.corpus.sources.wikitext.renderers import Arguments, Renderer, omit_template
from tome.corpus.sources.wikitext.site import Site
from tome.corpus.sources.wikitext.template_rules import find_renderer, is_pronunciation
from tome.corpus.sources.wikitext.template_rules.magic_words import find_title_transform

_BRACES = re.compile(r"\{(\{)|\}\}")
_PARAMETER = re.compile(r"\{\{\{[\w ]++(?:\|([^{}]*+))?\}\}\}")  # left in articles by pasting a template's source
_NAME = re.compile(r"\s*+(?:(?:subst|[Tt]emplate):)?((?:#tag:)?[^|:]{0,64}+)")
# A pipe inside a link or a conversion rule does not separate arguments.
_ARGUMENT = re.compile(
    r"[|:](?:\s*+([\w-]++)\s*+=)?((?>(?:[^|\[{]++|\[\[[^\[\]]*+\]\]|\{[^{}]*+\}-|[\[{])*))",
)
_NAME_CHARACTERS = str.maketrans("_", " ", SENTINELS)
_UNCLOSED_NAME = "(unclosed)"
_MAX_GROWTH_CHARACTERS = 512  # nested templates that repeat an argument could double the text at each level


def expand_templates(text: str, site: Site, title: str, omissions: Omissions) -> str:
    """Replaces each template in `text`, the page `title`, with its wikitext, a placeholder or a gap marker."""

    def expand_template(body: str) -> str:
        match = _NAME.match(body)
        assert match
        name, renderer = _resolve_name(match[1], site.language, site.is_english_wikipedia)
        if renderer:
            result = renderer({} if renderer is omit_template else _parse_arguments(body, match.end()))
        elif (transform := find_title_transform(name)) and not body[match.end() :].strip():
            result = escape_markup(transform(title, site))
        else:
            result = ""
        if result and result != PLACEHOLDER and len(result) <= len(body) + _MAX_GROWTH_CHARACTERS:
            # Italics inside a template must not merge with surrounding italics.
            return f"{PLACEHOLDER}{result}{PLACEHOLDER}" if result[0] == "'" or result[-1] == "'" else result
        omissions.counts[f"templates:{name}"] += 1
        if result == PLACEHOLDER:
            return result
        kind = GapKind.BLOCK if "\n" in body else GapKind.INLINE
        return omissions.create_marker(name, GapKind.PRONUNCIATION if is_pronunciation(name) else kind)

    def replace_unclosed() -> str:
        omissions.counts[f"templates:{_UNCLOSED_NAME}"] += 1
        return omissions.create_marker(_UNCLOSED_NAME, GapKind.BLOCK)

    return replace_nested(_PARAMETER.sub(r"\1", text), _BRACES, expand_template, replace_unclosed).replace(PIPE, "|")


@functools.lru_cache(maxsize=8192)
def _resolve_name(name: str, language: str, is_english_wikipedia: bool) -> tuple[str, Renderer | None]:
    name = " ".join(name.translate(_NAME_CHARACTERS).lower().split())
    return name, find_renderer(name, language, is_english_wikipedia)


def _parse_arguments(body: str, start: int) -> Arguments:
    arguments = {}
    position = 0
    for name, value in _ARGUMENT.findall(body, start):
        if not name:
            position += 1
        if value := value.strip(" \n" + PLACEHOLDER):
            arguments[name or str(position)] = value
    return arguments

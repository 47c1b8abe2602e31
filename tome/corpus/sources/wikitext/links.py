"""Parsing of internal and external wikitext links."""

import functools
import itertools
import re
from collections import Counter

from tome.corpus.sources.wikitext.characters import ANCHOR_END, ANCHOR_START, PLACEHOLDER, decode_entities
from tome.corpus.sources.wikitext.gaps import Omissions
from tome.corpus.sources.wikitext.site import Site
from tome.text.documents import Mention


def _build_balanced_pattern(depth: int) -> str:
    """Returns a regex for text with balanced square brackets. Bounding `depth` keeps failed matches linear."""
    return rf"(?>(?:[^\[\]]++|\[{_build_balanced_pattern(depth - 1)}\])*)" if depth else r"[^\[\]]*+"


_LINK_TEXT = r"[^\[\]\n]*+"
_PREFIXED_LINK = re.compile(r"\[\[ *+([^\[\]|:\n]++):([^\[\]|\n]*+)")
_CAPTION = re.compile(rf"{_build_balanced_pattern(6)}\]\]|.*")  # to the end of the line if it is never closed
_URL = r"(?i:https?://|ftp://|//|mailto:)[^ \[\]\n]*+"
_EXTERNAL_LINK = re.compile(rf"\[{_URL} *+({_LINK_TEXT}(?>(?:\[\[{_LINK_TEXT}\]\]{_LINK_TEXT})*))\]?")
# The scripts in which MediaWiki joins the letters after a link to its anchor: Latin, Greek, Cyrillic, Armenian, Hebrew,
# Arabic, Indic (without the danda) and Georgian.
_LINK_TRAIL = "[a-zß-öø-žșțά-ώа-џґա-ֆא-ת\u0621-\u065f\u0671-\u06d3\u0900-\u0963\u0971-\u0d7fა-ჰ]*+"
_LABEL = rf"{_LINK_TEXT}(?>(?:\[{_LINK_TEXT}\]{_LINK_TEXT})*)"
_INTERNAL_LINK = re.compile(rf"\[\[([^\[\]|\n]*+)(?:\|({_LABEL}))?\]\]({_LINK_TRAIL})")
_MALFORMED_LINK = re.compile(rf"\[\[++(?:[^\[\]|\n]*+\|)?(?:({_LINK_TEXT})\](?!\]))?|\]\]++")
_create_mention = functools.partial(tuple.__new__, Mention)  # `Mention._make` without its Python frame


def drop_embedded_links(text: str, site: Site, dropped: Counter[str]) -> str:
    """Removes file links with their captions, category links and interlanguage links from `text`."""
    pieces = []
    position = 0
    for link in _PREFIXED_LINK.finditer(text):
        is_embedded = link.start() >= position and site.is_embedded_link(link[1], link[2])
        if is_embedded and (rest := _CAPTION.match(text, link.end())):
            pieces.append(text[position : link.start()])
            position = rest.end()
    if pieces:
        dropped["file_category_and_language_links"] += len(pieces)
    pieces.append(text[position:])
    return PLACEHOLDER.join(pieces)


def mark_anchors(text: str, site: Site, omissions: Omissions) -> tuple[str, list[str]]:
    """Replaces links with their labels, delimits article anchors with sentinels, and decodes HTML entities.

    Returns the text and the target title of each anchor.
    """
    text = _EXTERNAL_LINK.sub(lambda match: match[1] or PLACEHOLDER, text)
    fields = _INTERNAL_LINK.split(text)
    plain_texts = fields[::4]
    for index, plain in enumerate(plain_texts):
        if "&" in plain or "[" in plain or "]" in plain:
            plain_texts[index] = decode_entities(_MALFORMED_LINK.sub(r"\1", plain))
    pieces, entities = plain_texts[:1], []
    for target, label, trail, following in zip(fields[1::4], fields[2::4], fields[3::4], plain_texts[1:], strict=True):
        entity = site.resolve_article(target)
        if not label:
            label = target if entity and label is None and target[0] != ":" else _get_default_label(target, label, site)
            label = label or omissions.create_marker("[[link]]")
        if "&" in label or PLACEHOLDER in label:
            label = decode_entities(label.replace(PLACEHOLDER, ""))
        label += trail
        anchor = label.strip()
        if entity and anchor:
            entities.append(entity)
            label = label.replace(anchor, f"{ANCHOR_START}{anchor}{ANCHOR_END}")
        pieces += label or PLACEHOLDER, following
    return "".join(pieces), entities


def _get_default_label(target: str, label: str | None, site: Site) -> str:
    target = target.strip().removeprefix(":")
    if label is None:
        if site.has_namespace(target):
            return ""
        return target if site.resolve_article(target) else target.rpartition(":")[2].removeprefix("#")
    # The pipe trick: [[Help:Paris (Texas)|]] and [[Paris, Texas|]] both show "Paris".
    name = target if site.resolve_article(target) else target.rpartition(":")[2]
    return name.rpartition("(")[0].rstrip() if name.endswith(")") and "(" in name else name.partition(", ")[0]


def extract_mentions(text: str, entities: list[str]) -> tuple[str, tuple[Mention, ...]]:
    """Removes the anchor sentinels from `text` and returns it with one mention for each of `entities`."""
    pieces = text.replace(ANCHOR_END, ANCHOR_START).split(ANCHOR_START)
    offsets = list(itertools.accumulate(map(len, pieces)))
    return "".join(pieces), tuple(map(_create_mention, zip(offsets[:-1:2], offsets[1::2], entities, strict=True)))

"""Conversion of a page in MediaWiki's Parsoid HTML to plain text with exact link spans."""

import re
from collections import Counter
from collections.abc import Iterator
from urllib.parse import unquote

import msgspec
from selectolax.lexbor import LexborHTMLParser, LexborNode

from tome.corpus.sources.wikitext import finalize_text
from tome.corpus.sources.wikitext.characters import (
    ANCHOR_END,
    ANCHOR_START,
    PLACEHOLDER,
    decode_entities,
    normalize_whitespace,
    to_superscript,
)
from tome.corpus.sources.wikitext.gaps import Omissions
from tome.corpus.sources.wikitext.sections import Heading, find_appendices
from tome.corpus.sources.wikitext.tags import render_formula
from tome.corpus.sources.wikitext.variants import select_variant
from tome.errors import TomeError
from tome.text.documents import Mention
from tome.text.phrases import normalize_name
from tome.text.sentences import is_lowercase_letter

_HEADING_LEVELS = {f"h{level}": level for level in range(1, 7)}
_CONTAINER_TAGS = frozenset({"body", "section", "article", "div", "blockquote", "center"})
_CAUSES_BY_TAG = {"table": "tables"} | dict.fromkeys(("ul", "ol", "dl", "pre"), "lists_and_other_blocks")
# Footnotes, images, hidden text, and the classes with which every Wikipedia marks boxes and maintenance tags.
_NON_CONTENT_SELECTOR = (
    'style, script, rt, rp, [typeof~="mw:Extension/ref"], [typeof~="mw:Extension/references"], [typeof*="mw:File"], '
    '[typeof*="mw:Image"], [role=note], [role=navigation], [style*="display:none"], [style*="display: none"], '
    ".reference, .noprint, .metadata, .hatnote, .navbox, .infobox, .thumb, .sidebar, .quotebox, .mw-editsection, "
    ".geo-nondefault, .geo-multi-punct, #coordinates"
)
_ERROR_SELECTOR = ".error, .scribunto-error"
_LINK_TARGET = re.compile(r"\./([^#?]*+)")
# A dump does not list the namespaces. Unlike most titles with a colon, their pages have no space after it.
_NAMESPACE_PREFIX = re.compile(r"[^\d:]++:[^ ]")
_TEX_STYLE = re.compile(r"\{\\(?:display|text)style (.*)\}", re.DOTALL)
_EXPONENT = re.compile(r"[-+−]?[0-9]+")


class _VariantText(msgspec.Struct, rename={"html": "t", "variant": "l"}):
    html: str = ""
    variant: str = ""


class _LiteralText(msgspec.Struct, rename={"html": "t"}):
    html: str = ""


class _ConversionRule(msgspec.Struct):
    disabled: _LiteralText | None = None
    filter: _LiteralText | None = None
    twoway: list[_VariantText] = msgspec.field(default_factory=list)
    oneway: list[_VariantText] = msgspec.field(default_factory=list)


def render_html(html: str, dropped: Counter[str] | None = None) -> tuple[str, tuple[Mention, ...]]:
    """Returns the prose of `html`, one paragraph per line, and a mention for each link to an article.

    Counts omitted content in `dropped`.
    """
    page = LexborHTMLParser(html)
    if not (body := page.body):
        return "", ()
    renderer = _Renderer(page, (body.attrs.get("lang") or "en").lower().partition("-")[0], Omissions(dropped))
    return renderer.render_body(body)


class _Renderer:
    def __init__(self, page: LexborHTMLParser, language: str, omissions: Omissions) -> None:
        self._language, self._omissions = language, omissions
        self._non_content = {node.mem_id for node in page.css(_NON_CONTENT_SELECTOR)}
        self._errors = {node.mem_id for node in page.css(_ERROR_SELECTOR)}
        self._entities: list[str] = []

    def render_body(self, body: LexborNode) -> tuple[str, tuple[Mention, ...]]:
        blocks = list(self._iterate_blocks(body))
        headings = [Heading(_HEADING_LEVELS[n.tag], n.text().strip()) for n in blocks if n.tag in _HEADING_LEVELS]
        appendix_flags = iter(find_appendices(headings, self._omissions.counts))
        paragraphs, is_appendix, is_interrupted = [""], False, False
        for node in blocks:
            if node.tag in _HEADING_LEVELS:
                is_appendix, is_interrupted = next(appendix_flags), False
                paragraphs.append("")
            elif is_appendix:
                continue
            elif node.tag == "p":
                text = self._render_inline(node).strip()
                if is_interrupted and is_lowercase_letter(text[:1]):
                    paragraphs[-1] += f" {text}"
                else:
                    paragraphs.append(text)
                is_interrupted = False
            elif node.tag == "dl" and node.css_first(".mwe-math-element"):  # an indented formula within a sentence
                self._omissions.counts["tags:math"] += 1
                separator = "\n" if paragraphs[-1].endswith(".") else " "
                paragraphs[-1] += separator + self._omissions.create_marker("<math>")
                is_interrupted = True
            elif cause := _CAUSES_BY_TAG.get(node.tag or ""):
                self._omissions.counts[cause] += 1
        return finalize_text("\n".join(paragraphs), self._entities, self._language, self._omissions)

    def _iterate_blocks(self, body: LexborNode) -> Iterator[LexborNode]:
        """Yields the outermost content elements of `body` that are not mere containers, in document order."""
        stack = [body]
        while stack:
            if (node := stack.pop()).mem_id in self._non_content:
                continue
            if node.tag in _CONTAINER_TAGS:
                stack += reversed(list(node.iter()))
            else:
                yield node

    def _render_inline(self, paragraph: LexborNode) -> str:
        """Returns the text of `paragraph` with sentinel characters, and records the entity of each anchor."""
        pieces: list[str] = []
        anchor_start, entity = 0, ""
        stack: list[LexborNode | None] = [paragraph]  # None ends an anchor
        while stack:
            if (node := stack.pop()) is None:
                label = "".join(pieces[anchor_start:]).replace(PLACEHOLDER, "")
                if anchor := label.strip():
                    self._entities.append(entity)
                    pieces[anchor_start:] = [label.replace(anchor, f"{ANCHOR_START}{anchor}{ANCHOR_END}")]
                entity = ""
            elif (text := self._render_leaf(node)) is not None:
                pieces.append(text)
            else:
                if node.tag == "a" and not entity and (entity := _resolve_article(node)):
                    anchor_start = len(pieces)
                    stack.append(None)
                stack += reversed(list(node.iter(include_text=True)))
        return "".join(pieces)

    def _render_leaf(self, node: LexborNode) -> str | None:
        """Returns the text that replaces `node`, or None if its children are rendered instead."""
        if node.is_text_node:
            return _normalize_text(node.text_content or "")
        if not node.is_element_node or node.mem_id in self._non_content:
            return PLACEHOLDER
        if node.tag == "br":
            return f" {PLACEHOLDER}"
        if node.tag == "sup" and _EXPONENT.fullmatch(exponent := node.text()):
            return to_superscript(exponent)
        attributes = node.attributes
        classes, types = (attributes.get("class") or "").split(), attributes.get("typeof") or ""
        if node.mem_id in self._errors or ("new" in classes and "mw:Transclusion" in types and _is_namespaced(node)):
            return self._omissions.create_marker("<error>")  # a template that failed or does not exist
        if "mwe-math-element" in classes:
            tex = _normalize_text(math.attrs.get("alttext") or "" if (math := node.css_first("math")) else "")
            return decode_entities(render_formula(_TEX_STYLE.sub(r"\1", tex) or "{}", self._omissions))
        if rule := attributes.get("data-mw-variant"):
            return "" if node.tag == "meta" else _render_conversion_rule(rule, self._language)
        if "autonumber" in classes:  # an external link without a label
            return PLACEHOLDER
        return None


def _normalize_text(text: str) -> str:
    return text if text.isascii() and text.isprintable() else normalize_whitespace(text).replace("\n", " ")


def _get_link_target(link: LexborNode) -> str:
    match = _LINK_TARGET.match(link.attrs.get("href") or "")
    return normalize_name(unquote(match[1]).replace("_", " ")) if match else ""


def _is_namespaced(link: LexborNode) -> bool:
    return bool(_NAMESPACE_PREFIX.match(_get_link_target(link)))


def _resolve_article(link: LexborNode) -> str:
    """Returns the title of the article that `link` leads to; "" for a same-page, external or non-article link."""
    is_internal = "mw:WikiLink" in (link.attrs.get("rel") or "").split()
    is_same_page = "mw-selflink-fragment" in (link.attrs.get("class") or "")
    return _get_link_target(link) if is_internal and not is_same_page and not _is_namespaced(link) else ""


def _render_conversion_rule(encoded_rule: str, language: str) -> str:
    """Renders language converter markup, which Parsoid stores in an attribute of an empty element."""
    try:
        rule = msgspec.json.decode(encoded_rule, type=_ConversionRule)
    except (msgspec.DecodeError, RecursionError) as error:
        raise TomeError(f"invalid `data-mw-variant` attribute: {error}.") from None
    if literal := rule.disabled or rule.filter:
        html = literal.html
    else:
        html = select_variant({text.variant: text.html for text in rule.twoway or rule.oneway}, language)
    body = LexborHTMLParser(html).body
    return _normalize_text(body.text()) if body else ""

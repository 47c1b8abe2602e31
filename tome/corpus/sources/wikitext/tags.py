"""Handling of comments, MediaWiki extension tags and HTML tags."""

import re
from html.entities import html5

from tome.corpus.sources.wikitext.characters import PLACEHOLDER, decode_entities, escape_markup, to_superscript
from tome.corpus.sources.wikitext.gaps import GapKind, Omissions

_TEX_COMMAND = re.compile(r"\\([A-Za-z]++)")
_TEX_SPACE = re.compile(r"\\[,;! ]")
_TEX_LAYOUT = re.compile(r"[\\{}^_]")


def render_formula(tex: str, omissions: Omissions) -> str:
    r"""Renders `tex` as plain text if it has no layout commands, like `2 \\pi r`; otherwise returns a gap marker."""
    # The names of TeX's symbols are mostly those of HTML's entities.
    plain = _TEX_COMMAND.sub(lambda match: html5.get(f"{match[1]};", match[0]), _TEX_SPACE.sub(" ", tex)).strip()
    if not _TEX_LAYOUT.search(plain):
        return escape_markup(plain) + PLACEHOLDER
    omissions.counts["tags:math"] += 1
    return omissions.create_marker("<math>", GapKind.FORMULA)


def _render_poem(poem: str) -> str:
    return PLACEHOLDER + " ".join(line.lstrip(": ") for line in poem.split("\n"))


# Footnotes, metadata and floating boxes, which are not part of a sentence.
_OMITTED_TAGS = (
    "ref|references|gallery|imagemap|timeline|graph|mapframe|includeonly|templatedata|templatestyles|categorytree"
    "|inputbox|indicator|section|style|script|infobox|poll|languages"
)
_FORMULA_TAGS = ("math", "chem", "ce")
_GAP_TAGS = ("maplink", "score", "hiero", "pre", "source", "syntaxhighlight")
_EXTENSIONS = [*_OMITTED_TAGS.split("|"), *_FORMULA_TAGS, *_GAP_TAGS, "nowiki"]
_OPENING_TAG = re.compile(rf"<(?:!--|({'|'.join(_EXTENSIONS)})(?=[ \n/>])[^<>]*+>)", re.IGNORECASE | re.ASCII)
# These tags do not nest, so a second opening tag shows that the first was never closed.
_NEXT_TAG = {name: re.compile(rf"<(?:(/){name}\s*+>|{name}\b[^<>]*+(?<!/)>)", re.IGNORECASE) for name in _EXTENSIONS}
_POEM = re.compile(r"<poem\b[^<>]*+>((?>(?:[^<]++|<(?!/?poem))*))</poem>")

_EXPONENT = re.compile(r"<sup>((?:[-+−]|&minus;)?[0-9]++)</sup>")
_FOOTNOTE_MARK = re.compile(r"<sup\b[^<>]*+>(?:\[|&#91;)[^<>]*+</sup>")
# Tags whose content is prose.
_BLOCK_TAGS = "br|hr|p|div|blockquote|center|poem|li|d[dt]|t[rdh]|h[1-6]|caption|tabs?|tabber"
_INLINE_TAGS = (
    "[abiqsu]|su[bp]|span|small|big|font|cite|code|tt|em|strong|strike|del|ins|abbr|var|kbd|samp|dfn|mark|time|data"
    "|bd[io]|ruby|r[bpt]|wbr|noinclude|onlyinclude|reference|translate|tvar|langconvert|spoiler"
)
_HTML = re.compile(
    rf"</?(?:({_BLOCK_TAGS})|{_INLINE_TAGS}|{'|'.join(_EXTENSIONS)})(?=[ /\\>])[^<>\n]*+>", re.IGNORECASE
)
_KNOWN_NAME = re.compile("|".join([_BLOCK_TAGS, _INLINE_TAGS, "table|[uod]l", *_EXTENSIONS]))
_TAG_END = re.compile(r"<(?:/([A-Za-z][\w:-]*+)|([A-Za-z][\w:-]*+)(?: [^<>]*+(?<=/)|/)>)")
_TAG = re.compile(r"<(/?)([A-Za-z][\w:-]*+)(?=[\s/>])[^<>]*+>")
_TABBER = re.compile(r"<tabber\b[^<>]*+>((?>(?:[^<]++|<(?!/?tabber))*))</tabber>", re.IGNORECASE)
_TAB_NAME = re.compile(r"(?:\A\s*+(?:\|-\|)?|\|-\|)\s*+[^=\n|]*+=[ \n]*+")


def resolve_extensions(text: str, omissions: Omissions) -> str:
    """Removes comments, and renders or removes the tags of MediaWiki extensions."""
    text = _resolve_verbatim_tags(text, omissions)
    if "<" not in text:
        return text
    text = _POEM.sub(lambda match: _render_poem(match[1]), text)
    text = _TABBER.sub(lambda match: _TAB_NAME.sub("\n\n", match[1]) + "\n\n", text)
    return _drop_unknown_tags(text, omissions)


def _resolve_verbatim_tags(text: str, omissions: Omissions) -> str:
    """Removes or escapes comments and tags whose content is not wikitext. An unclosed tag ends at the line end."""
    pieces = []
    position = 0
    last_comment_end = text.rfind("-->")
    while opening := _OPENING_TAG.search(text, position):
        pieces.append(text[position : opening.start()])
        position = opening.end()
        if opening[1] is None:
            is_closed = position <= last_comment_end
            position = text.index("-->", position) + 3 if is_closed else _find_line_end(text, position)
            if text.startswith("\n", position):
                pieces.append(PLACEHOLDER)  # a comment on a line of its own does not end the paragraph
        elif opening[0].endswith("/>"):
            pieces.append(PLACEHOLDER)
        else:
            name = opening[1].lower()
            next_tag = _NEXT_TAG[name].search(text, position)
            if next_tag and next_tag[1]:
                content_end, position = next_tag.span()
            else:
                content_end = position = _find_line_end(text, position, next_tag.start() if next_tag else None)
            pieces.append(_render_verbatim_tag(name, text[opening.end() : content_end], omissions))
    pieces.append(text[position:])
    return "".join(pieces)


def _render_verbatim_tag(name: str, content: str, omissions: Omissions) -> str:
    if name == "nowiki":
        return escape_markup(content) or PLACEHOLDER
    if name in _FORMULA_TAGS:
        return render_formula(content, omissions)
    if name in _GAP_TAGS:
        return _create_tag_gap(name, content, omissions)
    omissions.counts[f"tags:{name}"] += 1
    return PLACEHOLDER


def _create_tag_gap(name: str, content: str, omissions: Omissions) -> str:
    omissions.counts[f"tags:{name}"] += 1
    return omissions.create_marker(f"<{name}>", GapKind.BLOCK if "\n" in content else GapKind.INLINE)


def _drop_unknown_tags(text: str, omissions: Omissions) -> str:
    """Replaces each closed or self-closing element of an unknown extension with a gap marker."""
    names = {(closing or empty).lower() for closing, empty in _TAG_END.findall(text)}
    names = {name for name in names if not _KNOWN_NAME.fullmatch(name)}
    if not names:
        return text
    pieces, position = [], 0
    open_tags: dict[str, int] = {}  # name to index in `pieces`, outermost first
    for tag in _TAG.finditer(text):
        if (name := tag[2].lower()) not in names:
            continue
        pieces.append(text[position : tag.start()])
        position = tag.end()
        if tag[0].endswith("/>"):
            pieces.append(_create_tag_gap(name, "", omissions))
        elif not tag[1]:
            open_tags.setdefault(name, len(pieces))
        elif (start := open_tags.get(name)) is not None:
            while open_tags.popitem()[0] != name:
                pass
            pieces[start:] = [_create_tag_gap(name, "".join(pieces[start:]), omissions)]
    return "".join([*pieces, text[position:]])


def _find_line_end(text: str, start: int, limit: int | None = None) -> int:
    end = text.find("\n", start, limit)
    return end if end >= 0 else limit or len(text)


def strip_html(text: str) -> str:
    """Removes HTML tags from `text` but not their content. Only known tag names match, as "a<b and c>d" is prose."""
    if "<" not in text:
        return text
    # Without the superscript, 10<sup>6</sup> would become 106.
    text = _EXPONENT.sub(lambda match: to_superscript(decode_entities(match[1])), text)
    text = _FOOTNOTE_MARK.sub(PLACEHOLDER, text)
    return _HTML.sub(lambda match: f" {PLACEHOLDER}" if match[1] else PLACEHOLDER, text)

"""Conversion of wikitext to plain text with exact link spans.

Each step is a linear-time text-to-text pass, ordered by the precedence of MediaWiki's syntax. Anchors and gaps stay
marked by sentinel characters until the last steps, so no earlier step has to maintain offsets.
"""

from collections import Counter

from tome.corpus.sources.wikitext import blocks, characters, gaps, links, punctuation, tags, templates, variants
from tome.corpus.sources.wikitext.incomplete_sentences import drop_incomplete_sentences
from tome.corpus.sources.wikitext.nesting import MAX_NESTING_DEPTH
from tome.corpus.sources.wikitext.site import Site
from tome.text.documents import Mention

__all__ = ["MAX_NESTING_DEPTH", "Site", "finalize_text", "render_wikitext"]


def render_wikitext(
    wikitext: str, site: Site, title: str = "", dropped: Counter[str] | None = None
) -> tuple[str, tuple[Mention, ...]]:
    """Returns the plain text of the page `title`, one paragraph per line, and a mention for each link to an article.

    Counts omitted content in `dropped`. Raises `TomeError` if markup is nested deeper than `MAX_NESTING_DEPTH`.
    """
    omissions = gaps.Omissions(dropped)
    text = characters.normalize_whitespace(wikitext)
    text = tags.resolve_extensions(text, omissions)
    text = templates.expand_templates(text, site, title, omissions)
    text = variants.resolve_variants(text, site.language)
    text = blocks.drop_tables(text, omissions.counts)
    text = links.drop_embedded_links(text, site, omissions.counts)
    text = gaps.resolve_standalone_gaps(text, omissions)
    text = blocks.extract_paragraphs(text, omissions.counts)
    text = tags.strip_html(text)
    text, entities = links.mark_anchors(text, site, omissions)
    return finalize_text(text, entities, site.language, omissions)


def finalize_text(
    text: str, entities: list[str], language: str, omissions: gaps.Omissions
) -> tuple[str, tuple[Mention, ...]]:
    """Resolves the sentinel characters of `text`: placeholders, gaps, and one anchor for each of `entities`."""
    text, mentions = links.extract_mentions(punctuation.normalize_punctuation(text), entities)
    return drop_incomplete_sentences(text, mentions, language, omissions)

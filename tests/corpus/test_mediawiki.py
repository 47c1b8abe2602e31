import bz2
import io
import pickle
import re
import tracemalloc
from xml.sax.saxutils import escape

import pytest

from tome.corpus import mediawiki
from tome.corpus.mediawiki import Page, read_pages
from tome.errors import TomeError
from tome.text.documents import Document, Mention, Redirect

GERMAN_SITEINFO = """<siteinfo><case>case-sensitive</case><namespaces>
<namespace key="0"/><namespace key="1">Diskussion</namespace><namespace key="14">Kategorie</namespace>
</namespaces></siteinfo>"""


def build_revision(text, year=2020, extra=""):
    return f"<revision><timestamp>{year}-01-01T00:00:00Z</timestamp><text>{escape(text)}</text>{extra}</revision>"


def build_page(title, *content):
    return f"<page><title>{title}</title>{''.join(content)}</page>"


def build_export(*content):
    return "\n".join(['<mediawiki xmlns="http://www.mediawiki.org/xml/export-0.11/">', *content, "</mediawiki>"])


def parse_export(xml, encoding="utf-8"):
    return list(read_pages(io.BytesIO(xml.encode(encoding)), "dump.xml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_page_renders_after_pickling(encoding):
    [item] = parse_export(
        build_export(build_page("R&amp;B", "<ns>0</ns>", build_revision("Née [[soul]].<ref>x</ref>"))), encoding
    )
    assert pickle.loads(pickle.dumps(item)).render() == Document("R&B", "R&B", "Née soul.", (Mention(4, 8, "Soul"),))


def test_read_pages_yields_only_wikitext_articles():
    xml = build_export(
        build_page("Anything:A", "<ns>100</ns>", build_revision("a")),
        build_page("Talk:B", build_revision("b")),
        build_page("C", "<ns>0</ns>", build_revision("{}", extra="<model>json</model>")),
        build_page("Alien: Covenant", build_revision("d")),
        build_page("Portal: The Game", "<ns>0</ns>", build_revision("e")),
    )
    assert [item.title for item in parse_export(xml)] == ["Alien: Covenant", "Portal: The Game"]


def test_siteinfo_sets_namespaces_and_capitalization():
    [item] = parse_export(
        build_export(
            GERMAN_SITEINFO,
            build_page("Diskussion:A", build_revision("a")),
            build_page("b", build_revision("[[c]][[Kategorie:D]]")),
        )
    )
    assert item.render() == Document("b", "b", "c", (Mention(0, 1, "c"),))


@pytest.mark.parametrize(
    ("element", "text", "expected"),
    [
        ('<redirect title="New York"/>', "", [Redirect("NY", "New York")]),
        ("", "\n#redirect: [[new_York#History|x]] {{R}}", [Redirect("NY", "New York")]),
        ("<redirect/>", "#WEITERLEITUNG [[New York]]", [Redirect("NY", "New York")]),
        ('<redirect title="Category:New York"/>', "", [Redirect("NY", "")]),
    ],
)
def test_read_pages_parses_redirects(element, text, expected):
    assert parse_export(build_export(build_page("NY", element, build_revision(text)))) == expected


def test_read_pages_distinguishes_numbered_list_from_redirect():
    [item] = parse_export(build_export(build_page("A", build_revision("#Visit [[Rome]]"))))
    assert isinstance(item, Page)


@pytest.mark.parametrize("years", [(2001, 2002, 2003), (2003, 2002, 2001)])
def test_read_pages_selects_latest_revision(years):
    [item] = parse_export(build_export(build_page("A", *(build_revision(str(year), year) for year in years))))
    assert item.wikitext == "2003"


def test_read_pages_ignores_extra_revision_slots():
    [item] = parse_export(
        build_export(
            build_page("A", build_revision("a", extra="<content><model>json</model><text>{}</text></content>"))
        )
    )
    assert item.wikitext == "a"


@pytest.mark.parametrize("content", ["", "<revision><text/></revision>", '<revision><text deleted=""/></revision>'])
def test_page_without_text_renders_empty_document(content):
    _, item = parse_export(build_export(build_page("A", build_revision("a")), build_page("B", content)))
    assert item.render() == Document("B", "B", "", ())


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        ("", "line 1: malformed XML"),
        ("<html/>", "line 1: not a MediaWiki export.*<html>"),
        (build_export(build_page("A"), "<page></revision>"), "line 3: malformed XML .mismatched tag"),
        ("<mediawiki>\n<page><revision><text>Ab", "line 2: unexpected end of file inside <text>"),
        (build_export(build_page("")), "line 2: <page> has no <title>"),
        ('<!DOCTYPE m [<!ENTITY a "aa">]>' + build_export(build_page("&a;")), "line 1: .*DOCTYPE"),
        ('<?xml version="1.0" encoding="none"?>' + build_export(), "line 1: malformed XML .unknown encoding"),
        (build_export("<a>" * 40), "line 2: XML elements are nested deeper"),
    ],
)
def test_read_pages_rejects_invalid_xml_with_location(xml, message):
    with pytest.raises(TomeError, match=f"dump.xml, {message}"):
        parse_export(xml)


@pytest.mark.parametrize("template", [build_page("A", build_revision("{}")), '<page a="{}"/>'])
def test_read_pages_rejects_oversized_input_early(template, monkeypatch):
    monkeypatch.setattr(mediawiki, "MAX_PAGE_CHARACTERS", 1000)
    stream = io.BytesIO(build_export(template.format("x" * 4_000_000)).encode())
    with pytest.raises(TomeError, match="longer than the limit of 1,000"):
        list(read_pages(stream, "dump.xml"))
    assert stream.tell() < 1_000_000


def test_render_rejects_deep_nesting_with_location_and_title():
    [item] = parse_export(build_export(build_page("Deep", build_revision("{{a|" * 200 + "}}" * 200))))
    with pytest.raises(TomeError, match=r"dump\.xml, line 2: page 'Deep': markup is nested deeper"):
        item.render()


def test_read_pages_uses_bounded_memory():
    long_revision = build_revision("word " * 2000)
    stream = io.BytesIO(
        build_export(build_page("A", long_revision * 1000), build_page("B", long_revision) * 1000).encode()
    )
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_pages(stream, "dump.xml"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 1001
    assert peak < stream.tell() / 5


def read_dump_directory(directory):
    for path in sorted(directory.glob("*.bz2")):
        with bz2.open(path) as stream:
            yield from read_pages(stream, path.name)


def compute_markup_residue_rate(documents):
    residue = re.compile(r"\{\{|\}\}|\[\[|\]\]|\||</?ref|<!--|''|&nbsp;|\dpx|\( ?[,;)]")
    paragraphs = [paragraph for document in documents for paragraph in document.text.split("\n")]
    return sum(1 for paragraph in paragraphs if residue.search(paragraph)) / len(paragraphs)


@pytest.mark.slow
def test_render_preserves_links_and_removes_markup_on_wikipedia(real_data):
    documents = [item.render() for item in read_dump_directory(real_data / "enwiki_articles") if isinstance(item, Page)]
    links = [(document.text[start:end], entity) for document in documents for start, end, entity in document.mentions]
    assert len(documents) == 3383
    assert len(links) >= 350_000
    assert sum(anchor.lower() == entity.lower() for anchor, entity in links) > 0.6 * len(links)
    assert compute_markup_residue_rate(documents[::4]) < 0.001


def test_read_pages_parses_real_dump(real_data):
    items = list(read_dump_directory(real_data / "enwiki_xml"))
    documents = {page.title: page.render() for page in items if isinstance(page, Page)}
    assert Redirect("AccessibleComputing", "Computer accessibility") in items
    assert sum(isinstance(page, Page) for page in items) == 111
    assert documents["Andre Agassi"].text.startswith("Andre Kirk Agassi (born April 29, 1970) is an American")
    assert compute_markup_residue_rate(documents.values()) < 0.002

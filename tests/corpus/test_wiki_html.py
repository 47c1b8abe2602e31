import gzip
import html
import io
import json
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.corpus.helpers import format_mentions, read_rows
from tome.corpus import Preparation, prepare
from tome.corpus.sources.wiki_html.rendering import render_html
from tome.errors import TomeError


def build_link(target, label):
    return f'<a rel="mw:WikiLink" href="./{target}">{label}</a>'


def build_formula(tex):
    return f'<span class="mwe-math-element"><math alttext="{{\\displaystyle {tex}}}"><mi>x</mi></math><img></span>'


def build_variant(rule, tag="span"):
    return f'<{tag} typeof="mw:LanguageVariant" data-mw-variant="{html.escape(json.dumps(rule))}"></{tag}>'


def build_page(body, language="fr"):
    return f'<html><head><title>T</title></head><body lang="{language}"><section>{body}</section></body></html>'


FOOTNOTE = '<sup typeof="mw:Extension/ref"><a href="./T#cite_note-1">[1]</a></sup>'
TWO_WAY_RULE = {"twoway": [{"l": "zh-tw", "t": "軟體"}, {"l": "zh-cn", "t": "<b>软件</b>"}]}
EXAMPLES = {
    f"<p>À {build_link('%C3%89vry#Histoire', '<i>É</i>vry')}{FOOTNOTE}.</p>": "À «Évry→Évry».",
    f"<p>{build_link('Le_Puy?redlink=1', 'Puy ')}et {build_link('Aide:API', 'API')}</p>": "«Puy→Le Puy» et API",
    f"<p>{build_link('Alien:_Covenant', 'A')} {build_link('3:10', 'B')}</p>": "«A→Alien: Covenant» «B→3:10»",
    '<p><a rel="mw:WikiLink/Interwiki" href="https://example.org/A">a</a>\n<b>b</b>&nbsp;c<br>d</p>': "a b c d",
    '<p>5 km<sup>2</sup>, XX<sup>e</sup><span style="display:none">x</span><style>a{}</style></p>': "5 km², XXe",
    '<p>Ann (<span class="noprint">écouter</span>) lit.<!-- x --> [[a]] &amp;lt;&#1;&#4;</p>': "Ann lit. [[a]] &lt;",
    '<div role="note"><p>A.</p></div><table><tr><td><p>B.</p></table><ul><li>C</ul><blockquote><p>D.</p>': "D.",
    "<p>A.</p><section><h2>Vie</h2><p>B.</p></section><h2>Notes et références</h2><h3>X</h3><p>C.</p>": "A.\nB.",
    f"<p>Soit {build_formula('a&lt;b')}. Alors {build_formula('x^{2}')} croît. Fin.</p>": "Soit a<b. Fin.",
    f"<p>Voici. Elle vaut</p><dl><dd>{build_formula('x^2')}</dd></dl><p>où x croît. Fin.</p>": "Voici. Fin.",
    '<p>Elle mesure <strong class="error">Erreur Lua</strong> ici. Fin.</p>': "Fin.",
    '<p>Née le <a rel="mw:WikiLink" typeof="mw:Transclusion" class="new" href="./Modèle:X">Modèle:X</a>.</p>': "",
}


@pytest.mark.parametrize(("body", "expected"), EXAMPLES.items())
def test_render_html_matches_examples(body, expected):
    assert format_mentions(*render_html(build_page(body))) == expected


def test_render_html_selects_language_variant():
    rules = build_variant(TWO_WAY_RULE) + build_variant({"disabled": {"t": "于"}}) + build_variant(TWO_WAY_RULE, "meta")
    assert render_html(build_page(f"<p>{rules}。</p>", "zh"))[0] == "软件于。"


TOKENS = ['<a rel="mw:WikiLink" href="./A">', "</a>", "<p>", "</p>", "<h2>", "<dl>", "<br>", "<table>", "<b>", "<svg>"]
TOKENS += [FOOTNOTE, build_formula("x^2"), " ", "a", ". ", "(", ")", "&#2;", "\n"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(TOKENS), max_size=25))
def test_render_html_returns_valid_spans(tokens):
    text, mentions = render_html("<p>" + "".join(tokens))
    assert text.replace("\n", "").isprintable()
    assert all(text[start:end].strip() == text[start:end] != "" for start, end, _ in mentions)


ARTICLES = [
    {
        "name": "Lyon",
        "article_body": {"html": build_page("<p>Une ville.</p><table></table>")},
        "redirects": [{"name": "Lugdunum"}],
    },
    {"name": "Odile", "article_body": {"html": build_page(f"<p>Née à {build_link('Lugdunum', 'Lugdunum')}.</p>")}},
]


def build_archive(records):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for index, record in enumerate(records):
            member = tarfile.TarInfo(f"frwiki_{index}.ndjson")
            member.size = len(content := json.dumps(record).encode() + b"\n")
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "name", ["frwiki-NS0-20250101-ENTERPRISE-HTML.json.tar.gz", "frwiki_namespace_0.tar.gz", "frwiki_0.ndjson.gz"]
)
def test_prepare_reads_html_dump(tmp_path, name):
    content = build_archive(ARTICLES) if ".tar" in name else "\n".join(map(json.dumps, ARTICLES)).encode()
    (directory := tmp_path / "dumps").mkdir()
    (directory / name).write_bytes(gzip.compress(content))
    corpus = prepare([directory], tmp_path / "corpus", Preparation(titles=False))
    assert sorted(row["text"] for row in read_rows(corpus)) == ["Née à Lugdunum.", "Une ville."]
    assert (corpus.report.hyperlinks, corpus.report.entities, corpus.report.dropped) == (1, 2, {"tables": 1})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text" * 200, "a.json.tar is not a valid tar archive"),
        (build_archive(ARTICLES)[:600], "a.json.tar is not a valid tar archive: unexpected end"),
        (build_archive(ARTICLES)[:1100], "a.json.tar is not a valid tar archive"),
        (build_archive([{"name": "A"}]), "a.json.tar/frwiki_0.ndjson, line 1: .*article_body"),
        (build_archive([{"name": " ", "article_body": {}}]), "line 1: `name` is empty"),
    ],
    ids=["not_tar", "truncated_member", "truncated_header", "no_body", "no_name"],
)
def test_prepare_rejects_invalid_html_dump(tmp_path, content, message):
    (path := tmp_path / "a.json.tar").write_bytes(content)
    with pytest.raises(TomeError, match=message):
        prepare([path], tmp_path / "corpus")

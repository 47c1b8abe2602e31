"""Wikis other than the English Wikipedia."""

import json
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.corpus.helpers import format_mentions, read_rows
from tome.cli.main import main
from tome.corpus import Corpus
from tome.corpus.notices import MAX_NAMES, NoticeCollector
from tome.corpus.sources.wikitext import Site, render_wikitext

EXAMPLES = [
    # One name, different templates
    ("en", "{{OldStyleDate|9 June|1890|28 May}}", "9 June [O.S. 28 May] 1890"),
    ("ru", "Умер {{OldStyleDate|14|марта|1901|1}}.", "Умер 1 (14) марта 1901."),
    ("ru", "{{OldStyleDate|5|января|1901|23|декабря|1900}}", "23 декабря 1900 (5 января 1901)"),
    ("uk", "Він жив. Помер {{OldStyleDate|14|березня|1901|1}} у Києві.", "Він жив."),
    ("fr", "Le 3{{e}} jour", "Le 3e jour"),
    # Numbers and dates
    ("de", "{{formatnum:1234567.5}}", "1.234.567,5"),
    ("pl", "{{formatnum:12345.5}}", "12 345,5"),
    ("sw", "{{formatnum:12345.5}}", "12345.5"),
    ("vi", "Rộng {{convert|1630.5|km2|sqmi}}. Dài {{convert|1|to|2|km}}.", "Rộng 1.630,5 km²."),
    ("fr", "{{unité|12500.5|km|2}}, {{nombre|3|ponts}}", "12 500,5 km², 3 ponts"),
    ("fr", "Il mesure {{unité|10|à=20|m}}.", ""),
    ("fr", "{{date|1|5|2016}}, {{date|mai 1997|en musique}}", "1er mai 2016, mai 1997"),
    ("fr", "{{date|2001-02-03}}, {{date||8|1914}}, {{date|1848}}", "3 février 2001, août 1914, 1848"),
    ("fr", "Le {{date|3|brumaire|an II}}.", ""),
    ("fr", "{{s-|I}}, {{XIXe siècle}}, {{1re|place}}", "Ier siècle, XIXe siècle, 1re place"),
    ("es", "En el {{siglo|XV||s}}.", "En el siglo XV."),
    ("ru", "{{ДатаРождения|09|6|1890}}, {{число|17000|га}}", "9 июня 1890, 17 000 га"),
    # Subjects
    ("de", "'''{{SEITENNAME}}''' ist ein Mond.", "Tarn (Mond) ist ein Mond."),
    ("es", "{{PAGENAMEBASE}} visita {{w|Lima|la capital}}.", "Tarn visita «la capital→Lima»."),
    (
        "ja",
        "{{読み仮名|'''白山'''|はくさん}}は山。{{仮リンク|甲|en|A|label=乙}}が登った。",
        "白山（はくさん）は山。«乙→甲»が登った。",
    ),
    ("zh", "{{link-en|白山|White Hill}}很高。{{某|甲}}来过。山（{{某}}年命名）在北方。", "«白山→白山»很高。山在北方。"),
    ("ru", "{{нп5|Орлов, Пётр|Пётр Орлов|en|Orlov}} пел.", "«Пётр Орлов→Орлов, Пётр» пел."),
    ("de", "Sie lebt hier. Am 3. Tag kam {{X}} an. Es regnete.", "Sie lebt hier. Es regnete."),
    ("ka", "{{ინფოდაფა}}\nის ქალაქია.", "ის ქალაქია."),
    # Titles
    ("az", "[[imperiya]] [[ılıq]] [[iş yeri]]", "«imperiya→İmperiya» «ılıq→Ilıq» «iş yeri→İş yeri»"),
    ("de", "[[insel]]", "«insel→Insel»"),
    ("hi", "[[नगर]]ों।", "«नगरों→नगर»।"),
    # Language variants
    ("sr", "Реч -{Linux}- и -{sr-el:reka; sr-ec:река;}-.-{T|Наслов}-", "Реч Linux и река."),
    ("zh-Hant", "{{lang|en|-{R|a:b}-}}，-{zh-tw:[[甲|乙]];zh-hk:丙}-，-{A|丁=>zh-cn:戊}-", "a:b，«乙→甲»，戊"),
    ("en", "The set -{1}- is", "The set -{1}- is"),
    # Namespace aliases
    ("ja", "川。[[カテゴリ:河川]][[画像:川|thumb|[[橋]]]]", "川。"),
    ("sr", "Река. [[Kategorija:Reke]]", "Река."),
    ("kk", "Өзен.\n[[Sanat:Özender]] [[Sanat:Su]]\n\n[[Alien: Covenant]]", "Өзен.\n«Alien: Covenant→Alien: Covenant»"),
]


@pytest.mark.parametrize(("language", "wikitext", "expected"), EXAMPLES)
def test_render_wikitext_applies_rules_of_language(language, wikitext, expected):
    site = Site.from_namespaces({}, language=language)
    assert format_mentions(*render_wikitext(wikitext, site, "Tarn (Mond)")) == expected


def test_render_wikitext_applies_wikipedia_abbreviations_only_on_wikipedia():
    wikitext = "It is from {{by|1990}}."
    assert render_wikitext(wikitext, Site.from_namespaces({}, database="enwiki"))[0] == "It is from 1990."
    assert render_wikitext(wikitext, Site.from_namespaces({}, database="starwars"))[0] == ""


SENTENCES = st.lists(
    st.tuples(
        st.sampled_from(["{} lives in [[Rome]].", "They saw [[Oslo]] and {}.", "The [[Nile]] gave {} some water."]),
        st.booleans(),
        st.sampled_from([" ", "\n\n"]),
    ),
    max_size=12,
)


@settings(max_examples=100)
@given(SENTENCES, st.sampled_from(["en", "de"]))
def test_render_wikitext_equals_rendering_without_incomplete_sentences(sentences, language):
    site, dropped = Site.from_namespaces({}, language=language), Counter()
    wikitext = "".join(text.format("{{x}}" if has_gap else "[[Anna]]") + end for text, has_gap, end in sentences)
    complete = "".join(end.strip(" ") if has_gap else text.format("[[Anna]]") + end for text, has_gap, end in sentences)
    assert render_wikitext(wikitext, site, dropped=dropped) == render_wikitext(complete, site)
    assert dropped["incomplete_sentences:x"] == dropped["templates:x"] == wikitext.count("{{x}}")


TOKENS = "-{ }- | ; : => zh-cn: H| {{ }} {{date| {{unité| {{siglo| {{нп| {{др| {{s| 1 / X [[ ]] （ ） 。 {{x}} \n"


@settings(max_examples=200)
@given(st.lists(st.sampled_from(TOKENS.split(" ")), max_size=20), st.sampled_from(["zh", "fr", "ru", "es"]))
def test_render_wikitext_returns_valid_spans_in_any_language(tokens, language):
    text, mentions = render_wikitext("".join(tokens), Site.from_namespaces({}, language=language))
    assert not re.search(r"[\x00-\x09\x0b-\x1f]", text)
    assert all(0 <= start < end <= len(text) for start, end, _ in mentions)


def test_notice_collector_retains_total_and_most_frequent_names():
    collector = NoticeCollector()
    collector.add_counts({f"templates:{index}": index for index in range(1, MAX_NAMES + 2)})
    merged = NoticeCollector(collector.to_tuple())
    merged.add_counts({"templates:#tag:ref": 5000})
    [notice] = merged.to_tuple()
    assert notice.count == sum(range(MAX_NAMES + 2)) + 5000
    assert list(notice.counts_by_name) == ["#tag:ref", *map(str, range(MAX_NAMES + 1, 2, -1))]


@pytest.fixture
def export_path(tmp_path):
    pages = [
        ("Inicio", 0, "{{Ficha|a=b}}\nVer [[anexo:ríos|los ríos]]. Mide {{medida|3}} de largo."),
        ("Anexo:Ríos", 104, "{{PAGENAME}} de [[Chile]]."),
        ("Discusión:Inicio", 1, "Hola."),
    ]
    path = tmp_path / "dump.xml"
    path.write_text(
        '<mediawiki xml:lang="es"><siteinfo><namespaces><namespace key="1">Discusión</namespace>'
        '<namespace key="104">Anexo</namespace></namespaces></siteinfo>'
        + "".join(
            f"<page><title>{t}</title><ns>{n}</ns><revision><text>{x}</text></revision></page>" for t, n, x in pages
        )
        + "</mediawiki>"
    )
    return path


def test_prepare_counts_dropped_content_by_name(export_path, tmp_path, capsys):
    main(["prepare", str(export_path), "--out", str(tmp_path / "corpus"), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["dropped"] == {"incomplete_sentences": 1, "pages_in_other_namespaces": 2, "templates": 2}
    assert {notice["cause"]: notice["counts_by_name"] for notice in report["notices"]} == {
        "incomplete_sentences": {"medida": 1},
        "pages_in_other_namespaces": {"Anexo": 1, "Discusión": 1},
        "templates": {"ficha": 1, "medida": 1},
    }


@pytest.mark.parametrize("namespace", ["anexo", "104"])
def test_prepare_reads_selected_namespace(export_path, tmp_path, namespace):
    main(["prepare", str(export_path), "--out", str(tmp_path / "corpus"), "--no-titles", "--namespace", namespace])
    corpus = Corpus.open(tmp_path / "corpus")
    assert sorted(row["text"] for row in read_rows(corpus)) == ["Ríos de Chile.", "Ver los ríos."]
    assert (corpus.report.hyperlinks, corpus.report.entities) == (2, 3)
    assert corpus.preparation.namespaces == (namespace,)

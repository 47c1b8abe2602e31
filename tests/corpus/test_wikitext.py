import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.corpus.helpers import format_mentions
from tome.corpus.sources.wikitext import MAX_NESTING_DEPTH, Site, render_wikitext
from tome.errors import TomeError

ENGLISH = Site.from_namespaces({})


def render_with_mentions(wikitext, site=ENGLISH):
    return format_mentions(*render_wikitext(wikitext, site))


LINKS = {
    "A [[crusade]]r's vow": "A «crusader→Crusade»'s vow",
    "[[bus]]<nowiki/>es and ''[[Tiger]]''s": "«bus→Bus»es and «Tiger→Tiger»s",
    "[[Paris|the ''capital'']]": "«the capital→Paris»",
    "a[[Paris| city ]]b": "a «city b→Paris»",
    "in[[Paris|&nbsp;town]].": "in «town→Paris».",
    "[[Paris (myth)|]], [[Paris, Texas|]]": "«Paris→Paris (myth)», «Paris→Paris, Texas»",
    "[[Rome#Fall|its fall]], [[#Rise|below]], [[#Rise]]": "«its fall→Rome», below, Rise",
    "[[:Rome]] [[new_york  city|x]]": "«Rome→Rome» «x→New york city»",
    "[[AT&amp;T]] [[Caf%C3%A9|x]] [[Cafe\u0301|y]]": "«AT&T→AT&T» «x→Café» «y→Café»",
    "[[élan]] [[ß]] [[CSI: Miami]]": "«élan→Élan» «ß→ß» «CSI: Miami→CSI: Miami»",
    "😀 [[東京]]は": "😀 «東京→東京»は",
    "[[Sic|a [sic] b]]": "«a [sic] b→Sic»",
    "A[[File:x.jpg|thumb|The [[Nile]]\nin [http://a.b flood]]] b [[Image:y]][[category:Z|z]]": "A b",
    "Text.\n[[de:Rom]]\n[[zh-min-nan:Roma]]": "Text.",
    "[[wikt:rise|rise]] [[:fr:Rome]] [[:Category:Rivers|rivers]] here. See [[WP:V]].": "rise Rome rivers here.",
    "See [https://a.b/c the [[BBC]] site] [http://a.b].": "See the «BBC→BBC» site.",
    "An [[Empty|<b></b>]] label": "An label",
}
BLOCKS = {
    "One\nline.\n\n\nTwo.\n== Head ==\nThree.": "One line.\nTwo.\nThree.",
    "One\r\n<!-- why -->\r\n<ref>x</ref>\r\nline.": "One line.",
    "A.\n* [[b]]\n# c\n; d\n: e\n code\n----\n'''Title'''\nF.": "A.\nF.",
    "A.\n{|\n|\n{|\n|x\n|}\n[[cell]] text\n|}\nB.": "A.\nB.",
    "A.<table><tr><td>x</td></tr></table>B.<ul><li>y</ul>": "A.\nB.",
    "{{Infobox|a={{b|[[c]]}}\n|d=e}} __NOTOC__ A is.": "A is.",
    "A.\n==See also==\nB.\n===Deeper===\nC.\n==Legacy==\nD.\n== Notes and references ==\nE.": "A.\nD.",
    "==Sources of the Nile==\nA.": "A.",
    "A.<gallery>\nx.jpg|[[y]]\n</gallery>": "A.",
    "<poem>\n One\n:two\n</poem>x": "One two x",
}
INLINE = {
    "'''A''' ''b'' '''''c''''' d": "A b c d",
    "''Titanic'''s crew": "Titanic's crew",
    "The '''Smiths'''' home": "The Smiths' home",
    "''{{lang|fr|''oui''}}'' so": "oui so",
    'A.<ref name="a/b">[[x]]</ref><REF name=c /> B.': "A. B.",
    "<nowiki>[[a]] ''b'' {{c}} <ref></nowiki> d": "[[a]] ''b'' {{c}} <ref> d",
    "&#91;&#91;a&#93;&#93; &amp;lt; 1&ndash;2&nbsp;m &notes;": "[[a]] &lt; 1–2 m &notes;",
    "10<sup>6</sup> H<sub>2</sub>O<br/>1<sup>st</sup>, x<y and z>w": "10⁶ H2O 1st, x<y and z>w",
    r"It is <math>2 \pi r</math> long. If it is <math>\frac{a}{b}</math>, stop.": "It is 2 π r long.",
    "Ann ({{IPAc-en|a}}; {{respell|AN}}; born 1950) sang": "Ann (born 1950) sang",
    "Ann ({{IPAc-en|a}} or {{IPAc-en|b}}), a singer <ref>x</ref>.": "Ann, a singer.",
    "Ann (pronounced {{IPAc-en|a}}, 1950, {{x}}) sang": "Ann (1950) sang",
    "Call f() , he hit {{sfn}} .300": "Call f() , he hit .300",
}
TEMPLATES = {
    "{{convert|1278|km|0}}": "1,278 kilometres",
    "{{Convert|5|to|7|mi|km|abbr=on}}": "5 to 7 mi",
    "{{convert|6|ft|1|in|m}}": "6 feet 1 inch",
    "{{convert|100|m|ft|adj=on|sp=us}}": "100-meter",
    "{{convert|2.5|e6acre}} {{cvt|3|km2}} {{convert|-4|C}} {{convert|9|kW}}": "2.5 million acres 3 km² -4 °C 9 kW",
    "{{km to mi|15}} {{formatnum:12345.6789}}": "15 kilometres 12,345.6789",
    "{{val|6.2|0.1|e=18|u=m}} {{frac|1|3|4}} {{frac|2}} {{US$|5}}": "6.2±0.1×10¹⁸ m 1 3/4 1/2 US$5",
    "{{coord|12|19|N|70|1|W|type:isle}}{{coord|1|2|display=title}}": "12°19′N 70°1′W",
    "{{birth date|1977|09|07}}; {{start date|1977|9|7|df=y}}": "September 7, 1977; 7 September 1977",
    "{{as of|2008|4}}, {{as of|2011|lc=y}}, {{circa|575}}": "As of April 2008, as of 2011, c. 575",
    "{{lang-ru|Москва}} {{transl|ar|DIN|Miṣr}} {{zh|c=唐|p=Táng}}": "Москва Miṣr 唐, Táng",
    "{{nihongo|[[Tokyo]]|東京|Tōkyō}} {{Nihongo||倭|Wa}}": "«Tokyo→Tokyo» (東京, Tōkyō) 倭 (Wa)",
    "{{nowrap|1=[[a|b]] = {{small|c}}}}{{'s}}{{snd}}d": "«b→A» = c's – d",
    "{{USS|Hornet|CV-12|6}}, {{HMS|Ajax|22|2}}": "«USS Hornet→USS Hornet (CV-12)», «Ajax→HMS Ajax (22)»",
    "{{ship|German battleship|Bismarck||2}}": "«Bismarck→German battleship Bismarck»",
    "{{sclass|Kaiser|battleship|4}}": "«Kaiser class→Kaiser-class battleship»",
    "{{IPA|fr|paʁi}} {{IPA|/a/}} [[A{{!}}b]] {{nowrap|[[C{{!}}d]]}}": "paʁi /a/ «b→A» «d→C»",
    "{{ill|de|Ulm Zoo|Tiergarten}} {{ill|Ulm Zoo|de|lt=zoo}}": "«Ulm Zoo→Ulm Zoo» «zoo→Ulm Zoo»",
    "{{quote|text=To be.|author=X}}{{citation needed|date=May}}{{{1}}}": "To be.",
}
UNBALANCED = {
    "A. It is {{cite|x\n\n[[B]] {{sfn}} d.": "A.\n«B→B» d.",
    "{{Infobox\n| a = {{b\n| c = d\nText.": "Text.",
    "A }} b ]] c </ref> d</div>.": "A b c d.",
    "A [[b c. [[D|e f. [[G]] [[h] i": "A b c. e f. «G→G» h i",
    "A.<ref>x\n\nB.<ref>y</ref> C.": "A.\nB. C.",
    "A <!-- x\n\nB.": "A\nB.",
    "{| class=x\n|-\n| a\n! b\n\nText.": "Text.",
    "[[File:x.png|thumb|a [[b]]\n\n[[C]] d.": "«C→C» d.",
    "''A\n\n'''B c": "A\nB c",
}
GAPS = {
    "[[A]] is. It cost {{x}} in [[Rome]]. [[B]] is.": "«A→A» is. «B→B» is.",
    "One.\n\n{{x}} was here.\n\n[[Two]]. It is {{x}}.\n\nIt is {{x}}.": "One.\n«Two→Two».",
    "He met [[Charles I|Charles {{x}}]]. He left.": "He left.",
    "It is {{convert|{{#expr:1+1}}|km}} long.": "",
    "It cost $5 (${{inflation|US|5}} in [[2010]]) then.": "It cost $5 then.",
    "Ann (a [[poet]]; born {{x}}; of [[Rome]]; died {{y}}) sang.": "Ann (a «poet→Poet»; of «Rome→Rome») sang.",
    "Ann (May 3, {{x}} – June 4, 1990) sang.": "Ann sang.",
    "A is.{{x}} B is,{{x}} too. {{x}}": "A is. B is, too.",
    "{{x}}\n{{y|a}}'''A''' is.\n{{z}}\nB is\n{{stub}}": "A is. B is",
    "A is. He wrote\n{{x}}\nand left. B is.": "A is. B is.",
    "A is. Its area is\n:<math>r^2</math>\nwhere r is big. B is.": "A is. B is.",
    "Its area is:\n:<math>r^2</math>\nB is.": "B is.",
    "'''Salt lake''' {{IPAc-en|a}} is big. Locals say {{IPAc-en|b}} instead.": "Salt lake is big.",
    "Type <syntaxhighlight inline>ls</syntaxhighlight> first. Then wait.": "Then wait.",
}
EXTENSION_TAGS = {
    "A.\n<tabber>\n|-|Book=In [[ink]].\n|-|\nFilm (1) =\nOn TV.</tabber>B.": "A.\nIn «ink→Ink».\nOn TV.\nB.",
    "<DPL>\ncategory=X\n<a>b</a></DPL>\nA.\n\n<youtube>id</youtube>\n<twitter name=x />\nB.": "A.\nB.",
    "It costs <price>id</price> coins. A.": "A.",
    "<translate>A <tvar name=1>b</tvar>.</translate>": "A b.",
}
SECTIONS = {
    "==History==\n===Sources===\nA.\n==Notes==\nB.\n==References==\nC.": "A.",
    "==Литература==\nA.\n==Музыка==\nB.\n==Литература==\nC.\n==Ссылки==\nD.": "A.\nB.",
    "==History==\nA.\n===References===\nB.": "A.",
}
EXAMPLES = GAPS | EXTENSION_TAGS | SECTIONS | LINKS | BLOCKS | INLINE | TEMPLATES | UNBALANCED


@pytest.mark.parametrize(("wikitext", "expected"), EXAMPLES.items())
def test_render_wikitext_matches_examples(wikitext, expected):
    assert render_with_mentions(wikitext) == expected


def test_render_wikitext_uses_site_namespaces_and_capitalization():
    site = Site.from_namespaces({"4": "Wikibuch", "6": "Datei", "14": "Kategorie"}, capitalizes=False)
    wikitext = "[[Datei:a|b]][[Bild:c.JPG|d]][[File:e]][[kategorie:F]] [[bär]]en [[Wikibuch:G|h]]"
    assert render_with_mentions(wikitext, site) == "«bären→bär» h"


def test_render_wikitext_rejects_nesting_only_above_limit():
    assert render_with_mentions("{{small|" * MAX_NESTING_DEPTH + "a" + "}}" * MAX_NESTING_DEPTH) == "a"
    with pytest.raises(TomeError, match="nested deeper"):
        render_with_mentions("{{small|" * (MAX_NESTING_DEPTH + 1) + "a" + "}}" * (MAX_NESTING_DEPTH + 1))


def test_template_expansion_size_is_bounded():
    assert len(render_with_mentions("{{by|" * 20 + "year" + "}}" * 20)) < 10_000


VISIBLE_TOKENS = """
    [[ ]] [ ] {{ }} {{{ }}} {| |} | = == '' ''' : * # ( ) , ; . < > __ & &amp; &#1; &#10; &nbsp; %0A a B é 1
    <ref> </ref> <ref <!-- --> <nowiki> </nowiki> <math> </math> <table> </table> <br> <poem> <sup>
    [[a]] [[a| [[File: [[de: [http://x {{x}} {{convert| {{USS| {{coord| {{date| {{nihongo| {{val| {{ill|
    {{!}} {{IPAc-en}} <x> </x> <x/> <tabber> </tabber> （ ） 。
"""
TOKENS = [*VISIBLE_TOKENS.split(), " ", "\n", "\n\n", "\n{|", "\x01", "\x02", "\x03", "\x04", "\x0e", "\xa0", "\u0301"]
MARKUP = st.lists(st.sampled_from(TOKENS), max_size=40).map("".join)


@settings(max_examples=500)
@given(MARKUP | st.text())
def test_render_wikitext_returns_normalized_text_and_valid_spans(wikitext):
    text, mentions = render_wikitext(wikitext, ENGLISH)
    assert not re.search(r"[\x01-\x05\x0e-\x15]|\s\s|\A\s|\s\Z", text)
    assert all(first.end <= second.start for first, second in itertools.pairwise(mentions))
    for start, end, entity in mentions:
        assert 0 <= start < end <= len(text)
        assert text[start:end] == text[start:end].strip()
        assert "\n" not in text[start:end]
        assert entity


@settings(max_examples=200)
@given(MARKUP)
def test_malformed_markup_does_not_affect_next_section(wikitext):
    assert render_with_mentions(f"{wikitext}\n\n=Next=\nThe [[end]].").endswith("The «end→End».")


@pytest.mark.parametrize(
    "token", ["{{", "[[", "[[a|", "[[File:", "<ref>", "<ref ", "<!--", "\n{|", "[//", "({{x}}", "<x></y>", "a {{x}}. "]
)
def test_repeated_unclosed_markup_does_not_affect_next_paragraph(token):
    assert render_with_mentions(f"{token * 20_000}\n\nThe [[end]].").endswith("The «end→End».")

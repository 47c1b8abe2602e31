"""Renderers for the most common inline templates of the English Wikipedia and of other wikis in English."""

from tome.corpus.sources.wikitext import quantities, renderers
from tome.corpus.sources.wikitext.characters import PLACEHOLDER, to_superscript
from tome.corpus.sources.wikitext.renderers import (
    Renderer,
    RuleSet,
    compile_patterns,
    create_list_renderer,
    omit_template,
)

_SHIP_PREFIXES = "USS HMS SMS HMAS HMCS HMNZS HMT RMS SS MV MS USNS USCGC USAT INS RFA CSS"
_ACCIDENTALS = {"flat": "♭", "b": "♭", "sharp": "♯", "#": "♯", "natural": "♮"}
_GAUGES = {"sg": "1,435 mm", "ussg": "4 ft 8 1/2 in"}

_RENDERERS: dict[str, Renderer] = {
    # Styled text
    "small caps|code|mono|var|nowiki|noitalic|nobold|keypress|visible anchor|vanchor|linktext|pdflink|not a typo"
    "|as written": compile_patterns("$1"),
    "color|colour|resize|rquote|audio-ipa": compile_patterns("$2", "$1"),
    "quote|epigraph|cquote|cquote2|blockquote|quotation|bquote": compile_patterns("$text", "$quote", "$1"),
    "citation needed span|cn span|clarify span": compile_patterns("$text", "$1"),
    "chem|chem2": lambda arguments: "".join(renderers.list_positional(arguments)),
    "interp": compile_patterns("&#91;$1&#93;"),
    "angbr|vr": compile_patterns("⟨$1⟩"),
    "su": compile_patterns("$b$p", "$b", "$p"),
    "music": lambda arguments: _ACCIDENTALS.get(arguments.get("1", ""), ""),
    # Other languages
    "script": compile_patterns("$2", "$text"),
    "pie|hebrew|semxlit|cuneiform|arabdin|nastaliq|ipablink|ipaslink|ipa link": compile_patterns("$1"),
    "nihongo3": renderers.create_gloss_renderer("3", "2", "1", "4"),
    "cjkv": create_list_renderer("1", "c", "s", "t", "p", "l"),
    "korean": create_list_renderer("hangul", "hanja", "rr"),
    "hebrew name|hebrew name 1": create_list_renderer("1", "2"),
    # Characters
    "'s": compile_patterns("&#39;s"),
    "' \"": compile_patterns('&#39;"'),
    "\" '": compile_patterns('"&#39;'),
    "okina": compile_patterns("ʻ"),
    "space|spaces": compile_patterns(" "),
    "en dash|endash|--": compile_patterns("–"),
    "em dash|emdash|mdashb": compile_patterns("—"),
    "snd|spnd|snds|sndash|spaced ndash|spaced en dash": compile_patterns(" – "),
    "·w|dot|middot|bull": compile_patterns(" · "),
    "eqm": compile_patterns("⇌"),
    "pi": compile_patterns("π"),
    # Dates
    "date|dts|birth date|birth date and age|bda|birth year and age|death date|death date and age|death year and age"
    "|start date|start date and age|end date|film date": renderers.render_date,
    "as of|asof": renderers.render_as_of,
    "circa|c.|ca": compile_patterns("c. $1 – c. $2", "c. $1", "c."),
    "floruit|fl.": compile_patterns("fl. $1", "fl."),
    "reign|r.": compile_patterns("r. $1–$2", "r. $1"),
    "oldstyledate": compile_patterns("$1 &#91;O.S. $3&#93; $2"),
    "oldstyledatedy": compile_patterns("$1 $2 &#91;O.S. $3&#93;"),
    "me-date": compile_patterns("$1 $2"),
    # Numbers
    "convert|convert/spell": quantities.render_conversion,
    "cvt": lambda arguments: quantities.render_conversion({"abbr": "on", **arguments}),
    "val": quantities.render_value,
    "coord|coor d|coor dm|coor dms": quantities.render_coordinates,
    "formatprice|format price|nts": lambda arguments: quantities.group_digits(arguments.get("1", "")),
    "frac|sfrac|fraction": compile_patterns("$1 $2/$3", "$1/$2", "1/$1"),
    "height": compile_patterns("$ft ft $in in", "$ft ft", "$m m", "$cm cm"),
    "railgauge|track gauge": lambda arguments: _GAUGES.get(gauge := arguments.get("1", ""), gauge),
    "grt": compile_patterns("$1 GRT"),
    "dwt": compile_patterns("$1 DWT"),
    "mpg": compile_patterns("$1 mpg"),
    "currency": compile_patterns("$1 $2", "$1"),
    "us$|usd": compile_patterns("US$$1", "US$"),
    "aud|a$": compile_patterns("A$$1", "A$"),
    "gbp|£": compile_patterns("£$1", "£"),
    "eur|euro|€": compile_patterns("€$1", "€"),
    "jpy|yen|¥": compile_patterns("¥$1", "¥"),
    "inr|indian rupee|indian rupees|inrconvert": compile_patterns("₹$1", "₹"),
    # Maintenance tags and footnotes, which are not part of a sentence
    "cn|clarify|who|whom|by whom|says who|according to whom|when|where|which|why|how|what|vague|specify|dubious"
    "|disputed-inline|failed verification|verify source|verify credibility|better source|better source needed"
    "|unreliable source?|page needed|full|full citation needed|cite needed|dead link|dn|disambiguation needed"
    "|weasel-inline|peacock term|pov-statement|original research?|update after|update inline": compile_patterns(
        "$text", PLACEHOLDER
    ),
    "post-nominals|inflation-fn|note|harv|harvcol|clear left|clear right|flag icon": omit_template,
}
# Abbreviated names and links that depend on Wikipedia's titles. Other wikis use these names for other templates.
_WIKIPEDIA_RENDERERS: dict[str, Renderer] = {
    "r|gr|or": omit_template,
    "sc": compile_patterns("$1"),
    "sp": compile_patterns(" "),
    "bo": create_list_renderer("1", "c", "s", "t", "p", "l"),
    "e": lambda arguments: "×10" + to_superscript(arguments.get("1", "")),
    # Links
    "ill|illm|interlanguage link|interlanguage link multi": renderers.render_interlanguage_link,
    "ship|warship": renderers.render_ship,
    "sclass|sclass-|sclass2|sclass2-": renderers.render_ship_class,
    **{prefix.lower(): renderers.create_ship_renderer(prefix) for prefix in _SHIP_PREFIXES.split()},
    "smu": renderers.create_ship_renderer("SM"),
    "gs": renderers.create_ship_renderer("German submarine"),
    "flag|flagcountry": compile_patterns("[[$1]]"),
    "city-state|uscity": compile_patterns("[[$1, $2]]"),
    "stnlnk|stnlink|rws": compile_patterns("[[$1 railway station|$1]]"),
    "by|baseball year": compile_patterns("[[$1 in baseball|$1]]"),
    "mlby|mlb year": compile_patterns("[[$1 Major League Baseball season|$1]]"),
    "nfl year|nfly": compile_patterns("[[$1 NFL season|$1]]"),
    "wsy": compile_patterns("[[$1 World Series|$1]]"),
    "f1": compile_patterns("[[$1 Formula One season|$1]]"),
    "f1 gp": compile_patterns("[[$1 $2 Grand Prix]]"),
    "tcseason": compile_patterns("[[$1 $2 $3 season]]"),
    "fy": compile_patterns("[[$1 in film|$1]]"),
    "vgy": compile_patterns("[[$1 in video gaming|$1]]"),
    # Names and citations that are part of the sentence
    "nbay|24hlm|fb|fb-rt|fc|nrut|reporting mark": compile_patterns("$1"),
    "bibleverse|bibleverse-nb|bibleref|bibleref2|niv": compile_patterns("$1 $2 $3", "$2 $3", "$1 $2", "$1"),
    "airport codes": create_list_renderer("1", "2", "3"),
    "airreg": compile_patterns("$1$2"),
    "us patent": compile_patterns("U.S. patent $1"),
    "ussc": compile_patterns("$1 U.S. $2 ($3)", "$1 U.S. $2"),
    "harvtxt|harvcoltxt": compile_patterns("$1 et al. ($4)", "$1 and $2 ($3)", "$1 ($2)"),
}

RULES = RuleSet(
    _RENDERERS,
    factories={  # {{auto mph}}, {{km to mi}}
        r"auto (\S+)": quantities.create_unit_renderer,
        r"(k?m2?|ft2?|mi2?|kg|lb) to .+": quantities.create_unit_renderer,
    },
)
WIKIPEDIA_RULES = RuleSet(_WIKIPEDIA_RENDERERS)

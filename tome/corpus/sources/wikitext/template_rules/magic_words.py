"""Variables and parser functions that are built into MediaWiki, with their most common localized names."""

import functools
from collections.abc import Callable

from tome.corpus.sources.wikitext.characters import PIPE
from tome.corpus.sources.wikitext.quantities import format_number
from tome.corpus.sources.wikitext.renderers import RuleSet, compile_patterns, omit_template
from tome.corpus.sources.wikitext.site import Site
from tome.text.phrases import strip_disambiguation

type TitleTransform = Callable[[str, Site], str]


def _strip_namespace(title: str, site: Site) -> str:
    prefix, _, name = title.partition(":")
    return name if name and prefix in site.content_namespaces else title


_TITLE_TRANSFORMS_BY_NAMES: dict[str, TitleTransform] = {
    "pagename|seitenname|nompage|nombredepagina|nombredepágina|nomepagina|paginanaam|sivunimi|sayfaadi"
    "|название страницы|ページ名|页名|页面名称|頁面名稱|اسم الصفحة": _strip_namespace,
    # Whether "/" starts a subpage depends on a setting that an export lacks, so such a title leaves a gap.
    "basepagename|rootpagename|subpagename": lambda title, site: "" if "/" in title else _strip_namespace(title, site),
    "pagenamebase": lambda title, site: strip_disambiguation(_strip_namespace(title, site)),
    "fullpagename": lambda title, _: title,
    "sitename": lambda _, site: site.name,
}
_TITLE_TRANSFORMS = {name: value for names, value in _TITLE_TRANSFORMS_BY_NAMES.items() for name in names.split("|")}


def find_title_transform(name: str) -> TitleTransform | None:
    """Returns the function from a page's title and site to the value of the lowercase variable `name`, or None."""
    return _TITLE_TRANSFORMS.get(name)


@functools.cache
def create_rules(language: str) -> RuleSet:
    return RuleSet(
        {
            "formatnum|formatnombre|formatonúmero|zahlenformat|форматировать число": lambda arguments: format_number(
                arguments.get("1", ""), language
            ),
            "lc": lambda arguments: arguments.get("1", "").lower(),
            "uc": lambda arguments: arguments.get("1", "").upper(),
            "lcfirst": lambda arguments: (text := arguments.get("1", ""))[:1].lower() + text[1:],
            "ucfirst": lambda arguments: (text := arguments.get("1", ""))[:1].upper() + text[1:],
            "!": compile_patterns(PIPE),
            "=": compile_patterns("&#61;"),
            "#tag:ref|displaytitle|defaultsort|sortierung|ordena|ordenar|デフォルトソート": omit_template,
        }
    )

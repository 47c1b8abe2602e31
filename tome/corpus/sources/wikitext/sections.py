"""Detection of appendix sections, such as References, from a page's headings."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_APPENDIX_NAME = re.compile(
    r"see also|references?|(?:foot|end)notes?|citations|further reading|external links?|works cited"
    r"|related (?:articles|pages)|other websites|einzelnachweise|weblinks|siehe auch"
    r"|références|voir aussi|liens? externes?|articles connexes|referencias|véase también|enlaces externos"
    r"|voci correlate|collegamenti esterni|altri progetti|referências|ver também|ligações externas"
    r"|referències|vegeu també|enllaços externs|zie ook|externe links?|referenties|przypisy|zobacz też"
    r"|linki zewnętrzne|externí odkazy|související články|se även|externa länkar|referenser"
    r"|kaynakça|ayrıca bakınız|dış bağlantılar|tham khảo|xem thêm|liên kết ngoài|lihat pula|pranala luar"
    r"|примечания|ссылки|см\. также|примітки|посилання|див\. також|παραπομπές|δείτε επίσης|εξωτερικοί σύνδεσμοι"
    r"|مراجع|انظر أيضًا|وصلات خارجية|각주|같이 보기|외부 링크|참고 문헌"
    r"|脚注|参考文献|関連項目|外部リンク|参见|參見|外部链接|外部連結|參考文獻|参考资料|參考資料"
)
# These also name topics: a country's literature, or a river's sources.
_AMBIGUOUS_NAME = re.compile(
    r"notes?|sources?|bibliography|gallery|literatur|quellen|anmerkungen|bibliographie|annexes|bibliograf[ií]a|notas"
    r"|literatuur|bronnen|literatura|litteratur|källor|литература|источники|література|джерела"
)
_NAME_SEPARATOR = re.compile(r" (?:and|&|et|und|y|e) |, |/")


class Heading(NamedTuple):
    level: int
    title: str


@functools.lru_cache(maxsize=4096)
def _classify_title(title: str) -> tuple[bool, bool]:
    """Returns whether `title` names an appendix, and whether it names either an appendix or a topic."""
    names = [name.strip() for name in _NAME_SEPARATOR.split(title.lower())]
    other_names = [name for name in names if not _APPENDIX_NAME.fullmatch(name)]
    is_candidate = all(map(_AMBIGUOUS_NAME.fullmatch, other_names))
    return is_candidate and other_names != names, is_candidate and other_names == names


def find_appendices(headings: Sequence[Heading], dropped: Counter[str]) -> list[bool]:
    """Returns whether each of `headings` starts an appendix or a subsection of one, and counts the appendices.

    An ambiguous name is an appendix only at the top level, and only if the next top-level section is not a topic.
    """
    top_level = min((heading.level for heading in headings), default=0)
    is_named, precedes_topic = [], False
    for level, title in reversed(headings):
        is_appendix_name, is_ambiguous = _classify_title(title)
        is_match = is_appendix_name or (is_ambiguous and level == top_level and not precedes_topic)
        is_named.append(is_match)
        if level == top_level:
            precedes_topic = not is_match

    is_appendix, appendix_level = [], 0
    for (level, title), is_match in zip(headings, reversed(is_named), strict=True):
        if not appendix_level or level <= appendix_level:
            appendix_level = level if is_match else 0
            if is_match:
                dropped[f"appendix_sections:{title.lower()}"] += 1
        is_appendix.append(bool(appendix_level))
    return is_appendix

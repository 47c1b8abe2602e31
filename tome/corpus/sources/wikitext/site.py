"""Per-wiki namespace rules, and resolution of link targets to article titles."""

import functools
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import NamedTuple
from urllib.parse import unquote

from tome.corpus.sources.wikitext.characters import GAP, PLACEHOLDER, decode_entities
from tome.corpus.sources.wikitext.languages import DOTTED_I_LANGUAGES, EMBEDDED_NAMESPACE_ALIASES

_MAX_TITLE_LENGTH = 255  # MediaWiki's own limit
_FILE_KEY, _CATEGORY_KEY = "6", "14"
_ENGLISH_WIKIPEDIAS = ("enwiki", "simplewiki", "")  # an export may lack the database name
_SUBJECT_NAMES = "user project wikipedia file image mediawiki template help category portal draft module"
# Every wiki accepts the English namespace names, and exports do not list aliases.
_CANONICAL_NAMESPACES = {"talk", "media", "special", "wp", "wt"}.union(
    *((name, f"{name} talk") for name in _SUBJECT_NAMES.split())
)
_INTERWIKI_PREFIX = re.compile(
    r"[bcdmnqsvw]|mw|meta|commons|species|voy|wikt|wiktionary|wikimedia|wmf|foundation|phab|bugzilla|doi|arxiv|hdl"
    r"|wiki(?:a|asite|books|data|news|quote|source|species|travel|versity|voyage)|google|gutenberg|imdb(?:name|title)|rfc",
    re.IGNORECASE,
)
# Lowercase only, which distinguishes "de:Berlin" from "CSI: Miami" without a list of languages.
_LANGUAGE = re.compile(r"[a-z]{2,3}(?:-[a-z]{1,9}){0,2}|simple")
_MEDIA_FILE = re.compile(
    r"\.(?:jpe?g|png|svg|gif|tiff?|webp|og[agv]|webm|pdf|djvu|mp[34]|wav|flac|mid) *+\Z", re.IGNORECASE
)
_PLAIN_TITLE = re.compile(rf"[A-Za-z0-9][A-Za-z0-9(),.' -]{{0,{_MAX_TITLE_LENGTH - 1}}}+(?<! )")
_ILLEGAL_TITLE_CHARACTER = re.compile(rf"[<>\[\]{{}}|{PLACEHOLDER}{GAP}]")


class Site(NamedTuple):
    namespaces: frozenset[str]  # lowercase names of all non-article namespaces
    embedded: frozenset[str]  # namespaces whose links are not rendered inline: files and categories
    capitalizes: bool  # whether the first letter of a title is always upper case
    language: str  # without a region or script
    name: str
    is_english_wikipedia: bool
    content_namespaces: tuple[str, ...]  # namespaces whose pages are read as articles

    @classmethod
    def from_namespaces(
        cls,
        namespaces: Mapping[str, str],
        *,
        capitalizes: bool = True,
        language: str = "en",
        name: str = "",
        database: str = "",
        content_namespaces: Collection[str] = (),
    ) -> "Site":
        """Creates a site from an export's `namespaces`, which maps keys to names, such as `{"6": "Datei"}`.

        `content_namespaces` has names or keys. Those that are not in `namespaces` are ignored.
        """
        language = language.lower().partition("-")[0]
        local = {key: _normalize_namespace(name) for key, name in namespaces.items() if name}
        selected = set(map(_normalize_namespace, content_namespaces))
        content = {local[key]: namespaces[key] for key in local if key in selected or local[key] in selected}
        embedded = {"file", "image", "category", *EMBEDDED_NAMESPACE_ALIASES.get(language, ())}
        embedded |= {local[key] for key in (_FILE_KEY, _CATEGORY_KEY) if key in local}
        return cls(
            namespaces=frozenset(_CANONICAL_NAMESPACES.union(local.values(), embedded).difference(content)),
            embedded=frozenset(embedded),
            capitalizes=capitalizes,
            language=language,
            name=name,
            is_english_wikipedia=language == "en" and database in _ENGLISH_WIKIPEDIAS,
            content_namespaces=tuple(content.values()),
        )

    def has_namespace(self, title: str) -> bool:
        prefix, colon, _ = title.partition(":")
        return bool(colon) and _normalize_namespace(prefix) in self.namespaces

    def is_embedded_link(self, prefix: str, name: str) -> bool:
        """Returns whether `[[prefix:name]]` is a file, category or interlanguage link."""
        # A file is also detected by its extension, since not every local alias of its namespace is known.
        return _is_embedded_prefix(self, prefix) or bool(_MEDIA_FILE.search(name))

    def resolve_article(self, target: str) -> str:
        """Returns the normalized article title for the link `target`; "" for a same-page or non-article link."""
        if _PLAIN_TITLE.fullmatch(target) and "  " not in target and target[0] != "i":  # a fast path
            return target if target[0] < "a" or not self.capitalizes else target[0].upper() + target[1:]
        if not target.replace(" ", "").isalnum():  # most targets are alphanumeric and need no decoding
            target = decode_entities(unquote(target)).partition("#")[0].replace("_", " ").strip().removeprefix(":")
            if _ILLEGAL_TITLE_CHARACTER.search(target):
                return ""
            prefix, colon, name = target.partition(":")
            if colon and (namespace := self.find_content_namespace(prefix)):
                return (title := self._normalize_title(name)) and f"{namespace}:{title}"
            if colon and self._is_non_article(target):
                return ""
        return self._normalize_title(target)

    def find_content_namespace(self, prefix: str) -> str | None:
        prefix = _normalize_namespace(prefix)
        return next((name for name in self.content_namespaces if _normalize_namespace(name) == prefix), None)

    def _normalize_title(self, target: str) -> str:
        if len(target) > _MAX_TITLE_LENGTH:
            return ""
        title = unicodedata.normalize("NFC", " ".join(target.split()))
        # Title case, because upper case would change Georgian letters. "ß" has no one-letter capital.
        if self.capitalizes and title[:1].islower() and len(capital := title[0].title()) == 1:
            return ("İ" if title[0] == "i" and self.language in DOTTED_I_LANGUAGES else capital) + title[1:]
        return title

    def _is_non_article(self, target: str) -> bool:
        prefix, _, name = target.partition(":")
        prefix = prefix.strip()
        is_interwiki = _LANGUAGE.fullmatch(prefix) or _INTERWIKI_PREFIX.fullmatch(prefix)
        return bool(is_interwiki or name.startswith("//") or self.has_namespace(target))


@functools.lru_cache(maxsize=4096)
def _is_embedded_prefix(site: Site, prefix: str) -> bool:
    is_language = _LANGUAGE.fullmatch(prefix) and not _INTERWIKI_PREFIX.fullmatch(prefix)
    return _normalize_namespace(prefix) in site.embedded or bool(
        is_language and not site.find_content_namespace(prefix)
    )


def _normalize_namespace(name: str) -> str:
    return name.replace("_", " ").replace("İ", "i").strip().lower()

"""Entity search by name, and pagination of an entity's memory rows."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tome.errors import TomeError
from tome.memory import Memory, Row

MATCHES_PER_PAGE = 60
PAGE_SIZE = 25

# Lowercase letters that Unicode does not decompose, and the spellings that users type for them.
_LETTER_FOLDINGS = {"ß": "ss", "ς": "σ", "ı": "i", "ł": "l", "ø": "o", "đ": "d", "æ": "ae", "œ": "oe", "’": "'"}


@dataclass(frozen=True)
class Entity:
    name: str
    rows: int


@dataclass(frozen=True)
class Matches:
    total: int
    entities: list[Entity]
    page: int  # 1-based
    pages: int


@dataclass(frozen=True)
class Page:
    entity: Entity
    page: int  # 1-based
    pages: int
    rows: list[Row]


class EntityIndex:
    """The entities with at least one live row in `memory`. Its catalog also contains the names of removed ones."""

    def __init__(self, memory: Memory) -> None:
        self._memory, catalog = memory, memory.catalogue
        self._row_counts = np.bincount(memory.entities(memory.live_rows()), minlength=len(catalog) + 1)
        self._ids = np.flatnonzero(self._row_counts)
        self._folded_names = _fold_texts(catalog.names(self._ids))

    def __len__(self) -> int:
        return len(self._ids)

    def search_entities(self, name: str, page: int = 1) -> Matches:
        """Returns `page` of the entities with the alias `name`, then of those whose title contains all its words.

        The latter are ordered by row count. Case and accents are ignored.
        """
        is_match = self._row_counts > 0
        for word in set(_fold_texts(pa.chunked_array([[name]]))[0].as_py().split()):
            is_match[self._ids] &= pc.match_substring(self._folded_names, word).to_numpy()
        exact = [entity for entity in self._memory.catalogue.candidates(name) if self._row_counts[entity]]
        is_match[exact] = False
        (partial,) = np.nonzero(is_match)
        ranked = np.append(np.array(exact, np.int64), partial[np.argsort(-self._row_counts[partial], kind="stable")])
        entities, page, page_count = _select_page(ranked, page, MATCHES_PER_PAGE)
        return Matches(len(ranked), list(map(self._describe_entity, entities.tolist())), page, page_count)

    def get_page(self, name: str, page: int) -> Page:
        """Returns `page` of the rows of entity `name`."""
        entity = self._memory.catalogue.entity(name)
        if not self._row_counts[entity]:
            raise TomeError(f"The memory has no rows of an entity named '{name}'.")
        rows, page, page_count = _select_page(self._memory.rows_of_entities([entity]), page, PAGE_SIZE)
        return Page(self._describe_entity(entity), page, page_count, [self._memory.row(row) for row in rows])

    def _describe_entity(self, entity: int) -> Entity:
        return Entity(self._memory.catalogue.get_name(entity), int(self._row_counts[entity]))


def _select_page(items: np.ndarray, page: int, page_size: int) -> tuple[np.ndarray, int, int]:
    """Returns the `items` of `page`, its number and the page count. It is clamped, because an edit can remove items."""
    page_count = max(1, -(-len(items) // page_size))
    page = min(page, page_count)
    return items[(page - 1) * page_size : page * page_size], page, page_count


def _fold_texts(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Lowercases `texts` and removes their accents."""
    texts = pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(texts, "NFKD")), "[\u0300-\u036f]", "")
    for letter, replacement in _LETTER_FOLDINGS.items():
        texts = pc.replace_substring(texts, letter, replacement)
    return texts

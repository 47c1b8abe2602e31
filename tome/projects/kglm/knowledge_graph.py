"""KGLM's entities with their facts, aliases and vectors, and the encoding of text segments as windows."""

import functools
import math
import re
import zlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from tome.projects.kglm.batch import INSIDE_MATCH, LONGEST_MATCH, STARTS_MATCH, Shortlist, Window
from tome.projects.kglm.model import KglmConfig
from tome.projects.reasoning.facts import ALIAS_RELATION, Fact
from tome.projects.reasoning.graph import Graph
from tome.projects.reasoning.linked_text import LinkedText, tokenize_words
from tome.projects.reasoning.vocabulary import Vocabulary
from tome.ragged import concatenate_ranges
from tome.tasks.batching import pad_to_length
from tome.tasks.randomness import StatelessRng
from tome.text.phrases import strip_disambiguation

_MAX_ENTITIES_PER_PHRASE = 4  # in descending order of degree
_MAX_MATCHED_ALIAS_WORDS = 32


class EmbeddingNames(NamedTuple):
    """The names that have embeddings, in table order, and the out-of-vocabulary words of the training text."""

    words: list[str]
    relations: list[str]
    unknown_words: list[str]


class TextSegment(NamedTuple):
    """The range of words that forms one window."""

    text: LinkedText
    start: int
    end: int


class _AliasMatch(NamedTuple):
    start: int
    end: int
    entity: int
    is_longest: bool


def split_into_segments(texts: Iterable[LinkedText], max_length: int) -> list[TextSegment]:
    """Splits each of `texts` into equal segments of at most `max_length` words, regardless of mention boundaries."""
    segments = []
    for text in texts:
        bounds = np.linspace(0, len(text.words), math.ceil(len(text.words) / max_length) + 1).astype(int).tolist()
        segments += [TextSegment(text, start, end) for start, end in pairwise(bounds)]
    return segments


class KnowledgeGraph:
    def __init__(self, facts: Sequence[Fact], names: EmbeddingNames, config: KglmConfig) -> None:
        self.config, self.vocabulary = config, Vocabulary(names.words)
        edges = [fact for fact in facts if fact.relation != ALIAS_RELATION]
        entities = [*(fact.head for fact in facts), *(fact.tail for fact in edges)]
        graph = self.graph = Graph(edges if config.graph == "facts" else [], entities)
        self._labels = 2 * Vocabulary(names.relations)(graph.relations)[graph.label // 2] + graph.label % 2
        ones, shape = np.ones(len(self._labels), np.float32), (len(graph.entities), 2 * config.relation_count)
        self._label_counts = scipy.sparse.csr_array((ones, (graph.source, self._labels)), shape)

        alias_texts = defaultdict(list)
        for fact in facts:
            if fact.relation == ALIAS_RELATION:
                alias_texts[fact.head].append(fact.tail)
        self.aliases = [_tokenize_aliases(name, alias_texts.get(name, ())) for name in graph.entities]
        self._entities_by_alias: dict[tuple[str, ...], list[int]] = defaultdict(list)
        self._lengths_by_first_word: dict[str, set[int]] = defaultdict(set)
        for entity in np.argsort(-graph.degree, kind="stable").tolist():
            for alias in self.aliases[entity]:
                if len(alias) <= _MAX_MATCHED_ALIAS_WORDS:
                    self._entities_by_alias[alias].append(entity)
                    self._lengths_by_first_word[alias[0]].add(len(alias))
        self._get_alias_ids = functools.cache(self._encode_aliases)

    @functools.cached_property
    def entity_vectors(self) -> Float[np.ndarray, "entities width"]:
        """Fixed random projections of each entity's relations, name words, name length and degree.

        They have no trained parameters, so adding an entity or editing a fact requires no retraining.
        """
        width, word_ids, feature_ids = self.config.entity_width, self.vocabulary.word_ids, dict[object, int]()

        def project_features(rows: Sequence[Iterable[object]]) -> Float[np.ndarray, "entities width"]:
            cells = [(i, feature_ids.setdefault(key, len(feature_ids))) for i, row in enumerate(rows) for key in row]
            hashes = np.array([zlib.crc32(repr(key).encode()) for key in feature_ids], np.int64)
            row, feature = np.array(cells, np.int64).reshape(-1, 2).T
            counts = scipy.sparse.csr_array((np.ones(len(row)), (row, feature)), (len(rows), len(feature_ids)))
            vectors = counts @ np.sign(StatelessRng(0, hashes).sample_uniform("entity", width) - 0.5)
            return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1)

        names = [aliases[0] if aliases else () for aliases in self.aliases]
        labels = [row.tolist() for row in np.split(self._label_counts.indices, self._label_counts.indptr[1:-1])]
        words = [[word if word in word_ids else _get_word_shape(word) for word in name] for name in names]
        log_degrees = [int(math.log2(1 + degree)) for degree in self.graph.degree]
        sizes = [[("words", len(name)), ("degree", degree)] for name, degree in zip(names, log_degrees, strict=True)]
        return np.vstack([np.zeros(width), sum(map(project_features, (labels, words, sizes)))]).astype(np.float32)

    def encode_words(self, words: Iterable[str]) -> Int[np.ndarray, "words"]:
        """Returns extended IDs: the vocabulary ID of each word, or else a hash not less than the vocabulary size."""
        ids, size = self.vocabulary.word_ids, len(self.vocabulary)
        extended_ids = [ids.get(word) or size + zlib.crc32(word.encode()) % (2**31 - size) for word in words]
        return np.array(extended_ids, np.int32)

    def _encode_aliases(self, entity: int) -> Int[np.ndarray, "aliases words"]:
        aliases = [pad_to_length(self.encode_words(alias), self.config.alias_words) for alias in self.aliases[entity]]
        return pad_to_length(np.array(aliases, np.int32).reshape(-1, self.config.alias_words), self.config.aliases)

    def _match_aliases(self, words: Sequence[str]) -> Iterator[_AliasMatch]:
        covered_end = 0
        for start, word in enumerate(words):
            for end in sorted((start + length for length in self._lengths_by_first_word.get(word, ())), reverse=True):
                if end <= len(words) and (entities := self._entities_by_alias.get(tuple(words[start:end]))):
                    is_longest, covered_end = start >= covered_end, end if start >= covered_end else covered_end
                    for entity in entities[:_MAX_ENTITIES_PER_PHRASE]:
                        yield _AliasMatch(start, end, entity, is_longest)

    def encode_window(self, segment: TextSegment, *, is_annotated: bool, prefer_neighbors: bool = False) -> Window:
        """Encodes `segment`. Unless `is_annotated`, the result is independent of the text's gold mentions.

        `prefer_neighbors`, for next-word prediction, shortlists neighbors of longest matches before other matches.
        """
        (text, start, end), config, graph = segment, self.config, self.graph
        words, size = text.words[start:end], config.entities * (config.graph != "none")
        slot, is_start = np.zeros(config.tokens, np.int32), np.zeros(config.tokens, bool)
        first_mention = bisect_right(text.mentions, start, key=lambda span: span.end)
        end_mention = bisect_left(text.mentions, end, key=lambda span: span.start)
        mentions = text.mentions[first_mention:end_mention][: size * is_annotated]
        matches = list(self._match_aliases(words)) if size else []
        longest = [match.entity for match in sorted(matches, key=lambda m: m.start - m.end) if match.is_longest]

        def iterate_neighbors() -> Iterator[int]:
            """Visits low-degree entities first, because each of their neighbors is more probable."""
            for entity in sorted(longest, key=graph.degree.__getitem__):
                yield from graph.target[graph.edge_offsets[entity] : graph.edge_offsets[entity + 1]][:size].tolist()

        gold, neighbors = [graph.entity_ids[span.entity] for span in mentions], iterate_neighbors()
        preceding = self._match_aliases(text.words[max(0, start - config.tokens) : start])
        matched = chain((match.entity for match in matches), (match.entity for match in preceding if match.is_longest))
        groups, slots = (neighbors, matched) if prefer_neighbors else (matched, neighbors), dict[int, int]()
        for entity in chain(gold, longest, *groups, range(len(graph.entities))):
            if len(slots) == size:
                break
            slots.setdefault(entity, len(slots) + 1)
        for span, entity in zip(mentions, gold, strict=True):
            offset = max(span.start - start, 0)
            slot[offset : min(span.end, end) - start], is_start[offset] = slots[entity], True
        word_ids = pad_to_length(self.encode_words(words), config.tokens)
        return Window(len(words), True, word_ids, self._build_shortlist(slots, matches, size), slot, is_start)  # type: ignore[arg-type]

    def _build_shortlist(self, slots: dict[int, int], matches: Sequence[_AliasMatch], size: int) -> Shortlist:
        config, entities, sparse_counts = self.config, np.array(list(slots), np.int64), self._label_counts
        flags = np.zeros((config.tokens, size), np.int32)
        for start, end, entity, is_longest in matches:
            if slot := slots.get(entity):
                flags[start, slot - 1] |= STARTS_MATCH | LONGEST_MATCH * is_longest
                flags[start + 1 : end, slot - 1] |= INSIDE_MATCH | LONGEST_MATCH * is_longest
        counts, offsets = np.zeros((size, 2 * config.relation_count), np.float32), sparse_counts.indptr
        cells = concatenate_ranges(offsets[entities], lengths := offsets[entities + 1] - offsets[entities])
        counts[np.arange(len(entities)).repeat(lengths), sparse_counts.indices[cells]] = sparse_counts.data[cells]
        counts[: len(entities), 0] = 1
        aliases = np.array([*map(self._get_alias_ids, slots)], np.int32).reshape(-1, config.aliases, config.alias_words)
        edges = pad_to_length(self.find_induced_edges(entities)[:, :3], size + config.edges * bool(size)).T
        return Shortlist(pad_to_length(entities + 1, size), pad_to_length(aliases, size), counts, edges, flags)

    def find_induced_edges(self, entities: Int[np.ndarray, "slots"]) -> Int[np.ndarray, "edges 4"]:
        """Returns `(parent slot, label, child slot, graph label)` rows: self-loops, then edges by their larger slot."""
        keys = self.graph.compute_pair_keys(entities[:, None], entities).ravel()
        starts, ends = (self.graph.pair_index.keys.searchsorted(keys, side) for side in ("left", "right"))
        parent, child = np.divmod(np.arange(len(keys)).repeat(ends - starts), max(len(entities), 1))
        edge, slots = concatenate_ranges(starts, ends - starts), np.arange(1, len(entities) + 1)
        edges = np.c_[parent + 1, self._labels[edge], child + 1, self.graph.label[edge]]
        self_loops = np.c_[slots, np.zeros_like(slots), slots, np.full_like(slots, -1)]
        return np.r_[self_loops, edges[np.argsort(np.maximum(parent, child), kind="stable")]]


def _tokenize_aliases(name: str, aliases: Sequence[str]) -> list[tuple[str, ...]]:
    """Splits `name` and `aliases` with `tokenize_words`, and at whitespace to match pretokenized text.

    A `name` that is a Wikidata or Freebase ID is not an alias.
    """
    texts = [] if re.fullmatch(r"Q\d+|/[mg]/\w+", name) else [strip_disambiguation(name)]
    texts += [alias for alias in aliases if alias != name]
    return [*filter(None, dict.fromkeys(map(tuple, [*map(tokenize_words, texts), *map(str.split, texts)])))]


def _get_word_shape(word: str) -> tuple[str, int]:
    return ("digits", len(word)) if word.isdigit() else ("letters", word[:1].isupper())

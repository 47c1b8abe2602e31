"""Candidate generation for a mention: from the prior of its text, and by BM25 over all names and aliases."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from tome.catalog.catalog import Catalog
from tome.catalog.senses import PhraseType
from tome.linking.priors import Priors
from tome.text.phrases import build_rolling_hash, hash_phrases

CandidateSource = Literal["prior", "bm25", "both"]

CANDIDATE_FEATURE_COUNT = 15
_ALIASES_PER_CANDIDATE = 8  # retrieves enough aliases to fill the list after deduplication by entity


class Candidates(NamedTuple):
    entity: Int[np.ndarray, "candidates"]  # in descending order of rank
    features: Float[np.ndarray, "candidates features"]  # count-based, each of magnitude about 1


class AliasIndex:
    """A BM25 index over the names and aliases of `catalog`."""

    def __init__(self, catalog: Catalog) -> None:
        import bm25s

        aliases = catalog.list_surface_forms()
        entities = aliases["entity"].to_numpy()
        hasher, offsets = build_rolling_hash(aliases["text"].to_pylist())
        hashes, positions = hasher.hash_spans(offsets[:-1], offsets[1:]), np.arange(offsets[-1])
        rows = np.sort(np.unique(hashes + entities.astype(np.uint64), return_index=True)[1])  # drops case variants
        self._entities, self._alias_hashes = entities[rows], hashes[rows]
        self._vocabulary, inverse = np.unique(hasher.hash_spans(positions, positions + 1), return_inverse=True)
        word_ids, starts, stops = inverse.tolist(), offsets[rows].tolist(), offsets[rows + 1].tolist()
        documents = [word_ids[start:stop] for start, stop in zip(starts, stops, strict=True)]
        index = bm25s.BM25(k1=1.2, b=0.75, method="lucene")
        scores = index.build_index_from_ids(list(range(len(self._vocabulary))), documents, show_progress=False)
        # The search of bm25s would allocate a dense array of catalog size per mention, so use a sparse product.
        columns = (scores["data"], scores["indices"], scores["indptr"])
        self._scores = scipy.sparse.csr_array(columns, shape=(len(self._vocabulary), len(documents)))

    def search_entities(self, mention: str, count: int, priors: Priors) -> dict[int, float]:
        """Returns the top `count` entities for `mention`, each with the BM25 score of its best alias."""
        hasher, (_, word_count) = build_rolling_hash([mention])
        hashes = hasher.hash_spans(np.arange(word_count), np.arange(word_count) + 1)
        ids = self._vocabulary.searchsorted(hashes) % len(self._vocabulary)
        ids, alias_count = ids[self._vocabulary[ids] == hashes], count * _ALIASES_PER_CANDIDATE
        query = scipy.sparse.csr_array((np.ones(len(ids), np.float32), ids, [0, len(ids)]), (1, len(self._vocabulary)))
        hits = query @ self._scores
        is_top = hits.data >= np.sort(hits.data)[-alias_count:][:1].max(initial=0)
        aliases, scores = hits.indices[is_top], hits.data[is_top]
        order = np.lexsort((aliases, -priors.get_link_counts(self._entities[aliases]), -scores))[:alias_count]
        aliases, scores = aliases[order], scores[order]
        if priors.excluded_mentions is not None:
            senses = priors.get_senses(self._alias_hashes[aliases])
            retained = senses.phrase_index[senses.entity == self._entities[aliases][senses.phrase_index]]
            aliases, scores = aliases[retained], scores[retained]
        best_scores: dict[int, float] = {}
        for entity, score in zip(self._entities[aliases].tolist(), scores.tolist(), strict=True):
            best_scores.setdefault(entity, score)
        return dict(list(best_scores.items())[:count])


class CandidateGenerator:
    """Generates up to `count` candidates per mention. If `source` is "both", BM25 results follow the prior's."""

    def __init__(self, catalog: Catalog, count: int, source: CandidateSource) -> None:
        self._catalog, self._count, self._source = catalog, count, source

    @functools.cached_property
    def _index(self) -> AliasIndex:
        return AliasIndex(self._catalog)

    def __call__(self, mentions: Sequence[str], priors: Priors) -> list[Candidates]:
        senses = priors.get_senses(hash_phrases(mentions)).sort_by_weight()
        offsets = senses.phrase_index.searchsorted(np.arange(len(mentions) + 1))
        statistics, weights, results = senses.compute_statistics(len(mentions)), senses.weight, []
        title_entities = self._catalog.get_entities(mentions)
        for index, mention in enumerate(mentions):
            rows = np.arange(offsets[index], offsets[index + 1] if self._source != "bm25" else 0)
            total_weight, rows = max(weights[rows].sum(), 1e-9), rows[: self._count]
            uses_bm25 = self._source != "prior" and len(rows) < self._count
            bm25_scores = self._index.search_entities(mention, self._count, priors) if uses_bm25 else {}
            prior_ids = senses.entity[rows].tolist()
            bm25_ids = [entity for entity in bm25_scores if entity not in prior_ids][: self._count - len(rows)]
            entities = np.array(prior_ids + bm25_ids, np.int32)

            features = np.zeros((len(entities), CANDIDATE_FEATURE_COUNT), np.float32)
            features[np.arange(len(rows)), senses.kind[rows]] = 1
            sense_counts = _scale_counts(np.c_[senses.links[rows], senses.mentions[rows]])
            features[: len(rows), len(PhraseType) : 7] = np.c_[weights[rows] / total_weight, sense_counts]
            features[len(rows) :, 7] = [bm25_scores[entity] / 10 for entity in bm25_ids]
            features[:, 8] = np.arange(len(entities)) == 0
            features[:, 9] = _scale_counts(priors.get_link_counts(entities))
            if self._source != "bm25":
                features[:, 10:12] = _scale_counts([statistics.marked_count[index], statistics.unmarked_count[index]])
            features[:, 12:14] = mention[:1].isupper(), _scale_counts(mention.count(" "))
            features[:, 14] = entities == title_entities[index]
            results.append(Candidates(entities, features))
        return results


def _scale_counts(counts: np.typing.ArrayLike) -> np.ndarray | float:
    return np.log1p(counts) / 3

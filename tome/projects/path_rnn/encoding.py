"""Encoding of entity pairs and their paths as model inputs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from tome.projects.path_rnn.model import MAX_ENTITY_TYPES, PathBatch, PathRnnConfig
from tome.projects.path_rnn.path_search import Paths, find_paths
from tome.projects.path_rnn.precomputed_paths import PrecomputedPair, Step
from tome.projects.reasoning.facts import TYPE_RELATION, Fact
from tome.projects.reasoning.graph import Graph, Indices
from tome.projects.reasoning.sampling import group_items, sample_with_replacement
from tome.projects.reasoning.vocabulary import Vocabulary
from tome.tasks.batching import pad_to_length

Triples = Int[np.ndarray, "3 pairs"]  # head, relation and tail IDs of a `Graph`


class EmbeddingNames(NamedTuple):
    """The names that have embeddings, in table order."""

    relations: list[str]
    types: list[str]
    targets: list[str]  # relations that can be queried


class PathEncoder:
    """Builds batches from paths that are searched in a graph or precomputed."""

    def __init__(
        self, facts: Sequence[Fact], names: EmbeddingNames, config: PathRnnConfig, queries: Sequence[Fact] = ()
    ) -> None:
        """Builds the graph of `facts`. The entities and relations of `queries` get IDs but no edges."""
        self.config, self._relations, self._types = config, Vocabulary(names.relations), defaultdict(list)
        type_ids, edges = Vocabulary(names.types).word_ids, []
        for fact in facts:
            if not (config.type_width and fact.relation == TYPE_RELATION):
                edges.append(fact)
            elif fact.tail in type_ids:
                self._types[fact.head].append(type_ids[fact.tail])
        entities = (name for query in queries for name in (query.head, query.tail))
        graph = self.graph = Graph(edges, entities, (query.relation for query in queries))
        self._relation_ids = self._relations(graph.relations)
        self._entity_types = self._encode_types([*graph.entities, ""])  # the last row is padding
        self._targets_by_label = group_items(graph.target, graph.label, 2 * len(graph.relations))

    def _encode_types(self, entities: Sequence[str]) -> Int[np.ndarray, "entities types"]:
        if not self.config.type_width:
            return np.zeros((len(entities), 0), np.int32)
        return np.array([pad_to_length(sorted(self._types.get(entity, ())), MAX_ENTITY_TYPES) for entity in entities])

    def corrupt_triples(
        self, triples: Triples, uniform: Float[np.ndarray, "pairs 2"]
    ) -> tuple[Triples, Bool[np.ndarray, "pairs"]]:
        """Replaces each head or tail with one from a random fact of the same relation.

        Also returns a mask of the valid negatives: results that differ from the input and are not in the graph.
        """
        (head, relation, tail), swaps_head = triples, uniform[:, 0] < 0.5
        sampled = sample_with_replacement(self._targets_by_label, 2 * relation + swaps_head, uniform[:, 1:])[:, 0]
        head, tail = np.where(swaps_head, sampled, head), np.where(swaps_head, tail, sampled)
        is_new = (sampled >= 0) & (sampled != np.where(swaps_head, triples[0], triples[2])) & (head != tail)
        return np.stack([head, relation, tail]), is_new & ~self.graph.has_edge(head, 2 * relation, tail)

    def encode_triples(self, triples: Triples, is_true: Bool[np.ndarray, "pairs"]) -> tuple[PathBatch, Paths]:
        (head, relation, tail), config = triples, self.config
        limits = config.steps, config.paths, config.effort
        paths = find_paths(self.graph, head, 2 * relation, tail, *limits, min_length=1 + config.hides_pair)
        labels = np.where(paths.labels < 0, 0, 2 * self._relation_ids[paths.labels // 2] + paths.labels % 2)
        types, degrees = self._entity_types[paths.entities], self.graph.degree[paths.entities]
        return _build_batch(self._relation_ids[relation], labels, types, degrees, paths.counts, is_true), paths

    def explain_missing_path(self, query: Fact) -> str:
        for name in (query.head, query.tail):
            if not self.graph.degree[self.graph.entity_ids[name]]:
                return f"Entity '{name}' occurs in no known fact."
        return f"No path of at most {self.config.steps} steps was found from '{query.head}' to '{query.tail}'."

    def decode_path(self, labels: Int[np.ndarray, "steps"], entities: Int[np.ndarray, "steps"]) -> list[Step]:
        """Converts the `labels` and `entities` of one path to named steps, without padding."""
        return [
            Step(self.graph.relations[label // 2], label % 2 == 1, self.graph.entities[entity])
            for label, entity in zip(labels.tolist(), entities.tolist(), strict=True)
            if label >= 0
        ]

    def group_paths(self, pair: PrecomputedPair) -> list[list[Sequence[Step]]]:
        """Groups `pair.paths` by relation sequence and returns the `config.paths` shortest groups."""
        groups = defaultdict(list)
        for path in sorted(pair.paths, key=len):
            groups[tuple(step[:2] for step in path)].append(path)
        return list(groups.values())[: self.config.paths]

    def encode_precomputed_pairs(self, pairs: Sequence[PrecomputedPair], max_length: int) -> PathBatch:
        labels = np.zeros((len(pairs), self.config.paths, max_length), np.int32)
        types = np.zeros((*labels.shape, self._entity_types.shape[1]), np.int32)
        counts = np.zeros(labels.shape[:2], np.int32)
        for row, pair in enumerate(pairs):
            for slot, paths in enumerate(self.group_paths(pair)):
                counts[row, slot] = len(paths)
                relations, is_inverse, entities = zip(*paths[0], strict=True)
                labels[row, slot, : len(relations)] = 2 * self._relations(relations) + is_inverse
                types[row, slot, : len(relations)] = self._encode_types(entities)
        target = self._relations(pair.fact.relation for pair in pairs)
        is_true = np.array([pair.is_true for pair in pairs])
        return _build_batch(target, labels, types, np.zeros_like(labels), counts, is_true)  # degrees are unknown


def _build_batch(
    target: Indices, labels: Indices, types: Indices, degrees: Indices, counts: Indices, is_true: Bool[np.ndarray, "n"]
) -> PathBatch:
    length, is_scored = (labels > 0).sum((1, 2), dtype=np.int32), np.ones(len(target), bool)
    # The tail's degree is masked because in training it counts the queried edge, which would leak the label.
    degrees = (degrees * np.pad(labels[..., 1:] > 0, ((0, 0), (0, 0), (0, 1)))).astype(np.int32)
    return PathBatch(length, is_scored, target, labels.astype(np.int32), types, degrees, counts, is_true)

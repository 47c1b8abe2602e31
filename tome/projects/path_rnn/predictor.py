"""Relation prediction for entity pairs with a trained Path RNN."""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import batched, chain, pairwise
from pathlib import PurePosixPath
from typing import Any

import msgspec
import numpy as np
import scipy
from jaxtyping import Bool, Float

from tome.checkpoints.checkpoint import Checkpoint
from tome.errors import TomeError
from tome.io.paths import Location
from tome.projects.path_rnn.encoding import EmbeddingNames, PathEncoder, Triples
from tome.projects.path_rnn.model import PathBatch, PathRnnConfig
from tome.projects.path_rnn.precomputed_paths import PrecomputedPair, Step, get_max_path_length, read_precomputed_pairs
from tome.projects.reasoning.facts import Fact, LabeledFacts, read_valid_queries
from tome.projects.reasoning.graph import Indices
from tome.projects.reasoning.knowledge_base import NAMES_FILE, FactPredictor, JsonObject
from tome.tasks.metrics.ranking import compute_average_precision
from tome.tasks.metrics.scoring import Scores, score_ratios
from tome.tasks.randomness import StatelessRng

_PAIRS_PER_DEVICE = 256
_NEGATIVE_SAMPLE_COUNT = 10  # per true fact, if the file has no false facts
_MAX_RELATIONS = 5  # per prediction

Logits = Float[np.ndarray, "pairs"]


class PathRnnPredictor(FactPredictor[PathRnnConfig]):
    TASKS = ("fact_ranking",)

    def __init__(self, checkpoint: Checkpoint, config: PathRnnConfig, **options: Any) -> None:
        super().__init__(checkpoint, config, **options)
        self._names = msgspec.json.decode(checkpoint.read_file(NAMES_FILE), type=EmbeddingNames)
        self._apply_model = self.compile_function(lambda model, batch: model(batch))

    def _create_encoder(self, excluded: Container[Fact] = (), queries: Sequence[Fact] = ()) -> PathEncoder:
        return PathEncoder(self.get_known_facts(excluded), self._names, self.config, queries)

    def _score_pairs(self, pair_count: int, build_batch: Callable[[Indices], PathBatch]) -> tuple[Logits, Indices]:
        """Returns each pair's logit (-inf if it has no path) and the index of its highest-scoring path."""
        logits, best_paths = np.zeros(pair_count), np.zeros(pair_count, int)
        for indices in self.iterate_batches([0] * pair_count, _PAIRS_PER_DEVICE, "Scoring paths"):
            scores = self._apply_model(self.shard_batch(batch := build_batch(indices)))
            logits[indices] = np.where(batch.length > 0, scores.logit, -np.inf)
            best_paths[indices] = np.where(batch.times, scores.by_path, -np.inf).argmax(1)
        return logits, best_paths

    def _score_triples(self, encoder: PathEncoder, triples: Triples) -> tuple[Logits, Indices]:
        return self._score_pairs(triples.shape[1], lambda rows: encoder.encode_triples(triples[:, rows], rows < 0)[0])

    def _score_precomputed(self, encoder: PathEncoder, pairs: Sequence[PrecomputedPair]) -> tuple[Logits, Indices]:
        encode_pairs = functools.partial(encoder.encode_precomputed_pairs, max_length=get_max_path_length(pairs))
        return self._score_pairs(len(pairs), lambda rows: encode_pairs([pairs[row] for row in rows]))

    def evaluate_task(self, task: str, data: Location) -> Scores:
        if _has_precomputed_paths(data):
            if self._split:
                raise TomeError(f"--split={self._split} does not apply to {data}: precomputed paths are already split.")
            pairs = read_precomputed_pairs(data)
            logits, _ = self._score_precomputed(self._create_encoder(), pairs)
            relations = np.array([pair.fact.relation for pair in pairs])
            return self._compute_metrics(relations, np.array([pair.is_true for pair in pairs]), logits)
        facts = self.read_test_facts(data)
        triples, is_true = _build_candidates(encoder := self._create_encoder(facts, list(facts)), facts)
        logits, _ = self._score_triples(encoder, triples)
        return self._compute_metrics(np.array(encoder.graph.relations)[triples[1]], is_true, logits)

    def _compute_metrics(self, relations: np.ndarray, is_true: Bool[np.ndarray, "pairs"], logits: Logits) -> Scores:
        """Computes MAP over relation names. A relation that the model does not know gets chance-level precision."""
        by_relation, targets = {}, self._names.targets
        for name in np.unique(relations).tolist():
            labels, scores = is_true[relations == name], logits[relations == name]
            if labels.any() and not labels.all():
                precision = compute_average_precision(scores if name in targets else np.zeros(len(scores)), labels)
                count = int(labels.sum())
                by_relation[name] = {"examples": count, "map": precision, "chance_map": count / len(labels)}
        if not by_relation:
            raise TomeError("Cannot compute MAP: no relation in --data has both a true pair and a false pair.")
        masks, select_names = {"": np.ones(len(by_relation))}, self.holdout.select_names
        unseen = select_names(targets, "test") | select_names(by_relation.keys() - targets, "test")
        if (is_unseen := np.array([name in unseen for name in by_relation])).any():
            masks["_unseen_relations"] = is_unseen
        ratios = {
            metric + suffix: (mask * [metrics[metric] for metrics in by_relation.values()], mask)
            for suffix, mask in masks.items()
            for metric in ("map", "chance_map")
        }
        result = score_ratios(ratios, int(is_true.sum()))
        metrics = result.metrics | {"pairs": len(is_true), "coverage": float(np.isfinite(logits[is_true]).mean())}
        return Scores(result.example_count, metrics, result.intervals, by_relation)

    def predict_file(self, data: Location) -> Iterator[JsonObject]:
        if _has_precomputed_paths(data):
            pairs, encoder = read_precomputed_pairs(data), self._create_encoder()
            for pair, logit, best_path in zip(pairs, *self._score_precomputed(encoder, pairs), strict=True):
                scored = [(pair.fact, logit, encoder.group_paths(pair)[best_path][0])] if pair.paths else []
                yield _build_record(pair.fact, scored, "The input file lists no path for this pair.")
            return
        targets = self._names.targets
        queries = read_valid_queries(data, targets, "It does not occur in the training facts.", require_pairs=True)
        encoder = self._create_encoder((), [*queries, *(Fact("", relation, "") for relation in targets)])
        for chunk in batched(queries, _PAIRS_PER_DEVICE, strict=False):
            yield from self._answer_queries(encoder, chunk)

    def _answer_queries(self, encoder: PathEncoder, queries: Sequence[Fact]) -> Iterator[JsonObject]:
        """Yields a record per query. A query without a relation gets the `_MAX_RELATIONS` most probable relations."""
        targets = self._names.targets
        candidates = [[Fact(head, r, tail) for r in ([name] if name else targets)] for head, name, tail in queries]
        facts = list(chain(*candidates))
        logits, best_paths = self._score_triples(encoder, triples := encoder.graph.encode_facts(facts))
        ranges = pairwise(np.cumsum([0, *map(len, candidates)]))
        top = [start + np.argsort(-logits[start:end], kind="stable")[:_MAX_RELATIONS] for start, end in ranges]
        selected = np.concatenate(top)
        _, (labels, entities, _) = encoder.encode_triples(triples[:, selected], selected < 0)
        best = np.arange(len(selected)), best_paths[selected]
        paths = dict(zip(selected, map(encoder.decode_path, labels[best], entities[best], strict=True), strict=True))
        for query, indices in zip(queries, top, strict=True):
            scored = [(facts[index], logits[index], paths[index]) for index in indices if paths[index]]
            yield _build_record(query, scored, encoder.explain_missing_path(query))


def _has_precomputed_paths(path: Location) -> bool:
    return "_matrix.tsv" in PurePosixPath(path).name


def _build_candidates(encoder: PathEncoder, facts: LabeledFacts) -> tuple[Triples, Bool[np.ndarray, "pairs"]]:
    """Returns triples and their labels. If `facts` has no false fact, negatives are sampled with a fixed seed."""
    if not all(facts.values()):
        return encoder.graph.encode_facts(list(facts)), np.array(list(facts.values()))
    positives = encoder.graph.encode_facts(sorted(facts))
    uniform = StatelessRng(0, np.arange(len(facts) * _NEGATIVE_SAMPLE_COUNT)).sample_uniform("negative", 2)
    negatives, is_valid = encoder.corrupt_triples(positives.repeat(_NEGATIVE_SAMPLE_COUNT, 1), uniform)
    triples, first_indices = np.unique(np.c_[positives, negatives[:, is_valid]], axis=1, return_index=True)
    return triples, first_indices < len(facts)


def _build_record(query: Fact, scored: Sequence[tuple[Fact, float, Sequence[Step]]], warning: str) -> JsonObject:
    facts = [
        fact._asdict() | {"probability": float(scipy.special.expit(logit)), "path": _convert_path(fact.head, path)}
        for fact, logit, path in scored
    ]
    return query._asdict() | {"facts": facts, "warning": None if facts else warning}


def _convert_path(head: str, path: Sequence[Step]) -> list[dict[str, str]]:
    return [
        (Fact(entity, relation, source) if is_inverse else Fact(source, relation, entity))._asdict()
        for source, (relation, is_inverse, entity) in zip([head, *(step.entity for step in path)], path, strict=False)
    ]

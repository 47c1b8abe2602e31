"""Perplexity evaluation and sentence completion with a trained KGLM."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain
from typing import BinaryIO

import msgspec
import numpy as np
from jaxtyping import Int

from tome.checkpoints.checkpoint import Checkpoint
from tome.corpus import Corpus
from tome.errors import TomeError
from tome.inference.evaluation import check_split
from tome.inference.predictor import Predictor
from tome.inference.reply import TextFormattable
from tome.io.delimited import ColumnSpec, parse_table_or_json
from tome.io.file_sets import read_items
from tome.io.formats import detect_format
from tome.io.paths import Location
from tome.io.records import to_optional_string
from tome.io.text import decode_text, iterate_lines
from tome.jobs.training.recipe import is_prepared
from tome.projects.kglm.batch import Window
from tome.projects.kglm.dataset import build_self_aliases, fingerprint_texts, select_text_split
from tome.projects.kglm.importance_sampling import NextWordDistribution, estimate_log_likelihood, predict_next_word
from tome.projects.kglm.knowledge_graph import EmbeddingNames, KnowledgeGraph, TextSegment, split_into_segments
from tome.projects.kglm.model import KglmConfig
from tome.projects.reasoning.facts import ALIAS_RELATION, Fact, read_labeled_facts, select_true_facts
from tome.projects.reasoning.graph import Indices, build_name_index
from tome.projects.reasoning.knowledge_base import NAMES_FILE, JsonObject, load_checkpoint_facts
from tome.projects.reasoning.linked_text import LinkedText, iterate_corpus_texts, read_linked_texts, tokenize_words
from tome.projects.reasoning.vocabulary import FIRST_WORD_ID
from tome.tasks.batching import stack_examples
from tome.tasks.examples import Example, Prediction
from tome.tasks.holdout import HoldoutSplit, parse_holdout
from tome.tasks.metrics.scoring import Metric, Scores, score_predictions, score_ratios
from tome.tasks.readers.lama import read_lama
from tome.tasks.readers.parsing import require_nonblank_text

log = logging.getLogger(__name__)

_PERPLEXITY_SAMPLE_COUNT, _COMPLETION_SAMPLE_COUNT = 100, 32
_TOKENS_PER_DEVICE, _PREFIXES_PER_CHUNK, _TOP_K = 1024, 1024, 5
_COMPLETION_METRIC = Metric(
    lambda example, prediction: {f"top_{k}_accuracy": example.answers[0] in prediction.labels[:k] for k in (1, _TOP_K)},
    macro_averages={"macro_top_1_accuracy": "top_1_accuracy"},
)


@dataclass(frozen=True)
class WordPrediction:
    word: str
    probability: float
    name: str | None = None  # if the word is mostly copied: the source alias, from this word onward
    entity: str | None = None
    fact: dict[str, str] | None = None  # the most probable edge to `entity`


@dataclass(frozen=True)
class Completion(TextFormattable):
    text: str
    words: list[WordPrediction]

    def format_lines(self) -> list[str]:
        lines = [self.text]
        for word in self.words:
            fact = f"  ({', '.join(word.fact.values())})" if word.fact else ""
            lines.append(f"  {word.probability:6.1%}  {word.name or word.word}{fact}")
        return lines


class KglmPredictor(Predictor[KglmConfig]):
    TASKS = ("language_modelling", "fact_completion")

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: KglmConfig,
        *,
        facts: Location | None = None,
        split: HoldoutSplit | None = None,
    ) -> None:
        """True `facts` replace stored facts with the same head and relation. A fact labeled false is removed."""
        super().__init__(checkpoint, config)
        if facts and self.config.graph == "none":
            raise TomeError(f"--facts has no effect: {checkpoint.stage_directory} was trained with Kglm.graph='none'.")
        self._edits, self._split = read_labeled_facts(facts) if facts else {}, split
        self._names = msgspec.json.decode(checkpoint.read_file(NAMES_FILE), type=EmbeddingNames)
        if unknown := {fact.relation for fact in self._edits} - {ALIAS_RELATION, *self._names.relations}:
            log.warning("%s: relation '%s' did not occur in training, so it has no embedding.", facts, min(unknown))

    def build_knowledge_graph(self, texts: Sequence[LinkedText] = ()) -> KnowledgeGraph:
        """Builds the edited graph, including the facts and entities of `texts`. Removing a fact keeps its entities."""
        added = select_true_facts(self._edits)
        replaced = {fact[:2] for fact in added if fact.relation != ALIAS_RELATION}
        retained, self_aliases, stored = [], [], load_checkpoint_facts(self.checkpoint)
        for fact in chain(stored, *(text.facts for text in texts), build_self_aliases(texts)):
            if fact[:2] not in replaced and fact not in self._edits:
                retained.append(fact)
            elif fact.relation != ALIAS_RELATION:
                self_aliases += [Fact(name, ALIAS_RELATION, name) for name in (fact.head, fact.tail)]
        return KnowledgeGraph(list(dict.fromkeys(added + retained + self_aliases)), self._names, self.config)

    def evaluate_task(self, task: str, data: Location) -> Scores:
        if task == "language_modelling":
            texts = list(iterate_corpus_texts(Corpus.open(data))) if is_prepared([data]) else read_linked_texts(data)
            check_split(self.checkpoint, fingerprint_texts(texts), self._split, data)
            holdout = parse_holdout(self.checkpoint.metadata.fixed["holdout"])
            return self.compute_perplexity(select_text_split(texts, holdout, self._split) if self._split else texts)
        if self._split:
            raise TomeError(f"--split={self._split} applies to the training text, but task '{task}' reads LAMA facts.")
        examples = [example for example in read_lama(data) if len(tokenize_words(example.answers[0])) == 1]
        if not examples:
            raise TomeError(f"{data} contains no fact with a single-word object.")
        # A left-to-right model conditions only on the text before the mask.
        completions = self.complete_prefixes([example.text.partition("[MASK]")[0] for example in examples], _TOP_K)
        predictions = [Prediction(tuple(word.word for word in completion.words), ()) for completion in completions]
        return score_predictions(_COMPLETION_METRIC, examples, predictions)

    def compute_perplexity(self, texts: Sequence[LinkedText], sample_count: int = _PERPLEXITY_SAMPLE_COUNT) -> Scores:
        """Estimates perplexity. The unknown-word penalty counts out-of-vocabulary words of training and of `texts`."""
        knowledge, segments = self.build_knowledge_graph(texts), split_into_segments(texts, self.config.tokens)
        if not segments:
            raise TomeError("No words to score. --split requires training with Holdout.test or validation above 0.")
        unknown = {*self._names.unknown_words, *(word for text in texts for word in text.words)} - {*self._names.words}
        constants = self.replicate_arrays((knowledge.entity_vectors, np.int32(len(unknown))))
        estimate = self.compile_function(functools.partial(estimate_log_likelihood, sample_count=sample_count))
        losses = -np.array(self._map_segments(lambda batch: estimate(batch, *constants), knowledge, segments), float)

        title_index = build_name_index(segment.text.title for segment in segments)
        title_ids = [title_index[segment.text.title] for segment in segments]
        token_counts = np.bincount(title_ids, [segment.end - segment.start for segment in segments])
        names = ("perplexity", "unknown_penalised_perplexity")
        ratios = {name: (np.bincount(title_ids, losses[:, index]), token_counts) for index, name in enumerate(names)}
        nats = score_ratios(ratios, len(texts))
        metrics = {name: float(np.exp(nats.metrics[name])) for name in names}
        intervals = {name: (float(np.exp(low)), float(np.exp(high))) for name, (low, high) in nats.intervals.items()}
        facts = {fact for text in texts for fact in text.facts if self.config.graph == "facts"}
        counts = {"tokens": int(token_counts.sum()), "unknown_words": len(unknown), "facts_from_the_file": len(facts)}
        return Scores(len(texts), metrics | counts, intervals)

    def _map_segments[Output](
        self, apply: Callable[[Window], Output], knowledge: KnowledgeGraph, segments: list[TextSegment], **options: bool
    ) -> list[Output]:
        def create_inputs(indices: Indices) -> tuple[Window]:
            windows = [knowledge.encode_window(segments[index], is_annotated=False, **options) for index in indices]
            return (stack_examples(windows),)

        batch_size = max(1, _TOKENS_PER_DEVICE // self.config.tokens)
        return self.map_examples(apply, [0] * len(segments), create_inputs, batch_size, "Scoring windows")

    @functools.cached_property
    def _completion_inputs(self) -> tuple[KnowledgeGraph, Callable[[Window], tuple[Indices, NextWordDistribution]]]:
        knowledge = self.build_knowledge_graph()
        predict = self.compile_function(functools.partial(predict_next_word, sample_count=_COMPLETION_SAMPLE_COUNT))
        vectors = self.replicate_arrays(knowledge.entity_vectors)
        return knowledge, lambda batch: (np.asarray(batch.shortlist.entity), predict(batch, vectors))

    def complete_prefixes(self, prefixes: Sequence[str], top_k: int) -> Iterator[Completion]:
        """Yields the `top_k` next words of each prefix. A prefix longer than a window is truncated on the left."""
        knowledge, predict = self._completion_inputs
        for chunk in batched(prefixes, _PREFIXES_PER_CHUNK, strict=False):  # each output has the vocabulary's size
            texts = [LinkedText(prefix, tokenize_words(prefix)) for prefix in chunk]
            segments = [TextSegment(x, max(0, len(x.words) + 1 - self.config.tokens), len(x.words)) for x in texts]
            outputs = self._map_segments(predict, knowledge, segments, prefer_neighbors=True)
            for prefix, (entities, distribution) in zip(chunk, outputs, strict=True):
                yield Completion(prefix, _decode_top_words(knowledge, entities[entities > 0] - 1, distribution, top_k))

    def ask(self, question: str, *, answers: int = 5, evidence: int = 3) -> Completion:
        return next(self.complete_prefixes([question], answers))

    def predict_file(self, data: Location) -> Iterator[JsonObject]:
        examples = read_items(data, _parse_prefixes, "texts")
        completions = self.complete_prefixes([example.text for example in examples], _TOP_K)
        for example, completion in zip(examples, completions, strict=True):
            yield msgspec.to_builtins(completion) | ({"id": example.id} if example.id else {})


def _parse_prefixes(stream: BinaryIO, file_name: str) -> Iterator[Example]:
    if detect_format(file_name) == "text":
        yield from (Example(line.strip()) for _, line in iterate_lines(decode_text(stream, file_name)) if line.strip())
        return
    for location, record in parse_table_or_json(stream, file_name, ColumnSpec("text", ("id",))):
        text = require_nonblank_text(to_optional_string(record.get("text")) or "", location)
        yield Example(text, id=to_optional_string(record.get("id")))


def _decode_top_words(
    knowledge: KnowledgeGraph, entities: Int[np.ndarray, "slots"], distribution: NextWordDistribution, top_k: int
) -> list[WordPrediction]:
    """Returns the `top_k` words by the sum of their generation probability and all of their copy probabilities."""
    config, vocabulary, (generated, copied, edge_probabilities) = knowledge.config, knowledge.vocabulary, distribution
    copy_totals, best_sources = defaultdict[str, float](float), dict[str, tuple[float, int, tuple[str, ...]]]()
    for slot, entity in enumerate(entities):
        for alias_index, alias in enumerate(knowledge.aliases[entity][: config.aliases]):
            for position, word in enumerate(alias[: config.alias_words]):
                copy_totals[word] += (probability := float(copied[slot, alias_index * config.alias_words + position]))
                best_sources[word] = max(best_sources.get(word, (0.0, 0, ())), (probability, slot, alias[position:]))
    top_generated = [vocabulary.words[index] for index in np.argsort(-generated[FIRST_WORD_ID:], kind="stable")[:top_k]]
    totals = {
        word: copy_totals[word] + (float(generated[vocabulary.word_ids[word]]) if word in vocabulary.word_ids else 0)
        for word in {*copy_totals, *top_generated}
    }

    predictions, graph, edges = [], knowledge.graph, knowledge.find_induced_edges(entities)[: len(edge_probabilities)]
    for word, probability in sorted(totals.items(), key=lambda item: (-item[1], item[0]))[:top_k]:
        if copy_totals[word] <= probability / 2:
            predictions.append(WordPrediction(word, probability))
            continue
        _, slot, suffix = best_sources[word]
        incoming = edge_probabilities[: len(edges)] * (edges[:, 2] == slot + 1)
        (parent, _, _, label), entity = edges[incoming.argmax()].tolist(), int(entities[slot])
        has_fact = incoming.any() and label >= 0
        fact = graph.decode_edge(int(entities[parent - 1]), label, entity)._asdict() if has_fact else None
        predictions.append(WordPrediction(word, probability, " ".join(suffix), graph.entities[entity], fact))
    return predictions

"""KGLM training examples: windows of linked text."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import jax.numpy as jnp
import msgspec
import numpy as np

from tome.corpus import Corpus
from tome.errors import TomeError
from tome.jobs.training.stage import Stage
from tome.projects.kglm.batch import Window
from tome.projects.kglm.knowledge_graph import EmbeddingNames, KnowledgeGraph, split_into_segments
from tome.projects.kglm.model import KglmConfig
from tome.projects.reasoning.facts import ALIAS_RELATION, Fact, read_facts
from tome.projects.reasoning.knowledge_base import FACTS_FILE, NAMES_FILE, serialize_facts
from tome.projects.reasoning.linked_text import LinkedText, iterate_corpus_texts, read_linked_texts
from tome.projects.reasoning.training import ReasoningDataset
from tome.projects.reasoning.vocabulary import Vocabulary
from tome.storage.blobs import compute_fingerprint
from tome.tasks.batching import PerExampleDataset
from tome.tasks.holdout import DuplicateKeys, Holdout, HoldoutSplit
from tome.tasks.pipeline import Split

log = logging.getLogger(__name__)

_MIN_ALIAS_TEXTS = 2  # an alias that occurs in only one text would leak that text's tokens to the copy mechanism


def fingerprint_texts(texts: Sequence[LinkedText]) -> str:
    return compute_fingerprint([text[:3] for text in texts])


def build_self_aliases(texts: Iterable[LinkedText]) -> list[Fact]:
    """Returns a `name alias name` fact per mentioned entity, so that entities without facts are in the graph."""
    return [Fact(name, ALIAS_RELATION, name) for name in {span.entity for text in texts for span in text.mentions}]


def select_text_split(texts: Sequence[LinkedText], holdout: Holdout, split: HoldoutSplit) -> list[LinkedText]:
    titles, holdout = [text.title for text in texts], holdout.adjust_for_count(len(texts))
    return [texts[index] for index in holdout.select_indices(titles, split, _get_duplicate_keys(texts))]


def _get_duplicate_keys(texts: Sequence[LinkedText]) -> DuplicateKeys:
    return ([" ".join(text.words)] if text.words else [] for text in texts)


class WindowDataset(PerExampleDataset):
    def __init__(self, knowledge: KnowledgeGraph, texts: Sequence[LinkedText]) -> None:
        self._knowledge, self._segments = knowledge, split_into_segments(texts, knowledge.config.tokens)

    def __len__(self) -> int:
        return len(self._segments)

    def get_example(self, index: int, rng: np.random.Generator) -> Window:
        return self._knowledge.encode_window(self._segments[index], is_annotated=True)


class KglmDataset(ReasoningDataset[KglmConfig]):
    def __init__(self, stage: Stage, config: KglmConfig) -> None:
        if stage.questions and stage.corpus:
            raise TomeError(f"QUESTIONS={stage.questions} and CORPUS={stage.corpus} are mutually exclusive.")
        source, holdout = stage.questions or stage.corpus or "", stage.holdout
        texts = read_linked_texts(source) if stage.questions else list(iterate_corpus_texts(Corpus.open(source)))
        self._splits = {split: select_text_split(texts, holdout, split) for split in ("train", "validation")}
        train, titles = self._splits["train"], [text.title for text in texts]
        if not any(text.words for text in train):
            raise TomeError(f"The training split of {source} contains no words.")
        splits = holdout.adjust_for_count(len(texts)).assign_splits(titles, _get_duplicate_keys(texts))
        non_test = [text for text, split in zip(texts, splits, strict=True) if split != "test"]
        facts = [*(read_facts(stage.facts) if stage.facts else ()), *(fact for text in non_test for fact in text.facts)]
        mentioned = {span.entity for text in train for span in text.mentions}
        if config.graph != "none" and not mentioned:
            raise TomeError(f"{source} contains no linked mentions; add them with `tome link`.")
        if config.graph == "facts" and not any(fact.head in mentioned or fact.tail in mentioned for fact in facts):
            raise TomeError(f"No fact contains an entity of {source}; set FACTS to triples with the same entity names.")

        counts = Counter(word for text in train for word in text.words)
        vocabulary = Vocabulary.from_words(counts.elements(), config.least_count)
        relations = Vocabulary(sorted({fact.relation for fact in facts} - {ALIAS_RELATION}))
        unknown = sorted(counts.keys() - vocabulary.word_ids.keys())
        names = EmbeddingNames(vocabulary.words, relations.words, unknown)
        config = replace(config, vocabulary=len(vocabulary), relation_count=len(relations), unknown_words=len(unknown))
        # This order ranks each entity's aliases: explicit aliases first, then mined aliases by frequency.
        facts = list(dict.fromkeys([*sorted({*facts, *build_self_aliases(non_test)}), *_mine_aliases(train)]))
        self.config, self._knowledge = config, KnowledgeGraph(facts, names, config)
        entity_ids, aliases = self._knowledge.graph.entity_ids, self._knowledge.aliases
        if config.graph != "none" and (unnamed := [name for name in mentioned if not aliases[entity_ids[name]]]):
            message = "%d of %d mentioned entities have no alias to copy; add lines such as `%s alias NAME` to FACTS."
            log.warning(message, len(unnamed), len(mentioned), min(unnamed))
        self.table = jnp.asarray(self._knowledge.entity_vectors)
        self.files = {FACTS_FILE: serialize_facts(facts), NAMES_FILE: msgspec.json.encode(names)}
        self.fingerprint = f"{fingerprint_texts(texts)} {compute_fingerprint(self.files[FACTS_FILE].decode())}"

    def build_split(self, split: Split) -> WindowDataset:
        return WindowDataset(self._knowledge, self._splits[split])


def _mine_aliases(texts: Sequence[LinkedText]) -> list[Fact]:
    """Returns alias facts for the mention strings that occur under `_MIN_ALIAS_TEXTS` titles, most frequent first."""
    uses = {(x.title, name, " ".join(x.words[start:end])) for x in texts for start, end, name in x.mentions}
    counts = Counter(Fact(name, ALIAS_RELATION, alias) for _, name, alias in uses)
    return sorted((fact for fact in counts if counts[fact] >= _MIN_ALIAS_TEXTS), key=lambda fact: (-counts[fact], fact))

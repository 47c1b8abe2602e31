"""Path RNN training examples: true and corrupted entity pairs. Paths are searched per batch and never stored."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from tome.errors import TomeError
from tome.jobs.training.stage import Stage
from tome.projects.path_rnn.encoding import EmbeddingNames, PathEncoder
from tome.projects.path_rnn.model import PathBatch, PathRnnConfig
from tome.projects.path_rnn.precomputed_paths import PrecomputedPair, get_max_path_length, read_precomputed_pairs
from tome.projects.reasoning.facts import TYPE_RELATION, Fact, select_fact_split
from tome.projects.reasoning.knowledge_base import FACTS_FILE, NAMES_FILE, collect_facts, serialize_facts
from tome.projects.reasoning.patterns import is_pattern
from tome.projects.reasoning.training import ReasoningDataset
from tome.projects.reasoning.vocabulary import Vocabulary
from tome.storage.blobs import compute_fingerprint
from tome.tasks.pipeline import Split
from tome.tasks.randomness import Positions, StatelessRng, shuffle_positions

_MIN_ENTITIES_PER_TYPE = 2


class GraphPairDataset:
    """Each fact and `config.negatives` corruptions of it, which are resampled in every epoch.

    Metrics are macro-averaged, so rare relations are oversampled by square-root frequency, up to `max_repeats` times.
    """

    def __init__(self, encoder: PathEncoder, facts: Sequence[Fact], max_repeats: int) -> None:
        self._encoder, self._examples_per_fact = encoder, 1 + encoder.config.negatives
        triples = encoder.graph.encode_facts(facts)
        counts = np.bincount(triples[1], minlength=1)
        repeats = np.sqrt(counts.max() / counts[triples[1]]).round().clip(1, max_repeats)
        self._triples = triples.repeat(repeats.astype(int), 1)

    def __len__(self) -> int:
        return self._triples.shape[1] * self._examples_per_fact

    def get_batch(self, positions: Positions, seed: int) -> PathBatch:
        fact_index, variant = np.divmod(shuffle_positions(positions, len(self), seed), self._examples_per_fact)
        positives, is_true, rng = self._triples[:, fact_index], variant == 0, StatelessRng(seed, positions)
        negatives, is_valid = self._encoder.corrupt_triples(positives, rng.sample_uniform("negative", 2))
        batch, _ = self._encoder.encode_triples(np.where(is_true | ~is_valid, positives, negatives), is_true)
        return batch._replace(is_scored=is_true | is_valid)


class PrecomputedPairDataset:
    def __init__(self, encoder: PathEncoder, pairs: Sequence[PrecomputedPair]) -> None:
        self._encoder, self._pairs, self._max_length = encoder, pairs, get_max_path_length(pairs)

    def __len__(self) -> int:
        return len(self._pairs)

    def get_batch(self, positions: Positions, seed: int) -> PathBatch:
        pairs = [self._pairs[index] for index in shuffle_positions(positions, len(self), seed)]
        return self._encoder.encode_precomputed_pairs(pairs, self._max_length)


class PathRnnDataset(ReasoningDataset[PathRnnConfig]):
    def __init__(self, stage: Stage, config: PathRnnConfig) -> None:
        facts, holdout = collect_facts(stage.facts, stage.corpus), stage.holdout
        pairs = self._pairs = read_precomputed_pairs(stage.questions) if stage.questions else []
        types = [fact.tail for fact in facts if config.type_width and fact.relation == TYPE_RELATION]
        if config.type_width and not types:
            raise TomeError(f"PathRnn.type_width={config.type_width} requires `ENTITY type TYPE` lines in FACTS.")
        queries = [pair.fact for pair in pairs] or [
            fact for fact in facts if not (is_pattern(fact.relation) or (types and fact.relation == TYPE_RELATION))
        ]
        if not queries:
            raise TomeError(f"FACTS={stage.facts} contains only patterns or types, so there is no target relation.")
        targets = sorted({fact.relation for fact in queries})
        step_relations = [step.relation for pair in pairs for path in pair.paths for step in path]
        counts = Counter(step_relations or (fact.relation for fact in facts if is_pattern(fact.relation)))
        relations = sorted({*targets, *(name for name, count in counts.items() if count >= config.least_count)})

        splits = zip(targets, holdout.assign_splits(targets), strict=True)
        self._train_targets = {name for name, split in splits if split != "test"}
        if len(self._train_targets) < len(targets) and not config.zero_shot:
            raise TomeError(f"Holdout.test={holdout.test} holds out entire relations; set PathRnn.zero_shot=True.")
        self._splits = {x: select_fact_split(queries if pairs else facts, holdout, x) for x in ("train", "validation")}
        train, validation = self._splits.values()
        type_vocabulary = Vocabulary.from_words(types, _MIN_ENTITIES_PER_TYPE)
        names = self.names = EmbeddingNames(relations, type_vocabulary.words, targets)
        self.config = replace(config, relation_count=len(Vocabulary(relations)), type_count=len(type_vocabulary))
        self._encoder = PathEncoder(facts if pairs else train, names, self.config, () if pairs else validation)
        self.files = {FACTS_FILE: serialize_facts(facts), NAMES_FILE: msgspec.json.encode(names)}
        self.fingerprint = compute_fingerprint([self.files[FACTS_FILE].decode(), pairs])

    def build_split(self, split: Split) -> GraphPairDataset | PrecomputedPairDataset:
        facts = [fact for fact in self._splits[split] if fact.relation in self._train_targets]
        if split == "train" and not facts:
            raise TomeError(f"Holdout.test holds out all {len(self.names.targets)} target relations; decrease it.")
        if not self._pairs:
            return GraphPairDataset(self._encoder, facts, self.config.repeats if split == "train" else 1)
        selected = set(facts)
        return PrecomputedPairDataset(self._encoder, [pair for pair in self._pairs if pair.fact in selected])

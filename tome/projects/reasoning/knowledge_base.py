"""The facts that are stored with a checkpoint, and the base class of predictors that score facts against them."""

import functools
import logging
from collections.abc import Container, Sequence
from itertools import batched
from typing import Any

import msgspec

from tome.checkpoints.checkpoint import Checkpoint
from tome.corpus import Corpus
from tome.errors import TomeError
from tome.inference.predictor import Predictor
from tome.io.paths import Location
from tome.models.config import StandaloneConfig
from tome.projects.reasoning.facts import Fact, LabeledFacts, read_facts, read_labeled_facts, select_fact_split
from tome.projects.reasoning.linked_text import iterate_corpus_texts
from tome.projects.reasoning.patterns import extract_patterns
from tome.tasks.holdout import HoldoutSplit, parse_holdout

log = logging.getLogger(__name__)

FACTS_FILE, NAMES_FILE = "facts.json", "names.json"  # in the stage directory; the latter lists names with embeddings

JsonObject = dict[str, Any]


def collect_facts(facts_path: Location | None, corpus_path: Location | None) -> list[Fact]:
    """Returns the true facts in `facts_path` and the patterns in `corpus_path`, deduplicated and sorted."""
    patterns = extract_patterns(iterate_corpus_texts(Corpus.open(corpus_path))) if corpus_path else ()
    return sorted({*(read_facts(facts_path) if facts_path else ()), *patterns})


def serialize_facts(facts: Sequence[Fact]) -> bytes:
    """Encodes `facts` as JSON with a list of unique names and three name indices per fact."""
    name_ids: dict[str, int] = {}
    indices = [name_ids.setdefault(name, len(name_ids)) for fact in facts for name in fact]
    return msgspec.json.encode({"names": list(name_ids), "facts": indices})


def load_checkpoint_facts(checkpoint: Checkpoint) -> list[Fact]:
    content = msgspec.json.decode(checkpoint.read_file(FACTS_FILE))
    return list(map(Fact._make, batched(map(content["names"].__getitem__, content["facts"]), 3, strict=True)))


class FactPredictor[Config: StandaloneConfig](Predictor[Config]):
    """A predictor that scores facts given a set of known facts."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Config,
        *,
        facts: Location | None = None,
        corpus: Location | None = None,
        split: HoldoutSplit | None = None,
    ) -> None:
        """Adds `facts` and the patterns in `corpus` to the checkpoint's facts. A fact labeled false is removed."""
        super().__init__(checkpoint, config)
        self._edits = (read_labeled_facts(facts) if facts else {}) | dict.fromkeys(collect_facts(None, corpus), True)
        self._split, self.holdout = split, parse_holdout(checkpoint.metadata.fixed["holdout"])

    @functools.cached_property
    def checkpoint_facts(self) -> list[Fact]:
        return load_checkpoint_facts(self.checkpoint)

    def get_known_facts(self, excluded: Container[Fact]) -> list[Fact]:
        """Returns the true facts after edits, without `excluded`, which holds the facts under evaluation."""
        facts = dict.fromkeys(self.checkpoint_facts, True) | self._edits
        return [fact for fact, is_true in facts.items() if is_true and fact not in excluded]

    def read_test_facts(self, data: Location) -> LabeledFacts:
        facts, stage, split = read_labeled_facts(data), self.checkpoint.stage_directory, self._split
        if split:
            if selected := [f for f in select_fact_split(self.checkpoint_facts, self.holdout, split) if f in facts]:
                return dict.fromkeys(selected, True)
            raise TomeError(f"No fact of {data} is in the '{split}' split of {stage}; only Holdout.validation applies.")
        if count := sum(fact in facts for fact in self.checkpoint_facts):
            log.warning("%d facts of %s are training data of %s; --split selects held-out facts.", count, data, stage)
        if not any(facts.values()):
            raise TomeError(f"{data} contains no fact labeled true.")
        return facts

"""A fine-tuned TOME as the retriever: its final retrieval weights passages and entities."""

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from jax.sharding import Mesh

from tome.checkpoints.checkpoint import Checkpoint
from tome.inference.reader_runner import ReaderRunner
from tome.models.config import ModelConfig
from tome.projects.open_qa.answer_types import may_ask_for_entity, rewrite_question
from tome.projects.open_qa.model import RetrieverConfig
from tome.projects.open_qa.passages import PassageIndex
from tome.projects.open_qa.search import Query
from tome.tasks.examples import Example
from tome.types import Weights

_MIN_ENTITY_PROBABILITY = 0.01


@dataclass(frozen=True)
class _EmbeddedCheckpoint(Checkpoint):
    """Presents the retriever's weights inside an open QA checkpoint as a checkpoint of TOME."""

    weights: Weights

    def read_weights(self, config: ModelConfig, mesh: Mesh) -> Weights:
        return self.weights


def load_retriever(checkpoint: Checkpoint, config: RetrieverConfig, weights: Weights, memory_url: str) -> ReaderRunner:
    metadata = dataclasses.replace(checkpoint.metadata, budget=config.budget, fixed={"task": config.task})
    own_weights = {
        path.removeprefix("retriever/"): weight for path, weight in weights.items() if path.startswith("retriever/")
    }
    embedded = _EmbeddedCheckpoint(
        checkpoint.stage_directory, checkpoint.step, metadata, checkpoint.fingerprint, own_weights
    )
    return ReaderRunner(embedded, config.model, memory=memory_url)


def add_retrievals(retriever: ReaderRunner, index: PassageIndex, queries: Sequence[Query]) -> list[Query]:
    """Returns `queries` with the passage weights and entity probabilities of `retriever`."""
    results = []
    for query, output in zip(
        queries, retriever.compute_outputs([Example(query.text) for query in queries]), strict=True
    ):
        passage_weights = collections.defaultdict[int, float](float)
        for passage_id, weight in zip(
            index.get_passage_ids(output.final.row).tolist(), output.final.weight.tolist(), strict=True
        ):
            passage_weights[passage_id] += weight
        entities = {entity: p for entity, p in output.final.rank_entities() if p >= _MIN_ENTITY_PROBABILITY}
        is_applicable = may_ask_for_entity(rewrite_question(query.text))  # TOME answers only with entities
        extended = query._replace(
            passage_weights=passage_weights, entity_probabilities=entities, retrieved=output.final
        )
        results.append(extended if is_applicable else query)
    return results

"""The data behind the explorer's views, from the model's current memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from tome.checkpoints.checkpoint import Checkpoint
from tome.inference.question_answering import QuestionAnswerer
from tome.jobs.explore.entities import EntityIndex, Matches, Page
from tome.jobs.explore.examples import sample_cloze_sentences, sample_strided_texts
from tome.jobs.serving.memory_state import MemoryModel
from tome.memory import Memory
from tome.tasks.registry import PRETRAINING_DATASETS

_EXAMPLE_COUNT = 4  # each of questions and cloze sentences


@dataclass(frozen=True)
class Summary:
    model: str  # the last two components of the stage's path
    step: int
    rows: int
    entities: int
    examples: list[str]
    inspectable: bool  # whether `/api/inspect` exists
    cloze: bool  # whether the model suits sentences with a blank, and not questions


class Explorer:
    """Not thread-safe: the server calls it on the model's thread."""

    def __init__(self, model: MemoryModel, checkpoint: Checkpoint, questions: Sequence[str] = ()) -> None:
        self.model, self.checkpoint = model, checkpoint
        self._questions = sample_strided_texts(list(questions), _EXAMPLE_COUNT)
        self._is_inspectable = isinstance(model, QuestionAnswerer)
        # An imported model has no recorded task.
        self._is_cloze_model = self._is_inspectable and checkpoint.task in (None, *PRETRAINING_DATASETS)
        self._indexed_memory: Memory | None = None

    def get_summary(self) -> Summary:
        self._index_memory()
        name = "/".join(self.checkpoint.stage_directory.url.split("/")[-2:])
        counts, examples = (len(self.model.memory), len(self._entities)), self._questions + self._sentences
        return Summary(name, self.checkpoint.step, *counts, examples, self._is_inspectable, self._is_cloze_model)

    def search_entities(self, name: str, page: int = 1) -> Matches:
        self._index_memory()
        return self._entities.search_entities(name, page)

    def get_entity_rows(self, name: str, page: int = 1) -> Page:
        self._index_memory()
        return self._entities.get_page(name, page)

    def _index_memory(self) -> None:
        if (memory := self.model.memory) is not self._indexed_memory:
            self._sentences = sample_cloze_sentences(memory, _EXAMPLE_COUNT) if self._is_cloze_model else []
            self._entities, self._indexed_memory = EntityIndex(memory), memory

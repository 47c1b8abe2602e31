"""The training job of ReadTwice."""

import functools
from collections.abc import Iterable

from tome.jobs.training.job import TrainingJob
from tome.projects.readtwice.model import ReadTwiceConfig
from tome.tasks.examples import compute_examples_fingerprint
from tome.tasks.readers.documents import DOCUMENT_QUESTION_READERS, DocumentQuestion


class ReadTwiceTrainingJob(TrainingJob[ReadTwiceConfig]):
    INPUTS = ("corpus", "warm_start", "questions")

    def get_required_macros(self) -> dict[str, object]:
        return {"QUESTIONS, or CORPUS for pretraining,": self.stage.questions or self.stage.corpus}

    @functools.cached_property
    def _questions(self) -> list[DocumentQuestion]:
        path = self.stage.questions
        return DOCUMENT_QUESTION_READERS[self.requested_config.layout](path) if path else []

    def get_tokenizer_texts(self) -> Iterable[str]:
        yield from (document.read_text() for document in dict.fromkeys(document for _, document in self._questions))
        yield from (example.text for example, _ in self._questions)

    @property
    def data_fingerprint(self) -> str | None:
        return compute_examples_fingerprint([example for example, _ in self._questions]) if self._questions else None

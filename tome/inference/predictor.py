"""`Predictor`: the interface between a trained model and `tome eval`, `predict`, `ask` and `tome.load`."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar, NoReturn

from jax.sharding import Mesh

from tome.catalog.catalog import Catalog
from tome.checkpoints.checkpoint import Checkpoint
from tome.errors import TomeError
from tome.inference.reply import TextFormattable
from tome.inference.runner import ModelRunner
from tome.io.paths import Location
from tome.linking.linker import Linker
from tome.models.config import ModelConfig
from tome.tasks.examples import Example
from tome.tasks.metrics.scoring import Scores
from tome.text.tokenizer import Tokenizer
from tome.training import mesh as meshes


class Predictor[Config: ModelConfig](ModelRunner[Config]):
    """A checkpoint loaded for inference. A subclass overrides the operations that its model supports."""

    TASKS: ClassVar[tuple[str, ...]] = ()  # the tasks that `evaluate_task` accepts

    def __init__(self, checkpoint: Checkpoint, config: Config, mesh: Mesh | None = None) -> None:
        mesh = meshes.create_local_mesh() if mesh is None else mesh
        super().__init__(config, checkpoint.read_weights(config, mesh), mesh)
        self.checkpoint = checkpoint

    @classmethod
    def list_tasks(cls) -> Sequence[str]:
        return cls.TASKS

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self.checkpoint.read_tokenizer()

    def evaluate_task(self, task: str, data: Location) -> Scores:
        """Scores the model on the examples in `data`; `task` is one of `list_tasks()`."""
        self._reject_operation(f"the task '{task}'")

    def predict_file(self, data: Location) -> Iterable[object]:
        """Returns one JSON-serializable prediction per example in `data`."""
        self._reject_operation("`predict`")

    def ask(self, question: str, *, answers: int = 5, evidence: int = 3) -> TextFormattable:
        """Returns the top `answers` answers to `question`, each with up to `evidence` supporting passages."""
        self._reject_operation("questions")

    def ask_all(
        self, questions: Sequence[str | Example], *, answers: int = 5, evidence: int = 3
    ) -> Iterator[TextFormattable]:
        """Yields the result of `ask` for each of `questions`, in order."""
        for question in questions:
            yield self.ask(question if isinstance(question, str) else question.text, answers=answers, evidence=evidence)

    def set_linker(self, load_linker: Callable[[Catalog], Linker]) -> None:
        """Detects the mentions of questions with `load_linker(catalog)` instead of the catalog's own rules."""
        self._reject_operation("--linker")

    def _reject_operation(self, operation: str) -> NoReturn:
        directory, model_type = self.checkpoint.stage_directory, self.checkpoint.model_type
        raise TomeError(f"{directory} is a '{model_type}' model, which does not support {operation}.")

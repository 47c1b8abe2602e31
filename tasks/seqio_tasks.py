"""The public seqio API: registration of tome's datasets, and the preprocessor for custom Tasks."""

from collections.abc import Iterable

from tome.errors import TomeError, suggest_closest_name
from tome.registry import get_model_spec
from tome.tasks.examples import Example
from tome.tasks.finetuning.encoder import ExampleEncoder
from tome.tasks.finetuning.task import TASKS, get_answer_ids
from tome.tasks.pipeline import TaskInputs
from tome.tasks.registry import DATASET_FACTORIES, PRETRAINING_DATASETS
from tome.tasks.seqio_features import (
    Converter,
    Features,
    ProvenanceVocabulary,
    feature_shapes,
    from_features,
    seqio,
    tf,
    to_features,
)
from tome.tasks.seqio_provider import Accuracy, BuiltinTask, wrap_numpy_function

__all__ = ["Accuracy", "Converter", "Encoder", "feature_shapes", "from_features", "register", "to_features"]


class Encoder:
    """The final preprocessor of a custom Task: converts the string fields `text` and `answers` to `features`.

    The answers are entity names, or class names if `inputs.labels` is set.
    """

    def __init__(self, inputs: TaskInputs) -> None:
        task = TASKS["claims" if inputs.labels else "entity_qa"]
        self._classes = task.build_classes((), inputs.labels)
        self._encoder = encoder = ExampleEncoder.from_inputs(inputs, is_classification=bool(self._classes))
        self._length = inputs.budget.get_marked_length(inputs.budget.tokens)
        self._sample = to_features(encoder.build_batch([encoder.encode_example(Example("?"))], self._length))
        self.features = ProvenanceVocabulary(inputs, task, self._classes).create_features(self._sample)

    def __call__(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        encode_op = wrap_numpy_function(self._encode_example, self._sample)
        return dataset.map(lambda example: encode_op(example["text"], tf.reshape(example["answers"], [-1]))).unbatch()

    def _encode_example(self, text: bytes, answers: Iterable[bytes]) -> Features:
        location = f"The example {text.decode()!r:.80}"
        example = Example(text.decode(), tuple(answer.decode() for answer in answers), location)
        encoded = self._encoder.encode_example(example)
        if encoded.length > self._length:
            raise TomeError(
                f"{location} has {len(encoded.tokens)} tokens; increase Budget.tokens of its Encoder. Its encoded "
                f"length is {encoded.length}, and the limit is {self._length}."
            )
        answer_ids = get_answer_ids([example], self._classes, self._encoder.catalog)
        return to_features(self._encoder.build_batch([encoded], self._length, answer_ids))


def register(inputs: TaskInputs, prefix: str = "", task: str = "entity_qa") -> list[str]:
    """Registers a seqio Task for each dataset that `inputs` supports, and returns their names, `prefix` included.

    These are the pretraining tasks if `inputs.corpus` is set, and `task` if `inputs.questions` is set. If
    `inputs.model` is set, only that model's dataset is registered.
    """
    if task not in DATASET_FACTORIES:
        raise TomeError(f"Unknown training task '{task}'. {suggest_closest_name(task, DATASET_FACTORIES)}")
    names, factory = [*(PRETRAINING_DATASETS if inputs.corpus else ()), *([task] if inputs.questions else ())], None
    if inputs.model:
        names, factory = [inputs.model.model_type], get_model_spec(inputs.model.model_type).create_dataset
    for name in names:
        seqio.TaskRegistry.add_provider(prefix + name, BuiltinTask(prefix + name, name, inputs, factory))
    return [prefix + name for name in names]

"""The fine-tuning tasks, and the dataset that encodes their examples."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import jax

from tome.catalog.catalog import Catalog
from tome.catalog.senses import PhraseType
from tome.errors import TomeError, suggest_closest_name
from tome.io.paths import Location
from tome.models.classifier import ClassLabels
from tome.tasks import readers
from tome.tasks.examples import Example
from tome.tasks.finetuning.encoder import ExampleEncoder
from tome.tasks.metrics import task_metrics
from tome.tasks.metrics.scoring import Metric
from tome.tasks.pipeline import Split, TaskInputs
from tome.tasks.randomness import Positions, shuffle_positions
from tome.text.phrases import hash_phrases
from tome.types import Batch

AnswerType = Literal["entity", "class", "token"]

_MAX_CLASSES_IN_MESSAGE = 50


class ExampleReader(Protocol):
    def __call__(self, path: Location, *, need_answers: bool = True) -> list[Example]:
        """Reads the examples at `path`. `need_answers` is False for prediction, where they may be unlabeled."""


@dataclass(frozen=True)
class Task:
    """A fine-tuning task: a file reader, a metric and an answer type. `registry.register_task` adds a custom one."""

    read_examples: ExampleReader
    metric: Metric
    answer_type: AnswerType = "entity"
    labels: tuple[str, ...] = ()  # the class names, if they are a fixed set
    mention_count: int = 0  # mentions that are classified jointly; 0 classifies the entire text
    label_groups: tuple[int, ...] | None = None  # for multi-label tasks, the index of each group's first class

    @property
    def is_trainable(self) -> bool:
        """False for token probes, which are evaluation-only."""
        return self.answer_type != "token"

    def build_classes(self, examples: Sequence[Example], labels_path: Location | None) -> ClassLabels | None:
        """Returns the classes from `labels_path`, else `labels`, else `examples`; None unless the task classifies."""
        if self.answer_type != "class":
            return None
        if self.label_groups and not labels_path:
            raise TomeError("This task's loss depends on the class order; set LABELS to the dataset's types.txt.")
        observed = tuple(sorted({label for example in examples for label in example.answers}))
        names = readers.read_types(labels_path) if labels_path else self.labels or observed
        return ClassLabels(names, self.mention_count, self.label_groups)


_create_claim_task = functools.partial(Task, metric=task_metrics.LABEL_ACCURACY, answer_type="class")

CORPUS_QA = "corpus_qa"  # `entity_qa`, trained also on questions that the corpus supplies

TASKS = {
    "entity_qa": Task(readers.read_questions, task_metrics.ENTITY_QA),
    CORPUS_QA: Task(readers.read_questions, task_metrics.ENTITY_QA),
    "entityquestions": Task(readers.read_entityquestions, task_metrics.ENTITY_QUESTIONS),
    "triviaqa": Task(readers.read_triviaqa, task_metrics.TRIVIAQA),
    "webquestions": Task(readers.read_webquestions, task_metrics.WEB_QUESTIONS),
    "complexwebquestions": Task(readers.read_complexwebquestions, task_metrics.COMPLEX_WEB_QUESTIONS),
    "trex": Task(readers.read_lama, task_metrics.ENTITY_QUESTIONS),
    "lama": Task(readers.read_lama, task_metrics.LAMA, "token"),
    "claims": _create_claim_task(readers.read_claims),
    "fever": _create_claim_task(readers.read_fever, labels=readers.FEVER_LABELS),
    "hover": _create_claim_task(readers.read_hover, labels=readers.HOVER_LABELS),
    "fm2": _create_claim_task(readers.read_fm2, labels=readers.FM2_LABELS),
    "ultrafine": Task(
        readers.read_ultrafine, task_metrics.ULTRA_FINE, "class", mention_count=1, label_groups=(0, 9, 130)
    ),
    "tacred": Task(readers.read_tacred, task_metrics.TACRED, "class", mention_count=2),
    "fewrel": Task(readers.read_fewrel, task_metrics.LABEL_ACCURACY, "class", mention_count=2),
}


def get_default_task_name(trained_task_name: str | None, classes: ClassLabels | None) -> str:
    """Returns the task whose file format `tome predict` reads by default.

    That is plain questions or claims, or `trained_task_name` if the model classifies mentions.
    """
    if classes is None:
        return "entity_qa"
    return str(trained_task_name) if classes.mentions else "claims"


def get_answer_entity_ids(example: Example, catalog: Catalog) -> list[int]:
    """Returns the IDs of all candidate entities of `example.answers`, each answer's most likely entity first."""
    ranked = sorted(pair for answer in example.answers for pair in enumerate(_match_answer(answer, catalog)))
    return list(dict.fromkeys(entity for _, entity in ranked))


def _match_answer(answer: str, catalog: Catalog) -> list[int]:
    """Datasets omit the qualifier of a title, so "Helena" also matches "Helena, Montana", after the other entities."""
    senses = catalog.look_up_senses(hash_phrases([answer])).sort_by_weight()
    return [*catalog.candidates(answer), *senses.entity[senses.kind == PhraseType.LOCAL_NAME].tolist()]


def get_answer_class_ids(examples: Sequence[Example], classes: ClassLabels) -> list[list[int]]:
    """Returns the 1-based class IDs of each example's answers; raises `TomeError` for a label not in `classes`.

    Without an exact match, case and underscores are ignored, because the claim readers spell labels differently.
    """
    ids = {name: class_id for class_id, name in enumerate(classes.names, start=1)}
    normalized_ids = {_normalize_label(name): class_id for name, class_id in ids.items()}

    def get_class_id(label: str, location: str) -> int:
        if class_id := ids.get(label) or normalized_ids.get(_normalize_label(label)):
            return class_id
        hint = suggest_closest_name(label, ids, fallback="Check LABELS." if len(ids) > _MAX_CLASSES_IN_MESSAGE else "")
        raise TomeError(f"{location}: the model has no class '{label}'. {hint}")

    return [list(dict.fromkeys(get_class_id(label, e.location) for label in e.answers)) for e in examples]


def get_answer_ids(examples: Sequence[Example], classes: ClassLabels | None, catalog: Catalog) -> list[list[int]]:
    """Returns each example's gold class IDs, or its gold entity IDs in `catalog` if `classes` is None."""
    if classes:
        return get_answer_class_ids(examples, classes)
    distinct = {example.answers: example for example in examples}  # most answers recur, and a lookup is slow
    ids = {answers: get_answer_entity_ids(example, catalog) for answers, example in distinct.items()}
    return [ids[example.answers] for example in examples]


def _normalize_label(label: str) -> tuple[str, ...]:
    return tuple(label.replace("_", " ").casefold().split())


class FineTuningDataset:
    """The shuffled examples in `split` of the file `inputs.questions`, padded to at least `min_length` tokens."""

    def __init__(self, task: Task, inputs: TaskInputs, split: Split, min_length: int = 0) -> None:
        if inputs.questions is None:
            raise TomeError("Fine-tuning requires a file of examples; set QUESTIONS.")
        all_examples = task.read_examples(inputs.questions)
        examples = inputs.holdout.select_examples(all_examples, split)
        classes = task.build_classes(all_examples, inputs.labels)
        answer_ids = get_answer_ids(examples, classes, inputs.catalogue)
        # An example without answer IDs has no gradient. Validation retains it and counts it as incorrect.
        pairs = [(example, ids) for example, ids in zip(examples, answer_ids, strict=True) if ids or split != "train"]
        if split == "train" and not pairs:
            requirement = "a label" if classes else "an answer that is an entity of the memory"
            raise TomeError(f"{inputs.questions}: no question has {requirement} in the train split of Holdout.")
        self._size, self.length = len(pairs), min_length
        if pairs:
            encoder = ExampleEncoder.from_inputs(inputs, is_classification=bool(classes))
            encoded = [encoder.encode_example(example) for example, _ in pairs]
            self.length = max(min_length, *(example.length for example in encoded))
            self._examples = encoder.build_batch(encoded, self.length, [ids for _, ids in pairs])

    def __len__(self) -> int:
        return self._size

    def get_batch(self, positions: Positions, seed: int) -> Batch:
        indices = shuffle_positions(positions, self._size, seed)
        return jax.tree.map(lambda leaf: leaf[indices], self._examples)

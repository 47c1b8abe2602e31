"""Per-example predictions of a TOME-family model, with their evidence."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from jaxtyping import Float

from tome import distributed
from tome.errors import TomeError
from tome.inference.question_answering import QuestionAnswerer
from tome.inference.reader_runner import ExampleOutput
from tome.inference.reply import Evidence, TextFormattable
from tome.io.paths import Location
from tome.storage.exports import create_output_file
from tome.tasks.examples import Example, Prediction
from tome.tasks.finetuning.task import Task, get_answer_class_ids, get_answer_entity_ids

_EVIDENCE_COUNT = 3
_UNKNOWN_TOKENS = ("[UNK]", "<unk>")


@dataclass(frozen=True)
class PredictionRecord(TextFormattable):
    """One line of a predictions file."""

    id: str | None
    text: str
    predicted: tuple[str, ...]  # an entity, a token, a label or several types; empty if the memory is empty
    probability: float  # of `predicted[0]`
    evidence: list[Evidence]
    answers: tuple[str, ...]
    correct: bool | None  # whether `predicted[0]` is in `answers`; None if `answers` is empty

    def format_lines(self) -> list[str]:
        return [f"{self.probability:6.1%}  {', '.join(self.predicted)}  <-  {self.text}"]


class Outcome(NamedTuple):
    example: Example  # with its labels normalized to the model's class names
    prediction: Prediction
    probability: float
    statistics: dict[str, float]  # properties of the example and the memory, such as `answerable`
    read_evidence: Callable[[], list[Evidence]]  # lazy, since scoring does not need it

    def to_record(self) -> PredictionRecord:
        example, (labels, ranks, _), evidence = self.example, self.prediction, self.read_evidence()
        correct = 1 in ranks if example.answers else None
        return PredictionRecord(example.id, example.text, labels, self.probability, evidence, example.answers, correct)


type _Outputs = Iterable[ExampleOutput]
type _Results = Iterator[tuple[Outcome, ExampleOutput]]


def predict_examples(
    model: QuestionAnswerer, task: Task, examples: Sequence[Example], outputs: _Outputs | None = None
) -> Iterator[Outcome]:
    """Yields exactly one outcome per example, in order. `outputs` replaces `model.compute_outputs`."""
    model.check_answer_type(task.answer_type)
    if outputs is None:
        outputs = model.compute_outputs(examples, task.answer_type)
    predict = {"entity": _predict_entities, "class": _predict_classes, "token": _predict_tokens}[task.answer_type]
    for outcome, output in predict(model, task, examples, outputs):
        outcome.statistics["with_mention"] = bool(output.encoded.detected_mentions)
        yield outcome


def _predict_entities(model: QuestionAnswerer, task: Task, examples: Sequence[Example], outputs: _Outputs) -> _Results:
    is_answerable = model.get_answerable_mask()
    for example, output in zip(examples, outputs, strict=True):
        gold_ids, ranking = get_answer_entity_ids(example, model.catalog), output.final.rank_entities()
        top_entity, probability = ranking[0] if ranking else (0, 0.0)
        ranks = tuple(rank for rank, (entity, _) in enumerate(ranking, start=1) if entity in gold_ids)
        prediction = Prediction((model.catalog.get_name(top_entity),) if top_entity else (), ranks)
        read_evidence = functools.partial(model.get_entity_evidence, output.final, top_entity, _EVIDENCE_COUNT)
        statistics: dict[str, float] = {"answerable": bool(is_answerable[gold_ids].any())}
        yield Outcome(example, prediction, probability, statistics, read_evidence), output


def _predict_classes(model: QuestionAnswerer, task: Task, examples: Sequence[Example], outputs: _Outputs) -> _Results:
    classes = model.config.reader.classes
    assert classes
    if (classes.mentions, classes.groups) != (task.mention_count, task.label_groups):
        raise TomeError(
            f"{model.checkpoint.stage_directory} was fine-tuned for '{model.checkpoint.task}', with mention count "
            f"{classes.mentions} and label groups {classes.groups}; this task has {task.mention_count} and "
            f"{task.label_groups}."
        )
    class_ids = get_answer_class_ids(examples, classes)
    for example, gold_ids, output in zip(examples, class_ids, outputs, strict=True):
        logits, example = output.logits, example._replace(answers=tuple(classes.names[i - 1] for i in gold_ids))
        order = np.argsort(-logits, kind="stable")
        if classes.groups is None:
            count, probability = 1, _compute_top_probability(logits)
        else:
            count, probability = max(1, int((logits > 0).sum())), float((1 + np.tanh(logits.max() / 2)) / 2)
        ranks = np.flatnonzero(np.isin(order + 1, gold_ids)) + 1
        prediction = Prediction(tuple(classes.names[index] for index in order[:count]), tuple(ranks.tolist()))
        read_evidence = functools.partial(model.get_retrieved_evidence, output, _EVIDENCE_COUNT)
        yield Outcome(example, prediction, probability, {}, read_evidence), output


def _predict_tokens(model: QuestionAnswerer, task: Task, examples: Sequence[Example], outputs: _Outputs) -> _Results:
    """Runs the LAMA probe. As in its official script, the subject's other true objects stay in the ranking."""
    tokenizer, special_ids = model.tokenizer, list(dataclasses.astuple(model.tokenizer.special))
    for example, output in zip(examples, outputs, strict=True):
        answers = [tokenizer.encode_segments(answer, {0, len(answer)})[0] for answer in example.answers]
        gold_ids = [ids[0] for ids in answers if len(ids) == 1 and tokenizer.decode(ids) not in _UNKNOWN_TOKENS]
        logits = output.logits[: tokenizer.vocab_size].copy()
        logits[special_ids] = -np.inf
        ranks = sorted(int((logits[:i] >= logits[i]).sum() + (logits[i:] > logits[i]).sum()) + 1 for i in gold_ids)
        prediction = Prediction((tokenizer.decode([int(logits.argmax())]).strip(),), tuple(ranks), bool(gold_ids))
        read_evidence = functools.partial(model.get_retrieved_evidence, output, _EVIDENCE_COUNT)
        probability = _compute_top_probability(logits)
        yield Outcome(example, prediction, probability, {"answerable": bool(gold_ids)}, read_evidence), output


def _compute_top_probability(logits: Float[np.ndarray, "choices"]) -> float:
    return float(1 / np.exp(logits - logits.max()).sum())


@contextlib.contextmanager
def open_prediction_writer(output_path: Location | None) -> Iterator[Callable[[object], object]]:
    """Yields a function that appends a record to the new JSONL file `output_path`, which is committed atomically.

    The function does nothing if `output_path` is None, and on every process except the primary.
    """
    with contextlib.ExitStack() as stack:
        with distributed.synchronize_errors():
            path = output_path if distributed.is_primary_process() else None
            file = None if path is None else stack.enter_context(create_output_file(path))
        yield lambda record: file and file.write(msgspec.json.encode(record) + b"\n")

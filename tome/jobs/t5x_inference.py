"""A trained stage under `t5x.eval` and `t5x.infer`. Importing this module requires t5x."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import jax
import msgspec
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray
from t5x import checkpoints, partitioning, utils

from tome import distributed
from tome.checkpoints.checkpoint import Checkpoint
from tome.config import PositiveInt, validate_config
from tome.errors import TomeError, suggest_closest_name
from tome.inference.evaluation import read_scored_examples, score_examples, select_split
from tome.inference.predictions import predict_examples
from tome.inference.question_answering import QuestionAnswerer
from tome.inference.reader_runner import BatchOutputs, ExampleOutput, apply_model
from tome.interop.t5x_model import Features, InferenceModel
from tome.jobs.seqio_evaluation import open_model_examples
from tome.models.family import READER_CONFIG_CLASSES
from tome.storage import Directory
from tome.tasks.examples import Example
from tome.tasks.finetuning.task import TASKS, AnswerType, get_default_task_name
from tome.tasks.holdout import HoldoutSplit
from tome.tasks.pipeline import TaskInputs
from tome.tasks.seqio_features import ProvenanceVocabulary, feature_shapes, seqio, tf, to_features
from tome.tasks.seqio_provider import Accuracy

Inferences = tuple[Sequence[Any], Mapping[str, Any]]  # the predictions and auxiliary values of a chunk of examples

_INDEX_FEATURE = "example_index"
_EXAMPLES_PER_CHUNK = 256  # t5x converts outputs to Python lists, which take about 0.5 MB per example
_LOGGER_CLASSES = (seqio.PyLoggingLogger, seqio.TensorBoardLogger, seqio.JSONLogger)


@dataclass(frozen=True)
class T5xInferenceConfig:
    """The model and the examples of `t5x.eval` or `t5x.infer`."""

    checkpoint: str | None = None  # a run, a stage, or a stage's `checkpoint_STEP` directory
    output_directory: str | None = None
    task: str | None = None  # the format and metrics of `questions`, or else a seqio Task or Mixture
    questions: str | None = None  # a file of examples
    split: str | None = None  # the holdout split of `questions`, or the Task's split (default: validation)
    memory: str | None = None  # replaces the memory used in training
    batch_size: PositiveInt = 32
    needs_answers: bool = True  # False for `t5x.infer`


def create_seqio_evaluator(**kwargs: Any) -> seqio.Evaluator:
    """Returns a `seqio.Evaluator` that writes its metrics to the log, to TensorBoard and to a JSONL file."""
    return seqio.Evaluator(**{"logger_cls": _LOGGER_CLASSES} | kwargs)


class T5xInferenceJob:
    """Runs the examples of a custom seqio Task or Mixture, and scores them with that Task's metrics."""

    def __init__(self, config: T5xInferenceConfig, partitioner: partitioning.BasePartitioner) -> None:
        self.config, self.partitioner = config, partitioner
        checkpoint, self.checkpoint_path = _open_checkpoint(config.checkpoint or "")
        self.output_directory = Directory(config.output_directory or "").url
        if self.output_directory == checkpoint.stage_directory.url:
            raise TomeError(f"The output directory is the stage {checkpoint.stage_directory}. Use another directory.")
        model_config = checkpoint.parse_config(*READER_CONFIG_CLASSES)
        self.runner = QuestionAnswerer(checkpoint, model_config, partitioner.mesh, memory=config.memory)
        self.runner.weights = {}  # t5x restores its own copy

    @functools.cached_property
    def model(self) -> InferenceModel:
        runner = self.runner
        is_questions = open_model_examples(runner, self.config.task or "").task is not None
        finder = runner.neighbor_finder if is_questions else None  # neighbor rows would leak a masked mention
        return InferenceModel(runner.abstract_model, runner.table, finder, self.partitioner)

    def create_dataset_config(self) -> utils.DatasetConfig:
        name, split = self.config.task or "", self.config.split or "validation"
        splits = {split for task in seqio.get_subtasks(seqio.get_mixture_or_task(name)) for split in task.splits}
        if split not in splits:
            raise TomeError(f"The seqio Task '{name}' has no split '{split}'. Set SPLIT to one of {sorted(splits)}.")
        return utils.DatasetConfig(name, feature_shapes(name, split), split, self.config.batch_size, False, seed=0)

    def create_evaluator(self, **kwargs: Any) -> seqio.Evaluator:
        return create_seqio_evaluator(**kwargs)

    def write_predictions(self, path: str, inferences: Inferences, dataset: tf.data.Dataset, mode: str) -> None:
        """Writes one chunk of `t5x.infer` as JSONL."""
        records = self._create_records(inferences, dataset, mode)
        with tf.io.gfile.GFile(path, "wb") as file:
            file.write(msgspec.json.Encoder().encode_lines(records))

    def _create_records(self, inferences: Inferences, dataset: tf.data.Dataset, mode: str) -> Iterator[object]:
        runner, classes = self.runner, self.runner.config.reader.classes
        names = (lambda class_id: classes.names[class_id - 1]) if classes else runner.catalog.get_name
        for example, (answers, tokens) in zip(dataset.as_numpy_iterator(), inferences[0], strict=True):
            answer_ids = itertools.compress(answers, example["targets_is_real"])
            token_ids = itertools.compress(tokens, example["blanks_is_real"])
            yield {
                "text": runner.tokenizer.decode(example["tokens"][: example["length"][0]].tolist()),
                "predicted": [names(answer_id) if answer_id else None for answer_id in answer_ids],
                "predicted_tokens": [runner.tokenizer.decode([token_id]) for token_id in token_ids],
            }


class _FileInferenceJob(T5xInferenceJob):
    """Runs the examples of a file, with the metrics of `tome eval` and the records of `tome predict`."""

    def __init__(self, config: T5xInferenceConfig, partitioner: partitioning.BasePartitioner) -> None:
        super().__init__(config, partitioner)
        checkpoint, path = self.runner.checkpoint, config.questions or ""
        self.task_name = config.task or get_default_task_name(checkpoint.task, self.runner.config.reader.classes)
        if self.task_name not in TASKS:
            raise TomeError(f"Unknown task '{self.task_name}'. {suggest_closest_name(self.task_name, TASKS)}")
        try:
            split: Any = msgspec.convert(config.split, HoldoutSplit | None)
        except msgspec.ValidationError:
            raise TomeError(f"SPLIT must be 'train', 'validation', 'test' or None; got {config.split!r}.") from None
        self.task = task = TASKS[self.task_name]
        self.examples: list[Example] = (
            read_scored_examples(checkpoint, task, path, split)
            if config.needs_answers
            else select_split(checkpoint, task.read_examples(path, need_answers=False), split, path)
        )
        self.encoded = self.runner.encode_examples(self.examples, task.answer_type)

    @functools.cached_property
    def model(self) -> InferenceModel:
        return _RetrievalModel(self.runner, self.task.answer_type, self.partitioner)

    def create_dataset_config(self) -> utils.DatasetConfig:
        """Registers the examples as a seqio Task, in file order."""
        runner, name, split = self.runner, self.task_name, self.config.split or "all"
        features = to_features(runner.build_batch(self.encoded, self.task.answer_type))
        features[_INDEX_FEATURE] = np.arange(len(self.encoded), dtype=np.int32)[:, None]

        def read_examples(split: str, shuffle_files: bool, seed: int | None = None) -> tf.data.Dataset:
            return tf.data.Dataset.from_tensor_slices(features)

        inputs, classes = TaskInputs(runner.tokenizer, runner.catalog), runner.config.reader.classes
        output_features = ProvenanceVocabulary(inputs, self.task, classes).create_features(features)
        source = seqio.FunctionDataSource(read_examples, [split])
        seqio.TaskRegistry.remove(name)
        # seqio skips a Task without metrics. `_FileEvaluator` computes the official ones instead of `Accuracy`.
        seqio.TaskRegistry.add(name, source, output_features, metric_objs=[Accuracy()])
        return utils.DatasetConfig(name, None, split, self.config.batch_size, False, seed=0)

    def create_evaluator(self, **kwargs: Any) -> seqio.Evaluator:
        return _FileEvaluator(self._compute_metrics, **{"logger_cls": _LOGGER_CLASSES} | kwargs)

    def _compute_metrics(self, dataset: tf.data.Dataset, predict: Callable) -> dict[str, float]:
        """Scores the enumerated `dataset`, calling t5x's `predict` on one chunk at a time."""

        def compute_outputs() -> Iterator[ExampleOutput]:
            for indices, features in dataset.batch(max(_EXAMPLES_PER_CHUNK, self.config.batch_size)):
                predictions, aux = predict(tf.data.Dataset.from_tensor_slices(features).enumerate())
                order = np.argsort([position for position, _ in predictions])
                outputs = jax.tree.map(lambda column: column[order], _stack_outputs(aux))  # noqa: B023
                yield from self.runner.split_outputs([self.encoded[index] for index in indices.numpy()], outputs)

        scores = score_examples(self.runner, self.task, self.examples, outputs=compute_outputs())
        return {"examples": scores.example_count, **scores.metrics}

    def _create_records(self, inferences: Inferences, dataset: tf.data.Dataset, mode: str) -> Iterator[object]:
        if mode != "predict_with_aux":
            raise TomeError(f"QUESTIONS requires infer.mode = 'predict_with_aux'; got '{mode}'.")
        indices = [example[_INDEX_FEATURE][0] for example in dataset.as_numpy_iterator()]
        outputs = self.runner.split_outputs([self.encoded[index] for index in indices], _stack_outputs(inferences[1]))
        outcomes = predict_examples(self.runner, self.task, [self.examples[index] for index in indices], outputs)
        return (outcome.to_record() for outcome in outcomes)


class _RetrievalModel(InferenceModel):
    """Returns all retrievals and logits as auxiliary values, from which the host ranks answers and reads evidence."""

    def __init__(
        self, runner: QuestionAnswerer, answer_type: AnswerType, partitioner: partitioning.BasePartitioner
    ) -> None:
        finder = None if answer_type == "token" else runner.neighbor_finder
        super().__init__(runner.abstract_model, runner.table, finder, partitioner)
        self._answer_type = answer_type

    def predict_batch_with_aux(
        self, params: Mapping[str, Any], batch: Features, rng: PRNGKeyArray | None = None
    ) -> tuple[Int[Array, "batch 2 slots"], dict[str, Any]]:
        outputs = apply_model(self.abstract_model, self._answer_type, *self.convert_inputs(params, batch))
        return jax.numpy.zeros((len(batch["tokens"]), 2, 0), int), {"outputs": outputs}


class _FileEvaluator(seqio.Evaluator):
    """Logs `compute_metrics(dataset, predict)`. The base class would hold the outputs of all examples in memory."""

    def __init__(self, compute_metrics: Callable[[tf.data.Dataset, Callable], dict[str, float]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._compute_metrics = compute_metrics

    def evaluate(self, *, step: int, predict_with_aux_fn: Callable, **_: Any) -> tuple[Future, dict]:
        ((name, dataset),) = self.cached_model_datasets.items()
        metrics = self._compute_metrics(dataset, predict_with_aux_fn)
        scalars = {key: seqio.metrics.Scalar(value) for key, value in metrics.items()}
        for logger in self.loggers if distributed.is_primary_process() else ():
            logger(task_name=name, step=step, metrics=scalars, dataset=None, inferences=None, targets=None)
        future: Future = Future()
        future.set_result({name: metrics})
        return future, {}


def create_inference_job(config: T5xInferenceConfig, partitioner: partitioning.BasePartitioner) -> T5xInferenceJob:
    config = validate_config(config)
    output_macro = "EVAL_OUTPUT_DIR" if config.needs_answers else "INFER_OUTPUT_DIR"
    macros = {"CHECKPOINT_PATH": config.checkpoint, output_macro: config.output_directory}
    if missing := [macro for macro, value in macros.items() if not value]:
        raise TomeError(f"Set {' and '.join(missing)}, as in --gin.{missing[0]}=...")
    if config.questions:
        return _FileInferenceJob(config, partitioner)
    if config.task not in {*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()}:
        raise TomeError(
            f"Set QUESTIONS, or set MIXTURE_OR_TASK_NAME to a registered seqio Task or Mixture; got {config.task!r}."
        )
    return T5xInferenceJob(config, partitioner)


def _open_checkpoint(path: str) -> tuple[Checkpoint, str]:
    """Returns the latest tome checkpoint of the stage that `path` selects, and the t5x checkpoint to restore."""
    match = re.fullmatch(r"(.+)/checkpoint_(\d+)/?", path)
    checkpoint = Checkpoint.open(match[1] if match else path)
    stage = checkpoint.stage_directory.url
    if not (steps := checkpoints.all_steps(stage)):
        raise TomeError(f"{stage} has no t5x checkpoint. Use `tome eval` or `tome predict` for it.")
    if (step := int(match[2]) if match else max(steps)) not in steps:
        raise TomeError(f"{stage} has no checkpoint_{step}; its t5x checkpoints have the steps {list(steps)}.")
    return checkpoint, checkpoints.get_checkpoint_dir(stage, step)


def _stack_outputs(aux: Mapping[str, Any]) -> BatchOutputs:
    """Restores the arrays of `_RetrievalModel` from the nested lists that t5x returns."""
    return jax.tree.map(np.asarray, aux["outputs"], is_leaf=lambda node: isinstance(node, list))

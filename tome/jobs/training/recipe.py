"""Recipes: the four stages from a corpus to a question-answering model, in one run directory."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jax.sharding import Mesh

from tome import distributed
from tome.checkpoints import retention
from tome.checkpoints.checkpoint import Checkpoint
from tome.config import validate_config
from tome.corpus import Corpus, Preparation, prepare
from tome.errors import CorruptFileError, TomeError
from tome.io import tfds
from tome.io.paths import Location
from tome.jobs.linking.collection import are_plain_documents, prepare_documents
from tome.jobs.memory.build import build_mention_memory, write_gin_config
from tome.jobs.reader_specs import create_reader_job
from tome.jobs.training.execution import TrainingSummary, run_job
from tome.jobs.training.reader_job import ReaderTrainingJob
from tome.jobs.training.stage import Stage
from tome.memory import MemoryBuildConfig
from tome.storage import MANIFEST_FILE_NAME, Directory
from tome.storage.locking import acquire_distributed_write_lock
from tome.tasks.finetuning.task import CORPUS_QA, TASKS
from tome.tasks.registry import DATASET_FACTORIES, create_dataset

RUN_CONTENT_TYPE = "run"
_STAGE_ORDER = ("phase1", "memory", "phase2", "qa")

# Returns the content of a stage's `config.gin`, given the stage's name and its resolved config.
type GinFormatter = Callable[[str, Stage | MemoryBuildConfig], str]


@dataclass(frozen=True)
class Recipe:
    preparation: Preparation  # applies only to raw input
    phase1: Stage
    generation: MemoryBuildConfig
    phase2: Stage
    qa: Stage

    @property
    def has_memory(self) -> bool:
        return self.phase1.model.memory_role != "none"


def is_prepared(corpus: Sequence[Location]) -> bool:
    return len(corpus) == 1 and MANIFEST_FILE_NAME in Directory(corpus[0])


def run_recipe(
    recipe: Recipe,
    corpus: Sequence[Location],
    questions: Location | None,
    output_directory: Location,
    format_gin_config: GinFormatter | None = None,
) -> list[TrainingSummary]:
    """Runs the unfinished stages of `recipe`. Only the task `corpus_qa` fine-tunes without `questions`."""
    recipe, run = validate_config(recipe), Directory(output_directory)
    if distributed.get_process_count() > 1 and not is_prepared(corpus):
        raise TomeError(
            f"A multi-process job needs a prepared corpus as --corpus; got {corpus}. Run `tome prepare` first."
        )
    corpus_directory = Directory(corpus[0]) if is_prepared(corpus) else run / "corpus"
    jobs = resolve_stages(recipe, run, corpus_directory, questions)
    if questions and recipe.qa.task in TASKS:
        TASKS[recipe.qa.task].read_examples(tfds.add_default_split(questions, "train"))
    with acquire_distributed_write_lock(run, RUN_CONTENT_TYPE, allowed_names=["corpus"]):
        if not is_prepared(corpus):
            tokenizer = recipe.preparation.tokenizer or recipe.phase1.warm_start
            prepare_input = prepare_documents if are_plain_documents(corpus) else prepare
            prepare_input(corpus, corpus_directory.url, dataclasses.replace(recipe.preparation, tokenizer=tokenizer))
        prepared_corpus, summaries = Corpus.open(corpus_directory.url), []
        _check_stages(jobs, run, prepared_corpus)
        for name in list(jobs):
            job = jobs.pop(name)  # so that its datasets and compiled steps are freed before the next stage
            summaries.append(run_job(job, functools.partial(format_gin_config, name) if format_gin_config else None))
            if name == "phase1" and recipe.has_memory:
                checkpoint = Checkpoint.open(job.directory.url)
                memory = build_mention_memory(checkpoint, prepared_corpus, (run / "memory").url, recipe.generation)
                if format_gin_config:
                    write_gin_config(memory, format_gin_config("memory", recipe.generation))
    return summaries


def resolve_training_questions(questions: Location) -> str:
    """Returns the absolute location of `questions`, which for a TFDS dataset without a split is its training split."""
    return tfds.to_absolute_location(tfds.add_default_split(questions, "train"))


def resolve_stages(
    recipe: Recipe, run: Directory, corpus: Directory, questions: Location | None, mesh: Mesh | None = None
) -> dict[str, ReaderTrainingJob]:
    """Returns the job of each stage that has steps, with its paths set and the previous stage as initial checkpoint."""
    if not recipe.phase1.loop.steps:
        raise TomeError("phase1/TRAIN_STEPS is 0, but a recipe needs phase 1 to train the encoder of its memory.")
    memory = (run / "memory").url if recipe.has_memory else None
    inputs: dict[str, dict[str, Any]] = {"phase1": {"corpus": corpus.url}}
    inputs["phase2"] = {"corpus": corpus.url, "memory": memory}
    training_questions = questions and resolve_training_questions(questions)
    if recipe.qa.task == CORPUS_QA:
        inputs["qa"] = {"corpus": corpus.url, "questions": training_questions, "memory": memory}
    elif questions:
        inputs["qa"] = {"questions": training_questions, "memory": memory}
    jobs, initial_checkpoint = {}, recipe.phase1.initial_checkpoint
    for name, paths in inputs.items():
        stage: Stage = getattr(recipe, name)
        if path := stage.model_dir or stage.corpus or stage.questions or stage.memory:
            raise TomeError(
                "A recipe takes its paths from --corpus, --questions and --out, not from gin bindings, but stage "
                f"'{name}' binds the path {path}."
            )
        if stage.loop.steps:
            stage = dataclasses.replace(
                stage, model_dir=(run / name).url, initial_checkpoint=initial_checkpoint, **paths
            )
            jobs[name], initial_checkpoint = create_reader_job(stage, mesh), stage.model_dir
            jobs[name].check_settings()
    return jobs


def _check_stages(jobs: dict[str, ReaderTrainingJob], run: Directory, corpus: Corpus) -> None:
    """Raises the errors that a later stage would raise, before an earlier stage spends time on training."""
    jobs["phase1"].validate_inputs()
    reader = jobs["phase1"].config.reader
    for name, job in jobs.items():
        stage = job.requested_stage
        if name != "phase1":
            reader = job.requested_config.reader.inherit_sizes(reader)
        later_names = _STAGE_ORDER[_STAGE_ORDER.index(name) + 1 :]
        dependents = " and ".join(later for later in later_names if (run / later).list_names())
        if (step := max(retention.list_saved_steps(run / name), default=0)) >= stage.loop.steps:
            if dependents:
                _verify_upstream_checkpoint(run / name, step, dependents)
        elif dependents:
            raise TomeError(
                f"Training {run / name} further would invalidate {dependents}, which depend on it. "
                "Move them out of the run, or use a new directory."
            )
        elif stage.task in DATASET_FACTORIES:
            inputs = stage.create_task_inputs(corpus.tokenizer, corpus.catalogue, corpus, reader.backbone)
            create_dataset(stage.task, inputs, "train")


def _verify_upstream_checkpoint(stage_directory: Directory, step: int, dependents: str) -> None:
    """Rejects a corrupt checkpoint that later stages depend on, since retraining may not reproduce its weights."""
    try:
        retention.verify_checkpoint(stage_directory, step)
    except CorruptFileError as error:
        raise CorruptFileError(
            f"{error} {dependents} depend on this checkpoint: restore it, or move them out of the run to retrain them."
        ) from None

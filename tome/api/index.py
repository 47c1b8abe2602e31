"""Indexing plain documents into a run that answers questions, without training."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from tome.api.memory import Memory, build_memory
from tome.api.training import create_training_job
from tome.checkpoints.checkpoint import Checkpoint
from tome.checkpoints.metadata import CheckpointMetadata
from tome.checkpoints.retention import list_saved_steps
from tome.config import validate_config
from tome.corpus.notices import Notice
from tome.errors import TomeError
from tome.io.paths import Location
from tome.jobs.linking.collection import prepare_documents
from tome.jobs.training.execution import TrainingSummary, save_initial_model
from tome.jobs.training.recipe import RUN_CONTENT_TYPE, Recipe
from tome.jobs.training.stage import Stage
from tome.projects.open_qa.model import OpenQaConfig
from tome.storage import Directory
from tome.storage.locking import acquire_write_lock


@dataclass(frozen=True)
class IndexReport:
    out: str
    documents: int
    passages: int
    rows: int
    entities: int
    notices: tuple[Notice, ...]


def index_documents(
    inputs: Sequence[Location], output_directory: Location, recipe: Recipe, reader: Stage
) -> IndexReport:
    """Writes the corpus, mention encoder and memory of `recipe`, and the stage `reader`. Completed parts are kept."""
    recipe, run = validate_config(recipe), Directory(output_directory)
    preparation = dataclasses.replace(recipe.preparation, tokenizer=recipe.phase1.warm_start)
    with acquire_write_lock(run, RUN_CONTENT_TYPE, allowed_names=["corpus"]):
        corpus = prepare_documents(inputs, (run / "corpus").url, preparation)
        encoder = dataclasses.replace(recipe.phase1, corpus=corpus.directory.url, model_dir=(run / "phase1").url)
        if not list_saved_steps(run / "phase1"):
            job = create_training_job(encoder)
            save_initial_model(job, job.initialize_weights())
        if not list_saved_steps(run / "reader"):  # otherwise the memory is complete, and may have been edited
            build_memory(run.url, corpus.directory.url, (run / "memory").url, recipe.generation)
        add_reader(run, reader)
    info, report = Memory.open(run.url).info(), corpus.report
    return IndexReport(run.url, report.documents, report.passages, info.rows, info.entities, report.notices)


def read_reader_config(run: Directory) -> OpenQaConfig | None:
    return (
        Checkpoint.open((run / "reader").url).parse_config(OpenQaConfig) if list_saved_steps(run / "reader") else None
    )


def add_reader(run: Directory, reader: Stage) -> TrainingSummary:
    """Stores the pretrained `reader` as the last stage of `run`.

    The run's `qa` stage is its retriever if it was trained on a file of questions, as the calibration assumes. It
    replaces a stored reader that has other sources, unless that one has been trained.
    """
    has_retriever = list_saved_steps(run / "qa") and Checkpoint.open((run / "qa").url).metadata.fixed.get("questions")
    retriever = (run / "qa").url if has_retriever else None
    stage = dataclasses.replace(reader, memory=(run / "memory").url, initial_checkpoint=retriever)
    loop = dataclasses.replace(reader.loop, steps=0)
    job = create_training_job(dataclasses.replace(stage, model_dir=(run / "reader").url, loop=loop))
    stored = Checkpoint.open(job.directory.url) if list_saved_steps(job.directory) else None
    # An untrained reader stores statistics of the questions, so new questions replace it too.
    has_new_questions = (
        stored and not stored.step and job.data_fingerprint not in (None, stored.metadata.fixed["questions"])
    )
    if stored is None or has_new_questions or _get_sources(stored.metadata) != _get_sources(job.metadata):
        if stored and stored.step:
            raise TomeError(
                f"{job.directory} contains a reader trained for {stored.step:,} steps. Move it out of the run."
            )
        weights = job.initialize_weights()  # a failed download must not cost the stored reader
        run.delete_entry("reader")
        save_initial_model(job, weights)
    return TrainingSummary.from_job(job)


def _get_sources(metadata: CheckpointMetadata) -> tuple[str | None, ...]:
    return metadata.fixed["start"], metadata.model.get("reader_source"), metadata.model["reranker_source"]

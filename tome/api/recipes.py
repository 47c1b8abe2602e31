"""Running a recipe and the pretrained reader that may follow it: the shared part of `tome run` and `tome.run`."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tome.api.gin_config import GinParser
from tome.api.index import add_reader, read_reader_config
from tome.corpus import Corpus
from tome.corpus.notices import Notice
from tome.distributed import get_process_count
from tome.errors import TomeError
from tome.io.paths import Location
from tome.jobs.training.execution import TrainingSummary
from tome.jobs.training.recipe import GinFormatter, Recipe, is_prepared, resolve_training_questions, run_recipe
from tome.jobs.training.stage import Stage
from tome.storage import Directory
from tome.tasks.finetuning.task import CORPUS_QA


@dataclass(frozen=True)
class RunSummary:
    run: str
    stages: list[TrainingSummary]
    notices: tuple[Notice, ...]  # on the input that preparation skipped; empty for a prepared corpus


def complete_run(
    recipe: Recipe,
    corpus: Sequence[Location],
    questions: Location | None,
    output_directory: Location,
    format_gin_config: GinFormatter,
    *,
    reader: str | None = None,
    reranker: str | None = None,
) -> RunSummary:
    """Runs the unfinished stages of `recipe`, and then adds the pretrained `reader` if the run needs one."""
    run = Directory(output_directory)
    # Without questions TOME only fills cloze slots, so a recipe that downloads a model anyway ends with a reader.
    uses_hub = recipe.phase1.warm_start and not Path(recipe.phase1.warm_start).is_dir()
    can_add_reader = recipe.has_memory and get_process_count() == 1
    is_default = "reader" in run or (not questions and uses_hub)
    needs_reader = reader or reranker or (is_default and can_add_reader)
    if needs_reader and not can_add_reader:
        raise TomeError("--reader and --reranker need a recipe with a memory, and a single process.")
    stages = run_recipe(recipe, corpus, questions, output_directory, format_gin_config)
    if needs_reader:
        stage = build_reader_stage(output_directory, reader, reranker)
        if questions and recipe.qa.task in ("entity_qa", CORPUS_QA):  # these share the reader's file format
            path = resolve_training_questions(questions)
            stage = dataclasses.replace(stage, questions=path, holdout=recipe.qa.holdout)
        stages.append(add_reader(run, stage))
    notices = () if is_prepared(corpus) else Corpus.open((run / "corpus").url).report.notices
    return RunSummary(os.fspath(output_directory), stages, notices)


def build_reader_stage(run: Location, reader: str | None, reranker: str | None) -> Stage:
    """Builds the reader's stage. Each model is the given one, else that of the stored reader, else that of gin."""
    if stored := read_reader_config(Directory(run)):
        reader, reranker = reader or stored.reader_source, reranker or stored.reranker_source
    bindings = {"WARM_START": reader, "OpenQa.reranker_source": reranker}
    return GinParser.from_files(["runs/reader.gin"], bindings).build_config(Stage)

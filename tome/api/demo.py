"""The demo: train on a fictional encyclopedia, then answer questions on articles that were only added to the memory."""

import json
import logging
from dataclasses import dataclass

import numpy as np

from tome.api.memory import Memory
from tome.checkpoints.checkpoint import Checkpoint
from tome.inference.evaluation import evaluate_file
from tome.inference.question_answering import QuestionAnswerer
from tome.inference.reply import Reply
from tome.io.paths import Location
from tome.jobs.synthetic_corpus import SyntheticCorpus
from tome.jobs.training.recipe import RUN_CONTENT_TYPE, GinFormatter, Recipe, run_recipe
from tome.models.family import READER_CONFIG_CLASSES
from tome.storage import Directory
from tome.storage.locking import acquire_write_lock

REGION_COUNT, NEW_REGION_COUNT = 200, 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DemoResult:
    run: str
    new_articles: int
    added_rows: int
    questions: int
    unseen_accuracy_before: float
    unseen_accuracy_after: float
    examples: list[Reply]


def run_demo(recipe: Recipe, output_directory: Location, format_gin_config: GinFormatter | None = None) -> DemoResult:
    run, generator = Directory(output_directory), SyntheticCorpus(recipe.phase1.loop.seed)
    old, new = generator.generate_batch(REGION_COUNT), generator.generate_batch(NEW_REGION_COUNT)
    data = run / "data"
    files = {"articles": old.articles, "questions": old.questions}
    files |= {"new_articles": new.articles, "new_questions": new.questions}
    with acquire_write_lock(run, RUN_CONTENT_TYPE):
        for name, records in files.items():
            if f"{name}.jsonl" not in data:
                data.write_bytes(f"{name}.jsonl", "".join(json.dumps(record) + "\n" for record in records).encode())

    log.info("Training on %d articles of a fictional encyclopedia, in %s.", len(old.articles), data)
    run_recipe(recipe, [f"{data}/articles.jsonl"], f"{data}/questions.jsonl", output_directory, format_gin_config)

    # If the demo has run here before, the new articles are already in the memory and must be excluded.
    checkpoint = Checkpoint.open(output_directory)
    model = QuestionAnswerer(checkpoint, checkpoint.parse_config(*READER_CONFIG_CLASSES))
    memory = model.memory
    row_ids = np.setdiff1d(memory.live_rows(), memory.rows_of_documents([article["title"] for article in new.articles]))
    model.use(memory, row_ids)
    before = evaluate_file(model, "entity_qa", f"{data}/new_questions.jsonl")

    log.info("Adding %d articles on new entities to the memory, with no training.", len(new.articles))
    added_rows = Memory.open(output_directory).add(f"{data}/new_articles.jsonl").rows - len(row_ids)
    model.use(checkpoint.open_memory())
    after = evaluate_file(model, "entity_qa", f"{data}/new_questions.jsonl")
    sample_questions = [record["question"] for record in new.questions[:: len(new.questions) // 3][:3]]
    examples = list(model.ask_all(sample_questions, answers=1, evidence=2))
    accuracies = before.metrics["accuracy"], after.metrics["accuracy"]
    return DemoResult(run.url, len(new.articles), added_rows, after.example_count, *accuracies, examples)

"""Repeats the paper's ablations at small scale.

Ablations that train new models use a quarter of the articles and the short recipe, and evaluate questions held out
from the training file.
"""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path

import tome as api
from benchmarks.commands import run_tome
from benchmarks.quality.runner import ExperimentRunner, Json, build_gin_file_flags, build_gin_flags, select_metric
from benchmarks.workloads import load_question_answerer
from tome.inference.evaluation import score_examples
from tome.tasks.finetuning.task import TASKS, get_answer_entity_ids
from tome.tasks.holdout import Holdout

HOLDOUT = Holdout(validation=0.0, test=0.3)
_MEMORY_FRACTIONS = (1 / 8, 1 / 4, 1 / 2, 1)


def _create_chart(title: str, axis: str, points: Json, **extra_fields: object) -> Json:
    return {"title": title, "axis": axis, "points": points, **extra_fields}


def measure_memory_size(runner: ExperimentRunner) -> Json:
    """Evaluates the recipe's model on uniform samples of its memory."""
    run = runner.run_wikipedia_recipe()
    rows, points = run_tome("memory", "info", run)["rows"], {}
    for label, options in {"": [], ", anchoring off": ["--no-anchoring"]}.items():
        for count in (round(rows * fraction) for fraction in _MEMORY_FRACTIONS):
            data_flags = ["--task", "entityquestions", "--data", runner.dev_questions, "--memory-rows", count]
            points[f"{count:,}{label}"] = select_metric(run_tome("eval", run, *data_flags, *options))
    return _create_chart("Rows in the memory", "accuracy", points)


def measure_attention(runner: ExperimentRunner) -> Json:
    """Measures the memory layer's attention on rows of the mention's entity, in held-out passages."""
    run, points = runner.run_wikipedia_recipe(), {}
    cases = {"Batch-TOME": ["phase1"], "TOME": ["phase2"], "TOME, keys shuffled": ["phase2", "--shuffle", "keys"]}
    for label, (stage, *options) in cases.items():
        scores = run_tome("eval", run / stage, "--task", "masked_mentions", "--data", runner.corpus, *options)
        points[f"{label}: all"] = select_metric(scores, "same_entity_attention")
        points[f"{label}: masked"] = select_metric(scores, "masked_same_entity_attention")
    return _create_chart("Attention on same-entity rows", "share of attention", points)


def compare_losses(runner: ExperimentRunner) -> Json:
    pretraining = "{'mlm': 0.85, 'same_entity': 0.5}"
    variants = {
        "all losses": run_short_recipe(runner, "short") / "qa",
        "no coreference": run_short_recipe(runner, "short_no_coreference", f"--gin.phase1/Stage.losses={pretraining}")
        / "qa",
        "no entity prediction": _retrain_from_phase2(
            runner, "short_no_prediction", f"--gin.Stage.losses={pretraining}"
        ),
    }
    return _create_chart(
        "Pretraining losses", "accuracy", {name: _evaluate_held_out(runner, qa) for name, qa in variants.items()}
    )


def compare_layouts(runner: ExperimentRunner) -> Json:
    variants = {
        "TOME-1": run_short_recipe(runner, "short") / "qa",
        "TOME-2": _retrain_from_phase2(runner, "short_tome2", layout=(1, 2)),
    }
    return _create_chart(
        "Memory layers", "accuracy", {name: _evaluate_held_out(runner, qa) for name, qa in variants.items()}
    )


def compare_models(runner: ExperimentRunner) -> Json:
    variants = {
        "ours": run_short_recipe(runner, "short") / "qa",
        "the paper's model": run_short_recipe(runner, "short_paper", *build_gin_file_flags("models/paper")) / "qa",
        "Entities as Experts": run_short_recipe(
            runner, "short_experts", *build_gin_file_flags("recipes/wikipedia_short_experts")
        )
        / "qa",
    }
    return _create_chart("Models", "accuracy", {name: _evaluate_held_out(runner, qa) for name, qa in variants.items()})


def measure_unseen_entities(runner: ExperimentRunner) -> Json:
    """Removes the rows of some answer entities for phase 2 and fine-tuning, and restores them for evaluation."""
    run, task = run_short_recipe(runner, "short"), TASKS["entityquestions"]
    memory, test = (
        api.Memory.open(run),
        HOLDOUT.select_examples(task.read_examples(_prepare_short_questions(runner)), "test"),
    )
    test_questions = [question for question in test if zlib.crc32(question.answers[0].encode()) % 2]
    excluded_entities = {
        entity for question in test_questions for entity in get_answer_entity_ids(question, memory.catalogue)
    }
    if not (reduced_memory := runner.output_directory / "short_hidden_memory").exists():
        memory.subset(reduced_memory, len(memory))
    if len(remaining_rows := (copy := api.Memory.open(reduced_memory)).rows_of_entities(sorted(excluded_entities))):
        copy.remove(rows=remaining_rows)
    reduced_run = _retrain_from_phase2(runner, "short_hidden", memory=reduced_memory)
    models = {
        "never hidden": (run, None),
        "hidden, then restored": (reduced_run, run / "memory"),
        "still hidden": (reduced_run, None),
    }
    points = {}
    for name, (model, rows) in models.items():
        scores = score_examples(load_question_answerer(model, rows), task, test_questions)
        points[name] = select_metric({**scores.metrics, "intervals": scores.intervals})
    return _create_chart(
        "Answers hidden during training",
        "accuracy",
        points,
        examples=len(test_questions),
        entities=len(excluded_entities),
    )


def run_short_recipe(runner: ExperimentRunner, name: str, *settings: str) -> Path:
    holdout = build_gin_flags({f"qa/Holdout.{split}": fraction for split, fraction in vars(HOLDOUT).items()})
    return runner.run_recipe(
        name,
        _prepare_short_corpus(runner),
        _prepare_short_questions(runner),
        *build_gin_file_flags("recipes/wikipedia_short"),
        *holdout,
        *settings,
    )


def _retrain_from_phase2(
    runner: ExperimentRunner, name: str, *settings: str, layout: object = None, memory: Path | None = None
) -> Path:
    """Reruns phase 2 and fine-tuning with `settings`, reusing the short recipe's encoder and memory."""
    run, shared_flags = run_short_recipe(runner, "short"), build_gin_flags({"Reader.layout": layout, "MEMORY": memory})
    phase2 = runner.train_variant(run / "phase2", f"{name}_phase2", *shared_flags, *settings)
    return runner.train_variant(run / "qa", f"{name}_qa", *shared_flags, f"--gin.INITIAL_CHECKPOINT_PATH={phase2}")


def _evaluate_held_out(runner: ExperimentRunner, model: Path) -> Json:
    return select_metric(
        run_tome(
            "eval", model, "--task", "entityquestions", "--data", _prepare_short_questions(runner), "--split", "test"
        )
    )


@functools.cache
def _prepare_short_corpus(runner: ExperimentRunner) -> Path:
    articles, corpus = (
        runner.data_directory / "enwiki_articles/articles-0.xml.bz2",
        runner.output_directory / "short_corpus",
    )
    run_tome("prepare", articles, "--tokenizer", "sentence-transformers/all-MiniLM-L6-v2", "--out", corpus)
    return corpus


def _prepare_short_questions(runner: ExperimentRunner) -> Path:
    if not (questions := runner.output_directory / "short_questions.jsonl").exists():
        run_tome("supported", _prepare_short_corpus(runner), "--questions", runner.train_questions, "--out", questions)
    return questions


ABLATIONS: dict[str, Callable[[ExperimentRunner], Json]] = {
    "memory_size": measure_memory_size,
    "unseen_entities": measure_unseen_entities,
    "losses": compare_losses,
    "layouts": compare_layouts,
    "models": compare_models,
    "attention": measure_attention,
}

"""Evaluates the Wikipedia recipe on EntityQuestions, with its baseline and with shuffled-memory controls."""

import functools
import time
from pathlib import Path

from benchmarks.commands import run_tome
from benchmarks.quality.runner import ExperimentRunner, Json, read_training_seconds, select_metric

MIN_ACCURACY = {"cpu": 0.35, "gpu": 0.52}
MAX_SECONDS = {"cpu": 3600, "gpu": 300}


def measure_wikipedia_qa(runner: ExperimentRunner) -> Json:
    def evaluate_on_dev(run: Path, *options: str) -> Json:
        return run_tome("eval", run, "--task", "entityquestions", "--data", runner.dev_questions, *options)

    run, start = runner.run_wikipedia_recipe(), time.perf_counter()
    scores = evaluate_on_dev(run)
    total_seconds = (trained := read_training_seconds(run)) and trained + round(time.perf_counter() - start)

    # Fine-tune again with the shuffled column, so that each control adapts to the missing information.
    shuffled_runs = {
        column: runner.train_variant(run / "qa", f"{run.name}_shuffled_{column}", f"--gin.Stage.shuffled={column}")
        for column in ("keys", "learnt_keys")
    }
    baseline_run = runner.run_wikipedia_recipe("no_memory")
    controls = {
        "no_memory": evaluate_on_dev(baseline_run),
        "keys_shuffled": evaluate_on_dev(shuffled_runs["keys"]),
        "learnt_keys_shuffled": evaluate_on_dev(shuffled_runs["learnt_keys"]),
        "anchoring_off": evaluate_on_dev(run, "--no-anchoring"),
        "anchoring_off_learnt_keys_shuffled": evaluate_on_dev(shuffled_runs["learnt_keys"], "--no-anchoring"),
        "anchoring_off_names_shuffled": evaluate_on_dev(run, "--no-anchoring", "--shuffle", "names"),
    }
    evaluate_masked = functools.partial(
        run_tome, "eval", run / "phase2", "--task", "masked_mentions", "--data", runner.corpus
    )
    masked_results = {
        "read": evaluate_masked(),
        "values_shuffled": evaluate_masked("--shuffle", "values"),
        "no_rows": evaluate_masked("--no-memory"),
    }

    score, accuracy = scores["accuracy"], {name: control["accuracy"] for name, control in controls.items()}
    token_accuracy = {name: result["mention_token_accuracy"] for name, result in masked_results.items()}
    return {
        "score": score,
        "baseline": accuracy["no_memory"],
        "run": str(run),
        "seconds": total_seconds,
        "baseline_seconds": read_training_seconds(baseline_run),
        **{
            name: select_metric(scores, name) for name in ("accuracy", "top10_accuracy", "macro_accuracy", "answerable")
        },
        **{name: select_metric(control) for name, control in controls.items()},
        "masked_mentions": {
            name: {metric: select_metric(result, metric) for metric in ("mention_token_accuracy", "mention_accuracy")}
            for name, result in masked_results.items()
        },
        "meets_target": {
            "score": score >= MIN_ACCURACY[runner.hardware],
            "seconds": total_seconds and total_seconds <= MAX_SECONDS[runner.hardware],
            "twice_no_memory": score >= 2 * accuracy["no_memory"],
            "above_keys_shuffled": score >= max(accuracy["keys_shuffled"], accuracy["learnt_keys_shuffled"]) + 0.05,
            "anchoring_off": accuracy["anchoring_off"] >= 0.2,
            "inner_layer": token_accuracy["read"] >= 1.5 * token_accuracy["values_shuffled"],
        },
    }

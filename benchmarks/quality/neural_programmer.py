"""Trains Neural Programmer on the first random split of WikiTableQuestions and evaluates all development questions."""

from pathlib import Path

from benchmarks.quality.runner import ExperimentRunner, Json

MIN_ACCURACY, PUBLISHED_ACCURACY = 0.30, 0.342

_SEED_COUNT = 3
_UNREGULARIZED_SETTINGS = dict.fromkeys(
    (
        "Numerics.dropout",
        "NeuralProgrammer.recurrent_dropout",
        "NeuralProgrammer.word_dropout",
        "Optimizer.weight_decay",
    ),
    0.0,
)


def measure_neural_programmer(runner: ExperimentRunner) -> Json:
    train, dev = (
        runner.data_directory / f"wikitablequestions/wtq.tar.xz/data/random-split-1-{split}.tsv"
        for split in ("train", "dev")
    )

    def train_variant(name: str, settings: Json) -> Path:
        return runner.train_stage(f"programmer/{name}", ["reasoning/programmer_cpu"], settings | {"QUESTIONS": train})

    first, *others = runs = [train_variant(f"seed_{seed}", {"RANDOM_SEED": seed}) for seed in range(_SEED_COUNT)]
    rows = {
        run.name: runner.evaluate_run(run, "table_qa", dev)
        for run in [*runs, train_variant("unregularised", _UNREGULARIZED_SETTINGS)]
    }
    rows["ensemble"] = runner.evaluate_run(
        first, "table_qa", dev, *(f"--ensemble={other}" for other in others), name="ensemble"
    )
    score = rows[first.name]["accuracy"]
    return {
        "score": score,
        "baseline": rows["unregularised"]["accuracy"],
        "run": str(first),
        "published": PUBLISHED_ACCURACY,
        "models": rows,
        "meets_target": score >= MIN_ACCURACY,
    }

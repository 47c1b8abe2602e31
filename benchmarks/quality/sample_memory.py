"""Compares parsers with and without a sample memory on TOPv2, at 25 samples per intent and slot."""

from pathlib import Path

from benchmarks.commands import run_tome
from benchmarks.quality.runner import ExperimentRunner, Json, read_training_seconds

MIN_GAIN = 0.03

_GIN_FILES = {"memory": [], "none": ["memories/samples_none"], "appended": ["memories/samples_appended"]}
_STEP_OVERRIDES = {"appended": {"TRAIN_STEPS": 300}}  # its inputs are four times as long, so the cost is similar
# Most source-domain samples are short, and there are enough of them for more neighbors.
_SOURCE_DOMAIN_SETTINGS = {
    f"SampleMemory.{k}": v for k, v in {"tokens": 22, "symbols": 32, "neighbours": 1024, "renaming": 0.5}.items()
}


class ParsingExperiment:
    def __init__(self, runner: ExperimentRunner) -> None:
        self.runner, self.archive = runner, runner.data_directory / "topv2/topv2.tar.xz"
        self.samples = self.archive / "low_resource_splits/*_train_25spis.tsv"

    def _train_stage(self, name: str, variant: str, settings: Json) -> Path:
        return self.runner.train_stage(f"samples/{name}", ["memories/samples_cpu", *_GIN_FILES[variant]], settings)

    def train_variant(self, variant: str) -> Path:
        return self._train_stage(variant, variant, _STEP_OVERRIDES.get(variant, {}) | {"QUESTIONS": self.samples})

    def evaluate_on_domains(self, name: str, run: Path, *options: object) -> Json:
        def compute_result() -> Json:
            files = {domain: self.archive / f"{domain}_eval.tsv" for domain in ("reminder", "weather")}
            return {
                key: run_tome("eval", run, "--task", "semantic_parsing", "--data", file, *options)
                for key, file in files.items()
            }

        domains = self.runner.get_cached_result(f"samples/{name}", compute_result)
        return domains | {"mean": sum(scores["exact_match"] for scores in domains.values()) / len(domains)}

    def evaluate_variant(self, variant: str, retrieval: str | None = None) -> Json:
        run, options = self.train_variant(variant), ("--retrieval", retrieval) if retrieval else ()
        return self.evaluate_on_domains("_".join(filter(None, (variant, retrieval))), run, *options) | {
            "seconds": read_training_seconds(run)
        }

    def evaluate_domain_transfer(self) -> Json:
        """Trains on the six source domains, and supplies the target domains' samples only through the memory."""
        settings: Json = _SOURCE_DOMAIN_SETTINGS | {"QUESTIONS": self.archive / "*_train.tsv"}
        oracle = self._train_stage(
            "oracle", "memory", settings | {"TRAIN_STEPS": 100, "SampleMemory.retrieval": "oracle"}
        )
        settings |= {"TRAIN_STEPS": 400, "RANDOM_SEED": 1, "INITIAL_CHECKPOINT_PATH": oracle}
        return self.evaluate_on_domains(
            "untrained", self._train_stage("source", "memory", settings), "--samples", self.samples, "--only-samples"
        )


def measure_sample_memory(runner: ExperimentRunner) -> Json:
    experiment = ParsingExperiment(runner)
    rows = {variant: experiment.evaluate_variant(variant) for variant in _GIN_FILES}
    rows |= {
        retrieval: experiment.evaluate_variant("memory", retrieval) for retrieval in ("unchecked", "random", "oracle")
    }
    rows |= {
        "appended_by_input": experiment.evaluate_variant("appended", "first_pass"),
        "untrained": experiment.evaluate_domain_transfer(),
    }
    score, baseline = rows["memory"]["mean"], rows["none"]["mean"]
    run = str(experiment.train_variant("memory"))
    return {
        "score": score,
        "baseline": baseline,
        "run": run,
        "parsers": rows,
        "meets_target": score >= baseline + MIN_GAIN,
    }

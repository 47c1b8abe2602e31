"""Trains the linkers on Wikipedia's links, and evaluates them on held-out articles and ELEVANT's benchmarks."""

import functools
import time
from pathlib import Path
from typing import Any, get_args

from benchmarks.commands import run_tome
from benchmarks.quality.linking_data import split_articles
from benchmarks.quality.runner import ExperimentRunner, Json, read_training_seconds, select_metric
from tome import load_linker
from tome.jobs.linking.evaluation import predict_links
from tome.linking import Linker
from tome.projects.genre.predictor import Constraint
from tome.tasks.metrics.linking import LabelResolver, score_links
from tome.tasks.readers.links import read_links

MIN_GAIN = 0.05
BEST_LINKER = "cholan"  # on the development articles

_DISAMBIGUATION_ONLY_SETTINGS: Json = {"Stage.losses": {"disambiguation": 1.0}, "TRAIN_STEPS": 130}
_CHOLAN_ABLATIONS: dict[str, Json] = {
    "whole": {},
    "no_counts": {"Cholan.counts": False},
    # With counts, such short training ignores the text, so the text inputs are ablated without counts, as in the paper.
    "no_counts_or_sentence": {"Cholan.counts": False, "Cholan.sentence": False},
    "no_counts_or_description": {"Cholan.counts": False, "Cholan.description": False},
    "prior_alone": {"Cholan.source": "prior"},
    "bm25_alone": {"Cholan.source": "bm25"},
}
_BERT_ENTITY_ABLATIONS: dict[str, Json] = {
    "frozen_encoder": {"Optimizer.factors": {"backbone": 0.0}},
    "random_negatives": {"BertEntity.hard_negatives": 0},
}
_GENRE_DISAMBIGUATION_SETTINGS = {
    "Genre.mode": "disambiguation",
    "Genre.beams": 4,
    "TRAIN_STEPS": 120,
    "BATCH_SIZE": 16,
}
_MENTION_STRIDE = 8  # subsamples the held-out mentions for the GENRE ablations


class LinkingExperiment:
    def __init__(self, runner: ExperimentRunner) -> None:
        self.runner, directory = runner, runner.output_directory / "linking"
        self.benchmarks = sorted(runner.data_directory.glob("entity_linking/*.jsonl*"))
        split_articles(sorted(runner.data_directory.glob("enwiki_articles/*.xml.bz2")), self.benchmarks, directory)
        self.corpus, self.held_out = directory / "corpus", directory / "test.jsonl"
        tokenizer = "sentence-transformers/all-MiniLM-L6-v2"  # any tokenizer works; naming one avoids training it
        run_tome("prepare", directory / "train.jsonl", "--out", self.corpus, "--tokenizer", tokenizer)

    def train_linker(self, model_type: str, variant: str | None = None, settings: Json | None = None) -> Path:
        name = "_".join(filter(None, (model_type, variant)))
        return self.runner.train_stage(
            f"linking/{name}", [f"linkers/{model_type}_cpu"], (settings or {}) | {"CORPUS": self.corpus}
        )

    def evaluate_named_linker(self, name: str) -> Json:
        """Returns the scores of the linker `name` on every test set, training it if necessary."""
        if name in ("top_prior", "default"):
            return self._score_linker(load_linker(catalogue=self.corpus, top_prior=name == "top_prior"))
        run = self.train_linker(name)
        return self.runner.get_cached_result(
            f"linking/{name}", lambda: self._score_linker(load_linker(run)) | {"seconds": read_training_seconds(run)}
        )

    def _score_linker(self, linker: Linker) -> Json:
        datasets = {file.name.partition(".")[0]: read_links(file) for file in (self.held_out, *self.benchmarks)}
        documents, start = [document for dataset in datasets.values() for document in dataset], time.perf_counter()
        links = dict(zip(documents, predict_links(linker, documents), strict=True))
        row: Json = {"words_per_second": sum(len(d.text.split()) for d in documents) / (time.perf_counter() - start)}
        datasets |= {
            "held_out": datasets.pop("test"),
            "benchmarks": [d for dataset in datasets.values() for d in dataset],
        }
        for name, dataset in datasets.items():
            scores = score_links(linker, dataset, [links[document] for document in dataset])
            row[name] = scores.metrics | {"f1_interval": scores.intervals["f1"]}
        return row

    def _evaluate_held_out(self, run: Path, name: str, *options: str) -> Json:
        def compute_result() -> Json:
            scores = run_tome("eval", run, "--task", "entity_linking", "--data", self.held_out, *options)
            return select_metric(scores, name) | {"candidate_recall": scores["candidate_recall"]}

        return self.runner.get_cached_result(f"linking/{run.name}_{name}", compute_result)

    def run_cholan_ablations(self) -> Json:
        """Measures accuracy on gold spans, which does not depend on the tagger."""
        runs = {
            name: self.train_linker("cholan", name, _DISAMBIGUATION_ONLY_SETTINGS | settings)
            for name, settings in _CHOLAN_ABLATIONS.items()
        }
        accuracy = {name: self._evaluate_held_out(run, "recall", "--gold-spans") for name, run in runs.items()}
        return accuracy | {"top_prior": self._evaluate_held_out(self.corpus, "recall", "--gold-spans", "--top-prior")}

    def run_bert_entity_ablations(self) -> Json:
        runs = {
            name: self.train_linker("bert_entity", name, settings) for name, settings in _BERT_ENTITY_ABLATIONS.items()
        }
        return {name: self._evaluate_held_out(run, "f1") for name, run in runs.items()}

    def run_genre_ablations(self) -> Json:
        """Measures accuracy and the fraction of valid names per constraint, on gold spans of known entities."""
        run = self.train_linker("genre", "disambiguation", _GENRE_DISAMBIGUATION_SETTINGS)

        def compute_result() -> Json:
            linker: Any = load_linker(run)
            key, documents = LabelResolver(linker.catalog), read_links(self.held_out)
            mentions = [(d.text, label) for d in documents for label in d.labels if key(label)][::_MENTION_STRIDE]
            name = functools.partial(
                linker.generate_entity_names, [text for text, _ in mentions], [m[:2] for _, m in mentions]
            )
            results: Json = {"mentions": len(mentions)}
            for constraint in get_args(Constraint):
                entities = linker.catalog.get_entities(
                    generated_name or "" for generated_name in name(constraint)
                ).tolist()
                correct_count = sum(entity in key(label) for entity, (_, label) in zip(entities, mentions, strict=True))
                results[constraint] = {
                    "accuracy": correct_count / len(mentions),
                    "valid": sum(map(bool, entities)) / len(mentions),
                }
            return results

        return self.runner.get_cached_result("linking/genre_constraints", compute_result)


def measure_linkers(runner: ExperimentRunner) -> Json:
    experiment = LinkingExperiment(runner)
    rows = {
        name: experiment.evaluate_named_linker(name)
        for name in ("top_prior", "default", "cholan", "bert_entity", "genre")
    }
    gains = {
        dataset_name: rows[BEST_LINKER][dataset_name]["f1"] - rows["top_prior"][dataset_name]["f1"]
        for dataset_name in ("held_out", "benchmarks")
    }
    return {
        "score": rows[BEST_LINKER]["benchmarks"]["f1"],
        "baseline": rows["top_prior"]["benchmarks"]["f1"],
        "run": str(experiment.train_linker(BEST_LINKER)),
        "linkers": rows,
        "ablations": {
            "cholan": experiment.run_cholan_ablations(),
            "bert_entity": experiment.run_bert_entity_ablations(),
            "genre": experiment.run_genre_ablations(),
        },
        "meets_target": {dataset_name: gain >= MIN_GAIN for dataset_name, gain in gains.items()},
    }

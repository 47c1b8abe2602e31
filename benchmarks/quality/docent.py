"""Trains DOCENT on Wikipedia articles about films and evaluates it on the tag genome survey."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

from benchmarks.commands import run_tome
from benchmarks.quality.linking_data import read_articles
from benchmarks.quality.runner import ExperimentRunner, Json, read_training_seconds
from tome.api.models import load
from tome.projects.docent.dataset import read_known_tags
from tome.projects.docent.metrics import TagScorer, score_tags, select_held_out_pairs
from tome.projects.docent.predictor import DocentPredictor
from tome.tasks.holdout import Holdout, HoldoutSplit
from tome.tasks.tfidf import TfIdf, extract_terms

BEST_VARIANT = "hybrid"
_HOLDOUT = Holdout(validation=0.1, test=0.25)  # that of memories/docent_tags.gin
_VARIANTS = {"dual": ["memories/docent_dual"], "hybrid": [], "full": []}


class FilmExperiment:
    def __init__(self, runner: ExperimentRunner) -> None:
        self.runner, self.survey = runner, runner.data_directory / "movielens/mainanswers.txt.xz"
        self.corpus, file = runner.output_directory / "docent/corpus", runner.output_directory / "docent/films.jsonl"
        if not file.exists():
            with (runner.data_directory / "movielens/movie_to_article.tsv").open() as table:
                titles = {row["page"]: row["title"] for row in csv.DictReader(table, dialect="excel-tab")}
            dumps = [
                *sorted(runner.data_directory.glob("enwiki_articles/*.bz2")),
                runner.data_directory / "movielens/film_articles.xml.bz2",
            ]
            texts = {titles[article.title]: article.text for article in read_articles(dumps, titles)}
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("".join(json.dumps({"title": title, "text": text}) + "\n" for title, text in texts.items()))
        self.texts = {record["title"]: record["text"] for record in map(json.loads, file.read_text().splitlines())}
        run_tome("prepare", file, "--out", self.corpus, "--tokenizer", "sentence-transformers/all-MiniLM-L6-v2")

    def train_variant(self, name: str) -> Path:
        """Pretrains and fine-tunes the variant `name`. "averaged" keeps the initial vectors and is only fine-tuned."""
        files, settings = ["memories/docent_cpu", *_VARIANTS.get(name, _VARIANTS["dual"])], {"CORPUS": self.corpus}
        frozen_settings = {"TRAIN_STEPS": 1, "Optimizer.learning_rate": 0.0}
        pretrained = self.runner.train_stage(
            f"docent/{name}", files, settings | (frozen_settings if name == "averaged" else {"Docent.variant": name})
        )
        paths = {"INITIAL_CHECKPOINT_PATH": pretrained, "QUESTIONS": self.survey}
        return self.runner.train_stage(f"docent/{name}_tags", [*files, "memories/docent_tags"], settings | paths)

    def evaluate_scorer(self, scorer: TagScorer, split: HoldoutSplit = "test") -> Json:
        names = list(self.texts)
        scores = score_tags(
            scorer, names, select_held_out_pairs(read_known_tags(str(self.survey), names), _HOLDOUT, split)
        )
        return scores.metrics | {"pairs": scores.example_count, "intervals": scores.intervals}

    def evaluate_tfidf(self, split: HoldoutSplit = "test") -> Json:
        index = TfIdf(map(extract_terms, self.texts.values()))
        return self.evaluate_scorer(
            lambda tags: np.array([index.compute_similarities(extract_terms(tag)) for tag in tags]), split
        )

    def evaluate_tag_prior(self, split: HoldoutSplit = "test") -> Json:
        """Evaluates the baseline that scores a tag by its training frequency, ignoring the film."""
        (train,) = select_held_out_pairs(
            read_known_tags(str(self.survey), list(self.texts)), _HOLDOUT, "train"
        ).values()

        def compute_prior(tags: Sequence[str]) -> np.ndarray:
            votes = ([judgment.applies for judgment in train if judgment.tag == tag] for tag in tags)
            return np.array([[(sum(tag_votes) + 1) / (len(tag_votes) + 2)] * len(self.texts) for tag_votes in votes])

        return self.evaluate_scorer(compute_prior, split)

    def evaluate_variant(self, name: str, split: HoldoutSplit = "test") -> Json:
        run = self.train_variant(name)
        stage_seconds = [read_training_seconds(stage) for stage in (run.with_name(name), run)]
        return self.evaluate_scorer(cast(DocentPredictor, load(run)).compute_tag_logits, split) | {
            "seconds": sum(filter(None, stage_seconds))
        }


def measure_docent(runner: ExperimentRunner) -> Json:
    experiment = FilmExperiment(runner)
    rows = {"tfidf": experiment.evaluate_tfidf(), "tag_prior": experiment.evaluate_tag_prior()}
    rows |= {name: experiment.evaluate_variant(name) for name in ("averaged", *_VARIANTS)}
    splits = ("held_out_entities_map", "held_out_tags_map")
    score, baseline = (sum(rows[name][split] for split in splits) / 2 for name in (BEST_VARIANT, "tfidf"))
    is_above = {split: rows[BEST_VARIANT][split] > rows["tfidf"][split] for split in splits}
    return {
        "score": score,
        "baseline": baseline,
        "run": str(experiment.train_variant(BEST_VARIANT)),
        "models": rows,
        "meets_target": is_above,
    }

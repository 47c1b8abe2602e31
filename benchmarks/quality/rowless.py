"""Evaluates row-less Universal Schema on two graphs, on text patterns and on a mention memory."""

import lzma
from collections import Counter
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

from benchmarks.commands import run_tome
from benchmarks.quality import ablations
from benchmarks.quality.graphs import GRAPHS, HIDES_PAIR, TREX_SPLIT, prepare_trex, write_facts
from benchmarks.quality.runner import ExperimentRunner, Json, read_training_seconds
from tome import Memory
from tome.checkpoints.checkpoint import Checkpoint
from tome.projects.reasoning.facts import Fact, read_facts, read_labeled_facts
from tome.projects.reasoning.graph import Indices
from tome.projects.rowless.matrix import FactMatrix
from tome.projects.rowless.model import Aggregation, RowlessConfig
from tome.projects.rowless.predictor import RowlessPredictor
from tome.tasks.holdout import Holdout

MIN_RETAINED_MRR_RATIO = 0.9

_UNSEEN_HOLDOUT = Holdout(validation=0.0, test=0.25)
_GIN_FILES = {"fb15k237": [], "nell995_v4": ["reasoning/rowless_small"]}
_TYPE_RELATIONS = (
    "/people/person/profession",
    "/people/person/nationality",
    "/people/person/gender",
    "/film/film/genre",
)


class _SeenCandidatePredictor(RowlessPredictor):
    """Excludes held-out entities from the candidates, because a model trained without them cannot predict them."""

    def score_cells(self, matrix: FactMatrix, rows: Indices, columns: Indices) -> np.ndarray:
        is_held_out = [_is_unseen(matrix.columns[column].other) for column in columns]
        return np.where(is_held_out, -np.inf, super().score_cells(matrix, rows, columns))


def _load_predictor(predictor_class: type[RowlessPredictor], run: Path, facts: Path | None = None) -> RowlessPredictor:
    checkpoint = Checkpoint.open(run)
    return predictor_class(checkpoint, checkpoint.parse_config(RowlessConfig), facts=facts)


def _is_unseen(entity: str) -> bool:
    return _UNSEEN_HOLDOUT.get_split(entity) == "test"


def _train_on_graph(runner: ExperimentRunner, graph: str, name: str, settings: Json) -> Path:
    settings = {"FACTS": runner.data_directory / graph / "train.txt.xz", "Holdout.validation": 0.0} | settings
    settings |= {"Rowless.hides_pair": HIDES_PAIR[graph]}
    return runner.train_stage(f"rowless/{graph}/{name}", ["reasoning/rowless", *_GIN_FILES[graph]], settings)


def _evaluate_new_entities(runner: ExperimentRunner, graph: str) -> Json:
    """Withholds every fact of the held-out entities from training, and supplies those facts at evaluation time."""
    train, claims = (
        runner.data_directory / graph / "train.txt.xz",
        read_labeled_facts(runner.data_directory / graph / "valid.txt.xz"),
    )
    remaining_facts = (fact for fact in read_facts(train) if not (_is_unseen(fact.head) or _is_unseen(fact.tail)))
    without = _train_on_graph(
        runner,
        graph,
        "newcomers",
        {"FACTS": write_facts(runner.output_directory / f"rowless/{graph}/others.tsv", remaining_facts)},
    )
    queries = {fact: True for fact in claims if _is_unseen(fact.head) != _is_unseen(fact.tail)}
    seen, unseen = (
        _load_predictor(_SeenCandidatePredictor, run, facts=train)
        .rank_facts(queries, _UNSEEN_HOLDOUT)
        .metrics["mrr_unseen_rows"]
        for run in (_train_on_graph(runner, graph, "attention", {}), without)
    )
    return {"seen": seen, "unseen": unseen, "kept": unseen / seen}


def _evaluate_aggregation(runner: ExperimentRunner, graph: str, aggregation: str) -> Json:
    """Trains one model on all rows and one without the held-out quarter, and evaluates both on that quarter."""

    def train_and_evaluate(name: str, test: float) -> tuple[Path, Json]:
        run = _train_on_graph(runner, graph, name, {"Rowless.aggregation": aggregation, "Holdout.test": test})

        def compute_result() -> Json:
            claims = read_labeled_facts(runner.data_directory / graph / "valid.txt.xz")
            scores = _load_predictor(RowlessPredictor, run).rank_facts(claims, _UNSEEN_HOLDOUT)
            return scores.metrics | {"intervals": scores.intervals}

        return run, runner.get_cached_result(f"rowless/{graph}/{name}", compute_result)

    run, full_scores = train_and_evaluate(aggregation, 0.0)
    row = {name: full_scores[name] for name in ("mrr", "hits_at_10", "chance_mrr", "coverage")}
    if aggregation in ("explicit", "attention"):
        _, without = train_and_evaluate(f"{aggregation}_unseen", _UNSEEN_HOLDOUT.test)
        seen, unseen, chance = (
            full_scores["mrr_unseen_rows"],
            without["mrr_unseen_rows"],
            without["chance_mrr_unseen_rows"],
        )
        row["quarter"] = {"seen": seen, "unseen": unseen, "chance": chance, "kept": unseen / seen}
    return row | {"interval": full_scores["intervals"]["mrr"], "run": str(run), "seconds": read_training_seconds(run)}


def measure_rowless(runner: ExperimentRunner) -> Json:
    graphs = {
        graph: {aggregation: _evaluate_aggregation(runner, graph, aggregation) for aggregation in get_args(Aggregation)}
        for graph in GRAPHS
    }
    attention, mean = (graphs[GRAPHS[0]][aggregation] for aggregation in ("attention", "mean_pool"))
    meets_target = all(
        rows["attention"]["mrr"] > rows["mean_pool"]["mrr"]
        and rows["attention"]["quarter"]["kept"] >= MIN_RETAINED_MRR_RATIO
        and rows["explicit"]["quarter"]["unseen"] <= 1.1 * rows["explicit"]["quarter"]["chance"]
        for rows in graphs.values()
    )
    new = {
        graph: runner.get_cached_result(f"rowless/{graph}/newcomers", partial(_evaluate_new_entities, runner, graph))
        for graph in GRAPHS
    }
    scores = {"score": attention["mrr"], "baseline": mean["mrr"], "run": attention["run"]}
    return scores | {"graphs": graphs, "newcomers": new, "meets_target": meets_target}


def measure_text_patterns(runner: ExperimentRunner) -> Json:
    """Predicts the relation of each held-out T-REx pair from the words between its subject and object."""
    (facts, sentences), corpus = prepare_trex(runner), runner.output_directory / "trex/corpus"
    run_tome("prepare", sentences, "--no-titles", "--out", corpus)
    train_facts = [fact for fact in facts if TREX_SPLIT.get_split(fact.head) != "test"]
    test_facts = [fact for fact in facts if TREX_SPLIT.get_split(fact.head) == "test"]
    queries = write_facts(
        runner.output_directory / "trex/asked.tsv", (fact._replace(relation="?") for fact in test_facts)
    )
    settings = {"FACTS": write_facts(runner.output_directory / "trex/known.tsv", train_facts), "CORPUS": corpus}
    rows = {}
    for name, extra_files in {"table": [], "lstm": ["reasoning/rowless_lstm"]}.items():
        run = runner.train_stage(
            f"rowless/trex/{name}", ["reasoning/rowless", "reasoning/rowless_pairs", *extra_files], settings
        )
        predictions = [prediction["facts"] for prediction in run_tome("predict", run, "--data", queries)["predictions"]]
        correct_count = sum(
            bool(predicted_facts) and predicted_facts[0]["relation"] == fact.relation
            for predicted_facts, fact in zip(predictions, test_facts, strict=True)
        )
        rows[name] = {
            "accuracy": correct_count / len(test_facts),
            "coverage": sum(map(bool, predictions)) / len(test_facts),
            "seconds": read_training_seconds(run),
        }
    majority_relation = Counter(fact.relation for fact in train_facts).most_common(1)[0][0]
    majority = sum(fact.relation == majority_relation for fact in test_facts) / len(test_facts)
    scores = {"score": rows["lstm"]["accuracy"], "baseline": rows["table"]["accuracy"], "run": str(run)}
    return scores | {"examples": len(test_facts), "majority": majority, "patterns": rows}


def measure_mention_typing(runner: ExperimentRunner) -> Json:
    """Predicts Freebase professions, nationalities, genders and genres of held-out entities from their mentions."""
    memory = Memory.open(ablations.run_short_recipe(runner, "short"))
    with lzma.open(runner.data_directory / "fb15k237/entity2text.txt.xz", "rt") as lines:
        names = dict(line.rstrip("\n").split("\t") for line in lines)
    mentioned = {*memory.catalogue.names(memory.entities(memory.live_rows())).to_pylist()}
    facts = {
        Fact(names[head], relation, names[tail])
        for head, relation, tail in read_facts(runner.data_directory / "fb15k237/train.txt.xz")
        if relation in _TYPE_RELATIONS and names[head] in mentioned
    }
    train_facts, test_facts = (
        write_facts(
            runner.output_directory / f"rowless/mentions/{split}.tsv",
            sorted(f for f in facts if _UNSEEN_HOLDOUT.get_split(f.head) == split),
        )
        for split in ("train", "test")
    )
    runs = {
        aggregation: runner.train_stage(
            f"rowless/mentions/{aggregation}",
            ["reasoning/rowless", "reasoning/rowless_mentions"],
            {"FACTS": train_facts, "MEMORY": memory.directory, "Rowless.aggregation": aggregation},
        )
        for aggregation in ("attention", "mean_pool")
    }
    rows = {aggregation: runner.evaluate_run(run, "entity_typing", test_facts) for aggregation, run in runs.items()}
    return {
        "score": rows["attention"]["map"],
        "baseline": rows["attention"]["chance_map"],
        "run": str(runs["attention"]),
        "models": rows,
    }

"""Compares KGLM with the same LSTM without a graph, on Re-DocRED and T-REx."""

import json
import shutil
from pathlib import Path

from benchmarks.commands import run_tome
from benchmarks.growth import write_records
from benchmarks.quality.graphs import TREX_SPLIT, prepare_trex, write_facts
from benchmarks.quality.runner import ExperimentRunner, Json
from tome.io.file_sets import read_items
from tome.io.records import parse_records
from tome.projects.kglm.dataset import select_text_split
from tome.projects.reasoning.linked_text import read_linked_texts
from tome.tasks.holdout import Holdout

_PERPLEXITY_METRIC, _BIRTHPLACE_RELATION = "unknown_penalised_perplexity", "P19"
_MODELS: dict[str, tuple[list[str], Json]] = {
    "kglm": ([], {}),
    "aliases": ([], {"Kglm.graph": "aliases"}),
    "lstm": (["reasoning/kglm_no_graph"], {}),
}


def _train_and_evaluate(
    runner: ExperimentRunner, corpus: str, name: str, files: list[str], settings: Json
) -> tuple[Path, Json]:
    extra_files, model_settings = _MODELS[name]
    run = runner.train_stage(
        f"kglm/{corpus}/{name}", ["reasoning/kglm_cpu", *files, *extra_files], settings | model_settings
    )
    return run, runner.evaluate_run(run, "language_modelling", settings["QUESTIONS"], "--split=test") | {
        "run": str(run)
    }


def evaluate_on_redocred(runner: ExperimentRunner, name: str) -> Json:
    documents = runner.data_directory / "redocred/dev_revised.json.xz"
    settings = {"QUESTIONS": documents, "Holdout.validation": 0.1, "Holdout.test": 0.1}
    run, scores = _train_and_evaluate(runner, "redocred", name, [], settings)
    # Strip the annotations, so that the graph lacks the facts that only the test texts provide.
    texts = select_text_split(read_linked_texts(documents), Holdout(0.1, 0.1), "test")
    unannotated_file = write_records(
        run.parent / "bare.jsonl", ({"title": text.title, "tokens": text.words} for text in texts)
    )
    return scores | {
        "without_their_facts": runner.evaluate_run(run, "language_modelling", unannotated_file, name="bare")[
            _PERPLEXITY_METRIC
        ]
    }


def evaluate_on_trex(runner: ExperimentRunner, name: str) -> Json:
    facts, sentences = prepare_trex(runner)
    settings: Json = {"QUESTIONS": sentences, "FACTS": write_facts(runner.output_directory / "trex/facts.tsv", facts)}
    settings |= {f"Holdout.{split}": fraction for split, fraction in vars(TREX_SPLIT).items()}
    run, scores = _train_and_evaluate(runner, "trex", name, ["reasoning/kglm_sentences"], settings)
    completion = runner.evaluate_run(run, "fact_completion", _write_held_out_facts(runner), name="completion")
    scores["completion"] = {key: completion[key] for key in ("examples", "top_1_accuracy", "top_5_accuracy")}
    return scores | (
        {"edits": runner.get_cached_result("kglm/trex/edits", lambda: _measure_fact_edits(runner, run))}
        if name == "kglm"
        else {}
    )


def _write_held_out_facts(runner: ExperimentRunner) -> Path:
    """Writes the LAMA records whose subjects appear in no training sentence."""
    records = [
        record
        for _, record in read_items(runner.data_directory / "lama_trex/TREx.tar.xz/TREx/*", parse_records, "facts")
    ]
    tails = {record["obj_label"] for record in records}
    shutil.copyfile(
        runner.data_directory / "lama_trex/relations.jsonl", runner.output_directory / "trex/relations.jsonl"
    )
    held_out = (
        record
        for record in records
        if TREX_SPLIT.get_split(record["sub_label"]) == "test" and record["sub_label"] not in tails
    )
    return write_records(runner.output_directory / "trex/held_out.jsonl", held_out)


def _measure_fact_edits(runner: ExperimentRunner, run: Path) -> Json:
    """Replaces each held-out birthplace with a different one, and measures completions without retraining."""
    records = [
        record
        for record in map(json.loads, _write_held_out_facts(runner).read_text().splitlines())
        if record["predicate_id"] == _BIRTHPLACE_RELATION
    ]
    old, birthplaces = [record["obj_label"] for record in records], sorted({record["obj_label"] for record in records})
    new = [birthplaces[birthplaces.index(birthplace) - 1] for birthplace in old]
    edits = write_facts(
        runner.output_directory / "trex/edits.tsv",
        (
            (record["sub_label"], _BIRTHPLACE_RELATION, birthplace)
            for record, birthplace in zip(records, new, strict=True)
        ),
    )
    prefix_file = write_records(
        runner.output_directory / "trex/prefixes.jsonl",
        ({"text": f"{record['sub_label']} was born in"} for record in records),
    )

    def compute_accuracy(birthplaces: list[str], *options: object) -> float:
        predictions = run_tome("predict", run, "--data", prefix_file, *options)["predictions"]
        return sum(
            record["words"][0]["word"] == birthplace
            for record, birthplace in zip(predictions, birthplaces, strict=True)
        ) / len(birthplaces)

    return {
        "examples": len(records),
        "old_before": compute_accuracy(old),
        "new_before": compute_accuracy(new),
        "old_after": compute_accuracy(old, "--facts", edits),
        "new_after": compute_accuracy(new, "--facts", edits),
    }


def measure_kglm(runner: ExperimentRunner) -> Json:
    corpora = {
        "redocred": {name: evaluate_on_redocred(runner, name) for name in _MODELS},
        "lama_trex": {name: evaluate_on_trex(runner, name) for name in ("kglm", "lstm")},
    }
    kglm, lstm = (corpora["redocred"][name] for name in ("kglm", "lstm"))
    meets_target = all(rows["kglm"][_PERPLEXITY_METRIC] < rows["lstm"][_PERPLEXITY_METRIC] for rows in corpora.values())
    edits = corpora["lama_trex"]["kglm"]["edits"]
    meets_target &= edits["new_after"] > max(edits["new_before"], edits["old_after"])
    return {
        "score": kglm[_PERPLEXITY_METRIC],
        "baseline": lstm[_PERPLEXITY_METRIC],
        "run": kglm["run"],
        "corpora": corpora,
        "meets_target": meets_target,
    }

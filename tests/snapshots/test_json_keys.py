"""The keys that commands print with `--json`, and those of the manifests that they write."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from tests.commands import run_tome, write_jsonl
from tests.reliability.samples import SAMPLE_VERSION_DIRECTORIES
from tests.snapshots.key_paths import list_key_paths

QUESTION = "Where was Ilse Varn born?"
MODELS_DIRECTORY = SAMPLE_VERSION_DIRECTORIES[0] / "models"
INPUTS = MODELS_DIRECTORY / "inputs"
PHASE1 = "--gin_file=phase1.gin --gin.CORPUS=run/corpus"
COMMANDS = {
    "prepare": "prepare documents.jsonl --out out --workers 1",
    "supported": "supported run/corpus --questions questions.jsonl --out out.jsonl",
    "link": "link notes --catalogue run/corpus --out out.jsonl",
    "verify": "verify run/memory",
    "export": "export run --out out",
    "export_huggingface": "export run --format huggingface --out out",
    "train": f"train {PHASE1} --gin.MODEL_DIR=run/phase1",
    "ask": "ask run --file questions.jsonl",
    "predict": "predict run --data questions.jsonl",
    "predict_to_file": "predict run --data questions.jsonl --out out.jsonl",
    "eval": "eval run --task entity_qa --data questions.jsonl",
    "eval_entity_linking": "eval run/corpus --task entity_linking --data documents.jsonl",
    "memory_info": "memory info run",
    "memory_list": "memory list run",
    "memory_add": "memory add run notes --link",
    "memory_sync": "memory sync run notes --link",
    "memory_remove": "memory remove run --row 0",
    "memory_compact": "memory compact run",
    "memory_subset": "memory subset run --rows 4 --out out",
    "memory_compress": "memory compress run --out out",
    "memory_export": "memory export run --out out.parquet",
    "launch_local": f"launch local --processes 2 --dry_run --json -- train {PHASE1} --gin.MODEL_DIR=out",
}
SLOW_COMMANDS = {
    "train_dry_run": f"train {PHASE1} --gin.MODEL_DIR=out --dry_run",
    "memory_build": "memory build run/phase1 --corpus run/corpus --out out",
    **{
        f"eval_{model_type}": f"eval {MODELS_DIRECTORY}/{model_type}/stage --task {task} --data {data}"
        for model_type, task, data in (
            ("rowless", "fact_ranking", "facts.tsv"),
            ("path_rnn", "fact_ranking", "facts.tsv"),
            ("kglm", "language_modelling", "documents.jsonl"),
            ("neural_programmer", "table_qa", INPUTS / "table_questions.jsonl"),
            ("sample_memory", "semantic_parsing", INPUTS / "pairs.tsv"),
        )
    },
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    directory = shutil.copytree(SAMPLE_VERSION_DIRECTORIES[-1], tmp_path / "sample")
    write_jsonl(directory / "questions.jsonl", [{"question": QUESTION, "answers": ["Tormouth"]}])
    (directory / "facts.tsv").write_text((INPUTS / "facts.tsv").read_text().splitlines()[0])
    (directory / "notes").mkdir()
    (directory / "notes/note.txt").write_text("Ilse Varn met Odo Pell in Tormouth.")
    monkeypatch.chdir(directory)
    return directory


@pytest.mark.parametrize("name", [*COMMANDS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_COMMANDS)])
def test_command_keeps_json_keys(name, working_directory, assert_snapshot):
    keys = {"result": list_key_paths(run_tome(*(COMMANDS | SLOW_COMMANDS)[name].split()))}
    if (manifest := working_directory / "out/manifest.json").exists():
        keys["manifest"] = list_key_paths(json.loads(manifest.read_text()))
    assert_snapshot(f"json/{name}", keys)


def test_parquet_round_trip_keeps_column_names_and_json_keys(assert_snapshot):
    run_tome("memory", "export", "run", "--out", "rows.parquet")
    result = run_tome("memory", "import", "rows.parquet", "--out", "out")
    assert_snapshot("json/memory_import", {"columns": pq.read_schema("rows.parquet").names, "result": sorted(result)})

"""Runs the notebook, and the script of the Python guide at a small size."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.commands import read_jsonl, write_jsonl
from tests.test_docs import ROOT, read_code_blocks

pytestmark = pytest.mark.slow


def test_notebook_runs(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    notebook = nbclient.execute(nbformat.read(ROOT / "examples/pipeline.ipynb", 4), cwd=tmp_path, timeout=600)
    results = [
        x.data["text/plain"]
        for cell in notebook.cells
        for x in cell.get("outputs", ())
        if x.output_type == "execute_result"
    ]
    assert results[-2] == "'Aldor: Aldor was born in Ashford.'"
    assert (tmp_path / "bundle/README.md").exists()


def test_guide_runs_with_a_small_modernbert(world, small_corpus, tmp_path, monkeypatch):
    from tests.interop.test_huggingface import save_random_model

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    model_directory = Path("answerdotai/ModernBERT-base")  # a local directory takes precedence over the Hub
    save_random_model(
        model_directory,
        "modernbert",
        small_corpus.tokenizer.vocab_size,
        num_hidden_layers=4,
        max_position_embeddings=128,
    )
    (model_directory / "tokenizer.json").write_bytes(small_corpus.tokenizer.to_bytes())
    Path("recipes").mkdir()
    Path("recipes/smoke.gin").write_text(
        "include 'gin/recipes/smoke.gin'\nphase2/TRAIN_STEPS = 0\nLoop.eval_batches = 0\n"
        "Optimizer.factors = {'backbone': 0}\n"
    )
    pyarrow.parquet.write_table(pa.Table.from_pylist(read_jsonl(world / "articles.jsonl")), "articles.parquet")
    questions = read_jsonl(world / "questions.jsonl")
    write_jsonl(Path("train.jsonl"), questions[4:])
    write_jsonl(Path("dev.jsonl"), questions[:4])

    blocks = read_code_blocks(ROOT / "docs/guides/python.md", "python")
    assert len(blocks[0].splitlines()) < 30
    exec("\n".join(blocks), namespace := {"__name__": "__main__"})

    reader = namespace["tome"].load("bundle").config.reader
    assert (reader.layout, reader.key_width, reader.backbone.layers) == ("tome2", 32, 4)
    client = mlflow.MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("tome").experiment_id])
    assert {run.info.run_name for run in runs if "train/loss" in run.data.metrics} == {"run/phase1", "run/qa"}

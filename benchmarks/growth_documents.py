"""The growth workloads for plain documents: indexing, open question answering, serving and synchronization."""

import json
import shutil
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import httpx2

import tome
from benchmarks.commands import run_tome
from benchmarks.growth_timing import Operations, create_command_operation, write_records
from benchmarks.quality.runner import build_gin_flags
from tests.open_qa_models import write_random_model
from tome.api.serving import Server
from tome.jobs.synthetic_corpus import SyntheticCorpus
from tome.text.tokenizer import Tokenizer

_ALWAYS_ANSWER = "--min-probability=0"  # a model with random weights would abstain


def _write_documents(directory: Path, region_count: int) -> list[dict]:
    """Writes 16 Markdown files per region to the new `directory`, and returns questions about them."""
    batch = SyntheticCorpus(0).generate_batch(region_count)
    directory.mkdir()
    for index, article in enumerate(batch.articles):
        (directory / f"{index}.md").write_text(f"# {article['title']}\n\n{article['text']}\n")
    return batch.questions


def _post_questions(run: Path, questions: Sequence[str]) -> None:
    """Starts a server on a loopback port and sends it one request per question."""
    with Server(run) as server, httpx2.Client(base_url=server.url, timeout=None, trust_env=False) as client:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            for question in questions:
                client.post("api/ask", json={"question": question}).raise_for_status()
        finally:
            server.shutdown()


def generate_index_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields operations on `size` times 160 documents, or on `size` times 4 questions about 160 documents."""
    tokenizer = Tokenizer.from_bytes((run / "phase1/tokenizer.json").read_bytes())
    model = write_random_model(output_directory / "model", tokenizer)
    model_flags = [f"--{role}={model}" for role in ("encoder", "reader", "reranker")]
    small, scaled = output_directory / "small_index", output_directory / "scaled_index"
    records = _write_documents(output_directory / "small", 10)[: 4 * size]
    _write_documents(output_directory / "scaled", 10 * size)
    file, questions = write_records(output_directory / "questions.jsonl", records), [x["question"] for x in records]

    yield create_command_operation("index", output_directory / "scaled", "--out", scaled, *model_flags)
    yield create_command_operation("ask", scaled, questions[0], _ALWAYS_ANSWER, label="by documents")
    within = [str(path) for path in sorted((output_directory / "scaled").iterdir())[::2]]
    yield "ask within", partial(tome.load(scaled, min_probability=0).ask, questions[0], within=within)
    yield "serve, by documents", partial(_post_questions, scaled, questions[:1])
    yield create_command_operation("export", scaled, "--out", output_directory / "bundle")
    yield create_command_operation("verify", scaled)

    run_tome("index", output_directory / "small", "--out", small, *model_flags)
    yield create_command_operation("ask", small, "--file", file, _ALWAYS_ANSWER, label="--file")
    yield create_command_operation("eval", small, "--task", "open_qa", "--data", file, _ALWAYS_ANSWER)
    yield create_command_operation("predict", small, "--data", file, "--out", output_directory / "predicted.jsonl")
    yield "serve, by questions", partial(_post_questions, small, questions)
    settings = {"QUESTIONS": file, "MODEL_DIR": output_directory / "tuned", "TRAIN_STEPS": 2, "BATCH_SIZE": 2}
    settings |= {"MEMORY": small / "memory", "INITIAL_CHECKPOINT_PATH": small, "Budget.tokens": 96}
    yield create_command_operation("train", "--gin_file=runs/reader.gin", *build_gin_flags(settings))


def generate_sync_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields operations of the demo's model on `size` times 160 files, or on `size` times 20 requests."""
    memory, documents = shutil.copytree(run / "memory", output_directory / "memory"), output_directory / "documents"
    _write_documents(documents, 10 * size)
    sync_arguments = "memory", "sync", memory, documents, "--link"
    yield create_command_operation(*sync_arguments, label="of new files")
    yield create_command_operation(*sync_arguments, label="of unchanged files")
    files = sorted(documents.iterdir())
    for changed, deleted in zip(files[::4], files[1::4], strict=True):
        changed.write_text(f"{changed.read_text()}\nThis page was revised.\n")
        deleted.unlink()
    yield create_command_operation(*sync_arguments, label="of changed files")
    lines = (run / "data/questions.jsonl").read_text().splitlines()[: 20 * size]
    yield "serve", partial(_post_questions, run, [json.loads(line)["question"] for line in lines])

"""The workloads that time the pipeline's commands and Python entry points at two input sizes."""

import importlib.util
import io
import itertools
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization

import tome as api
from benchmarks.growth_documents import generate_index_operations, generate_sync_operations
from benchmarks.growth_timing import (
    Operations,
    create_command_operation,
    create_growth_cases,
    measure_growth,
    write_articles,
    write_records,
)
from benchmarks.measurements import BenchmarkCase, BenchmarkInputs, Measurements, MissingDependencyError
from benchmarks.workloads import load_question_answerer
from tome.api.serving import Server
from tome.corpus import Corpus
from tome.corpus.mediawiki import read_pages
from tome.tasks import readers
from tome.tasks.pipeline import TaskInputs


def _build_train_arguments(run: Path, stage: str, output_directory: Path, **settings: object) -> list[object]:
    settings |= {"MODEL_DIR": output_directory / stage, "TRAIN_STEPS": 20}
    return ["train", f"--gin_file={run / stage}/config.gin", *(f"--gin.{k}={v}" for k, v in settings.items())]


def _call_explorer_endpoints(run: Path, memory: Path, entity: str) -> None:
    """Starts the explorer and calls each of its endpoints once."""
    with Server(run, memory=memory) as server:
        server.explorer.get_summary()
        server.explorer.search_entities(entity)
        server.explorer.get_entity_rows(entity)
        server.worker.model.ask(f"Who taught {entity}?")


def _generate_memory_reads(run: Path, memory_directory: Path) -> Operations:
    memory, model = api.Memory.open(memory_directory), api.load(run)
    rows, documents = memory.live_rows(), memory.list_documents()["id"].to_pylist()
    entities = np.unique(memory.entities(rows))
    yield "use", partial(model.use, memory)
    yield "Memory.sample", lambda: memory.sample(len(rows) // 2)
    yield "Memory.rows_of_documents", partial(memory.rows_of_documents, documents)
    yield "Memory.rows_of_entities", partial(memory.rows_of_entities, entities.tolist())
    yield "Memory.keys and values", lambda: (memory.keys(rows), memory.values(rows), memory.entities(rows))
    yield "Memory.row", lambda: list(map(memory.row, rows[::20]))
    yield (
        "Catalogue.names and entity",
        lambda: list(map(memory.catalogue.entity, memory.catalogue.names(entities).to_pylist())),
    )


def generate_corpus_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields operations on `size` times 1,600 articles, or 12,800 memory rows."""
    articles, corpus, memory = (
        write_articles(output_directory, size),
        output_directory / "corpus",
        output_directory / "memory",
    )
    questions, tokenizer = run / "data/questions.jsonl", run / "phase1/tokenizer.json"
    entity = json.loads(articles.read_text().splitlines()[1])["title"]
    passage_flags = ["--sentences-per-passage", 1, "--passage-length", 48, "--no-titles", "--cluster-size", 32]
    yield create_command_operation(
        "prepare", articles, "--tokenizer", tokenizer, *passage_flags, "--workers", 1, "--out", corpus
    )
    yield "Corpus.take", lambda: (opened_corpus := Corpus.open(corpus)).take(np.arange(len(opened_corpus)))
    yield create_command_operation(
        "supported", corpus, "--questions", questions, "--out", output_directory / "kept.jsonl", label="by corpus"
    )
    yield create_command_operation(
        *_build_train_arguments(run, "phase1", output_directory, CORPUS=corpus), label="phase 1"
    )
    yield create_command_operation("memory", "build", run, "--corpus", corpus, "--out", memory)
    yield create_command_operation("memory", "info", memory)
    yield create_command_operation("memory", "list", memory)
    yield create_command_operation("verify", memory)
    yield create_command_operation("verify", corpus, label="corpus")
    yield from _generate_memory_reads(run, memory)
    yield create_command_operation(
        *_build_train_arguments(run, "phase2", output_directory, CORPUS=corpus, MEMORY=memory),
        "--dry_run",
        label="--dry_run",
    )
    yield create_command_operation(
        *_build_train_arguments(run, "phase2", output_directory, CORPUS=corpus, MEMORY=memory), label="phase 2"
    )
    yield create_command_operation(
        "eval", run / "phase2", "--task", "mlm", "--data", corpus, "--memory", memory, label="mlm"
    )
    yield create_command_operation(
        "eval", run / "phase1", "--task", "coreference", "--data", corpus, label="coreference"
    )
    yield create_command_operation("ask", run, f"Who taught {entity}?", "--memory", memory, label="by rows")
    yield "explore", partial(_call_explorer_endpoints, run, memory, entity)
    yield create_command_operation("export", run, "--memory", memory, "--out", output_directory / "bundle")
    for export_format in ("parquet", "safetensors", "faiss", "original"):
        yield create_command_operation(
            "memory",
            "export",
            memory,
            "--format",
            export_format,
            "--out",
            output_directory / export_format,
            label=export_format,
        )
    for export_format in ("parquet", "original"):
        yield create_command_operation(
            "memory",
            "import",
            output_directory / export_format,
            "--like",
            memory,
            "--out",
            output_directory / f"from_{export_format}",
            label=export_format,
        )
    yield create_command_operation(
        "memory", "subset", memory, "--rows", 6000 * size, "--out", output_directory / "subset"
    )
    yield create_command_operation("memory", "compress", memory, "--out", output_directory / "compressed")
    yield create_command_operation("memory", "add", memory, write_articles(output_directory, size, first_seed=100))
    documents = [json.loads(line)["id"] for line in articles.read_text().splitlines()[::2]]
    yield "Memory.remove", lambda: api.Memory.open(memory).remove(documents=documents)
    rows = api.Memory.open(memory).sample(100 * size)
    yield create_command_operation("memory", "remove", memory, "--entity", entity, "--row", *rows)
    yield create_command_operation("memory", "compact", memory)
    smoke = ["--gin_file=recipes/smoke.gin", "--questions", questions]
    yield create_command_operation("run", *smoke, "--corpus", articles, "--out", output_directory / "run")


def generate_question_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields operations on `size` times 1,000 questions."""
    records = [json.loads(line) for line in (run / "data/questions.jsonl").read_text().splitlines()]
    records = list(itertools.islice(itertools.cycle(records), 1000 * size))
    file, texts = (
        write_records(output_directory / "questions.jsonl", records),
        [record["question"] for record in records],
    )
    yield "read_questions", partial(readers.read_questions, file)
    yield create_command_operation(
        "supported", run / "corpus", "--questions", file, "--out", output_directory / "kept.jsonl", label="by questions"
    )
    yield create_command_operation(*_build_train_arguments(run, "qa", output_directory, QUESTIONS=file), label="qa")
    yield create_command_operation(
        "eval", run, "--task", "entity_qa", "--data", file, "--predictions", output_directory / "scored.jsonl"
    )
    yield create_command_operation("predict", run, "--data", file, "--out", output_directory / "predicted.jsonl")
    yield create_command_operation("ask", run, "--file", file, label="--file")
    model = load_question_answerer(run)
    yield "ask_all", lambda: list(model.ask_all(texts))
    yield "ask", lambda: [model.ask(question) for question in texts[::20]]
    yield "inspect", lambda: [model.inspect(question) for question in texts[::20]]
    yield "Catalogue.find", lambda: [model.catalog.find(question) for question in texts]
    claims = ({"wikipedia_page": str(index), "gold_evidence": [{"text": text}]} for index, text in enumerate(texts))
    evidence = ["--data", write_records(output_directory / "fm2.jsonl", claims), "--link-with", run / "corpus"]
    yield create_command_operation("evidence", "--task", "fm2", *evidence, "--out", output_directory / "evidence.jsonl")
    yield create_command_operation(
        "launch",
        "local",
        "--processes",
        8 * size,
        "--dry_run",
        "--",
        *_build_train_arguments(run, "qa", output_directory),
    )


def generate_sweep_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields dry runs of the launchers on `size` times 10 jobs, and operations on `size` times 2 checkpoints."""
    sweep = f"--sweep=RANDOM_SEED={','.join(map(str, range(10 * size)))}"
    launchers: dict[str, list[object]] = {
        "slurm": ["--logs", output_directory],
        "tpu": ["--name=tpu", "--python=python", "--shared", output_directory],
        "kubernetes": ["--name=job", "--image=tome", f"--volume=runs={output_directory}"],
    }
    for name, flags in launchers.items():
        command = "train", "--gin_file=runs/phase1.gin", f"--gin.MODEL_DIR={output_directory}/sweep"
        yield create_command_operation("launch", name, *flags, sweep, "--dry_run", "--", *command)
    settings = {"Loop.checkpoint_every": 10 // size, "Loop.keep_checkpoints": 20}
    arguments = _build_train_arguments(run, "qa", output_directory, **settings)
    yield create_command_operation(*arguments, label="by checkpoints")
    questions = write_records(output_directory / "one.jsonl", [{"question": "Who?", "answers": ["Nobody"]}])
    arguments = ["eval", output_directory / "qa", "--task", "entity_qa", "--data", questions, "--all-steps"]
    yield create_command_operation(*arguments, label="--all-steps")
    yield create_command_operation("verify", output_directory / "qa", label="by checkpoints")


def generate_text_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields Python calls on `size` times 1,600 texts, and on one text of that length."""
    records = [json.loads(line) for line in write_articles(output_directory, size).read_text().splitlines()]
    texts = [record["text"] for record in records]
    spans = [[(mention["start"], mention["end"]) for mention in record["mentions"]] for record in records]
    starts = itertools.accumulate((len(text) + 1 for text in texts), initial=0)
    book_spans = [
        (offset + start, offset + end) for offset, row in zip(starts, spans, strict=False) for start, end in row
    ]
    encoder, linker = api.load_encoder(run), api.load_linker(catalogue=run)
    yield "embed_spans", partial(encoder.embed_spans, texts, spans)
    yield "embed_spans, one text", partial(encoder.embed_spans, [" ".join(texts)], [book_spans])
    yield "Linker.link", partial(linker.link, texts)
    template = (
        "<page><title>{id}</title><ns>0</ns><id>1</id><revision><text>[[{title}]]: {text}</text></revision></page>"
    )
    export = f"<mediawiki>{''.join(template.format_map(record) for record in records)}</mediawiki>".encode()
    yield "read_pages", lambda: list(read_pages(io.BytesIO(export), "export.xml"))


def generate_claim_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields operations on `size` times 1,000 claims."""
    texts = [json.loads(line)["question"] for line in (run / "data/questions.jsonl").read_text().splitlines()]
    records = ({"claim": texts[index % len(texts)], "label": "AB"[index % 2]} for index in range(1000 * size))
    file = write_records(output_directory / "claims.jsonl", records)
    yield "read_claims", partial(readers.read_claims, file)
    task = {"MIXTURE_OR_TASK_NAME": "claims", "Stage.losses": {"classification": 1.0}}
    yield create_command_operation(*_build_train_arguments(run, "qa", output_directory, QUESTIONS=file, **task))
    yield create_command_operation("eval", output_directory / "qa", "--task", "claims", "--data", file)
    yield create_command_operation(
        "predict", output_directory / "qa", "--data", file, "--out", output_directory / "predicted.jsonl"
    )


def generate_linking_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields operations on `size` times 1,600 articles. The tiny trained linkers evaluate a tenth of them."""
    articles, corpus = write_articles(output_directory, size), run / "corpus"
    records = [json.loads(line) for line in articles.read_text().splitlines()]
    plain = write_records(
        output_directory / "plain.jsonl", ({"id": record["id"], "text": record["text"]} for record in records)
    )
    (book := output_directory / "book.md").write_text("\n\n".join(record["text"] for record in records))
    (names := output_directory / "names.txt").write_text(
        "".join(f"{record['id']}|{record['title']}\n" for record in records)
    )
    yield create_command_operation("link", plain, "--catalogue", run, "--out", output_directory / "linked.jsonl")
    yield create_command_operation(
        "link", book, "--catalogue", run, "--out", output_directory / "book.jsonl", label="one Markdown file"
    )
    yield create_command_operation(
        "link",
        run / "data/new_articles.jsonl",
        "--catalogue",
        names,
        "--out",
        output_directory / "listed.jsonl",
        label="by names",
    )
    yield create_command_operation(
        "prepare", plain, "--catalogue", run, "--workers", 1, "--out", output_directory / "corpus", label="--catalogue"
    )
    yield create_command_operation("eval", run, "--task", "entity_linking", "--data", articles)
    subset_file = write_records(output_directory / "subset.jsonl", records[::10])
    for model_type in ("cholan", "bert_entity", "genre"):
        settings: dict[str, Any] = {
            "WARM_START": None,
            "CORPUS": corpus,
            "MODEL_DIR": output_directory / model_type,
            "TRAIN_STEPS": 5 * size,
        }
        settings |= {"Optimizer.factors": {}} | ({"Genre.decoder_layers": 1} if model_type == "genre" else {})
        files = (f"--gin_file={name}.gin" for name in (f"linkers/{model_type}_cpu", "sizes/tiny"))
        yield create_command_operation(
            "train", *files, *(f"--gin.{name}={value}" for name, value in settings.items()), label=model_type
        )
        yield create_command_operation(
            "eval", output_directory / model_type, "--task", "entity_linking", "--data", subset_file, label=model_type
        )


def generate_weight_operations(run: Path, output_directory: Path, size: int, sample: Path) -> Operations:
    """Yields operations on the weight file `sample`, with its vocabulary resized to `size` times 200,000."""
    tree = serialization.msgpack_restore(sample.read_bytes())
    tokens = tree["embedder"]["embedders_token_ids"]
    tokens["embedding"] = np.random.default_rng(0).random((200_000 * size, tokens["embedding"].shape[1]), np.float32)
    (file := output_directory / "weights").write_bytes(serialization.msgpack_serialize(tree))
    yield create_command_operation(
        "import", file, "--tokenizer", run / "phase1/tokenizer.json", "--out", output_directory / "imported"
    )
    yield create_command_operation(
        "export", output_directory / "imported", "--format", "huggingface", "--out", output_directory / "exported"
    )


def generate_extra_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields Beam, TFDS and seqio operations on `size` times 1,600 articles."""
    if not all(map(importlib.util.find_spec, ("apache_beam", "seqio"))):
        raise MissingDependencyError("needs the `beam`, `tfds` and `seqio` extras")
    os.environ |= {"TFDS_DATA_DIR": str(output_directory / "tfds"), "NO_GCE_CHECK": "true"}
    import seqio
    import tensorflow_datasets as tfds

    from tome.jobs.seqio_evaluation import predict_fn
    from tome.tasks import seqio_tasks

    articles, tokenizer = write_articles(output_directory, size), ["--tokenizer", run / "phase1/tokenizer.json"]
    records = [{name: json.loads(line)[name] for name in ("id", "text")} for line in articles.read_text().splitlines()]
    features = tfds.features.FeaturesDict({"id": tfds.features.Text(), "text": tfds.features.Text()})
    tfds.dataset_builders.store_as_tfds_dataset(
        "articles", "1.0.0", features, {"train": list(enumerate(records))}, data_dir=output_directory / "tfds"
    )
    flags = ["--workers", "1", "--no-require-mentions"]
    yield create_command_operation(
        "prepare", "tfds:articles", *tokenizer, *flags, "--out", output_directory / "from_tfds", label="tfds:"
    )
    yield create_command_operation(
        "prepare", articles, *tokenizer, "--out", output_directory / "corpus", "--beam", label="--beam"
    )
    yield create_command_operation("publish", output_directory / "corpus", "--data-dir", output_directory / "tfds")
    corpus, shapes = Corpus.open(output_directory / "corpus"), seqio_tasks.feature_shapes
    seqio_tasks.register(TaskInputs(corpus.tokenizer, corpus.catalogue, corpus), prefix=output_directory.name)
    dataset = seqio.get_dataset(
        f"{output_directory.name}mlm", shapes(f"{output_directory.name}mlm"), seqio_tasks.Converter(), batch_size=32
    )
    yield "seqio.get_dataset", lambda: list(dataset.take(len(corpus) // 40))
    model, prefix = api.load(run), f"{output_directory.name}_questions_"
    questions = [json.loads(line) for line in (run / "data/questions.jsonl").read_text().splitlines()]
    file = write_records(output_directory / "questions.jsonl", questions[: 200 * size])
    (name,) = seqio_tasks.register(TaskInputs(model.tokenizer, model.catalog, questions=str(file)), prefix)
    evaluator = partial(seqio.Evaluator, name, seqio_tasks.Converter(), "train")
    yield (
        "predict_fn",
        lambda: evaluator().evaluate(compute_metrics=True, predict_fn=predict_fn(model, name))[0].result(),
    )


def _call_five_times(call: Callable[[], Any]) -> None:
    for _ in range(5):
        jax.block_until_ready(call())


def generate_search_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields operations on 256 queries and 50,000 rows, with each count multiplied by `size` in turn."""
    for axis, (count, rows) in {"queries": (256 * size, 50_000), "rows": (256, 50_000 * size)}.items():
        queries, keys = (jax.random.normal(jax.random.key(length), (length, 128)) for length in (count, rows))
        scores, ids = api.search.top_k(queries, keys, 128)
        calls = {
            "top_k": partial(api.search.top_k, queries, keys, 128),
            "dots": partial(api.search.dots, queries, keys, ids),
            "weighted_sum": partial(api.search.weighted_sum, scores, keys, ids),
            "lookup": partial(api.search.lookup, keys[:, 0], ids),
        }
        for name, call in calls.items():
            jax.block_until_ready(call())
            yield f"{name} by {axis}", partial(_call_five_times, call)


def _measure_weight_growth(inputs: BenchmarkInputs) -> Measurements:
    if (
        inputs.data_directory is None
        or not (sample := inputs.data_directory / "mentionmemory/batch_tome/weights").exists()
    ):
        raise MissingDependencyError(
            "needs --data, a directory with the original implementation's weights at mentionmemory/batch_tome/weights"
        )
    return measure_growth(partial(generate_weight_operations, sample=sample), inputs)


def list_cases() -> dict[str, BenchmarkCase]:
    workloads = {
        "text": generate_corpus_operations,
        "questions": generate_question_operations,
        "claims": generate_claim_operations,
        "api": generate_text_operations,
        "index": generate_index_operations,
        "sync": generate_sync_operations,
        "sweeps": generate_sweep_operations,
        "links": generate_linking_operations,
        "extras": generate_extra_operations,
        "arrays": generate_search_operations,
    }
    return create_growth_cases(workloads) | {"weights": _measure_weight_growth}
